//! Reduces 32-bit Arm's `.ARM.exidx` and `.ARM.extab` entries to rules (EHABI, sections 6, 7 and 10).

use ferf_binaries::Image;
use gimli::Endianity;

use crate::dwarf::byte_order;
use crate::rule::{Cfa, Kind, Plan, Rule, Source};
use crate::{Arch, End};

const CANNOT_UNWIND: u32 = 1;
const COMPACT: u32 = 1 << 31;
const SP: u8 = 13;
const LR: u8 = 14;
const PC: u8 = 15;

/// Follows a signed 31-bit offset from the word that holds it.
fn follow(place: u64, word: u32) -> u64 {
    (place as u32).wrapping_add_signed((word << 1) as i32 >> 1).into()
}

/// The plan for an address, unless the table says nothing about it.
pub(crate) fn plan(image: &Image, address: u64) -> Option<Plan> {
    let word = |place| Some(byte_order(image.is_big_endian()).read_u32(image.bytes_at(place, 4)?.get(..4)?));
    let table = image.section(".ARM.exidx")?;
    let entry = |index: usize| table.address.wrapping_add(8 * index as u64);
    let (mut low, mut high) = (0, table.data.len() / 8);
    while low < high {
        let middle = low.midpoint(high);
        if follow(entry(middle), word(entry(middle))?) <= address { low = middle + 1 } else { high = middle }
    }
    let mut place = entry(low.checked_sub(1)?).wrapping_add(4);
    match word(place)? {
        CANNOT_UNWIND => return None,
        inline if inline & COMPACT != 0 => {}
        offset => place = follow(place, offset),
    }
    // How many bytes precede the instructions, the last of which then counts the further words.
    let (skipped, counted) = match word(place)? >> 24 {
        0x80 => (1, false),
        0x81 | 0x82 => (2, true),
        0x83.. => return Some(Plan::Stop(End::BadRule)),
        _ => {
            // The GNU personality routines are followed by instructions too.
            place = place.wrapping_add(4);
            (1, true)
        }
    };
    let further = if counted { word(place)?.to_be_bytes()[skipped - 1] } else { 0 };
    let words = (0..=u64::from(further)).map_while(|index| word(place.wrapping_add(4 * index)));
    let rule = interpret(words.flat_map(u32::to_be_bytes).skip(skipped));
    Some(rule.map_or(Plan::Stop(End::BadRule), Plan::Step))
}

/// The virtual stack pointer as a register plus an offset, and where each register was popped from.
struct Machine {
    base: u8,
    offset: i32,
    popped: [Option<i32>; 16],
}

impl Machine {
    fn advance(&mut self, bytes: i32) -> Option<()> {
        // Once the stack pointer itself is popped, nothing else can be placed relative to the base.
        self.offset = self.offset.checked_add(bytes).filter(|_| self.popped[usize::from(SP)].is_none())?;
        Some(())
    }

    fn pop(&mut self, mask: u16) -> Option<()> {
        let mut place = self.offset;
        self.advance(4 * mask.count_ones() as i32)?;
        for register in (0..16).filter(|register| mask >> register & 1 == 1) {
            self.popped[register] = Some(place);
            place += 4;
        }
        (mask != 0).then_some(())
    }

    fn rule(&self) -> Option<Rule> {
        let source =
            |slot: u8| self.popped[usize::from(slot)]?.checked_sub(self.offset).map(Source::AtOffset);
        // Only a signal trampoline restores both the stack pointer and the program counter.
        let is_signal = source(PC).is_some() && source(SP).is_some();
        let kind = if is_signal { Kind::Signal } else { Kind::CallSitesOnly };
        let return_address = source(PC).or(source(LR)).unwrap_or(Source::Register(LR));
        let cfa = Cfa::Register { slot: self.base, offset: self.offset };
        let mut rule = Rule::new(Arch::Arm, kind, cfa, return_address);
        for (slot, source) in (0..PC).filter_map(|slot| Some((slot, source(slot)?))) {
            rule.restore(slot, source);
        }
        Some(rule)
    }
}

fn interpret(mut code: impl Iterator<Item = u8>) -> Option<Rule> {
    let mut machine = Machine { base: SP, offset: 0, popped: [None; 16] };
    let count = |byte: u8, mask: u8| i32::from(byte & mask) + 1;
    while let Some(opcode) = code.next() {
        match opcode {
            0x00..=0x3f => machine.advance(4 * count(opcode, 0x3f))?,
            0x40..=0x7f => machine.advance(-4 * count(opcode, 0x3f))?,
            0x80..=0x8f => machine.pop(u16::from_be_bytes([opcode, code.next()?]) << 4)?,
            0x90..=0x9c | 0x9e if machine.popped == [None; 16] => {
                (machine.base, machine.offset) = (opcode & 15, 0)
            }
            0xa0..=0xaf => {
                machine.pop(((1 << count(opcode, 7)) - 1) << 4 | u16::from(opcode >> 3 & 1) << LR)?
            }
            0xb0 => break,
            0xb1 => machine.pop(code.next().filter(|&mask| mask < 16)?.into())?,
            0xb2 => machine.advance(0x204 + 4 * small_leb128(&mut code)?)?,
            // The rest pop floating-point and vector registers.
            0xb3 => machine.advance(8 * count(code.next()?, 15) + 4)?,
            0xb8..=0xbf => machine.advance(8 * count(opcode, 7) + 4)?,
            0xc0..=0xc5 | 0xd0..=0xd7 => machine.advance(8 * count(opcode, 7))?,
            0xc6 | 0xc8 | 0xc9 => machine.advance(8 * count(code.next()?, 15))?,
            0xc7 => machine.advance(4 * code.next()?.count_ones() as i32)?,
            _ => return None,
        }
    }
    machine.rule()
}

fn small_leb128(code: &mut impl Iterator<Item = u8>) -> Option<i32> {
    let mut value = 0;
    for (shift, byte) in [0, 7, 14, 21].into_iter().zip(code) {
        value |= i32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(base: u8, offset: i32, return_address: Source, saved: &[(u8, i32)]) -> Option<Rule> {
        let mut rule =
            Rule::new(Arch::Arm, Kind::CallSitesOnly, Cfa::Register { slot: base, offset }, return_address);
        saved.iter().for_each(|&(slot, offset)| rule.restore(slot, Source::AtOffset(offset)));
        Some(rule)
    }

    #[test]
    fn instructions_become_rules() {
        let read = |code: &[u8]| interpret(code.iter().copied());
        assert_eq!(read(&[0xb0, 0xff]), rule(SP, 0, Source::Register(LR), &[]));
        // vsp += 12; pop {d8, d9}; pop {r4, r5, lr}
        let saved = [(4, -12), (5, -8), (LR, -4)];
        assert_eq!(read(&[0x02, 0xc9, 0x81, 0xa9]), rule(SP, 40, Source::AtOffset(-4), &saved));
        // vsp = r11; vsp -= 12; pop {r11, sp, lr}
        let saved = [(11, -12), (SP, -8), (LR, -4)];
        assert_eq!(read(&[0x9b, 0x42, 0x86, 0x80]), rule(11, 0, Source::AtOffset(-4), &saved));
        assert_eq!(read(&[0xb2, 0x81, 0x01]), rule(SP, 0x204 + 4 * 129, Source::Register(LR), &[]));
        assert_eq!(read(&[0x80, 0x00]), None, "refuses to unwind");
        assert_eq!(read(&[0x84]), None, "is cut short");
    }
}
