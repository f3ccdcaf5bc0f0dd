//! A generated function as an ELF file, for tools that read nothing else.
//!
//! The file is for the function's machine, and its segment, symbol and DWARF all take their addresses from one base.

use gimli::write::{Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections};
use gimli::{Encoding, Format, LineEncoding, RunTimeEndian};
use object::write::elf::{Encoder, FileHeader, FileHeaderLayout, ProgramHeader, SectionHeader, Sym};
use object::{Endian, Endianness, elf};
use sha2::{Digest, Sha256};

use super::{GeneratedBody, GeneratedFunction};
use crate::Missing;

const BUILD_ID_SIZE: usize = 20;
/// The index of `.text`, which is the first section.
const TEXT: u32 = 1;

/// An ELF file that holds one function.
pub struct GeneratedElf {
    /// The file.
    pub bytes: Vec<u8>,
    /// The hash in its build-id note.
    pub build_id: [u8; BUILD_ID_SIZE],
    /// The size of its segment: the code and the unwind tables.
    pub loaded_size: u64,
}

impl GeneratedElf {
    /// The offset of the code in the file, past its headers.
    pub const CODE_OFFSET: u64 = 0x100;
}

impl GeneratedFunction {
    /// An executable whose addresses are those at which the function ran.
    pub fn to_elf(&self) -> Result<GeneratedElf, Missing> {
        self.write_elf(elf::ET_EXEC, self.address)
    }

    /// A library that may be mapped anywhere. Its addresses are its file offsets, as perf's unwinders expect.
    pub fn to_shared_elf(&self) -> Result<GeneratedElf, Missing> {
        self.write_elf(elf::ET_DYN, GeneratedElf::CODE_OFFSET)
    }

    fn write_elf(&self, kind: elf::FileType, base: u64) -> Result<GeneratedElf, Missing> {
        let (body, name) = (self.body()?, without_nul(&self.name));
        body.code.first().ok_or(Missing::NoCode)?;
        let endian = if self.machine.is_big_endian { Endianness::Big } else { Endianness::Little };
        let machine = elf::Machine(self.machine.elf_machine);
        let mut file = File::new(Encoder::new(endian, self.machine.is_64, machine), base);
        let loaded_size = file.add_loaded(body);
        let highest = if self.machine.is_64 { u64::MAX } else { u32::MAX.into() };
        base.checked_add(loaded_size).filter(|&end| end <= highest).ok_or(Missing::AddressOutOfRange)?;
        let build_id_at = file.add_note();
        file.add_dwarf(&name, body).map_err(|_| Missing::AddressOutOfRange)?;
        file.add_symbol(&name, body.code.len() as u64);
        let header = FileHeader {
            e_type: kind,
            e_machine: machine,
            e_entry: base,
            e_flags: elf::FileFlags(self.elf_flags.unwrap_or_else(|| self.usual_flags())),
            ..FileHeader::default()
        };
        let mut bytes = file.finish(&header).map_err(|_| Missing::AddressOutOfRange)?;
        let build_id = std::array::from_fn({
            let hash = Sha256::digest(&bytes);
            move |index| hash[index]
        });
        bytes[build_id_at..][..BUILD_ID_SIZE].copy_from_slice(&build_id);
        Ok(GeneratedElf { bytes, build_id, loaded_size })
    }

    /// The `e_flags` of the machine's usual Linux ABI.
    fn usual_flags(&self) -> u32 {
        const ARM_EABI_5: u32 = 5 << 24;
        const RISCV_COMPRESSED_AND_DOUBLE: u32 = 5;
        const LOONGARCH_DOUBLE_OBJECT_1: u32 = 0x43;
        match elf::Machine(self.machine.elf_machine) {
            elf::EM_ARM => ARM_EABI_5,
            elf::EM_RISCV => RISCV_COMPRESSED_AND_DOUBLE,
            elf::EM_LOONGARCH => LOONGARCH_DOUBLE_OBJECT_1,
            // ELFv2, in which a function's symbol is its code and not a descriptor.
            elf::EM_PPC64 => 2,
            _ => 0,
        }
    }
}

fn without_nul(text: &str) -> Vec<u8> {
    if text.is_empty() { b"??".into() } else { text.replace('\0', "\\x00").into() }
}

/// A file that is being laid out. Room for its headers is left at the start.
struct File {
    encoder: Encoder<Endianness>,
    /// The address of the code.
    base: u64,
    bytes: Vec<u8>,
    segments: Vec<ProgramHeader>,
    sections: Vec<SectionHeader>,
    section_names: Vec<u8>,
}

impl File {
    fn new(encoder: Encoder<Endianness>, base: u64) -> Self {
        let bytes = vec![0; GeneratedElf::CODE_OFFSET as usize];
        Self { encoder, base, bytes, segments: Vec::new(), sections: Vec::new(), section_names: vec![0] }
    }

    /// Appends a section, and returns its offset.
    fn add(&mut self, name: &str, mut header: SectionHeader, contents: &[u8]) -> u64 {
        header.sh_addralign = header.sh_addralign.max(1);
        self.align(header.sh_addralign);
        let sh_offset = self.bytes.len() as u64;
        if header.sh_flags.contains(elf::SHF_ALLOC) {
            header.sh_addr = self.address_of(sh_offset);
        }
        let (sh_name, sh_size) = (self.section_names.len() as u32, contents.len() as u64);
        self.sections.push(SectionHeader { sh_name, sh_offset, sh_size, ..header });
        self.section_names.extend(name.bytes().chain([0]));
        self.bytes.extend_from_slice(contents);
        sh_offset
    }

    fn align(&mut self, alignment: u64) {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment as usize), 0);
    }

    fn address_of(&self, offset: u64) -> u64 {
        self.base.wrapping_add(offset - GeneratedElf::CODE_OFFSET)
    }

    /// Adds a segment that runs from an offset to the end of what has been added.
    fn add_segment(&mut self, p_type: elf::ProgramType, p_offset: u64) {
        let size = self.bytes.len() as u64 - p_offset;
        let (address, p_memsz, p_align) =
            if p_type == elf::PT_NOTE { (0, 0, 4) } else { (self.address_of(p_offset), size, 1) };
        let p_flags = if p_type == elf::PT_LOAD { elf::PF_R | elf::PF_X } else { elf::PF_R };
        let (p_vaddr, p_paddr, p_filesz) = (address, address, size);
        self.segments.push(ProgramHeader {
            p_type,
            p_flags,
            p_offset,
            p_vaddr,
            p_paddr,
            p_filesz,
            p_memsz,
            p_align,
        });
    }

    fn add_loaded(&mut self, body: &GeneratedBody) -> u64 {
        let start = self.add(".text", program_bits(elf::SHF_ALLOC | elf::SHF_EXECINSTR), &body.code);
        let mut search_table = None;
        if let Some(unwind) = body.unwind.as_ref().filter(|unwind| !unwind.eh_frame.is_empty()) {
            self.bytes.resize((start + body.unwind_offset()) as usize, 0);
            self.add(".eh_frame", program_bits(elf::SHF_ALLOC), &unwind.eh_frame);
            search_table = Some(&unwind.eh_frame_hdr)
                .filter(|table| !table.is_empty())
                .map(|table| self.add(".eh_frame_hdr", program_bits(elf::SHF_ALLOC), table));
        }
        self.add_segment(elf::PT_LOAD, start);
        search_table.into_iter().for_each(|offset| self.add_segment(elf::PT_GNU_EH_FRAME, offset));
        self.bytes.len() as u64 - start
    }

    /// Adds the build-id note, and returns the offset of the id.
    fn add_note(&mut self) -> usize {
        let words = [4, BUILD_ID_SIZE as u32, elf::NT_GNU_BUILD_ID.0]
            .map(|word| self.encoder.endian().write_u32(word));
        let note = [words.as_flattened(), b"GNU\0", &[0; BUILD_ID_SIZE]].concat();
        let header = SectionHeader { sh_type: elf::SHT_NOTE, sh_addralign: 4, ..SectionHeader::default() };
        let offset = self.add(".note.gnu.build-id", header, &note);
        self.add_segment(elf::PT_NOTE, offset);
        self.bytes.len() - BUILD_ID_SIZE
    }

    fn add_dwarf(&mut self, name: &[u8], body: &GeneratedBody) -> gimli::write::Result<()> {
        let size = body.code.len() as u64;
        let lines = &body.lines[..body.lines.partition_point(|line| line.offset < size)];
        let Some(first) = lines.first() else { return Ok(()) };
        let encoding =
            Encoding { format: Format::Dwarf32, version: 4, address_size: self.encoder.address_size() as u8 };
        let path = |file: &str| LineString::String(without_nul(file));
        let no_folder = LineString::String(Vec::new());
        let mut table =
            LineProgram::new(encoding, LineEncoding::default(), no_folder, None, path(&first.file), None);
        table.begin_sequence(Some(Address::Constant(self.base)));
        for together in lines.chunk_by(|a, b| a.offset == b.offset) {
            let line = &together[together.len() - 1];
            let file = table.add_file(path(&line.file), table.default_directory(), None);
            let row = table.row();
            (row.address_offset, row.file, row.line) = (line.offset, file, line.line.into());
            table.generate_row();
        }
        table.end_sequence(size);

        let mut dwarf = DwarfUnit::new(encoding);
        dwarf.unit.line_program = table;
        let root = dwarf.unit.root();
        let function = dwarf.unit.add(root, gimli::DW_TAG_subprogram);
        for (entry, name) in [(root, without_nul(&first.file)), (function, name.to_vec())] {
            let entry = dwarf.unit.get_mut(entry);
            entry.set(gimli::DW_AT_name, AttributeValue::String(name));
            entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(self.base)));
            entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(size));
        }
        let order =
            if self.encoder.endian().is_big_endian() { RunTimeEndian::Big } else { RunTimeEndian::Little };
        let mut sections = Sections::new(EndianVec::new(order));
        dwarf.write(&mut sections)?;
        sections.for_each(|id, contents| {
            if !contents.slice().is_empty() {
                self.add(id.name(), program_bits(elf::SectionFlags::default()), contents.slice());
            }
            Ok(())
        })
    }

    fn add_symbol(&mut self, name: &[u8], st_size: u64) {
        let mut table = Vec::new();
        self.encoder.null_symbol(&mut table);
        let (st_other, st_shndx) = Default::default();
        let st_info = elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC);
        let symbol = Sym {
            section: Some(TEXT),
            st_name: 1,
            st_info,
            st_value: self.base,
            st_size,
            st_other,
            st_shndx,
        };
        self.encoder.symbol(&mut table, &symbol);
        self.add(".strtab", self.encoder.strtab_section_header(), &[b"\0", name, b"\0"].concat());
        self.add(".symtab", self.encoder.symtab_section_header(self.sections.len() as u32, 1), &table);
    }

    fn finish(mut self, header: &FileHeader) -> object::write::Result<Vec<u8>> {
        const NAMES: &str = ".shstrtab";
        let (encoder, names) = (self.encoder, [&self.section_names, NAMES.as_bytes(), b"\0"].concat());
        self.add(NAMES, encoder.strtab_section_header(), &names);
        self.align(encoder.address_size());
        let layout = FileHeaderLayout {
            e_phoff: encoder.file_header_size(),
            segment_num: self.segments.len() as u32,
            e_shoff: self.bytes.len() as u64,
            section_num: self.sections.len() as u32 + 1,
            shstrtab_index: self.sections.len() as u32,
        };
        encoder.null_section_header(&mut self.bytes, &layout);
        self.sections.iter().for_each(|section| encoder.section_header(&mut self.bytes, section));
        let mut start = Vec::new();
        encoder.file_header(&mut start, header, &layout)?;
        self.segments.iter().for_each(|segment| encoder.program_header(&mut start, segment));
        self.bytes[..start.len()].copy_from_slice(&start);
        Ok(self.bytes)
    }
}

fn program_bits(sh_flags: elf::SectionFlags) -> SectionHeader {
    SectionHeader { sh_type: elf::SHT_PROGBITS, sh_flags, ..SectionHeader::default() }
}
