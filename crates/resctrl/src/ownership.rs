//! Makes and removes ferf's own groups.
//!
//! A group's name, `ferf-PID-START-NAMESPACE-SERIAL[@LENDER]`, says which process owns it and which monitoring
//! group its members were borrowed from. So any ferf can undo what a killed one left.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{process, thread};

use ferf_host::cpu_list;
use rustix::io::Errno;

use crate::mount::is_absent;
use crate::{Error, Group, Mount};

/// The kernel looks at the RMIDs in limbo once a second.
const LIMBO_PATIENCE: Duration = Duration::from_millis(2500);
/// How often a group is gone through again, while it keeps gaining members.
pub(crate) const MOST_RESCANS: usize = 100;

/// Whose a group is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// Some other program's.
    Other,
    /// That of a ferf that runs, or may do so.
    LiveFerf,
    /// That of a ferf that was killed.
    DeadFerf,
}

/// A group of this process.
pub(crate) struct Owned {
    pub group: Group,
    /// Where its members came from.
    pub origin: Group,
    /// Its folder, locked, which shows that the owner lives even to those who cannot see its pid.
    _sign_of_life: Option<File>,
}

/// The owner's pid, start time and pid namespace, and the lender.
fn parse(group: &Group) -> Option<([u64; 3], Option<Group>)> {
    let mut parts = group.monitor.as_ref()?.as_os_str().as_bytes().splitn(2, |&byte| byte == b'@');
    let numbers = str::from_utf8(parts.next()?).ok()?.strip_prefix("ferf-")?.split('-').map(str::parse);
    let [pid, start, namespace, _serial] = numbers.collect::<Result<Vec<u64>, _>>().ok()?[..] else {
        return None;
    };
    let lender = parts.next().map(|name| group.with_monitor(OsStr::from_bytes(name)));
    Some(([pid, start, namespace], lender))
}

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl Mount {
    /// In clock ticks since boot; `None` if the process has ended.
    fn start_time(&self, pid: u64) -> Option<u64> {
        let stat = self.host.text(&format!("/proc/{pid}/stat"))?;
        let fields = stat.rsplit_once(") ")?.1;
        fields.split(' ').nth(19).filter(|_| !fields.starts_with(['Z', 'X']))?.parse().ok()
    }

    pub(crate) fn owner(&self, group: &Group) -> Owner {
        let Some(([pid, start, namespace], _)) = parse(group) else { return Owner::Other };
        let is_dead = match File::open(self.folder(group)).map(|folder| folder.try_lock_shared()) {
            Ok(Err(TryLockError::WouldBlock)) => false,
            _ if namespace == pid_namespace() => self.start_time(pid) != Some(start),
            lock => matches!(lock, Ok(Ok(()))),
        };
        if is_dead { Owner::DeadFerf } else { Owner::LiveFerf }
    }

    /// Makes a group for members of `origin`, under the same control group. The lock must be held.
    pub(crate) fn create(&self, origin: &Group, serial: usize) -> Result<Owned, Error> {
        let pid = process::id().into();
        let start = self.start_time(pid).unwrap_or(0);
        let mut name = OsString::from(format!("ferf-{pid}-{start}-{}-{serial}", pid_namespace()));
        name.extend(origin.monitor.iter().flat_map(|lender| ["@".as_ref(), lender.as_os_str()]));
        let (group, began) = (origin.with_monitor(name), Instant::now());
        let folder = self.folder(&group);
        while let Err(error) = fs::create_dir(&folder) {
            match Errno::from_io_error(&error) {
                Some(Errno::BUSY) if began.elapsed() < LIMBO_PATIENCE => {
                    thread::sleep(Duration::from_millis(100))
                }
                Some(Errno::BUSY) => return Err(Error::Limbo),
                Some(Errno::NOSPC) => return Err(Error::NoRmid(group.parent().unwrap_or_default().name())),
                _ => return Err(self.refusal("make", &folder, error)),
            }
        }
        let sign = File::open(folder).ok().filter(|folder| folder.try_lock().is_ok());
        Ok(Owned { group, origin: origin.clone(), _sign_of_life: sign })
    }

    /// Moves those of the threads that are still there. The lock must be held.
    pub(crate) fn move_tasks(&self, group: &Group, tids: &[u32]) -> Result<(), Error> {
        let path = self.folder(group).join("tasks");
        let file = File::options().append(true).create(true).open(&path);
        let mut file = file.map_err(|error| Error::file("write", &path, error))?;
        // A list would stop at the first thread that has exited, and old kernels take none.
        tids.iter().try_for_each(|tid| match file.write_all(format!("{tid}\n").as_bytes()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::SRCH) => {
                Err(self.refusal("write", &path, error))
            }
            _ => Ok(()),
        })
    }

    /// The lock must be held.
    pub(crate) fn add_cpus(&self, group: &Group, cpus: &[u32]) -> Result<(), Error> {
        let mut all = [&self.cpus(group)?, cpus].concat();
        all.sort_unstable();
        all.dedup();
        self.write(&self.folder(group).join("cpus_list"), &(cpu_list::format(&all) + "\n"))
    }

    /// Gives a ferf's group's members back, with those born in it, and removes it. The lock must be held.
    pub(crate) fn dissolve(&self, group: &Group) -> Result<(), Error> {
        // A lender may itself have been a ferf's group, which has gone since.
        let lender_of = |group: &Group| parse(group)?.1;
        let lender = std::iter::successors(lender_of(group), lender_of).find(|one| self.folder(one).is_dir());
        let returned = lender.map_or(Ok(()), |lender| self.give_back(group, &lender));
        // The kernel moves whatever is left to the control group.
        let folder = self.folder(group);
        let removed = match fs::remove_dir(&folder) {
            // Only where FERF_RESCTRL_ROOT is an ordinary folder, which another program may still be filling.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                (0..MOST_RESCANS).find_map(|_| fs::remove_dir_all(&folder).ok()).ok_or(error)
            }
            Err(error) if is_absent(&error) => Ok(()),
            removed => removed,
        };
        removed.map_err(|error| self.refusal("remove", &folder, error)).and(returned)
    }

    fn give_back(&self, group: &Group, lender: &Group) -> Result<(), Error> {
        let cpus = self.cpus(group)?;
        if !cpus.is_empty() {
            self.add_cpus(lender, &cpus)?;
        }
        let mut last = Vec::new();
        for _ in 0..MOST_RESCANS {
            let tasks = self.tasks(group)?;
            if tasks.is_empty() || tasks == last {
                break;
            }
            self.move_tasks(lender, &tasks)?;
            last = tasks;
        }
        Ok(())
    }
}
