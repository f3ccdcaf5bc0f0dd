//! Finds the frame of undescribed x86-64 code by following the code until it returns or builds one.
//!
//! Runtimes seldom describe their code, and much of it has no frame record: prologues, stubs, trampolines, and
//! all that HotSpot compiles. But what code does to the stack on its way out shows where its return address is.

use std::collections::VecDeque;

use iced_x86::{Code as Opcode, Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register};

/// The most instructions that are followed from one place.
const BUDGET: usize = 2000;
/// The bytes at an address, which hold any one instruction. Those that cannot be read are [`PADDING`].
pub type Window = [u8; 16];
/// `int3`, which ends a path.
pub const PADDING: u8 = 0xcc;

/// Where a function's caller is found, at one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The frame pointer holds the function's own record.
    Record,
    /// The function has no record, or not yet.
    Plain {
        /// The return address's distance above the stack pointer.
        size: i64,
        /// How many bytes of arguments the return takes off the stack.
        popped: u16,
        /// Where the caller's frame pointer is.
        frame_pointer: Saved,
        /// Whether this holds only if the calls on the way return, and take nothing off the stack.
        assumes_calls: bool,
    },
    /// The return address is in a register, or the frame pointer holds something else.
    Unsafe,
    /// No way out could be followed.
    Unknown,
}

/// Where the caller's frame pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    /// Still in its register.
    Unchanged,
    /// This far above the stack pointer.
    At(i64),
    /// Nowhere that is known.
    Lost,
}

/// A stack pointer, by its distance from what one of two registers held at the start.
#[derive(Clone, Copy, PartialEq)]
enum Top {
    Sp(i64),
    Fp(i64),
    Lost,
}

impl Top {
    fn plus(self, distance: i64) -> Self {
        match self {
            Self::Sp(at) => Self::Sp(at.wrapping_add(distance)),
            Self::Fp(at) => Self::Fp(at.wrapping_add(distance)),
            Self::Lost => Self::Lost,
        }
    }
}

#[derive(Clone, Copy)]
struct Path {
    ip: u64,
    top: Top,
    fp: Saved,
    /// Where the path itself has stored the frame pointer that it started with.
    fp_copy: Option<Top>,
    /// The highest slot that the path has pushed to, by [`Top::Sp`].
    pushed: i64,
    follows_push_of_fp: bool,
    has_called: bool,
}

enum Step {
    Next,
    DeadEnd,
    Found(Shape),
}

/// The shape at `ip`, which `is_return` if a call may just have been made that never comes back.
pub fn at(ip: u64, is_return: bool, mut read: impl FnMut(u64) -> Option<Window>) -> Shape {
    const PUSH_FP: u8 = 0x55;
    let follows_push_of_fp = !is_return && read(ip.wrapping_sub(1)).is_some_and(|code| code[0] == PUSH_FP);
    let (top, fp) = (Top::Sp(0), Saved::Unchanged);
    let first =
        Path { ip, top, fp, fp_copy: None, pushed: i64::MIN, follows_push_of_fp, has_called: is_return };
    let (mut paths, mut seen) = (VecDeque::from([first]), foldhash::HashSet::default());
    let mut verdict = Shape::Unknown;
    // Paths that make fewer calls assume less, and go first.
    while let Some(mut path) = paths.pop_front().filter(|_| seen.len() < BUDGET) {
        let Some(code) = seen.insert(path.ip).then(|| read(path.ip)).flatten() else { continue };
        let instruction = Decoder::with_ip(64, &code, path.ip, 0).decode();
        path.ip = instruction.next_ip();
        let branch = Path { ip: instruction.near_branch_target(), ..path };
        match instruction.flow_control() {
            FlowControl::Next => match path.execute(&instruction) {
                Step::Next => {
                    verdict = if path.fp == Saved::Lost { Shape::Unsafe } else { verdict };
                    paths.push_front(path);
                }
                Step::DeadEnd => {}
                Step::Found(shape) => return shape,
            },
            // A tail call, after the frame has been taken down as far as the saved frame pointer.
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch if matches!(path.top, Top::Sp(size) if path.fp == Saved::At(size.wrapping_sub(8))) =>
            {
                return if let Top::Sp(size) = path.top { path.returns_by(size, 0) } else { verdict };
            }
            // A return by a jump, to an address that has been taken off the stack.
            FlowControl::IndirectBranch if path.top == Top::Lost && !path.has_called => {
                verdict = Shape::Unsafe
            }
            FlowControl::ConditionalBranch => {
                [branch, path].into_iter().for_each(|path| paths.push_front(path))
            }
            FlowControl::UnconditionalBranch => paths.push_front(branch),
            FlowControl::Call | FlowControl::IndirectCall => {
                paths.push_back(Path { has_called: true, ..path })
            }
            FlowControl::Return => {
                let popped =
                    if instruction.code() == Opcode::Retnq_imm16 { instruction.immediate16() } else { 0 };
                match path.top {
                    // A function that makes calls has a frame, so this path has run on into another function.
                    Top::Sp(..=0) if path.has_called => {}
                    Top::Sp(size) => return path.returns_by(size, popped),
                    _ => verdict = Shape::Unsafe,
                }
            }
            _ => {}
        }
    }
    verdict
}

impl Path {
    fn returns_by(&self, size: i64, popped: u16) -> Shape {
        if size < 0 || size <= self.pushed {
            return Shape::Unsafe;
        }
        Shape::Plain { size, popped, frame_pointer: self.fp, assumes_calls: self.has_called }
    }

    fn execute(&mut self, instruction: &Instruction) -> Step {
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        let follows_push_of_fp = std::mem::take(&mut self.follows_push_of_fp);
        let number = instruction.try_immediate(1).ok().map(|number| number as i64);
        match (instruction.mnemonic(), target) {
            (Mnemonic::Mov, Register::RBP) if source == Register::RSP && follows_push_of_fp => {
                return self.builds_record();
            }
            (Mnemonic::Leave, _) => return self.load_fp(self.value_of(Register::RBP), 8),
            (Mnemonic::Pop, Register::RBP) => return self.load_fp(self.top, 8),
            // An interpreter keeps the top of its operand stack in its frame.
            (Mnemonic::Mov, Register::RSP) if matches!(self.operand_address(instruction), Top::Fp(..0)) => {
                return Step::Found(Shape::Record);
            }
            (Mnemonic::Mov, Register::RSP) => self.top = self.value_of(source),
            (Mnemonic::Lea, Register::RSP) => self.top = self.operand_address(instruction),
            (Mnemonic::Add, Register::RSP) => self.top = number.map_or(Top::Lost, |size| self.top.plus(size)),
            (Mnemonic::Sub, Register::RSP) => {
                self.top = number.map_or(Top::Lost, |size| self.top.plus(-size))
            }
            (Mnemonic::Mov, Register::None) if source == Register::RBP && self.fp == Saved::Unchanged => {
                let place = self.operand_address(instruction);
                self.fp_copy = Some(place).filter(|&place| place != Top::Lost).or(self.fp_copy);
            }
            (Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Bt, _) => {}
            _ if instruction.stack_pointer_increment() < 0 => {
                self.top = self.top.plus(instruction.stack_pointer_increment().into());
                if let Top::Sp(slot) = self.top {
                    self.pushed = self.pushed.max(slot);
                }
                if target == Register::RBP && self.fp == Saved::Unchanged {
                    (self.fp_copy, self.follows_push_of_fp) = (Some(self.top), true);
                }
            }
            (mnemonic, _) => {
                self.top = self.top.plus(instruction.stack_pointer_increment().into());
                for changed in [target].into_iter().chain((mnemonic == Mnemonic::Xchg).then_some(source)) {
                    match changed.full_register() {
                        Register::RSP => self.top = Top::Lost,
                        Register::RBP => self.fp = Saved::Lost,
                        _ => {}
                    }
                }
            }
        }
        Step::Next
    }

    /// A record is built on top of the return address.
    fn builds_record(&self) -> Step {
        match self.top {
            _ if self.has_called => Step::DeadEnd,
            Top::Sp(record) => Step::Found(self.returns_by(record.wrapping_add(8), 0)),
            _ => Step::Found(Shape::Unsafe),
        }
    }

    fn load_fp(&mut self, place: Top, taken: i64) -> Step {
        self.fp = match place {
            _ if Some(place) == self.fp_copy => Saved::Unchanged,
            Top::Fp(0) => return Step::Found(Shape::Record),
            Top::Sp(slot) if slot > self.pushed && slot >= 0 => Saved::At(slot),
            _ => Saved::Lost,
        };
        self.top = place.plus(taken);
        Step::Next
    }

    fn value_of(&self, register: Register) -> Top {
        match register {
            Register::RSP => self.top,
            Register::RBP if self.fp == Saved::Unchanged => Top::Fp(0),
            _ => Top::Lost,
        }
    }

    fn operand_address(&self, instruction: &Instruction) -> Top {
        let is_plain = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
            && instruction.memory_index() == Register::None;
        let base = if is_plain { self.value_of(instruction.memory_base()) } else { Top::Lost };
        base.plus(instruction.memory_displacement64() as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(code: &[u8], ip: u64, is_return: bool) -> Shape {
        let byte = |address: u64| code.get(address as usize).copied().unwrap_or(PADDING);
        at(ip, is_return, |address| Some(std::array::from_fn(|n| byte(address.wrapping_add(n as u64)))))
    }

    fn plain(size: i64, frame_pointer: Saved, assumes_calls: bool) -> Shape {
        Shape::Plain { size, popped: 0, frame_pointer, assumes_calls }
    }

    #[test]
    fn a_function_has_its_record_only_between_its_prologue_and_its_epilogue() {
        // push rbp; mov rbp, rsp; push rax; call rcx; mov rsp, rbp; pop rbp; pop rcx; push rcx; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0x50, 0xff, 0xd1, 0x48, 0x89, 0xec, 0x5d, 0x59, 0x51, 0xc3];
        assert_eq!(shape(&code, 0, false), plain(0, Saved::Unchanged, false));
        assert_eq!(shape(&code, 1, false), plain(8, Saved::Unchanged, false));
        assert_eq!(shape(&code, 4, false), Shape::Record);
        assert_eq!(shape(&code, 7, true), Shape::Record);
        assert_eq!(shape(&code, 12, false), Shape::Unsafe);
        assert_eq!(shape(&code, 13, false), plain(0, Saved::Unchanged, false));
    }

    #[test]
    fn a_frame_of_fixed_size_needs_no_record() {
        // push rbp; sub rsp, 16; xor ebp, ebp; call rcx; add rsp, 16; pop rbp; ret
        let code = [0x55, 0x48, 0x83, 0xec, 0x10, 0x31, 0xed, 0xff, 0xd1, 0x48, 0x83, 0xc4, 0x10, 0x5d, 0xc3];
        assert_eq!(shape(&code, 5, false), plain(24, Saved::At(16), true));
        assert_eq!(shape(&code, 9, true), plain(24, Saved::At(16), true));
        assert_eq!(shape(&code, 13, false), plain(8, Saved::At(0), false));
    }

    #[test]
    fn the_function_after_a_call_that_never_returns_says_nothing() {
        // call rcx; push rbx; pop rbx; ret; and the same with a record
        assert_eq!(shape(&[0xff, 0xd1, 0x53, 0x5b, 0xc3], 2, true), Shape::Unknown);
        assert_eq!(shape(&[0xff, 0xd1, 0x55, 0x48, 0x89, 0xe5, 0xc9, 0xc3], 0, false), Shape::Unknown);
    }
}
