//! What was lost, skipped or cut short on the way through a recording.

use std::collections::BTreeMap;

use ferf_abi::{Damage, Malformed};
use ferf_binaries::Missing;
use ferf_unwind::End;

/// Why an unwound stack does not reach its root.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Incomplete {
    /// The copy of the stack ends first.
    StackCut,
    /// A binary on the stack cannot be read.
    Binary(Missing),
    /// Some code on the stack has no usable unwind rules.
    NoRules,
    /// The recorder stored a gap in place of frames that it could not be sure of.
    Gap,
}

impl Incomplete {
    /// What went wrong, as a clause in lower case.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::StackCut => "the stack is deeper than the copy of it that was recorded",
            Self::Binary(missing) => missing.reason(),
            Self::NoRules => "some code on the stack has no usable unwind tables",
            Self::Gap => "the recorder could not be sure of some frames, and marked a gap",
        }
    }

    /// What to do about it, as a clause in lower case.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::StackCut => "record with `ferf record -g`",
            Self::Binary(missing) => missing.remedy(),
            Self::NoRules => "build it with -fasynchronous-unwind-tables or with frame pointers",
            Self::Gap => "record with a larger copy of the stack, such as --call-graph dwarf,65528",
        }
    }
}

/// Counts of everything that a reader of the results should know about.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The places at which a trace could not be followed, by cause.
    pub trace_gaps: BTreeMap<&'static str, u64>,
    /// SAMPLE records read, and samples made of a trace.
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
    pub rooted_stacks: u64,
    /// The other unwound stacks, by cause.
    pub incomplete_stacks: Vec<(Incomplete, u64)>,
    /// Stored call chains with user frames and no gap.
    pub gapless_chains: u64,
}

impl Summary {
    /// Samples that were lost. A recorder repeats the rings' losses as LOST_SAMPLES, so the two do not add.
    pub fn lost(&self) -> u64 {
        self.lost_records.max(self.lost_samples)
    }

    /// The number of stacks that were unwound, wholly or not.
    pub fn unwound_stacks(&self) -> u64 {
        self.whole_stacks() + self.incomplete_stacks.iter().map(|(_, count)| count).sum::<u64>()
    }

    /// The number of them that reach their root. The kernel's chains do not say whether they do, so stored
    /// chains count only where a gap shows that they were unwound by a recorder that marks what is missing.
    pub fn whole_stacks(&self) -> u64 {
        let marks_gaps = self.incomplete_stacks.iter().any(|(cause, _)| *cause == Incomplete::Gap);
        self.rooted_stacks + if marks_gaps { self.gapless_chains } else { 0 }
    }

    pub(crate) fn count_stack(&mut self, end: Option<End>) {
        match end {
            None => {}
            Some(End::Root) => self.rooted_stacks += 1,
            Some(End::StackCut { .. }) => self.count_incomplete(Incomplete::StackCut, 1),
            Some(End::NoBinary(missing)) => self.count_incomplete(Incomplete::Binary(missing), 1),
            Some(_) => self.count_incomplete(Incomplete::NoRules, 1),
        }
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
        self.rooted_stacks += worker.rooted_stacks;
        self.gapless_chains += worker.gapless_chains;
        for (cause, count) in &worker.incomplete_stacks {
            self.count_incomplete(cause.clone(), *count);
        }
        self.incomplete_stacks.sort_by_key(|(cause, count)| (u64::MAX - count, cause.reason()));
    }
}
