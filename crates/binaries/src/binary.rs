//! The one type through which every kind of code is named.

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use crate::dwarf::DebugInfo;
use crate::got::{self, Got};
use crate::host;
use crate::kcore::Kcore;
use crate::kernel::{self, KernelList};
use crate::perf_map::PerfMap;
use crate::plt::{self, Stubs};
use crate::saved_kallsyms::SavedKallsyms;
use crate::search::{self, known};
use crate::symtab::{Space, SymbolTable};
use crate::{Code, GeneratedFunction, Image, Inode, Item, Machine, Member, Missing, SearchOptions, Slot};

/// What a recording says about some code.
#[derive(Clone)]
pub enum Origin {
    /// A program or library.
    File {
        /// Its path on the recorded machine.
        path: PathBuf,
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// Its recorded inode, which is checked only if there is no build id.
        inode: Option<Inode>,
    },
    /// The library that the kernel maps into every process.
    Vdso {
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// Whether the process was a 32-bit one.
        is_32_bit: bool,
    },
    /// The kernel.
    Kernel {
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// A symbol such as `_text` and its recorded address, since each boot may move the kernel.
        reference: Option<(String, u64)>,
    },
    /// A kernel module.
    Module {
        /// Its file, or `[name]` if the recorder found none.
        path: PathBuf,
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// The recorded address of its code.
        start: u64,
        /// The kernel that had loaded it.
        kernel: Arc<Binary>,
    },
    /// Generated code, which a runtime describes in `/tmp/perf-PID.map`.
    PerfMap {
        /// The process.
        pid: u32,
        /// The id under which the recorder kept the map of a process in a container.
        kept_as: Option<Vec<u8>>,
    },
    /// One function that a runtime or the kernel compiled, and described in full.
    Generated(Arc<GeneratedFunction>),
}

impl Origin {
    /// The recorded build id.
    pub fn build_id(&self) -> Option<&[u8]> {
        match self {
            Self::File { build_id, .. }
            | Self::Vdso { build_id, .. }
            | Self::Kernel { build_id, .. }
            | Self::Module { build_id, .. }
            | Self::PerfMap { kept_as: build_id, .. } => known(build_id),
            Self::Generated(_) => None,
        }
    }

    /// The recorded path, or a name such as `[vdso]`.
    pub fn name(&self) -> PathBuf {
        match self {
            Self::File { path, .. } | Self::Module { path, .. } => path.clone(),
            Self::Vdso { .. } => "[vdso]".into(),
            Self::Kernel { .. } => kernel::KERNEL_NAME.into(),
            Self::PerfMap { pid, .. } => format!("/tmp/perf-{pid}.map").into(),
            Self::Generated(function) => (*function.name).into(),
        }
    }

    /// The member of a cache entry that names it.
    pub fn member(&self) -> Member {
        match self {
            Self::File { .. } | Self::Module { .. } | Self::Generated(_) => Member::Elf,
            Self::Vdso { .. } => Member::Vdso,
            Self::Kernel { .. } => Member::Kallsyms,
            Self::PerfMap { .. } => Member::PerfMap,
        }
    }
}

/// A function or variable. Its bounds are offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol {
    /// With its bounds, tells it from the binary's other symbols.
    pub index: u32,
    /// Its first byte.
    pub start: u64,
    /// One past its last byte.
    pub end: u64,
}

impl Symbol {
    /// Undoes the `shift` that took an offset to an address in some table.
    pub(crate) fn moved_back(self, shift: u64) -> Self {
        Self { start: self.start.wrapping_sub(shift), end: self.end.wrapping_sub(shift), ..self }
    }

    fn marked(self, mark: u32) -> Self {
        Self { index: self.index | mark, ..self }
    }
}

/// One function that is active at an address, and the line that it has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    /// The name that the debug information gives, demangled.
    pub function: Option<Arc<str>>,
    /// The source file's path, as the compiler wrote it down.
    pub file: Option<Arc<str>>,
    /// The line; zero for code that the compiler ties to none.
    pub line: Option<u32>,
    /// What the line says, if that is known without the file.
    pub text: Option<Arc<str>>,
}

/// Marks the index of a symbol that is not from the ELF symbol table: a stub, or one from kallsyms.
const UNLISTED: u32 = 1 << 31;
/// Marks the index of a kernel symbol that is from the cache's copy of kallsyms.
const SAVED: u32 = UNLISTED | 1 << 30;

/// A program, library, kernel, module or body of generated code.
pub struct Binary {
    origin: Origin,
    options: Arc<SearchOptions>,
    image: OnceLock<Result<Image, Missing>>,
    table: OnceLock<SymbolTable>,
    stub_extents: OnceLock<Vec<Range<u64>>>,
    stubs: OnceLock<Stubs>,
    got: OnceLock<Box<Got>>,
    debug_info: OnceLock<Option<DebugInfo>>,
    /// What takes a recorded kernel address to one in vmlinux.
    vmlinux_shift: OnceLock<Result<u64, Missing>>,
    kernel_list: OnceLock<Result<Box<KernelList>, Missing>>,
    saved_list: OnceLock<Option<SavedKallsyms>>,
    /// A module's name, if the kernel's list may be asked about it.
    listed_as: OnceLock<Option<String>>,
    kcore: OnceLock<Result<Box<Kcore>, Missing>>,
    perf_map: OnceLock<Result<PerfMap, Missing>>,
}

fn loaded<T>(
    cell: &OnceLock<Result<T, Missing>>,
    load: impl FnOnce() -> Result<T, Missing>,
) -> Result<&T, Missing> {
    cell.get_or_init(load).as_ref().map_err(|&missing| missing)
}

impl Binary {
    /// Describes a binary. Nothing is read yet.
    pub fn new(origin: Origin, options: Arc<SearchOptions>) -> Self {
        Self {
            origin,
            options,
            image: OnceLock::new(),
            table: OnceLock::new(),
            stub_extents: OnceLock::new(),
            stubs: OnceLock::new(),
            got: OnceLock::new(),
            debug_info: OnceLock::new(),
            vmlinux_shift: OnceLock::new(),
            kernel_list: OnceLock::new(),
            saved_list: OnceLock::new(),
            listed_as: OnceLock::new(),
            kcore: OnceLock::new(),
            perf_map: OnceLock::new(),
        }
    }

    /// The ELF file: for the kernel its vmlinux, and for a module its `.ko`.
    pub fn image(&self) -> Result<&Image, Missing> {
        loaded(&self.image, || {
            let options = &self.options;
            let (elf, path) = match &self.origin {
                Origin::File { path, build_id, inode } => {
                    (search::find_file(path, known(build_id), *inode, options), Some(path))
                }
                Origin::Module { path, build_id, .. } => {
                    (search::find_file(path, known(build_id), None, options), Some(path))
                }
                Origin::Vdso { build_id, is_32_bit } => {
                    (search::find_vdso(known(build_id), *is_32_bit, options).map(Arc::new), None)
                }
                Origin::Kernel { build_id, .. } => {
                    (kernel::find_vmlinux(known(build_id), options).map(Arc::new), None)
                }
                Origin::PerfMap { .. } | Origin::Generated(_) => (Err(Missing::NotElf), None),
            };
            Ok(Image::new(elf?, path.cloned().unwrap_or_default(), options.clone()))
        })
    }

    /// The function or variable at `offset`.
    pub fn symbol(&self, offset: u64) -> Result<Symbol, Missing> {
        match &self.origin {
            Origin::File { .. } | Origin::Vdso { .. } => self.elf_symbol(offset),
            Origin::Kernel { .. } => self.kernel_symbol(offset),
            Origin::Module { .. } => self.listed_module_symbol(offset).ok_or(()).or_else(|()| {
                self.elf_symbol(offset).map_err(|missing| match missing {
                    Missing::FileNotFound => self.kernel_list().err().unwrap_or(Missing::ModuleNotFound),
                    other => other,
                })
            }),
            Origin::PerfMap { .. } => self.perf_map()?.find(offset),
            Origin::Generated(function) => function.symbol(offset).ok_or(Missing::NoSymbol),
        }
    }

    /// The symbols of a program or library that have this name, in order.
    pub fn symbols_named(&self, name: &str) -> Result<Vec<Symbol>, Missing> {
        let image = self.image()?;
        let in_file = |symbol: Symbol| {
            let mut loads = image.elf.loads();
            let load = loads.find(|load| symbol.start.wrapping_sub(load.address) < load.file_size)?;
            Some(symbol.moved_back(load.address.wrapping_sub(load.offset)))
        };
        Ok(self.table(image).named(name).into_iter().filter_map(in_file).collect())
    }

    /// What the recording says about it.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Its build id: the recorded one, or else that of what this machine has in its place.
    pub fn build_id(&self) -> Result<Vec<u8>, Missing> {
        let is_running = || host::is_recorded_host(&self.options) && host::runs_kernel(None, &self.options);
        let of_file = || self.image()?.build_id().map(<[u8]>::to_vec).ok_or(Missing::NoBuildId);
        match &self.origin {
            _ if let Some(recorded) = self.origin.build_id() => Ok(recorded.into()),
            Origin::Kernel { .. } | Origin::Module { .. } if !is_running() => Err(Missing::OtherKernel),
            Origin::Kernel { .. } => host::kernel_build_id().ok_or(Missing::NoBuildId),
            Origin::Module { path, .. } => {
                host::module_build_id(&kernel::module_name(path)).map_or_else(of_file, Ok)
            }
            _ => of_file(),
        }
    }

    /// The files from which another machine could name it. The first is the binary itself, or its symbol list.
    pub fn items(&self) -> Result<Vec<Item>, Missing> {
        let build_id = self.origin.build_id().ok_or(Missing::NoBuildId)?;
        let slot = |member| Slot::new(&self.origin.name(), build_id, member);
        let text = match &self.origin {
            Origin::Kernel { .. } => kernel::list_text(build_id, &self.options),
            Origin::PerfMap { .. } => Some(self.perf_map()?.text().to_vec()),
            _ => None,
        };
        let member = self.origin.member();
        if let Some(text) = text {
            return Ok(vec![Item::text(slot(member), text)]);
        }
        let image = self.image().map_err(|missing| match self.origin {
            Origin::Kernel { .. } => self.kernel_list().err().unwrap_or(missing),
            _ => missing,
        })?;
        let own = Item::elf(slot(if member.is_elf() { member } else { Member::Elf }), image.elf.clone());
        let separate = image.debug_file().filter(|debug| {
            debug.bytes().len() != image.elf.bytes().len() && search::is_build(debug, build_id)
        });
        Ok([own]
            .into_iter()
            .chain(separate.map(|debug| Item::elf(slot(Member::Debug), debug.clone())))
            .collect())
    }

    /// Whether the ELF file is here, but no full symbol table for it is.
    pub fn is_stripped(&self) -> bool {
        self.image().is_ok_and(|image| image.symtab_file().is_none())
    }

    fn perf_map(&self) -> Result<&PerfMap, Missing> {
        let Origin::PerfMap { pid, kept_as } = &self.origin else { return Err(Missing::NoPerfMap) };
        loaded(&self.perf_map, || PerfMap::load(*pid, known(kept_as), &self.options))
    }

    fn saved_list(&self) -> Option<&SavedKallsyms> {
        let Origin::Kernel { build_id, reference } = &self.origin else { return None };
        let open = || {
            let copies = kernel::cached_lists(known(build_id)?, &self.options);
            copies.iter().find_map(|path| SavedKallsyms::open(path, reference))
        };
        self.saved_list.get_or_init(open).as_ref()
    }

    /// The name of one of this binary's symbols.
    pub fn name(&self, symbol: Symbol) -> Cow<'_, str> {
        let index = symbol.index & !UNLISTED;
        let name = if let Origin::Generated(function) = &self.origin {
            Some(Cow::from(&*function.name))
        } else if let Some(Ok(map)) = self.perf_map.get() {
            Some(map.name(symbol))
        } else if symbol.index >= SAVED {
            self.saved_list().map(|list| list.name(symbol.index - SAVED))
        } else if symbol.index == index {
            self.table.get().map(|table| table.name(index as usize))
        } else if let (Some(stubs), Ok(image)) = (self.stubs.get(), self.image()) {
            Some(stubs.name(index as usize, symbol.start, &image.elf, self.table(image)).into())
        } else {
            self.kernel_list().ok().map(|kernel| kernel.list.name(index).into())
        };
        name.unwrap_or_default()
    }

    /// The module, without brackets, to which the kernel's symbol list gives a symbol.
    pub fn module_of(&self, symbol: Symbol) -> Option<&str> {
        let index = symbol.index.checked_sub(UNLISTED).filter(|_| symbol.index < SAVED)?;
        self.kernel_list().ok()?.list.module_of(index).map(|(name, _)| name)
    }

    /// The functions active at `offset`, innermost first; the last is the one that was not inlined.
    /// Empty without debug information.
    pub fn source(&self, offset: u64) -> Vec<SourceFrame> {
        if let Origin::Generated(function) = &self.origin {
            return function.source(offset).into_iter().collect();
        }
        self.debug_info(offset).map(|(info, address)| info.source(address)).unwrap_or_default()
    }

    /// The names of the inlined functions at `offset`, innermost first. No line table is read.
    pub fn inlines(&self, offset: u64) -> Vec<Arc<str>> {
        self.debug_info(offset).map(|(info, address)| info.inlines(address)).unwrap_or_default()
    }

    /// The machine code at `offsets`: less where its segment ends. The kernel's is from vmlinux, or else from
    /// the running kernel; a module's is from the running kernel, which has linked it, or else from its file.
    pub fn code(&self, offsets: Range<u64>) -> Result<Code<'_>, Missing> {
        let from_file = || {
            let image = self.image()?;
            let address = self.address(image, offsets.start).map_err(|_| Missing::NoCode)?;
            image.code(address, offsets.end.saturating_sub(offsets.start)).ok_or(Missing::NoCode)
        };
        match &self.origin {
            Origin::File { .. } | Origin::Vdso { .. } => from_file(),
            Origin::Kernel { .. } => from_file().or_else(|missing| match self.options.vmlinux {
                Some(_) if self.image().is_err() => Err(missing),
                _ => self.live_code(offsets.clone(), None),
            }),
            Origin::Module { kernel, .. } => (self.listed_module_symbol(offsets.start))
                .and_then(|_| kernel.live_code(offsets.clone(), Some(0)).ok())
                .map_or_else(from_file, Ok),
            Origin::PerfMap { .. } => Err(Missing::NoCodeInPerfMap),
            Origin::Generated(function) => function.code(offsets),
        }
    }

    /// The name of an address that its code refers to, and the distance from that name. For a file, `address`
    /// is as in [`Code::address`]; for anything else, the `offset` counts.
    pub fn label(&self, address: u64, offset: u64) -> Option<(Cow<'_, str>, u64)> {
        let named = |symbol: Symbol, at: u64| (self.name(symbol), at.wrapping_sub(symbol.start));
        match &self.origin {
            Origin::File { .. } | Origin::Vdso { .. } => {
                let image = self.image().ok()?;
                let (elf, table) = (&image.elf, self.table(image));
                if elf.is_64 && got::holds(elf, address) {
                    let name = self.got.get_or_init(|| Box::new(Got::new(elf))).name(address, elf, table)?;
                    return Some((format!("{name}@got").into(), 0));
                }
                Some(named(self.stub(image, address).or_else(|| table.find(address))?, address))
            }
            Origin::Module { kernel, .. } => self
                .symbol(offset)
                .ok()
                .map(|symbol| named(symbol, offset))
                .or_else(|| kernel.label(address, offset)),
            _ => Some(named(self.symbol(offset).ok()?, offset)),
        }
    }

    /// Expands compressed line tables, which one thread may do while another starts on [`Self::source`].
    pub fn expand_lines(&self) {
        if let Some(file) = self.image().ok().and_then(Image::dwarf_file) {
            [".debug_line", ".debug_str", ".debug_rnglists"].iter().for_each(|name| _ = file.data_of(name));
        }
    }

    /// When its file was last written.
    pub fn modified(&self) -> Option<SystemTime> {
        self.image().ok()?.elf.path.metadata().ok()?.modified().ok()
    }

    /// The running kernel's code, if it is the recorded one. A module's `shift` is not the kernel's.
    fn live_code(&self, addresses: Range<u64>, shift: Option<u64>) -> Result<Code<'_>, Missing> {
        let live_shift = self.kernel_list().ok().and_then(KernelList::live_shift);
        let shift = shift.unwrap_or(live_shift.ok_or(Missing::NoKernelCode)?);
        let kcore = loaded(&self.kcore, || Kcore::open().map(Box::new))?;
        let bytes = kcore.read(addresses.start.wrapping_add(shift)..addresses.end.wrapping_add(shift));
        Ok(Code::plain(bytes.ok_or(Missing::NoKernelCode)?, Machine::of(&kcore.headers), addresses.start))
    }

    fn space(&self) -> Space {
        if matches!(self.origin, Origin::Kernel { .. } | Origin::Module { .. }) {
            Space::Kernel
        } else {
            Space::User
        }
    }

    fn table(&self, image: &Image) -> &SymbolTable {
        self.table.get_or_init(|| SymbolTable::new(image, self.space()))
    }

    /// The address by which the ELF file's tables know an offset.
    fn address(&self, image: &Image, offset: u64) -> Result<u64, Missing> {
        match &self.origin {
            Origin::Kernel { reference, .. } => {
                let shift = || kernel::shift(reference, |name| self.table(image).value_of(name));
                Ok(offset.wrapping_add(*loaded(&self.vmlinux_shift, shift)?))
            }
            Origin::Module { start, .. } => offset.checked_sub(*start).ok_or(Missing::NoSymbol),
            _ => image.address_of_offset(offset).ok_or(Missing::NoSymbol),
        }
    }

    fn elf_symbol(&self, offset: u64) -> Result<Symbol, Missing> {
        let image = self.image()?;
        let (table, address) = (self.table(image), self.address(image, offset)?);
        match self.stub(image, address).or_else(|| table.find(address)) {
            _ if table.is_damaged() => Err(Missing::Truncated),
            Some(symbol) => Ok(symbol.moved_back(address.wrapping_sub(offset))),
            None if table.is_complete => Err(Missing::NoSymbol),
            None => Err(Missing::Stripped),
        }
    }

    fn stub(&self, image: &Image, address: u64) -> Option<Symbol> {
        let extents = || if self.space() == Space::User { plt::extents(&image.elf) } else { Vec::new() };
        self.stub_extents.get_or_init(extents).iter().find(|extent| extent.contains(&address))?;
        Some(self.stubs.get_or_init(|| Stubs::new(&image.elf)).find(address)?.marked(UNLISTED))
    }

    fn kernel_list(&self) -> Result<&KernelList, Missing> {
        match &self.origin {
            Origin::Kernel { build_id, reference } => {
                let load = || KernelList::load(known(build_id), reference, &self.options).map(Box::new);
                loaded(&self.kernel_list, load).map(Box::as_ref)
            }
            Origin::Module { kernel, .. } => kernel.kernel_list(),
            _ => Err(Missing::NoSymbol),
        }
    }

    /// A source that the user named is the only one; otherwise vmlinux is preferred, since it knows sizes.
    fn kernel_symbol(&self, address: u64) -> Result<Symbol, Missing> {
        let listed = || Ok(self.kernel_list()?.find(address)?.marked(UNLISTED));
        if self.options.kallsyms.is_some() {
            listed()
        } else if self.options.vmlinux.is_some() {
            self.elf_symbol(address)
        } else if self.image().is_ok() {
            // Only the list knows the code that was loaded after boot.
            let in_module = || listed().ok().filter(|&symbol| self.module_of(symbol).is_some());
            self.elf_symbol(address).or_else(|missing| in_module().ok_or(missing))
        } else {
            let saved = self.saved_list().and_then(|list| list.find(address));
            saved.map_or_else(listed, |symbol| Ok(symbol.marked(SAVED)))
        }
    }

    fn listed_module_symbol(&self, address: u64) -> Option<Symbol> {
        let Origin::Module { path, build_id, start, .. } = &self.origin else { return None };
        let list = self.kernel_list().ok()?;
        let name =
            || Some(kernel::module_name(path)).filter(|name| !list.has_other_build(name, known(build_id)));
        Some(
            list.find_in_module(address, self.listed_as.get_or_init(name).as_ref()?, *start)?
                .marked(UNLISTED),
        )
    }

    fn debug_info(&self, offset: u64) -> Option<(&DebugInfo, u64)> {
        let load = || match self.origin {
            Origin::Kernel { .. } if self.options.kallsyms.is_some() => None,
            // A module's DWARF means nothing until it is relocated.
            Origin::Module { .. } => None,
            _ => DebugInfo::load(self.image().ok()?, self.options.demangle && self.space() == Space::User),
        };
        Some((self.debug_info.get_or_init(load).as_ref()?, self.address(self.image().ok()?, offset).ok()?))
    }
}
