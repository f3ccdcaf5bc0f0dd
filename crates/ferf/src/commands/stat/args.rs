//! The flags of `stat` that say what to count, and when.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::ensure;
use clap::{ArgAction, value_parser};
use ferf_capture::{CountingOptions, Target};
use ferf_counts::Scope;

use super::display::DisplayArgs;
use super::events::EventArgs;
use crate::control::ControlArgs;
use crate::measured::{self, TargetArgs, milliseconds};
use crate::monitored::MonitorArgs;

#[derive(clap::Parser, Debug)]
#[group(id = "stat")]
pub struct Args {
    /// The command to run; with another target, it only sets how long to count
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub target: TargetArgs,
    /// Count every event in each of these control groups
    #[arg(long, value_delimiter = ',', value_name = "NAME", help_heading = "Target")]
    #[arg(conflicts_with_all = ["cgroup", "pid", "tid", "per_thread"])]
    pub for_each_cgroup: Vec<String>,
    #[command(flatten)]
    pub events: EventArgs,
    #[command(flatten)]
    pub monitor: MonitorArgs,

    /// Print the counts of each interval of this many milliseconds
    #[arg(short = 'I', long, value_name = "MS", value_parser = milliseconds, help_heading = "Time")]
    pub interval_print: Option<Duration>,
    /// Stop counting after this many intervals
    #[arg(long, value_name = "N", requires = "interval_print", help_heading = "Time")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub interval_count: Option<u32>,
    /// End the command and print the counts after this many milliseconds
    #[arg(long, value_name = "MS", value_parser = milliseconds, help_heading = "Time")]
    pub timeout: Option<Duration>,
    /// Wait this many milliseconds before counting; -1 waits for --control
    #[arg(short = 'D', long, value_name = "MS", allow_negative_numbers = true, help_heading = "Time")]
    #[arg(value_parser = measured::delay, default_value = "0", hide_default_value = true)]
    pub delay: Duration,
    #[command(flatten)]
    pub control: ControlArgs,
    /// Run this many times, and print the means; 0 runs for ever, and prints each
    #[arg(short, long, value_name = "N", default_value_t = 1, help_heading = "Time")]
    pub repeat: u32,
    /// With -r, list the time of each run
    #[arg(long, help_heading = "Time")]
    pub table: bool,
    /// Run this shell command before each run
    #[arg(long, value_name = "COMMAND", help_heading = "Time")]
    pub pre: Option<OsString>,
    /// Run this shell command after each run
    #[arg(long, value_name = "COMMAND", help_heading = "Time")]
    pub post: Option<OsString>,
    /// Flush the file systems before each run
    #[arg(short = 'S', long, help_heading = "Time")]
    pub sync: bool,

    #[command(flatten)]
    pub display: DisplayArgs,
    /// Say why each event that is not supported was refused
    #[arg(short, long, action = ArgAction::Count, help_heading = "Output")]
    pub verbose: u8,
}

impl Args {
    /// What to count, unless it is the command. `events` is how many each of --for-each-cgroup gets.
    pub fn other_target(&self, events: usize) -> Option<Target> {
        let each =
            self.for_each_cgroup.iter().flat_map(|name| std::iter::repeat_n(name.clone(), events.max(1)));
        match self.target.other(self.command.is_empty() || !self.for_each_cgroup.is_empty()) {
            Some(Target::Cpus { cpus, cgroups }) => {
                Some(Target::Cpus { cpus, cgroups: cgroups.into_iter().chain(each).collect() })
            }
            other => other,
        }
    }

    /// Refuses flags that cannot all be honoured.
    pub fn check(&self) -> anyhow::Result<()> {
        let target = self.other_target(1);
        match (self.display.scope(), &target) {
            (Scope::Thread, Some(Target::Cpus { cpus, cgroups })) => ensure!(
                cpus.is_none() && cgroups.is_empty(),
                "--per-thread follows threads wherever they run; leave out -C and -G"
            ),
            (Scope::Thread, _) => ensure!(target.is_some(), "--per-thread needs -p, -t or -a"),
            (Scope::Whole, _) | (_, Some(Target::Cpus { .. })) => {}
            _ => ensure!(
                self.display.no_merge,
                "-A and the --per flags divide whole CPUs, so they need -a or -C"
            ),
        }
        self.control.check_delay(self.delay)?;
        ensure!(self.repeat == 1 || self.interval_print.is_none(), "-I prints a single run; leave out -r");
        ensure!(
            self.repeat == 1 || !self.command.is_empty() || self.timeout.is_some(),
            "-r needs a command or --timeout, to end each run"
        );
        ensure!(
            self.interval_print.is_some() || !self.display.interval_clear,
            "--interval-clear needs intervals; add -I"
        );
        ensure!(self.repeat > 1 || !self.table, "--table lists runs, so it needs -r with 2 or more");
        Ok(())
    }

    pub fn counting_options(&self, has_named_events: bool) -> CountingOptions {
        CountingOptions {
            is_terse: self.verbose == 0 && !(has_named_events && self.display.is_text()),
            is_uninherited: self.target.no_inherit,
            is_delayed: !self.delay.is_zero(),
            is_per_thread: self.display.scope() == Scope::Thread,
        }
    }

    /// What is counted, in perf's words.
    pub fn subject(&self) -> String {
        let list = |ids: &[i32]| ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
        match self.other_target(1) {
            Some(Target::Processes(ids)) => format!("process id '{}'", list(&ids)),
            Some(Target::Threads(ids)) => format!("thread id '{}'", list(&ids)),
            Some(Target::Cpus { cpus: Some(cpus), .. }) => {
                format!("'CPU(s) {}'", ferf_host::cpu_list::format(&cpus))
            }
            Some(_) => "'system wide'".into(),
            None => format!("'{}'", self.command.join(" ".as_ref()).to_string_lossy()),
        }
    }
}
