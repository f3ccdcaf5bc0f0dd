//! Why nothing can be measured, each with its remedy.

use std::io;
use std::path::Path;

use ferf_abi::printable;

/// A failure. Names in it are printable.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum Error {
    #[error(
        "this machine has no resctrl support; it needs a CPU with Intel RDT, AMD QoS or Arm MPAM, which virtual \
         machines seldom show, and a kernel built with resctrl"
    )]
    Unsupported,
    #[error("resctrl is not mounted; run 'sudo mount -t resctrl resctrl /sys/fs/resctrl'")]
    NotMounted,
    #[error("resctrl is not mounted on {0}, which FERF_RESCTRL_ROOT names; mount it there, or unset that")]
    WrongRoot(String),
    #[error(
        "resctrl on {0} has no monitoring support, only allocation; see that the rdt= boot option leaves cmt, \
         mbmtotal and mbmlocal on"
    )]
    NoMonitoring(String),
    #[error("this machine's resctrl has no event '{name}'; it has {known}")]
    NoEvent { name: String, known: String },
    #[error("resctrl has no group '{0}'; `ferf resctrl list` names them")]
    NoGroup(String),
    #[error("several resctrl groups are called '{name}'; give one of {paths}")]
    AmbiguousGroup { name: String, paths: String },
    #[error(
        "no RMID is left for a monitoring group under '{0}'; remove a group that `ferf resctrl list` shows, or \
         read one with --resctrl-group"
    )]
    NoRmid(String),
    #[error(
        "the free RMIDs are all in limbo, since the cache still holds their lines; try again shortly, or raise \
         info/L3_MON/max_threshold_occupancy"
    )]
    Limbo,
    #[error(
        "{member} is watched by the monitoring group '{group}', and can be in only one; read that with \
         --resctrl-group, or borrow from it with --resctrl-take"
    )]
    Watched { member: String, group: String },
    #[error("{0} belongs to two targets, and can be in only one monitoring group; measure them in turn")]
    Overlap(String),
    #[error("another program has held the lock on {0} for too long; try again when it has finished")]
    Locked(String),
    #[error("cannot find the control group {0}; name it from the root of the cgroup mount down")]
    NoCgroup(String),
    #[error("cannot {action} {path}: {error}{remark}")]
    File { action: &'static str, path: String, error: io::Error, remark: String },
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path, error: io::Error) -> Self {
        let remark = match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                "; run as root with resctrl writable, or read what exists with -a or --resctrl-group"
            }
            _ => "",
        };
        Self::File { action, path: shown(path), error, remark: remark.into() }
    }
}

pub(crate) fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes()).into()
}
