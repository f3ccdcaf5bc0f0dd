//! Chooses the events to count, and the metrics to show beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ArgAction;
use ferf_abi::AttrFlags;
use ferf_capture::Target;
use ferf_counts::{Count, Row};
use ferf_events::{CountingPlan, GroupSpec, parse, parse_for, tool_event};
use ferf_host::{Host, machine};
use ferf_tables::{Metric, Metrics, names};
use ferf_views::stat::Line;

use super::Args;
use super::metrics::Bound;
use super::resctrl::Request;
use crate::commands::record::filters::Filters;

/// The events after the clock, and those that each -d adds.
const USUAL: [&str; 4] = [
    "branch-misses,branches,cycles,instructions,stalled-cycles-frontend,stalled-cycles-backend",
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Events")]
pub struct EventArgs {
    #[command(flatten)]
    filters: Filters,
    /// Events to count: NAME, SYSTEM:TRACEPOINT, mem:ADDRESS, rCODE, pmu/terms/ or {A,B}, each with :MODIFIERS
    #[arg(short, long)]
    pub event: Vec<String>,
    /// Add cache events; repeat for more
    #[arg(short, long, action = ArgAction::Count)]
    detailed: u8,
    /// Metrics or groups of them to compute, as `ferf list metric` names them
    #[arg(short = 'M', long, value_name = "NAME,...")]
    metrics: Vec<String>,
    /// Show where the core's issue slots go
    #[arg(long)]
    pub topdown: bool,
    /// The level of --topdown
    #[arg(long, value_name = "N", default_value_t = 1, requires = "topdown")]
    td_level: u8,
    /// Let the events of a metric take turns on the counters separately
    #[arg(long)]
    metric_no_group: bool,
    /// Count an event again for each metric that needs it
    #[arg(long)]
    metric_no_merge: bool,
    /// Of the kinds of core, count only on this one, such as core or atom
    #[arg(long, value_name = "KIND")]
    cputype: Option<String>,
    /// Count nothing, and only time the command
    #[arg(short, long, conflicts_with_all = ["event", "detailed", "metrics", "topdown"])]
    null: bool,
    /// Count only user code
    #[arg(long, conflicts_with = "all_kernel")]
    all_user: bool,
    /// Count only the kernel
    #[arg(long)]
    all_kernel: bool,
}

/// The events, and what is shown of them.
#[derive(Default)]
pub struct Selection {
    pub plan: CountingPlan,
    /// How many were asked for, in each control group.
    pub size: usize,
    /// Those from this origin on were not named, and are left out if the machine lacks them.
    pub named: usize,
    /// Why some metrics of a group are left out.
    pub notices: Vec<String>,
    pub resctrl: Option<Request>,
    metrics: Vec<Bound>,
    has_named_metrics: bool,
    /// Whether a metric's name must tell its kind of core.
    names_kinds: bool,
    /// The facts about the machine that were asked for as events, by origin.
    constants: BTreeMap<usize, Count>,
}

impl Selection {
    pub fn new(shared_host: &Arc<dyn Host>, args: &Args) -> anyhow::Result<Self> {
        let host = &**shared_host;
        let (flags, mut this) =
            (&args.events, Self { names_kinds: args.display.metric_only, ..Self::default() });
        let cpus = match args.other_target(1) {
            Some(Target::Cpus { cpus, .. }) => cpus.unwrap_or_else(|| machine::online_cpus(host)),
            _ => Vec::new(),
        };
        let known = Metrics::for_host(host).on_cpus(&cpus);
        let named = flags.event.iter().map(|text| parse_for(host, text)).collect::<Result<Vec<_>, _>>()?;
        let mut specs = named.concat();
        this.resctrl = Request::take(shared_host, &mut specs, args)?;
        for metric in flags.chosen_metrics(&known)? {
            this.add_metric(metric, &mut specs, flags)?;
        }
        let size = |specs: &[GroupSpec]| specs.iter().flat_map(GroupSpec::texts).count();
        (this.named, this.has_named_metrics) = (size(&specs), !this.metrics.is_empty());
        if this.named == 0 && !flags.null && this.resctrl.is_none() {
            let clock = if cpus.is_empty() { "task-clock" } else { "cpu-clock" };
            specs = parse(&format!("context-switches,cpu-migrations,page-faults,{clock},{}", USUAL[0]))?;
        }
        for more in USUAL[1..].iter().take(flags.detailed.into()) {
            specs.extend(parse(more)?);
        }
        this.size = size(&specs);
        this.plan = CountingPlan::resolve(host, &vec![specs; args.for_each_cgroup.len().max(1)].concat())?;
        for first in (0..args.for_each_cgroup.len().max(1)).map(|copy| copy * this.size) {
            flags.filters.apply(host, &mut this.plan.plan, &named, first, cpus.is_empty())?;
        }
        flags.narrow(&mut this.plan)?;
        // As in perf, programs that name their events get no metrics.
        if this.metrics.is_empty() && (this.size > this.named || args.display.is_text() || this.names_kinds) {
            let mut seen = BTreeSet::new();
            let usual = known.builtin().into_iter().filter(|metric| seen.insert(metric.name.clone()));
            this.metrics = usual.filter_map(|metric| Bound::among(metric, &this.plan.plan)).collect();
        }
        for event in this.plan.plan.events() {
            if let Some(name) = tool_event(&event.attr).filter(|name| !names::TIMES.contains(name)) {
                this.constants
                    .insert(event.origin, known.constant(name).map_or(Count::NotSupported, Count::Value));
            }
        }
        Ok(this)
    }

    /// Adds the metric's groups to `specs`, except those that another metric's group contains.
    fn add_metric(
        &mut self,
        metric: Metric,
        specs: &mut Vec<GroupSpec>,
        flags: &EventArgs,
    ) -> anyhow::Result<()> {
        if let Some(obstacle) = &metric.obstacle {
            self.notices.push(format!("{} is left out: {obstacle}", metric.name));
            return Ok(());
        }
        let mut found = BTreeMap::new();
        // A metric of constants needs a row to stand beside.
        let texts =
            Some(metric.events()).filter(|texts| !texts.is_empty()).unwrap_or(vec!["duration_time".into()]);
        for text in texts {
            let weak = text.strip_prefix('{').and_then(|rest| rest.strip_suffix("}:W"));
            for wanted in parse(weak.filter(|_| flags.metric_no_group).unwrap_or(&text))? {
                let covers = |spec: &GroupSpec| spec.covers(&wanted) && !flags.metric_no_merge;
                let index = specs.iter().position(covers).unwrap_or(specs.len());
                specs.extend((index == specs.len()).then(|| wanted.clone()));
                let first = specs[..index].iter().flat_map(GroupSpec::texts).count();
                let own = specs[index]
                    .texts()
                    .zip(first..)
                    .filter(|(text, _)| wanted.texts().any(|own| own == *text));
                found.extend(own.map(|(text, origin)| (text.to_owned(), origin)));
            }
        }
        let inputs = metric.inputs().into_iter().chain(["duration_time"]);
        let origins = inputs.filter_map(|input| found.remove_entry(input)).collect();
        self.metrics.push(Bound { metric, origins });
        Ok(())
    }

    /// An origin's place among the events of its control group.
    fn own_place(&self, origin: usize) -> usize {
        origin.checked_rem(self.size).unwrap_or(origin)
    }

    /// Whether the user named the event.
    pub fn is_named(&self, origin: usize) -> bool {
        self.own_place(origin) < self.named
    }

    /// The rows to show, with their metrics.
    pub fn lines(&self, mut rows: Vec<Row>, elapsed: Duration) -> Vec<Line> {
        let mut lines =
            self.resctrl.as_ref().map(|request| request.take_lines(&mut rows)).unwrap_or_default();
        for row in &mut rows {
            row.count = self.constants.get(&row.origin).copied().unwrap_or(row.count);
        }
        let mut peers: BTreeMap<_, BTreeMap<usize, Vec<&Row>>> = BTreeMap::new();
        for row in rows.iter().filter(|_| !self.metrics.is_empty()) {
            peers
                .entry((&row.slot, &row.cgroup))
                .or_default()
                .entry(self.own_place(row.origin))
                .or_default()
                .push(row);
        }
        let line = |row: &Row| {
            let own = self.metrics.iter().filter(|bound| bound.home() == Some(self.own_place(row.origin)));
            let comments = own.filter_map(|bound| {
                let mut comment = bound.comment(row, &peers[&(&row.slot, &row.cgroup)], elapsed);
                comment.name.extend(
                    row.kind_of_core.iter().filter(|_| self.names_kinds).map(|kind| format!(" [{kind}]")),
                );
                // A metric that was asked for stays, and shows that it is unknown.
                (comment.value.is_some() || self.has_named_metrics || self.names_kinds).then_some(comment)
            });
            Line { row: row.clone(), comments: comments.collect() }
        };
        lines.splice(..0, rows.iter().map(line));
        lines
    }
}

impl EventArgs {
    pub fn limits_privilege(&self) -> bool {
        self.all_user || self.all_kernel
    }

    fn chosen_metrics(&self, known: &Metrics<'_>) -> anyhow::Result<Vec<Metric>> {
        let mut metrics =
            if self.metrics.is_empty() { Vec::new() } else { known.select(&self.metrics.join(","))? };
        if self.topdown {
            metrics.extend(
                known.select(&format!("TopdownL{}", self.td_level.max(1))).context("cannot use --topdown")?,
            );
        }
        Ok(metrics)
    }

    /// Applies the flags that limit every event.
    fn narrow(&self, asked: &mut CountingPlan) -> anyhow::Result<()> {
        let levels = [(self.all_user, AttrFlags::EXCLUDE_KERNEL), (self.all_kernel, AttrFlags::EXCLUDE_USER)];
        asked.exclude(levels.into_iter().filter(|(is_set, _)| *is_set).map(|(_, level)| level).collect());
        if let Some(kind) = &self.cputype {
            let groups = &mut asked.plan.groups;
            groups.retain(|group| group.core_pmu().is_none_or(|pmu| pmu.name.contains(kind)));
            let has_kind = groups.iter().any(|group| group.core_pmu().is_some());
            ensure!(has_kind, "no event is on a kind of core called '{kind}'; give a part of its PMU's name");
        }
        Ok(())
    }
}
