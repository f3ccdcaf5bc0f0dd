//! The `ferf` command: flags to options, wiring, messages and exit codes.

mod commands;
mod control;
mod debuginfod;
mod input;
mod measured;
mod monitored;
mod output;
mod progress;
mod selection;
mod spelling;
mod time_ranges;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Linux perf, rewritten in Rust: find out where a program's time goes.
#[derive(Parser)]
#[command(name = "ferf", version, infer_long_args = true, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    match Cli::parse_from(spelling::for_clap(std::env::args_os().collect(), Cli::command)).command.run() {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "ferf: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
