//! The events and metrics that need no import.

use ferf_abi::{Attr, EventType};
use ferf_host::Host;

use crate::machine::Unit;
use crate::{Definition, Event};

/// A name, the umask and event code, and a description.
type Row = (&'static str, u16, &'static str);

/// Intel's manual, volume 3, "Pre-defined architectural performance events". Linux gives the fixed
/// reference counter the code 0x300.
const INTEL: [Row; 9] = [
    ("cpu_clk_unhalted.thread", 0x003c, "Core cycles while not halted"),
    ("cpu_clk_unhalted.thread_p", 0x003c, "Core cycles while not halted"),
    ("cpu_clk_unhalted.ref_tsc", 0x0300, "Cycles at the TSC's rate while not halted"),
    ("inst_retired.any", 0x00c0, "Instructions retired"),
    ("inst_retired.any_p", 0x00c0, "Instructions retired"),
    ("longest_lat_cache.reference", 0x4f2e, "Requests to the last-level cache"),
    ("longest_lat_cache.miss", 0x412e, "Requests that missed the last-level cache"),
    ("br_inst_retired.all_branches", 0x00c4, "Branches retired"),
    ("br_misp_retired.all_branches", 0x00c5, "Mispredicted branches retired"),
];

const ARMV8: [Row; 41] = [
    ("l1i_cache_refill", 0x01, "Refills of the level 1 instruction cache"),
    ("l1i_tlb_refill", 0x02, "Refills of the level 1 instruction TLB"),
    ("l1d_cache_refill", 0x03, "Refills of the level 1 data cache"),
    ("l1d_cache", 0x04, "Accesses to the level 1 data cache"),
    ("l1d_tlb_refill", 0x05, "Refills of the level 1 data TLB"),
    ("ld_retired", 0x06, "Loads retired"),
    ("st_retired", 0x07, "Stores retired"),
    ("inst_retired", 0x08, "Instructions retired"),
    ("exc_taken", 0x09, "Exceptions taken"),
    ("exc_return", 0x0a, "Returns from exceptions"),
    ("pc_write_retired", 0x0c, "Changes of the program counter by software"),
    ("br_immed_retired", 0x0d, "Direct branches retired"),
    ("br_return_retired", 0x0e, "Returns retired"),
    ("unaligned_ldst_retired", 0x0f, "Unaligned loads and stores retired"),
    ("br_mis_pred", 0x10, "Mispredicted branches, speculative ones included"),
    ("cpu_cycles", 0x11, "Cycles"),
    ("br_pred", 0x12, "Predictable branches, speculative ones included"),
    ("mem_access", 0x13, "Accesses to data memory"),
    ("l1i_cache", 0x14, "Accesses to the level 1 instruction cache"),
    ("l1d_cache_wb", 0x15, "Write-backs from the level 1 data cache"),
    ("l2d_cache", 0x16, "Accesses to the level 2 cache"),
    ("l2d_cache_refill", 0x17, "Refills of the level 2 cache"),
    ("l2d_cache_wb", 0x18, "Write-backs from the level 2 cache"),
    ("bus_access", 0x19, "Accesses to the bus"),
    ("inst_spec", 0x1b, "Instructions, speculative ones included"),
    ("bus_cycles", 0x1d, "Cycles of the bus"),
    ("br_retired", 0x21, "Branches retired"),
    ("br_mis_pred_retired", 0x22, "Mispredicted branches retired"),
    ("stall_frontend", 0x23, "Cycles in which the front end had nothing to issue"),
    ("stall_backend", 0x24, "Cycles in which the back end could take nothing"),
    ("l1d_tlb", 0x25, "Accesses to the level 1 data TLB"),
    ("l1i_tlb", 0x26, "Accesses to the level 1 instruction TLB"),
    ("dtlb_walk", 0x34, "Page walks for data"),
    ("itlb_walk", 0x35, "Page walks for instructions"),
    ("ll_cache_rd", 0x36, "Reads from the last-level cache"),
    ("ll_cache_miss_rd", 0x37, "Reads that missed the last-level cache"),
    ("op_retired", 0x3a, "Micro-operations retired"),
    ("op_spec", 0x3b, "Micro-operations, speculative ones included"),
    ("stall_slot_backend", 0x3d, "Issue slots left empty by the back end"),
    ("stall_slot_frontend", 0x3e, "Issue slots left empty by the front end"),
    ("stall_slot", 0x3f, "Issue slots left empty"),
];

/// M1 and M2, as Linux's driver numbers them.
const APPLE: [Row; 9] = [
    ("core_active_cycle", 0x02, "Cycles"),
    ("inst_all", 0x8c, "Instructions retired"),
    ("inst_branch", 0x8d, "Branches retired"),
    ("inst_branch_call", 0x8e, "Calls retired"),
    ("inst_branch_ret", 0x8f, "Returns retired"),
    ("inst_branch_taken", 0x90, "Taken branches retired"),
    ("inst_branch_indir", 0x93, "Indirect branches retired"),
    ("inst_branch_cond", 0x94, "Conditional branches retired"),
    ("branch_mispred_nonspec", 0xcb, "Mispredicted branches retired"),
];

fn is_apple(pmu: &str) -> bool {
    ["apple_icestorm_pmu", "apple_firestorm_pmu", "apple_blizzard_pmu", "apple_avalanche_pmu"].contains(&pmu)
}

/// The events of a core PMU.
pub(crate) fn events(host: &dyn Host, core: &Unit, cpu_id: &str) -> Vec<Event> {
    let is_arm = core.name.starts_with("armv8_") || core.name.starts_with("armv9_");
    let rows: &[Row] = match () {
        () if is_arm => &ARMV8,
        () if is_apple(&core.name) => &APPLE,
        () if cpu_id.starts_with("GenuineIntel-") => &INTEL,
        () => &[],
    };
    // Arm's events are optional, and one that a core lacks counts 0. The kernel lists those that it has.
    let exists = |row: &&Row| !is_arm || core.listed(host).is_empty() || core.lists(host, row.0);
    let event = |&(name, code, brief): &Row| {
        let terms = match code.to_be_bytes() {
            [0, event] => format!("event={event:#x}"),
            [umask, event] => format!("event={event:#x},umask={umask:#x}"),
        };
        Event { name: name.into(), terms, brief: brief.into(), topic: "built in".into(), ..Event::default() }
    };
    rows.iter().filter(exists).map(event).collect()
}

/// A bit for each counter that can count an event, on a PMU whose driver gives each event of a group the
/// first that is free.
pub fn counters(pmu: &str, attr: &Attr) -> Option<u16> {
    let code = match (attr.kind, attr.config as u8) {
        _ if !is_apple(pmu) => return None,
        (EventType::HARDWARE, 0) => 0x02,
        (EventType::HARDWARE, 1) => 0x8c,
        (EventType::HARDWARE, 4) => 0x8d,
        (EventType::HARDWARE, 5) => 0xcb,
        (EventType::HARDWARE | EventType::HW_CACHE, _) => return None,
        (_, code) => code,
    };
    Some(match code {
        0x02 => 0b11_1111_1101,
        0x8c => 0b00_1000_0010,
        0x01 | 0x96 | 0x97 | 0x9a | 0x9b | 0x9f => 0b00_1000_0000,
        0x8d..=0x90 | 0x93..=0x95 | 0x98 | 0x99 | 0x9c | 0xbf..=0xc1 | 0xc4..=0xc6 | 0xc8 | 0xca | 0xcb => {
            0b00_1110_0000
        }
        0xf5..=0xf7 | 0xfd => 0b00_0101_0100,
        0xf8 => 0b00_1111_1100,
        _ => 0b11_1111_1100,
    })
}

fn define(name: &str, group: &str, formula: &str, scale_unit: &str, limit: &str, brief: &str) -> Definition {
    Definition {
        name: name.into(),
        formula: formula.into(),
        threshold: if limit.is_empty() { String::new() } else { format!("{name} {limit}") },
        groups: vec![group.into()],
        scale_unit: scale_unit.into(),
        brief: brief.into(),
        ..Definition::default()
    }
}

/// Metrics over the generic events. Names, groups and units are those that readers of `perf stat` expect.
pub(crate) fn generic_metrics() -> Vec<Definition> {
    const CLOCK: &str = r"(cpu\-clock if #target_cpu else task\-clock)";
    let busy = format!("{CLOCK} / 1e9 / duration_time");
    let rate = |name, event: &str, scale_unit, per: f64| {
        let formula = format!("{} * {per} / {CLOCK}", event.replace('-', r"\-"));
        define(name, "Default", &formula, scale_unit, "", &format!("The rate of {event}, in CPU time"))
    };
    let ratio = |name, group, part: &str, all: &str, scale_unit, limit| {
        let formula = format!("{part} / {all}").replace('-', r"\-");
        define(name, group, &formula, scale_unit, limit, &format!("The ratio of {part} to {all}"))
    };
    let misses = |name, group, cache: &str| {
        ratio(name, group, &format!("{cache}-load-misses"), &format!("{cache}-loads"), "100%", "> 0.05")
    };
    let stalls = r"(max(stalled\-cycles\-frontend, stalled\-cycles\-backend) if has_event(stalled\-cycles\-backend)
        else stalled\-cycles\-frontend) / instructions";
    let prefetches = ("L1-dcache-prefetch-misses", "L1-dcache-prefetches");
    vec![
        define("CPUs_utilized", "Default", &busy, "1CPUs", "", "CPU time for each second that passed"),
        rate("cs_per_second", "context-switches", "1cs/sec", 1e9),
        rate("migrations_per_second", "cpu-migrations", "1migrations/sec", 1e9),
        rate("page_faults_per_second", "page-faults", "1faults/sec", 1e9),
        rate("cycles_frequency", "cpu-cycles", "1GHz", 1.0),
        rate("branch_frequency", "branches", "1000M/sec", 1.0),
        ratio("insn_per_cycle", "Default", "instructions", "cpu-cycles", "1instructions", "< 1"),
        ratio("branch_miss_rate", "Default", "branch-misses", "branches", "100%", "> 0.05"),
        ratio("frontend_cycles_idle", "Default", "stalled-cycles-frontend", "cpu-cycles", "", "> 0.1"),
        ratio("backend_cycles_idle", "Default", "stalled-cycles-backend", "cpu-cycles", "", "> 0.2"),
        define(
            "stalled_cycles_per_instruction",
            "Default",
            stalls,
            "",
            "",
            "Stalled cycles for each instruction",
        ),
        ratio("cache_miss_rate", "Cache", "cache-misses", "cache-references", "100%", ""),
        misses("l1d_miss_rate", "Default2", "L1-dcache"),
        misses("llc_miss_rate", "Default2", "LLC"),
        misses("l1i_miss_rate", "Default3", "L1-icache"),
        misses("dtlb_miss_rate", "Default3", "dTLB"),
        misses("itlb_miss_rate", "Default3", "iTLB"),
        ratio("l1_prefetch_miss_rate", "Default4", prefetches.0, prefetches.1, "100%", "> 0.05"),
    ]
}

/// The first level of top-down analysis, from whichever events the kernel lists for a core.
pub(crate) fn top_down(host: &dyn Host, core: &Unit) -> Vec<Definition> {
    let lists = |events: &[&str]| events.iter().all(|event| core.lists(host, event));
    let of_slots = |parts: [&str; 4], slots: &str| parts.map(|part| format!("({part}) / ({slots})"));
    let shares = [r"topdown\-retiring", r"topdown\-bad\-spec", r"topdown\-fe\-bound", r"topdown\-be\-bound"];
    let (prefix, formulas) = if lists(&["topdown-retiring", "topdown-be-bound"]) {
        ("tma_", of_slots(shares, &shares.join(" + ")))
    } else if lists(&["topdown-total-slots", "topdown-slots-issued", "topdown-recovery-bubbles"]) {
        let [all, issued, retired, unfed, recovering] =
            ["total-slots", "slots-issued", "slots-retired", "fetch-bubbles", "recovery-bubbles"]
                .map(|event| format!("topdown-{event}").replace('-', r"\-"));
        let wasted = format!("{issued} - {retired} + {recovering}");
        let blocked = format!("{all} - {issued} - {recovering} - {unfed}");
        ("tma_", of_slots([&retired, &wasted, &unfed, &blocked], &all))
    } else if lists(&["stall_slot", "stall_slot_frontend", "stall_slot_backend", "op_spec", "op_retired"]) {
        // Neoverse N2 before r0p3 counts one stalled slot too many in each cycle.
        let excess =
            "(cpu_cycles if strcmp_cpuid_str(0x410fd490) & (strcmp_cpuid_str(0x410fd493) ^ 1) else 0)";
        let used = format!("(#slots * cpu_cycles - stall_slot + {excess})");
        let retired = format!("{used} * op_retired / op_spec");
        let (wasted, unfed) = (format!("{used} - {retired}"), format!("stall_slot_frontend - {excess}"));
        ("", of_slots([&retired, &wasted, &unfed, "stall_slot_backend"], "#slots * cpu_cycles"))
    } else {
        return Vec::new();
    };
    let rows = [
        ("retiring", "> 0.7", "Issue slots that did useful work"),
        ("bad_speculation", "> 0.15", "Issue slots lost to work that was thrown away"),
        ("frontend_bound", "> 0.15", "Issue slots for which the front end had nothing"),
        ("backend_bound", "> 0.2", "Issue slots that the back end could not take"),
    ];
    let metrics = rows.into_iter().zip(formulas).map(|((name, limit, brief), formula)| Definition {
        pmu: core.name.clone(),
        ..define(&format!("{prefix}{name}"), "TopdownL1", &formula, "100%", limit, brief)
    });
    metrics.collect()
}
