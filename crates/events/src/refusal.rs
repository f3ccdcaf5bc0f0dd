//! The true cause of a refusal, and its remedy.

use std::sync::Arc;

use ferf_abi::{Attr, AttrFlags, EventType, SampleType};
use ferf_host::machine::setting;
use ferf_host::{Errno, Handle, Host, Subject};

use crate::ladder::harmless_attr;
use crate::{Plan, PlannedEvent, Pmu, Privilege, Refused, breakpoint, pt};

const FILTERED: &str = "a seccomp filter blocks perf_event_open, as containers do by default; start the \
                        container with --cap-add PERFMON, or a seccomp profile that allows the call";

/// Why the kernel refused an event for which [`Plan::concede`] had nothing left, and what would help.
pub fn explain(host: &Arc<dyn Host>, plan: &Plan, refused: &Refused) -> String {
    let event = &plan.groups[refused.group].events[refused.member];
    let cause = match refused.errno {
        Errno::ACCESS | Errno::PERM => forbidden(host, &event.attr, &refused.subject),
        Errno::MFILE => {
            "out of file descriptors: each event needs one for each thread and CPU; raise the hard limit \
             (ulimit -Hn), or record fewer threads or events"
                .into()
        }
        Errno::NFILE => "the whole system is out of open files; raise fs.file-max with sysctl".into(),
        Errno::NOSYS => match Privilege::of(&**host) {
            Privilege { paranoid: Some(_), is_filtered: true, .. } => FILTERED.into(),
            _ => "this kernel, or the emulator or sandbox around ferf, has no perf_event_open; use a kernel \
                  built with CONFIG_PERF_EVENTS"
                .into(),
        },
        Errno::NOSPC if event.attr.kind == EventType::BREAKPOINT => {
            "every debug register is in use, and x86 has four; watch fewer addresses".into()
        }
        Errno::BUSY if event.is_tracer() => {
            "this CPU cannot trace while branch stacks are recorded; stop whatever records them".into()
        }
        Errno::BUSY => "another program has the PMU to itself; stop that profiler".into(),
        Errno::OVERFLOW => format!(
            "call chains are limited to {} frames; ask for fewer, or raise kernel.perf_event_max_stack",
            setting(&**host, "perf_event_max_stack").unwrap_or(127)
        ),
        Errno::TOOBIG => "this kernel is too old for one of the event's config words".into(),
        _ => unsupported(host, event, refused),
    };
    format!("cannot open {}: {cause}", ferf_abi::printable(event.name.as_bytes()))
}

/// Why the kernel refused an event's filter, and what the filter could name.
pub fn explain_filter(event: &PlannedEvent, errno: Errno) -> String {
    let filter = event.filter.as_deref().unwrap_or_default();
    let cause = match &event.tracepoint {
        Some(tracepoint) if errno == Errno::INVAL => {
            format!(
                "write one such as 'FIELD > 1 && FIELD ~ \"a*\"'; its fields are {}",
                tracepoint.fields().join(", ")
            )
        }
        _ => std::io::Error::from(errno).to_string(),
    };
    let message = format!("the kernel refuses the filter '{filter}' for {}: {cause}", event.name);
    ferf_abi::printable(message.as_bytes()).to_string()
}

fn forbidden(host: &Arc<dyn Host>, attr: &Attr, subject: &Subject) -> String {
    let privilege = Privilege::of(&**host);
    let refusal_on = |subject| Handle::open(host, &harmless_attr(), subject, None, None).err();
    let refusal_of_anything = refusal_on(&Subject::Thread(0));
    let is_shut_out = privilege.lacks(2) && refusal_of_anything.is_some();
    let samples_kernel = !attr.flags.contains(AttrFlags::EXCLUDE_KERNEL)
        || attr.branch_sample_type.contains(ferf_abi::BranchSampleType::KERNEL);
    match subject {
        // The kernel's own refusals are EACCES.
        _ if privilege.is_filtered && refusal_of_anything == Some(Errno::PERM) => FILTERED.into(),
        _ if attr.kind == EventType::TRACEPOINT
            && attr.sample_type.contains(SampleType::RAW)
            && privilege.lacks(-1) =>
        {
            privilege.needs("recording a tracepoint", -1)
        }
        Subject::Everything | Subject::Cgroup(_) if is_shut_out || privilege.lacks(0) => {
            privilege.needs("recording whole CPUs", 0)
        }
        Subject::Thread(tid) if refusal_of_anything.is_none() && refusal_on(subject).is_some() => format!(
            "thread {tid} belongs to another user, or forbids tracing; run ferf as that user, or {}",
            privilege.remedy()
        ),
        _ if attr.kind == EventType::TRACEPOINT && samples_kernel && privilege.lacks(1) => {
            privilege.needs("counting a tracepoint", 1)
        }
        _ if samples_kernel && (is_shut_out || privilege.lacks(1)) => {
            privilege.needs("sampling the kernel", 1)
        }
        _ if is_shut_out => privilege.needs("any profiling", 2),
        _ if refusal_of_anything.is_none()
            && !privilege.has("CAP_PERFMON")
            && !privilege.has("CAP_SYS_ADMIN") =>
        {
            format!("its PMU is for privileged users; {}", privilege.remedy())
        }
        _ if privilege.is_filtered && refusal_of_anything.is_some() => {
            format!("either a security module forbids it, which the kernel's log would show, or {FILTERED}")
        }
        _ => "a security module (SELinux, AppArmor or lockdown) forbids it; see the kernel's log".into(),
    }
}

fn unsupported(host: &Arc<dyn Host>, event: &PlannedEvent, refused: &Refused) -> String {
    let attr = &event.attr;
    let cpu = event.pmu.as_ref().and_then(|pmu| pmu.cpus.as_ref()?.first().copied());
    let cpu = cpu.or_else(|| ferf_host::machine::online_cpus(&**host).first().copied());
    // Which part is at fault shows in whether the event opens without it.
    let opens_if = |change: fn(&mut Attr)| {
        let mut changed = attr.clone();
        change(&mut changed);
        Handle::open(host, &changed, &refused.subject, cpu, None).is_ok()
    };
    let has_cores = Pmu::all(&**host).iter().any(|pmu| pmu.is_core);
    let has_branches = attr.sample_type.contains(SampleType::BRANCH_STACK);
    let is_uncore = event.pmu.as_ref().is_some_and(|pmu| !pmu.is_core && pmu.cpus.is_some());
    let is_hardware = [EventType::HARDWARE, EventType::HW_CACHE, EventType::RAW].contains(&attr.kind);
    let cause = if attr.kind == EventType::BREAKPOINT && refused.errno != Errno::NOENT && !has_branches {
        breakpoint::fault(attr, opens_if)
    } else if event.pmu.is_none() && is_hardware && !has_cores {
        if has_branches {
            "branch stacks need a hardware PMU, and this machine has none"
        } else {
            "this machine has no hardware PMU, as is usual in a virtual machine; use a software event such as \
             cpu-clock, or have the hypervisor expose the PMU"
        }
    } else if attr.aux_action != 0 && opens_if(|attr| attr.aux_action = 0) {
        "aux-action needs Linux 6.13, and a CPU whose trace can be paused; leave it out"
    } else if event.is_tracer()
        && pt::Term::BRANCH.of(attr.config) == 0
        && opens_if(|attr| attr.config |= pt::Term::BRANCH.mask())
    {
        "this CPU cannot trace without branches; leave out branch=0"
    } else if refused.member > 0 && opens_if(|_| {}) {
        "it does not fit in its group; use fewer events in the group, or mark it weak with :W"
    } else if attr.precise_ip > 0 && opens_if(|attr| attr.precise_ip = 0) {
        "the PMU cannot sample it so precisely; use fewer p's, or :P for the most that it can"
    } else if has_branches && opens_if(|attr| attr.sample_type.remove(SampleType::BRANCH_STACK)) {
        "its PMU cannot record these branch stacks; leave out -b, -j and --call-graph lbr, or use another filter"
    } else if attr.flags.contains(AttrFlags::USE_CLOCKID)
        && opens_if(|attr| attr.flags.remove(AttrFlags::USE_CLOCKID))
    {
        "it cannot use that clock; try -k monotonic or -k monotonic_raw"
    } else if attr.sample_period >> 63 != 0 {
        "the period must be below 2^63"
    } else if is_uncore && matches!(refused.subject, Subject::Thread(_)) {
        "its PMU watches whole CPUs, not tasks; use -a"
    } else if opens_if(|attr| *attr = Attr { kind: attr.kind, config: attr.config, ..Default::default() })
        && attr.kind != EventType::SOFTWARE
    {
        "its PMU can count it, but cannot sample it as asked; put it in a group behind an event that can, as \
         in '{cpu-clock,EVENT}:S'"
    } else if refused.errno == Errno::NOENT {
        "this machine does not have the event"
    } else {
        return format!("the kernel refuses its settings: {}", std::io::Error::from(refused.errno));
    };
    cause.into()
}
