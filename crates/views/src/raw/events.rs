//! The list of a recording's events, as `evlist` prints it.

use std::io;

use ferf_abi::{AttrFlags, Event, EventType, printable};
use ferf_perfdata::Features;

use super::attr::Names;
use super::notation::join;

/// What is said about each event besides its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventDetail {
    /// Nothing.
    None,
    /// Its frequency or period.
    Rate,
    /// Its whole attr.
    Attr,
    /// The events that it leads, which then get no lines of their own.
    Group,
}

/// Writes a line for each event; with `trace_fields`, a tracepoint's ends with the names of its fields.
pub fn write_events(
    out: &mut dyn io::Write,
    events: &[Event],
    features: &Features,
    detail: EventDetail,
    trace_fields: bool,
) -> io::Result<()> {
    let names = Names::new(features);
    if detail == EventDetail::Group {
        groups(events).try_for_each(|group| writeln!(out, "{}", group_name(group)))?;
    }
    for event in events.iter().filter(|_| detail != EventDetail::Group) {
        let attr = &event.attr;
        let mut details = match detail {
            EventDetail::Attr => {
                names.fields(attr).iter().map(|(name, value)| format!("{name}: {value}")).collect()
            }
            EventDetail::Rate if attr.flags.contains(AttrFlags::FREQ) => {
                vec![format!("sample_freq={}", attr.sample_period)]
            }
            EventDetail::Rate => vec![format!("sample_period={}", attr.sample_period)],
            EventDetail::None | EventDetail::Group => Vec::new(),
        };
        details.extend(trace_fields.then(|| field_names(event, &names)));
        writeln!(out, "{}{}{}", event.name, if details.is_empty() { "" } else { ": " }, details.join(", "))?;
    }
    if !trace_fields && events.iter().any(|event| event.attr.kind == EventType::TRACEPOINT) {
        writeln!(out, "# Tip: use 'perf evlist --trace-fields' to show fields for tracepoint events")?;
    }
    if detail != EventDetail::Group && groups(events).any(|group| group.len() > 1) {
        writeln!(out, "# Tip: use 'perf evlist -g' to show group information")?;
    }
    Ok(())
}

fn field_names(event: &Event, names: &Names) -> String {
    if event.attr.kind != EventType::TRACEPOINT {
        return "(not a tracepoint)".into();
    }
    let fields = names.tracepoint(&event.attr).map(|format| format.fields()).unwrap_or_default();
    let own = fields.iter().map(|field| field.name()).skip_while(|name| name.starts_with("common_"));
    match join(own.map(|name| printable(name.as_bytes())), ",") {
        list if list.is_empty() => "(no trace field)".into(),
        list => format!("trace_fields: {list}"),
    }
}

/// Each leader with its members; an event in no group is alone.
pub(super) fn groups(mut events: &[Event]) -> impl Iterator<Item = &[Event]> {
    std::iter::from_fn(move || {
        let members = events.first()?.group.as_ref().map_or(1, |group| group.members);
        events.split_off(..members.clamp(1, events.len()))
    })
}

/// `name{leader,member}`, or the name of an event that is alone.
pub(super) fn group_name(group: &[Event]) -> String {
    let members = join(group.iter().map(|event| &event.name), ",");
    match group {
        [Event { group: Some(group), .. }, _, ..] => {
            format!("{}{{{members}}}", group.name.as_deref().unwrap_or_default())
        }
        _ => members,
    }
}
