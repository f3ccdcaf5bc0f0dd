//! Fits a metric's definition to a machine: nested metrics are put in, and whatever is constant is folded.

use std::collections::HashMap;

use ferf_abi::EventType;

use crate::expression::{self, Node, Operator, Reference};
use crate::machine::{self, Unit};
use crate::metric::{Input, Placement};
use crate::{Definition, Error, Metric, Tables, constants, names, scale_and_unit};

/// The longest chain of metrics that name one another. Intel's stay under 15.
const MAX_CHAIN: usize = 100;

/// What a metric is fitted to.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub tables: &'a Tables<'a>,
    /// The metrics that it may name, by their lower-case names.
    pub neighbours: &'a HashMap<String, &'a Definition>,
    pub core: Option<&'a Unit>,
    pub target: &'a [u32],
}

/// The parts of `name:modifiers`, `name/terms/modifiers` or `pmu/name,terms/modifiers`.
struct Parts<'a> {
    pmu: Option<&'a str>,
    /// Empty if there are only terms.
    name: &'a str,
    terms: &'a str,
    modifiers: &'a str,
}

impl<'a> Setting<'a> {
    pub fn fit(self, definition: &'a Definition) -> Result<Metric, Error> {
        let mut binder = Binder {
            setting: self,
            nodes: Vec::new(),
            known: HashMap::new(),
            chain: Vec::new(),
            may_group: true,
        };
        let value = binder.metric(definition)?;
        let may_group = binder.may_group;
        let threshold = Some(&definition.threshold).filter(|text| !text.is_empty());
        let threshold = threshold.map(|text| binder.formula(&definition.name, text)).transpose()?;
        let (scale, unit) = scale_and_unit(&definition.scale_unit);
        let mut metric = Metric {
            name: definition.name.clone(),
            unit: unit.into(),
            scale,
            groups: definition.groups.clone(),
            slots: self.has_slots().then(|| self.on_core("slots", "", "")),
            nodes: binder.nodes,
            value,
            threshold,
            may_group,
            ..Metric::default()
        };
        let needs = metric.needs();
        let uses_core = needs.iter().any(|input| !matches!(input, Input::Event(_, Placement::Elsewhere)));
        metric.obstacle = needs.iter().find_map(|input| match input {
            Input::Missing(reason) => Some(reason.clone()),
            _ => None,
        });
        metric.pmu = self.kind_of_core().filter(|_| uses_core).map(String::from);
        Ok(metric)
    }

    /// The core's name, if the machine has others.
    fn kind_of_core(self) -> Option<&'a str> {
        self.core.filter(|_| self.tables.cores().count() > 1).map(|core| core.name.as_str())
    }

    fn has_slots(self) -> bool {
        self.core.is_some_and(|core| core.lists(self.tables.host, "slots"))
    }

    fn on_core(self, name: &str, terms: &str, modifiers: &str) -> String {
        let comma = if name.is_empty() || terms.is_empty() { "" } else { "," };
        match self.kind_of_core().or(self.core.filter(|_| !terms.is_empty()).map(|core| &*core.name)) {
            Some(pmu) => format!("{pmu}/{name}{comma}{terms}/{modifiers}"),
            None if modifiers.is_empty() => name.into(),
            None => format!("{name}:{modifiers}"),
        }
    }

    fn split<'t>(self, text: &'t str) -> Parts<'t> {
        let Some((head, (inner, modifiers))) =
            text.split_once('/').and_then(|(head, rest)| Some((head, rest.rsplit_once('/')?)))
        else {
            let (name, modifiers) = text.split_once(':').unwrap_or((text, ""));
            return Parts { pmu: None, name, terms: "", modifiers };
        };
        if !self.tables.units().iter().any(|unit| machine::is_in_family(&unit.name, head)) {
            return Parts { pmu: None, name: head, terms: inner, modifiers };
        }
        let (first, rest) = inner.split_once(',').unwrap_or((inner, ""));
        let (name, terms) = if first.contains('=') { ("", inner) } else { (first, rest) };
        Parts { pmu: Some(head), name, terms, modifiers }
    }

    /// The PMUs that have an event. Of the cores, only the metric's own counts.
    fn sources(self, parts: &Parts<'_>) -> Result<Vec<&'a Unit>, Error> {
        let units = self.tables.units().iter().filter(|unit| match parts.pmu {
            Some(family) => machine::is_in_family(&unit.name, family),
            None => !unit.is_core || self.core.is_none_or(|core| core.name == unit.name),
        });
        let (host, generic) = (self.tables.host, names::generic(parts.name));
        let lists = |unit: &&Unit| match generic {
            Some((EventType::SOFTWARE, _)) => unit.name == "software",
            Some((EventType::HARDWARE, config)) => {
                unit.is_core && names::sysfs_spellings(config).any(|name| unit.lists(host, name))
            }
            Some(_) => unit.is_core,
            None if names::raw(parts.name).is_some() => unit.is_core,
            None => parts.name.is_empty() || unit.lists(host, parts.name),
        };
        let listing: Vec<_> = units.clone().filter(lists).collect();
        if !listing.is_empty() || generic.is_some() {
            return Ok(listing);
        }
        let events = self.tables.events(Some(parts.name))?;
        Ok(units.filter(|unit| events.iter().any(|event| event.pmu == unit.name)).collect())
    }

    fn event(self, text: &str) -> Result<Node<Input>, Error> {
        let parts = self.split(text);
        let missing = |reason: String| Ok(Node::Leaf(Input::Missing(reason)));
        if text.contains('?') {
            return missing(format!("the run-time parameter in {text} is not supported"));
        }
        if parts.terms.split(',').any(|term| term.starts_with("cpu=")) {
            return missing(format!("the term 'cpu' in {text} is not supported"));
        }
        if parts.modifiers.contains('R') {
            let events = self.tables.events(Some(parts.name))?;
            let mut own = events.iter().filter(|event| self.core.is_some_and(|core| core.name == event.pmu));
            return match own.find_map(|event| event.latency) {
                Some(mean) => Ok(Node::Number(mean)),
                None => missing(format!("the table gives no retirement latency for {}", parts.name)),
            };
        }
        let is_own = |unit: &&Unit| self.core.is_some_and(|core| core.name == unit.name);
        // Only opening a generic event tells whether the kernel has it.
        let is_on_core = match names::generic(parts.name).filter(|_| parts.pmu.is_none()) {
            Some((kind, _)) => kind != EventType::SOFTWARE,
            None => match &self.sources(&parts)?[..] {
                [] => return missing(format!("this machine has no event {text}")),
                sources => sources.iter().any(is_own),
            },
        };
        if !is_on_core {
            return Ok(Node::Leaf(Input::Event(text.into(), Placement::Elsewhere)));
        }
        let (name, placement) = match &*parts.name.to_ascii_lowercase() {
            _ if !self.has_slots() || !parts.terms.is_empty() => (parts.name, Placement::Core),
            "slots" | "topdown.slots" if parts.modifiers.is_empty() => ("slots", Placement::Slots),
            name if name.starts_with("topdown-") => (parts.name, Placement::ShareOfSlots),
            _ => (parts.name, Placement::Core),
        };
        Ok(Node::Leaf(Input::Event(self.on_core(name, parts.terms, parts.modifiers), placement)))
    }
}

struct Binder<'a> {
    setting: Setting<'a>,
    nodes: Vec<Node<Input>>,
    /// The place of each metric and event, by its lower-case name.
    known: HashMap<String, usize>,
    /// The metrics that are being put in.
    chain: Vec<String>,
    may_group: bool,
}

impl Binder<'_> {
    fn push(&mut self, node: Node<Input>) -> usize {
        let constant = |place: usize| match self.nodes[place] {
            Node::Number(number) => Some(number),
            _ => None,
        };
        let folded = match node {
            Node::Choose { condition, then, otherwise } => match constant(condition) {
                Some(0.0) => return otherwise,
                Some(value) if !value.is_nan() => return then,
                _ => None,
            },
            Node::Apply(operator, left, right) => {
                let [left, right] = [left, right].map(|place| constant(place).unwrap_or(f64::NAN));
                Some(operator.apply(left, right)).filter(|value| !value.is_nan())
            }
            _ => None,
        };
        self.nodes.push(folded.map_or(node, Node::Number));
        self.nodes.len() - 1
    }

    fn metric(&mut self, definition: &Definition) -> Result<usize, Error> {
        if self.chain.len() == MAX_CHAIN {
            return Err(Error::in_metric(
                &self.chain[0],
                format!("metrics are nested more than {MAX_CHAIN} deep"),
            ));
        }
        let host = self.setting.tables.host;
        self.may_group &= match definition.constraint.as_str() {
            "NO_GROUP_EVENTS" => false,
            "NO_GROUP_EVENTS_SMT" => !constants::is_smt_on(host),
            "NO_GROUP_EVENTS_NMI" | "NO_NMI_WATCHDOG" | "NO_THRESHOLD_AND_NMI" => {
                ferf_host::machine::setting(host, "nmi_watchdog") != Some(1)
            }
            _ => true,
        };
        self.chain.push(definition.name.to_ascii_lowercase());
        let place = self.formula(&definition.name, &definition.formula)?;
        self.known.extend(self.chain.pop().map(|name| (name, place)));
        Ok(place)
    }

    fn formula(&mut self, metric: &str, text: &str) -> Result<usize, Error> {
        let mut places = Vec::new();
        for node in expression::parse(text).map_err(|cause| Error::in_metric(metric, cause))? {
            places.push(match node {
                Node::Number(number) => self.push(Node::Number(number)),
                Node::Leaf(reference) => self.reference(reference)?,
                Node::Apply(operator, left, right) => {
                    self.push(Node::Apply(operator, places[left], places[right]))
                }
                Node::Choose { condition, then, otherwise } => {
                    let [condition, then, otherwise] =
                        [condition, then, otherwise].map(|place| places[place]);
                    self.push(Node::Choose { condition, then, otherwise })
                }
            });
        }
        Ok(places[places.len() - 1])
    }

    fn reference(&mut self, reference: Reference) -> Result<usize, Error> {
        let setting @ Setting { tables, core, target, .. } = self.setting;
        let missing = |reason| Node::Leaf(Input::Missing(reason));
        let node = match reference {
            Reference::Name(name) => return self.name(&name),
            Reference::Constant(name) => constants::value(tables.host, &name, core, target)
                .map_or_else(|| missing(format!("#{name} is not known on this machine")), Node::Number),
            Reference::HasEvent(text) => {
                Node::Number((!setting.sources(&setting.split(&text))?.is_empty()).into())
            }
            Reference::SourceCount(text) => match setting.sources(&setting.split(&text))?.len() {
                0 => missing(format!("this machine has no event {text}")),
                count => Node::Number(count as f64),
            },
            Reference::AggregatedCount(text) => match setting.event(&text)? {
                Node::Leaf(Input::Event(text, _)) => Node::Leaf(Input::AggregatedCount(text)),
                other => other,
            },
            Reference::IsCpu(pattern) => {
                let id =
                    core.map_or_else(|| machine::cpu_id(tables.host, 0), |core| core.cpu_id(tables.host));
                Node::Number(machine::covers(&pattern, &id).into())
            }
        };
        Ok(self.push(node))
    }

    fn name(&mut self, name: &str) -> Result<usize, Error> {
        let key = name.to_ascii_lowercase();
        if let Some(&place) = self.known.get(&key) {
            return Ok(place);
        }
        let place = match self.setting.neighbours.get(&key) {
            // A metric may have the name of the event that it scales.
            Some(_) if self.chain.last() == Some(&key) => self.event(name)?,
            Some(_) if self.chain.contains(&key) => {
                return Err(Error::in_metric(
                    name,
                    format!("it needs itself, through {}", self.chain.join(", ")),
                ));
            }
            Some(definition) => self.metric(definition)?,
            None if names::TIMES.contains(&name) => {
                let nanoseconds = self.push(Node::Leaf(Input::Event(name.into(), Placement::Elsewhere)));
                let billion = self.push(Node::Number(1e9));
                self.push(Node::Apply(Operator::Divide, nanoseconds, billion))
            }
            None => self.event(name)?,
        };
        self.known.insert(key, place);
        Ok(place)
    }

    /// One node for an event, however many ways the formulas spell it.
    fn event(&mut self, text: &str) -> Result<usize, Error> {
        let node = self.setting.event(text)?;
        let Node::Leaf(Input::Event(text, _)) = &node else { return Ok(self.push(node)) };
        let key = format!("event {}", text.to_ascii_lowercase());
        let place = self.known.get(&key).copied().unwrap_or_else(|| self.push(node));
        self.known.insert(key, place);
        Ok(place)
    }
}
