//! The text of source files, found by the paths that a compiler wrote down.

use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use foldhash::HashMap;

use crate::mapping::open_regular;
use crate::search::under;
use crate::text::trim_line;

/// Larger files are not read. The largest amalgamated sources are a tenth of this.
const SIZE_LIMIT: u64 = 256 << 20;

/// One source file.
pub struct SourceFile {
    text: Vec<u8>,
    line_starts: Vec<usize>,
    /// When it was last changed.
    pub modified: Option<SystemTime>,
}

impl SourceFile {
    fn read(path: &Path) -> Option<Self> {
        let file = open_regular(path).ok()?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.len() <= SIZE_LIMIT)?;
        let mut text = Vec::with_capacity(metadata.len() as usize);
        // Files under /proc claim to be empty, and some never end.
        file.take(metadata.len()).read_to_end(&mut text).ok()?;
        let line_starts =
            [0].into_iter().chain(memchr::memchr_iter(b'\n', &text).map(|end| end + 1)).collect();
        Some(Self { text, line_starts, modified: metadata.modified().ok() })
    }

    /// A line, counted from one, with its indentation but not its ending.
    pub fn line(&self, number: u32) -> Option<&[u8]> {
        let index = (number as usize).checked_sub(1)?;
        let start = *self.line_starts.get(index).filter(|&&start| start < self.text.len())?;
        let line = &self.text[start..self.line_starts.get(index + 1).copied().unwrap_or(self.text.len())];
        Some(if index == 0 { trim_line(line) } else { line.trim_ascii_end() })
    }
}

type Slot = Arc<OnceLock<Option<Arc<SourceFile>>>>;

/// Source files, each read once for all threads.
#[derive(Default)]
pub struct SourceFiles {
    /// Folders to look under first, each with the number of leading folders to drop from a path.
    roots: Vec<(PathBuf, usize)>,
    read: Mutex<HashMap<Arc<str>, Slot>>,
}

impl SourceFiles {
    /// Looks for a path under `prefix`, less its first `strip` folders; then under `symfs`; then as it is.
    pub fn new(prefix: Option<PathBuf>, strip: usize, symfs: Option<PathBuf>) -> Self {
        let roots = prefix.map(|prefix| (prefix, strip)).into_iter().chain(symfs.map(|root| (root, 0)));
        Self { roots: roots.collect(), read: Mutex::default() }
    }

    /// The file that a compiler knew by `path`, if it is a regular one that can be read.
    pub fn get(&self, path: &Arc<str>) -> Option<Arc<SourceFile>> {
        let slot =
            self.read.lock().unwrap_or_else(PoisonError::into_inner).entry(path.clone()).or_default().clone();
        slot.get_or_init(|| self.find(Path::new(&**path)).map(Arc::new)).clone()
    }

    fn find(&self, path: &Path) -> Option<SourceFile> {
        let parts =
            || path.components().filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
        let moved = |(root, strip): &(PathBuf, usize)| {
            let strip = (*strip).min(parts().count().saturating_sub(1));
            under(root, &parts().skip(strip).collect::<PathBuf>())
        };
        self.roots.iter().map(moved).chain([path.into()]).find_map(|path| SourceFile::read(&path))
    }
}
