//! Facts about the machine, read from its procfs and sysfs.

use crate::{Host, cpu_list};

/// Where sysfs lists the PMUs.
pub const PMU_FOLDER: &str = "/sys/bus/event_source/devices";
/// Where sysfs describes the CPUs.
pub const CPU_FOLDER: &str = "/sys/devices/system/cpu";

/// Whether a PMU is that of a kind of CPU core, given whether its folder has a `cpus` file.
pub fn is_core_pmu(name: &str, lists_cpus: bool) -> bool {
    lists_cpus || name == "cpu" || name == "cpum_cf"
}

/// The number in `/proc/sys/kernel/NAME`.
pub fn setting(host: &dyn Host, name: &str) -> Option<i64> {
    host.text(&format!("/proc/sys/kernel/{name}"))?.parse().ok()
}

/// The value on the first line of the form `key: value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}

/// The CPUs that are online. Where sysfs is not mounted, `/proc/stat` names them.
pub fn online_cpus(host: &dyn Host) -> Vec<u32> {
    let listed = host.text(&format!("{CPU_FOLDER}/online")).and_then(|list| cpu_list::parse(&list));
    listed.unwrap_or_else(|| {
        let stat = host.text("/proc/stat").unwrap_or_default();
        stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok()).collect()
    })
}

/// The machine's memory, in KiB.
pub fn memory_kib(host: &dyn Host) -> Option<u64> {
    field(&host.text("/proc/meminfo")?, "MemTotal")?.split(' ').next()?.parse().ok()
}

/// This process's hard limit on `open files` or `locked memory`; `u64::MAX` if there is none.
pub fn hard_limit(host: &dyn Host, resource: &str) -> Option<u64> {
    let limits = host.text("/proc/self/limits")?;
    let values = limits.lines().find_map(|line| line.strip_prefix("Max ")?.strip_prefix(resource))?;
    let hard = values.split_whitespace().nth(1)?;
    if hard == "unlimited" { Some(u64::MAX) } else { hard.parse().ok() }
}

/// The numbered entries of a folder: the processes in `/proc`, or the threads of one.
pub fn ids_in(host: &dyn Host, folder: &str) -> Vec<i32> {
    let mut ids: Vec<i32> = host.list(folder).iter().flatten().filter_map(|name| name.parse().ok()).collect();
    ids.sort_unstable();
    ids
}

/// The folder of the first mount whose type and options are wanted.
pub fn mount_point(host: &dyn Host, is_wanted: fn(&str, &str) -> bool) -> Option<String> {
    host.text("/proc/mounts")?.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, kind, options, ..] if is_wanted(kind, options) => Some(folder.replace("\\040", " ")),
        _ => None,
    })
}

/// The folders of the mounts whose kind and options are wanted.
pub(crate) fn mounts(host: &dyn Host, is_wanted: fn(&str, &str) -> bool) -> Vec<String> {
    let folder = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, kind, options, ..] if is_wanted(kind, options) => Some(folder.replace("\\040", " ")),
        _ => None,
    };
    host.text("/proc/mounts").unwrap_or_default().lines().filter_map(folder).collect()
}

/// The folder in which perf's control groups are: version 1's `perf_event` hierarchy, or else version 2's.
pub fn cgroup_root(host: &dyn Host) -> Option<String> {
    let find = |is_wanted| mounts(host, is_wanted).into_iter().next();
    find(|kind, options| kind == "cgroup" && options.split(',').any(|option| option == "perf_event"))
        .or_else(|| find(|kind, _| kind == "cgroup2"))
}

/// The host name, the kernel's release and the architecture, as `uname` gives them.
pub fn uname() -> [String; 3] {
    let names = rustix::system::uname();
    [names.nodename(), names.release(), names.machine()].map(|name| name.to_string_lossy().into_owned())
}

/// The CPU's name for people, and the id by which perf chooses its event tables.
pub fn cpu_identity(host: &dyn Host) -> (Option<String>, Option<String>) {
    use std::io::BufRead;
    // The first CPU is enough, and the kernel is slow to describe each.
    let lines = host.open_file("/proc/cpuinfo").into_iter().flat_map(BufRead::lines).map_while(Result::ok);
    let first = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let name = ["model name", "cpu", "Model Name", "vendor_id"].iter().find_map(|key| field(&first, key));
    let x86: Option<Vec<_>> =
        ["vendor_id", "cpu family", "model", "stepping"].iter().map(|key| field(&first, key)).collect();
    let arm64 = || host.text(&format!("{CPU_FOLDER}/cpu0/regs/identification/midr_el1"));
    (name.map(String::from), x86.map(|parts| parts.join(",")).or_else(arm64))
}
