//! Turns packets and code into instructions, branches, events and times.
//!
//! Packets drive it: each one moves the flow as far as it proves, and no further. `packets` decides what a packet
//! means, `walk` follows the code through the cache in `blocks`, `strides` is its short cut from call to call, and `psb`
//! handles the points of synchronisation.

mod blocks;
mod clock;
mod packets;
mod psb;
mod seam;
mod strides;
mod walk;

use std::ops::Range;

use blocks::{BlockId, Blocks, Context};
use clock::Clock;
pub use psb::pieces;
pub use seam::{Branch, BranchFlags, Cause, Code, Gap, Run, Sink, Space, State};
use strides::Strides;
use walk::Calls;

use crate::errata::Errata;
use crate::packet::{Packet, Parser};

/// What a trace does not say of the CPU that made it. A ratio of zero is unknown, and its packets leave time alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// The CPU's faults.
    pub errata: Errata,
    /// An MTC came every 2 to this power ticks of the crystal clock.
    pub mtc_period: u8,
    /// The TSC's rate over the crystal clock's, as numerator and denominator.
    pub tsc_per_ctc: (u32, u32),
    /// The TSC's rate over the bus's: the highest ratio without turbo.
    pub nominal_ratio: u8,
    /// A TSC from about the time of the trace, which supplies the top byte.
    pub reference_tsc: u64,
}

/// Decodes traces, and keeps the code that it has read. Give each thread its own.
#[derive(Default)]
pub struct Decoder {
    blocks: Blocks,
    strides: Strides,
}

impl Decoder {
    /// Decodes the whole of a trace, `0..trace.len()`, or one of its [`pieces`], and returns the last state.
    ///
    /// The items of the pieces, joined, are those of the whole, except that `cycles` restarts with each piece.
    /// A piece reads on into the PSB+ that starts the next, and ends with that PSB's event.
    pub fn decode(
        &mut self,
        config: &Config,
        trace: &[u8],
        piece: Range<usize>,
        client: &mut (impl Code + Sink),
    ) -> State {
        let mut pass = Pass {
            config: *config,
            blocks: std::mem::take(&mut self.blocks),
            strides: &mut self.strides,
            client,
            bytes: &[],
            position: 0,
            parser: Parser::default(),
            last_ip: 0,
            state: State::default(),
            clock: Clock::default(),
            flow: Following::Off,
            at: BlockId::default(),
            context: Context::default(),
            space_until: u64::MAX,
            calls: Calls::default(),
            is_plain: false,
            is_mode_known: false,
            defers_tips: false,
            next_fup: Fup::Interrupt,
            interrupted: None,
            held: Vec::new(),
            on_arrival: Vec::new(),
        };
        pass.decode(trace, piece);
        self.blocks = pass.blocks;
        pass.state
    }
}

/// Whether the decoder knows where the CPU is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Following {
    Yes,
    /// Tracing is off.
    Off,
    /// Tracing is on, and any address will tell.
    Lost,
    /// Tracing may be on or off.
    Overflowed,
}

/// What the next FUP is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fup {
    Interrupt,
    Abort,
    /// It places a MODE, and comes only while branches are traced.
    Mode,
    /// It places the held events.
    Event,
    PtWrite,
}

/// One call of [`Decoder::decode`].
struct Pass<'a, C> {
    config: Config,
    blocks: Blocks,
    strides: &'a mut Strides,
    client: &'a mut C,
    /// The trace as far as the next PSB, which no packet can overlap.
    bytes: &'a [u8],
    position: usize,
    parser: Parser,
    last_ip: u64,
    state: State,
    clock: Clock,
    flow: Following,
    /// The block that runs next, while the flow is followed.
    at: BlockId,
    context: Context,
    space_until: u64,
    calls: Calls,
    /// The flow is followed and nothing is pending, so TNT and TIP need no checks.
    is_plain: bool,
    is_mode_known: bool,
    /// A TIP has come after the TNT of a later branch.
    defers_tips: bool,
    next_fup: Fup,
    /// The source of an asynchronous branch whose target has yet to come, and whether it is an abort.
    interrupted: Option<(u64, bool)>,
    /// Events that a FUP may place.
    held: Vec<Packet>,
    /// The PIP and MODE.Exec that hold from the next branch's target on.
    on_arrival: Vec<Packet>,
}
