//! `ferf record`: samples a command, running tasks or whole CPUs into a perf.data.

mod args;
mod build_ids;
pub(super) mod features;
mod keeper;
pub(super) mod output;
mod retention;
mod series;
mod values;
mod wall;

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::Context;
pub use args::Args;
use ferf_abi::live::LiveStacks;
use ferf_abi::{ByteOrder, Chunk, EventSet, Source, printable};
use ferf_analysis::unwinding;
use ferf_capture::waiting::Ledger;
use ferf_capture::{Session, Target, Totals};
use ferf_events::Plan;
use ferf_host::{Host, Linux, Stop, Workload, machine};
use ferf_perfdata::{Output, Writer};
use keeper::Keeper;
use output::Recording;
use series::Series;

use crate::control::Controlled;
use crate::measured;

pub const EXAMPLES: &str = "Examples:
  ferf record -g ./server --port 80                    a command, with call stacks
  ferf record -g -p 1234 sleep 10                      a running process, for ten seconds
  ferf record -g -p 1234 --overwrite --switch-output   its last seconds, at each 'kill -USR2' to ferf";

/// A finished recording.
pub struct Recorded {
    /// Where it is; `-` if it went to standard output.
    pub path: PathBuf,
    /// How the command ended; or the signal that stopped the recorder.
    pub status: ExitStatus,
    /// The number of samples in it.
    pub samples: u64,
    /// The share of the unwound stacks that reach their root, from 0 to 1, if any were unwound.
    pub whole_stacks: Option<f64>,
    /// The size of the recording.
    pub bytes: u64,
}

impl Recorded {
    /// The command's exit code. If a signal ended it, this process dies of the same one.
    pub fn pass_on_status(&self) -> ExitCode {
        measured::pass_on(self.status)
    }

    /// The number of samples, and the share of whole stacks.
    pub fn counts(&self) -> String {
        let whole = self
            .whole_stacks
            .map_or(String::new(), |share| format!(", {:.1}% of stacks whole", 100.0 * share));
        format!("{} samples{whole}", self.samples)
    }

    fn summary(&self) -> String {
        let (megabytes, path) =
            (self.bytes as f64 / f64::from(1 << 20), printable(self.path.as_os_str().as_bytes()));
        format!("[ ferf record: Captured and wrote {megabytes:.3} MB {path} ({}) ]", self.counts())
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let recorded = record(args, "perf.data".as_ref())?;
    say(args, &recorded.summary());
    Ok(recorded.pass_on_status())
}

fn say(args: &Args, line: &str) {
    if !args.quiet {
        let _ = writeln!(io::stderr(), "{line}");
    }
}

/// Records until the command or the attached tasks end, or a signal comes. Prints only warnings.
pub fn record(args: &Args, default_output: &Path) -> anyhow::Result<Recorded> {
    let channel = args.control.open()?;
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let path = args.output.as_deref().unwrap_or(default_output);
    let plan = plan(&*host, args)?;
    let output = output::choose(path, args.threads.is_some())?;
    args.retention.check(output)?;

    let stop = Stop::new()?;
    let mut workload = measured::prepare(&args.command, matches!(output, Output::Stdout), &stop)?;
    stop.catch_signals()?;
    let target = args.other_target().or(workload.as_ref().map(|workload| Target::Command(workload.pid())));
    let target = target.context("there is nothing to record; give a command")?;
    let options = args.session_options(&*host);
    ferf_host::note_user_signal(options.cuts.is_requested.clone())?;
    let mut session = Session::open(host.clone(), plan, &target, &options, stop.clone())?;
    session.notices().iter().for_each(|notice| say(args, &format!("ferf: {}", printable(notice.as_bytes()))));
    let mut keeper = Keeper::new(args, &mut session)?;
    let features = features::describe(&*host, args.clock());
    let live = if args.keep_stacks { None } else { session.observe_stacks(args::stack_pointer())? };
    let control = channel.and_then(|channel| {
        let (events, features) = (session.description().events.to_vec(), features.clone());
        let (remote, cuts, stop) = (session.remote()?, options.cuts.clone(), stop.clone());
        Some((Controlled { remote, events, features, cuts, stop, is_quiet: args.quiet }, channel))
    });

    // The output is made only once the command runs, so that a mistyped one costs no earlier recording.
    session.start()?;
    if let Some(workload) = &mut workload {
        workload.start().map_err(|error| ferf_capture::Error::cannot_run(&args.command[0], &error))?;
    }
    let cannot_write = || format!("cannot write {}", path.display());
    let events = &session.description().events;
    let unwinds = !args.keep_stacks && events.iter().any(|event| event.attr.has_stack_copy());
    let events = if unwinds { unwinding::stored_events(events) } else { events.to_vec() };
    let mut ledger = args.wall.ledger(&events, &target, args.switch_events);
    let events = ledger.as_ref().map_or(events, |ledger| ledger.events().to_vec());
    keeper.expect(&events);
    let cpus = machine::online_cpus(&*host).len();
    let create = || {
        let writer = Writer::create(output, ByteOrder::NATIVE, &events, features.clone(), args.compression());
        Recording::new(writer.map_err(io::Error::other)?, if args.threads.is_some() { cpus } else { 0 })
    };
    let (events, window) = (EventSet::new(events.clone()), args.retention.window(options.ring_bytes, cpus));
    let setup = series::Setup { args, path, events, window, create: &create, stop: stop.clone() };
    let mut recording = Series::create(setup).with_context(cannot_write)?;
    let listener = control.map(|(controlled, channel)| controlled.listen(channel)).transpose()?;
    let copied = copy(&mut session, &mut recording, &mut keeper, ledger.as_mut(), unwinds, live, &stop);
    let mut totals = session.totals();
    if let Some(ledger) = &ledger {
        (totals.samples, totals.sample_times) = ledger.samples();
        wall::shortfall(ledger).iter().for_each(|line| say(args, line));
    }
    let finished = recording.finish();
    let (whole_stacks, written) = (copied.with_context(cannot_write)?, finished.with_context(cannot_write)?);

    drop(listener);
    stop.release_signals();
    let status = workload.map(Workload::finish).transpose()?.flatten();
    keeper.finish().inspect(|warning| say(args, &format!("ferf: {warning}")));
    warn_of_losses(args, &totals);
    Ok(Recorded {
        path: written.path,
        status: stop.signal().map(ExitStatus::from_raw).or(status).unwrap_or_default(),
        samples: written.samples,
        whole_stacks,
        bytes: written.bytes,
    })
}

fn warn_of_losses(args: &Args, totals: &Totals) {
    let lost = totals.lost();
    if lost > 0 {
        let share = 100.0 * lost as f64 / (lost + totals.samples) as f64;
        say(
            args,
            &format!("ferf: lost {lost} samples ({share:.1}%); lower -F, or enlarge the rings with -m"),
        );
    }
}

fn plan(host: &dyn Host, args: &Args) -> anyhow::Result<Plan> {
    let specs = args
        .wall
        .events(&args.event)
        .iter()
        .map(|text| ferf_events::parse(text))
        .collect::<Result<Vec<_>, _>>()?;
    let mut plan = Plan::resolve(host, &specs.concat())?;
    args.check(plan.events().map(|event| event.origin + 1).max().unwrap_or(0))?;
    args.wall.apply(args.sampling(host)?, &mut plan)?;
    Ok(plan)
}

/// Moves the session's records to the recording. Returns the share of whole stacks, if it unwinds.
fn copy(
    session: &mut Session,
    recording: &mut Series<'_>,
    keeper: &mut Keeper,
    mut ledger: Option<&mut Ledger>,
    unwinds: bool,
    live: Option<LiveStacks>,
    stop: &Stop,
) -> anyhow::Result<Option<f64>> {
    let search = keeper.search();
    let mut write = |records: &[u8]| {
        let accounted = ledger.as_mut().map(|ledger| ledger.pass(records));
        let records = accounted.as_deref().unwrap_or(records);
        keeper.note(records);
        recording.write(records).inspect_err(|_| stop.raise())
    };
    if !unwinds {
        let mut chunk = Chunk::default();
        while session.fill(&mut chunk)? {
            write(chunk.bytes())?;
        }
        return Ok(None);
    }
    let summary =
        unwinding::run(session, &ferf_analysis::Options { search, ..Default::default() }, live, write)?;
    ledger.map_or(Ok(()), |ledger| {
        let records = ledger.finish();
        keeper.note(&records);
        recording.write(&records)
    })?;
    let unwound = Some(summary.unwound_stacks()).filter(|&stacks| stacks > 0);
    let share = unwound.map(|stacks| summary.whole_stacks() as f64 / stacks as f64);
    summary.damage.map_or(Ok(share), |damage| Err(damage.into()))
}
