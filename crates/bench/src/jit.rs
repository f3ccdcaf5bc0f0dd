//! From a recording of node to a report, beside `perf inject --jit` and `perf report`.

use std::fs;
use std::process::Command;

use anyhow::Context;

use crate::measure::{self, Cost};
use crate::setup::{Setup, Tool};

const NAME: &str = "jit: node, 20,000 functions";
const FLAGS: [&str; 3] = ["--perf-prof", "--always-sparkplug", "functions.js"];
const REPORT: [&str; 3] = ["report", "--stdio", "-i"];

const PROGRAM: &str = "
const all = [];
for (let i = 0; i < 20000; i++)
    all.push(eval(`(function f${i}(n) { let s = ${i}; while (n--) s = (s * 31 + n) % 1000003; return s; })`));
for (let round = 0; round < 10; round++) for (const f of all) f(300);";

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !NAME.contains(only) {
        return Ok(());
    }
    let folder = setup.fresh_folder("jit")?;
    fs::write(folder.join("functions.js"), PROGRAM)?;
    // `perf report` finds in the cache what `perf inject` put there.
    let command = |tool: &Tool, words: &[&str]| -> anyhow::Result<Command> {
        let mut command = setup.command(tool)?;
        command.current_dir(&folder).env("PERF_BUILDID_DIR", folder.join("build-ids")).args(words);
        Ok(command)
    };
    let once = |command: &mut Command| measure::once(command)?.context("it ran out of time");
    let ferf =
        |file| measure::median(command(&setup.ferf, &REPORT)?.arg(file))?.context("it ran out of time");

    once(command(&setup.ferf, &["record", "-N", "-e", "cpu-clock", "-o", "ferf.data", "node"])?.args(FLAGS))?;
    once(
        command(&setup.perfs[1], &["record", "-N", "-e", "cpu-clock", "-k", "monotonic", "node"])?
            .args(FLAGS),
    )?;
    let ours = [("perf's", ferf("perf.data")?), ("its own", ferf("ferf.data")?)];
    let mut theirs = Vec::new();
    for perf in &setup.perfs {
        let inject =
            once(&mut command(perf, &["inject", "--jit", "-i", "perf.data", "-o", "injected.data"])?)?;
        let report = once(command(perf, &REPORT)?.arg("injected.data"))?;
        let peak_bytes = inject.peak_bytes.max(report.peak_bytes);
        theirs.push((&perf.name, Cost { seconds: inject.seconds + report.seconds, peak_bytes }));
    }
    let (perf, theirs) =
        theirs.into_iter().min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds)).context("no perf")?;
    println!("| Job | ferf reads | The faster perf | ferf | Speed |\n| --- | --- | --- | --- | --- |");
    for (whose, ours) in ours {
        let speed = theirs.seconds / ours.seconds;
        println!("| {NAME} | {whose} recording | {theirs} ({perf}) | {ours} | {speed:.1}x |");
    }
    println!();
    Ok(fs::remove_dir_all(&folder)?)
}
