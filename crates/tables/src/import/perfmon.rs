//! Intel's dialect: several lines of the mapfile for each CPU, each naming one file.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::fields::{self, Fields};
use super::mapfile::Row;
use super::perfmon_metrics;
use crate::entry::Table;
use crate::store::Collection;
use crate::{Error, Event};

/// The types of file that are read. The others hold nothing that these do not.
const KINDS: [&str; 6] = ["core", "hybridcore", "uncore", "uncore experimental", "metrics", "retire latency"];

pub(super) fn is_dialect(row: &Row) -> bool {
    row.path.starts_with('/') && row.path.ends_with(".json")
}

pub(super) fn add(
    collection: &mut Collection,
    root: &Path,
    rows: &[Row],
    read: &mut dyn FnMut(&Path) -> Result<Vec<u8>, Error>,
) -> Result<(), Error> {
    let (mut by_pattern, mut numbers) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
    for row in rows.iter().filter(|row| KINDS.contains(&&*row.kind)) {
        by_pattern.entry(&row.pattern).or_default().push([&row.path, &row.kind, &row.role]);
    }
    for (pattern, files) in rows.iter().filter_map(|row| by_pattern.remove_entry(&row.pattern)) {
        let number = *numbers.entry(files.clone()).or_insert(collection.tables.len());
        collection.cpus.push((pattern.clone(), number));
        if number < collection.tables.len() {
            continue;
        }
        let (mut table, mut latencies) = (Table::default(), Value::Null);
        for [path, kind, role] in files {
            let path = root.join(path.trim_start_matches('/'));
            let (mut document, core) = (fields::parse(&path, &read(&path)?)?, core_pmu(role));
            match kind.as_str() {
                "retire latency" => latencies = document.get_mut("Data").map(Value::take).unwrap_or_default(),
                "metrics" => {
                    let entries = Fields::all(&path, &document["Metrics"])?;
                    table.metrics.extend(perfmon_metrics::translate(
                        &entries,
                        &core,
                        &mut collection.omissions,
                    )?);
                }
                _ => {
                    for entry in Fields::all(&path, document.get("Events").unwrap_or(&document))? {
                        match entry.text("CounterType").as_str() {
                            "FREERUN" => collection.omissions.push(entry.error("only sysfs has its code")),
                            _ => table.events.push(event(entry, &core)?),
                        }
                    }
                }
            }
        }
        for event in &mut table.events {
            event.latency = latencies[event.name.to_ascii_uppercase()]["MEAN"].as_f64();
        }
        collection.tables.push(table);
    }
    Ok(())
}

fn core_pmu(role: &str) -> String {
    match role {
        "" => String::new(),
        "LowPower_Atom" => "cpu_lowpower".into(),
        _ => format!("cpu_{}", role.to_ascii_lowercase()),
    }
}

fn event(entry: Fields<'_>, core: &str) -> Result<Event, Error> {
    let mut event = entry.described("core")?;
    if event.name.is_empty() || entry.text("EventCode").is_empty() {
        return Err(entry.error("it needs an EventName and an EventCode"));
    }
    event.name = event.name.replace(":request=", ".").replace(":response=", ".");
    match event.pmu.as_str() {
        "" => event.pmu = core.into(),
        family => event.topic = format!("uncore {family}"),
    }
    let number = |key| entry.number(key).map(Option::unwrap_or_default);
    // Where these masks are given, the extension only repeats them.
    let extension = if number("PortMask")? | number("FCMask")? == 0 { number("UMaskExt")? } else { 0 };
    let mut terms = entry.terms(extension)?;
    if entry.text("Filter") == "Filter1" {
        terms.push(second_filter(number("FILTER_VALUE")?));
    }
    let is_fixed = entry.text("Counter").eq_ignore_ascii_case("fixed");
    event.terms = if is_fixed { "event=0xff".into() } else { terms.join(",") };
    Ok(event)
}

/// Linux writes the upper half of `config1` to an uncore box's second filter register.
pub(super) fn second_filter(value: u64) -> String {
    format!("config1={:#x}", value << 32)
}
