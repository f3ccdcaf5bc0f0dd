//! The running kernel's code, read from `/proc/kcore`.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::Missing;
use crate::elf::Elf;

/// The most that is read at once: more than any kernel's text.
const READ_LIMIT: u64 = 256 << 20;

/// An ELF core file that is too large to map.
pub(crate) struct Kcore {
    file: File,
    pub headers: Elf,
}

impl Kcore {
    pub(crate) fn open() -> Result<Self, Missing> {
        let file = File::open("/proc/kcore").map_err(|_| Missing::NoKernelCode)?;
        // Memory follows the headers' last page, and is not read until it is asked for.
        let headers = (1..=16).find_map(|pages| {
            let mut bytes = vec![0; pages * 4096];
            file.read_exact_at(&mut bytes, 0).ok()?;
            Elf::from_bytes(bytes).ok()
        });
        Ok(Self { file, headers: headers.ok_or(Missing::NoKernelCode)? })
    }

    /// The bytes at `addresses`: fewer where their segment ends.
    pub(crate) fn read(&self, addresses: Range<u64>) -> Option<Vec<u8>> {
        self.headers.loads().find_map(|segment| {
            let delta = addresses.start.checked_sub(segment.address).filter(|&at| at < segment.file_size)?;
            let len = addresses.end.saturating_sub(addresses.start).min(segment.file_size - delta);
            let mut bytes = vec![0; len.min(READ_LIMIT) as usize];
            self.file.read_exact_at(&mut bytes, segment.offset.checked_add(delta)?).ok()?;
            Some(bytes)
        })
    }
}
