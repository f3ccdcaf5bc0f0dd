//! perf's dialect: a folder of JSON files for each CPU, and the architecture's standard entries beside them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::fields::{self, Fields};
use super::mapfile::Row;
use super::{MAPFILE, children, read};
use crate::entry::Table;
use crate::store::Collection;
use crate::{Definition, Error, expression};

/// Entries that `ArchStdEvent` may name, by their lower-case names.
type Standard<'a> = HashMap<String, Fields<'a>>;

pub(super) fn add(collection: &mut Collection, root: &Path, rows: &[Row]) -> Result<(), Error> {
    let (shared, mut standard) = (documents(root)?, Standard::new());
    for (path, document) in &shared {
        for entry in Fields::all(path, document)? {
            let names = ["EventName", "MetricName"].map(|key| entry.text(key).to_ascii_lowercase());
            standard.extend(names.into_iter().filter(|name| !name.is_empty()).map(|name| (name, entry)));
        }
    }
    let mut numbers = HashMap::new();
    for row in rows {
        let number = *numbers.entry(&row.path).or_insert(collection.tables.len());
        if number == collection.tables.len() {
            let place = root.join(row.path.trim_start_matches('/'));
            if !place.exists() {
                let cause = format!(
                    "the third field of '{:.60}' names '{}', which is not there",
                    row.pattern, row.path
                );
                return Err(Error::in_file(&root.join(MAPFILE), cause));
            }
            collection.tables.push(table(&place, &standard)?);
        }
        collection.cpus.push((row.pattern.clone(), number));
    }
    // The PMUs of a system on a chip are in VENDOR/CHIP/sys, and are told apart by `Compat`.
    for vendor in children(root)?.iter().filter(|vendor| vendor.is_dir()) {
        for folder in children(vendor)?.iter().map(|chip| chip.join("sys")).filter(|folder| folder.is_dir()) {
            collection.always.push(collection.tables.len());
            collection.tables.push(table(&folder, &standard)?);
        }
    }
    Ok(())
}

/// A file, or those of a folder. `metricgroups.json` holds only descriptions.
fn documents(place: &Path) -> Result<Vec<(PathBuf, Value)>, Error> {
    let is_table = |path: &PathBuf| {
        path.extension().is_some_and(|end| end == "json") && !path.ends_with("metricgroups.json")
    };
    let paths = if place.is_file() {
        vec![place.into()]
    } else {
        children(place)?.into_iter().filter(is_table).collect()
    };
    paths
        .into_iter()
        .map(|path| fields::parse(&path, &read(&path)?).map(|document| (path, document)))
        .collect()
}

fn table(place: &Path, standard: &Standard<'_>) -> Result<Table, Error> {
    let mut table = Table::default();
    for (path, document) in documents(place)? {
        let topic = path.file_stem().unwrap_or_default().to_string_lossy().replace('-', " ");
        for own in Fields::all(&path, &document)? {
            let name = own.text("ArchStdEvent").to_ascii_lowercase();
            if name.is_empty() {
                add_entry(&mut table, own, own, &topic)?;
                continue;
            }
            let base =
                *standard.get(&name).ok_or_else(|| own.error("no file beside mapfile.csv defines it"))?;
            let objects = [base, own].into_iter().filter_map(|entry| entry.object.as_object()).flatten();
            let merged = objects.map(|(key, value)| (key.clone(), value.clone())).collect();
            add_entry(&mut table, own.with(&merged), base, &topic)?;
        }
    }
    Ok(table)
}

fn add_entry(table: &mut Table, entry: Fields<'_>, encoding: Fields<'_>, topic: &str) -> Result<(), Error> {
    let has = |key| !entry.text(key).is_empty();
    if has("EventName") {
        if !["EventCode", "ConfigCode", "EventidCode", "UMask", "Counter"].into_iter().any(has) {
            return Err(entry.error("it has no EventCode"));
        }
        let (mut event, mut terms) = (entry.described(topic)?, encoding.terms(0)?);
        terms.extend(Some(encoding.text("Filter")).filter(|filter| !filter.is_empty()));
        event.terms = terms.join(",");
        table.events.push(event);
    } else if has("EventCode") && !has("MetricName") {
        return Err(entry.error("it has no EventName"));
    }
    if has("MetricName") {
        table.metrics.push(metric(entry)?);
    }
    Ok(())
}

fn metric(entry: Fields<'_>) -> Result<Definition, Error> {
    let formula = |key: &str| {
        let text = entry.text(key);
        expression::parse(&text).map_err(|cause| entry.error(format!("{key}: {cause}"))).map(|_| text)
    };
    let described = entry.described("")?;
    Ok(Definition {
        name: entry.text("MetricName"),
        formula: formula("MetricExpr")?,
        threshold: if entry.text("MetricThreshold").is_empty() {
            String::new()
        } else {
            formula("MetricThreshold")?
        },
        groups: fields::groups(&entry.text("MetricGroup")),
        pmu: described.pmu,
        compat: described.compat,
        scale_unit: described.scale_unit,
        constraint: entry.text("MetricConstraint"),
        brief: described.brief,
        long: described.long,
    })
}
