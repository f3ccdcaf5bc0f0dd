//! Chunks of records in; profiles or ordered events out.
//!
//! A sequencer, the only serial stage, applies mappings and thread changes to a timeline, and releases
//! samples once nothing older can follow. Workers resolve them to [`Frame`]s. From there:
//!
//! - [`Profile::fold`] sums distinct stacks, [`Names`] names each distinct frame once, and a [`Table`] or
//!   [`for_each_stack`] regroups them;
//! - an [`annotation::Annotator`] puts a profile's samples beside their instructions;
//! - [`ordered::run`] formats records in parallel and writes them in time order;
//! - [`sched::replay`] follows threads on and off the CPUs;
//! - [`unwinding::run`] turns stack copies into call chains for a recorder.
//!
//! With a [`Tracer`], the instructions and branches of a hardware trace are samples too.
//!
//! Files, rings and the look of the output belong to other crates.

pub mod annotation;
mod bpf;
mod call_tree;
mod dimension;
mod dump_clocks;
mod filter;
mod folded;
mod frame;
mod frame_table;
mod hit_binaries;
mod intern;
mod names;
mod object;
mod options;
pub mod ordered;
mod parked;
mod pipeline;
mod profile;
mod resolver;
pub mod sched;
mod sequencer;
mod stack;
mod summary;
mod table;
mod timeline;
mod trace;
mod tracepoints;
pub mod unwinding;

pub use dimension::Dimension;
pub use dump_clocks::DumpClocks;
pub use filter::Filter;
pub use folded::{FoldedStack, binary_label, for_each_stack};
pub use frame::{Frame, GAP, GAP_NAME, Line};
pub use frame_table::FrameId;
pub use hit_binaries::{HitBinary, MappedBinaries, hit_binaries};
pub use names::{Function, Names, Naming};
pub use object::{Object, Unnamed};
pub use options::{Options, Progress};
pub use parked::parked_threads;
pub use pipeline::Error;
pub use profile::{Detail, Profile, Weight};
pub use resolver::{Resolver, StackEntry};
pub use sequencer::{SampleContext, Visit};
pub use summary::{Incomplete, Summary};
pub use table::{
    CallGraph, Cell, CodeKey, GraphKey, GraphNode, GraphSpec, Row, SortKey, Table, TableSpec, Threshold,
    Value,
};
pub use timeline::Task;
pub use trace::{BadItrace, BranchFlags, Itrace, Traced, Tracer, Undecodable};
pub use tracepoints::{FieldKey, Tracepoints};
