//! Counts as one JSON object on each line. As in perf, counts and metrics are strings.

use std::fmt::{Display, Write};

use ferf_counts::{Row, Scope};

use super::{Comment, Grid, Line, Period, Table, percent_running, reason, seconds, value};
use crate::digits::fixed;

pub(super) fn lines(table: &Table, lines: &[&Line]) -> Vec<String> {
    let mut objects = Vec::with_capacity(lines.len());
    for Line { row, comments } in lines {
        let mut object = Object::of(table, row);
        object.text("counter-value", &value(row).map_or_else(String::from, |value| fixed(value, 6)));
        object.text("unit", &row.unit).text("event", &row.name);
        row.tags.iter().for_each(|(kind, name)| _ = object.text(kind, name));
        table.cgroup(row).inspect(|name| _ = object.text("cgroup", name));
        row.noise.inspect(|percent| _ = object.number("variance", fixed(*percent, 2)));
        object
            .number("event-runtime", row.raw.running)
            .number("pcnt-running", fixed(percent_running(row), 2));
        reason(row).inspect(|reason| _ = object.text("reason", reason));
        comments.first().inspect(|comment| _ = object.metric(comment));
        objects.push(object.end());
        objects.extend(comments.iter().skip(1).map(|comment| Object::of(table, row).metric(comment).end()));
    }
    objects
}

pub(super) fn grid(table: &Table, grid: &Grid<'_>) -> Vec<String> {
    let line = |(row, comments): &(&Row, Vec<Option<&Comment>>)| {
        let mut object = Object::of(table, row);
        table.cgroup(row).inspect(|name| _ = object.text("cgroup", name));
        for comment in comments.iter().flatten() {
            object.text(&comment.title(), comment.number().as_deref().unwrap_or("none"));
        }
        object.end()
    };
    grid.lines.iter().map(line).collect()
}

/// An object that is being written, with perf's spacing.
struct Object(String);

impl Object {
    /// One that starts with the time and the slot.
    fn of(table: &Table, row: &Row) -> Self {
        let mut this = Self(String::with_capacity(320) + "{");
        if let Period::Interval(end) = table.period {
            this.number("interval", seconds(end));
        }
        let label = &row.slot.label;
        match (table.scope, label.strip_prefix("CPU")) {
            (Scope::Whole, _) => &mut this,
            (Scope::Thread, _) => this.text("thread", label),
            (Scope::Cpu, Some(cpu)) => this.text("cpu", cpu),
            (Scope::Cpu, None) => this.text("core", label),
            _ => this.text(table.slot_title(), label),
        };
        if table.scope.is_part_of_machine() {
            this.number("counters", row.readings);
        }
        this
    }

    fn metric(&mut self, comment: &Comment) -> &mut Self {
        self.text("metric-value", &comment.value.map_or_else(|| "nan".into(), |value| fixed(value, 6)));
        self.text("metric-unit", &comment.title());
        let Some(is_bad) = comment.is_bad else { return self };
        self.text("metric-threshold", if is_bad { "bad" } else { "good" })
    }

    fn text(&mut self, key: &str, value: &str) -> &mut Self {
        self.key(key).quoted(value)
    }

    fn number(&mut self, key: &str, value: impl Display) -> &mut Self {
        let _ = write!(self.key(key).0, "{value}");
        self
    }

    fn key(&mut self, key: &str) -> &mut Self {
        self.0 += if self.0.len() > 1 { ", " } else { "" };
        self.quoted(key).0 += " : ";
        self
    }

    fn quoted(&mut self, text: &str) -> &mut Self {
        if text.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {
            self.0.extend(["\"", text, "\""]);
        } else {
            self.0 += &serde_json::Value::from(text).to_string();
        }
        self
    }

    fn end(&mut self) -> String {
        std::mem::take(&mut self.0) + "}"
    }
}
