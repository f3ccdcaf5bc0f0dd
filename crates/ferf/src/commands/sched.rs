//! `ferf sched`: records the scheduler's decisions, and shows who waited for a CPU.

use std::ops::RangeInclusive;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferf_analysis::sched::{self, Latencies, LatencyKey, Replayed};
use ferf_analysis::{Filter, Options};
use ferf_perfdata::Reader;
use ferf_views::notes;
use ferf_views::sched::{Timehist, TimehistSpec, write_latency};

use super::record;
use crate::input::InputArgs;
use crate::measured::{self, Cpus};
use crate::selection::NamingArgs;
use crate::{output, time_ranges};

pub const EXAMPLES: &str = "Examples:
  ferf sched record sleep 5        every CPU's switches and wake-ups, for five seconds
  ferf sched latency --sort max    who waited longest for a CPU
  ferf sched timehist -w -p 1234   each turn and wake-up of one process";

/// Beside `sched_switch`. Only its stacks are shown, so these have none.
const OTHER_EVENTS: [&str; 5] = ["stat_runtime", "process_fork", "wakeup_new", "migrate_task", "waking"];
const KEYS: [(&str, LatencyKey); 5] = [
    ("avg", LatencyKey::Mean),
    ("max", LatencyKey::Longest),
    ("switch", LatencyKey::Count),
    ("runtime", LatencyKey::Runtime),
    ("pid", LatencyKey::Id),
];
const USUAL_DEPTH: usize = 5;
/// The kernel's own limit.
const MOST_CPUS: u32 = 8192;

#[derive(clap::Subcommand)]
#[command(infer_subcommands = true)]
pub enum Args {
    /// Record every switch, wake-up and migration; takes the flags of `ferf record`
    Record(Box<record::Args>),
    /// Show how long each task waited for a CPU
    Latency(LatencyArgs),
    /// Show each turn on a CPU, with the wait before it
    Timehist(Box<TimehistArgs>),
}

#[derive(clap::Args)]
pub struct LatencyArgs {
    #[command(flatten)]
    input: InputArgs,
    /// What orders the rows, the greatest first
    #[arg(
        short,
        long,
        value_name = "KEY,...",
        value_delimiter = ',',
        default_value = "avg,max,switch,runtime"
    )]
    #[arg(value_parser = PossibleValuesParser::new(KEYS.map(|(name, _)| name)).try_map(key))]
    sort: Vec<LatencyKey>,
    /// Give each thread a row, and not each name
    #[arg(short, long)]
    pids: bool,
    /// Only delays that end in this span: START,STOP in seconds, or 10%-20%
    #[arg(long, value_name = "RANGE")]
    time: Option<String>,
}

#[derive(clap::Args)]
pub struct TimehistArgs {
    #[command(flatten)]
    input: InputArgs,
    /// Show only each task's sums
    #[arg(short, long)]
    summary: bool,
    /// Show the sums after the lines
    #[arg(short = 'S', long)]
    with_summary: bool,
    /// Show wake-ups
    #[arg(short, long)]
    wakeups: bool,
    /// Show migrations
    #[arg(short = 'M', long)]
    migrations: bool,
    /// Show the task that runs next
    #[arg(short, long)]
    next: bool,
    /// Mark each line's CPU in a row of them
    #[arg(short = 'V', long)]
    cpu_visual: bool,
    /// Show the state in which a turn leaves its task, and sum waits by it
    #[arg(long)]
    state: bool,
    /// Show priorities
    #[arg(long)]
    show_prio: bool,
    /// Show five callers, or as many as --max-stack says, if stacks were recorded (the default)
    #[arg(short = 'g', long, overrides_with = "no_call_graph")]
    call_graph: bool,
    /// Show no callers
    #[arg(long)]
    no_call_graph: bool,
    /// Only these processes
    #[arg(short, long, value_delimiter = ',', value_name = "PID,...")]
    pid: Vec<i32>,
    /// Only these threads
    #[arg(short, long, value_delimiter = ',', value_name = "TID,...")]
    tid: Vec<i32>,
    /// Only these CPUs
    #[arg(short = 'C', long, value_parser = measured::cpus, value_name = "CPU,...")]
    cpu: Vec<Cpus>,
    /// Only this span: START,STOP in seconds, or 10%-20%
    #[arg(long, value_name = "RANGE")]
    time: Option<String>,
    #[command(flatten)]
    naming: NamingArgs,
}

fn key(name: String) -> Result<LatencyKey, &'static str> {
    KEYS.into_iter().find(|(known, _)| *known == name).map(|(_, key)| key).ok_or("no such key")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let replayed = match args {
        Args::Record(mut args) => {
            ensure!(
                args.watch_all_cpus(),
                "a task's delays show only in other tasks' events; leave out -p and -t, and give them to timehist"
            );
            args.event.push("sched:sched_switch".into());
            args.event.extend(OTHER_EVENTS.map(|name| format!("sched:sched_{name}/call-graph=no/")));
            return record::run(&args);
        }
        Args::Latency(args) => latency(&args)?,
        Args::Timehist(args) => timehist(&args)?,
    };
    let summary = &replayed.summary;
    output::warn(notes::about_input(summary));
    output::warn(
        (summary.lost() > 0).then(|| "times in which events were lost are unknown, and are in no sum".into()),
    );
    Ok(ExitCode::SUCCESS)
}

fn span(text: Option<&str>, reader: &Reader) -> anyhow::Result<RangeInclusive<u64>> {
    let Some(text) = text else { return Ok(0..=u64::MAX) };
    match &time_ranges::parse(text, reader)?[..] {
        [only] => Ok(only.clone()),
        _ => bail!("sched takes one range in --time"),
    }
}

fn latency(args: &LatencyArgs) -> anyhow::Result<Replayed> {
    let mut reader = args.input.open()?;
    let (times, mut latencies) = (span(args.time.as_deref(), &reader)?, Latencies::default());
    let replayed = sched::replay(&mut reader, &Options::default(), 0, |moment| {
        if times.contains(&moment.time) {
            latencies.note(moment);
        }
        Ok(())
    })?;
    let rows = latencies.rows(&replayed.threads, !args.pids, &args.sort);
    output::to_stdout(|out| write_latency(out, &rows, replayed.recorded.runtimes))?;
    output::warn(
        rows.is_empty().then(|| "no task was seen both to wake and to run; record for longer".into()),
    );
    Ok(replayed)
}

fn timehist(args: &TimehistArgs) -> anyhow::Result<Replayed> {
    let mut reader = args.input.open()?;
    let cpus = args.cpu.iter().flat_map(|list| &list.0).copied().collect();
    let spec = TimehistSpec {
        lines: !args.summary,
        wakeups: args.wakeups,
        migrations: args.migrations,
        next: args.next,
        cpu_marks: args.cpu_visual,
        states: args.state,
        priorities: args.show_prio,
        filter: Filter { pids: args.pid.clone(), tids: args.tid.clone(), cpus, ..Filter::default() },
        times: span(args.time.as_deref(), &reader)?,
        cpus: reader.header().features.cpu_counts.as_ref().map_or(0, |counts| counts.online.min(MOST_CPUS)),
    };
    let mut options = args.naming.options()?;
    let depth = options.max_stack.take().unwrap_or(USUAL_DEPTH);
    let depth = if args.no_call_graph || args.summary { 0 } else { depth };
    let mut timehist = Timehist::new(&spec);
    Ok(output::to_stdout(|out| {
        let replayed = sched::replay(&mut reader, &options, depth, |moment| timehist.write(out, moment));
        if let Ok(replayed) = &replayed
            && (args.summary || args.with_summary)
        {
            timehist.write_summary(out, replayed)?;
        }
        Ok(replayed)
    })??)
}
