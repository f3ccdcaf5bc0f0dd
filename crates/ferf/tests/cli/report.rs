//! `ferf report`, beside the newest perf.

use std::collections::HashMap;
use std::fs;

use ferf_testkit::{compile, scratch, stdout};
use serde_json::Value;

use crate::recording::{Recording, assert_refused, assert_same_lines};

/// Leaves out the last comment, where perf has a tip and we have notes.
pub fn body(report: &str) -> impl Iterator<Item = &str> {
    report.rsplit_once("\n\n#\n# ").map_or(report, |(body, _)| body).trim_end().lines()
}

#[test]
fn reports_are_printed_as_perf_prints_them() {
    let Some(recording) = Recording::of_calls("--call-graph dwarf -F 999 -e cpu-clock:u --sample-cpu") else {
        return;
    };
    // Outside these times, single samples in the loader would tie, and perf breaks ties by where it allocated them.
    let times: Vec<String> = stdout(&mut recording.ferf("script -F time --symbols light"))
        .lines()
        .map(|time| time.replace([' ', ':'], ""))
        .collect();
    let in_main = format!("--time {},{}", times[0], times[times.len() - 1]);
    for flags in [
        "--no-inline --percent-limit 3",
        "--percent-limit 3 -s sym -n",
        "--no-inline --percent-limit 3 -g fractal",
        "--no-inline --percent-limit 3 -g callee",
        "--no-children --no-inline --percent-limit 3",
        "--no-children --no-inline --percent-limit 3 -g folded,count",
        "--no-children --no-inline --percent-limit 3 -g graph,3,2,caller,period",
        "--no-children --no-inline --percent-limit 3 --max-stack 2 -q",
        "--no-children -g none -t, -n --show-total-period",
        "--no-children -g none --hierarchy --percent-limit 30",
        "--no-children -g none -s pid,dso,sym,srcfile",
        "--no-children -g none -s cpu,tgid",
        "--no-children -g none -s srcline --percent-limit 3",
        "--no-children -g none --dsos calls --comms calls",
        "--no-children -g none --symbols heavy --percentage relative",
    ] {
        let words = format!("report --stdio -i perf.data {in_main} {flags}");
        let (ours, perfs) = (stdout(&mut recording.ferf(&words)), stdout(&mut recording.perf(&words)));
        assert_same_lines(&words, body(&ours), body(&perfs));
    }
}

#[test]
fn groups_are_printed_as_perf_prints_them() {
    for (events, flags) in [
        ("{cpu-clock:u,page-faults:u}", ""),
        ("cpu-clock:u,page-faults:u", "--group -n"),
        ("cpu-clock:u,page-faults:u", ""),
    ] {
        let Some(recording) = Recording::of_calls(&format!("-e {events}")) else { return };
        let words = format!("report --stdio -i perf.data -s comm,dso {flags}");
        assert_same_lines(
            &words,
            body(&stdout(&mut recording.ferf(&words))),
            body(&stdout(&mut recording.perf(&words))),
        );
    }
}

/// Samples by binary and function, from `report -n -t`.
fn samples_by_function(report: &str) -> HashMap<(&str, &str), u64> {
    let mut samples = HashMap::new();
    for row in report.lines().filter(|line| line.contains('@') && !line.starts_with('#')) {
        let cells: Vec<&str> = row.split('@').map(str::trim).collect();
        let name = if cells[3].contains("] 0x") { "unnamed" } else { cells[3] };
        *samples.entry((cells[2], name)).or_default() += cells[1].parse::<u64>().unwrap();
    }
    samples
}

#[test]
fn functions_of_real_compilers_get_the_samples_that_perf_gives_them() {
    let (Some(perf), Some(_)) = (ferf_testkit::new_perf(), ferf_testkit::program("g++")) else { return };
    let recording = Recording { dir: scratch(), perf };
    fs::write(
        recording.dir.path().join("a.cc"),
        "#include <regex>\nint main() { std::regex pattern(\"a\"); }",
    )
    .unwrap();
    fs::write(
        recording.dir.path().join("b.rs"),
        "fn main() { println!(\"{:?}\", std::collections::BTreeSet::from([1])); }",
    )
    .unwrap();
    stdout(recording.perf("record -q -N -o perf.data sh -c").arg("g++ a.cc && rustc -O b.rs"));
    let words = "report --stdio -i perf.data -n -t @ -s dso,sym";
    let (ours, perfs) = (stdout(&mut recording.ferf(words)), stdout(&mut recording.perf(words)));
    let (ours, perfs) = (samples_by_function(&ours), samples_by_function(&perfs));
    let agreed: u64 =
        perfs.iter().map(|(function, samples)| ours.get(function).unwrap_or(&0).min(samples)).sum();
    let total: u64 = perfs.values().sum();
    assert_eq!(ours.values().sum::<u64>(), total);
    assert!(total > 1000 && agreed * 100 >= total * 99, "{agreed} of {total}");
}

#[test]
fn json_holds_the_rows_and_graphs_of_the_text() {
    let Some(recording) = Recording::of_calls("--call-graph dwarf -F 999 -e cpu-clock:u") else { return };
    let json: Value = serde_json::from_str(&stdout(&mut recording.ferf("report --json -s dso,sym"))).unwrap();
    let (event, text) =
        (&json["events"][0], stdout(&mut recording.ferf("report -n -t @ -s dso,sym --no-children -g none")));
    let rows = event["rows"].as_array().unwrap();
    let row = |name: &str| rows.iter().find(|row| row["symbol"]["name"] == name).unwrap();
    assert_eq!(rows.iter().map(|row| row["samples"].as_u64().unwrap()).sum::<u64>(), event["samples"]);
    assert_eq!(row("heavy")["samples"], samples_by_function(&text)[&("calls", "[.] heavy")]);
    assert_eq!(row("count_down")["symbol"]["inlined"], true);
    assert_eq!(row("middle")["call_graph"][1]["frames"][0]["name"], "middle");
    assert!(row("main")["children_percent"].as_f64().unwrap() > 90.0);
}

#[test]
fn a_rebuilt_binary_gives_no_names_and_the_report_says_why() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    compile(
        "gcc",
        recording.dir.path(),
        "calls.c",
        crate::recording::CALLS,
        &["-O1", "-no-pie", "-Dheavy=renamed"],
    )
    .unwrap();
    let report = stdout(&mut recording.ferf("report"));
    assert!(!report.contains("renamed") && !report.contains("light"), "{report}");
    let note = report.lines().find(|line| line.contains("% in calls: ")).unwrap();
    assert!(report.contains("% of the samples have no function name") && note.contains("build"), "{report}");
}

#[test]
fn lists_of_names_can_be_files_however_they_were_saved() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    fs::write(recording.dir.path().join("names"), "\u{feff}heavy \r\n\r\nlight\r\n").unwrap();
    let report = stdout(&mut recording.ferf("report -q -S file://names"));
    assert_eq!(report, stdout(&mut recording.ferf("report -q -S heavy,light")));
    assert_eq!(report.trim().lines().count(), 2);
}

#[test]
fn what_cannot_be_reported_is_refused_by_name() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    for (flags, words) in [
        ("-s parent", "'parent'"),
        ("-s symbol_from", "record with -b"),
        ("-b", "record with -b"),
        ("-g caller", "record with -g"),
        ("-g sideways", "'sideways'"),
        ("--percent-limit 200", "percentage"),
        ("--gtk", "--gtk"),
        ("--json --group", "--group"),
        ("--stats --pid 1", "--stats"),
        ("-D --pid 1", "--dump-raw-trace"),
    ] {
        assert_refused(&mut recording.ferf(&format!("report {flags}")), &[words]);
    }
}
