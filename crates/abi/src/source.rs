//! What files, pipes and live rings all look like to the code that reads them.

use std::ops::Range;

use crate::sideband::BuildId;
use crate::{ByteOrder, EventSet, Records};

/// What must be known about a recording before its records make sense.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// The order of every integer in the records.
    pub order: ByteOrder,
    /// The recorded events.
    pub events: EventSet,
    /// The recorded machine's `uname -m`.
    pub arch: Option<String>,
    /// The recorded machine's ELF machine number: stated by the recording, or else implied by `arch`.
    pub elf_machine: Option<u16>,
    /// The `e_flags` of the recorded machine's ELF files, if the recording states them.
    pub elf_flags: Option<u32>,
    /// The recorded machine's name.
    pub hostname: Option<String>,
    /// The recorded kernel's `uname -r`.
    pub os_release: Option<String>,
    /// Build ids of files whose mappings carry none.
    pub build_ids: Vec<BuildId>,
    /// The BPF programs that are known beforehand. Records may tell of more.
    pub bpf: crate::bpf::Catalog,
    /// The formats of the tracepoints, in the form that perf stores.
    pub tracing_data: Option<Vec<u8>>,
    /// The times of the first and the last sample, if the recorder noted them.
    pub sample_times: Option<(u64, u64)>,
}

impl Description {
    /// Whether the recorded machine's addresses have 32 bits.
    pub fn is_32_bit(&self) -> bool {
        let arch = self.arch.as_deref().unwrap_or_default();
        ["i386", "i486", "i586", "i686", "armv", "riscv32"].iter().any(|prefix| arch.starts_with(prefix))
            || ["arm", "ppc", "s390", "mips"].contains(&arch)
    }
}

/// Whole records, in a buffer that is handed back to its source to be filled again.
#[derive(Clone, Debug, Default)]
pub struct Chunk {
    /// The buffer. It keeps its length between fills, so that it is not cleared each time.
    pub buffer: Vec<u8>,
    /// The part of the buffer that holds the records.
    pub filled: Range<usize>,
    /// The first record's offset in its file; for compressed data, that of the record which held it.
    pub offset: u64,
    /// Whether the records were compressed, and so have no offsets of their own.
    pub is_inflated: bool,
    /// The whole piece of trace that follows an AUXTRACE record, which is then alone in the chunk. A file
    /// gives it only when asked to.
    pub trace: Vec<u8>,
}

impl From<Vec<u8>> for Chunk {
    /// Records that come from no file.
    fn from(buffer: Vec<u8>) -> Self {
        Self { filled: 0..buffer.len(), buffer, ..Self::default() }
    }
}

impl Chunk {
    /// The offset in the file of the record at `position` in [`Self::bytes`].
    #[inline]
    pub fn offset_of(&self, position: usize) -> u64 {
        if self.is_inflated { self.offset } else { self.offset + position as u64 }
    }

    /// The bytes of the records.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.filled.clone()]
    }

    /// The records, each with its offset in [`Self::bytes`].
    #[inline]
    pub fn records(&self, order: ByteOrder) -> Records<'_> {
        Records::new(self.bytes(), order)
    }
}

/// The place and the reason at which a recording stops being readable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at offset {offset:#x}: {cause}")]
pub struct Damage {
    /// Bytes from the start of the file.
    pub offset: u64,
    /// What is wrong there.
    pub cause: String,
}

/// A stream of records.
///
/// Records need not be in time order. A FINISHED_ROUND record promises that nothing after it is older
/// than the newest record before the previous one.
pub trait Source: Send {
    /// What the records describe.
    fn description(&self) -> &Description;

    /// Refills `chunk` with the next records, waiting for them if need be. False at the end.
    ///
    /// Every whole record before the damage is delivered before it is reported.
    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage>;

    /// A second reader that yields the same chunks from the start, if the data can be read twice.
    fn reopen(&self) -> Option<Box<dyn Source>> {
        None
    }

    /// The share of the data that has been read, from 0 to 1, if its size is known.
    fn progress(&self) -> Option<f64> {
        None
    }
}
