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

/// What a walk reads a stack from.
pub trait Memory {
    /// Reads a number of four or eight bytes. What is not at hand gives [`End::missing`].
    fn read(&self, address: u64, size: u8) -> Result<u64, End>;
    /// Whether an address lies within the bounds of what is at hand. It keeps every walk finite.
    fn surrounds(&self, address: u64) -> bool;
    /// The byte order.
    fn is_big_endian(&self) -> bool;
}

impl Memory for Stack<'_> {
    #[inline]
    fn surrounds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) <= self.bytes.len() as u64
    }

    fn is_big_endian(&self) -> bool {
        self.big_endian
    }

    #[inline]
    fn read(&self, address: u64, size: u8) -> Result<u64, End> {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok();
        let bytes = offset.and_then(|offset| self.bytes.get(offset..)).unwrap_or_default();
        let value = match (size, self.big_endian) {
            (8, false) => bytes.first_chunk().map(|&word| u64::from_le_bytes(word)),
            (8, true) => bytes.first_chunk().map(|&word| u64::from_be_bytes(word)),
            (4, false) => bytes.first_chunk().map(|&word| u32::from_le_bytes(word).into()),
            (4, true) => bytes.first_chunk().map(|&word| u32::from_be_bytes(word).into()),
            _ => return Err(End::BadRule),
        };
        value.ok_or_else(|| End::missing(address))
    }
}

impl End {
    /// How a walk ends that lacks this address. No stack lies in the first page or in the kernel's half,
    /// so more bytes would not help there.
    #[cold]
    pub fn missing(address: u64) -> Self {
        if (4096..1 << 63).contains(&address) { Self::StackCut { address } } else { Self::BadRule }
    }
}
