//! How much `trace` slows a program that does little but make calls, and how many of them it misses.

use std::fs;
use std::process::Command;

use anyhow::{Context, ensure};

use crate::measure;
use crate::setup::{Setup, Tool};

const NAME: &str = "trace: slowdown and lost calls";
/// Each is one `read` and one `write`.
const BYTES: usize = 30_000;
const RUNS: usize = 3;

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !NAME.contains(only) {
        return Ok(());
    }
    let alone = median(|| copy_seconds(Command::new("env")))?;
    println!("\n| | Slowdown of `dd bs=1` | Calls missing | `trace true` |\n| --- | --- | --- | --- |");
    for tool in [&setup.ferf].into_iter().chain(&setup.perfs) {
        let mut missing = 0;
        let traced = median(|| {
            let seconds = copy_seconds(trace(setup, tool)?)?;
            let text = fs::read_to_string(setup.dir.join("trace.txt"))?;
            let seen = text.lines().filter(|line| is_copy(line)).count();
            missing = missing.max((2 * BYTES).saturating_sub(seen));
            Ok(seconds)
        })?;
        let brief = measure::median(trace(setup, tool)?.arg("true"))?.context("trace ran out of time")?;
        println!("| {} | {:.1}x | {missing} of {} | {brief} |", tool.name, traced / alone, 2 * BYTES);
    }
    Ok(fs::remove_file(setup.dir.join("trace.txt"))?)
}

fn trace(setup: &Setup, tool: &Tool) -> anyhow::Result<Command> {
    let mut command = setup.command(tool)?;
    command.args(["trace", "-o", "trace.txt", "--"]);
    Ok(command)
}

fn is_copy(line: &str) -> bool {
    (line.contains(" read(") || line.contains(" write(")) && line.ends_with("= 1")
}

/// The time of the copy as `dd` itself tells it, which leaves out the tracer's start and end.
fn copy_seconds(mut runner: Command) -> anyhow::Result<f64> {
    runner
        .env("LC_ALL", "C")
        .args(["dd", "if=/dev/zero", "of=/dev/null", "bs=1"])
        .arg(format!("count={BYTES}"));
    let output = runner.output()?;
    let text = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{runner:?} failed: {text}");
    let seconds = text.split_once("copied, ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    seconds.context("dd did not tell its time")
}

fn median(mut run: impl FnMut() -> anyhow::Result<f64>) -> anyhow::Result<f64> {
    let mut times = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>, _>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}
