//! Counts as one JSON object on each line. As in perf, counts and metrics are strings.

use ferf_counts::{Row, Scope};

use super::{Comment, Grid, Line, Period, Table, percent_running, reason, seconds, value};

pub(super) fn lines(table: &Table, lines: &[&Line]) -> Vec<String> {
    let mut objects = Vec::new();
    for Line { row, comments } in lines {
        let mut members = start(table, row);
        let count = value(row).map_or_else(String::from, |value| format!("{value:.6}"));
        members.extend([text("counter-value", &count), text("unit", &row.unit), text("event", &row.name)]);
        members.extend(row.tags.iter().map(|(kind, name)| text(kind, name)));
        members.extend(table.cgroup(row).map(|name| text("cgroup", &name)));
        members.extend(row.noise.map(|percent| number("variance", format_args!("{percent:.2}"))));
        members.push(number("event-runtime", row.raw.running));
        members.push(number("pcnt-running", format_args!("{:.2}", percent_running(row))));
        members.extend(reason(row).map(|reason| text("reason", reason)));
        let mut comments = comments.iter().map(metric);
        members.extend(comments.next().into_iter().flatten());
        objects.push(object(&members));
        objects.extend(comments.map(|metric| object(&[start(table, row), metric].concat())));
    }
    objects
}

pub(super) fn grid(table: &Table, grid: &Grid<'_>) -> Vec<String> {
    let line = |(row, comments): &(&Row, Vec<Option<&Comment>>)| {
        let mut members = start(table, row);
        members.extend(table.cgroup(row).map(|name| text("cgroup", &name)));
        let member =
            |comment: &&Comment| text(&comment.title(), comment.number().as_deref().unwrap_or("none"));
        members.extend(comments.iter().flatten().map(member));
        object(&members)
    };
    grid.lines.iter().map(line).collect()
}

/// The time and the slot.
fn start(table: &Table, row: &Row) -> Vec<String> {
    let time =
        if let Period::Interval(end) = table.period { Some(number("interval", seconds(end))) } else { None };
    let label = &row.slot.label;
    let slot = match table.scope {
        Scope::Whole => None,
        Scope::Thread => Some(text("thread", label)),
        Scope::Cpu => {
            Some(label.strip_prefix("CPU").map_or_else(|| text("core", label), |cpu| text("cpu", cpu)))
        }
        _ => Some(text(table.slot_title(), label)),
    };
    let readings = table.scope.is_part_of_machine().then(|| number("counters", row.readings));
    [time, slot, readings].into_iter().flatten().collect()
}

fn metric(comment: &Comment) -> Vec<String> {
    let value = comment.value.map_or("nan".into(), |value| format!("{value:.6}"));
    let mut members = vec![text("metric-value", &value), text("metric-unit", &comment.title())];
    members
        .extend(comment.is_bad.map(|is_bad| text("metric-threshold", if is_bad { "bad" } else { "good" })));
    members
}

fn text(key: &str, value: &str) -> String {
    number(key, serde_json::Value::from(value))
}

fn number(key: &str, value: impl std::fmt::Display) -> String {
    format!("{} : {value}", serde_json::Value::from(key))
}

fn object(members: &[String]) -> String {
    format!("{{{}}}", members.join(", "))
}
