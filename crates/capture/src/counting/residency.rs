//! Measures how long each thread spends on each kind of core.
//!
//! A software event that is bound to a CPU runs exactly while its thread is there, and needs no counter.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferf_abi::{Attr, AttrFlags};
use ferf_counts::{Counter, Place, estimate_time_on_each_kind};
use ferf_events::{CountingPlan, Plan, Pmu, harmless_attr};
use ferf_host::{Errno, Handle, Host, Subject};

use super::{OpenGroup, read};

/// Every known core has at least this many counters.
const FEWEST_COUNTERS: usize = 4;

pub(super) struct Residency {
    kinds: usize,
    /// By PMU: the events on each of its CPUs, and each thread's time there at the last reading.
    clocks: BTreeMap<String, (OpenGroup, BTreeMap<Place, u64>)>,
}

impl Residency {
    /// Opens nothing where the events' own times tell enough, since each event makes a fork dearer.
    pub fn open(host: &Arc<dyn Host>, plan: &Plan, kinds: usize, threads: &[i32], flags: AttrFlags) -> Self {
        let mut origins: BTreeMap<&str, (&Pmu, Vec<usize>)> = BTreeMap::new();
        for event in plan.events() {
            if let Some(pmu) = event.pmu.as_ref().filter(|pmu| pmu.is_core && kinds > 1) {
                origins.entry(&pmu.name).or_insert((pmu, Vec::new())).1.push(event.origin);
            }
        }
        let lists: Vec<_> = origins.values().map(|(_, origins)| origins).collect();
        let are_few_and_alike = lists.len() == kinds
            && lists.iter().all(|list| *list == lists[0] && list.len() <= FEWEST_COUNTERS);
        let mut attr = Attr { read_format: CountingPlan::READ_FORMAT, ..harmless_attr() };
        attr.flags |= flags;
        let clocks = origins.values().filter(|_| !are_few_and_alike).map(|(pmu, _)| {
            Some((
                pmu.name.clone(),
                (open_on_cpus(host, &attr, threads, pmu.cpus.as_ref()?)?, BTreeMap::new()),
            ))
        });
        Self { kinds, clocks: clocks.collect::<Option<_>>().unwrap_or_default() }
    }

    pub fn groups(&self) -> impl Iterator<Item = &OpenGroup> + Clone {
        self.clocks.values().map(|(group, _)| group)
    }

    /// Takes the time on other kinds of core out of what was counted since the last call.
    pub fn correct(&mut self, counters: &mut [Counter]) {
        if self.clocks.is_empty() {
            return estimate_time_on_each_kind(counters, self.kinds);
        }
        for (pmu, (group, earlier)) in &mut self.clocks {
            let mut now: BTreeMap<Place, u64> = BTreeMap::new();
            for (place, handles) in &group.instances {
                *now.entry(*place).or_default() += read(&handles[0]).map_or(0, |reading| reading.running);
            }
            let own = counters.iter_mut().filter(|counter| counter.kind_of_core.as_ref() == Some(pmu));
            for (place, reading) in own.flat_map(|counter| &mut counter.readings) {
                if let Some(time) = now.get(place) {
                    reading.limit_to(time.saturating_sub(earlier.get(place).copied().unwrap_or(0)));
                }
            }
            *earlier = now;
        }
    }
}

/// `None` if descriptors run out, which leaves the estimate.
fn open_on_cpus(host: &Arc<dyn Host>, attr: &Attr, threads: &[i32], cpus: &[u32]) -> Option<OpenGroup> {
    let mut instances = Vec::new();
    for (&tid, &cpu) in threads.iter().flat_map(|tid| cpus.iter().map(move |cpu| (tid, cpu))) {
        let open = || Handle::open(host, attr, &Subject::Thread(tid), Some(cpu), None);
        let retry =
            |errno| if errno == Errno::MFILE && host.raise_descriptor_limit() { open() } else { Err(errno) };
        match open().or_else(retry) {
            Ok(handle) => instances.push((Place::Thread(tid), [handle].into())),
            Err(Errno::SRCH | Errno::NODEV) => {}
            Err(_) => return None,
        }
    }
    Some(OpenGroup { first: 0, starts_at_exec: attr.flags.contains(AttrFlags::ENABLE_ON_EXEC), instances })
}
