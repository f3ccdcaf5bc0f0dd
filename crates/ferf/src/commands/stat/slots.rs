//! Finds the core, cache, die, socket or node of each CPU, on this machine or on a recording's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use ferf_counts::{Counter, Layout, Place, Scope, Slot};
use ferf_host::machine::{self, CPU_FOLDER};
use ferf_host::{Host, cpu_list};
use ferf_perfdata::Features;
use ferf_perfdata::features::{Cache, Caches};

use crate::commands::record::features;

/// What is known of the places that were counted.
#[derive(Default)]
pub struct Topology {
    pub features: Features,
    /// The cluster of each CPU, which no recording holds.
    pub clusters: BTreeMap<u32, i64>,
    /// The level of --per-cache, if it is not the last.
    pub cache_level: Option<u32>,
    pub threads: BTreeMap<i32, Vec<u8>>,
}

impl Topology {
    /// Describes this machine.
    pub fn of(host: &dyn Host) -> Self {
        let (mut caches, mut clusters) = (Vec::new(), BTreeMap::new());
        for cpu in machine::online_cpus(host) {
            let cluster = host.text(&format!("{CPU_FOLDER}/cpu{cpu}/topology/cluster_id"));
            clusters.extend(cluster.and_then(|id| Some((cpu, id.parse::<i64>().ok()?))));
            for cache in (0..).map_while(|index| cache(host, cpu, index)) {
                if !caches.contains(&cache) {
                    caches.push(cache);
                }
            }
        }
        let features =
            Features { caches: Some(Caches { version: 1, caches }), ..features::describe(host, None) };
        Self { features, clusters, ..Self::default() }
    }

    /// Gives the layout a slot for each place of the counters.
    pub fn fill(&self, layout: &mut Layout, counters: &[Counter]) -> anyhow::Result<()> {
        let places: BTreeSet<_> =
            counters.iter().flat_map(|counter| counter.readings.keys().copied()).collect();
        let slots = |scope| {
            places.iter().map(|&place| Ok((place, self.slot(scope, place)?))).collect::<anyhow::Result<_>>()
        };
        layout.slots = slots(layout.scope)?;
        if layout.scope == Scope::Cpu && counters.iter().any(|counter| counter.is_per_core) {
            layout.cores = slots(Scope::Core)?;
        }
        Ok(())
    }

    fn slot(&self, scope: Scope, place: Place) -> anyhow::Result<Slot> {
        match (scope, place) {
            (Scope::Thread, Place::Thread(tid)) => {
                let name = ferf_abi::printable(self.threads.get(&tid).map_or(&[], Vec::as_slice));
                Ok(Slot { rank: [tid.into(), 0, 0], label: format!("{name}-{tid}") })
            }
            (Scope::Whole | Scope::Thread, _) | (_, Place::Thread(_)) => Ok(Slot::default()),
            (_, Place::Cpu(cpu)) => self.slot_of_cpu(scope, cpu).with_context(|| {
                format!("the {} of CPU {cpu} is not known; use -A", format!("{scope:?}").to_lowercase())
            }),
        }
    }

    fn slot_of_cpu(&self, scope: Scope, cpu: u32) -> Option<Slot> {
        let members = |list: &str| cpu_list::parse(list).filter(|cpus| cpus.contains(&cpu));
        let plain = |prefix, id: i64| Some(Slot { rank: [id, 0, 0], label: format!("{prefix}{id}") });
        if scope == Scope::Cpu {
            return plain("CPU", cpu.into());
        } else if scope == Scope::Node {
            let mut nodes = self.features.numa_nodes.iter().flatten();
            return plain("N", nodes.find(|node| members(&node.cpus).is_some())?.id.into());
        }
        let topology = self.features.cpu_topology.as_ref()?;
        let &(core, socket) = topology.core_and_socket_ids.get(cpu as usize)?;
        // A machine without dies has one in each socket.
        let die = topology.die_ids.get(cpu as usize).map_or(0, |&die| die.max(0));
        let (suffix, id) = match scope {
            Scope::Socket => return plain("S", socket.into()),
            Scope::Core => (format!("-C{core}"), core.into()),
            Scope::Cluster => self.clusters.get(&cpu).map(|&id| (format!("-CLS{id}"), id))?,
            Scope::Cache => {
                let caches = self.features.caches.as_ref()?.caches.iter();
                let caches = caches.filter(|cache| self.cache_level.is_none_or(|level| cache.level == level));
                let (level, first) =
                    caches.filter_map(|cache| Some((cache.level, members(&cache.cpus)?[0]))).max()?;
                (format!("-L{level}-ID{first}"), first.into())
            }
            _ => (String::new(), 0),
        };
        Some(Slot { rank: [socket.into(), die.into(), id], label: format!("S{socket}-D{die}{suffix}") })
    }
}

fn cache(host: &dyn Host, cpu: u32, index: u32) -> Option<Cache> {
    let file = |name: &str| host.text(&format!("{CPU_FOLDER}/cpu{cpu}/cache/index{index}/{name}"));
    let number = |name: &str| file(name)?.parse().ok();
    Some(Cache {
        level: number("level")?,
        line_size: number("coherency_line_size").unwrap_or(0),
        sets: number("number_of_sets").unwrap_or(0),
        ways: number("ways_of_associativity").unwrap_or(0),
        kind: file("type").unwrap_or_default(),
        size: file("size").unwrap_or_default(),
        cpus: file("shared_cpu_list")?,
    })
}
