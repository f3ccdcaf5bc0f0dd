//! What differs between architectures: register numbers and calling conventions.
//!
//! A register's slot is its DWARF number, except for ppc64's link register.

/// Slots for general registers, the link register and [`SPARE`].
pub(crate) const SLOTS: usize = 64;
/// In a register list, the instruction pointer.
pub(crate) const IP: u8 = 62;
/// A slot that is written but never read.
pub(crate) const SPARE: u8 = 63;

const PPC64_LINK_COLUMN: u16 = 65;

/// An instruction set whose stacks can be walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    I386,
    /// 64-bit Arm.
    Arm64,
    /// 32-bit Arm and Thumb.
    Arm,
    /// 64-bit IBM Z.
    S390x,
    /// 64-bit RISC-V.
    Riscv64,
    /// 64-bit POWER, in either byte order.
    Ppc64,
}

/// Consecutive registers: perf's number for the first, its slot, and how many there are.
type Run = (u8, u8, u8);

/// Each register of some runs, as its number and its slot.
pub(crate) fn expand(runs: &[Run]) -> impl Iterator<Item = (u8, u8)> {
    runs.iter().flat_map(|&(number, slot, count)| (0..count).map(move |step| (number + step, slot + step)))
}

pub(crate) struct Convention {
    /// The size of an address.
    pub word: u8,
    /// How many general registers DWARF numbers from zero.
    pub general: u8,
    pub sp: u8,
    pub fp: u8,
    /// Where a call leaves the return address, unless it pushes it.
    pub link: Option<u8>,
    /// How far the canonical frame address lies above the caller's stack pointer.
    pub cfa_bias: u8,
    /// Whether functions save registers below the stack pointer.
    pub saves_in_red_zone: bool,
    /// The bits of a return address that are not a Thumb flag or an authentication code.
    pub code_mask: u64,
    /// perf's register numbers (arch/*/include/uapi/asm/perf_regs.h), in rising order.
    pub sampled: &'static [Run],
}

const X86_64: Convention = Convention {
    word: 8,
    general: 16,
    sp: 7,
    fp: 6,
    link: None,
    cfa_bias: 0,
    saves_in_red_zone: false,
    code_mask: u64::MAX,
    sampled: &[(0, 0, 1), (1, 3, 1), (2, 2, 1), (3, 1, 1), (4, 4, 4), (8, IP, 1), (16, 8, 8)],
};

const I386: Convention = Convention {
    word: 4,
    general: 8,
    sp: 4,
    fp: 5,
    sampled: &[(0, 0, 1), (1, 3, 1), (2, 1, 2), (4, 6, 2), (6, 5, 1), (7, 4, 1), (8, IP, 1)],
    ..X86_64
};

const ARM64: Convention = Convention {
    general: 32,
    sp: 31,
    fp: 29,
    link: Some(30),
    code_mask: (1 << 48) - 1,
    sampled: &[(0, 0, 32), (32, IP, 1)],
    ..X86_64
};

const ARM: Convention = Convention {
    word: 4,
    general: 15,
    sp: 13,
    fp: 11,
    link: Some(14),
    code_mask: !1,
    sampled: &[(0, 0, 15), (15, IP, 1)],
    ..X86_64
};

const S390X: Convention = Convention {
    sp: 15,
    fp: 11,
    link: Some(14),
    cfa_bias: 160,
    sampled: &[(0, 0, 16), (33, IP, 1)],
    ..X86_64
};

const RISCV64: Convention =
    Convention { general: 32, sp: 2, fp: 8, link: Some(1), sampled: &[(0, IP, 1), (1, 1, 31)], ..X86_64 };

const PPC64: Convention = Convention {
    general: 32,
    sp: 1,
    fp: 31,
    link: Some(32),
    saves_in_red_zone: true,
    sampled: &[(0, 0, 32), (32, IP, 1), (36, 32, 1)],
    ..X86_64
};

impl Arch {
    /// The architecture of an ELF header's `e_machine`.
    pub fn from_elf_machine(machine: u16) -> Option<Self> {
        Some(match machine {
            3 => Self::I386,
            21 => Self::Ppc64,
            22 => Self::S390x,
            40 => Self::Arm,
            62 => Self::X86_64,
            183 => Self::Arm64,
            243 => Self::Riscv64,
            _ => return None,
        })
    }

    /// The architecture that `uname -m` names.
    pub fn from_uname(machine: &str) -> Option<Self> {
        Some(match machine {
            "x86_64" => Self::X86_64,
            "i386" | "i486" | "i586" | "i686" => Self::I386,
            "aarch64" | "aarch64_be" | "arm64" => Self::Arm64,
            "s390x" => Self::S390x,
            "riscv64" => Self::Riscv64,
            "ppc64" | "ppc64le" => Self::Ppc64,
            _ if machine.starts_with("arm") => Self::Arm,
            _ => return None,
        })
    }

    /// The `sample_regs_user` that unwinding needs.
    ///
    /// It has every general register, since prologues and assembly keep the frame address in scratch ones.
    pub fn sample_mask(self) -> u64 {
        expand(self.convention().sampled).fold(0, |mask, (number, _)| mask | 1 << number)
    }

    /// perf's numbers for the stack pointer and the instruction pointer.
    pub fn pointer_numbers(self) -> [u8; 2] {
        let Convention { sp, sampled, .. } = *self.convention();
        [sp, IP]
            .map(|wanted| expand(sampled).find(|&(_, slot)| slot == wanted).map_or(0, |(number, _)| number))
    }

    #[inline]
    pub(crate) fn convention(self) -> &'static Convention {
        match self {
            Self::X86_64 => &X86_64,
            Self::I386 => &I386,
            Self::Arm64 => &ARM64,
            Self::Arm => &ARM,
            Self::S390x => &S390X,
            Self::Riscv64 => &RISCV64,
            Self::Ppc64 => &PPC64,
        }
    }

    /// The slot of a DWARF register, unless it is one that unwinding has no use for.
    pub(crate) fn slot(self, register: gimli::Register) -> Option<u8> {
        match register.0 {
            PPC64_LINK_COLUMN if self == Self::Ppc64 => PPC64.link,
            column => u8::try_from(column).ok().filter(|&slot| slot < self.convention().general),
        }
    }

    /// Whether a DWARF register is x86's instruction pointer, which the rules of PLT stubs read.
    pub(crate) fn is_ip(self, register: gimli::Register) -> bool {
        matches!(self, Self::X86_64 | Self::I386) && register.0 == self.convention().general.into()
    }
}
