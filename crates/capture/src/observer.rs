//! The thread that reads the outer part of running threads' stacks, and reports what has changed there.
//!
//! It knows nothing of frames. It has a thread of its own because a read can wait for the program's locks.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use ferf_abi::live::{Advice, FORGET_AFTER, Observation};
use ferf_host::Host;
use foldhash::HashMap;

use crate::lookout::now;
use crate::running::parse_mapping;

/// The unit of reading. No machine's pages are smaller.
const BLOCK: u64 = 4096;
/// The most that is read of one stack.
const MAX_READ: u64 = 16 << 20;
/// Read below what samples have needed so far, for the next that is deeper.
const MARGIN: u64 = 8 << 10;
/// The observations that a thread gets at first, and after each piece of advice.
const LEASE: u32 = 256;
/// This many samples end any pause.
const MAX_UNOBSERVED: u32 = 12;

// Times are in nanoseconds.
const SHORTEST_PAUSE: u64 = 400_000;
/// Large stacks are read less often, and less still once the first lease has gathered evidence.
const FIRST_PAUSE_PER_BYTE: u64 = 4;
const PAUSE_PER_BYTE: u64 = 12;
/// A thread that hops between stacks is not worth a search of the mappings each time.
const PAUSE_BETWEEN_SEARCHES: u64 = 20_000_000;
/// One deep process is often followed by another, which may be short.
const ALERT_FOR: u64 = 1_000_000_000;

/// One sample's place on its stack.
pub(crate) struct Sighting {
    pub tid: i32,
    pub sp: u64,
    /// Where its copy ends.
    pub end: u64,
    /// Where the part of the copy begins that is compared with observations.
    pub outer_half: u64,
    pub may_be_deep: bool,
}

pub(crate) struct News {
    pub sightings: Vec<Sighting>,
    pub advice: Vec<Advice>,
}

#[derive(Default)]
struct Thread {
    /// The mapping that holds its stack, and whether that grows downwards.
    region: Range<u64>,
    grows: bool,
    next_search: u64,
    /// The lowest address needed in this run of observations, and in the one before.
    lowest: [Option<u64>; 2],
    holes: Vec<Range<u64>>,
    /// The memory as it was last reported, but for blocks of zeros.
    blocks: HashMap<u64, Box<[u8]>>,
    observations: u64,
    lease: u32,
    /// Its samples since it was last observed. Without any, it has not run, and is not observed again.
    unobserved: u32,
    due: u64,
    observed: u64,
    seen: u64,
}

pub(crate) struct Observer {
    host: Arc<dyn Host>,
    clock: i32,
    alert_until: Arc<AtomicU64>,
    outbox: SyncSender<Observation>,
    threads: HashMap<i32, Thread>,
    buffer: Vec<u8>,
}

impl Observer {
    pub fn new(
        host: Arc<dyn Host>,
        clock: i32,
        alert_until: Arc<AtomicU64>,
        outbox: SyncSender<Observation>,
    ) -> Self {
        Self { host, clock, alert_until, outbox, threads: HashMap::default(), buffer: Vec::new() }
    }

    /// Runs until either channel is closed.
    pub fn run(mut self, inbox: &Receiver<News>) {
        ferf_host::wake_punctually();
        loop {
            let due =
                self.threads.values().filter(|thread| thread.unobserved > 0).map(|thread| thread.due).min();
            let wait =
                due.map_or(Duration::MAX, |due| Duration::from_nanos(due.saturating_sub(now(self.clock))));
            let first = inbox.recv_timeout(wait);
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            let time = now(self.clock);
            first.into_iter().chain(inbox.try_iter()).for_each(|news| self.hear(news, time));
            for (&tid, thread) in &mut self.threads {
                if thread.unobserved > 0
                    && (is_last || thread.due <= time || thread.unobserved >= MAX_UNOBSERVED)
                    && let Some(observation) = thread.observe(&*self.host, tid, self.clock, &mut self.buffer)
                {
                    self.alert_until.store(time + ALERT_FOR, Ordering::Relaxed);
                    if self.outbox.send(observation).is_err() {
                        return;
                    }
                }
            }
            if is_last {
                return;
            }
        }
    }

    fn hear(&mut self, news: News, time: u64) {
        self.threads.retain(|_, thread| time.abs_diff(thread.seen) < FORGET_AFTER);
        let new_thread = || Thread { lease: LEASE, seen: time, ..Thread::default() };
        for Advice { tid, holes } in news.advice {
            let thread = self.threads.entry(tid).or_insert_with(new_thread);
            (thread.lease, thread.holes) = (LEASE, holes);
        }
        for sighting in news.sightings {
            let has_more = || self.host.read_memory(sighting.tid, sighting.end, &mut [0]) == Ok(1);
            let thread = match self.threads.entry(sighting.tid) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) if sighting.may_be_deep && has_more() => entry.insert(new_thread()),
                Entry::Vacant(_) => continue,
            };
            if thread.lease > 0 {
                thread.note(&*self.host, &sighting, time);
            }
            thread.seen = time;
        }
    }
}

impl Thread {
    fn note(&mut self, host: &dyn Host, sighting: &Sighting, time: u64) {
        let sp = sighting.sp;
        if self.grows && sp < self.region.start && self.region.end - sp <= MAX_READ {
            self.region.start = sp - sp % BLOCK;
        }
        if !self.region.contains(&sp) && time >= self.next_search {
            self.next_search = time + PAUSE_BETWEEN_SEARCHES;
            let maps = host.read(&format!("/proc/{}/maps", sighting.tid)).unwrap_or_default();
            let mut mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(0, line));
            if let Some(found) = mappings.find(|mapping| sp.wrapping_sub(mapping.start) < mapping.len) {
                (self.region, self.grows) = (found.start..found.start + found.len, found.path == b"[stack]");
                (self.lowest, self.holes) = Default::default();
            }
        }
        // A thread's copy can run on into the next mapping, and then holds all of its stack.
        if self.region.contains(&sp) && sighting.end < self.region.end {
            let needed = sighting.outer_half.saturating_sub(MARGIN).max(sp);
            self.lowest[0] = Some(self.lowest[0].map_or(needed, |lowest| lowest.min(needed)));
            self.unobserved += 1;
        }
    }

    /// The whole blocks that a walk may need.
    fn wanted(&self) -> Vec<Range<u64>> {
        let Some(&lowest) = self.lowest.iter().flatten().min() else { return Vec::new() };
        let mut start = lowest - lowest % BLOCK;
        let end = self.region.end.min(start + MAX_READ);
        let mut spans = Vec::new();
        for hole in self.holes.iter().chain([&(end..u64::MAX)]) {
            let (from, to) = (hole.start.min(end).next_multiple_of(BLOCK), hole.end - hole.end % BLOCK);
            if from < to {
                spans.extend((start < from).then_some(start..from));
                start = start.max(to);
            }
        }
        spans
    }

    fn observe(
        &mut self,
        host: &dyn Host,
        tid: i32,
        clock: i32,
        buffer: &mut Vec<u8>,
    ) -> Option<Observation> {
        (self.unobserved, self.lease) = (0, self.lease.saturating_sub(1));
        let (mut spans, mut size) = (self.wanted(), 0);
        let began = now(clock);
        for span in &mut spans {
            let room = size..size + (span.end - span.start) as usize;
            buffer.resize(buffer.len().max(room.end), 0);
            let read = host.read_memory(tid, span.start, &mut buffer[room]).unwrap_or(0) as u64;
            span.end = span.start + read - read % BLOCK;
            size += (span.end - span.start) as usize;
        }
        let time = began..now(clock);
        let per_byte = if self.observations < LEASE.into() { FIRST_PAUSE_PER_BYTE } else { PAUSE_PER_BYTE };
        self.due = began + SHORTEST_PAUSE.max(size as u64 * per_byte);
        if size == 0 {
            return None;
        }
        if began.abs_diff(self.observed) > FORGET_AFTER {
            (self.blocks, self.observations) = Default::default();
        }
        let mut changes = Vec::new();
        let addresses = spans.iter().flat_map(|span| span.clone().step_by(BLOCK as usize));
        for (address, block) in addresses.zip(buffer.chunks_exact(BLOCK as usize)) {
            self.compare(address, block, &mut changes);
        }
        let is_first = self.observations == 0;
        (self.observations, self.observed) = (self.observations + 1, began);
        if self.observations.is_multiple_of(LEASE.into()) {
            self.lowest = [None, self.lowest[0]];
        }
        Some(Observation { tid, is_first, time, spans, changes })
    }

    fn compare(&mut self, address: u64, new: &[u8], changes: &mut Vec<(u64, u64)>) {
        const ZEROS: &[u8] = &[0; BLOCK as usize];
        if self.blocks.get(&address).map_or(ZEROS, |old| old) == new {
            return;
        }
        let old = self.blocks.entry(address).or_insert_with(|| ZEROS.into());
        let words = old.as_chunks_mut::<8>().0.iter_mut().zip(new.as_chunks().0);
        for (address, (old, new)) in
            (address..).step_by(8).zip(words).filter(|(_, (old, new))| **old != **new)
        {
            *old = *new;
            changes.push((address, u64::from_ne_bytes(*new)));
        }
    }
}
