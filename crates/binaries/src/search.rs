//! Where binaries and their debug files are looked for, and how a candidate is checked.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, iter};

use crate::cache::note_use;
use crate::elf::Elf;
use crate::mapping::{inode_generation, open_regular};
use crate::{HeldFiles, Missing, host};

pub(crate) const DEBUG_ROOT: &str = "/usr/lib/debug";
/// The most that a recording stores of a build id.
pub(crate) const RECORDED_ID_LEN: usize = 20;
/// Starts the id of a file that has no build id of its own.
const CONTENT_ID_MARK: &[u8] = b"fsum";

/// Where to look for symbols, and what the recording says about its machine.
#[derive(Clone, Debug)]
pub struct SearchOptions {
    /// A folder that stands for the recorded machine's root.
    pub symfs: Option<PathBuf>,
    /// A copy of `/proc/kallsyms`, used in place of any other source of kernel symbols.
    pub kallsyms: Option<PathBuf>,
    /// The recorded kernel's ELF file.
    pub vmlinux: Option<PathBuf>,
    /// perf's build-id folder. Unset, it is `.debug` under `symfs`, `$PERF_BUILDID_DIR` or `~/.debug`.
    pub buildid_dir: Option<PathBuf>,
    /// Whether names are demangled. They are by default.
    pub demangle: bool,
    /// The recorded kernel's release, which identifies it when there is no build id.
    pub recorded_release: Option<String>,
    /// The recorded machine's name. Unless it is this one's, a file with no build id must have the recorded inode.
    pub recorded_hostname: Option<String>,
    /// Whether the recording names no machine, as an old pipe or a killed perf's file does not. Otherwise, no name
    /// or release means this machine's.
    pub is_anonymous: bool,
    /// The files of a recording that is in progress.
    pub held: Option<Arc<HeldFiles>>,
    /// The folder in which debuginfod's clients keep what they have fetched.
    pub debuginfod_dir: Option<PathBuf>,
}

impl Default for SearchOptions {
    fn default() -> Self {
        Self {
            symfs: None,
            kallsyms: None,
            vmlinux: None,
            buildid_dir: None,
            demangle: true,
            recorded_release: None,
            recorded_hostname: None,
            is_anonymous: false,
            held: None,
            debuginfod_dir: None,
        }
    }
}

/// The identity of a mapped file, as an `MMAP2` record without a build id gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    /// The device's major number.
    pub major: u32,
    /// The device's minor number.
    pub minor: u32,
    /// The inode's number.
    pub number: u64,
    /// Zero if unknown.
    pub generation: u64,
}

impl Inode {
    /// Whether `path` leads to an inode of this number, which another machine's file hardly would.
    pub fn is_at(&self, path: &Path) -> bool {
        path.is_absolute() && path.metadata().is_ok_and(|found| found.ino() == self.number)
    }

    /// Whether `file` is certainly another one. Overlays and subvolumes show `stat` other devices than
    /// they show the profiler, so nothing follows from a device that differs.
    pub(crate) fn rules_out(&self, file: &File) -> bool {
        let Ok(found) = file.metadata() else { return false };
        let reused = || inode_generation(file).is_some_and(|found| u64::from(found) != self.generation);
        found.dev() == libc::makedev(self.major, self.minor)
            && self.number != 0
            && (found.ino() != self.number || (self.generation != 0 && reused()))
    }
}

impl SearchOptions {
    /// The same, for a recording that has been found to be of the running kernel.
    pub fn of_running_kernel(&self) -> Self {
        Self { recorded_release: host::setting("osrelease"), ..self.clone() }
    }

    /// Where a path of the recorded machine is on this one.
    pub(crate) fn rooted(&self, path: impl AsRef<Path>) -> PathBuf {
        self.symfs.as_ref().map_or_else(|| path.as_ref().to_owned(), |root| under(root, path.as_ref()))
    }

    pub(crate) fn cache_root(&self) -> Option<PathBuf> {
        (self.buildid_dir.clone())
            .or_else(|| Some(self.symfs.as_ref()?.join(".debug")))
            .or_else(|| env::var_os("PERF_BUILDID_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from))
            .or_else(|| Some(env::home_dir()?.join(".debug")))
    }

    /// Where perf's build-id folder may keep `member`. An entry is a folder; old perfs made it the file itself.
    pub(crate) fn cached(&self, build_id: &[u8], member: &str) -> Vec<PathBuf> {
        let Some(root) = self.cache_root() else { return Vec::new() };
        // Old recordings pad short ids with zeroes, and old perfs named the entry so too.
        let unpadded = [16, 8].map(|len| {
            build_id.get(..len).filter(|id| id.len() < build_id.len() && is_same_build(build_id, id))
        });
        let ids = iter::once(&build_id[..build_id.len().min(RECORDED_ID_LEN)])
            .chain(unpadded.into_iter().flatten());
        ids.map(|id| build_id_path(&root, id, "")).flat_map(|entry| [entry.join(member), entry]).collect()
    }

    /// Where a debuginfod client has put a build's `executable` or `debuginfo`.
    fn fetched(&self, build_id: &[u8], kind: &str) -> Option<PathBuf> {
        Some(self.debuginfod_dir.as_ref()?.join(hex(build_id)).join(kind))
    }

    /// Where a distribution's debug package puts the file with this build id.
    pub(crate) fn packaged(&self, build_id: &[u8]) -> PathBuf {
        build_id_path(&self.rooted(DEBUG_ROOT), build_id, ".debug")
    }
}

pub(crate) fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A build id as it is written in file names.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn unhex(digits: &str) -> Option<Vec<u8>> {
    let byte = |at: usize| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    let bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?;
    (bytes.len() > 1 && hex(&bytes) == digits).then_some(bytes)
}

/// The path that a file had, if the kernel has marked it as deleted.
pub(crate) fn undeleted(path: &Path) -> Option<&Path> {
    path.as_os_str().as_bytes().strip_suffix(b" (deleted)").map(path_of)
}

pub(crate) fn build_id_path(root: &Path, build_id: &[u8], suffix: &str) -> PathBuf {
    let (first, rest) = build_id.split_at(build_id.len().min(1));
    root.join(".build-id").join(hex(first)).join(hex(rest) + suffix)
}

/// The recorded build id, unless it is the zeroes that stand for none.
pub(crate) fn known(build_id: &Option<Vec<u8>>) -> Option<&[u8]> {
    build_id.as_deref().filter(|id| id.iter().any(|&byte| byte != 0))
}

/// Compares build ids, of which the recorded one may have been padded with zeroes or cut short.
pub(crate) fn is_same_build(recorded: &[u8], found: &[u8]) -> bool {
    match recorded.strip_prefix(found) {
        Some(padding) => padding.iter().all(|&byte| byte == 0),
        None => recorded.len() == RECORDED_ID_LEN && found.starts_with(recorded),
    }
}

/// What stands for a build id in a file that has none: its size and two checksums.
pub(crate) fn content_id(elf: &Elf) -> Vec<u8> {
    let bytes = elf.bytes();
    let sums = [zlib_rs::crc32::crc32(0, bytes), zlib_rs::adler32::adler32(1, bytes)].map(u32::to_be_bytes);
    elf.release_pages(0..bytes.len());
    [CONTENT_ID_MARK, &(bytes.len() as u64).to_be_bytes(), sums.as_flattened()].concat()
}

/// Whether `elf` is the recorded build.
pub(crate) fn is_build(elf: &Elf, recorded: &[u8]) -> bool {
    match elf.build_id() {
        Some(id) => is_same_build(recorded, id),
        None => recorded.starts_with(CONTENT_ID_MARK) && content_id(elf) == recorded,
    }
}

/// Passes `elf` unless a build id is expected and it has none or another.
pub(crate) fn checked(elf: Elf, expected: Option<&[u8]>) -> Result<Elf, Missing> {
    if expected.is_none_or(|expected| is_build(&elf, expected)) {
        Ok(elf)
    } else {
        Err(Missing::BuildIdMismatch)
    }
}

/// Those of `paths` that are ELF files with this build id.
pub(crate) fn builds(paths: impl IntoIterator<Item = PathBuf>, build_id: &[u8]) -> impl Iterator<Item = Elf> {
    paths.into_iter().filter_map(move |path| checked(Elf::open(&path).ok()?, Some(build_id)).ok())
}

/// The file that was mapped: as the recorder holds it, at its own path, or else as a copy.
pub(crate) fn find_file(
    path: &Path,
    build_id: Option<&[u8]>,
    inode: Option<Inode>,
    options: &SearchOptions,
) -> Result<Arc<Elf>, Missing> {
    if let Some(held) = options.held.as_ref().and_then(|held| held.find(build_id, inode)) {
        return Ok(held);
    }
    let at = |path: &Path| {
        let path = options.rooted(path);
        let file = open_regular(&path)?;
        if build_id.is_none() && options.symfs.is_none() {
            let may_be_here = host::is_recorded_host(options);
            if may_be_here && inode.is_some_and(|inode| inode.rules_out(&file)) {
                return Err(Missing::FileReplaced);
            }
            if (options.is_anonymous || !may_be_here) && !inode.is_some_and(|inode| inode.is_at(&path)) {
                return Err(Missing::UnprovenFile);
            }
        }
        checked(Elf::map(&file, &path)?, build_id)
    };
    // Names such as `[heap]` are not paths, and must not find a file in the current folder.
    let found = if path.is_absolute() { at(path) } else { Err(Missing::FileNotFound) };
    let copy = || {
        let build_id = build_id?;
        let reinstalled = undeleted(path).map(|path| options.rooted(path));
        let others = reinstalled.into_iter().chain(options.fetched(build_id, "executable"));
        builds(options.cached(build_id, "elf").into_iter().chain(others), build_id).next()
    };
    found.or_else(|missing| copy().inspect(|copy| note_use(&copy.path)).ok_or(missing)).map(Arc::new)
}

/// The recorded vDSO: this process's own if it is the same, or else perf's copy.
pub(crate) fn find_vdso(
    build_id: Option<&[u8]>,
    is_32_bit: bool,
    options: &SearchOptions,
) -> Result<Elf, Missing> {
    let own = host::vdso().and_then(|bytes| Elf::from_bytes(bytes).ok());
    match build_id {
        Some(id) => (own.and_then(|own| checked(own, build_id).ok()))
            .or_else(|| builds(options.cached(id, "vdso"), id).next()),
        None => own.filter(|own| own.is_64 != is_32_bit && host::runs_kernel(None, options)),
    }
    .ok_or(Missing::OtherVdso)
}

/// The files that may hold what was stripped from `elf`, which was recorded at `path`, best first.
pub(crate) fn debug_files<'a>(
    elf: &'a Elf,
    path: &Path,
    options: &SearchOptions,
) -> impl Iterator<Item = Elf> + 'a {
    let (build_id, link) = (elf.build_id(), elf.debug_link());
    let mut paths = Vec::new();
    if let Some(id) = build_id {
        paths.push(options.packaged(id));
        paths.extend(options.cached(id, "debug"));
        paths.extend(options.cached(id, "elf"));
        paths.extend(options.fetched(id, "debuginfo"));
    }
    if let (Some(folder), Some(name)) = (path.parent().filter(|_| path.is_absolute()), path.file_name()) {
        let mirror = under(Path::new(DEBUG_ROOT), folder);
        // Packages built before /lib moved under /usr keep their debug files at the old place.
        let unmerged = folder.strip_prefix("/usr").ok().map(|old| Path::new(DEBUG_ROOT).join(old));
        let folders = [folder.to_owned(), folder.join(".debug"), mirror].into_iter().chain(unmerged);
        let linked = link.map(|(name, _)| path_of(name).to_owned());
        let names = [linked, Some(with_suffix(name.as_ref(), ".debug")), Some(name.into())];
        paths
            .extend(folders.flat_map(|folder| {
                names.iter().flatten().map(move |name| options.rooted(folder.join(name)))
            }));
    }
    paths.into_iter().filter(|path| *path != elf.path).filter_map(move |path| {
        let candidate = Elf::open(&path).ok()?;
        let belongs = match (build_id, link) {
            (Some(_), _) => candidate.build_id() == build_id,
            (None, Some((_, checksum))) => zlib_rs::crc32::crc32(0, candidate.bytes()) == checksum,
            (None, None) => false,
        };
        belongs.then_some(candidate).inspect(|_| note_use(&path))
    })
}

/// The GNU build id of the ELF file at `path`. Only its headers and notes are read.
pub fn read_build_id(path: impl AsRef<Path>) -> Option<Vec<u8>> {
    Elf::open(path.as_ref()).ok()?.build_id().map(<[u8]>::to_vec)
}
