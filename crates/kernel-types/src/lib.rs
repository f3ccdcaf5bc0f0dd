//! Tracepoint formats and their `print fmt`, and [`Btf`].
//!
//! [`TracingData`] is the blob in which perf stores the tracefs files of the recorded events. Each
//! [`Format`] in it names the [`Field`]s of a sample's raw bytes, and prints them as the kernel's own
//! `print fmt` line says. That line is C: it is compiled on first use, and printing allocates nothing.
//! The crate does no I/O.

mod btf;
mod expression;
mod field;
mod format;
mod lexer;
mod parser;
mod pointer;
mod render;
mod template;
mod tracing_data;

pub use btf::{Btf, TypeNames};
pub use field::Field;
pub use format::{Format, Symbols, field_names, format_id};
pub use tracing_data::{Error, TracingData, TracingFiles};
