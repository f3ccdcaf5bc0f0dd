//! What to open: specs encoded for one machine's PMUs.

use std::cell::OnceCell;
use std::sync::Arc;

use ferf_abi::{Attr, AttrFlags, EventType, SampleType};
use ferf_host::{Host, Tracefs};
use ferf_tables::{Event, HINT, Tables, built_in, near_matches, scale_and_unit};

use crate::pmu::config_word;
use crate::spec::{EventSpec, Term, parse_terms};
use crate::{CallGraph, Error, GroupSpec, Pmu, Rate, Tracepoint, breakpoint, names, pt};

/// Groups of events, each within one PMU.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In the order given. A group that spans kinds of core is here once for each.
    pub groups: Vec<PlannedGroup>,
}

/// Events that are scheduled together; or one alone.
#[derive(Clone, Debug, Default)]
pub struct PlannedGroup {
    /// The name before the braces.
    pub name: Option<String>,
    /// The leader, then the members.
    pub events: Vec<PlannedEvent>,
}

/// One event, on one PMU.
#[derive(Clone, Debug, Default)]
pub struct PlannedEvent {
    /// What reports will call it.
    pub name: String,
    /// What the kernel will be given.
    pub attr: Attr,
    /// Its PMU, unless it is a software event or no PMU offers it.
    pub pmu: Option<Pmu>,
    /// Its place among the events that were asked for, which copies for other PMUs share.
    pub origin: usize,
    /// What to multiply its count by, if sysfs or its table says.
    pub scale: Option<f64>,
    /// The unit of the scaled count; empty if it has none.
    pub unit: String,
    /// The filter that the kernel will be given.
    pub filter: Option<String>,
    /// Its tracepoint, if it is one.
    pub tracepoint: Option<Arc<Tracepoint>>,
    pub(crate) modifiers: String,
    pub(crate) has_own_name: bool,
    /// What its `call-graph` term asks for, in place of what the recording does.
    pub(crate) call_graph: Option<Option<CallGraph>>,
    /// The same event by its PMU's own type and code, for kernels without extended types.
    pub(crate) native: Option<(EventType, u64)>,
}

impl PlannedGroup {
    /// Whether the group can be opened on this CPU.
    pub fn covers(&self, cpu: u32) -> bool {
        let mut limits = self.events.iter().filter_map(|event| event.pmu.as_ref()?.cpus.as_ref());
        limits.all(|cpus| cpus.binary_search(&cpu).is_ok())
    }
}

impl Plan {
    /// Encodes the specs. With none, plans the most precise cycles of every kind of core.
    pub fn resolve(host: &dyn Host, specs: &[GroupSpec]) -> Result<Self, Error> {
        Self::resolve_with(host, &Tables::for_host(host), specs)
    }

    /// As [`Self::resolve`], with other tables than those installed.
    pub fn resolve_with<'a>(
        host: &'a dyn Host,
        tables: &'a Tables<'a>,
        specs: &[GroupSpec],
    ) -> Result<Self, Error> {
        let resolver = Resolver { host, pmus: Pmu::all(host), tables, tracefs: OnceCell::new() };
        let default = match resolver.cores()[..] {
            [only] => crate::parse(&format!("{}/cycles/P", only.name))?,
            _ => crate::parse("cycles:P")?,
        };
        let (mut groups, mut origins) = (Vec::new(), 0..);
        for spec in if specs.is_empty() { &default } else { specs } {
            let mut events = Vec::new();
            for (event, origin) in spec.events.iter().zip(&mut origins) {
                let copies = resolver.expand(event).map_err(|cause| Error::new(&event.text, cause))?;
                events.extend(copies.into_iter().map(|copy| PlannedEvent { origin, ..copy }));
            }
            let parts = split_by_pmu(events).map(order_for_counters);
            groups.extend(parts.map(|events| PlannedGroup { name: spec.name.clone(), events }));
        }
        let mut plan = Self { groups };
        plan.arrange_for_trace(host).map(|()| plan)
    }

    /// Every event, leaders before their members.
    pub fn events(&self) -> impl Iterator<Item = &PlannedEvent> {
        self.groups.iter().flat_map(|group| &group.events)
    }

    /// Every event, to change.
    pub fn events_mut(&mut self) -> impl Iterator<Item = &mut PlannedEvent> {
        self.groups.iter_mut().flat_map(|group| &mut group.events)
    }
}

/// A group cannot span PMUs. Software events join each kind of core's part, since only one runs at a time.
fn split_by_pmu(events: Vec<PlannedEvent>) -> impl Iterator<Item = Vec<PlannedEvent>> {
    let mut pmus: Vec<Option<Pmu>> = Vec::new();
    for event in events.iter().filter(|event| event.pmu.is_some()) {
        if !pmus.contains(&event.pmu) {
            pmus.push(event.pmu.clone());
        }
    }
    let hosts_software = |pmu: &Option<Pmu>| pmu.as_ref().is_none_or(|pmu| pmu.is_core || pmu.cpus.is_none());
    if !pmus.iter().any(hosts_software) {
        pmus.insert(0, None);
    }
    let first_host = pmus.iter().position(hosts_software);
    let has_cores = pmus.iter().flatten().any(|pmu| pmu.is_core);
    let parts = pmus.into_iter().enumerate().map(move |(index, pmu)| {
        let takes_software =
            if has_cores { pmu.as_ref().is_some_and(|pmu| pmu.is_core) } else { Some(index) == first_host };
        let belongs = |event: &&PlannedEvent| event.pmu == pmu || event.pmu.is_none() && takes_software;
        events.iter().filter(belongs).cloned().collect::<Vec<_>>()
    });
    parts.filter(|part| !part.is_empty())
}

/// Apple's driver gives each event the first free counter that suits it. Where that would leave an event
/// without one, the most restricted go first. A leader whose samples carry the others' counts stays.
fn order_for_counters(mut events: Vec<PlannedEvent>) -> Vec<PlannedEvent> {
    let counters = |event: &PlannedEvent| built_in::counters(&event.pmu.as_ref()?.name, &event.attr);
    let take_first = |used: u16, suitable: u16| {
        let free = suitable & !used;
        (free != 0).then(|| used | 1 << free.trailing_zeros())
    };
    if events.iter().filter_map(counters).try_fold(0, take_first).is_none() {
        let fixed = usize::from(events[0].has_modifier("S"));
        events[fixed..].sort_by_key(|event| counters(event).map(u16::count_ones));
    }
    events
}

struct Resolver<'a> {
    host: &'a dyn Host,
    pmus: Vec<Pmu>,
    tables: &'a Tables<'a>,
    tracefs: OnceCell<Result<Tracefs, String>>,
}

impl Resolver<'_> {
    /// The core PMUs that have a CPU online, in the order of their CPUs.
    fn cores(&self) -> Vec<&Pmu> {
        let is_online = |pmu: &&Pmu| pmu.is_core && pmu.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty());
        let mut cores: Vec<_> = self.pmus.iter().filter(is_online).collect();
        cores.sort_by_key(|pmu| &pmu.cpus);
        cores
    }

    /// One event for each PMU that the spec means.
    fn expand(&self, spec: &EventSpec) -> Result<Vec<PlannedEvent>, String> {
        let (head, terms) = (spec.head.as_str(), spec.terms.as_deref().unwrap_or_default());
        if head.contains(':') {
            return Ok(vec![self.build_hook(spec, terms)?]);
        }
        let mut pmus: Vec<_> = self.pmus.iter().filter(|pmu| pmu.name == head).collect();
        if pmus.is_empty() {
            pmus.extend(self.pmus.iter().filter(|pmu| pmu.is_in_family(head)));
        }
        if spec.terms.is_some() && !pmus.is_empty() {
            return pmus
                .iter()
                .map(|pmu| self.build(spec, spec.text.clone(), Some(pmu), None, terms))
                .collect();
        }
        let pmus = match names::generic(head) {
            Some((EventType::SOFTWARE, _)) => Vec::new(),
            None if names::raw(head).is_none() => match self.owners(head)? {
                owners if owners.is_empty() => return Err(self.unknown(head, spec.terms.is_some())),
                owners => owners,
            },
            _ => self.cores(),
        };
        if pmus.len() < 2 {
            return Ok(vec![self.build(
                spec,
                spec.text.clone(),
                pmus.first().copied(),
                Some(head),
                terms,
            )?]);
        }
        let written = spec.text.split_once('/').and_then(|(_, rest)| rest.rsplit_once('/'));
        let written = written.map_or(String::new(), |(terms, _)| format!(",{terms}"));
        let name = |pmu: &Pmu| format!("{}/{head}{written}/{}", pmu.name, spec.own_modifiers);
        pmus.iter().map(|pmu| self.build(spec, name(pmu), Some(pmu), Some(head), terms)).collect()
    }

    fn tracefs(&self) -> Result<&Tracefs, String> {
        let find = || Tracefs::find(self.host).map_err(|error| error.to_string());
        self.tracefs.get_or_init(find).as_ref().map_err(String::clone)
    }

    /// A tracepoint or a breakpoint. As in perf, a tracepoint's name shows no modifiers.
    fn build_hook(&self, spec: &EventSpec, terms: &[Term]) -> Result<PlannedEvent, String> {
        let mut event =
            PlannedEvent { modifiers: spec.modifiers.clone(), has_own_name: true, ..Default::default() };
        if let Some(place) = spec.head.strip_prefix(breakpoint::PREFIX) {
            breakpoint::encode(place, &mut event.attr)?;
            event.name = spec.text.clone();
        } else {
            let tracepoint = Tracepoint::read(self.host, self.tracefs()?, &spec.head)?;
            (event.attr.kind, event.attr.config) = (EventType::TRACEPOINT, tracepoint.id);
            (event.name, event.tracepoint) = (spec.head.clone(), Some(tracepoint.into()));
        }
        for term in terms {
            match (term.key.as_str(), term.value.as_deref()) {
                ("name" | "period" | "freq", _) => self.apply_term(&mut event, None, term)?,
                ("call-graph", Some("no")) => event.call_graph = Some(None),
                ("call-graph", Some("fp")) => {
                    event.call_graph = Some(Some(CallGraph::FramePointers { depth: 0 }))
                }
                _ => return Err("its terms are name, period, freq, and call-graph=no or fp".into()),
            }
        }
        event.apply_modifiers();
        Ok(event)
    }

    fn in_tables(&self, name: &str) -> Result<Vec<Event>, String> {
        self.tables.events(Some(name)).map_err(|error| error.to_string())
    }

    /// The PMUs that have an event. The tables are opened only for a name that sysfs lacks.
    fn owners(&self, name: &str) -> Result<Vec<&Pmu>, String> {
        let pmus = || self.cores().into_iter().chain(self.pmus.iter().filter(|pmu| !pmu.is_core));
        let listing: Vec<_> = pmus().filter(|pmu| pmu.listed_event(self.host, name).is_some()).collect();
        if !listing.is_empty() {
            return Ok(listing);
        }
        let events = self.in_tables(name)?;
        Ok(pmus().filter(|pmu| events.iter().any(|event| event.pmu == pmu.name)).collect())
    }

    /// A PMU's event, from sysfs or else from the tables.
    fn named(&self, pmu: &Pmu, name: &str) -> Result<Option<Event>, String> {
        match pmu.listed_event(self.host, name) {
            None if names::generic(name).is_none() && names::raw(name).is_none() => {
                Ok(self.in_tables(name)?.into_iter().find(|event| event.pmu == pmu.name))
            }
            listed => Ok(listed),
        }
    }

    fn unknown(&self, name: &str, may_be_pmu: bool) -> String {
        if name == pt::PMU {
            return pt::Capabilities::of(self.host).err().unwrap_or(format!("write {name}//"));
        }
        if let Some(family) = self.tables.family_of(name) {
            let family = if family.is_empty() { "core" } else { &family };
            return format!("it needs a {family} PMU, and the kernel offers none here");
        }
        if may_be_pmu {
            let pmus = self.pmus.iter().map(|pmu| pmu.name.as_str()).collect::<Vec<_>>().join(", ");
            return format!("this machine has no PMU or event '{name}'; its PMUs are {pmus}");
        }
        format!("no event has this name; {}", self.advice(name))
    }

    fn advice(&self, name: &str) -> String {
        let generic =
            names::all().into_iter().flat_map(|(name, alias)| [Some(name), alias.map(String::from)]);
        let listed = self.pmus.iter().flat_map(|pmu| pmu.event_names(self.host));
        let in_tables = self.tables.events(None).into_iter().flatten().map(|event| event.name);
        let known: Vec<_> = generic.flatten().chain(listed).chain(in_tables).collect();
        format!("{}{HINT}", near_matches(name, known.iter().map(String::as_str)))
    }

    fn build(
        &self,
        spec: &EventSpec,
        name: String,
        pmu: Option<&Pmu>,
        event_name: Option<&str>,
        terms: &[Term],
    ) -> Result<PlannedEvent, String> {
        let mut event = PlannedEvent { name, modifiers: spec.modifiers.clone(), ..Default::default() };
        event.attr.kind = pmu.map_or(EventType::RAW, |pmu| pmu.kind);
        event.pmu = pmu.filter(|pmu| pmu.kind != EventType::SOFTWARE).cloned();
        let tracer = event.is_tracer().then(|| pt::Capabilities::of(self.host)).transpose()?;
        event.attr.config = tracer.as_ref().map_or(0, pt::Capabilities::default_config);
        let mut fields = Vec::new();
        if let Some(name) = event_name
            && !self.apply_built_in(&mut event, pmu, name)
            && let Some(pmu) = pmu
            && let Some(named) = self.named(pmu, name)?
        {
            fields = event.adopt(&named);
        }
        for term in terms {
            let bare = term.value.is_none() && !pmu.is_some_and(|pmu| pmu.has_format(self.host, &term.key));
            match pmu.filter(|_| bare).map(|pmu| self.named(pmu, &term.key)).transpose()?.flatten() {
                // What the user gives overrides the alias, in whichever order they were written.
                Some(named) => drop(fields.splice(..0, event.adopt(&named))),
                None if bare && event_name.is_none() && self.apply_built_in(&mut event, pmu, &term.key) => {}
                None => fields.push(term.clone()),
            }
        }
        for (index, term) in fields.iter().enumerate() {
            let is_parameter = term.value.as_deref() == Some("?");
            if !is_parameter || !fields[index + 1..].iter().any(|later| later.key == term.key) {
                self.apply_term(&mut event, pmu, term)?;
            }
        }
        tracer.map_or(Ok(()), |capabilities| capabilities.check(event.attr.config))?;
        if event.attr.kind == EventType::TRACEPOINT {
            event.tracepoint =
                Some(Tracepoint::with_id(self.host, self.tracefs()?, event.attr.config)?.into());
        }
        event.apply_modifiers();
        Ok(event)
    }

    /// Encodes a generic or raw event, if `name` is one that the PMU can take.
    fn apply_built_in(&self, event: &mut PlannedEvent, pmu: Option<&Pmu>, name: &str) -> bool {
        let Some((kind, config)) = names::generic(name) else {
            return names::raw(name).map(|code| event.attr.config = code).is_some();
        };
        if pmu.is_some_and(|pmu| if kind == EventType::SOFTWARE { pmu.kind != kind } else { !pmu.is_core }) {
            return false;
        }
        (event.attr.kind, event.attr.config) = (kind, config);
        if let Some(pmu) =
            pmu.filter(|pmu| pmu.is_core && self.pmus.iter().filter(|pmu| pmu.is_core).count() > 1)
        {
            event.attr.config |= u64::from(pmu.kind.0) << 32;
            let mut spellings = names::sysfs_spellings(config).filter(|_| kind == EventType::HARDWARE);
            event.native = spellings.find_map(|name| pmu.listed_event(self.host, name)).and_then(|listed| {
                let terms = parse_terms(&listed.terms);
                let mut attr = Attr::default();
                terms.iter().try_for_each(|term| pmu.encode(self.host, term, &mut attr)).ok()?;
                Some((pmu.kind, attr.config))
            });
        }
        true
    }

    fn apply_term(&self, event: &mut PlannedEvent, pmu: Option<&Pmu>, term: &Term) -> Result<(), String> {
        let positive =
            || Some(term.number()?).filter(|&n| n > 0).ok_or(format!("'{}' cannot be 0", term.key));
        match (term.key.as_str(), pmu) {
            ("name", _) => {
                event.name =
                    term.value.clone().filter(|name| !name.is_empty()).ok_or("'name' needs a value")?;
                event.has_own_name = true;
            }
            ("aux-action", _) => event.attr.aux_action = pt::aux_action(term.value.as_deref())?,
            ("period" | "freq", _) if event.is_tracer() => {
                return Err(format!("a trace takes no samples, and so has no {}", term.key));
            }
            ("period", _) => Rate::Period(positive()?).apply(&mut event.attr),
            ("freq", _) => Rate::Frequency(positive()?).apply(&mut event.attr),
            (key, Some(pmu)) => pmu.encode(self.host, term, &mut event.attr).map_err(|cause| {
                let may_be_event = term.value.is_none() && !pmu.has_format(self.host, key);
                if may_be_event { format!("{cause}; {}", self.advice(key)) } else { cause }
            })?,
            (key, None) => {
                let unknown =
                    || format!("the term '{key}' is not supported here; use name, period, freq or config");
                *config_word(&mut event.attr, key).ok_or_else(unknown)? = term.number()?;
            }
        }
        Ok(())
    }
}

impl PlannedEvent {
    pub(crate) fn is_uprobe(&self) -> bool {
        self.pmu.as_ref().is_some_and(|pmu| pmu.name == "uprobe")
    }

    /// Its attr as a recording keeps it: without a pointer into this process.
    pub fn stored_attr(&self) -> Attr {
        Attr { config1: if self.is_uprobe() { 0 } else { self.attr.config1 }, ..self.attr.clone() }
    }

    /// Whether the event or its group has any of these modifiers.
    pub(crate) fn has_modifier(&self, letters: &str) -> bool {
        self.modifiers.contains(|letter| letters.contains(letter))
    }

    /// Takes a named event's scale and unit, and returns its terms.
    fn adopt(&mut self, named: &Event) -> Vec<Term> {
        if !named.scale_unit.is_empty() {
            let (scale, unit) = scale_and_unit(&named.scale_unit);
            (self.scale, self.unit) = (Some(scale), unit.into());
        }
        parse_terms(&named.terms)
    }

    fn apply_modifiers(&mut self) {
        use AttrFlags as F;
        // Naming one of a family excludes the others.
        let excludes = |letter, family| self.has_modifier(family) && !self.has_modifier(letter);
        let flags = [
            (F::EXCLUDE_USER, excludes("u", "ukh")),
            (F::EXCLUDE_KERNEL, excludes("k", "ukh")),
            (F::EXCLUDE_HV, excludes("h", "ukh")),
            (F::EXCLUDE_GUEST, excludes("G", "GH")),
            (F::EXCLUDE_HOST, excludes("H", "GH")),
            (F::EXCLUDE_IDLE, self.has_modifier("I")),
            (F::PINNED, self.has_modifier("D")),
            (F::EXCLUSIVE, self.has_modifier("e")),
        ];
        self.attr.flags.extend(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag));
        self.attr.precise_ip =
            if self.has_modifier("P") { 3 } else { self.modifiers.matches('p').count() as u8 };
        self.attr.sample_type.set(SampleType::READ, self.has_modifier("S"));
    }

    /// Shows a modifier that ferf added in the event's name.
    pub(crate) fn note_modifier(&mut self, letter: char) {
        self.modifiers.push(letter);
        if !self.has_own_name {
            if !self.name.contains([':', '/']) {
                self.name.push(':');
            }
            self.name.push(letter);
        }
    }
}
