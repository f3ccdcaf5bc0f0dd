//! Turns functions, lines, variables and markers into the kernel's probes.
//!
//! A [`Request`] is the text of `perf probe`, parsed. A [`Subject`], which is a binary or the kernel, finds its
//! places and variables, and gives [`Probe`]s. The [`Registry`] adds those to the kernel, for good or as
//! [`Temporary`] ones. [`EventForms`] does so for `-e uprobe:…`, and [`latency`] times a function's calls.

mod arguments;
mod code;
mod definitions;
mod fetch;
mod forms;
pub mod latency;
mod listings;
mod markers;
mod names;
mod places;
mod registry;
mod subject;
mod syntax;

pub use definitions::Probe;
pub use forms::{Audience, EventForms};
pub use listings::{Listing, Scope};
pub use names::Filter;
pub use registry::{Installed, Registry, Temporary};
pub use subject::{Limits, Subject, find_binary};
pub use syntax::{Point, Request};

/// What cannot be done, and what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", ferf_abi::printable(.0.as_bytes()))]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

/// An [`Error`] with this text.
macro_rules! error {
    ($($text:tt)*) => { $crate::Error(format!($($text)*)) };
}
use error;
