//! Finds the threads of a wall-clock recording that did nothing but wait.

use ferf_abi::{Chunk, RecordType, Source, ThreadState};
use foldhash::HashMap;

/// A thread may run for this many nanoseconds to start and end, or for this part of its time if that is more.
const START_UP: u64 = 1_000_000;
const BUSY_DIVISOR: u64 = 1000;

/// Reads a whole recording, up to any damage, and returns the sorted ids of its parked threads.
pub fn parked_threads(source: &mut dyn Source) -> Vec<i32> {
    let (description, mut chunk) = (source.description().clone(), Chunk::default());
    let mut times = HashMap::<i32, (u64, u64)>::default();
    while source.fill(&mut chunk) == Ok(true) {
        let samples =
            chunk.records(description.order).filter(|(_, record)| record.kind == RecordType::SAMPLE);
        for (_, sample) in samples.filter_map(|(_, record)| description.events.sample(&record).ok()) {
            let (running, blocked) = times.entry(sample.tid).or_default();
            match ThreadState::ALL.into_iter().find(|state| state.address() == sample.ip) {
                Some(ThreadState::Blocked) => *blocked = blocked.saturating_add(sample.period),
                Some(ThreadState::Preempted | ThreadState::Unknown) => {}
                Some(ThreadState::Running) | None => *running = running.saturating_add(sample.period),
            }
        }
    }
    times.retain(|_, &mut (running, blocked)| {
        running < blocked && running <= START_UP.max(blocked / BUSY_DIVISOR)
    });
    let mut parked: Vec<i32> = times.into_keys().collect();
    parked.sort_unstable();
    parked
}
