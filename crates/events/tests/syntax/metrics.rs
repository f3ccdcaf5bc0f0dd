//! Metrics and named events, on described machines.

use std::fs;

use ferf_events::Plan;
use ferf_host::fake::Fake;
use ferf_tables::{Error, Metric, Metrics, Tables, import, store};
use ferf_testkit::{TempDir, scratch};
use serde_json::{Value, json};

use crate::{HYBRID, SERVER, described, plan};

fn install(entries: Value) -> TempDir {
    let folder = scratch();
    fs::write(folder.path().join("mapfile.csv"), ".*,v1,t.json,core").unwrap();
    fs::write(folder.path().join("t.json"), entries.to_string()).unwrap();
    import::from_folder(folder.path()).unwrap().install(&store::path(folder.path(), "t")).unwrap();
    folder
}

/// The first of several metrics, which are named `m0`, `m1` and so on.
fn first(formulas: &[impl AsRef<str>]) -> Result<Metric, Error> {
    let entry = |(formula, n): (_, u32)| json!({"MetricName": format!("m{n}"), "MetricExpr": formula});
    let (folder, host) =
        (install(formulas.iter().map(AsRef::as_ref).zip(0..).map(entry).collect()), described(SERVER));
    Ok(Metrics::new(Tables::in_folders(&*host, vec![folder.path().into()])).select("M0")?.remove(0))
}

fn counts<'a>(pairs: &'a [(&str, f64)]) -> impl Fn(&str) -> Option<f64> + 'a {
    move |text| pairs.iter().find(|(name, _)| *name == text).map(|(_, count)| *count)
}

#[test]
fn formulas_compute_what_they_say() {
    let count =
        counts(&[("cycles", 8.0), ("cs", 0.0), ("duration_time", 2e9), ("cpu/mem-loads,cmask=1/k", 3.0)]);
    for (formula, value) in [
        ("20 - cycles - 2 * -3 % 4", Some(14.0)),
        ("cycles / 2 / duration_time + .5e1", Some(7.0)),
        ("1 if cycles < 3 else 2 if cycles > 3 & 1 ^ 0 else 3", Some(2.0)),
        (r"min(cycles, max(cpu@mem\-loads\,cmask\=1@k, 1))", Some(3.0)),
        ("d_ratio(cycles, cs)", Some(0.0)),
        ("source_count(cas_read) * #num_cpus_online", Some(4.0)),
        ("absent if has_event(absent) else cycles", Some(8.0)),
        ("cycles / cs", None),
        ("max(instructions, 1)", None),
        ("1 if instructions > 0 else 2", None),
    ] {
        assert_eq!(first(&[formula]).unwrap().evaluate(&count), value, "{formula}");
    }
    let nested =
        first(&["m1 / cycles + cas_read", "instructions + (branches if #smt_on else cycles)"]).unwrap();
    assert_eq!(nested.events(), ["{instructions,cycles}:W", "cas_read"]);
}

#[test]
fn metrics_that_cannot_be_computed_say_why() {
    let cause = |formulas: &[&str]| first(formulas).unwrap_err().cause;
    assert!(cause(&["absent"]).contains("no event absent"));
    assert!(cause(&["#slots"]).contains("#slots is not known"));
    assert!(cause(&["m1", "m0"]).contains("needs itself"));
    let doubling =
        |length| (1..length).map(|n| format!("m{n} + m{n}")).chain(["cs".into()]).collect::<Vec<_>>();
    assert_eq!(first(&doubling(61)).unwrap().evaluate(&|_| Some(1.0)), Some(2f64.powi(60)));
    assert!(first(&doubling(500)).unwrap_err().cause.contains("nested more than"));
}

fn built_in(host: &Fake, list: &str) -> Vec<Metric> {
    Metrics::new(Tables::in_folders(host, Vec::new())).select(list).unwrap()
}

#[test]
fn each_kind_of_core_gets_its_own_metric() {
    let metrics = built_in(&described(HYBRID), "insn_per_cycle,CPUs_utilized");
    assert_eq!(
        Vec::from_iter(metrics.iter().map(|it| it.pmu.as_deref())),
        [Some("cpu_core"), Some("cpu_atom"), None]
    );
    assert_eq!(metrics[1].events(), ["{cpu_atom/instructions/,cpu_atom/cpu-cycles/}:W"]);
    let count = counts(&[("cpu_atom/instructions/", 1.0), ("cpu_atom/cpu-cycles/", 4.0)]);
    assert_eq!((metrics[1].evaluate(&count), metrics[1].exceeds_threshold(&count)), (Some(0.25), Some(true)));
}

#[test]
fn top_down_splits_the_slots_on_intel_and_arm() {
    let intel = [
        ("slots", 99.0),
        ("topdown-retiring", 40.0),
        ("topdown-bad-spec", 10.0),
        ("topdown-fe-bound", 20.0),
        ("topdown-be-bound", 30.0),
    ];
    let arm = [
        ("cpu_cycles", 25.0),
        ("stall_slot", 50.0),
        ("stall_slot_frontend", 20.0),
        ("stall_slot_backend", 30.0),
        ("op_spec", 5.0),
        ("op_retired", 4.0),
    ];
    for (pmu, readings, opening) in
        [("cpu", &intel[..], "{slots,topdown-"), ("armv8_pmuv3_0", &arm, "{cpu_cycles,")]
    {
        let host = Fake::new("0");
        host.pmu(pmu, 8, &[("cpus", "0"), ("caps/slots", "0x00000004")]);
        readings.iter().for_each(|(name, _)| _ = host.pmu(pmu, 8, &[(&format!("events/{name}"), "event=1")]));
        let metrics = built_in(&host, "TopdownL1");
        let shares = metrics.iter().map(|metric| metric.evaluate(&counts(readings)).unwrap());
        assert_eq!(shares.collect::<Vec<_>>(), [0.4, 0.1, 0.2, 0.3], "{pmu}");
        assert!(metrics[0].events()[0].starts_with(opening), "{:?}", metrics[0].events());
    }
}

#[test]
fn an_uncore_event_opens_on_its_family_with_its_scale() {
    let folder =
        install(json!([{"EventName": "bytes", "EventCode": "7", "Unit": "XYZ", "ScaleUnit": "6.4e-5MB"}]));
    let host = described(SERVER);
    host.pmu("uncore_xyz_0", 20, &[("events/cas_read.scale", "0.5"), ("events/cas_read.unit", "MiB")]);
    let tables = Tables::in_folders(&*host, vec![folder.path().into()]);
    let plan =
        Plan::resolve_with(&*host, &tables, &ferf_events::parse("bytes,uncore_xyz_0/cas_read/").unwrap())
            .unwrap();
    let events: Vec<_> =
        plan.events().map(|it| (it.attr.kind.0, it.attr.config, it.scale.unwrap(), &*it.unit)).collect();
    assert_eq!(events, [(20, 7, 6.4e-5, "MB"), (21, 7, 6.4e-5, "MB"), (20, 4, 0.5, "MiB")]);
}

#[test]
fn apples_most_restricted_event_goes_first_when_it_must() {
    let codes = |text| {
        let plan =
            plan(&[("apple_firestorm_pmu", 9, &[("cpus", "0-1"), ("format/event", "config:0-7")])], text);
        plan.unwrap().events().map(|event| event.attr.config).collect::<Vec<_>>()
    };
    assert_eq!(codes("{r10,inst_branch_taken,r96}"), [0x10, 0x90, 0x96]);
    assert_eq!(
        codes("{r10,r11,r12,r13,r14,inst_branch_taken,r96}"),
        [0x96, 0x90, 0x10, 0x11, 0x12, 0x13, 0x14]
    );
}
