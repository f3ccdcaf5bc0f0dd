//! Measures targets, interval by interval.

use std::fs::File;
use std::time::{Duration, Instant};
use std::{mem, thread};

use crate::enrolment::Enrolment;
use crate::meter::{Meter, follow, read_all, together};
use crate::mount::LOCK_PATIENCE;
use crate::{Error, Gap, Group, Layout, Mount, Owner, Target, Value, sum};

/// Under an ordinary folder, a new group's files come from another program, a moment after the group.
const FILE_PATIENCE: Duration = Duration::from_millis(500);

/// What happened between two readings.
#[derive(Clone, Debug)]
pub struct Interval {
    /// The time between them.
    pub length: Duration,
    /// For each target, a value for each column of the [`Layout`].
    pub values: Vec<Vec<Value>>,
}

impl Interval {
    /// Extends it by the interval that follows: totals add up, and a level is the later one.
    pub fn extend(&mut self, later: &Self, layout: &Layout) {
        self.length += later.length;
        for (values, later) in self.values.iter_mut().zip(&later.values) {
            for ((value, later), column) in values.iter_mut().zip(later).zip(&layout.columns) {
                *value = if layout.events[column.event].is_level { *later } else { sum([*value, *later]) };
            }
        }
    }
}

/// Targets under measurement. Dropping it restores every membership, and removes its groups.
pub struct Monitor {
    targets: Vec<Target>,
    /// For each target, the groups that [`together`] makes its values of.
    meters: Vec<Vec<Meter>>,
    enrolment: Enrolment,
    last_reading: Instant,
    last_tending: Instant,
}

impl Monitor {
    /// How often [`Self::tend`] has work to do.
    pub const TENDING: Duration = Duration::from_secs(1);

    /// Sweeps what killed ferfs left, and gives the targets groups. `takes` allows borrowing from other monitors.
    pub fn open(mount: Mount, layout: Layout, targets: Vec<Target>, takes: bool) -> Result<Self, Error> {
        let (owned, notices, passed_over) = Default::default();
        let mut this = Self {
            meters: targets.iter().map(|_| Vec::new()).collect(),
            targets,
            enrolment: Enrolment { mount, layout, owned, notices, takes, passed_over },
            last_reading: Instant::now(),
            last_tending: Instant::now(),
        };
        this.enrol_all()?;
        this.follow_groups();
        this.note_omissions()?;
        Ok(this)
    }

    fn enrol_all(&mut self) -> Result<(), Error> {
        let own = &mut self.enrolment;
        let mut swept = own.mount.groups()?;
        swept.retain(|group| own.mount.owner(group) == Owner::DeadFerf);
        let only_reads =
            self.targets.iter().all(|target| matches!(target, Target::Machine | Target::Group(_)));
        let take = if only_reads && swept.is_empty() { File::try_lock_shared } else { File::try_lock };
        let _lock = own.mount.lock(take, LOCK_PATIENCE)?;
        // Another ferf may have made or removed one meanwhile, and this user may be unable to.
        swept.retain(|group| own.mount.owner(group) == Owner::DeadFerf && own.mount.dissolve(group).is_ok());
        own.notices
            .extend(swept.iter().map(|group| format!("removed {}, which a killed ferf left", group.name())));
        for (index, (target, meters)) in self.targets.iter().zip(&mut self.meters).enumerate() {
            match target {
                Target::Machine => {}
                Target::Group(name) => meters.push(Meter::new(own.mount.group(name)?, &own.layout)),
                _ => own.enrol(index, target)?,
            }
        }
        for (index, owned) in &own.owned {
            self.meters[*index].push(Meter::new(owned.group.clone(), &own.layout));
        }
        Ok(())
    }

    /// Keeps up with the groups that come and go, in the machine or under a control group that is read.
    fn follow_groups(&mut self) {
        let Enrolment { mount, layout, .. } = &self.enrolment;
        for (target, meters) in self.targets.iter().zip(&mut self.meters) {
            let groups = match meters.first() {
                _ if *target == Target::Machine => mount.groups(),
                Some(Meter { group, .. }) if group.monitor.is_none() => mount.family(group),
                _ => continue,
            };
            groups.into_iter().for_each(|groups| follow(meters, groups, mount, layout));
        }
    }

    /// Tells of traffic that the kernel leaves out without a word.
    fn note_omissions(&mut self) -> Result<(), Error> {
        let Enrolment { mount, layout, notices, owned, .. } = &mut self.enrolment;
        let mut with_tasks = Vec::new();
        if self.targets.iter().any(|target| matches!(target, Target::Cpus(_))) {
            for group in mount.groups()?.iter().skip(1) {
                with_tasks.extend((!mount.tasks(group)?.is_empty()).then(|| group.name()));
            }
        }
        let is_wanted = |(name, _): &(String, u32)| layout.events.iter().any(|event| event.name == *name);
        let read = self.meters.iter().flatten().map(|meter| &meter.group).filter(|_| owned.is_empty());
        let unassigned =
            read.filter(|group| mount.unassigned(group).iter().any(is_wanted)).map(Group::name).collect();
        let mut note = |groups: Vec<String>, before: &str, after: &str| {
            notices.extend((!groups.is_empty()).then(|| format!("{before} {}{after}", groups.join(", "))));
        };
        note(
            with_tasks,
            "a task's group counts before its CPU's, so -C misses the tasks of",
            "; -a has them",
        );
        note(
            unassigned,
            "counters are Unassigned, so bandwidth is unknown, in",
            "; write 'mbm_total_bytes:*=e' to a group's mbm_L3_assignments",
        );
        Ok(())
    }

    /// The file system.
    pub fn mount(&self) -> &Mount {
        &self.enrolment.mount
    }

    /// What is read.
    pub fn layout(&self) -> &Layout {
        &self.enrolment.layout
    }

    /// What is measured.
    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// What the user should know, and has not been told.
    pub fn take_notices(&mut self) -> Vec<String> {
        mem::take(&mut self.enrolment.notices)
    }

    /// Begins the first interval.
    pub fn start(&mut self) {
        let (Enrolment { mount, layout, owned, .. }, began) = (&self.enrolment, Instant::now());
        for meter in self.meters.iter_mut().flatten() {
            meter.start(mount, layout);
            while meter.numbers.contains(&Err(Gap::Unreadable))
                && !owned.is_empty()
                && began.elapsed() < FILE_PATIENCE
            {
                thread::sleep(Duration::from_millis(5));
                meter.start(mount, layout);
            }
        }
        self.last_reading = Instant::now();
    }

    /// Keeps the groups of cgroups true. Call it between readings that are far apart.
    pub fn tend(&mut self) {
        if self.last_tending.elapsed() < Self::TENDING {
            return;
        }
        self.last_tending = Instant::now();
        let (own, known) = (&mut self.enrolment, self.meters.iter().flatten().count());
        for (index, target) in
            self.targets.iter().enumerate().filter(|(_, it)| matches!(it, Target::Cgroup(_)))
        {
            match own.keep_up(index, target) {
                Ok(()) | Err(Error::NoCgroup(_)) => {}
                Err(error) => {
                    own.notices.push(format!("some threads of {} are missed: {error}", target.label()))
                }
            }
        }
        for (index, owned) in own.owned.iter().skip(known) {
            let mut meter = Meter::new(owned.group.clone(), &own.layout);
            meter.start(&own.mount, &own.layout);
            self.meters[*index].push(meter);
        }
    }

    /// Ends an interval, and begins the next.
    pub fn read(&mut self) -> Interval {
        self.follow_groups();
        let Enrolment { mount, layout, .. } = &self.enrolment;
        read_all(self.meters.iter_mut().flatten(), mount, layout);
        let values = self.meters.iter().map(|meters| together(meters, layout)).collect();
        let now = Instant::now();
        Interval { length: now - mem::replace(&mut self.last_reading, now), values }
    }

    /// Leaves the machine as it was, and returns the last notices.
    pub fn close(mut self) -> Vec<String> {
        self.meters.clear();
        self.enrolment.dissolve();
        self.take_notices()
    }
}
