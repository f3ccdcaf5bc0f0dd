//! Turns one worker's addresses and stacks into numbered frames.

use ferf_abi::{CpuMode, Description};

use crate::frame_table::{FrameTable, Frames};
use crate::stack::StackWalker;
use crate::timeline::Epoch;
use crate::{Frame, FrameId, Options, SampleContext, Summary, Task};

const CACHE_BITS: u32 = 14;
const MAX_PASSING_FRAMES: usize = 100_000;

/// One level of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackEntry {
    /// The address in the sampled process.
    pub address: u64,
    /// What is there.
    pub frame: FrameId,
}

/// An address and its epoch, with the epoch's top bit for return addresses. No epoch is zero.
type CacheKey = (u64, Epoch);

struct Addresses {
    table: FrameTable,
    /// Recent code addresses, so that most need neither a mapping nor the table.
    cache: Box<[(u64, Epoch, FrameId)]>,
}

impl Addresses {
    #[inline(always)]
    fn resolve(&mut self, task: &Task<'_>, mode: CpuMode, address: u64, is_return: bool) -> FrameId {
        let key: Option<CacheKey> =
            task.epoch(mode).map(|epoch| (address, epoch ^ Epoch::from(is_return) << 31));
        let slot = key.map_or(0, |(address, epoch)| {
            (address ^ u64::from(epoch) << 20).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)
        });
        let (cached_address, cached_epoch, frame) = self.cache[slot as usize];
        if key == Some((cached_address, cached_epoch)) {
            return frame;
        }
        let (frame, is_code) = self.look_up(task, mode, address, is_return);
        if let Some((address, epoch)) = key.filter(|_| is_code) {
            self.cache[slot as usize] = (address, epoch, frame);
        }
        frame
    }

    #[inline(never)]
    fn look_up(&mut self, task: &Task<'_>, mode: CpuMode, address: u64, is_return: bool) -> (FrameId, bool) {
        let mut segment = task.find(mode, address);
        if is_return && segment.is_some_and(|segment| segment.is_generated) {
            // Generated functions lie back to back, and a call may end one.
            let calling = task.find(mode, address.wrapping_sub(1));
            segment = calling.filter(|calling| calling.object.call_frame_info().is_some()).or(segment);
        }
        let offset = address.wrapping_add(segment.map_or(0, |segment| segment.bias));
        let frame =
            self.table.intern(segment.map(|segment| &segment.object), offset, mode, is_return, address);
        (frame, segment.is_some_and(|segment| segment.is_code && !segment.is_generated))
    }
}

/// Resolves addresses for one worker. Its frame numbers mean nothing to another.
pub struct Resolver {
    frames: Addresses,
    walker: StackWalker,
    max_stack: usize,
    generation: u32,
}

impl Resolver {
    pub(crate) fn new(description: &Description, options: &Options) -> Self {
        Self {
            frames: Addresses {
                table: FrameTable::default(),
                cache: vec![(0, 0, 0); 1 << CACHE_BITS].into(),
            },
            walker: StackWalker::new(description),
            max_stack: options.max_stack.unwrap_or(usize::MAX),
            generation: 0,
        }
    }

    /// A frame that this resolver has numbered.
    #[inline]
    pub fn frame(&self, id: FrameId) -> Frame<'_> {
        self.frames.table.frames.get(id)
    }

    /// Changes whenever the numbers of frames start afresh, which happens only between records.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Forgets the frames if there are many, for users that need each only briefly.
    pub(crate) fn bound_memory(&mut self) {
        if self.frames.table.frames.len() > MAX_PASSING_FRAMES {
            self.frames.table.clear();
            self.frames.cache.fill((0, 0, 0));
            self.generation += 1;
        }
    }

    /// The frame of the sampled instruction.
    #[inline]
    pub fn instruction(&mut self, context: &SampleContext<'_, '_>) -> FrameId {
        self.frames.resolve(context.task, context.sample.cpu_mode(), context.sample.ip, false)
    }

    /// The frame of an address that may be the user's or the kernel's, such as one end of a branch.
    pub fn address(&mut self, task: &Task<'_>, address: u64) -> FrameId {
        let is_mapped = |mode: &CpuMode| task.find(*mode, address).is_some();
        let mode = [CpuMode::User, CpuMode::Kernel].into_iter().find(is_mapped).unwrap_or_default();
        self.frames.resolve(task, mode, address, false)
    }

    /// The frame of a branch sample's target.
    #[inline]
    pub fn target(&mut self, context: &SampleContext<'_, '_>) -> FrameId {
        match context.traced {
            Some(traced) => self.frames.resolve(context.task, traced.target_mode, context.sample.addr, false),
            None => self.address(context.task, context.sample.addr),
        }
    }

    /// Visits the sample's stack, innermost first, unwinding it if it was recorded as a copy.
    #[inline]
    pub fn stack(&mut self, context: &SampleContext<'_, '_>, mut visit: impl FnMut(StackEntry)) {
        let mut room = self.max_stack;
        self.walker.walk(context, |mode, address, is_return| {
            if room > 0 {
                room -= 1;
                visit(StackEntry {
                    address,
                    frame: self.frames.resolve(context.task, mode, address, is_return),
                });
            }
        });
    }

    pub(crate) fn finish(self, summary: &mut Summary) -> Frames {
        summary.absorb(&self.walker.summary);
        self.frames.table.frames
    }
}
