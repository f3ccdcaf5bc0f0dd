//! The cache of basic blocks. Blocks link to their successors, so following a branch looks nothing up.

use std::ops::{Index, IndexMut};

use ferf_disasm::x86::{Bits, Classified, Far, Flow, Undecodable, classify};
use foldhash::HashMap;

use super::seam::{BranchFlags, Code, Run};

const LONGEST_INSTRUCTION: usize = 15;
/// Longer stretches are cut, which bounds the cost of entering one in the middle.
const MOST_INSTRUCTIONS: u16 = 256;
/// The cache is emptied at the first PSB after it holds this many blocks, about 100 MB.
const MOST_BLOCKS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockId(pub u32);

/// A space and a mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Context(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Conditional,
    Jump,
    Call,
    Return,
    IndirectJump,
    IndirectCall,
    PtWrite,
    MovToCr3,
    /// Not a branch: the block was full, or the next instruction cannot be read.
    Plain,
    /// Only the start is known so far.
    Unread,
    Missing,
    Invalid,
    Far(Far),
}

impl Ending {
    /// Whether the next block is known without a packet.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Jump | Self::Call | Self::Plain | Self::PtWrite | Self::MovToCr3)
    }

    #[inline]
    pub fn flags(self) -> BranchFlags {
        match self {
            Self::Conditional => BranchFlags::CONDITIONAL,
            Self::Call | Self::IndirectCall | Self::Far(Far::Call | Far::VmCall) => BranchFlags::CALL,
            Self::Return | Self::Far(Far::Return) => BranchFlags::RETURN,
            Self::Far(Far::SystemCall) => BranchFlags::CALL | BranchFlags::SYSCALL,
            Self::Far(Far::SystemReturn) => BranchFlags::RETURN | BranchFlags::SYSCALL,
            Self::Far(Far::Interrupt) => BranchFlags::CALL | BranchFlags::INTERRUPT,
            Self::Far(Far::InterruptReturn) => BranchFlags::RETURN | BranchFlags::INTERRUPT,
            Self::Far(Far::VmEntry) => BranchFlags::CALL | BranchFlags::VM_ENTRY,
            _ => BranchFlags::empty(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub struct Block {
    pub start: u64,
    /// The block that follows in memory, and the branch's target: for an indirect one, its last.
    pub next: [BlockId; 2],
    pub context: Context,
    /// Where its instructions' lengths start.
    lengths: u32,
    count: u16,
    /// The bytes before the last instruction.
    last_offset: u16,
    last_len: u8,
    pub ending: Ending,
}

impl Block {
    #[inline]
    pub fn last(&self) -> u64 {
        self.start.wrapping_add(self.last_offset.into())
    }
}

#[derive(Default)]
pub struct Blocks {
    blocks: Vec<Block>,
    lengths: Vec<u8>,
    by_address: HashMap<(Context, u64), BlockId>,
    contexts: Vec<(u64, Bits)>,
    by_space: HashMap<(u64, Bits), Context>,
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Blocks {
    #[inline]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }
}

impl Blocks {
    /// Whether it is time to start afresh.
    pub fn is_full(&self) -> bool {
        self.blocks.len() > MOST_BLOCKS
    }

    #[inline]
    pub fn context(&mut self, space: u64, bits: Bits) -> Context {
        *self.by_space.entry((space, bits)).or_insert_with(|| {
            self.contexts.push((space, bits));
            Context(self.contexts.len() as u32 - 1)
        })
    }

    /// The block that starts at an address. It may be unread.
    #[inline]
    pub fn find(&mut self, context: Context, start: u64) -> BlockId {
        self.by_address.get(&(context, start)).copied().unwrap_or_else(|| self.add(context, start))
    }

    #[cold]
    fn add(&mut self, context: Context, start: u64) -> BlockId {
        let id = BlockId(self.blocks.len() as u32);
        let (next, ending) = ([id; 2], Ending::Unread);
        self.blocks.push(Block {
            start,
            next,
            context,
            lengths: 0,
            count: 0,
            last_offset: 0,
            last_len: 0,
            ending,
        });
        self.by_address.insert((context, start), id);
        id
    }

    /// Always some. It cannot panic, so it costs nothing when a sink ignores it.
    #[inline]
    pub fn start(&self, id: BlockId) -> Option<u64> {
        self.blocks.get(id.0 as usize).map(|block| block.start)
    }

    #[inline]
    pub fn run(&self, block: &Block) -> Run<'_> {
        Run {
            start: block.start,
            count: block.count.into(),
            last: block.last(),
            last_len: block.last_len,
            lengths: (&self.lengths, block.lengths),
        }
    }

    /// The instructions before `address`, if one of the block's other than the first starts there.
    pub fn run_before(&self, block: &Block, address: u64) -> Option<Run<'_>> {
        if address.wrapping_sub(block.start) > block.last_offset.into() {
            return None;
        }
        let whole = self.run(block);
        let ends_there = |&(_, (at, len)): &(u32, (u64, u8))| at.wrapping_add(len.into()) == address;
        let (count, (last, last_len)) = (1..).zip(whole.instructions()).find(ends_there)?;
        Some(Run { count, last, last_len, ..whole })
    }

    /// Decodes an unread block.
    #[cold]
    pub fn read(&mut self, id: BlockId, code: &mut dyn Code) {
        let mut block = Block { lengths: self.lengths.len() as u32, ending: Ending::Plain, ..self[id] };
        let (space, bits) = self.contexts[block.context.0 as usize];
        let (mut address, mut flow) = (block.start, Flow::Plain);
        let mut bytes = code.bytes(space, address);
        while flow == Flow::Plain && block.count < MOST_INSTRUCTIONS {
            let mut instruction = classify(bytes, bits, address);
            if instruction.is_err() && bytes.len() < LONGEST_INSTRUCTION {
                instruction = classify_across(code, space, bits, address);
                bytes = &[];
            }
            match instruction {
                Ok(instruction) => (flow, block.last_len) = (instruction.flow, instruction.len),
                Err(_) if block.count != 0 => break,
                Err(why) => {
                    self[id].ending =
                        if why == Undecodable::Invalid { Ending::Invalid } else { Ending::Missing };
                    return;
                }
            }
            self.lengths.push(block.last_len);
            block.count += 1;
            block.last_offset = address.wrapping_sub(block.start) as u16;
            address = address.wrapping_add(block.last_len.into());
            bytes = bytes.get(block.last_len.into()..).unwrap_or_default();
        }
        let target;
        (block.ending, target) = ending_of(flow);
        let target = target.map_or(address, |target| linear(target, address, bits));
        block.next = [address, target].map(|start| self.find(block.context, start));
        self[id] = block;
    }
}

fn ending_of(flow: Flow) -> (Ending, Option<u64>) {
    match flow {
        Flow::Conditional(target) => (Ending::Conditional, Some(target)),
        Flow::Jump(target) => (Ending::Jump, Some(target)),
        Flow::Call(target) => (Ending::Call, Some(target)),
        Flow::Return => (Ending::Return, None),
        Flow::IndirectJump => (Ending::IndirectJump, None),
        Flow::IndirectCall => (Ending::IndirectCall, None),
        Flow::Far(kind) => (Ending::Far(kind), None),
        Flow::PtWrite => (Ending::PtWrite, None),
        Flow::MovToCr3 => (Ending::MovToCr3, None),
        Flow::Plain => (Ending::Plain, None),
    }
}

/// A 16-bit target lacks the segment's base, which the trace's addresses may include. The nearest that fits is taken.
fn linear(target: u64, following: u64, bits: Bits) -> u64 {
    if bits == Bits::B16 && target <= 0xffff && following > 0xffff {
        following.wrapping_add_signed((target.wrapping_sub(following) as i16).into())
    } else {
        target
    }
}

/// An instruction may straddle two images.
fn classify_across(
    code: &mut dyn Code,
    space: u64,
    bits: Bits,
    address: u64,
) -> Result<Classified, Undecodable> {
    let (mut joined, mut len) = ([0; LONGEST_INSTRUCTION], 0);
    while len < joined.len() {
        let bytes = code.bytes(space, address.wrapping_add(len as u64));
        let more = bytes.len().min(joined.len() - len);
        if more == 0 {
            break;
        }
        joined[len..len + more].copy_from_slice(&bytes[..more]);
        len += more;
    }
    classify(&joined[..len], bits, address)
}
