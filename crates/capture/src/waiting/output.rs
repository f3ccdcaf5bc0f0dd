//! How waiting is stored: its event, and its samples.

use ferf_abi::sideband::Ksymbol;
use ferf_abi::{
    Attr, AttrFlags, ByteOrder, CpuMode, Event, Sample, SampleId, SampleType, Sideband, ThreadState,
    WALL_CLOCK, Words, context,
};

use super::account::Account;

const BPF_OUTPUT: u64 = 10;
const OUT_OF_LINE_CODE: u16 = 2;

/// What to make of the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One event, which holds all of each thread's time.
    Wall,
    /// perf's `offcpu-time` beside the other events: blocked time, under user stacks.
    OffCpu {
        /// A wait of this many nanoseconds is not added to others.
        threshold: u64,
    },
}

pub(super) struct Output {
    pub mode: Mode,
    pub events: Vec<Event>,
    pub records: Vec<u8>,
    pub samples: u64,
    pub times: Option<(u64, u64)>,
    /// Nanoseconds blocked, and those of them with no stack.
    pub blocked: (u64, u64),
    /// The index of the event that holds waiting.
    waits: usize,
    /// The call chain entry that stands for unknown frames.
    gap: u64,
}

impl Output {
    /// The last two of the `live` events are those of switches and notes. The event that holds waiting takes
    /// over their ids, by which losses are reported.
    pub fn new(live: &[Event], mode: Mode, gap: u64) -> Self {
        let (kept, replaced) = live.split_at(live.len() - 2);
        let (mut events, mut records) = (kept.to_vec(), Vec::new());
        let waits = if mode == Mode::Wall {
            events[0].name = WALL_CLOCK.into();
            name_states(&events[0].attr, &mut records);
            0
        } else {
            let attr = Attr { config: BPF_OUTPUT, ..replaced[0].attr.clone() };
            events.push(Event { attr, name: "offcpu-time".into(), ..Event::default() });
            events.len() - 1
        };
        events[waits].attr.sample_type |= SampleType::PERIOD;
        events[waits].attr.flags -= AttrFlags::EXCLUDE_CALLCHAIN_KERNEL;
        events[waits].ids.extend(replaced.iter().flat_map(|event| &event.ids));
        Self { mode, events, records, samples: 0, times: None, blocked: (0, 0), waits, gap }
    }

    /// Takes note of a sample that is stored.
    pub fn count(&mut self, time: u64) {
        let (first, last) = self.times.unwrap_or((time, time));
        self.times = Some((first.min(time), last.max(time)));
        self.samples += 1;
    }

    /// Stores a sample under the event that holds waiting.
    pub fn write(&mut self, sample: Sample<'_>) {
        let event = &self.events[self.waits];
        if (Sample { id: event.ids[0], ..sample }).write(&event.attr, ByteOrder::NATIVE, &mut self.records) {
            self.count(sample.time);
        }
    }

    /// Stores a thread's sums, and clears them.
    pub fn write_sums(&mut self, tid: i32, account: &mut Account) {
        let unknown = [context::USER, self.gap];
        for ((state, chain), sum) in account.sums.drain() {
            if state == ThreadState::Blocked {
                self.blocked.0 += sum.nanoseconds;
                self.blocked.1 += if chain.is_empty() { sum.nanoseconds } else { 0 };
            } else if self.mode != Mode::Wall {
                continue;
            }
            let chain = if chain.is_empty() { &unknown[..] } else { &chain[..] };
            let (mode, frames) = if self.mode == Mode::Wall {
                let callers = chain.strip_prefix(&[context::KERNEL]).unwrap_or(chain);
                (CpuMode::Kernel, [&[context::KERNEL, state.address()], callers].concat())
            } else {
                match chain.iter().position(|&word| word == context::USER) {
                    Some(user) => (CpuMode::User, chain[user..].to_vec()),
                    None => (CpuMode::Kernel, chain.to_vec()),
                }
            };
            let bytes: Vec<u8> = frames.iter().flat_map(|word| word.to_ne_bytes()).collect();
            self.write(Sample {
                misc: mode as u16,
                ip: frames.get(1).copied().unwrap_or(self.gap),
                pid: account.pid,
                tid,
                cpu: account.cpu,
                time: sum.until,
                period: sum.nanoseconds,
                callchain: Words::new(&bytes, ByteOrder::NATIVE),
                ..Sample::default()
            });
        }
    }
}

/// Announces each state as the kernel does a BPF program, so that every reader has its name.
fn name_states(attr: &Attr, out: &mut Vec<u8>) {
    for state in ThreadState::ALL {
        let (addr, len, name) = (state.address(), ThreadState::SYMBOL_SIZE, state.name().as_bytes());
        let symbol = Sideband::Ksymbol(Ksymbol { addr, len, kind: OUT_OF_LINE_CODE, flags: 0, name });
        // The names are short, so they fit.
        let _ = symbol.write(&SampleId::default(), attr, ByteOrder::NATIVE, out);
    }
}
