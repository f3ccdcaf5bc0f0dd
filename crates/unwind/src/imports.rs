//! Where the slots of an x86-64 binary's global offset table lead, by its relocations.

use ferf_binaries::Image;
use foldhash::HashMap;

const GLOB_DAT: u32 = 6;
const JUMP_SLOT: u32 = 7;
const RELATIVE: u32 = 8;
/// The size of a relocation, and of a symbol.
const ENTRY: usize = 24;
const SYMBOL_IS_CHOSEN_AT_LOAD: u8 = 10;

/// What the loader puts in a slot.
#[derive(Clone, Copy)]
pub(crate) enum Import {
    /// An address in the same binary.
    Local(u64),
    /// Something in another binary.
    Foreign,
}

pub(crate) struct Imports(HashMap<u64, Import>);

impl Imports {
    pub fn read(image: &Image) -> Self {
        let sections = |names: [&str; 2]| names.map(|name| image.section(name)).into_iter().flatten();
        let tables: Vec<_> = sections([".got", ".got.plt"]).map(|it| (it.address, it.data.len())).collect();
        let symbols = image.section(".dynsym").map_or(&[][..], |section| section.data.as_chunks::<ENTRY>().0);
        let import = |relocation: &[u8; ENTRY]| {
            let [slot, info, addend] = words(relocation);
            tables.iter().find(|&&(start, size)| slot.wrapping_sub(start) < size as u64)?;
            let import = match info as u32 {
                RELATIVE => Import::Local(addend),
                GLOB_DAT | JUMP_SLOT => match symbols.get((info >> 32) as usize)? {
                    [_, _, _, _, _, _, 0, 0, ..] => Import::Foreign,
                    [_, _, _, _, kind, ..] if kind & 15 == SYMBOL_IS_CHOSEN_AT_LOAD => return None,
                    symbol => Import::Local(words(symbol)[1]),
                },
                _ => return None,
            };
            Some((slot, import))
        };
        let relocations = sections([".rela.dyn", ".rela.plt"]).flat_map(|it| it.data.as_chunks::<ENTRY>().0);
        Self(relocations.filter_map(import).collect())
    }

    pub fn get(&self, slot: u64) -> Option<Import> {
        self.0.get(&slot).copied()
    }
}

fn words(entry: &[u8; ENTRY]) -> [u64; 3] {
    std::array::from_fn(|index| u64::from_le_bytes(entry.as_chunks().0[index]))
}
