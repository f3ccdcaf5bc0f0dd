//! Takes hold of the files that processes map, so that they can be read after they have gone.

use std::collections::VecDeque;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::Inode;
use crate::elf::Elf;
use crate::mapping::open_regular;
use crate::search::{self, under};

/// The most files that are held; then the oldest is let go. They are held as mappings, and take no descriptors.
const MOST_HELD: usize = 4096;
/// How long a list of the machine's mount namespaces is used.
const ROOTS_LAST: Duration = Duration::from_millis(100);

/// A mapping of code that a process has just made, or still has.
#[derive(Clone, Debug)]
pub struct LiveMapping<'a> {
    /// The process.
    pub pid: i32,
    /// Where it is mapped.
    pub addresses: Range<u64>,
    /// The file's path, as that process sees it.
    pub path: &'a Path,
    /// The file's build id, if the kernel gave it.
    pub build_id: Option<&'a [u8]>,
    /// Its inode, otherwise.
    pub inode: Option<Inode>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    BuildId(Vec<u8>),
    Inode(Inode),
}

impl Key {
    fn new(build_id: Option<&[u8]>, inode: Option<Inode>) -> Option<Self> {
        build_id.map(|id| Self::BuildId(id.to_vec())).or(inode.map(Self::Inode))
    }
}

#[derive(Clone)]
struct Held {
    elf: Arc<Elf>,
    /// What its note said when it was opened.
    own_id: Option<Vec<u8>>,
    /// What a recording should call it.
    id: Option<Vec<u8>>,
}

#[derive(Default)]
struct Shelf {
    files: HashMap<Key, Held>,
    order: VecDeque<Key>,
}

/// The files of a recording in progress. A search that is given them looks here first.
#[derive(Default)]
pub struct HeldFiles {
    shelf: Mutex<Shelf>,
    /// The root of each mount namespace, and when they were listed.
    roots: Mutex<Option<(Instant, Vec<PathBuf>)>>,
}

impl std::fmt::Debug for HeldFiles {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("HeldFiles")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HeldFiles {
    /// Takes hold of a mapping's file, and returns its build id.
    ///
    /// A file that has none, and that its path does not lead to, gets one made from its contents. A report
    /// would otherwise take whatever is at that path for it.
    pub fn hold(&self, mapping: &LiveMapping<'_>) -> Option<Vec<u8>> {
        let key = Key::new(mapping.build_id, mapping.inode)?;
        if let Some(held) = self.unchanged(&key) {
            return held.id;
        }
        let (elf, found) = self.open(mapping)?;
        let is_at_path = || {
            fs::metadata(mapping.path)
                .is_ok_and(|here| (here.dev(), here.ino()) == (found.dev(), found.ino()))
        };
        let own_id = elf.build_id().map(|id| id[..id.len().min(search::RECORDED_ID_LEN)].to_vec());
        let id = own_id.clone().or_else(|| (!is_at_path()).then(|| search::content_id(&elf)));
        let held = Held { elf: Arc::new(elf), own_id, id: id.clone() };
        let mut shelf = lock(&self.shelf);
        for key in [key].into_iter().chain(id.clone().map(Key::BuildId)) {
            if shelf.files.insert(key.clone(), held.clone()).is_none() {
                shelf.order.push_back(key);
            }
        }
        let excess = shelf.order.len().saturating_sub(MOST_HELD);
        let Shelf { files, order } = &mut *shelf;
        order.drain(..excess).for_each(|oldest| drop(files.remove(&oldest)));
        id
    }

    pub(crate) fn find(&self, build_id: Option<&[u8]>, inode: Option<Inode>) -> Option<Arc<Elf>> {
        self.unchanged(&Key::new(build_id, inode)?).map(|held| held.elf)
    }

    /// A held file, unless it has been rewritten in place.
    fn unchanged(&self, key: &Key) -> Option<Held> {
        let held = lock(&self.shelf).files.get(key).cloned()?;
        let is_same = held.own_id.as_ref().is_none_or(|id| search::is_build(&held.elf, id));
        (is_same && !held.elf.is_damaged()).then_some(held)
    }

    fn open(&self, mapping: &LiveMapping<'_>) -> Option<(Elf, fs::Metadata)> {
        let open = |path: PathBuf| {
            let file = open_regular(&path).ok()?;
            let found = file.metadata().ok()?;
            mapping.inode.is_none_or(|inode| inode.number == found.ino()).then_some(())?;
            Some((search::checked(Elf::map(&file, mapping.path).ok()?, mapping.build_id).ok()?, found))
        };
        let process = PathBuf::from(format!("/proc/{}", mapping.pid));
        let Range { start, end } = mapping.addresses;
        // Only root may open `map_files`, but anyone their own deleted program.
        let paths = [
            under(&process.join("root"), mapping.path),
            process.join(format!("map_files/{start:x}-{end:x}")),
            process.join("exe"),
            mapping.path.to_owned(),
        ];
        paths.into_iter().find_map(open).or_else(|| {
            // The process has gone, but its container may not have. Only a build id proves the file there.
            mapping.build_id?;
            self.roots().iter().find_map(|root| open(under(root, mapping.path)))
        })
    }

    fn roots(&self) -> Vec<PathBuf> {
        let mut roots = lock(&self.roots);
        roots.take_if(|(listed, _)| listed.elapsed() > ROOTS_LAST);
        roots.get_or_insert_with(|| (Instant::now(), list_roots())).1.clone()
    }
}

/// The root folder of the first process in each mount namespace that this user may look into.
fn list_roots() -> Vec<PathBuf> {
    let mut roots = HashMap::default();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path()) {
        if let Ok(namespace) = fs::read_link(process.join("ns/mnt")) {
            roots.entry(namespace).or_insert_with(|| process.join("root"));
        }
    }
    roots.into_values().collect()
}
