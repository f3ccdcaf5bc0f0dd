//! What a recording says about the machine that made it.

use std::env;

use ferf_events::Pmu;
use ferf_host::machine::{self, CPU_FOLDER, PMU_FOLDER};
use ferf_host::{Host, clock_now, cpu_list};
use ferf_perfdata::Features;
use ferf_perfdata::features::{
    ClockData, CpuCounts, CpuTopology, HybridNode, NumaNode, PmuCapabilities, PmuMapping,
};

const CLOCK_REALTIME: i32 = 0;

/// The features that are known before recording. `clock` is that of the samples, if one was chosen.
pub fn describe(host: &dyn Host, clock: Option<i32>) -> Features {
    let [hostname, os_release, arch] = machine::uname().map(Some);
    let (cpu_description, cpu_id) = machine::cpu_identity(host);
    let online = machine::online_cpus(host);
    let present = host.text(&format!("{CPU_FOLDER}/present")).and_then(|list| cpu_list::parse(&list));
    let available = present.iter().flatten().chain(&online).max().map_or(0, |last| last + 1);
    let mut features = Features {
        hostname,
        os_release,
        arch,
        version: Some(concat!("ferf ", env!("CARGO_PKG_VERSION")).into()),
        cpu_counts: Some(CpuCounts { available, online: online.len() as u32 }),
        cpu_description,
        cpu_id,
        total_memory_kb: machine::memory_kib(host),
        command_line: Some(env::args_os().map(|word| word.to_string_lossy().into_owned()).collect()),
        cpu_topology: topology(host, available),
        numa_nodes: numa_nodes(host),
        ..Features::default()
    };
    describe_pmus(host, &mut features);
    if let Some(clockid) = clock
        && let Some(((wall_ns, _), (clock_ns, resolution))) =
            clock_now(CLOCK_REALTIME).zip(clock_now(clockid))
    {
        features.clock_resolution_ns = Some(resolution);
        features.clock_data = Some(ClockData { version: 1, clockid, wall_ns, clock_ns });
    }
    features
}

fn topology(host: &dyn Host, available: u32) -> Option<CpuTopology> {
    let mut topology = CpuTopology::default();
    for cpu in 0..available {
        let file = |name: &str| host.text(&format!("{CPU_FOLDER}/cpu{cpu}/topology/{name}"));
        let id = |name: &str| file(name).and_then(|text| text.parse().ok()).unwrap_or(-1);
        let lists = [
            (&mut topology.sockets, "core_siblings_list"),
            (&mut topology.dies, "die_cpus_list"),
            (&mut topology.cores, "thread_siblings_list"),
        ];
        for (lists, name) in lists {
            lists.extend(file(name).filter(|list| !lists.contains(list)));
        }
        topology.core_and_socket_ids.push((id("core_id"), id("physical_package_id")));
        topology.die_ids.push(id("die_id"));
    }
    (!topology.sockets.is_empty()).then_some(topology)
}

fn numa_nodes(host: &dyn Host) -> Option<Vec<NumaNode>> {
    let node = |id: u32| {
        let file = |name: &str| host.text(&format!("/sys/devices/system/node/node{id}/{name}"));
        let memory = file("meminfo")?;
        let kib =
            |key: &str| machine::field(&memory, &format!("Node {id} {key}"))?.split(' ').next()?.parse().ok();
        Some(NumaNode { id, total_kb: kib("MemTotal")?, free_kb: kib("MemFree")?, cpus: file("cpulist")? })
    };
    cpu_list::parse(&host.text("/sys/devices/system/node/online")?)?.into_iter().map(node).collect()
}

fn describe_pmus(host: &dyn Host, features: &mut Features) {
    let pmus = Pmu::all(host);
    let mappings = pmus.iter().map(|pmu| PmuMapping { kind: pmu.kind.0, name: pmu.name.clone() });
    features.pmu_mappings = Some(mappings.collect()).filter(|_| !pmus.is_empty());
    let kind_of_core =
        |pmu: &Pmu| Some(HybridNode { pmu: pmu.name.clone(), cpus: cpu_list::format(pmu.cpus.as_ref()?) });
    let kinds: Vec<_> = pmus.iter().filter(|pmu| pmu.is_core).filter_map(kind_of_core).collect();
    features.hybrid_nodes = Some(kinds).filter(|kinds| kinds.len() > 1);
    for Pmu { name, .. } in pmus {
        let folder = format!("{PMU_FOLDER}/{name}/caps");
        let read = |capability: String| {
            host.text(&format!("{folder}/{capability}")).map(|value| (capability, value))
        };
        let capabilities: Vec<_> = host.list(&folder).into_iter().flatten().filter_map(read).collect();
        match name.as_str() {
            _ if capabilities.is_empty() => {}
            "cpu" => features.cpu_capabilities = Some(capabilities),
            _ => features
                .pmu_capabilities
                .get_or_insert_default()
                .push(PmuCapabilities { capabilities, pmu: name }),
        }
    }
}
