//! The `ferf` command: flags to options, wiring, messages and exit codes.

mod commands;
mod control;
mod debuginfod;
mod input;
mod itrace;
mod measured;
mod monitored;
mod output;
mod probed;
mod progress;
mod selection;
mod spelling;
mod time_ranges;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgAction, Parser};

use crate::commands::version;

/// Linux perf, rewritten in Rust: find out where a program's time goes.
#[derive(Parser)]
#[command(name = "ferf", arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<commands::Command>,
    /// Print the version; twice, what this build can do
    #[arg(short, short_alias = 'V', long, action = ArgAction::Count)]
    version: u8,
    /// Use no pager (ferf never does)
    #[arg(long = "no-pager")]
    _no_pager: bool,
}

impl Cli {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self.command {
            _ if self.version > 0 => version::run(&version::Args { build_options: self.version > 1 }),
            Some(command) => command.run(),
            None => anyhow::bail!("name a command; `ferf help` lists them"),
        }
    }
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    match spelling::parse::<Cli>(words.next().unwrap_or_default(), "", words.collect()).run() {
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
