//! The properties of a sample, other than its code, that a profile can keep apart.

use ferf_abi::{Register, RegisterBlock};

use crate::{FieldKey, SampleContext};

/// Marks a [`Dimension::Comm`] value that is the id of a thread with no name.
pub(crate) const UNNAMED_THREAD: u64 = 1 << 32;

/// The [`Dimension::Register`] value of a sample that lacks the register. It is random, so that no program has it.
pub(crate) const NO_REGISTER: u64 = 0xd3b1_7c5e_08a9_f46d;

/// Something that samples can be grouped by. Each one kept makes a profile larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// The thread's name at the time.
    Comm,
    /// The thread's id.
    Thread,
    /// The process's id.
    Process,
    /// The CPU.
    Cpu,
    /// The kind of core. The copies of an event on every kind are then summed as the first of them.
    CoreType,
    /// The time, rounded down to a multiple of this many nanoseconds.
    Time(u64),
    /// One of the sample's three weights.
    Weight(usize),
    /// The address of the data that was accessed.
    DataAddress,
    /// The control group.
    Cgroup,
    /// The text of a tracepoint.
    Trace,
    /// The text of a field: for each event, which, if any.
    Field(&'static [Option<FieldKey>]),
    /// What a register held.
    Register(RegisterBlock, Register),
    /// The number that [`crate::Options::classify`] gives.
    Class,
    /// A branch's cycles.
    Cycles,
    /// Whether a branch was mispredicted (1), predicted (2) or neither is known (0).
    Prediction,
    /// Whether a branch aborted a transaction.
    Abort,
    /// Whether a branch was inside a transaction.
    InTransaction,
}

impl Dimension {
    /// Whether it is text that a tracepoint's format makes.
    pub(crate) fn is_traced(self) -> bool {
        matches!(self, Self::Trace | Self::Field(_))
    }

    /// The value as a number. Those of tracepoints and [`Self::Class`] are filled in by the caller.
    #[inline]
    pub(crate) fn value(self, context: &SampleContext<'_, '_>, branch: &ferf_abi::Branch) -> u64 {
        let sample = context.sample;
        match self {
            Self::Comm => {
                context.task.comm_id().map_or(UNNAMED_THREAD | u64::from(sample.tid as u32), u64::from)
            }
            Self::Thread => sample.tid as u64,
            Self::Process => sample.pid as u64,
            Self::Cpu => sample.cpu as u64,
            Self::CoreType => context.index as u64,
            Self::Time(quantum) => sample.time - sample.time.checked_rem(quantum).unwrap_or(0),
            Self::Weight(which) => sample.weights(&context.event.attr)[which],
            Self::DataAddress => sample.addr,
            Self::Cgroup => sample.cgroup,
            Self::Register(block, register) => block.value(sample, register).unwrap_or(NO_REGISTER),
            Self::Trace | Self::Field(_) | Self::Class => 0,
            Self::Cycles => branch.cycles.into(),
            Self::Prediction => {
                if branch.predicted {
                    2
                } else {
                    branch.mispredicted.into()
                }
            }
            Self::Abort => branch.abort.into(),
            Self::InTransaction => branch.in_tx.into(),
        }
    }
}
