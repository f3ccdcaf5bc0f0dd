//! Replays the scheduler's tracepoints: who ran when, and how long each waited for it.
//!
//! [`replay`] tells each [`Moment`] in time order. A time is `None` if it began before the recording, or if
//! events were lost in it. [`Latencies`] and [`Runtimes`] sum the moments.

mod gaps;
mod machine;
mod steps;
mod totals;

use std::io;
use std::sync::Arc;

use ferf_abi::Source;

use self::gaps::Gaps;
use self::machine::Machine;
use self::steps::{Comm, Decoder, Layouts, Step};
pub use self::totals::{Latencies, Latency, LatencyKey, Runtime, Runtimes};
use crate::ordered::{self, Samples};
use crate::{Options, Resolver, Summary, Tracepoints, Visit};

/// Why a recording cannot be replayed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Error {
    #[error("the recording has no sched:sched_switch events; make one with 'ferf sched record'")]
    NoSwitches,
    #[error("the recording has only some of its {0} events; record again without -c and -F")]
    Sampled(String),
    #[error(transparent)]
    Analysis(#[from] crate::Error),
}

/// A task, from its fork until its id is reused. Each CPU has an idle task of its own.
#[derive(Clone, Debug)]
pub struct Thread {
    /// Its place in [`Replayed::threads`].
    pub index: usize,
    /// Its id; 0 for an idle task.
    pub tid: i32,
    /// Its process, if the recording says.
    pub pid: Option<i32>,
    /// The process that made it, likewise.
    pub parent: Option<i32>,
    /// Its printable name.
    pub comm: Arc<str>,
}

/// What led up to a turn on a CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// The time since the thread's last turn.
    pub wait: Option<u64>,
    /// The part of it for which it was runnable.
    pub delay: Option<u64>,
    /// The letter of the state in which its last turn ended.
    pub last_state: Option<char>,
    /// Its priority as the turn began.
    pub priority: Option<i32>,
}

/// A turn on a CPU, as it ends.
#[derive(Clone, Copy, Debug)]
pub struct Turn<'a> {
    /// What led up to it.
    pub arrival: Arrival,
    /// How long it was.
    pub run: Option<u64>,
    /// The letter of the state in which it leaves the thread, such as `R` or `S`.
    pub state: char,
    /// The thread's priority now.
    pub priority: i32,
    /// The functions that gave the CPU up, if stacks were recorded and asked for.
    pub callers: Option<&'a str>,
    next_comm: Comm,
}

impl Turn<'_> {
    /// What the kernel calls the thread that runs next, which for an idle task has its CPU.
    pub fn next_comm(&self) -> Arc<str> {
        self.next_comm.printable()
    }
}

/// What happened to a thread.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields' names say what each is")]
pub enum Happening<'a> {
    /// It left its CPU to `next`, which had been runnable for `next_delay`.
    Switch { turn: Turn<'a>, next: &'a Thread, next_delay: Option<u64> },
    /// It was woken while `by` ran.
    Wake { by: &'a Thread },
    /// It was moved to another CPU while `by` ran.
    Migrate { by: &'a Thread, from: i32, to: i32 },
    /// The scheduler charged it this much CPU time.
    Runtime(u64),
    /// This many events were lost. The thread means nothing.
    Lost(u64),
}

/// One event of the replay.
#[derive(Clone, Copy, Debug)]
pub struct Moment<'a> {
    /// When.
    pub time: u64,
    /// Where.
    pub cpu: i32,
    /// To whom.
    pub thread: &'a Thread,
    /// What.
    pub happening: Happening<'a>,
}

/// Which optional tracepoints a recording has.
#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    /// `sched_stat_runtime`.
    pub runtimes: bool,
    /// `sched_migrate_task`.
    pub migrations: bool,
}

/// What is known once a replay is over.
pub struct Replayed {
    /// Every thread, by its last name.
    pub threads: Vec<Thread>,
    /// What could be told.
    pub recorded: Recorded,
    /// What was lost or skipped.
    pub summary: Summary,
}

/// Shows `observe` every moment. Switches name up to `depth` callers.
pub fn replay(
    source: &mut dyn Source,
    options: &Options,
    depth: usize,
    mut observe: impl FnMut(&Moment<'_>) -> io::Result<()> + Send,
) -> Result<Replayed, Error> {
    let description = source.description().clone();
    let tracepoints = Tracepoints::new(&description);
    let layouts = Layouts::new(&description, &tracepoints)?;
    let new_decoder = || {
        let mut decoder = Decoder::new(&layouts, depth);
        move |visit: &Visit<'_, '_>, resolver: &mut Resolver, steps: &mut Vec<Step>| {
            steps.extend(decoder.step(visit, resolver))
        }
    };
    // A loss is told only after other CPUs' events of the same time, so those must wait for the news.
    let (is_whole, mut machine, mut held) = (Gaps::are_absent(source), Machine::default(), Vec::new());
    let summary = ordered::run(source, options, Samples::Amended, new_decoder, |steps: &[Step]| {
        if is_whole {
            return steps.iter().try_for_each(|step| machine.apply(step, &mut observe));
        }
        held.extend_from_slice(steps);
        Ok(())
    })?;
    machine.gaps = Gaps::among(&held);
    held.iter().try_for_each(|step| machine.apply(step, &mut observe)).map_err(crate::Error::from)?;
    Ok(Replayed { threads: machine.threads, recorded: layouts.recorded(), summary })
}
