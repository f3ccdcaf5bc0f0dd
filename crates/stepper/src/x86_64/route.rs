//! The instructions that a thread must execute next, so that it need stop only where it has a choice.

use ferf_disasm::x86::{Bits, Far, Flow, classify};
use ferf_host::Host;

use super::tracee::{Halt, Registers};
use crate::Instruction;

/// While it is set, the next instruction ignores a breakpoint. The kernel sets it at each.
const RESUME_FLAG: u64 = 1 << 16;
const LONGEST: usize = 256;
const WINDOW: usize = 256;
const LONGEST_INSTRUCTION: usize = 15;

/// How a thread is stopped at the end of its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// By a breakpoint at this address.
    Breakpoint(u64),
    /// By the last instruction, which enters the kernel.
    Kernel,
    /// After one step, wherever that leads.
    Step,
}

/// No address is on it twice, so the address of any stop tells how far the thread came.
pub struct Route {
    start: u64,
    /// Empty if the code cannot be read.
    pub instructions: Vec<Instruction>,
    pub end: End,
}

/// A thread's memory, read afresh for each route, since code can change.
pub struct Memory<'a> {
    host: &'a dyn Host,
    tid: i32,
    start: u64,
    len: usize,
    bytes: [u8; WINDOW],
}

impl<'a> Memory<'a> {
    pub fn new(host: &'a dyn Host, tid: i32) -> Self {
        Self { host, tid, start: 0, len: 0, bytes: [0; WINDOW] }
    }

    fn at(&mut self, address: u64) -> &[u8] {
        if address.wrapping_sub(self.start) >= self.len.saturating_sub(LONGEST_INSTRUCTION) as u64 {
            self.start = address;
            self.len = self.host.read_memory(self.tid, address, &mut self.bytes).unwrap_or(0);
        }
        &self.bytes[(address - self.start) as usize..self.len]
    }

    pub fn word(&mut self, address: u64) -> Option<u64> {
        self.at(address).first_chunk().map(|word| u64::from_le_bytes(*word))
    }

    fn instruction(&mut self, ip: u64) -> Option<Instruction> {
        classify(self.at(ip), Bits::B64, ip).ok().map(|found| Instruction {
            ip,
            len: found.len,
            flow: found.flow,
        })
    }
}

impl Route {
    /// Follows the code from `start`. Only the first instruction may depend on the registers.
    pub fn plan(memory: &mut Memory<'_>, start: u64, registers: &Registers) -> Self {
        let mut instructions: Vec<Instruction> = Vec::new();
        let (mut ip, mut has_jumped) = (start, false);
        while let Some(instruction) = memory.instruction(ip).filter(|_| instructions.len() < LONGEST) {
            let next = match instruction.flow {
                Flow::Far(Far::SystemCall | Far::Interrupt) => {
                    instructions.push(instruction);
                    return Self { start, instructions, end: End::Kernel };
                }
                Flow::Plain | Flow::PtWrite | Flow::MovToCr3 => Some(instruction.next()),
                Flow::Jump(target) | Flow::Call(target) => Some(target),
                _ if !instructions.is_empty() => None,
                Flow::Conditional(target) => is_taken(memory.at(ip), registers.eflags)
                    .map(|is_taken| if is_taken { target } else { instruction.next() }),
                Flow::Return => memory.word(registers.rsp),
                _ => None,
            };
            let Some(next) = next else { break };
            has_jumped |= next != instruction.next();
            let is_repeated = has_jumped && (next == ip || instructions.iter().any(|known| known.ip == next));
            let closes_loop = next == start && registers.eflags & RESUME_FLAG != 0;
            if is_repeated && !closes_loop {
                break;
            }
            instructions.push(instruction);
            ip = next;
            if closes_loop {
                break;
            }
        }
        if instructions.is_empty() {
            return Self::step(memory, start);
        }
        Self { start, instructions, end: End::Breakpoint(ip) }
    }

    /// The instruction at `start` alone.
    pub fn step(memory: &mut Memory<'_>, start: u64) -> Self {
        let instruction = memory.instruction(start);
        let enters_kernel =
            instruction.is_some_and(|it| matches!(it.flow, Flow::Far(Far::SystemCall | Far::Interrupt)));
        let end = if enters_kernel { End::Kernel } else { End::Step };
        Self { start, instructions: instruction.into_iter().collect(), end }
    }

    /// How many instructions a thread that is now at `ip` has executed. `None` if it has left the route.
    pub fn progress(&self, halt: Halt, ip: u64, flags: u64) -> Option<usize> {
        let (all, last) = (self.instructions.len(), self.instructions.last());
        let passed = || self.instructions.iter().position(|instruction| instruction.ip == ip);
        match (self.end, halt) {
            (End::Kernel, Halt::SystemCall | Halt::Trap) => (last?.next() == ip).then_some(all),
            (_, Halt::SystemCall | Halt::Trap) => None,
            (End::Kernel, _) => passed(),
            (End::Breakpoint(end), _) if ip == end => {
                let has_not_left = ip == self.start && halt != Halt::Breakpoint && flags & RESUME_FLAG != 0;
                Some(if has_not_left { 0 } else { all })
            }
            (End::Breakpoint(_), _) => passed(),
            // A step ends after each repetition of a string instruction.
            (End::Step, _) if ip == self.start && (halt != Halt::Step || last?.flow == Flow::Plain) => {
                Some(0)
            }
            (End::Step, _) => last?.may_lead_to(ip).then_some(all),
        }
    }
}

impl Instruction {
    fn next(&self) -> u64 {
        self.ip.wrapping_add(self.len.into())
    }

    fn may_lead_to(&self, ip: u64) -> bool {
        match self.flow {
            Flow::Plain | Flow::PtWrite | Flow::MovToCr3 => ip == self.next(),
            Flow::Jump(target) | Flow::Call(target) => ip == target,
            Flow::Conditional(target) => ip == target || ip == self.next(),
            _ => true,
        }
    }
}

/// Whether a `jcc` jumps. `None` for one with a prefix, and for `loop` and `jrcxz`, which are stepped.
fn is_taken(code: &[u8], flags: u64) -> Option<bool> {
    let ([condition @ 0x70..=0x7f, ..] | [0x0f, condition @ 0x80..=0x8f, ..]) = *code else { return None };
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| flags >> bit & 1 != 0);
    let tests =
        [overflow, carry, zero, carry || zero, sign, parity, sign != overflow, zero || sign != overflow];
    Some(tests[usize::from(condition >> 1 & 7)] != (condition & 1 != 0))
}
