//! Finds the file system, learns what it can monitor, and takes its lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use ferf_abi::printable;
use ferf_host::Host;
use ferf_host::machine::{self, CPU_FOLDER};

use crate::Error;
use crate::error::shown;
use crate::files::Replacements;

/// The bytes of a cache that a group holds.
pub const OCCUPANCY: &str = "llc_occupancy";
/// The bytes that went between a cache and any memory.
pub const TOTAL: &str = "mbm_total_bytes";
/// Those that went to the cache's own node.
pub const LOCAL: &str = "mbm_local_bytes";
/// The rest. The kernel has no file for it.
pub const REMOTE: &str = "mbm_remote_bytes";

pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// Something that can be read for each group in each domain of a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The name of its files.
    pub name: String,
    /// `L3` or `PERF_PKG`.
    pub resource: String,
    /// Whether it is shown as it stands. The others are running totals.
    pub is_level: bool,
    /// Its unit, if it has one.
    pub unit: &'static str,
}

impl Event {
    fn new(resource: &str, name: &str) -> Self {
        // An event of unknown nature is not subtracted.
        let is_total = resource == "PERF_PKG" || name.starts_with("mbm_");
        let unit = match name {
            "core_energy" => "Joules",
            "activity" => "nF",
            _ if name == OCCUPANCY || name.ends_with("_bytes") => "bytes",
            _ => "",
        };
        Self { name: name.into(), resource: resource.into(), is_level: !is_total, unit }
    }
}

/// A kind of hardware that monitors.
#[derive(Clone, Debug)]
pub struct Resource {
    /// `L3` or `PERF_PKG`.
    pub name: String,
    /// How many groups it can tell apart.
    pub rmids: Option<u64>,
}

/// One cache, or one package.
#[derive(Clone, Debug)]
pub struct Domain {
    /// Such as `L3_00`.
    pub name: String,
    /// Whose domain it is.
    pub resource: String,
    /// The id of the cache or the package.
    pub id: u32,
    /// Its sub-NUMA nodes. Its own files already hold their sum.
    pub nodes: Vec<u32>,
}

/// How bandwidth counters are given to groups, on hardware that has fewer of them than RMIDs.
#[derive(Clone, Debug)]
pub struct Assignment {
    /// `mbm_event` if each must be assigned, and else `default`.
    pub mode: String,
    /// How many each domain has, as in `0=32;1=32`.
    pub counters: Option<String>,
    /// How many of them are free.
    pub available: Option<String>,
}

/// The file system.
#[derive(Clone)]
pub struct Mount {
    /// Where it is.
    pub root: PathBuf,
    /// What monitors.
    pub resources: Vec<Resource>,
    /// What can be read, with [`REMOTE`] if both its inputs can.
    pub events: Vec<Event>,
    /// Where it can be read.
    pub domains: Vec<Domain>,
    /// `None` if counters are never assigned.
    pub assignment: Option<Assignment>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) replacements: Arc<Replacements>,
}

impl Mount {
    /// The folder that `FERF_RESCTRL_ROOT` names, or else the one in the mount table.
    pub fn find(host: &Arc<dyn Host>) -> Result<Self, Error> {
        let root = match env::var_os("FERF_RESCTRL_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from) {
            Some(root) if fs::metadata(root.join("info")).is_err_and(is_absent) => {
                return Err(Error::WrongRoot(shown(&root)));
            }
            Some(root) => root,
            None => mount_point(&**host)?,
        };
        let (resources, events, domains) = Default::default();
        let (host, replacements) = (host.clone(), Arc::new(Replacements::under(&root)));
        let mut this = Self { root, resources, events, domains, assignment: None, host, replacements };
        for folder in folders(&this.root.join("info"))? {
            folder
                .to_str()
                .and_then(|name| name.strip_suffix("_MON"))
                .inspect(|name| this.add_resource(name));
        }
        if this.events.is_empty() {
            return Err(Error::NoMonitoring(shown(&this.root)));
        }
        if [TOTAL, LOCAL].iter().all(|name| this.event(name).is_ok()) {
            this.events.push(Event::new("L3", REMOTE));
        }
        this.domains = this.read_domains()?;
        this.assignment = this.info("L3_MON/mbm_assign_mode").and_then(|modes| {
            Some(Assignment {
                mode: modes.split_once('[')?.1.split_once(']')?.0.into(),
                counters: this.info("L3_MON/num_mbm_cntrs"),
                available: this.info("L3_MON/available_mbm_cntrs"),
            })
        });
        Ok(this)
    }

    fn info(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root.join("info").join(name)).ok().map(|text| text.trim().into())
    }

    fn add_resource(&mut self, name: &str) {
        let features = self.info(&format!("{name}_MON/mon_features")).unwrap_or_default();
        let events = features.split_whitespace().filter(|feature| !feature.ends_with("_config"));
        self.events.extend(events.map(|event| Event::new(name, event)));
        let rmids = self.info(&format!("{name}_MON/num_rmids")).and_then(|text| text.parse().ok());
        self.resources.push(Resource { name: name.into(), rmids });
    }

    fn read_domains(&self) -> Result<Vec<Domain>, Error> {
        let (data, mut domains) = (self.root.join("mon_data"), Vec::new());
        for folder in folders(&data)? {
            let Some((name, resource, id)) = numbered(&folder) else { continue };
            let nodes =
                folders(&data.join(&folder))?.iter().filter_map(|node| Some(numbered(node)?.2)).collect();
            domains.push(Domain { name: name.into(), resource: resource.into(), id, nodes });
        }
        domains.sort_by(|one, other| (&one.resource, one.id).cmp(&(&other.resource, other.id)));
        Ok(domains)
    }

    /// The event of this name.
    pub fn event(&self, name: &str) -> Result<&Event, Error> {
        self.events.iter().find(|event| event.name == name).ok_or_else(|| {
            let known = self.events.iter().map(|event| &*event.name).collect::<Vec<_>>().join(", ");
            Error::NoEvent {
                name: printable(name.as_bytes()).into(),
                known: printable(known.as_bytes()).into(),
            }
        })
    }

    /// The online CPUs of each domain; none where sysfs does not say.
    pub fn cpus_of_domains(&self) -> Vec<Vec<u32>> {
        let mut cpus = vec![Vec::new(); self.domains.len()];
        for cpu in machine::online_cpus(&*self.host) {
            let number =
                |file: &str| self.host.text(&format!("{CPU_FOLDER}/cpu{cpu}/{file}"))?.parse::<u32>().ok();
            let third = (0..8).find(|index| number(&format!("cache/index{index}/level")) == Some(3));
            let cache = third.and_then(|index| number(&format!("cache/index{index}/id")));
            let package = number("topology/physical_package_id");
            for (domain, cpus) in self.domains.iter().zip(&mut cpus) {
                let is_alone =
                    self.domains.iter().filter(|other| other.resource == domain.resource).count() == 1;
                let id = if domain.resource == "L3" { cache } else { package };
                cpus.extend((is_alone || id == Some(domain.id)).then_some(cpu));
            }
        }
        cpus
    }

    pub(crate) fn needs_assignment(&self) -> bool {
        self.assignment.as_ref().is_some_and(|assignment| assignment.mode == "mbm_event")
    }

    /// Takes the advisory lock by `take`, and holds it while the result lives. A folder may have none.
    pub(crate) fn lock(
        &self,
        take: fn(&File) -> Result<(), TryLockError>,
        patience: Duration,
    ) -> Result<File, Error> {
        let folder = File::open(&self.root).map_err(|error| Error::file("open", &self.root, error))?;
        let start = Instant::now();
        while let Err(TryLockError::WouldBlock) = take(&folder) {
            if start.elapsed() >= patience {
                return Err(Error::Locked(shown(&self.root)));
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(folder)
    }

    /// Replaces what a file holds, in the single write that the kernel expects. The lock must be held.
    pub(crate) fn write(&self, path: &Path, text: &str) -> Result<(), Error> {
        let written = File::create(path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|error| self.refusal("write", path, error))
    }

    /// The failure of a change, with the kernel's reason. The lock must still be held.
    pub(crate) fn refusal(&self, action: &'static str, path: &Path, error: io::Error) -> Error {
        let mut failure = Error::file(action, path, error);
        if let Error::File { remark, .. } = &mut failure
            && remark.is_empty()
            && let Some(status) = self.info("last_cmd_status").filter(|status| status != "ok")
        {
            *remark = format!("; the kernel says: {}", printable(status.replace('\n', "; ").as_bytes()));
        }
        failure
    }
}

fn mount_point(host: &dyn Host) -> Result<PathBuf, Error> {
    if let Some(folder) = machine::mount_point(host, |kind, _| kind == "resctrl") {
        return Ok(folder.into());
    }
    let kinds = host.text("/proc/filesystems").unwrap_or_default();
    Err(if kinds.split_whitespace().any(|kind| kind == "resctrl") {
        Error::NotMounted
    } else {
        Error::Unsupported
    })
}

/// Splits `mon_L3_01` into `L3_01`, `L3` and 1.
fn numbered(folder: &Path) -> Option<(&str, &str, u32)> {
    let name = folder.to_str()?.strip_prefix("mon_")?;
    let (resource, id) = name.rsplit_once('_')?;
    Some((name, resource, id.parse().ok()?))
}

/// Whether a file is missing, or its group was removed while it was open.
pub(crate) fn is_absent(error: impl std::borrow::Borrow<io::Error>) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error.borrow()), Some(Errno::NOENT | Errno::NODEV | Errno::NOTDIR))
}

/// The names of the folders in one, sorted; none if it is gone.
pub(crate) fn folders(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(path) {
        Err(error) if is_absent(&error) => return Ok(Vec::new()),
        entries => entries.map_err(|error| Error::file("list", path, error))?.map_while(Result::ok),
    };
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names: Vec<PathBuf> = folders.map(|entry| entry.file_name().into()).collect();
    names.sort_unstable();
    Ok(names)
}
