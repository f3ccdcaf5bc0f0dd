//! Measures targets, interval by interval.

use std::fs::File;
use std::mem;
use std::time::{Duration, Instant};

use crate::enrolment::Enrolment;
use crate::meter::{Meter, follow};
use crate::mount::LOCK_PATIENCE;
use crate::{Error, Group, Layout, Mount, Owner, Target, Value, sum};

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
    /// For each target, the disjoint groups that it is the sum of.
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
                Target::Machine => follow(meters, own.mount.control_groups()?, &own.mount, &own.layout),
                Target::Group(name) => meters.push(Meter::new(own.mount.group(name)?, &own.layout)),
                _ => own.enrol(index, target)?,
            }
        }
        for (index, owned) in &own.owned {
            self.meters[*index].push(Meter::new(owned.group.clone(), &own.layout));
        }
        Ok(())
    }

    /// Tells of traffic that the kernel leaves out without a word.
    fn note_omissions(&mut self) -> Result<(), Error> {
        let Enrolment { mount, layout, notices, owned, .. } = &mut self.enrolment;
        let watches_cpus = self.targets.iter().any(|target| matches!(target, Target::Cpus(_)));
        if !watches_cpus && !mount.needs_assignment() {
            return Ok(());
        }
        let is_read = |group: &Group| self.meters.iter().flatten().any(|meter| meter.group == *group);
        let (mut with_tasks, mut unassigned) = (Vec::new(), Vec::new());
        for group in mount.groups()? {
            if watches_cpus && group != Group::default() && !mount.tasks(&group)?.is_empty() {
                with_tasks.push(group.name());
            }
            let is_ours = owned.iter().any(|(_, owned)| owned.group == group);
            if mount.needs_assignment() && !is_ours && (is_read(&group) || group.parent().iter().any(is_read))
            {
                let lines = mount.text(&group, "mbm_L3_assignments")?;
                let mut lacking = lines.lines().filter(|line| line.contains("=_"));
                if lacking.any(|line| layout.events.iter().any(|event| line.starts_with(&event.name))) {
                    unassigned.push(group.name());
                }
            }
        }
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
            "counters are Unassigned, and bandwidth is missed, in",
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
        let Enrolment { mount, layout, .. } = &self.enrolment;
        self.meters.iter_mut().flatten().for_each(|meter| meter.start(mount, layout));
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
        let Enrolment { mount, layout, .. } = &self.enrolment;
        let mut values = Vec::with_capacity(self.targets.len());
        for (target, meters) in self.targets.iter().zip(&mut self.meters) {
            if *target == Target::Machine
                && let Ok(groups) = mount.control_groups()
            {
                follow(meters, groups, mount, layout);
            }
            meters.iter_mut().for_each(|meter| meter.read(mount, layout));
            let total = |column| sum(meters.iter().map(|meter| meter.values[column]));
            values.push((0..layout.columns.len()).map(total).collect());
        }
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
