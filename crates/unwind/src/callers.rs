//! Whether a return address that was found on a stack can belong to a given function's caller.

use std::ops::Range;

use ferf_binaries::Image;
use foldhash::HashMap;

use crate::cache::Cache;
use crate::calls::{self, Call};
use crate::imports::Import;
use crate::rule::Rule;
use crate::{Arch, CallFrameInfo, Located, Registers, Unwinder};

const MAX_ANSWERS: usize = 1 << 17;
/// How much code is searched for tail calls, and through how many functions.
const SEARCHED_BYTES: u64 = 64 << 10;
const SEARCHED_FUNCTIONS: usize = 32;

/// How well a call fits a callee, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// There is no call, or it leads elsewhere.
    Impossible,
    /// The call leaves the callee's binary, so only a tail call back into it would fit.
    Foreign,
    /// The call's target is not in the code.
    Possible,
    /// The call leads to the callee, perhaps by tail calls.
    Certain,
}

/// What has been worked out of pairs of a call and a callee, by their binaries and offsets.
pub(crate) struct Answers<T>(HashMap<[(u32, u64); 2], T>);

impl<T> Default for Answers<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Copy> Answers<T> {
    pub fn get(&mut self, pair: [Located<'_>; 2], work_out: impl FnOnce() -> T) -> T {
        if self.0.len() >= MAX_ANSWERS {
            self.0.clear();
        }
        *self.0.entry(pair.map(|place| (place.id, place.offset))).or_insert_with(work_out)
    }
}

impl Unwinder {
    /// How the call at one [`crate::Frame::address`] fits the function around another.
    pub fn fit<'m>(
        &mut self,
        registers: &Registers,
        [call, callee]: [u64; 2],
        mut locate: impl FnMut(u64) -> Option<Located<'m>>,
    ) -> Fit {
        let Some(call) = locate(call) else { return Fit::Impossible };
        let Some(callee) = locate(callee) else { return Fit::Possible };
        let work_out = || fit(&mut self.cache, registers.arch, &call, &callee).unwrap_or(Fit::Possible);
        self.fits.get([call, callee], work_out)
    }
}

impl Located<'_> {
    /// How far the place is from the start of its function, if that is described.
    pub fn offset_in_function(&self) -> Option<u64> {
        let (info, image) = (self.info?, self.info?.image().ok()?);
        let address = image.address_of_offset(self.offset)?;
        Some(address - info.function(image, Arch::from_elf_machine(image.machine())?, address)?.start)
    }
}

/// `None` where the code does not tell.
fn fit(cache: &mut Cache, arch: Arch, call: &Located<'_>, callee: &Located<'_>) -> Option<Fit> {
    let is_decoded = matches!(arch, Arch::X86_64 | Arch::I386 | Arch::Arm64 | Arch::Arm);
    if !is_decoded || cache.plan(call).is_signal() || cache.plan(callee).is_signal() {
        return None;
    }
    let (info, image) = (call.info?, call.info?.image().ok()?);
    let Some(instruction) = calls::ending_at(arch, call) else { return Some(Fit::Impossible) };
    let goal = match callee.id == call.id {
        true => Some(info.function(image, arch, image.address_of_offset(callee.offset)?)?),
        false => None,
    };
    let mut search = Search { cache, info, image, goal, seen: Vec::new(), room: SEARCHED_BYTES };
    let end = image.address_of_offset(call.offset)?.checked_add(1)?;
    match (instruction, arch) {
        (Call::Direct(distance), Arch::X86_64) => search.enter(end.wrapping_add_signed(distance)),
        (Call::Direct(distance), _) => {
            search.is_goal(end.wrapping_add_signed(distance)).then_some(Fit::Certain)
        }
        (Call::Other, Arch::X86_64) => match *image.bytes_at(end.checked_sub(6)?, 6)? {
            [0xff, 0x15, a, b, c, d] => search.enter_through(displaced(end, [a, b, c, d])),
            _ => None,
        },
        (Call::Other, _) => None,
    }
}

pub(crate) fn displaced(address: u64, distance: [u8; 4]) -> u64 {
    address.wrapping_add_signed(i32::from_le_bytes(distance).into())
}

/// Follows x86-64 jumps from function to function. It tries every byte as the start of an instruction,
/// so it may find a jump that is none, but it misses none.
struct Search<'a> {
    cache: &'a mut Cache,
    info: &'a CallFrameInfo,
    image: &'a Image,
    /// The callee, if it is in this binary.
    goal: Option<Range<u64>>,
    seen: Vec<u64>,
    room: u64,
}

impl Search<'_> {
    fn is_goal(&self, address: u64) -> bool {
        self.goal.as_ref().is_some_and(|goal| goal.contains(&address))
    }

    fn enter_through(&mut self, slot: u64) -> Option<Fit> {
        match self.info.imports(self.image).get(slot)? {
            Import::Local(address) => self.enter(address),
            Import::Foreign => self.goal.as_ref().map(|_| Fit::Foreign),
        }
    }

    fn enter(&mut self, address: u64) -> Option<Fit> {
        if self.is_goal(address) {
            return Some(Fit::Certain);
        } else if self.seen.contains(&address) {
            return Some(Fit::Impossible);
        }
        (self.seen.len() < SEARCHED_FUNCTIONS).then(|| self.seen.push(address))?;
        // A PLT stub, perhaps after endbr64 and a bnd prefix.
        let code = self.image.bytes_at(address, 11)?;
        let jump = code.strip_prefix(b"\xf3\x0f\x1e\xfa").unwrap_or(code);
        if let [0xff, 0x25, a, b, c, d, ref rest @ ..] | [0xf2, 0xff, 0x25, a, b, c, d, ref rest @ ..] = *jump
        {
            let end = address.wrapping_add((code.len() - rest.len()) as u64);
            return self.enter_through(displaced(end, [a, b, c, d]));
        }
        self.leave(self.info.function(self.image, Arch::X86_64, address)?)
    }

    /// The best fit among the jumps out of a function.
    fn leave(&mut self, function: Range<u64>) -> Option<Fit> {
        let size = function.end.checked_sub(function.start)?;
        self.room = self.room.checked_sub(size)?;
        let code = self.image.bytes_at(function.start, size as usize)?;
        let mut best = Fit::Impossible;
        for (index, at) in function.clone().take(code.len()).enumerate() {
            let past = |size| at.wrapping_add(size);
            let fit = match code[index..] {
                [0xe9, a, b, c, d, ..] => self.jump(&function, displaced(past(5), [a, b, c, d])),
                [0x0f, 0x80..=0x8f, a, b, c, d, ..] => self.jump(&function, displaced(past(6), [a, b, c, d])),
                [0xeb | 0x70..=0x7f, near, ..] => {
                    let target = past(2).wrapping_add_signed((near as i8).into());
                    if function.contains(&target) || !self.has_no_frame(at) {
                        continue;
                    }
                    self.jump(&function, target)
                }
                [0xff, 0x25, a, b, c, d, ..] if self.has_no_frame(at) => {
                    self.enter_through(displaced(past(6), [a, b, c, d]))
                }
                [0xff, modrm, ..] if modrm >> 3 & 7 == 4 && self.has_no_frame(at) => None,
                _ => continue,
            };
            best = best.max(fit.unwrap_or(Fit::Possible));
        }
        Some(best)
    }

    /// Whether the function has nothing on the stack here, as when it jumps to another.
    fn has_no_frame(&mut self, address: u64) -> bool {
        let cfa = self.cache.cfa(self.info, self.image, Arch::X86_64, address);
        cfa.is_none_or(|cfa| cfa == Rule::leaf(Arch::X86_64, 0).cfa)
    }

    fn jump(&mut self, from: &Range<u64>, target: u64) -> Option<Fit> {
        let is_entry = || match self.info.function(self.image, Arch::X86_64, target) {
            Some(function) if function.start == target => true,
            _ => matches!(self.image.bytes_at(target, 2), Some([0xff, 0x25] | [0xf3, 0x0f])),
        };
        if self.is_goal(target) || !from.contains(&target) && is_entry() {
            self.enter(target)
        } else {
            Some(Fit::Impossible)
        }
    }
}
