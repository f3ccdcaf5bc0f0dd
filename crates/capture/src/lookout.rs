//! Tells the observer which threads are running with deep stacks, as soon as their samples leave the rings.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{io, thread};

use ferf_abi::live::{Advice, LiveStacks, StackEnd};
use ferf_abi::{AttrFlags, ByteOrder, EventSet, Record, RecordType, Records, Sample};
use ferf_host::{Host, Ring, clock_now};
use foldhash::quality::RandomState;
use foldhash::{HashMap, HashSet};

use crate::copies;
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
    events: EventSet,
    stack_pointer: StackPointer,
    /// The room that each sample has for its copy, if copies can be shortened.
    room: Option<usize>,
    /// Where the stacks end whose copies need go no further, and the news of them.
    stack_ends: (HashMap<i32, u64>, Receiver<StackEnd>),
    sightings: Vec<Sighting>,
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
        let (ends, heard_ends) = mpsc::channel();
        let live = LiveStacks { observations, advice: adviser, ends, now: Box::new(move || now(clock)) };
        let lookout = Self {
            events: events.clone(),
            stack_pointer,
            room: copies::sole_room(events),
            stack_ends: (HashMap::default(), heard_ends),
            sightings: Vec::new(),
            clock,
            news,
            advice,
            alert_until,
            ends: HashSet::default(),
            jitter: RandomState::default(),
        };
        Ok(Some((lookout, live)))
    }

    /// How long to sleep before the next pass, in place of `sleep`.
    pub fn shorten(&self, sleep: Duration) -> Duration {
        let time = now(self.clock);
        let quick = Duration::from_nanos(QUICK_SLEEP / 2 + self.jitter.hash_one(time) % QUICK_SLEEP);
        if self.is_alert(time) { sleep.min(quick) } else { sleep }
    }

    /// Like [`Ring::drain`], but copies are shortened, since they will not be stored.
    pub fn drain(&mut self, ring: &mut Ring, buffer: &mut Vec<u8>, at: usize) -> usize {
        let end = match self.room {
            Some(room) => copies::drain(ring, (buffer, at), room, |sample| self.needed(sample)),
            None => ring.drain(buffer, at),
        };
        for (_, record) in Records::new(&buffer[at..end], ByteOrder::NATIVE) {
            let sighting = self.sight(&record);
            self.sightings.extend(sighting);
        }
        end
    }

    /// Tells the observer of what has been drained, and hears what the unwinder has learnt.
    pub fn end_pass(&mut self) {
        let is_alert = self.is_alert(now(self.clock));
        let advice: Vec<_> = self.advice.try_iter().collect();
        if !advice.is_empty() || self.sightings.iter().any(|sighting| is_alert || sighting.may_be_deep) {
            // An observer that is this far behind has no use for more.
            let _ = self.news.try_send(News { sightings: std::mem::take(&mut self.sightings), advice });
        }
        self.sightings.clear();
        let (ends, news) = &mut self.stack_ends;
        for StackEnd { tid, address } in news.try_iter() {
            match address.filter(|_| ends.len() < MAX_ENDS) {
                Some(address) => ends.insert(tid, address),
                None => ends.remove(&tid),
            };
        }
    }

    fn is_alert(&self, time: u64) -> bool {
        time < self.alert_until.load(Ordering::Relaxed)
    }

    /// A sample, its user stack pointer, and the size of a full copy.
    fn parse<'a>(&self, record: &Record<'a>) -> Option<(Sample<'a>, u64, u64)> {
        (record.kind == RecordType::SAMPLE).then_some(())?;
        let attr = &self.events[self.events.index_of(record).ok()?].attr;
        let sample = Sample::parse(record, attr).ok()?;
        let sp = (self.stack_pointer)(&sample)?;
        Some((sample, sp, attr.sample_stack_user.into()))
    }

    fn needed(&self, sample: &[u8]) -> Option<usize> {
        let (sample, sp, _) = self.parse(&Record::parse(sample, ByteOrder::NATIVE).ok()?)?;
        self.stack_ends.0.get(&sample.tid)?.checked_sub(sp)?.try_into().ok()
    }

    fn sight(&mut self, record: &Record<'_>) -> Option<Sighting> {
        if record.kind == RecordType::COMM || record.kind == RecordType::EXIT {
            // After an exec, or once the id is another thread's, the stack is a new one.
            self.stack_ends.0.remove(&self.events.sample_id(record).ok()?.1.tid);
        }
        let (sample, sp, room) = self.parse(record)?;
        let copy = sample.user_stack;
        let end = sp.checked_add(copy.bytes.len() as u64).filter(|&end| end < 1 << 63)?;
        if self.stack_ends.0.get(&sample.tid).is_some_and(|stack_end| (sp..=end).contains(stack_end)) {
            return None;
        }
        if self.ends.len() >= MAX_ENDS {
            self.ends.clear();
        }
        let is_full = copy.bytes.len() as u64 == copy.reserved;
        let may_be_deep = is_full || self.ends.insert((sample.tid, end));
        Some(Sighting { tid: sample.tid, sp, end, outer_half: end.min(sp + room / 2), may_be_deep })
    }
}

pub(crate) fn now(clock: i32) -> u64 {
    clock_now(clock).map_or(0, |(time, _)| time)
}
