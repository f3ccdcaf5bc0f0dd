//! What the slots of the global offset table lead to, since code calls through them.

use std::borrow::Cow;

use foldhash::HashMap;
use object::{Endian, elf};

use crate::elf::Elf;
use crate::plt::{self, Target};
use crate::symtab::SymbolTable;

const SECTIONS: [&str; 2] = [".got", ".got.plt"];

/// The slots that the loader fills in, by address.
pub(crate) struct Got(HashMap<u64, Target>);

pub(crate) fn holds(elf: &Elf, address: u64) -> bool {
    SECTIONS.iter().filter_map(|name| elf.section(name)).any(|section| section.addresses().contains(&address))
}

impl Got {
    pub(crate) fn new(elf: &Elf) -> Self {
        let extents: Vec<_> =
            SECTIONS.iter().filter_map(|name| Some(elf.section(name)?.addresses())).collect();
        let tables = elf.sections.iter().filter(|table| [elf::SHT_RELA, elf::SHT_REL].contains(&table.kind));
        let slots = tables.filter(|table| table.has(elf::SHF_ALLOC)).flat_map(|table| {
            let relocations = elf.relocations(table);
            let own = relocations.filter(|slot| extents.iter().any(|extent| extent.contains(&slot.address)));
            own.map(move |slot| (slot.address, plt::target(&slot, table)))
        });
        Self(slots.collect())
    }

    /// The name of what the slot at `address` points to.
    pub(crate) fn name<'a>(
        &self,
        address: u64,
        elf: &'a Elf,
        table: &'a SymbolTable,
    ) -> Option<Cow<'a, str>> {
        // A slot with a packed relocation, or with none, holds the address itself.
        let stored = || Some(Target::Address(elf.endian.read_u64(*elf.bytes_from(address)?.first_chunk()?)));
        self.0.get(&address).copied().or_else(stored)?.name(elf, table)
    }
}
