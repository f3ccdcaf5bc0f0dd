//! Runs a plan of events: rings, the workload and initial process state.
//!
//! A [`Session`] opens a [`ferf_events::Plan`] on a [`Target`], going down the plan's ladder until the kernel
//! accepts it, and is then a [`ferf_abi::Source`]. Its own thread only empties the rings; whatever is slow
//! belongs to the thread that calls `fill`. [`Counting`] opens a plan that only counts.

mod bpf;
mod build_ids;
mod calls;
mod clocks;
mod copies;
mod counting;
mod drain;
mod duplicates;
mod huge_text;
mod inbox;
mod limits;
mod lineage;
mod lookout;
mod observer;
mod opened;
mod quick_exit;
mod remote;
mod rings;
mod running;
mod session;
mod survivors;
mod target;
mod traces;
pub mod waiting;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, io};

pub use build_ids::{BuildIds, Mapped, MappingWatcher};
pub use calls::SystemCalls;
pub use clocks::Clocks;
pub use counting::{Counted, Counting, CountingOptions, count_command};
pub use inbox::Inbox;
pub use lookout::StackPointer;
pub use remote::{CUT, Cuts, Remote};
pub use running::{name_of, parse_mapping};
pub use session::{Options, Session, Totals};
pub use survivors::Survivors;
pub use target::Target;
pub use traces::{Snapshots, Tracing};

/// Why a session cannot start, and what would help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// Why the exec of a command failed.
    pub fn cannot_run(program: &OsStr, error: &io::Error) -> Self {
        let folders = env::var_os("PATH").unwrap_or_default();
        let is_here = Path::new(program).exists();
        let is_off_path = !program.as_bytes().contains(&b'/')
            && !env::split_paths(&folders).any(|folder| folder.join(program).exists());
        // One folder of PATH that this user may not search makes every missing program look forbidden.
        let not_found = ferf_host::Errno::NOENT.into();
        let error =
            if is_off_path && error.kind() == io::ErrorKind::PermissionDenied { &not_found } else { error };
        let remedy = match error.kind() {
            io::ErrorKind::NotFound if !is_here => "; check its name, and PATH",
            io::ErrorKind::NotFound if is_off_path => "; put ./ before a program in this folder",
            io::ErrorKind::NotFound => "; it exists, so its interpreter is what is missing",
            io::ErrorKind::PermissionDenied => "; it must be a file with execute permission",
            _ => "",
        };
        Self(format!("cannot run {}: {error}{remedy}", ferf_abi::printable(program.as_bytes())))
    }
}
