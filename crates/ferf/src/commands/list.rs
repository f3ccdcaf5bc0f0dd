//! `ferf list`: the events and metrics that this machine has names for.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::bail;
use ferf_host::{Host, Linux};
use ferf_tables::{Definition, Listed, Metrics, Origin, Tables, is_in_family};
use ferf_views::list::{Detail, Listing};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// hw, sw, cache, pmu, tracepoint, metric or metricgroup; or part of a name, topic or group, in which * matches anything
    #[arg(value_name = "KIND|TEXT")]
    words: Vec<String>,
    /// Print JSON
    #[arg(short, long)]
    json: bool,
    /// Print the names alone, on one line
    #[arg(long, conflicts_with = "json")]
    raw_dump: bool,
    /// Print descriptions (the default)
    #[arg(short, long, overrides_with = "no_desc")]
    desc: bool,
    /// Print no descriptions
    #[arg(long)]
    no_desc: bool,
    /// Print long descriptions
    #[arg(short = 'v', long)]
    long_desc: bool,
    /// Print encodings and formulas
    #[arg(long)]
    details: bool,
    /// Include events that their vendor has replaced
    #[arg(long)]
    deprecated: bool,
    /// Only what belongs to this PMU
    #[arg(long, value_name = "PMU")]
    unit: Option<String>,
    /// Write to this file
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

/// What one word of the command line asks for.
#[derive(PartialEq)]
enum Query {
    Events(&'static [Origin]),
    Metrics,
    Groups,
    Text(String),
}

impl Query {
    fn parse(word: &str) -> anyhow::Result<Self> {
        Ok(match word {
            "hw" | "hardware" => Self::Events(&[Origin::Hardware]),
            "sw" | "software" => Self::Events(&[Origin::Software, Origin::Tool]),
            "cache" | "hwcache" => Self::Events(&[Origin::Cache]),
            "pmu" => Self::Events(&[Origin::Sysfs, Origin::Table]),
            "metric" | "metrics" => Self::Metrics,
            "metricgroup" | "metricgroups" => Self::Groups,
            "tracepoint" => Self::Events(&[Origin::Tracepoint]),
            "sdt" | "pfm" => bail!("events of the kind '{word}' are not supported"),
            _ => Self::Text(word.to_ascii_lowercase()),
        })
    }

    fn finds(&self, texts: &[&str]) -> bool {
        let Self::Text(pattern) = self else { return false };
        texts.iter().map(|text| text.to_ascii_lowercase()).any(|text| {
            pattern.split('*').try_fold(text.as_str(), |rest, part| Some(rest.split_once(part)?.1)).is_some()
        })
    }

    fn has_event(&self, Listed { event, alias, origin }: &Listed) -> bool {
        matches!(self, Self::Events(origins) if origins.contains(origin))
            || self.finds(&[
                &format!("{}/{}/", event.pmu, event.name),
                alias.unwrap_or_default(),
                &event.topic,
            ])
    }

    fn has_metric(&self, group: &str, metric: &Definition) -> bool {
        matches!(self, Self::Metrics | Self::Groups) || self.finds(&[group, &metric.name])
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut queries = args.words.iter().map(|word| Query::parse(word)).collect::<Result<Vec<_>, _>>()?;
    if queries.is_empty() {
        queries.push(Query::Text(String::new()));
    }
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let tables = Tables::for_host(&*host);
    let mut events = ferf_events::generic_events(&*host);
    events.extend(ferf_events::pmu_events(&*host, &tables)?);
    events.extend(super::resctrl::listed(&host));
    events.extend(ferf_events::breakpoint_syntax(&*host).filter(|_| !args.json && !args.raw_dump));
    let is_wanted = |listed: &Listed| queries.iter().any(|query| query.has_event(listed));
    match ferf_events::tracepoint_events(&*host, is_wanted, args.json || args.details || args.long_desc) {
        Ok(tracepoints) => events.extend(tracepoints),
        Err(cause) if args.words.iter().any(|word| word == "tracepoint" || word.contains(':')) => {
            bail!("cannot list tracepoints: {cause}")
        }
        Err(_) => {}
    }
    let metrics = Metrics::new(tables).definitions()?;

    let is_on_unit = |pmu: &str| args.unit.as_ref().is_none_or(|unit| is_in_family(pmu, unit));
    let mut listing = Listing { groups_only: queries == [Query::Groups], ..Listing::default() };
    listing.events.extend(events.iter().filter(|listed| {
        (args.deprecated || args.json || !listed.event.deprecated)
            && is_on_unit(&listed.event.pmu)
            && is_wanted(listed)
    }));
    listing.events.sort_by_key(|Listed { event, origin, .. }| {
        (&event.topic, *origin == Origin::Tracepoint, &event.name, &event.pmu)
    });
    for metric in
        metrics.iter().filter(|metric| is_on_unit(if metric.pmu.is_empty() { "cpu" } else { &metric.pmu }))
    {
        let groups = metric.groups.iter().map(String::as_str).chain(metric.groups.is_empty().then_some(""));
        let groups = groups.filter(|group| queries.iter().any(|query| query.has_metric(group, metric)));
        listing.metrics.extend(groups.map(|group| (group, metric)));
    }
    listing.metrics.sort_by_key(|&(group, metric)| (group, &metric.name, &metric.pmu));

    if listing.events.is_empty() && listing.metrics.is_empty() {
        output::warn([format!("nothing on this machine matches; {}", ferf_tables::HINT)]);
    }
    let detail = Detail { brief: !args.no_desc, long: args.long_desc, definition: args.details };
    output::to_path(&args.output, |out| match (args.json, args.raw_dump) {
        (true, _) => listing.write_json(out),
        (_, true) => listing.write_names(out),
        _ => listing.write_text(out, detail),
    })?;
    Ok(ExitCode::SUCCESS)
}
