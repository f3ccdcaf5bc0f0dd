//! The records in which ferf keeps a runtime's perf map and dumps inside a recording.
//!
//! They have the type HEADER_EVENT_TYPE, which perf stopped writing long ago and passes over without a word.

use crate::{ByteOrder, Malformed, Reader, Record, RecordType};

const MARK: &[u8] = b"FERFJIT1";
/// Everything before the bytes. It is also the least that perf accepts of such a record.
const FIXED_SIZE: usize = 80;
const RATE_BITS: u32 = 32;

/// Turns the readings of one clock into times of a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockMap {
    /// Some reading.
    pub reading: u64,
    /// The time of that reading.
    pub time: u64,
    /// Nanoseconds for each 2^32 of the clock's units.
    pub rate: u64,
}

impl ClockMap {
    /// For the recording's own clock.
    pub const SAME: Self = Self { reading: 0, time: 0, rate: 1 << RATE_BITS };

    /// From two readings, each with its time.
    pub fn through(earlier: (u64, u64), (reading, time): (u64, u64)) -> Option<Self> {
        let nanoseconds = u128::from(time.checked_sub(earlier.1)?) << RATE_BITS;
        let rate = nanoseconds.checked_div(reading.checked_sub(earlier.0)?.into())?.try_into().ok()?;
        Some(Self { reading, time, rate })
    }

    /// For the processor's counter, from a TIME_CONV record. A counter that wraps is not handled.
    pub fn of_ticks(record: &Record<'_>) -> Option<Self> {
        let r = &mut record.body();
        let (shift, multiplier, zero) = (r.u64().ok()?, r.u64().ok()?, r.u64().ok()?);
        let is_plain = r.rest().get(16..18).is_none_or(|abilities| abilities == [1, 0]);
        let rate = (u128::from(multiplier) << RATE_BITS).checked_shr(shift.try_into().ok()?)?;
        let rate = u64::try_from(rate).ok().filter(|&rate| rate != 0 && is_plain)?;
        // The time of tick zero is often negative, so the map starts from a tick that makes up for that.
        let reading =
            u64::try_from((u128::from((zero as i64).min(0).unsigned_abs()) << RATE_BITS) / u128::from(rate));
        Some(Self { reading: reading.ok()?, time: (zero as i64).max(0) as u64, rate })
    }

    /// The time of a reading.
    pub fn time_of(&self, reading: u64) -> u64 {
        let distance = (u128::from(reading.abs_diff(self.reading)) * u128::from(self.rate)) >> RATE_BITS;
        let distance = u64::try_from(distance).unwrap_or(u64::MAX);
        if reading < self.reading {
            self.time.saturating_sub(distance)
        } else {
            self.time.saturating_add(distance)
        }
    }
}

/// What a [`JitPiece`] is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JitFile {
    /// The perf map. An empty piece says only that the process is followed.
    Map,
    /// The process's dump of this number.
    Dump(u32),
    /// Nothing: the process has ended, and all that it wrote has been kept.
    End,
}

/// The next bytes of a runtime's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JitPiece<'a> {
    /// The process.
    pub pid: i32,
    /// A time at which the process had that pid.
    pub known_at: u64,
    /// The file.
    pub file: JitFile,
    /// The bytes were written after the first of these times, and by the second.
    pub written: [u64; 2],
    /// For the times in a dump.
    pub clock: Option<ClockMap>,
    /// The bytes.
    pub bytes: &'a [u8],
}

impl<'a> JitPiece<'a> {
    /// The most bytes that one record holds.
    pub const ROOM: usize = Record::MAX_SIZE - FIXED_SIZE;

    /// `None` for any other record.
    pub fn parse(record: &Record<'a>) -> Option<Self> {
        let r = &mut record.body();
        (record.kind == RecordType::HEADER_EVENT_TYPE && r.bytes(8).ok()? == MARK)
            .then(|| Self::read(r).ok())??
    }

    fn read(r: &mut Reader<'a>) -> Result<Option<Self>, Malformed> {
        let (pid, kind, number, len) = (r.i32()?, r.u32()?, r.u32()?, r.u32()?);
        let (known_at, written) = (r.u64()?, [r.u64()?, r.u64()?]);
        let clock =
            Some(ClockMap { reading: r.u64()?, time: r.u64()?, rate: r.u64()? }).filter(|map| map.rate != 0);
        let bytes = r.bytes(len.into())?;
        let file = [JitFile::Map, JitFile::Dump(number), JitFile::End].get(kind as usize).copied();
        Ok(file.map(|file| Self { pid, known_at, file, written, clock, bytes }))
    }

    /// Appends the record. False if there are more than [`Self::ROOM`] bytes.
    #[must_use]
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) -> bool {
        let (kind, number) = match self.file {
            JitFile::Map => (0, 0),
            JitFile::Dump(number) => (1, number),
            JitFile::End => (2, 0),
        };
        let clock = self.clock.unwrap_or(ClockMap { rate: 0, ..ClockMap::SAME });
        Record::write(out, order, RecordType::HEADER_EVENT_TYPE, 0, |w| {
            w.bytes(MARK).i32(self.pid).u32(kind).u32(number).u32(self.bytes.len() as u32);
            w.u64(self.known_at).u64(self.written[0]).u64(self.written[1]);
            w.u64(clock.reading).u64(clock.time).u64(clock.rate).bytes(self.bytes);
        })
    }
}
