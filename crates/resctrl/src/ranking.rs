//! Reads the groups that exist, and changes nothing.

use std::fs::File;
use std::time::{Duration, Instant};

use crate::meter::{Meter, follow, read_all};
use crate::mount::LOCK_PATIENCE;
use crate::value::without;
use crate::{Error, Gap, Group, Layout, Mount, Number, Owner, Value};

/// How often a ranking looks for new groups: at each one, if they are about a second apart.
const RESCAN: Duration = Duration::from_millis(900);

/// A group as it is now.
pub struct Surveyed {
    /// Which.
    pub group: Group,
    /// Whose it is.
    pub owner: Owner,
    /// How many threads it lists.
    pub tasks: usize,
    /// The CPUs that it lists.
    pub cpus: Vec<u32>,
    /// What its files say, for each column of the layout.
    pub numbers: Vec<Result<Number, Gap>>,
}

/// Every group, with its files as they stand. The layout should have no computed event.
pub fn survey(mount: &Mount, layout: &Layout) -> Result<Vec<Surveyed>, Error> {
    let _lock = mount.lock(File::try_lock_shared, LOCK_PATIENCE)?;
    let describe = |group: Group| {
        let (owner, tasks, cpus) = (mount.owner(&group), mount.tasks(&group)?.len(), mount.cpus(&group)?);
        let mut meter = Meter::new(group, layout);
        meter.read(mount, layout);
        Ok(Surveyed { group: meter.group, owner, tasks, cpus, numbers: meter.numbers })
    };
    mount.groups()?.into_iter().map(describe).collect()
}

/// A group, and a value for each column of the layout.
pub type Share<'a> = (&'a Group, &'a [Value]);

/// Follows every group, to tell which uses the most.
pub struct Ranking<'a> {
    mount: &'a Mount,
    layout: &'a Layout,
    meters: Vec<Meter>,
    last_reading: Instant,
    last_scan: Instant,
}

impl<'a> Ranking<'a> {
    /// Begins the first interval.
    pub fn start(mount: &'a Mount, layout: &'a Layout) -> Result<Self, Error> {
        let (_lock, mut meters) = (mount.lock(File::try_lock_shared, LOCK_PATIENCE)?, Vec::new());
        follow(&mut meters, mount.groups()?, mount, layout);
        meters.iter_mut().for_each(|meter| meter.start(mount, layout));
        Ok(Self { mount, layout, meters, last_reading: Instant::now(), last_scan: Instant::now() })
    }

    /// The length of the interval that this ends, and each group's own values in it, the busiest first.
    pub fn read(&mut self) -> Result<(Duration, Vec<Share<'_>>), Error> {
        if self.last_scan.elapsed() >= RESCAN {
            self.last_scan = Instant::now();
            follow(&mut self.meters, self.mount.groups()?, self.mount, self.layout);
        }
        read_all(self.meters.iter_mut(), self.mount, self.layout);
        let now = Instant::now();
        for family in self.meters.chunk_by_mut(|_, next| next.group.monitor.is_some()) {
            let [control, monitors @ ..] = family else { continue };
            for (column, whole) in control.values.iter_mut().enumerate() {
                // The kernel's sum for a control group leaves out those that have no counter.
                let parts = monitors.iter().map(|meter| meter.values[column]);
                *whole = without(*whole, parts.filter(|part| *part != Err(Gap::Unassigned)).sum());
            }
        }
        let mut rows: Vec<_> = self.meters.iter().map(|meter| (&meter.group, &meter.values[..])).collect();
        rows.sort_by_cached_key(|(_, values)| {
            crate::stored::RANKED_BY.map(|name| {
                let known = self.layout.of_event(name, values).filter_map(|(_, value)| value.ok());
                std::cmp::Reverse(known.sum::<f64>() as u64)
            })
        });
        Ok((now - std::mem::replace(&mut self.last_reading, now), rows))
    }
}
