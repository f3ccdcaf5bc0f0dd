//! A value that changes over time.

use std::ops::Range;

/// A record's place in the order of events: by time, and then by its position in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    pub time: u64,
    pub position: u64,
}

impl Stamp {
    pub const END: Self = Self { time: u64::MAX, position: u64::MAX };

    /// The moment that follows every record of a time.
    pub fn after(time: u64) -> Self {
        Self { time, position: u64::MAX }
    }
}

/// The values that something has had, oldest first.
#[derive(Clone, Debug)]
pub(super) struct History<T> {
    changes: Vec<(Stamp, T)>,
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self { changes: Vec::new() }
    }
}

impl<T> History<T> {
    /// The value at a moment. Narrows `span` to the stretch around it in which nothing changes.
    #[inline]
    pub fn at(&self, moment: Stamp, span: &mut Range<Stamp>) -> Option<&T> {
        let next = self.changes.partition_point(|(since, _)| *since <= moment);
        if let Some((until, _)) = self.changes.get(next) {
            span.end = span.end.min(*until);
        }
        let (since, value) = &self.changes[next.checked_sub(1)?];
        span.start = span.start.max(*since);
        Some(value)
    }

    pub fn latest(&self) -> Option<&T> {
        self.changes.last().map(|(_, value)| value)
    }

    /// The latest value, which starts at `since` if there is none.
    pub fn latest_or_default(&mut self, since: Stamp) -> &mut T
    where
        T: Default,
    {
        if self.changes.is_empty() {
            self.changes.push((since, T::default()));
        }
        let last = self.changes.len() - 1;
        &mut self.changes[last].1
    }

    pub fn last_change(&self) -> Option<Stamp> {
        self.changes.last().map(|(since, _)| *since)
    }

    /// Records a change, and forgets values that were already gone at the time `horizon`.
    pub fn push(&mut self, since: Stamp, value: T, horizon: u64) {
        let gone = self.changes.partition_point(|(since, _)| since.time < horizon).saturating_sub(1);
        // Waiting until half are gone keeps the cost of moving the rest constant for each change.
        if gone > self.changes.len() / 2 {
            self.changes.drain(..gone);
        }
        self.changes.push((since, value));
    }
}
