//! What the kernel tells of BPF programs, in the form that perf stores.
//!
//! KSYMBOL records name each function of a program, and a BPF_EVENT record then gives the program's id. Neither
//! holds code: that is in a [`Program`], which a [`Catalog`] finds by the id.

mod catalog;
mod program;

pub use catalog::Catalog;
pub use program::{Function, Line, Program};

/// The kind of a KSYMBOL record that names a BPF function.
pub const SYMBOL_KIND: u16 = 1;
/// The kind of the BPF_EVENT record that follows a program's symbols.
pub const LOAD: u16 = 1;
/// The kind of the BPF_EVENT record that ends a program.
pub const UNLOAD: u16 = 2;
