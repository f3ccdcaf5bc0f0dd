//! Sums of a replay's moments, by thread.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use super::{Happening, Moment, Thread, Turn};

fn entry<'a, T: Default>(by_thread: &'a mut Vec<Option<T>>, thread: &Thread) -> &'a mut T {
    by_thread.resize_with(by_thread.len().max(thread.index + 1), || None);
    by_thread[thread.index].get_or_insert_default()
}

/// Times come from the file, so their sum can overflow.
fn add(total: &mut u64, time: u64) {
    *total = total.saturating_add(time);
}

/// How long one thread, or those of one name, waited for a CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Latency {
    /// How many threads it sums.
    pub threads: u64,
    /// Their CPU time.
    pub runtime: u64,
    /// The delays that were measured.
    pub count: u64,
    /// The sum of those.
    pub total: u64,
    /// The longest.
    pub longest: u64,
    /// When that one ended.
    pub longest_end: u64,
}

impl Latency {
    /// The mean delay.
    pub fn mean(&self) -> u64 {
        self.total / self.count.max(1)
    }

    fn absorb(&mut self, other: &Self) {
        (self.threads, self.count) = (self.threads + other.threads, self.count + other.count);
        add(&mut self.runtime, other.runtime);
        add(&mut self.total, other.total);
        if other.longest > self.longest {
            (self.longest, self.longest_end) = (other.longest, other.longest_end);
        }
    }
}

/// What [`Latencies::rows`] can be ordered by, the greatest first.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say what each is")]
pub enum LatencyKey {
    Mean,
    Longest,
    Count,
    Runtime,
    Id,
}

/// Every thread's delays.
#[derive(Default)]
pub struct Latencies(Vec<Option<Latency>>);

impl Latencies {
    /// Counts a moment.
    pub fn note(&mut self, moment: &Moment<'_>) {
        match moment.happening {
            Happening::Switch { next, next_delay, .. } => {
                entry(&mut self.0, moment.thread);
                let latency = entry(&mut self.0, next);
                if let Some(total) = next_delay {
                    let longest_end = moment.time;
                    latency.absorb(&Latency {
                        count: 1,
                        total,
                        longest: total,
                        longest_end,
                        ..Latency::default()
                    });
                }
            }
            Happening::Runtime(time) => add(&mut entry(&mut self.0, moment.thread).runtime, time),
            Happening::Wake { .. } => _ = entry(&mut self.0, moment.thread),
            Happening::Migrate { .. } | Happening::Lost(_) => {}
        }
    }

    /// A row for each name, or else each thread, that was delayed. A name comes with its highest id's thread.
    pub fn rows<'t>(
        &self,
        threads: &'t [Thread],
        by_name: bool,
        keys: &[LatencyKey],
    ) -> Vec<(&'t Thread, Latency)> {
        let mut rows = BTreeMap::new();
        for (thread, own) in threads.iter().zip(&self.0).filter(|(thread, _)| thread.tid != 0) {
            let Some(own) = own else { continue };
            let key = if by_name { (&*thread.comm, 0, 0) } else { ("", thread.tid, thread.index) };
            let (first, sum) = rows.entry(Reverse(key)).or_insert((thread, Latency::default()));
            *first = if thread.tid > first.tid { thread } else { first };
            sum.absorb(&Latency { threads: 1, ..*own });
        }
        let value = |(thread, latency): &(&Thread, Latency), key| match key {
            LatencyKey::Mean => latency.mean(),
            LatencyKey::Longest => latency.longest,
            LatencyKey::Count => latency.count,
            LatencyKey::Runtime => latency.runtime,
            LatencyKey::Id => thread.tid as u64,
        };
        let mut rows: Vec<_> = rows.into_values().filter(|(_, latency)| latency.count > 0).collect();
        rows.sort_by(|a, b| {
            keys.iter().fold(Ordering::Equal, |order, &key| order.then(value(b, key).cmp(&value(a, key))))
        });
        rows
    }
}

/// One thread's turns on a CPU. Times are sums of those that were measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runtime {
    /// How many it had.
    pub turns: u64,
    /// How many of those were measured.
    pub measured: u64,
    /// Their time.
    pub total: u64,
    /// The shortest and the longest.
    pub extremes: Option<(u64, u64)>,
    /// Its time asleep, in uninterruptible sleep, and preempted.
    pub waits: [u64; 3],
    /// Its time runnable.
    pub delay: u64,
    /// How often it was moved.
    pub migrations: u64,
    squares: f64,
}

impl Runtime {
    /// The standard error of the mean turn, in percent of it.
    pub fn spread(&self) -> f64 {
        if self.measured < 2 || self.total == 0 {
            return 0.0;
        }
        let (count, total) = (self.measured as f64, self.total as f64);
        let variance = (self.squares - total * total / count).max(0.0) / (count - 1.0);
        100.0 * (variance / count).sqrt() * count / total
    }
}

/// Every thread's turns.
#[derive(Default)]
pub struct Runtimes(Vec<Option<Runtime>>);

impl Runtimes {
    /// Counts a turn.
    pub fn note_turn(&mut self, thread: &Thread, turn: &Turn<'_>) {
        let runtime = entry(&mut self.0, thread);
        runtime.turns += 1;
        if let Some(run) = turn.run {
            let (least, most) = runtime.extremes.unwrap_or((run, run));
            runtime.extremes = Some((least.min(run), most.max(run)));
            runtime.measured += 1;
            runtime.squares += (run as f64).powi(2);
            add(&mut runtime.total, run);
        }
        let kind = match turn.arrival.last_state {
            Some('D') => 1,
            Some('R') => 2,
            _ => 0,
        };
        add(&mut runtime.waits[kind], turn.arrival.wait.unwrap_or(0));
        add(&mut runtime.delay, turn.arrival.delay.unwrap_or(0));
    }

    /// Counts a move to another CPU.
    pub fn note_migration(&mut self, thread: &Thread) {
        entry(&mut self.0, thread).migrations += 1;
    }

    /// A thread's sums, if it had a turn.
    pub fn of(&self, thread: usize) -> Option<&Runtime> {
        self.0.get(thread)?.as_ref().filter(|runtime| runtime.turns > 0)
    }
}
