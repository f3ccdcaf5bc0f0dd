//! The `resctrl/NAME/` events of `stat`: taken out of `-e`, read beside the others, and turned into rows.

use std::sync::Arc;

use anyhow::{Context, ensure};
use ferf_counts::{Count, Reading, Row, Scope, Slot};
use ferf_events::GroupSpec;
use ferf_host::Host;
use ferf_resctrl::{Interval, LOCAL, Layout, Monitor, Mount, REMOTE, TOTAL, Target, Value, sum};
use ferf_views::stat::{Comment, Line};

use super::Args;

const PREFIX: &str = "resctrl/";
/// The origin of the first, past that of any other event.
const FIRST_ORIGIN: usize = usize::MAX / 2;

/// The resctrl events that were asked for.
pub struct Request {
    names: Vec<String>,
    pub source: (Mount, Layout),
    is_per_cache: bool,
}

impl Request {
    /// Takes its events out of `specs`. If there are none, nothing is looked at.
    pub fn take(
        host: &Arc<dyn Host>,
        specs: &mut Vec<GroupSpec>,
        args: &Args,
    ) -> anyhow::Result<Option<Self>> {
        let mut names = Vec::new();
        for spec in specs.extract_if(.., |spec| spec.texts().any(|text| text.starts_with(PREFIX))) {
            for text in spec.texts() {
                let name =
                    text.strip_prefix(PREFIX).context("resctrl events cannot be grouped with others")?;
                let name =
                    name.strip_suffix('/').filter(|name| !name.contains(['=', ','])).with_context(|| {
                        format!("'{text}': resctrl events take no terms or modifiers; write resctrl/NAME/")
                    })?;
                names.push(name.to_owned());
            }
        }
        args.monitor.check(!names.is_empty(), "an event such as -e resctrl/llc_occupancy/")?;
        if names.is_empty() {
            return Ok(None);
        }
        let scope = args.display.scope();
        let refused = [
            ("--control", args.control.is_wanted()),
            ("--no-inherit", args.target.no_inherit),
            ("--metric-only or --topdown", args.display.metric_only),
            ("--all-user or --all-kernel", args.events.limits_privilege()),
            (
                "-A, --no-merge or any --per flag but --per-cache",
                ![Scope::Whole, Scope::Cache].contains(&scope),
            ),
        ];
        for (flag, is_used) in refused {
            ensure!(!is_used, "resctrl events cannot be counted with {flag}; leave that out");
        }
        let mount = Mount::find(host)?;
        let has_both = [TOTAL, LOCAL].iter().all(|name| names.iter().any(|own| own == name));
        // People are shown the remote traffic unasked; programs get the rows that they named.
        if has_both && args.display.is_text() && !names.iter().any(|name| name == REMOTE) {
            names.push(REMOTE.into());
        }
        let layout = Layout::new(&mount, &names.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(Some(Self { names, source: (mount, layout), is_per_cache: scope == Scope::Cache }))
    }

    /// For each target and event: a level for each domain, or a total's growth in all of them.
    pub fn rows(&self, targets: &[Target], interval: &Interval) -> Vec<Row> {
        let (mount, layout) = &self.source;
        let mut rows = Vec::with_capacity(targets.len() * (mount.domains.len() + self.names.len()));
        let enabled = interval.length.as_nanos() as u64;
        for (target, values) in targets.iter().zip(&interval.values) {
            let cgroup = if let Target::Cgroup(name) = target { Some(name) } else { None };
            let is_labelled = cgroup.is_none() && (targets.len() > 1 || matches!(target, Target::Group(_)));
            let label = is_labelled.then(|| ("target", target.label()));
            for (index, event) in self.names.iter().filter_map(|name| mount.event(name).ok()).enumerate() {
                let row = |domain: Option<usize>, value: Value| {
                    let domain = domain.map(|domain| mount.domains[domain].name.clone());
                    let (slot, tag) = if self.is_per_cache { (domain, None) } else { (None, domain) };
                    let running = if value.is_ok() { enabled } else { 0 };
                    Row {
                        name: [PREFIX, &event.name, "/"].concat(),
                        origin: FIRST_ORIGIN + index,
                        kind_of_core: None,
                        slot: slot.map(|label| Slot { rank: [i64::MAX; 3], label }).unwrap_or_default(),
                        cgroup: cgroup.cloned(),
                        tags: tag.map(|name| ("domain", name)).into_iter().chain(label.clone()).collect(),
                        count: value.map_or_else(|gap| Count::Gap(gap.reason()), Count::Value),
                        scale: if ["Joules", "nF"].contains(&event.unit) { 1e-6 } else { 1.0 },
                        unit: event.unit.into(),
                        raw: Reading { value: value.unwrap_or(0.0).ceil() as u64, enabled, running },
                        readings: 1,
                        noise: None,
                    }
                };
                let parts = layout.of_event(&event.name, values);
                if event.is_level || self.is_per_cache {
                    rows.extend(parts.map(|(domain, value)| row(Some(domain), value)));
                } else {
                    rows.push(row(None, sum(parts.map(|(_, value)| value))));
                }
            }
        }
        rows
    }

    /// Takes its own out of `rows`, each with its level or its rate in a handy unit.
    pub fn take_lines(&self, rows: &mut Vec<Row>) -> Vec<Line> {
        let line = |row: Row| {
            let event = self.source.0.event(&self.names[row.origin - FIRST_ORIGIN]).ok();
            let comment = event.zip(row.count.value()).map(|(event, value)| {
                let (unit, size) = ferf_views::resctrl::scale(event.unit, event.is_level);
                let seconds = if event.is_level { 1.0 } else { row.raw.enabled as f64 / 1e9 };
                Comment { name: unit, unit: String::new(), value: Some(value / size / seconds), is_bad: None }
            });
            Line { comments: comment.into_iter().filter(|comment| !comment.name.is_empty()).collect(), row }
        };
        let mut lines = Vec::with_capacity(rows.len());
        lines.extend(rows.extract_if(.., |row| row.origin >= FIRST_ORIGIN).map(line));
        lines
    }
}

/// A request during one run.
pub struct Monitoring<'a> {
    request: &'a Request,
    /// Until it is closed.
    monitor: Option<Monitor>,
    targets: Vec<Target>,
    /// The interval that was ended by closing, until it is asked for.
    last: Option<Interval>,
    whole: Option<Interval>,
}

impl<'a> Monitoring<'a> {
    pub fn new(request: &'a Request, monitor: Monitor) -> Self {
        Self { request, targets: monitor.targets().to_vec(), monitor: Some(monitor), last: None, whole: None }
    }

    pub fn start(&mut self) {
        self.monitor.iter_mut().for_each(Monitor::start);
    }

    /// Does what is due between readings, and returns what the user should know.
    pub fn tend(&mut self) -> Vec<String> {
        let notices = self.monitor.iter_mut().flat_map(|monitor| {
            monitor.tend();
            monitor.take_notices()
        });
        notices.collect()
    }

    /// Ends the last interval and removes the groups, since the wait for the command that follows may be long.
    pub fn close(&mut self, has_last_interval: bool) -> Vec<String> {
        self.last = self.monitor.as_mut().filter(|_| has_last_interval).map(Monitor::read);
        self.monitor.take().map(Monitor::close).unwrap_or_default()
    }

    /// The rows of the interval that ends now, or that closing ended.
    pub fn read(&mut self) -> Vec<Row> {
        let Some(interval) = self.monitor.as_mut().map(Monitor::read).or(self.last.take()) else {
            return Vec::new();
        };
        let rows = self.request.rows(&self.targets, &interval);
        match &mut self.whole {
            Some(whole) => whole.extend(&interval, &self.request.source.1),
            None => self.whole = Some(interval),
        }
        rows
    }

    /// The rows of the whole run.
    pub fn totals(self) -> Vec<Row> {
        self.whole.map(|whole| self.request.rows(&self.targets, &whole)).unwrap_or_default()
    }
}
