//! Finds a recorded binary and names its addresses.
//!
//! A [`Binary`] is made from an [`Origin`], which is what a recording says about a mapping. It gives
//! [`Symbol`]s, inlined calls and source lines, and an [`Image`] for those who read code or unwind
//! tables. What cannot be had is a [`Missing`], with its reason and remedy.
//!
//! So that names outlive their files, a recorder takes hold of them in [`HeldFiles`], and copies a binary's
//! [`Item`]s to the [`Cache`].
//!
//! Everything is loaded on first use and shared between threads. Addresses are called offsets: the file
//! offset for a file or the vDSO, and the recorded address for the kernel, a module or generated code.

mod aliases;
mod binary;
mod cache;
mod code;
mod compression;
mod demangle;
mod dwarf;
mod elf;
mod exports;
mod generated;
mod got;
mod host;
mod image;
mod jit;
mod kallsyms;
mod kcore;
mod kernel;
mod live;
mod mapping;
mod markers;
mod missing;
mod perf_map;
mod plt;
mod ranges;
mod saved_kallsyms;
mod search;
mod source_files;
mod symtab;
mod text;

pub use binary::{Binary, Origin, SourceFrame, Symbol};
pub use cache::{Cache, Entry, Item, Member, Slot, Tenure};
pub use code::{Code, Encoding, Machine};
pub use dwarf::{
    Base, DebugEntries, EntryId, Field, Instance, Location, Statement, Term, Type, Unavailable, Variable,
};
pub use exports::Definition;
pub use generated::{GeneratedBody, GeneratedElf, GeneratedFunction, GeneratedLine, GeneratedUnwind};
pub use host::{is_running_kernel, kernel_build_id, module_build_id};
pub use image::{Image, Section};
pub use jit::{CodeHistory, JitDump, JitEvent, JitHeader, Occupant, Placement, is_jit_dump, read_jit_dump};
pub use kernel::module_name;
pub use live::{Growth, HeldFiles, LiveCode, LiveMapping, LiveRuntime};
pub use markers::Marker;
pub use missing::Missing;
pub use perf_map::perf_map_functions;
pub use search::{Inode, SearchOptions, hex, read_build_id};
pub use source_files::{SourceFile, SourceFiles};
