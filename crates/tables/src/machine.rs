//! What decides which tables and entries apply: the ids of the CPUs, and the names of the PMUs.

use std::env;

use ferf_host::machine::{self, CPU_FOLDER, PMU_FOLDER};
use ferf_host::{Host, cpu_list};
use regex_lite::Regex;

/// A MIDR's variant and revision.
const REVISION: u64 = 0xf0_000f;

/// A PMU, as far as tables care.
pub(crate) struct Unit {
    pub name: String,
    pub is_core: bool,
    /// The names of the events that the kernel lists for it, read when first needed.
    listed: std::cell::OnceCell<Vec<String>>,
    first_cpu: u32,
}

impl Unit {
    /// Every PMU but those of cores that are all offline. Cores come in the order of their CPUs.
    pub fn all(host: &dyn Host) -> Vec<Self> {
        let read = |name: String| {
            let cpus = host.text(&format!("{PMU_FOLDER}/{name}/cpus"));
            let first_cpu = cpus.as_ref().map_or(Some(0), |list| cpu_list::parse(list)?.first().copied())?;
            let is_core = machine::is_core_pmu(&name, cpus.is_some());
            Some(Self { name, is_core, listed: Default::default(), first_cpu })
        };
        let mut units: Vec<_> = host.list(PMU_FOLDER).into_iter().flatten().filter_map(read).collect();
        units.sort_by_key(|unit| unit.first_cpu);
        units
    }

    pub fn file(&self, host: &dyn Host, file: &str) -> Option<String> {
        host.text(&format!("{PMU_FOLDER}/{}/{file}", self.name))
    }

    pub fn listed(&self, host: &dyn Host) -> &[String] {
        self.listed
            .get_or_init(|| host.list(&format!("{PMU_FOLDER}/{}/events", self.name)).unwrap_or_default())
    }

    pub fn lists(&self, host: &dyn Host, event: &str) -> bool {
        self.listed(host).iter().any(|name| name.eq_ignore_ascii_case(event))
    }

    pub fn cpu_id(&self, host: &dyn Host) -> String {
        cpu_id(host, self.first_cpu)
    }
}

/// The ids of the machine's kinds of core, by which tables are chosen. One that is unknown is empty.
pub fn cpu_ids(host: &dyn Host) -> Vec<String> {
    let cores = Unit::all(host).into_iter().filter(|unit| unit.is_core).map(|unit| unit.first_cpu);
    let mut cpus: Vec<_> = [0].into_iter().chain(cores).collect();
    cpus.dedup();
    let mut ids: Vec<_> = cpus.into_iter().map(|cpu| cpu_id(host, cpu)).collect();
    ids.dedup();
    ids
}

/// `PERF_CPUID`, or an id such as `GenuineIntel-6-55-4` or `0x00000000410fd083`.
pub(crate) fn cpu_id(host: &dyn Host, cpu: u32) -> String {
    let x86 = || {
        let id = machine::cpu_identity(host).1?;
        let [vendor, family, model, stepping] = id.split(',').collect::<Vec<_>>()[..] else { return None };
        Some(format!(
            "{vendor}-{family}-{:X}-{:X}",
            model.parse::<u32>().ok()?,
            stepping.parse::<u32>().ok()?
        ))
    };
    let arm64 = || host.text(&format!("{CPU_FOLDER}/cpu{cpu}/regs/identification/midr_el1"));
    env::var("PERF_CPUID").ok().filter(|id| !id.is_empty()).or_else(arm64).or_else(x86).unwrap_or_default()
}

/// A pattern that must match all of a text.
pub(crate) fn whole(pattern: &str) -> Result<Regex, regex_lite::Error> {
    Regex::new(&format!("^(?:{pattern})$"))
}

/// Whether a mapfile's pattern covers a CPU. A MIDR covers its later revisions, and an x86 id may leave out
/// the stepping.
pub(crate) fn covers(pattern: &str, id: &str) -> bool {
    let midr = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    if let Some(wanted) = midr(pattern) {
        return midr(id).is_some_and(|id| id & !REVISION == wanted & !REVISION && id >= wanted);
    }
    let model = id.rsplit_once('-').filter(|_| id.matches('-').count() == 3).map_or(id, |(model, _)| model);
    whole(pattern).is_ok_and(|pattern| pattern.is_match(id) || pattern.is_match(model))
}

/// Whether `family` means this PMU. `imc` and `uncore_imc` cover `uncore_imc_0`, and `hisi_sccl,ddrc` covers
/// `hisi_sccl3_ddrc0`.
pub fn is_in_family(pmu: &str, family: &str) -> bool {
    let [mut rest, family] = [pmu, family].map(|name| name.strip_prefix("uncore_").unwrap_or(name));
    for (index, part) in family.split(',').enumerate() {
        if index > 0 {
            rest = rest.trim_start_matches(|character: char| character.is_ascii_digit() || character == '_');
        }
        let Some(after) = rest.strip_prefix(part) else { return false };
        rest = after;
    }
    // `cha_1` is one PMU, and not the family of `cha_10`.
    if family.ends_with(|character: char| character.is_ascii_digit()) && !rest.starts_with('_') {
        return rest.is_empty();
    }
    // An instance has a number or an address. `cpum_cf` is not an instance of `cpum`.
    let is_address = |text: &str| text.len() > 2 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_')
        || rest.strip_prefix('_').is_some_and(is_address)
}
