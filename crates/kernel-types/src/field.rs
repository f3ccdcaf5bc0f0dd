//! One `field:` line of a format, and where that field lies in a sample's raw bytes.

use crate::expression::Integer;

/// Reads up to eight bytes as a number.
#[inline]
pub(crate) fn read_unsigned(bytes: &[u8], big_endian: bool) -> u64 {
    let word = match *bytes {
        [a, b, c, d] => Some((u64::from(u32::from_le_bytes([a, b, c, d])), 32)),
        _ => bytes.try_into().ok().map(|bytes| (u64::from_le_bytes(bytes), 0)),
    };
    if let Some((word, unused)) = word {
        return if big_endian { word.swap_bytes() >> unused } else { word };
    }
    let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
    if big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rev().fold(0, append) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Storage {
    Scalar,
    Array,
    /// `__data_loc`: a length and an offset from the start of the record.
    Dynamic,
    /// `__rel_loc`: a length and an offset from the end of the field.
    Relative,
}

/// The place and shape of a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    offset: u16,
    size: u16,
    storage: Storage,
    /// The type of the field or of its elements.
    pub element: Integer,
    /// Whether it is declared with `char`.
    pub is_text: bool,
    /// Whether it is a pointer or a `long`, which perf prints in hex.
    pub is_word: bool,
}

impl Layout {
    pub fn is_scalar(&self) -> bool {
        self.storage == Storage::Scalar
    }

    /// What is left of a fixed array from an element on.
    pub fn tail(&self, index: u64) -> Option<Self> {
        let skipped = u16::try_from(index).ok()?.checked_mul(self.element.size.into())?;
        let (offset, size) = (self.offset.checked_add(skipped)?, self.size.checked_sub(skipped)?);
        (self.storage == Storage::Array && size > 0).then_some(Self { offset, size, ..*self })
    }

    /// A fixed array's first element, as a field.
    pub fn first(&self) -> Self {
        Self { size: self.element.size.into(), storage: Storage::Scalar, ..*self }
    }

    /// A scalar's value, not yet extended.
    #[inline]
    pub fn value(&self, raw: &[u8], big_endian: bool) -> Option<u64> {
        Some(read_unsigned(raw.get(self.offset.into()..)?.get(..self.size.into())?, big_endian))
    }

    /// The field's bytes, if the record holds them all.
    pub fn bytes<'a>(&self, raw: &'a [u8], big_endian: bool) -> Option<&'a [u8]> {
        let (start, end) = (usize::from(self.offset), usize::from(self.offset) + usize::from(self.size));
        let bytes = raw.get(start..end)?;
        let base = match self.storage {
            Storage::Array if self.size == 0 => return raw.get(start..),
            Storage::Scalar | Storage::Array => return Some(bytes),
            Storage::Dynamic => 0,
            Storage::Relative => end,
        };
        let location = read_unsigned(bytes, big_endian) as u32;
        raw.get(base + (location & 0xffff) as usize..)?.get(..(location >> 16) as usize)
    }
}

/// A field of a tracepoint's record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    name: Box<str>,
    pub(crate) layout: Layout,
    big_endian: bool,
}

impl Field {
    /// Reads what follows `field:`, such as `char comm[16]; offset:8; size:16; signed:0;`.
    pub(crate) fn parse(line: &str, long_size: u8, big_endian: bool) -> Option<Self> {
        let (declaration, rest) = line.split_once(';')?;
        let property = |key| rest.split_once(key)?.1.split_once(';')?.0.trim().parse::<u16>().ok();
        let (offset, size) = (property("offset:")?, property("size:")?);
        let (declaration, length) = match declaration.trim().strip_suffix(']') {
            Some(array) => array.split_once('[').map(|(before, length)| (before, Some(length)))?,
            None => (declaration.trim(), None),
        };
        let (type_name, name) = declaration.rsplit_once([' ', '*'])?;
        let words = || type_name.split([' ', '[', ']']).filter(|word| !word.is_empty());
        let storage = match words().next()? {
            "__data_loc" => Storage::Dynamic,
            "__rel_loc" => Storage::Relative,
            _ if length.is_some() || !matches!(size, 1 | 2 | 4 | 8) => Storage::Array,
            _ => Storage::Scalar,
        };
        let element_size = match (storage, length.and_then(|length| size.checked_div(length.parse().ok()?))) {
            (Storage::Scalar, _) => size as u8,
            (_, Some(size @ (1 | 2 | 4 | 8))) => size as u8,
            _ => Integer::named(words(), long_size).map_or(1, |integer| integer.size),
        };
        let element = Integer { size: element_size, signed: property("signed:") == Some(1) };
        let is_word = declaration.contains('*') || words().any(|word| word == "long");
        let is_text = words().any(|word| word == "char") && !words().any(|word| word == "unsigned");
        Some(Self {
            name: name.into(),
            layout: Layout { offset, size, storage, element, is_text, is_word },
            big_endian,
        })
    }

    /// The name that `print fmt` and filters use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether every tracepoint has it.
    pub fn is_common(&self) -> bool {
        self.name.starts_with("common_")
    }

    /// Whether it is a string.
    pub fn is_text(&self) -> bool {
        self.layout.is_text && !self.layout.is_scalar()
    }

    /// Its bytes in a sample's raw data, if that holds them all.
    pub fn bytes<'a>(&self, raw: &'a [u8]) -> Option<&'a [u8]> {
        self.layout.bytes(raw, self.big_endian)
    }

    /// Its string, without the zero that ends it.
    pub fn text<'a>(&self, raw: &'a [u8]) -> Option<&'a [u8]> {
        self.bytes(raw)?.split(|&byte| byte == 0).next()
    }

    /// Its value, or its first element's, with the sign extended if it has one.
    pub fn number(&self, raw: &[u8]) -> Option<u64> {
        self.element(raw, 0)
    }

    /// An element of an array, likewise.
    pub fn element(&self, raw: &[u8], index: usize) -> Option<u64> {
        let bytes = self.bytes(raw)?.chunks_exact(self.layout.element.size.into()).nth(index)?;
        Some(self.layout.element.convert(read_unsigned(bytes, self.big_endian)))
    }

    /// Where the field starts in the raw bytes.
    pub fn offset(&self) -> usize {
        self.layout.offset.into()
    }

    /// How many bytes it takes there. For a dynamic array, this is the size of its locator.
    pub fn size(&self) -> usize {
        self.layout.size.into()
    }
}
