//! A plan that counts: the kernel's events, and those that ferf measures itself.

use ferf_abi::{Attr, AttrFlags, EventType, ReadFormat};
use ferf_host::Host;

use crate::spec::EventSpec;
use crate::{Error, GroupSpec, Plan, PlannedEvent, PlannedGroup, Pmu};

/// The type that perf gives to the events that it measures itself.
const TOOL: EventType = EventType(0xffff_fffe);
/// Those events, in the order of their configs, which start at 1.
pub const TOOL_EVENTS: [&str; 14] = [
    "duration_time",
    "user_time",
    "system_time",
    "has_pmem",
    "num_cores",
    "num_cpus",
    "num_cpus_online",
    "num_dies",
    "num_packages",
    "slots",
    "smt_on",
    "system_tsc_freq",
    "core_wide",
    "target_cpu",
];

/// The name of the event with this attr, if no kernel counts it.
pub fn tool_event(attr: &Attr) -> Option<&'static str> {
    let index = usize::try_from(attr.config).ok()?.checked_sub(1)?;
    TOOL_EVENTS.get(index).copied().filter(|_| attr.kind == TOOL)
}

/// Events to count.
#[derive(Clone, Debug, Default)]
pub struct CountingPlan {
    /// What to open. Each [`tool_event`] is a group of its own.
    pub plan: Plan,
    /// What was asked for, by [`PlannedEvent::origin`].
    asked: Vec<EventSpec>,
}

impl CountingPlan {
    /// What a reading holds besides the count.
    pub const READ_FORMAT: ReadFormat = ReadFormat::TOTAL_TIME_ENABLED.union(ReadFormat::TOTAL_TIME_RUNNING);

    /// Encodes the specs.
    pub fn resolve(host: &dyn Host, specs: &[GroupSpec]) -> Result<Self, Error> {
        let asked: Vec<_> = specs.iter().flat_map(|group| group.events.clone()).collect();
        let mut for_kernel = specs.to_vec();
        for group in &mut for_kernel {
            group.events.retain(|spec| tool_config(spec).is_none());
            let terms = group.events.iter_mut().filter_map(|spec| spec.terms.as_mut());
            terms.for_each(|terms| terms.retain(|term| term.key != "percore"));
        }
        for_kernel.retain(|group| !group.events.is_empty());
        let mut plan =
            if for_kernel.is_empty() { Plan::default() } else { Plan::resolve(host, &for_kernel)? };
        let origins: Vec<_> =
            (0..asked.len()).filter(|&origin| tool_config(&asked[origin]).is_none()).collect();
        for event in plan.events_mut() {
            event.origin = origins[event.origin];
            event.attr.read_format = Self::READ_FORMAT;
        }
        for (origin, spec) in asked.iter().enumerate() {
            let Some(config) = tool_config(spec) else { continue };
            let attr = Attr { kind: TOOL, config, ..Default::default() };
            let event = PlannedEvent { name: spec.text.clone(), attr, origin, ..Default::default() };
            plan.groups.push(PlannedGroup { name: None, events: vec![event] });
        }
        Ok(Self { plan, asked })
    }

    /// Gives these `EXCLUDE_*` flags to the events that name no privilege level.
    pub fn exclude(&mut self, levels: AttrFlags) {
        let events = self.plan.events_mut().filter(|event| !event.has_modifier("ukh"));
        events.for_each(|event| event.attr.flags |= levels);
    }

    /// How many kinds of core are online, as far as these events care.
    pub fn kinds_of_core(&self, host: &dyn Host) -> usize {
        if self.plan.groups.iter().all(|group| group.core_pmu().is_none_or(|pmu| pmu.cpus.is_none())) {
            return 1;
        }
        let is_online = |pmu: &&Pmu| pmu.is_core && pmu.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty());
        Pmu::all(host).iter().filter(is_online).count()
    }

    /// The name that an event shares with its copies on other PMUs.
    pub fn shared_name(&self, event: &PlannedEvent) -> String {
        let spec = &self.asked[event.origin];
        let mut shared = PlannedEvent { name: spec.text.clone(), ..Default::default() };
        if event.has_modifier("u") && !spec.modifiers.contains('u') {
            shared.note_modifier('u');
        }
        if event.has_own_name { event.name.clone() } else { shared.name }
    }

    /// Whether an event has the `percore` term.
    pub fn is_per_core(&self, event: &PlannedEvent) -> bool {
        let mut terms = self.asked[event.origin].terms.iter().flatten();
        terms.any(|term| term.key == "percore" && term.number() != Ok(0))
    }
}

impl PlannedGroup {
    /// The PMU of the kind of core on which the group counts, if it has a core's event.
    pub fn core_pmu(&self) -> Option<&Pmu> {
        self.events.iter().filter_map(|event| event.pmu.as_ref()).find(|pmu| pmu.is_core)
    }
}

impl GroupSpec {
    /// The text of each event.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.events.iter().map(|event| event.text.as_str())
    }

    /// Whether it has every event of `other`, with the same modifiers.
    pub fn covers(&self, other: &Self) -> bool {
        other.events.iter().all(|event| self.events.contains(event))
    }
}

/// A bare `slots` is the hardware's.
fn tool_config(spec: &EventSpec) -> Option<u64> {
    let name = match spec.terms.as_deref() {
        None if spec.head != "slots" => &spec.head,
        Some([term]) if spec.head == "tool" => &term.key,
        _ => return None,
    };
    TOOL_EVENTS.iter().zip(1..).find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, config)| config)
}
