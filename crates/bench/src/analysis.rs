//! `report` and `script`, beside the faster perf, on recordings that perf made.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::measure::{self, Cost};
use crate::setup::Setup;

/// The longest that either perf is waited for.
const MAX_SECONDS: f64 = 180.0;

const FLAT: (&str, &[&str]) = ("flat report", &["report", "--stdio", "--no-children", "-g", "none"]);
const REPORT: (&str, &[&str]) = ("report", &["report", "--stdio"]);
const SCRIPT: (&str, &[&str]) = ("script", &["script"]);

pub struct Recording {
    pub name: &'static str,
    pub file: &'static str,
    pub flags: &'static [&'static str],
    pub workload: fn(&Setup) -> anyhow::Result<Vec<OsString>>,
    pub jobs: &'static [(&'static str, &'static [&'static str])],
}

const RECORDINGS: [Recording; 4] = [
    Recording {
        name: "threaded C++, frame pointers",
        file: "threads.data",
        flags: &["-g", "-F", "20000"],
        workload: |setup| setup.threads(12),
        jobs: &[FLAT, REPORT, SCRIPT],
    },
    Recording {
        name: "CPython, DWARF",
        file: "python.data",
        flags: &["--call-graph", "dwarf", "-F", "4000", "-m", "16M"],
        workload: |setup| setup.python(8),
        jobs: &[REPORT, SCRIPT],
    },
    Recording {
        name: "cargo build --release, frame pointers",
        file: "cargo-release.data",
        flags: &["-g", "-F", "10000"],
        workload: |setup| setup.cargo_build("release-build", "--release"),
        jobs: &[FLAT, REPORT, SCRIPT],
    },
    Recording {
        name: "cargo build, DWARF",
        file: "cargo-debug.data",
        flags: &["--call-graph", "dwarf", "-F", "1500", "-m", "16M"],
        workload: |setup| setup.cargo_build("debug-build", crate::setup::UNOPTIMIZED),
        jobs: &[REPORT, SCRIPT],
    },
];

const REGISTERS: Recording = Recording {
    name: "threaded C++, user registers",
    file: "registers.data",
    flags: &["--user-regs", "-F", "20000"],
    workload: |setup| setup.threads(26),
    jobs: &[("script -F uregs", &["script", "-F", "uregs"])],
};

const SYSTEM_CALLS: Recording = Recording {
    name: "dd, system calls",
    file: "system-calls.data",
    flags: &["-e", "raw_syscalls:*", "-m", "4M"],
    workload: |_| {
        Ok(["dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=500000"].map(OsString::from).into())
    },
    jobs: &[SCRIPT, REPORT],
};

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    table(setup, only, "analysis", &RECORDINGS)?;
    table(setup, only, "tracepoints", &[SYSTEM_CALLS])?;
    table(setup, only, "registers", &[REGISTERS])
}

fn table(setup: &Setup, only: &str, topic: &str, recordings: &[Recording]) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    let (mut speeds, mut memories) = (Vec::new(), Vec::new());
    for recording in recordings {
        for (job, arguments) in recording
            .jobs
            .iter()
            .filter(|(job, _)| format!("{topic}: {}: {job}", recording.name).contains(only))
        {
            let file = record(setup, recording)?;
            let arguments: Vec<OsString> =
                arguments.iter().map(OsString::from).chain(["-i".into(), file.clone().into()]).collect();
            let ours = measure::median(setup.command(&setup.ferf)?.args(&arguments))?
                .context("ferf ran out of time")?;
            let (perf, theirs) = faster_perf(setup, &arguments)?;
            let speed = theirs.seconds / ours.seconds;
            let title = format!("{}, {}", recording.name, size(setup, &file)?);
            let row = format!("| {title} | {job} | {theirs} ({perf}) | {ours} | {speed:.1}x |");
            eprintln!("{row}");
            rows.push(row);
            speeds.push(speed);
            memories.push(ours.peak_bytes as f64 / theirs.peak_bytes as f64);
        }
    }
    if !rows.is_empty() {
        println!(
            "| Recording | Job | The faster perf | ferf | Speed |\n| --- | --- | --- | --- | --- |\n{}\n",
            rows.join("\n")
        );
        let mean = (speeds.iter().map(|speed| speed.ln()).sum::<f64>() / speeds.len() as f64).exp();
        let (worst, memory) =
            (speeds.into_iter().fold(f64::MAX, f64::min), memories.into_iter().fold(0.0, f64::max));
        println!(
            "Geometric mean {mean:.1}x, worst job {worst:.1}x; at most {:.0}% of perf's memory.\n",
            100.0 * memory
        );
    }
    Ok(())
}

/// The older perf records, since it cannot read the newer one's files.
pub fn record(setup: &Setup, recording: &Recording) -> anyhow::Result<PathBuf> {
    let file = setup.dir.join(recording.file);
    if !file.exists() {
        eprintln!("recording {}", recording.name);
        let (mut perf, unfinished) = (setup.command(&setup.perfs[1])?, file.with_extension("part"));
        let event = if recording.flags.contains(&"-e") { None } else { Some("-ecpu-clock") };
        perf.args(["record", "-N", "-o"]).arg(&unfinished).args(event).args(recording.flags).arg("--");
        measure::once(perf.args((recording.workload)(setup)?))?;
        fs::rename(unfinished, &file)?;
    }
    Ok(file)
}

/// A perf that has already taken longer than the other is stopped.
pub fn faster_perf<'a>(setup: &'a Setup, arguments: &[OsString]) -> anyhow::Result<(&'a str, Cost)> {
    let mut best: Option<(&str, Cost)> = None;
    for perf in &setup.perfs {
        let limit = best.map_or(MAX_SECONDS, |(_, cost)| cost.seconds + 0.2);
        let cost =
            measure::median(&mut measure::with_time_limit(setup.command(perf)?.args(arguments), limit))?;
        best = cost
            .filter(|cost| best.is_none_or(|(_, best)| cost.seconds < best.seconds))
            .map(|cost| (&*perf.name, cost))
            .or(best);
    }
    best.with_context(|| format!("neither perf finished {arguments:?} in {MAX_SECONDS} s"))
}

fn size(setup: &Setup, file: &Path) -> anyhow::Result<String> {
    let samples =
        ferf_testkit::stdout(setup.command(&setup.ferf)?.args(["script", "-F", "tid", "-i"]).arg(file))
            .lines()
            .count();
    Ok(format!("{}k samples, {} MB", samples / 1000, fs::metadata(file)?.len() / 1_000_000))
}
