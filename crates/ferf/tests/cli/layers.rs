//! The arrows between crates that ARCHITECTURE.md draws.

use std::process::Command;

const MAY_USE: &[(&str, &[&str])] = &[
    ("abi", &[]),
    ("kernel-types", &["abi"]),
    ("http", &[]),
    ("disasm", &[]),
    ("intel-pt", &["disasm"]),
    ("debuginfod", &["http"]),
    ("binaries", &[]),
    ("unwind", &["binaries", "disasm"]),
    ("perfdata", &["abi", "kernel-types"]),
    ("host", &["abi"]),
    ("tables", &["abi", "host"]),
    ("events", &["abi", "host", "tables", "kernel-types"]),
    ("counts", &["abi"]),
    ("syscalls", &["abi"]),
    ("resctrl", &["abi", "host"]),
    ("capture", &["abi", "counts", "host", "events", "kernel-types", "syscalls"]),
    ("stepper", &["abi", "host", "events", "capture", "disasm", "intel-pt"]),
    ("probes", &["abi", "binaries", "disasm", "host", "unwind"]),
    ("calibrate", &["abi", "host", "events"]),
    ("analysis", &["abi", "kernel-types", "binaries", "disasm", "intel-pt", "unwind"]),
    (
        "views",
        &[
            "abi",
            "counts",
            "tables",
            "kernel-types",
            "binaries",
            "disasm",
            "intel-pt",
            "perfdata",
            "resctrl",
            "syscalls",
            "analysis",
        ],
    ),
];

#[test]
fn crates_use_only_those_below_them() {
    let metadata = ferf_testkit::stdout(Command::new(env!("CARGO")).args([
        "metadata",
        "--no-deps",
        "--format-version=1",
    ]));
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let short_name =
        |item: &serde_json::Value| Some(item["name"].as_str()?.strip_prefix("ferf-")?.to_owned());
    for package in metadata["packages"].as_array().unwrap() {
        let Some(name) = short_name(package).filter(|name| !["testkit", "bench"].contains(&name.as_str()))
        else {
            continue;
        };
        let (_, allowed) =
            MAY_USE.iter().find(|(known, _)| *known == name).unwrap_or_else(|| panic!("{name} has no layer"));
        for used in package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|used| used["kind"] != "dev")
            .filter_map(short_name)
        {
            assert!(allowed.contains(&used.as_str()), "{name} uses {used}");
        }
    }
}
