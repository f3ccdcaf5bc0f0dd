//! Takes in intervals and runs, live or from a recording, and prints them when they are complete.

use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::Context;
use ferf_counts::{Count, Counter, Layout, Repeats, Row};
use ferf_views::stat::{Line, Period, Printer, Times};

use super::display::DisplayArgs;
use super::events::Selection;
use crate::output::CLEAR_TERMINAL;

const CANNOT_WRITE: &str = "cannot write the counts";

pub struct Results<'a> {
    display: &'a DisplayArgs,
    selection: &'a Selection,
    printer: Printer,
    out: BufWriter<Box<dyn Write>>,
    pub layout: Layout,
    pub times: Times,
    pub hides_zeros: bool,
    /// The present run, so far.
    sum: Vec<Counter>,
    runs: Repeats,
    intervals: usize,
    last_end: Duration,
}

impl<'a> Results<'a> {
    pub fn new(
        display: &'a DisplayArgs,
        selection: &'a Selection,
        printer: Printer,
        out: BufWriter<Box<dyn Write>>,
    ) -> Self {
        let (times, sum, runs, intervals, last_end) = Default::default();
        let (layout, hides_zeros) = (display.layout(), display.hide_zero_events);
        Self { display, selection, printer, out, layout, times, hides_zeros, sum, runs, intervals, last_end }
    }

    /// Adds to the present run, and returns all that it has counted.
    pub fn add(&mut self, counters: &[Counter]) -> &[Counter] {
        self.sum.iter_mut().zip(counters).for_each(|(sum, later)| sum.add(later));
        if self.sum.is_empty() {
            self.sum = counters.to_vec();
        }
        &self.sum
    }

    /// Prints what was counted between the last interval and `end`, and then the `other` rows.
    pub fn print_interval(
        &mut self,
        counters: &[Counter],
        mut other: Vec<Row>,
        end: Duration,
    ) -> anyhow::Result<()> {
        let length = end.saturating_sub(std::mem::replace(&mut self.last_end, end));
        other.splice(..0, self.layout.rows(counters));
        let lines = self.lines(other, length);
        if self.display.interval_clear {
            self.intervals = 0;
            self.out.write_all(CLEAR_TERMINAL.as_bytes()).context(CANNOT_WRITE)?;
        }
        let written = self.printer.write_interval(&mut self.out, &lines, end, self.intervals);
        self.intervals += 1;
        written.and_then(|()| self.out.flush()).context(CANNOT_WRITE)
    }

    pub fn end_run(&mut self, other: Vec<Row>, elapsed: Duration) {
        self.runs.add(self.layout.rows(&std::mem::take(&mut self.sum)).into_iter().chain(other).collect());
        self.times.elapsed.push(elapsed);
    }

    /// Prints the mean of the runs that have ended, and forgets them.
    pub fn print_runs(&mut self) -> anyhow::Result<()> {
        let (rows, runs) = (std::mem::take(&mut self.runs).rows(), self.times.elapsed.len() as u32);
        if runs == 0 || self.intervals > 0 && !self.display.summary {
            return Ok(());
        }
        let period = if self.display.summary { self.display.summary_period() } else { Period::Whole };
        let lines = self.lines(rows, self.times.elapsed.iter().sum::<Duration>() / runs);
        let written = self.printer.write_whole(&mut self.out, &lines, period, &self.times);
        self.times.elapsed.clear();
        written.and_then(|()| self.out.flush()).context(CANNOT_WRITE)
    }

    fn lines(&self, rows: Vec<Row>, elapsed: Duration) -> Vec<Line> {
        let mut lines = self.selection.lines(rows, elapsed);
        lines.retain(|Line { row, .. }| {
            !self.hides_zeros || row.raw.value > 0 || matches!(row.count, Count::NotSupported | Count::Gap(_))
        });
        lines
    }
}
