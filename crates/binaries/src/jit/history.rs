//! Which generated function was at an address at a time, when times may be known only roughly or not at all.

use std::ops::Range;
use std::sync::Arc;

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

struct Level<T> {
    placements: Vec<Arc<Placement<T>>>,
    index: RangeIndex<u32>,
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
            let index = placements.iter().map(|placement| placement.addresses.clone()).zip(0..).collect();
            self.levels.push(Arc::new(Level { placements, index }));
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
        let (mut latest, mut first_late, mut possible, mut possibles_agree) = (None, None, None, true);
        for (depth, level) in self.levels.iter().enumerate() {
            level.index.each_at(address, &mut |number| {
                let placement = &*level.placements[number as usize];
                let order = (placement.announced.end, depth, number);
                if placement.announced.end < during.start {
                } else if placement.announced.end <= during.end {
                    latest = latest.filter(|&(other, _)| other > order).or(Some((order, placement)));
                } else if placement.announced.start <= during.end {
                    possibles_agree &= is_same(possible.get_or_insert(placement), placement);
                } else if placement.may_be_older {
                    first_late = first_late.filter(|&(other, _)| other < order).or(Some((order, placement)));
                }
            });
        }
        match (latest.map_or(inherited, |(_, placement)| Occupant::Known(placement)), possible) {
            _ if !possibles_agree => Occupant::Ambiguous,
            (Occupant::Known(before), Some(after)) if !is_same(before, after) => Occupant::Ambiguous,
            (Occupant::None, _) => possible
                .or(first_late.map(|(_, placement)| placement))
                .map_or(Occupant::None, Occupant::Known),
            (before, _) => before,
        }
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
}
