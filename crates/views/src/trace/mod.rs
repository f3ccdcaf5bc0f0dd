//! `trace`: system calls as `perf trace` prints them, and their summary.

mod lines;
mod pairing;
mod sources;
mod stacks;
mod summary;
mod tasks;

use std::io::Write;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use ferf_abi::Source;
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Options, Resolver, Summary, Visit};
use ferf_syscalls::{Abi, Descriptors, Selection, SelectionError, Table};

use self::pairing::Tracer;
pub use self::sources::{ENTER, EXIT};

/// What to print.
#[derive(Clone, Debug, Default)]
pub struct TraceSpec {
    /// The calls to show and to sum.
    pub selection: Selection,
    /// Whether each call has a line.
    pub has_lines: bool,
    /// Whether times are the clock's own, and do not start at the first event.
    pub has_full_times: bool,
    /// Whether only failed calls are shown.
    pub only_failures: bool,
    /// Only calls that took at least this many nanoseconds are shown.
    pub shortest: u64,
    /// The number of calls and tracepoints to show.
    pub max_events: Option<u64>,
    /// Processes and threads to leave out.
    pub hidden: Vec<i32>,
    /// Whether stacks show inlined functions.
    pub inlines: bool,
    /// The summary at the end, if any.
    pub summary: Option<SummarySpec>,
    /// The files that processes had open at the start.
    pub descriptors: Vec<(i32, Descriptors)>,
}

/// What the summary shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct SummarySpec {
    /// One table, and not one for each thread.
    pub is_total: bool,
    /// Whether each call's errors are counted by name.
    pub has_errors: bool,
}

/// Why a recording's calls cannot be shown.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// It has none.
    #[error("the recording has no system calls or tracepoints; make one with `ferf trace record`")]
    NoEvents,
    /// It does not say where their arguments are.
    #[error("the recording lacks the format of {0}; record it again")]
    NoFormat(&'static str),
    /// Its calls have numbers that are not known here.
    #[error("the system calls of '{0}' are not known; `ferf script` prints their numbers")]
    Architecture(String),
    /// A name matches none of them.
    #[error(transparent)]
    Selection(#[from] SelectionError),
    /// The analysis failed.
    #[error(transparent)]
    Analysis(#[from] ferf_analysis::Error),
}

/// Prints a source's calls. `on_limit` is called when [`TraceSpec::max_events`] have been shown.
pub fn write(
    out: &mut (dyn Write + Send),
    source: &mut dyn Source,
    options: &Options,
    spec: &TraceSpec,
    on_limit: &(dyn Fn() + Sync),
) -> Result<Summary, TraceError> {
    let description = &source.description().clone();
    let sources = sources::of(description)?;
    let arch = description.arch.as_deref().unwrap_or_default();
    let tables = match Abi::of_machine(arch) {
        Some(abi) => Table::pair(abi),
        None if sources.has_calls() => {
            return Err(TraceError::Architecture(ferf_abi::printable(arch.as_bytes()).into()));
        }
        None => Default::default(),
    };
    spec.selection.check(&tables)?;
    let tracer = Mutex::new(Tracer::new(description, sources, &tables, spec, on_limit));
    let new_formatter = || {
        |visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>| {
            tracer.lock().unwrap_or_else(PoisonError::into_inner).visit(visit, resolver, out)
        }
    };
    // Each line depends on those before it.
    let options = Options { threads: Some(NonZero::<usize>::MIN), ..options.clone() };
    let summary =
        ordered::run(source, &options, Samples::Amended, new_formatter, |text| out.write_all(text))?;
    let rest = tracer.into_inner().unwrap_or_else(PoisonError::into_inner).finish(summary.lost());
    out.write_all(&rest).map_err(ferf_analysis::Error::from)?;
    Ok(summary)
}
