//! The flags that say what to make of a hardware trace.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use ferf_abi::{Event, Source};
use ferf_analysis::{Itrace, Tracer, Undecodable};
use ferf_perfdata::Reader;

use crate::output;

/// What perf makes of a bare `--itrace`, but in `script`.
pub const EVERYTHING: &str = "iybxwpIe";

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Hardware traces")]
pub struct ItraceArgs {
    /// What to make of an Intel PT trace: i instructions and y cycles, with a period such as 100i or 10us;
    /// b branches, c calls, r returns, x transactions, w ptwrite, p power, I interrupts, e errors; g stacks and
    /// l last branches, or G and L for recorded samples; sN skips, A approximates IPC, Z ignores time
    #[arg(long, num_args = 0..=1, require_equals = true, value_name = "LETTERS")]
    itrace: Option<Option<String>>,
    /// Leave the trace undecoded
    #[arg(long, conflicts_with = "itrace")]
    no_itrace: bool,
}

/// What a command makes of a trace.
#[derive(Clone, Copy, Default)]
pub struct Usage<'a> {
    /// The letters for when `--itrace` is absent, and for when it has none.
    pub defaults: [&'a str; 2],
    /// Letters that other flags have asked for.
    pub implied: &'a str,
    pub counts_depth: bool,
}

impl<'a> Usage<'a> {
    pub fn of(default: &'a str) -> Self {
        Self { defaults: [default; 2], ..Self::default() }
    }
}

impl ItraceArgs {
    pub fn is_given(&self) -> bool {
        self.itrace.is_some()
    }

    /// Prepares to decode the recording's trace, if it has one, and adds the events that its samples will be of.
    pub fn tracer(&self, reader: &mut Reader, usage: Usage<'_>) -> anyhow::Result<Option<Arc<Tracer>>> {
        let letters = match &self.itrace {
            Some(Some(letters)) => format!("{}{letters}", usage.implied),
            Some(None) => format!("{}{}", usage.implied, usage.defaults[1]),
            None if usage.implied.is_empty() => usage.defaults[0].into(),
            None => usage.implied.into(),
        };
        let mut request: Itrace = letters.parse().context("cannot use --itrace")?;
        request.counts_depth = usage.counts_depth;
        let is_asked = self.is_given() || !usage.implied.is_empty();
        ensure!(!(is_asked && self.no_itrace), "--no-itrace leaves no calls or instructions to show");
        if self.no_itrace {
            return Ok(None);
        }
        let opened = if may_have_trace(reader) { open(reader, request)? } else { Ok(None) };
        match opened {
            Ok(None) if !usage.implied.is_empty() => {
                bail!(
                    "the recording has no trace; make one with `ferf record -e intel_pt//` or `ferf pt encode`"
                )
            }
            // Scripts give perf --itrace whatever the recording is.
            Ok(None) => {
                output::warn(is_asked.then(|| "the recording has no trace, so --itrace does nothing".into()))
            }
            Ok(tracer) => return Ok(tracer.map(Arc::new)),
            Err(cause) if is_asked => bail!("cannot decode the recording: {cause}"),
            Err(cause) => output::warn([format!("Only the recording's own samples are shown: {cause}.")]),
        }
        Ok(None)
    }
}

/// A pipe is copied before it is searched, so that is done only where an event is of a tracer.
fn may_have_trace(reader: &Reader) -> bool {
    let features = &reader.header().features;
    let is_tracer =
        |name: &str| ["intel_pt", "intel_bts", "cs_etm", "arm_spe"].iter().any(|it| name.starts_with(it));
    let is_of_tracer = |event: &Event| {
        let mut pmus = features.pmu_mappings.iter().flatten();
        is_tracer(&event.name) || pmus.any(|pmu| pmu.kind == event.attr.kind.0 && is_tracer(&pmu.name))
    };
    features.auxtrace_index.is_some() || reader.description().events.iter().any(is_of_tracer)
}

fn open(reader: &mut Reader, request: Itrace) -> anyhow::Result<Result<Option<Tracer>, Undecodable>> {
    let file = reader.make_seekable().context("cannot read the recording")?;
    let mut again = reader.reopen().context("cannot read the recording twice")?;
    Ok(Tracer::find(&mut *again).and_then(|info| {
        let Some(info) = info else { return Ok(None) };
        let cpu_id = reader.header().features.cpu_id.as_deref();
        let (tracer, events) = Tracer::new(reader.description(), info, file, cpu_id, request)?;
        reader.add_events(events);
        Ok(Some(tracer))
    }))
}
