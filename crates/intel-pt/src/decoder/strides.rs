//! The quick way through TNTs and TIPs, for sinks that only count what lies between calls and returns.
//!
//! It remembers where a TNT's outcomes lead from a block, and leaves whatever is unusual to `walk`.

use std::mem;

use super::Pass;
use super::blocks::{BlockId, Blocks, Ending};
use super::seam::{BranchFlags, Code, Sink};

/// This bounds a loop of direct jumps, and keeps the count of instructions within 16 bits.
const MOST_BLOCKS: usize = 32;
const SLOTS: usize = 1 << 12;
/// Outcomes are the bits below a 1, so this is none. A stride from none leads towards a TIP.
const NO_OUTCOMES: u8 = 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stop {
    /// Before the block, after a conditional jump.
    Before,
    /// These are after the block, whose ending they name.
    Call,
    Return,
    IndirectJump,
    IndirectCall,
    /// No progress can be made.
    #[default]
    Stuck,
}

/// A walk in which every branch but the last is a direct or conditional jump.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Stride {
    /// The first block, and the outcomes that were given.
    key: u64,
    block: BlockId,
    instructions: u16,
    /// The outcomes that are left.
    left: u8,
    stop: Stop,
}

/// The latest strides. They hold for as long as their blocks' ids do.
pub struct Strides(Box<[Stride; SLOTS]>);

impl Default for Strides {
    fn default() -> Self {
        Self(Box::new([Stride::default(); _]))
    }
}

impl Strides {
    #[inline(always)]
    fn find(&mut self, blocks: &Blocks, from: BlockId, outcomes: u8) -> &Stride {
        let key = u64::from(from.0) << 8 | u64::from(outcomes);
        let slot = &mut self.0[(from.0 ^ (u32::from(outcomes) * 0x9e3)) as usize % SLOTS];
        if slot.key != key {
            slot.measure(blocks, from, outcomes, key);
        }
        slot
    }
}

impl Stride {
    #[cold]
    fn measure(&mut self, blocks: &Blocks, mut at: BlockId, mut left: u8, key: u64) {
        *self = Self { key, ..Self::default() };
        let (is_for_tip, mut instructions) = (left == NO_OUTCOMES, 0);
        for _ in 0..MOST_BLOCKS {
            let block = &blocks[at];
            instructions += blocks.run(block).count as u16;
            let stop = match block.ending {
                Ending::Jump | Ending::Plain => {
                    at = block.next[1];
                    continue;
                }
                Ending::Conditional if !is_for_tip => {
                    at = block.next[usize::from(take(&mut left))];
                    Stop::Before
                }
                Ending::Call => match next_stop(blocks, at) {
                    Some(Ending::Unread) => return self.key = 0,
                    Some(_) => Stop::Call,
                    None => return,
                },
                Ending::Return if is_for_tip || take(&mut left) => Stop::Return,
                Ending::IndirectJump if is_for_tip => Stop::IndirectJump,
                Ending::IndirectCall if is_for_tip => Stop::IndirectCall,
                // It may be longer once that has been read.
                Ending::Unread => return self.key = 0,
                _ => return,
            };
            *self = Self { key, block: at, instructions, left, stop };
            if stop != Stop::Before || left == NO_OUTCOMES {
                return;
            }
        }
    }
}

/// Removes the first outcome.
fn take(outcomes: &mut u8) -> bool {
    let first = 1 << (outcomes.ilog2() - 1);
    let is_taken = *outcomes & first != 0;
    *outcomes = *outcomes & (first - 1) | first;
    is_taken
}

/// What ends the direct branches from a block on, unless they may be an endless loop.
fn next_stop(blocks: &Blocks, at: BlockId) -> Option<Ending> {
    let path = std::iter::successors(Some(&blocks[at]), |block| Some(&blocks[block.next[1]]));
    path.take(MOST_BLOCKS).map(|block| block.ending).find(|ending| !ending.is_direct())
}

/// The flow, while the sink has yet to be told of some of it.
struct Hurry {
    at: BlockId,
    skipped: u64,
    room: u64,
}

impl<C: Code + Sink> Pass<'_, C> {
    /// Follows short TNTs and TIPs, for as long as the sink lets instructions be skipped.
    #[inline(never)]
    pub(super) fn hurry(&mut self, room: u64) {
        let (bytes, mut hurry) = (self.bytes, Hurry { at: self.at, skipped: 0, room });
        while let Some(&header) = bytes.get(self.position) {
            self.state.offset = self.position;
            if let Some(mut outcomes) = self.short_tnt(header) {
                while outcomes != NO_OUTCOMES {
                    let Some(left) = self.stride(&mut hurry, outcomes) else {
                        self.slow_down(&hurry);
                        return self.follow_outcomes(outcomes.into(), outcomes.ilog2() as u8);
                    };
                    outcomes = left;
                }
            } else if let Some(target) = self.tip(header) {
                if !self.stride_to(&mut hurry, target) {
                    self.slow_down(&hurry);
                    return self.follow_to_target(target);
                }
            } else {
                break;
            }
        }
        self.slow_down(&hurry);
    }

    #[inline(always)]
    fn slow_down(&mut self, hurry: &Hurry) {
        self.at = hurry.at;
        if hurry.skipped != 0 {
            self.client.skip(hurry.skipped, self.blocks[hurry.at].start);
        }
    }

    /// The next stride, if the sink has room for it.
    #[inline(always)]
    fn next_stride(&mut self, hurry: &Hurry, outcomes: u8) -> Option<Stride> {
        let stride = self.strides.find(&self.blocks, hurry.at, outcomes);
        (u64::from(stride.instructions) < hurry.room).then_some(*stride)
    }

    /// Takes one stride through a TNT, and returns the outcomes that are left.
    #[inline(always)]
    fn stride(&mut self, hurry: &mut Hurry, outcomes: u8) -> Option<u8> {
        let stride = self.next_stride(hurry, outcomes)?;
        if stride.stop == Stop::Before {
            hurry.pass(stride, stride.block);
        } else if stride.stop == Stop::Call {
            self.call(hurry, stride);
        } else if stride.stop == Stop::Return {
            let caller = self.calls.pop()?;
            let target = self.blocks[caller].start;
            hurry.pass(stride, self.in_this_context(caller, target));
            self.tell(hurry, stride, target, BranchFlags::RETURN);
        } else {
            return None;
        }
        Some(stride.left)
    }

    /// Whether strides lead all the way through a TIP's branch.
    #[inline(always)]
    fn stride_to(&mut self, hurry: &mut Hurry, target: u64) -> bool {
        while let Some(stride) = self.next_stride(hurry, NO_OUTCOMES) {
            let [following, mut guess] = self.blocks[stride.block].next;
            let kind = match stride.stop {
                Stop::Call => {
                    self.call(hurry, stride);
                    continue;
                }
                Stop::Before | Stop::Stuck => break,
                Stop::IndirectJump => BranchFlags::empty(),
                Stop::IndirectCall => {
                    self.calls.push(following);
                    BranchFlags::CALL
                }
                Stop::Return => {
                    guess = self.calls.pop().unwrap_or(guess);
                    BranchFlags::RETURN
                }
            };
            hurry.pass(stride, self.in_this_context(guess, target));
            self.blocks[stride.block].next[1] = hurry.at;
            if stride.stop != Stop::IndirectJump {
                self.tell(hurry, stride, target, kind);
            }
            return true;
        }
        false
    }

    #[inline(always)]
    fn call(&mut self, hurry: &mut Hurry, stride: Stride) {
        let next = self.blocks[stride.block].next;
        self.calls.push_direct(next);
        hurry.pass(stride, next[1]);
        self.tell(hurry, stride, self.blocks[next[1]].start, BranchFlags::CALL);
    }

    #[inline(always)]
    fn tell(&mut self, hurry: &mut Hurry, stride: Stride, target: u64, kind: BranchFlags) {
        let run = self.blocks.run(&self.blocks[stride.block]);
        self.client.skip(mem::take(&mut hurry.skipped), run.last.wrapping_add(run.last_len.into()));
        self.branch(Some(run.last), Some(target), kind);
    }
}

impl Hurry {
    #[inline(always)]
    fn pass(&mut self, stride: Stride, to: BlockId) {
        let count = u64::from(stride.instructions);
        *self = Self { at: to, skipped: self.skipped + count, room: self.room - count };
    }
}
