//! Calls counted and timed, by thread.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;

use ferf_analysis::Task;
use ferf_syscalls::{Table, errno_name};
use foldhash::HashMap;

use super::SummarySpec;
use super::lines::milliseconds;
use crate::digits::{pad, percent};

const HEADING: &str = "   syscall            calls  errors  total       min       avg       max       stddev
                                     (msec)    (msec)    (msec)    (msec)        (%)
   --------------- --------  ------ -------- --------- --------- ---------     ------";

/// One call's row.
#[derive(Default)]
struct Row {
    calls: u64,
    errors: BTreeMap<u16, u64>,
    /// The calls whose entries were seen, and their nanoseconds.
    timed: u64,
    total: u64,
    least: u64,
    most: u64,
    /// The sum of squared differences from the mean, kept by Welford's method.
    spread: f64,
}

impl Row {
    fn mean(&self) -> f64 {
        self.total as f64 / self.timed.max(1) as f64
    }

    fn time(&mut self, duration: u64) {
        let before = self.mean();
        self.least = if self.timed == 0 { duration } else { self.least.min(duration) };
        (self.timed, self.total) = (self.timed + 1, self.total.saturating_add(duration));
        self.most = self.most.max(duration);
        self.spread += (duration as f64 - before) * (duration as f64 - self.mean());
    }

    fn write(&self, out: &mut Vec<u8>, name: &str, has_errors: bool) {
        let _ = write!(out, "   {name:<15} {:>8} {:>6}", self.calls, self.errors.values().sum::<u64>());
        if self.timed == 0 {
            let _ = writeln!(out, "{0:>10}{0:>10}{0:>10}{0:>10}{0:>11}", "?");
        } else {
            for nanoseconds in [self.total, self.least, self.mean() as u64, self.most] {
                pad(out, 1);
                milliseconds(out, nanoseconds, 9);
            }
            // As in perf, this is the standard error of the mean.
            let count = self.timed as f64;
            let error = (self.spread.max(0.0) / (count - 1.0).max(1.0) / count).sqrt();
            let _ = writeln!(out, " {:9.2}%", 100.0 * error / self.mean().max(1.0));
        }
        for (errno, count) in self.errors.iter().filter(|_| has_errors) {
            let name = errno_name(*errno).map_or_else(|| format!("errno {errno}"), String::from);
            let _ = writeln!(out, "\t\t\t\t{name}: {count}");
        }
    }
}

#[derive(Default)]
struct Tally {
    name: String,
    events: u64,
    /// By table and number.
    rows: HashMap<(usize, i64), Row>,
}

pub(super) struct Tallies {
    spec: SummarySpec,
    by_thread: HashMap<i32, Tally>,
}

impl Tallies {
    pub fn new(spec: SummarySpec) -> Self {
        Self { spec, by_thread: HashMap::default() }
    }

    fn count_event(&mut self, task: &Task<'_>) -> &mut Tally {
        let tally = self.by_thread.entry(if self.spec.is_total { 0 } else { task.tid }).or_default();
        let name = task.comm();
        if tally.name != name {
            tally.name = name.into();
        }
        tally.events += 1;
        tally
    }

    /// Counts an entry, or a return in a new task, which is no call of its own.
    pub fn note(&mut self, task: &Task<'_>) {
        self.count_event(task);
    }

    pub fn add(&mut self, task: &Task<'_>, call: (usize, i64), duration: Option<u64>, errno: Option<u16>) {
        let row = self.count_event(task).rows.entry(call).or_default();
        row.calls += 1;
        duration.inspect(|&duration| row.time(duration));
        errno.inspect(|&errno| *row.errors.entry(errno).or_default() += 1);
    }

    pub fn write(&self, out: &mut Vec<u8>, tables: &[Table; 2], lost: u64) {
        let all = self.by_thread.values().map(|tally| tally.events).sum();
        let mut threads: Vec<_> = self.by_thread.iter().collect();
        threads.sort_by_key(|(tid, tally)| (tally.events, **tid));
        let _ = writeln!(out, "\n Summary of events:\n");
        if lost > 0 {
            let _ = writeln!(out, " {lost} events were lost, so these counts are too low.\n");
        }
        for (tid, Tally { name, events, rows }) in threads {
            let _ = match self.spec.is_total {
                true => writeln!(out, " total, {events} events\n\n{HEADING}"),
                false => {
                    writeln!(
                        out,
                        " {name} ({tid}), {events} events, {:.1}%\n\n{HEADING}",
                        percent(*events, all)
                    )
                }
            };
            let mut rows: Vec<_> = rows.iter().collect();
            rows.sort_by_key(|(call, row)| (Reverse(row.total), **call));
            for ((table, number), row) in rows {
                let mut name = Vec::new();
                tables[*table].write_name(*number, &mut name);
                row.write(out, &String::from_utf8_lossy(&name), self.spec.has_errors);
            }
            out.extend_from_slice(b"\n\n");
        }
    }
}
