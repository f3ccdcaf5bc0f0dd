//! BTF, the type information of BPF programs. It also holds the text of their source lines.

const MAGIC: u16 = 0xeb9f;
/// Far above the kernel's limit on a name, and any line of source.
const LONGEST_STRING: usize = 4096;

/// One blob of BTF, in either byte order.
#[derive(Clone, Copy, Debug)]
pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    is_big_endian: bool,
}

impl<'a> Btf<'a> {
    /// Reads the header. `None` if this is no BTF, or is cut short.
    pub fn parse(blob: &'a [u8]) -> Option<Self> {
        let magic = *blob.first_chunk()?;
        let is_big_endian = magic == MAGIC.to_be_bytes();
        if !is_big_endian && magic != MAGIC.to_le_bytes() {
            return None;
        }
        let field = |index| word(blob, index, is_big_endian).map(|value| value as usize);
        let body = blob.get(field(1)?..)?;
        let section = |index| body.get(field(index)?..)?.get(..field(index + 1)?);
        Some(Self { types: section(2)?, strings: section(4)?, is_big_endian })
    }

    /// The string at an offset, cut to 4,096 bytes.
    pub fn string(&self, offset: u32) -> Option<&'a [u8]> {
        let rest = self.strings.get(offset as usize..).filter(|rest| !rest.is_empty())?;
        rest[..rest.len().min(LONGEST_STRING)].split(|&byte| byte == 0).next()
    }

    /// Walks the types, up to the first that is damaged or of a kind that is newer than this reader.
    pub fn type_names(&self) -> TypeNames<'a> {
        let (mut rest, mut offsets) = (self.types, vec![0]);
        while let Some((name, size)) = self.first_type(rest)
            && let Some(later) = rest.get(size..)
        {
            offsets.push(name);
            rest = later;
        }
        TypeNames { btf: *self, offsets }
    }

    /// A type's name and the size of its description.
    fn first_type(&self, types: &[u8]) -> Option<(u32, usize)> {
        let (name, info) = (word(types, 0, self.is_big_endian)?, word(types, 1, self.is_big_endian)?);
        let members = (info & 0xffff) as usize;
        // What follows a type depends on its kind, numbered as BTF_KIND_* in the kernel's btf.h.
        let extra = match info >> 24 & 0x1f {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 4,
            3 => 12,
            4 | 5 | 15 | 19 => 12 * members,
            6 | 13 => 8 * members,
            _ => return None,
        };
        Some((name, 12 + extra))
    }
}

/// The name of each type in a blob of BTF.
#[derive(Clone, Debug)]
pub struct TypeNames<'a> {
    btf: Btf<'a>,
    /// Offsets among the strings, by type id.
    offsets: Vec<u32>,
}

impl<'a> TypeNames<'a> {
    /// The name of the type with this id.
    pub fn get(&self, type_id: u32) -> Option<&'a [u8]> {
        self.btf.string(*self.offsets.get(type_id as usize)?)
    }
}

fn word(bytes: &[u8], index: usize, is_big_endian: bool) -> Option<u32> {
    let word = *bytes.as_chunks().0.get(index)?;
    Some(if is_big_endian { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) })
}
