//! Records in time order, formatted in parallel and written in sequence.

use std::io;

use ferf_abi::Source;

use crate::pipeline::{self, InOrder};
use crate::sequencer::{Order, Sequencer};
use crate::{Error, Options, Resolver, Summary, Visit};

/// Which samples a formatter is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Samples {
    /// Each SAMPLE record once.
    AsRecorded,
    /// One for each counter that a record reads, and with user frames that were recorded later.
    Amended,
}

/// Calls a formatter with each record, and passes what it appends to `sink` in time order.
///
/// Each worker gets its own formatter from `new_formatter`, which sees some of the records.
pub fn run<T: Send, F>(
    source: &mut dyn Source,
    options: &Options,
    samples: Samples,
    new_formatter: impl Fn() -> F + Sync,
    sink: impl FnMut(&[T]) -> io::Result<()> + Send,
) -> Result<Summary, Error>
where
    F: FnMut(&Visit<'_, '_>, &mut Resolver, &mut Vec<T>) + Send,
{
    let description = source.description().clone();
    let order = if samples == Samples::Amended { Order::Time } else { Order::TimeUnamended };
    let mut sequencer = Sequencer::new(source, &description, options, order);
    let output = InOrder::new(sink);
    let workers = pipeline::run(
        &pipeline::start_workers(options)?,
        &mut sequencer,
        || (new_formatter(), Resolver::new(&description, options), Vec::new(), Summary::default()),
        |(format, resolver, text, summary), batch| {
            batch.visit(&description, &options.filter, summary, |visit| format(&visit, resolver, text));
            resolver.bound_memory();
            output.submit(batch.index, text)
        },
    )?;
    let (mut summary, _) = sequencer.finish();
    for (_, resolver, _, counted) in workers {
        resolver.finish(&mut summary);
        summary.absorb(&counted);
    }
    Ok(summary)
}
