//! Reference programs, the corpus and compiled fixtures, for tests.
//!
//! A test asks for what it needs and returns early on `None`. The reason is printed, past the test
//! harness's capture; under `CI` a missing program fails the test instead.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

pub use tempfile::TempDir;

/// Says that the current test cannot run, and why.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("test"));
}

fn missing<T>(what: &str) -> Option<T> {
    assert!(env::var_os("CI").is_none(), "{what} is missing; tools/test installs it");
    skip(&format!("{what} is missing; tools/test installs it"));
    None
}

/// A program on `PATH`.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file()).or_else(|| missing(name))
}

/// A file that a package installs.
pub fn installed(path: &str) -> Option<PathBuf> {
    Some(PathBuf::from(path)).filter(|path| path.exists()).or_else(|| missing(path))
}

/// The distribution's perf, which stands for older releases.
pub fn old_perf() -> Option<PathBuf> {
    program("perf")
}

/// The folder in which the project's scripts keep what they fetch and build.
pub fn cache() -> Option<PathBuf> {
    let all =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Some(all?.join("ferf"))
}

/// The newest perf, whose text ferf follows, as `tools/get-perf` unpacks it.
pub fn new_perf() -> Option<PathBuf> {
    unpacked("bin/perf").or_else(|| missing("the newest perf"))
}

/// The `pmu-events` folder of that perf's source, as `tools/get-perf source` unpacks it.
pub fn perf_tables() -> Option<PathBuf> {
    unpacked("linux/tools/perf/pmu-events").or_else(|| missing("the newest perf's source"))
}

fn unpacked(path: &str) -> Option<PathBuf> {
    Some(cache()?.join("perf-trixie").join(path)).filter(|path| path.exists())
}

/// A program that uses perf or its files, by its path in the folder that `tools/install-references` fills.
pub fn client(path: &str) -> Option<PathBuf> {
    installed(cache()?.join("clients").join(path).to_str()?)
}

/// The folder of real recordings that `FERF_CORPUS` names.
pub fn corpus() -> Option<PathBuf> {
    let corpus = env::var_os("FERF_CORPUS").map(PathBuf::from);
    if corpus.is_none() {
        skip("FERF_CORPUS is not set");
    }
    corpus
}

/// A folder that is removed when dropped.
pub fn scratch() -> TempDir {
    TempDir::with_prefix("ferf-test-").expect("a temporary folder")
}

/// Runs a command that must succeed, and returns its standard output.
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Writes `source` to `dir/file_name` and compiles it to a program named after the file's stem.
pub fn compile(
    compiler: &str,
    dir: &Path,
    file_name: &str,
    source: &str,
    flags: &[impl AsRef<OsStr>],
) -> Option<PathBuf> {
    let file = dir.join(file_name);
    let binary = file.with_extension("");
    fs::write(&file, source).expect("a writable folder");
    stdout(Command::new(program(compiler)?).arg(&file).arg("-o").arg(&binary).args(flags));
    Some(binary)
}

/// A script in the project's `tools` folder.
pub fn tool(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools").join(name))
}

/// The C compiler for a machine of `tools/guest`, if this one has what both need to fetch their parts.
pub fn cross_compiler(arch: &str) -> Option<String> {
    ["apt-get", "cpio", "xz"].into_iter().try_for_each(|name| program(name).map(drop))?;
    Some(stdout(tool("cross-gcc").arg(arch)).trim().into())
}

/// The id of the user, and of the group, with no privilege.
pub const NOBODY: u32 = 65534;
