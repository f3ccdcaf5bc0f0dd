//! The name that perf gives an event which a recording leaves unnamed.

use ferf_abi::{Attr, AttrFlags, EventType};

const HARDWARE: &str = "cycles instructions cache-references cache-misses branches branch-misses bus-cycles \
                        stalled-cycles-frontend stalled-cycles-backend ref-cycles";
const SOFTWARE: &str = "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults \
                        major-faults alignment-faults emulation-faults dummy";
const CACHES: &str = "L1-dcache L1-icache LLC dTLB iTLB branch node";
const CACHE_ACCESSES: &str = "loads stores prefetches";
const CACHE_MISSES: &str = "load-misses store-misses prefetch-misses";

pub fn derive_name(attr: &Attr) -> String {
    let config = attr.config;
    let base = match attr.kind {
        // On a hybrid machine, the upper half names a PMU.
        EventType::HARDWARE => nth(HARDWARE, config & 0xffff_ffff).unwrap_or("unknown-hardware").into(),
        EventType::SOFTWARE => nth(SOFTWARE, config).unwrap_or("unknown-software").into(),
        EventType::HW_CACHE => cache_name(config).unwrap_or_else(|| "invalid-cache".into()),
        EventType::RAW => format!("raw {config:#x}"),
        EventType::BREAKPOINT => {
            let accesses = "rwx".chars().zip([1, 2, 4]).filter(|(_, bit)| attr.bp_type & bit != 0);
            format!("mem:{:#x}:{}", attr.config1, accesses.map(|(letter, _)| letter).collect::<String>())
        }
        EventType::TRACEPOINT => return format!("unknown tracepoint id={config:#x}"),
        EventType(pmu) => return format!("unknown event PMU={pmu} config={config:#x}"),
    };
    let modifiers = modifiers(attr);
    if modifiers.is_empty() { base } else { format!("{base}:{modifiers}") }
}

fn nth(names: &'static str, index: u64) -> Option<&'static str> {
    names.split(' ').nth(index.try_into().ok()?)
}

fn cache_name(config: u64) -> Option<String> {
    let outcomes = [CACHE_ACCESSES, CACHE_MISSES].get((config >> 16 & 0xff) as usize)?;
    Some(format!("{}-{}", nth(CACHES, config & 0xff)?, nth(outcomes, config >> 8 & 0xff)?))
}

fn modifiers(attr: &Attr) -> String {
    // Once anything of a kind is excluded, the letters say what is left.
    let kept = |kind: &[(AttrFlags, char)]| -> String {
        let is_narrowed = kind.iter().any(|&(flag, _)| attr.flags.contains(flag));
        kind.iter()
            .filter(|&&(flag, _)| is_narrowed && !attr.flags.contains(flag))
            .map(|&(_, letter)| letter)
            .collect()
    };
    let levels = kept(&[
        (AttrFlags::EXCLUDE_KERNEL, 'k'),
        (AttrFlags::EXCLUDE_USER, 'u'),
        (AttrFlags::EXCLUDE_HV, 'h'),
    ]);
    let machines = kept(&[(AttrFlags::EXCLUDE_HOST, 'H'), (AttrFlags::EXCLUDE_GUEST, 'G')]);
    format!("{levels}{}{machines}", "p".repeat(attr.precise_ip.into()))
}
