//! A folder with caches of its own, in which a program is built, recorded and named.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use ferf_testkit::{TempDir, compile, scratch, skip, stdout};
use rustix::process::{Pid, Signal, kill_process_group};

/// Computes in `WORK` and then in `last_leaf`. With an argument, it then prints a line and idles.
const PROGRAM: &str = r#"
#include <stdio.h>
#include <time.h>
#include <unistd.h>
__attribute__((noipa)) void WORK(void) { for (volatile int i = 0; i < 100000; i++); }
__attribute__((noipa)) void last_leaf(void) { for (volatile int i = 0; i < 100000; i++); }
__attribute__((noipa)) void caller(void) {
    while (clock() < 250000) WORK();
    while (clock() < 270000) last_leaf();
}
int main(int count, char **words) {
    caller();
    if (count > 1) { puts("idle"); fflush(stdout); pause(); }
    return 0;
}
"#;

/// The innermost frames of the program's samples, as folded.
pub const STACK: &str = "main;caller;first_leaf";

pub struct Site {
    folder: TempDir,
}

impl Site {
    /// A site with the program `work`. Namespaces, and the kernel's addresses, need root.
    pub fn new() -> Option<Self> {
        if !rustix::process::geteuid().is_root() {
            skip("it needs root");
            return None;
        }
        let site = Self { folder: scratch() };
        site.build_work("first_leaf", "")?;
        Some(site)
    }

    /// Whether this machine lets root make namespaces, which a container may not.
    pub fn can_unshare(&self) -> bool {
        let can = self.shell("unshare -mpf mount -t tmpfs none /tmp").output().unwrap().status.success();
        if !can {
            skip("it needs mount and pid namespaces");
        }
        can
    }

    pub fn build_work(&self, leaf: &str, flags: &str) -> Option<PathBuf> {
        self.build("work.c", PROGRAM, &format!("-DWORK={leaf} {flags}"))
    }

    pub fn build(&self, name: &str, source: &str, flags: &str) -> Option<PathBuf> {
        let flags: Vec<_> = ["-O1", "-Wl,--build-id"].into_iter().chain(flags.split_whitespace()).collect();
        compile("cc", self.folder.path(), name, source, &flags)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A shell command in the folder, to which `$FERF` is the binary under test. The cache is `.debug`.
    pub fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", line]).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.folder.path()).env("FERF", crate::ferf().get_program());
        command
    }

    /// Runs a line that must succeed, and returns its standard output.
    pub fn run(&self, line: &str) -> String {
        stdout(&mut self.shell(line))
    }

    /// Runs a line that must fail, and returns its standard error.
    pub fn refusal(&self, line: &str) -> String {
        let output = self.shell(line).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {output:?}");
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    pub fn folded(&self) -> String {
        self.run("$FERF export -i perf.data --format folded -o -")
    }

    #[track_caller]
    pub fn assert_folded(&self, frames: &str) {
        let folded = self.folded();
        assert!(folded.contains(frames), "no {frames} in:\n{folded}");
    }

    /// Starts a line, and returns its first line of output once there is one.
    pub fn start(&self, line: &str) -> (Group, String) {
        let mut group = Group(self.shell(line).process_group(0).stdout(Stdio::piped()).spawn().unwrap());
        let first = BufReader::new(group.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (group, first)
    }

    /// Repeats a line until it prints `text`.
    pub fn wait_for(&self, line: &str, text: &str) {
        let is_there = |_| {
            sleep(Duration::from_millis(50));
            String::from_utf8_lossy(&self.shell(line).output().unwrap().stdout).contains(text)
        };
        assert!((0..400).any(is_there), "{line} never printed {text}");
    }
}

/// Processes that get SIGKILL when this is dropped.
pub struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}
