//! Turns Intel's metrics, whose formulas use aliases for events and constants, into perf's language.

use std::collections::HashMap;

use serde_json::Value;

use super::fields::{self, Fields, parse_number};
use super::perfmon::second_filter;
use crate::expression::{self, name_length};
use crate::{Definition, Error};

/// Intel's names for what Linux lists in sysfs.
const EVENTS: [(&str, &str); 11] = [
    ("PERF_METRICS.RETIRING", "topdown-retiring"),
    ("PERF_METRICS.BAD_SPECULATION", "topdown-bad-spec"),
    ("PERF_METRICS.FRONTEND_BOUND", "topdown-fe-bound"),
    ("PERF_METRICS.BACKEND_BOUND", "topdown-be-bound"),
    ("PERF_METRICS.HEAVY_OPERATIONS", "topdown-heavy-ops"),
    ("PERF_METRICS.BRANCH_MISPREDICTS", "topdown-br-mispredict"),
    ("PERF_METRICS.FETCH_LATENCY", "topdown-fetch-lat"),
    ("PERF_METRICS.MEMORY_BOUND", "topdown-mem-bound"),
    ("TSC", "msr@tsc@"),
    ("FREERUN_PKG_ENERGY_STATUS", ""),
    ("FREERUN_DRAM_ENERGY_STATUS", ""),
];

/// A metric that perf's language cannot say joins `omissions`.
pub(super) fn translate(
    entries: &[Fields<'_>],
    core: &str,
    omissions: &mut Vec<Error>,
) -> Result<Vec<Definition>, Error> {
    let names: HashMap<_, _> = entries.iter().map(|&entry| (entry.text("LegacyName"), name(entry))).collect();
    let mut metrics = Vec::new();
    for &entry in entries {
        if entry.text("MetricName").is_empty() || entry.text("Formula").is_empty() {
            return Err(entry.error("it needs a MetricName and a Formula"));
        }
        match metric(entry, core, &names) {
            Ok(metric) => metrics.push(metric),
            Err(cause) => omissions.push(entry.error(cause)),
        }
    }
    Ok(metrics)
}

fn is_top_down(entry: Fields<'_>) -> bool {
    entry.text("Category") == "TMA"
}

/// Top-down metrics get the names that they have in perf.
fn name(entry: Fields<'_>) -> String {
    let name = entry.text("MetricName");
    if is_top_down(entry) { format!("tma_{}", name.to_ascii_lowercase()) } else { name }
}

/// The `Alias` and one other key of each object in a list.
fn aliases<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(move |item| item["Alias"].as_str().zip(item[key].as_str()))
}

fn metric(entry: Fields<'_>, core: &str, names: &HashMap<String, String>) -> Result<Definition, String> {
    let events = aliases(&entry.object["Events"], "Name").map(|(alias, name)| Ok((alias, event(name)?)));
    let constants =
        aliases(&entry.object["Constants"], "Name").map(|(alias, name)| Ok((alias, constant(name)?)));
    let seconds = Ok(("DURATIONTIMEINSECONDS", "duration_time".into()));
    let meanings = events.chain(constants).chain([seconds]).collect::<Result<_, String>>()?;
    let threshold = &entry.object["Threshold"];
    let others = aliases(&threshold["ThresholdMetrics"], "Value");
    let others = others.filter_map(|(alias, legacy)| Some((alias, names.get(legacy)?.clone()))).collect();
    let mut groups = fields::groups(&entry.text("MetricGroup"));
    let is_summary = ["tma_info_", "tma_bottleneck_"].iter().any(|prefix| name(entry).starts_with(prefix));
    if is_top_down(entry) && !is_summary {
        groups.push(format!("TopdownL{}", entry.text("Level")));
    }
    let parent = Some(entry.text("ParentCategory").to_ascii_lowercase()).filter(|parent| !parent.is_empty());
    groups.extend(parent.map(|parent| format!("tma_{parent}_group")));
    Ok(Definition {
        name: name(entry),
        formula: substitute(&entry.text("Formula"), &meanings)?,
        threshold: threshold["Formula"]
            .as_str()
            .and_then(|text| substitute(text, &others).ok())
            .unwrap_or_default(),
        groups,
        pmu: core.into(),
        scale_unit: format!("1{}", entry.text("UnitOfMeasure").replace("percent", "%")),
        brief: entry.text("BriefDescription"),
        ..Definition::default()
    })
}

fn substitute(formula: &str, meanings: &HashMap<&str, String>) -> Result<String, String> {
    let formula = formula.replace("> =", ">=").replace("< =", "<=").replace("&&", "&").replace("||", "|");
    let (mut result, mut rest) = (String::new(), formula.as_str());
    while let Some(first) = rest.chars().next() {
        let word;
        (word, rest) = rest.split_at(name_length(rest).max(first.len_utf8()));
        result += match meanings.get(word) {
            Some(meaning) => meaning,
            None if first.is_alphabetic() && !["if", "else", "min", "max"].contains(&word) => {
                return Err(format!("its formula uses the undefined '{word}'"));
            }
            None => word,
        };
    }
    expression::parse(&result).map(|_| result)
}

fn constant(name: &str) -> Result<String, String> {
    Ok(match name {
        "HYPERTHREADING_ON" => "#smt_on",
        "THREADS_PER_CORE" => "(1 + #smt_on)",
        "DURATIONTIMEINSECONDS" => "duration_time",
        "DURATIONTIMEINMILLISECONDS" => "(duration_time * 1000)",
        "SYSTEM_TSC_FREQ" => "#system_tsc_freq",
        "SOCKET_COUNT" => "#num_packages",
        "CORES_PER_SOCKET" => "(#num_cores / #num_packages)",
        "CHAS_PER_SOCKET" => {
            r"(source_count(cha@event\=0@) if has_event(cha@event\=0@) else source_count(cbox@event\=0@))"
        }
        "system.sockets[0].cpus.count * system.socket_count" => "#num_cpus_online",
        _ if parse_number(name).is_some() => name,
        _ => return Err(format!("the constant '{name}' is not supported")),
    }
    .into())
}

/// Reads a name with suffixes, such as `UOPS_ISSUED.ANY:c1:i1:SUP`.
fn event(text: &str) -> Result<String, String> {
    let mut parts = text.split(':');
    let name = parts.next().unwrap_or_default();
    let name = EVENTS.iter().find(|(own, _)| *own == name).map_or(name, |(_, linux)| linux);
    if name.is_empty() {
        return Err(format!("{text} counts in units that Linux does not give"));
    }
    let (mut terms, mut modifiers, mut is_per_unit) = (Vec::new(), String::new(), false);
    for suffix in parts {
        let suffix = suffix.to_ascii_lowercase();
        let (key, value) = suffix.split_once('=').unwrap_or_else(|| {
            suffix.split_at(suffix.find(|character: char| character.is_ascii_digit()).unwrap_or(suffix.len()))
        });
        match (key, parse_number(value)) {
            ("perf_metrics", None) => {}
            ("sup", None) => modifiers.push('k'),
            ("user", None) => modifiers.push('u'),
            ("retire_latency", None) => modifiers.push('R'),
            ("one_unit", None) => is_per_unit = true,
            ("percore", None) => terms.push("percore=1".into()),
            ("filter1", Some(value)) => terms.push(second_filter(value)),
            (key, value) => match term(key).zip(value) {
                Some((term, value)) => terms.push(format!("{term}={value:#x}")),
                None => return Err(format!("the suffix '{suffix}' of {name} is not supported")),
            },
        }
    }
    let event = match (terms.join(","), modifiers.as_str()) {
        (terms, "") if terms.is_empty() => name.into(),
        (terms, _) if terms.is_empty() => format!("{name}:{modifiers}"),
        (terms, _) => format!("{name}@{terms}@{modifiers}"),
    };
    let event = event.replace('-', r"\-").replace(',', r"\,").replace('=', r"\=");
    Ok(if is_per_unit { format!("({event} / source_count({event}))") } else { event })
}

fn term(key: &str) -> Option<&'static str> {
    Some(match key {
        "c" => "cmask",
        "e" => "edge",
        "i" => "inv",
        "eq" => "eq",
        "u" => "umask",
        "opc" => "filter_opc",
        "tid" => "filter_tid",
        "ocr_msr_val" => "offcore_rsp",
        _ => return None,
    })
}
