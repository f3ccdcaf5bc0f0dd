//! Event syntax and PMUs, turned into a plan of what to open.
//!
//! [`parse`] reads the text of `-e` as [`GroupSpec`]s, which know no machine. [`Plan::resolve`] encodes them
//! for a host's [`Pmu`]s, and [`Sampling::apply`] makes the plan one that records. When the kernel refuses
//! an event, [`Plan::concede`] takes the next step down, and [`explain`] says why there is none left.

mod breakpoint;
mod counting;
mod ladder;
mod listing;
mod plan;
mod pmu;
mod privilege;
pub mod pt;
mod refusal;
mod registers;
mod sampling;
mod spec;
mod tracepoint;

pub use counting::{CountingPlan, TOOL_EVENTS, tool_event};
use ferf_tables::names;
pub use ladder::{Refused, harmless_attr};
pub use listing::{breakpoint_syntax, generic_events, pmu_events, tracepoint_events};
pub use plan::{Plan, PlannedEvent, PlannedGroup};
pub use pmu::Pmu;
pub use privilege::Privilege;
pub use refusal::{explain, explain_filter};
pub use registers::RegisterRequest;
pub use sampling::{CallGraph, Rate, Sampling, parse_branch_filter};
pub use spec::{GroupSpec, parse};
pub use tracepoint::{Tracepoint, parse_for};

/// Why an event's text cannot be turned into a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("event '{}': {}", ferf_abi::printable(event.as_bytes()), ferf_abi::printable(cause.as_bytes()))]
pub struct Error {
    /// The text at fault.
    pub event: String,
    /// What is wrong, and what would be right.
    pub cause: String,
}

impl Error {
    fn new(event: &str, cause: impl Into<String>) -> Self {
        Self { event: event.into(), cause: cause.into() }
    }
}
