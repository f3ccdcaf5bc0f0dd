//! Which events are shown side by side.

use ferf_abi::printable;
use ferf_analysis::{Profile, Weight};

/// How events are put side by side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Each has its own table.
    Apart,
    /// Those that were recorded as a group share one.
    #[default]
    AsRecorded,
    /// The same; but if there were no groups, all share one.
    Always,
}

impl Grouping {
    /// What `--group` and `--no-group` ask for.
    pub fn chosen(group: bool, no_group: bool) -> Self {
        match (no_group, group) {
            (true, _) => Self::Apart,
            (false, true) => Self::Always,
            (false, false) => Self::AsRecorded,
        }
    }
}

/// The events of one table.
pub(crate) struct Section {
    pub title: String,
    pub is_group: bool,
    pub events: Vec<usize>,
    /// What each event's percentages are of.
    pub totals: Vec<Weight>,
}

/// The events that have samples, alone or in their groups.
pub(crate) fn sections(
    profile: &Profile,
    totals: &[Weight],
    grouping: Grouping,
    name: impl Fn(usize) -> String,
) -> Vec<Section> {
    let events = &profile.description.events;
    let is_one_group = grouping == Grouping::Always && events.iter().all(|event| event.group.is_none());
    let (mut sections, mut first) = (Vec::new(), 0);
    while let Some(leader) = events.get(first) {
        let group = leader.group.as_ref().filter(|_| grouping != Grouping::Apart);
        let size = if is_one_group { events.len() } else { group.map_or(1, |group| group.members) }
            .clamp(1, events.len() - first);
        let members: Vec<usize> =
            (first..first + size).filter(|&event| profile.totals[event].samples > 0).collect();
        let names = members.iter().map(|&event| name(event)).collect::<Vec<_>>().join(", ");
        let title = match group.filter(|_| size > 1) {
            Some(group) => format!("{} {{ {names} }}", group.name.as_deref().unwrap_or("anon group")),
            None => names,
        };
        if !members.is_empty() {
            let totals = members.iter().map(|&event| totals[event]).collect();
            sections.push(Section {
                title: printable(title.as_bytes()).into(),
                is_group: size > 1,
                events: members,
                totals,
            });
        }
        first += size;
    }
    sections
}
