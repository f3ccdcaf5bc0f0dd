//! The bytes of a stack that a sample carries.

use crate::End;

/// A copy of part of a stack.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a> {
    /// The address of the first byte; for a sample, its stack pointer.
    pub start: u64,
    /// The bytes that were really copied, without padding.
    pub bytes: &'a [u8],
    /// The recorded machine's byte order.
    pub big_endian: bool,
}

impl Stack<'_> {
    /// Reads a number of four or eight bytes.
    #[inline]
    pub(crate) fn read(&self, address: u64, size: u8) -> Result<u64, End> {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok();
        let bytes = offset.and_then(|offset| self.bytes.get(offset..)).unwrap_or_default();
        let value = match (size, self.big_endian) {
            (8, false) => bytes.first_chunk().map(|&word| u64::from_le_bytes(word)),
            (8, true) => bytes.first_chunk().map(|&word| u64::from_be_bytes(word)),
            (4, false) => bytes.first_chunk().map(|&word| u32::from_le_bytes(word).into()),
            (4, true) => bytes.first_chunk().map(|&word| u32::from_be_bytes(word).into()),
            _ => return Err(End::BadRule),
        };
        value.ok_or_else(|| unreadable(address))
    }
}

/// No stack lies in the first page or in the kernel's half, so more bytes would not help there.
#[cold]
fn unreadable(address: u64) -> End {
    if (4096..1 << 63).contains(&address) { End::StackCut { address } } else { End::BadRule }
}
