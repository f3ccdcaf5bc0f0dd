//! The flags of `trace`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::ensure;
use ferf_syscalls::Selection;
use ferf_views::trace::{SummarySpec, TraceSpec};

use crate::commands::record::filters::Filters;
use crate::commands::record::values::{self, CallGraphMode, RingSize};
use crate::measured::TargetArgs;
use crate::selection::NamingArgs;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(mut_arg("no_inherit", |flag| flag.short(None)))]
#[command(mut_arg("num_threads", |flag| flag.hide(true)))]
pub struct Args {
    #[command(subcommand)]
    pub record: Option<Subcommand>,
    /// The command to run; with another target, it only sets how long to trace
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub target: TargetArgs,
    /// Read this recording, made by `trace record`
    #[arg(short, long, value_name = "FILE", help_heading = "Target")]
    #[arg(conflicts_with_all = ["command", "pid", "tid", "all_cpus", "cpu", "cgroup", "no_inherit"])]
    #[arg(conflicts_with_all = ["call_graph", "mmap_pages", "filter", "syscalls"])]
    pub input: Option<PathBuf>,
    /// Read a recording that belongs to another user
    #[arg(short, long, help_heading = "Target")]
    pub force: bool,

    #[command(flatten)]
    pub filters: Filters,
    /// Calls and tracepoints to show: openat,'read*',sched:sched_switch; '!futex,poll' leaves those out
    #[arg(short, long, alias = "expr", value_name = "NAME,...", help_heading = "Tracing")]
    event: Vec<String>,
    /// Show every call beside the tracepoints of -e
    #[arg(long, help_heading = "Tracing")]
    syscalls: bool,
    /// Show only calls that took at least this long
    #[arg(long, value_name = "MS", value_parser = nanoseconds, help_heading = "Tracing")]
    duration: Option<u64>,
    /// Show only calls that failed
    #[arg(long, help_heading = "Tracing")]
    failure: bool,
    /// Leave out these processes and threads
    #[arg(long, value_delimiter = ',', value_name = "PID,...", help_heading = "Tracing")]
    filter_pids: Vec<i32>,
    /// Stop after showing this many calls and tracepoints
    #[arg(long, value_name = "N", conflicts_with = "summary", help_heading = "Tracing")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    max_events: Option<u64>,
    /// Show call stacks, found by this method: dwarf[,BYTES] or fp[,DEPTH]
    #[arg(long, value_name = "METHOD", value_parser = values::call_graph, help_heading = "Tracing")]
    #[arg(conflicts_with = "summary")]
    pub call_graph: Option<CallGraphMode>,
    /// The size of each ring: pages, or a size such as 16M
    #[arg(short, long, value_name = "SIZE", value_parser = values::ring_size, help_heading = "Tracing")]
    pub mmap_pages: Option<RingSize>,

    /// Write here, and not to standard error
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// Show the clock's own times, and not those since the first event
    #[arg(short = 'T', long, help_heading = "Output")]
    time: bool,
    /// Show only each thread's counts and times of calls
    #[arg(short, long, conflicts_with_all = ["duration", "failure"], help_heading = "Output")]
    summary: bool,
    /// Show the calls, and then that summary
    #[arg(short = 'S', long, conflicts_with = "summary", help_heading = "Output")]
    with_summary: bool,
    /// Count each call's errors by name; implies -s, unless -S is given
    #[arg(long, help_heading = "Output")]
    errno_summary: bool,
    /// A table for each thread, or one for all; implies -s, unless -S is given
    #[arg(long, value_name = "MODE", value_parser = ["thread", "total"], help_heading = "Output")]
    summary_mode: Option<String>,
    /// Show each thread's name (always done)
    #[arg(long = "comm", help_heading = "Output")]
    _comm: bool,
    /// Put events in time order (always done)
    #[arg(long = "sort-events", help_heading = "Output")]
    _sort_events: bool,
    /// Print tracepoints by their own formats (always done)
    #[arg(long = "libtraceevent_print", help_heading = "Output")]
    _libtraceevent_print: bool,
    #[command(flatten)]
    pub naming: NamingArgs,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Record every call into a perf.data, with the flags of `ferf record`
    Record(Box<crate::commands::record::Args>),
}

/// What the `-e` flags name.
pub struct Events {
    /// `None` if they name only tracepoints.
    pub calls: Option<Selection>,
    /// For each flag, its tracepoints.
    pub tracepoints: Vec<String>,
}

fn nanoseconds(text: &str) -> Result<u64, &'static str> {
    let milliseconds = text.parse::<f64>().ok().filter(|value| (0.0..1e12).contains(value));
    milliseconds.map(|value| (value * 1e6).round() as u64).ok_or("give milliseconds, such as 0.5")
}

impl Args {
    pub fn events(&self) -> anyhow::Result<Events> {
        let (mut selection, mut tracepoints) = (Selection::default(), Vec::new());
        for text in &self.event {
            let (own, calls): (Vec<_>, Vec<_>) =
                text.split(',').map(str::trim).partition(|it| it.contains(':'));
            selection.add(&calls)?;
            tracepoints.push(own.join(","));
        }
        let has_tracepoints = tracepoints.iter().any(|text| !text.is_empty());
        ensure!(
            !has_tracepoints || self.input.is_none(),
            "-i shows the tracepoints that were recorded; name only calls with -e"
        );
        let has_calls = self.syscalls || !has_tracepoints || !selection.is_everything();
        ensure!(
            has_calls || !(self.failure || self.duration.is_some() || self.has_summary()),
            "summaries, --failure and --duration are about calls; name some with -e, or add --syscalls"
        );
        Ok(Events { calls: has_calls.then_some(selection), tracepoints })
    }

    fn has_summary(&self) -> bool {
        self.summary || self.with_summary || self.errno_summary || self.summary_mode.is_some()
    }

    pub fn spec(&self, events: &Events) -> TraceSpec {
        let is_total = self.summary_mode.as_deref() == Some("total");
        TraceSpec {
            selection: events.calls.clone().unwrap_or_default(),
            has_lines: self.with_summary || !self.has_summary(),
            has_full_times: self.time,
            only_failures: self.failure,
            shortest: self.duration.unwrap_or(0),
            max_events: self.max_events,
            hidden: self.filter_pids.clone(),
            inlines: self.naming.inlines(),
            summary: self.has_summary().then_some(SummarySpec { is_total, has_errors: self.errno_summary }),
            descriptors: Vec::new(),
        }
    }
}
