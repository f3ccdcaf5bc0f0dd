//! Registers captured with a sample, and their names.

use std::borrow::Cow;

use crate::{Malformed, Reader, Words, Writer};

const ABI_SIMD: u64 = 4;

/// The vector and predicate registers that follow the general ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SimdRegisters<'a> {
    /// The number of vectors, the words in each, the number of predicates, and the words in each.
    pub counts: Words<'a>,
    /// All the vectors, then all the predicates.
    pub values: Words<'a>,
}

/// One block of registers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SampledRegisters<'a> {
    /// A bit set: 1 for a 32-bit task, 2 for a 64-bit one, 4 if SIMD registers follow. 0 means no registers.
    pub abi: u64,
    /// Which registers `values` holds, by perf's numbering.
    pub mask: u64,
    /// One word for each bit of the mask, lowest first.
    pub values: Words<'a>,
    /// Empty unless `abi` announces them.
    pub simd: SimdRegisters<'a>,
}

impl<'a> SampledRegisters<'a> {
    pub(crate) fn parse(r: &mut Reader<'a>, mask: u64) -> Result<Self, Malformed> {
        let abi = r.u64()?;
        if abi == 0 {
            return Ok(Self::default());
        }
        let values = r.words(mask.count_ones().into())?;
        let mut simd = SimdRegisters::default();
        if abi & ABI_SIMD != 0 {
            let counts = r.words(4)?;
            let product =
                |at: usize| counts.get(at).unwrap_or(0).saturating_mul(counts.get(at + 1).unwrap_or(0));
            simd = SimdRegisters { counts, values: r.words(product(0).saturating_add(product(2)))? };
        }
        Ok(Self { abi, mask, values, simd })
    }

    pub(crate) fn write(&self, w: &mut Writer<'_>) {
        w.u64(self.abi).words(self.values).words(self.simd.counts).words(self.simd.values);
    }

    /// Each register's number and value.
    pub fn iter(&self) -> impl Iterator<Item = (u32, u64)> + use<'a> {
        let mask = self.mask;
        (0..64).filter(move |bit| mask >> bit & 1 != 0).zip(self.values.iter())
    }
}

/// What perf calls register `number` on the architecture with this ELF machine number.
pub fn register_name(elf_machine: u16, number: u32) -> Option<Cow<'static, str>> {
    let listed =
        |names: &'static str, first: u32| names.split(' ').nth((number - first) as usize).map(Cow::from);
    let numbered = |prefix: &str, index: u32| Some(Cow::from(format!("{prefix}{index}")));
    match (elf_machine, number) {
        (3 | 62, 0..16) => listed("AX BX CX DX SI DI BP SP IP FLAGS CS SS DS ES FS GS", 0),
        (3 | 62, 16..24) => numbered("R", number - 8),
        (3 | 62, 32..64) => numbered("XMM", (number - 32) / 2),
        (183, 0..30) => numbered("x", number),
        (183, 46) => Some("vg".into()),
        (183, 30..) => listed("lr sp pc", 30),
        (40, 0..11) | (20 | 21, 0..32) => numbered("r", number),
        (40, 11..) => listed("fp ip sp lr pc", 11),
        (22, 0..16) => numbered("R", number),
        (22, 16..32) => numbered("FP", number - 16),
        (22, 32..) => listed("MASK PC", 32),
        (20 | 21, 32..) => listed(
            "nip msr orig_r3 ctr link xer ccr softe trap dar dsisr sier mmcra mmcr0 mmcr1 mmcr2 mmcr3 sier2 sier3 \
             pmc1 pmc2 pmc3 pmc4 pmc5 pmc6 sdar siar",
            32,
        ),
        (243, _) => listed(
            "pc ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7 s2 s3 s4 s5 s6 s7 s8 s9 s10 s11 t3 t4 t5 t6",
            0,
        ),
        _ => None,
    }
}
