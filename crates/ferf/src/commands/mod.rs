//! One module for each subcommand: its flags, and the wiring that runs it.

mod record;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sample a command, running tasks or whole CPUs into a perf.data
    Record(Box<record::Args>),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record(args) => record::run(&args),
        }
    }
}
