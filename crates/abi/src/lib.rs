//! The perf_event ABI: attrs, records and samples, in both byte orders, read and written.
//!
//! A [`Source`] yields a [`Description`] and then [`Chunk`]s of whole [`Record`]s. The description's
//! [`EventSet`] turns a record into a [`Sample`], or finds the [`SampleId`] that ends any other record;
//! [`Sideband`] holds those records' bodies. Parsers borrow their input, and nothing here does I/O.

mod attr;
pub mod auxtrace;
pub mod bpf;
mod branch;
mod bytes;
mod counters;
pub mod decoded;
mod event;
mod jit_piece;
pub mod live;
mod record;
mod register_names;
mod registers;
mod sample;
mod sample_id;
pub mod sideband;
mod source;
mod text;
mod thread_state;

pub use attr::{Attr, AttrFlags, BranchSampleType, EventType, ReadFormat, SampleType, SimdRequest};
pub use branch::{Branch, BranchStack};
pub use bytes::{ByteOrder, Malformed, Reader, Words, Writer};
pub use counters::{Counter, Counters};
pub use event::{Event, EventSet, Group};
pub use jit_piece::{ClockMap, JitFile, JitPiece};
pub use record::{CpuMode, Record, RecordType, Records, misc};
pub use register_names::{Register, WideClass};
pub use registers::{RegisterBlock, SampledRegisters, SimdRegisters, WideRegister};
pub use sample::{Sample, UserStack, context};
pub use sample_id::SampleId;
pub use sideband::Sideband;
pub use source::{Chunk, Damage, Description, Source};
pub use text::{hex_digits, printable, short_hex, write_first, write_printable};
pub use thread_state::{ThreadState, WALL_CLOCK};
