//! Tests of the `ferf` binary, beside both perfs.

mod container;
mod raw;
mod record;

use std::process::Command;

/// The binary under test.
fn ferf() -> Command {
    Command::new(env!("CARGO_BIN_EXE_ferf"))
}

#[test]
fn an_unknown_command_is_refused_by_name() {
    let output = ferf().arg("frobnicate").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("frobnicate"));
}
