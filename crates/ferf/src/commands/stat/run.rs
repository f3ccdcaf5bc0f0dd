//! One run: opens the events, starts the command, and reads the counters at each interval and at the end.

use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ferf_abi::Event;
use ferf_capture::{Counting, Target};
use ferf_counts::records::Setup;
use ferf_counts::{Counter, Scope};
use ferf_host::{Host, Stop, Usage, Workload};
use ferf_perfdata::Output;
use ferf_resctrl::Monitor;

use super::recording::Recording;
use super::resctrl::Monitoring;
use super::slots::Topology;
use super::{Args, Results, Selection};
use crate::control::{Controlled, Listener};
use crate::{measured, output};

pub struct Runner<'a> {
    pub host: Arc<dyn Host>,
    pub args: &'a Args,
    pub selection: &'a Selection,
    pub stop: Stop,
    pub results: Results<'a>,
    /// How many have ended.
    pub runs: u64,
    /// Where `stat record` keeps the counts.
    pub file: Option<Output<'a>>,
    pub recording: Option<Recording>,
    pub monitoring: Option<Monitoring<'a>>,
}

impl Runner<'_> {
    /// Returns how the command ended, if it did so by itself.
    pub fn run(&mut self) -> anyhow::Result<Option<ExitStatus>> {
        let args = self.args;
        run_hook("--pre", args.pre.as_ref())?;
        args.sync.then(rustix::fs::sync);
        self.stop.lower();
        let mut workload =
            measured::prepare(&args.command, matches!(self.file, Some(Output::Stdout)), &self.stop)?;
        if self.runs == 0 {
            self.stop.catch_signals()?;
        }
        let command = workload.as_ref().map(|workload| Target::Command(workload.pid()));
        let target = args.other_target(self.selection.size).or(command).context("give a command")?;
        let mut counting = Counting::open(
            &self.host,
            &self.selection.plan,
            &target,
            args.counting_options(self.selection.named > 0),
        )?;
        self.prepare(&counting)?;
        if let Some(request) = &self.selection.resctrl {
            let mut monitor = args.monitor.open(&request.source, &target, &self.stop)?;
            self.tell(monitor.take_notices().into_iter().filter(|_| self.runs == 0));
            self.monitoring = Some(Monitoring::new(request, monitor));
        }

        if args.delay.is_zero() {
            self.enable(&mut counting)?;
        }
        let listener = self.listen(&counting)?;
        if let Some(workload) = &mut workload {
            workload.start().map_err(|error| ferf_capture::Error::cannot_run(&args.command[0], &error))?;
        }
        // The file is made only once the command runs, so that a mistyped one costs no earlier recording.
        self.recording = self.file.map(|file| self.start_recording(file, &counting)).transpose()?;
        let has_last_interval = self.count(&mut counting)?;
        counting.disable()?;
        let notices = self.monitoring.as_mut().map(|monitoring| monitoring.close(has_last_interval));
        output::warn(notices.into_iter().flatten());
        if !has_last_interval && workload.is_some() {
            counting.wait(&self.stop, None);
        }
        drop(listener);
        if self.stop.signal().is_some() {
            self.stop.release_signals();
        }
        let (status, usage) = workload.map(Workload::finish_with_usage).transpose()?.unzip();
        if has_last_interval {
            self.read(&mut counting, usage.as_ref())?;
        }
        self.recording.take().map(Recording::finish).transpose()?;
        let usage = usage.filter(|_| matches!(target, Target::Command(_)));
        self.results.times.cpu = usage.map(|usage| [usage.user, usage.system]);
        self.results
            .end_run(self.monitoring.take().map(Monitoring::totals).unwrap_or_default(), counting.elapsed());
        self.runs += 1;
        drop(counting);
        run_hook("--post", args.post.as_ref())?;
        Ok(status.flatten())
    }

    /// Says what was given up, and finds the slots while the threads still have their names.
    fn prepare(&mut self, counting: &Counting) -> anyhow::Result<()> {
        let (display, counters) = (&self.args.display, counting.counters());
        if self.runs == 0 && !display.quiet && (display.is_text() || self.args.verbose > 0) {
            let is_wanted =
                |counter: &&Counter| self.args.verbose > 0 || self.selection.is_named(counter.origin);
            let refusals = counters.iter().filter(is_wanted).filter_map(|counter| counter.refusal.as_ref());
            output::warn(
                counting
                    .notices()
                    .iter()
                    .chain(&self.selection.notices)
                    .chain(refusals)
                    .map(|line| ferf_abi::printable(line.as_bytes()).into()),
            );
        }
        let scope = self.results.layout.scope;
        let is_needed = scope.is_part_of_machine() || counters.iter().any(|counter| counter.is_per_core);
        let mut topology = if is_needed { Topology::of(&*self.host) } else { Topology::default() };
        topology.cache_level = display.per_cache.flatten();
        if scope == Scope::Thread {
            topology.threads.extend(counting.threads());
        }
        topology.fill(&mut self.results.layout, counters)
    }

    fn start_recording(&self, file: Output<'_>, counting: &Counting) -> anyhow::Result<Recording> {
        let (scope, is_unscaled) = (self.results.layout.scope, self.results.layout.is_unscaled);
        let threads = counting.threads();
        let scope = if threads.is_empty() { scope } else { Scope::Whole };
        let setup = Setup { scope, interval: self.args.interval_print, is_unscaled, threads };
        let mut counters = self.wanted(counting.counters().to_vec());
        counters.sort_by_key(|counter| counter.origin);
        let mut features = Topology::of(&*self.host).features;
        features.tracing_data = self.selection.plan.plan.tracing_data(&*self.host)?;
        Recording::create(file, features, setup, &counters)
    }

    /// Leaves out the events that nobody named and the machine lacks.
    fn wanted(&self, mut counters: Vec<Counter>) -> Vec<Counter> {
        counters.retain(|counter| counter.refusal.is_none() || self.selection.is_named(counter.origin));
        counters
    }

    fn listen(&self, counting: &Counting) -> anyhow::Result<Option<Listener>> {
        let Some(channel) = self.args.control.open()? else { return Ok(None) };
        let event = |counter: &Counter| Event {
            attr: counter.attr.clone(),
            name: counter.name.clone(),
            ..Default::default()
        };
        let controlled = Controlled {
            remote: counting.remote(),
            events: counting.counters().iter().map(event).collect(),
            features: Default::default(),
            cuts: Default::default(),
            stop: self.stop.clone(),
            is_quiet: self.args.display.quiet,
        };
        Ok(Some(controlled.listen(channel)?))
    }

    /// Waits out the delay and the intervals. False if it ends with the last interval that was asked for.
    fn count(&mut self, counting: &mut Counting) -> anyhow::Result<bool> {
        let args = self.args;
        if args.delay == Duration::MAX {
            counting.start_clocks();
        } else if !args.delay.is_zero() {
            if !counting.wait(&self.stop, Some(Instant::now() + args.delay)) {
                return Ok(true);
            }
            self.enable(counting)?;
        }
        let start = counting.started().unwrap_or_else(Instant::now);
        let end = args.timeout.map(|timeout| start + timeout);
        let (mut tick, mut left) = (start, args.interval_count);
        while let Some(interval) = args.interval_print {
            // Intervals keep to their grid, and those that were slept through are skipped.
            while tick <= Instant::now() {
                tick += interval;
            }
            if end.is_some_and(|end| end <= tick) {
                break;
            }
            if !self.wait(counting, Some(tick)) {
                return Ok(true);
            }
            self.read(counting, None)?;
            left = left.map(|left| left - 1);
            if left == Some(0) {
                return Ok(false);
            }
        }
        self.wait(counting, end);
        Ok(true)
    }

    fn enable(&mut self, counting: &mut Counting) -> anyhow::Result<()> {
        self.monitoring.iter_mut().for_each(Monitoring::start);
        Ok(counting.enable()?)
    }

    /// As [`Counting::wait`], but a monitor is tended meanwhile.
    fn wait(&mut self, counting: &Counting, end: Option<Instant>) -> bool {
        while let Some(notices) = self.monitoring.as_mut().map(Monitoring::tend) {
            self.tell(notices);
            let next = Instant::now() + Monitor::TENDING;
            if end.is_some_and(|end| end <= next) || !counting.wait(&self.stop, Some(next)) {
                break;
            }
        }
        counting.wait(&self.stop, end)
    }

    /// Programs that read standard error get only the counts, unless they ask for more.
    fn tell(&self, notices: impl IntoIterator<Item = String>) {
        let display = &self.args.display;
        if !display.quiet && (display.is_text() || display.output.is_some() || self.args.verbose > 0) {
            output::warn(notices);
        }
    }

    fn read(&mut self, counting: &mut Counting, usage: Option<&Usage>) -> anyhow::Result<()> {
        let (counters, end) = (self.wanted(counting.read(usage)), counting.elapsed());
        let totals = self.results.add(&counters);
        self.recording.as_mut().map(|recording| recording.write(totals, end)).transpose()?;
        let other = self.monitoring.as_mut().map(Monitoring::read).unwrap_or_default();
        if self.args.interval_print.is_some() {
            self.results.print_interval(&counters, other, end)?;
        }
        Ok(())
    }
}

fn run_hook(flag: &str, script: Option<&OsString>) -> anyhow::Result<()> {
    let Some(script) = script else { return Ok(()) };
    let status = Command::new("/bin/sh").arg("-c").arg(script).status().context("cannot run /bin/sh")?;
    ensure!(status.success(), "the command of {flag} failed ({status})");
    Ok(())
}
