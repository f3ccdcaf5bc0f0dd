//! `ferf latency` on a program whose calls are known.

use serde_json::Value;

use super::{CALLS, build, probes_of, site};
use crate::site::Site;

fn timed(site: &Site, words: &str) -> Value {
    serde_json::from_str(&site.run(&format!("$FERF latency --json {words}"))).unwrap()
}

fn counts(result: &Value) -> [u64; 2] {
    ["count", "unmatched"].map(|key| result[key].as_u64().unwrap())
}

#[test]
fn recursion_threads_jumps_and_exceptions_are_told_apart() {
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "g++", "calls.cc", CALLS, "-g -O2") else { return };
    for (function, expected) in [("descend", [1001, 0]), ("jumpy", [5, 5]), ("shop::Till::ring", [7, 2])] {
        assert_eq!(counts(&timed(&site, &format!("calls:{function} ./calls"))), expected, "{function}");
    }
    // The function that it jumps to is also called directly.
    let tail = timed(&site, "calls:tail -a ./calls");
    assert!(counts(&tail) == [1, 0] && tail["min_ns"].as_u64() >= Some(20_000_000), "{tail}");
    assert!(tail["added_to_duration_ns"].as_u64() > Some(0) && probes_of(&site) == 0);
}

#[test]
fn c_may_have_a_return_probe_and_losses_are_counted() {
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "gcc", "calls.c", CALLS, "-O2") else { return };
    let outward = timed(&site, "calls:outward ./calls");
    assert!(outward["method"] == "return probe" && counts(&outward) == [1, 0], "{outward}");
    assert!(outward["median_ns"].as_u64() >= Some(3_000_000));
    let busy = timed(&site, "-m 1 calls:busy ./calls busy");
    let ([count, unmatched], lost) = (counts(&busy), busy["lost_events"].as_u64().unwrap());
    assert!(count + unmatched <= 20_000 && count + unmatched + lost >= 20_000, "{busy}");
    assert!(site.run("$FERF latency calls:nap ./calls").starts_with("calls:nap: 2 calls\n  min "));
}
