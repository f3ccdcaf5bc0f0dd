//! `ferf record`: samples a command, running tasks or whole CPUs into a perf.data.

mod args;
mod build_ids;
pub(super) mod features;
pub(super) mod filters;
pub(super) mod keeper;
pub(super) mod output;
mod recorded;
#[cfg(all(test, target_arch = "x86_64"))]
mod register_tests;
mod registers;
mod resctrl;
mod retention;
mod series;
mod stages;
mod trace;
#[cfg(test)]
mod trace_tests;
mod users;
pub(super) mod values;
mod wall;

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::Context;
pub use args::{Args, call_graph, elf_machine, stack_pointer};
use ferf_abi::{ByteOrder, EventSet, Source, printable};
use ferf_capture::{Session, Target};
use ferf_events::Plan;
use ferf_host::{Host, Linux, Stop, Workload, machine};
use ferf_perfdata::{Output, Writer};
use ferf_views::raw::{EventDetail, write_events};
use output::Recording;
pub use recorded::Recorded;
pub use registers::is_register_list;
use series::Series;
use stages::Stages;
pub use wall::CLOCK_MONOTONIC;

use crate::control::Controlled;
use crate::{measured, probed};

pub const EXAMPLES: &str = "Examples:
  ferf record -g ./server --port 80                    a command, with call stacks
  ferf record -g -p 1234 sleep 10                      a running process, for ten seconds
  ferf record -g -p 1234 --overwrite --switch-output   its last seconds, at each 'kill -USR2' to ferf
  ferf record -a -e 'block:*' sleep 10                 tracepoints, on every CPU
  ferf record -e intel_pt//u ./parser input.json       every branch that it takes, on an Intel CPU";

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if let Some(block) = args.registers.listed_block() {
        let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
        let line = registers::available(&host, &plan(&*host, args, &args.event)?, block)?;
        crate::output::to_stdout(|out| writeln!(out, "{line}"))?;
        return Ok(ExitCode::SUCCESS);
    }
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
    record_on(Arc::new(Linux::from_environment()), args, default_output)
}

fn record_on(host: Arc<dyn Host>, args: &Args, default_output: &Path) -> anyhow::Result<Recorded> {
    let channel = args.control.open()?;
    let path = args.output.as_deref().unwrap_or(default_output);
    let forms = probed::forms(&*host, &args.event, args.other_target(), &args.command, args.quiet)?;
    let mut plan = plan(&*host, args, &forms.texts)?;
    let kept_registers = args.registers.apply(&host, &mut plan)?;
    let is_traced = plan.tracer().is_some();
    let output = output::choose(path, args.threads.is_some())?;
    args.retention.check(output)?;

    let stop = Stop::new()?;
    let mut workload = measured::prepare(&args.command, matches!(output, Output::Stdout), &stop)?;
    stop.catch_signals()?;
    let target =
        args.present_target(&*host)?.or(workload.as_ref().map(|workload| Target::Command(workload.pid())));
    let target = target.context("there is nothing to record; give a command")?;
    let options = args.session_options(&*host)?;
    ferf_host::note_user_signal(options.cuts.is_requested.clone())?;
    let mut session = Session::open(host.clone(), plan, &target, &options, stop.clone())?;
    session.notices().iter().for_each(|notice| say(args, &format!("ferf: {}", printable(notice.as_bytes()))));
    let mut stages = Stages::new(args, &mut session, &target, is_traced, kept_registers)?;
    let mut features = features::describe(&*host, args.clock());
    features.tracing_data = session.description().tracing_data.clone();
    if args.verbose {
        let _ = write_events(
            &mut io::stderr(),
            &session.description().events,
            &features,
            EventDetail::Attr,
            false,
        );
    }
    let control = channel.and_then(|channel| {
        let (events, features) = (session.description().events.to_vec(), features.clone());
        let (remote, cuts, stop) = (session.remote()?, options.cuts.clone(), stop.clone());
        Some((Controlled { remote, events, features, cuts, stop, is_quiet: args.quiet }, channel))
    });

    let readings = resctrl::Readings::start(&host, args, &mut session, &target, &stop)?;

    // The output is made only once the command runs, so that a mistyped one costs no earlier recording.
    session.start()?;
    if let Some(workload) = &mut workload {
        workload.start().map_err(|error| ferf_capture::Error::cannot_run(&args.command[0], &error))?;
    }
    let cannot_write = || format!("cannot write {}", path.display());
    let (events, cpus) = (stages.events.clone(), machine::online_cpus(&*host).len());
    let create = || {
        let writer = Writer::create(output, ByteOrder::NATIVE, &events, features.clone(), args.compression());
        Recording::new(writer.map_err(io::Error::other)?, if args.threads.is_some() { cpus } else { 0 })
    };
    let (events, window) = (EventSet::new(events.clone()), args.retention.window(options.ring_bytes, cpus));
    let setup = series::Setup { args, path, events, window, create: &create, stop: stop.clone() };
    let mut recording = Series::create(setup).with_context(cannot_write)?;
    let listener = control.map(|(controlled, channel)| controlled.listen(channel)).transpose()?;
    let copied = stages.copy(&mut session, &mut recording, &stop);
    let last = readings.map_or(Ok(()), |readings| recording.write(&readings.finish(args)));
    let finished = last.and(recording.finish());
    let (whole_stacks, written) = (copied.with_context(cannot_write)?, finished.with_context(cannot_write)?);

    drop(listener);
    stop.release_signals();
    let status = workload.map(Workload::finish).transpose()?.flatten();
    stages.finish(args, &session);
    let trace_bytes = is_traced.then_some(session.totals().trace_bytes);
    Ok(Recorded {
        path: written.path,
        status: stop.signal().map(ExitStatus::from_raw).or(status).unwrap_or_default(),
        samples: written.samples,
        whole_stacks,
        trace_bytes,
        bytes: written.bytes,
    })
}

fn plan(host: &dyn Host, args: &Args, events: &[String]) -> anyhow::Result<Plan> {
    let specs = args
        .wall
        .events(events)
        .iter()
        .map(|text| ferf_events::parse_for(host, text))
        .collect::<Result<Vec<_>, _>>()?;
    let mut plan = Plan::resolve(host, &specs.concat())?;
    args.check(plan.events().map(|event| event.origin + 1).max().unwrap_or(0))?;
    args.check_trace(&plan)?;
    let mut sampling = args.sampling(host)?;
    if let Some(tracer) = plan.tracer() {
        sampling = sampling.for_trace(&tracer.attr, args.per_thread);
    }
    args.wall.apply(sampling, &mut plan)?;
    args.filters.apply(host, &mut plan, &specs, 0, !args.watches_cpus())?;
    args.calls.as_ref().map_or(Ok(()), |calls| calls.apply(&mut plan))?;
    Ok(plan)
}
