//! Tests of the `ferf` binary, beside both perfs.

mod annotate;
mod bpf;
mod clients;
mod compare;
mod container;
mod control;
mod corpus;
mod damage;
mod export;
mod flags;
mod guest;
mod inject;
mod itrace;
mod jit;
mod layers;
mod pmu;
mod probes;
mod pt_raw;
mod raw;
mod record;
mod recording;
mod recovery;
mod refusals;
mod registers;
mod report;
mod resctrl;
mod script;
mod site;
mod spelling;
mod stat;
mod stepping;
mod surviving_names;
mod tables;
mod trace;
mod tracepoints;
mod wall;
mod whole_stacks;

use std::process::Command;

/// The binary under test. It asks no server, and its caches are not the user's.
fn ferf() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferf"));
    let caches = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    command
        .env_remove("DEBUGINFOD_URLS")
        .env("DEBUGINFOD_CACHE_PATH", caches.join("debuginfod"))
        .envs(["XDG_DATA_HOME", "XDG_DATA_DIRS"].map(|name| (name, caches.join("data"))))
        .env("PERF_BUILDID_DIR", caches.join("build-ids"));
    command
}

#[test]
fn an_unknown_command_is_refused_by_name() {
    let output = ferf().arg("frobnicate").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("frobnicate"));
}
