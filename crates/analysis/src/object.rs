//! The things that addresses are mapped to, each known once however many processes map it.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferf_abi::sideband::{BuildId, FileIdentity, HUGE_PAGE, Ksymbol, Mmap};
use ferf_abi::{Description, printable};
use ferf_binaries::{Binary, Code, GeneratedFunction, Inode, Missing, Origin, SearchOptions, Symbol};
use ferf_unwind::CallFrameInfo;
use foldhash::HashMap;

use crate::bpf::BpfFunctions;

const KERNEL: &str = "[kernel.kallsyms]";
const PROT_EXEC: u32 = 4;

/// Why a frame has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unnamed {
    /// The recording maps nothing at its address.
    Unmapped,
    /// Its address is in memory that holds no code.
    NotCode,

    /// Its binary gives none.
    Binary(Missing),
}

impl Unnamed {
    /// What went wrong, as a clause in lower case.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Unmapped => "the recording maps nothing at the address",
            Self::NotCode => "the address is in memory that holds no code",

            Self::Binary(missing) => missing.reason(),
        }
    }

    /// What to do about it, as a clause in lower case.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Unmapped => {
                "record as root to name kernel addresses, and with a larger -m if records were lost"
            }
            Self::NotCode => "record with `ferf record -g`",
            Self::Binary(missing) => missing.remedy(),
        }
    }
}

enum Content {
    /// A binary whose offsets are those of its file, with the rules to unwind it.
    File(Arc<Binary>, CallFrameInfo),
    /// The kernel, a module or generated code, whose offsets are addresses.
    Loaded(Arc<Binary>),
    /// One function that the kernel announced, such as a trampoline.
    Announced(Symbol),
    /// A function that a runtime has described, whose offsets are the addresses that it first had.
    Compiled(Arc<Binary>, CallFrameInfo),
    /// Generated code that has no name for this reason, unless a perf map on the disk gives one.
    Nameless(Missing, Option<Arc<Binary>>),
    /// Anonymous memory with no code in it.
    Data,
}

/// A program, library, kernel or other range of memory.
pub struct Object {
    pub(crate) id: u32,
    full_name: String,
    short_name: String,
    content: Content,
    /// For the kernel, until its symbols are asked for, the end of its code; and otherwise zero.
    unread_until: AtomicU64,
}

impl std::fmt::Debug for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.full_name)
    }
}

impl Object {
    /// Tells the object from the others in its recording.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The function or variable at an offset.
    pub fn symbol(&self, offset: u64) -> Result<Symbol, Unnamed> {
        match &self.content {
            Content::File(binary, _) | Content::Compiled(binary, _) | Content::Loaded(binary) => {
                binary.symbol(offset).map_err(Unnamed::Binary)
            }
            Content::Nameless(why, map) => match map.as_ref().map(|map| map.symbol(offset)) {
                None | Some(Err(Missing::NoPerfMap)) => Err(Unnamed::Binary(*why)),
                Some(found) => found.map_err(Unnamed::Binary),
            },
            Content::Announced(symbol) => Ok(*symbol),
            Content::Data => Err(Unnamed::NotCode),
        }
    }

    /// The machine code at a range of offsets.
    pub fn code(&self, offsets: Range<u64>) -> Result<Code<'_>, Unnamed> {
        self.binary().ok_or(Unnamed::NotCode)?.code(offsets).map_err(Unnamed::Binary)
    }

    /// The printable name of one of the object's symbols.
    pub fn symbol_name(&self, symbol: Symbol) -> Arc<str> {
        match self.binary() {
            Some(binary) => printable(binary.name(symbol).as_bytes()).into(),
            None => self.short_name.as_str().into(),
        }
    }

    /// Whether offsets in the object are offsets in a file, and not addresses.
    #[inline]
    pub fn is_file(&self) -> bool {
        matches!(self.content, Content::File(..))
    }

    pub(crate) fn is_elf_file(&self) -> bool {
        matches!(&self.content, Content::File(binary, _) if binary.image().is_ok())
    }

    pub(crate) fn binary(&self) -> Option<&Arc<Binary>> {
        match &self.content {
            Content::File(binary, _) | Content::Compiled(binary, _) | Content::Loaded(binary) => Some(binary),
            Content::Nameless(_, map) => map.as_ref(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn call_frame_info(&self) -> Option<&CallFrameInfo> {
        match &self.content {
            Content::File(_, info) | Content::Compiled(_, info) => Some(info),
            _ => None,
        }
    }

    /// Whether `mmap` is the process moving the part of this object that is at `text` onto huge pages.
    ///
    /// No record tells of an unmapping, so generated code may lie where a library was. A program is never
    /// unloaded, and nothing but text goes on executable pages of hugetlbfs.
    pub(crate) fn is_remapped_by(&self, mmap: &Mmap<'_>, text: &Range<u64>) -> bool {
        let rounded = text.start - text.start % HUGE_PAGE..text.end.saturating_add(HUGE_PAGE - 1);
        self.is_file()
            && mmap.is_anonymous()
            && (mmap.start | mmap.len).is_multiple_of(HUGE_PAGE)
            && rounded.contains(&mmap.start)
            && mmap.len <= rounded.end - mmap.start
            && (mmap.path.starts_with(b"/anon_hugepage") || !self.short_name.contains(".so"))
    }

    /// Starts to read the kernel's symbols, which a running kernel takes longer to list than most analyses take.
    pub(crate) fn prefetch(self: &Arc<Self>) {
        if let Some(last) = self.unread_until.swap(0, Ordering::Relaxed).checked_sub(1) {
            let kernel = self.clone();
            drop(std::thread::Builder::new().spawn(move || kernel.symbol(last)));
        }
    }

    pub(crate) fn link_address(&self, offset: u64) -> Option<u64> {
        self.binary().filter(|_| self.is_file())?.image().ok()?.address_of_offset(offset)
    }

    /// The kernel's symbols include those of modules that the recording does not map.
    pub(crate) fn names(&self, symbol: Option<Symbol>) -> [Cow<'_, str>; 2] {
        let kernel = self.binary().filter(|_| self.full_name == KERNEL);
        match kernel.zip(symbol).and_then(|(kernel, symbol)| kernel.module_of(symbol)) {
            Some(module) => [(); 2].map(|()| format!("[{}]", printable(module.as_bytes())).into()),
            None => [&self.full_name, &self.short_name].map(Cow::from),
        }
    }
}

/// What the generated functions of one process have in common.
pub(crate) struct Home {
    pid: i32,
    search: Arc<SearchOptions>,
}

impl Home {
    /// `id` is from [`Objects::next_id`].
    pub fn function(&self, id: u32, function: Arc<GeneratedFunction>) -> Arc<Object> {
        let binary = Arc::new(Binary::new(Origin::Generated(function), self.search.clone()));
        let ([full_name, short_name], info) = (generated_names(self.pid), CallFrameInfo::new(binary.clone()));
        let content = Content::Compiled(binary, info);
        Arc::new(Object { id, full_name, short_name, content, unread_until: AtomicU64::new(0) })
    }
}

/// The full and the short name that perf gives a process's generated code.
fn generated_names(pid: i32) -> [String; 2] {
    [format!("/tmp/perf-{pid}.map"), format!("[JIT] tid {pid}")]
}

#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    path: Vec<u8>,
    build_id: Option<Vec<u8>>,
    inode: Option<Inode>,
}

/// Makes the objects of one recording.
pub(crate) struct Objects {
    search: Arc<SearchOptions>,
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
    known: HashMap<FileKey, Arc<Object>>,
    kernel: Option<Arc<Binary>>,
    pub bpf: BpfFunctions,
    /// Whether the mappings have yet to show which kernel the recording is of.
    seeks_kernel: bool,
    is_32_bit_machine: bool,
    count: u32,
}

impl Objects {
    pub fn new(description: &Description, search: &SearchOptions) -> Self {
        let search = SearchOptions {
            recorded_release: description.os_release.clone(),
            recorded_hostname: description.hostname.clone(),
            is_anonymous: description.hostname.is_none(),
            ..search.clone()
        };
        Self {
            search: Arc::new(search),
            build_ids: description
                .build_ids
                .iter()
                .map(|entry| (entry.path.clone(), entry.id.clone()))
                .collect(),
            known: HashMap::default(),
            kernel: None,
            bpf: BpfFunctions::new(description),
            seeks_kernel: description.os_release.is_none(),
            is_32_bit_machine: description.is_32_bit(),
            count: 0,
        }
    }

    pub fn note_build_id(&mut self, entry: BuildId) {
        self.build_ids.insert(entry.path, entry.id);
    }

    pub fn for_user_mapping(&mut self, mmap: &Mmap<'_>) -> Arc<Object> {
        let is_executable = mmap.prot & PROT_EXEC != 0;
        if mmap.is_anonymous() && is_executable {
            let [path, short_name] = generated_names(mmap.pid);
            return self.find_or_add(
                FileKey { inode: None, ..self.key(path.as_bytes(), mmap.identity) },
                |this, key| {
                    let binary =
                        this.binary(Origin::PerfMap { pid: mmap.pid as u32, kept_as: key.build_id.clone() });
                    (path, short_name, Content::Loaded(binary))
                },
            );
        }
        if self.seeks_kernel
            && self.key(mmap.path, mmap.identity).inode.is_some_and(|inode| inode.is_at(&path_of(mmap.path)))
        {
            self.settle_kernel(true);
        }
        let is_vdso = mmap.path == b"[vdso]";
        let is_32_bit = self.is_32_bit_machine || mmap.start <= u32::MAX.into();
        let path: &[u8] =
            if is_vdso && is_32_bit && !self.is_32_bit_machine { b"[vdso32]" } else { mmap.path };
        self.find_or_add(self.key(path, mmap.identity), |this, key| {
            let build_id = key.build_id.clone();
            let origin = if is_vdso {
                Some(Origin::Vdso { build_id, is_32_bit })
            } else {
                let is_file = !mmap.is_anonymous() && !path.starts_with(b"[");
                is_file.then(|| Origin::File { path: path_of(path), build_id, inode: key.inode })
            };
            let binary = origin.map(|origin| this.binary(origin));
            let content = binary
                .map_or(Content::Data, |binary| Content::File(binary.clone(), CallFrameInfo::new(binary)));
            let name = if is_vdso { "[vdso]".into() } else { printable(path) };
            (name.to_string(), file_name(&name).to_owned(), content)
        })
    }

    pub fn for_nameless_code(&mut self, pid: i32, why: Missing, tries_map: bool) -> Arc<Object> {
        let map = tries_map.then(|| self.binary(Origin::PerfMap { pid: pid as u32, kept_as: None }));
        let [full_name, short_name] = generated_names(pid);
        self.add(full_name, short_name, Content::Nameless(why, map))
    }

    pub fn home(&self, pid: i32) -> Arc<Home> {
        Arc::new(Home { pid, search: self.search.clone() })
    }

    pub fn read_jit_dump(&self, mmap: &Mmap<'_>) -> Result<Vec<u8>, Missing> {
        let inode = self.key(mmap.path, mmap.identity).inode;
        ferf_binaries::read_jit_dump(mmap.pid as u32, &path_of(mmap.path), inode, &self.search)
    }

    /// Whether the recording is being made.
    pub fn is_live(&self) -> bool {
        self.search.held.is_some()
    }

    pub fn demangles(&self) -> bool {
        self.search.demangle
    }

    pub fn next_id(&mut self) -> u32 {
        self.count += 1;
        self.count - 1
    }

    pub fn for_kernel_mapping(&mut self, mmap: &Mmap<'_>) -> Arc<Object> {
        if let Some(reference) = mmap.path.strip_prefix(KERNEL.as_bytes()) {
            let reference = (!reference.is_empty() && mmap.pgoff != 0)
                .then(|| (printable(reference).into_owned(), mmap.pgoff));
            let build_id = self.key(KERNEL.as_bytes(), mmap.identity).build_id;
            let code = mmap.start..mmap.start.saturating_add(mmap.len);
            if self.seeks_kernel
                && let Some(is_running) = ferf_binaries::is_running_kernel(build_id.as_deref(), code)
            {
                self.settle_kernel(is_running);
            }
            let binary = self.binary(Origin::Kernel { build_id, reference });
            self.kernel = Some(binary.clone());
            let object = self.add(KERNEL.into(), KERNEL.into(), Content::Loaded(binary));
            object.unread_until.store(mmap.start.saturating_add(mmap.len), Ordering::Relaxed);
            return object;
        }
        let unmapped_kernel = || self.binary(Origin::Kernel { build_id: None, reference: None });
        let kernel = self.kernel.clone().unwrap_or_else(unmapped_kernel);
        self.kernel = Some(kernel.clone());
        if !matches!(mmap.path.first(), Some(b'/' | b'[')) {
            // Further parts of the kernel itself, such as the entry trampoline.
            return self.add(KERNEL.into(), KERNEL.into(), Content::Loaded(kernel));
        }
        let build_id = self.key(mmap.path, mmap.identity).build_id;
        let binary =
            self.binary(Origin::Module { path: path_of(mmap.path), build_id, start: mmap.start, kernel });
        let path = printable(mmap.path);
        self.add(path.to_string(), short_module_name(&path), Content::Loaded(binary))
    }

    pub fn for_kernel_symbol(&mut self, announced: &Ksymbol<'_>) -> Arc<Object> {
        let symbol = Symbol {
            index: 0,
            start: announced.addr,
            end: announced.addr.saturating_add(announced.len.into()),
        };
        let name = printable(announced.name).into_owned();
        let binary =
            self.bpf.announce(announced).map(|function| self.binary(Origin::Generated(function.into())));
        self.add(name.clone(), name, binary.map_or(Content::Announced(symbol), Content::Loaded))
    }

    fn settle_kernel(&mut self, is_running: bool) {
        self.seeks_kernel = false;
        if is_running {
            self.search = Arc::new(self.search.of_running_kernel());
        }
    }

    fn key(&self, path: &[u8], identity: FileIdentity<'_>) -> FileKey {
        let build_id = match identity {
            FileIdentity::BuildId(id) if id.iter().any(|&byte| byte != 0) => Some(id.to_vec()),
            _ => self.build_ids.get(path).cloned(),
        };
        let inode = match identity {
            FileIdentity::Inode { major, minor, inode, generation } if inode != 0 && build_id.is_none() => {
                Some(Inode { major, minor, number: inode, generation })
            }
            _ => None,
        };
        FileKey { path: path.to_vec(), build_id, inode }
    }

    fn binary(&self, origin: Origin) -> Arc<Binary> {
        Arc::new(Binary::new(origin, self.search.clone()))
    }

    fn find_or_add(
        &mut self,
        key: FileKey,
        describe: impl FnOnce(&Self, &FileKey) -> (String, String, Content),
    ) -> Arc<Object> {
        if let Some(object) = self.known.get(&key) {
            return object.clone();
        }
        let (full_name, short_name, content) = describe(self, &key);
        let object = self.add(full_name, short_name, content);
        self.known.insert(key, object.clone());
        object
    }

    fn add(&mut self, full_name: String, short_name: String, content: Content) -> Arc<Object> {
        Arc::new(Object {
            id: self.next_id(),
            full_name,
            short_name,
            content,
            unread_until: AtomicU64::new(0),
        })
    }
}

/// The machine that a recording was made on.
pub(crate) fn machine_of(description: &Description) -> ferf_binaries::Machine {
    ferf_binaries::Machine {
        elf_machine: description.elf_machine.unwrap_or(0),
        is_64: !description.is_32_bit(),
        is_big_endian: description.order == ferf_abi::ByteOrder::Big,
    }
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `[snd_hda]` for `/lib/modules/…/snd-hda.ko.xz`.
fn short_module_name(path: &str) -> String {
    if path.contains(".ko") {
        format!("[{}]", ferf_binaries::module_name(path.as_ref()))
    } else {
        file_name(path).to_owned()
    }
}
