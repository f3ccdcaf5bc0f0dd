//! Searches x86-64 code for a second caller that would leave a stack of the same shape as the first.

use ferf_binaries::Image;
use memchr::memmem;

use crate::cache::Cache;
use crate::callers::displaced;
use crate::calls::x86_indirect_len;
use crate::imports::Import;
use crate::{Arch, Located, Unwinder};

/// More code than this takes too long to search.
const MAX_TEXT: usize = 16 << 20;
const ARCH: Arch = Arch::X86_64;

/// How another function, with a frame of the caller's size, could call the callee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Twin {
    /// It calls through a pointer, and the binary takes the callee's address.
    ByPointer,
    /// It calls the callee by name.
    ByName,
}

impl Unwinder {
    /// The twin of a caller in its own binary. Caller and callee are given by a [`crate::Frame::address`].
    /// `None` too where the code cannot be searched.
    pub fn twin<'m>(
        &mut self,
        pair: [u64; 2],
        locate: impl FnMut(u64) -> Option<Located<'m>>,
    ) -> Option<Twin> {
        let [Some(call), Some(callee)] = pair.map(locate) else { return None };
        (call.id == callee.id).then_some(())?;
        self.twins.get([call, callee], || twin(&mut self.cache, &call, &callee))
    }
}

fn twin(cache: &mut Cache, call: &Located<'_>, callee: &Located<'_>) -> Option<Twin> {
    let (info, image) = (call.info?, call.info?.image().ok()?);
    let is_x86_64 = Arch::from_elf_machine(image.machine()) == Some(ARCH);
    let text = image.section(".text").filter(|text| is_x86_64 && text.data.len() <= MAX_TEXT)?;
    let entry = info.function(image, ARCH, image.address_of_offset(callee.offset)?)?.start;
    let site = image.address_of_offset(call.offset)?;
    let (caller, shape) = (info.function(image, ARCH, site)?, cache.cfa(info, image, ARCH, site)?);
    let mut is_in_twin = |index: usize| {
        let other = text.address.wrapping_add(index as u64);
        !caller.contains(&other) && cache.cfa(info, image, ARCH, other).as_ref() == Some(&shape)
    };
    // Where the four bytes after `index` lead, if they end an instruction.
    let target = |index: usize| {
        Some(displaced(text.address.wrapping_add(index as u64 + 5), *text.data[index + 1..].first_chunk()?))
    };
    let imports_callee =
        |slot| matches!(info.imports(image).get(slot), Some(Import::Local(to)) if to == entry);
    // The last byte of the opcode of `call label`, and of `call *label(%rip)`.
    let calls_by_name = |&index: &usize| match text.data[..=index] {
        [.., 0xe8] => target(index) == Some(entry),
        [.., 0xff, _] => target(index).is_some_and(imports_callee),
        _ => false,
    };
    if memchr::memchr2_iter(0xe8, 0x15, text.data).filter(calls_by_name).any(&mut is_in_twin) {
        return Some(Twin::ByName);
    }
    // `lea label(%rip)`, and a load from the global offset table.
    let takes_address = |index: usize| match text.data[index..] {
        [0x8d, modrm, ..] if modrm & 0xc7 == 5 => target(index + 1) == Some(entry),
        [0x8b, modrm, ..] if modrm & 0xc7 == 5 => target(index + 1).is_some_and(imports_callee),
        _ => false,
    };
    let calls_by_pointer = |&index: &usize| {
        let is_import = text.data.get(index + 1) == Some(&0x15)
            && target(index + 1).is_some_and(|slot| info.imports(image).get(slot).is_some());
        !is_import && x86_indirect_len(&text.data[index..]).is_some()
    };
    let has_pointer = memchr::memchr2_iter(0x8d, 0x8b, text.data).any(takes_address) || stores(image, entry);
    let pointer_calls = || memchr::memchr_iter(0xff, text.data).filter(calls_by_pointer);
    (has_pointer && pointer_calls().any(is_in_twin)).then_some(Twin::ByPointer)
}

/// Whether an address stands in a binary's data, as it is or in a relocation, or is a constant in its code.
fn stores(image: &Image, address: u64) -> bool {
    let holds =
        |name, bytes: &[u8]| image.section(name).is_some_and(|it| memmem::find(it.data, bytes).is_some());
    let is_fixed = image.address_of_offset(0).is_some_and(|base| base != 0);
    [".rela.dyn", ".data", ".data.rel.ro"].iter().any(|name| holds(name, &address.to_le_bytes()))
        || is_fixed && [".text", ".rodata"].iter().any(|name| holds(name, &(address as u32).to_le_bytes()))
}
