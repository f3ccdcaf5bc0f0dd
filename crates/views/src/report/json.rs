//! A report as one JSON object. docs/report.md describes it.

use std::io::{self, Write};

use ferf_analysis::{CallGraph, Cell, Dimension, Function, Line, Row, SortKey, Table, Value, Weight};
use serde_json::{Map, Value as Json, json};

use super::{Report, Section};
use crate::digits;

/// Prints the report. Rows are written one to a line as they are made, so a large report is never held whole.
pub fn write_json(out: &mut dyn Write, report: &Report<'_>) -> io::Result<()> {
    let (profile, spec) = (report.profile, report.spec);
    let summary = &profile.summary;
    let unnamed = report.names.unnamed(profile).into_iter().map(|(cause, dso, weight)| {
        json!({ "dso": dso, "samples": weight.samples, "reason": cause.reason(), "remedy": cause.remedy() })
    });
    let incomplete = summary.incomplete_stacks.iter().map(
        |(cause, stacks)| json!({ "stacks": stacks, "reason": cause.reason(), "remedy": cause.remedy() }),
    );
    let head = json!({
        "sort": spec.columns.iter().map(|column| column.name).collect::<Vec<_>>(),
        "lost_samples": summary.lost(),
        "damage": summary.damage.as_ref().map(|damage| json!({ "offset": damage.offset, "cause": damage.cause })),
        "unnamed": unnamed.collect::<Vec<_>>(),
        "incomplete_stacks": incomplete.collect::<Vec<_>>(),
    });
    open_list(out, &head, "events")?;
    let table_spec = spec.table(spec.columns.len());
    for (index, section) in report.sections().iter().enumerate() {
        let Weight { samples, period } = section.totals[0];
        let name = report.event_name(section.events[0]);
        out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        open_list(out, &json!({ "event": name, "samples": samples, "period": period }), "rows")?;
        let table = Table::new(profile, report.names, &table_spec, &section.events);
        let rows: Vec<Row<'_>> = report.shown_rows(section, &table).collect();
        let mut skipped = 1;
        let texts = |rows: &[Row<'_>]| {
            rows.iter()
                .flat_map(|&row| [",\n".to_owned(), row_json(report, section, row).to_string()])
                .collect()
        };
        table.map_rows(&rows, texts, |text: String| {
            out.write_all(&text.as_bytes()[std::mem::take(&mut skipped)..])
        })?;
        out.write_all(b"\n]}")?;
    }
    out.write_all(b"\n]}\n")
}

/// Writes an object's members, and then the start of one more that is a list.
pub(crate) fn open_list(out: &mut dyn Write, object: &Json, name: &str) -> io::Result<()> {
    let members = object.to_string();
    write!(out, "{},\"{name}\":[", &members[..members.len() - 1])
}

fn row_json(report: &Report<'_>, section: &Section, row: Row<'_>) -> Json {
    let Cell { own, children } = row.cells()[0];
    let mut object = Map::new();
    let mut weight = |prefix: &str, weight: Weight| {
        object.insert(format!("{prefix}samples"), weight.samples.into());
        object.insert(format!("{prefix}period"), weight.period.into());
        object.insert(
            format!("{prefix}percent"),
            digits::percent(weight.period, section.totals[0].period).into(),
        );
    };
    weight("", own);
    if report.spec.children {
        weight("children_", children);
    }
    for (column, value) in report.spec.columns.iter().zip(row.values()) {
        let value = match value {
            Value::Text(text) => text.into(),
            Value::Number(number) if matches!(column.key, SortKey::Sample(Dimension::Register(..))) => {
                format!("{number:#x}").into()
            }
            Value::Number(number) => number.into(),
            Value::Task(id, comm) => json!({ "id": id, "comm": comm }),
            Value::Function(function) => function_json(function, None),
            Value::Offset(function, offset) => {
                json!({ "function": function_json(function, None), "offset": offset })
            }
            Value::Line(line, _) => line_json(line),
            Value::Unknown => Json::Null,
        };
        match column.field(&section.events) {
            None => _ = object.insert(column.name.into(), value),
            Some(Some(field)) => object.entry("fields").or_insert(Json::Null)[field.name()] = value,
            Some(None) => {}
        }
    }
    object.extend(row.call_graph().map(|graph| ("call_graph".into(), graph_json(&graph))));
    object.into()
}

fn function_json(function: Function<'_>, line: Option<&Line>) -> Json {
    let mut object = json!({
        "name": function.name.ok(),
        "dso": function.dso,
        // A string, since many JSON readers round numbers this large.
        "offset": format!("{:#x}", function.offset),
        "inlined": function.is_inlined,
    });
    if let Err(cause) = &function.name {
        object["reason"] = cause.reason().into();
    }
    if let Some(line) = line {
        object["source"] = line_json(line);
    }
    object
}

fn line_json(line: &Line) -> Json {
    match line {
        Line::Known(file, line) => json!({ "file": &**file, "line": line }),
        Line::Unknown(_) => Json::Null,
    }
}

/// A flat list, since stacks are deeper than JSON readers let objects nest.
fn graph_json(graph: &CallGraph<'_>) -> Json {
    let nodes = graph.nodes.iter().map(|node| {
        let frames: Vec<Json> = node.levels.iter().map(|&(function, line)| function_json(function, line)).collect();
        json!({ "frames": frames, "samples": node.total.samples, "period": node.total.period, "children": node.children })
    });
    nodes.collect()
}
