//! Appends records to one file or pipe, compressing them if asked.

use std::fs::File;
use std::io::{self, Write};

use ferf_abi::{ByteOrder, Record, RecordType, Records};
use zstd::bulk::Compressor;

/// The most that goes into one zstd frame.
const FRAME_INPUT: usize = 256 << 10;
/// The room that perf is told to keep for the contents of one compressed record.
pub const INFLATED_ROOM: u32 = 4 * FRAME_INPUT as u32;
/// A write this small, such as a lone FINISHED_ROUND, would only grow.
const LEAST_WORTH_COMPRESSING: usize = 128;
const SKIPPABLE_FRAME_MAGIC: u32 = 0x184d_2a50;

/// A file that takes records: one of a directory's `data.N` files.
pub struct DataFile {
    pub(super) file: File,
    order: ByteOrder,
    compressor: Option<Compressor<'static>>,
    frame: Vec<u8>,
    packed: Vec<u8>,
    pub(super) received: u64,
    pub(super) written: u64,
    /// After a failed write the file may end inside a record, so nothing more may follow.
    pub(super) has_failed: bool,
}

impl DataFile {
    pub(super) fn new(file: File, order: ByteOrder, level: Option<i32>) -> io::Result<Self> {
        let compressor = level.map(Compressor::new).transpose()?;
        Ok(Self {
            file,
            order,
            compressor,
            frame: Vec::new(),
            packed: Vec::new(),
            received: 0,
            written: 0,
            has_failed: false,
        })
    }

    /// Appends whole records. They have reached the kernel when this returns.
    pub fn write(&mut self, records: &[u8]) -> io::Result<()> {
        if self.compressor.is_none() || records.len() < LEAST_WORTH_COMPRESSING {
            return self.write_plain(records);
        }
        self.pack(records)?;
        let packed = std::mem::take(&mut self.packed);
        let written = self.append(&packed, records.len());
        self.packed = packed;
        written
    }

    /// Appends bytes that are never compressed.
    pub(super) fn write_plain(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.append(bytes, bytes.len())
    }

    fn append(&mut self, bytes: &[u8], received: usize) -> io::Result<()> {
        if self.has_failed {
            return Err(io::Error::other("an earlier write to the recording failed"));
        }
        self.file.write_all(bytes).inspect_err(|_| self.has_failed = true)?;
        self.received += received as u64;
        self.written += bytes.len() as u64;
        Ok(())
    }

    /// Frames are closed and hold whole records, so that all before a cut can be read.
    fn pack(&mut self, mut records: &[u8]) -> io::Result<()> {
        self.packed.clear();
        while let (Some(compressor), false) = (&mut self.compressor, records.is_empty()) {
            let mut piece = records;
            if records.len() > FRAME_INPUT {
                let last = Records::new(&records[..FRAME_INPUT], self.order).last();
                piece = &records[..last.map_or(FRAME_INPUT, |(offset, record)| offset + record.bytes.len())];
            }
            records = &records[piece.len()..];
            self.frame.clear();
            self.frame.reserve(zstd::zstd_safe::compress_bound(piece.len()));
            compressor.compress_to_buffer(piece, &mut self.frame)?;
            align(&mut self.frame);
            for part in self.frame.chunks(Record::MAX_SIZE - Record::HEADER_SIZE) {
                let fits = Record::write(&mut self.packed, self.order, RecordType::COMPRESSED, 0, |w| {
                    w.bytes(part);
                });
                debug_assert!(fits);
            }
        }
        Ok(())
    }
}

/// A COMPRESSED record has no length of its own to tell padding by, so the padding is a frame that zstd skips.
fn align(frame: &mut Vec<u8>) {
    let padding = frame.len().next_multiple_of(8) - frame.len();
    if padding != 0 {
        let header = [SKIPPABLE_FRAME_MAGIC, padding as u32].map(u32::to_le_bytes);
        frame.splice(..0, header.into_iter().flatten().chain(std::iter::repeat_n(0, padding)));
    }
}
