//! Works out an x86-64 frame pointer that was not sampled, as procfs gives none for a blocked thread.
//!
//! In a function whose frame has one size, it lies a fixed distance above the stack pointer. The rule says how
//! much was pushed, and the code how much was reserved. The return address found there must then fit the function.

use crate::registers::{Content, Reached};
use crate::rule::{Cfa, Plan};
use crate::{Arch, Fit, Located, Memory, Registers, Unwinder};

const MAX_FUNCTION_SIZE: u64 = 1 << 16;
/// The saved frame pointer and the return address.
const RECORD_SIZE: i32 = 16;
const SET_FRAME_POINTER: [u8; 3] = [0x48, 0x89, 0xe5];
const SYSCALL: [u8; 2] = [0x0f, 0x05];

impl Unwinder {
    /// Gives the current frame its frame pointer, if it lacks that and the code settles it.
    #[cold]
    pub(crate) fn recover_frame_pointer<'m>(
        &mut self,
        registers: &mut Registers,
        stack: &impl Memory,
        locate: &mut impl FnMut(u64) -> Option<Located<'m>>,
    ) -> Option<()> {
        let fp = registers.arch.convention().fp;
        (registers.arch == Arch::X86_64 && registers.known >> fp & 1 == 0).then_some(())?;
        let inside = registers.ip.wrapping_sub(1);
        let place = locate(inside)?;
        let Plan::Step(rule) = self.cache.plan(&place) else { return None };
        (rule.cfa == Cfa::Register { slot: fp, offset: RECORD_SIZE }).then_some(())?;
        let deepest = rule.saved().map(|(_, offset)| -i32::from(offset)).max()?;
        let pushed = u64::try_from(deepest - RECORD_SIZE).ok()?;

        let (code, done) = function_around(&place)?;
        let size = pushed + reserved(code, done)?;
        let size = match registers.reached {
            // Calls are made on a boundary, which a compiler may reach by pushing a scratch register.
            Reached::Returned => size.next_multiple_of(16),
            Reached::Interrupted if code[..done].ends_with(&SYSCALL) => size,
            _ => return None,
        };
        let record = registers.sp.checked_add(size).filter(|record| record % 16 == 0)?;
        let call = stack.read(record + 8, 8).ok()?.wrapping_sub(1);
        locate(call)?.info?.image().ok()?;
        (self.fit(registers, [call, inside], locate) >= Fit::Possible)
            .then(|| registers.set(fp, Content::Value(record)))
    }
}

/// A function's code, and how much of it comes up to and with the byte at `place`.
fn function_around<'m>(place: &Located<'m>) -> Option<(&'m [u8], usize)> {
    let (info, image) = (place.info?, place.info?.image().ok()?);
    let address = image.address_of_offset(place.offset)?;
    let function = info.function(image, Arch::X86_64, address)?;
    let size = function.end.checked_sub(function.start).filter(|&size| size <= MAX_FUNCTION_SIZE)?;
    let (code, done) =
        (image.bytes_at(function.start, size as usize)?, address.checked_sub(function.start)? + 1);
    (done <= code.len() as u64).then_some((code, done as usize))
}

/// What an instruction does to the stack pointer, other than by a push or a pop.
enum Move {
    /// Adds a number, and has this length.
    By(i64, usize),
    Unknown,
}

fn move_at(code: &[u8]) -> Option<Move> {
    let signed = |operation, amount: i64| if operation == 0xec { -amount } else { amount };
    Some(match *code {
        // add and sub, with a constant
        [0x48, 0x83, how @ (0xc4 | 0xec), a, ..] => Move::By(signed(how, (a as i8).into()), 4),
        [0x48, 0x81, how @ (0xc4 | 0xec), a, b, c, d, ..] => {
            Move::By(signed(how, i32::from_le_bytes([a, b, c, d]).into()), 7)
        }
        // An epilogue's mov from the frame pointer.
        [0x48, 0x89, 0xec, ..] => return None,
        // and
        [0x48, 0x81 | 0x83, 0xe4, ..] => Move::Unknown,
        // add, sub and mov, from a register or from memory
        [0x48 | 0x4c, 0x01 | 0x29 | 0x89, operands, ..] if operands & 0xc7 == 0xc4 => Move::Unknown,
        [0x48 | 0x49, 0x03 | 0x2b | 0x8b, operands, ..] if operands & 0x38 == 0x20 => Move::Unknown,
        // lea, from the stack pointer
        [0x48, 0x8d, 0x64 | 0xa4, 0x24, ..] => Move::Unknown,
        _ => return None,
    })
}

/// The bytes that a function has reserved after `done` bytes of its code, if it reserves no others anywhere.
/// Every byte is tried as the start of an instruction, so that none is missed.
fn reserved(code: &[u8], done: usize) -> Option<u64> {
    // A part that was split from its function has no prologue.
    let body = memchr::memmem::find(&code[..done], &SET_FRAME_POINTER)?;
    let mut reserved = None;
    for at in body..code.len() {
        match move_at(&code[at..]) {
            None => {}
            Some(Move::By(amount @ ..0, _)) if at < done && reserved.is_none() => reserved = Some(-amount),
            Some(Move::By(amount, _)) if amount == reserved.unwrap_or(8) => {}
            Some(_) => return None,
        }
    }
    (!drops_arguments(&code[done..])).then_some(reserved.unwrap_or(0) as u64)
}

/// Whether the code after a call removes arguments that were pushed for it.
fn drops_arguments(code: &[u8]) -> bool {
    match move_at(code) {
        Some(Move::By(_, length)) => !matches!(code[length..], [0x5b | 0x5d, ..] | [0x41, 0x5c..=0x5f, ..]),
        _ => matches!(code, [0x58..=0x5a | 0x5e | 0x5f, ..] | [0x41, 0x58..=0x5b, ..]),
    }
}
