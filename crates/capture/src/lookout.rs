//! Tells the observer which threads are running with deep stacks, as soon as their samples leave the rings.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{io, thread};

use ferf_abi::live::{Advice, LiveStacks};
use ferf_abi::{Attr, AttrFlags, ByteOrder, Chunk, EventSet, Record, RecordType, Sample, SampleType};
use ferf_host::{Host, clock_now};
use foldhash::HashSet;
use foldhash::quality::RandomState;

use crate::observer::{News, Observer, Sighting};

/// The mean sleep between passes while stacks are observed, in nanoseconds. Each is random, so that no
/// rhythm of the program can hide between them.
const QUICK_SLEEP: u64 = 1_000_000;
/// For how long passes are quick at the start, in case the program is deep at once.
const QUICK_START: u64 = 30_000_000;
const MAX_ENDS: usize = 1 << 16;
const WAITING_NEWS: usize = 256;
const WAITING_OBSERVATIONS: usize = 1024;

/// Finds a sample's user stack pointer.
pub type StackPointer = Box<dyn Fn(&Sample<'_>) -> Option<u64> + Send>;

/// The observer's part in the thread that empties the rings. It never waits.
pub(crate) struct Lookout {
    stack_pointer: StackPointer,
    clock: i32,
    news: SyncSender<News>,
    advice: Receiver<Advice>,
    /// Until when the observer wants to hear of every sample.
    alert_until: Arc<AtomicU64>,
    /// Where threads' short copies have ended: at the top of the stack, or at a page never touched.
    ends: HashSet<(i32, u64)>,
    jitter: RandomState,
}

impl Lookout {
    /// Starts the observer's thread, which ends with the lookout. `None` if the events give it nothing to do.
    pub fn start(
        host: &Arc<dyn Host>,
        events: &EventSet,
        stack_pointer: StackPointer,
    ) -> io::Result<Option<(Self, LiveStacks)>> {
        let mut attrs = events.iter().map(|event| &event.attr);
        let attr = attrs.find(|attr| attr.has_stack_copy() && attr.flags.contains(AttrFlags::USE_CLOCKID));
        let Some(clock) = attr.map(|attr| attr.clockid) else { return Ok(None) };

        let (news, inbox) = mpsc::sync_channel(WAITING_NEWS);
        let (outbox, observations) = mpsc::sync_channel(WAITING_OBSERVATIONS);
        let (adviser, advice) = mpsc::channel();
        let alert_until = Arc::new(AtomicU64::new(now(clock) + QUICK_START));
        let observer = Observer::new(host.clone(), clock, alert_until.clone(), outbox);
        thread::Builder::new().name("ferf-stacks".into()).spawn(move || observer.run(&inbox))?;
        let (ends, jitter) = Default::default();
        let live = LiveStacks { observations, advice: adviser, now: Box::new(move || now(clock)) };
        Ok(Some((Self { stack_pointer, clock, news, advice, alert_until, ends, jitter }, live)))
    }

    /// How long to sleep before the next pass, in place of `sleep`.
    pub fn shorten(&self, sleep: Duration) -> Duration {
        let time = now(self.clock);
        let quick = Duration::from_nanos(QUICK_SLEEP / 2 + self.jitter.hash_one(time) % QUICK_SLEEP);
        if self.is_alert(time) { sleep.min(quick) } else { sleep }
    }

    pub fn scan(&mut self, chunk: &Chunk, events: &EventSet) {
        let is_alert = self.is_alert(now(self.clock));
        let samples =
            chunk.records(ByteOrder::NATIVE).filter(|(_, record)| record.kind == RecordType::SAMPLE);
        let sightings: Vec<_> = samples.filter_map(|(_, record)| self.sight(&record, events)).collect();
        let advice: Vec<_> = self.advice.try_iter().collect();
        if !advice.is_empty() || sightings.iter().any(|sighting| is_alert || sighting.may_be_deep) {
            // An observer that is this far behind has no use for more.
            let _ = self.news.try_send(News { sightings, advice });
        }
    }

    fn is_alert(&self, time: u64) -> bool {
        time < self.alert_until.load(Ordering::Relaxed)
    }

    fn sight(&mut self, record: &Record<'_>, events: &EventSet) -> Option<Sighting> {
        let sample = Sample::parse(record, &events[events.index_of(record).ok()?].attr).ok()?;
        let (sp, copy) = ((self.stack_pointer)(&sample)?, sample.user_stack);
        let end = sp.checked_add(copy.bytes.len() as u64).filter(|&end| end < 1 << 63)?;
        if self.ends.len() >= MAX_ENDS {
            self.ends.clear();
        }
        let is_full = copy.bytes.len() as u64 == copy.reserved;
        let may_be_deep = is_full || self.ends.insert((sample.tid, end));
        Some(Sighting { tid: sample.tid, sp, end, outer_half: end.min(sp + copy.reserved / 2), may_be_deep })
    }
}

/// The room for a stack copy, if all samples have the same and end with it.
pub(crate) fn sole_stack_room(events: &EventSet) -> Option<usize> {
    use SampleType as S;
    let later = S::WEIGHT | S::WEIGHT_STRUCT | S::DATA_SRC | S::TRANSACTION | S::REGS_INTR | S::PHYS_ADDR;
    let later = later | S::CGROUP | S::DATA_PAGE_SIZE | S::CODE_PAGE_SIZE | S::AUX;
    let attrs = || events.iter().map(|event| &event.attr).filter(|attr| !attr.is_dummy());
    // A smaller one saves nothing, and a record with a long path could pass for it.
    let room = attrs().next().map(|attr| attr.sample_stack_user).filter(|&room| room >= 8 << 10)?;
    let ends_with_it = |attr: &Attr| attr.sample_stack_user == room && !attr.sample_type.intersects(later);
    attrs().all(ends_with_it).then_some(room as usize)
}

pub(crate) fn now(clock: i32) -> u64 {
    clock_now(clock).map_or(0, |(time, _)| time)
}
