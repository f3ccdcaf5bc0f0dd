//! What to watch, and the threads, CPUs and control groups that it comes to.

use ferf_abi::printable;
use ferf_events::Plan;
use ferf_host::{Host, Subject, cpu_list, machine};

use crate::Error;

/// What a session watches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A child that is held before its exec, from that exec on.
    Command(i32),
    /// Running processes, with all their threads.
    Processes(Vec<i32>),
    /// Running threads.
    Threads(Vec<i32>),
    /// Whatever runs on some CPUs.
    Cpus {
        /// `None` for all that are online.
        cpus: Option<Vec<u32>>,
        /// One control group for all events, or one for each in turn; an empty name stands for none.
        cgroups: Vec<String>,
    },
}

impl Target {
    /// The threads to open events on, as they are now.
    pub(crate) fn threads(&self, host: &dyn Host) -> Vec<i32> {
        let mut threads = match self {
            Self::Command(pid) => vec![*pid],
            Self::Processes(pids) => pids.iter().flat_map(|&pid| threads_of(host, pid)).collect(),
            Self::Threads(tids) => tids.clone(),
            Self::Cpus { .. } => Vec::new(),
        };
        threads.sort_unstable();
        threads.dedup();
        threads
    }

    /// Whether its tasks were running before the session began.
    pub(crate) fn is_attached(&self) -> bool {
        matches!(self, Self::Processes(_) | Self::Threads(_))
    }

    /// Whether every task that it names has exited.
    pub(crate) fn has_ended(&self, host: &dyn Host) -> bool {
        let is_over = |&tid: &i32| stat_fields(host, tid).is_none_or(|fields| fields.starts_with(['Z', 'X']));
        self.threads(host).iter().all(is_over)
    }

    /// The CPUs on which it is watched.
    pub(crate) fn cpus<'a>(&'a self, online: &'a [u32]) -> &'a [u32] {
        if let Self::Cpus { cpus: Some(cpus), .. } = self { cpus } else { online }
    }

    /// Drops the groups that have no CPU to run on. Each event must keep a copy on some PMU.
    pub(crate) fn drop_absent_groups(&self, plan: &mut Plan, online: &[u32]) -> Result<(), Error> {
        let cpus = self.cpus(online);
        let asked: Vec<_> = plan.events().map(|event| (event.origin, event.name.clone())).collect();
        plan.groups.retain(|group| cpus.iter().any(|&cpu| group.covers(cpu)));
        if let Some((_, name)) =
            asked.iter().find(|(origin, _)| plan.events().all(|event| event.origin != *origin))
        {
            return Err(Error(format!("{name} is on none of the chosen CPUs")));
        }
        Ok(())
    }

    /// Checks that what it names exists.
    pub(crate) fn check(&self, host: &dyn Host, online: &[u32]) -> Result<(), Error> {
        if online.is_empty() {
            return Err(Error("cannot tell which CPUs are online; mount /sys or /proc".into()));
        }
        let missing = match self {
            Self::Command(_) | Self::Cpus { cpus: None, .. } => None,
            Self::Processes(ids) | Self::Threads(ids) => {
                let gone = ids.iter().find(|&&id| threads_of(host, id).is_empty());
                gone.map(|id| format!("there is no process or thread {id}"))
            }
            Self::Cpus { cpus: Some(cpus), .. } => {
                let offline = cpus.iter().find(|cpu| online.binary_search(cpu).is_err());
                offline.map(|cpu| format!("CPU {cpu} is not online; use {}", cpu_list::format(online)))
            }
        };
        missing.map_or(Ok(()), |cause| Err(Error(cause)))
    }
}

pub(crate) fn threads_of(host: &dyn Host, pid: i32) -> Vec<i32> {
    machine::ids_in(host, &format!("/proc/{pid}/task"))
}

/// What follows the name in a thread's `stat` file, from its state on.
pub(crate) fn stat_fields(host: &dyn Host, tid: i32) -> Option<String> {
    Some(host.text(&format!("/proc/{tid}/task/{tid}/stat"))?.rsplit_once(") ")?.1.into())
}

/// The control group of the event that was asked for in place `origin`.
pub(crate) fn cgroup_of(cgroups: &[String], origin: usize) -> Option<&String> {
    if let [only] = cgroups { Some(only) } else { cgroups.get(origin) }.filter(|name| !name.is_empty())
}

/// Whom the event that was asked for in place `origin` watches on a CPU.
pub(crate) fn cpu_subject(host: &dyn Host, cgroups: &[String], origin: usize) -> Result<Subject, Error> {
    let Some(name) = cgroup_of(cgroups, origin) else { return Ok(Subject::Everything) };
    let root = machine::cgroup_root(host)
        .ok_or_else(|| Error("no control groups are mounted; mount cgroup2 on /sys/fs/cgroup".into()))?;
    let folder = format!("{root}/{}", name.trim_start_matches('/'));
    match host.list(&folder) {
        Ok(_) => Ok(Subject::Cgroup(folder.into())),
        Err(error) => Err(Error(format!(
            "cannot open the control group {}: {error}; name it from {root} down",
            printable(name.as_bytes())
        ))),
    }
}
