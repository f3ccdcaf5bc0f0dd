//! A line for each turn on a CPU.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::RangeInclusive;

use ferf_analysis::Filter;
use ferf_analysis::sched::{Happening, Moment, Runtimes, Thread, Turn};

use super::{milliseconds, timestamp};
use crate::digits::{self, left_aligned, pad};

/// What `timehist` shows.
#[derive(Clone, Debug)]
pub struct TimehistSpec {
    /// Whether there is a line for each turn.
    pub lines: bool,
    /// Whether wake-ups have lines too.
    pub wakeups: bool,
    /// Whether migrations do.
    pub migrations: bool,
    /// Whether a line names the thread that runs next.
    pub next: bool,
    /// Whether a line marks its CPU in a row of them.
    pub cpu_marks: bool,
    /// Whether a line has the thread's state, and the summary is of waits.
    pub states: bool,
    /// Whether a line has the thread's priority.
    pub priorities: bool,
    /// The processes, threads and CPUs to show.
    pub filter: Filter,
    /// The times to show. A turn is cut to them.
    pub times: RangeInclusive<u64>,
    /// How many CPUs the machine had.
    pub cpus: u32,
}

/// Prints moments as they come, and sums them.
pub struct Timehist<'a> {
    pub(super) spec: &'a TimehistSpec,
    pub(super) runtimes: Runtimes,
    /// The CPUs that switched, each with its idle task if that had a turn.
    pub(super) idle_tasks: BTreeMap<i32, Option<usize>>,
    /// The first and the last switch.
    pub(super) span: Option<(u64, u64)>,
    /// Of the column of names, which grows with them.
    pub(super) width: usize,
    has_headings: bool,
    line: Vec<u8>,
}

/// `name[tid]`, or `name[tid/pid]`.
pub(super) fn label(thread: &Thread) -> String {
    let Thread { comm, tid, .. } = thread;
    match thread.pid.filter(|pid| pid != tid) {
        _ if *tid == 0 => comm.to_string(),
        Some(pid) => format!("{comm}[{tid}/{pid}]"),
        None => format!("{comm}[{tid}]"),
    }
}

impl<'a> Timehist<'a> {
    /// One that has printed nothing.
    pub fn new(spec: &'a TimehistSpec) -> Self {
        let (runtimes, idle_tasks, line) = Default::default();
        Self { spec, runtimes, idle_tasks, span: None, width: 30, has_headings: false, line }
    }

    /// Prints a moment, if it is wanted.
    pub fn write(&mut self, out: &mut dyn Write, moment: &Moment<'_>) -> io::Result<()> {
        let (spec, thread) = (self.spec, moment.thread);
        self.line.clear();
        if spec.lines && !std::mem::replace(&mut self.has_headings, true) {
            self.headings()?;
        }
        let is_seen = spec.filter.wants_cpu(moment.cpu) && spec.times.contains(&moment.time);
        let concerns = |by| is_seen && spec.lines && (self.wants(thread) || self.wants(by));
        match moment.happening {
            Happening::Switch { turn, next, .. } if spec.filter.wants_cpu(moment.cpu) => {
                self.switch(moment, turn, next)
            }
            Happening::Wake { by } if spec.wakeups && concerns(by) => {
                self.aside(moment, by, "");
                writeln!(self.line, "awakened: {}", label(thread))?;
            }
            Happening::Migrate { by, from, to } => {
                if spec.migrations && concerns(by) {
                    self.aside(moment, by, "m");
                    writeln!(self.line, "migrated: {} cpu {from} => {to}", label(thread))?;
                }
                if is_seen {
                    self.runtimes.note_migration(thread);
                }
            }
            Happening::Lost(count) => writeln!(
                self.line,
                "{:>15} lost {count} events on cpu {}",
                timestamp(moment.time),
                moment.cpu
            )?,
            _ => {}
        }
        out.write_all(&self.line)
    }

    fn wants(&self, thread: &Thread) -> bool {
        let Filter { pids, tids, .. } = &self.spec.filter;
        (pids.is_empty() || pids.contains(&thread.pid.unwrap_or(thread.tid)))
            && (tids.is_empty() || tids.contains(&thread.tid))
    }

    /// perf's row of CPUs has one place to spare.
    fn places(&self) -> usize {
        self.spec.cpus as usize + 1
    }

    fn headings(&mut self) -> io::Result<()> {
        let (spec, places) = (self.spec, self.places());
        let digits: String = (0..places).map(|cpu| format!("{:x}", cpu % 16)).collect();
        let dashes = ["-".repeat(30), "-".repeat(places)];
        let rule = |width: usize| &dashes[0][..width];
        let rows = [
            ["time", "cpu", &digits, "task name", "prio", "wait time", "sch delay", "run time", "state"],
            ["", "", "", "[tid/pid]", "", "(msec)", "(msec)", "(msec)", ""],
            [rule(15), rule(6), &dashes[1], rule(30), rule(8), rule(9), rule(9), rule(9), rule(5)],
        ];
        let only_if = |is_shown: bool, text: String| if is_shown { text } else { String::new() };
        for [time, cpu, marks, task, priority, wait, delay, run, state] in rows {
            let marks = only_if(spec.cpu_marks, format!(" {marks:places$} "));
            let priority = only_if(spec.priorities, format!("  {priority:8}"));
            let state = only_if(spec.states && !state.is_empty(), format!("  {state}"));
            writeln!(
                self.line,
                "{time:>15} {cpu:>6} {marks} {task:30}{priority}  {wait:>9}  {delay:>9}  {run:>9}{state}"
            )?;
        }
        Ok(())
    }

    /// The time, the CPU and the thread.
    fn start(&mut self, time: u64, cpu: i32, mark: &str, name: &str) {
        let places = self.places();
        let line = &mut self.line;
        digits::decimal(line, time / 1_000_000_000, 8);
        line.push(b'.');
        digits::zero_padded::<6>(line, (time % 1_000_000_000 / 1000) as u32);
        let _ = write!(line, " [{cpu:04}] ");
        if self.spec.cpu_marks {
            let (margin, place) = (if mark == "m" { 2 } else { 1 }, (cpu as usize).min(places - 1));
            pad(line, margin + place);
            left_aligned(line, mark, places - place + margin);
        }
        self.width = self.width.max(name.len());
        line.push(b' ');
        left_aligned(line, name, self.width);
        line.push(b' ');
    }

    fn aside(&mut self, moment: &Moment<'_>, by: &Thread, mark: &str) {
        self.start(moment.time, moment.cpu, mark, &label(by));
        pad(&mut self.line, 34);
    }

    fn switch(&mut self, moment: &Moment<'_>, mut turn: Turn<'_>, next: &Thread) {
        let (spec, thread) = (self.spec, moment.thread);
        let (begin, end) = (moment.time - turn.run.unwrap_or(0), moment.time.min(*spec.times.end()));
        if end < *spec.times.start() || begin > end {
            return;
        }
        turn.run = turn.run.map(|_| end - begin.max(*spec.times.start()));
        self.span = Some((self.span.map_or(end, |(first, _)| first), end));
        let idle_task = self.idle_tasks.entry(moment.cpu).or_default();
        *idle_task = idle_task.or((thread.tid == 0).then_some(thread.index));
        if !self.wants(thread) {
            return;
        }
        self.runtimes.note_turn(thread, &turn);
        if spec.lines {
            let (mark, name) = if thread.tid == 0 { ("i", "<idle>".into()) } else { ("s", label(thread)) };
            self.start(end, moment.cpu, mark, &name);
            let _ = self.turn(thread, &turn, next);
        }
    }

    fn turn(&mut self, thread: &Thread, turn: &Turn<'_>, next: &Thread) -> io::Result<()> {
        let (spec, line, width) = (self.spec, &mut self.line, self.width);
        if spec.priorities {
            let before = turn.arrival.priority.filter(|&before| before != turn.priority);
            let before = before.map_or(String::new(), |before| format!("{before}->"));
            write!(line, " {:8} ", format!("{before}{}", turn.priority))?;
        }
        [turn.arrival.wait, turn.arrival.delay, turn.run]
            .into_iter()
            .for_each(|time| milliseconds(line, time, 6));
        if spec.states {
            write!(line, " {:>5} ", if thread.tid == 0 { 'I' } else { turn.state })?;
        }
        if spec.next {
            write!(line, " {:width$}", format!("next: {}[{}]", turn.next_comm(), next.tid))?;
        } else if spec.wakeups {
            pad(line, width + 2);
        }
        if let Some(callers) = turn.callers.filter(|_| thread.tid != 0) {
            write!(line, "   {callers}")?;
        }
        writeln!(line)
    }
}
