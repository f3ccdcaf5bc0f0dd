//! Relates the clocks by which runtimes stamp their dumps to that of a recording.
//!
//! No process can read the kernel's own clock for events. But a thread that sets its name causes a record that
//! is stamped by it, between two readings of any other.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use ferf_abi::{Attr, AttrFlags, ByteOrder, ClockMap, EventType, Records, SampleType};
use ferf_host::{Handle, Host, Subject, clock_now, ticks_now};

const CLOCK_MONOTONIC: i32 = 1;
const DUMMY: u64 = 9;
/// Nanoseconds for which a comparison is used. Clocks drift apart by tens of microseconds in this time.
const LASTS: u64 = 1_000_000_000;
/// The closest of this many comparisons is kept, since a thread can be interrupted in one.
const TRIES: usize = 3;
/// The least time over which ticks are counted to learn their rate.
const BASELINE: Duration = Duration::from_millis(10);

/// The readings of one moment.
#[derive(Clone, Copy)]
struct Moment {
    monotonic: u64,
    ticks: Option<u64>,
    recorded: u64,
}

/// Compares clocks when it is asked to, and at most once a second.
pub struct Clocks {
    host: Arc<dyn Host>,
    /// The recording's, if it is not the kernel's own.
    chosen: Option<i32>,
    first: Option<Moment>,
    last: Option<Moment>,
}

impl Clocks {
    /// For a recording of events like `model`.
    pub fn new(host: Arc<dyn Host>, model: &Attr) -> Self {
        let chosen = model.flags.contains(AttrFlags::USE_CLOCKID).then_some(model.clockid);
        Self { host, chosen, first: None, last: None }
    }

    /// The present reading of `CLOCK_MONOTONIC`.
    pub fn now() -> u64 {
        clock_now(CLOCK_MONOTONIC).map_or(0, |(now, _)| now)
    }

    /// The map for readings of `CLOCK_MONOTONIC`.
    pub fn of_monotonic(&mut self) -> Option<ClockMap> {
        if self.chosen == Some(CLOCK_MONOTONIC) {
            return Some(ClockMap::SAME);
        }
        if self.last.is_none_or(|last| Self::now() - last.monotonic > LASTS) {
            self.compare();
        }
        self.last.map(|last| ClockMap { reading: last.monotonic, time: last.recorded, ..ClockMap::SAME })
    }

    /// The map for the processor's counter.
    pub fn of_ticks(&mut self) -> Option<ClockMap> {
        if self.first.is_none() {
            self.compare();
        }
        let first = self.first?;
        std::thread::sleep(BASELINE.saturating_sub(Duration::from_nanos(Self::now() - first.monotonic)));
        self.compare();
        ClockMap::through((first.ticks?, first.recorded), (self.last?.ticks?, self.last?.recorded))
    }

    fn compare(&mut self) {
        let moment = match self.chosen {
            Some(clock) => closest(|| Some(clock_now(clock)?.0)),
            None => self.by_renaming(),
        };
        (self.first, self.last) = (self.first.or(moment), moment.or(self.last));
    }

    fn by_renaming(&self) -> Option<Moment> {
        let attr = Attr {
            kind: EventType::SOFTWARE,
            config: DUMMY,
            sample_type: SampleType::TIME,
            flags: AttrFlags::COMM
                | AttrFlags::SAMPLE_ID_ALL
                | AttrFlags::EXCLUDE_KERNEL
                | AttrFlags::EXCLUDE_HV,
            ..Attr::default()
        };
        let event = Handle::open(&self.host, &attr, &Subject::Thread(0), None, None).ok()?;
        let (mut ring, mut buffer) = (event.map_ring(1).ok()?, Vec::new());
        let (path, name) = ("/proc/thread-self/comm", fs::read("/proc/thread-self/comm").ok()?);
        let mut file = File::options().write(true).open(path).ok()?;
        closest(|| {
            file.write_all(name.trim_ascii_end()).ok()?;
            let end = ring.drain(&mut buffer, 0);
            let (_, record) = Records::new(&buffer[..end], ByteOrder::NATIVE).last()?;
            Some(u64::from_ne_bytes(*record.bytes.last_chunk()?))
        })
    }
}

fn closest(mut read: impl FnMut() -> Option<u64>) -> Option<Moment> {
    let attempt = |_| {
        let (before, first_ticks) = (Clocks::now(), ticks_now());
        let recorded = read()?;
        let (ticks, after) = (ticks_now().zip(first_ticks).map(|(a, b)| a.midpoint(b)), Clocks::now());
        Some((after - before, Moment { monotonic: before.midpoint(after), ticks, recorded }))
    };
    (0..TRIES).filter_map(attempt).min_by_key(|(spread, _)| *spread).map(|(_, moment)| moment)
}
