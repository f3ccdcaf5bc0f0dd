//! What cargo flamegraph adds to a program's own time, with each profiler as its `PERF`.

use anyhow::{Context, ensure};

use crate::measure;
use crate::setup::Setup;

const JOB: &str = "flamegraph of 5 s of CPython";
const RUNS: usize = 3;

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !JOB.contains(only) {
        return Ok(());
    }
    let flamegraph = ferf_testkit::client("bin/flamegraph").context("cargo flamegraph is missing")?;
    let python = setup.python(5)?;
    let alone = measure::once(std::process::Command::new(&python[0]).args(&python[1..]))?;
    let alone = alone.context("CPython was stopped")?.seconds;
    println!("\n| {JOB} | Time beyond the program's own |\n| --- | --- |");
    for tool in setup.perfs.iter().chain([&setup.ferf]) {
        let mut times = Vec::new();
        for _ in 0..RUNS {
            let mut command = setup.client(&flamegraph)?;
            command.env("PERF", &tool.program).args(["-o", "flamegraph.svg", "--"]).args(&python);
            times.push(measure::once(&mut command)?.context("flamegraph was stopped")?.seconds - alone);
            let picture = std::fs::read_to_string(setup.dir.join("flamegraph.svg"))?;
            ensure!(
                picture.contains("_PyEval_EvalFrameDefault"),
                "{} named no function of CPython",
                tool.name
            );
        }
        times.sort_by(f64::total_cmp);
        println!("| {} | {:.2} s |", tool.name, times[RUNS / 2]);
    }
    Ok(())
}
