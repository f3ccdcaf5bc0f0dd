//! Puts build ids into the MMAP2 records that lack them, so that nothing is left to scan at the end.

use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{Attr, ByteOrder, Record, RecordType, SampleId, Sideband};
use foldhash::HashMap;

/// Something whose build id is wanted.
#[derive(Clone, Copy, Debug)]
pub enum Mapped<'a> {
    /// The running kernel.
    Kernel,
    /// A loaded module, by its name in `/proc/modules`.
    Module(&'a str),
    /// The vDSO of processes like the recorder.
    Vdso,
    /// A file. Whatever has another inode number is not the one.
    File {
        /// A process that mapped it.
        pid: i32,
        /// Its path, as that process saw it.
        path: &'a [u8],
        /// Its inode number.
        inode: u64,
    },
}

/// Reads a build id. It is the caller's to supply, since this crate knows nothing of ELF.
pub type BuildIds = fn(Mapped<'_>) -> Option<Vec<u8>>;

/// The longest id that an MMAP2 record has room for.
const LONGEST_ID: usize = 20;

/// A device's major and minor numbers, an inode and its generation.
type FileKey = (u32, u32, u64, u64);

/// Remembers each file's id, so that it is read once.
pub(crate) struct Stamper {
    read: BuildIds,
    known: HashMap<FileKey, Option<Vec<u8>>>,
}

impl Stamper {
    pub fn new(read: BuildIds) -> Self {
        Self { read, known: HashMap::default() }
    }

    /// The record with a build id in place of its inode, if it is a mapping of code that needs and has one.
    pub fn stamp(&mut self, record: &Record<'_>, trailer: &SampleId, attr: &Attr) -> Option<Vec<u8>> {
        debug_assert_eq!(record.kind, RecordType::MMAP2);
        let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(record) else { return None };
        let FileIdentity::Inode { major, minor, inode, generation } = mmap.identity else { return None };
        // A 32-bit process under a 64-bit recorder has another vDSO, and only low addresses.
        let is_own_vdso =
            mmap.path == b"[vdso]" && cfg!(target_pointer_width = "64") && mmap.start >> 32 != 0;
        let mapped = match inode {
            0 if is_own_vdso => Mapped::Vdso,
            1.. if mmap.is_code => Mapped::File { pid: mmap.pid, path: mmap.path, inode },
            _ => return None,
        };
        let id = self.known.entry((major, minor, inode, generation)).or_insert_with(|| (self.read)(mapped));
        let identity = FileIdentity::BuildId(id.as_deref().filter(|id| id.len() <= LONGEST_ID)?);
        let mut out = Vec::new();
        let fits =
            Sideband::Mmap(Mmap { identity, ..mmap }).write(trailer, attr, ByteOrder::NATIVE, &mut out);
        (fits && out.len() == record.bytes.len()).then_some(out)
    }
}
