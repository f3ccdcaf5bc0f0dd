//! Programs that run perf or read its files, unchanged, with ferf under the name `perf`.

mod command_lines;
mod programs;

use std::collections::BTreeMap;
use std::process::Command;
use std::{env, iter};

use ferf_testkit::{compile, stdout};

use crate::ferf;
use crate::record::Bench;

/// About 80 ms of work: three quarters under main > visit > long_way > work, and the rest without long_way.
const WORK: &str = "./work 80000000";

/// A folder with the program `work`, which has no frame pointers, and with `perf` first on the path.
struct Desk(Bench);

impl Desk {
    fn new() -> Option<Self> {
        let bench = Bench::new()?;
        let source = include_str!("../../../../testkit/programs/spin.c");
        compile(
            "cc",
            bench.folder.path(),
            "work.c",
            source,
            &["-O2", "-g", "-fomit-frame-pointer", "-Wl,-q"],
        )?;
        std::os::unix::fs::symlink(ferf().get_program(), bench.path("perf")).unwrap();
        Some(Self(bench))
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>, words: &str) -> Command {
        let mut command = self.0.here(Command::new(program), words);
        let path = env::var_os("PATH").unwrap();
        let path = iter::once(self.0.folder.path().into()).chain(env::split_paths(&path));
        command.env("PATH", env::join_paths(path).unwrap()).env("PERF_BUILDID_DIR", self.0.path("ids"));
        command.env_remove("DEBUGINFOD_URLS");
        command
    }

    fn perf(&self, words: &str) -> String {
        stdout(&mut self.command("perf", words))
    }
}

/// Asserts that a client found the program's true stacks. Each is its names from the root, and a weight.
#[track_caller]
fn assert_true_stacks(stacks: impl IntoIterator<Item = (String, u64)>) {
    let mut sums = BTreeMap::<String, u64>::new();
    stacks.into_iter().for_each(|(stack, weight)| *sums.entry(stack).or_default() += weight);
    let sum = |end: &str| -> u64 {
        sums.iter().filter(|(stack, _)| stack.ends_with(end)).map(|(_, weight)| weight).sum()
    };
    let (long, short) = (sum(";main;visit;long_way;work"), sum(";main;visit;work"));
    assert!(
        short > 0 && long > short && long + short == sum("work") && 2 * sum("work") > sum(""),
        "{sums:#?}"
    );
    assert!(sums.keys().all(|stack| !stack.ends_with(";work") || stack.contains("_start;")), "{sums:#?}");
}
