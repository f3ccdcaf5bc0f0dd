//! Readings of counters, turned into rows that are true on every kind of core. No I/O.
//!
//! A [`Counter`] is one event on one PMU, with a [`Reading`] for each [`Place`]. A [`Layout`] sums counters to
//! [`Row`]s, and [`Repeats`] averages the rows of several runs. [`records`] keeps counters in a recording.

mod kinds;
pub mod records;
mod repeats;
mod rows;

use std::collections::BTreeMap;

use ferf_abi::{Attr, EventType};
pub use kinds::estimate_time_on_each_kind;
pub use repeats::{Mean, Repeats};
pub use rows::{Count, Layout, Row, Scope, Slot};

/// What a counter did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// The count, unscaled.
    pub value: u64,
    /// Nanoseconds in which it should have counted. Time on another kind of core is not among them.
    pub enabled: u64,
    /// Nanoseconds in which it did.
    pub running: u64,
}

impl Reading {
    /// What happened after an earlier reading.
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// Both together.
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            value: by(self.value, other.value),
            enabled: by(self.enabled, other.enabled),
            running: by(self.running, other.running),
        }
    }
}

/// Where a counter was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// On a CPU, for whatever runs there.
    Cpu(u32),
    /// On a thread and its descendants, wherever they run.
    Thread(i32),
}

/// One event on one PMU.
#[derive(Clone, Debug, Default)]
pub struct Counter {
    /// Its own name.
    pub name: String,
    /// The name that it shares with its copies on other PMUs.
    pub shared_name: String,
    /// Its place among the events that were asked for, which those copies share.
    pub origin: usize,
    /// What the kernel was given.
    pub attr: Attr,
    /// Its PMU, if it is a hardware event.
    pub pmu: Option<String>,
    /// On a machine with several kinds of core, the PMU of the only kind on which it counts.
    pub kind_of_core: Option<String>,
    /// What one count is worth, if not 1.
    pub scale: Option<f64>,
    /// The unit of the scaled count.
    pub unit: String,
    /// The control group that it is limited to.
    pub cgroup: Option<String>,
    /// Whether the threads of a core are summed even where CPUs are shown apart.
    pub is_per_core: bool,
    /// Why the kernel refused it, if it did.
    pub refusal: Option<String>,
    /// What it counted.
    pub readings: BTreeMap<Place, Reading>,
}

impl Counter {
    /// Adds what the same counter read in a later interval.
    pub fn add(&mut self, later: &Self) {
        for (&place, &reading) in &later.readings {
            let sum = self.readings.entry(place).or_default();
            *sum = sum.plus(reading);
        }
    }

    /// Leaves what was counted after an earlier reading of the same counter.
    pub fn subtract(&mut self, earlier: &Self) {
        for (place, reading) in &mut self.readings {
            *reading = reading.since(earlier.readings.get(place).copied().unwrap_or_default());
        }
    }

    /// The kernel's two clocks count nanoseconds, and are shown in milliseconds.
    pub fn with_clock_unit(self) -> Self {
        let is_clock = self.attr.kind == EventType::SOFTWARE && self.attr.config <= 1;
        if is_clock { Self { scale: Some(1e-6), unit: "msec".into(), ..self } } else { self }
    }
}
