//! What a decoder asks of its caller, and what it tells it.

use ferf_disasm::x86::Bits;

use crate::packet::{BadPacket, Packet};

/// A set of code that never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// Instructions are cached under this number, so other code needs another number.
    pub id: u64,
    /// The TSC from which the decoder must ask again; `u64::MAX` for never.
    pub until: u64,
}

/// The traced program.
pub trait Code {
    /// The space in which the code at `address` runs, with all that near branches reach from there.
    ///
    /// It is asked at each PSB, when tracing begins or resumes, after each far transfer, interrupt and change of
    /// CR3, and when the last answer expires.
    fn space(&mut self, address: u64, state: &State) -> Space;

    /// The bytes from an address on, as many as are at hand; none if the code is missing.
    fn bytes(&mut self, space: u64, address: u64) -> &[u8];

    /// Whether the address filters let this address be traced. Skylake does not say which jump left them.
    fn is_traced(&mut self, _space: u64, _address: u64) -> bool {
        true
    }
}

/// Takes what happened, in order. Calls are inlined, so what a sink ignores costs nothing.
pub trait Sink {
    /// Instructions ran. If the last was a taken branch, [`branch`](Self::branch) comes next, after any events.
    fn run(&mut self, run: Run<'_>, state: &State);

    /// A branch was taken, or tracing began or ended. The state's `space` is that of `from`, if there is one.
    fn branch(&mut self, branch: Branch, state: &State);

    /// A packet that is neither flow nor time took effect: PSB, PIP, VMCS, MODE, CBR, PTW, TraceStop, MNT, TRIG,
    /// or one for power, for an event or for a block. The address is given where the trace tells it.
    ///
    /// What a PSB+ restates is in the state of its PSB, and has no events.
    fn event(&mut self, packet: Packet, address: Option<u64>, state: &State);

    /// The flow was lost. Where it is found again, a branch has [`BranchFlags::TRACE_BEGIN`].
    fn gap(&mut self, gap: Gap, state: &State);

    /// While only the state's offset changes, fewer instructions than this may be told of by [`skip`](Self::skip) in
    /// place of [`run`](Self::run). Their jumps are then left out, but not their calls and returns.
    fn skippable(&self, _state: &State) -> u64 {
        0
    }

    /// Such instructions ran. `next` is where the flow stands, or follows the call or return that is told of next.
    fn skip(&mut self, _count: u64, _next: u64) {}

    /// Whether to stop early. It is asked at each PSB.
    fn is_done(&self) -> bool {
        false
    }
}

/// The CPU, as of the packet that proved an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// That packet's offset in the trace.
    pub offset: usize,
    /// The time-stamp counter, refined by MTC and CYC.
    pub tsc: Option<u64>,
    /// The sum of the piece's CYCs.
    pub cycles: u64,
    /// The last CBR, or zero.
    pub core_ratio: u8,
    /// The mode; 64 bits until the trace says otherwise.
    pub bits: Bits,
    /// CR3 less its five lowest bits. Only traces that include the kernel have it.
    pub cr3: Option<u64>,
    /// Whether a virtual machine's guest runs.
    pub guest: bool,
    /// The last VMCS.
    pub vmcs: Option<u64>,
    /// Whether a transaction is open, so that instructions may be undone.
    pub in_transaction: bool,
    /// The last answer of [`Code::space`].
    pub space: u64,
}

impl Default for State {
    fn default() -> Self {
        Self {
            offset: 0,
            tsc: None,
            cycles: 0,
            core_ratio: 0,
            bits: Bits::B64,
            cr3: None,
            guest: false,
            vmcs: None,
            in_transaction: false,
            space: 0,
        }
    }
}

/// One or more instructions that follow each other in memory. Only the last can be a branch.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// The first one's address.
    pub start: u64,
    /// How many there are.
    pub count: u32,
    /// The last one's address.
    pub last: u64,
    /// The last one's length.
    pub last_len: u8,
    /// Sliced only on demand, which spares most sinks a bounds check.
    pub(super) lengths: (&'a [u8], u32),
}

impl<'a> Run<'a> {
    /// The address and length of each.
    #[inline]
    pub fn instructions(self) -> impl Iterator<Item = (u64, u8)> + 'a {
        let (all, first) = self.lengths;
        let mut next = self.start;
        all[first as usize..][..self.count as usize].iter().map(move |&len| {
            let address = next;
            next = next.wrapping_add(len.into());
            (address, len)
        })
    }
}

bitflags::bitflags! {
    /// The kind of a branch, with the values of perf's `PERF_IP_FLAG_*`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct BranchFlags: u32 {
        /// Set on all.
        const BRANCH = 1;
        /// A call, or with other flags an entry to the kernel, a handler or a guest.
        const CALL = 1 << 1;
        /// A return of any kind.
        const RETURN = 1 << 2;
        /// A conditional jump.
        const CONDITIONAL = 1 << 3;
        /// A system call or the return from one.
        const SYSCALL = 1 << 4;
        /// No instruction made it: the one at `from` has not run.
        const ASYNC = 1 << 5;
        /// An interrupt or the return from one.
        const INTERRUPT = 1 << 6;
        /// A transaction was undone. The instruction at `from` has not run.
        const TX_ABORT = 1 << 7;
        /// Tracing began, or the flow was found again.
        const TRACE_BEGIN = 1 << 8;
        /// Tracing ended.
        const TRACE_END = 1 << 9;
        /// A transaction is open.
        const IN_TX = 1 << 10;
        /// A guest was entered.
        const VM_ENTRY = 1 << 11;
        /// A guest was left.
        const VM_EXIT = 1 << 12;
    }
}

/// A transfer of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// Unknown when tracing begins.
    pub from: Option<u64>,
    /// Often unknown when tracing ends.
    pub to: Option<u64>,
    /// Its kind.
    pub flags: BranchFlags,
}

/// A place from which the flow is unknown. Its offset is the state's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    /// Why.
    pub cause: Cause,
    /// Where the decoder stood.
    pub address: Option<u64>,
}

/// Why the flow was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// An OVF.
    #[error("the CPU dropped packets")]
    Overflow,
    /// The trace does not start with a PSB, as is usual for a snapshot. This many bytes were skipped.
    #[error("{0} bytes come before any PSB")]
    BeforePsb(usize),
    /// The rest up to the next PSB was skipped.
    #[error("{0}")]
    BadPacket(BadPacket),
    /// [`Code::bytes`] had none, or too few.
    #[error("no code at this address")]
    MissingCode,
    /// The code is not x86.
    #[error("not an instruction")]
    BadInstruction,
    /// The instruction cannot have made the packet.
    #[error("the trace does not match the code")]
    Mismatch,
    /// A packet came that cannot while tracing is on, or off.
    #[error("packet out of place")]
    OutOfPlace,
    /// A compressed return came after its call was lost.
    #[error("return from an unknown call")]
    UnknownReturn,
    /// Direct jumps lead round in a circle, and never to the next packet's instruction.
    #[error("endless loop")]
    EndlessLoop,
}
