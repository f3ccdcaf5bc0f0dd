//! `ferf pmu` where no hardware counts. The guest's tests have counters.

use std::fs;
use std::path::Path;

use ferf_testkit::{scratch, skip};
use serde_json::Value;

use crate::ferf;

fn refusal(sysfs: &Path, words: &str) -> String {
    let output = ferf()
        .current_dir(sysfs)
        .env("SYSFS_PATH", sysfs)
        .env("PERF_CPUID", "Made-1-1")
        .args(words.split(' '))
        .output()
        .unwrap();
    assert!(!output.status.success(), "{words}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn what_cannot_be_studied_is_refused_with_the_cause() {
    let sysfs = scratch();
    let says = |words: &str, cause: &str| {
        let message = refusal(sysfs.path(), words);
        assert!(message.contains(cause), "{words}: {message}");
    };
    says("pmu discover", "no hardware PMU");
    says("pmu verify", "no hardware PMU");
    says("pmu verify no-such-event", "no-such-event");

    let pmu = sysfs.path().join("bus/event_source/devices/cpu");
    fs::create_dir_all(pmu.join("format")).unwrap();
    fs::write(pmu.join("type"), "4").unwrap();
    fs::write(pmu.join("format/event"), "config:0-7").unwrap();
    says("pmu discover --pmu gpu", "use one of cpu");
    says("pmu discover --codes 9-1", "rising range");
    says("pmu discover --codes 0-100", "at most 0xff");
    fs::write(sysfs.path().join("mapfile.csv"), "theirs").unwrap();
    says("pmu discover -o .", "holds other event tables");
}

#[test]
fn a_clock_is_disturbed_and_found_not_to_repeat() {
    let output = ferf().args(["pmu", "verify", "--json", "task-clock"]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    if message.contains("cannot open") {
        return skip(&message);
    }
    assert!(output.status.success(), "{message}");
    let result = &serde_json::from_slice::<Value>(&output.stdout).unwrap()[0];
    assert!(
        result["repeatable"] == false && result["exact"].is_null() && result["skid"].is_null(),
        "{result}"
    );
    for condition in ["page_faults", "signals"] {
        let trial =
            result["trials"].as_array().unwrap().iter().find(|it| it["condition"] == condition).unwrap();
        assert!(trial["occurrences"].as_u64().unwrap() > 0, "{trial}");
    }
}
