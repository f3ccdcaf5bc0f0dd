//! The files in which runtimes describe the code that they generate, and which function was where when.

mod dump;

pub use dump::{JitDump, JitEvent, JitHeader};
