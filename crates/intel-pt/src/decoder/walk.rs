//! Follows the code from block to block, as far as a packet proves.

use super::blocks::{Block, BlockId, Ending};
use super::seam::{Branch, BranchFlags, Cause, Code, Gap, Sink};
use super::{Following, Pass};

/// Where the latest calls return to. It holds more than any CPU does, so that a byte can index it.
pub struct Calls {
    returns: [BlockId; 256],
    top: u8,
    depth: u8,
}

impl Default for Calls {
    fn default() -> Self {
        Self { returns: [BlockId::default(); 256], top: 0, depth: 0 }
    }
}

impl Calls {
    pub fn clear(&mut self) {
        self.depth = 0;
    }

    #[inline]
    pub fn push(&mut self, block: BlockId) {
        (self.top, self.depth) = (self.top.wrapping_add(1), self.depth.saturating_add(1));
        self.returns[usize::from(self.top)] = block;
    }

    /// A call of the next instruction only fetches the instruction pointer, and the CPU ignores it.
    #[inline]
    pub fn push_direct(&mut self, [following, target]: [BlockId; 2]) {
        if following != target {
            self.push(following);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<BlockId> {
        self.depth = self.depth.checked_sub(1)?;
        let block = self.returns[usize::from(self.top)];
        self.top = self.top.wrapping_sub(1);
        Some(block)
    }
}

/// Finds a loop of direct jumps by Brent's method, so that where it stops does not depend on what is cached.
struct LoopGuard {
    mark: BlockId,
    steps: u64,
}

impl LoopGuard {
    #[inline]
    fn new(start: BlockId) -> Self {
        Self { mark: start, steps: 0 }
    }

    #[inline]
    fn has_looped(&mut self, at: BlockId) -> bool {
        let has_looped = at == self.mark;
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = at;
        }
        has_looped
    }
}

/// What ends a walk, besides a branch that needs a packet.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Branch,
    Ending(Ending),
    /// Arriving before this instruction.
    Address(u64),
    /// Whatever can end tracing, with this target if the trace gives one.
    Exit(Option<u64>),
}

impl<C: Code + Sink> Pass<'_, C> {
    #[inline(always)]
    pub(super) fn run(&mut self, block: &Block) {
        self.client.run(self.blocks.run(block), &self.state);
    }

    #[inline(always)]
    pub(super) fn branch(&mut self, from: Option<u64>, to: Option<u64>, kind: BranchFlags) {
        let mut flags = kind | BranchFlags::BRANCH;
        flags.set(BranchFlags::IN_TX, self.state.in_transaction);
        self.client.branch(Branch { from, to, flags }, &self.state);
    }

    #[inline(always)]
    fn branch_to(&mut self, block: &Block, target: BlockId) {
        self.branch(Some(block.last()), self.blocks.start(target), block.ending.flags());
    }

    #[cold]
    pub(super) fn lose(&mut self, cause: Cause, address: Option<u64>) {
        (self.flow, self.is_plain) = (Following::Lost, false);
        self.calls.clear();
        self.client.gap(Gap { cause, address }, &self.state);
    }

    #[cold]
    pub(super) fn mismatch(&mut self, block: &Block) {
        self.run(block);
        self.lose(Cause::Mismatch, Some(block.last()));
    }

    pub(super) fn begin(&mut self, address: u64) {
        self.arrive();
        self.go_far(address);
        self.branch(None, Some(address), BranchFlags::TRACE_BEGIN);
    }

    /// Stands before an instruction that may be in another space or mode.
    pub(super) fn go_far(&mut self, address: u64) {
        let space = self.client.space(address, &self.state);
        (self.state.space, self.space_until) = (space.id, space.until);
        self.context = self.blocks.context(space.id, self.state.bits);
        (self.at, self.flow) = (self.blocks.find(self.context, address), Following::Yes);
    }

    pub(super) fn read_block(&mut self, id: BlockId) -> Block {
        if self.blocks[id].ending == Ending::Unread {
            self.blocks.read(id, self.client);
        }
        self.blocks[id]
    }

    /// Runs the blocks that need no packet, and returns the one that stopped the walk, which has not run.
    /// There is none if the flow was lost, or has arrived at the goal's address.
    #[inline(always)]
    pub(super) fn walk(&mut self, goal: Goal) -> Option<Block> {
        let mut guard = LoopGuard::new(self.at);
        loop {
            let block = self.blocks[self.at];
            if let Goal::Address(address) = goal
                && self.stop_within(&block, address)
            {
                return None;
            }
            match block.ending {
                Ending::Jump | Ending::Call | Ending::Plain | Ending::PtWrite | Ending::MovToCr3 => {}
                Ending::Unread => {
                    self.blocks.read(self.at, self.client);
                    continue;
                }
                Ending::Missing | Ending::Invalid => {
                    let is_missing = block.ending == Ending::Missing;
                    self.lose(
                        if is_missing { Cause::MissingCode } else { Cause::BadInstruction },
                        Some(block.start),
                    );
                    return None;
                }
                _ => return Some(block),
            }
            if goal == Goal::Ending(block.ending)
                || matches!(goal, Goal::Exit(target) if self.exits(&block, target))
            {
                return Some(block);
            }
            self.run(&block);
            if matches!(block.ending, Ending::Jump | Ending::Call) {
                self.branch_to(&block, block.next[1]);
            }
            if block.ending == Ending::Call {
                self.calls.push_direct(block.next);
            }
            self.at = block.next[1];
            if guard.has_looped(self.at) {
                self.lose(Cause::EndlessLoop, self.blocks.start(self.at));
                return None;
            }
        }
    }

    fn stop_within(&mut self, block: &Block, address: u64) -> bool {
        if block.start != address {
            let Some(run) = self.blocks.run_before(block, address) else { return false };
            self.client.run(run, &self.state);
            self.at = self.blocks.find(self.context, address);
        }
        true
    }

    fn exits(&mut self, block: &Block, target: Option<u64>) -> bool {
        let next = self.blocks[block.next[1]].start;
        match (block.ending, target) {
            (Ending::Jump | Ending::Call, Some(target)) => next == target,
            (Ending::Jump | Ending::Call, None) => !self.client.is_traced(self.state.space, next),
            (ending, target) => ending == Ending::MovToCr3 && target.is_none_or(|target| target == next),
        }
    }

    pub(super) fn walk_to(&mut self, address: u64) {
        if let Some(block) = self.walk(Goal::Address(address)) {
            self.mismatch(&block);
        }
    }

    /// Whether [`walk_to`](Self::walk_to) would arrive.
    pub(super) fn leads_to(&mut self, address: u64) -> bool {
        let (mut at, mut guard) = (self.at, LoopGuard::new(self.at));
        loop {
            let block = self.read_block(at);
            if block.start == address || self.blocks.run_before(&block, address).is_some() {
                return true;
            }
            at = block.next[1];
            if !block.ending.is_direct() || guard.has_looped(at) {
                return false;
            }
        }
    }

    /// Follows a TNT. The first outcome is bit `count - 1`.
    #[inline(always)]
    pub(super) fn follow_outcomes(&mut self, bits: u64, mut count: u8) {
        let mut at = self.at;
        while count != 0 {
            let is_taken = bits >> (count - 1) & 1 != 0;
            let block = &self.blocks[at];
            if block.ending == Ending::Conditional {
                let (from, next) = (block.last(), block.next[usize::from(is_taken)]);
                self.client.run(self.blocks.run(block), &self.state);
                if is_taken {
                    self.branch(Some(from), self.blocks.start(next), BranchFlags::CONDITIONAL);
                }
                (at, count) = (next, count - 1);
                continue;
            }
            self.at = at;
            let Some(block) = self.walk(Goal::Branch) else { return };
            match block.ending {
                Ending::Conditional => {}
                Ending::Return if is_taken => {
                    self.run(&block);
                    let Some(caller) = self.calls.pop() else {
                        return self.lose(Cause::UnknownReturn, Some(block.last()));
                    };
                    self.at = self.in_this_context(caller, self.blocks[caller].start);
                    self.branch_to(&block, self.at);
                    count -= 1;
                }
                Ending::Return => return self.mismatch(&block),
                _ => match self.deferred_target() {
                    Some(target) => self.take_indirect(&block, target),
                    None => return self.mismatch(&block),
                },
            }
            at = self.at;
        }
        self.at = at;
    }

    /// The block at an address, which is probably `guess`.
    #[inline(always)]
    pub(super) fn in_this_context(&mut self, guess: BlockId, address: u64) -> BlockId {
        let block = &self.blocks[guess];
        if block.start == address && block.context == self.context {
            guess
        } else {
            self.blocks.find(self.context, address)
        }
    }

    /// Follows a TIP.
    #[inline(always)]
    pub(super) fn follow_to_target(&mut self, target: u64) {
        match self.walk(Goal::Branch) {
            Some(block) if block.ending != Ending::Conditional => return self.take_indirect(&block, target),
            Some(block) => self.mismatch(&block),
            None => {}
        }
        self.resume_at_tip(target);
    }

    #[inline(always)]
    fn take_indirect(&mut self, block: &Block, target: u64) {
        self.run(block);
        let mut guess = block.next[1];
        match block.ending {
            Ending::Far(_) => return self.take_far(block, target),
            Ending::IndirectCall => self.calls.push(block.next[0]),
            Ending::Return => guess = self.calls.pop().unwrap_or(guess),
            _ => {}
        }
        self.branch(Some(block.last()), Some(target), block.ending.flags());
        let next = self.in_this_context(guess, target);
        // Time may have moved `at` to another space since `block` was read. A guess is checked, so it can be stale.
        if matches!(self.blocks[self.at].ending, Ending::IndirectJump | Ending::IndirectCall | Ending::Return)
        {
            self.blocks[self.at].next[1] = next;
        }
        self.at = next;
    }

    #[inline(never)]
    fn take_far(&mut self, block: &Block, target: u64) {
        self.arrive();
        self.branch(Some(block.last()), Some(target), block.ending.flags());
        self.go_far(target);
    }

    /// Follows a TIP.PGD. A call or return that leaves is not remembered, since its partner is not traced.
    pub(super) fn follow_out(&mut self, target: Option<u64>) {
        let Some(block) = self.walk(Goal::Exit(target)) else { return };
        self.run(&block);
        let is_direct = matches!(block.ending, Ending::Jump | Ending::Call);
        let target = target.or(self.blocks.start(block.next[1]).filter(|_| is_direct));
        self.branch(Some(block.last()), target, block.ending.flags() | BranchFlags::TRACE_END);
    }
}
