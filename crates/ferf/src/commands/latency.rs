//! `ferf latency`: a histogram of one function's durations.

use std::ffi::OsString;
use std::hint::black_box;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use ferf_abi::{Chunk, Source, printable};
use ferf_capture::{Options, Session, Target, parse_mapping};
use ferf_events::{Plan, Sampling};
use ferf_host::{Host, Linux, Stop, Workload, machine};
use ferf_probes::latency::{Durations, Method, Stopwatch};
use ferf_probes::{Limits, Point, Registry, Subject, find_binary};
use ferf_unwind::Arch;
use serde_json::json;

use crate::measured::{self, TargetArgs};
use crate::{output, probed};

pub const EXAMPLES: &str = "Examples:
  ferf latency ./server:handle -- ./server --port 80   until the command ends
  ferf latency libc:malloc -p 1234 -- sleep 10         a running process, for ten seconds
  ferf latency --json libssl:SSL_read -a               every process, until Ctrl-C";

const RING_BYTES: usize = 4 << 20;
const IDLE_CALLS: u32 = 300;
const BAR_WIDTH: u64 = 40;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// A path, a program on PATH or a library, and a function in it
    #[arg(value_name = "BINARY:FUNCTION")]
    function: String,
    #[command(flatten)]
    target: TargetArgs,
    /// Print JSON, and send the command's output to standard error
    #[arg(long)]
    json: bool,
    /// The size of each CPU's ring, in pages
    #[arg(short, long, value_name = "PAGES", value_parser = clap::value_parser!(u16).range(1..))]
    mmap_pages: Option<u16>,
    /// The command to run
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The calls that were timed.
struct Timed {
    durations: Durations,
    lost: u64,
}

/// What the probes add to a call, in nanoseconds.
struct Overhead {
    to_duration: u64,
    to_program: u64,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let (binary, function) =
        args.function.split_once(':').context("write BINARY:FUNCTION, such as libc:malloc")?;
    args.target.check(1)?;
    let other = args.target.other(args.command.is_empty());
    let path = find_binary(binary, &probed::files(&*host, other.as_ref(), &args.command))?;
    let mut notices = Vec::new();
    let mut stopwatch =
        Subject::file(&path, Limits::default())?.stopwatch(&Point::parse(function)?, &mut notices)?;
    output::warn(probed::distinct(notices));

    let temporary = Registry::open(&*host)?.add_temporary(&mut stopwatch.probes)?;
    let stop = Stop::new()?;
    let mut workload = measured::prepare(&args.command, args.json, &stop)?;
    stop.catch_signals()?;
    let target = other
        .or(workload.as_ref().map(|it| Target::Command(it.pid())))
        .context("give a command, -p or -a")?;
    let options = Options {
        inherits: !args.target.no_inherit && args.target.tid.is_empty(),
        ring_bytes: Some(args.mmap_pages.map_or(RING_BYTES, |pages| usize::from(pages) * host.page_size())),
        ..Options::default()
    };
    let timed = time(&host, &stopwatch, &target, &options, &stop, || {
        let started = workload.as_mut().map_or(Ok(()), Workload::start);
        Ok(started.map_err(|error| ferf_capture::Error::cannot_run(&args.command[0], &error))?)
    })?;
    stop.release_signals();
    let status = workload.map(Workload::finish).transpose()?.flatten();
    drop(temporary);

    // The kernel single-steps the first instruction of `idle`, but may emulate this function's, which costs less.
    let shortest = timed.durations.histogram.extremes.map_or(u64::MAX, |(least, _)| least);
    let overhead = overhead(&host, stopwatch.method)
        .map(|it| Overhead { to_duration: it.to_duration.min(shortest), ..it });
    output::to_stdout(|out| match args.json {
        true => writeln!(out, "{:#}", as_json(&args.function, &timed, stopwatch.method, overhead.ok())),
        false => print(out, &args.function, &timed, &overhead),
    })?;
    Ok(measured::pass_on(stop.signal().map(ExitStatus::from_raw).or(status).unwrap_or_default()))
}

/// Opens the probes' events, calls `begin`, and matches their samples until `stop` is raised.
fn time(
    host: &Arc<dyn Host>,
    stopwatch: &Stopwatch,
    target: &Target,
    options: &Options,
    stop: &Stop,
    begin: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<Timed> {
    let [_, _, machine] = machine::uname();
    let [stack_pointer, _] =
        Arch::from_uname(&machine).context("this machine's registers are not known")?.pointer_numbers();
    let names = stopwatch.probes.each_ref().map(|probe| format!("{}:{}", probe.group, probe.event));
    // As a group, the two start and stop at the same moment.
    let mut plan = Plan::resolve(&**host, &ferf_events::parse(&format!("{{{}}}", names.join(",")))?)?;
    Sampling::default().apply(&mut plan);
    plan.events_mut().for_each(|event| stopwatch.prepare(&mut event.attr, stack_pointer));
    let mut session = Session::open(host.clone(), plan, target, options, stop.clone())?;
    output::warn(probed::distinct(session.notices().into()));
    session.start()?;
    begin()?;
    let (mut pairs, mut chunk) = (stopwatch.pairs(), Chunk::default());
    while session.fill(&mut chunk)? {
        pairs.take(&session.description().events, &chunk);
    }
    let lost = session.totals().lost();
    Ok(Timed { durations: pairs.finish(lost > 0), lost })
}

/// As near to nothing as a function with two places to probe can be.
#[inline(never)]
extern "C" fn idle(value: u32) -> u32 {
    value ^ 0x1d1e
}

/// Times [`idle`] in the same way.
fn overhead(host: &Arc<dyn Host>, method: Method) -> anyhow::Result<Overhead> {
    let function = black_box(idle as extern "C" fn(u32) -> u32);
    let (address, maps) = (function as usize as u64, host.read("/proc/self/maps")?);
    let mut mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(0, line));
    let own =
        mappings.find(|it| address.wrapping_sub(it.start) < it.len).context("ferf's code is not mapped")?;
    let subject = Subject::file(&PathBuf::from("/proc/self/exe"), Limits::default())?;
    let mut stopwatch = subject.idle_stopwatch(address - own.start + own.pgoff, method)?;
    let _temporary = Registry::open(&**host)?.add_temporary(&mut stopwatch.probes)?;
    let (stop, mut costs) = (Stop::new()?, Vec::new());
    let target = Target::Threads(vec![std::process::id().cast_signed()]);
    let options = Options { is_per_thread: true, ring_bytes: Some(256 << 10), ..Options::default() };
    let timed = time(host, &stopwatch, &target, &options, &stop, || {
        costs.extend((0..IDLE_CALLS).map(|value| {
            let start = Instant::now();
            black_box(function(value));
            start.elapsed()
        }));
        stop.raise();
        Ok(())
    })?;
    costs.sort_unstable();
    let to_duration =
        timed.durations.histogram.percentile(50).context("no call of the empty function was seen")?;
    Ok(Overhead { to_duration, to_program: costs[costs.len() / 2].as_nanos().try_into()? })
}

/// Three digits and a unit.
fn worded(nanoseconds: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    let Some((size, unit)) = units.into_iter().find(|(size, _)| nanoseconds as f64 >= *size) else {
        return format!("{nanoseconds} ns");
    };
    let value = nanoseconds as f64 / size;
    format!("{value:.*} {unit}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

fn print(
    out: &mut dyn Write,
    name: &str,
    timed: &Timed,
    overhead: &anyhow::Result<Overhead>,
) -> io::Result<()> {
    let Durations { histogram, unmatched } = &timed.durations;
    writeln!(out, "{}: {} calls", printable(name.as_bytes()), histogram.count())?;
    if let Some((least, most)) = histogram.extremes {
        let [median, p99] = [50, 99].map(|percent| worded(histogram.percentile(percent).unwrap_or(most)));
        writeln!(out, "  min {}   median {median}   p99 {p99}   max {}\n", worded(least), worded(most))?;
        let buckets = histogram.buckets();
        let fullest = buckets.iter().map(|(_, count)| *count).max().unwrap_or(1);
        for (range, count) in buckets {
            let bar = "#".repeat((count * BAR_WIDTH).div_ceil(fullest) as usize);
            writeln!(
                out,
                "{}",
                format!("  {:>8} - {:<8} {count:>10}  {bar}", worded(range.start), worded(range.end))
                    .trim_end()
            )?;
        }
        writeln!(out)?;
    }
    if *unmatched > 0 {
        writeln!(
            out,
            "{unmatched} more calls are unmatched: they were still running, were left by longjmp or an exception, or met a loss."
        )?;
    }
    if timed.lost > 0 {
        writeln!(
            out,
            "{} events were lost, so calls are missing, long ones most of all; raise -m.",
            timed.lost
        )?;
    }
    match overhead {
        Ok(it) => writeln!(
            out,
            "The probes add up to about {} to each duration, and slow each call by up to {}.",
            worded(it.to_duration),
            worded(it.to_program)
        ),
        Err(error) => writeln!(out, "What the probes add is not known: {error:#}."),
    }
}

fn as_json(name: &str, timed: &Timed, method: Method, overhead: Option<Overhead>) -> serde_json::Value {
    let Durations { histogram, unmatched } = &timed.durations;
    let buckets = histogram
        .buckets()
        .into_iter()
        .map(|(range, count)| json!({"from_ns": range.start, "to_ns": range.end, "count": count}));
    json!({
        "function": name,
        "method": if method == Method::ReturnProbe { "return probe" } else { "return instructions" },
        "count": histogram.count(),
        "unmatched": unmatched,
        "lost_events": timed.lost,
        "min_ns": histogram.extremes.map(|(least, _)| least),
        "median_ns": histogram.percentile(50),
        "p99_ns": histogram.percentile(99),
        "max_ns": histogram.extremes.map(|(_, most)| most),
        "total_ns": u64::try_from(histogram.total).ok(),
        "added_to_duration_ns": overhead.as_ref().map(|it| it.to_duration),
        "added_to_caller_ns": overhead.as_ref().map(|it| it.to_program),
        "buckets": buckets.collect::<Vec<_>>(),
    })
}
