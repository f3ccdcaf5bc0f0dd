//! Replaces stack copies with call chains, so that a recording is small and needs no unwinding later.
//!
//! Workers walk each copy at once. A walk that the copy cuts short is held back until the thread's live stack
//! has been observed for a while, and is then continued as far as those observations bear it out.

mod chain;
mod evidence;
mod history;
mod hold;
mod roots;
mod trial;

use std::sync::mpsc;
use std::{io, panic, thread};

use ferf_abi::live::LiveStacks;
use ferf_abi::{Attr, AttrFlags, Event, Record, RegisterBlock, SampleType, Source};
use ferf_unwind::{End, Frame};

use self::evidence::Cut;
use self::hold::{Hold, Parcel, Unfinished};
use crate::pipeline;
use crate::sequencer::{Order, Sequencer};
use crate::stack::StackWalker;
use crate::{Error, GAP, Options, SampleContext, Summary};

/// Batches that may wait to be taken into the hold before the workers stop.
const WAITING_PARCELS: usize = 512;

/// The events as they are described once [`run`] has rewritten their samples. Of the user's general registers,
/// they keep those in the mask `kept`.
pub fn stored_events(events: &[Event], kept: u64) -> Vec<Event> {
    events.iter().map(|event| Event { attr: stored_attr(&event.attr, kept), ..event.clone() }).collect()
}

fn stored_attr(attr: &Attr, kept: u64) -> Attr {
    if !attr.has_stack_copy() {
        return attr.clone();
    }
    let mut stored = Attr {
        sample_type: (attr.sample_type | SampleType::CALLCHAIN) - SampleType::STACK_USER,
        flags: attr.flags - AttrFlags::EXCLUDE_CALLCHAIN_USER,
        sample_regs_user: attr.sample_regs_user & kept,
        sample_stack_user: 0,
        ..attr.clone()
    };
    stored.sample_type.set(SampleType::REGS_USER, RegisterBlock::User.masks(&stored) != [0; 3]);
    stored
}

/// Passes every record to `sink`, whole and in its order, with the samples that had stack copies rewritten
/// as those of the `stored` events.
///
/// A chain holds return addresses, as the kernel's do, and [`GAP`] where frames are missing. With `live`,
/// records can reach the sink up to a quarter of a second after they were made.
pub fn run(
    source: &mut dyn Source,
    options: &Options,
    stored: &[Event],
    live: Option<LiveStacks>,
    sink: impl FnMut(&[u8]) -> io::Result<()> + Send,
) -> Result<Summary, Error> {
    let description = source.description().clone();

    let mut sequencer = Sequencer::new(source, &description, options, Order::Stream);
    let pool = pipeline::start_workers(options)?;
    let hold = Hold::new(stored, description.order, live, sink);
    let (workers, held) = thread::scope(|scope| {
        let (parcels, inbox) = mpsc::sync_channel(WAITING_PARCELS);
        let holder =
            thread::Builder::new().name("ferf-hold".into()).spawn_scoped(scope, || hold.run(inbox))?;
        let workers = pipeline::run(
            &pool,
            &mut sequencer,
            || (Rewriter::new(StackWalker::new(&description)), Summary::default()),
            |(rewriter, summary), batch| {
                let mut parcel = Parcel::new(batch);
                batch.visit(&description, &options.filter, summary, |visit| match visit.sample {
                    Some(context) if context.event.attr.has_stack_copy() => {
                        rewriter.walker.read_live_code(context.sample, batch.newest);
                        rewriter.rewrite(&visit.record, &context, &stored[context.index].attr, &mut parcel);
                    }
                    _ => parcel.records.extend_from_slice(visit.record.bytes),
                });
                parcels.send(parcel).map_err(|_| io::ErrorKind::BrokenPipe.into())
            },
        );
        drop(parcels);
        // The workers fail only because the hold has, and it knows why.
        let held = holder.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        io::Result::Ok((workers?, held))
    })?;
    let (mut summary, _) = sequencer.finish();
    summary.absorb(&held);
    for (rewriter, counted) in workers {
        summary.absorb(&rewriter.walker.summary);
        summary.absorb(&counted);
    }
    Ok(summary)
}

struct Rewriter {
    walker: StackWalker,
    frames: Vec<Frame>,
    chain: chain::Chain,
}

impl Rewriter {
    fn new(walker: StackWalker) -> Self {
        Self { walker, frames: Vec::new(), chain: chain::Chain::default() }
    }

    fn rewrite(
        &mut self,
        record: &Record<'_>,
        context: &SampleContext<'_, '_>,
        stored: &Attr,
        parcel: &mut Parcel,
    ) {
        let (Self { walker, frames, chain }, sample) = (self, context.sample);
        frames.clear();
        let (end, registers) = match sample.user_registers.abi {
            0 => (None, None),
            _ => walker.unwind(context, |frame| frames.push(*frame)),
        };
        parcel.depths.extend(frames.first().map(|leaf| (sample.tid, sample.time, leaf.sp)));
        match end {
            Some(End::Root) => parcel.roots.push((sample.tid, frames.last().map(|root| root.sp))),
            Some(End::StackCut { .. }) => parcel.roots.push((sample.tid, None)),
            _ => {}
        }
        let cut = match (end, registers) {
            (Some(End::StackCut { address }), Some(registers)) => {
                Cut::new(context, frames, registers, address)
            }
            _ => None,
        };
        chain.frames.clear();
        chain.frames.extend(frames.first().map(|leaf| leaf.address));
        chain.frames.extend(frames.iter().skip(1).map(|frame| frame.address.wrapping_add(1)));
        if cut.is_none() {
            let is_whole = end.is_none_or(|end| end == End::Root);
            chain.frames.extend((!is_whole).then_some(GAP));
            walker.summary.count_stack(end);
        }
        let start = parcel.records.len();
        chain.write(sample, stored, record.order, &mut parcel.records);
        let (place, event) = (start..parcel.records.len(), context.index);
        parcel.unfinished.extend(cut.map(|cut| Unfinished { place, event, cut }));
    }
}
