//! Integers in either byte order, read from slices and appended to vectors.

/// The byte order of the machine that made a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteOrder {
    /// Least significant byte first.
    #[default]
    Little,
    /// Most significant byte first.
    Big,
}

impl ByteOrder {
    /// The order of the running kernel.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Extracts a C bit-field that is declared `first` bits into a 64-bit word.
    pub(crate) fn bit_field(self, word: u64, first: u32, width: u32) -> u64 {
        (word >> self.bit_field_shift(first, width)) & ((1 << width) - 1)
    }

    /// Big-endian compilers lay bit-fields out from the top of the word.
    pub(crate) fn bit_field_shift(self, first: u32, width: u32) -> u32 {
        match self {
            Self::Little => first,
            Self::Big => 64 - first - width,
        }
    }
}

/// Why some bytes are not the structure that they should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// A field lies past the end of its record or section.
    #[error("it is shorter than its fields")]
    Short,
    /// A record's size is below that of its own header.
    #[error("its size is less than a record header")]
    RecordSize,
    /// An attr's size is below the first published one.
    #[error("its attr is smaller than any that a kernel accepts")]
    AttrSize,
    /// A sample claims more stack than it holds.
    #[error("it claims more stack than was copied")]
    StackSize,
    /// A sample's id belongs to no event.
    #[error("its id belongs to no recorded event")]
    UnknownId,
}

/// A cursor over bytes in one byte order.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    bytes: &'a [u8],
    order: ByteOrder,
}

/// Appends integers in one byte order.
#[derive(Debug)]
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    order: ByteOrder,
}

macro_rules! integers {
    ($($int:ident)*) => {
        impl Reader<'_> {$(
            #[doc = concat!("Reads one `", stringify!($int), "`.")]
            #[inline]
            pub fn $int(&mut self) -> Result<$int, Malformed> {
                let (field, rest) = self.bytes.split_first_chunk().ok_or(Malformed::Short)?;
                self.bytes = rest;
                Ok(match self.order {
                    ByteOrder::Little => $int::from_le_bytes(*field),
                    ByteOrder::Big => $int::from_be_bytes(*field),
                })
            }
        )*}

        impl Writer<'_> {$(
            #[doc = concat!("Appends one `", stringify!($int), "`.")]
            #[inline]
            pub fn $int(&mut self, value: $int) -> &mut Self {
                self.bytes(&match self.order {
                    ByteOrder::Little => value.to_le_bytes(),
                    ByteOrder::Big => value.to_be_bytes(),
                })
            }
        )*}
    };
}
integers!(u8 u16 u32 u64 i32);

impl<'a> Reader<'a> {
    /// Starts at the first byte.
    #[inline]
    pub fn new(bytes: &'a [u8], order: ByteOrder) -> Self {
        Self { bytes, order }
    }

    /// The order in which integers are read.
    #[inline]
    pub fn order(&self) -> ByteOrder {
        self.order
    }

    /// What has not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.bytes
    }

    /// Takes `len` bytes.
    #[inline]
    pub fn bytes(&mut self, len: u64) -> Result<&'a [u8], Malformed> {
        let len = usize::try_from(len).map_err(|_| Malformed::Short)?;
        let (taken, rest) = self.bytes.split_at_checked(len).ok_or(Malformed::Short)?;
        self.bytes = rest;
        Ok(taken)
    }

    /// Takes `count` 64-bit words.
    #[inline]
    pub fn words(&mut self, count: u64) -> Result<Words<'a>, Malformed> {
        Ok(Words::new(self.bytes(count.saturating_mul(8))?, self.order))
    }

    /// Takes a field of `len` bytes and returns the text before its first NUL.
    pub fn text(&mut self, len: u64) -> Result<&'a [u8], Malformed> {
        self.bytes(len).map(until_nul)
    }

    /// The text before the next NUL, without advancing.
    pub fn trailing_text(&self) -> &'a [u8] {
        until_nul(self.bytes)
    }
}

fn until_nul(field: &[u8]) -> &[u8] {
    &field[..memchr::memchr(0, field).unwrap_or(field.len())]
}

impl<'a> Writer<'a> {
    /// Appends to `out`.
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, order: ByteOrder) -> Self {
        Self { out, order }
    }

    /// The order in which integers are written.
    pub fn order(&self) -> ByteOrder {
        self.order
    }

    /// Appends bytes as they are.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.extend_from_slice(bytes);
        self
    }

    /// Appends `count` zero bytes.
    pub fn zeros(&mut self, count: usize) -> &mut Self {
        self.out.resize(self.out.len() + count, 0);
        self
    }

    /// Appends words, converting their order if it differs.
    pub fn words(&mut self, words: Words<'_>) -> &mut Self {
        if words.order == self.order {
            return self.bytes(words.as_bytes());
        }
        words.iter().fold(self, Self::u64)
    }

    /// Appends text and at least one NUL, up to a multiple of `alignment`.
    pub fn text(&mut self, text: &[u8], alignment: usize) -> &mut Self {
        self.bytes(text).zeros((text.len() + 1).next_multiple_of(alignment) - text.len())
    }
}

/// An array of 64-bit words, left where it was recorded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Words<'a> {
    words: &'a [[u8; 8]],
    order: ByteOrder,
}

impl<'a> Words<'a> {
    /// The whole words in `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8], order: ByteOrder) -> Self {
        Self { words: bytes.as_chunks().0, order }
    }

    /// The number of words.
    #[inline]
    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// The word at `index`.
    #[inline]
    pub fn get(&self, index: usize) -> Option<u64> {
        self.words.get(index).map(|word| self.decode(word))
    }

    /// Every word, in order.
    #[inline]
    pub fn iter(self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + Clone + 'a {
        self.words.iter().map(move |word| self.decode(word))
    }

    /// Those of the words that are in a range.
    pub fn part(self, range: std::ops::Range<usize>) -> Self {
        Self { words: self.words.get(range).unwrap_or_default(), ..self }
    }

    /// The words as they were recorded.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.words.as_flattened()
    }

    pub(crate) fn order(&self) -> ByteOrder {
        self.order
    }

    #[inline]
    fn decode(&self, word: &[u8; 8]) -> u64 {
        match self.order {
            ByteOrder::Little => u64::from_le_bytes(*word),
            ByteOrder::Big => u64::from_be_bytes(*word),
        }
    }
}

impl PartialEq for Words<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}
