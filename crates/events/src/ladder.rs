//! What to give up when the kernel refuses an event. Each step changes the plan for good, so the ladder ends.

use std::sync::Arc;

use ferf_abi::{Attr, AttrFlags, BranchSampleType, EventType, ReadFormat, SampleType};
use ferf_host::{Errno, Handle, Host, Subject, machine};

use crate::sampling::limit_call_chain;
use crate::{Plan, PlannedEvent, PlannedGroup, names};

/// The kernel's refusal of one event of a plan.
#[derive(Clone, Debug)]
pub struct Refused {
    /// The index of its group.
    pub group: usize,
    /// Its index in that group.
    pub member: usize,
    /// Whom it was to watch.
    pub subject: Subject,
    /// The kernel's answer.
    pub errno: Errno,
}

/// Something that older kernels lack, and a recording can do without.
struct Optional {
    flags: AttrFlags,
    fields: SampleType,
    format: ReadFormat,
    remove: fn(&mut Attr),
    notice: Option<&'static str>,
}

const NOTHING: Optional = Optional {
    flags: AttrFlags::empty(),
    fields: SampleType::empty(),
    format: ReadFormat::empty(),
    remove: |_| {},
    notice: None,
};

const OPTIONAL: [Optional; 5] = [
    Optional {
        flags: AttrFlags::INHERIT,
        fields: SampleType::READ,
        remove: |attr| attr.flags.remove(AttrFlags::INHERIT),
        notice: Some("before Linux 6.12, :S cannot follow new threads and children; they are not recorded"),
        ..NOTHING
    },
    Optional {
        format: ReadFormat::LOST,
        remove: |attr| attr.read_format.remove(ReadFormat::LOST),
        ..NOTHING
    },
    Optional { flags: AttrFlags::BUILD_ID, remove: |attr| attr.flags.remove(AttrFlags::BUILD_ID), ..NOTHING },
    Optional {
        fields: SampleType::WEIGHT_STRUCT,
        remove: |attr| {
            if attr.sample_type.contains(SampleType::WEIGHT_STRUCT) {
                attr.sample_type ^= SampleType::WEIGHT_STRUCT | SampleType::WEIGHT;
            }
        },
        ..NOTHING
    },
    Optional { flags: AttrFlags::KSYMBOL, remove: |attr| attr.flags.remove(AttrFlags::KSYMBOL), ..NOTHING },
];

impl Optional {
    fn is_in(&self, attr: &Attr) -> bool {
        attr.flags.contains(self.flags)
            && attr.sample_type.contains(self.fields)
            && attr.read_format.contains(self.format)
    }

    /// Asks the kernel with an event that anyone may open, so that nothing else can be at fault.
    fn is_refused(&self, host: &Arc<dyn Host>) -> bool {
        let mut attr = harmless_attr();
        attr.flags |= self.flags;
        (attr.sample_type, attr.read_format) = (SampleType::TID | self.fields, self.format);
        Handle::open(host, &attr, &Subject::Thread(0), None, None).err() == Some(Errno::INVAL)
    }
}

/// A disabled event that counts nothing, which anyone who may use events at all may open on their own thread.
pub fn harmless_attr() -> Attr {
    let flags = AttrFlags::DISABLED | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV;
    Attr { kind: EventType::SOFTWARE, config: names::DUMMY, flags, ..Default::default() }
}

impl Plan {
    /// Lowers frequencies to what the kernel allows, and says so in `notices`.
    pub fn limit_frequency(&mut self, host: &dyn Host, notices: &mut Vec<String>) {
        let Some(limit) = machine::setting(host, "perf_event_max_sample_rate") else { return };
        let attrs = self.events_mut().map(|event| &mut event.attr);
        for attr in
            attrs.filter(|attr| attr.flags.contains(AttrFlags::FREQ) && attr.sample_period > limit as u64)
        {
            attr.sample_period = limit as u64;
            notices.push(format!(
                "sampling at {limit} Hz, the most that kernel.perf_event_max_sample_rate allows"
            ));
        }
    }

    /// Changes the plan so that it may open, adding what the user should know to `notices`.
    /// False if nothing is left to try.
    pub fn concede(&mut self, host: &Arc<dyn Host>, refused: &Refused, notices: &mut Vec<String>) -> bool {
        if refused.errno == Errno::INVAL && self.drop_what_the_kernel_lacks(host, notices) {
            return true;
        }
        let event = &mut self.groups[refused.group].events[refused.member];
        match refused.errno {
            Errno::MFILE => host.raise_descriptor_limit(),
            Errno::ACCESS | Errno::PERM => {
                matches!(refused.subject, Subject::Thread(_)) && event.keep_to_user_space(&**host, notices)
            }
            Errno::INVAL | Errno::OPNOTSUPP | Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::NOSPC => {
                event.lower_precision()
                    || event.use_native_code(refused.errno)
                    || event.exclude_guest(refused.errno)
                    || event.drop_branch_index(refused.errno)
                    || event.use_clock(refused.errno, notices)
                    || self.break_weak_group(refused, notices)
            }
            _ => false,
        }
    }

    fn drop_what_the_kernel_lacks(&mut self, host: &Arc<dyn Host>, notices: &mut Vec<String>) -> bool {
        let is_wanted = |optional: &&Optional| self.events().any(|event| optional.is_in(&event.attr));
        let Some(lacking) = OPTIONAL.iter().filter(is_wanted).find(|optional| optional.is_refused(host))
        else {
            return false;
        };
        self.events_mut().for_each(|event| (lacking.remove)(&mut event.attr));
        notices.extend(lacking.notice.map(String::from));
        true
    }

    fn break_weak_group(&mut self, refused: &Refused, notices: &mut Vec<String>) -> bool {
        let events = &self.groups[refused.group].events;
        if refused.member == 0 || !events[refused.member].has_modifier("W") || events[0].has_modifier("S") {
            return false;
        }
        // Intel's top-down events are shares of `slots`, and open only in its group.
        let has_slots = events[0].name.split(['/', ':']).any(|part| part == "slots");
        let (mut kept, mut alone) = (PlannedGroup::default(), Vec::new());
        for (index, event) in events.iter().cloned().enumerate() {
            if index == 0 || has_slots && event.name.contains("topdown-") {
                kept.events.push(event);
            } else {
                alone.push(PlannedGroup { name: None, events: vec![event] });
            }
        }
        if alone.is_empty() {
            return false;
        }
        notices.push(format!(
            "the weak group of {} does not fit the PMU; its events take turns",
            events[0].name
        ));
        alone.insert(0, kept);
        self.groups.splice(refused.group..=refused.group, alone);
        true
    }
}

impl PlannedEvent {
    fn keep_to_user_space(&mut self, host: &dyn Host, notices: &mut Vec<String>) -> bool {
        let paranoid = machine::setting(host, "perf_event_paranoid").unwrap_or(2);
        let is_chosen = self.attr.flags.intersects(AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_USER);
        // Most tracepoints would open, and never fire.
        let is_futile = self.tracepoint.as_ref().is_some_and(|it| !it.fires_in_user_space());
        if paranoid < 2 || is_chosen || is_futile || self.has_modifier("k") {
            return false;
        }
        self.attr.flags |= AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV;
        limit_call_chain(&mut self.attr);
        self.note_modifier('u');
        notices.push(format!(
            "measuring user space only, as kernel.perf_event_paranoid is {paranoid}; the kernel needs 1, or root"
        ));
        true
    }

    fn lower_precision(&mut self) -> bool {
        let can = self.has_modifier("P") && self.attr.precise_ip > 0;
        self.attr.precise_ip -= u8::from(can);
        can
    }

    /// After a step that removes another obstacle, the highest precision deserves a new try.
    fn restore_precision(&mut self) {
        if self.has_modifier("P") {
            self.attr.precise_ip = 3;
        }
    }

    fn use_native_code(&mut self, errno: Errno) -> bool {
        let Some(native) = self.native.take_if(|_| [Errno::NOENT, Errno::INVAL].contains(&errno)) else {
            return false;
        };
        (self.attr.kind, self.attr.config) = native;
        self.restore_precision();
        true
    }

    /// Apple's driver demands it, unless the kernel runs at EL2.
    fn exclude_guest(&mut self, errno: Errno) -> bool {
        let can = errno == Errno::OPNOTSUPP && self.pmu.is_some() && !self.has_modifier("GH");
        if can {
            self.attr.flags |= AttrFlags::EXCLUDE_GUEST;
            self.modifiers.push('H');
            self.restore_precision();
        }
        can
    }

    fn drop_branch_index(&mut self, errno: Errno) -> bool {
        let filter = &mut self.attr.branch_sample_type;
        let can = errno == Errno::INVAL
            && filter.contains(BranchSampleType::CALL_STACK | BranchSampleType::HW_INDEX);
        if can {
            filter.remove(BranchSampleType::HW_INDEX);
            self.restore_precision();
        }
        can
    }

    /// Time stands in for cycles in a profile, but not in a count, and no clock has branch stacks.
    fn use_clock(&mut self, errno: Errno, notices: &mut Vec<String>) -> bool {
        let attr = &mut self.attr;
        let is_absent = [Errno::NOENT, Errno::NODEV, Errno::NXIO].contains(&errno)
            || errno == Errno::OPNOTSUPP && attr.precise_ip == 0;
        let is_cycles = attr.kind == EventType::HARDWARE && attr.config == names::CYCLES;
        if !is_absent || !is_cycles || attr.sample_period == 0 || !attr.branch_sample_type.is_empty() {
            return false;
        }
        (attr.kind, attr.config, attr.precise_ip) = (EventType::SOFTWARE, names::CPU_CLOCK, 0);
        let levels: String = self.modifiers.matches(['u', 'k', 'h']).collect();
        self.modifiers.retain(|letter| !"pP".contains(letter));
        if !self.has_own_name {
            self.name = if levels.is_empty() { "cpu-clock".into() } else { format!("cpu-clock:{levels}") };
        }
        notices.push("no hardware PMU can sample cycles here; using the CPU clock (cpu-clock)".into());
        true
    }
}
