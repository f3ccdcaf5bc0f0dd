//! What `list` prints, in perf's text and JSON forms.

use std::collections::BTreeSet;
use std::io::{self, Write};

use ferf_abi::printable;
use ferf_tables::{Definition, Listed, Origin};

const WIDTH: usize = 78;

/// What was found, in the order to print.
#[derive(Default)]
pub struct Listing<'a> {
    /// Events, by topic.
    pub events: Vec<&'a Listed>,
    /// Metrics, each with one of its groups, or with none.
    pub metrics: Vec<(&'a str, &'a Definition)>,
    /// Whether to show the metrics' groups alone.
    pub groups_only: bool,
}

/// How much to say of each entry.
#[derive(Clone, Copy)]
pub struct Detail {
    /// Its description.
    pub brief: bool,
    /// Its long description, where it has one.
    pub long: bool,
    /// Its encoding or formula.
    pub definition: bool,
}

impl Detail {
    fn description<'a>(self, brief: &'a str, long: &'a str) -> &'a str {
        if self.long && !long.is_empty() {
            long
        } else if self.brief {
            brief
        } else {
            ""
        }
    }
}

/// The text to give to `-e`.
fn name(Listed { event, origin, .. }: &Listed) -> String {
    if *origin == Origin::Sysfs { format!("{}/{}/", event.pmu, event.name) } else { event.name.clone() }
}

fn encoding(Listed { event, .. }: &Listed) -> String {
    if event.terms.is_empty() { String::new() } else { format!("{}/{}/", event.pmu, event.terms) }
}

fn kind(listed: &Listed) -> &'static str {
    match listed.origin {
        Origin::Hardware => "Hardware event",
        Origin::Software => "Software event",
        Origin::Cache => "Hardware cache event",
        Origin::Tracepoint => "Tracepoint event",
        Origin::Breakpoint => "Hardware breakpoint",
        Origin::Tool => "Tool event",
        Origin::Sysfs | Origin::Table => "Kernel PMU event",
    }
}

fn line(out: &mut dyn Write, text: &str) -> io::Result<()> {
    writeln!(out, "{}", printable(text.as_bytes()))
}

/// Wraps a text, in brackets, under a name.
fn note(out: &mut dyn Write, text: &str) -> io::Result<()> {
    let mut row = String::new();
    for word in text.split_whitespace() {
        if row.is_empty() {
            row = format!("       [{word}");
        } else if row.len() + word.len() < WIDTH {
            row = format!("{row} {word}");
        } else {
            line(out, &std::mem::replace(&mut row, format!("        {word}")))?;
        }
    }
    if row.is_empty() { Ok(()) } else { line(out, &(row + "]")) }
}

impl Listing<'_> {
    fn groups(&self) -> BTreeSet<&str> {
        self.metrics.iter().map(|(group, _)| *group).filter(|group| !group.is_empty()).collect()
    }

    /// For people.
    pub fn write_text(&self, out: &mut dyn Write, detail: Detail) -> io::Result<()> {
        for topic in self.events.chunk_by(|a, b| a.event.topic == b.event.topic) {
            if !topic[0].event.topic.is_empty() {
                writeln!(out, "\n{}:", printable(topic[0].event.topic.as_bytes()))?;
            }
            topic.iter().try_for_each(|listed| write_event(out, listed, detail))?;
        }
        if !self.metrics.is_empty() {
            writeln!(out, "\nMetric Groups:\n")?;
        }
        if self.groups_only {
            return self.groups().iter().try_for_each(|group| line(out, group));
        }
        for group in self.metrics.chunk_by(|a, b| a.0 == b.0) {
            line(out, &format!("{}:", if group[0].0.is_empty() { "No_group" } else { group[0].0 }))?;
            for (_, metric) in group {
                line(out, &format!("  {}", metric.name))?;
                note(out, &with_unit(detail.description(&metric.brief, &metric.long), &metric.pmu))?;
                if detail.definition {
                    note(out, &metric.formula).and_then(|()| note(out, &metric.threshold))?;
                }
            }
        }
        Ok(())
    }

    /// The names alone, for completion in shells.
    pub fn write_names(&self, out: &mut dyn Write) -> io::Result<()> {
        let events =
            self.events.iter().flat_map(|listed| [Some(name(listed)), listed.alias.map(String::from)]);
        let metrics =
            self.metrics.iter().map(|(group, metric)| if self.groups_only { *group } else { &metric.name });
        let names: BTreeSet<_> = events.flatten().chain(metrics.map(String::from)).collect();
        line(out, Vec::from_iter(names).join(" ").trim())
    }

    /// An array of objects, whose empty fields are left out.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let events = self.events.iter().map(|listed @ Listed { event, .. }| {
            object(&[
                ("Unit", &event.pmu),
                ("Topic", &event.topic),
                ("EventName", &name(listed)),
                ("EventAlias", listed.alias.unwrap_or_default()),
                ("ScaleUnit", &event.scale_unit),
                ("EventType", kind(listed)),
                ("Deprecated", if event.deprecated { "1" } else { "" }),
                ("BriefDescription", &event.brief),
                ("PublicDescription", &event.long),
                ("Encoding", &encoding(listed)),
            ])
        });
        let metrics = self.metrics.iter().map(|(group, metric)| {
            object(&[
                ("MetricGroup", group),
                ("MetricName", &metric.name),
                ("MetricExpr", &metric.formula),
                ("MetricThreshold", &metric.threshold),
                ("ScaleUnit", &metric.scale_unit),
                ("BriefDescription", &metric.brief),
                ("PublicDescription", &metric.long),
                ("Unit", if metric.pmu.is_empty() { "default_core" } else { &metric.pmu }),
            ])
        });
        writeln!(out, "[\n{}\n]", events.chain(metrics).collect::<Vec<_>>().join(",\n"))
    }
}

fn with_unit(description: &str, pmu: &str) -> String {
    if description.is_empty() || ["", "cpu"].contains(&pmu) {
        return description.into();
    }
    format!("{}. Unit: {pmu}", description.trim_end_matches('.'))
}

fn write_event(
    out: &mut dyn Write,
    listed @ Listed { event, .. }: &Listed,
    detail: Detail,
) -> io::Result<()> {
    let names = listed.alias.map_or_else(|| name(listed), |alias| format!("{} OR {alias}", name(listed)));
    let is_on_core = matches!(listed.origin, Origin::Hardware | Origin::Cache);
    match detail.description(&event.brief, &event.long) {
        "" => line(
            out,
            &format!("  {names:<50} [{}]", with_unit(kind(listed), if is_on_core { &event.pmu } else { "" })),
        )?,
        text => line(out, &format!("  {names}")).and_then(|()| note(out, &with_unit(text, &event.pmu)))?,
    }
    match encoding(listed) {
        text if detail.definition && !text.is_empty() => line(out, &format!("        {text}")),
        _ => Ok(()),
    }
}

fn object(fields: &[(&str, &str)]) -> String {
    let fields = fields.iter().filter(|(_, value)| !value.is_empty());
    let fields: Vec<_> =
        fields.map(|(key, value)| format!("\t\"{key}\": {}", serde_json::json!(value))).collect();
    format!("{{\n{}\n}}", fields.join(",\n"))
}
