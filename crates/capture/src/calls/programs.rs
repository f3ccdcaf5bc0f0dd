//! The BPF programs that copy text arguments as a call begins.
//!
//! A program runs for every task of the machine, so a map says which are followed: by id those that were named,
//! and by the address of their `task_struct` their descendants. No kernel structure but `pt_regs` is read, so
//! no BTF is needed.

use ferf_host::BpfMap;
use ferf_syscalls::strings::{HEADER, LONGEST};
use ferf_syscalls::{Abi, NUMBERS};

use super::assembler::Operand::{Imm, Reg};
use super::assembler::Size::{U8, U32, U64};
use super::assembler::{Alu, Code, FRAME, Helper, If, Jump};

/// One byte more than the kernel takes, by which text that was cut is known.
const ROOM: i32 = LONGEST as i32 + 1;
pub const BUFFER_SIZE: usize = HEADER + ROOM as usize;
/// No call has text in its sixth argument.
const PLACES: usize = 5;
const SMALLEST_PAGE: i32 = 4096;
/// Places in a program's frame.
const KEY: i16 = -8;
const SPARE: i16 = -16;

/// Which tasks were named.
#[derive(Clone, Copy)]
pub enum Named {
    Processes,
    Threads,
}

/// What a program does with each text argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// Waits for its pages, which the call itself is about to do. A program that may sleep cannot write samples.
    FaultIn,
    /// Writes it as a sample.
    Copy,
}

pub struct Programs<'a> {
    pub abi: Abi,
    /// For each call, a byte for each of the two ABIs with a bit for each text argument.
    pub masks: &'a BpfMap,
    pub outputs: &'a BpfMap,
    /// `None` to follow every task.
    pub followed: Option<(&'a BpfMap, Named)>,
    /// The pid namespace that the ids are of.
    pub namespace: Option<(u64, u64)>,
}

/// The words of `pt_regs` that hold the arguments.
fn argument_words(abi: Abi) -> [i16; PLACES] {
    match abi {
        Abi::X86_64 => [14, 13, 12, 7, 9],
        Abi::I386 | Abi::Arm | Abi::Arm64 => [0, 1, 2, 3, 4],
        Abi::Ppc64 => [34, 4, 5, 6, 7],
        Abi::Riscv64 => [35, 11, 12, 13, 14],
        Abi::S390x => [19, 6, 7, 8, 9],
    }
}

/// The word of `pt_regs` that tells a 32-bit task, a mask and its value; then where such a task's arguments are.
fn compat_layout(abi: Abi) -> Option<(i16, i32, i32, [i16; PLACES])> {
    match abi {
        Abi::X86_64 => Some((17, 0xffff, 0x23, [5, 11, 12, 13, 14])),
        Abi::Arm64 => Some((33, 0x10, 0x10, [0, 1, 2, 3, 4])),
        _ => None,
    }
}

fn look_up(code: &mut Code, map: &BpfMap) {
    code.set_map(1, map).set_address(2, FRAME, KEY).call(Helper::MapLookup);
}

impl Programs<'_> {
    /// For `sys_enter`, which is given the registers and the call's number. It needs a `buffer` of its own.
    pub fn enter(&self, job: Job, buffer: &BpfMap) -> Vec<[u8; 8]> {
        let mut code = Code::default();
        code.set(6, Reg(1)).load(U64, 1, 6, 8);
        let mut ends = vec![code.jump(If::Above, 1, NUMBERS as i32 - 1)];
        look_up(code.store(U32, FRAME, KEY, 1), self.masks);
        ends.push(code.jump(If::Equal, 0, 0));
        code.load(U8, 7, 0, 0).load(U8, 8, 0, 1).set(1, Reg(7)).alu(Alu::Or, 1, Reg(8));
        ends.push(code.jump(If::Equal, 1, 0));
        ends.extend(self.unless_followed(&mut code));
        look_up(code.set(1, Imm(0)).store(U32, FRAME, KEY, 1), buffer);
        ends.push(code.jump(If::Equal, 0, 0));
        code.set(9, Reg(0));
        if let Some((word, mask, value, words)) = compat_layout(self.abi) {
            self.read_register(&mut code, word);
            let native = code.alu(Alu::And, 8, Imm(mask)).jump(If::NotEqual, 8, value);
            // The masks are read again, since the register that held this one was needed.
            code.load(U64, 1, 6, 8).store(U32, FRAME, KEY, 1);
            look_up(&mut code, self.masks);
            ends.push(code.jump(If::Equal, 0, 0));
            self.each_argument(code.load(U8, 7, 0, 1), words, true, job);
            ends.push(code.skip());
            code.land([native]);
        }
        self.each_argument(&mut code, argument_words(self.abi), false, job);
        code.land(ends);
        code.finish()
    }

    /// For `sched_process_fork`, which runs in the parent and is given both tasks.
    pub fn fork(&self, followed: &BpfMap) -> Vec<[u8; 8]> {
        let mut code = Code::default();
        let end = self.unless_followed(code.set(6, Reg(1)));
        code.load(U64, 1, 6, 8).store(U64, FRAME, KEY, 1).set(4, Imm(0)).store(U64, FRAME, SPARE, 4);
        code.set_map(1, followed).set_address(2, FRAME, KEY).set_address(3, FRAME, SPARE);
        code.call(Helper::MapUpdate).land(end);
        code.finish()
    }

    /// For `sched_process_exit`, since another task will get the address.
    pub fn exit(followed: &BpfMap) -> Vec<[u8; 8]> {
        let mut code = Code::default();
        code.load(U64, 1, 1, 0).store(U64, FRAME, KEY, 1);
        code.set_map(1, followed).set_address(2, FRAME, KEY).call(Helper::MapDelete);
        code.finish()
    }

    fn unless_followed(&self, code: &mut Code) -> Option<Jump> {
        let (followed, named) = self.followed?;
        look_up(code.call(Helper::CurrentTask).store(U64, FRAME, KEY, 0), followed);
        let is_descendant = code.jump(If::NotEqual, 0, 0);
        match (self.namespace, named) {
            (Some((device, inode)), _) => {
                // The helper gives zeros for a task of another namespace.
                code.set_wide(1, device).set_wide(2, inode).set_address(3, FRAME, SPARE).set(4, Imm(8));
                let offset = if matches!(named, Named::Processes) { 4 } else { 0 };
                code.call(Helper::CurrentIdsInNamespace).load(U32, 0, FRAME, SPARE + offset)
            }
            (None, Named::Processes) => code.call(Helper::CurrentIds).alu(Alu::ShiftRight, 0, Imm(32)),
            (None, Named::Threads) => {
                code.call(Helper::CurrentIds).alu(Alu::ShiftLeft, 0, Imm(32)).alu(Alu::ShiftRight, 0, Imm(32))
            }
        };
        look_up(code.store(U64, FRAME, KEY, 0), followed);
        let is_stranger = code.jump(If::Equal, 0, 0);
        code.land([is_descendant]);
        Some(is_stranger)
    }

    /// Reads a word of `pt_regs` into register 8.
    fn read_register(&self, code: &mut Code, word: i16) {
        let (size, bytes) = if self.abi.is_32_bit() { (U32, 4) } else { (U64, 8) };
        code.set_address(1, FRAME, SPARE).set(2, Imm(bytes.into()));
        code.load(U64, 3, 6, 0).alu(Alu::Add, 3, Imm((word * bytes).into()));
        code.call(Helper::ReadKernel).load(size, 8, FRAME, SPARE);
    }

    /// Does the job for each argument that register 7 names, by way of the buffer at register 9.
    fn each_argument(&self, code: &mut Code, words: [i16; PLACES], is_compat: bool, job: Job) {
        let read = |code: &mut Code| {
            code.set_address(1, 9, HEADER as i16).set(2, Imm(ROOM)).set(3, Reg(8));
            code.call(Helper::ReadUserString).jump(If::Greater, 0, 0)
        };
        for (place, word) in words.into_iter().enumerate() {
            let is_unwanted = code.set(1, Reg(7)).alu(Alu::And, 1, Imm(1 << place)).jump(If::Equal, 1, 0);
            self.read_register(code, word);
            if is_compat {
                code.alu(Alu::ShiftLeft, 8, Imm(32)).alu(Alu::ShiftRight, 8, Imm(32));
            }
            let is_null = code.jump(If::Equal, 8, 0);
            if job == Job::FaultIn {
                // The string's own page may be absent, and so may the next.
                let successes = [false, true].map(|is_next| {
                    let success = read(code);
                    code.set_address(1, FRAME, SPARE).set(2, Imm(1)).set(3, Reg(8));
                    if is_next {
                        code.alu(Alu::Or, 3, Imm(SMALLEST_PAGE - 1)).alu(Alu::Add, 3, Imm(1));
                    }
                    code.call(Helper::CopyFromUser);
                    success
                });
                code.land(successes).land([is_unwanted, is_null]);
                continue;
            }
            let success = read(code);
            code.set(0, Imm(0)).land([success]).store(U64, 9, 0, 8).store(U32, 9, 8, 0);
            let is_impossible = code.jump(If::Above, 0, ROOM);
            code.set(5, Reg(0)).alu(Alu::Add, 5, Imm(HEADER as i32));
            code.set(1, Reg(6)).set_map(2, self.outputs).set_wide(3, u32::MAX.into()).set(4, Reg(9));
            code.call(Helper::PerfEventOutput).land([is_unwanted, is_null, is_impossible]);
        }
    }
}
