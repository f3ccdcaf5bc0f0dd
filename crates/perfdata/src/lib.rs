//! The perf.data container, read and written.
//!
//! A [`Reader`] opens a recording in any form (file, pipe or directory, compressed or not) and is a
//! [`ferf_abi::Source`] of its records. A [`Writer`] makes each of those forms. Both describe the recorded
//! machine with [`Features`]. What records mean is left to `ferf_abi` and its users.

pub mod features;
mod layout;
mod read;
mod write;

pub use features::{Feature, Features};
pub use read::{Form, Header, OpenError, Reader, Warning};
pub use write::{DataFile, Output, Replacement, WriteError, Writer};
