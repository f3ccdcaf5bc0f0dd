//! Takes the rings' steps in time order, as far as the next recorded record.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::Arc;

use ferf_abi::auxtrace::TRUNCATED;
use ferf_abi::{Damage, Description, Record, RecordType, SampleType, Sideband};
use foldhash::HashMap;

use super::cutter::first_time;
use super::feed::Feed;
use super::steps::{Loss, Step};
use super::survey::Turn;
use super::synthesis::{Cursor, DecodedBatch, Synthesis};
use super::{Survey, Tracer};
use crate::Summary;
use crate::sequencer::Amendment;
use crate::timeline::{Stamp, Timeline};

struct Queue {
    cursor: Cursor,
    /// Started when the ring's time has come, since there may be one for each of many threads.
    feed: Option<Feed>,
    steps: Vec<Step>,
    taken: usize,
}

pub(crate) struct Merger {
    timeline: Arc<Timeline>,
    synthesis: Synthesis,
    queues: Vec<Queue>,
    lanes: usize,
    /// The rings that may go on, by the time of their next step.
    heap: BinaryHeap<Reverse<(u64, usize)>>,
    /// Rings without times, by the position of the record that they go before.
    untimed: HashMap<u64, Vec<usize>>,
    /// The position of the record that comes next, and the time before which steps precede it.
    limit: (Option<u64>, u64),
    /// The CPU and thread whose loss of trace that record tells of.
    loss: Option<(i32, Turn)>,
    samples: u64,
    damage: Option<Damage>,
}

impl Merger {
    pub fn new(tracer: &Arc<Tracer>, survey: Survey<'_>, timeline: Arc<Timeline>, workers: usize) -> Self {
        let (rings, mut heap, mut untimed) =
            (survey.into_rings(), BinaryHeap::new(), HashMap::<_, Vec<_>>::default());
        // A ring's share of the threads is that of the bytes, so that a busy one among idle ones has them all.
        let sizes = rings.iter().map(|ring| ring.extents.iter().map(|it| it.record.size as f64).sum::<f64>());
        let (total, largest) =
            sizes.fold((1.0, 0.0), |(total, largest), size| (total + size, size.max(largest)));
        let lanes = ((workers as f64 * largest / total).round() as usize).clamp(1, 4);
        let mut queues = Vec::new();
        for (index, ring) in rings.into_iter().enumerate() {
            let time = first_time(tracer, &ring).unwrap_or(0);
            match ring.moment {
                Some(moment) => untimed.entry(moment.position).or_default().push(index),
                None => heap.push(Reverse((time, index))),
            }
            queues.push(Queue {
                cursor: Cursor::new(tracer, ring, time),
                feed: None,
                steps: Vec::new(),
                taken: 0,
            });
        }
        let synthesis = Synthesis::new(tracer.clone());
        Self {
            timeline,
            synthesis,
            queues,
            lanes,
            heap,
            untimed,
            limit: (None, 0),
            loss: None,
            samples: 0,
            damage: None,
        }
    }

    /// Says which record comes next, and returns whether samples of the trace come before it.
    pub fn comes_before(&mut self, description: &Description, record: &Record<'_>, at: Stamp) -> bool {
        if self.limit.0 != Some(at.position) {
            self.limit = (Some(at.position), if self.synthesis.tracer.is_timeless { 1 } else { at.time });
            self.heap.extend(
                self.untimed.remove(&at.position).into_iter().flatten().map(|ring| Reverse((0, ring))),
            );
            if record.kind == RecordType::AUX
                && matches!(Sideband::parse(record), Ok(Some(Sideband::Aux { flags, .. })) if flags & TRUNCATED != 0)
                && let Ok((_, id)) = description.events.sample_id(record)
            {
                self.loss = Some((id.cpu, Turn { since: id.time, pid: id.pid, tid: id.tid }));
            }
        }
        self.is_due() || self.loss.is_some()
    }

    /// Says that no record follows, and returns whether samples of the trace do.
    pub fn comes_last(&mut self) -> bool {
        self.limit.1 = u64::MAX;
        self.heap.extend(self.untimed.drain().flat_map(|(_, rings)| rings).map(|ring| Reverse((0, ring))));
        self.is_due()
    }

    fn is_due(&self) -> bool {
        self.heap.peek().is_some_and(|Reverse((time, _))| *time < self.limit.1)
    }

    /// Some of the samples that come before the next record. There may be none.
    pub fn release(&mut self) -> DecodedBatch {
        self.synthesis.start_batch();
        while self.is_due()
            && !self.synthesis.is_full()
            && self.synthesis.batch.moment.is_none()
            && let Some(Reverse((_, index))) = self.heap.pop()
        {
            let rival = self.heap.peek().map_or(u64::MAX, |Reverse((time, _))| time.saturating_add(1));
            self.synthesis.batch.moment = self.queues[index].cursor.ring.moment;
            match self.advance(index, rival.min(self.limit.1)) {
                Ok(time) => self.heap.extend(time.map(|time| Reverse((time, index)))),
                Err(cause) => {
                    let offset = self.queues[index].cursor.ring.extents[0].position;
                    self.damage =
                        Some(Damage { offset, cause: format!("its trace cannot be decoded: {cause}") });
                }
            }
        }
        if let Some((cpu, at)) = self.loss.filter(|_| !self.is_due()) {
            self.synthesis.gap(Loss::Truncated, cpu, at, 0);
            self.loss = None;
        }
        self.samples += self.synthesis.batch.samples.iter().filter(|it| it.event.is_some()).count() as u64;
        std::mem::take(&mut self.synthesis.batch)
    }

    /// Takes a ring's steps before a time, while they fit in the batch. Returns the time of the next, if any.
    fn advance(&mut self, index: usize, until: u64) -> io::Result<Option<u64>> {
        let (Queue { cursor, feed, steps, taken }, synthesis) =
            (&mut self.queues[index], &mut self.synthesis);
        let running = match feed {
            Some(running) => running,
            None => feed.insert(Feed::start(&synthesis.tracer, &cursor.ring, &self.timeline, self.lanes)?),
        };
        loop {
            for (done, step) in steps[*taken..].iter().enumerate() {
                cursor.reach(step, &synthesis.tracer);
                if cursor.time >= until || synthesis.is_full() {
                    *taken += done;
                    return Ok(Some(cursor.time));
                }
                synthesis.take(cursor, step);
            }
            let next = running.next()?;
            let is_end = next.is_none();
            (*steps, *taken) = (next.unwrap_or_default(), 0);
            if is_end {
                *feed = None;
                return Ok(None);
            }
        }
    }

    /// Gives a recorded sample the stack and the last branches that the trace has at its time, if they are wanted.
    pub fn amend(
        &self,
        description: &Description,
        record: &Record<'_>,
        at: Stamp,
        amendment: &mut Amendment,
    ) {
        let (tracer, events) = (&*self.synthesis.tracer, &description.events);
        let Some(Ok((index, sample))) = (record.kind == RecordType::SAMPLE).then(|| events.sample(record))
        else {
            return;
        };
        let (index, period) = amendment.reading.unwrap_or((index, sample.period));
        let Some(&Some(copy)) = tracer.made.copies.get(index) else { return };
        let (stack, added) = (
            self.synthesis.stack_of(sample.tid, sample.cpu),
            events[copy].attr.sample_type - events[index].attr.sample_type,
        );
        amendment.reading = Some((copy, period));
        if added.contains(SampleType::CALLCHAIN) {
            let mut chain = Vec::new();
            stack.write_chain(tracer, sample.ip, true, &mut chain);
            amendment.callchain = Some((chain.into(), at));
        }
        if added.contains(SampleType::BRANCH_STACK) {
            let mut branches = Vec::new();
            stack.write_branches(tracer, Some(sample.ip), &mut branches);
            amendment.branches = Some(branches.into());
        }
    }

    pub fn finish(self, summary: &mut Summary) {
        summary.samples += self.samples;
        summary.trace_gaps = self.synthesis.gaps;
        summary.damage = summary.damage.take().or(self.damage);
    }
}
