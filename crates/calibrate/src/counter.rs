//! One counter on the calling thread, and the thread that stays where it counts.

use std::sync::Arc;
use std::{panic, thread};

use ferf_abi::{AttrFlags, ByteOrder, Counters, EventType, ReadFormat, Reader};
use ferf_events::{Plan, PlannedEvent, PlannedGroup, Pmu, Refused, explain};
use ferf_host::{Control, Errno, Handle, Host, Subject};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Error;
use crate::inference::{self, Guess, Observation};
use crate::loops::{self, LOOPS, Loop};

/// Enough iterations to count by, and enough to time by.
const FOR_COUNTS: usize = 2048;
const FOR_TIMES: usize = 32_768;
const REPEATS: usize = 5;

pub(crate) const FORMAT: ReadFormat = ReadFormat::TOTAL_TIME_RUNNING;

/// Does `work` on a new thread that is pinned to a CPU of the PMU, whose number it is given.
pub(crate) fn on_cpu_of<T: Send>(
    pmu: Option<&Pmu>,
    work: impl FnOnce(u32) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    if !loops::EXIST {
        return Err(Error::Architecture);
    }
    let pinned = || {
        let allowed = sched_getaffinity(None)?;
        let all = || (0..CpuSet::MAX_CPU as u32).collect();
        let mut cpus: Vec<u32> = pmu.and_then(|pmu| pmu.cpus.clone()).unwrap_or_else(all);
        cpus.retain(|&cpu| (cpu as usize) < CpuSet::MAX_CPU);
        // Those of the inherited mask come first, and the last of them, since interrupts favour CPU 0.
        cpus.sort_by_key(|&cpu| allowed.is_set(cpu as usize));
        let cpu = cpus.into_iter().rev().find(|&cpu| {
            let mut only = CpuSet::new();
            only.set(cpu as usize);
            sched_setaffinity(None, &only).is_ok()
        });
        work(cpu.ok_or_else(|| Error::NoCpu(pmu.map_or("this machine".into(), |pmu| pmu.name.clone())))?)
    };
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("ferf-loops".into()).spawn_scoped(scope, pinned)?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// What a counter gained.
#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub count: u64,
    pub nanoseconds: u64,
}

/// An event that counts this thread in user space, and never takes turns with another.
pub(crate) struct Counter {
    pub handle: Handle,
    name: String,
}

impl Counter {
    pub fn open(host: &Arc<dyn Host>, event: &PlannedEvent) -> Result<Self, Error> {
        let mut event = event.clone();
        event.attr.flags |=
            AttrFlags::DISABLED | AttrFlags::PINNED | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV;
        event.attr.read_format = FORMAT;
        let mut plan = Plan::default();
        plan.groups.push(PlannedGroup { events: vec![event], ..Default::default() });
        loop {
            let (event, subject) = (&plan.groups[0].events[0], Subject::Thread(0));
            let errno = match Handle::open(host, &event.attr, &subject, None, None) {
                Ok(handle) => return Ok(Self { handle, name: event.name.clone() }),
                Err(errno) => errno,
            };
            let refused = Refused { group: 0, member: 0, subject, errno };
            let before = plan.clone();
            // A clock may stand in for cycles in a profile, but not here.
            let is_software = |plan: &Plan| plan.events().any(|event| event.attr.kind == EventType::SOFTWARE);
            if !plan.concede(host, &refused, &mut Vec::new()) || is_software(&plan) != is_software(&before) {
                let is_own = [Errno::NOENT, Errno::INVAL, Errno::OPNOTSUPP, Errno::NODEV].contains(&errno);
                let cause = explain(host, &before, &refused);
                return Err(if is_own { Error::Unsupported(cause) } else { Error::Refused(cause) });
            }
        }
    }

    fn read(&self) -> Result<Reading, Error> {
        let bytes = self.handle.read()?;
        let counters = Counters::parse(&mut Reader::new(&bytes, ByteOrder::NATIVE), FORMAT).ok();
        let reading = counters.and_then(|counters| {
            Some(Reading { count: counters.iter().next()?.value, nanoseconds: counters.time_running()? })
        });
        // A pinned event that found no counter reads as empty.
        reading.ok_or_else(|| {
            Error::Unsupported(format!(
                "no counter is free for {}; stop other profilers, or set kernel.nmi_watchdog to 0",
                ferf_abi::printable(self.name.as_bytes())
            ))
        })
    }

    /// Counts `work`, and a fixed number of instructions around it.
    pub fn measure(&self, work: impl FnOnce()) -> Result<Reading, Error> {
        let before = self.read()?;
        self.handle.control(Control::Enable)?;
        work();
        self.handle.control(Control::Disable)?;
        let after = self.read()?;
        Ok(Reading {
            count: after.count.saturating_sub(before.count),
            nanoseconds: after.nanoseconds.saturating_sub(before.nanoseconds),
        })
    }

    /// The difference between a run and one of twice its length leaves out all but the iterations. Noise
    /// only adds, so the least of a few tries is kept.
    fn observe(&self, known: &Loop, iterations: usize) -> Result<Observation, Error> {
        let mut memory = vec![1; 2 * iterations];
        let mut least = [[f64::INFINITY; 2]; 2];
        for _ in 0..REPEATS {
            for (least, length) in least.iter_mut().zip([iterations, 2 * iterations]) {
                let reading = self.measure(|| known.run(&mut memory[..length]))?;
                *least = [least[0].min(reading.count as f64), least[1].min(reading.nanoseconds as f64)];
            }
        }
        let [count, nanoseconds] = [0, 1].map(|at| (least[1][at] - least[0][at]) / iterations as f64);
        Ok(Observation { count, nanoseconds })
    }

    /// What it counts, if the loops can tell.
    pub fn identify(&self) -> Result<Option<Guess>, Error> {
        let observe_all = |iterations| -> Result<Vec<_>, _> {
            LOOPS.iter().map(|known| self.observe(known, iterations)).collect()
        };
        let observations = observe_all(FOR_COUNTS)?;
        match inference::match_counts(&observations) {
            None if inference::may_be_cycles(&observations) => {
                Ok(inference::match_time(&observe_all(FOR_TIMES)?))
            }
            guess => Ok(guess),
        }
    }
}
