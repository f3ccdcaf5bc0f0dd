//! Counts for people.

use std::time::Duration;

use ferf_counts::{Mean, Row, Scope};

use super::{
    Comment, Grid, Line, Period, Table, clean, count, percent_running, reason, seconds, tagged_name,
};

const COUNT_WIDTH: usize = 18;
const NAME_WIDTH: usize = 32;
const COMMENT_WIDTH: usize = 38;
const GRID_WIDTH: usize = 20;

/// How a locale writes numbers.
#[derive(Clone, Debug)]
pub struct Marks {
    /// What comes before the fraction.
    pub decimal: String,
    /// What comes between groups of three digits.
    pub thousands: String,
}

impl Marks {
    fn point(&self, number: &str) -> String {
        number.replace('.', &self.decimal)
    }

    fn grouped(&self, number: &str) -> String {
        let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
        let groups: Vec<_> = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
        groups.join(&self.thousands) + &self.point(fraction)
    }
}

/// How long a measurement took.
#[derive(Clone, Debug, Default)]
pub struct Times {
    /// The time of each run.
    pub elapsed: Vec<Duration>,
    /// The user and system time of the command, if there was one.
    pub cpu: Option<[Duration; 2]>,
    /// Whether to list the runs.
    pub lists_runs: bool,
}

pub(super) fn lines(table: &Table, lines: &[&Line], marks: &Marks) -> Vec<String> {
    let unit_width = lines.iter().map(|line| line.row.unit.len()).fold(4, usize::max);
    let tagged = lines.iter().filter(|line| !line.row.tags.is_empty());
    let name_width = tagged.map(|line| tagged_name(&line.row).len()).fold(NAME_WIDTH, usize::max);
    let mut text = Vec::new();
    if table.has_head && matches!(table.period, Period::Interval(_)) {
        text.push(format!("{} {:>COUNT_WIDTH$} {:>unit_width$} events", head(table), "counts", "unit"));
    }
    for Line { row, comments } in lines {
        let count = count(row).map_or_else(String::from, |number| marks.grouped(&number));
        let (start, unit, name) = (start(table, row), clean(&row.unit), tagged_name(row));
        let mut line = format!("{start}{count:>COUNT_WIDTH$} {unit:unit_width$} {name:name_width$}");
        line.extend(table.cgroup(row).map(|name| format!(" {name:16}")));
        let mut comments = comments.iter().map(|one| comment(one, marks));
        let reason = reason(row).map(|reason| format!(" # {reason}"));
        line += &format!("{:COMMENT_WIDTH$}", reason.or_else(|| comments.next()).unwrap_or_default());
        for comment in comments {
            let indent = COUNT_WIDTH + name_width + unit_width + 2;
            text.push(std::mem::replace(&mut line, format!("{start}{:indent$}{comment:COMMENT_WIDTH$}", "")));
        }
        line += &noise(row.noise.unwrap_or(0.0), marks);
        if row.raw.running < row.raw.enabled {
            line += &marks.point(&format!("  ({:.2}%)", percent_running(row)));
        }
        text.push(line);
    }
    text
}

pub(super) fn grid(table: &Table, grid: &Grid<'_>, marks: &Marks) -> Vec<String> {
    let lines = grid.lines.iter().map(|(row, comments)| {
        let start =
            start(table, row) + &table.cgroup(row).map(|name| format!(" {name:16}")).unwrap_or_default();
        let number =
            |comment: &Option<&Comment>| comment.map(|comment| metric(comment, marks)).unwrap_or_default();
        (start, comments.iter().map(number).collect())
    });
    let mut lines: Vec<(String, Vec<String>)> = lines.collect();
    if table.has_head {
        let width = lines.first().map_or(0, |(start, _)| start.chars().count());
        let head = if let Period::Interval(_) = table.period { head(table) } else { String::new() };
        lines.insert(0, (format!("{head:width$}"), grid.titles.clone()));
    }
    let cell = |(cell, title): (&String, &String)| format!(" {cell:>0$}", title.len().max(GRID_WIDTH));
    lines
        .into_iter()
        .map(|(start, cells)| start + &cells.iter().zip(&grid.titles).map(cell).collect::<String>())
        .collect()
}

pub(super) fn footer(times: &Times, marks: &Marks) -> String {
    let mut mean = Mean::default();
    times.elapsed.iter().for_each(|time| mean.add(time.as_secs_f64()));
    let number = |seconds: f64| marks.point(&format!(" {seconds:17.9}"));
    let mut text = String::new();
    if times.lists_runs {
        let indent = " ".repeat(number(mean.value()).find(|digit| digit != ' ').unwrap_or(0));
        text += &format!("{indent}# Table of individual measurements:\n");
        for time in times.elapsed.iter().map(Duration::as_secs_f64) {
            let off = time - mean.value();
            let bar = "#".repeat(1 + (20.0 * off / time).abs().min(60.0) as usize);
            text += &format!("{} ({}) {bar}\n", number(time), marks.point(&format!("{off:+.9}")));
        }
        text += &format!("\n{indent}# Final result:\n");
    }
    text += &number(mean.value());
    if times.elapsed.len() > 1 {
        let error = marks.point(&format!("{:.9}", mean.error()));
        return text + &format!(" +- {error} seconds time elapsed{}\n\n", noise(mean.noise(), marks));
    }
    text += " seconds time elapsed";
    if let Some([user, system]) = times.cpu.map(|times| times.map(|time| number(time.as_secs_f64()))) {
        text += &format!("\n\n{user} seconds user\n{system} seconds sys\n");
    }
    text + "\n\n"
}

fn slot_width(scope: Scope) -> usize {
    match scope {
        Scope::Core => 18,
        Scope::Cache => 22,
        Scope::Cluster => 20,
        Scope::Die => 12,
        _ => 6,
    }
}

/// The heads of the columns that [`start`] fills in an interval.
fn head(table: &Table) -> String {
    let (title, width) = (table.slot_title(), slot_width(table.scope));
    let slot = match table.scope {
        Scope::Whole => String::new(),
        Scope::Thread => format!(" {:>16}-{:7}", "comm", "pid"),
        Scope::Cpu => format!(" {title:width$}"),
        _ => format!(" {title:width$} ctrs"),
    };
    format!("#{:>15}{slot}", "time")
}

/// The time and the slot.
fn start(table: &Table, row: &Row) -> String {
    let time = if let Period::Interval(end) = table.period {
        format!("{:>16} ", seconds(end))
    } else {
        String::new()
    };
    let (label, width) = (clean(&row.slot.label), slot_width(table.scope));
    match table.scope {
        Scope::Whole => time,
        Scope::Thread => {
            let (name, tid) = label.rsplit_once('-').unwrap_or_default();
            format!("{time}{name:>16}-{tid:7} ")
        }
        Scope::Cpu if label.starts_with("CPU") => format!("{time}{label:width$} "),
        Scope::Cpu => format!("{time}{label:0$} ", slot_width(Scope::Core)),
        _ => format!("{time}{label:width$} {:4} ", row.readings),
    }
}

fn metric(comment: &Comment, marks: &Marks) -> String {
    comment.number().map_or("nan".into(), |number| marks.point(&number))
}

fn comment(comment: &Comment, marks: &Marks) -> String {
    format!(" # {:>8} {}", metric(comment, marks), comment.title())
}

fn noise(percent: f64, marks: &Marks) -> String {
    if percent == 0.0 { String::new() } else { marks.point(&format!("  ( +-{percent:6.2}% )")) }
}
