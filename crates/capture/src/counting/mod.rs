//! Counts events without sampling them.

mod clocks;
mod open;
mod residency;

use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clocks::Clocks;
use ferf_abi::{AttrFlags, ByteOrder, Counters, Reader};
use ferf_counts::{Counter, Place, Reading};
use ferf_events::CountingPlan;
use ferf_host::{Control, Handle, Host, Stop, Usage, Workload};
use residency::Residency;

use crate::remote::{Instance, control_all};
use crate::{Error, Remote, Target, running};

/// How often to look whether attached tasks still run. A counter without a ring cannot say.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// How to count.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingOptions {
    /// Leave out new threads and children.
    pub is_uninherited: bool,
    /// Do not start with a command's exec, but wait for [`Counting::enable`].
    pub is_delayed: bool,
    /// In place of whole CPUs, count on each thread that there is.
    pub is_per_thread: bool,
    /// Do not look for the cause when the machine lacks an event, which takes more system calls.
    pub is_terse: bool,
}

/// A plan, open on every thread or CPU of a target.
pub struct Counting {
    host: Arc<dyn Host>,
    target: Target,
    threads: Vec<i32>,
    /// With the kernel's totals at the last reading.
    counters: Vec<Counter>,
    groups: Vec<OpenGroup>,
    residency: Residency,
    clocks: Clocks,
    notices: Vec<String>,
}

struct OpenGroup {
    /// The index of the leader's counter; those of the members follow.
    first: usize,
    starts_at_exec: bool,
    instances: Vec<(Place, Instance)>,
}

impl Counting {
    /// Opens the events, disabled. One that the machine lacks is no error: its counter has a refusal.
    pub fn open(
        host: &Arc<dyn Host>,
        plan: &CountingPlan,
        target: &Target,
        options: CountingOptions,
    ) -> Result<Self, Error> {
        open::open(host, plan.clone(), target, options)
    }

    /// What the user should know of how the events were opened.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The counters, in no order, with the places where they count.
    pub fn counters(&self) -> &[Counter] {
        &self.counters
    }

    /// The threads that are counted, with their names.
    pub fn threads(&self) -> Vec<(i32, Vec<u8>)> {
        let name = |tid| running::name_of(&*self.host, tid).map_or(b"unknown".into(), |(_, name)| name);
        self.threads.iter().map(|&tid| (tid, name(tid))).collect()
    }

    /// Starts the clocks, and the events that do not wait for a command's exec.
    pub fn enable(&mut self) -> Result<(), Error> {
        self.control(Control::Enable, |group| !group.starts_at_exec)?;
        self.start_clocks();
        Ok(())
    }

    /// Starts only the clocks, for when a [`Remote`] will start the events.
    pub fn start_clocks(&mut self) {
        self.clocks.start(&*self.host, &self.counters);
    }

    /// Stops the events and the clocks.
    pub fn disable(&mut self) -> Result<(), Error> {
        self.clocks.stop();
        self.control(Control::Disable, |_| true)
    }

    fn control(&self, request: Control, is_meant: fn(&OpenGroup) -> bool) -> Result<(), Error> {
        let groups = self.residency.groups().chain(&self.groups).filter(|group| is_meant(group));
        control_all(groups.flat_map(|group| &group.instances).map(|(_, handles)| &handles[0]), request)
            .map_err(|errno| {
                Error(format!("cannot start or stop the events: {}", std::io::Error::from(errno)))
            })
    }

    /// The means for another thread to start and stop the events.
    pub fn remote(&self) -> Remote {
        let instances =
            |group: &OpenGroup| group.instances.iter().map(|(_, one)| Arc::downgrade(one)).collect();
        let named = self.groups.iter().map(|group| {
            let size = group.instances.first().map_or(0, |(_, handles)| handles.len());
            let names = self.counters[group.first..][..size].iter().map(|counter| counter.name.clone());
            (names.collect(), instances(group))
        });
        let hidden = self.residency.groups().map(|group| (vec![String::new()], instances(group)));
        Remote { groups: hidden.chain(named).collect(), intent: Default::default() }
    }

    /// When the clocks were started.
    pub fn started(&self) -> Option<Instant> {
        self.clocks.started
    }

    /// How long the clocks had run at the last [`Self::read`].
    pub fn elapsed(&self) -> Duration {
        self.clocks.elapsed
    }

    /// Sleeps until `deadline`. False if `stop` is raised, or the attached tasks end, before it.
    pub fn wait(&self, stop: &Stop, deadline: Option<Instant>) -> bool {
        let is_attached = self.target.is_attached();
        while !(stop.is_raised() || is_attached && self.target.has_ended(&*self.host)) {
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return true;
            }
            self.host.wait(&[], stop, if is_attached { left.min(LOOK_INTERVAL) } else { left });
        }
        false
    }

    /// What was counted since the last call, in the order asked for. `usage` is that of a command that ended.
    pub fn read(&mut self, usage: Option<&Usage>) -> Vec<Counter> {
        let earlier = self.counters.clone();
        for group in &self.groups {
            for (place, handles) in &group.instances {
                for (counter, handle) in self.counters[group.first..].iter_mut().zip(handles.iter()) {
                    counter.readings.extend(read(handle).map(|reading| (*place, reading)));
                }
            }
        }
        let usage = usage.filter(|_| matches!(self.target, Target::Command(_)));
        self.clocks.read(&*self.host, &mut self.counters, usage);
        let mut counters = self.counters.clone();
        counters.iter_mut().zip(&earlier).for_each(|(counter, earlier)| counter.subtract(earlier));
        counters.sort_by_key(|counter| counter.origin);
        self.residency.correct(&mut counters);
        counters
    }
}

/// A pinned event that lost its counter has nothing to read.
fn read(handle: &Handle) -> Option<Reading> {
    let bytes = handle.read().ok()?;
    let words =
        Counters::parse(&mut Reader::new(&bytes, ByteOrder::NATIVE), CountingPlan::READ_FORMAT).ok()?;
    let value = words.iter().next()?.value;
    Some(Reading { value, enabled: words.time_enabled()?, running: words.time_running()? })
}

fn task_flags(target: &Target, options: CountingOptions) -> AttrFlags {
    let mut flags = AttrFlags::DISABLED;
    flags.set(AttrFlags::INHERIT, !options.is_uninherited);
    flags.set(AttrFlags::ENABLE_ON_EXEC, matches!(target, Target::Command(_)) && !options.is_delayed);
    flags
}

/// One run of a command.
#[derive(Debug)]
pub struct Counted {
    /// What it counted. [`ferf_counts::Layout::rows`] scales and sums them.
    pub counters: Vec<Counter>,
    /// The time from its exec to its exit.
    pub elapsed: Duration,
    /// Its CPU time and peak memory.
    pub usage: Usage,
    /// How it ended.
    pub status: ExitStatus,
}

/// Runs a command to its end, and counts it with its descendants.
pub fn count_command(host: &Arc<dyn Host>, plan: &CountingPlan, command: Command) -> Result<Counted, Error> {
    let program = command.get_program().to_owned();
    let cannot_run = |error| Error::cannot_run(&program, &error);
    let stop = Stop::new().map_err(cannot_run)?;
    let mut workload = Workload::prepare(command, stop.clone()).map_err(cannot_run)?;
    let mut counting = Counting::open(host, plan, &Target::Command(workload.pid()), Default::default())?;
    counting.enable()?;
    workload.start().map_err(cannot_run)?;
    counting.wait(&stop, None);
    counting.disable()?;
    let (status, usage) = workload.finish_with_usage().map_err(cannot_run)?;
    let (counters, elapsed) = (counting.read(Some(&usage)), counting.elapsed());
    Ok(Counted { counters, elapsed, usage, status: status.unwrap_or_default() })
}
