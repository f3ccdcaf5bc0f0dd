//! Counter values, as `read(2)`, READ records and `PERF_SAMPLE_READ` give them.

use crate::{Malformed, ReadFormat, Reader, Words};

/// One counter's reading. Fields that the format lacks are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    /// The running total.
    pub value: u64,
    /// The id of the opened event.
    pub id: u64,
    /// Samples that found no room in the ring.
    pub lost: u64,
}

/// The readings of one event, or of a whole group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters<'a> {
    format: ReadFormat,
    pub(crate) words: Words<'a>,
}

impl<'a> Counters<'a> {
    /// Reads what `format` describes.
    pub fn parse(r: &mut Reader<'a>, format: ReadFormat) -> Result<Self, Malformed> {
        let shape = Self { format, words: Words::default() };
        let len = if format.contains(ReadFormat::GROUP) {
            let members = r.clone().u64()?;
            members.saturating_mul(1 + shape.extras() as u64).saturating_add(1 + shape.times() as u64)
        } else {
            (1 + shape.times() + shape.extras()) as u64
        };
        Ok(Self { format, words: r.words(len)? })
    }

    /// Nanoseconds for which the event was enabled.
    pub fn time_enabled(&self) -> Option<u64> {
        self.words.get(1).filter(|_| self.format.contains(ReadFormat::TOTAL_TIME_ENABLED))
    }

    /// Nanoseconds for which it was on the PMU.
    pub fn time_running(&self) -> Option<u64> {
        self.words.get(self.times()).filter(|_| self.format.contains(ReadFormat::TOTAL_TIME_RUNNING))
    }

    /// Each counter, the leader first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Counter> + use<'a> {
        let this = *self;
        let (first, stride) = (1 + self.times(), 1 + self.extras());
        let is_group = self.format.contains(ReadFormat::GROUP);
        let count =
            if is_group { self.words.len().saturating_sub(first) / stride } else { self.words.len().min(1) };
        let word = move |index: usize, flag: ReadFormat| {
            this.words.get(index).filter(|_| this.format.contains(flag)).unwrap_or(0)
        };
        (0..count).map(move |member| {
            // Alone, the value comes before the times; in a group, after them.
            let (value, extras) =
                if is_group { (first + member * stride, first + member * stride + 1) } else { (0, first) };
            Counter {
                value: word(value, ReadFormat::empty()),
                id: word(extras, ReadFormat::ID),
                lost: word(extras + this.extras().saturating_sub(1), ReadFormat::LOST),
            }
        })
    }

    fn times(&self) -> usize {
        (self.format & (ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING)).bits().count_ones()
            as usize
    }

    fn extras(&self) -> usize {
        (self.format & (ReadFormat::ID | ReadFormat::LOST)).bits().count_ones() as usize
    }
}
