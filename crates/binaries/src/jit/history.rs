//! Which generated function was at an address at a time, when times may be known only roughly or not at all.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::ranges::RangeIndex;

/// Some code's arrival at an address.
pub struct Placement<T> {
    /// Where it lies.
    pub addresses: Range<u64>,
    /// It was announced no sooner than the start of this, and no later than the end.
    pub announced: Range<u64>,
    /// Whether it may have run before that, as when a runtime lists its code only on exit.
    pub may_be_older: bool,
    /// The code.
    pub code: T,
}

/// What a [`CodeHistory`] knows of an address at one time.
pub enum Occupant<'a, T> {
    /// Nothing had been placed there.
    None,
    /// This was there.
    Known(&'a Placement<T>),
    /// One of several was.
    Ambiguous,
}

/// A level that has more placements than this at an address is searched part by part, so that time rules most out.
const CROWD: usize = 16;
const PARTS: usize = 8;

/// Placements that were announced one after another.
struct Level<T> {
    placements: Vec<Arc<Placement<T>>>,
    index: RangeIndex<u32>,
    /// The bounds of the times at which they were announced.
    first_start: u64,
    last_end: u64,
    may_be_older: bool,
    parts: OnceLock<Vec<Level<T>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    OldestFirst,
    NewestFirst,
}

impl Direction {
    fn through<I>(self, items: &[I]) -> impl Iterator<Item = &I> {
        (0..items.len()).map(move |n| &items[if self == Self::OldestFirst { n } else { items.len() - 1 - n }])
    }
}

impl<T> Level<T> {
    fn new(placements: Vec<Arc<Placement<T>>>) -> Self {
        Self {
            index: placements.iter().map(|placement| placement.addresses.clone()).zip(0..).collect(),
            first_start: placements.iter().map(|placement| placement.announced.start).min().unwrap_or(0),
            last_end: placements.iter().map(|placement| placement.announced.end).max().unwrap_or(0),
            may_be_older: placements.iter().any(|placement| placement.may_be_older),
            parts: OnceLock::new(),
            placements,
        }
    }

    /// Visits the placements at an address, less those of any part that no longer `matters`.
    fn search<'a>(
        &'a self,
        (address, direction): (u64, Direction),
        matters: &impl Fn(&Self) -> bool,
        visit: &mut impl FnMut(&'a Placement<T>),
    ) {
        if !matters(self) {
            return;
        }
        if let Some(numbers) = self.index.few_at(address, &mut [0; CROWD]) {
            return direction.through(numbers).for_each(|&number| visit(&self.placements[number as usize]));
        }
        let parts = self.placements.chunks(self.placements.len().div_ceil(PARTS));
        let parts = self.parts.get_or_init(|| parts.map(|part| Self::new(part.to_vec())).collect());
        direction.through(parts).for_each(|part| part.search((address, direction), matters, visit));
    }
}

/// Placements in the order of their announcement. A copy is cheap, and does not see what is added later.
pub struct CodeHistory<T> {
    /// Oldest first, each more than twice the size of the next.
    levels: Vec<Arc<Level<T>>>,
}

impl<T> Default for CodeHistory<T> {
    fn default() -> Self {
        Self { levels: Vec::new() }
    }
}

impl<T> Clone for CodeHistory<T> {
    fn clone(&self) -> Self {
        Self { levels: self.levels.clone() }
    }
}

impl<T> CodeHistory<T> {
    /// Whether nothing has been placed.
    pub fn is_empty(&self) -> bool {
        self.levels.is_empty()
    }

    /// Adds placements that were announced after all the others.
    pub fn extend(&mut self, placements: impl IntoIterator<Item = Placement<T>>) {
        let mut placements: Vec<_> = placements.into_iter().map(Arc::new).collect();
        while let Some(older) = self.levels.pop_if(|older| older.placements.len() <= 2 * placements.len()) {
            placements.splice(..0, older.placements.iter().cloned());
        }
        if !placements.is_empty() {
            self.levels.push(Arc::new(Level::new(placements)));
        }
    }

    /// What was at `address` at the end of `during`, leaving out all that is known to be from before it.
    /// `inherited` was there before any placement, and `is_same` tells code that need not be told apart.
    pub fn find<'a>(
        &'a self,
        address: u64,
        during: Range<u64>,
        inherited: Occupant<'a, T>,
        is_same: impl Fn(&Placement<T>, &Placement<T>) -> bool,
    ) -> Occupant<'a, T> {
        let (latest, mut possible, possibles_agree) =
            (Cell::new(None::<&Placement<T>>), None, Cell::new(true));
        let is_newer =
            |end| end >= during.start && latest.get().is_none_or(|latest| latest.announced.end < end);
        let matters = |level: &Level<T>| {
            possibles_agree.get() && level.first_start <= during.end && is_newer(level.last_end)
        };
        let mut visit = |placement: &'a Placement<T>| {
            let Range { start, end } = placement.announced;
            if end <= during.end && is_newer(end) {
                latest.set(Some(placement));
            } else if (start..end).contains(&during.end)
                && !is_same(possible.get_or_insert(placement), placement)
            {
                possibles_agree.set(false);
            }
        };
        for level in self.levels.iter().rev() {
            level.search((address, Direction::NewestFirst), &matters, &mut visit);
        }
        match (latest.get().map_or(inherited, Occupant::Known), possible) {
            _ if !possibles_agree.get() => Occupant::Ambiguous,
            (Occupant::Known(before), Some(after)) if !is_same(before, after) => Occupant::Ambiguous,
            (Occupant::None, _) => possible
                .or_else(|| self.first_late(address, during.end))
                .map_or(Occupant::None, Occupant::Known),
            (before, _) => before,
        }
    }

    /// The first code to be announced at `address` after `time`, of that which may have run before.
    fn first_late(&self, address: u64, time: u64) -> Option<&Placement<T>> {
        let first = Cell::new(None);
        let matters = |level: &Level<T>| first.get().is_none() && level.may_be_older && level.last_end > time;
        for level in &self.levels {
            level.search((address, Direction::OldestFirst), &matters, &mut |placement| {
                let is_late = placement.may_be_older && placement.announced.start > time;
                first.set(first.get().or(is_late.then_some(placement)));
            });
        }
        first.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(placements: &[(Range<u64>, char)], may_be_older: bool) -> String {
        let mut history = CodeHistory::default();
        for (announced, code) in placements.iter().cloned() {
            history.extend([Placement { addresses: 16..32, announced, may_be_older, code }]);
        }
        let at = |time| match history.find(20, 0..time, Occupant::None, |a, b| a.code == b.code) {
            Occupant::None => '-',
            Occupant::Known(placement) => placement.code,
            Occupant::Ambiguous => '?',
        };
        (0..10).map(at).collect()
    }

    #[test]
    fn an_address_has_a_name_only_while_that_is_certain() {
        assert_eq!(names(&[(2..2, 'a'), (5..5, 'b'), (5..5, 'c'), (8..8, 'd')], false), "--aaacccdd");
        assert_eq!(names(&[(2..3, 'a'), (5..7, 'b'), (7..9, 'b')], true), "aaaaa??bbb");
        assert_eq!(names(&[(0..u64::MAX, 'a'), (0..u64::MAX, 'a')], false), "aaaaaaaaaa");
        assert_eq!(names(&[(0..u64::MAX, 'a'), (0..u64::MAX, 'b')], false), "??????????");
    }

    #[test]
    fn few_of_the_placements_at_a_crowded_address_are_looked_at() {
        let mut history = CodeHistory::default();
        let place =
            |code| Placement { addresses: 16..32, announced: code * 2..code * 2, may_be_older: true, code };
        history.extend((1..9000).map(place));
        history.extend((9000..10000).map(place));
        for time in (0..20000).step_by(7) {
            let found = history.find(20, 0..time, Occupant::None, |_, _| false);
            assert!(matches!(found, Occupant::Known(found) if found.code == (time / 2).max(1)), "{time}");
        }
        let (mut visits, matters) =
            (0, |level: &Level<u64>| (level.first_start..=level.last_end).contains(&5000));
        history.levels[0].search((20, Direction::NewestFirst), &matters, &mut |_| visits += 1);
        assert!((1..=CROWD).contains(&visits), "{visits}");
    }
}
