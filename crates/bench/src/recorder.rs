//! `record`, beside both perfs and samply: whole stacks, start-up, size, overhead and waiting time.

use std::ffi::OsString;
use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use ferf_testkit::stdout;

use crate::measure;
use crate::setup::{Setup, Tool};
use crate::stacks::{self, Stack};

const FILE: &str = "recorded.data";

type Cell = anyhow::Result<Option<String>>;

/// What is measured, and how for one recorder. `None` if the recorder cannot do it.
type Job = (&'static str, fn(&Setup, &Tool) -> Cell);

const SLOWDOWN: &str = "Slowdown at 4 kHz, all cores busy: threaded C++";

const JOBS: [Job; 11] = [
    ("Whole stacks: cargo build", |setup, tool| whole_stacks(setup, tool, setup.debug_build(tool)?)),
    ("Whole stacks: 400 frames of 600 bytes", |setup, tool| {
        whole_stacks(setup, tool, setup.c_program("deep", "2000")?)
    }),
    ("Whole stacks: a 200 KB frame", |setup, tool| {
        whole_stacks(setup, tool, setup.c_program("huge_frame", "2000")?)
    }),
    ("Whole stacks: the vDSO", |setup, tool| whole_stacks(setup, tool, setup.c_program("vdso", "2000")?)),
    ("Alternating callers: samples with the wrong one", |setup, tool| {
        alternating(setup, tool, is_under_wrong_caller)
    }),
    ("Alternating callers: samples that keep main", |setup, tool| {
        alternating(setup, tool, |stack| stack.has("main"))
    }),
    ("Time for record true", start_up),
    ("Bytes a sample: CPython, dwarf,32000", |setup, tool| bytes_per_sample(setup, tool, &[])),
    ("Bytes a sample: the same with -z", |setup, tool| bytes_per_sample(setup, tool, &["-z"])),
    ("Lost samples at 4 kHz, all cores busy", |setup, tool| lost_samples(setup, tool, &setup.threads(3)?)),
    ("Waiting time: 30 ms of work and 70 ms of sleep", waiting),
];

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    let is_wanted = |name: &str| format!("record: {name}").contains(only);
    let jobs: Vec<&Job> = JOBS.iter().filter(|(name, _)| is_wanted(name)).collect();
    if jobs.is_empty() && !is_wanted(SLOWDOWN) {
        return Ok(());
    }
    let (nobody, samply) = (setup.ferf_as_nobody()?, Setup::samply());
    let tools: Vec<&Tool> =
        [&setup.ferf].into_iter().chain(&nobody).chain(&setup.perfs).chain(&samply).collect();
    let names: Vec<&str> = tools.iter().map(|tool| &*tool.name).collect();
    println!("| | {} |\n|{}", names.join(" | "), " --- |".repeat(1 + tools.len()));
    for (name, job) in jobs {
        let cells = tools.iter().map(|tool| Ok(job(setup, tool)?.unwrap_or_else(|| "-".into())));
        println!("| {name} | {} |", cells.collect::<anyhow::Result<Vec<_>>>()?.join(" | "));
    }
    if is_wanted(SLOWDOWN) {
        println!("| {SLOWDOWN} | {} |", slowdowns(setup, &tools, &setup.threads(2)?)?.join(" | "));
    }
    Ok(())
}

/// Each tool's usual way to record stacks without frame pointers, unless `flags` say otherwise.
fn recording(
    setup: &Setup,
    tool: &Tool,
    rate: u32,
    flags: &[&str],
    workload: &[OsString],
) -> anyhow::Result<Command> {
    for earlier in [FILE.to_owned(), format!("{FILE}.old")] {
        let _ = fs::remove_file(setup.dir.join(earlier));
    }
    let usual: &[&str] = match tool.family() {
        "samply" => &["--save-only", "--rate"],
        "ferf" => &["-g", "-F"],
        _ => &["--call-graph", "dwarf", "-N", "-F"],
    };
    let mut command = setup.command(tool)?;
    command
        .args(["record", "-o", FILE])
        .args(usual)
        .arg(rate.to_string())
        .args(flags)
        .arg("--")
        .args(workload);
    Ok(command)
}

fn record_stacks(setup: &Setup, tool: &Tool, workload: &[OsString]) -> anyhow::Result<Vec<Stack>> {
    measure::once(&mut recording(setup, tool, 1000, &[], workload)?)?;
    let stacks = stacks::read(setup, tool, &setup.dir.join(FILE))?;
    ensure!(!stacks.is_empty(), "{} recorded no stacks", tool.name);
    Ok(stacks)
}

fn whole_stacks(setup: &Setup, tool: &Tool, workload: Vec<OsString>) -> Cell {
    let stacks = record_stacks(setup, tool, &workload)?;
    Ok(Some(format!(
        "{:.1}%",
        100.0 * stacks.iter().filter(|stack| stack.is_whole()).count() as f64 / stacks.len() as f64
    )))
}

fn is_under_wrong_caller(stack: &Stack) -> bool {
    (stack.has("work_a") && stack.has("caller_b")) || (stack.has("work_b") && stack.has("caller_a"))
}

fn alternating(setup: &Setup, tool: &Tool, counts: fn(&Stack) -> bool) -> Cell {
    let stacks = record_stacks(setup, tool, &setup.c_program("alternating", "2000")?)?;
    Ok(Some(format!("{} of {}", stacks.iter().filter(|stack| counts(stack)).count(), stacks.len())))
}

fn start_up(setup: &Setup, tool: &Tool) -> Cell {
    let mut command = setup.command(tool)?;
    command
        .args(["record", "-o", FILE])
        .args((tool.family() == "samply").then_some("--save-only"))
        .arg("true");
    Ok(measure::median(&mut command)?.map(|cost| format!("{:.0} ms", 1000.0 * cost.seconds)))
}

/// The samples in the file and those that were lost, as ferf reads them.
fn counts(setup: &Setup) -> anyhow::Result<(u64, u64)> {
    let words = ["report", "--json", "--no-children", "-g", "none", "-s", "comm", "-fi", FILE];
    let report: serde_json::Value = serde_json::from_str(&stdout(setup.command(&setup.ferf)?.args(words)))?;
    report["events"][0]["samples"]
        .as_u64()
        .zip(report["lost_samples"].as_u64())
        .context("the recording has no samples")
}

fn bytes_per_sample(setup: &Setup, tool: &Tool, flags: &[&str]) -> Cell {
    if tool.family() == "samply" {
        return Ok(None);
    }
    measure::once(&mut recording(
        setup,
        tool,
        4000,
        &[&["--call-graph", "dwarf,32000"], flags].concat(),
        &setup.python(3)?,
    )?)?;
    Ok(Some((fs::metadata(setup.dir.join(FILE))?.len() / counts(setup)?.0).to_string()))
}

/// The workload prints how much it got done in a fixed time. A machine's speed drifts by more than the
/// recorders differ, so they take turns, and each round begins with a run of the workload alone.
fn slowdowns(setup: &Setup, tools: &[&Tool], workload: &[OsString]) -> anyhow::Result<Vec<String>> {
    const ROUNDS: usize = 15;
    let work_done = |command: &mut Command| stdout(command.stderr(Stdio::null())).trim().parse::<f64>();
    let mut ratios = vec![Vec::new(); tools.len()];
    for round in 0..ROUNDS {
        let alone = work_done(Command::new(&workload[0]).args(&workload[1..]))?;
        for index in (0..tools.len()).map(|turn| (turn + round) % tools.len()) {
            ratios[index].push(alone / work_done(&mut recording(setup, tools[index], 4000, &[], workload)?)?);
        }
    }
    let median = |mut ratios: Vec<f64>| {
        ratios.sort_by(f64::total_cmp);
        format!("{:.1}%", 100.0 * (ratios[ROUNDS / 2] - 1.0))
    };
    Ok(ratios.into_iter().map(median).collect())
}

fn lost_samples(setup: &Setup, tool: &Tool, workload: &[OsString]) -> Cell {
    if tool.family() == "samply" {
        return Ok(None);
    }
    measure::once(&mut recording(setup, tool, 4000, &[], workload)?)?;
    let (samples, lost) = counts(setup)?;
    Ok(Some(format!("{lost} of {}", samples + lost)))
}

fn waiting(setup: &Setup, tool: &Tool) -> Cell {
    if tool.family() != "ferf" {
        return Ok(None);
    }
    measure::once(&mut recording(
        setup,
        tool,
        4000,
        &["--wall"],
        &setup.c_program("work_and_sleep", "20")?,
    )?)?;
    let folded = stdout(setup.command(&setup.ferf)?.args(["export", "--format", "folded", "-fi", FILE]));
    let weight = |part: &str| -> f64 {
        folded
            .lines()
            .filter(|line| line.contains(part))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    Ok(Some(format!(
        "{:.1} / {:.1}",
        100.0 * weight(";main;work") / weight(""),
        100.0 * weight(";main;rest") / weight("")
    )))
}
