//! Loops in assembly. Each is a list of steps, from which both its code and its counts are made.
#![allow(unsafe_code, reason = "only assembly has a known number of instructions")]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "arm64.rs")]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "elsewhere.rs")]
#[macro_use]
mod native;
#[cfg(all(test, target_arch = "x86_64"))]
mod single_step;

pub(crate) use native::{CALLS_USE_MEMORY, EXIST};

/// What an instruction is, as far as counters tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Instruction {
    Arithmetic,
    Taken,
    Untaken,
    Jump,
    IndirectJump,
    Call,
    IndirectCall,
    Return,
    Load,
    Store,
}

/// The instructions that a step executes.
#[rustfmt::skip]
macro_rules! executed {
    (add) => { &[Arithmetic] };
    (multiply) => { &[Arithmetic] };
    (advance) => { &[Arithmetic] };
    (taken) => { &[Arithmetic, Taken] };
    (untaken) => { &[Arithmetic, Untaken] };
    (jump) => { &[Jump] };
    (indirect_jump) => { &[Arithmetic, IndirectJump] };
    (call) => { &[Call, Return] };
    (indirect_call) => { &[IndirectCall, Return] };
    (bare_return) => { if CALLS_USE_MEMORY { &[Arithmetic, Store, Return] } else { &[Arithmetic, Return] } };
    (load) => { &[Load] };
    (store) => { &[Store] };
}

macro_rules! known_loop {
    ($name:literal: $($step:ident)*) => {{
        use Instruction::*;
        function!(code: $($step)*);
        Loop { name: $name, steps: &[$(executed!($step),)* &[Arithmetic, Taken]], code }
    }};
}

/// A loop whose every iteration executes the same instructions.
pub(crate) struct Loop {
    pub name: &'static str,
    steps: &'static [&'static [Instruction]],
    code: unsafe extern "C" fn(iterations: usize, memory: *mut u8),
}

/// How many additions, each waiting for the last, an iteration of the first loop has.
pub(crate) const CHAIN_LENGTH: f64 = 8.0;

/// No two quantities have the same counts in all of these.
pub(crate) static LOOPS: [Loop; 12] = [
    known_loop!("additions": add add add add add add add add),
    known_loop!("multiplications": multiply multiply multiply multiply multiply multiply),
    known_loop!("taken branches": taken taken taken),
    known_loop!("untaken branches": untaken untaken untaken untaken),
    known_loop!("jumps": jump jump jump jump),
    known_loop!("indirect jumps": indirect_jump indirect_jump),
    known_loop!("calls": call call call),
    known_loop!("indirect calls": indirect_call indirect_call),
    known_loop!("returns without calls": bare_return),
    known_loop!("loads": load load load load load),
    known_loop!("stores": store store store store),
    known_loop!("mixture": multiply taken untaken jump indirect_jump call indirect_call load store advance),
];

/// The loop that has every kind of instruction, and writes to each byte of its memory.
pub(crate) static MIXTURE: &Loop = &LOOPS[11];

impl Loop {
    /// Runs one iteration for each byte.
    pub fn run(&self, memory: &mut [u8]) {
        assert!(!memory.is_empty());
        // SAFETY: the code keeps to the C convention, and touches only the byte at its pointer, which advances
        // at most once in an iteration, at the end.
        unsafe { (self.code)(memory.len(), memory.as_mut_ptr()) }
    }

    /// What one iteration executes.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> {
        self.steps.iter().copied().flatten().copied()
    }
}
