//! What a session itself finds out about threads. It travels as samples of a made-up event, so that stack
//! copies are unwound like any others.

use ferf_abi::{
    Attr, AttrFlags, ByteOrder, CpuMode, Event, EventType, Sample, SampleType, SampledRegisters, UserStack,
    Words,
};

/// Far above the ids that the kernel gives out.
const ID: u64 = 1 << 62;
const DUMMY: u64 = 9;
pub(super) const STACK_BYTES: usize = 60 << 10;

/// What a note says. It is stored as the sample's weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    /// The recording has reached this time. The first of these begins it.
    Clock,
    /// The thread was there before the recording.
    Present,
    /// The thread was blocked when a look began, `period` nanoseconds ago. Its stack holds unless it ran.
    Blocked,
    /// The thread has ended.
    Gone,
    /// Records of the last `period` nanoseconds were lost.
    Loss,
}

/// A blocked thread's registers, and the bytes from its stack pointer up.
pub(super) struct Seen<'a> {
    /// Each register's number and value.
    pub registers: [(u8, u64); 2],
    pub stack: &'a [u8],
}

/// The made-up event, whose samples hold these two registers.
pub(super) fn event([sp, ip]: [u8; 2]) -> Event {
    use SampleType as S;
    let attr = Attr {
        kind: EventType::SOFTWARE,
        config: DUMMY,
        sample_type: (S::IDENTIFIER | S::IP | S::TID | S::TIME | S::PERIOD | S::WEIGHT)
            | (S::CALLCHAIN | S::REGS_USER | S::STACK_USER),
        flags: AttrFlags::SAMPLE_ID_ALL | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_CALLCHAIN_USER,
        sample_regs_user: 1 << sp | 1 << ip,
        sample_stack_user: STACK_BYTES as u32,
        ..Attr::default()
    };
    Event { attr, name: "thread-notes".into(), ids: vec![ID], group: None }
}

impl Note {
    pub fn of(sample: &Sample<'_>) -> Option<Self> {
        [Self::Clock, Self::Present, Self::Blocked, Self::Gone, Self::Loss]
            .get(sample.weight as usize)
            .copied()
    }

    /// Appends the note, for what lasted from `began` to `time`.
    pub fn write(
        self,
        attr: &Attr,
        (pid, tid): (i32, i32),
        (began, time): (u64, u64),
        seen: Option<Seen<'_>>,
        out: &mut Vec<u8>,
    ) {
        let (misc, period, weight) = (CpuMode::User as u16, time.saturating_sub(began), self as u64);
        let mut sample = Sample { misc, id: ID, pid, tid, time, period, weight, ..Sample::default() };
        let values;
        if let Some(Seen { mut registers, stack }) = seen {
            sample.ip = registers[1].1;
            // The kernel does not say how wide the task is. No 64-bit one has its stack in the lowest 4 GiB.
            let abi = if registers.iter().all(|(_, value)| value >> 32 == 0) { 1 } else { 2 };
            registers.sort_unstable();
            values = registers.map(|(_, value)| value.to_ne_bytes());
            let (mask, values) =
                (attr.sample_regs_user, Words::new(values.as_flattened(), ByteOrder::NATIVE));
            sample.user_registers = SampledRegisters { abi, mask, values, ..Default::default() };
            sample.user_stack = UserStack { bytes: stack, reserved: 0 };
        }
        // STACK_BYTES leaves room for the other fields.
        let _ = sample.write(attr, ByteOrder::NATIVE, out);
    }
}
