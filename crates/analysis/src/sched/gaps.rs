//! The times in which events were lost. Nothing that spans one can be measured.

use std::ops::Range;

use ferf_abi::{Chunk, RecordType, Source};
use foldhash::HashMap;

use super::steps::{Action, Step};

/// Sorted, and apart from each other.
#[derive(Default)]
pub(super) struct Gaps(Vec<Range<u64>>);

impl Gaps {
    /// Whether a source is known to have lost nothing, which takes a second reading.
    pub fn are_absent(source: &dyn Source) -> bool {
        let Some(mut again) = source.reopen() else { return false };
        let (order, mut chunk) = (source.description().order, Chunk::default());
        while again.fill(&mut chunk) == Ok(true) {
            if chunk.records(order).any(|(_, record)| record.kind == RecordType::LOST) {
                return false;
            }
        }
        true
    }

    /// A loss is told when its ring has room again, and began after that ring's last event.
    pub fn among(steps: &[Step]) -> Self {
        let (mut last_times, mut found) = (HashMap::<i32, [u64; 2]>::default(), Vec::new());
        for (index, step) in steps.iter().enumerate() {
            let [before, last] = last_times.entry(step.cpu).or_default();
            if let Action::Lost(_) = step.action {
                let end = steps[index..].iter().map(|later| later.time).find(|&time| time != 0);
                // The event that found room is stamped before the news of the loss, and may sort ahead of it.
                found.push(*before..end.unwrap_or(u64::MAX));
            } else if !matches!(step.action, Action::Rename(_) | Action::Fork { .. }) {
                *before = std::mem::replace(last, step.time);
            }
        }
        found.sort_unstable_by_key(|gap| gap.start);
        found.dedup_by(|later, earlier| {
            let overlaps = later.start <= earlier.end;
            earlier.end = earlier.end.max(if overlaps { later.end } else { 0 });
            overlaps
        });
        Self(found)
    }

    /// The time from `start` to `end`, if no event was lost in it.
    pub fn measure(&self, start: u64, end: u64) -> Option<u64> {
        let next = self.0.get(self.0.partition_point(|gap| gap.end <= start));
        end.checked_sub(start).filter(|_| next.is_none_or(|gap| gap.start >= end))
    }
}
