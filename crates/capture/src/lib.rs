//! Runs a plan of events: rings, the workload and initial process state.
//!
//! A [`Session`] opens a [`ferf_events::Plan`] on a [`Target`], going down the plan's ladder until the kernel
//! accepts it, and is then a [`ferf_abi::Source`]. Its own thread only empties the rings; whatever is slow
//! belongs to the thread that calls `fill`. [`Counting`] opens a plan that only counts.

mod build_ids;
mod counting;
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

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use build_ids::{BuildIds, Mapped, MappingWatcher};
pub use counting::{Counted, Counting, CountingOptions, count_command};
pub use lookout::StackPointer;
pub use remote::{CUT, Cuts, Remote};
pub use session::{Options, Session, Totals};
pub use survivors::Survivors;
pub use target::Target;

/// Why a session cannot start, and what would help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// Why the exec of a command failed.
    pub fn cannot_run(program: &OsStr, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::NotFound if !Path::new(program).exists() => "; check its name, and PATH",
            io::ErrorKind::NotFound if !program.as_bytes().contains(&b'/') => {
                "; put ./ before a program in this folder"
            }
            io::ErrorKind::NotFound => "; it exists, so its interpreter is what is missing",
            io::ErrorKind::PermissionDenied => "; it must be a file with execute permission",
            _ => "",
        };
        Self(format!("cannot run {}: {error}{remedy}", ferf_abi::printable(program.as_bytes())))
    }
}
