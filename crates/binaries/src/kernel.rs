//! Where the symbols of the recorded kernel and its modules come from.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::elf::Elf;
use crate::image::has_symtab;
use crate::kallsyms::Kallsyms;
use crate::mapping::open_regular;
use crate::search::{self, checked, hex};
use crate::{Missing, SearchOptions, Symbol, host};

/// What recordings and the cache call the kernel.
pub(crate) const KERNEL_NAME: &str = "[kernel.kallsyms]";
/// A module's first function is nearer than this to the start of its code.
const MODULE_PADDING: u64 = 4096;

/// A symbol and the address at which it was recorded.
pub(crate) type Reference = Option<(String, u64)>;

/// What must be added to a recorded address to get one in a symbol table, in which `address_of` finds names.
pub(crate) fn shift(
    reference: &Reference,
    address_of: impl FnOnce(&str) -> Option<u64>,
) -> Result<u64, Missing> {
    match reference {
        // A recorder that may not see kernel addresses writes zero.
        None | Some((_, 0)) => Ok(0),
        Some((name, recorded)) => Ok(address_of(name).ok_or(Missing::OtherKernel)?.wrapping_sub(*recorded)),
    }
}

/// The kernel's ELF file: the one that the user named, or the recorded build in one of the usual places.
pub(crate) fn find_vmlinux(build_id: Option<&[u8]>, options: &SearchOptions) -> Result<Elf, Missing> {
    if let Some(path) = &options.vmlinux {
        return checked(Elf::open(&options.rooted(path)).or_else(|_| Elf::open(path))?, build_id);
    }
    let mut paths = Vec::new();
    if let Some(id) = build_id {
        paths.extend(options.cached(id, "elf"));
        paths.extend([options.packaged(id), "vmlinux".into(), options.rooted("/boot/vmlinux")]);
    }
    if let Some(release) = &options.recorded_release {
        let places = [
            format!("/boot/vmlinux-{release}"),
            format!("/usr/lib/debug/boot/vmlinux-{release}"),
            format!("/lib/modules/{release}/build/vmlinux"),
            format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("/usr/lib/debug/boot/vmlinux-{release}.debug"),
        ];
        paths.extend(places.map(|path| options.rooted(path)));
    }
    let mut builds = paths.iter().filter_map(|path| checked(Elf::open(path).ok()?, build_id).ok());
    builds.find(has_symtab).ok_or(Missing::FileNotFound)
}

/// A symbol list, placed where the recorded kernel was.
pub(crate) struct KernelList {
    pub list: Kallsyms,
    shift: u64,
    is_live: bool,
}

impl KernelList {
    pub(crate) fn load(
        build_id: Option<&[u8]>,
        reference: &Reference,
        options: &SearchOptions,
    ) -> Result<Self, Missing> {
        let place = |file: File, is_live| {
            let list = Kallsyms::new(file, is_live)?;
            Ok(Self { shift: shift(reference, |name| list.address_of(name))?, list, is_live })
        };
        if let Some(path) = &options.kallsyms {
            return place(File::open(path).map_err(|_| Missing::UnreadableKallsyms)?, false);
        }
        let live = match host::runs_kernel(build_id, options).then(|| File::open("/proc/kallsyms")) {
            Some(Ok(file)) => place(file, true),
            Some(Err(_)) => Err(Missing::KernelAddressesHidden),
            None => Err(Missing::OtherKernel),
        };
        live.or_else(|missing| {
            let copies = build_id.map(|id| cached_lists(id, options)).unwrap_or_default();
            copies.iter().find_map(|path| place(open_regular(path).ok()?, false).ok()).ok_or(missing)
        })
    }

    /// The symbol at a recorded address.
    pub(crate) fn find(&self, address: u64) -> Result<Symbol, Missing> {
        let symbol = self.list.find(address.wrapping_add(self.shift))?;
        // A list from another boot has its modules at unrelated addresses.
        if self.shift != 0 && self.list.module_of(symbol.index).is_some() {
            return Err(Missing::NoSymbol);
        }
        Ok(symbol.moved_back(self.shift))
    }

    /// The symbol at a recorded address, if the list has that module at the recorded `start`.
    pub(crate) fn find_in_module(&self, address: u64, name: &str, start: u64) -> Option<Symbol> {
        let symbol = self.list.find(address).ok()?;
        let (owner, code_start) = self.list.module_of(symbol.index)?;
        (owner == name && code_start.wrapping_sub(start) < MODULE_PADDING).then_some(symbol)
    }

    /// What takes a recorded address to one in the running kernel, if this is its list.
    pub(crate) fn live_shift(&self) -> Option<u64> {
        self.is_live.then_some(self.shift)
    }

    /// Whether this is the running kernel's list, and that has another build of the module loaded.
    pub(crate) fn has_other_build(&self, name: &str, build_id: Option<&[u8]>) -> bool {
        let ids = build_id
            .filter(|_| self.is_live)
            .and_then(|recorded| Some((recorded, host::module_build_id(name)?)));
        ids.is_some_and(|(recorded, loaded)| !search::is_same_build(recorded, &loaded))
    }
}

/// The text of the recorded kernel's list. The running kernel's own is best, since its modules are up to date.
pub(crate) fn list_text(build_id: &[u8], options: &SearchOptions) -> Option<Vec<u8>> {
    let live = host::runs_kernel(Some(build_id), options).then(|| "/proc/kallsyms".into());
    let mut lists = live.into_iter().chain(cached_lists(build_id, options));
    let has_addresses =
        |path: &PathBuf| open_regular(path).is_ok_and(|file| Kallsyms::new(file, true).is_ok());
    std::fs::read(lists.find(has_addresses)?).ok()
}

pub(crate) fn cached_lists(build_id: &[u8], options: &SearchOptions) -> Vec<PathBuf> {
    let entry = options.cache_root().map(|root| root.join(KERNEL_NAME).join(hex(build_id)));
    let by_name = entry.into_iter().flat_map(|entry| [entry.join("kallsyms"), entry]);
    by_name.chain(options.cached(build_id, "kallsyms")).collect()
}

/// A module's name as the kernel gives it, from `/lib/.../snd-pcm.ko.xz` or `[snd_pcm]`.
pub fn module_name(path: &Path) -> String {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    file.split(".ko").next().unwrap_or_default().trim_matches(['[', ']']).replace('-', "_")
}
