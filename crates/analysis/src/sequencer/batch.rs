//! The work that the sequencer hands out: some records, and the timeline to look them up in.

use std::sync::Arc;

use ferf_abi::{Chunk, Description, Event, Malformed, Record, RecordType, Sample, Words};

use crate::timeline::{Stamp, Timeline};
use crate::trace::{Decoded, DecodedBatch};
use crate::{Filter, Summary, Task, Traced};

/// Events take turns, as entries and exits do, and a change of layout means clearing a whole sample.
const PARSED_SLOTS: usize = 4;

/// A chunk that has been scanned.
#[derive(Debug, Default)]
pub(super) struct Held {
    pub chunk: Chunk,
    /// The number of bytes in all earlier chunks.
    pub position: u64,
    pub oldest: u64,
    pub newest: u64,
}

/// One record of a batch whose order is not that of its chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub time: u64,
    /// An index into the batch's chunks; in the sequencer's queue, the chunk's number in the stream.
    pub chunk: u32,
    pub offset: u32,
}

/// What a sample's neighbours add to it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Amendment {
    /// The event and the period that a counter reading in the sample stands for.
    pub reading: Option<(usize, u64)>,
    /// The whole call chain, with the user frames that the kernel wrote later, and the moment at which it did.
    pub callchain: Option<(Arc<[u8]>, Stamp)>,
    /// The last branches, from a trace.
    pub branches: Option<Arc<[u8]>>,
}

pub(crate) struct Batch {
    /// Its place among the batches.
    pub index: u64,
    pub timeline: Arc<Timeline>,
    /// The newest time that had been read when it was released.
    pub newest: u64,
    pub(super) chunks: Vec<Arc<Held>>,
    /// `None` for every record of the chunks, as they come.
    pub(super) items: Option<Vec<Item>>,
    /// One for each item, or none at all.
    pub(super) amendments: Vec<Amendment>,
    /// Samples of a trace. A batch has either those or records.
    pub(super) decoded: DecodedBatch,
}

/// A sample, with its event and its thread.
#[derive(Clone, Copy)]
pub struct SampleContext<'s, 'a> {
    /// Its fields.
    pub sample: &'s Sample<'a>,
    /// The index of its event.
    pub index: usize,
    /// Its event.
    pub event: &'a Event,
    /// Its thread at that moment.
    pub task: &'s Task<'a>,
    /// What else is known of it, if it was decoded from a trace.
    pub traced: Option<&'a Traced>,
}

/// A record on its way through a worker.
pub struct Visit<'s, 'a> {
    /// The record. That of a sample from a trace has no bytes.
    pub record: Record<'a>,
    /// Its offset in its file.
    pub offset: u64,
    /// The record as a sample, if it is one.
    pub sample: Option<SampleContext<'s, 'a>>,
    /// Some thread at the record's moment, from which [`Task::other`] finds the rest.
    pub task: &'s Task<'a>,
}

impl Batch {
    /// Calls `visit` with each record, but for samples that are malformed or outside the filter's times and CPUs.
    #[inline]
    pub fn visit<'a>(
        &'a self,
        description: &'a Description,
        filter: &Filter,
        summary: &mut Summary,
        mut visit: impl FnMut(Visit<'_, 'a>),
    ) {
        if !self.decoded.samples.is_empty() {
            return self.visit_decoded(description, filter, visit);
        }
        // Time order interleaves the threads that ran at once, so several are kept at hand.
        let mut tasks: [Task<'a>; 16] = std::array::repeat(self.timeline.task(-1, -1, Stamp::default()));
        let mut parsed = [(usize::MAX, Sample::default()); PARSED_SLOTS];
        let mut each = |held: &Held, offset: usize, record: Record<'a>, amendment: Option<&'a Amendment>| {
            let (position, offset) = (held.position + offset as u64, held.chunk.offset_of(offset));
            if record.kind != RecordType::SAMPLE {
                let [task, ..] = &mut tasks;
                task.seek(task.pid, task.tid, Stamp { time: description.events.time(&record), position });
                return visit(Visit { record, offset, sample: None, task });
            }
            let (index, sample) = match parse_sample(&mut parsed, description, &record, amendment) {
                Ok(parsed) => parsed,
                Err(cause) => return summary.count_malformed(offset, cause),
            };
            if filter.selects(sample) {
                let task = &mut tasks[sample.tid as usize % 16];
                let walked_at =
                    amendment.and_then(|amendment| amendment.callchain.as_ref()).map(|(_, at)| *at);
                task.seek(sample.pid, sample.tid, walked_at.unwrap_or(Stamp { time: sample.time, position }));
                let sample = Some(SampleContext {
                    sample,
                    index,
                    event: &description.events[index],
                    task,
                    traced: None,
                });
                visit(Visit { record, offset, sample, task });
            }
        };
        let Some(items) = &self.items else {
            for held in &self.chunks {
                held.chunk
                    .records(description.order)
                    .for_each(|(offset, record)| each(held, offset, record, None));
            }
            return;
        };
        for (index, item) in items.iter().enumerate() {
            let (held, offset) = (&self.chunks[item.chunk as usize], item.offset as usize);
            if let Ok(record) = Record::parse(&held.chunk.bytes()[offset..], description.order) {
                each(held, offset, record, self.amendments.get(index));
            }
        }
    }

    #[inline(never)]
    fn visit_decoded<'a>(
        &'a self,
        description: &'a Description,
        filter: &Filter,
        mut visit: impl FnMut(Visit<'_, 'a>),
    ) {
        let (DecodedBatch { samples, bytes, moment }, order) = (&self.decoded, description.order);
        let mut tasks: [Task<'a>; 16] = std::array::repeat(self.timeline.task(-1, -1, Stamp::default()));
        let (mut sample, mut had_parts) = (Sample::default(), false);
        sample.branches.hw_index = u64::MAX;
        for &Decoded { event, pid, tid, cpu, mode, ip, addr, time, period, ref traced, parts } in samples {
            let task = &mut tasks[tid as usize % 16];
            task.seek(pid, tid, moment.unwrap_or(Stamp::after(time)));
            if std::mem::replace(&mut had_parts, parts[0] != parts[3]) || had_parts {
                let part = |index: usize| &bytes[parts[index] as usize..parts[index + 1] as usize];
                (sample.callchain, sample.branches.entries) =
                    (Words::new(part(0), order), Words::new(part(1), order));
                sample.raw = part(2);
            }
            let Some(index) = event.map(|index| index as usize) else {
                let error = Record::parse(sample.raw, order);
                error.into_iter().for_each(|record| visit(Visit { record, offset: 0, sample: None, task }));
                continue;
            };
            (sample.misc, sample.pid, sample.tid, sample.cpu) = (mode as u16, pid, tid, cpu);
            (sample.ip, sample.addr, sample.time, sample.period) = (ip, addr, time, period);
            if filter.selects(&sample) {
                let record = Record { kind: RecordType::SAMPLE, misc: sample.misc, bytes: &[], order };
                let (event, traced) = (&description.events[index], Some(traced));
                let sample = Some(SampleContext { sample: &sample, index, event, task, traced });
                visit(Visit { record, offset: 0, sample, task });
            }
        }
    }
}

/// Reads a sample into one of `slots`, each of which remembers whose layout it last held, and returns its event.
#[inline(always)]
fn parse_sample<'s, 'a>(
    slots: &'s mut [(usize, Sample<'a>); PARSED_SLOTS],
    description: &Description,
    record: &Record<'a>,
    amendment: Option<&'a Amendment>,
) -> Result<(usize, &'s Sample<'a>), Malformed> {
    let index = description.events.index_of(record)?;
    let parsed = &mut slots[index % PARSED_SLOTS];
    if parsed.0 != index {
        *parsed = (index, Sample::default());
    }
    let sample = &mut parsed.1;
    sample.parse_over(record, &description.events[index].attr)?;
    let Some(amendment) = amendment else { return Ok((index, sample)) };
    if let Some((callchain, _)) = &amendment.callchain {
        sample.callchain = Words::new(callchain, record.order);
    }
    if let Some(branches) = &amendment.branches {
        sample.branches.entries = Words::new(branches, record.order);
    }
    let (index, period) = amendment.reading.unwrap_or((index, sample.period));
    sample.period = period;
    Ok((index, sample))
}
