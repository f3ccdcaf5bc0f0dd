//! ELF symbol tables, sorted by address.
//!
//! Building reads no names and allocates once. Choosing among aliases and sizing labels is left to
//! the lookups, because a profile touches few of a large library's symbols.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use object::{Endian, elf};

use crate::aliases::{self, Binding, Standing};
use crate::code::module_layout;
use crate::demangle::display_name;
use crate::elf::{Elf, RawSymbol, RawSymbols, SectionHeader};
use crate::{Image, Symbol};

/// How many earlier symbols are tried when the nearest one ends before an address. Assembly nests symbols.
const NESTING_LIMIT: usize = 64;
const BLOCK: usize = 32;
/// Marks the second of a table's sources in [`Entry::origin`].
const DYNAMIC: u32 = 1 << 31;

#[derive(Clone, Copy)]
struct Entry {
    start: u64,
    size: u32,
    /// The symbol's index in its source, with [`DYNAMIC`] set for `.dynsym`.
    origin: u32,
}

/// Whose symbols a table holds, which decides what is left out and how they are placed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    User,
    Kernel,
}

/// Symbols by virtual address; in a kernel module, by distance from the start of its code.
pub(crate) struct SymbolTable {
    image: Arc<Elf>,
    /// The files with `.symtab` and `.dynsym`, and those sections' indices.
    sources: [Option<(Arc<Elf>, usize)>; 2],
    entries: Vec<Entry>,
    /// The start of each block of entries. It stays in the cache, where the entries of a large table do not.
    block_starts: Vec<u64>,
    /// For each entry, whether it starts inside an earlier one.
    is_nested: Vec<bool>,
    /// For the first entry of each group of aliases, one more than the group's winner, once that is known.
    winners: Vec<AtomicU32>,
    pub demangle: bool,
    /// Whether a full `.symtab` was found.
    pub is_complete: bool,
}

impl SymbolTable {
    pub(crate) fn new(image: &Image, space: Space) -> Self {
        let source = |elf: &Arc<Elf>, kind| {
            Some((elf.clone(), elf.sections.iter().position(|section| section.kind == kind)?))
        };
        let full = image.symtab_file().cloned();
        let is_complete = full.is_some();
        // A debug file's table repeats the dynamic symbols, with their versions.
        let wants_dynamic =
            space == Space::User && full.as_ref().is_none_or(|full| Arc::ptr_eq(full, &image.elf));
        let symtab = full.or_else(|| image.mini_debug_info().map(Arc::new));
        let sources = [
            symtab.and_then(|elf| source(&elf, elf::SHT_SYMTAB)),
            source(&image.elf, elf::SHT_DYNSYM).filter(|_| wants_dynamic),
        ];
        let demangle = image.options.demangle && space == Space::User;
        let table = Self {
            image: image.elf.clone(),
            sources,
            entries: Vec::new(),
            block_starts: Vec::new(),
            is_nested: Vec::new(),
            winners: Vec::new(),
            demangle,
            is_complete,
        };
        let sources = [0, DYNAMIC].map(|tag| Some((tag, table.source(tag)?)));
        let mut entries =
            Vec::with_capacity(sources.iter().flatten().map(|(_, (_, symbols))| symbols.len()).sum());
        for (tag, (elf, symbols)) in sources.into_iter().flatten() {
            let reader = Reader::new(elf, &image.elf, symbols, space);
            let count = symbols.len().min(DYNAMIC as usize / 2) as u32;
            entries.extend((1..count).filter_map(|index| reader.entry(index, tag)));
        }
        entries.sort_unstable_by_key(|entry| entry.start);
        let mut reach = 0;
        let is_nested = |entry: &Entry| {
            let before = reach;
            reach = entry.start.saturating_add(entry.size.into()).max(reach);
            before > entry.start
        };
        Self {
            block_starts: entries.iter().step_by(BLOCK).map(|entry| entry.start).collect(),
            is_nested: entries.iter().map(is_nested).collect(),
            winners: entries.iter().map(|_| AtomicU32::new(0)).collect(),
            entries,
            ..table
        }
    }

    fn source(&self, origin: u32) -> Option<(&Elf, RawSymbols<'_>)> {
        let (elf, section) = self.sources[usize::from(origin & DYNAMIC != 0)].as_ref()?;
        Some((elf, elf.symbols(&elf.sections[*section])?))
    }

    fn raw(&self, index: usize) -> Option<(RawSymbol, &[u8])> {
        let origin = self.entries.get(index)?.origin;
        let (_, symbols) = self.source(origin)?;
        let symbol = symbols.get((origin & !DYNAMIC) as usize)?;
        Some((symbol, symbols.name(&symbol)))
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.image.is_damaged() || self.sources.iter().flatten().any(|(elf, _)| elf.is_damaged())
    }

    pub(crate) fn name(&self, index: usize) -> Cow<'_, str> {
        display_name(self.raw(index).map_or(&[], |(_, name)| name), self.demangle)
    }

    /// The value of the symbol with this name, even if it is one that lookups leave out.
    pub(crate) fn value_of(&self, name: &str) -> Option<u64> {
        let (_, symbols) = self.source(0)?;
        let mut all = (1..symbols.len()).filter_map(|index| symbols.get(index));
        all.find(|symbol| symbols.name(symbol) == name.as_bytes()).map(|symbol| symbol.value)
    }

    /// The symbols with this name, as it is stored or as it is shown, in order. Aliases count, and versions do not.
    pub(crate) fn named(&self, name: &str) -> Vec<Symbol> {
        // A mangled name holds the last identifier of the shown one, so few need demangling.
        let last = name.rsplit(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap_or(name);
        let finder = memchr::memmem::Finder::new(last);
        let is_meant = |&index: &usize| {
            let stored = self.raw(index).and_then(|(_, stored)| stored.split(|&byte| byte == b'@').next());
            stored.is_some_and(|it| {
                it == name.as_bytes() || finder.find(it).is_some() && self.name(index) == name
            })
        };
        let symbol = |index: usize| {
            let start = self.entries[index].start;
            let next = self.entries.partition_point(|entry| entry.start <= start);
            Symbol { index: index as u32, start, end: self.end(index, next) }
        };
        let mut found: Vec<_> = (0..self.entries.len()).filter(is_meant).map(symbol).collect();
        found.dedup_by_key(|symbol| symbol.start);
        found
    }

    /// The innermost symbol that covers `address`.
    pub(crate) fn find(&self, address: u64) -> Option<Symbol> {
        let block = BLOCK * self.block_starts.partition_point(|&start| start <= address).checked_sub(1)?;
        let mut end =
            block + self.entries[block..].iter().take(BLOCK).filter(|entry| entry.start <= address).count();
        for _ in 0..NESTING_LIMIT {
            let start = self.entries[..end].last()?.start;
            // Few symbols have aliases, and those that do may have thousands.
            let has_aliases = end > 1 && self.entries[end - 2].start == start;
            let group = if has_aliases {
                self.entries[..end].partition_point(|entry| entry.start < start)
            } else {
                end - 1
            }..end;
            let reaches = |entry: &Entry| entry.size == 0 || address - start < u64::from(entry.size);
            if self.entries[group.clone()].iter().any(reaches) {
                let index = self.winner(group.clone());
                let end = self.end(index, group.end);
                if address < end {
                    return Some(Symbol { index: index as u32, start, end });
                }
            }
            end = if self.is_nested[group.start] { group.start } else { 0 };
        }
        None
    }

    /// A symbol without a size reaches to the next symbol, but not past its own section.
    fn end(&self, index: usize, next: usize) -> u64 {
        let Entry { start, size, .. } = self.entries[index];
        if size != 0 {
            return start.saturating_add(size.into());
        }
        let next = self.entries.get(next).map(|entry| entry.start);
        if self.image.is_relocatable {
            return next.unwrap_or(start);
        }
        let loaded = self
            .image
            .sections
            .iter()
            .filter(|section| section.has(elf::SHF_ALLOC) && !section.has(elf::SHF_TLS));
        let section = loaded.map(SectionHeader::addresses).find(|addresses| addresses.contains(&start));
        section.map_or(start, |section| section.end.min(next.unwrap_or(u64::MAX)))
    }

    fn winner(&self, group: Range<usize>) -> usize {
        if group.len() == 1 {
            return group.start;
        }
        let known = &self.winners[group.start];
        if let Some(winner) = known.load(Ordering::Relaxed).checked_sub(1) {
            return winner as usize;
        }
        // Most groups are one symbol that is in both tables, and need no demangling.
        let mut names =
            group.clone().map(|index| (self.entries[index].size, self.raw(index).map(|(_, name)| name)));
        let is_repeated = group.len() == 2 && names.next() == names.next();
        let winner =
            if is_repeated { group.start } else { self.choose(group.clone()).unwrap_or(group.start) };
        known.store(winner as u32 + 1, Ordering::Relaxed);
        winner
    }

    fn choose(&self, group: Range<usize>) -> Option<usize> {
        let mut members: Vec<_> = group.filter_map(|index| Some((index, self.raw(index)?.0))).collect();
        let origin = |index: usize| self.entries[index].origin;
        members.sort_unstable_by_key(|&(index, _)| origin(index));
        let standing = |position: usize| {
            let (index, symbol) = members[position];
            // Of sizeless aliases, perf stretches only each table's last, which then outranks the others.
            let is_last = members
                .get(position + 1)
                .is_none_or(|&(next, _)| (origin(next) ^ origin(index)) & DYNAMIC != 0);
            let binding = match symbol.binding {
                elf::STB_WEAK => Binding::Weak,
                elf::STB_GLOBAL => Binding::Global,
                _ => Binding::Local,
            };
            Standing {
                has_size: symbol.size != 0 || is_last,
                has_type: symbol.kind != elf::STT_NOTYPE,
                binding,
            }
        };
        let best = aliases::best(0..members.len(), standing, |position| self.name(members[position].0))?;
        Some(members[best].0)
    }
}

/// What a section means for the symbols in it.
#[derive(Clone, Copy)]
struct Placement {
    /// Added to a symbol's value.
    base: u64,
    keeps_labels: bool,
    /// On big-endian ppc64 a function's symbol points into `.opd`, which holds the code's address.
    holds_descriptors: bool,
}

/// Turns one table's symbols into entries.
struct Reader<'a> {
    image: &'a Elf,
    symbols: RawSymbols<'a>,
    space: Space,
    placements: Vec<Option<Placement>>,
}

impl<'a> Reader<'a> {
    fn new(elf: &Elf, image: &'a Elf, symbols: RawSymbols<'a>, space: Space) -> Self {
        let place = |(section, in_module): (&SectionHeader, Option<Range<u64>>)| {
            let name = elf.section_name(section);
            let base = if elf.is_relocatable { in_module?.start } else { 0 };
            let keeps_labels = name.windows(4).any(|word| word == b"text" || word == b"data");
            let holds_descriptors = elf.machine == elf::EM_PPC64 && name == b".opd";
            section.has(elf::SHF_ALLOC).then_some(Placement { base, keeps_labels, holds_descriptors })
        };
        Self {
            image,
            symbols,
            space,
            placements: elf.sections.iter().zip(module_layout(elf)).map(place).collect(),
        }
    }

    #[inline]
    fn entry(&self, index: u32, tag: u32) -> Option<Entry> {
        let symbol = self.symbols.get(index as usize).filter(|symbol| symbol.name != 0)?;
        let section = Some(symbol.section.0).filter(|&section| section < elf::SHN_LORESERVE)?;
        let placement = (*self.placements.get(usize::from(section))?)?;
        let mut start = symbol.value.checked_add(placement.base)?;
        match symbol.kind {
            // The low bit marks Thumb code.
            elf::STT_FUNC | elf::STT_GNU_IFUNC if self.image.machine == elf::EM_ARM => start &= !1,
            elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_OBJECT => {}
            elf::STT_NOTYPE if placement.keeps_labels && self.is_place_name(&symbol) => {}
            _ => return None,
        }
        if placement.holds_descriptors {
            start = self.image.endian.read_u64(*self.image.bytes_from(start)?.first_chunk()?);
        }
        Some(Entry { start, size: symbol.size.try_into().unwrap_or(u32::MAX), origin: index | tag })
    }

    /// Whether an untyped symbol names a place, and is not a marker that the assembler left.
    fn is_place_name(&self, label: &RawSymbol) -> bool {
        if matches!(label.visibility, elf::STV_HIDDEN | elf::STV_INTERNAL) {
            return false;
        }
        let is_marker = match (self.space, self.image.machine) {
            (Space::Kernel, _) => is_assembler_label(self.symbols.name(label)),
            (_, elf::EM_ARM | elf::EM_AARCH64) => {
                matches!(
                    self.symbols.name(label),
                    [b'$', b'a' | b'd' | b't' | b'x'] | [b'$', b'a' | b'd' | b't' | b'x', b'.', ..]
                )
            }
            (_, elf::EM_RISCV) => matches!(self.symbols.name(label), [b'$', b'd' | b'x', ..]),
            _ => false,
        };
        !is_marker
    }
}

/// Whether a kernel symbol is a local label or a mapping symbol.
pub(crate) fn is_assembler_label(name: &[u8]) -> bool {
    matches!(name, [b'$', ..] | [b'.', b'L', ..] | [b'L', b'0', ..])
}
