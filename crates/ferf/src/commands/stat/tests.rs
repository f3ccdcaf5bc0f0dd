//! `stat` on described machines, from its flags to its lines.

use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use ferf_abi::{AttrFlags, EventType};
use ferf_capture::{Counting, Target};
use ferf_host::fake::{Fake, Opened};
use ferf_host::machine::CPU_FOLDER;
use ferf_host::{Errno, Host};
use ferf_views::stat::Period;

use super::slots::Topology;
use super::{Args, Selection};

const ALDER_LAKE: [(&str, u32, &str); 2] = [("cpu_core", 4, "0-1"), ("cpu_atom", 8, "2-3")];
const M1: [(&str, u32, &str); 2] = [("apple_icestorm_pmu", 4, "0-1"), ("apple_firestorm_pmu", 8, "2-3")];

fn hybrid(pmus: [(&str, u32, &str); 2]) -> Arc<Fake> {
    let fake = Fake::new("0-3");
    for (name, kind, cpus) in pmus {
        let events = [("events/cycles", "event=0x02"), ("events/instructions", "event=0x8c")];
        fake.pmu(name, kind, &events).pmu(name, kind, &[("cpus", cpus), ("format/event", "config:0-7")]);
    }
    fake.count(|event| migrating(event, [1, 1]));
    fake
}

/// A task that spends 1000 ns on the first kind of core and 3000 on the second, with two cycles and one
/// instruction in each. On each kind, an event has a counter for one in `turns` of them.
fn migrating(event: &Opened, turns: [u64; 2]) -> [u64; 3] {
    let attr = &event.attr;
    if attr.kind == EventType::SOFTWARE {
        let time = event.cpu.map_or(4000, |cpu| if cpu < 2 { 500 } else { 1500 });
        return [time, 4000, time];
    }
    let running = if attr.config >> 32 == 4 || attr.kind.0 == 4 { 1000 / turns[0] } else { 3000 / turns[1] };
    let is_cycles = attr.config as u32 == if attr.kind == EventType::HARDWARE { 0 } else { 2 };
    [if is_cycles { 2 * running } else { running }, 4000, running]
}

fn server(online: &str) -> Arc<Fake> {
    let fake = Fake::new(online);
    fake.pmu("cpu", 4, &[("format/event", "config:0-7")]);
    for (name, kind) in [("amd_umc_0", 20), ("amd_umc_1", 21)] {
        let read =
            [("events/reads", "event=0xa"), ("events/reads.scale", "0.25"), ("events/reads.unit", "MiB")];
        fake.pmu(name, kind, &read).pmu(name, kind, &[("cpumask", "0,2"), ("format/event", "config:0-7")]);
    }
    for cpu in ferf_host::cpu_list::parse(online).unwrap() {
        let (socket, cpus) = if cpu < 2 { ("0", "0-1") } else { ("1", "2-3") };
        let files = [("physical_package_id", socket), ("core_id", "0"), ("core_siblings_list", cpus)];
        files
            .iter()
            .for_each(|(name, text)| _ = fake.file(&format!("{CPU_FOLDER}/cpu{cpu}/topology/{name}"), text));
        let cache = [("level", "3"), ("shared_cpu_list", cpus)];
        cache.iter().for_each(|(name, text)| {
            _ = fake.file(&format!("{CPU_FOLDER}/cpu{cpu}/cache/index0/{name}"), text)
        });
    }
    fake.count(|event| [100 + u64::from(event.cpu.unwrap_or(0)), 10, 10]);
    fake
}

fn try_stat(fake: &Arc<Fake>, flags: &str) -> anyhow::Result<Vec<String>> {
    let host: Arc<dyn Host> = fake.clone();
    let args = Args::parse_from(["stat", "-x;"].into_iter().chain(flags.split(' ')).chain(["program"]));
    let selection = Selection::new(&host, &args)?;
    let target = args.other_target(selection.size).unwrap_or(Target::Command(7));
    let counters = Counting::open(&host, &selection.plan, &target, args.counting_options(true))?.read(None);
    let (mut layout, mut text) = (args.display.layout(), Vec::new());
    Topology::of(&*host).fill(&mut layout, &counters)?;
    let lines = selection.lines(layout.rows(&counters), Duration::from_nanos(8000));
    let printer = args.display.printer(layout.scope, String::new());
    printer.write_whole(&mut text, &lines, Period::Whole, &Default::default())?;
    Ok(String::from_utf8(text)?.lines().map(|line| line.trim_end_matches(';').into()).collect())
}

fn stat(fake: &Arc<Fake>, flags: &str) -> Vec<String> {
    try_stat(fake, flags).unwrap()
}

#[test]
fn each_kind_of_core_shows_what_ran_there() {
    let fake = hybrid(ALDER_LAKE);
    let rows = [
        "2000;;cpu_core/cycles/u;1000;100.00",
        "6000;;cpu_atom/cycles/u;3000;100.00",
        "1000;;cpu_core/instructions/u;1000;100.00",
        "3000;;cpu_atom/instructions/u;3000;100.00",
        "4000;;instructions:u;4000;100.00",
    ];
    assert_eq!(stat(&fake, "-e cycles:u,instructions:u"), rows);
    assert_eq!(stat(&fake, "-e {cycles:u,instructions:u}"), rows);
    assert_eq!(stat(&fake, "--hybrid-merge -e cycles"), ["8000;;cycles;4000;100.00"]);
    assert_eq!(stat(&fake, "-e cpu_core/cycles/"), ["2000;;cpu_core/cycles/;1000;100.00"]);
    assert_eq!(stat(&fake, "--cputype atom -e cycles"), ["6000;;cpu_atom/cycles/;3000;100.00"]);
}

#[test]
fn only_true_multiplexing_is_scaled() {
    let fake = hybrid(ALDER_LAKE);
    fake.count(|event| migrating(event, [2, 2]));
    assert_eq!(stat(&fake, "--hybrid-merge -e instructions"), ["4000;;instructions;2000;50.00"]);
    assert_eq!(stat(&fake, "--hybrid-merge --no-scale -e instructions"), ["2000;;instructions;2000;50.00"]);
    fake.count(|event| migrating(event, [1, 3]));
    assert_eq!(stat(&fake, "-e cpu_atom/instructions/"), ["3000;;cpu_atom/instructions/;1000;33.33"]);
    let crowded = stat(&fake, "-e cycles,r1,r3,r4,r5");
    assert_eq!(crowded[..2], ["2000;;cpu_core/cycles/;1000;100.00", "6000;;cpu_atom/cycles/;1000;33.33"]);
}

#[test]
fn an_unused_kind_of_core_says_so() {
    let fake = hybrid(ALDER_LAKE);
    fake.count(|event| if event.attr.config >> 32 == 4 { [9, 50, 50] } else { [0, 50, 0] });
    let unused = "<not counted>;;cpu_atom/instructions/;0;100.00;;never ran on this kind of core";
    assert_eq!(stat(&fake, "-e instructions")[1..], [unused, "9;;instructions;50;100.00"]);
    assert_eq!(stat(&fake, "-e cpu_atom/instructions/"), [unused]);
}

#[test]
fn an_old_apple_driver_gets_its_own_codes_without_guests() {
    let fake = hybrid(M1);
    fake.refuse(|event| (event.attr.kind == EventType::HARDWARE).then_some(Errno::NOENT));
    fake.refuse(|Opened { attr, .. }| {
        let is_fine = attr.kind == EventType::SOFTWARE || attr.flags.contains(AttrFlags::EXCLUDE_GUEST);
        (!is_fine).then_some(Errno::OPNOTSUPP)
    });
    let rows = ["8000;;cycles;4000;100.00", "4000;;instructions;4000;100.00"];
    assert_eq!(stat(&fake, "--hybrid-merge -e cycles,instructions"), rows);
    assert_eq!(stat(&fake, "--hybrid-merge -e LLC-loads,instructions")[1], rows[1]);
}

#[test]
fn metrics_stay_within_a_kind_of_core() {
    let fake = hybrid(ALDER_LAKE);
    let usual = stat(&fake, "--scale");
    for row in [
        "0.00;msec;task-clock;4000;100.00;0.5;CPUs  CPUs_utilized",
        "2000;;cpu_core/cycles/;1000;100.00;2.0;GHz  cycles_frequency",
        "3000;;cpu_atom/instructions/;3000;100.00;0.5;instructions  insn_per_cycle",
        "4000;;instructions;4000;100.00",
    ] {
        assert!(usual.iter().any(|line| line == row), "{row} in {usual:#?}");
    }
    let titles = "instructions  insn_per_cycle [cpu_atom];instructions  insn_per_cycle [cpu_core]";
    let only = stat(&fake, "-M insn_per_cycle --metric-only");
    assert!(titles.split(';').all(|title| only[0].contains(title)) && only[1] == "0.5;0.5", "{only:?}");
}

#[test]
fn a_group_that_does_not_fit_is_broken_up_only_if_weak() {
    let fake = server("0-3");
    fake.refuse(|event| (event.leader.is_some() && event.attr.config == 3).then_some(Errno::INVAL));
    let counts = |flags| stat(&fake, flags).iter().map(|line| line[..3].to_owned()).collect::<Vec<_>>();
    assert_eq!(counts("-e {r1,r2,r3}:W"), ["100"; 3]);
    assert_eq!(counts("-e {r1,r3,r2}"), ["100", "<no", "100"]);
}

#[test]
fn uncore_pmus_are_summed_in_their_unit() {
    let fake = server("0-3");
    assert_eq!(stat(&fake, "-e amd_umc/reads/"), ["101.00;MiB;amd_umc/reads/;40;100.00"]);
    let sockets = ["S0;2;50.00;MiB;reads;20;100.00", "S1;2;51.00;MiB;reads;20;100.00"];
    assert_eq!(stat(&fake, "-a --per-socket -e reads"), sockets);
    assert_eq!(stat(&fake, "-C 2 -A -e reads")[1], "CPU2;25.50;MiB;amd_umc_1/reads/;10;100.00");
}

#[test]
fn offline_cpus_are_left_out() {
    let fake = server("0,2-3");
    let caches = ["S0-D0-L3-ID0;1;100;;cycles;10;100.00", "S1-D0-L3-ID2;2;205;;cycles;20;100.00"];
    assert_eq!(stat(&fake, "-a --per-cache -e cycles"), caches);
    let threads = stat(&fake, "-C 2,3 -A --percore-show-thread -e cpu/event=1,percore=1/");
    assert!(threads[0].starts_with("CPU2;205;") && threads[1].starts_with("CPU3;205;"), "{threads:?}");
    assert_eq!(try_stat(&fake, "-C 1").unwrap_err().to_string(), "CPU 1 is not online; use 0,2-3");

    let fake = hybrid([("cpu_core", 4, "0-1"), ("cpu_atom", 8, "")]);
    fake.file(&format!("{CPU_FOLDER}/online"), "0-1").count(|_| [10, 40, 20]);
    assert_eq!(stat(&fake, "-e cycles"), ["20;;cycles;20;50.00"]);
}
