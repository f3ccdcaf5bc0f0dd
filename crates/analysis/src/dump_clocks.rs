//! What a recording's own records tell of the clocks by which runtimes stamp their dumps.

use ferf_abi::{AttrFlags, ClockMap, Description, Record, SampleType};
use ferf_binaries::JitHeader;

const CLOCK_MONOTONIC: i32 = 1;

/// Relates the times in a dump that was read from the disk to those of a recording.
pub struct DumpClocks {
    /// For times in nanoseconds, and for times in ticks.
    clocks: [Option<ClockMap>; 2],
    has_kernel_clock: bool,
}

impl DumpClocks {
    /// For a recording with this description.
    pub fn new(description: &Description) -> Self {
        let attrs = || description.events.iter().map(|event| &event.attr);
        let is_timed = attrs().all(|attr| attr.sample_type.contains(SampleType::TIME));
        let chosen =
            attrs().find(|attr| attr.flags.contains(AttrFlags::USE_CLOCKID)).map(|attr| attr.clockid);
        Self {
            clocks: [(is_timed && chosen == Some(CLOCK_MONOTONIC)).then_some(ClockMap::SAME), None],
            has_kernel_clock: is_timed && chosen.is_none(),
        }
    }

    /// Takes a TIME_CONV record, which relates ticks to the kernel's own clock.
    pub fn note_ticks(&mut self, record: &Record<'_>) {
        self.clocks[1] = ClockMap::of_ticks(record).filter(|_| self.has_kernel_clock);
    }

    /// The map for a dump with this header, if the recording gives one.
    pub fn of(&self, dump: JitHeader) -> Option<ClockMap> {
        self.clocks[usize::from(dump.has_ticks)]
    }
}
