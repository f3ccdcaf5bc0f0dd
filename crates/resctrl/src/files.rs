//! Opens the counters' files, and knows when one can be kept open.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};

use crate::{Gap, Mount, Number};

const RDTGROUP_SUPER_MAGIC: u32 = 0x765_5821;
/// Descriptors that are left for the rest of the process.
const SPARE_DESCRIPTORS: u64 = 64;

/// How it is learnt that another file has taken an open one's name. Reading on would show no traffic.
pub(crate) enum Replacements {
    /// The kernel's files fail once they are removed.
    Impossible,
    /// An ordinary folder's are watched by this inotify instance.
    Watched(OwnedFd),
    /// No file can be kept.
    Unnoticed,
}

impl Replacements {
    pub fn under(root: &Path) -> Self {
        if rustix::fs::statfs(root).is_ok_and(|system| system.f_type as u32 == RDTGROUP_SUPER_MAGIC) {
            return Self::Impossible;
        }
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_or(Self::Unnoticed, Self::Watched)
    }

    /// Whether its replacement will be known.
    fn watch(&self, path: &Path) -> bool {
        // Losing a link counts as a change of attributes.
        let changes = WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        match self {
            Self::Impossible => true,
            Self::Watched(instance) => inotify::add_watch(instance, path, changes).is_ok(),
            Self::Unnoticed => false,
        }
    }

    /// Whether there was one since the last call.
    pub fn take(&self) -> bool {
        let Self::Watched(instance) = self else { return false };
        std::iter::from_fn(|| rustix::io::read(instance, &mut [0; 4096]).ok()).count() > 0
    }
}

/// What a file says, and the file if it can be kept for [`read`].
pub(crate) fn read_first(mount: &Mount, path: &Path) -> (Result<Number, Gap>, Option<File>) {
    let is_watched = mount.replacements.watch(path);
    let open = |more| {
        rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | more, Mode::empty())
    };
    // Only a file's owner may spare the kernel the upkeep of access times.
    let file = open(OFlags::NOATIME).or_else(|_| open(OFlags::empty())).ok().map(File::from);
    let number = file.as_ref().and_then(read).unwrap_or(Err(Gap::Unreadable));
    (number, file.filter(|file| is_watched && leaves_room(mount, file)))
}

/// A read at the start of the file makes the kernel ask the hardware again.
pub(crate) fn read(file: &File) -> Option<Result<Number, Gap>> {
    let mut bytes = [0; 64];
    file.read_at(&mut bytes, 0).ok().map(|length| Number::parse(&bytes[..length]))
}

fn leaves_room(mount: &Mount, file: &File) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    file.as_raw_fd() as u64 + SPARE_DESCRIPTORS < limit || mount.host.raise_descriptor_limit()
}
