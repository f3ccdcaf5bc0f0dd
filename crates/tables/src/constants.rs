//! The `#constants` of the metric language.

use std::collections::BTreeSet;

use ferf_host::machine::{self, CPU_FOLDER};
use ferf_host::{Host, cpu_list};

use crate::machine::Unit;

/// A constant's value when counting on the `target` CPUs or, with none, in tasks.
pub(crate) fn value(host: &dyn Host, name: &str, core: Option<&Unit>, target: &[u32]) -> Option<f64> {
    let topology = |cpu: u32, file: &str| host.text(&format!("{CPU_FOLDER}/cpu{cpu}/topology/{file}"));
    let siblings = |cpu| cpu_list::parse(&topology(cpu, "thread_siblings_list")?);
    let distinct = |file: &str| {
        let values = machine::online_cpus(host).into_iter().map(|cpu| topology(cpu, file));
        Some(values.collect::<Option<BTreeSet<_>>>()?.len() as f64)
    };
    let has_whole_core =
        |&cpu: &u32| siblings(cpu).is_some_and(|all| all.iter().all(|cpu| target.contains(cpu)));
    Some(match name {
        "smt_on" => is_smt_on(host).into(),
        "core_wide" => (!is_smt_on(host) || !target.is_empty() && target.iter().all(has_whole_core)).into(),
        "target_cpu" => (!target.is_empty()).into(),
        "num_cpus" => cpu_list::parse(&host.text(&format!("{CPU_FOLDER}/present"))?)?.len() as f64,
        "num_cpus_online" => machine::online_cpus(host).len() as f64,
        "num_cores" => distinct("thread_siblings_list")?,
        "num_dies" => distinct("die_cpus_list").or_else(|| distinct("physical_package_id"))?,
        "num_packages" => distinct("physical_package_id")?,
        "has_pmem" => {
            host.list("/sys/firmware/acpi/tables").iter().flatten().any(|name| name == "NFIT").into()
        }
        "slots" => {
            let slots = u32::from_str_radix(core?.file(host, "caps/slots")?.strip_prefix("0x")?, 16).ok();
            slots.filter(|&slots| slots > 0)?.into()
        }
        "system_tsc_freq" => {
            let named =
                || machine::cpu_identity(host).0?.rsplit_once("@ ")?.1.strip_suffix("GHz")?.parse().ok();
            named().map(|gigahertz: f64| gigahertz * 1e9).or_else(crystal_tsc_frequency)?
        }
        _ => return None,
    })
}

pub(crate) fn is_smt_on(host: &dyn Host) -> bool {
    host.text(&format!("{CPU_FOLDER}/smt/active")).is_some_and(|active| active == "1")
}

/// CPUID leaf 0x15 has the crystal's frequency, and the TSC's ratio to it.
fn crystal_tsc_frequency() -> Option<f64> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::x86_64::__cpuid(0).eax >= 0x15 {
        let leaf = std::arch::x86_64::__cpuid(0x15);
        return Some(f64::from(leaf.ecx) * f64::from(leaf.ebx) / f64::from(leaf.eax))
            .filter(|hz| hz.is_normal());
    }
    None
}
