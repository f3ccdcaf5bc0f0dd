//! Learns what a counter counts, and how well, from loops whose counts are known.
//!
//! A [`Sweep`] tries a PMU's raw codes and makes a [`Guess`] for those that fit; [`verify`] disturbs one
//! counter and measures its skid. Both run the loops on a thread of their own, pinned to a CPU of the PMU.

mod counter;
mod disturbance;
mod inference;
mod loops;
mod quantity;
mod sweep;
mod verification;

use std::io;

pub use inference::{Evidence, Guess};
pub use quantity::Quantity;
pub use sweep::{Code, Discovery, Finding, Sweep};
pub use verification::{Condition, Skid, Trial, Verification, verify};

/// Why a counter could not be studied.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No loops are written for this architecture.
    #[error("ferf has loops with known counts for x86-64 and arm64 only")]
    Architecture,
    /// The event's text or code is wrong.
    #[error(transparent)]
    Event(#[from] ferf_events::Error),
    /// The PMU lacks this event, or cannot count it as asked. Others may work.
    #[error("{0}")]
    Unsupported(String),
    /// The kernel refuses for a reason that holds for other events too.
    #[error("{0}")]
    Refused(String),
    /// The thread cannot run where the PMU counts.
    #[error("cannot run on any CPU of {0}; bring one online, or add one to the cpuset")]
    NoCpu(String),
    /// A system call failed.
    #[error("cannot run the loops: {0}")]
    System(#[from] io::Error),
}

impl From<ferf_host::Errno> for Error {
    fn from(errno: ferf_host::Errno) -> Self {
        Self::System(errno.into())
    }
}
