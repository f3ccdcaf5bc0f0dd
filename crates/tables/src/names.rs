//! The events that every kernel numbers alike: hardware, cache and software.

use ferf_abi::EventType;

/// The config of `cycles`.
pub const CYCLES: u64 = 0;
/// The config of `cpu-clock`.
pub const CPU_CLOCK: u64 = 0;
/// The config of `dummy`.
pub const DUMMY: u64 = 9;

/// Spellings by config. Those after the bar are what Arm's drivers call the event in sysfs.
const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles | cpu_cycles",
    "instructions | inst_retired",
    "cache-references | l1d_cache",
    "cache-misses | l1d_cache_refill",
    "branches branch-instructions | br_retired",
    "branch-misses | br_mis_pred",
    "bus-cycles | bus_cycles",
    "stalled-cycles-frontend idle-cycles-frontend | stall_frontend",
    "stalled-cycles-backend idle-cycles-backend | stall_backend",
    "ref-cycles",
];

const SOFTWARE: [&str; 12] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
    "cgroup-switches",
];

/// Each cache's spellings, and a bit for each operation that it has.
const CACHES: [(&str, u8); 7] = [
    ("L1-dcache l1-data l1-d l1d", 0b111),
    ("L1-icache l1-instruction l1-i l1i", 0b101),
    ("LLC l2", 0b111),
    ("dTLB d-tlb data-tlb", 0b111),
    ("iTLB i-tlb instruction-tlb", 0b001),
    ("branch bpu btb bpc", 0b001),
    ("node", 0b111),
];
const OPERATIONS: [&str; 3] =
    ["loads load read", "stores store write", "prefetches prefetch speculative-read speculative-load"];
const RESULTS: [&str; 2] = ["refs reference ops access", "misses miss"];

/// What the counting program measures itself, in nanoseconds.
pub const TIMES: [&str; 3] = ["duration_time", "user_time", "system_time"];

/// The usual name of every generic event, with its second spelling if it has one.
pub fn all() -> Vec<(String, Option<&'static str>)> {
    let plain = HARDWARE.iter().chain(&SOFTWARE).map(|row| {
        let mut words = row.split(' ').take_while(|&word| word != "|");
        (words.next().unwrap_or(row).to_owned(), words.next())
    });
    let endings = ["loads", "load-misses", "stores", "store-misses", "prefetches", "prefetch-misses"];
    let caches = CACHES.iter().filter_map(|(row, _)| row.split(' ').next());
    let caches = caches.flat_map(|cache| endings.map(|ending| format!("{cache}-{ending}")));
    plain.chain(caches.filter(|name| generic(name).is_some()).map(|name| (name, None))).collect()
}

/// The type and config of a generic event.
pub fn generic(name: &str) -> Option<(EventType, u64)> {
    let name = name.to_ascii_lowercase();
    let find = |table: &[&str]| {
        table.iter().position(|row| row.split(' ').take_while(|&word| word != "|").any(|word| word == name))
    };
    let hardware = find(&HARDWARE).map(|config| (EventType::HARDWARE, config as u64));
    let software = || find(&SOFTWARE).map(|config| (EventType::SOFTWARE, config as u64));
    hardware.or_else(software).or_else(|| Some((EventType::HW_CACHE, cache(&name)?)))
}

/// The names under which a PMU may list a generic hardware event.
pub fn sysfs_spellings(config: u64) -> impl Iterator<Item = &'static str> {
    HARDWARE.get(config as usize).into_iter().flat_map(|row| row.split(' ')).filter(|&word| word != "|")
}

/// The code in `r1a8` or `r0x1a8`.
pub fn raw(name: &str) -> Option<u64> {
    let digits = name.strip_prefix("r0x").or_else(|| name.strip_prefix('r'))?;
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

/// `cache[-operation][-result]`.
fn cache(name: &str) -> Option<u64> {
    let (cache, rest) = take_word(name, CACHES.map(|(spellings, _)| spellings))?;
    let (operation, rest) = take_word(rest, OPERATIONS).unwrap_or((0, rest));
    let (result, rest) = take_word(rest, RESULTS).unwrap_or((0, rest));
    (rest.is_empty() && CACHES[usize::from(cache)].1 & 1 << operation != 0)
        .then(|| u64::from_le_bytes([cache, operation, result, 0, 0, 0, 0, 0]))
}

/// The row that has a spelling with which `text` begins, and what follows its dash.
fn take_word<'a, const N: usize>(text: &'a str, rows: [&str; N]) -> Option<(u8, &'a str)> {
    rows.iter().zip(0..).find_map(|(row, index)| {
        let mut rests = row.split(' ').filter_map(|word| text.strip_prefix(&word.to_ascii_lowercase()));
        Some((index, rests.find_map(|rest| rest.strip_prefix('-').or(rest.is_empty().then_some("")))?))
    })
}
