//! The time that `stat` adds to a command, beside both perfs.

use std::process::Command;

use anyhow::Context;

use crate::measure;
use crate::setup::Setup;

const NAME: &str = "stat: time added to true";
const RUNS: usize = 100;

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !NAME.contains(only) {
        return Ok(());
    }
    let (empty, with_tables) = (setup.fresh_folder("no-tables")?, setup.fresh_folder("tables")?);
    let tables = ferf_testkit::perf_tables().context("perf's tables are missing")?;
    measure::once(
        setup.command(&setup.ferf)?.env("XDG_DATA_HOME", &with_tables).args(["events", "import"]).arg(tables),
    )?;

    let mut commands = vec![(String::new(), Command::new("true"))];
    let ours = [(&setup.ferf, "", &empty), (&setup.ferf, " with tables", &with_tables)];
    for (tool, remark, data) in ours.into_iter().chain(setup.perfs.iter().map(|perf| (perf, "", &empty))) {
        let mut command = setup.command(tool)?;
        command.env("XDG_DATA_HOME", data).args(["stat", "true"]);
        commands.push((format!("{}{remark}", tool.name), command));
    }
    let mut times = vec![Vec::new(); commands.len()];
    for _ in 0..RUNS {
        for ((_, command), times) in commands.iter_mut().zip(&mut times) {
            times.push(measure::once(command)?.context("stat ran out of time")?.seconds);
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    println!("\n| | Time added to `true` |\n| --- | --- |");
    for ((name, _), own) in commands.iter().zip(&times).skip(1) {
        println!("| {name} | {:.2} ms |", 1000.0 * (own[RUNS / 2] - times[0][RUNS / 2]));
    }
    Ok(())
}
