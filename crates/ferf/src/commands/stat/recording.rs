//! `stat record` and `stat report`: counts in a perf.data.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use ferf_abi::{ByteOrder, Chunk, Event, Source};
use ferf_counts::records::{Decoder, Encoder, Setup};
use ferf_counts::{Counter, Place, Scope, estimate_time_on_each_kind};
use ferf_perfdata::{Features, Output, Writer};

use super::display::DisplayArgs;
use super::slots::Topology;
use super::{Results, Selection};
use crate::input::InputArgs;

const CANNOT_WRITE: &str = "cannot write the recording";

/// A recording that is being written.
pub struct Recording {
    writer: Writer,
    encoder: Encoder,
}

impl Recording {
    pub fn create(
        output: Output<'_>,
        features: Features,
        setup: Setup,
        counters: &[Counter],
    ) -> anyhow::Result<Self> {
        let (encoder, events, start) = Encoder::start(setup, counters).context(
            "a recording of counts lists at most 2729 threads; count whole CPUs or a control group",
        )?;
        let features = Features { stat: Some(()), ..features };
        let mut writer =
            Writer::create(output, ByteOrder::NATIVE, &events, features, None).context(CANNOT_WRITE)?;
        writer.write(&start).context(CANNOT_WRITE)?;
        Ok(Self { writer, encoder })
    }

    pub fn write(&mut self, totals: &[Counter], time: Duration) -> anyhow::Result<()> {
        self.writer.write(&self.encoder.round(totals, time)).context(CANNOT_WRITE)
    }

    pub fn finish(self) -> anyhow::Result<()> {
        self.writer.finish().map(drop).context(CANNOT_WRITE)
    }
}

/// Print the counts that `ferf stat record` or `perf stat record` kept
#[derive(clap::Parser)]
pub struct ReportArgs {
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    display: DisplayArgs,
}

pub fn report(ReportArgs { input, display }: &ReportArgs) -> anyhow::Result<ExitCode> {
    let is_input = |path: &std::path::PathBuf| path.canonicalize().ok() == input.path().canonicalize().ok();
    ensure!(
        !display.output.iter().any(|path| path.exists() && is_input(path)),
        "-o names the recording itself"
    );
    let mut out = Some(display.open_output(display.output.as_deref())?);
    let mut reader = input.open()?;
    let (features, description) = (reader.header().features.clone(), reader.description().clone());
    let kinds: BTreeSet<_> = description.events.iter().filter_map(Event::kind_of_core).collect();
    let kinds = features.hybrid_nodes.as_ref().map_or(kinds.len(), Vec::len);
    // ferf records only the time on each counter's own kind of core.
    let has_kernel_times = !features.version.as_ref().is_some_and(|version| version.starts_with("ferf"));
    let subject = format!("'{}'", features.command_line.as_deref().unwrap_or_default().join(" "));
    let mut topology = Topology { features, cache_level: display.per_cache.flatten(), ..Topology::default() };
    let (mut decoder, selection) = (Decoder::new(&description.events, kinds > 1), Selection::default());
    let (mut chunk, mut results, mut end) = (Chunk::default(), None, Duration::ZERO);
    while reader.fill(&mut chunk)? {
        for (_, record) in chunk.records(description.order) {
            let round = decoder.read(&record).context("the recording is damaged; record it again")?;
            let Some((time, mut counters)) = round else { continue };
            if has_kernel_times {
                estimate_time_on_each_kind(&mut counters, kinds);
            }
            if let Some(out) = out.take() {
                let scope = scope(display, &decoder.setup, &counters)?;
                topology.threads.extend(decoder.setup.threads.clone());
                let new = results.insert(Results::new(
                    display,
                    &selection,
                    display.printer(scope, subject.clone()),
                    out,
                ));
                new.layout.scope = scope;
                new.layout.is_unscaled |= decoder.setup.is_unscaled;
            }
            if let Some(results) = &mut results {
                topology.fill(&mut results.layout, &counters)?;
                results.add(&counters);
                decoder
                    .setup
                    .interval
                    .map(|_| results.print_interval(&counters, Vec::new(), time))
                    .transpose()?;
            }
            end = time;
        }
    }
    let mut results = results.context(
        "the recording has no counts; make it with `ferf stat record`, or see its samples with `ferf report`",
    )?;
    results.end_run(Vec::new(), end);
    results.print_runs()?;
    Ok(ExitCode::SUCCESS)
}

/// The scope that was asked for now, or else when recording.
fn scope(display: &DisplayArgs, setup: &Setup, counters: &[Counter]) -> anyhow::Result<Scope> {
    let mut places = counters.iter().flat_map(|counter| counter.readings.keys());
    let has_tasks = places.any(|place| matches!(place, Place::Thread(_)));
    match display.scope() {
        Scope::Whole => return Ok(if has_tasks { Scope::Whole } else { setup.scope }),
        Scope::Thread => ensure!(has_tasks, "the recording counts CPUs, not threads; leave out --per-thread"),
        _ => ensure!(!has_tasks, "the recording counts tasks, not CPUs; record with -a or -C"),
    }
    Ok(display.scope())
}
