//! The `intel_pt` event: its terms, its address filters, and the plan that a decoder needs around it.

mod capabilities;
mod filter;

pub use capabilities::{Capabilities, Term};
use ferf_abi::auxtrace::{PtInfo, SwitchSource};
use ferf_abi::{Attr, AttrFlags, SampleType};
use ferf_host::Host;
pub use filter::FindFunctions;

use crate::{Error, Plan, PlannedEvent, PlannedGroup, Sampling};

/// The PMU's name.
pub const PMU: &str = "intel_pt";

const START_PAUSED: u32 = 1;
const PAUSE: u32 = 2;
const RESUME: u32 = 4;

/// Reads the value of the term `aux-action`.
pub(crate) fn aux_action(value: Option<&str>) -> Result<u32, &'static str> {
    match value {
        Some("start-paused") => Ok(START_PAUSED),
        Some("pause") => Ok(PAUSE),
        Some("resume") => Ok(RESUME),
        _ => Err("aux-action is start-paused, pause or resume"),
    }
}

/// What a decoder must know of an event with this attr. What depends on the rings is left to their owner.
pub fn describe(attr: &Attr, capabilities: &Capabilities, switches: SwitchSource) -> PtInfo {
    PtInfo {
        pmu_type: attr.kind.0,
        tsc_mask: Term::TSC.mask(),
        noretcomp_mask: Term::NORETCOMP.mask(),
        switches,
        mtc_mask: Term::MTC.mask(),
        mtc_period_mask: Term::MTC_PERIOD.mask(),
        tsc_ctc_ratio: capabilities.tsc_ctc_ratio,
        cyc_mask: Term::CYC.mask(),
        max_nonturbo_ratio: capabilities.max_nonturbo_ratio,
        has_event_trace: capabilities.get("event_trace") != 0,
        ..PtInfo::default()
    }
}

impl PlannedEvent {
    /// Whether it writes a trace to an AUX ring, and takes no samples.
    pub fn is_tracer(&self) -> bool {
        self.pmu.as_ref().is_some_and(|pmu| pmu.name == PMU)
    }

    /// Gives a tracer address filters, such as `filter main @ ./program`.
    pub fn filter_addresses(
        &mut self,
        host: &dyn Host,
        text: &str,
        follows_tasks: bool,
        find: FindFunctions<'_>,
    ) -> Result<(), Error> {
        let sees_kernel = !self.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL);
        let resolved = Capabilities::of(host).and_then(|capabilities| {
            filter::Scope { host, capabilities: &capabilities, follows_tasks, sees_kernel, find }
                .resolve(text)
        });
        self.filter =
            Some(resolved.map_err(|cause| Error::new(&self.name, format!("--filter '{text}': {cause}")))?);
        Ok(())
    }
}

impl Plan {
    /// The event that writes a trace. It leads the first group.
    pub fn tracer(&self) -> Option<&PlannedEvent> {
        self.events().next().filter(|event| event.is_tracer())
    }

    /// Puts the tracer first, since it must own the rings, and has it lead the events that pause and resume it.
    pub(crate) fn arrange_for_trace(&mut self, host: &dyn Host) -> Result<(), Error> {
        let refuse = |event: &PlannedEvent, cause: &str| Err(Error::new(&event.name, cause));
        if let Some(second) = self.events().filter(|event| event.is_tracer()).nth(1) {
            return refuse(second, "there can be only one intel_pt event");
        }
        let has_tracer = self.events().any(PlannedEvent::is_tracer);
        for event in self.events().filter(|event| event.attr.aux_action != 0) {
            if !has_tracer {
                return refuse(event, "aux-action needs an intel_pt event to act on");
            } else if event.is_tracer() != (event.attr.aux_action == START_PAUSED) {
                return refuse(
                    event,
                    "start-paused is for intel_pt itself, and pause and resume are for other events",
                );
            } else if event.pmu.as_ref().is_some_and(|pmu| pmu.cpus.is_some()) {
                return refuse(event, "it runs on only some CPUs, so it cannot join the group of intel_pt");
            }
        }
        let joins = |event: &mut PlannedEvent| event.is_tracer() || event.attr.aux_action != 0;
        let mut events: Vec<_> =
            self.groups.iter_mut().flat_map(|group| group.events.extract_if(.., joins)).collect();
        events.sort_by_key(|event| !event.is_tracer());
        if let Some(tracer) = events.first_mut() {
            // In this mode KVM gives guests the tracer, and the kernel then insists that we leave them out.
            if host.text("/sys/module/kvm_intel/parameters/pt_mode").as_deref() == Some("1") {
                tracer.attr.flags |= AttrFlags::EXCLUDE_GUEST;
            }
            self.groups.retain(|group| !group.events.is_empty());
            self.groups.insert(0, PlannedGroup { name: None, events });
        }
        Ok(())
    }
}

impl Sampling {
    /// Adds what a decoder needs: side-band that runs even while the trace does not and, unless each thread has
    /// its own ring, the context switches that say whose a CPU's trace is.
    pub fn for_trace(mut self, tracer: &Attr, is_per_thread: bool) -> Self {
        self.has_separate_sideband = true;
        if !is_per_thread {
            self.fields |= SampleType::CPU;
            if Term::TSC.of(tracer.config) != 0 {
                self.sideband |= AttrFlags::CONTEXT_SWITCH;
            }
        }
        self
    }
}
