//! Puts targets' threads and CPUs in groups of our own, as a good guest, and takes them out again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferf_abi::printable;
use ferf_host::{cpu_list, machine};

use crate::group::task_ids;
use crate::mount::{LOCK_PATIENCE, folders};
use crate::ownership::{MOST_RESCANS, Owned};
use crate::{Error, Group, Layout, Mount, REMOTE};

/// A process that keeps starting threads is taken to be in after this many scans that find none outside.
const QUIET_SCANS: usize = 8;

/// What has a row of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A child that is held before its exec.
    Command(i32),
    /// A running process, with all its threads.
    Process(i32),
    /// A running thread.
    Thread(i32),
    /// The tasks of a cgroup, and of those below it.
    Cgroup(String),
    /// What runs on these CPUs and has no group of its own.
    Cpus(Vec<u32>),
    /// Everything: the sum of the control groups.
    Machine,
    /// A group that exists.
    Group(String),
}

impl Target {
    /// What to call it, printable.
    pub fn label(&self) -> String {
        match self {
            Self::Command(_) => "command".into(),
            Self::Process(pid) => format!("pid {pid}"),
            Self::Thread(tid) => format!("tid {tid}"),
            Self::Cgroup(name) => format!("cgroup {}", printable(name.as_bytes())),
            Self::Cpus(cpus) => format!("CPUs {}", cpu_list::format(cpus)),
            Self::Machine => "machine".into(),
            Self::Group(name) => format!("group {}", printable(name.as_bytes())),
        }
    }

    fn threads(&self, mount: &Mount) -> Result<BTreeSet<u32>, Error> {
        let ids = match self {
            Self::Command(id) | Self::Thread(id) => vec![*id],
            Self::Process(pid) => machine::ids_in(&*mount.host, &format!("/proc/{pid}/task")),
            Self::Cgroup(name) => {
                let root = machine::cgroup_root(&*mount.host).map(PathBuf::from);
                let folder =
                    root.map(|root| root.join(name.trim_start_matches('/'))).filter(|it| it.is_dir());
                return cgroup_threads(
                    &folder.ok_or_else(|| Error::NoCgroup(printable(name.as_bytes()).into()))?,
                );
            }
            Self::Cpus(_) | Self::Machine | Self::Group(_) => Vec::new(),
        };
        Ok(ids.into_iter().map(i32::unsigned_abs).collect())
    }
}

fn cgroup_threads(top: &Path) -> Result<BTreeSet<u32>, Error> {
    let (mut threads, mut waiting) = (BTreeSet::new(), vec![top.to_owned()]);
    while let Some(folder) = waiting.pop() {
        let list =
            ["cgroup.threads", "tasks"].iter().find_map(|name| fs::read_to_string(folder.join(name)).ok());
        threads.extend(task_ids(&list.unwrap_or_default()));
        waiting.extend(folders(&folder)?.into_iter().map(|name| folder.join(name)));
    }
    Ok(threads)
}

/// Our groups: one for each target and each group that its members came from. Dropping it dissolves them.
pub(crate) struct Enrolment {
    pub mount: Mount,
    pub layout: Layout,
    /// Each with the index of its target.
    pub owned: Vec<(usize, Owned)>,
    pub notices: Vec<String>,
    /// Whether members of other monitors' groups may be borrowed.
    pub takes: bool,
    /// Threads that came to a cgroup later, and could not be had.
    pub passed_over: BTreeSet<u32>,
}

impl Enrolment {
    /// Moves in a target's threads or CPUs. The lock must be held.
    pub fn enrol(&mut self, index: usize, target: &Target) -> Result<(), Error> {
        if let Target::Cpus(cpus) = target {
            let homes = self.homes(Mount::cpus)?;
            for (origin, cpus) in self.by_origin(index, "CPU", cpus.iter().copied(), &homes)? {
                let group = self.group_for(index, &origin)?;
                self.mount.add_cpus(&group, &cpus)?;
            }
            return Ok(());
        }
        // A thread inherits its group, so this ends once all that could start one are in. One that exits
        // before its move may have left an heir, and so a single quiet scan proves nothing.
        let (mut seen, mut quiet_scans) = (self.passed_over.clone(), 0);
        for _ in 0..MOST_RESCANS {
            let fresh: Vec<_> =
                target.threads(&self.mount)?.into_iter().filter(|&tid| seen.insert(tid)).collect();
            if fresh.is_empty() || quiet_scans == QUIET_SCANS {
                return Ok(());
            }
            let homes = self.homes(Mount::tasks)?;
            let lives = |tid: &u32| homes.contains_key(tid) || Path::new(&format!("/proc/{tid}")).exists();
            quiet_scans += 1;
            for (origin, tids) in self.by_origin(index, "thread", fresh.into_iter().filter(lives), &homes)? {
                let group = self.group_for(index, &origin)?;
                self.mount.move_tasks(&group, &tids)?;
                quiet_scans = 0;
            }
        }
        self.notices.push(format!(
            "{} starts threads faster than they can be moved; some are missed",
            target.label()
        ));
        Ok(())
    }

    /// The innermost group of each thread or CPU that is not simply in the root.
    fn homes(
        &self,
        members: fn(&Mount, &Group) -> Result<Vec<u32>, Error>,
    ) -> Result<BTreeMap<u32, Group>, Error> {
        let mut homes = BTreeMap::new();
        for group in self.mount.groups()?.iter().skip(1) {
            homes.extend(members(&self.mount, group)?.into_iter().map(|member| (member, group.clone())));
        }
        Ok(homes)
    }

    /// Sorts those that are yet to be moved by where they are, unless one of them cannot be had.
    fn by_origin(
        &self,
        index: usize,
        noun: &str,
        members: impl Iterator<Item = u32>,
        homes: &BTreeMap<u32, Group>,
    ) -> Result<BTreeMap<Group, Vec<u32>>, Error> {
        let mut sorted: BTreeMap<Group, Vec<u32>> = BTreeMap::new();
        for member in members {
            let home = homes.get(&member).cloned().unwrap_or_default();
            match self.owned.iter().find(|(_, owned)| owned.group == home) {
                Some((owner, _)) if *owner == index => {}
                Some(_) => return Err(Error::Overlap(format!("{noun} {member}"))),
                None if home.monitor.is_some() && !self.takes => {
                    return Err(Error::Watched { member: format!("{noun} {member}"), group: home.name() });
                }
                None => sorted.entry(home).or_default().push(member),
            }
        }
        Ok(sorted)
    }

    fn group_for(&mut self, index: usize, origin: &Group) -> Result<Group, Error> {
        if let Some((_, owned)) =
            self.owned.iter().find(|(owner, own)| *owner == index && own.origin == *origin)
        {
            return Ok(owned.group.clone());
        }
        let owned = self.mount.create(origin, self.owned.len())?;
        let group = owned.group.clone();
        self.owned.push((index, owned));
        let events =
            self.layout.events.iter().filter(|event| event.name.starts_with("mbm_") && event.name != REMOTE);
        for event in events.filter(|_| self.mount.needs_assignment()) {
            let file = self.mount.folder(&group).join("mbm_L3_assignments");
            if let Err(error) = self.mount.write(&file, &format!("{}:*=e\n", event.name)) {
                self.notices.push(format!(
                    "no counter is free for {}, so it is Unassigned; free one in another group's \
                     mbm_L3_assignments ({error})",
                    printable(event.name.as_bytes())
                ));
            }
        }
        Ok(group)
    }

    /// Follows threads that were moved into or out of a cgroup. Being born in it needs no help.
    pub fn keep_up(&mut self, index: usize, target: &Target) -> Result<(), Error> {
        let (mut members, mut leavers) = (BTreeSet::new(), Vec::new());
        // Our own lists are read first, so that a thread that is born meanwhile does not seem to have left.
        for (_, owned) in self.owned.iter().filter(|(owner, _)| *owner == index) {
            let tasks = self.mount.tasks(&owned.group)?;
            members.extend(tasks.iter().copied());
            leavers.push((owned.origin.clone(), tasks));
        }
        let threads = target.threads(&self.mount)?;
        leavers.iter_mut().for_each(|(_, tasks)| tasks.retain(|tid| !threads.contains(tid)));
        leavers.retain(|(_, tasks)| !tasks.is_empty());
        let newcomers: Vec<_> =
            threads.difference(&members).filter(|tid| !self.passed_over.contains(tid)).collect();
        if leavers.is_empty() && newcomers.is_empty() {
            return Ok(());
        }
        let Ok(_lock) = self.mount.lock(File::try_lock, Duration::ZERO) else { return Ok(()) };
        leavers.iter().try_for_each(|(origin, tasks)| self.mount.move_tasks(origin, tasks))?;
        let homes = self.homes(Mount::tasks)?;
        let mut refusal = None;
        for &tid in newcomers {
            if let Err(error @ Error::Watched { .. }) =
                self.by_origin(index, "thread", [tid].into_iter(), &homes)
            {
                self.passed_over.insert(tid);
                refusal = Some(error);
            }
        }
        match self.enrol(index, target) {
            // It is on its way from another of our cgroups, which will let go of it.
            Err(Error::Overlap(_)) => Ok(()),
            enrolled => enrolled.and(refusal.map_or(Ok(()), Err)),
        }
    }

    /// Restores the memberships, and removes the groups. What fails is among the notices.
    pub fn dissolve(&mut self) {
        if self.owned.is_empty() {
            return;
        }
        // Whoever hoards the lock is less harmed than by groups that stay.
        let _lock = self.mount.lock(File::try_lock, LOCK_PATIENCE);
        for (_, owned) in self.owned.drain(..) {
            self.notices.extend(self.mount.dissolve(&owned.group).err().map(|error| error.to_string()));
        }
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.dissolve();
    }
}
