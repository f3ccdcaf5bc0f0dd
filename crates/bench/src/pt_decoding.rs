//! Counting and listing the instructions of a raw Intel PT trace, beside libipt.

#[path = "../../intel-pt/tests/pt/program.rs"]
mod program;

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use anyhow::{Context, ensure};
use fastrand::Rng;
use ferf_intel_pt::{Choices, Encoder};

use self::program::{BASE, Program, Weather};
use crate::measure;
use crate::setup::Setup;

const NAME: &str = "pt decode: beside libipt";
const INSTRUCTIONS: u64 = 200_000_000;

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !NAME.contains(only) {
        return Ok(());
    }
    let source = include_str!("../../intel-pt/tests/pt/libipt.c");
    let libipt =
        ferf_testkit::compile("gcc", &setup.dir, "libipt.c", source, &["-O2", "-lipt"]).context("no gcc")?;
    println!(
        "\n| Millions of instructions a second | libipt's blocks | `--stats`, one core | `--stats` | Listing |"
    );
    println!("| --- | --- | --- | --- | --- |");
    for (name, functions, loops) in [("branchy", 2000, false), ("loop-heavy", 50, true)] {
        let (trace, code) = (format!("{name}.pt"), format!("{name}.bin"));
        let (rng, mut encoder) = (&mut Rng::with_seed(1), Encoder::new(Choices::default()));
        let program = Program::random(rng, functions, loops);
        program.run(
            rng,
            Weather { events_every: 100_000, is_rough: false },
            INSTRUCTIONS,
            &mut encoder,
            |_, _| {},
        );
        fs::write(setup.dir.join(&trace), encoder.take())?;
        fs::write(setup.dir.join(&code), &program.code)?;

        let command = |program: &OsStr, arguments: String| {
            let mut command = Command::new("taskset");
            command.current_dir(&setup.dir).args(["-c", "0"]).arg(program).args(arguments.split(' '));
            command
        };
        let decode = format!("pt decode {trace} --image {code}@{BASE:x}");
        let mut commands = vec![
            command(libipt.as_ref(), format!("count {trace} {code} {BASE:x}")),
            command(setup.ferf.program.as_ref(), format!("{decode} --stats")),
        ];
        for command in &mut commands {
            let is_right = ferf_testkit::stdout(command).contains(&format!("instructions: {INSTRUCTIONS}\n"));
            ensure!(is_right, "{command:?} miscounts");
        }
        for flags in [&["--stats"][..], &[]] {
            commands.push_mut(setup.command(&setup.ferf)?).args(decode.split(' ')).args(flags);
        }
        print!("| {name} |");
        for command in &mut commands {
            let cost = measure::median(command)?.context("it ran out of time")?;
            print!(" {:.0} |", INSTRUCTIONS as f64 / 1e6 / cost.seconds);
        }
        println!();
    }
    Ok(())
}
