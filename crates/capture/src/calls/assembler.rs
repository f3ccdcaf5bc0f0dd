//! The few BPF instructions that ferf's own programs use.

use ferf_host::BpfMap;

/// Registers 1 to 5 are a helper's arguments, and 0 its result; 6 to 9 outlive a call.
pub type Register = u8;
pub const FRAME: Register = 10;

/// The second operand of an instruction.
#[derive(Clone, Copy)]
pub enum Operand {
    Reg(Register),
    Imm(i32),
}

/// Opcodes of arithmetic on 64 bits.
#[derive(Clone, Copy)]
pub enum Alu {
    Add = 0x07,
    Or = 0x47,
    And = 0x57,
    ShiftLeft = 0x67,
    ShiftRight = 0x77,
    Move = 0xb7,
}

/// Opcodes of jumps.
#[derive(Clone, Copy)]
pub enum If {
    Equal = 0x15,
    Above = 0x25,
    NotEqual = 0x55,
    Greater = 0x65,
}

/// Opcodes' bits for the size of an access.
#[derive(Clone, Copy)]
pub enum Size {
    U32 = 0x00,
    U8 = 0x10,
    U64 = 0x18,
}

/// As `BPF_FUNC_*`.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    CurrentIds = 14,
    PerfEventOutput = 25,
    CurrentTask = 35,
    ReadKernel = 113,
    ReadUserString = 114,
    CurrentIdsInNamespace = 120,
    CopyFromUser = 148,
}

/// A forward jump that has no target yet.
#[must_use]
pub struct Jump(usize);

/// Instructions, in the running kernel's byte order.
#[derive(Default)]
pub struct Code(Vec<[u8; 8]>);

impl Code {
    fn push(&mut self, opcode: u8, to: Register, from: Register, offset: i16, value: i32) -> &mut Self {
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
        self.0.push([opcode, registers, a, b, c, d, e, f]);
        self
    }

    fn binary(&mut self, opcode: u8, to: Register, operand: Operand) -> &mut Self {
        match operand {
            Operand::Reg(from) => self.push(opcode | 0x08, to, from, 0, 0),
            Operand::Imm(value) => self.push(opcode, to, 0, 0, value),
        }
    }

    pub fn alu(&mut self, operation: Alu, to: Register, operand: Operand) -> &mut Self {
        self.binary(operation as u8, to, operand)
    }

    pub fn set(&mut self, to: Register, operand: Operand) -> &mut Self {
        self.alu(Alu::Move, to, operand)
    }

    pub fn set_wide(&mut self, to: Register, value: u64) -> &mut Self {
        self.push(0x18, to, 0, 0, value as i32).push(0, 0, 0, 0, (value >> 32) as i32)
    }

    pub fn set_map(&mut self, to: Register, map: &BpfMap) -> &mut Self {
        self.push(0x18, to, 1, 0, map.number()).push(0, 0, 0, 0, 0)
    }

    pub fn set_address(&mut self, to: Register, base: Register, offset: i16) -> &mut Self {
        self.set(to, Operand::Reg(base)).alu(Alu::Add, to, Operand::Imm(offset.into()))
    }

    pub fn load(&mut self, size: Size, to: Register, base: Register, offset: i16) -> &mut Self {
        self.push(0x61 | size as u8, to, base, offset, 0)
    }

    pub fn store(&mut self, size: Size, base: Register, offset: i16, from: Register) -> &mut Self {
        self.push(0x63 | size as u8, base, from, offset, 0)
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.push(0x85, 0, 0, 0, helper as i32)
    }

    pub fn jump(&mut self, condition: If, register: Register, value: i32) -> Jump {
        Jump(self.binary(condition as u8, register, Operand::Imm(value)).0.len())
    }

    pub fn skip(&mut self) -> Jump {
        Jump(self.push(0x05, 0, 0, 0, 0).0.len())
    }

    /// Makes the next instruction the target of these jumps.
    pub fn land(&mut self, jumps: impl IntoIterator<Item = Jump>) -> &mut Self {
        for Jump(after) in jumps {
            let distance = (self.0.len() - after) as i16;
            self.0[after - 1][2..4].copy_from_slice(&distance.to_ne_bytes());
        }
        self
    }

    pub fn finish(mut self) -> Vec<[u8; 8]> {
        self.set(0, Operand::Imm(0)).push(0x95, 0, 0, 0, 0);
        self.0
    }
}
