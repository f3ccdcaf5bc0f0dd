//! A thread's open calls and last branches, as far as the trace has shown them.

use std::collections::VecDeque;

use ferf_abi::{CpuMode, context};
use ferf_intel_pt::BranchFlags;

use super::Tracer;
use super::steps::Step;

/// Past this, the outer half of the calls is forgotten. It also bounds the search for a return's call.
const MAX_DEPTH: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Stack {
    /// Where each call returns to, and whether tracing ended with it.
    calls: Vec<(u64, bool)>,
    /// Source, target and flags, newest first.
    branches: VecDeque<[u64; 3]>,
    /// The run of unbroken trace that these come from.
    run: u64,
}

impl Stack {
    pub fn depth(&self) -> u32 {
        self.calls.len() as u32
    }

    #[inline(always)]
    pub fn follow(&mut self, step: &Step, run: u64, kept_branches: usize) {
        if self.run != run {
            *self = Self { run, ..Self::default() };
        }
        let has = |flag| step.flags.contains(flag);
        if kept_branches != 0 {
            self.branches.truncate(kept_branches - 1);
            let flags = u64::from(has(BranchFlags::IN_TX)) << 2 | u64::from(has(BranchFlags::TX_ABORT)) << 3;
            self.branches.push_front([step.from, step.to, flags]);
        }
        let next = step.from.wrapping_add(step.len.into());
        if has(BranchFlags::CALL) {
            // A call of the next instruction only fetches its address.
            if step.to != 0 && step.to != next {
                if self.calls.len() == MAX_DEPTH {
                    self.calls.drain(..MAX_DEPTH / 2);
                }
                self.calls.push((next, has(BranchFlags::TRACE_END)));
            }
        } else if step.flags.intersects(BranchFlags::RETURN | BranchFlags::TRACE_BEGIN) {
            // After a longjmp the call is further out, and there is none if it came before the trace.
            let call = self.calls.iter().rposition(|&(address, _)| address == step.to);
            self.calls.truncate(call.unwrap_or(usize::MAX));
            while has(BranchFlags::TRACE_BEGIN) && self.calls.pop_if(|(_, has_left)| *has_left).is_some() {}
        }
    }

    /// Appends a call chain that starts at `ip`. A recorded sample is taken in an interrupt, so for one of those
    /// the calls since it are passed over.
    pub fn write_chain(&self, tracer: &Tracer, ip: u64, is_recorded: bool, out: &mut Vec<u8>) {
        let mut callers = self.calls.iter().rev().map(|&(address, _)| address).peekable();
        if is_recorded {
            while callers
                .next_if(|&address| address != ip && tracer.mode(address) == CpuMode::Kernel)
                .is_some()
            {}
            callers.next_if_eq(&ip);
        }
        let (mut last_mode, mut room) = (CpuMode::Unknown, tracer.request.stack_len + 1);
        for address in [ip].into_iter().chain(callers) {
            let mode = tracer.mode(address);
            let is_new_mode = std::mem::replace(&mut last_mode, mode) != mode;
            let Some(left) = room.checked_sub(1 + usize::from(is_new_mode)) else { break };
            let marker = if mode == CpuMode::Kernel { context::KERNEL } else { context::USER };
            out.extend(is_new_mode.then_some(marker).into_iter().chain([address]).flat_map(u64::to_le_bytes));
            room = left;
        }
    }

    /// Appends a branch stack. For a sample recorded in user code, it starts with the last branch there.
    pub fn write_branches(&self, tracer: &Tracer, recorded_ip: Option<u64>, out: &mut Vec<u8>) {
        let is_user = |address: u64| address != 0 && tracer.mode(address) == CpuMode::User;
        let is_late = |[_, to, _]: &&[u64; 3]| recorded_ip.is_some_and(is_user) && !is_user(*to);
        let branches = self.branches.iter().skip_while(is_late).take(tracer.request.last_branches_len);
        out.extend(branches.flatten().flat_map(|word| word.to_le_bytes()));
    }
}
