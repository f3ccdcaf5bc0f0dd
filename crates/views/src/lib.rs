//! Text, JSON and flame graph output.
//!
//! [`report`], [`folded`] and [`flame_graph`] show a profile; [`script`] prints samples in time order; [`raw`]
//! shows the container and its records as they are. [`notes`] words what any of them had to leave out.
//! [`stat`] prints counts, [`annotate`] instructions, [`trace`] system calls, and [`perfetto`] writes a timeline.

pub mod annotate;
mod digits;
pub mod flame_graph;
pub mod folded;
pub mod hottest;
pub mod list;
pub mod notes;
pub mod perfetto;
pub mod raw;
pub mod report;
pub mod resctrl;
pub mod sched;
pub mod script;
mod sections;
mod source_line;
pub mod stat;
pub mod trace;
