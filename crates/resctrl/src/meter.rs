//! Reads a group's counters: each file is kept open, and read once for each interval.

use std::fs::File;
use std::mem;

use crate::value::without;
use crate::{Error, Event, Gap, Group, LOCAL, Mount, Number, REMOTE, TOTAL, Value, files, sum};

/// One event in one domain.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// An index into [`Layout::events`].
    pub event: usize,
    /// An index into [`Mount::domains`].
    pub domain: usize,
    /// The columns of a whole and a part, if it is their difference and has no file.
    pub(crate) inputs: Option<[usize; 2]>,
}

/// What is read of each group.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The events that were asked for, and those that they are computed from.
    pub events: Vec<Event>,
    /// The order of a group's values: by domain, and then by event.
    pub columns: Vec<Column>,
}

impl Layout {
    /// For the named events, or for all if none is named.
    pub fn new(mount: &Mount, names: &[&str]) -> Result<Self, Error> {
        names.iter().try_for_each(|name| mount.event(name).map(drop))?;
        let is_wanted = |name: &str| {
            names.is_empty()
                || names.contains(&name)
                || names.contains(&REMOTE) && [TOTAL, LOCAL].contains(&name)
        };
        let events: Vec<_> = mount.events.iter().filter(|event| is_wanted(&event.name)).cloned().collect();
        let mut columns: Vec<Column> = Vec::new();
        for (domain, place) in mount.domains.iter().enumerate() {
            for (event, kind) in events.iter().enumerate().filter(|(_, kind)| kind.resource == place.resource)
            {
                let latest = |name| columns.iter().rposition(|column| events[column.event].name == name);
                let inputs = latest(TOTAL).zip(latest(LOCAL)).filter(|_| kind.name == REMOTE);
                columns.push(Column { event, domain, inputs: inputs.map(Into::into) });
            }
        }
        Ok(Self { events, columns })
    }

    /// An event's values among those of a group, each with its domain.
    pub fn of_event<'a>(
        &'a self,
        name: &str,
        values: &'a [Value],
    ) -> impl Iterator<Item = (usize, Value)> + use<'a> {
        let event = self.events.iter().position(|event| event.name == name);
        let own = self.columns.iter().zip(values).filter(move |(column, _)| Some(column.event) == event);
        own.map(|(column, value)| (column.domain, *value))
    }
}

/// The counters of one group.
pub(crate) struct Meter {
    pub group: Group,
    files: Vec<Option<File>>,
    /// What each column's file said last.
    pub numbers: Vec<Result<Number, Gap>>,
    /// Why it had no number the time before, if it had none.
    earlier_gaps: Vec<Option<Gap>>,
    /// The levels at the last reading, and the growth of the totals since the one before.
    pub values: Vec<Value>,
}

impl Meter {
    pub fn new(group: Group, layout: &Layout) -> Self {
        let size = layout.columns.len();
        let files = layout.columns.iter().map(|_| None).collect();
        let (numbers, values) = (vec![Err(Gap::NewGroup); size], vec![Err(Gap::NewGroup); size]);
        Self { group, files, numbers, earlier_gaps: vec![None; size], values }
    }

    /// Takes the baseline. AMD hardware starts to track an RMID when it is first read, and then has no data.
    pub fn start(&mut self, mount: &Mount, layout: &Layout) {
        self.read(mount, layout);
        if self.numbers.contains(&Err(Gap::Unavailable)) {
            self.read(mount, layout);
        }
    }

    pub fn read(&mut self, mount: &Mount, layout: &Layout) {
        // A control group without a counter still has a number, if one of its monitoring groups has.
        let unassigned =
            if self.group.monitor.is_none() { mount.unassigned(&self.group) } else { Vec::new() };
        for (index, column) in layout.columns.iter().enumerate() {
            if let Some([whole, part]) = column.inputs {
                self.values[index] = without(self.values[whole], self.values[part]);
                continue;
            }
            let (event, domain) = (&layout.events[column.event], &mount.domains[column.domain]);
            let kept = &mut self.files[index];
            let number;
            // A file that fails may belong to a group that was removed and made again, with a new total.
            (number, *kept) = match kept.take() {
                Some(file) => files::read(&file).map_or((Err(Gap::Unreadable), None), |it| (it, Some(file))),
                None => {
                    let name = format!("mon_data/mon_{}/{}", domain.name, event.name);
                    files::read_first(mount, &mount.folder(&self.group).join(name))
                }
            };
            let earlier = mem::replace(&mut self.numbers[index], number);
            self.earlier_gaps[index] = earlier.err();
            self.values[index] = match number {
                _ if unassigned.iter().any(|(name, id)| *name == event.name && *id == domain.id) => {
                    Err(Gap::Unassigned)
                }
                Ok(now) if event.is_level => Ok(now.rounded()),
                now => now.and_then(|now| now.since(earlier?)),
            };
        }
    }

    /// Why its control group's value is wrong. The kernel's sum drops or regains this group's whole total
    /// without a word, which shows as a fall only if the others grew by less.
    fn spoils_sum(&self, column: usize, is_level: bool) -> Option<Gap> {
        match (self.earlier_gaps[column], self.values[column].err()?) {
            (_, gap @ (Gap::Error | Gap::Unassigned)) => Some(gap),
            _ if is_level => None,
            // It counts from zero.
            (Some(Gap::NewGroup), _) => None,
            // It has seen no traffic yet.
            (Some(earlier), _) if self.numbers[column] == Err(earlier) => None,
            (None, Gap::Unreadable) => Some(Gap::Fell),
            (_, gap) => Some(gap),
        }
    }

    fn close(&mut self) {
        self.files.fill_with(|| None);
    }
}

/// Ends an interval for all the meters of a mount.
pub(crate) fn read_all<'a>(meters: impl Iterator<Item = &'a mut Meter>, mount: &Mount, layout: &Layout) {
    let is_replaced = mount.replacements.take();
    for meter in meters {
        if is_replaced {
            meter.close();
        }
        meter.read(mount, layout);
    }
}

/// The values of some monitoring groups together, or of control groups that are each followed by theirs.
pub(crate) fn together(meters: &[Meter], layout: &Layout) -> Vec<Value> {
    let has_controls = meters.first().is_some_and(|meter| meter.group.monitor.is_none());
    let mut values: Vec<Value> = Vec::with_capacity(layout.columns.len());
    for (index, column) in layout.columns.iter().enumerate() {
        let is_level = layout.events[column.event].is_level;
        let part = |meter: &Meter| match meter.group.monitor {
            Some(_) if has_controls => meter.spoils_sum(index, is_level).map(Err),
            _ => Some(meter.values[index]),
        };
        values.push(match column.inputs {
            Some([whole, part]) => without(values[whole], values[part]),
            None => sum(meters.iter().filter_map(part)),
        });
    }
    values
}

/// Gives each of `groups` that has none a meter, in the order of groups. Those of groups that have gone stay
/// for one more reading, which is a gap.
pub(crate) fn follow(meters: &mut Vec<Meter>, groups: Vec<Group>, mount: &Mount, layout: &Layout) {
    meters.retain_mut(|meter| {
        groups.binary_search(&meter.group).is_ok() || {
            // The files of a group that was renamed still work, and would be counted under both names.
            meter.close();
            meter.numbers.iter().any(Result::is_ok)
        }
    });
    for group in groups {
        if let Err(place) = meters.binary_search_by(|meter| meter.group.cmp(&group))
            && !mount.is_pseudo_locked(&group)
        {
            meters.insert(place, Meter::new(group, layout));
        }
    }
}
