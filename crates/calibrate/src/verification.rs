//! Whether a counter gives the same count for the same instructions, whatever else happens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferf_abi::{AttrFlags, ByteOrder, RecordType, Records, Sample, SampleType};
use ferf_events::PlannedEvent;
use ferf_host::Host;
use serde::Serialize;

use crate::counter::{Counter, FORMAT, on_cpu_of};
use crate::disturbance::{Signals, Tally, beside_rival, with_fresh_memory};
use crate::loops::MIXTURE;
use crate::{Error, Guess};

const RUNS: usize = 10;
/// Long enough for the scheduler to step in.
const RUN_TIME: Duration = Duration::from_millis(5);
/// Far above any core's skid, and slow enough not to be throttled.
const SHORTEST_PERIOD: u64 = 100_003;

/// What happens to the thread while it is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// Nothing on purpose.
    Undisturbed,
    /// The loop writes to pages that are not present.
    PageFaults,
    /// A handler interrupts it. The handler's own count is taken off.
    Signals,
    /// Another thread takes its CPU.
    Preemption,
    /// The cycle counter runs beside it.
    SecondCounter,
    /// The counter itself interrupts it.
    Overflows,
}

/// Runs of the same instructions under one condition.
#[derive(Debug, Serialize)]
pub struct Trial {
    /// The condition.
    pub condition: Condition,
    /// How often it struck; in how many runs, if it is not a thing that strikes.
    pub occurrences: u64,
    /// Each run's count, less [`Verification::count`].
    pub deviations: Vec<i64>,
    /// Why the condition could not be made.
    pub obstacle: Option<String>,
}

/// How many more events were counted between an overflow and its interrupt.
#[derive(Debug, Serialize)]
#[allow(missing_docs, reason = "they are statistics of the skid")]
pub struct Skid {
    pub least: u64,
    pub median: u64,
    pub most: u64,
}

/// How one counter behaved.
#[derive(Debug, Serialize)]
pub struct Verification {
    /// The CPU that ran the loops.
    pub cpu: u32,
    /// What it counts, if the loops can tell.
    pub guess: Option<Guess>,
    /// The least count of the undisturbed runs that come before the trials.
    pub count: u64,
    /// One for each condition; none if the loop does not make the counter count.
    pub trials: Vec<Trial>,
    /// Unknown if the trial of overflows saw none.
    pub skid: Option<Skid>,
}

impl Verification {
    /// Whether it matched a known count in every loop, to the event. Unknown if it matched none.
    pub fn is_exact(&self) -> Option<bool> {
        self.guess.as_ref().filter(|guess| guess.gigahertz.is_none()).map(|guess| guess.error == 0.0)
    }

    /// Whether every run gave the same count. Unknown if they did but a condition never struck.
    pub fn is_repeatable(&self) -> Option<bool> {
        if self.trials.iter().flat_map(|trial| &trial.deviations).any(|&deviation| deviation != 0) {
            return Some(false);
        }
        (!self.trials.is_empty() && self.trials.iter().all(|trial| trial.occurrences > 0)).then_some(true)
    }
}

/// Studies the event in user space. `companion` is another event of the same PMU, to run beside it.
pub fn verify(
    host: &Arc<dyn Host>,
    event: &PlannedEvent,
    companion: &PlannedEvent,
) -> Result<Verification, Error> {
    let mut event = event.clone();
    event.attr.sample_period = 0;
    event.attr.flags.remove(AttrFlags::FREQ);
    on_cpu_of(event.pmu.as_ref(), |cpu| {
        let counter = Counter::open(host, &event)?;
        let guess = counter.identify()?;
        let signals = Signals::new()?;
        let mut bench = Bench::new(&counter, &signals)?;
        let (mut trials, mut skids) = (Vec::new(), Vec::new());
        if bench.baseline > 0 {
            trials = vec![
                bench.trial(&counter, Condition::Undisturbed)?,
                bench.trial(&counter, Condition::PageFaults)?,
                signals.rain_on(|| bench.trial(&counter, Condition::Signals))??,
                beside_rival(|| bench.trial(&counter, Condition::Preemption))??,
                or_obstacle(Condition::SecondCounter, bench.beside(host, &counter, companion))?,
            ];
            // Some events fit only one counter.
            drop(counter);
            trials.push(or_obstacle(Condition::Overflows, bench.overflow(host, &event, &mut skids))?);
        }
        skids.sort_unstable();
        let skid = skids.last().map(|&most| Skid { least: skids[0], median: skids[skids.len() / 2], most });
        Ok(Verification { cpu, guess, count: bench.baseline, trials, skid })
    })
}

fn or_obstacle(condition: Condition, trial: Result<Trial, Error>) -> Result<Trial, Error> {
    match trial {
        Err(Error::Unsupported(cause)) => {
            Ok(Trial { condition, occurrences: 0, deviations: Vec::new(), obstacle: Some(cause) })
        }
        other => other,
    }
}

/// The mixed loop at a fixed length, and what it counts when left alone.
struct Bench<'a> {
    signals: &'a Signals,
    memory: Vec<u8>,
    baseline: u64,
    /// What a handler and the return from it count.
    per_signal: i64,
}

/// Not inlined, so that every run has the same instructions around the loop.
#[inline(never)]
fn run(counter: &Counter, signals: &Signals, memory: &mut [u8]) -> Result<u64, Error> {
    Ok(counter.measure(|| signals.admit(|| MIXTURE.run(memory)))?.count)
}

impl<'a> Bench<'a> {
    fn new(counter: &Counter, signals: &'a Signals) -> Result<Self, Error> {
        let mut memory = vec![1; 1 << 14];
        let time = |memory: &mut [u8]| {
            let start = Instant::now();
            MIXTURE.run(memory);
            start.elapsed()
        };
        while memory.len() < 1 << 24 && time(&mut memory).min(time(&mut memory)) < RUN_TIME {
            memory.resize(memory.len() * 3 / 2, 1);
        }
        // A signal that is already waiting interrupts nothing, so it shows the handler's count alone.
        let least = |memory: &mut [u8], has_signal: bool| {
            (0..RUNS).try_fold(u64::MAX, |least, _| {
                has_signal.then(|| signals.send_one()).transpose()?;
                Ok::<_, Error>(least.min(run(counter, signals, memory)?))
            })
        };
        let per_signal = least(&mut memory[..1], true)? as i64 - least(&mut memory[..1], false)? as i64;
        let baseline = least(&mut memory, false)?;
        Ok(Self { signals, memory, baseline, per_signal })
    }

    fn trial(&mut self, counter: &Counter, condition: Condition) -> Result<Trial, Error> {
        let mut trial = Trial { condition, occurrences: 0, deviations: Vec::new(), obstacle: None };
        for _ in 0..RUNS {
            let before = Tally::now()?;
            let count = if condition == Condition::PageFaults {
                with_fresh_memory(self.memory.len(), |memory| run(counter, self.signals, memory))??
            } else {
                run(counter, self.signals, &mut self.memory)?
            };
            let after = Tally::now()?;
            let signals = after.signals - before.signals;
            trial.deviations.push(count as i64 - signals as i64 * self.per_signal - self.baseline as i64);
            trial.occurrences += match condition {
                Condition::PageFaults => after.faults - before.faults,
                Condition::Signals => signals,
                Condition::Preemption => after.preemptions - before.preemptions,
                _ => 1,
            };
        }
        Ok(trial)
    }

    fn beside(
        &mut self,
        host: &Arc<dyn Host>,
        counter: &Counter,
        companion: &PlannedEvent,
    ) -> Result<Trial, Error> {
        let mut trial = None;
        Counter::open(host, companion)?
            .measure(|| trial = Some(self.trial(counter, Condition::SecondCounter)))?;
        trial.expect("measuring does the work")
    }

    /// A sample carries the count at the time of the interrupt.
    fn overflow(
        &mut self,
        host: &Arc<dyn Host>,
        event: &PlannedEvent,
        skids: &mut Vec<u64>,
    ) -> Result<Trial, Error> {
        if event.pmu.is_none() {
            return Err(Error::Unsupported("a software event has no overflow interrupt".into()));
        }
        let mut event = event.clone();
        let period = (self.baseline / 8).max(SHORTEST_PERIOD);
        (event.attr.sample_period, event.attr.sample_type) = (period, SampleType::READ);
        event.attr.read_format = FORMAT;
        let counter = Counter::open(host, &event)?;
        let (mut ring, mut bytes) = (counter.handle.map_ring(2)?, Vec::new());
        let trial = self.trial(&counter, Condition::Overflows)?;
        ring.drain(&mut bytes, 0);
        let records = Records::new(&bytes, ByteOrder::NATIVE).map(|(_, record)| record);
        // Throttling starts the period anew.
        let samples = records.take_while(|record| record.kind == RecordType::SAMPLE);
        let counts =
            samples.filter_map(|record| Sample::parse(&record, &event.attr).ok()?.counters.iter().next());
        skids.extend(skids_of(counts.map(|count| count.value), period));
        Ok(Trial { occurrences: skids.len() as u64, ..trial })
    }
}

/// The kernel aims each overflow one period past the last aim, unless that is already behind.
fn skids_of(counts: impl Iterator<Item = u64>, period: u64) -> impl Iterator<Item = u64> {
    counts.scan(period, move |aim, count| {
        let skid = count.saturating_sub(*aim);
        *aim = period + if skid < period { *aim } else { count };
        Some(skid)
    })
}

#[test]
fn a_skid_may_exceed_the_period() {
    assert_eq!(skids_of([103, 200, 550, 657].into_iter(), 100).collect::<Vec<_>>(), [3, 0, 250, 7]);
}
