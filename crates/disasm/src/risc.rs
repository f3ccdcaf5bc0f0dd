//! Every instruction set but x86: those whose first bits give an instruction's length.

use capstone::{Arch, Capstone, Endian, ExtraMode, Mode};

use crate::{Branch, Instruction, Isa, Text, branches};

pub(crate) struct Printer {
    isa: Isa,
    /// The order of an instruction's bytes. Arm's and RISC-V's are little-endian whatever their data is.
    is_big_endian: bool,
    capstone: Option<Capstone>,
    /// If the latest instruction was RISC-V's `auipc`, its address and its word.
    upper: Option<(u64, u32)>,
}

impl Printer {
    pub(crate) fn new(isa: Isa, is_big_endian: bool) -> Self {
        let (arch, mode, extra) = match isa {
            Isa::Arm => (Arch::ARM, Mode::Arm, Some(ExtraMode::V8)),
            Isa::Thumb => (Arch::ARM, Mode::Thumb, Some(ExtraMode::V8)),
            Isa::S390 => (Arch::SYSZ, Mode::Default, None),
            Isa::PowerPc32 => (Arch::PPC, Mode::Mode32, None),
            Isa::PowerPc64 => (Arch::PPC, Mode::Mode64, None),
            Isa::RiscV32 => (Arch::RISCV, Mode::RiscV32, Some(ExtraMode::RiscVC)),
            Isa::RiscV64 => (Arch::RISCV, Mode::RiscV64, Some(ExtraMode::RiscVC)),
            _ => (Arch::ARM64, Mode::Arm, None),
        };
        let is_big_endian = arch == Arch::SYSZ || (arch == Arch::PPC && is_big_endian);
        let endian = if is_big_endian { Endian::Big } else { Endian::Little };
        Self {
            isa,
            is_big_endian,
            capstone: Capstone::new_raw(arch, mode, extra.into_iter(), Some(endian)).ok(),
            upper: None,
        }
    }

    /// Up to four bytes as a number.
    fn number(&self, bytes: &[u8]) -> u32 {
        let push = |number: u32, &byte: &u8| number << 8 | u32::from(byte);
        if self.is_big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
    }

    fn len(&self, bytes: &[u8]) -> usize {
        let first = |len: usize| self.number(&bytes[..len.min(bytes.len())]);
        match self.isa {
            Isa::Thumb if first(2) >> 11 < 0b11101 => 2,
            Isa::S390 => [2, 4, 4, 6][first(1) as usize >> 6],
            Isa::RiscV32 | Isa::RiscV64 => match first(1).trailing_ones() {
                0 | 1 => 2,
                5 => 6,
                6 => 8,
                _ => 4,
            },
            // Power10's prefix.
            Isa::PowerPc64 if first(4) >> 26 == 1 => 8,
            _ => 4,
        }
    }

    fn branch(&self, bytes: &[u8], address: u64) -> Option<(Branch, Option<u64>)> {
        let (head, tail) = bytes.split_at(bytes.len().min(4));
        let word = self.number(head);
        let (kind, distance) = match self.isa {
            Isa::Arm => branches::arm(word),
            Isa::Thumb if bytes.len() == 2 => branches::narrow_thumb(word),
            Isa::Thumb => branches::wide_thumb(word & 0xffff, word >> 16, address),
            Isa::S390 => branches::s390(word << (32 - 8 * head.len()), self.number(tail)),
            Isa::PowerPc32 | Isa::PowerPc64 => branches::power(word, address),
            Isa::RiscV32 | Isa::RiscV64 => branches::risc_v(word, self.isa == Isa::RiscV32),
            _ => branches::arm64(word),
        }?;
        let is_32_bit = matches!(self.isa, Isa::Arm | Isa::Thumb | Isa::PowerPc32 | Isa::RiscV32);
        let mask = if is_32_bit { u32::MAX.into() } else { u64::MAX };
        Some((kind, distance.map(|distance| address.wrapping_add_signed(distance) & mask)))
    }

    /// The address that RISC-V makes of an `auipc` and the call, addition or load after it.
    fn reference(&mut self, bytes: &[u8], address: u64) -> Option<u64> {
        let is_risc_v = matches!(self.isa, Isa::RiscV32 | Isa::RiscV64);
        let word = if is_risc_v && bytes.len() == 4 { self.number(bytes) } else { 0 };
        let (start, upper) =
            std::mem::replace(&mut self.upper, (word & 0x7f == 0x17).then_some((address, word)))?;
        let adds = matches!(word & 0x7f, 0x03 | 0x67) || word & 0x707f == 0x13;
        let distance = i64::from(upper as i32 & !0xfff) + i64::from(word as i32 >> 20);
        (adds && start.wrapping_add(4) == address && upper >> 7 & 31 == word >> 15 & 31)
            .then(|| start.wrapping_add_signed(distance))
    }

    /// Whether Capstone knows the instruction.
    fn word(&self, bytes: &[u8], address: u64, text: &mut Text) -> Option<()> {
        let mut instructions = self.capstone.as_ref()?.disasm_iter(bytes, address).ok()?;
        let instruction = instructions.next().filter(|instruction| instruction.len() == bytes.len())?;
        text.mnemonic.push_str(instruction.mnemonic()?);
        text.operands.push_str(instruction.op_str().unwrap_or_default().trim());
        Some(())
    }

    pub(crate) fn decode<'a>(&mut self, bytes: &[u8], address: u64, text: &'a mut Text) -> Instruction<'a> {
        let Some(bytes) = bytes.get(..self.len(bytes)) else {
            text.set_bytes(bytes);
            return text.instruction(bytes.len(), None);
        };
        let branch = self.branch(bytes, address);
        let has_target = matches!(branch, Some((_, Some(_))));
        if self.word(bytes, address, text).is_none() {
            text.set_bytes(bytes);
            text.operands.push_str(if has_target { " # " } else { "" });
        } else if has_target {
            let others = text.operands.rfind(", ").map_or(0, |comma| comma + 2);
            text.operands.truncate(others);
        }
        Instruction { reference: self.reference(bytes, address), ..text.instruction(bytes.len(), branch) }
    }
}
