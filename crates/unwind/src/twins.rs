//! Searches x86-64 code for a second caller that would leave a stack of the same shape as the first.

use crate::cache::Cache;
use crate::callers::displaced;
use crate::imports::Import;
use crate::{Arch, Located, Unwinder};

/// More code than this takes too long to search.
const MAX_TEXT: usize = 16 << 20;
const ARCH: Arch = Arch::X86_64;

impl Unwinder {
    /// Whether another function of the caller's binary calls the callee by name, from a frame of the same size.
    /// Both are given by a [`crate::Frame::address`]. False where the code cannot be searched.
    pub fn has_twin<'m>(&mut self, pair: [u64; 2], locate: impl FnMut(u64) -> Option<Located<'m>>) -> bool {
        let [Some(call), Some(callee)] = pair.map(locate) else { return false };
        call.id == callee.id
            && self.twins.get([call, callee], || twin(&mut self.cache, &call, &callee).is_some())
    }
}

/// An address in the twin's call.
fn twin(cache: &mut Cache, call: &Located<'_>, callee: &Located<'_>) -> Option<u64> {
    let (info, image) = (call.info?, call.info?.image().ok()?);
    let is_x86_64 = Arch::from_elf_machine(image.machine()) == Some(ARCH);
    let text = image.section(".text").filter(|text| is_x86_64 && text.data.len() <= MAX_TEXT)?;
    let entry = info.function(image, ARCH, image.address_of_offset(callee.offset)?)?.start;
    let site = image.address_of_offset(call.offset)?;
    let (caller, shape) = (info.function(image, ARCH, site)?, cache.cfa(info, image, ARCH, site)?);
    // The last byte of the opcode of `call label`, and of `call *label(%rip)`.
    let calls = memchr::memchr2_iter(0xe8, 0x15, text.data).filter_map(|index| {
        let end = text.address.wrapping_add(index as u64 + 5);
        let target = displaced(end, *text.data[index + 1..].first_chunk()?);
        let is_call = match text.data[..=index] {
            [.., 0xe8] => target == entry,
            [.., 0xff, _] => {
                matches!(info.imports(image).get(target), Some(Import::Local(to)) if to == entry)
            }
            _ => false,
        };
        is_call.then_some(end.wrapping_sub(1))
    });
    calls
        .filter(|other| !caller.contains(other))
        .find(|&other| cache.cfa(info, image, ARCH, other).as_ref() == Some(&shape))
}
