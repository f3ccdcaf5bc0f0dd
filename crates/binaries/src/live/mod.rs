//! What can be had only while a process runs: files in its own mount namespace, and files since deleted.

mod files;
mod perf_map;

pub use files::{HeldFiles, LiveMapping};
pub use perf_map::ContainedMap;
