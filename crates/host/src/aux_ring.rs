//! The reader of an AUX ring, to which the CPU writes a trace.

use ferf_abi::auxtrace::TscConversion;

use crate::RingMemory;

/// The memory of an AUX ring. If it is overwritten, its head is only an offset, and nothing is released.
pub trait AuxMemory: RingMemory {
    /// How the kernel's clock follows the time-stamp counter, if it does.
    fn conversion(&self) -> Option<TscConversion>;
    /// The time-stamp counter.
    fn counter(&self) -> u64;

    /// The `len` bytes before a position, which may wrap.
    fn before(&self, end: u64, len: usize) -> Vec<u8> {
        // The pieces of a trace are padded to 8 bytes.
        let mut bytes = Vec::with_capacity(len.next_multiple_of(8));
        bytes.resize(len, 0);
        crate::handle::copy_wrapping(self, end.wrapping_sub(len as u64), &mut bytes);
        bytes
    }
}
