//! Crosses code that has no call frame information, where its frame record can be checked.
//!
//! The danger is code that keeps no record: the frame pointer is then an outer function's, and following
//! it would drop a frame unseen. The checks below look for signs of that.

use crate::calls::{self, Call};
use crate::registers::{Content, Reached};
use crate::rule::Plan;
use crate::undescribed::Code;
use crate::{Arch, End, Located, Memory, Registers};

/// A register that points further up the stack than this is taken to hold something else.
const MAX_FRAME_SIZE: u64 = 1 << 20;
/// How much of a frame is searched for a return address that the frame record would skip.
const SCANNED_WORDS: usize = 32;
/// The same for generated code, where a frame with no record may lie on many others.
const SCANNED_GENERATED_WORDS: usize = 512;
const MAX_FUNCTION_SIZE: u64 = 1 << 16;

/// Moves `registers` to the frame that the frame pointer's record names. After an error they are as they were.
/// `is_proven` if the code has shown that the record is the function's own.
pub(crate) fn cross<'m>(
    registers: &mut Registers,
    stack: &impl Memory,
    code: &mut Code<'_, impl FnMut(u64) -> Option<Located<'m>>>,
    is_proven: bool,
) -> Result<(), End> {
    let (arch, convention) = (registers.arch, registers.arch.convention());
    let word = u64::from(convention.word);
    let read = |address| stack.read(address, convention.word);
    let record = match registers.get(convention.fp, convention, stack) {
        Err(End::NoRegister) => return Err(End::NoRule),
        record => record?,
    };
    // The other architectures have no one layout for the record.
    let has_records = matches!(arch, Arch::X86_64 | Arch::I386 | Arch::Arm64);
    let is_above = record.checked_sub(registers.sp).is_some_and(|size| size <= MAX_FRAME_SIZE);
    if !has_records || !is_above || record % word != 0 {
        return Err(End::NoRule);
    }
    let caller_record = read(record)?;
    let ip = read(record.wrapping_add(word))? & convention.code_mask;

    let callee = match code.call_before(ip).ok_or(End::NoRule)? {
        Call::Direct(distance) => Some(ip.wrapping_add_signed(distance)),
        Call::Other => None,
    };
    if !is_proven && callee.is_some_and(|callee| code.is_described(callee) != Some(false)) {
        return Err(End::NoRule);
    }
    let (sp, is_generated) = (registers.sp, code.is_generated(registers.ip));
    let top_past_record = |top| if top == record { sp.wrapping_add(word) } else { sp };
    // Code that only saves the frame pointer, as HotSpot's does, has it next to its own return address.
    let is_saved_again = |code: &mut Code<'_, _>| {
        let slots = (sp..record).step_by(word as usize).take(SCANNED_GENERATED_WORDS);
        let mut beside = slots.filter(|&slot| read(slot) == Ok(record)).flat_map(|slot| read(slot + word));
        beside.any(|value| code.is_generated(value))
    };
    let skips_a_frame = match (registers.reached, convention.link) {
        _ if is_proven => false,
        (_, None) if is_generated && is_saved_again(code) => true,
        (Reached::FramePointer, _) => false,
        // Before its prologue ends and after its epilogue begins, a function has a newer return address.
        (Reached::Interrupted, Some(link)) => {
            let newest = registers.get(link, convention, stack)? & convention.code_mask;
            newest != ip && code.is_described(newest.wrapping_sub(1)) == Some(true)
                || code.calls_closer(newest, callee, registers.ip)
        }
        (Reached::Interrupted, None) if code.is_return(read(top_past_record(read(sp)?))?) => true,
        // A return to code that made no call is a return to a trampoline that we do not know.
        (Reached::Returned, _) if code.call_before(registers.ip).is_none() => true,
        _ => {
            let mut frame = (sp..record).step_by(word as usize).take(SCANNED_WORDS).flat_map(read);
            frame.any(|value| code.calls_closer(value & convention.code_mask, callee, registers.ip))
        }
    };
    if skips_a_frame {
        return Err(End::NoRule);
    }

    // Nothing says where the function saved the other registers.
    registers.known = 0;
    let is_near = |saved: &u64| {
        saved.wrapping_sub(record.wrapping_add(2 * word)) < MAX_FUNCTION_SIZE && saved.is_multiple_of(word)
    };
    registers.saved_sp = read(record.wrapping_sub(word)).ok().filter(|saved| is_generated && is_near(saved));
    registers.return_slot = record.wrapping_add(word);
    registers.set(convention.fp, Content::Value(caller_record));
    (registers.ip, registers.sp, registers.reached) =
        (ip, record.wrapping_add(2 * word), Reached::FramePointer);
    Ok(())
}

impl<'m, L: FnMut(u64) -> Option<Located<'m>>> Code<'_, L> {
    /// Whether a mapped address has a rule, or would have one if its binary were at hand.
    fn is_described(&mut self, address: u64) -> Option<bool> {
        Some(!matches!(self.cache.plan(&(self.locate)(address)?), Plan::FramePointer | Plan::Entry))
    }

    pub(crate) fn call_before(&mut self, address: u64) -> Option<Call> {
        let place = (self.locate)(address.wrapping_sub(1))?;
        // Runtimes also push return addresses themselves, so that it is mapped is all that can be checked.
        if place.is_generated() { Some(Call::Other) } else { calls::ending_at(self.arch, &place) }
    }

    fn is_return(&mut self, address: u64) -> bool {
        let is_trampoline = |place| self.cache.plan(&place).is_signal();
        (self.locate)(address.wrapping_sub(1)).is_some_and(is_trampoline)
            || self.call_before(address).is_some()
    }

    /// Whether `address` returns from a function that is likelier than `callee` to be the one around `ip`.
    fn calls_closer(&mut self, address: u64, callee: Option<u64>, ip: u64) -> bool {
        let Some(Call::Direct(distance)) = self.call_before(address) else { return false };
        let limit = callee.map_or(MAX_FUNCTION_SIZE, |callee| ip.wrapping_sub(callee).min(MAX_FUNCTION_SIZE));
        ip.wrapping_sub(address.wrapping_add_signed(distance)) < limit
    }
}
