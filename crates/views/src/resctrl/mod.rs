//! Cache occupancy and memory bandwidth: the groups that exist, their ranking, and a recording's intervals.

pub mod groups;
pub mod intervals;
pub mod ranking;
pub mod tracks;

use std::io::{self, Write};

use ferf_abi::printable;
use ferf_resctrl::{Gap, LOCAL, OCCUPANCY, REMOTE, TOTAL, Value};
use serde_json::{Map, json};

/// How an event is shown to people: a short name, a unit, and how many of the event's own make one.
fn shown<'a>(event: &'a str, unit: &str, is_level: bool) -> (&'a str, String, f64) {
    let short = [(TOTAL, "total"), (LOCAL, "local"), (REMOTE, "remote"), (OCCUPANCY, "occupancy")];
    let name = short.iter().find(|(long, _)| *long == event).map_or(event, |(_, short)| short);
    let (unit, size) = scale(unit, is_level);
    (name, unit, size)
}

/// The unit in which people are shown a level or a rate, and how many of `unit` make one.
pub fn scale(unit: &str, is_level: bool) -> (String, f64) {
    match (unit, is_level) {
        ("bytes", true) => ("MiB".into(), f64::from(1 << 20)),
        ("bytes", false) => ("MB/s".into(), 1e6),
        ("Joules", false) => ("W".into(), 1.0),
        (_, true) => (unit.into(), 1.0),
        (_, false) => (format!("{unit}/s"), 1.0),
    }
}

fn figure(value: Value, size: f64) -> String {
    value.map_or_else(|gap| format!("<{}>", gap.reason()), |value| crate::digits::fixed(value / size, 1))
}

/// Whole numbers are written without a point.
fn number(value: f64) -> serde_json::Value {
    if value.fract() == 0.0 && (0.0..1e18).contains(&value) { json!(value as u64) } else { json!(value) }
}

/// An object with each value under its name. One that is unknown is null, and has its reason under `gaps`.
fn with_gaps<'a>(
    values: impl Iterator<Item = (&'a str, Result<serde_json::Value, Gap>)>,
) -> serde_json::Value {
    let (mut object, mut gaps) = (Map::new(), Map::new());
    for (name, value) in values {
        gaps.extend(value.as_ref().err().map(|gap| (name.into(), gap.reason().into())));
        object.insert(name.into(), value.unwrap_or_default());
    }
    object.extend((!gaps.is_empty()).then(|| ("gaps".into(), gaps.into())));
    object.into()
}

/// Writes rows in columns. The first `left` are aligned to the left, and the rest to the right.
fn write_table(out: &mut dyn Write, rows: &[Vec<String>], left: usize) -> io::Result<()> {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = cell.chars().count().max(widths[column]);
    }
    let mut line = Vec::new();
    for row in rows {
        line.clear();
        for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
            let align =
                if column < left { crate::digits::left_aligned } else { crate::digits::right_aligned };
            align(&mut line, cell, *width);
            line.extend(b"  ");
        }
        writeln!(out, "{}", printable(line.trim_ascii_end()))?;
    }
    Ok(())
}
