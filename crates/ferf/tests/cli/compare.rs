//! `ferf compare`, on commands whose difference is known.

use std::fs;
use std::path::Path;

use ferf_testkit::{scratch, skip};
use serde_json::Value;

use crate::ferf;

/// The output or the message; `None` where events are forbidden.
fn compare(folder: &Path, words: &[&str]) -> Option<Result<String, String>> {
    let output = ferf().current_dir(folder).arg("compare").args(words).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if err.contains("cannot open page-faults") {
        skip(&err);
        return None;
    }
    Some(if output.status.success() { Ok(out) } else { Err(err) })
}

#[test]
fn runs_take_turns_after_the_warm_up() {
    let folder = scratch();
    let words = ["-w1", "-r4", "printf a >>log; echo noise", "printf b >>log"];
    let Some(text) = compare(folder.path(), &words).map(Result::unwrap) else { return };
    assert_eq!(fs::read_to_string(folder.path().join("log")).unwrap(), "ababbaabba");
    assert!(text.contains("4 runs each, through /bin/sh") && !text.contains("\nnoise"), "{text}");
    for name in ["elapsed", "peak memory", "page-faults"] {
        assert!(text.lines().any(|line| line.starts_with(name) && line.contains('±')), "{text}");
    }
}

#[test]
fn a_larger_buffer_shows_as_memory() {
    let fill = |size| format!("dd if=/dev/zero of=/dev/null count=1 bs={size}M");
    let words = ["--json", "-r4", &fill(16), &fill(48)];
    let Some(text) = compare(Path::new("/"), &words).map(Result::unwrap) else { return };
    let result: Value = serde_json::from_str(&text).unwrap();
    let memory =
        result["measures"].as_array().unwrap().iter().find(|it| it["name"] == "peak memory").unwrap();
    let mebibytes = memory["difference"].as_f64().unwrap() / 1_048_576.0;
    assert!((30.0..34.0).contains(&mebibytes) && memory["verdict"] == "higher", "{memory}");
    assert!(result["shell"] == false && memory["a"]["values"].as_array().unwrap().len() == 4);
}

#[test]
fn what_goes_wrong_is_named() {
    for (words, cause) in [
        (&["true", "false"][..], "command B, 'false', failed with exit status: 1"),
        (&["kill -9 $$", "true"], "command A, 'kill -9 $$', failed with signal: 9"),
        (&["true", "no-such-program x"], "command B, 'no-such-program x', did not start"),
        (&["--show-output", "true", "echo my cause; exit 3"], "my cause\n"),
        (&[" ", "true"], "command A is empty"),
        (&["-r1", "true", "true"], "--runs"),
        (&["--confidence=nan", "true", "true"], "--confidence"),
        (&["-e", "no-such-event", "true", "true"], "no-such-event"),
    ] {
        let Some(message) = compare(Path::new("/"), words).map(Result::unwrap_err) else { return };
        assert!(message.contains(cause), "{words:?}: {message}");
    }
}
