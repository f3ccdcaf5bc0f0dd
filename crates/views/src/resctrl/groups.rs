//! What `resctrl list` prints: the machine's capabilities, and each group's files as they stand.

use std::io::{self, Write};

use ferf_resctrl::{Layout, Mount, Number, Owner, Surveyed};
use serde_json::{Map, json};

use super::{with_gaps, write_table};

/// What was found.
pub struct Listing<'a> {
    /// The file system.
    pub mount: &'a Mount,
    /// The order of each group's numbers.
    pub layout: &'a Layout,
    /// The CPUs of each domain, as in `0-3`.
    pub cpus: Vec<String>,
    /// Each group, with its own CPUs in that form.
    pub groups: Vec<(Surveyed, String)>,
}

fn owner(group: &Surveyed) -> Option<&'static str> {
    match group.owner {
        Owner::Other => None,
        Owner::LiveFerf => Some("a running ferf"),
        Owner::DeadFerf => Some("a killed ferf"),
    }
}

fn kind(group: &Surveyed) -> &'static str {
    if group.group.parent().is_some() { "monitoring" } else { "control" }
}

impl Listing<'_> {
    /// For people.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        write_table(out, &self.capabilities(), 2)?;
        for (group, cpus) in &self.groups {
            write!(out, "\n{}: {} group, {} tasks", group.group.name(), kind(group), group.tasks)?;
            if !cpus.is_empty() {
                write!(out, ", CPUs {cpus}")?;
            }
            writeln!(out, "{}", owner(group).map(|owner| format!(", made by {owner}")).unwrap_or_default())?;
            for resource in &self.mount.resources {
                let events = self.layout.events.iter().filter(|event| event.resource == resource.name);
                let mut rows =
                    vec![[String::new()].into_iter().chain(events.map(|it| it.name.clone())).collect()];
                for (index, domain) in self.mount.domains.iter().enumerate() {
                    let cells = self.numbers(group, index).map(|(_, number)| {
                        number.map_or_else(|gap| format!("<{}>", gap.reason()), |number| number.to_string())
                    });
                    let row = [format!("  {}", domain.name)].into_iter().chain(cells);
                    rows.extend((domain.resource == resource.name).then(|| row.collect()));
                }
                write_table(out, &rows, 1)?;
            }
        }
        writeln!(out, "\nA control group's figures include those of its monitoring groups.")
    }

    fn capabilities(&self) -> Vec<Vec<String>> {
        let mut rows = vec![vec!["mount".into(), self.mount.root.display().to_string()]];
        for resource in &self.mount.resources {
            let events = self.layout.events.iter().filter(|event| event.resource == resource.name);
            let events = events.map(|event| &*event.name).collect::<Vec<_>>().join(", ");
            let rmids = resource.rmids.map_or("unknown".into(), |count| count.to_string());
            rows.push(vec![format!("{} events", resource.name), events]);
            rows.push(vec![format!("{} RMIDs", resource.name), rmids]);
        }
        if let Some(assignment) = &self.mount.assignment {
            rows.push(vec!["counter mode".into(), assignment.mode.clone()]);
            let counts = [("counters", &assignment.counters), ("free counters", &assignment.available)];
            rows.extend(
                counts.into_iter().filter_map(|(name, count)| Some(vec![name.into(), count.clone()?])),
            );
        }
        for (domain, cpus) in self.mount.domains.iter().zip(&self.cpus) {
            let mut text = format!("CPUs {}", if cpus.is_empty() { "unknown" } else { cpus });
            if !domain.nodes.is_empty() {
                text += &format!(", the sum of sub-NUMA nodes {:?}", domain.nodes);
            }
            rows.push(vec![domain.name.clone(), text]);
        }
        rows
    }

    fn numbers<'a>(
        &'a self,
        group: &'a Surveyed,
        domain: usize,
    ) -> impl Iterator<Item = (&'a str, Result<Number, ferf_resctrl::Gap>)> {
        let own =
            self.layout.columns.iter().zip(&group.numbers).filter(move |(column, _)| column.domain == domain);
        own.map(|(column, number)| (&*self.layout.events[column.event].name, *number))
    }

    /// For programs.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let Mount { root, resources, domains, assignment, .. } = self.mount;
        let exact = |number: Number| {
            if number.fraction == 0.0 { json!(number.whole) } else { json!(number.rounded()) }
        };
        let groups = self.groups.iter().map(|(group, cpus)| {
            let readings = domains.iter().enumerate().map(|(index, domain)| {
                let numbers = self.numbers(group, index).map(|(event, number)| (event, number.map(exact)));
                (domain.name.clone(), with_gaps(numbers))
            });
            json!({
                "name": group.group.name(), "kind": kind(group), "parent": group.group.parent().map(|it| it.name()),
                "tasks": group.tasks, "cpus": cpus, "made_by": owner(group), "readings": readings.collect::<Map<_, _>>(),
            })
        });
        let resources = resources.iter().map(|resource| {
            let events = self.layout.events.iter().filter(|event| event.resource == resource.name);
            let events: Vec<_> = events.map(|event| &event.name).collect();
            json!({"name": resource.name, "num_rmids": resource.rmids, "events": events})
        });
        let domains = domains.iter().zip(&self.cpus).map(|(domain, cpus)| {
            let cpus = Some(cpus).filter(|cpus| !cpus.is_empty());
            json!({"name": domain.name, "resource": domain.resource, "id": domain.id, "cpus": cpus, "nodes": domain.nodes})
        });
        let assignment = assignment
            .as_ref()
            .map(|it| json!({"mode": it.mode, "counters": it.counters, "available": it.available}));
        let all = json!({
            "mount": root.to_string_lossy(), "resources": resources.collect::<Vec<_>>(), "assignment": assignment,
            "domains": domains.collect::<Vec<_>>(), "groups": groups.collect::<Vec<_>>(),
        });
        writeln!(out, "{all:#}")
    }
}
