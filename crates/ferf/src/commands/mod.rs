//! One module for each subcommand: its flags, and the wiring that runs it.

mod buildid_list;
mod evlist;
mod record;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the build ids in a recording
    BuildidList(buildid_list::Args),
    /// List the events in a recording
    Evlist(evlist::Args),
    /// Sample a command, running tasks or whole CPUs into a perf.data
    Record(Box<record::Args>),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::BuildidList(args) => buildid_list::run(args),
            Self::Evlist(args) => evlist::run(args),
            Self::Record(args) => record::run(&args),
        }
    }
}
