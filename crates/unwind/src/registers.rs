//! The registers of one frame.

use crate::arch::{Convention, IP, SLOTS, expand};
use crate::{Arch, End, Memory};

const ABI_32: u64 = 1;
const ABI_64: u64 = 2;
/// arm64's own number for the instruction pointer, which it also fills for a 32-bit task.
const ARM64_PC: u32 = 32;

/// How a walk came to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reached {
    /// It was stopped at any instruction, by the sample or by a signal.
    Interrupted,
    /// A rule gave its return address.
    Returned,
    /// A frame record gave its return address.
    FramePointer,
}

/// The state of a walk: what is known of the registers in its current frame.
#[derive(Clone, Debug)]
pub struct Registers {
    pub(crate) arch: Arch,
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    pub(crate) reached: Reached,
    /// Where `ip` was read from, or zero.
    pub(crate) return_slot: u64,
    /// The stack pointer as HotSpot's interpreter saves it, which moves the real one to make room for locals.
    pub(crate) saved_sp: Option<u64>,
    /// Whether the frame has been visited, so that a resumed walk does not repeat it.
    pub(crate) visited: bool,
    /// The other registers, by slot.
    pub(crate) values: [u64; SLOTS],
    /// The slots that hold anything.
    pub(crate) known: u64,
    /// The slots that hold the address where the register was saved. Most are never needed.
    pub(crate) in_memory: u64,
}

impl Registers {
    /// Takes a sample's user registers: one value for each bit of `mask`, lowest first.
    ///
    /// `arch` is the kernel's, and `abi` says whether the task was a 32-bit one. Gives `None` for a kernel
    /// thread, or if the instruction pointer or the stack pointer was not recorded.
    pub fn from_sample(arch: Arch, abi: u64, mask: u64, values: impl Iterator<Item = u64>) -> Option<Self> {
        let task = match (arch, abi & (ABI_32 | ABI_64)) {
            (Arch::X86_64 | Arch::I386, ABI_32) => Arch::I386,
            (Arch::Arm64 | Arch::Arm, ABI_32) => Arch::Arm,
            // A 32-bit perf on a 64-bit kernel names the wrong machine, and records too few registers.
            (Arch::I386 | Arch::Arm, _) => return None,
            (_, ABI_64) => arch,
            _ => return None,
        };
        let convention = task.convention();
        let mut sampled = [0; 64];
        let (mut left, mut present) = (mask, 0_u64);
        for value in values.take(mask.count_ones() as usize) {
            let number = left.trailing_zeros();
            let number = if task == Arch::Arm && number == ARM64_PC { 15 } else { number };
            sampled[number as usize] = convention.truncate(value);
            present |= 1 << number;
            left &= left - 1;
        }
        let (mut values, mut known) = ([0; SLOTS], 0);
        for (number, slot) in expand(convention.sampled) {
            values[usize::from(slot)] = sampled[usize::from(number)];
            known |= (present >> number & 1) << slot;
        }
        let required = |slot: u8| (known >> slot & 1 == 1).then(|| values[usize::from(slot)]);
        let (ip, sp) = (required(IP)?, required(convention.sp)?);
        Some(Self {
            arch: task,
            ip,
            sp,
            reached: Reached::Interrupted,
            return_slot: 0,
            saved_sp: None,
            visited: false,
            values,
            known,
            in_memory: 0,
        })
    }

    /// The instruction pointer. Past the first frame, it is a return address.
    pub fn ip(&self) -> u64 {
        self.ip
    }

    /// The stack pointer. Before a walk, it is where the sample's copy of the stack starts.
    pub fn sp(&self) -> u64 {
        self.sp
    }

    /// The size of an address, in bytes.
    pub fn word_size(&self) -> u8 {
        self.arch.convention().word
    }

    /// The [`crate::Frame::address`] that a return slot with this content stands for.
    pub fn call_address(&self, content: u64) -> u64 {
        (content & self.arch.convention().code_mask).wrapping_sub(1)
    }

    #[inline]
    pub(crate) fn get(&self, slot: u8, convention: &Convention, stack: &impl Memory) -> Result<u64, End> {
        if slot == convention.sp {
            return Ok(self.sp);
        }
        let value = self.values[usize::from(slot) % SLOTS];
        match (self.known >> slot & 1, self.in_memory >> slot & 1) {
            (0, _) => Err(End::NoRegister),
            (_, 0) => Ok(value),
            _ => stack.read(value, convention.word),
        }
    }

    pub(crate) fn set(&mut self, slot: u8, content: Content) {
        let bit = 1 << slot;
        self.known &= !bit;
        self.in_memory &= !bit;
        if let Content::Value(value) | Content::SavedAt(value) = content {
            self.values[usize::from(slot)] = value;
            self.known |= bit;
        }
        if let Content::SavedAt(_) = content {
            self.in_memory |= bit;
        }
    }

    /// Loads the saved registers, so that the walk can go on without this part of the stack.
    pub(crate) fn load_saved(&mut self, stack: &impl Memory) {
        let convention = self.arch.convention();
        let saved = self.in_memory;
        for slot in (0..=convention.general).filter(|slot| saved >> slot & 1 == 1) {
            if let Ok(value) = self.get(slot, convention, stack) {
                self.set(slot, Content::Value(value));
            }
        }
    }
}

/// What is known of one register.
#[derive(Clone, Copy)]
pub(crate) enum Content {
    Unknown,
    Value(u64),
    SavedAt(u64),
}

impl Convention {
    /// Wraps a number as the machine's registers do.
    #[inline]
    pub fn truncate(&self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - 8 * self.word))
    }
}
