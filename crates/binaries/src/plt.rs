//! Names for the stubs through which a binary calls shared libraries: `puts@plt`.
//!
//! On x86 each stub is decoded to see which GOT slot it jumps through, since bfd, lld and mold all order
//! and pad them differently. Elsewhere stubs follow a header in the order of their relocations.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use object::elf;

use crate::Symbol;
use crate::demangle::display_name;
use crate::elf::{Elf, Relocation, SectionHeader};
use crate::symtab::SymbolTable;

const SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// What a stub calls, or a GOT slot points to.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The code that calls the dynamic linker.
    Header,
    /// A symbol, by the section number of its table and its own number there.
    Symbol(usize, u32),
    /// The function at this address, or whatever it picks if it is an indirect one.
    Address(u64),
    Unknown,
}

impl Target {
    pub(crate) fn name<'a>(self, elf: &'a Elf, table: &'a SymbolTable) -> Option<Cow<'a, str>> {
        let name = match self {
            Self::Symbol(section, number) => {
                let symbols = elf.symbols(elf.sections.get(section)?)?;
                display_name(symbols.name(&symbols.get(number as usize)?), table.demangle)
            }
            Self::Address(address) => {
                table.name(table.find(address).filter(|symbol| symbol.start == address)?.index as usize)
            }
            Self::Header | Self::Unknown => return None,
        };
        Some(name).filter(|name| !name.is_empty())
    }
}

/// A binary's stubs, sorted by address.
pub(crate) struct Stubs(Vec<(Range<u64>, Target)>);

/// The addresses at which stubs are.
pub(crate) fn extents(elf: &Elf) -> Vec<Range<u64>> {
    let sections = SECTIONS.iter().filter_map(|name| elf.section(name));
    sections.filter(|section| section.has(elf::SHF_EXECINSTR)).map(SectionHeader::addresses).collect()
}

impl Stubs {
    pub(crate) fn new(elf: &Elf) -> Self {
        let is_x86 = matches!(elf.machine, elf::EM_386 | elf::EM_X86_64);
        let mut stubs = if is_x86 { decoded(elf) } else { counted(elf).unwrap_or_default() };
        stubs.sort_unstable_by_key(|(addresses, _)| addresses.start);
        Self(stubs)
    }

    pub(crate) fn find(&self, address: u64) -> Option<Symbol> {
        let index = self.0.partition_point(|(addresses, _)| addresses.start <= address).checked_sub(1)?;
        let Range { start, end } = self.0[index].0;
        (address < end).then_some(Symbol { index: index as u32, start, end })
    }

    /// The name of the stub with this index, which starts at the file offset `offset`.
    pub(crate) fn name(&self, index: usize, offset: u64, elf: &Elf, table: &SymbolTable) -> String {
        let target = self.0.get(index).map_or(Target::Unknown, |&(_, target)| target);
        match target.name(elf, table) {
            None if matches!(target, Target::Header) => ".plt".to_owned(),
            Some(callee) => format!("{callee}@plt"),
            None => format!("offset_{offset:#x}@plt"),
        }
    }
}

pub(crate) fn target(relocation: &Relocation, table: &SectionHeader) -> Target {
    match (relocation.symbol, relocation.addend) {
        (0, Some(addend)) => Target::Address(addend as u64),
        (0, None) => Target::Unknown,
        (number, _) => Target::Symbol(table.link, number),
    }
}

fn decoded(elf: &Elf) -> Vec<(Range<u64>, Target)> {
    let got = elf.section(".got.plt").or_else(|| elf.section(".got")).map_or(0, |got| got.address);
    let mut stubs: Vec<(Range<u64>, Target)> = Vec::new();
    let mut by_slot = HashMap::default();
    for name in SECTIONS {
        let Some((section, code)) = elf.section(name).and_then(|section| Some((section, elf.data(section)?)))
        else {
            continue;
        };
        // Without room for a branch-target marker, a stub is a jump and two bytes of padding.
        let is_short = matches!(
            code,
            [0xff, 0x25 | 0xa3, _, _, _, _, 0x66, 0x90 | 0xcc, ..]
                | [0xff, 0x25, _, _, _, _, 0xcc, 0xcc, 0xff, ..]
        );
        let size = if is_short || section.entry_size == 8 { 8 } else { 16 };
        for (start, stub) in section.addresses().step_by(size).zip(code.chunks(size)) {
            let end = start.saturating_add(stub.len() as u64);
            match (got_slot(stub, start, got, elf), stubs.last_mut()) {
                (Some(slot), _) => {
                    by_slot.insert(slot, stubs.len());
                    stubs.push((start..end, Target::Unknown));
                }
                (None, Some((header, Target::Header))) if header.end == start => header.end = end,
                (None, _) => {
                    stubs.push((start..end, if name == ".plt" { Target::Header } else { Target::Unknown }))
                }
            }
        }
    }
    for table in
        [".rela.plt", ".rel.plt", ".rela.dyn", ".rel.dyn"].iter().filter_map(|name| elf.section(name))
    {
        // Relative relocations, of which there can be millions, come first and need not be read.
        for relocation in elf.relocations(table).rev() {
            if by_slot.is_empty() {
                break;
            }
            if let Some(index) = by_slot.remove(&relocation.address) {
                stubs[index].1 = target(&relocation, table);
            }
        }
    }
    stubs
}

/// The GOT slot through which the x86 stub at `address` jumps.
fn got_slot(stub: &[u8], address: u64, got: u64, elf: &Elf) -> Option<u64> {
    let mut rest = stub;
    loop {
        rest = match rest {
            // endbr, a bnd prefix, or mold loading the stub's number.
            [0xf3, 0x0f, 0x1e, _, rest @ ..] | [0xf2, rest @ ..] => rest,
            [0x41, 0xbb, _, _, _, _, rest @ ..] | [0xb9, _, _, _, _, rest @ ..] => rest,
            &[0xff, mode @ (0x25 | 0xa3), a, b, c, d, ref after @ ..] => {
                let base = match mode {
                    0x25 if elf.machine == elf::EM_X86_64 => {
                        address.wrapping_add((stub.len() - after.len()) as u64)
                    }
                    0x25 => return Some(u32::from_le_bytes([a, b, c, d]).into()),
                    _ => got,
                };
                return Some(base.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()));
            }
            _ => return None,
        }
    }
}

fn counted(elf: &Elf) -> Option<Vec<(Range<u64>, Target)>> {
    let (plt, table) = (elf.section(".plt")?, elf.section(".rela.plt").or_else(|| elf.section(".rel.plt"))?);
    let count = elf.relocations(table).count() as u64;
    // The sizes of the header and of a stub, the usual pair first.
    let layouts: &[(u64, u64)] = match elf.machine {
        elf::EM_ARM => &[(20, 12), (32, 16), (20, 16), (0, 12)],
        elf::EM_AARCH64 => &[(32, 16), (32, 24), (0, 16)],
        elf::EM_RISCV | elf::EM_LOONGARCH => &[(32, 16), (0, 16)],
        elf::EM_S390 => &[(32, 32), (32, 16), (48, 16)],
        _ => return None,
    };
    // Thread-local descriptors have relocations here but no stubs, so no layout may fit exactly.
    let fitting = layouts.iter().find(|(header, stub)| header + count * stub == plt.size);
    let &(header, size) = fitting.or(layouts.first().filter(|_| elf.machine == elf::EM_AARCH64))?;
    let Range { start, end } = plt.addresses();
    let first = start.checked_add(header)?;
    let stubs = (first..end).step_by(size as usize).zip(elf.relocations(table));
    let stubs =
        stubs.map(|(start, relocation)| (start..start.saturating_add(size), target(&relocation, table)));
    Some((header > 0).then_some((start..first, Target::Header)).into_iter().chain(stubs).collect())
}
