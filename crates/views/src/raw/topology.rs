//! The header's lines about CPUs, caches and memory.

use ferf_perfdata::features::{CpuTopology, MemoryTopology, SchedulerDomains};
use ferf_perfdata::{Feature, Features};

use super::notation::{number_list, set_bits, size_name};

/// `None` if the feature could not be read, or is about something else.
pub fn write_feature(out: &mut Vec<u8>, feature: Feature, features: &Features) -> Option<()> {
    match feature {
        Feature::CPU_TOPOLOGY => write_cpus(out, features.cpu_topology.as_ref()?),
        Feature::NUMA_TOPOLOGY => {
            for node in features.numa_nodes.as_ref()? {
                put!(
                    out,
                    "# node{} meminfo  : total = {} kB, free = {} kB\n",
                    node.id,
                    node.total_kb,
                    node.free_kb
                );
                put!(out, "# node{} cpu list : {}\n", node.id, node.cpus);
            }
        }
        Feature::CACHE => {
            put!(out, "# CPU cache info:\n");
            for cache in &features.caches.as_ref()?.caches {
                put!(out, "#  L{} {:15} {:>8} [{}]\n", cache.level, cache.kind, cache.size, cache.cpus);
            }
        }
        Feature::MEM_TOPOLOGY => write_memory(out, features.memory_topology.as_ref()?),
        Feature::HYBRID_TOPOLOGY => {
            put!(out, "# hybrid cpu system:\n");
            for node in features.hybrid_nodes.as_ref()? {
                put!(out, "# {} cpu list : {}\n", node.pmu, node.cpus);
            }
        }
        Feature::CPU_DOMAIN_INFO => write_domains(out, features.scheduler_domains.as_ref()?),
        _ => return None,
    }
    Some(())
}

fn write_cpus(out: &mut Vec<u8>, topology: &CpuTopology) {
    for (kind, lists) in
        [("sockets", &topology.sockets), ("dies", &topology.dies), ("threads", &topology.cores)]
    {
        lists.iter().for_each(|cpus| put!(out, "# sibling {kind:7} : {cpus}\n"));
    }
    if topology.core_and_socket_ids.is_empty() {
        put!(out, "# Core ID and Socket ID information is not available\n");
    }
    for (cpu, (core, socket)) in topology.core_and_socket_ids.iter().enumerate() {
        let die = topology.die_ids.get(cpu).map(|die| format!("Die ID {die}, ")).unwrap_or_default();
        put!(out, "# CPU {cpu}: Core ID {core}, {die}Socket ID {socket}\n");
    }
}

fn write_memory(out: &mut Vec<u8>, memory: &MemoryTopology) {
    put!(out, "# memory nodes (nr {}, block size {:#x}):\n", memory.nodes.len(), memory.block_size);
    for node in &memory.nodes {
        let blocks = || {
            set_bits(node.blocks.words.iter().copied(), 64).filter(|&block| (block as u64) < node.blocks.len)
        };
        let size = size_name(memory.block_size.saturating_mul(blocks().count() as u64));
        put!(out, "#  {:3} [{size}]: {}\n", node.id, number_list(blocks()));
    }
}

fn write_domains(out: &mut Vec<u8>, scheduler: &SchedulerDomains) {
    put!(out, "# schedstat version\t: {}\n", scheduler.version);
    put!(out, "# Maximum sched domains\t: {}\n", scheduler.most_levels);
    for (cpu, domains) in &scheduler.cpus {
        put!(out, "# cpu\t\t: {cpu}\n# nr_domains\t: {}\n", domains.len());
        for domain in domains {
            put!(out, "# Domain\t\t: {}\n", domain.level);
            if let Some(name) = &domain.name {
                put!(out, "# Domain name      : {name}\n");
            }
            put!(out, "# Domain cpu map   : {}\n# Domain cpu list  : {}\n", domain.cpu_mask, domain.cpus);
        }
    }
}
