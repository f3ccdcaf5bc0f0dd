//! Reads a group's counters: each file is kept open, and read once for each interval.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};

use crate::value::without;
use crate::{Error, Event, Gap, Group, LOCAL, Mount, Number, REMOTE, TOTAL, Value};

/// Descriptors that are left for the rest of the process.
const SPARE_DESCRIPTORS: u64 = 64;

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
    /// The levels at the last reading, and the growth of the totals since the one before.
    pub values: Vec<Value>,
}

impl Meter {
    pub fn new(group: Group, layout: &Layout) -> Self {
        let size = layout.columns.len();
        let files = layout.columns.iter().map(|_| None).collect();
        Self { group, files, numbers: vec![Err(Gap::NewGroup); size], values: vec![Err(Gap::NewGroup); size] }
    }

    /// Takes the baseline. AMD hardware starts to track an RMID when it is first read, and then has no data.
    pub fn start(&mut self, mount: &Mount, layout: &Layout) {
        self.read(mount, layout);
        if self.numbers.contains(&Err(Gap::Unavailable)) {
            self.read(mount, layout);
        }
    }

    pub fn read(&mut self, mount: &Mount, layout: &Layout) {
        for (index, column) in layout.columns.iter().enumerate() {
            if let Some([whole, part]) = column.inputs {
                self.values[index] = without(self.values[whole], self.values[part]);
                continue;
            }
            let (event, kept) = (&layout.events[column.event], &mut self.files[index]);
            // A file that fails may belong to a group that was removed and made again, with a new total.
            let number = match kept.as_ref().map(read) {
                Some(Some(number)) => number,
                Some(None) => {
                    *kept = None;
                    Err(Gap::Unreadable)
                }
                None => {
                    let name = format!("mon_data/mon_{}/{}", mount.domains[column.domain].name, event.name);
                    let file = open(&mount.folder(&self.group).join(name));
                    let number = file.as_ref().and_then(read).unwrap_or(Err(Gap::Unreadable));
                    *kept = file.filter(|file| leaves_room(mount, file));
                    number
                }
            };
            let earlier = std::mem::replace(&mut self.numbers[index], number);
            self.values[index] =
                number.and_then(|now| if event.is_level { Ok(now.rounded()) } else { now.since(earlier?) });
        }
    }
}

/// Gives each of `groups` that has none a meter, in the order of groups. Those of groups that have gone stay
/// for one more reading, which is a gap.
pub(crate) fn follow(meters: &mut Vec<Meter>, groups: Vec<Group>, mount: &Mount, layout: &Layout) {
    meters.retain(|meter| {
        groups.binary_search(&meter.group).is_ok() || meter.numbers.iter().any(Result::is_ok)
    });
    for group in groups {
        if let Err(place) = meters.binary_search_by(|meter| meter.group.cmp(&group))
            && !mount.is_pseudo_locked(&group)
        {
            meters.insert(place, Meter::new(group, layout));
        }
    }
}

fn open(path: &Path) -> Option<File> {
    let open = |more| {
        rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | more, Mode::empty())
    };
    // Only a file's owner may spare the kernel the upkeep of access times.
    open(OFlags::NOATIME).or_else(|_| open(OFlags::empty())).ok().map(File::from)
}

/// A read at the start of the file makes the kernel ask the hardware again.
fn read(file: &File) -> Option<Result<Number, Gap>> {
    let mut bytes = [0; 64];
    file.read_at(&mut bytes, 0).ok().map(|length| Number::parse(&bytes[..length]))
}

fn leaves_room(mount: &Mount, file: &File) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    file.as_raw_fd() as u64 + SPARE_DESCRIPTORS < limit || mount.host.raise_descriptor_limit()
}
