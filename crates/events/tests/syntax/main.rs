//! Event syntax, beside the newest perf on the same described PMUs.

mod metrics;
mod vendors;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use ferf_abi::AttrFlags;
use ferf_events::{Error, Plan};
use ferf_host::fake::Fake;

type Machine<'a> = &'a [(&'a str, u32, &'a [(&'a str, &'a str)])];

const CORE: &[(&str, &str)] = &[
    ("format/event", "config:0-7,32-35"),
    ("format/umask", "config:8-15"),
    ("format/edge", "config:18"),
    ("format/cmask", "config:24-31"),
    ("format/ldlat", "config1:0-15"),
    ("events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
    ("events/wants", "event=0x11,umask=?"),
];
const UNCORE: &[(&str, &str)] =
    &[("format/event", "config:0-7"), ("events/cas_read", "event=4"), ("cpumask", "0")];
const SERVER: Machine = &[("cpu", 4, CORE), ("uncore_xyz_0", 20, UNCORE), ("uncore_xyz_1", 21, UNCORE)];
const HYBRID: Machine = &[
    ("cpu_core", 4, &[("cpus", "0"), ("format/event", "config:0-7")]),
    ("cpu_atom", 10, &[("cpus", "1"), ("format/event", "config:0-7")]),
];

fn described(machine: Machine) -> Arc<Fake> {
    let fake = Fake::new("0-1");
    for (name, kind, files) in machine {
        fake.pmu(name, *kind, files);
    }
    fake
}

fn plan(machine: Machine, text: &str) -> Result<Plan, Error> {
    Plan::resolve(&*described(machine), &ferf_events::parse(text)?)
}

const FLAGS: [(&str, AttrFlags); 7] = [
    ("exclude_user", AttrFlags::EXCLUDE_USER),
    ("exclude_kernel", AttrFlags::EXCLUDE_KERNEL),
    ("exclude_hv", AttrFlags::EXCLUDE_HV),
    ("exclude_idle", AttrFlags::EXCLUDE_IDLE),
    ("exclude_host", AttrFlags::EXCLUDE_HOST),
    ("pinned", AttrFlags::PINNED),
    ("exclusive", AttrFlags::EXCLUSIVE),
];

/// The type, config, config1 and precision, and the names of the flags.
type Encoding = ([u64; 4], Vec<&'static str>);

fn ours(machine: Machine, text: &str) -> BTreeSet<Encoding> {
    let plan = plan(machine, text).unwrap();
    let encodings = plan.events().map(|event| &event.attr).map(|attr| {
        let flags = FLAGS.iter().filter(|(_, flag)| attr.flags.contains(*flag)).map(|(name, _)| *name);
        ([attr.kind.0.into(), attr.config, attr.config1, attr.precise_ip.into()], flags.collect())
    });
    encodings.collect()
}

/// Every attr that perf tries to open, its probes and fallbacks included.
fn logged_attrs(machine: Machine, cpu_id: &str, text: &str) -> Option<Vec<String>> {
    let (perf, sysfs) = (ferf_testkit::new_perf()?, ferf_testkit::scratch());
    let write = |path: String, content: &str| {
        let path = sysfs.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    };
    write("devices/system/cpu/online".into(), "0-1");
    for (name, kind, files) in machine.iter().chain(&[("software", 1, &[][..])]) {
        for (file, content) in files.iter().chain(&[("type", &*kind.to_string())]) {
            write(format!("bus/event_source/devices/{name}/{file}"), content);
        }
    }
    let mut command = Command::new(perf);
    command.env("SYSFS_PATH", sysfs.path()).env("PERF_CPUID", cpu_id);
    let log = command.args(["stat", "-vv", "-e", text, "true"]).output().unwrap().stderr;
    let log = String::from_utf8_lossy(&log);
    Some(
        log.split("perf_event_attr:")
            .skip(1)
            .map(|block| block.split("-----").next().unwrap().into())
            .collect(),
    )
}

fn logged_value(block: &str, key: &str) -> Option<u64> {
    let rest = block.lines().find_map(|line| line.split_once(&format!(" {key} ")))?.1;
    let word = rest.split_whitespace().find(|word| *word != "}")?;
    word.strip_prefix("0x").map_or_else(|| word.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

fn perfs(machine: Machine, text: &str) -> Option<BTreeSet<Encoding>> {
    let encodings = logged_attrs(machine, "None-0-0-0", text)?.into_iter().map(|block| {
        let value = |key| logged_value(&block, key);
        let flags = FLAGS.iter().map(|(name, _)| *name).filter(|name| value(name).is_some());
        (["type", "config", "config1", "precise_ip"].map(|key| value(key).unwrap_or(0)), flags.collect())
    });
    Some(encodings.collect())
}

#[test]
fn events_encode_as_in_perf() {
    let server = [
        "cycles,instructions,cache-references,cache-misses,branches,branch-misses,bus-cycles,ref-cycles",
        "stalled-cycles-frontend,idle-cycles-backend,cpu-cycles:u,branch-instructions:kpp",
        "cpu-clock,task-clock,faults,cs,migrations,minor-faults,major-faults,emulation-faults,cgroup-switches",
        "L1-dcache-load-misses,L1-icache-loads,LLC-stores,dTLB-prefetch-misses,iTLB-load-misses,branch-loads",
        "l1d-write-miss,node-loads,branch-load-misses,LLC-misses",
        "r1a8,rc0:u,cpu/r1b8/,cpu/config=0x123,config1=7/",
        "cpu/event=0x1c4,umask=2,edge,cmask=255/uk,cpu/event=3,name='a,b'/h",
        "mem-loads,cpu/mem-loads,ldlat=31/pp,cpu/wants,umask=5/",
        "cs:I,faults:G,migrations:D,minor-faults:e,software/config=6/",
        "{cs,faults:k}:u,named{migrations,minor-faults}",
        "uncore_xyz/event=2/,cas_read,uncore_xyz_1/event=9/",
    ];
    // perf logs a probe in the middle of the first attr, so that one is asked for twice.
    let hybrid = "cpu_core/r3c/,cpu_core/r3c/,cpu_atom/event=5/u";
    let cases = server.map(|text| (SERVER, text)).into_iter().chain([(HYBRID, hybrid)]);
    for (machine, text) in cases {
        let Some(perfs) = perfs(machine, text) else { return };
        let ours = ours(machine, text);
        assert!(ours.is_subset(&perfs), "{text}: only we ask for {:x?}\n{perfs:x?}", ours.difference(&perfs));
        assert!(ours.len() > 1, "{text}");
    }
}

/// perf merges the bits of the two, so that it turns 30 into 31.
#[test]
fn a_term_replaces_that_of_its_alias() {
    for text in ["cpu/mem-loads,ldlat=30/", "cpu/ldlat=30,mem-loads/", "mem-loads/ldlat=30/"] {
        assert_eq!(ours(SERVER, text), [([4, 0x1cd, 30, 0], vec![])].into());
    }
}

#[test]
fn a_hardware_group_is_planned_for_each_kind_of_core() {
    let plan = plan(HYBRID, "{cpu-clock,cycles:u,L1-dcache-load-misses},faults").unwrap();
    let groups = plan.groups.iter().map(|group| {
        let events = group.events.iter().map(|event| format!("{}={:x}", event.name, event.attr.config));
        (events.collect::<Vec<_>>().join(" "), group.covers(0), group.covers(1))
    });
    let expected = [
        ("cpu-clock=0 cpu_core/cycles/u=400000000 cpu_core/L1-dcache-load-misses/=400010000", true, false),
        ("cpu-clock=0 cpu_atom/cycles/u=a00000000 cpu_atom/L1-dcache-load-misses/=a00010000", false, true),
        ("faults=2", true, true),
    ];
    assert_eq!(
        groups.collect::<Vec<_>>(),
        expected.map(|(names, first, second)| (names.into(), first, second))
    );
}

#[test]
fn bad_events_are_refused_with_their_fault() {
    let cases = [
        ("", "name is missing"),
        ("cs,,faults", "name is missing"),
        ("{}", "name is missing"),
        ("{cs,faults", "closing }"),
        ("cs}", "closes no group"),
        ("{cs,{faults}}", "nested"),
        ("cpu/event=1", "closing /"),
        ("cycles:x", "modifier 'x'"),
        ("cycles:pppp", "ppp"),
        ("sched:sched_switch", "tracefs is not mounted"),
        ("mem:0x1000/8:wx", "r, w, rw or x"),
        ("mem:main", "mem:ADDRESS"),
        ("inst_retired.every", "vendor event tables"),
        ("iTLB-stores", "did you mean dTLB-stores"),
        ("nopmu/event=1/", "its PMUs are cpu, software"),
        ("cpu/evnt=1/", "its terms are cmask, edge, event"),
        ("cpu/umask=256/", "at most 0xff"),
        ("cpu/event=0x10000000000000000/", "64 bits"),
        ("cpu/wants/", "'umask' needs a number"),
        ("cs/period=0/", "cannot be 0"),
        ("cs/\x1b/", "\\x1b"),
    ];
    for (text, fault) in cases {
        let message = plan(SERVER, text).unwrap_err().to_string();
        assert!(message.contains(fault), "{text}: {message}");
    }
}
