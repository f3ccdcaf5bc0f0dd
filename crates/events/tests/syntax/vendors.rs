//! The tables in the newest perf's source: names beside that perf, and every metric.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use ferf_events::Plan;
use ferf_host::fake::Fake;
use ferf_tables::{Metrics, Tables, import, store};
use serde_json::Value;

use crate::{Machine, described, logged_attrs, logged_value};

const INTEL: [(&str, &str); 18] = [
    ("format/event", "config:0-7"),
    ("format/umask", "config:8-15"),
    ("format/edge", "config:18"),
    ("format/any", "config:21"),
    ("format/inv", "config:23"),
    ("format/cmask", "config:24-31"),
    ("format/offcore_rsp", "config1:0-63"),
    ("format/ldlat", "config1:0-15"),
    ("format/frontend", "config1:0-23"),
    ("events/slots", "event=0x00,umask=0x4"),
    ("events/topdown-retiring", "event=0x00,umask=0x80"),
    ("events/topdown-bad-spec", "event=0x00,umask=0x81"),
    ("events/topdown-fe-bound", "event=0x00,umask=0x82"),
    ("events/topdown-be-bound", "event=0x00,umask=0x83"),
    ("events/topdown-heavy-ops", "event=0x00,umask=0x84"),
    ("events/topdown-br-mispredict", "event=0x00,umask=0x85"),
    ("events/topdown-fetch-lat", "event=0x00,umask=0x86"),
    ("events/topdown-mem-bound", "event=0x00,umask=0x87"),
];

/// The entries of a folder and those below it, read without ferf.
fn entries(folder: &Path) -> Vec<Value> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| match path.extension() {
        _ if path.is_dir() => entries(&path),
        Some(end) if end == "json" => serde_json::from_slice(&fs::read(&path).unwrap()).unwrap_or_default(),
        _ => Vec::new(),
    };
    paths.flat_map(read).collect()
}

fn host(machine: Machine, cpu_id: &str) -> Arc<Fake> {
    let [vendor, family, model, stepping] = cpu_id.split('-').collect::<Vec<_>>()[..] else {
        panic!("{cpu_id}")
    };
    let (model, fake) = (u8::from_str_radix(model, 16).unwrap(), described(machine));
    let cpuinfo =
        format!("vendor_id: {vendor}\ncpu family: {family}\nmodel: {model}\nstepping: {stepping}\n");
    fake.file("/proc/cpuinfo", &cpuinfo);
    fake
}

/// `config2` numbers the events, so that each is compared with its own.
fn compare_events(machine: Machine, cpu_id: &str, source: &Path, installed: &Path) {
    let is_core =
        |entry: &&Value| [None, Some("cpu_core"), Some("cpu_atom")].contains(&entry["Unit"].as_str());
    let entries = entries(source);
    let names: BTreeSet<_> =
        entries.iter().filter(is_core).filter_map(|entry| entry["EventName"].as_str()).collect();
    let texts: Vec<_> =
        names.iter().zip(1..).map(|(name, number)| format!("{name}/config2={number}/")).collect();
    assert!(texts.len() > 250, "{cpu_id}");
    // perf logs a probe in the middle of the first attr, so that one is asked for twice.
    let (text, host) = (format!("{},{}", texts[0], texts.join(",")), host(machine, cpu_id));
    let Some(logged) = logged_attrs(machine, cpu_id, &text) else { return };
    let encoding = |block: &String| {
        ["config2", "type", "config", "config1"].map(|key| logged_value(block, key).unwrap_or(0))
    };
    let perfs: BTreeSet<_> = logged.iter().map(encoding).filter(|[number, ..]| *number != 0).collect();
    let tables = Tables::in_folders(&*host, vec![installed.into()]);
    let plan = Plan::resolve_with(&*host, &tables, &ferf_events::parse(&text).unwrap()).unwrap();
    let ours = plan
        .events()
        .map(|event| &event.attr)
        .map(|it| [it.config2, it.kind.0.into(), it.config, it.config1]);
    let ours: BTreeSet<_> = ours.collect();
    let differences =
        ours.symmetric_difference(&perfs).map(|it| (&texts[it[0] as usize - 1], ours.contains(it), it));
    assert!(ours == perfs, "{cpu_id}: {:x?}", differences.take(20).collect::<Vec<_>>());
}

fn plan_metrics(machine: Machine, cpu_id: &str, installed: &Path) {
    let host = host(machine, cpu_id);
    let tables = || Tables::in_folders(&*host, vec![installed.into()]);
    let metrics = Metrics::new(tables()).select("all").unwrap();
    let first_level = metrics
        .iter()
        .filter(|it| it.groups.iter().any(|group| ["TopdownL1", "PipelineL1"].contains(&&**group)));
    assert!(first_level.clone().count() >= 4, "{cpu_id}");
    assert_eq!(first_level.filter_map(|it| it.obstacle.as_ref()).next(), None, "{cpu_id}");
    let texts: BTreeSet<_> = metrics.iter().flat_map(|metric| metric.events()).collect();
    let tables = tables();
    for text in texts.iter().filter(|text| !text.ends_with("_time")) {
        Plan::resolve_with(&*host, &tables, &ferf_events::parse(text).unwrap()).unwrap();
    }
}

#[test]
fn core_events_encode_as_in_perf_and_their_metrics_can_be_planned() {
    let (Some(source), installed) = (ferf_testkit::perf_tables(), ferf_testkit::scratch()) else { return };
    let (source, installed) = (source.join("arch/x86"), installed.path());
    import::from_folder(&source).unwrap().install(&store::path(installed, "x86")).unwrap();
    let (plain, amd) = (&INTEL[..9], [&[("format/event", "config:0-7,32-35")], &INTEL[1..6]].concat());
    let (big, small) = ([&INTEL[..], &[("cpus", "0")]].concat(), [plain, &[("cpus", "1")]].concat());
    let cpus: [(_, _, Machine); 4] = [
        ("skylakex", "GenuineIntel-6-55-4", &[("cpu", 4, plain)]),
        ("sapphirerapids", "GenuineIntel-6-8F-8", &[("cpu", 4, &INTEL)]),
        ("alderlake", "GenuineIntel-6-97-2", &[("cpu_core", 4, &big), ("cpu_atom", 10, &small)]),
        ("amdzen4", "AuthenticAMD-25-11-1", &[("cpu", 4, &amd)]),
    ];
    for (folder, cpu_id, machine) in cpus {
        compare_events(machine, cpu_id, &source.join(folder), installed);
        plan_metrics(machine, cpu_id, installed);
    }
}

/// An import parses each formula and threshold, and fails on one that it cannot.
#[test]
fn every_metric_of_x86_and_arm64_parses() {
    let Some(source) = ferf_testkit::perf_tables() else { return };
    for folder in ["arch/x86", "arch/arm64"].map(|arch| source.join(arch)) {
        let below =
            fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
        let written =
            below.flat_map(|path| entries(&path)).filter(|entry| entry["MetricExpr"].is_string()).count();
        let collection = import::from_folder(&folder).unwrap();
        assert!(written > 500 && collection.counts()[2] >= written, "{written} {:?}", collection.counts());
        assert_eq!(collection.omissions, []);
    }
}
