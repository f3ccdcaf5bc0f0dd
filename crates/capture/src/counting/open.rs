//! Opens a plan group by group, and sets aside the events that the machine lacks.

use std::sync::Arc;

use ferf_abi::AttrFlags;
use ferf_counts::{Counter, Place, Reading};
use ferf_events::{CountingPlan, PlannedEvent, PlannedGroup, Refused, explain, explain_filter, tool_event};
use ferf_host::{Errno, Handle, Host, Subject, machine};

use super::{Clocks, Counting, CountingOptions, OpenGroup, Residency, task_flags};
use crate::remote::Instance;
use crate::target::{cgroup_of, cpu_subject, threads_of};
use crate::{Error, Target};

/// The answers that mean "not this event", where others mean "not you" or "not now".
const LACKING: [Errno; 6] =
    [Errno::NOENT, Errno::INVAL, Errno::OPNOTSUPP, Errno::NXIO, Errno::NODEV, Errno::NOSPC];

struct Opener<'a> {
    host: &'a Arc<dyn Host>,
    target: &'a Target,
    options: CountingOptions,
    cpus: &'a [u32],
    cgroups: &'a [String],
    /// `None` if whole CPUs are counted.
    threads: Option<Vec<i32>>,
    /// The number of kinds of core.
    kinds: usize,
}

pub(super) fn open(
    host: &Arc<dyn Host>,
    mut asked: CountingPlan,
    target: &Target,
    options: CountingOptions,
) -> Result<Counting, Error> {
    let online = machine::online_cpus(&**host);
    target.check(&**host, &online)?;
    target.drop_absent_groups(&mut asked.plan, &online)?;
    crate::quick_exit::prepare(host, &asked.plan);
    let (threads, cgroups) = match target {
        Target::Cpus { .. } if options.is_per_thread => {
            let processes = machine::ids_in(&**host, "/proc").into_iter();
            (Some(processes.flat_map(|pid| threads_of(&**host, pid)).collect()), &[][..])
        }
        Target::Cpus { cgroups, .. } => (None, &cgroups[..]),
        _ => (Some(target.threads(&**host)), &[][..]),
    };
    let kinds = asked.kinds_of_core(&**host);
    let opener = Opener { host, target, options, cpus: target.cpus(&online), cgroups, threads, kinds };
    let (mut counters, mut groups, mut notices) = (Vec::new(), Vec::new(), Vec::new());
    let mut index = 0;
    while index < asked.plan.groups.len() {
        let places = opener.places(&asked.plan.groups[index]);
        let refused = match opener.open_group(&mut asked.plan.groups[index], index, &places)? {
            Ok(instances) => {
                let group = &asked.plan.groups[index];
                let starts_at_exec = group.events[0].attr.flags.contains(AttrFlags::ENABLE_ON_EXEC);
                groups.push(OpenGroup { first: counters.len(), starts_at_exec, instances });
                counters
                    .extend(group.events.iter().map(|event| opener.counter(&asked, group, event, &places)));
                index += 1;
                continue;
            }
            Err(refused) if asked.plan.concede(host, &refused, &mut notices) => continue,
            Err(refused) => refused,
        };
        let is_lacking = LACKING.contains(&refused.errno);
        let refusal = if is_lacking && options.is_terse {
            refused.errno.to_string()
        } else {
            explain(host, &asked.plan, &refused)
        };
        if !is_lacking {
            return Err(Error(refusal));
        }
        let group = &asked.plan.groups[index];
        let counter = opener.counter(&asked, group, &group.events[refused.member], &places);
        counters.push(Counter { refusal: Some(refusal), ..counter });
        asked.plan.groups[index].events.remove(refused.member);
        asked.plan.groups.retain(|group| !group.events.is_empty());
    }
    let mut seen = std::collections::BTreeSet::new();
    notices.retain(|notice| seen.insert(notice.clone()));
    let threads = opener.threads.unwrap_or_default();
    let residency = Residency::open(host, &asked.plan, kinds, &threads, task_flags(target, options));
    let (host, target, clocks) = (host.clone(), target.clone(), Clocks::default());
    Ok(Counting { host, target, threads, counters, groups, residency, clocks, notices })
}

impl Opener<'_> {
    /// A PMU outside the cores knows no tasks, so it counts for the whole machine whatever the target.
    fn places(&self, group: &PlannedGroup) -> Vec<Place> {
        let mut pmus = group.events.iter().filter_map(|event| event.pmu.as_ref());
        let is_uncore = pmus.any(|pmu| !pmu.is_core && pmu.cpus.is_some());
        let mut places: Vec<_> = match &self.threads {
            Some(threads) if !is_uncore => threads.iter().copied().map(Place::Thread).collect(),
            _ => self.cpus.iter().copied().filter(|&cpu| group.covers(cpu)).map(Place::Cpu).collect(),
        };
        if tool_event(&group.events[0].attr).is_some_and(|name| !Clocks::is_cpu_time(name)) {
            places.truncate(1);
        }
        places
    }

    fn open_group(
        &self,
        group: &mut PlannedGroup,
        index: usize,
        places: &[Place],
    ) -> Result<Result<Vec<(Place, Instance)>, Refused>, Error> {
        let mut instances = Vec::new();
        if tool_event(&group.events[0].attr).is_some() {
            return Ok(Ok(instances));
        }
        let on_tasks = matches!(places.first(), Some(Place::Thread(_)));
        let flags = if on_tasks { task_flags(self.target, self.options) } else { AttrFlags::DISABLED };
        group.events[0].attr.flags |= flags;
        for member in &mut group.events[1..] {
            member.attr.flags |= flags & AttrFlags::INHERIT;
            member.attr.flags -= AttrFlags::DISABLED | AttrFlags::PINNED | AttrFlags::EXCLUSIVE;
        }
        let on_cpu = cpu_subject(&**self.host, self.cgroups, group.events[0].origin)?;
        'places: for &place in places {
            let (subject, cpu) = match place {
                Place::Cpu(cpu) => (on_cpu.clone(), Some(cpu)),
                Place::Thread(tid) => (Subject::Thread(tid), None),
            };
            let mut handles: Vec<Handle> = Vec::new();
            for (member, event) in group.events.iter().enumerate() {
                match Handle::open(self.host, &event.attr, &subject, cpu, handles.first()) {
                    Ok(handle) => handles.push(handle),
                    Err(Errno::SRCH) => continue 'places,
                    Err(errno) => return Ok(Err(Refused { group: index, member, subject, errno })),
                }
                if let Some(filter) = &event.filter {
                    handles[member]
                        .set_filter(filter)
                        .map_err(|errno| Error(explain_filter(event, errno)))?;
                }
            }
            instances.push((place, handles.into()));
        }
        if instances.is_empty() {
            return Err(Error("every thread to count has exited".into()));
        }
        Ok(Ok(instances))
    }

    fn counter(
        &self,
        asked: &CountingPlan,
        group: &PlannedGroup,
        event: &PlannedEvent,
        places: &[Place],
    ) -> Counter {
        let counter = Counter {
            name: event.name.clone(),
            shared_name: asked.shared_name(event),
            origin: event.origin,
            attr: event.stored_attr(),
            pmu: event.pmu.as_ref().map(|pmu| pmu.name.clone()),
            kind_of_core: group.core_pmu().filter(|_| self.kinds > 1).map(|pmu| pmu.name.clone()),
            cgroup: cgroup_of(self.cgroups, event.origin).cloned(),
            is_per_core: asked.is_per_core(event),
            scale: event.scale,
            unit: event.unit.clone(),
            readings: places.iter().map(|&place| (place, Reading::default())).collect(),
            ..Default::default()
        };
        counter.with_clock_unit()
    }
}
