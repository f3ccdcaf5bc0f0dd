//! What `stat` and `record` measure through resctrl: the flags that choose it, and the monitor that they open.

use anyhow::{bail, ensure};
use ferf_host::Stop;
use ferf_resctrl::{Layout, Monitor, Mount, Target};

#[derive(clap::Args, Clone, Debug)]
pub struct MonitorArgs {
    /// Read these resctrl groups, which exist, in place of making one for the target
    #[arg(long, value_delimiter = ',', value_name = "GROUP", help_heading = "Cache and memory")]
    resctrl_group: Vec<String>,
    /// Borrow tasks and CPUs that another monitoring group watches, and give them back at the end
    #[arg(long, conflicts_with = "resctrl_group", help_heading = "Cache and memory")]
    resctrl_take: bool,
}

impl MonitorArgs {
    /// Refuses these flags if nothing is monitored; `need` says what would be.
    pub fn check(&self, is_monitored: bool, need: &str) -> anyhow::Result<()> {
        ensure!(is_monitored || self.resctrl_group.is_empty(), "--resctrl-group needs {need}");
        ensure!(is_monitored || !self.resctrl_take, "--resctrl-take needs {need}");
        Ok(())
    }

    /// Gives the target its groups. From here on, a signal that ends ferf must first raise `stop`.
    pub fn open(
        &self,
        (mount, layout): &(Mount, Layout),
        measured: &ferf_capture::Target,
        stop: &Stop,
    ) -> anyhow::Result<Monitor> {
        let mut targets = Vec::new();
        for target in self.targets(measured)? {
            targets.extend((!targets.contains(&target)).then_some(target));
        }
        stop.catch_quit()?;
        Ok(Monitor::open(mount.clone(), layout.clone(), targets, self.resctrl_take)?)
    }

    fn targets(&self, measured: &ferf_capture::Target) -> anyhow::Result<Vec<Target>> {
        use ferf_capture::Target as Measured;
        Ok(match measured {
            _ if !self.resctrl_group.is_empty() => {
                self.resctrl_group.iter().cloned().map(Target::Group).collect()
            }
            Measured::Command(pid) => vec![Target::Command(*pid)],
            Measured::Processes(pids) => pids.iter().copied().map(Target::Process).collect(),
            Measured::Threads(tids) => tids.iter().copied().map(Target::Thread).collect(),
            Measured::Cpus { cpus, cgroups } => {
                let named = cgroups.iter().filter(|name| !name.is_empty()).cloned().map(Target::Cgroup);
                match (cpus, named.collect::<Vec<_>>()) {
                    (None, named) if named.is_empty() => vec![Target::Machine],
                    (None, named) => named,
                    (Some(cpus), named) if named.is_empty() => vec![Target::Cpus(cpus.clone())],
                    _ => bail!("resctrl follows a cgroup's tasks on every CPU; leave out -C or -G"),
                }
            }
        })
    }
}
