//! Replaces stack copies with call chains, so that a recording is small and needs no unwinding later.

use std::io;

use ferf_abi::{Attr, AttrFlags, Event, Record, Sample, SampleType, Source, Words, Writer, context};

use crate::pipeline::{self, InOrder};
use crate::sequencer::{Order, Sequencer};
use crate::stack::StackWalker;
use crate::{Error, GAP, Options, SampleContext, Summary};

/// The most frames that are stored. A record must fit in 64 KB, with room for its other fields.
const MAX_FRAMES: usize = 7000;
/// The outermost frames that a deeper stack keeps, after a gap.
const OUTER_FRAMES: usize = 1000;

/// The events as they are described once [`run`] has rewritten their samples.
pub fn stored_events(events: &[Event]) -> Vec<Event> {
    events.iter().map(|event| Event { attr: stored_attr(&event.attr), ..event.clone() }).collect()
}

fn stored_attr(attr: &Attr) -> Attr {
    if !attr.has_stack_copy() {
        return attr.clone();
    }
    Attr {
        sample_type: (attr.sample_type | SampleType::CALLCHAIN)
            - (SampleType::REGS_USER | SampleType::STACK_USER),
        flags: attr.flags - AttrFlags::EXCLUDE_CALLCHAIN_USER,
        sample_regs_user: 0,
        sample_stack_user: 0,
        ..attr.clone()
    }
}

/// Passes every record to `sink`, whole and in its order, with the samples that had stack copies rewritten.
///
/// A chain holds return addresses, as the kernel's do. One that does not reach its root ends in [`GAP`].
pub fn run(
    source: &mut dyn Source,
    options: &Options,
    sink: impl FnMut(&[u8]) -> io::Result<()> + Send,
) -> Result<Summary, Error> {
    let description = source.description().clone();
    let stored = stored_events(&description.events);
    let mut sequencer = Sequencer::new(source, &description, options, Order::Stream);
    let output = InOrder::new(sink);
    let workers = pipeline::run(
        &pipeline::start_workers(options)?,
        &mut sequencer,
        || {
            (
                Rewriter { walker: StackWalker::new(&description), frames: Vec::new(), chain: Vec::new() },
                Vec::new(),
                Summary::default(),
            )
        },
        |(rewriter, records, summary), batch| {
            batch.visit(&description, &options.filter, summary, |visit| match visit.sample {
                Some(context) if context.event.attr.has_stack_copy() => {
                    rewriter.rewrite(&visit.record, &context, &stored[context.index].attr, records);
                }
                _ => records.extend_from_slice(visit.record.bytes),
            });
            output.submit(batch.index, records)
        },
    )?;
    let (mut summary, _) = sequencer.finish();
    for (rewriter, _, counted) in workers {
        summary.absorb(&rewriter.walker.summary);
        summary.absorb(&counted);
    }
    Ok(summary)
}

struct Rewriter {
    walker: StackWalker,
    frames: Vec<u64>,
    chain: Vec<u8>,
}

impl Rewriter {
    fn rewrite(
        &mut self,
        record: &Record<'_>,
        context: &SampleContext<'_, '_>,
        stored: &Attr,
        out: &mut Vec<u8>,
    ) {
        let Self { walker, frames, chain } = self;
        frames.clear();
        let has_user_stack = context.sample.user_registers.abi != 0;
        if has_user_stack
            && !walker
                .unwind(context, |address| frames.push(address.wrapping_add((!frames.is_empty()).into())))
        {
            frames.push(GAP);
        }
        if frames.len() > MAX_FRAMES {
            frames.splice(MAX_FRAMES - OUTER_FRAMES..frames.len() - OUTER_FRAMES, [GAP]);
        }
        // The stack copy's room goes to the frames, so this fails only where other fields fill the record.
        for room in [frames.len(), 0] {
            chain.clear();
            let kernel = context.sample.callchain.iter().take_while(|&word| word != context::USER);
            let user = (room > 0).then_some(context::USER).into_iter().chain(frames[..room].iter().copied());
            kernel.chain(user).fold(&mut Writer::new(chain, record.order), Writer::u64);
            if (Sample { callchain: Words::new(chain, record.order), ..*context.sample }).write(
                stored,
                record.order,
                out,
            ) {
                break;
            }
        }
    }
}
