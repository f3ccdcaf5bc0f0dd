//! What `report --resctrl` prints: each reading beside the functions that ran on its domain meanwhile.

use std::cmp::Reverse;
use std::io::{self, Write};

use ferf_analysis::{CodeKey, Dimension, Names, Profile, SortKey, Table, TableSpec, Value, Weight};
use ferf_resctrl::stored::Reading;
use foldhash::HashMap;
use serde_json::json;

use super::{figure, number, shown, with_gaps};
use crate::digits::percent;

const CAVEAT: &str = "The functions ran on the domain's CPUs during the interval. That is coincidence in time: the \
                      hardware does not say which code moved the bytes.";
/// How many functions the text lists for an interval.
const MOST_FUNCTIONS: usize = 5;

/// A recording's readings, and its samples.
pub struct Intervals<'a> {
    /// Each with the [`Dimension::Class`] of the samples that coincide with it, if they can be told.
    pub readings: Vec<(&'a Reading, Option<u64>)>,
    /// The samples, kept apart by that dimension.
    pub profile: &'a Profile,
    /// Their names.
    pub names: &'a Names,
    /// The events whose samples count.
    pub events: &'a [usize],
    /// Functions under this percentage of an interval are left out.
    pub percent_limit: f64,
}

/// A function, its binary and its samples.
type Ran<'a> = (&'a str, &'a str, Weight);

impl Intervals<'_> {
    /// Visits the readings, the busiest first, with all their samples and the functions over the limit.
    fn each(
        &self,
        mut visit: impl FnMut(&Reading, Option<Weight>, &[Ran<'_>]) -> io::Result<()>,
    ) -> io::Result<()> {
        let keys = vec![SortKey::Sample(Dimension::Class), SortKey::Code(CodeKey::NamedSymbol)];
        let spec = TableSpec { keys, ..TableSpec::default() };
        let table = Table::new(self.profile, self.names, &spec, self.events);
        let mut classes: HashMap<u64, (Weight, Vec<Ran<'_>>)> = HashMap::default();
        for row in table.rows() {
            let (mut values, mut weight) = (row.values(), Weight::default());
            let Some(Value::Number(class)) = values.next() else { continue };
            let (name, dso) = match values.next() {
                Some(Value::Function(function)) => (function.name.unwrap_or("[unknown]"), function.dso),
                Some(Value::Text(dso)) => ("[unknown]", dso),
                _ => ("[unknown]", "[unknown]"),
            };
            row.cells().iter().for_each(|cell| weight += cell.own);
            let (total, functions) = classes.entry(class).or_default();
            *total += weight;
            functions.push((name, dso, weight));
        }
        for (total, functions) in classes.values_mut() {
            functions.retain(|(_, _, weight)| percent(weight.period, total.period) >= self.percent_limit);
            functions.sort_by_key(|(_, _, weight)| Reverse(weight.period));
        }
        let (mut readings, nothing) = (self.readings.clone(), Default::default());
        readings.sort_by_cached_key(|(reading, _)| Reverse(reading.busyness()));
        readings.into_iter().try_for_each(|(reading, class)| {
            let (total, functions) = class.and_then(|class| classes.get(&class)).unwrap_or(&nothing);
            visit(reading, class.and(Some(*total)), functions)
        })
    }

    /// For people.
    pub fn write_text(&self, out: &mut dyn Write, is_quiet: bool) -> io::Result<()> {
        if !is_quiet {
            writeln!(out, "# Bandwidth and occupancy for each domain and interval, the busiest first.")?;
            writeln!(out, "# {}\n", CAVEAT.replace(": ", ":\n# "))?;
        }
        self.each(|reading, total, functions| {
            let Reading { begin, end, target, domain, cpus, entries } = reading;
            let [begin, end] = [begin, end].map(|time| *time as f64 / 1e9);
            let cpus = if cpus.is_empty() { "unknown" } else { cpus };
            write!(out, "{begin:.6},{end:.6}  {domain} (CPUs {cpus})  {target}:")?;
            let (levels, rates): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.is_level);
            for entry in rates.into_iter().chain(levels) {
                let ((name, unit, size), rate) =
                    (shown(&entry.event, &entry.unit, entry.is_level), reading.rate(entry));
                let unit = if rate.is_ok() { format!(" {unit}") } else { String::new() };
                write!(out, "  {name} {}{unit}", figure(rate, size))?;
            }
            let Some(total) = total else { return writeln!(out) };
            writeln!(out, "  {} samples", total.samples)?;
            for (name, dso, weight) in functions.iter().take(MOST_FUNCTIONS) {
                writeln!(out, "    {:6.2}%  {name}  ({dso})", percent(weight.period, total.period))?;
            }
            if functions.is_empty() { Ok(()) } else { writeln!(out) }
        })
    }

    /// For programs, with an interval on each line.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        write!(out, "{{\"note\":{},\"intervals\":[", json!(CAVEAT))?;
        let mut separator = "";
        self.each(|reading, total, functions| {
            let amounts = reading.entries.iter().map(|entry| (&*entry.event, entry.value.map(number)));
            let rates = reading.entries.iter().filter(|entry| !entry.is_level);
            let rates = rates.map(|entry| (&*entry.event, reading.rate(entry).map(number)));
            let functions = functions.iter().map(|(name, dso, weight)| {
                let share = total.map(|total| percent(weight.period, total.period));
                json!({"symbol": name, "dso": dso, "samples": weight.samples, "percent": share})
            });
            let interval = json!({
                "begin_ns": reading.begin, "end_ns": reading.end, "target": reading.target, "domain": reading.domain,
                "cpus": Some(&reading.cpus).filter(|cpus| !cpus.is_empty()), "readings": with_gaps(amounts),
                "per_second": with_gaps(rates), "samples": total.map(|total| total.samples),
                "functions": functions.collect::<Vec<_>>(),
            });
            write!(out, "{}\n{interval}", std::mem::replace(&mut separator, ","))
        })?;
        writeln!(out, "\n]}}")
    }
}
