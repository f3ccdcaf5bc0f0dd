//! Cuts a stream of bytes into runs of whole records.

use std::io;

use ferf_abi::{ByteOrder, Malformed, Record, RecordType, Records};

/// Small enough that a chunk is still in the L2 cache when its records are read.
pub const CHUNK_SIZE: usize = 256 << 10;

/// Why no more records can be cut.
#[derive(Debug, thiserror::Error)]
pub enum FramingError {
    #[error("a record's size is less than its own header")]
    RecordSize,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone)]
pub struct Framer {
    order: ByteOrder,
    read_size: usize,
    /// A bit for each type from 64 up that makes a run by itself, because its reader must act on it.
    solitary: u64,
    /// Bytes that were read beyond the last run; those before `taken` have since been delivered.
    carry: Vec<u8>,
    taken: usize,
}

impl Framer {
    /// `carry` is what has already been read of the stream.
    pub fn new(order: ByteOrder, read_size: usize, solitary: &[RecordType], carry: Vec<u8>) -> Self {
        let solitary = solitary.iter().fold(0, |bits, kind| bits | 1 << (kind.0 - 64));
        Self { order, read_size, solitary, carry, taken: 0 }
    }

    /// What has been read and not delivered.
    pub fn held(&self) -> &[u8] {
        &self.carry[self.taken..]
    }

    /// Drops up to `count` held bytes, and returns how many it lacked.
    pub fn discard(&mut self, count: u64) -> u64 {
        let dropped = count.min(self.held().len() as u64);
        self.taken += dropped as usize;
        count - dropped
    }

    /// Puts the next run at the start of `buffer` and returns its length: 0 if `read` runs dry first.
    pub fn next_run(
        &mut self,
        buffer: &mut Vec<u8>,
        mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> Result<usize, FramingError> {
        if buffer.len() < CHUNK_SIZE {
            *buffer = vec![0; CHUNK_SIZE];
        }
        let held = self.held();
        let run = self.run_length(&held[..held.len().min(CHUNK_SIZE)])?;
        if run != 0 {
            buffer[..run].copy_from_slice(&held[..run]);
            self.taken += run;
            return Ok(run);
        }
        let mut filled = held.len();
        buffer[..filled].copy_from_slice(held);
        loop {
            let count = read(&mut buffer[filled..CHUNK_SIZE.min(filled + self.read_size)])?;
            filled += count;
            let run = self.run_length(&buffer[..filled])?;
            if run != 0 || count == 0 {
                self.carry.clear();
                self.carry.extend_from_slice(&buffer[run..filled]);
                self.taken = 0;
                return Ok(run);
            }
        }
    }

    fn run_length(&self, bytes: &[u8]) -> Result<usize, FramingError> {
        if let Err(Malformed::RecordSize) = Record::parse(bytes, self.order) {
            return Err(FramingError::RecordSize);
        }
        // With a constant order, the loop has no byte swapping to choose.
        Ok(match self.order {
            ByteOrder::Little => self.walk(Records::new(bytes, ByteOrder::Little)),
            ByteOrder::Big => self.walk(Records::new(bytes, ByteOrder::Big)),
        })
    }

    #[inline(always)]
    fn walk(&self, mut records: Records<'_>) -> usize {
        for (offset, record) in &mut records {
            let bit = record.kind.0.wrapping_sub(64);
            if bit < 64 && self.solitary >> bit & 1 != 0 {
                return if offset == 0 { record.bytes.len() } else { offset };
            }
        }
        records.position()
    }
}
