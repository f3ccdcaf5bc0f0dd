//! The groups that exist, and who is in them.

use std::fs;
use std::path::{Path, PathBuf};

use ferf_abi::printable;
use ferf_host::cpu_list;

use crate::error::shown;
use crate::mount::{folders, is_absent};
use crate::{Error, Mount};

const MONITORS: &str = "mon_groups";

/// A control group, or a monitoring group under one. The default is the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    /// The control group's folder; empty for the root.
    pub(crate) control: PathBuf,
    pub(crate) monitor: Option<PathBuf>,
}

impl Group {
    /// Its folder under the mount, printable; `/` for the root.
    pub fn name(&self) -> String {
        if *self == Self::default() { "/".into() } else { shown(&self.path()) }
    }

    /// The control group that it is under, if it is a monitoring group.
    pub fn parent(&self) -> Option<Self> {
        self.monitor.as_ref().map(|_| Self { control: self.control.clone(), monitor: None })
    }

    /// A monitoring group under the same control group.
    pub(crate) fn with_monitor(&self, name: impl Into<PathBuf>) -> Self {
        Self { control: self.control.clone(), monitor: Some(name.into()) }
    }

    fn path(&self) -> PathBuf {
        self.monitor.as_ref().map_or(self.control.clone(), |name| self.control.join(MONITORS).join(name))
    }
}

impl Mount {
    pub(crate) fn folder(&self, group: &Group) -> PathBuf {
        self.root.join(group.path())
    }

    fn control_groups(&self) -> Result<Vec<Group>, Error> {
        let mut names = folders(&self.root)?;
        names.retain(|name| !["info", "mon_data", MONITORS].iter().any(|other| name == Path::new(other)));
        let names = [PathBuf::new()].into_iter().chain(names);
        Ok(names.map(|control| Group { control, monitor: None }).collect())
    }

    /// Each control group, followed by its monitoring groups.
    pub fn groups(&self) -> Result<Vec<Group>, Error> {
        let families: Result<Vec<_>, _> = self.control_groups()?.iter().map(|it| self.family(it)).collect();
        Ok(families?.concat())
    }

    /// A control group, followed by its monitoring groups.
    pub(crate) fn family(&self, control: &Group) -> Result<Vec<Group>, Error> {
        let monitors = folders(&self.folder(control).join(MONITORS))?;
        Ok([control.clone()]
            .into_iter()
            .chain(monitors.into_iter().map(|it| control.with_monitor(it)))
            .collect())
    }

    /// The group with this folder; or else the only monitoring group that is `NAME` or `CONTROL/NAME`.
    pub(crate) fn group(&self, name: &str) -> Result<Group, Error> {
        let path = Path::new(name).strip_prefix(&self.root).unwrap_or(Path::new(name.trim_matches('/')));
        let mut groups = self.groups()?;
        if let Some(group) = groups.iter().find(|group| group.path() == path) {
            return Ok(group.clone());
        }
        groups.retain(|group| group.monitor.iter().any(|own| own == path || group.control.join(own) == path));
        let name = printable(name.as_bytes()).into();
        match &groups[..] {
            [] => Err(Error::NoGroup(name)),
            [only] => Ok(only.clone()),
            _ => {
                let paths = groups.iter().map(Group::name).collect::<Vec<_>>().join(", ");
                Err(Error::AmbiguousGroup { name, paths })
            }
        }
    }

    /// One of a group's files; empty if that is gone.
    pub(crate) fn text(&self, group: &Group, file: &str) -> Result<String, Error> {
        let path = self.folder(group).join(file);
        match fs::read_to_string(&path) {
            Err(error) if is_absent(&error) => Ok(String::new()),
            text => text.map_err(|error| Error::file("read", &path, error)),
        }
    }

    /// A control group's threads include those of its monitoring groups.
    pub(crate) fn tasks(&self, group: &Group) -> Result<Vec<u32>, Error> {
        Ok(task_ids(&self.text(group, "tasks")?).collect())
    }

    /// So do its CPUs. A pseudo-locked group lists those of its cache, which are not its own.
    pub(crate) fn cpus(&self, group: &Group) -> Result<Vec<u32>, Error> {
        let cpus = cpu_list::parse(&self.text(group, "cpus_list")?).unwrap_or_default();
        Ok(if cpus.is_empty() || self.is_pseudo_locked(group) { Vec::new() } else { cpus })
    }

    /// The events, each with a cache's id, for which a group lacks the counter that the mode needs.
    pub(crate) fn unassigned(&self, group: &Group) -> Vec<(String, u32)> {
        let text = self.needs_assignment().then(|| self.text(group, "mbm_L3_assignments").ok()).flatten();
        let events = text.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once(':'));
        let lacking = events.flat_map(|(event, states)| {
            let caches = states.split(';').filter_map(|state| state.trim().strip_suffix("=_")?.parse().ok());
            caches.map(|cache| (event.into(), cache))
        });
        lacking.collect()
    }

    /// Such a group has given up its RMID.
    pub(crate) fn is_pseudo_locked(&self, group: &Group) -> bool {
        group.monitor.is_none() && self.text(group, "mode").is_ok_and(|mode| mode.starts_with("pseudo-lock"))
    }
}

/// A task of another pid namespace may be listed as 0, which in a write would mean the writer.
pub(crate) fn task_ids(text: &str) -> impl Iterator<Item = u32> {
    text.split_whitespace().filter_map(|id| id.parse().ok()).filter(|&id| id != 0)
}
