//! System calls of every architecture: names, arguments and results.
//!
//! A [`Table`] holds the [`Call`]s of one [`Abi`], and writes them as text. A [`Selection`] chooses among them
//! by name. [`Descriptors`] follows the paths of a process's open files, and [`strings`] describes the samples
//! that carry text arguments. Numbers come from the `syscalls` crate, and the rest from `signatures.txt` and
//! `constants.txt`. The crate does no I/O.

mod abi;
mod constants;
mod descriptors;
mod selection;
pub mod strings;
mod table;
mod text;

pub use abi::Abi;
pub use descriptors::Descriptors;
pub use selection::{Selection, SelectionError};
pub use table::{Call, NUMBERS, Role, Table};
pub use text::{Surroundings, errno_name, errno_of};
