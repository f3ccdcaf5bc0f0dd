//! Runs a plan of events: rings, the workload and initial process state.
//!
//! A [`Session`] opens a [`ferf_events::Plan`] on a [`Target`], going down the plan's ladder until the kernel
//! accepts it, and is then a [`ferf_abi::Source`]. Its own thread only empties the rings; whatever is slow
//! belongs to the thread that calls `fill`.

mod build_ids;
mod drain;
mod duplicates;
mod huge_text;
mod limits;
mod lineage;
mod lookout;
mod observer;
mod opened;
mod remote;
mod rings;
mod running;
mod session;
mod survivors;
mod target;
pub mod waiting;

pub use build_ids::{BuildIds, Mapped, MappingWatcher};
pub use remote::{CUT, Cuts, Remote};
pub use session::{Options, Session, Totals};
pub use survivors::Survivors;
pub use target::Target;

/// Why a session cannot start, and what would help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
