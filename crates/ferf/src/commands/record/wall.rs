//! `--wall` and `--off-cpu`: the flags, and what they add to a recording.

use anyhow::{Context, ensure};
use ferf_abi::{AttrFlags, Event, SampleType};
use ferf_capture::Target;
use ferf_capture::waiting::{self, Coverage, Ledger, Mode, Waiting};
use ferf_events::{CallGraph, Plan, Sampling};
use ferf_unwind::Arch;

/// Unlike the kernel's own clock for events, ferf can read this one.
pub const CLOCK_MONOTONIC: i32 = 1;
const NANOSECONDS_PER_MILLISECOND: u64 = 1_000_000;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "waiting")]
pub struct WallArgs {
    /// Profile elapsed time: each thread's running and waiting, with stacks
    #[arg(long, conflicts_with_all = ["event", "off_cpu", "off_cpu_thresh", "all_user", "all_kernel"])]
    #[arg(help_heading = "Waiting")]
    wall: bool,
    /// Also record blocked time, as the event offcpu-time; implies -g
    #[arg(long, help_heading = "Waiting")]
    off_cpu: bool,
    /// Never add a wait of this many milliseconds to others [default: 500]
    #[arg(long, value_name = "MS", requires = "off_cpu", help_heading = "Waiting")]
    off_cpu_thresh: Option<u32>,
}

impl WallArgs {
    fn mode(&self) -> Option<Mode> {
        let threshold = u64::from(self.off_cpu_thresh.unwrap_or(500)) * NANOSECONDS_PER_MILLISECOND;
        self.wall.then_some(Mode::Wall).or(self.off_cpu.then_some(Mode::OffCpu { threshold }))
    }

    pub fn is_on(&self) -> bool {
        self.mode().is_some()
    }

    /// The clock of the recording, given the one that was asked for.
    pub fn clock(&self, chosen: Option<i32>) -> Option<i32> {
        chosen.or(self.is_on().then_some(CLOCK_MONOTONIC))
    }

    /// The events to sample, given those that were asked for.
    pub fn events(&self, chosen: &[String]) -> Vec<String> {
        if self.wall { vec!["cpu-clock".into()] } else { chosen.to_vec() }
    }

    /// Refuses the first of the flags that is in use, if waiting is recorded.
    pub fn refuse(&self, flags: &[(&str, bool)]) -> anyhow::Result<()> {
        let own = if self.wall { "--wall" } else { "--off-cpu" };
        let used = flags.iter().find(|(_, is_used)| *is_used && self.is_on());
        used.map_or(Ok(()), |(flag, _)| {
            anyhow::bail!("{own} cannot be used with {flag}; leave one of them out")
        })
    }

    /// Makes a plan one that records, with what waiting needs.
    pub fn apply(&self, mut sampling: Sampling, plan: &mut Plan) -> anyhow::Result<()> {
        if !self.is_on() {
            sampling.apply(plan);
            return Ok(());
        }
        ensure!(
            matches!(
                sampling.call_graph,
                Some(CallGraph::StackCopy { .. } | CallGraph::FramePointers { .. })
            ),
            "waiting is recorded with stacks; use --call-graph dwarf or fp"
        );
        super::args::arch().context("cannot follow waiting threads on this architecture")?;
        sampling.sideband |= AttrFlags::CONTEXT_SWITCH;
        sampling.fields |= if self.wall { SampleType::PERIOD } else { SampleType::empty() };
        sampling.apply(plan);
        waiting::add_switch_event(plan);
        Ok(())
    }

    pub fn session_option(&self, clock: Option<i32>, arch: Option<Arch>) -> Option<Waiting> {
        self.mode()?;
        Some(Waiting { clock: self.clock(clock)?, pointers: arch?.pointer_numbers() })
    }

    /// `events` are the session's, once unwound.
    pub fn ledger(&self, events: &[Event], target: &Target, keeps_switches: bool) -> Option<Ledger> {
        let is_system_wide = matches!(target, Target::Cpus { .. });
        Some(Ledger::new(events, self.mode()?, ferf_analysis::GAP, keeps_switches, is_system_wide))
    }
}

/// Which waits lack their stacks, and why, in one line.
pub fn shortfall(ledger: &Ledger) -> Option<String> {
    let Coverage { share, has_switch_samples, has_refused_looks } = ledger.coverage()?;
    let cause = match (has_switch_samples, has_refused_looks) {
        (true, _) if share >= 0.99 => return None,
        (true, _) => {
            "short waits have none while threads switch over 10,000 times a second, or samples are lost"
        }
        (false, false) => "without root, preemptions and waits under a few ms have none",
        (false, true) => {
            "ferf may not read some threads' stacks; run it as root, or let it start the command"
        }
    };
    Some(format!("ferf: waits are timed, and {:.1}% of blocked time has a stack: {cause}", 100.0 * share))
}
