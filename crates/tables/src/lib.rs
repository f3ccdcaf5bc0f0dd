//! Tables of events and metrics: built in, imported and looked up at run time.
//!
//! [`import`] reads a vendor's files and [`store`] keeps them. [`Tables`] finds a machine's [`Event`]s there
//! and among those built in, and opens nothing until it is asked. [`Metrics`] fits formulas to the machine,
//! which gives [`Metric`]s. Encoding an event's terms is left to the `events` crate.

mod binding;
pub mod built_in;
mod catalog;
mod constants;
mod entry;
mod expression;
pub mod import;
mod machine;
mod metric;
mod metrics;
pub mod names;
pub mod store;

use std::fmt::Display;
use std::path::Path;

pub use catalog::{Tables, near_matches};
pub use entry::{Definition, Event, Listed, Origin, scale_and_unit};
pub use machine::{cpu_ids, is_in_family};
pub use metric::Metric;
pub use metrics::Metrics;

/// What a message about an unknown name ends with.
pub const HINT: &str = "`ferf list` shows what is known, and `ferf events fetch` or `ferf events import DIR` adds vendor event tables";

/// Why a table or a metric cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {}", ferf_abi::printable(place.as_bytes()), ferf_abi::printable(cause.as_bytes()))]
pub struct Error {
    /// The file and entry, or the metric, at fault.
    pub place: String,
    /// What is wrong.
    pub cause: String,
}

impl Error {
    fn in_file(path: &Path, cause: impl Display) -> Self {
        Self { place: path.display().to_string(), cause: cause.to_string() }
    }

    fn in_metric(name: &str, cause: impl Display) -> Self {
        Self { place: format!("metric '{name}'"), cause: cause.to_string() }
    }
}
