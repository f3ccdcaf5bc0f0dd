//! `ferf compare`: run two commands in turn, and say how they differ.

mod difference;
mod table;

use std::collections::HashSet;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use difference::Measure;
use ferf_abi::printable;
use ferf_capture::{Counted, count_command};
use ferf_counts::{Count, Layout};
use ferf_events::CountingPlan;
use ferf_host::{Host, Linux};

use crate::output;

const USUAL_EVENTS: &str = "page-faults,context-switches,instructions,cycles,branches,branch-misses";
/// Without `--runs`, quick commands are repeated for this long, within these bounds.
const USUAL_TIME: Duration = Duration::from_secs(3);
const FEWEST_RUNS: u32 = 10;
const MOST_RUNS: u32 = 1000;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf compare './old input.txt' './new input.txt'")]
pub struct Args {
    /// The baseline, as one word
    #[arg(value_name = "CMD A")]
    a: String,
    /// The command to set against it
    #[arg(value_name = "CMD B")]
    b: String,
    /// Measured runs of each [default: at least 10, and up to 1000 in 3 seconds]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    runs: Option<u32>,
    /// Runs of each that come first and are not measured
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    warmup: u32,
    /// Events to count in place of the usual ones
    #[arg(short, long, value_name = "EVENTS")]
    event: Vec<String>,
    /// The confidence of the intervals
    #[arg(long, value_name = "PERCENT", default_value_t = 95.0)]
    confidence: f64,
    /// Send what the commands print to standard error
    #[arg(long)]
    show_output: bool,
    /// Print JSON, with the value of each run
    #[arg(short, long)]
    json: bool,
}

impl Args {
    fn commands(&self) -> [(&'static str, &str); 2] {
        [("A", &self.a), ("B", &self.b)]
    }

    /// If one command needs a shell, both get one, so that its cost is no difference.
    fn needs_shell(&self) -> bool {
        self.commands().iter().any(|(_, text)| {
            text.contains(|character| "|&;<>()$`\\\"'*?[]{}#~!\n".contains(character))
                || text.split_ascii_whitespace().next().is_some_and(|first| first.contains('='))
        })
    }

    fn command(&self, text: &str) -> Command {
        let words: Vec<_> = if self.needs_shell() {
            vec!["/bin/sh", "-c", text]
        } else {
            text.split_ascii_whitespace().collect()
        };
        let sink = || if self.show_output { Stdio::from(std::io::stderr()) } else { Stdio::null() };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(sink()).stderr(sink());
        command
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!((50.0..100.0).contains(&args.confidence), "--confidence is a percentage from 50 to below 100");
    for (letter, text) in args.commands() {
        ensure!(!text.trim().is_empty(), "command {letter} is empty");
    }
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let events = if args.event.is_empty() { USUAL_EVENTS.into() } else { args.event.join(",") };
    let plan = CountingPlan::resolve(&*host, &ferf_events::parse_for(&*host, &events)?)?;
    for round in 0..args.warmup {
        run_both(args, &host, &plan, round)?;
    }
    let (start, mut measures) = (Instant::now(), Vec::new());
    for round in 0..args.runs.unwrap_or(MOST_RUNS) {
        if args.runs.is_none() && round >= FEWEST_RUNS && round % 2 == 0 && start.elapsed() > USUAL_TIME {
            break;
        }
        for (side, counted) in run_both(args, &host, &plan, round)?.iter().enumerate() {
            add_run(&mut measures, side, counted);
        }
    }
    let write = if args.json { table::write_json } else { table::write_text };
    output::to_stdout(|out| write(out, args, &measures))?;
    Ok(ExitCode::SUCCESS)
}

/// They take turns at going first, since a run inherits the caches of the one before.
fn run_both(
    args: &Args,
    host: &Arc<dyn Host>,
    plan: &CountingPlan,
    round: u32,
) -> anyhow::Result<[Counted; 2]> {
    let run = |side: usize| {
        let (letter, text) = args.commands()[side];
        let name = format!("command {letter}, '{}',", printable(text.as_bytes()));
        let counted =
            count_command(host, plan, args.command(text)).with_context(|| format!("{name} did not start"))?;
        let hint = if args.show_output { "" } else { "; see what it prints with --show-output" };
        ensure!(counted.status.success(), "{name} failed with {}{hint}", counted.status);
        if let Some(refusal) = counted.counters.iter().find_map(|counter| counter.refusal.as_ref()) {
            ensure!(args.event.is_empty(), "{refusal}");
        }
        Ok(counted)
    };
    if round.is_multiple_of(2) {
        Ok([run(0)?, run(1)?])
    } else {
        let second = run(1)?;
        Ok([run(0)?, second])
    }
}

fn add_run(measures: &mut Vec<Measure>, side: usize, counted: &Counted) {
    let mut add = |name: &str, unit: &str, value: Result<f64, &'static str>, is_estimate: bool| {
        let known = measures.iter().position(|measure| measure.name == name);
        let index = known.unwrap_or_else(|| {
            measures.push(Measure { name: name.into(), unit: unit.into(), ..Default::default() });
            measures.len() - 1
        });
        let measure = &mut measures[index];
        measure.is_estimate |= is_estimate;
        match value {
            Ok(value) => measure.values[side].push(value),
            Err(reason) => measure.why_unknown = Some(reason),
        }
    };
    let usage = counted.usage;
    for (name, time) in
        [("elapsed", counted.elapsed), ("user time", usage.user), ("system time", usage.system)]
    {
        add(name, "s", Ok(time.as_secs_f64()), false);
    }
    add("peak memory", "B", Ok(usage.peak_bytes as f64), false);
    let mut seen = HashSet::new();
    // An event that was asked for twice is still one value of this run.
    for row in Layout::default().rows(&counted.counters).iter().filter(|row| seen.insert(&row.name)) {
        let reason =
            if row.count == Count::NotSupported { "not supported" } else { "not counted in every run" };
        add(&row.name, &row.unit, row.count.value().ok_or(reason), row.raw.running < row.raw.enabled);
    }
}
