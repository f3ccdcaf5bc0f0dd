//! What each bit of a register mask stands for, and what perf calls it.

use std::borrow::Cow;
use std::ops::Range;

/// With the SIMD layout, these x86 bits are R16 to R31, and the next is SSP.
const APX: Range<u32> = 24..40;
const SSP: u32 = APX.end;
/// Without it, they are XMM0 to XMM15, two for each.
const LEGACY_XMM: Range<u32> = 32..64;

/// A word that a sample can hold for one bit of its mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    elf_machine: u16,
    bit: u8,
    /// Whether the bit stands for it only in blocks that have the SIMD layout, or only in others.
    needs_simd: Option<bool>,
}

impl Register {
    /// What a bit stands for on an architecture, in a block with or without the SIMD layout.
    pub fn at(elf_machine: u16, bit: u32, has_simd: bool) -> Self {
        let needs_simd = (is_x86(elf_machine) && bit >= APX.start).then_some(has_simd);
        Self { elf_machine, bit: bit as u8 & 63, needs_simd }
    }

    /// Every register that fits in a word, by rising bit.
    pub fn all(elf_machine: u16) -> impl Iterator<Item = Self> {
        (0..64).map(move |bit| Self::at(elf_machine, bit, true)).filter(|register| register.name().is_some())
    }

    /// The one of [`Self::all`] that has a name, in either case. x86's may have their usual prefix, as in `rdi`.
    pub fn named(elf_machine: u16, name: &str) -> Option<Self> {
        let find = |name: &str| {
            Self::all(elf_machine).find(|it| it.name().is_some_and(|known| known.eq_ignore_ascii_case(name)))
        };
        let classic = || find(name.strip_prefix(['r', 'R'])?).filter(|it| is_x86(elf_machine) && it.bit < 10);
        find(name).or_else(classic)
    }

    /// Its bit in a mask.
    pub fn bit(self) -> u32 {
        self.bit.into()
    }

    /// Whether its bit stands for it in a block with or without the SIMD layout.
    pub fn is_in(self, has_simd: bool) -> bool {
        self.needs_simd.is_none_or(|needs_simd| needs_simd == has_simd)
    }

    /// Whether it is x86's SSP, which is always the user's, and zero where there is no shadow stack.
    pub fn is_shadow_stack_pointer(self) -> bool {
        self.needs_simd == Some(true) && self.bit() == SSP
    }

    /// The number of the XMM register that it is half of, in blocks without the SIMD layout.
    pub fn half_of_xmm(self) -> Option<u32> {
        let is_half = self.needs_simd == Some(false) && LEGACY_XMM.contains(&self.bit());
        is_half.then(|| (self.bit() - LEGACY_XMM.start) / 2)
    }

    /// BX and R12 to R15.
    pub(crate) fn is_hidden_from_nmi(self) -> bool {
        is_x86(self.elf_machine) && matches!(self.bit, 1 | 20..24)
    }

    /// What perf calls it.
    pub fn name(self) -> Option<Cow<'static, str>> {
        let bit = self.bit();
        let listed =
            |names: &'static str, first: u32| names.split(' ').nth((bit - first) as usize).map(Cow::from);
        let numbered = |prefix: &str, index: u32| Some(Cow::from(format!("{prefix}{index}")));
        match (self.elf_machine, bit) {
            _ if self.is_shadow_stack_pointer() => Some("SSP".into()),
            (3 | 62, 0..16) => listed("AX BX CX DX SI DI BP SP IP FLAGS CS SS DS ES FS GS", 0),
            (3 | 62, ..SSP) if self.is_in(true) => numbered("R", bit - 8),
            (3 | 62, _) => numbered("XMM", self.half_of_xmm()?),
            (183, 0..30) => numbered("x", bit),
            (183, 46) => Some("vg".into()),
            (183, 30..) => listed("lr sp pc", 30),
            (40, 0..11) | (20 | 21, 0..32) => numbered("r", bit),
            (40, 11..) => listed("fp ip sp lr pc", 11),
            (22, 0..16) => numbered("R", bit),
            (22, 16..32) => numbered("FP", bit - 16),
            (22, 32..) => listed("MASK PC", 32),
            (20 | 21, 32..) => listed(
                "nip msr orig_r3 ctr link xer ccr softe trap dar dsisr sier mmcra mmcr0 mmcr1 mmcr2 mmcr3 sier2 \
                 sier3 pmc1 pmc2 pmc3 pmc4 pmc5 pmc6 sdar siar",
                32,
            ),
            (243, _) => listed(
                "pc ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7 s2 s3 s4 s5 s6 s7 s8 s9 s10 s11 t3 t4 t5 t6",
                0,
            ),
            (8 | 258, 0) => Some("PC".into()),
            (8, 1..26 | 28..32) => numbered("$", bit),
            (258, 1..32) => numbered("%r", bit),
            _ => None,
        }
    }
}

/// x86's registers of one width, which the kernel samples all together or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WideClass {
    /// The words in each.
    pub words: u16,
    /// How many there are.
    pub count: u32,
    /// What perf calls them.
    pub name: &'static str,
}

impl WideClass {
    /// The vectors, narrowest first.
    pub const VECTORS: [Self; 3] = [
        Self { words: 2, count: 16, name: "XMM" },
        Self { words: 4, count: 16, name: "YMM" },
        Self { words: 8, count: 32, name: "ZMM" },
    ];
    /// The predicates.
    pub const OPMASK: Self = Self { words: 1, count: 8, name: "OPMASK" };

    /// The name of a sample's vectors or predicates, by their width.
    pub fn name_of(elf_machine: u16, is_predicate: bool, words: usize) -> &'static str {
        let (classes, other): (&[Self], _) =
            if is_predicate { (&[Self::OPMASK], "PREDICATE") } else { (&Self::VECTORS, "VECTOR") };
        let class = classes.iter().find(|class| is_x86(elf_machine) && usize::from(class.words) == words);
        class.map_or(other, |class| class.name)
    }
}

fn is_x86(elf_machine: u16) -> bool {
    matches!(elf_machine, 3 | 62)
}
