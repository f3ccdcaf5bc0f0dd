//! Finds a runtime's files, and decides whether to believe them. They lie in folders that anyone can write to.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::live::Process;
use crate::mapping::open_regular;
use crate::search::{path_of, undeleted, under};
use crate::{Inode, Missing, SearchOptions, host};

/// The most that is read of one file, which is as much as an index of lines can address.
pub(crate) const SIZE_LIMIT: u64 = u32::MAX as u64;

/// Whether a mapped file is a jitdump. A runtime maps its dump only so that profilers learn of it.
pub fn is_jit_dump(path: &[u8]) -> bool {
    let path = undeleted(path_of(path)).unwrap_or(path_of(path));
    let name = path.file_name().map_or(&[][..], OsStrExt::as_bytes);
    let pid = name.strip_prefix(b"jit-").and_then(|rest| rest.strip_suffix(b".dump"));
    pid.is_some_and(|pid| pid.first().is_some_and(u8::is_ascii_digit))
}

/// The bytes of the dump that a recorded process mapped: from its path, or from its container if that still runs.
pub fn read_jit_dump(
    pid: u32,
    path: &Path,
    inode: Option<Inode>,
    options: &SearchOptions,
) -> Result<Vec<u8>, Missing> {
    let is_here = options.symfs.is_none() && host::is_recorded_host(options);
    let process = is_here.then(|| Process::of(pid)).flatten();
    let open = |path: &Path| {
        let file = open_trusted(path, process.as_ref().map(|process| process.user))?;
        // Names are used again with pids. Another machine's file is believed only where the user has put it.
        let is_it = match inode {
            _ if options.symfs.is_some() => true,
            Some(inode) => inode.is_at(path) && !(is_here && inode.rules_out(&file)),
            None => is_here,
        };
        if is_it { read_all(file) } else { Err(Missing::FileNotFound) }
    };
    let contained = |missing| match &process {
        Some(process) => open(&under(&process.root(), path)).or(Err(missing)),
        None => Err(missing),
    };
    open(&options.rooted(path)).or_else(contained).map_err(|missing| match missing {
        Missing::FileNotFound => Missing::NoJitDump,
        Missing::UntrustedPerfMap => Missing::UntrustedJitDump,
        other => other,
    })
}

/// Opens a regular file, and no link to one, that belongs to root, to this user or to `user`.
pub(crate) fn open_trusted(path: &Path, user: Option<u32>) -> Result<File, Missing> {
    let place = open_place(path)?;
    let found = place.metadata()?;
    if !found.is_file() || ![Some(0), host::user(), user].contains(&Some(found.uid())) {
        return Err(Missing::UntrustedPerfMap);
    }
    Ok(open_regular(&through(&place))?)
}

/// Pins what is at a path without opening it. A container's symbolic link would lead to our files, not its own.
pub(crate) fn open_place(path: &Path) -> std::io::Result<File> {
    let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::NOFOLLOW;
    File::options().read(true).custom_flags(flags.bits() as i32).open(path)
}

/// A path that leads to what has been opened.
pub(crate) fn through(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub(crate) fn read_all(file: File) -> Result<Vec<u8>, Missing> {
    let mut bytes = Vec::new();
    file.take(SIZE_LIMIT).read_to_end(&mut bytes)?;
    Ok(bytes)
}
