//! Chooses metrics by name or group, from the installed tables and those built in.

use std::collections::{HashMap, HashSet};

use ferf_host::Host;

use crate::binding::Setting;
use crate::machine::Unit;
use crate::{Definition, Error, HINT, Metric, Tables, built_in, near_matches};

/// A machine's metrics. Nothing is read before the first question.
pub struct Metrics<'a> {
    tables: Tables<'a>,
    target: Vec<u32>,
}

/// The metrics of one table that apply to one kind of core.
struct Family<'a> {
    core: Option<&'a Unit>,
    definitions: Vec<Definition>,
}

impl<'a> Metrics<'a> {
    /// For counting in tasks, with the user's and the system's tables.
    pub fn for_host(host: &'a dyn Host) -> Self {
        Self::new(Tables::for_host(host))
    }

    /// For counting in tasks.
    pub fn new(tables: Tables<'a>) -> Self {
        Self { tables, target: Vec::new() }
    }

    /// For counting whatever runs on these CPUs, which `#target_cpu` and `#core_wide` depend on.
    pub fn on_cpus(self, cpus: &[u32]) -> Self {
        Self { target: cpus.into(), ..self }
    }

    /// The value of one of the language's `#constants`.
    pub fn constant(&self, name: &str) -> Option<f64> {
        crate::constants::value(self.tables.host, name, self.tables.cores().next(), &self.target)
    }

    /// The metrics that are built in. No table is opened.
    pub fn builtin(&self) -> Vec<Metric> {
        let tables = Tables::in_folders(self.tables.host, Vec::new());
        let metrics = self.fit(&tables, &built_in_families(&tables), &|_| true);
        metrics.expect("built-in formulas parse, and no file is read")
    }

    /// The metrics that a list of names and groups means. A group's member that the machine cannot compute
    /// comes with its [`Metric::obstacle`].
    pub fn select(&self, list: &str) -> Result<Vec<Metric>, Error> {
        let (families, mut selected, mut seen) = (self.families()?, Vec::new(), HashSet::new());
        for word in list.split(',').map(str::trim) {
            let is_meant = |definition: &Definition| {
                word == "all" || definition.labels().any(|label| label.eq_ignore_ascii_case(word))
            };
            let metrics = self.fit(&self.tables, &families, &is_meant)?;
            if metrics.iter().all(|metric| metric.obstacle.is_some()) {
                let labels =
                    families.iter().flat_map(|family| &family.definitions).flat_map(Definition::labels);
                let unknown = || {
                    format!("this machine has no such metric or group; {}{HINT}", near_matches(word, labels))
                };
                return Err(Error::in_metric(
                    word,
                    metrics.into_iter().find_map(|it| it.obstacle).unwrap_or_else(unknown),
                ));
            }
            selected.extend(metrics.into_iter().filter(|metric| seen.insert(metric.identity())));
        }
        Ok(selected)
    }

    /// Every definition that applies, each once.
    pub fn definitions(&self) -> Result<Vec<Definition>, Error> {
        let (mut definitions, mut seen, mut listed) = (Vec::new(), HashSet::new(), HashSet::new());
        for Family { core, definitions: own } in self.families()? {
            let core = core.map(|core| &core.name);
            let visible = own.into_iter().filter(|own| seen.insert((own.name.to_ascii_lowercase(), core)));
            definitions.extend(visible.filter(|own| listed.insert((own.name.clone(), own.pmu.clone()))));
        }
        Ok(definitions)
    }

    fn families(&self) -> Result<Vec<Family<'_>>, Error> {
        let mut families = Vec::new();
        for section in self.tables.sections()? {
            let definitions = section.metrics()?;
            for core in kinds_of_core(&self.tables) {
                let applies = |definition: &&Definition| {
                    let owners = self.tables.owners(section, &definition.pmu, &definition.compat);
                    let is_own =
                        |unit: &&Unit| !unit.is_core || core.is_some_and(|core| core.name == unit.name);
                    owners.iter().any(is_own) || core.is_none() && definition.pmu.is_empty()
                };
                families.push(Family {
                    core,
                    definitions: definitions.iter().filter(applies).cloned().collect(),
                });
            }
        }
        families.extend(built_in_families(&self.tables));
        Ok(families)
    }

    /// A name in an earlier table hides the same name in later ones, unless it cannot be computed.
    fn fit(
        &self,
        tables: &Tables<'_>,
        families: &[Family<'_>],
        is_wanted: &dyn Fn(&Definition) -> bool,
    ) -> Result<Vec<Metric>, Error> {
        let (mut metrics, mut places) = (Vec::<Metric>::new(), HashMap::new());
        for Family { core, definitions } in families {
            let neighbours =
                definitions.iter().map(|other| (other.name.to_ascii_lowercase(), other)).collect();
            let setting = Setting { tables, neighbours: &neighbours, core: *core, target: &self.target };
            for definition in definitions.iter().filter(|definition| is_wanted(definition)) {
                let metric = setting.fit(definition)?;
                let place = *places.entry(metric.identity()).or_insert(metrics.len());
                match metrics.get_mut(place) {
                    None => metrics.push(metric),
                    Some(earlier) if earlier.obstacle.is_some() && metric.obstacle.is_none() => {
                        *earlier = metric
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(metrics)
    }
}

impl Definition {
    fn labels(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().chain([&self.name]).map(String::as_str)
    }
}

impl Metric {
    fn identity(&self) -> (String, Option<String>) {
        (self.name.to_ascii_lowercase(), self.pmu.clone())
    }
}

/// Each core PMU, or `None` on a machine that has none.
fn kinds_of_core<'a>(tables: &'a Tables<'_>) -> Vec<Option<&'a Unit>> {
    let cores: Vec<_> = tables.cores().map(Some).collect();
    if cores.is_empty() { vec![None] } else { cores }
}

fn built_in_families<'a>(tables: &'a Tables<'_>) -> Vec<Family<'a>> {
    let family = |core: Option<&'a Unit>| {
        let top_down = core.into_iter().flat_map(|core| built_in::top_down(tables.host, core));
        Family { core, definitions: built_in::generic_metrics().into_iter().chain(top_down).collect() }
    };
    kinds_of_core(tables).into_iter().map(family).collect()
}
