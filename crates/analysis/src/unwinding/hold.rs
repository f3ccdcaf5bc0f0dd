//! Puts the workers' output in order, and holds it back until its cut stacks can be judged.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};
use std::{io, thread};

use ferf_abi::live::{Advice, FORGET_AFTER, LiveStacks, Observation};
use ferf_abi::{ByteOrder, Event, Record, Sample, context};
use ferf_unwind::Unwinder;
use foldhash::HashMap;

use super::chain::Chain;
use super::evidence::{Cut, Evidence, HINDSIGHT};
use super::roots::Roots;
use crate::sequencer::Batch;
use crate::timeline::{Stamp, Timeline};
use crate::{GAP, Incomplete, Summary, Task};

/// While something is held, arrivals are collected this often rather than waking the thread each.
const NAP: Duration = Duration::from_millis(10);
/// How long the observer's last observations are waited for.
const LAST_WAIT: Duration = Duration::from_millis(20);

/// A sample whose chain so far has only the frames in its copy.
pub(super) struct Unfinished {
    /// Where its record is in the parcel.
    pub place: Range<usize>,
    pub event: usize,
    pub cut: Cut,
}

/// What a worker made of one batch.
pub(super) struct Parcel {
    index: u64,
    timeline: Arc<Timeline>,
    pub records: Vec<u8>,
    pub unfinished: Vec<Unfinished>,
    /// Each sample's thread, time and stack pointer.
    pub depths: Vec<(i32, u64, u64)>,
    /// For [`Roots::note`].
    pub roots: Vec<(i32, Option<u64>)>,
}

impl Parcel {
    pub fn new(batch: &Batch) -> Self {
        let (records, unfinished, depths, roots) = Default::default();
        Self { index: batch.index, timeline: batch.timeline.clone(), records, unfinished, depths, roots }
    }

    fn task(&self, cut: &Cut) -> Task<'_> {
        self.timeline.task(cut.pid, cut.tid, Stamp { time: cut.time, ..Stamp::END })
    }
}

pub(super) struct Hold<'a, S> {
    stored: &'a [Event],
    order: ByteOrder,
    live: Option<LiveStacks>,
    sink: S,
    /// Parcels that wait for an earlier one, and the index of that one.
    early: BTreeMap<u64, Parcel>,
    next: u64,
    /// Parcels in order, each with the moment at which it is due.
    held: VecDeque<(Instant, Parcel)>,
    threads: HashMap<i32, Evidence>,
    roots: Roots,
    unwinder: Unwinder,
    chain: Chain,
    summary: Summary,
}

impl<'a, S: FnMut(&[u8]) -> io::Result<()>> Hold<'a, S> {
    pub fn new(stored: &'a [Event], order: ByteOrder, live: Option<LiveStacks>, sink: S) -> Self {
        let (early, next, held, threads, roots, unwinder, chain, summary) = Default::default();
        Self { stored, order, live, sink, early, next, held, threads, roots, unwinder, chain, summary }
    }

    /// Runs until `inbox` is closed, and returns the counts of the stacks that were cut.
    pub fn run(mut self, inbox: Receiver<Parcel>) -> io::Result<Summary> {
        let mut out = Vec::new();
        loop {
            let mut arrival = if self.held.is_empty() {
                inbox.recv().map_err(TryRecvError::from)
            } else {
                thread::sleep(NAP);
                inbox.try_recv()
            };
            // Whatever is due by now has had its observations sent by now.
            let now = Instant::now();
            while let Some(observation) =
                self.live.as_ref().and_then(|live| live.observations.try_recv().ok())
            {
                self.observe(observation);
            }
            for _ in 0..super::WAITING_PARCELS {
                let Ok(parcel) = arrival else { break };
                self.admit(parcel);
                arrival = inbox.try_recv();
            }
            let is_last = matches!(arrival, Err(TryRecvError::Disconnected));
            arrival.into_iter().for_each(|parcel| self.admit(parcel));
            if is_last && !self.held.is_empty() {
                self.await_observer();
            }
            self.release((!is_last).then_some(now), &mut out);
            if !out.is_empty() {
                (self.sink)(&out)?;
                out.clear();
            }
            if is_last {
                return Ok(self.summary);
            }
        }
    }

    fn await_observer(&mut self) {
        let deadline = Instant::now() + LAST_WAIT;
        while let Some((live, wait)) = self.live.as_ref().zip(deadline.checked_duration_since(Instant::now()))
            && let Ok(observation) = live.observations.recv_timeout(wait)
        {
            self.observe(observation);
        }
    }

    fn observe(&mut self, observation: Observation) {
        self.threads.entry(observation.tid).or_default().observe(observation);
    }

    fn admit(&mut self, parcel: Parcel) {
        self.early.insert(parcel.index, parcel);
        while let Some(parcel) = self.early.remove(&self.next) {
            self.next += 1;
            let mut wait = 0;
            if let Some(live) = &self.live {
                let now = (live.now)();
                for end in parcel.roots.iter().filter_map(|&(tid, root)| self.roots.note(tid, root)) {
                    let _ = live.ends.send(end);
                }
                for Unfinished { cut, .. } in &parcel.unfinished {
                    wait = wait.max(HINDSIGHT.saturating_sub(now.saturating_sub(cut.time)));
                    let evidence = self.threads.entry(cut.tid).or_default();
                    if let Some(holes) = evidence.advise(cut, &mut self.unwinder, || parcel.task(cut)) {
                        // An observer that has ended needs no advice.
                        let _ = live.advice.send(Advice { tid: cut.tid, holes });
                    }
                }
            }
            for &(tid, time, sp) in &parcel.depths {
                self.threads.entry(tid).and_modify(|evidence| evidence.note_sample(time, sp));
            }
            self.held.push_back((Instant::now() + Duration::from_nanos(wait), parcel));
        }
    }

    /// Finishes the parcels that are due by `now`, or else all.
    fn release(&mut self, now: Option<Instant>, out: &mut Vec<u8>) {
        let is_due = |(due, parcel): &mut (Instant, Parcel)| {
            parcel.unfinished.is_empty() || now.is_none_or(|now| *due <= now)
        };
        let mut reached = None;
        while let Some((_, parcel)) = self.held.pop_front_if(is_due) {
            let mut copied = 0;
            for unfinished in &parcel.unfinished {
                out.extend_from_slice(&parcel.records[copied..unfinished.place.start]);
                self.finish(&parcel, unfinished, out);
                copied = unfinished.place.end;
            }
            out.extend_from_slice(&parcel.records[copied..]);
            reached = parcel.depths.first().map(|&(_, time, _)| time).or(reached);
        }
        if let Some(time) = reached {
            self.threads.retain(|_, evidence| evidence.retire(time) < FORGET_AFTER + HINDSIGHT);
        }
    }

    fn finish(&mut self, parcel: &Parcel, Unfinished { place, event, cut }: &Unfinished, out: &mut Vec<u8>) {
        let (bytes, attr) = (&parcel.records[place.clone()], &self.stored[*event].attr);
        let record = Record::parse(bytes, self.order);
        let Ok(sample) = record.and_then(|record| Sample::parse(&record, attr)) else { return };
        let frames = &mut self.chain.frames;
        frames.clear();
        frames.extend(sample.callchain.iter().skip_while(|&word| word != context::USER).skip(1));
        match self.threads.get_mut(&cut.tid) {
            Some(evidence) => {
                frames.extend(evidence.outer_frames(cut, &mut self.unwinder, &parcel.task(cut)))
            }
            None => frames.push(GAP),
        }
        if frames.contains(&GAP) || self.chain.overflows() {
            self.summary.count_incomplete(Incomplete::Gap, 1);
        } else {
            self.summary.rooted_stacks += 1;
        }
        self.chain.write(&sample, attr, self.order, out);
    }
}
