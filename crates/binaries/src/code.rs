//! Machine code: its bytes, its machine, and which parts of it are Thumb or data.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use object::{Endian, elf};

use crate::elf::Elf;
use crate::{GeneratedBody, GeneratedFunction, Image};

/// The kind of processor that code is for, as an ELF header gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    /// The header's `e_machine`.
    pub elf_machine: u16,
    /// Whether the class is 64-bit.
    pub is_64: bool,
    /// Whether data is big-endian.
    pub is_big_endian: bool,
}

impl Machine {
    pub(crate) fn of(elf: &Elf) -> Self {
        Self { elf_machine: elf.machine.0, is_64: elf.is_64, is_big_endian: elf.endian.is_big_endian() }
    }
}

/// What the bytes of a stretch of code are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    /// The machine's usual instructions.
    Plain,
    /// 32-bit Arm's compact instructions.
    Thumb,
    /// Constants among the instructions.
    Data,
}

/// A range of machine code.
#[derive(Clone, Debug)]
pub struct Code<'a> {
    /// The bytes.
    pub bytes: Cow<'a, [u8]>,
    /// The machine that runs them.
    pub machine: Machine,
    /// The address of the first, as a disassembler of the file would show it.
    pub address: u64,
    /// The indices in `bytes` at which an encoding starts, in order. Until the first, it is plain.
    pub encodings: Vec<(usize, Encoding)>,
    /// In a module's file, the indices in `bytes` that the loader has yet to fill in, each with its symbol.
    pub unlinked: Vec<(usize, String)>,
    /// An ELF file that has it at that address.
    file: Option<&'a Path>,
}

impl<'a> Code<'a> {
    /// Code that is all plain instructions, and ready to run.
    pub fn plain(bytes: impl Into<Cow<'a, [u8]>>, machine: Machine, address: u64) -> Self {
        Self {
            bytes: bytes.into(),
            machine,
            address,
            encodings: Vec::new(),
            unlinked: Vec::new(),
            file: None,
        }
    }

    /// Calls `read` with an ELF file that has the code at its address: its own, or one made for the call.
    pub fn with_file<T>(&self, read: impl FnOnce(&Path) -> T) -> io::Result<T> {
        if let Some(path) = self.file {
            return Ok(read(path));
        }
        let body = GeneratedBody { code: self.bytes.to_vec(), ..GeneratedBody::default() };
        let (size, load) = (self.bytes.len() as u64, move || Ok(body.clone()));
        let function = GeneratedFunction::new("code".into(), self.address, size, self.machine, load);
        let mut file = tempfile::NamedTempFile::with_prefix("ferf-code-")?;
        file.write_all(&function.to_elf().map_err(io::Error::other)?.bytes)?;
        Ok(read(file.path()))
    }

    /// The encoding of the byte at `index`, and the index at which that encoding ends.
    pub fn encoding_at(&self, index: usize) -> (Encoding, usize) {
        let next = self.encodings.partition_point(|&(start, _)| start <= index);
        let encoding = self.encodings[..next].last().map_or(Encoding::Plain, |&(_, encoding)| encoding);
        (encoding, self.encodings.get(next).map_or(self.bytes.len(), |&(start, _)| start))
    }
}

impl Image {
    /// Up to `len` bytes of code at a virtual address; in a module, at a distance from the start of its code.
    pub(crate) fn code(&self, address: u64, len: u64) -> Option<Code<'_>> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        if self.elf.is_relocatable {
            return module_code(&self.elf, address, len);
        }
        let mut code = Code::plain(self.bytes_at(address, len)?, Machine::of(&self.elf), address);
        code.file = Some(&*self.elf.path).filter(|path| !path.as_os_str().is_empty());
        let marks = self.encodings.get_or_init(|| encodings(self));
        let first = marks.partition_point(|&(start, _)| start <= address).saturating_sub(1);
        let indices = marks[first..].iter().map(|&(start, kind)| (start.saturating_sub(address), kind));
        let within = indices.take_while(|&(index, _)| index < code.bytes.len() as u64);
        code.encodings = within.map(|(index, kind)| (index as usize, kind)).collect();
        Some(code)
    }
}

/// The addresses at which an encoding starts, by mapping symbols, and on 32-bit Arm by functions' low bits.
fn encodings(image: &Image) -> Vec<(u64, Encoding)> {
    let machine = image.elf.machine;
    if ![elf::EM_ARM, elf::EM_AARCH64, elf::EM_RISCV].contains(&machine) {
        return Vec::new();
    }
    let (file, kind) =
        image.symtab_file().map_or((&image.elf, elf::SHT_DYNSYM), |file| (file, elf::SHT_SYMTAB));
    let Some(symbols) = file.section_of_kind(kind).and_then(|table| file.symbols(table)) else {
        return Vec::new();
    };
    let is_loaded =
        |index: u16| file.sections.get(usize::from(index)).is_some_and(|at| at.has(elf::SHF_EXECINSTR));
    let mark = |index| {
        let symbol = symbols.get(index).filter(|symbol| is_loaded(symbol.section.0))?;
        let encoding = match (symbol.kind, symbols.name(&symbol)) {
            (elf::STT_FUNC, _) if machine == elf::EM_ARM && symbol.value & 1 == 1 => {
                return Some((symbol.value - 1, Encoding::Thumb));
            }
            (elf::STT_FUNC, _) | (elf::STT_NOTYPE, [b'$', b'a' | b'x', ..]) => Encoding::Plain,
            (elf::STT_NOTYPE, [b'$', b't', ..]) => Encoding::Thumb,
            (elf::STT_NOTYPE, [b'$', b'd', ..]) => Encoding::Data,
            _ => return None,
        };
        Some((symbol.value, encoding))
    };
    let mut marks: Vec<_> = (1..symbols.len()).filter_map(mark).collect();
    marks.sort_unstable();
    marks.dedup_by_key(|&mut (start, _)| start);
    marks.dedup_by_key(|&mut (_, encoding)| encoding);
    marks
}

/// Where the loader puts each section of a module, from the start of its code. It packs the code in the order
/// of the sections, and discards `.init*`.
pub(crate) fn module_layout(elf: &Elf) -> impl Iterator<Item = Option<Range<u64>>> {
    let mut end = 0u64;
    elf.sections.iter().map(move |section| {
        if !section.has(elf::SHF_EXECINSTR) || elf.section_name(section).starts_with(b".init") {
            return None;
        }
        let start = end.checked_next_multiple_of(section.align.max(1))?;
        end = start.checked_add(section.size)?;
        Some(start..end)
    })
}

fn module_code(elf: &Elf, address: u64, len: usize) -> Option<Code<'_>> {
    let (index, start) = module_layout(elf).enumerate().find_map(|(index, place)| {
        Some((index, address - place.filter(|at| at.contains(&address))?.start))
    })?;
    let bytes = elf.data(&elf.sections[index])?.get(usize::try_from(start).ok()?..)?;
    let mut code = Code::plain(&bytes[..len.min(bytes.len())], Machine::of(elf), address);
    let is_table = |kind| kind == elf::SHT_RELA || kind == elf::SHT_REL;
    for table in elf.sections.iter().filter(|table| is_table(table.kind) && table.info == index) {
        let symbols = elf.symbols(elf.sections.get(table.link)?)?;
        code.unlinked.extend(elf.relocations(table).filter_map(|relocation| {
            let at = relocation.address.checked_sub(start).filter(|&at| at < code.bytes.len() as u64)?;
            let symbol = symbols.get(relocation.symbol as usize)?;
            let name = match symbol.kind {
                elf::STT_SECTION => elf.section_name(elf.sections.get(usize::from(symbol.section.0))?),
                _ => symbols.name(&symbol),
            };
            Some((at as usize, String::from_utf8_lossy(name).into_owned()))
        }));
    }
    code.unlinked.sort_unstable();
    Some(code)
}
