//! The tools under comparison, and the programs that they profile.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A profiler.
pub struct Tool {
    pub name: String,
    pub program: PathBuf,
}

pub struct Setup {
    pub dir: PathBuf,
    pub ferf: Tool,
    /// The newest perf, and then the distribution's.
    pub perfs: [Tool; 2],
}

impl Setup {
    pub fn new(dir: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(dir)?;
        let built = Command::new(env!("CARGO"))
            .args(["build", "--release", "--quiet"])
            .current_dir(WORKSPACE)
            .status()?;
        ensure!(built.success(), "ferf does not build");
        let perf = |program: Option<PathBuf>| {
            let program = program.context("a perf is missing; tools/test installs both")?;
            let version = ferf_testkit::stdout(Command::new(&program).arg("--version"));
            let release: Vec<&str> =
                version.trim().trim_start_matches("perf version ").split('.').take(2).collect();
            anyhow::Ok(Tool { name: format!("perf {}", release.join(".")), program })
        };
        Ok(Self {
            dir: dir.canonicalize()?,
            ferf: Tool { name: "ferf".into(), program: Path::new(WORKSPACE).join("target/release/ferf") },
            perfs: [perf(ferf_testkit::new_perf())?, perf(ferf_testkit::old_perf())?],
        })
    }

    /// Runs a tool in the benchmark's folder, with an empty build-id cache and no symbol server.
    pub fn command(&self, tool: &Tool) -> anyhow::Result<Command> {
        let cache = self.fresh_folder("build-ids")?;
        let mut command = Command::new(&tool.program);
        command.current_dir(&self.dir).env("PERF_BUILDID_DIR", cache).env_remove("DEBUGINFOD_URLS");
        Ok(command)
    }

    fn fresh_folder(&self, name: &str) -> anyhow::Result<PathBuf> {
        let folder = self.dir.join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    /// Threaded C++ with frame pointers and debug information.
    pub fn threads(&self, seconds: u32) -> anyhow::Result<Vec<OsString>> {
        let (source, flags) =
            (include_str!("../programs/threads.cc"), ["-O2", "-g", "-fno-omit-frame-pointer", "-pthread"]);
        let program = ferf_testkit::compile("g++", &self.dir, "threads.cc", source, &flags)
            .context("g++ is missing")?;
        Ok(vec![program.into(), seconds.to_string().into()])
    }

    /// Debian's CPython, whose debug information is in python3-dbg.
    pub fn python(&self, seconds: u32) -> anyhow::Result<Vec<OsString>> {
        ferf_testkit::program("python3-dbg")
            .context("CPython's debug information is missing; install python3-dbg")?;
        let script = self.dir.join("interpreter.py");
        fs::write(&script, include_str!("../programs/interpreter.py"))?;
        Ok(vec!["/usr/bin/python3".into(), script.into(), seconds.to_string().into()])
    }

    /// A clean build of one of ferf's crates, in a folder that stays, since its build scripts are sampled.
    pub fn cargo_build(&self, folder: &str, arguments: &[&str]) -> anyhow::Result<Vec<OsString>> {
        let manifest = Path::new(WORKSPACE).join("Cargo.toml");
        let paths = [
            "--manifest-path".into(),
            manifest.into(),
            "--target-dir".into(),
            self.fresh_folder(folder)?.into(),
        ];
        let words =
            [env!("CARGO"), "build", "--quiet", "--offline"].into_iter().chain(arguments.iter().copied());
        Ok(words.map(OsString::from).chain(paths).collect())
    }
}
