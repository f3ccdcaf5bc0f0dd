//! resctrl, through the binary, against a model of the kernel's file system that FUSE mounts.

mod counting;
mod folders;
mod fuse;
mod guest;
mod listing;
mod model;
mod recording;

use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use fuse::Mounted;
use serde_json::Value;

const ALL: &str = "resctrl/llc_occupancy/,resctrl/mbm_total_bytes/,resctrl/mbm_local_bytes/";
const BANDWIDTH: &str = "resctrl/mbm_total_bytes/";

impl Mounted {
    /// ferf with these words. Commands that it runs find the model's hardware in `$TRAFFIC`.
    fn ferf(&self, words: &str) -> Command {
        let mut command = crate::ferf();
        command.env("FERF_RESCTRL_ROOT", &self.root).env("TRAFFIC", self.root.join("traffic"));
        command.current_dir(self.scratch.path()).args(words.split_whitespace());
        command
    }

    /// The rows of `stat -j` for a script, in which `use NODE TOTAL LOCAL OCCUPANCY` makes traffic.
    fn count(&self, flags: &str, script: &str) -> Vec<String> {
        let script = format!("use() {{ echo $* >$TRAFFIC; }}; {script}");
        rows(&self.ferf(&format!("stat -j {flags} sh -c")).arg(script).output().unwrap())
    }

    /// Starts ferf, and waits until it has read a counter.
    fn start(&self, words: &str) -> Running {
        self.model().reads.clear();
        let child = self.ferf(words).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let running = Running(Some(child));
        until(|| !self.model().reads.is_empty());
        running
    }

    fn groups(&self) -> Vec<String> {
        self.model().groups.keys().cloned().collect()
    }
}

/// A child that is killed if the test fails.
struct Running(Option<Child>);

impl Running {
    fn idle() -> Self {
        Self(Some(Command::new("sleep").arg("600").spawn().unwrap()))
    }

    fn pid(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    fn end(mut self, signal: rustix::process::Signal) -> Output {
        let child = self.0.take().unwrap();
        rustix::process::kill_process(rustix::process::Pid::from_child(&child), signal).unwrap();
        child.wait_with_output().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

fn until(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Each JSON row as its event, what it is limited to, and its count or the reason for none.
fn rows(output: &Output) -> Vec<String> {
    let row = |line: &str| {
        let row: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"));
        let last = if row["reason"].is_null() { "counter-value" } else { "reason" };
        let words = ["event", "domain", "cache", "target", "cgroup", last].map(|key| row[key].as_str());
        words
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ")
            .replace(".000000", "")
            .replace("resctrl/", "")
    };
    String::from_utf8_lossy(&output.stderr).lines().map(row).collect()
}

/// What a command that must fail says.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?}");
    String::from_utf8_lossy(&output.stderr).into()
}
