//! A binary's code and sections, with the debug files that belong to it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gimli::{BaseAddresses, EhFrameHdr, RunTimeEndian};
use object::{Endian, elf};

use crate::elf::Elf;
use crate::{Encoding, SearchOptions, compression, search};

/// The ELF file that was mapped, checked against the recording.
pub struct Image {
    pub(crate) elf: Arc<Elf>,
    /// The path in the recording, near which debug files are sought.
    pub(crate) path: PathBuf,
    pub(crate) options: Arc<SearchOptions>,
    debug_file: OnceLock<Option<Arc<Elf>>>,
    pub(crate) encodings: OnceLock<Vec<(u64, Encoding)>>,
}

/// A section's contents, expanded if they were compressed.
#[derive(Clone, Copy, Debug)]
pub struct Section<'a> {
    /// The virtual address; zero for a section that is not loaded.
    pub address: u64,
    /// The contents.
    pub data: &'a [u8],
}

impl Image {
    pub(crate) fn new(elf: Arc<Elf>, path: PathBuf, options: Arc<SearchOptions>) -> Self {
        Self { elf, path, options, debug_file: OnceLock::new(), encodings: OnceLock::new() }
    }

    /// The header's `e_machine`.
    pub fn machine(&self) -> u16 {
        self.elf.machine.0
    }

    /// Whether the file's class is 64-bit.
    pub fn is_64(&self) -> bool {
        self.elf.is_64
    }

    /// Whether the file's byte order is big-endian.
    pub fn is_big_endian(&self) -> bool {
        self.elf.endian.is_big_endian()
    }

    /// The virtual address of the entry point.
    pub fn entry(&self) -> u64 {
        self.elf.entry
    }

    /// The file's own build id.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf.build_id()
    }

    /// The virtual address at which a file offset is loaded.
    pub fn address_of_offset(&self, offset: u64) -> Option<u64> {
        self.elf.address_of_offset(offset)
    }

    /// Up to `len` bytes at a virtual address: fewer where the segment ends.
    pub fn bytes_at(&self, address: u64, len: usize) -> Option<&[u8]> {
        self.elf.bytes_from(address).map(|bytes| &bytes[..len.min(bytes.len())])
    }

    /// A section by name. Debug sections are also sought in the separate debug file.
    ///
    /// Without section headers, `.eh_frame_hdr` and `.eh_frame` are found through the program
    /// headers, and `.eh_frame` then runs to the end of its segment.
    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        section_in(&self.elf, name).or_else(|| match name {
            ".eh_frame_hdr" => self.eh_frame_segment(),
            ".eh_frame" => self.eh_frame_by_pointer(),
            _ if name.starts_with(".debug_") => section_in(self.debug_file()?, name),
            _ => None,
        })
    }

    fn eh_frame_segment(&self) -> Option<Section<'_>> {
        let segment = self.elf.segments.iter().find(|segment| segment.kind == elf::PT_GNU_EH_FRAME)?;
        Some(Section { address: segment.address, data: self.elf.slice(segment.offset, segment.file_size)? })
    }

    fn eh_frame_by_pointer(&self) -> Option<Section<'_>> {
        let header = self.eh_frame_segment()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header.address);
        let parsed =
            EhFrameHdr::new(header.data, self.byte_order()).parse(&bases, if self.is_64() { 8 } else { 4 });
        let address = parsed.ok()?.eh_frame_ptr().direct().ok()?;
        Some(Section { address, data: self.elf.bytes_from(address)? })
    }

    pub(crate) fn byte_order(&self) -> RunTimeEndian {
        if self.is_big_endian() { RunTimeEndian::Big } else { RunTimeEndian::Little }
    }

    /// The separate file with the DWARF, or failing that with the symbols, that this one lacks.
    pub(crate) fn debug_file(&self) -> Option<&Arc<Elf>> {
        let find = || {
            let mut symbols_only = None;
            for candidate in search::debug_files(&self.elf, &self.path, &self.options) {
                if has_dwarf(&candidate) {
                    return Some(candidate);
                }
                symbols_only = symbols_only.or(Some(candidate).filter(has_symtab));
            }
            symbols_only
        };
        self.debug_file.get_or_init(|| find().map(Arc::new)).as_ref()
    }

    /// The file that has the DWARF.
    pub(crate) fn dwarf_file(&self) -> Option<&Arc<Elf>> {
        if has_dwarf(&self.elf) { Some(&self.elf) } else { self.debug_file().filter(|elf| has_dwarf(elf)) }
    }

    /// The file that has the full symbol table. A debug file's is preferred, since `strip -x` leaves a partial one.
    pub(crate) fn symtab_file(&self) -> Option<&Arc<Elf>> {
        let separate = if has_dwarf(&self.elf) && has_symtab(&self.elf) { None } else { self.debug_file() };
        separate.into_iter().chain([&self.elf]).find(|elf| has_symtab(elf))
    }

    /// The MiniDebugInfo: an embedded file with the functions that `.dynsym` lacks.
    pub(crate) fn mini_debug_info(&self) -> Option<Elf> {
        Elf::from_bytes(compression::xz(self.elf.data_of(".gnu_debugdata")?)?).ok()
    }
}

fn section_in<'a>(elf: &'a Elf, name: &str) -> Option<Section<'a>> {
    let header = elf.section(name)?;
    Some(Section { address: header.address, data: elf.data(header)? })
}

fn has_dwarf(elf: &Elf) -> bool {
    elf.section(".debug_info").is_some()
}

pub(crate) fn has_symtab(elf: &Elf) -> bool {
    elf.section_of_kind(elf::SHT_SYMTAB).is_some()
}
