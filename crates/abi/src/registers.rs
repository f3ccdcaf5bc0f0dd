//! Registers captured with a sample.

use crate::{Attr, CpuMode, Malformed, Reader, Register, Sample, SampleType, Words, Writer};

const ABI_SIMD: u64 = 4;

/// One of the two blocks of registers that a sample can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegisterBlock {
    /// Those of the interrupted code, which may be the kernel.
    Interrupt,
    /// Those that the thread last had in user space.
    User,
}

impl RegisterBlock {
    /// The sample field that holds it.
    pub fn field(self) -> SampleType {
        if self == Self::User { SampleType::REGS_USER } else { SampleType::REGS_INTR }
    }

    /// Which general, vector and predicate registers an event asks for.
    pub fn masks(self, attr: &Attr) -> [u64; 3] {
        match self {
            Self::Interrupt => {
                [attr.sample_regs_intr, attr.simd.vec_reg_intr, attr.simd.pred_reg_intr.into()]
            }
            Self::User => [attr.sample_regs_user, attr.simd.vec_reg_user, attr.simd.pred_reg_user.into()],
        }
    }

    /// A sample's block.
    pub fn of<'s, 'a>(self, sample: &'s Sample<'a>) -> &'s SampledRegisters<'a> {
        if self == Self::User { &sample.user_registers } else { &sample.interrupt_registers }
    }

    /// What a register held, unless the sample lacks it or has a filler in its place.
    pub fn value(self, sample: &Sample<'_>, register: Register) -> Option<u64> {
        let registers = self.of(sample);
        let bit = register.bit();
        let is_present = registers.mask >> bit & 1 != 0 && register.is_in(registers.has_simd());
        let value = registers.values.get((registers.mask & !(u64::MAX << bit)).count_ones() as usize)?;
        // An NMI in the kernel cannot see some of the user's registers.
        let is_filler = self == Self::User
            && sample.cpu_mode() == CpuMode::Kernel
            && register.is_hidden_from_nmi()
            && value == u64::MAX;
        (is_present && !is_filler && !(register.is_shadow_stack_pointer() && value == 0)).then_some(value)
    }
}

/// The vector and predicate registers that follow the general ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SimdRegisters<'a> {
    /// The number of vectors, the words in each, the number of predicates, and the words in each.
    pub counts: Words<'a>,
    /// All the vectors, then all the predicates.
    pub values: Words<'a>,
}

/// A vector or a predicate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WideRegister<'a> {
    /// Which it is.
    pub is_predicate: bool,
    /// Its number among its kind.
    pub number: u32,
    /// Its content, lowest word first.
    pub words: Words<'a>,
}

impl<'a> SimdRegisters<'a> {
    /// Every vector, and then every predicate. `masks` are those of [`RegisterBlock::masks`], which give the
    /// numbers; the sample's own counts, which may be lower, say how many there are and how wide.
    pub fn iter(&self, masks: [u64; 3]) -> impl Iterator<Item = WideRegister<'a>> + use<'a> {
        let [vectors, vector_words, _, predicate_words] =
            std::array::from_fn(|index| self.counts.get(index).unwrap_or(0) as usize);
        let (bytes, order) = (self.values.as_bytes(), self.values.order());
        let halves = bytes.split_at(vectors.saturating_mul(vector_words).saturating_mul(8).min(bytes.len()));
        let kinds = [(false, halves.0, vector_words, masks[1]), (true, halves.1, predicate_words, masks[2])];
        kinds.into_iter().flat_map(move |(is_predicate, bytes, words, mask)| {
            let numbers = bits(mask).chain(u64::BITS - mask.leading_zeros()..);
            let contents = bytes.chunks_exact(words.saturating_mul(8).max(8));
            numbers.zip(contents).map(move |(number, bytes)| WideRegister {
                is_predicate,
                number,
                words: Words::new(bytes, order),
            })
        })
    }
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

    /// Leaves out the general registers that are not in `wanted`.
    pub(crate) fn write(&self, w: &mut Writer<'_>, wanted: u64) {
        w.u64(self.abi);
        if self.mask & !wanted == 0 {
            w.words(self.values);
        } else {
            self.iter().filter(|(bit, _)| wanted >> bit & 1 != 0).for_each(|(_, value)| _ = w.u64(value));
        }
        w.words(self.simd.counts).words(self.simd.values);
    }

    /// Whether the block has the SIMD layout, which on x86 gives the mask's upper bits other meanings.
    pub fn has_simd(&self) -> bool {
        self.abi & ABI_SIMD != 0
    }

    /// Each general register's bit in the mask, and its value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u32, u64)> + use<'a> {
        bits(self.mask).zip(self.values.iter())
    }
}

/// The set bits of a mask, lowest first.
#[inline]
fn bits(mut mask: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(bit)
    })
}
