//! What a file defines, looked up by name: the reverse of naming an address.

use object::elf;

use crate::Image;
use crate::demangle::display_name;
use crate::elf::Elf;

/// One entry of a symbol table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Definition {
    /// Its virtual address.
    pub address: u64,
    /// Its name as stored, without a version.
    pub stored: String,
    /// Its demangled name.
    pub shown: String,
    /// Its size; zero if unknown.
    pub size: u64,
    /// Whether it is code.
    pub is_function: bool,
    /// Whether it is an IFUNC, whose code only chooses the real function.
    pub is_indirect: bool,
}

impl Image {
    /// The symbols, aliases too, whose stored name and address are wanted, by address.
    pub fn definitions(&self, is_wanted: impl Fn(&[u8], u64) -> bool) -> Vec<Definition> {
        let embedded = self.symtab_file().is_none().then(|| self.mini_debug_info()).flatten();
        let full = self.symtab_file().map(|file| &**file).or(embedded.as_ref());
        let tables =
            full.map(|file| (file, elf::SHT_SYMTAB)).into_iter().chain([(&*self.elf, elf::SHT_DYNSYM)]);
        let mut found = Vec::new();
        for (file, kind) in tables {
            let Some(symbols) = file.section_of_kind(kind).and_then(|table| file.symbols(table)) else {
                continue;
            };
            for symbol in (1..symbols.len()).filter_map(|index| symbols.get(index)) {
                let is_indirect = symbol.kind == elf::STT_GNU_IFUNC;
                let is_function = is_indirect || symbol.kind == elf::STT_FUNC;
                let is_typed =
                    is_function || symbol.kind == elf::STT_OBJECT || symbol.kind == elf::STT_NOTYPE;
                let name = symbols.name(&symbol).split(|&byte| byte == b'@').next().unwrap_or_default();
                if is_typed && symbol.section.0 != 0 && !name.is_empty() && is_wanted(name, symbol.value) {
                    let [stored, shown] =
                        [false, true].map(|demangle| display_name(name, demangle).into_owned());
                    let (address, size) = (symbol.value, symbol.size);
                    found.push(Definition { address, stored, shown, size, is_function, is_indirect });
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The file offset of what is loaded at a virtual address.
    pub fn offset_of_address(&self, address: u64) -> Option<u64> {
        let load = self.elf.loads().find(|load| address.wrapping_sub(load.address) < load.file_size)?;
        load.offset.checked_add(address.wrapping_sub(load.address))
    }

    /// If the variable that holds `address` is reached through the GOT, its slot there and the distance into it.
    /// A program may have taken such a variable over, and left the library's own unused.
    pub fn slot_of_variable(&self, address: u64) -> Option<(u64, u64)> {
        let file: &Elf = &self.elf;
        let (got, table) = (file.section(".got")?.addresses(), file.section(".rela.dyn")?);
        let symbols = file.symbols(file.sections.get(table.link)?)?;
        file.relocations(table).filter(|slot| got.contains(&slot.address)).find_map(|slot| {
            let symbol = symbols.get(slot.symbol as usize).filter(|symbol| symbol.kind == elf::STT_OBJECT)?;
            Some((slot.address, address.checked_sub(symbol.value).filter(|&into| into < symbol.size)?))
        })
    }
}
