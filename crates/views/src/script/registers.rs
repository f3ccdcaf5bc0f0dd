//! The `iregs` and `uregs` fields, as text and as JSON.

use std::fmt::Display;
use std::io::Write;

use ferf_abi::{Attr, CpuMode, Register, RegisterBlock, Sample, WideClass, WideRegister, Words, short_hex};
use serde_json::{Map, Number, Value as Json};

use crate::digits::{decimal, hex};

/// How a vector is cut into numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    kind: u8,
    bits: u32,
}

impl std::str::FromStr for Lanes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.bytes().next(), text.get(1..).and_then(|bits| bits.parse().ok())) {
            (Some(kind @ (b'i' | b'u' | b'x')), Some(bits @ (8 | 16 | 32 | 64)))
            | (Some(kind @ b'f'), Some(bits @ (32 | 64))) => Ok(Self { kind, bits }),
            _ => Err("use f32 or f64; or i (signed), u (unsigned) or x (hex) with 8, 16, 32 or 64"),
        }
    }
}

impl Lanes {
    /// Shows `visit` each lane, lowest first.
    fn each(self, words: Words<'_>, mut visit: impl FnMut(&dyn Display)) {
        let spare = u64::BITS - self.bits;
        for word in words.iter() {
            for shift in (0..u64::BITS).step_by(self.bits as usize) {
                let top = word >> shift << spare;
                match (self.kind, self.bits) {
                    (b'f', 32) => visit(&format_args!("{:?}", f32::from_bits((top >> spare) as u32))),
                    (b'f', _) => visit(&format_args!("{:?}", f64::from_bits(top))),
                    (b'i', _) => visit(&(top as i64 >> spare)),
                    (b'u', _) => visit(&(top >> spare)),
                    _ => visit(&format_args!("{:#x}", top >> spare)),
                }
            }
        }
    }

    fn write(self, out: &mut Vec<u8>, words: Words<'_>) {
        let mut before = '{';
        self.each(words, |lane| drop(write!(out, "{}{lane}", std::mem::replace(&mut before, ','))));
        out.extend_from_slice(b"} ");
    }

    /// Numbers, but for those that JSON lacks or that its readers would round.
    fn json(self, words: Words<'_>) -> Json {
        let mut lanes = Vec::new();
        self.each(words, |lane| {
            let text = lane.to_string();
            // serde_json's own parser may be off by the last bit of a float.
            let number = match self.kind {
                b'f' => text.parse().ok().and_then(Number::from_f64),
                _ => text.parse().ok().filter(|_| self.bits < 64),
            };
            lanes.push(number.map_or(Json::String(text), Json::Number));
        });
        lanes.into()
    }
}

/// What to call a register. The shadow-stack pointer is the user's, even where the kernel was interrupted.
pub(crate) fn register_name(register: Register, block: RegisterBlock, sample: &Sample<'_>) -> String {
    let name = register.name().unwrap_or("unknown".into());
    let is_foreign = block == RegisterBlock::Interrupt && sample.cpu_mode() != CpuMode::User;
    if register.is_shadow_stack_pointer() && is_foreign { format!("{name}(user)") } else { name.into() }
}

/// A name, its colon and `0x`, padded; and their length.
type Label = ([u8; 16], u8);

pub(super) struct Registers {
    elf_machine: u16,
    lanes: Option<Lanes>,
    /// What stands before each bit's value, without and with the SIMD layout, unless it needs more thought.
    labels: [[Option<Label>; 64]; 2],
}

impl Registers {
    pub fn new(elf_machine: Option<u16>, lanes: Option<Lanes>) -> Self {
        let elf_machine = elf_machine.unwrap_or(0);
        let label = |register: Register| {
            let is_cut = lanes.is_some() && register.half_of_xmm().is_some();
            let name = register.name().unwrap_or("unknown".into());
            let (text, mut padded) = (format!("{name:>5}:0x"), [0; 16]);
            padded.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
            (!is_cut && !register.is_shadow_stack_pointer()).then_some((padded, text.len() as u8))
        };
        let labels = [false, true]
            .map(|simd| std::array::from_fn(|bit| label(Register::at(elf_machine, bit as u32, simd))));
        Self { elf_machine, lanes, labels }
    }

    pub fn write(&self, out: &mut Vec<u8>, block: RegisterBlock, sample: &Sample<'_>, attr: &Attr) {
        let registers = block.of(sample);
        if registers.abi == 0 {
            return;
        }
        out.extend_from_slice(b" ABI:");
        decimal(out, registers.abi, 0);
        out.push(b' ');
        let labels = &self.labels[usize::from(registers.has_simd())];
        for (index, (bit, value)) in registers.iter().enumerate() {
            match &labels[bit as usize] {
                Some((label, len)) => {
                    // Both parts are written straight into room that is made once.
                    let ((digits, count), start, len) = (short_hex(value), out.len(), usize::from(len & 15));
                    out.extend_from_slice(&[b' '; 32]);
                    let room = &mut out[start..start + 32];
                    room[..16].copy_from_slice(label);
                    room[len..len + 16].copy_from_slice(&digits);
                    room[len + count] = b' ';
                    out.truncate(start + len + count + 1);
                }
                None => self.write_special(out, block, sample, (index, bit)),
            }
        }
        if registers.has_simd() {
            self.write_wide(out, registers.simd.iter(block.masks(attr)));
        }
    }

    #[inline(never)]
    fn write_wide<'a>(&self, out: &mut Vec<u8>, registers: impl Iterator<Item = WideRegister<'a>>) {
        for wide in registers {
            let class = WideClass::name_of(self.elf_machine, wide.is_predicate, wide.words.len());
            let name = format_args!("{class:>5}[{}]", wide.number);
            if let Some(lanes) = self.lanes.filter(|_| !wide.is_predicate) {
                let _ = write!(out, "{name}:");
                lanes.write(out, wide.words);
                continue;
            }
            for (index, value) in wide.words.iter().enumerate() {
                let _ = if wide.words.len() == 1 {
                    write!(out, "{name}")
                } else {
                    write!(out, "{name}[{index}]")
                };
                word(out, ":", value);
            }
        }
    }

    #[cold]
    fn write_special(
        &self,
        out: &mut Vec<u8>,
        block: RegisterBlock,
        sample: &Sample<'_>,
        (index, bit): (usize, u32),
    ) {
        let register = Register::at(self.elf_machine, bit, block.of(sample).has_simd());
        let label = format!("{:>5}:", register_name(register, block, sample));
        match (
            self.lanes.filter(|_| is_in_whole_xmm(register, block.of(sample).mask)),
            block.value(sample, register),
        ) {
            (Some(lanes), _) => {
                if let Some(words) = legacy_xmm(block, sample, (index, bit)) {
                    out.extend_from_slice(label.as_bytes());
                    lanes.write(out, words);
                }
            }
            (None, Some(value)) => word(out, &label, value),
            (None, None) => drop(write!(out, "{label}absent ")),
        }
    }

    /// An object with a member for each register, or null if the sample has none.
    pub fn json(&self, block: RegisterBlock, sample: &Sample<'_>, attr: &Attr) -> Json {
        let registers = block.of(sample);
        if registers.abi == 0 {
            return Json::Null;
        }
        let words = Lanes { kind: b'x', bits: 64 };
        let mut object = Map::from_iter([("abi".into(), registers.abi.into())]);
        for (index, (bit, _)) in registers.iter().enumerate() {
            let register = Register::at(self.elf_machine, bit, registers.has_simd());
            let is_vector = is_in_whole_xmm(register, registers.mask);
            let value = if is_vector {
                legacy_xmm(block, sample, (index, bit)).map(|xmm| self.lanes.unwrap_or(words).json(xmm))
            } else {
                Some(block.value(sample, register).map(|value| format!("{value:#x}")).into())
            };
            let name = register.name().filter(|_| is_vector || register.half_of_xmm().is_none());
            let name = name.map_or(format!("bit{bit}"), |_| register_name(register, block, sample));
            object.extend(value.map(|value| (name, value)));
        }
        for wide in registers.simd.iter(block.masks(attr)) {
            let class = WideClass::name_of(self.elf_machine, wide.is_predicate, wide.words.len());
            let value = match wide.words.get(0).filter(|_| wide.is_predicate && wide.words.len() == 1) {
                Some(only) => format!("{only:#x}").into(),
                None => self.lanes.filter(|_| !wide.is_predicate).unwrap_or(words).json(wide.words),
            };
            object.insert(format!("{class}{}", wide.number), value);
        }
        object.into()
    }
}

/// Whether it is half of an XMM register whose other half is in the mask too.
fn is_in_whole_xmm(register: Register, mask: u64) -> bool {
    register.half_of_xmm().is_some() && mask >> (register.bit() ^ 1) & 1 != 0
}

/// The whole XMM register of which a block's `index`th word is the low half.
fn legacy_xmm<'a>(
    block: RegisterBlock,
    sample: &Sample<'a>,
    (index, bit): (usize, u32),
) -> Option<Words<'a>> {
    bit.is_multiple_of(2).then(|| block.of(sample).values.part(index..index + 2))
}

#[inline]
fn word(out: &mut Vec<u8>, label: &str, value: u64) {
    out.extend_from_slice(label.as_bytes());
    hex(out, value);
    out.push(b' ');
}
