//! The tools under comparison, and the programs that they profile.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use ferf_testkit::NOBODY;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub const UNOPTIMIZED: &str = "--config=profile.dev.opt-level=0";

/// A profiler.
pub struct Tool {
    pub name: String,
    pub program: PathBuf,
    /// The user that it runs as, if not the present one.
    user: Option<u32>,
}

impl Tool {
    /// `ferf`, `perf` or `samply`.
    pub fn family(&self) -> &str {
        self.name.split(' ').next().unwrap_or_default()
    }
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
        fs::set_permissions(dir, Permissions::from_mode(0o777))?;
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
            anyhow::Ok(Tool { name: format!("perf {}", release.join(".")), program, user: None })
        };
        Ok(Self {
            dir: dir.canonicalize()?,
            ferf: Tool {
                name: "ferf".into(),
                program: Path::new(WORKSPACE).join("target/release/ferf"),
                user: None,
            },
            perfs: [perf(ferf_testkit::new_perf())?, perf(ferf_testkit::old_perf())?],
        })
    }

    /// Runs a tool in the benchmark's folder, with an empty build-id cache and no symbol server.
    pub fn command(&self, tool: &Tool) -> anyhow::Result<Command> {
        let mut command = self.client(&tool.program)?;
        if let Some(user) = tool.user {
            command.uid(user).gid(user);
        }
        Ok(command)
    }

    /// Runs a program that runs a tool, in the same way.
    pub fn client(&self, program: &Path) -> anyhow::Result<Command> {
        let cache = self.fresh_folder("build-ids")?;
        let mut command = Command::new(program);
        command.current_dir(&self.dir).env("PERF_BUILDID_DIR", cache).env_remove("DEBUGINFOD_URLS");
        Ok(command)
    }

    /// samply, if it is installed and will record, which it does only up to `perf_event_paranoid` 1.
    pub fn samply() -> Option<Tool> {
        if Command::new("samply").arg("--version").output().is_err() {
            eprintln!("samply is left out: it is not on PATH; `cargo install --locked samply` gets it");
            return None;
        }
        let level =
            fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse::<i32>().ok()?;
        if level > 1 {
            eprintln!("samply is left out: it refuses to record at perf_event_paranoid {level}");
            return None;
        }
        Some(Tool { name: "samply".into(), program: "samply".into(), user: None })
    }

    /// ferf without privilege, if we may become another user. Root's Rust is out of that user's reach, so
    /// the benchmark's folder gets a copy of it.
    pub fn ferf_as_nobody(&self) -> anyhow::Result<Option<Tool>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        if !self.dir.join("cargo-home").exists() {
            let sysroot = ferf_testkit::stdout(Command::new("rustc").args(["--print", "sysroot"]));
            let home = std::env::var_os("CARGO_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
            let copy = |from: &Path, to: PathBuf| {
                ferf_testkit::stdout(Command::new("cp").arg("-r").arg(from).arg(to))
            };
            copy(sysroot.trim().as_ref(), self.dir.join("rust"));
            copy(&home.context("there is no Cargo home")?.join("registry"), self.fresh_folder("cargo-home")?);
            // Some crates are packed with files that only their owner may read.
            ferf_testkit::stdout(Command::new("chmod").args(["-R", "a+rX"]).arg(self.dir.join("cargo-home")));
        }
        Ok(Some(Tool {
            name: "ferf as nobody".into(),
            program: self.ferf.program.clone(),
            user: Some(NOBODY),
        }))
    }

    /// One of the tests' programs, built without frame pointers.
    pub fn c_program(&self, name: &str, argument: &str) -> anyhow::Result<Vec<OsString>> {
        let file = format!("{name}.c");
        let source = fs::read_to_string(Path::new(WORKSPACE).join("crates/testkit/programs").join(&file))?;
        let program = ferf_testkit::compile(
            "gcc",
            &self.dir,
            &file,
            &source,
            &["-O2", "-fomit-frame-pointer", "-pthread"],
        );
        Ok(vec![program.context("gcc is missing")?.into(), argument.into()])
    }

    /// A clean debug build that the tool's user can run.
    pub fn debug_build(&self, tool: &Tool) -> anyhow::Result<Vec<OsString>> {
        let build = self.cargo_build("recorded-build", UNOPTIMIZED)?;
        if tool.user.is_none() {
            return Ok(build);
        }
        let dir = self.dir.display();
        let prefix = [
            "env".into(),
            format!("CARGO_HOME={dir}/cargo-home"),
            format!("PATH={dir}/rust/bin:/usr/bin:/bin"),
            "cargo".into(),
        ];
        Ok(prefix.into_iter().map(OsString::from).chain(build.into_iter().skip(1)).collect())
    }

    pub fn fresh_folder(&self, name: &str) -> anyhow::Result<PathBuf> {
        let folder = self.dir.join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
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
    pub fn cargo_build(&self, folder: &str, flag: &str) -> anyhow::Result<Vec<OsString>> {
        let manifest = Path::new(WORKSPACE).join("Cargo.toml");
        let paths = [
            "--manifest-path".into(),
            manifest.into(),
            "--target-dir".into(),
            self.fresh_folder(folder)?.into(),
        ];
        let words = [env!("CARGO"), "build", "--quiet", "--offline", "--locked", "-p", "ferf-binaries", flag]
            .into_iter();
        Ok(words.map(OsString::from).chain(paths).collect())
    }
}
