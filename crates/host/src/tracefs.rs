//! Finds tracefs, where the kernel describes its tracepoints.

use std::{fmt, io};

use crate::{Errno, Host, machine};

const USUAL_FOLDER: &str = "/sys/kernel/tracing";

/// A tracefs that this process can read. Its paths are for the host that found it.
#[derive(Clone, Debug)]
pub struct Tracefs {
    root: String,
}

/// Why there is no [`Tracefs`]. Its text ends with the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoTracefs {
    /// The kernel has none, or no events in it.
    Absent,
    /// It is not mounted, and this process may not mount it.
    Unmounted,
    /// It is mounted in this folder, which this user may not read.
    Forbidden(String),
}

impl Tracefs {
    /// The first readable one in the mount table; or else a mount that only this process sees.
    pub fn find(host: &dyn Host) -> Result<Self, NoTracefs> {
        let mut failure = None;
        let mut check = |root: String| match host.read(&format!("{root}/events/header_page")) {
            Ok(_) => Some(Self { root }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                failure.get_or_insert(NoTracefs::Forbidden(root));
                None
            }
            Err(_) => None,
        };
        let mut mounted = machine::mounts(host, |kind, _| kind == "tracefs").into_iter();
        if let Some(found) = mounted.find_map(&mut check) {
            return Ok(found);
        }
        let (found, otherwise) = match host.mount_tracefs() {
            Ok(root) => (check(root), NoTracefs::Absent),
            Err(Errno::NODEV) => (None, NoTracefs::Absent),
            Err(_) => (None, NoTracefs::Unmounted),
        };
        let is_unknown = host.text("/proc/filesystems").is_some_and(|kinds| !kinds.contains("tracefs"));
        found.ok_or(failure.unwrap_or(if is_unknown { NoTracefs::Absent } else { otherwise }))
    }

    /// The path of one of its files, such as `events/sched`.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }
}

impl fmt::Display for NoTracefs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHARED: &str = "gid=$(id -g),mode=750";
        match self {
            Self::Absent => {
                write!(out, "this kernel has no tracepoints; use one that is built with CONFIG_EVENT_TRACING")
            }
            Self::Unmounted => write!(
                out,
                "tracefs is not mounted; run ferf with CAP_SYS_ADMIN, as root has, or run \
                 'sudo mount -t tracefs -o {SHARED} nodev {USUAL_FOLDER}'"
            ),
            Self::Forbidden(folder) => write!(
                out,
                "this user may not read tracefs; run ferf as root, or run 'sudo mount -o remount,{SHARED} {folder}'"
            ),
        }
    }
}

impl std::error::Error for NoTracefs {}
