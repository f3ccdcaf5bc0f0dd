//! Puts build ids into the MMAP2 records that lack them, so that nothing is left to scan at the end.

use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{Attr, ByteOrder, CpuMode, Record, RecordType, SampleId, Sideband};

/// A part of the kernel whose build id is wanted.
#[derive(Clone, Copy, Debug)]
pub enum Mapped<'a> {
    /// The running kernel.
    Kernel,
    /// A loaded module, by its name in `/proc/modules`.
    Module(&'a str),
}

/// Reads a build id. It is the caller's to supply, since this crate knows nothing of ELF.
pub type BuildIds = fn(Mapped<'_>) -> Option<Vec<u8>>;

/// Is shown each mapping of code as soon as it is read, while its process may still be there to ask.
/// The build id that it returns is put into a user mapping that has none.
pub type MappingWatcher = Box<dyn FnMut(&Mmap<'_>) -> Option<Vec<u8>> + Send>;

/// The longest id that an MMAP2 record has room for.
const LONGEST_ID: usize = 20;

/// Shows a mapping to the watcher. Returns the record with a build id in place of its inode, if it gets one.
pub(crate) fn stamp(
    watcher: &mut MappingWatcher,
    record: &Record<'_>,
    trailer: &SampleId,
    attr: &Attr,
) -> Option<Vec<u8>> {
    debug_assert_eq!(record.kind, RecordType::MMAP2);
    let Ok(Some(Sideband::Mmap(mmap @ Mmap { is_code: true, .. }))) = Sideband::parse(record) else {
        return None;
    };
    let needs_id = mmap.mode == CpuMode::User && matches!(mmap.identity, FileIdentity::Inode { .. });
    let id = watcher(&mmap).filter(|id| needs_id && id.len() <= LONGEST_ID)?;
    let mut out = Vec::new();
    let identity = FileIdentity::BuildId(&id);
    let fits = Sideband::Mmap(Mmap { identity, ..mmap }).write(trailer, attr, ByteOrder::NATIVE, &mut out);
    (fits && out.len() == record.bytes.len()).then_some(out)
}
