//! One module for each subcommand: its flags, and the wiring that runs it.

mod annotate;
mod archive;
mod buildid_cache;
mod buildid_list;
mod compare;
mod container;
mod doctor;
mod events;
mod evlist;
mod export;
mod inject;
mod latency;
mod list;
mod pmu;
mod probe;
mod profile;
mod pt;
mod record;
mod report;
mod resctrl;
mod sched;
mod script;
mod stat;
mod trace;
pub mod version;

use std::process::ExitCode;

pub use record::is_register_list;

// Only the chosen command's flags are built, which `stat true` would notice.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Record a command, then list its hottest functions and draw a flame graph
    Profile(Box<profile::Args>),
    /// Sample a command, running tasks or whole CPUs into a perf.data
    #[command(after_help = record::EXAMPLES)]
    Record(Box<record::Args>),
    /// Count events of a command, running tasks or whole CPUs
    #[command(after_help = stat::EXAMPLES)]
    Stat(Box<stat::Args>),
    /// Show the system calls of a command, running tasks or whole CPUs
    #[command(after_help = trace::EXAMPLES)]
    Trace(Box<trace::Args>),
    /// Show where a recording's samples fell
    Report(Box<report::Args>),
    /// Show the samples on each instruction of native, BPF or JIT code
    Annotate(Box<annotate::Args>),
    /// Print a recording's samples in time order
    Script(Box<script::Args>),
    /// Write a recording's stacks as a flame graph or as folded lines
    Export(Box<export::Args>),
    /// Record the scheduler, and show who waited for a CPU
    #[command(subcommand, after_help = sched::EXAMPLES)]
    Sched(sched::Args),
    /// Copy a recording, adding build ids or ELF files for generated code
    #[command(after_help = inject::EXAMPLES)]
    Inject(inject::Args),
    /// Add, list or remove tracepoints on functions, lines and markers
    #[command(after_help = probe::EXAMPLES)]
    Probe(Box<probe::Args>),
    /// Draw a histogram of a function's durations
    #[command(after_help = latency::EXAMPLES)]
    Latency(Box<latency::Args>),
    /// List this machine's events and metrics
    List(list::Args),
    /// Install a vendor's tables of events and metrics
    Events(events::Args),
    /// List the events in a recording
    Evlist(evlist::Args),
    /// List the build ids in a recording
    BuildidList(buildid_list::Args),
    /// Run two commands in turn, and show how their time, memory and counts differ
    Compare(compare::Args),
    /// Learn what undocumented counters count, and whether a counter can be trusted
    #[command(subcommand)]
    Pmu(pmu::Args),
    /// List, decode and encode Intel Processor Trace
    #[command(subcommand)]
    Pt(pt::Args),
    /// List or rank the groups whose cache occupancy and memory bandwidth are monitored
    #[command(after_help = resctrl::EXAMPLES)]
    Resctrl(resctrl::Args),
    /// Show what this machine lets you measure, and how to lift each limit
    Doctor,
    /// Add to, list or empty the cache of binaries
    BuildidCache(buildid_cache::Args),
    /// Pack a recording's binaries for another machine, or unpack them there
    Archive(archive::Args),
    /// Print the version, and what this build can do
    Version(version::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Profile(args) => profile::run(*args),
            Self::Record(args) => record::run(&args),
            Self::Stat(args) => stat::run(*args),
            Self::Trace(args) => trace::run(*args),
            Self::Report(args) => report::run(&args),
            Self::Annotate(args) => annotate::run(&args),
            Self::Script(args) => script::run(&args),
            Self::Export(args) => export::run(&args),
            Self::Sched(args) => sched::run(args),
            Self::Inject(args) => inject::run(&args),
            Self::Probe(args) => probe::run(&args),
            Self::Latency(args) => latency::run(&args),
            Self::List(args) => list::run(&args),
            Self::Events(args) => events::run(args),
            Self::Evlist(args) => evlist::run(args),
            Self::BuildidList(args) => buildid_list::run(args),
            Self::Compare(args) => compare::run(&args),
            Self::Pmu(args) => pmu::run(&args),
            Self::Pt(args) => pt::run(&args),
            Self::Resctrl(args) => resctrl::run(&args),
            Self::Doctor => doctor::run(),
            Self::BuildidCache(args) => buildid_cache::run(&args),
            Self::Archive(args) => archive::run(&args),
            Self::Version(args) => version::run(&args),
        }
    }
}

/// Freeing a large profile piece by piece takes longer than the exit that follows.
fn leave_to_exit<T>(results: T) {
    std::mem::forget(results);
}
