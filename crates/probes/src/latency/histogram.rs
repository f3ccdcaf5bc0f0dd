//! Durations, kept to three digits in memory that does not grow with their number.

use std::collections::BTreeMap;
use std::ops::Range;

/// The leading bits that are kept of a duration. The rest are less than 0.2% of it.
const KEPT_BITS: u32 = 10;

/// How many calls took how long, in nanoseconds.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: BTreeMap<u64, u64>,
    /// The shortest and the longest, exactly.
    pub extremes: Option<(u64, u64)>,
    /// The sum of them all.
    pub total: u128,
}

impl Histogram {
    pub(super) fn add(&mut self, duration: u64) {
        let dropped = (u64::BITS - duration.leading_zeros()).saturating_sub(KEPT_BITS);
        *self.counts.entry(duration >> dropped << dropped).or_default() += 1;
        self.widen((duration, duration));
        self.total += u128::from(duration);
    }

    fn widen(&mut self, (least, most): (u64, u64)) {
        self.extremes = Some(self.extremes.map_or((least, most), |own| (own.0.min(least), own.1.max(most))));
    }

    pub(super) fn merge(&mut self, other: Self) {
        other
            .counts
            .into_iter()
            .for_each(|(duration, count)| *self.counts.entry(duration).or_default() += count);
        other.extremes.into_iter().for_each(|extremes| self.widen(extremes));
        self.total += other.total;
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.counts.values().sum()
    }

    /// The duration that so many in a hundred do not exceed.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let (rank, mut seen) = ((self.count() * percent).div_ceil(100), 0);
        let (duration, _) = self.counts.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        })?;
        self.extremes.map(|(least, most)| if rank == self.count() { most } else { least.max(*duration) })
    }

    /// The count between each two powers of two, from the shortest call to the longest.
    pub fn buckets(&self) -> Vec<(Range<u64>, u64)> {
        let Some((least, most)) = self.extremes else { return Vec::new() };
        let bucket = |power: u32| {
            let range = if power == 0 { 0 } else { 1 << power }..(1u64 << power).saturating_mul(2);
            (range.clone(), self.counts.range(range).map(|(_, count)| count).sum())
        };
        (least.max(1).ilog2()..=most.max(1).ilog2()).map(bucket).collect()
    }
}
