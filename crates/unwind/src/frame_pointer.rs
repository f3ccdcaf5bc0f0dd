//! Crosses code that has no call frame information, where its frame record can be checked.

use crate::cache::Cache;
use crate::calls::{self, Call};
use crate::registers::{Content, Reached};
use crate::rule::Plan;
use crate::{Arch, End, Located, Registers, Stack};

/// A register that points further up the stack than this is taken to hold something else.
const MAX_FRAME_SIZE: u64 = 1 << 20;

/// Moves `registers` to the frame that the frame pointer's record names. After an error they are as they were.
pub(crate) fn cross<'m>(
    registers: &mut Registers,
    stack: &Stack<'_>,
    cache: &mut Cache,
    locate: &mut impl FnMut(u64) -> Option<Located<'m>>,
) -> Result<(), End> {
    let (arch, convention) = (registers.arch, registers.arch.convention());
    let word = u64::from(convention.word);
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
    let caller_record = stack.read(record, convention.word)?;
    let ip = stack.read(record.wrapping_add(word), convention.word)? & convention.code_mask;

    let mut has_rule = |place: &Located<'_>| !matches!(cache.plan(place), Plan::FramePointer | Plan::Entry);
    let caller = locate(ip.wrapping_sub(1)).ok_or(End::NoRule)?;
    // Generated code cannot be read; that it is mapped is all that can be checked.
    if caller.info.is_some()
        && let Call::Direct(distance) = calls::ending_at(arch, &caller).ok_or(End::NoRule)?
        && locate(ip.wrapping_add_signed(distance)).is_none_or(|callee| has_rule(&callee))
    {
        // The record is that of a function further up, so the frames between would be lost.
        return Err(End::NoRule);
    }
    if registers.reached == Reached::Interrupted {
        // Before its prologue and after its epilogue, a function still has its caller's record.
        let newest = match convention.link {
            Some(link) => registers.get(link, convention, stack)?,
            None => stack.read(registers.sp, convention.word)?,
        } & convention.code_mask;
        let is_return = |place: Located<'_>| match place.info {
            Some(_) => {
                calls::ending_at(arch, &place).is_some() && (convention.link.is_none() || has_rule(&place))
            }
            None => convention.link.is_none(),
        };
        if newest != ip && locate(newest.wrapping_sub(1)).is_some_and(is_return) {
            return Err(End::NoRule);
        }
    }

    // Nothing says where the function saved the other registers.
    registers.known = 0;
    registers.set(convention.fp, Content::Value(caller_record));
    (registers.ip, registers.sp, registers.reached) =
        (ip, record.wrapping_add(2 * word), Reached::FramePointer);
    Ok(())
}
