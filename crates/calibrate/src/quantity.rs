//! What a counter may count, and how much of it each loop has.

use crate::loops::Instruction::{self, *};
use crate::loops::{CALLS_USE_MEMORY, Loop};

/// Something that the loops can tell from everything else here.
#[derive(Debug, PartialEq, Eq, serde::Serialize)]
pub struct Quantity {
    /// A name for an event that counts it.
    pub name: &'static str,
    /// What it is, in the plural.
    pub description: &'static str,
    #[serde(skip)]
    instructions: &'static [Instruction],
}

const fn quantity(name: &'static str, description: &'static str, of: &'static [Instruction]) -> Quantity {
    Quantity { name, description, instructions: of }
}

const LOADS: &[Instruction] = if CALLS_USE_MEMORY { &[Load, Return] } else { &[Load] };
const STORES: &[Instruction] = if CALLS_USE_MEMORY { &[Store, Call, IndirectCall] } else { &[Store] };
const ACCESSES: &[Instruction] =
    if CALLS_USE_MEMORY { &[Load, Store, Call, IndirectCall, Return] } else { &[Load, Store] };

/// No instruction has a known number of these.
pub(crate) static CYCLES: Quantity = quantity("cycles", "cycles", &[]);

#[rustfmt::skip]
pub(crate) static COUNTABLE: [Quantity; 17] = [
    quantity("instructions", "instructions",
        &[Arithmetic, Taken, Untaken, Jump, IndirectJump, Call, IndirectCall, Return, Load, Store]),
    quantity("branches", "branches", &[Taken, Untaken, Jump, IndirectJump, Call, IndirectCall, Return]),
    quantity("taken_branches", "taken branches", &[Taken, Jump, IndirectJump, Call, IndirectCall, Return]),
    quantity("conditional_branches", "conditional branches", &[Taken, Untaken]),
    quantity("taken_conditional_branches", "conditional branches that are taken", &[Taken]),
    quantity("untaken_branches", "conditional branches that are not taken", &[Untaken]),
    quantity("direct_branches", "branches to a fixed address", &[Taken, Untaken, Jump, Call]),
    quantity("taken_direct_branches", "taken branches to a fixed address", &[Taken, Jump, Call]),
    quantity("indirect_branches", "indirect jumps and calls", &[IndirectJump, IndirectCall]),
    quantity("indirect_branches_and_returns", "indirect jumps, indirect calls and returns",
        &[IndirectJump, IndirectCall, Return]),
    quantity("indirect_jumps", "indirect jumps", &[IndirectJump]),
    quantity("indirect_calls", "indirect calls", &[IndirectCall]),
    quantity("calls", "calls", &[Call, IndirectCall]),
    quantity("returns", "returns", &[Return]),
    quantity("loads", "loads", LOADS),
    quantity("stores", "stores", STORES),
    quantity("loads_and_stores", "loads and stores", ACCESSES),
];

impl Quantity {
    /// How many one iteration has.
    pub(crate) fn in_loop(&self, known: &Loop) -> u64 {
        known.instructions().filter(|instruction| self.instructions.contains(instruction)).count() as u64
    }
}
