//! The length of an x86 instruction and where it sends control, with no text.

use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

/// The mode in which code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Bits {
    B16 = 16,
    B32 = 32,
    B64 = 64,
}

/// Where an instruction sends control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction. So do `xbegin`, `xabort`, `into` and `ud2`, whose transfers are events.
    Plain,
    /// A near jump to this address.
    Jump(u64),
    /// To this address or the next instruction: `jcc`, `loop` and `jcxz`.
    Conditional(u64),
    /// A near call of this address.
    Call(u64),
    /// A near jump through a register or memory.
    IndirectJump,
    /// A near call through a register or memory.
    IndirectCall,
    /// A near return.
    Return,
    /// To another segment, privilege level or machine.
    Far(Far),
    /// To the next instruction, after `ptwrite`.
    PtWrite,
    /// To the next instruction, after a move to CR3.
    MovToCr3,
}

/// A kind of far transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Far {
    /// `lcall`.
    Call,
    /// `ljmp`.
    Jump,
    /// `lret`.
    Return,
    /// `iret`, `uiret`, `erets` and `eretu`.
    InterruptReturn,
    /// `syscall` and `sysenter`.
    SystemCall,
    /// `sysret` and `sysexit`.
    SystemReturn,
    /// `int`, `int1` and `int3`.
    Interrupt,
    /// `vmlaunch` and `vmresume`.
    VmEntry,
    /// `vmcall`.
    VmCall,
}

/// What [`classify`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Classified {
    /// The instruction's length in bytes.
    pub len: u8,
    /// Where it sends control.
    pub flow: Flow,
}

/// Why bytes are no instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecodable {
    /// They end before the instruction does.
    Truncated,
    /// No known instruction starts so.
    Invalid,
}

/// The length and flow of the instruction at the start of `bytes`, which are at `ip`.
#[inline]
pub fn classify(bytes: &[u8], bits: Bits, ip: u64) -> Result<Classified, Undecodable> {
    // APX's `jmpabs`, which iced does not know. It holds its target, but counts as indirect.
    if let (Bits::B64, [0xd5, rex, 0xa1, rest @ ..]) = (bits, bytes)
        && rex & 0x88 == 0
    {
        return rest
            .get(7)
            .map(|_| Classified { len: 11, flow: Flow::IndirectJump })
            .ok_or(Undecodable::Truncated);
    }
    let instruction = decode(bytes, bits, ip)?;
    Ok(Classified { len: instruction.len() as u8, flow: flow_of(&instruction) })
}

#[inline]
pub(super) fn decode(bytes: &[u8], bits: Bits, ip: u64) -> Result<Instruction, Undecodable> {
    let mut decoder = Decoder::with_ip(bits as u32, bytes, ip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    match decoder.last_error() {
        DecoderError::None => Ok(instruction),
        DecoderError::NoMoreBytes => Err(Undecodable::Truncated),
        _ => Err(Undecodable::Invalid),
    }
}

#[inline]
pub(super) fn flow_of(instruction: &Instruction) -> Flow {
    let target = || instruction.near_branch_target();
    match instruction.flow_control() {
        FlowControl::Next => match instruction.code() {
            Code::Ptwrite_rm32 | Code::Ptwrite_rm64 => Flow::PtWrite,
            Code::Mov_cr_r32 | Code::Mov_cr_r64 if instruction.op0_register() == Register::CR3 => {
                Flow::MovToCr3
            }
            _ => Flow::Plain,
        },
        FlowControl::ConditionalBranch => Flow::Conditional(target()),
        _ if instruction.is_jmp_short_or_near() => Flow::Jump(target()),
        _ if instruction.is_call_near() => Flow::Call(target()),
        _ if instruction.is_jmp_near_indirect() => Flow::IndirectJump,
        _ if instruction.is_call_near_indirect() => Flow::IndirectCall,
        _ => Flow::Far(match instruction.mnemonic() {
            Mnemonic::Ret => return Flow::Return,
            Mnemonic::Call => Far::Call,
            Mnemonic::Jmp => Far::Jump,
            Mnemonic::Retf => Far::Return,
            Mnemonic::Iret | Mnemonic::Iretd | Mnemonic::Iretq => Far::InterruptReturn,
            Mnemonic::Uiret | Mnemonic::Erets | Mnemonic::Eretu => Far::InterruptReturn,
            Mnemonic::Syscall | Mnemonic::Sysenter => Far::SystemCall,
            Mnemonic::Sysret | Mnemonic::Sysretq | Mnemonic::Sysexit | Mnemonic::Sysexitq => {
                Far::SystemReturn
            }
            Mnemonic::Int | Mnemonic::Int1 | Mnemonic::Int3 => Far::Interrupt,
            Mnemonic::Vmlaunch | Mnemonic::Vmresume => Far::VmEntry,
            Mnemonic::Vmcall => Far::VmCall,
            _ => return Flow::Plain,
        }),
    }
}
