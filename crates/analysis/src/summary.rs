//! What was lost, skipped or cut short on the way through a recording.

use std::collections::BTreeMap;

use ferf_abi::{Damage, Malformed};
use ferf_binaries::Missing;

/// Why an unwound stack does not reach its root.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Incomplete {
    /// The copy of the stack ends first.
    StackCut,
    /// A binary on the stack cannot be read.
    Binary(Missing),
    /// Some code on the stack has no usable unwind rules.
    NoRules,
}

impl Incomplete {
    /// What went wrong, as a clause in lower case.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::StackCut => "the stack is deeper than the copy of it that was recorded",
            Self::Binary(missing) => missing.reason(),
            Self::NoRules => "some code on the stack has no usable unwind tables",
        }
    }

    /// What to do about it, as a clause in lower case.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::StackCut => "record with `ferf record -g`",
            Self::Binary(missing) => missing.remedy(),
            Self::NoRules => "build it with -fasynchronous-unwind-tables or with frame pointers",
        }
    }
}

/// Counts of everything that a reader of the results should know about.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// SAMPLE records read.
    pub samples: u64,
    /// The sum of the LOST records: what found no room in a ring.
    pub lost_records: u64,
    /// The sum of the LOST_SAMPLES records.
    pub lost_samples: u64,
    /// The number of records of each type that we do not know.
    pub unknown_records: BTreeMap<u32, u64>,
    /// Records of known types that could not be read.
    pub malformed_records: u64,
    /// The first of them.
    pub first_malformed: Option<Damage>,
    /// Where the input stopped being readable.
    pub damage: Option<Damage>,
    /// Whether records had to be released before their order was certain.
    pub overflowed_window: bool,
    /// Unwound stacks that reach their root.
    pub whole_stacks: u64,
    /// The other unwound stacks, by cause.
    pub incomplete_stacks: Vec<(Incomplete, u64)>,
}

impl Summary {
    /// Samples that were lost. A recorder repeats the rings' losses as LOST_SAMPLES, so the two do not add.
    pub fn lost(&self) -> u64 {
        self.lost_records.max(self.lost_samples)
    }

    /// The number of stacks that were unwound, wholly or not.
    pub fn unwound_stacks(&self) -> u64 {
        self.whole_stacks + self.incomplete_stacks.iter().map(|(_, count)| count).sum::<u64>()
    }

    pub(crate) fn count_malformed(&mut self, offset: u64, cause: Malformed) {
        self.malformed_records += 1;
        self.note_malformed(Damage { offset, cause: cause.to_string() });
    }

    fn note_malformed(&mut self, damage: Damage) {
        if self.first_malformed.as_ref().is_none_or(|first| damage.offset < first.offset) {
            self.first_malformed = Some(damage);
        }
    }

    pub(crate) fn count_incomplete(&mut self, cause: Incomplete, stacks: u64) {
        match self.incomplete_stacks.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, count)) => *count += stacks,
            None => self.incomplete_stacks.push((cause, stacks)),
        }
    }

    /// Adds what a worker counted.
    pub(crate) fn absorb(&mut self, worker: &Self) {
        self.malformed_records += worker.malformed_records;
        if let Some(damage) = &worker.first_malformed {
            self.note_malformed(damage.clone());
        }
        self.whole_stacks += worker.whole_stacks;
        for (cause, count) in &worker.incomplete_stacks {
            self.count_incomplete(cause.clone(), *count);
        }
        self.incomplete_stacks.sort_by_key(|(cause, count)| (u64::MAX - count, cause.reason()));
    }
}
