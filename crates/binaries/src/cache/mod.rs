//! The build-id cache that ferf shares with perf.
//!
//! An entry is the folder `NAME/BUILD_ID`, found through the link `.build-id/BU/ILD_ID`. Files arrive whole,
//! by a rename, and always as copies: a hard link would change with a rebuild in place.

mod eviction;
mod item;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

pub(crate) use eviction::note_use;
pub use item::{Item, Member, Slot};

use crate::elf::Elf;
use crate::search::{self, hex};
use crate::{SearchOptions, host};

/// Where files are written before they take their place.
const UNFINISHED: &str = ".ferf-unfinished";
/// The room that a copy must leave on its disk, which may also be taking a recording.
const SPARE_ROOM: u64 = 64 << 20;

/// How long a file stays in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// Until [`Cache::trim`] needs its room.
    Evictable,
    /// Until it is removed by name.
    Lasting,
}

/// A build-id folder, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

/// One build in the cache.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Its build id.
    pub build_id: Vec<u8>,
    /// The path that it was added from, or a name such as `[vdso]`.
    pub name: PathBuf,
    folder: PathBuf,
}

impl Cache {
    /// The cache that a search with these options reads. `None` for a user with no home.
    pub fn of(options: &SearchOptions) -> Option<Self> {
        options.cache_root().map(|root| Self { root })
    }

    /// Its folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether it is this user's, or would be made in no other user's folder. Under `sudo -E` it is not.
    pub fn is_own(&self) -> bool {
        let root = std::path::absolute(&self.root).unwrap_or_default();
        let owner = |(depth, folder)| Some((depth, fs::metadata(folder).ok()?.uid()));
        let nearest = root.ancestors().enumerate().find_map(owner);
        nearest.is_some_and(|(depth, owner)| Some(owner) == host::user() || (depth > 0 && owner == 0))
    }

    /// The entry with this build id. A link that leads out of the cache is none.
    pub fn entry(&self, build_id: &[u8]) -> Option<Entry> {
        let build_id = &build_id[..build_id.len().min(search::RECORDED_ID_LEN)];
        let target = fs::read_link(search::build_id_path(&self.root, build_id, "")).ok()?;
        let folder = target.strip_prefix("../..").ok().filter(|folder| folder.ends_with(hex(build_id)))?;
        let name = folder.parent()?;
        let is_file = !name.as_os_str().as_encoded_bytes().starts_with(b"[");
        folder.components().all(|part| matches!(part, Component::Normal(_))).then(|| Entry {
            build_id: build_id.to_vec(),
            name: Path::new(if is_file { "/" } else { "" }).join(name),
            folder: self.root.join(folder),
        })
    }

    /// Every entry, in the order of the build ids.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |link: PathBuf| {
            let digits = [link.parent()?.file_name()?.to_str()?, link.file_name()?.to_str()?].concat();
            self.entry(&search::unhex(&digits)?)
        };
        let links = children(&self.root.join(".build-id")).flat_map(|folder| children(&folder));
        let mut entries: Vec<_> = links.filter_map(entry).collect();
        entries.sort();
        entries
    }

    /// Whether a member is there, and will stay as it is. Asking counts as a use.
    pub fn has(&self, build_id: &[u8], member: Member) -> bool {
        let Some(entry) = self.entry(build_id) else { return false };
        let path = entry.folder.join(member.file_name());
        note_use(&path);
        fs::metadata(&path).is_ok_and(|file| file.nlink() == 1) && holds(&path, member, build_id)
    }

    /// Exempts the cache's copy of an item from eviction, and tells whether it has one.
    pub fn make_lasting(&self, item: &Item) -> io::Result<bool> {
        let Slot { build_id, member, .. } = &item.slot;
        let Some(entry) = self.entry(build_id).filter(|_| self.has(build_id, *member)) else {
            return Ok(false);
        };
        eviction::mark(&entry.folder.join(member.file_name()), None).map(|()| true)
    }

    /// Stores `size` bytes in a slot, in place of what is there. An ELF file must be the slot's build.
    pub fn store(&self, slot: &Slot, size: u64, contents: impl Read, tenure: Tenure) -> io::Result<()> {
        let unfinished = self.root.join(UNFINISHED);
        fs::create_dir_all(&unfinished)?;
        let disk = rustix::fs::statvfs(&unfinished)?;
        if disk.f_blocks != 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < size.saturating_add(SPARE_ROOM)
        {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "its disk is nearly full"));
        }
        let copy = tempfile::NamedTempFile::new_in(&unfinished)?;
        let mut out = BufWriter::with_capacity(128 << 10, copy.as_file());
        if io::copy(&mut contents.take(size), &mut out)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out.flush()?;
        drop(out);
        if !holds(copy.path(), slot.member, &slot.build_id) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it is not the build that it is filed under",
            ));
        }

        let _lock = self.lock()?;
        let existing = self.entry(&slot.build_id).map(|entry| entry.folder).filter(|folder| folder.is_dir());
        let folder = existing.clone().unwrap_or_else(|| self.root.join(slot.folder()));
        if folder.is_file() {
            // An old perf made the entry the file itself.
            fs::remove_file(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        let path = folder.join(slot.member.file_name());
        let is_evictable = tenure == Tenure::Evictable && (!path.exists() || eviction::is_marked(&path));
        eviction::mark(&path, is_evictable.then_some(copy.as_file()))?;
        copy.persist(&path)?;
        if existing.is_none() { self.link(slot) } else { Ok(()) }
    }

    fn link(&self, slot: &Slot) -> io::Result<()> {
        let (link, target) = slot.link();
        let link = self.root.join(link);
        link.parent().map(fs::create_dir_all).transpose()?;
        let _ = fs::remove_file(&link);
        // perf takes no lock, and may have just made the same link.
        symlink(target, &link).or_else(|error| if link.exists() { Ok(()) } else { Err(error) })
    }

    /// Removes an entry, whoever added it.
    pub fn remove(&self, entry: &Entry) -> io::Result<()> {
        let _lock = self.lock()?;
        self.remove_locked(entry)
    }

    fn remove_locked(&self, entry: &Entry) -> io::Result<()> {
        let link = search::build_id_path(&self.root, &entry.build_id, "");
        match fs::symlink_metadata(&entry.folder) {
            Ok(found) if found.is_dir() => fs::remove_dir_all(&entry.folder)?,
            Ok(_) => fs::remove_file(&entry.folder)?,
            Err(_) => {}
        }
        fs::remove_file(&link).or_else(|error| if link.is_symlink() { Err(error) } else { Ok(()) })?;
        for path in [&link, &entry.folder] {
            let mut above = path.ancestors().skip(1).take_while(|folder| *folder != self.root);
            let _ = above.try_for_each(fs::remove_dir);
        }
        Ok(())
    }

    /// Keeps other ferfs from changing entries, on file systems that can lock a folder.
    fn lock(&self) -> io::Result<File> {
        File::open(&self.root).inspect(|root| drop(root.lock()))
    }
}

impl Entry {
    /// Whether it holds anything that names its build.
    pub fn is_valid(&self) -> bool {
        let members = Member::ALL.into_iter().map(|member| (self.folder.join(member.file_name()), member));
        let mut files = members.chain([(self.folder.clone(), Member::Elf)]);
        files.any(|(path, member)| holds(&path, member, &self.build_id))
    }
}

fn holds(path: &Path, member: Member, build_id: &[u8]) -> bool {
    if member.is_elf() {
        Elf::open(path).is_ok_and(|elf| search::is_build(&elf, build_id))
    } else {
        path.is_file()
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path())
}
