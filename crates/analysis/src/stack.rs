//! A sample's stack as plain addresses, from whichever of its fields hold it.

use ferf_abi::{BranchSampleType, ByteOrder, CpuMode, Description, Sample, context};
use ferf_unwind::{Arch, End, Frame, Located, Registers, Stack, Unwinder};

use crate::timeline::Segment;
use crate::{GAP, Incomplete, SampleContext, Summary, Task};

/// arm64's link register, stack pointer and instruction pointer, in perf's numbering.
const ARM64_LR: u32 = 30;
const ARM64_LR_SP_PC: u64 = 7 << ARM64_LR;

pub(crate) struct StackWalker {
    arch: Option<Arch>,
    big_endian: bool,
    unwinder: Unwinder,
    pub summary: Summary,
}

impl StackWalker {
    pub fn new(description: &Description) -> Self {
        Self {
            arch: description.elf_machine.and_then(Arch::from_elf_machine),
            big_endian: description.order == ByteOrder::Big,
            unwinder: Unwinder::new(),
            summary: Summary::default(),
        }
    }

    /// Lets the next walk read generated code from the sampled process, when the recording has come to `now`.
    pub fn read_live_code(&mut self, sample: &Sample<'_>, now: u64) {
        self.unwinder.live_code().turn_to(sample.pid, sample.time, now);
    }

    /// Visits each frame's mode and address, innermost first, and says whether a user call returns there.
    #[inline]
    pub fn walk(&mut self, context: &SampleContext<'_, '_>, mut visit: impl FnMut(CpuMode, u64, bool)) {
        let (sample, attr) = (context.sample, &context.event.attr);
        let has_copy = attr.has_stack_copy() && sample.user_registers.abi != 0;
        let has_branches = attr.branch_sample_type.contains(BranchSampleType::CALL_STACK)
            && !sample.branches.entries.is_empty();
        let may_omit_caller =
            self.arch == Some(Arch::Arm64) && sample.user_registers.mask >> ARM64_LR & 1 != 0;
        let (mut mode, mut user_frames) = (CpuMode::User, 0);
        let (mut leaf, mut has_gap) = (0, false);
        for address in sample.callchain.iter() {
            if address >= context::MAX {
                // What follows a deferral is a cookie, and what follows an unknown marker cannot be trusted.
                let Some(next) = marked_mode(address) else { break };
                mode = next;
            } else if mode != CpuMode::User {
                visit(mode, address, false);
            } else if has_copy || has_branches {
                break;
            } else {
                if user_frames == 0 {
                    leaf = address;
                } else if user_frames == 1 && may_omit_caller {
                    let caller =
                        self.leaf_caller(context, leaf).filter(|&call| call != address.wrapping_sub(1));
                    caller.into_iter().for_each(|caller| visit(mode, caller, false));
                }
                visit(mode, address, user_frames > 0);
                user_frames += 1;
                has_gap |= address == GAP;
            }
        }
        if has_copy {
            let (end, _) = self.unwind(context, |frame| visit(CpuMode::User, frame.address, false));
            self.summary.count_stack(end);
        } else if has_branches {
            branch_call_stack(sample).for_each(|address| visit(CpuMode::User, address, false));
        } else if has_gap {
            self.summary.count_incomplete(Incomplete::Gap, 1);
        } else if user_frames > 0 {
            self.summary.gapless_chains += 1;
        }
    }

    /// Visits the user frames of a stack copy. Returns why they end, unless there is no stack to walk, and
    /// the registers of the last frame if the copy was too short.
    #[inline]
    pub fn unwind(
        &mut self,
        context: &SampleContext<'_, '_>,
        visit: impl FnMut(&Frame),
    ) -> (Option<End>, Option<Box<Registers>>) {
        let (sampled, bytes) = (&context.sample.user_registers, context.sample.user_stack.bytes);
        let registers = self
            .arch
            .and_then(|arch| Registers::from_sample(arch, sampled.abi, sampled.mask, sampled.values.iter()));
        let Some(mut registers) = registers else { return (Some(End::NoRegister), None) };
        // Inside exec or exit, the registers are those of a program that is gone.
        if bytes.is_empty() && context.task.find(CpuMode::User, registers.ip()).is_none() {
            return (None, None);
        }
        let stack = Stack { start: registers.sp(), bytes, big_endian: self.big_endian };
        let end = self.unwinder.unwind(&mut registers, &stack, locator(context.task), visit);
        (Some(end), matches!(end, End::StackCut { .. }).then(|| Box::new(registers)))
    }

    /// An arm64 function that has no frame record leaves its caller out of the kernel's chain.
    /// The link register holds that caller if the function's rules say so.
    fn leaf_caller(&mut self, context: &SampleContext<'_, '_>, leaf: u64) -> Option<u64> {
        let sampled = &context.sample.user_registers;
        let (_, link) = sampled.iter().find(|&(number, _)| number == ARM64_LR)?;
        let mut registers =
            Registers::from_sample(Arch::Arm64, sampled.abi, ARM64_LR_SP_PC, [link, 0, leaf].into_iter())?;
        let (mut depth, mut caller) = (0, None);
        let stack = Stack { start: 0, bytes: &[], big_endian: self.big_endian };
        self.unwinder.unwind(&mut registers, &stack, locator(context.task), |frame| {
            caller = caller.or((depth == 1).then_some(frame.address));
            depth += 1;
        });
        caller
    }
}

#[inline]
fn marked_mode(marker: u64) -> Option<CpuMode> {
    match marker {
        context::KERNEL => Some(CpuMode::Kernel),
        context::USER => Some(CpuMode::User),
        context::HV => Some(CpuMode::Hypervisor),
        context::GUEST | context::GUEST_KERNEL => Some(CpuMode::GuestKernel),
        context::GUEST_USER => Some(CpuMode::GuestUser),
        _ => None,
    }
}

/// The hardware's own stack of calls: the function last called, and then each call site.
fn branch_call_stack<'a>(sample: &Sample<'a>) -> impl Iterator<Item = u64> + use<'a> {
    let callee = sample.branches.iter().next().map(|branch| branch.to);
    callee.into_iter().chain(sample.branches.iter().map(|branch| branch.from))
}

/// Finds a task's code. Most frames are in the same binary as the one before.
pub(crate) fn locator<'t>(task: &Task<'t>) -> impl FnMut(u64) -> Option<Located<'t>> {
    let mut last: Option<&'t Segment> = None;
    move |address| {
        last = last.filter(|segment| !segment.is_generated && segment.addresses.contains(&address));
        last = last.or_else(|| task.find(CpuMode::User, address).filter(|segment| segment.is_code));
        last.map(|Segment { object, bias, .. }| Located {
            id: object.id,
            info: object.call_frame_info(),
            offset: address.wrapping_add(*bias),
        })
    }
}
