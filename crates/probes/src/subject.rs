//! What is probed: a program, a library or the running kernel.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use ferf_binaries::{Binary, DebugEntries, Definition, Image, Origin, SearchOptions};
use ferf_disasm::Isa;
use ferf_host::{Host, machine};
use ferf_unwind::CallFrameInfo;

use crate::{Result, error};

const LIBRARY_FOLDERS: [&str; 5] = ["/lib", "/usr/lib", "/lib64", "/usr/lib64", "/usr/local/lib"];

/// Which places a request may come to.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most for one request.
    pub places: usize,
    /// Whether inlined copies are left out.
    pub skips_inlined: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { places: 1024, skips_inlined: false }
    }
}

/// A binary or the kernel.
pub struct Subject {
    /// `None` for the kernel.
    pub(crate) path: Option<PathBuf>,
    pub(crate) binary: Arc<Binary>,
    pub(crate) frames: CallFrameInfo,
    pub(crate) limits: Limits,
    /// The text of `/proc/kallsyms`.
    listed: String,
    entries: OnceCell<Option<DebugEntries>>,
}

impl Subject {
    /// A program or a library.
    pub fn file(path: &Path, limits: Limits) -> Result<Self> {
        let path = path.canonicalize().map_err(|cause| error!("cannot open {}: {cause}", path.display()))?;
        let origin = Origin::File { path: path.clone(), build_id: None, inode: None };
        let subject = Self::new(Some(path), origin, SearchOptions::default(), limits);
        subject.image().map(drop).map(|()| subject)
    }

    /// The running kernel, with its vmlinux if one is named or installed. Unless `is_foreign`, it must be this build's.
    pub fn kernel(
        host: &dyn Host,
        vmlinux: Option<PathBuf>,
        is_foreign: bool,
        limits: Limits,
    ) -> Result<Self> {
        let is_named = vmlinux.is_some();
        let build_id = ferf_binaries::kernel_build_id().filter(|_| !(is_named && is_foreign));
        let [_, release, _] = machine::uname();
        let options = SearchOptions { vmlinux, recorded_release: Some(release), ..SearchOptions::default() };
        let mut subject = Self::new(None, Origin::Kernel { build_id, reference: None }, options, limits);
        if is_named {
            subject.image()?;
        }
        if !(is_named && is_foreign) {
            subject.listed = host.text("/proc/kallsyms").unwrap_or_default();
        }
        Ok(subject)
    }

    fn new(path: Option<PathBuf>, origin: Origin, options: SearchOptions, limits: Limits) -> Self {
        let binary = Arc::new(Binary::new(origin, options.into()));
        Self {
            path,
            frames: CallFrameInfo::new(binary.clone()),
            binary,
            limits,
            listed: String::new(),
            entries: OnceCell::new(),
        }
    }

    pub(crate) fn name(&self) -> String {
        self.path.as_ref().map_or("the kernel".into(), |path| path.display().to_string())
    }

    pub(crate) fn image(&self) -> Result<&Image> {
        let name = || self.path.as_ref().map_or("vmlinux".into(), |_| self.name());
        self.binary.image().map_err(|missing| error!("cannot use {}: {}", name(), missing.reason()))
    }

    pub(crate) fn isa(&self) -> Option<Isa> {
        self.binary.image().ok().and_then(|image| Isa::of_elf(image.machine(), image.is_64(), false))
    }

    pub(crate) fn entries(&self) -> Option<&DebugEntries> {
        self.entries.get_or_init(|| DebugEntries::of(self.binary.image().ok()?)).as_ref()
    }

    /// The DWARF, which `purpose` cannot do without.
    pub(crate) fn entries_for(&self, purpose: &str) -> Result<&DebugEntries> {
        let remedy = match self.path {
            Some(_) => "build it with -g, or install its debug package",
            None => "install its debug package, or name its vmlinux with -k",
        };
        self.entries().ok_or_else(|| {
            error!("{purpose} needs debug information, and {} has none; {remedy}", self.name())
        })
    }

    pub(crate) fn functions(&self, is_wanted: impl Fn(&[u8], u64) -> bool) -> Vec<Definition> {
        let mut found = self.binary.image().map(|image| image.definitions(is_wanted)).unwrap_or_default();
        found.retain(|symbol| symbol.is_function);
        found
    }

    /// The address of a symbol in the ELF file.
    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        Some(self.binary.image().ok()?.definitions(|stored, _| stored == name.as_bytes()).first()?.address)
    }

    /// The function that holds an address.
    pub(crate) fn function_at(&self, address: u64) -> Option<Definition> {
        let offset =
            if self.path.is_some() { self.binary.image().ok()?.offset_of_address(address)? } else { address };
        let start = address.wrapping_sub(offset.wrapping_sub(self.binary.symbol(offset).ok()?.start));
        self.functions(|_, at| at == start).into_iter().min_by_key(|symbol| symbol.stored.len())
    }

    /// The running kernel's functions whose lines hold a word: their addresses, which may be hidden as zero, their
    /// names and their modules.
    pub(crate) fn listed_functions(&self, word: &[u8]) -> impl Iterator<Item = (u64, &str, Option<&str>)> {
        let (text, mut end) = (self.listed.as_bytes(), 0);
        let lines = memchr::memmem::find_iter(text, word).filter_map(move |at| {
            let start = memchr::memrchr(b'\n', text.get(end..at)?).map_or(end, |before| end + before + 1);
            end = memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |after| at + after + 1);
            self.listed.get(start..end)
        });
        lines.filter_map(|line| {
            let mut words = line.split_ascii_whitespace();
            let (address, kind, name) =
                (u64::from_str_radix(words.next()?, 16).ok()?, words.next()?, words.next()?);
            let is_padding = name.starts_with("__pfx_") || name.starts_with("__cfi_");
            ("tTwW".contains(kind) && !is_padding)
                .then(|| (address, name, words.next().map(|it| it.trim_matches(['[', ']']))))
        })
    }

    /// Go's runtime reads and moves its stacks, and dies of a return address that is not its own.
    pub(crate) fn is_go(&self) -> bool {
        self.binary.image().is_ok_and(|image| {
            [".go.buildinfo", ".gopclntab"].iter().any(|name| image.section(name).is_some())
        })
    }

    /// Whether it has code that handles exceptions or panics, or is written in a language that throws them.
    pub(crate) fn may_throw(&self) -> bool {
        self.binary.image().is_ok_and(|image| {
            let has = |table, name: &[u8]| {
                image.section(table).is_some_and(|it| memchr::memmem::find(it.data, name).is_some())
            };
            // glibc has tables for the cancellation of threads, and throws nothing else.
            has(".dynstr", b"libstdc++")
                || has(".dynstr", b"libc++")
                || image.section(".gcc_except_table").is_some()
                    && self.address_of("gnu_get_libc_version").is_none()
        })
    }
}

/// The file that a user means by a path, the name of a program on `PATH`, or that of a library such as `libc`.
/// The files that the watched processes have `mapped` come first.
pub fn find_binary(name: &str, mapped: &[PathBuf]) -> Result<PathBuf> {
    let is_library = |path: &PathBuf| {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let rest = file.strip_prefix(name).or_else(|| file.strip_prefix("lib")?.strip_prefix(name));
        rest.is_some_and(|rest| {
            rest.is_empty() || rest.starts_with(".so") || name.contains(".so") && rest.starts_with('.')
        })
    };
    let folders = |variable| env::split_paths(&env::var_os(variable).unwrap_or_default()).collect::<Vec<_>>();
    let programs = folders("PATH").into_iter().map(|folder| folder.join(name));
    if name.contains('/') {
        return Ok(name.into());
    }
    let mut direct =
        mapped.iter().filter(|path| is_library(path)).cloned().chain([name.into()]).chain(programs);
    if let Some(path) = direct.find(|path| path.is_file()) {
        return Ok(path);
    }
    let files_in = |folders: Vec<PathBuf>| -> Vec<_> {
        folders.iter().flat_map(fs::read_dir).flatten().flatten().map(|file| file.path()).collect()
    };
    // The loader's cache ends with its paths, as C strings.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache
        .split(|&byte| byte == 0)
        .filter(|text| text.starts_with(b"/"))
        .map(|text| OsStr::from_bytes(text).into());
    let kind = |path: &Path| {
        Subject::file(path, Limits::default()).ok()?.image().ok().map(|it| (it.machine(), it.is_64()))
    };
    let native = env::current_exe().ok().and_then(|own| kind(&own));
    for paths in [
        files_in(folders("LD_LIBRARY_PATH")),
        cached.collect(),
        files_in(LIBRARY_FOLDERS.map(Into::into).into()),
    ] {
        let mut found: Vec<_> = paths
            .into_iter()
            .filter(is_library)
            .flat_map(fs::canonicalize)
            .filter(|path| kind(path) == native)
            .collect();
        found.sort_unstable();
        found.dedup();
        match &found[..] {
            [] => {}
            [only] => return Ok(only.clone()),
            [one, other, ..] => {
                return Err(error!(
                    "'{name}' may be {} or {}; give its path",
                    one.display(),
                    other.display()
                ));
            }
        }
    }
    Err(error!("there is no file, program on PATH or library called '{name}'; give its path"))
}
