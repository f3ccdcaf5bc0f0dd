//! `script` and `report` on Intel PT recordings, beside the faster perf.
//!
//! Stepping is slow, so one call of a function is stepped, and its trace is repeated with later times.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, ensure};
use ferf_abi::auxtrace::AuxTrace;
use ferf_abi::{Chunk, Record, RecordType, Source};
use ferf_intel_pt::{Packet, Parser};
use ferf_perfdata::{Output, Reader, Writer};

use crate::analysis::faster_perf;
use crate::measure;
use crate::setup::Setup;

/// The ticks after which the stepper's crystal clock has the same low bits, so that only TSCs need changing.
const CRYSTAL_CYCLE: u64 = 40 << 16;
/// Each job, and the repeats that keep perf busy for a few seconds.
const JOBS: [(&str, u64); 3] =
    [("script --itrace=b", 150), ("script --call-trace", 800), ("report --stdio", 800)];

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for (shape, function) in [("branchy", "branchy"), ("loop-heavy", "loops")] {
        for (job, repeats) in JOBS.iter().filter(|(job, _)| format!("itrace: {job}, {shape}").contains(only))
        {
            let file = format!("{function}-{repeats}.data");
            repeat(&step(setup, function)?, &setup.dir.join(&file), *repeats)?;
            let errors =
                setup.command(&setup.perfs[0])?.args(["script", "--itrace=e", "-i", &file]).output()?;
            ensure!(errors.status.success() && errors.stdout.is_empty(), "perf finds errors in {file}");
            let arguments: Vec<_> = job.split(' ').chain(["-i", &file]).map(OsString::from).collect();
            let ours = measure::median(setup.command(&setup.ferf)?.args(&arguments))?
                .context("ferf ran out of time")?;
            let (perf, theirs) = faster_perf(setup, &arguments)?;
            let speed = theirs.seconds / ours.seconds;
            rows.push(format!("| `{job}`, {shape} | {theirs} ({perf}) | {ours} | {speed:.1}x |"));
        }
    }
    if !rows.is_empty() {
        println!(
            "| Intel PT | The faster perf | ferf | Speed |\n| --- | --- | --- | --- |\n{}\n",
            rows.join("\n")
        );
    }
    Ok(())
}

fn step(setup: &Setup, function: &str) -> anyhow::Result<std::path::PathBuf> {
    let path = setup.dir.join(format!("{function}.data"));
    if !setup.dir.join("traced").exists() {
        let source = include_str!("../programs/traced.c");
        ferf_testkit::compile("gcc", &setup.dir, "traced.c", source, &["-O1", "-static"])
            .context("no gcc")?;
    }
    if !path.exists() {
        let mut encode = setup.command(&setup.ferf)?;
        encode.args(["pt", "encode", "--function", function, "-o"]).arg(&path).args(["--", "./traced"]);
        measure::once(encode.args((function == "loops").then_some(function)))?;
    }
    Ok(path)
}

fn repeat(stepped: &Path, repeated: &Path, count: u64) -> anyhow::Result<()> {
    let (mut reader, mut chunk) = (Reader::open(stepped)?, Chunk::default());
    reader.deliver_traces();
    let (description, mut features) = (reader.description().clone(), reader.header().features.clone());
    features.auxtrace_index.iter_mut().for_each(|index| index.0.clear());
    let mut writer =
        Writer::create(Output::File(repeated), description.order, &description.events, features, None)?;
    let (mut piece, mut trace) = (AuxTrace::default(), Vec::new());
    while reader.fill(&mut chunk)? {
        for (_, record) in chunk.records(description.order) {
            match record.kind {
                RecordType::AUXTRACE => piece = AuxTrace::parse(&record)?,
                RecordType::EXIT => {}
                _ => writer.write(record.bytes)?,
            }
        }
        trace.append(&mut chunk.trace);
    }
    let mut end_of_round = Vec::new();
    let _always_fits =
        Record::write(&mut end_of_round, description.order, RecordType::FINISHED_ROUND, 0, |_| {});
    for round in 0..count {
        let (offset, reference) = (round * trace.len() as u64, piece.reference + round * CRYSTAL_CYCLE);
        let chunk = AuxTrace { offset, reference, ..piece }
            .with(delayed(&trace, round * CRYSTAL_CYCLE)?, description.order);
        writer.write_trace(chunk.bytes(), &chunk.trace)?;
        writer.write(&end_of_round)?;
    }
    writer.finish()?;
    Ok(())
}

fn delayed(mut trace: &[u8], ticks: u64) -> anyhow::Result<Vec<u8>> {
    let (mut parser, mut later) = (Parser::default(), Vec::new());
    while !trace.is_empty() {
        let (packet, len) = parser.parse(trace)?;
        match packet {
            Packet::Tsc(tsc) => Packet::Tsc(tsc + ticks).encode(&mut later),
            _ => later.extend(&trace[..len]),
        }
        trace = &trace[len..];
    }
    Ok(later)
}
