//! Reads the build ids that the kernel does not put in its own records.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use ferf_binaries::{Binary, Origin, kernel_build_id, module_build_id, read_build_id};
use ferf_capture::Mapped;

pub fn read(mapped: Mapped<'_>) -> Option<Vec<u8>> {
    match mapped {
        Mapped::Kernel => kernel_build_id(),
        Mapped::Module(name) => module_build_id(name),
        Mapped::Vdso => {
            let vdso = Binary::new(Origin::Vdso { build_id: None, is_32_bit: false }, Arc::default());
            vdso.image().ok()?.build_id().map(<[u8]>::to_vec)
        }
        Mapped::File { pid, path, inode } => {
            // The process may see other files than we do, or be gone.
            let in_its_root = [format!("/proc/{pid}/root").as_bytes(), path].concat();
            let mut paths = [&in_its_root[..], path].map(OsStr::from_bytes).into_iter();
            paths
                .find(|path| fs::metadata(path).is_ok_and(|file| file.ino() == inode))
                .and_then(read_build_id)
        }
    }
}
