//! One ring for each CPU, or each thread, which all the events there share.

use std::collections::BTreeMap;
use std::time::Duration;

use ferf_abi::{Attr, AttrFlags, EventType};
use ferf_events::Plan;
use ferf_host::{Control, Descriptor, Errno, Handle, Host, Ring, Stop};

/// What an ordinary user may lock for each CPU, by default.
const SMALL_RING: usize = 512 << 10;
const LARGE_RING: usize = 16 << 20;
const ALL_RINGS: usize = 512 << 20;
/// A ring should hold what arrives in this fraction of a second, in case its reader is kept waiting.
const RING_SECONDS_DIVISOR: u64 = 20;

/// The bytes a second that one busy CPU writes, as far as can be foreseen.
pub(crate) fn bytes_per_second(plan: &Plan) -> u64 {
    const USUAL_RATE: u64 = 4000;
    const USUAL_SAMPLE: u64 = 256;
    // A system call's tracepoints fire over a million times a second.
    const BUSY_TRACEPOINT: u64 = 256 << 20;
    let flow = |attr: &Attr| {
        // A low frequency is no safeguard: hardware events begin with a burst, until their period settles.
        let hertz = if attr.flags.contains(AttrFlags::FREQ) { attr.sample_period } else { 0 };
        let rate = hertz.max(USUAL_RATE);
        rate.saturating_mul(u64::from(attr.sample_stack_user) + USUAL_SAMPLE)
    };
    let sampling = plan.events().filter(|event| event.attr.sample_period != 0 && !event.attr.is_dummy());
    // An event's copies for other kinds of core never share a CPU.
    let flows: BTreeMap<_, _> = sampling.map(|event| (event.origin, flow(&event.attr))).collect();
    // However many there are, they share the CPU's time.
    let traced =
        plan.events().any(|event| [EventType::TRACEPOINT, EventType::BREAKPOINT].contains(&event.attr.kind));
    flows.into_values().fold(if traced { BUSY_TRACEPOINT } else { 0 }, u64::saturating_add)
}

/// The size of each of `count` rings that loses nothing, in bytes.
pub(crate) fn default_size(plan: &Plan, count: usize) -> usize {
    let wanted = (bytes_per_second(plan) / RING_SECONDS_DIVISOR).min(LARGE_RING as u64) as usize;
    // Tracepoints come in bursts, and each takes the room of a whole stack copy.
    let has_bursts = plan.events().any(|event| event.tracepoint.is_some() && event.attr.has_stack_copy());
    let wanted = if has_bursts { 4 * LARGE_RING } else { wanted };
    let share = 1 << (ALL_RINGS / count.max(1)).max(1).ilog2();
    wanted.next_power_of_two().min(share).max(SMALL_RING)
}

/// Where a ring's records come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Cpu(u32),
    Thread(i32),
}

struct Lane {
    ring: Ring,
    owner: Descriptor,
    /// An event for each thread that may still run. Waiting on any one of them waits on the ring.
    watchers: Vec<Descriptor>,
}

/// The rings of a session.
pub(crate) struct Rings {
    /// The size of each.
    pub pages: usize,
    lanes: BTreeMap<Place, Lane>,
}

impl Rings {
    pub fn new(pages: usize) -> Self {
        Self { pages, lanes: BTreeMap::new() }
    }

    /// Sends an event's records to the ring of its place, which the first event there makes.
    pub fn connect(&mut self, place: Place, event: &Handle) -> Result<(), Errno> {
        if let Some(lane) = self.lanes.get(&place) {
            return event.control(Control::OutputTo(lane.owner));
        }
        let lane =
            Lane { ring: event.map_ring(self.pages)?, owner: event.descriptor(), watchers: Vec::new() };
        self.lanes.insert(place, lane);
        Ok(())
    }

    /// Notes a connected event whose end is that of a thread and its descendants.
    pub fn watch(&mut self, place: Place, event: &Handle) {
        self.lanes.entry(place).and_modify(|lane| lane.watchers.push(event.descriptor()));
    }

    /// Sleeps until there is something to do. False once every watched thread has gone.
    pub fn wait(&mut self, host: &dyn Host, stop: &Stop, timeout: Duration) -> bool {
        let events: Vec<_> = self.lanes.values().filter_map(|lane| lane.watchers.last().copied()).collect();
        let live = self.lanes.values_mut().filter(|lane| !lane.watchers.is_empty());
        for (lane, _) in live.zip(host.wait(&events, stop, timeout)).filter(|(_, has_ended)| *has_ended) {
            lane.watchers.pop();
        }
        self.lanes.values().any(|lane| !lane.watchers.is_empty())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Ring> {
        self.lanes.values_mut().map(|lane| &mut lane.ring)
    }
}
