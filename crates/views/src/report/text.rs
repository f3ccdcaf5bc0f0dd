//! A report as `perf report --stdio` prints it.

use std::cmp::Reverse;
use std::io::{self, Write};

use ferf_analysis::{Cell, CodeKey, Row, SortKey, Table, Value};

use super::columns::Column;
use super::graph::GraphText;
use super::{Report, Section};
use crate::digits::{self, pad, right_aligned};
use crate::notes;

/// How far each level of a hierarchy is indented.
const INDENT: usize = 3;

/// A column of numbers, with one for each event of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// The share of the row and of all that it calls.
    Children,
    /// The row's own share.
    Own,
    /// Its number of samples.
    Samples,
    /// The sum of their periods.
    Period,
}

impl Figure {
    /// The figure whose name in perf starts with `name`.
    pub fn named(name: &str) -> Option<Self> {
        let names = [
            ("overhead", Self::Own),
            ("overhead_children", Self::Children),
            ("sample", Self::Samples),
            ("period", Self::Period),
        ];
        names.into_iter().find(|(known, _)| known.starts_with(name)).map(|(_, figure)| figure)
    }

    fn of(self, cell: &Cell) -> u64 {
        match self {
            Self::Children => cell.children.period,
            Self::Own | Self::Period => cell.own.period,
            Self::Samples => cell.own.samples,
        }
    }

    fn width(self) -> usize {
        if matches!(self, Self::Children | Self::Own) { 8 } else { 12 }
    }
}

/// Prints the report.
pub fn write_text(out: &mut dyn Write, report: &Report<'_>) -> io::Result<()> {
    let spec = report.spec;
    if !spec.is_quiet {
        for (column, value) in
            spec.columns.iter().filter_map(|column| Some((column, report.sole_value(column)?)))
        {
            writeln!(out, "# {}: {}", column.name, ferf_abi::printable(value.as_bytes()))?;
        }
        writeln!(out, "#\n# Total Lost Samples: {}\n#", report.profile.summary.lost())?;
    }
    for section in report.sections() {
        if !spec.is_quiet {
            write_section_header(out, report, &section)?;
        }
        let levels = if spec.is_hierarchy { 1 } else { spec.columns.len() }..=spec.columns.len();
        let specs: Vec<_> = levels.map(|keys| spec.table(keys)).collect();
        let tables: Vec<_> = specs
            .iter()
            .map(|spec| Table::new(report.profile, report.names, spec, &section.events))
            .collect();
        let Some(table) = tables.last() else { continue };
        let layout = Layout::new(report, &section, table);
        let mut text = Vec::new();
        if spec.is_hierarchy {
            layout.hierarchy(&mut text, &tables);
            out.write_all(&text)?;
        } else {
            layout.headings(&mut text);
            out.write_all(&text)?;
            let mut rows: Vec<Row<'_>> = report.shown_rows(&section, table).collect();
            if let Some(figure) = spec.order {
                rows.sort_by_key(|row| Reverse(figure.of(&row.cells()[0])));
            }
            table.map_rows(&rows, |rows| layout.rows(rows), |text| out.write_all(&text))?;
        }
        out.write_all(b"\n\n")?;
    }
    let notes = if spec.is_quiet { Vec::new() } else { notes::about_profile(report.profile, report.names) };
    if !notes.is_empty() {
        writeln!(out, "#\n# {}\n#", notes.join("\n# "))?;
    }
    Ok(())
}

fn write_section_header(out: &mut dyn Write, report: &Report<'_>, section: &Section) -> io::Result<()> {
    let sum = |part: fn(&ferf_analysis::Weight) -> u64| {
        section.totals.iter().map(part).fold(0, u64::saturating_add)
    };
    let (mut samples, mut unit) = (sum(|total| total.samples) as f64, ' ');
    for larger in ['K', 'M', 'G'] {
        if samples > 1000.0 {
            (samples, unit) = (samples / 1000.0, larger);
        }
    }
    let plural = if section.is_group { "s" } else { "" };
    write!(out, "# Samples: {}{unit} of event{plural} '{}'", samples as u64, section.title)?;
    if let Some(times) = &report.spec.time_text {
        write!(out, " (time slices: {times})")?;
    }
    writeln!(out, "\n# Event count (approx.): {}\n#", sum(|total| total.period))
}

struct Layout<'a> {
    report: &'a Report<'a>,
    section: &'a Section,
    figures: Vec<(Figure, &'static str)>,
    /// For each of the report's columns, its width, unless it is left out.
    widths: Vec<Option<usize>>,
    separator: &'a str,
}

impl<'a> Layout<'a> {
    fn new(report: &'a Report<'a>, section: &'a Section, table: &Table<'_>) -> Self {
        let (spec, wording) = (report.spec, report.wording());
        let heading = |figure| match figure {
            Figure::Children => "Children",
            Figure::Own if spec.children && !spec.is_hierarchy => "Self",
            Figure::Own => "Overhead",
            Figure::Samples => "Samples",
            Figure::Period => "Period",
        };
        let mut widths: Vec<usize> =
            spec.columns.iter().map(|column| column.heading(&section.events).len()).collect();
        let (mut has_unnamed, mut scratch) = (false, Vec::new());
        for row in table.unordered_rows() {
            for ((width, column), value) in widths.iter_mut().zip(&spec.columns).zip(row.values()) {
                *width = wording.width(column.key, value, &mut scratch).max(*width);
                has_unnamed |= matches!(value, Value::Function(function) if function.name.is_err());
            }
        }
        let width = |(column, width): (&Column, usize)| match column.key {
            _ if report.sole_value(column).is_some() && !spec.is_hierarchy => None,
            _ if let Some(field) = column.field(&section.events) => {
                // perf leaves room for a string's whole array, and for a number in hex.
                field
                    .map(|field| width.max(if field.is_text() { field.size() } else { 2 * field.size() + 2 }))
            }
            SortKey::Code(CodeKey::Dso) if has_unnamed => Some(width.max(wording.address_digits)),
            _ => Some(width),
        };
        Self {
            report,
            section,
            figures: spec.figures.iter().map(|&figure| (figure, heading(figure))).collect(),
            widths: spec.columns.iter().zip(widths).map(width).collect(),
            separator: spec.separator.as_deref().unwrap_or("  "),
        }
    }

    fn figure_width(&self, figure: Figure) -> usize {
        figure.width() * self.section.events.len()
    }

    fn shown_columns(&self) -> impl Iterator<Item = (&Column, usize)> {
        self.report
            .spec
            .columns
            .iter()
            .zip(&self.widths)
            .filter_map(|(column, width)| Some((column, (*width)?)))
    }

    fn headings(&self, out: &mut Vec<u8>) {
        if self.report.spec.is_quiet {
            return;
        }
        let figures =
            self.figures.iter().map(|&(figure, heading)| format!("{heading:>0$}", self.figure_width(figure)));
        let columns = self.shown_columns().map(|(column, width)| {
            let heading = column.heading(&self.section.events);
            let room = " ".repeat(width - heading.len());
            if column.field(&[]).is_some() { format!("{room}{heading}") } else { format!("{heading}{room}") }
        });
        let headings: Vec<String> = figures.chain(columns).collect();
        let _ = writeln!(out, "# {}", headings.join(self.separator));
        if self.report.spec.separator.is_none() {
            let dots: Vec<String> = headings.iter().map(|heading| ".".repeat(heading.len())).collect();
            let _ = writeln!(out, "# {}\n#", dots.join("  "));
        }
    }

    fn rows(&self, rows: &[Row<'_>]) -> Vec<u8> {
        let mut out = Vec::with_capacity(128 * rows.len());
        for &row in rows {
            self.figures(&mut out, row.cells());
            let last = self.widths.len() - 1;
            for (index, value) in row.values().enumerate() {
                if let Some(width) = self.widths[index] {
                    let is_ragged = index == last && self.report.spec.columns[index].is_ragged();
                    self.value(&mut out, row, index, value, if is_ragged { 0 } else { width });
                }
            }
            out.push(b'\n');
            self.graph(&mut out, row);
        }
        out
    }

    fn figures(&self, out: &mut Vec<u8>, cells: &[Cell]) {
        let is_aligned = self.report.spec.separator.is_none();
        for (index, &(figure, _)) in self.figures.iter().enumerate() {
            if is_aligned || index > 0 {
                out.extend_from_slice(self.separator.as_bytes());
            }
            let (start, width) = (out.len(), if is_aligned { figure.width() - 1 } else { 1 });
            for (cell, total) in cells.iter().zip(&self.section.totals) {
                out.push(b' ');
                match figure {
                    Figure::Samples | Figure::Period => digits::decimal(out, figure.of(cell), width),
                    Figure::Children | Figure::Own => {
                        digits::hundredths(out, digits::percent(figure.of(cell), total.period), width - 1);
                        out.push(b'%');
                    }
                }
            }
            pad(out, self.figure_width(figure).saturating_sub(out.len() - start));
        }
    }

    fn value(&self, out: &mut Vec<u8>, row: Row<'_>, column: usize, value: Value<'_>, width: usize) {
        let spec = self.report.spec;
        let is_caller = row.cells().iter().all(|cell| cell.own.samples == 0);
        out.extend_from_slice(self.separator.as_bytes());
        let start = out.len();
        self.report.wording().value(out, spec.columns[column].key, value, is_caller);
        if let Some(separator) = spec.separator.as_deref().and_then(|separator| separator.chars().next()) {
            let text = String::from_utf8_lossy(&out.split_off(start)).replace(separator, ".");
            out.extend_from_slice(text.as_bytes());
        }
        let room = width.saturating_sub(out.len() - start);
        pad(out, room);
        if spec.columns[column].field(&[]).is_some() {
            out[start..].rotate_right(room);
        }
    }

    fn graph(&self, out: &mut Vec<u8>, row: Row<'_>) {
        if let Some((style, graph)) = self.report.spec.graph.zip(row.call_graph()) {
            GraphText {
                out,
                wording: self.report.wording(),
                style,
                graph: &graph,
                total: self.section.totals[0].period,
            }
            .write();
        }
    }

    /// `tables` has one table for each level, with one more key than the last.
    fn hierarchy(&self, out: &mut Vec<u8>, tables: &[Table<'_>]) {
        let indent = INDENT * (tables.len() - 1);
        if !self.report.spec.is_quiet {
            self.hierarchy_headings(out, indent);
        }
        let mut below = foldhash::HashMap::<Vec<Value<'_>>, Vec<Row<'_>>>::default();
        for (depth, table) in tables.iter().enumerate() {
            for row in self.report.shown_rows(self.section, table) {
                below.entry(row.values().take(depth).collect()).or_default().push(row);
            }
        }
        let mut to_print: Vec<Row<'_>> =
            below.get(&Vec::new()).into_iter().flatten().rev().copied().collect();
        while let Some(row) = to_print.pop() {
            let values: Vec<Value<'_>> = row.values().collect();
            let depth = values.len() - 1;
            pad(out, INDENT * depth);
            self.figures(out, row.cells());
            pad(out, if self.report.spec.separator.is_none() { indent } else { 0 });
            let is_ragged = self.report.spec.columns[depth].is_ragged();
            self.value(
                out,
                row,
                depth,
                values[depth],
                self.widths[depth].filter(|_| !is_ragged).unwrap_or(0),
            );
            out.push(b'\n');
            match below.get(&values) {
                Some(rows) => to_print.extend(rows.iter().rev()),
                None if values.len() == tables.len() => self.graph(out, row),
                None => {
                    let figures: usize =
                        self.figures.iter().map(|&(figure, _)| self.figure_width(figure) + 2).sum();
                    pad(out, indent + INDENT * (depth + 1) + figures + 2);
                    let _ = writeln!(out, "no entry >= {:.2}%", self.report.spec.percent_limit);
                }
            }
        }
    }

    fn hierarchy_headings(&self, out: &mut Vec<u8>, indent: usize) {
        out.extend_from_slice(b"# ");
        pad(out, indent);
        for &(figure, heading) in &self.figures {
            right_aligned(out, heading, self.figure_width(figure));
            out.extend_from_slice(self.separator.as_bytes());
        }
        let heading = self
            .shown_columns()
            .map(|(column, _)| column.heading(&self.section.events).trim().to_owned())
            .collect::<Vec<_>>()
            .join(" / ");
        let figures: usize = self.figures.iter().map(|&(figure, _)| self.figure_width(figure) + 2).sum();
        let widest = self
            .shown_columns()
            .enumerate()
            .map(|(depth, (_, width))| INDENT * depth + width)
            .fold(heading.len(), usize::max);
        let _ = writeln!(out, "{heading}\n# {}  {}\n#", ".".repeat(indent + figures - 2), ".".repeat(widest));
    }
}
