//! What can be had only while a process runs: files in its own mount namespace, and files since deleted.

mod code;
mod files;
mod process;
mod runtime;

pub use code::LiveCode;
pub use files::{HeldFiles, LiveMapping};
pub(crate) use process::Process;
pub use runtime::{Growth, LiveRuntime};
