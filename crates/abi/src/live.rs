//! What passes between the observer of running threads' stacks and the code that continues cut walks.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender};

/// After this many nanoseconds without an observation, a thread's next is a first one again.
pub const FORGET_AFTER: u64 = 3_000_000_000;

/// One reading of the outer part of a running thread's stack.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// The thread.
    pub tid: i32,
    /// Whether earlier observations of this id no longer count. Memory then starts as all zeros.
    pub is_first: bool,
    /// When the reading began and ended, by the samples' clock.
    pub time: Range<u64>,
    /// The addresses that were read, in rising order.
    pub spans: Vec<Range<u64>>,
    /// The address and the new content of each aligned eight bytes that changed since they were last read.
    pub changes: Vec<(u64, u64)>,
}

/// Says that a thread's samples are being cut short, so that it is worth observing.
#[derive(Clone, Debug)]
pub struct Advice {
    /// The thread.
    pub tid: i32,
    /// Addresses that no walk needs, in rising order: the inside of huge frames, and what is past the root.
    pub holes: Vec<Range<u64>>,
}

/// Says how much of a thread's stack copies is worth moving.
#[derive(Clone, Copy, Debug)]
pub struct StackEnd {
    /// The thread.
    pub tid: i32,
    /// An address past its outermost frame; `None` withdraws an earlier one.
    pub address: Option<u64>,
}

/// A connection to an observer.
pub struct LiveStacks {
    /// Each thread's are in order, and none is left out.
    pub observations: Receiver<Observation>,
    /// Without it, the observer soon loses interest in a thread.
    pub advice: Sender<Advice>,
    /// Without these, copies are delivered whole.
    pub ends: Sender<StackEnd>,
    /// Reads the samples' clock.
    pub now: Box<dyn Fn() -> u64 + Send>,
}
