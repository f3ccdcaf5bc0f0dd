//! Prints calls as they are made.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::{io, panic, thread};

use anyhow::{Context, ensure};
use ferf_abi::live::LiveStacks;
use ferf_abi::{AttrFlags, Chunk, Damage, Description, EventSet, SampleType, Source, printable};
use ferf_analysis::{Options, Summary, unwinding};
use ferf_capture::{Session, Target};
use ferf_events::{CallGraph, Plan, Sampling};
use ferf_host::{Host, Linux, Stop, Workload};
use ferf_views::{notes, trace};

use super::args::{Args, Events};
use super::calls::Calls;
use super::{destination, open_files};
use crate::commands::record;
use crate::{measured, output};

/// Batches of unwound records that may wait to be printed.
const BACKLOG: usize = 64;

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let events = args.events()?;
    let (mut spec, options) = (args.spec(&events), args.naming.options()?);
    let calls = events.calls.as_ref().map(|selection| Calls::new(selection, spec.has_lines)).transpose()?;
    let other_target = args.target.other(args.command.is_empty());
    let plan =
        plan(&*host, args, &events, calls.as_ref(), matches!(other_target, Some(Target::Cpus { .. })))?;

    let stop = Stop::new()?;
    let mut workload = measured::prepare(&args.command, false, &stop)?;
    stop.catch_signals()?;
    let target = other_target.or(workload.as_ref().map(|workload| Target::Command(workload.pid())));
    let target = target.context("there is nothing to trace; give a command")?;
    let session_options = ferf_capture::Options {
        inherits: !args.target.no_inherit && args.target.tid.is_empty(),
        ring_bytes: args.mmap_pages.map(|size| size.bytes(host.page_size())),
        elf_machine: record::elf_machine(),
        system_calls: calls.map(|calls| calls.session),
        hides_own_samples: true,
        ..Default::default()
    };
    let mut session = Session::open(host.clone(), plan, &target, &session_options, stop.clone())?;
    output::warn(session.notices().iter().map(|notice| printable(notice.as_bytes()).into()));
    let live = session.observe_stacks(record::stack_pointer())?;
    let mut out = destination(args)?;

    let files = open_files::read(&*host, &target);
    session.start()?;
    spec.descriptors = open_files::unchanged(&files, &open_files::read(&*host, &target));
    if let Some(workload) = &mut workload {
        workload.start().map_err(|error| ferf_capture::Error::cannot_run(&args.command[0], &error))?;
    }
    let print = |source: &mut dyn Source| {
        trace::write(&mut out, source, &options, &spec, &|| stop.raise()).inspect_err(|_| stop.raise())
    };
    let summary = with_stacks_unwound(&mut session, &options, live, print)?;

    stop.release_signals();
    let status = workload.map(Workload::finish).transpose()?.flatten();
    output::warn(notes::about_stacks(&summary));
    output::warn_of_damage(summary.damage);
    let lost = session.totals().lost();
    if lost > 0 {
        output::warn([format!("lost {lost} events; give a larger -m, or choose fewer calls with -e")]);
    }
    drop(session);
    Ok(measured::pass_on(stop.signal().map(ExitStatus::from_raw).or(status).unwrap_or_default()))
}

fn plan(
    host: &dyn Host,
    args: &Args,
    events: &Events,
    calls: Option<&Calls>,
    watches_cpus: bool,
) -> anyhow::Result<Plan> {
    let texts = events.tracepoints.iter().cloned().chain(calls.map(|_| Calls::events()));
    let parse =
        |text: String| if text.is_empty() { Ok(Vec::new()) } else { ferf_events::parse_for(host, &text) };
    let specs = texts.map(parse).collect::<Result<Vec<_>, _>>()?;
    let mut plan = Plan::resolve(host, &specs.concat())?;
    if let Some(event) = plan.events().find(|event| event.tracepoint.is_none()) {
        anyhow::bail!("{} is no tracepoint; use `ferf record` for it", printable(event.name.as_bytes()));
    }
    ensure!(args.target.cgroup.len() <= 1, "trace takes one control group");
    let call_graph = args.call_graph.map(|mode| record::call_graph(mode, false)).transpose()?.flatten();
    ensure!(
        call_graph != Some(CallGraph::LastBranches),
        "--call-graph lbr is not supported; use dwarf or fp"
    );
    let sampling = Sampling {
        call_graph,
        fields: SampleType::CPU,
        clock: Some(record::CLOCK_MONOTONIC),
        sideband: if call_graph.is_some() { AttrFlags::BUILD_ID } else { AttrFlags::empty() },
        has_separate_sideband: watches_cpus,
        ..Sampling::default()
    };
    sampling.apply(&mut plan);
    args.filters.apply(host, &mut plan, &specs, 0, !watches_cpus)?;
    calls.map_or(Ok(()), |calls| calls.apply(&mut plan))?;
    Ok(plan)
}

/// Gives `print` the session's records, with call chains in place of any copies of stacks.
fn with_stacks_unwound(
    session: &mut Session,
    options: &Options,
    live: Option<LiveStacks>,
    print: impl FnOnce(&mut dyn Source) -> Result<Summary, trace::TraceError>,
) -> anyhow::Result<Summary> {
    let mut description = session.description().clone();
    if !description.events.iter().any(|event| event.attr.has_stack_copy()) {
        return Ok(print(session)?);
    }
    let stored = unwinding::stored_events(&description.events, 0);
    description.events = EventSet::new(stored.clone());
    let (sender, batches) = mpsc::sync_channel(BACKLOG);
    thread::scope(|scope| {
        let send =
            move |records: &[u8]| sender.send(records.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe.into());
        let unwind = move || unwinding::run(session, options, &stored, live, send);
        let unwinder = thread::Builder::new().name("ferf-unwind".into()).spawn_scoped(scope, unwind)?;
        let printed = print(&mut Unwound { description, batches });
        let unwound = unwinder.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        Ok(printed.and(unwound.map_err(Into::into))?)
    })
}

struct Unwound {
    description: Description,
    batches: Receiver<Vec<u8>>,
}

impl Source for Unwound {
    fn description(&self) -> &Description {
        &self.description
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        Ok(self.batches.recv().map(|records| *chunk = records.into()).is_ok())
    }
}
