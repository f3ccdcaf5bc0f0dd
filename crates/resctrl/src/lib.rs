//! Cache occupancy and memory bandwidth, from the kernel's resctrl file system.
//!
//! A [`Mount`] knows what the machine can monitor, and its [`Group`]s. A [`Monitor`] measures [`Target`]s, in
//! groups of its own where it must, and leaves the machine as it found it. [`survey`] and [`Ranking`] only
//! read. [`stored`] keeps readings in a recording. Whatever is not known is a [`Gap`], and never a zero.

mod enrolment;
mod error;
mod files;
mod group;
mod meter;
mod monitor;
mod mount;
mod ownership;
mod ranking;
mod sampler;
pub mod stored;
mod value;

pub use enrolment::Target;
pub use error::Error;
pub use group::Group;
pub use meter::{Column, Layout};
pub use monitor::{Interval, Monitor};
pub use mount::{Assignment, Domain, Event, LOCAL, Mount, OCCUPANCY, REMOTE, Resource, TOTAL};
pub use ownership::Owner;
pub use ranking::{Ranking, Share, Surveyed, survey};
pub use sampler::Sampler;
pub use value::{Gap, Number, Value, sum};
