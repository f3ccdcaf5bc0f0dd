//! The code that a ring's trace ran through, found by thread and time.

use std::ops::Range;

use ferf_abi::CpuMode;
use ferf_intel_pt::{Flow, Run, Space, State, classify};
use foldhash::HashMap;

use super::Tracer;
use super::survey::Ring;
use crate::Task;
use crate::timeline::{Stamp, Timeline};

const READ_SIZE: u64 = 256;
/// Generated code changes with no record of it, so what was read of it is trusted for only this many nanoseconds.
const GENERATED_CODE_LIFE: u64 = 200_000;
const MAX_KNOWN_ENDINGS: usize = 1 << 18;

/// The first numbers of the kinds of space. Those of plain processes are their epochs.
const NOWHERE: u64 = 1 << 32;
const KERNEL: u64 = 2 << 32;
const GENERATED: u64 = 3 << 32;

/// What the last instruction of a run is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// One that needs no packet.
    Known,
    Conditional,
    /// One that has a packet of its own.
    Told,
}

pub(super) struct Program<'a> {
    pub tracer: &'a Tracer,
    ring: &'a Ring,
    task: Task<'a>,
    /// The ranges that address filters let through: offsets in a file, or the kernel's addresses.
    filters: Vec<(Range<u64>, Option<&'a str>)>,
    /// The process, epoch and stretch of time of the last space that had generated code, and its number.
    generated: ((i32, u32, u64), u64),
    endings: HashMap<(u64, u64), Ending>,
    bytes: Vec<u8>,
}

impl<'a> Program<'a> {
    pub fn new(tracer: &'a Tracer, ring: &'a Ring, timeline: &'a Timeline) -> Self {
        let filters =
            str::from_utf8(&tracer.info.filter).unwrap_or_default().split(',').filter_map(filter_range);
        Self {
            tracer,
            ring,
            task: timeline.task(-1, -1, Stamp::default()),
            filters: filters.collect(),
            generated: ((-1, 0, 0), GENERATED),
            endings: HashMap::default(),
            bytes: Vec::new(),
        }
    }

    pub fn space(&mut self, address: u64, state: &State) -> Space {
        let (tsc, mode) = (state.tsc.unwrap_or(0), self.tracer.mode(address));
        let time = self.tracer.time(tsc);
        let (turn, next_turn) = self.ring.turn(time);
        self.task.seek(turn.pid, turn.tid, self.ring.stamp(time));
        let mut until = self.task.unchanged_until().min(next_turn);
        let id = match self.task.epoch(mode).filter(|_| !state.guest) {
            None => NOWHERE,
            Some(epoch) if mode == CpuMode::Kernel => KERNEL + u64::from(epoch),
            Some(epoch) if self.task.generates_code() => {
                let key = (turn.pid, epoch, time / GENERATED_CODE_LIFE);
                self.generated = (key, self.generated.1 + u64::from(key != self.generated.0));
                until = until.min((key.2 + 1).saturating_mul(GENERATED_CODE_LIFE));
                self.generated.1
            }
            Some(epoch) => epoch.into(),
        };
        let is_lasting = until == u64::MAX || self.tracer.is_timeless;
        Space {
            id,
            until: if is_lasting {
                u64::MAX
            } else {
                tsc.saturating_add(self.tracer.ticks(until.saturating_sub(time)))
            },
        }
    }

    /// The bytes at an address of the last space, as they are at `tsc`.
    pub fn bytes(&mut self, space: u64, address: u64, tsc: u64) -> &[u8] {
        if space >= GENERATED {
            self.task.seek(self.task.pid, self.task.tid, self.ring.stamp(self.tracer.time(tsc)));
        }
        self.bytes.clear();
        if let Some(segment) = self.task.find(self.tracer.mode(address), address).filter(|_| space != NOWHERE)
        {
            let (offset, len) = (address.wrapping_add(segment.bias), segment.addresses.end - address);
            if let Ok(code) = segment.object.code(offset..offset.saturating_add(len.min(READ_SIZE))) {
                // What the loader has yet to fill in would lead somewhere else.
                let linked = code.unlinked.iter().map(|(index, _)| *index).fold(code.bytes.len(), usize::min);
                self.bytes.extend(&code.bytes[..linked]);
            }
        }
        &self.bytes
    }

    pub fn is_traced(&self, address: u64) -> bool {
        let segment = self.task.find(CpuMode::User, address);
        let holds = |(range, file): &(Range<u64>, Option<&str>)| match (file, segment) {
            (None, _) => range.contains(&address),
            (Some(file), Some(segment)) => {
                range.contains(&address.wrapping_add(segment.bias)) && segment.object.names(None)[0] == *file
            }
            _ => false,
        };
        self.filters.is_empty() || self.filters.iter().any(holds)
    }

    pub fn ending(&mut self, run: &Run<'_>, state: &State) -> Ending {
        if let Some(&ending) = self.endings.get(&(state.space, run.last)) {
            return ending;
        }
        let bytes = self.bytes(state.space, run.last, state.tsc.unwrap_or(0));
        let ending = match classify(bytes, state.bits, run.last).map(|instruction| instruction.flow) {
            Ok(Flow::Conditional(_)) => Ending::Conditional,
            Ok(Flow::IndirectJump | Flow::IndirectCall | Flow::Return | Flow::Far(_) | Flow::PtWrite) => {
                Ending::Told
            }
            _ => Ending::Known,
        };
        if self.endings.len() >= MAX_KNOWN_ENDINGS {
            self.endings.clear();
        }
        self.endings.insert((state.space, run.last), ending);
        ending
    }
}

/// Reads `filter 0xSTART/0xSIZE@FILE`.
fn filter_range(text: &str) -> Option<(Range<u64>, Option<&str>)> {
    let text = text.trim().strip_prefix("filter")?;
    let (numbers, file) =
        text.split_once('@').map_or((text, None), |(numbers, file)| (numbers, Some(file.trim())));
    let hex = |number: &str| u64::from_str_radix(number.trim().trim_start_matches("0x"), 16).ok();
    let (start, size) = numbers.split_once('/')?;
    Some((hex(start)?..hex(start)?.saturating_add(hex(size)?), file))
}
