//! The files in which runtimes describe the code that they generate, and which function was where when.

mod dump;
mod files;
mod history;

pub use dump::{JitDump, JitEvent, JitHeader};
pub(crate) use files::{SIZE_LIMIT, open_place, open_trusted, read_all, through};
pub use files::{is_jit_dump, read_jit_dump};
pub use history::{CodeHistory, Occupant, Placement};
