//! Every event that a machine has a name for.

use std::collections::{HashMap, HashSet};

use ferf_abi::{AttrFlags, EventType};
use ferf_host::{Errno, Host, NoTracefs, Subject, Tracefs};
use ferf_tables::{Event, Listed, Origin, Tables};

use crate::{Plan, PlannedEvent, Pmu, TOOL_EVENTS, Tracepoint, names};

/// The generic events that the kernel has, and those that ferf measures. No table is opened.
pub fn generic_events(host: &dyn Host) -> Vec<Listed> {
    let listed = |name: &str, alias, origin, pmu: &str, topic: &str| Listed {
        event: Event { name: name.into(), pmu: pmu.into(), topic: topic.into(), ..Event::default() },
        alias,
        origin,
    };
    let mut events = Vec::new();
    for (name, alias) in names::all() {
        let plan = crate::parse(&name).and_then(|specs| Plan::resolve(host, &specs)).unwrap_or_default();
        for event in plan.events() {
            let pmu = event.pmu.as_ref().filter(|_| may_exist(host, event)).map(|pmu| &pmu.name);
            events.extend(match event.attr.kind {
                EventType::SOFTWARE => Some(listed(&name, alias, Origin::Software, "software", "software")),
                EventType::HARDWARE => {
                    pmu.map(|pmu| listed(&name, alias, Origin::Hardware, pmu, "legacy hardware"))
                }
                _ => pmu.map(|pmu| listed(&name, alias, Origin::Cache, pmu, "legacy cache")),
            });
        }
    }
    // A bare `slots` is the hardware's.
    let tools = TOOL_EVENTS.map(|name| if name == "slots" { "tool/slots/" } else { name });
    events.extend(tools.map(|name| listed(name, None, Origin::Tool, "tool", "tool")));
    events
}

fn has_pmu(host: &dyn Host, name: &str) -> bool {
    host.text(&format!("{}/{name}/type", ferf_host::machine::PMU_FOLDER)).is_some()
}

/// The tracepoints whose names are wanted. With `in_full`, each has its encoding, and its format as its
/// long description.
pub fn tracepoint_events(
    host: &dyn Host,
    is_wanted: impl Fn(&Listed) -> bool,
    in_full: bool,
) -> Result<Vec<Listed>, NoTracefs> {
    let tracefs =
        if has_pmu(host, "tracepoint") { Tracefs::find(host)? } else { return Err(NoTracefs::Absent) };
    let listed = |name| {
        let event = Event { name, pmu: "tracepoint".into(), ..Event::default() };
        Listed { event, alias: None, origin: Origin::Tracepoint }
    };
    let names = Tracepoint::names(host, &tracefs, "*:*").unwrap_or_default();
    let mut events: Vec<_> = names.into_iter().map(listed).filter(is_wanted).collect();
    for Listed { event, .. } in events.iter_mut().filter(|_| in_full) {
        if let Ok(Tracepoint { id, format, .. }) = Tracepoint::read(host, &tracefs, &event.name) {
            (event.terms, event.long) = (format!("config={id:#x}"), format.replace('\t', " "));
        }
    }
    Ok(events)
}

/// How a breakpoint is written, if the kernel has them.
pub fn breakpoint_syntax(host: &dyn Host) -> Option<Listed> {
    let event =
        Event { name: "mem:<addr>[/len][:access]".into(), pmu: "breakpoint".into(), ..Event::default() };
    has_pmu(host, &event.pmu).then_some(Listed { event, alias: None, origin: Origin::Breakpoint })
}

/// Whether the kernel opens an event, or refuses it for want of permission only.
fn may_exist(host: &dyn Host, event: &PlannedEvent) -> bool {
    let mut attr = event.attr.clone();
    attr.flags |= AttrFlags::DISABLED | AttrFlags::EXCLUDE_KERNEL;
    let opens = |extra| {
        let attr = ferf_abi::Attr { flags: attr.flags | extra, ..attr.clone() };
        let opened = host.open_event(&attr, &Subject::Thread(0), None, None).map(|event| host.close(event));
        matches!(opened, Ok(()) | Err(Errno::ACCESS | Errno::PERM))
    };
    event.native.is_some() || opens(AttrFlags::empty()) || opens(AttrFlags::EXCLUDE_GUEST)
}

/// The events that sysfs and the tables name. The PMUs of a family, such as `uncore_imc_0`, share an entry.
pub fn pmu_events(host: &dyn Host, tables: &Tables<'_>) -> Result<Vec<Listed>, ferf_tables::Error> {
    let in_tables = tables.events(None)?.into_iter();
    let mut in_tables: HashMap<_, _> =
        in_tables.map(|event| ((event.pmu.clone(), event.name.clone()), event)).collect();
    let (pmus, mut events) = (Pmu::all(host), Vec::new());
    for pmu in &pmus {
        for own in pmu.event_names(host).iter().filter_map(|name| pmu.listed_event(host, name)) {
            let described = in_tables.remove(&(pmu.name.clone(), own.name.to_ascii_lowercase()));
            events.push(match described {
                Some(described) => Listed {
                    event: Event { terms: own.terms, ..described },
                    alias: None,
                    origin: Origin::Table,
                },
                None => Listed { event: own, alias: None, origin: Origin::Sysfs },
            });
        }
    }
    events.extend(in_tables.into_values().map(|event| Listed { event, alias: None, origin: Origin::Table }));
    events.sort_by(|a, b| a.event.pmu.cmp(&b.event.pmu));
    let has_siblings = |pmu: &&Pmu| pmus.iter().filter(|other| other.family() == pmu.family()).count() > 1;
    let instances = pmus.iter().filter(|pmu| !pmu.is_core).filter(has_siblings);
    let (families, mut seen): (HashMap<_, _>, _) =
        (instances.map(|pmu| (&pmu.name, pmu.family())).collect(), HashSet::new());
    events.retain_mut(|Listed { event, .. }| {
        if let Some(&family) = families.get(&event.pmu) {
            event.pmu = family.into();
        }
        seen.insert((event.pmu.clone(), event.name.clone()))
    });
    Ok(events)
}
