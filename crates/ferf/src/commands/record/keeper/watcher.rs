//! Looks at each mapping while its process may still be there, and says what identifies it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use ferf_abi::CpuMode;
use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_binaries::{Binary, HeldFiles, Inode, LiveMapping, Origin};

pub struct Watcher {
    held: Arc<HeldFiles>,
    vdso: Option<Vec<u8>>,
}

impl Watcher {
    pub fn new(held: Arc<HeldFiles>) -> Self {
        Self { held, vdso: None }
    }

    /// The id that the recording should give a mapping of code.
    pub fn see(&mut self, mmap: &Mmap<'_>) -> Option<Vec<u8>> {
        match mmap.path {
            _ if mmap.mode != CpuMode::User || mmap.is_anonymous() => None,
            // A 32-bit process under a 64-bit recorder has another vDSO, and only low addresses.
            b"[vdso]" if cfg!(target_pointer_width = "64") && mmap.start >> 32 != 0 => {
                self.vdso = self.vdso.take().or_else(own_vdso);
                self.vdso.clone()
            }
            [b'/', ..] => self.held.hold(&live_mapping(mmap)?),
            _ => None,
        }
    }
}

/// `None` if the record does not identify its file.
pub fn live_mapping<'a>(mmap: &Mmap<'a>) -> Option<LiveMapping<'a>> {
    let (build_id, inode) = match mmap.identity {
        FileIdentity::BuildId(id) => (Some(id), None),
        FileIdentity::Inode { major, minor, inode: number, generation } => {
            (None, Some(Inode { major, minor, number, generation }))
        }
        FileIdentity::None => return None,
    };
    let (addresses, path) = (mmap.start..mmap.start + mmap.len, OsStr::from_bytes(mmap.path).as_ref());
    Some(LiveMapping { pid: mmap.pid, addresses, path, build_id, inode })
}

fn own_vdso() -> Option<Vec<u8>> {
    let vdso = Binary::new(Origin::Vdso { build_id: None, is_32_bit: false }, Arc::default());
    vdso.image().ok()?.build_id().map(<[u8]>::to_vec)
}
