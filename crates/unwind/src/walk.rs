//! The walk from a sample's frame to the root.

use ferf_binaries::{LiveCode, Missing};

use crate::cache::Cache;
use crate::callers::{Answers, Fit};
use crate::registers::Reached;
use crate::rule::{Kind, Plan};
use crate::undescribed::{Code, Shapes};
use crate::{Arch, CallFrameInfo, Memory, Registers, calls};

/// How many steps of one walk may fail to move up the stack, as leaves, signals and switches of stack do.
/// Every other step consumes some of the copy, so this makes each walk end.
const MAX_STALLS: u32 = 256;

/// The sizes of arm64's address space below 48 bits. Authentication codes fill the bits above it.
const ARM64_ADDRESS_BITS: [u32; 4] = [47, 42, 39, 36];

/// Where an address of the sampled process lies. Only executable mappings count.
#[derive(Clone, Copy)]
pub struct Located<'m> {
    /// Stands for the same `info` for as long as the [`Unwinder`] lives.
    pub id: u32,
    /// `None` for executable memory that has no file.
    pub info: Option<&'m CallFrameInfo>,
    /// The address's offset in the file.
    pub offset: u64,
}

impl Located<'_> {
    /// Whether a runtime made the code.
    pub(crate) fn is_generated(&self) -> bool {
        self.info.is_none_or(|info| info.generated().is_some())
    }
}

/// One function's place on the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The return address minus one, which lies in the call. It is the exact instruction for the first
    /// frame, for a signal trampoline and for the frame that the signal interrupted.
    pub address: u64,
    /// The stack pointer in this frame.
    pub sp: u64,
    /// Where on the stack its return address was found; zero if it came from a register.
    pub return_slot: u64,
    /// Whether the frame was reached by a frame pointer, from code with no call frame information.
    pub by_frame_pointer: bool,
}

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The last frame is the first of its process or thread: the stack is whole.
    Root,
    /// The copy of the stack lacks a word that the next frame needs.
    StackCut {
        /// The word's address.
        address: u64,
    },
    /// An address lies in no executable mapping.
    NoMapping,
    /// The last frame's binary cannot be had.
    NoBinary(Missing),
    /// Nothing describes the last frame's code, and it has no frame record that can be trusted.
    NoRule,
    /// The last frame's rule needs a register that was not sampled or not saved.
    NoRegister,
    /// The last frame's rule is damaged, or leads nowhere.
    BadRule,
}

/// Walks stacks. Each thread has its own, which caches rules for all the processes that it sees.
#[derive(Default)]
pub struct Unwinder {
    pub(crate) cache: Cache,
    shapes: Shapes,
    live: Option<LiveCode>,
    pub(crate) fits: Answers<Fit>,
    pub(crate) twins: Answers<Option<crate::Twin>>,
}

impl Unwinder {
    /// An unwinder with an empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// From now on, generated code that no dump holds is read from the running process.
    pub fn live_code(&mut self) -> &mut LiveCode {
        self.live.get_or_insert_default()
    }

    /// Visits the frames from the innermost outwards. The first is visited even if it is not mapped.
    ///
    /// After [`End::StackCut`], `registers` are those of the last frame visited. Calling again with them
    /// and with more of the stack goes on from that frame's caller; bytes below its `sp` are not needed.
    pub fn unwind<'m>(
        &mut self,
        registers: &mut Registers,
        stack: &impl Memory,
        mut locate: impl FnMut(u64) -> Option<Located<'m>>,
        mut visit: impl FnMut(&Frame),
    ) -> End {
        let end = loop {
            let Err(end) = self.walk(registers, stack, &mut locate, &mut visit);
            registers.visited = true;
            if end != End::NoRegister || self.recover_frame_pointer(registers, stack, &mut locate).is_none() {
                break end;
            }
        };
        if let End::StackCut { .. } = end {
            registers.load_saved(stack);
        }
        end
    }

    #[inline]
    fn walk<'m>(
        &mut self,
        registers: &mut Registers,
        stack: &impl Memory,
        locate: &mut impl FnMut(u64) -> Option<Located<'m>>,
        visit: &mut impl FnMut(&Frame),
    ) -> Result<std::convert::Infallible, End> {
        let (arch, convention) = (registers.arch, registers.arch.convention());
        let (mut stalls, mut is_first, mut needs_call) = (0, true, false);
        loop {
            let mut located = locate(code_address(registers));
            if located.is_none() {
                located = locate_signed(registers, locate);
            }
            if !is_first {
                let place = located.as_ref().ok_or(End::NoMapping)?;
                if needs_call && calls::ending_at(arch, place).is_none() {
                    return Err(End::BadRule);
                }
            }
            let plan = located.as_ref().map_or(&Plan::Stop(End::NoMapping), |place| self.cache.plan(place));
            if !(is_first && registers.visited) {
                let address = if plan.is_signal() { registers.ip } else { code_address(registers) };
                visit(&Frame {
                    address,
                    sp: registers.sp,
                    return_slot: registers.return_slot,
                    by_frame_pointer: registers.reached == Reached::FramePointer,
                });
            }
            (is_first, needs_call) = (false, false);

            let is_zero = |slot| registers.get(slot, convention, stack) == Ok(0);
            match plan {
                // The system call returns zero in the child, whose stack is empty.
                Plan::AfterClone(_) if is_zero(0) => return Err(End::Root),
                // Start-up code has a frame pointer of zero, except that s390x does not clear it.
                Plan::Entry if arch == Arch::S390x || is_zero(convention.fp) => return Err(End::Root),
                Plan::Step(rule) | Plan::AfterClone(rule) => {
                    if rule.arch != arch || stalls == MAX_STALLS {
                        return Err(End::BadRule);
                    }
                    let sp = registers.sp;
                    needs_call =
                        rule.kind == Kind::CallSitesOnly && registers.reached == Reached::Interrupted;
                    rule.apply(registers, convention, stack)?;
                    stalls += u32::from(registers.sp <= sp || !stack.surrounds(sp));
                }
                Plan::FramePointer | Plan::Entry => {
                    let (cache, live) = (&mut self.cache, self.live.as_mut());
                    Code { arch, cache, live, locate }.cross(registers, stack, &mut self.shapes)?
                }
                &Plan::Stop(end) => return Err(end),
            }
        }
    }
}

/// An address in the frame's current instruction. A call may be the last of its function.
#[inline]
fn code_address(registers: &Registers) -> u64 {
    registers.ip.wrapping_sub((registers.reached != Reached::Interrupted).into())
}

/// Finds a return address whose authentication code reaches below bit 48.
#[cold]
fn locate_signed<'m>(
    registers: &mut Registers,
    locate: &mut impl FnMut(u64) -> Option<Located<'m>>,
) -> Option<Located<'m>> {
    if registers.arch != Arch::Arm64 || registers.reached == Reached::Interrupted {
        return None;
    }
    // The stack lies in the same address space, so that is at least as wide as its address.
    let sp = registers.sp;
    ARM64_ADDRESS_BITS.into_iter().filter(|bits| sp >> bits == 0).find_map(|bits| {
        let ip = registers.ip & ((1 << bits) - 1);
        locate(ip.wrapping_sub(1)).inspect(|_| registers.ip = ip)
    })
}
