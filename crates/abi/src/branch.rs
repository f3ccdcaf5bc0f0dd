//! The last branches taken before a sample.

use crate::{BranchSampleType, ByteOrder, Malformed, Reader, Words, Writer};

/// One taken branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are those of perf_branch_entry")]
pub struct Branch {
    pub from: u64,
    pub to: u64,
    pub mispredicted: bool,
    pub predicted: bool,
    pub in_tx: bool,
    pub abort: bool,
    pub cycles: u16,
    pub kind: u8,
    pub speculation: u8,
    pub new_kind: u8,
    pub privilege: u8,
    /// A conditional branch that fell through; only tools that decode traces set it.
    pub not_taken: bool,
}

impl Branch {
    fn new(from: u64, to: u64, flags: u64, order: ByteOrder) -> Self {
        let field = |first: u32, width: u32| order.bit_field(flags, first, width);
        Self {
            from,
            to,
            mispredicted: field(0, 1) != 0,
            predicted: field(1, 1) != 0,
            in_tx: field(2, 1) != 0,
            abort: field(3, 1) != 0,
            cycles: field(4, 16) as u16,
            kind: field(20, 4) as u8,
            speculation: field(24, 2) as u8,
            new_kind: field(26, 4) as u8,
            privilege: field(30, 3) as u8,
            not_taken: field(33, 1) != 0,
        }
    }

    /// The branch's type as perf names it; empty if none was recorded.
    pub fn kind_name(&self) -> &'static str {
        const KINDS: [&str; 15] = [
            "",
            "COND",
            "UNCOND",
            "IND",
            "CALL",
            "IND_CALL",
            "RET",
            "SYSCALL",
            "SYSRET",
            "COND_CALL",
            "COND_RET",
            "ERET",
            "IRQ",
            "SERROR",
            "NO_TX",
        ];
        const NEW_KINDS: [&str; 8] =
            ["FAULT_ALGN", "FAULT_DATA", "FAULT_INST", "ARCH_1", "ARCH_2", "ARCH_3", "ARCH_4", "ARCH_5"];
        KINDS.get(usize::from(self.kind)).or(NEW_KINDS.get(usize::from(self.new_kind))).unwrap_or(&"")
    }

    /// How the branch was speculated, as perf names it; empty if that was not recorded.
    pub fn speculation_name(&self) -> &'static str {
        ["", "SPEC_WRONG_PATH", "NON_SPEC_CORRECT_PATH", "SPEC_CORRECT_PATH"]
            [usize::from(self.speculation & 3)]
    }
}

/// A sample's branches, newest first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BranchStack<'a> {
    /// The hardware's index of the newest entry, under [`BranchSampleType::HW_INDEX`].
    pub hw_index: u64,
    /// Three words for each branch.
    pub entries: Words<'a>,
    /// One word for each branch, under [`BranchSampleType::COUNTERS`].
    pub counters: Words<'a>,
}

impl<'a> BranchStack<'a> {
    pub(crate) fn parse(r: &mut Reader<'a>, format: BranchSampleType) -> Result<Self, Malformed> {
        let count = r.u64()?;
        Ok(Self {
            hw_index: if format.contains(BranchSampleType::HW_INDEX) { r.u64()? } else { 0 },
            entries: r.words(count.saturating_mul(3))?,
            counters: r.words(if format.contains(BranchSampleType::COUNTERS) { count } else { 0 })?,
        })
    }

    pub(crate) fn write(&self, w: &mut Writer<'_>, format: BranchSampleType) {
        w.u64(self.iter().len() as u64);
        if format.contains(BranchSampleType::HW_INDEX) {
            w.u64(self.hw_index);
        }
        w.words(self.entries).words(self.counters);
    }

    /// Every branch, newest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Branch> + ExactSizeIterator + use<'a> {
        let entries = self.entries;
        let word = move |index: usize| entries.get(index).unwrap_or(0);
        (0..entries.len() / 3)
            .map(move |i| Branch::new(word(3 * i), word(3 * i + 1), word(3 * i + 2), entries.order()))
    }
}
