//! What `resctrl --watch` prints at each interval: every group's own use, the busiest first.

use std::io::{self, Write};
use std::time::Duration;

use ferf_resctrl::{Layout, Mount, Share, Value, sum};
use serde_json::json;

use super::{figure, number, shown, with_gaps, write_table};

/// One figure of each group.
struct Field {
    title: String,
    key: String,
    size: f64,
    is_level: bool,
    /// The columns that it is the sum of.
    columns: Vec<usize>,
}

/// Prints rankings: rates summed over the domains, and then levels for each domain.
pub struct Printer {
    fields: Vec<Field>,
}

/// One interval.
pub struct Ranked<'a> {
    /// When it ended, after the start.
    pub end: Duration,
    /// How long it lasted.
    pub length: Duration,
    /// The groups, in order.
    pub rows: &'a [Share<'a>],
}

impl Printer {
    /// For values in this layout.
    pub fn new(mount: &Mount, layout: &Layout) -> Self {
        let mut fields = Vec::new();
        for (index, event) in layout.events.iter().enumerate() {
            let (name, unit, size) = shown(&event.name, event.unit, event.is_level);
            let columns = (0..layout.columns.len()).filter(|&column| layout.columns[column].event == index);
            let field = |title, key, columns| Field { title, key, size, is_level: event.is_level, columns };
            if event.is_level {
                let label =
                    if event.name == ferf_resctrl::OCCUPANCY { unit } else { format!("{name} {unit}") };
                fields.extend(columns.map(|column| {
                    let domain = &mount.domains[layout.columns[column].domain].name;
                    field(format!("{domain} {label}"), format!("{} {domain}", event.name), vec![column])
                }));
            } else {
                fields.push(field(format!("{name} {unit}"), format!("{}/s", event.name), columns.collect()));
            }
        }
        fields.sort_by_key(|field| field.is_level);
        Self { fields }
    }

    /// A table.
    pub fn write_text(&self, out: &mut dyn Write, ranked: &Ranked<'_>) -> io::Result<()> {
        let mut rows = Vec::with_capacity(1 + ranked.rows.len());
        let titles = self.fields.iter().map(|field| field.title.clone());
        rows.push(
            [format!("# group, at {:.3} s", ranked.end.as_secs_f64())].into_iter().chain(titles).collect(),
        );
        for (group, values) in ranked.rows {
            let cells =
                self.fields.iter().map(|field| figure(field.value(values, ranked.length), field.size));
            rows.push([group.name()].into_iter().chain(cells).collect());
        }
        write_table(out, &rows, 1)?;
        writeln!(out)
    }

    /// An object on one line.
    pub fn write_json(&self, out: &mut dyn Write, ranked: &Ranked<'_>) -> io::Result<()> {
        let row = |(group, values): &Share<'_>| {
            let cells =
                self.fields.iter().map(|field| (&*field.key, field.value(values, ranked.length).map(number)));
            let mut row = with_gaps(cells);
            row["name"] = group.name().into();
            row
        };
        let mut line = json!({"time": ranked.end.as_secs_f64(), "seconds": ranked.length.as_secs_f64()});
        line["groups"] = ranked.rows.iter().map(row).collect();
        writeln!(out, "{line}")
    }
}

impl Field {
    fn value(&self, values: &[Value], length: Duration) -> Value {
        let total = sum(self.columns.iter().map(|&column| values[column]))?;
        Ok(if self.is_level { total } else { total / length.as_secs_f64() })
    }
}
