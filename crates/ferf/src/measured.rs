//! What `record` and `stat` measure: the flags that choose it, and the command that they run.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use ferf_capture::Target;
use ferf_host::{Stop, Workload, cpu_list};

#[derive(clap::Args, Clone, Debug)]
pub struct TargetArgs {
    /// Measure these running processes
    #[arg(short, long, value_delimiter = ',', value_parser = task_id, help_heading = "Target")]
    #[arg(conflicts_with_all = ["tid", "all_cpus", "cpu", "cgroup"])]
    pid: Vec<i32>,
    /// Measure these running threads
    #[arg(short, long, value_delimiter = ',', value_parser = task_id, help_heading = "Target")]
    #[arg(conflicts_with_all = ["all_cpus", "cpu", "cgroup"])]
    pub tid: Vec<i32>,
    /// Measure every CPU (the default without a command)
    #[arg(short, long, help_heading = "Target")]
    pub all_cpus: bool,
    /// Measure these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_parser = cpus, help_heading = "Target")]
    pub cpu: Option<Cpus>,
    /// Measure one control group, or one for each event in turn
    #[arg(short = 'G', long, value_delimiter = ',', value_name = "NAME", help_heading = "Target")]
    pub cgroup: Vec<String>,
    /// Do not follow new threads and children
    #[arg(short = 'i', long, help_heading = "Target")]
    pub no_inherit: bool,
}

impl TargetArgs {
    /// What to watch, unless it is the command.
    pub fn other(&self, defaults_to_cpus: bool) -> Option<Target> {
        let watches_cpus = self.all_cpus || self.cpu.is_some() || !self.cgroup.is_empty();
        if !self.pid.is_empty() {
            Some(Target::Processes(self.pid.clone()))
        } else if !self.tid.is_empty() {
            Some(Target::Threads(self.tid.clone()))
        } else {
            let (cpus, cgroups) = (self.cpu.clone().map(|cpus| cpus.0), self.cgroup.clone());
            (watches_cpus || defaults_to_cpus).then_some(Target::Cpus { cpus, cgroups })
        }
    }

    /// Refuses more control groups than `events`.
    pub fn check(&self, events: usize) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.cgroup.len() <= events,
            "-G names {} control groups, and each needs an event of its own; repeat -e",
            self.cgroup.len()
        );
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Cpus(pub Vec<u32>);

pub fn cpus(text: &str) -> Result<Cpus, &'static str> {
    cpu_list::parse(text).filter(|cpus| !cpus.is_empty()).map(Cpus).ok_or("give CPUs as in 0,2-3")
}

fn task_id(text: &str) -> Result<i32, &'static str> {
    text.trim().parse().ok().filter(|&id| id > 0).ok_or("give the number of a process or a thread")
}

pub fn milliseconds(text: &str) -> Result<Duration, &'static str> {
    let count = text.parse::<u32>().ok().filter(|&count| count > 0);
    count.map(|count| Duration::from_millis(count.into())).ok_or("give a number of milliseconds above 0")
}

pub fn delay(text: &str) -> Result<Duration, &'static str> {
    if text == "-1" {
        return Ok(Duration::MAX);
    }
    let milliseconds: u32 = text.parse().map_err(|_| "give milliseconds, or -1; ranges are not supported")?;
    Ok(Duration::from_millis(milliseconds.into()))
}

/// The command, if there is one. Its output goes to standard error if ours is taken.
pub fn command(words: &[OsString], is_stdout_taken: bool) -> Option<Command> {
    let (program, arguments) = words.split_first()?;
    let mut command = Command::new(program);
    command.args(arguments);
    if is_stdout_taken {
        command.stdout(io::stderr());
    }
    Some(command)
}

/// Starts the command, if there is one, and holds it before its exec.
pub fn prepare(words: &[OsString], is_stdout_taken: bool, stop: &Stop) -> anyhow::Result<Option<Workload>> {
    let held = command(words, is_stdout_taken).map(|command| Workload::prepare(command, stop.clone()));
    held.transpose().context("cannot start a process")
}

/// The command's exit code. If a signal ended it, this process dies of the same one.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    let code = status.signal().inspect(|&signal| ferf_host::die_of(signal)).map(|signal| 128 + signal);
    ExitCode::from(code.or(status.code()).unwrap_or(1) as u8)
}
