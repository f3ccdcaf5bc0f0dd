//! `annotate`, beside the faster perf, on a recording of CPython that perf made.

use std::ffi::OsString;

use anyhow::Context;

use crate::analysis::{Recording, faster_perf, record};
use crate::measure;
use crate::setup::Setup;

const RECORDING: Recording = Recording {
    name: "CPython",
    file: "python-flat.data",
    flags: &["--all-user", "-F", "10000"],
    workload: |setup| setup.python(5),
    jobs: &[
        ("a large function, compressed DWARF", &["_PyEval_EvalFrameDefault"]),
        ("a large function, no source", &["--no-source", "_PyEval_EvalFrameDefault"]),
        ("all functions over 0.5%", &["--percent-limit", "0.5"]),
    ],
};

/// Debian's other build of it, whose debug information is not compressed, as in most builds of one's own.
const UNCOMPRESSED: Recording = Recording {
    file: "python-debug.data",
    workload: |setup| Ok([&["/usr/bin/python3-dbg".into()], &setup.python(5)?[1..]].concat()),
    jobs: &[("a large function, uncompressed DWARF", &["_PyEval_EvalFrameDefault"])],
    ..RECORDING
};

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    let jobs =
        [&UNCOMPRESSED, &RECORDING].into_iter().flat_map(|it| it.jobs.iter().map(move |job| (it, job)));
    for (recording, (job, flags)) in jobs.filter(|(_, (job, _))| format!("annotate: {job}").contains(only)) {
        let words = ["annotate", "--stdio"].iter().chain(*flags).map(OsString::from);
        let arguments: Vec<_> = words.chain(["-i".into(), record(setup, recording)?.into()]).collect();
        let ours =
            measure::median(setup.command(&setup.ferf)?.args(&arguments))?.context("ferf ran out of time")?;
        let (perf, theirs) = faster_perf(setup, &arguments)?;
        rows.push(format!("| {job} | {theirs} ({perf}) | {ours} | {:.1}x |", theirs.seconds / ours.seconds));
    }
    if !rows.is_empty() {
        println!(
            "| `annotate` of CPython | The faster perf | ferf | Speed |\n| --- | --- | --- | --- |\n{}\n",
            rows.join("\n")
        );
    }
    Ok(())
}
