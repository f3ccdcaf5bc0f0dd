//! Checks that a supposed return address follows a call instruction.

use ferf_disasm::x86::{Bits, classify};

use crate::{Arch, Located};

/// The call that ends at a return address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    /// Its target is this far from the return address.
    Direct(i64),
    /// Its target is in a register or in memory, or is not decoded.
    Other,
}

/// The call whose last byte is at `place`, if the code is at hand and is one.
pub(crate) fn ending_at(arch: Arch, place: &Located<'_>) -> Option<Call> {
    let image = place.info?.image().ok()?;
    let start = image.address_of_offset(place.offset)?.checked_sub(7)?;
    let code: [u8; 8] = image.bytes_at(start, 8)?.try_into().ok()?;
    let last_word = (u64::from_le_bytes(code) >> 32) as u32;
    match arch {
        Arch::X86_64 | Arch::I386 if code[3] == 0xe8 => Some(Call::Direct((last_word as i32).into())),
        Arch::X86_64 | Arch::I386 => {
            (2..8).any(|size| x86_indirect_len(&code[8 - size..]) == Some(size)).then_some(Call::Other)
        }
        // bl
        Arch::Arm64 if last_word >> 26 == 0b10_0101 => {
            Some(Call::Direct(i64::from((last_word << 6) as i32 >> 4) - 4))
        }
        // blr, with or without authentication
        Arch::Arm64 => (last_word & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Other),
        Arch::Arm => is_arm_call(last_word).then_some(Call::Other),
        Arch::S390x | Arch::Riscv64 | Arch::Ppc64 => None,
    }
}

/// The length of the call through a register or memory whose opcode starts `code`.
pub(crate) fn x86_indirect_len(code: &[u8]) -> Option<usize> {
    // Only `ff /2` is worth decoding. Its operands have the same lengths in 32-bit code.
    matches!(code, [0xff, modrm, ..] if modrm >> 3 & 7 == 2).then_some(())?;
    classify(code, Bits::B64, 0).ok().map(|call| call.len.into())
}

fn is_arm_call(word: u32) -> bool {
    let arm = word >> 24 & 0xf == 0xb || word >> 25 == 0x7d || word & 0x0fff_fff0 == 0x012f_ff30;
    let thumb = word & 0xc000_f800 == 0xc000_f000 || word >> 16 & 0xff87 == 0x4780;
    arm || thumb
}
