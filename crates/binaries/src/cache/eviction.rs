//! Keeps what ferf has added to the cache within a limit, and leaves the rest alone.
//!
//! Beside each file that may be evicted is a mark, `MEMBER.ferf`, whose time is that of the last use. It holds
//! the file's inode number, so it does not cover a file that perf or tar has put there since.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{Cache, Member, UNFINISHED, children};
use crate::search::with_suffix;

/// An unfinished file that has not grown for this long was left by a recorder that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

fn mark_of(member: &Path) -> PathBuf {
    with_suffix(member, ".ferf")
}

/// Marks `member` as evictable while it is `file`, or as lasting.
pub(super) fn mark(member: &Path, file: Option<&File>) -> io::Result<()> {
    let _ = fs::remove_file(mark_of(member));
    file.map_or(Ok(()), |file| fs::write(mark_of(member), file.metadata()?.ino().to_string()))
}

pub(super) fn is_marked(member: &Path) -> bool {
    let marked = fs::read_to_string(mark_of(member));
    marked.is_ok_and(|inode| fs::metadata(member).is_ok_and(|file| file.ino().to_string() == inode))
}

/// Puts a file of the cache last in line for eviction.
pub(crate) fn note_use(member: &Path) {
    let _ =
        crate::mapping::open_regular(&mark_of(member)).and_then(|mark| mark.set_modified(SystemTime::now()));
}

impl Cache {
    /// Evicts the least recently used of the evictable files, until the others take at most `limit` bytes.
    pub fn trim(&self, limit: u64) -> io::Result<()> {
        let _lock = self.lock()?;
        for path in children(&self.root.join(UNFINISHED)) {
            let changed = fs::metadata(&path).and_then(|file| file.modified());
            if changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
                let _ = fs::remove_file(path);
            }
        }
        let entries = self.entries();
        let members = |folder: &Path| Member::ALL.map(|member| folder.join(member.file_name()));
        let mut evictable = Vec::new();
        for entry in &entries {
            for path in members(&entry.folder).into_iter().filter(|path| is_marked(path)) {
                let (used, size) = (fs::metadata(mark_of(&path))?.modified()?, fs::metadata(&path)?.len());
                evictable.push((used, size, path, entry));
            }
        }
        evictable.sort();
        let mut total: u64 = evictable.iter().map(|(_, size, ..)| size).sum();
        for (_, size, path, entry) in evictable {
            if total <= limit {
                break;
            }
            total -= size;
            fs::remove_file(&path)?;
            mark(&path, None)?;
            // perf leaves an empty list of probes in each entry that it has seen.
            if children(&entry.folder).all(|rest| fs::metadata(rest).is_ok_and(|rest| rest.len() == 0)) {
                self.remove_locked(entry)?;
            }
        }
        Ok(())
    }
}
