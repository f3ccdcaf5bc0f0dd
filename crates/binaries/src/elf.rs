//! One ELF file of either class and byte order, reduced to plain headers and byte slices.
//!
//! This is the only module that knows the `object` crate's generic types.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::SectionHeader as _;
use object::read::elf::{CompressionHeader, FileHeader, NoteIterator, ProgramHeader, Rel, Rela, Sym};
use object::{Endian, Endianness, Pod, ReadRef};

use crate::mapping::{Mapping, open_regular};
use crate::{Missing, compression};

type Elf32 = FileHeader32<Endianness>;
type Elf64 = FileHeader64<Endianness>;

enum Contents {
    Mapped(Mapping),
    Owned(Vec<u8>),
}

impl Contents {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped(mapping) => mapping.bytes(),
            Self::Owned(bytes) => bytes,
        }
    }
}

pub(crate) struct Elf {
    contents: Contents,
    /// Where the file was found; empty for one that lives in memory.
    pub path: PathBuf,
    pub endian: Endianness,
    pub is_64: bool,
    pub machine: elf::Machine,
    pub is_relocatable: bool,
    pub entry: u64,
    pub segments: Vec<Segment>,
    pub sections: Vec<SectionHeader>,
    section_names: usize,
}

pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    align: u64,
}

pub(crate) struct SectionHeader {
    name: u32,
    pub kind: elf::SectionType,
    flags: u64,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: usize,
    pub info: usize,
    pub align: u64,
    pub entry_size: u64,
    expanded: OnceLock<Option<Vec<u8>>>,
}

impl SectionHeader {
    pub(crate) fn has(&self, flag: elf::SectionFlags) -> bool {
        self.flags & flag.0 != 0
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RawSymbol {
    pub name: u32,
    pub kind: elf::SymbolType,
    pub binding: elf::SymbolBind,
    pub visibility: elf::SymbolVisibility,
    pub section: elf::SymbolSection,
    pub value: u64,
    pub size: u64,
}

/// A symbol table section with its strings.
#[derive(Clone, Copy)]
pub(crate) struct RawSymbols<'a> {
    entries: &'a [u8],
    strings: &'a [u8],
    endian: Endianness,
    is_64: bool,
}

pub(crate) struct Relocation {
    pub address: u64,
    pub symbol: u32,
    pub addend: Option<i64>,
}

impl Elf {
    pub(crate) fn open(path: &Path) -> Result<Self, Missing> {
        Self::map(&open_regular(path)?, path)
    }

    /// Maps an open file. Kernel modules come compressed as a whole, and are expanded.
    pub(crate) fn map(file: &File, path: &Path) -> Result<Self, Missing> {
        let mapping = Mapping::new(file)?;
        let expanded = match mapping.bytes() {
            bytes @ [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => compression::xz(bytes),
            bytes @ [0x28, 0xb5, 0x2f, 0xfd, ..] => compression::zstd(bytes),
            _ => None,
        };
        Self::parse(expanded.map_or(Contents::Mapped(mapping), Contents::Owned), path)
    }

    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Result<Self, Missing> {
        Self::parse(Contents::Owned(bytes), Path::new(""))
    }

    fn parse(contents: Contents, path: &Path) -> Result<Self, Missing> {
        let parse = if Elf64::parse(contents.bytes()).is_ok() {
            Self::parse_as::<Elf64>
        } else {
            Self::parse_as::<Elf32>
        };
        parse(contents, path).map_err(|_| Missing::NotElf)
    }

    fn parse_as<H: FileHeader<Endian = Endianness>>(contents: Contents, path: &Path) -> object::Result<Self> {
        let data = contents.bytes();
        let header = H::parse(data)?;
        let endian = header.endian()?;
        let segments = header.program_headers(endian, data)?.iter().map(|segment| Segment {
            kind: segment.p_type(endian),
            offset: segment.p_offset(endian).into(),
            address: segment.p_vaddr(endian).into(),
            file_size: segment.p_filesz(endian).into(),
            memory_size: segment.p_memsz(endian).into(),
            align: segment.p_align(endian).into(),
        });
        // A program runs, and can be unwound, without its section headers.
        let sections = header.section_headers(endian, data).unwrap_or_default();
        let sections = sections.iter().map(|section| SectionHeader {
            name: section.sh_name(endian),
            kind: section.sh_type(endian),
            flags: section.sh_flags(endian).0,
            address: section.sh_addr(endian).into(),
            offset: section.sh_offset(endian).into(),
            size: section.sh_size(endian).into(),
            link: section.sh_link(endian) as usize,
            info: section.sh_info(endian) as usize,
            align: section.sh_addralign(endian).into(),
            entry_size: section.sh_entsize(endian).into(),
            expanded: OnceLock::new(),
        });
        Ok(Self {
            path: path.to_owned(),
            endian,
            is_64: header.is_type_64(),
            machine: header.e_machine(endian),
            is_relocatable: header.e_type(endian) == elf::ET_REL,
            entry: header.e_entry(endian).into(),
            segments: segments.collect(),
            sections: sections.collect(),
            section_names: header.shstrndx(endian, data).unwrap_or(0) as usize,
            contents,
        })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.contents.bytes()
    }

    pub(crate) fn is_damaged(&self) -> bool {
        matches!(&self.contents, Contents::Mapped(mapping) if mapping.is_damaged())
    }

    pub(crate) fn release_pages(&self, range: Range<usize>) {
        if let Contents::Mapped(mapping) = &self.contents {
            mapping.release_pages(range);
        }
    }

    pub(crate) fn slice(&self, offset: u64, len: u64) -> Option<&[u8]> {
        self.bytes().get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(len).ok()?)
    }

    pub(crate) fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// The virtual address of a file offset. Offsets that run on into `.bss` have one too.
    pub(crate) fn address_of_offset(&self, offset: u64) -> Option<u64> {
        let within = |segment: &Segment, size: u64| {
            segment.address.checked_add(offset.checked_sub(segment.offset).filter(|&delta| delta < size)?)
        };
        let in_file = self.loads().find_map(|segment| within(segment, segment.file_size));
        in_file.or_else(|| self.loads().find_map(|segment| within(segment, segment.memory_size)))
    }

    /// The file's bytes from a virtual address to the end of its segment.
    pub(crate) fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        self.loads().find_map(|segment| {
            let delta = address.checked_sub(segment.address).filter(|&delta| delta < segment.file_size)?;
            self.slice(segment.offset.checked_add(delta)?, segment.file_size - delta)
        })
    }

    pub(crate) fn section_name(&self, section: &SectionHeader) -> &[u8] {
        let names = self.sections.get(self.section_names).and_then(|names| self.stored(names));
        c_string(names.unwrap_or_default(), section.name as usize)
    }

    /// A section that has contents in this file. `.debug_x` also finds the older `.zdebug_x`.
    pub(crate) fn section(&self, name: &str) -> Option<&SectionHeader> {
        let name = name.as_bytes();
        self.sections.iter().filter(|section| section.kind != elf::SHT_NOBITS).find(|section| {
            let own = self.section_name(section);
            own == name || (own.starts_with(b".zdebug") && name.get(1..) == own.get(2..))
        })
    }

    pub(crate) fn section_of_kind(&self, kind: elf::SectionType) -> Option<&SectionHeader> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    fn stored(&self, section: &SectionHeader) -> Option<&[u8]> {
        self.slice(section.offset, section.size).filter(|_| section.kind != elf::SHT_NOBITS)
    }

    /// A section's contents, expanded on first use.
    pub(crate) fn data<'a>(&'a self, section: &'a SectionHeader) -> Option<&'a [u8]> {
        let stored = self.stored(section)?;
        let expand = if section.has(elf::SHF_COMPRESSED) {
            if self.is_64 { expand::<Elf64> } else { expand::<Elf32> }
        } else if self.section_name(section).starts_with(b".zdebug") {
            expand_zdebug
        } else {
            return Some(stored);
        };
        section.expanded.get_or_init(|| expand(stored, self.endian)).as_deref()
    }

    pub(crate) fn data_of(&self, name: &str) -> Option<&[u8]> {
        self.data(self.section(name)?)
    }

    pub(crate) fn build_id(&self) -> Option<&[u8]> {
        let sections = self.sections.iter().filter(|section| section.kind == elf::SHT_NOTE);
        let segments = self.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE);
        sections
            .map(|section| (section.offset, section.size, section.align))
            .chain(segments.map(|segment| (segment.offset, segment.file_size, segment.align)))
            .find_map(|(offset, size, align)| {
                build_id_in_notes(self.slice(offset, size)?, self.endian, align)
            })
    }

    /// The name and checksum of the separate debug file.
    pub(crate) fn debug_link(&self) -> Option<(&[u8], u32)> {
        let data = self.data_of(".gnu_debuglink")?;
        let name = c_string(data, 0);
        let checksum = data.get((name.len() + 1).next_multiple_of(4)..)?.first_chunk()?;
        Some((name, self.endian.read_u32(*checksum)))
    }

    /// The name and build id of the file to which dwz moved shared DWARF.
    pub(crate) fn alt_link(&self) -> Option<(&[u8], &[u8])> {
        let data = self.data_of(".gnu_debugaltlink")?;
        let name = c_string(data, 0);
        Some((name, data.get(name.len() + 1..)?))
    }

    pub(crate) fn symbols<'a>(&'a self, table: &'a SectionHeader) -> Option<RawSymbols<'a>> {
        let (entries, strings) = (self.data(table)?, self.data(self.sections.get(table.link)?)?);
        Some(RawSymbols { entries, strings, endian: self.endian, is_64: self.is_64 })
    }

    /// The entries of a REL or RELA section.
    pub(crate) fn relocations(&self, table: &SectionHeader) -> impl DoubleEndedIterator<Item = Relocation> {
        let (word, words) = (if self.is_64 { 8 } else { 4 }, if table.kind == elf::SHT_RELA { 3 } else { 2 });
        let read = if self.is_64 { relocation::<Elf64> } else { relocation::<Elf32> };
        let entries = self.stored(table).unwrap_or_default().chunks_exact(word * words);
        entries.filter_map(move |entry| read(entry, self.endian))
    }
}

impl<'a> RawSymbols<'a> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
            / if self.is_64 {
                size_of::<elf::Sym64<Endianness>>()
            } else {
                size_of::<elf::Sym32<Endianness>>()
            }
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<RawSymbol> {
        if self.is_64 { self.get_as::<Elf64>(index) } else { self.get_as::<Elf32>(index) }
    }

    #[inline]
    fn get_as<H: FileHeader<Endian = Endianness>>(&self, index: usize) -> Option<RawSymbol> {
        let symbol: &H::Sym = first(self.entries.get(index.checked_mul(size_of::<H::Sym>())?..)?)?;
        Some(RawSymbol {
            name: symbol.st_name(self.endian),
            kind: symbol.st_type(),
            binding: symbol.st_bind(),
            visibility: symbol.st_visibility(),
            section: symbol.st_shndx(self.endian),
            value: symbol.st_value(self.endian).into(),
            size: symbol.st_size(self.endian).into(),
        })
    }

    pub(crate) fn name(&self, symbol: &RawSymbol) -> &'a [u8] {
        c_string(self.strings, symbol.name as usize)
    }
}

/// The GNU build id among a run of notes.
pub(crate) fn build_id_in_notes(notes: &[u8], endian: Endianness, align: u64) -> Option<&[u8]> {
    NoteIterator::<Elf64>::new(endian, align, notes)
        .ok()?
        .map_while(Result::ok)
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID)
        .map(|note| note.desc())
}

fn first<T: Pod>(bytes: &[u8]) -> Option<&T> {
    bytes.read_at(0).ok()
}

/// The string at `offset`; empty if there is none.
fn c_string(strings: &[u8], offset: usize) -> &[u8] {
    let rest = strings.get(offset..).unwrap_or_default();
    &rest[..memchr::memchr(0, rest).unwrap_or(0)]
}

fn relocation<H: FileHeader<Endian = Endianness>>(entry: &[u8], endian: Endianness) -> Option<Relocation> {
    let rel: &H::Rel = first(entry)?;
    let addend = first::<H::Rela>(entry).map(|rela| rela.r_addend(endian).into());
    Some(Relocation { address: rel.r_offset(endian).into(), symbol: rel.r_sym(endian), addend })
}

fn expand<H: FileHeader<Endian = Endianness>>(stored: &[u8], endian: Endianness) -> Option<Vec<u8>> {
    let header: &H::CompressionHeader = first(stored)?;
    let stream = &stored[size_of::<H::CompressionHeader>()..];
    match header.ch_type(endian) {
        elf::ELFCOMPRESS_ZLIB => compression::zlib(stream, header.ch_size(endian).into()),
        elf::ELFCOMPRESS_ZSTD => compression::zstd(stream),
        _ => None,
    }
}

fn expand_zdebug(stored: &[u8], _: Endianness) -> Option<Vec<u8>> {
    let (size, stream) = stored.strip_prefix(b"ZLIB")?.split_first_chunk()?;
    compression::zlib(stream, u64::from_be_bytes(*size))
}
