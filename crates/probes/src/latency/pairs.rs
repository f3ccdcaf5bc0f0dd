//! Matches the start of each call with its end.
//!
//! A call is known by its thread and its stack pointer, so recursion, signal stacks and coroutines need no
//! care. One that is left by `longjmp` or an exception is displaced by the next at its depth.

use ferf_abi::{Attr, ByteOrder, Chunk, EventSet, RecordType, SampleType};
use foldhash::HashMap;

use super::{Histogram, Method, Stopwatch};

/// What a run found.
#[derive(Clone, Debug, Default)]
pub struct Durations {
    /// The calls whose start and end were both seen.
    pub histogram: Histogram,
    /// The calls whose start was seen, and no end that is surely theirs.
    pub unmatched: u64,
}

#[derive(Clone, Copy)]
struct Hit {
    time: u64,
    tid: i32,
    cpu: i32,
    stack_pointer: u64,
    /// Zero if it is not compared.
    return_address: u64,
    /// How many losses had been reported before it.
    losses: u64,
    is_start: bool,
}

/// Calls in progress.
#[derive(Default)]
pub struct Pairs {
    /// What a return adds to the stack pointer before the end is seen.
    popped: u64,
    /// Hits that an older one may still follow.
    waiting: Vec<Hit>,
    /// The newest time before the last end of a round, and since.
    newest: [u64; 2],
    losses: u64,
    open: HashMap<(i32, u64), Hit>,
    durations: Durations,
    /// Calls that changed CPU. A loss in the first CPU's ring may be reported only after they end.
    migrated: Histogram,
}

impl Stopwatch {
    /// Asks a probe's event for what [`Pairs`] needs. `stack_pointer` is that register's number in samples.
    pub fn prepare(&self, attr: &mut Attr, stack_pointer: u8) {
        attr.sample_type = (attr.sample_type - SampleType::RAW) | SampleType::CPU | SampleType::REGS_USER;
        attr.sample_regs_user = 1 << stack_pointer;
        if self.pushes_return_address && self.method == Method::ReturnInstructions {
            attr.sample_type |= SampleType::STACK_USER;
            attr.sample_stack_user = 8;
        }
    }

    /// A matcher for its samples, in which the start is the first event.
    pub fn pairs(&self) -> Pairs {
        let has_popped = self.pushes_return_address && self.method == Method::ReturnProbe;
        Pairs { popped: if has_popped { 8 } else { 0 }, ..Pairs::default() }
    }
}

impl Pairs {
    /// Takes a live session's next records.
    pub fn take(&mut self, events: &EventSet, chunk: &Chunk) {
        for (_, record) in chunk.records(ByteOrder::NATIVE) {
            match record.kind {
                RecordType::LOST => self.losses += 1,
                RecordType::FINISHED_ROUND => {
                    self.settle(self.newest[0]);
                    self.newest[0] = self.newest[1];
                }
                RecordType::SAMPLE => {
                    let Ok((event, sample)) = events.sample(&record) else { continue };
                    let Some((_, pointer)) = sample.user_registers.iter().next() else { continue };
                    self.newest[1] = self.newest[1].max(sample.time);
                    self.waiting.push(Hit {
                        time: sample.time,
                        tid: sample.tid,
                        cpu: sample.cpu,
                        stack_pointer: if event == 0 { pointer } else { pointer.wrapping_sub(self.popped) },
                        return_address: sample
                            .user_stack
                            .bytes
                            .first_chunk()
                            .map_or(0, |word| u64::from_ne_bytes(*word)),
                        losses: self.losses,
                        is_start: event == 0,
                    });
                }
                _ => {}
            }
        }
    }

    fn settle(&mut self, until: u64) {
        self.waiting.sort_by_key(|hit| hit.time);
        for hit in self.waiting.drain(..self.waiting.partition_point(|hit| hit.time <= until)) {
            let key = (hit.tid, hit.stack_pointer);
            if hit.is_start {
                self.durations.unmatched += u64::from(self.open.insert(key, hit).is_some());
            } else if let Some(start) = self.open.remove(&key) {
                if (start.losses, start.return_address) != (hit.losses, hit.return_address) {
                    self.durations.unmatched += 1;
                } else {
                    let histogram =
                        if start.cpu == hit.cpu { &mut self.durations.histogram } else { &mut self.migrated };
                    histogram.add(hit.time.saturating_sub(start.time));
                }
            }
        }
    }

    /// The result, given whether any event was lost.
    pub fn finish(mut self, has_lost: bool) -> Durations {
        self.settle(u64::MAX);
        self.durations.unmatched += self.open.len() as u64;
        if has_lost {
            self.durations.unmatched += self.migrated.count();
        } else {
            self.durations.histogram.merge(self.migrated);
        }
        self.durations
    }
}
