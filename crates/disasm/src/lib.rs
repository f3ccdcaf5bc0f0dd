//! Machine instructions of every architecture: text, length and kind of branch.
//!
//! A [`Disassembler`] turns bytes into [`Instruction`]s. iced-x86 words those of x86, and Capstone the others.
//! Lengths and branches of the others are read from the encoding, so they are right even for an instruction
//! that Capstone does not know. [`x86::classify`] is the quick path for those who need no text, and
//! [`x86::shape`] tells from code alone where its return address is.

mod branches;
mod outside;
mod risc;
pub mod x86;

use std::fmt::Write as _;

pub use outside::{OutsideError, run_objdump};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Isa {
    X86_32,
    X86_64,
    Arm,
    Thumb,
    Arm64,
    S390,
    PowerPc32,
    PowerPc64,
    RiscV32,
    RiscV64,
}

impl Isa {
    /// The instruction set of an ELF file's `e_machine` and class, if it is one that can be decoded.
    pub fn of_elf(machine: u16, is_64: bool, is_thumb: bool) -> Option<Self> {
        Some(match machine {
            3 => Self::X86_32,
            20 => Self::PowerPc32,
            21 => Self::PowerPc64,
            22 => Self::S390,
            40 if is_thumb => Self::Thumb,
            40 => Self::Arm,
            62 => Self::X86_64,
            183 => Self::Arm64,
            243 if is_64 => Self::RiscV64,
            243 => Self::RiscV32,
            _ => return None,
        })
    }
}

/// How x86 instructions are written. The other architectures have one syntax each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    /// The GNU assembler's, with the source first.
    #[default]
    Att,
    /// Intel's, with the destination first.
    Intel,
}

/// How an instruction changes the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    /// A jump that is always taken.
    Jump,
    /// A jump that may be taken.
    Conditional,
    /// A call, on a condition or not.
    Call,
    /// A return, on a condition or not.
    Return,
}

/// One instruction, or bytes that stand in the place of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction<'a> {
    /// Its length in bytes, which is zero only if there were no bytes.
    pub len: usize,
    /// Its name with any prefixes, or `.byte` if it is not known.
    pub mnemonic: &'a str,
    /// Its operands, less the `target`, which belongs right after them.
    pub operands: &'a str,
    /// What kind of branch it is.
    pub branch: Option<Branch>,
    /// Where a direct branch leads.
    pub target: Option<u64>,
    /// An address that the operands give only as a distance: from `%rip`, or from an `auipc` just before.
    pub reference: Option<u64>,
}

/// The mnemonic of bytes that are not a known instruction.
pub const UNKNOWN: &str = ".byte";

/// The words of the latest instruction.
#[derive(Default)]
struct Text {
    mnemonic: String,
    operands: String,
}

impl Text {
    fn set_bytes(&mut self, bytes: &[u8]) {
        self.mnemonic.push_str(UNKNOWN);
        for (index, byte) in bytes.iter().enumerate() {
            let _ = write!(self.operands, "{}{byte:#04x}", if index == 0 { "" } else { "," });
        }
    }

    fn instruction(&self, len: usize, branch: Option<(Branch, Option<u64>)>) -> Instruction<'_> {
        Instruction {
            len,
            mnemonic: &self.mnemonic,
            operands: &self.operands,
            branch: branch.map(|(kind, _)| kind),
            target: branch.and_then(|(_, target)| target),
            reference: None,
        }
    }
}

enum Engine {
    X86(x86::Printer),
    Risc(risc::Printer),
}

/// Decodes the instructions of one instruction set. It stays on the thread that made it.
pub struct Disassembler {
    engine: Engine,
    text: Text,
}

impl Disassembler {
    /// A disassembler for a machine whose data is big-endian or not.
    pub fn new(isa: Isa, is_big_endian: bool, syntax: Syntax) -> Self {
        let engine = match isa {
            Isa::X86_32 => Engine::X86(x86::Printer::new(x86::Bits::B32, syntax)),
            Isa::X86_64 => Engine::X86(x86::Printer::new(x86::Bits::B64, syntax)),
            _ => Engine::Risc(risc::Printer::new(isa, is_big_endian)),
        };
        Self { engine, text: Text::default() }
    }

    /// The instruction at the start of `bytes`, which are at `address`.
    ///
    /// A Thumb instruction takes its condition from an `it` that was decoded just before it.
    pub fn decode(&mut self, bytes: &[u8], address: u64) -> Instruction<'_> {
        self.text.mnemonic.clear();
        self.text.operands.clear();
        match &mut self.engine {
            Engine::X86(printer) => printer.decode(bytes, address, &mut self.text),
            Engine::Risc(printer) => printer.decode(bytes, address, &mut self.text),
        }
    }
}
