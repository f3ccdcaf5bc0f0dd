//! Recordings for the tests of the commands that read them.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ferf_testkit::{TempDir, compile, new_perf, scratch, stdout};

use crate::ferf;

pub const CALLS: &str = include_str!("calls.c");

pub struct Recording {
    pub dir: TempDir,
    pub perf: PathBuf,
}

impl Recording {
    /// calls.c, recorded by the newest perf. It finds no inlines at the low addresses of a PIE.
    pub fn of_calls(flags: &str) -> Option<Self> {
        let this = Self { dir: scratch(), perf: new_perf()? };
        compile(
            "gcc",
            this.dir.path(),
            "calls.c",
            CALLS,
            &["-O1", "-g", "-no-pie", "-fno-omit-frame-pointer"],
        )?;
        stdout(&mut this.perf(&format!("record -q -N -o perf.data {flags} ./calls")));
        Some(this)
    }

    pub fn path(&self) -> PathBuf {
        self.dir.path().join("perf.data")
    }

    pub fn perf(&self, words: &str) -> Command {
        let mut perf = Command::new(&self.perf);
        perf.current_dir(self.dir.path())
            .args(words.split_whitespace())
            .env("PERF_BUILDID_DIR", self.dir.path().join("ids"));
        perf.env_remove("DEBUGINFOD_URLS");
        perf
    }

    pub fn ferf(&self, words: &str) -> Command {
        in_folder(self.dir.path(), words)
    }
}

pub fn in_folder(folder: &Path, words: &str) -> Command {
    let mut command = ferf();
    command.current_dir(folder).args(words.split_whitespace());
    command
}

pub fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// Asserts that the command fails, and says all of `words`.
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let message = errors(&output);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {}", output.status);
    assert!(words.iter().all(|word| message.contains(word)), "{command:?} said: {message}");
}

pub fn assert_same_lines<'a>(
    what: &str,
    ours: impl IntoIterator<Item = &'a str>,
    perfs: impl IntoIterator<Item = &'a str>,
) {
    let (ours, perfs): (Vec<_>, Vec<_>) = (ours.into_iter().collect(), perfs.into_iter().collect());
    assert!(!perfs.is_empty(), "{what}: perf printed nothing");
    for line in 0..ours.len().max(perfs.len()) {
        assert_eq!(ours.get(line), perfs.get(line), "{what}, line {}; ours is on the left", line + 1);
    }
}
