//! A sample's data source, `union perf_mem_data_src`, in words.

const OPERATIONS: [&str; 5] = ["N/A", "LOAD", "STORE", "PFETCH", "EXEC"];
/// The older way to give a level: a bit for each, after those for N/A, hit and miss.
const LEVEL_BITS: [&str; 11] = [
    "L1",
    "LFB/MAB",
    "L2",
    "L3",
    "Local RAM",
    "Remote RAM (1 hop)",
    "Remote RAM (2 hops)",
    "Remote Cache (1 hop)",
    "Remote Cache (2 hops)",
    "I/O",
    "Uncached",
];
const LEVEL_NUMBERS: [&str; 15] = [
    "",
    "L1",
    "L2",
    "L3",
    "L4",
    "L2 MHB",
    "Memory-side Cache",
    "Unknown level 7",
    "Uncached",
    "CXL",
    "I/O",
    "Any cache",
    "LFB/MAB",
    "RAM",
    "PMEM",
];
const HOPS: [&str; 5] = ["", "core, same node ", "node, same socket ", "socket, same board ", "board "];
const SNOOPS: [&str; 7] = ["N/A", "None", "Hit", "Miss", "HitM", "Fwd", "Peer"];
const TLBS: [&str; 7] = ["N/A", "", "", "L1", "L2", "Walker", "Fault"];
const HIT: u64 = 2;
const MISS: u64 = 4;

/// Appends `|OP LOAD|LVL L1 hit|SNP None|TLB L1 or L2 hit|LCK No|BLK  N/A`, or the like.
pub fn write_data_source(out: &mut Vec<u8>, source: u64) {
    let field = |first: u32, width: u32| source >> first & ((1 << width) - 1);
    let when = |bits: u64, mask: u64, text: &'static str| if bits & mask != 0 { text } else { "" };
    put!(out, "|OP {}|LVL ", OPERATIONS.get(field(0, 5).trailing_zeros() as usize).unwrap_or(&"No"));

    let (levels, number) = (field(5, 14), field(33, 4) as usize);
    let outcome = if levels & HIT != 0 { "hit" } else { when(levels, MISS, "miss") };
    if let Some(level) = LEVEL_NUMBERS.get(number).filter(|_| number != 0) {
        let hops = HOPS.get(field(43, 3) as usize).unwrap_or(&"unknown distance ");
        put!(out, "{}{hops}{level} {outcome}", when(field(37, 1), 1, "Remote "));
    } else if write_alternatives(out, levels >> 3, &LEVEL_BITS) {
        put!(out, " {outcome}");
    }

    put!(out, "|SNP ");
    write_alternatives(out, field(19, 5) | field(38, 2) << 5, &SNOOPS);
    put!(out, "|TLB ");
    let tlb = field(26, 7);
    write_alternatives(out, tlb & !(HIT | MISS), &TLBS);
    put!(out, "{}{}", when(tlb, HIT, " hit"), when(tlb, MISS, " miss"));
    put!(out, "|LCK {}|BLK ", ["No", "N/A", "Yes", "N/A"][field(24, 2) as usize]);
    put!(
        out,
        "{}",
        match field(40, 3) {
            2 => " Data",
            4 => " Addr",
            6 => " Data Addr",
            _ => " N/A",
        }
    );
}

/// Appends the names of the set bits, or `N/A` and returns false if there are none.
fn write_alternatives(out: &mut Vec<u8>, bits: u64, names: &[&str]) -> bool {
    let mut set = names.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 != 0).map(|(_, name)| name);
    put!(out, "{}", set.next().unwrap_or(&"N/A"));
    set.for_each(|name| put!(out, " or {name}"));
    bits != 0
}
