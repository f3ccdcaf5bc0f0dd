//! Counts as `perf stat` prints them: as text, as separated values or as JSON.

mod json;
mod separated;
mod text;

use std::io::{self, Write};
use std::time::Duration;

use ferf_abi::printable;
use ferf_counts::{Count, Row, Scope};
pub use text::{Marks, Times};

use crate::digits::fixed;

/// The column heads of intervals come again after this many.
const INTERVALS_PER_HEAD: usize = 25;

/// The form of the output.
#[derive(Clone, Debug)]
pub enum Form {
    /// For people, with their locale's marks in numbers.
    Text(Marks),
    /// Fields with this between them.
    Separated(String),
    /// An object on each line.
    Json,
}

/// A metric's value, shown beside a count.
#[derive(Clone, Debug)]
pub struct Comment {
    /// The metric's name.
    pub name: String,
    /// Its unit, if it has one.
    pub unit: String,
    /// `None` if a count that it needs is unknown.
    pub value: Option<f64>,
    /// Whether it is past its threshold, if it has one.
    pub is_bad: Option<bool>,
}

/// A row, with the metrics that are shown beside it.
#[derive(Clone, Debug)]
pub struct Line {
    /// The count.
    pub row: Row,
    /// The metrics.
    pub comments: Vec<Comment>,
}

/// What the counts of some lines cover.
#[derive(Clone, Copy, Debug)]
pub enum Period {
    /// The whole measurement.
    Whole,
    /// The interval that ended this long after the start.
    Interval(Duration),
    /// The sum of the intervals, for a form that has a field for their time.
    Summary,
}

/// Prints counts.
#[derive(Clone, Debug)]
pub struct Printer {
    /// In which form.
    pub form: Form,
    /// What the rows' slots are.
    pub scope: Scope,
    /// What was counted, as in `'make all'` or `process id '12'`.
    pub subject: String,
    /// Whether to print a line of metrics for each slot, and no counts.
    pub is_metric_only: bool,
}

impl Printer {
    /// Prints the lines of the `index`th interval.
    pub fn write_interval(
        &self,
        out: &mut dyn Write,
        lines: &[Line],
        end: Duration,
        index: usize,
    ) -> io::Result<()> {
        let is_text = matches!(self.form, Form::Text(_));
        let has_head = index == 0 || is_text && index.is_multiple_of(INTERVALS_PER_HEAD);
        self.write_lines(out, lines, Period::Interval(end), has_head)
    }

    /// Prints the lines of a whole measurement.
    pub fn write_whole(
        &self,
        out: &mut dyn Write,
        lines: &[Line],
        period: Period,
        times: &Times,
    ) -> io::Result<()> {
        let Form::Text(marks) = &self.form else { return self.write_lines(out, lines, period, true) };
        let runs =
            if times.elapsed.len() > 1 { format!(" ({} runs)", times.elapsed.len()) } else { String::new() };
        writeln!(out, "\n Performance counter stats for {}{runs}:\n", printable(self.subject.as_bytes()))?;
        self.write_lines(out, lines, period, true)?;
        write!(out, "{}{}", if lines.is_empty() { "" } else { "\n" }, text::footer(times, marks))
    }

    fn write_lines(
        &self,
        out: &mut dyn Write,
        lines: &[Line],
        period: Period,
        has_head: bool,
    ) -> io::Result<()> {
        let mut lines: Vec<_> = lines.iter().collect();
        if self.scope.is_part_of_machine() || self.is_metric_only {
            lines.sort_by_key(|line| {
                (line.row.cgroup.as_ref().filter(|_| self.is_metric_only), &line.row.slot)
            });
        }
        let has_cgroups = lines.iter().any(|line| line.row.cgroup.is_some());
        let table = Table { scope: self.scope, period, has_head, has_cgroups };
        let text = if self.is_metric_only {
            let grid = Grid::new(&lines);
            match &self.form {
                Form::Text(marks) => text::grid(&table, &grid, marks),
                Form::Separated(separator) => separated::grid(&table, &grid, separator),
                Form::Json => json::grid(&table, &grid),
            }
        } else {
            match &self.form {
                Form::Text(marks) => text::lines(&table, &lines, marks),
                Form::Separated(separator) => separated::lines(&table, &lines, separator),
                Form::Json => json::lines(&table, &lines),
            }
        };
        text.iter().try_for_each(|line| writeln!(out, "{line}"))
    }
}

/// What the lines that are printed together share.
struct Table {
    scope: Scope,
    period: Period,
    has_head: bool,
    has_cgroups: bool,
}

impl Table {
    /// What perf calls the column of slots.
    fn slot_title(&self) -> &'static str {
        match self.scope {
            Scope::Whole => "",
            Scope::Thread => "comm-pid",
            Scope::Cpu => "cpu",
            Scope::Core => "core",
            Scope::Cache => "cache",
            Scope::Cluster => "cluster",
            Scope::Die => "die",
            Scope::Socket => "socket",
            Scope::Node => "node",
        }
    }

    fn cgroup(&self, row: &Row) -> Option<String> {
        self.has_cgroups.then(|| clean(row.cgroup.as_deref().unwrap_or_default()))
    }
}

/// Metrics alone: a column for each, and a line for each slot and control group.
struct Grid<'a> {
    titles: Vec<String>,
    lines: Vec<(&'a Row, Vec<Option<&'a Comment>>)>,
}

impl<'a> Grid<'a> {
    fn new(lines: &[&'a Line]) -> Self {
        let mut titles = Vec::new();
        for title in lines.iter().flat_map(|line| &line.comments).map(Comment::title) {
            if !titles.contains(&title) {
                titles.push(title);
            }
        }
        let parts =
            lines.chunk_by(|one, next| one.row.slot == next.row.slot && one.row.cgroup == next.row.cgroup);
        let lines = parts.map(|part| {
            let find = |title: &String| {
                part.iter().flat_map(|line| &line.comments).find(|one| one.title() == *title)
            };
            (&part[0].row, titles.iter().map(find).collect())
        });
        Self { lines: lines.collect(), titles }
    }
}

impl Comment {
    fn title(&self) -> String {
        if self.unit.is_empty() { clean(&self.name) } else { clean(&format!("{}  {}", self.unit, self.name)) }
    }

    fn number(&self) -> Option<String> {
        self.value.map(|value| fixed(value, if self.unit.is_empty() { 2 } else { 1 }))
    }
}

fn clean(name: &str) -> String {
    printable(name.as_bytes()).into()
}

fn seconds(time: Duration) -> String {
    format!("{}.{:09}", time.as_secs(), time.subsec_nanos())
}

/// The event's name, with what tells the row from its others.
fn tagged_name(row: &Row) -> String {
    let name = String::with_capacity(64) + &printable(row.name.as_bytes());
    row.tags.iter().fold(name, |name, (_, tag)| name + " [" + &printable(tag.as_bytes()) + "]")
}

/// What stands beside a row that was not counted.
fn reason(row: &Row) -> Option<&'static str> {
    match row.count {
        Count::NeverRanHere => Some("never ran on this kind of core"),
        Count::Gap(reason) => Some(reason),
        _ => None,
    }
}

/// The count, or why there is none.
fn count(row: &Row) -> Result<String, &'static str> {
    value(row).map(|value| fixed(value, if row.scale.fract() == 0.0 { 0 } else { 2 }))
}

fn value(row: &Row) -> Result<f64, &'static str> {
    match row.count {
        Count::Value(value) => Ok(value),
        Count::NotCounted | Count::NeverRanHere | Count::Gap(_) => Err("<not counted>"),
        Count::NotSupported => Err("<not supported>"),
    }
}

/// The share of its time in which the event had a counter. It is rounded down, so that 100 means all.
fn percent_running(row: &Row) -> f64 {
    let (running, enabled) = (u128::from(row.raw.running), u128::from(row.raw.enabled));
    if running >= enabled { 100.0 } else { (10_000 * running / enabled) as f64 / 100.0 }
}
