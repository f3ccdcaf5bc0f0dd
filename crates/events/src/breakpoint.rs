//! Hardware breakpoints: `mem:ADDRESS[/LENGTH][:ACCESS]`.

use ferf_abi::{Attr, EventType};

use crate::spec::{parse_number, word_end};

pub(crate) const PREFIX: &str = "mem:";

/// The bits of `bp_type`.
const READ: u32 = 1;
const WRITE: u32 = 2;
const EXECUTE: u32 = 4;
/// x86 wants the size of a word for an instruction, whatever its length.
const INSTRUCTION_LENGTH: u64 = if cfg!(target_arch = "aarch64") { 4 } else { size_of::<usize>() as u64 };

/// The length of the breakpoint that `text` starts with. Terms or modifiers may follow it.
pub(crate) fn extent(text: &str) -> usize {
    let goes_on = |at: usize, mark, starts: fn(char) -> bool| {
        text[at..].strip_prefix(mark).is_some_and(|rest: &str| rest.starts_with(starts))
    };
    let mut end = word_end(text, PREFIX.len());
    if goes_on(end, '/', |first| first.is_ascii_digit()) {
        end = word_end(text, end + 1);
    }
    if goes_on(end, ':', |first| "rwx".contains(first)) { word_end(text, end + 1) } else { end }
}

/// Encodes what follows [`PREFIX`].
pub(crate) fn encode(text: &str, attr: &mut Attr) -> Result<(), String> {
    let (place, access) = text.split_once(':').unwrap_or((text, "rw"));
    let (address, length) = place.split_once('/').map_or((place, None), |(at, length)| (at, Some(length)));
    attr.kind = EventType::BREAKPOINT;
    attr.config1 = parse_number(address).ok_or("write mem:ADDRESS[/LENGTH][:rwx], as in mem:0x4010/8:w")?;
    attr.bp_type = match access {
        "r" => READ,
        "w" => WRITE,
        "rw" | "wr" => READ | WRITE,
        "x" => EXECUTE,
        _ => return Err(format!("the access must be r, w, rw or x, not '{access}'")),
    };
    attr.config2 = match length {
        Some(length) => {
            parse_number(length).filter(|&n| n > 0).ok_or("the length must be a number above 0")?
        }
        None if attr.bp_type == EXECUTE => INSTRUCTION_LENGTH,
        None => 4,
    };
    Ok(())
}

/// Why the kernel takes a breakpoint for invalid, given which changes it would accept.
pub(crate) fn fault(attr: &Attr, opens_if: impl Fn(fn(&mut Attr)) -> bool) -> &'static str {
    if attr.bp_type == READ && opens_if(|attr| attr.bp_type = READ | WRITE) {
        "this CPU cannot watch reads alone; use :rw"
    } else if attr.bp_type == EXECUTE && opens_if(|attr| attr.config2 = INSTRUCTION_LENGTH) {
        "a breakpoint on an instruction takes no length; leave it out"
    } else if attr.bp_type != EXECUTE && opens_if(|attr| attr.config2 = 1) {
        "the length must be 1, 2, 4 or 8, and the address a multiple of it"
    } else {
        "the CPU cannot watch this address; one in the kernel needs root, and no :u"
    }
}
