//! Sums counters over places and PMUs, and scales what was multiplexed.

use std::collections::BTreeMap;

use ferf_abi::EventType;

use crate::{Counter, Place, Reading};

/// Which places share a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named for what has a row of its own")]
pub enum Scope {
    #[default]
    Whole,
    Thread,
    Cpu,
    Core,
    Cache,
    Cluster,
    Die,
    Socket,
    Node,
}

impl Scope {
    /// Whether a row stands for several CPUs, but not all.
    pub fn is_part_of_machine(self) -> bool {
        !matches!(self, Self::Whole | Self::Thread | Self::Cpu)
    }
}

/// The places that share a row.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    /// What orders slots.
    pub rank: [i64; 3],
    /// Such as `CPU3`, `S0-D0-C1` or `make-1234`.
    pub label: String,
}

/// What a row says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    /// The count, in the event's unit. It is an estimate if the row ran for less time than it was enabled.
    Value(f64),
    /// The event never had a counter, or the tasks never ran.
    NotCounted,
    /// The tasks never ran on this kind of core.
    NeverRanHere,
    /// The kernel refused the event.
    NotSupported,
    /// It was read, and there is no number, for this reason.
    Gap(&'static str),
}

impl Count {
    /// The number, if it is known.
    pub fn value(self) -> Option<f64> {
        match self {
            Self::Value(value) => Some(value),
            Self::NeverRanHere => Some(0.0),
            Self::NotCounted | Self::NotSupported | Self::Gap(_) => None,
        }
    }
}

/// One event in one slot.
#[derive(Clone, Debug)]
pub struct Row {
    /// The event's name.
    pub name: String,
    /// Its place among the events that were asked for.
    pub origin: usize,
    /// The PMU of the one kind of core that the row is about, on a machine with several.
    pub kind_of_core: Option<String>,
    /// Where it counted.
    pub slot: Slot,
    /// The control group that it is limited to.
    pub cgroup: Option<String>,
    /// What else tells it from the event's other rows, such as a cache: each a kind and a name.
    pub tags: Vec<(&'static str, String)>,
    /// What it counted.
    pub count: Count,
    /// What one of the kernel's counts is worth.
    pub scale: f64,
    /// The unit of the count.
    pub unit: String,
    /// The sum of the readings.
    pub raw: Reading,
    /// How many readings there were.
    pub readings: usize,
    /// Over several runs, the standard error of the count, as a percentage of it.
    pub noise: Option<f64>,
}

/// How counters become rows. The default has one row for each event and kind of core.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// Which places share a row.
    pub scope: Scope,
    /// The slot of each place, unless the scope is the whole.
    pub slots: BTreeMap<Place, Slot>,
    /// The core of each CPU, for the events that are summed by core.
    pub cores: BTreeMap<Place, Slot>,
    /// Whether each CPU shows its core's sum for those events.
    pub repeats_core_sums: bool,
    /// Whether the kinds of core share a row.
    pub merges_kinds: bool,
    /// Whether to leave multiplexed counts as they are.
    pub is_unscaled: bool,
}

impl Layout {
    /// The rows, in the order of the counters, whose copies must be adjacent.
    pub fn rows(&self, counters: &[Counter]) -> Vec<Row> {
        let mut rows = Vec::new();
        for copies in counters.chunk_by(|one, next| one.origin == next.origin) {
            let are_kinds = copies.iter().any(|copy| copy.kind_of_core.is_some() && copy.pmu.is_some());
            // A sum that lacks a PMU would pass for the whole.
            let can_sum = copies.len() > 1
                && self.scope != Scope::Cpu
                && copies.iter().all(|copy| copy.refusal.is_some() == copies[0].refusal.is_some());
            let is_merged = can_sum && (self.merges_kinds || !are_kinds);
            if !is_merged {
                copies.chunks(1).for_each(|alone| self.add_rows(alone, &mut rows));
            }
            if is_merged || can_sum && is_same_on_any_core(&copies[0]) {
                self.add_rows(copies, &mut rows);
            }
        }
        rows
    }

    fn add_rows(&self, copies: &[Counter], rows: &mut Vec<Row>) {
        let by_core = copies[0].is_per_core && self.scope == Scope::Cpu;
        let (slots, whole) = (if by_core { &self.cores } else { &self.slots }, Slot::default());
        let mut parts: BTreeMap<&Slot, Vec<Reading>> = BTreeMap::new();
        for (place, &reading) in copies.iter().flat_map(|copy| &copy.readings) {
            parts.entry(slots.get(place).unwrap_or(&whole)).or_default().push(reading);
        }
        if by_core && self.repeats_core_sums {
            let of_core = |place| Some((self.slots.get(place)?, parts.get(slots.get(place)?)?.clone()));
            parts = copies[0].readings.keys().filter_map(of_core).collect();
        }
        rows.extend(parts.into_iter().map(|(slot, readings)| self.row(copies, slot, &readings)));
    }

    fn row(&self, copies: &[Counter], slot: &Slot, readings: &[Reading]) -> Row {
        let (first, is_sum) = (&copies[0], copies.len() > 1);
        let raw = readings.iter().fold(Reading::default(), |sum, &reading| sum.plus(reading));
        let (scale, kind_of_core) =
            (first.scale.unwrap_or(1.0), first.kind_of_core.clone().filter(|_| !is_sum));
        let follows_tasks = matches!(first.readings.keys().next(), Some(Place::Thread(_)));
        let count = match raw {
            _ if first.refusal.is_some() => Count::NotSupported,
            Reading { enabled: 0, .. } if kind_of_core.is_some() && follows_tasks => Count::NeverRanHere,
            Reading { running: 0, .. } => Count::NotCounted,
            _ if self.is_unscaled => Count::Value(raw.value as f64 * scale),
            _ => Count::Value(estimate(readings) * scale),
        };
        Row {
            tags: Vec::new(),
            name: if is_sum { &first.shared_name } else { &first.name }.clone(),
            origin: first.origin,
            kind_of_core,
            slot: slot.clone(),
            cgroup: first.cgroup.clone(),
            count,
            scale,
            unit: first.unit.clone(),
            raw,
            readings: readings.len(),
            noise: None,
        }
    }
}

/// Scales each reading by its own times. Those that never had a counter are given the rate of the others.
fn estimate(readings: &[Reading]) -> f64 {
    let (mut sum, mut covered, mut enabled) = (0.0, 0.0, 0.0);
    for reading in readings {
        let time = reading.enabled.max(reading.running) as f64;
        enabled += time;
        if reading.running > 0 {
            sum += reading.value as f64 * (time / reading.running as f64);
            covered += time;
        }
    }
    (sum * (enabled / covered)).round()
}

/// Instructions and branches belong to the program. Cycles and misses belong to the core.
fn is_same_on_any_core(counter: &Counter) -> bool {
    const INSTRUCTIONS: u32 = 1;
    const BRANCHES: u32 = 4;
    const NAMES: [&str; 7] = [
        "instructions",
        "branches",
        "branch-instructions",
        "inst_retired",
        "br_retired",
        "inst_retired.any",
        "br_inst_retired.all_branches",
    ];
    let name = counter.shared_name.split([':', '/']).next().unwrap_or_default();
    counter.attr.kind == EventType::HARDWARE
        && [INSTRUCTIONS, BRANCHES].contains(&(counter.attr.config as u32))
        || NAMES.iter().any(|known| known.eq_ignore_ascii_case(name))
}
