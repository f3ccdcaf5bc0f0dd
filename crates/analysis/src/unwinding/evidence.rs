//! What is known of one thread's stack beyond its samples' copies.

use std::collections::VecDeque;
use std::ops::Range;

use ferf_abi::live::Observation;
use ferf_unwind::{End, Frame, Memory, Registers, Stack, Unwinder};

use super::history::History;
use super::trial::{Code, Precedents, Trial};
use crate::{GAP, SampleContext, Task};

/// For how many nanoseconds after a sample observations still bear on it.
pub(super) const HINDSIGHT: u64 = 250_000_000;
/// How many observations before a sample bear on it.
const PAST: u64 = 256;
/// How far out of order samples may come, in nanoseconds.
const DISORDER: u64 = 20_000_000;
/// The most return slots of a copy that are compared with observations.
const MAX_OVERLAP: usize = 32;
const ADVICE_INTERVAL: u64 = 10_000_000;
/// A frame this large is not read, but for what lies near its ends.
pub(super) const HUGE_FRAME: u64 = 16 << 10;
const FRAME_EDGE: u64 = 512;

/// A walk that its sample's copy cut short.
pub(super) struct Cut {
    pub pid: i32,
    pub tid: i32,
    pub time: u64,
    /// The registers of the last frame.
    pub registers: Box<Registers>,
    pub shape: Shape,
}

/// What the continuation of a walk depends on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Shape {
    pub last: Frame,
    /// The address that the copy lacks.
    pub missing: u64,
    /// The return slots in the outer half of the copy, and their contents, outermost first.
    pub overlap: Vec<(u64, u64)>,
}

impl Cut {
    pub fn new(
        context: &SampleContext<'_, '_>,
        frames: &[Frame],
        registers: Box<Registers>,
        missing: u64,
    ) -> Option<Self> {
        let (sample, room) = (context.sample, u64::from(context.event.attr.sample_stack_user));
        let (start, last, copy) = (frames.first()?.sp, *frames.last()?, sample.user_stack);
        let stack = Stack { start, bytes: copy.bytes, big_endian: cfg!(target_endian = "big") };
        let slots = frames.iter().rev().map(|frame| frame.return_slot).take(MAX_OVERLAP);
        let outer = slots.take_while(|slot| slot.saturating_sub(start) >= room / 2);
        let overlap =
            outer.map_while(|slot| Some((slot, stack.read(slot, registers.word_size()).ok()?))).collect();
        let shape = Shape { last, missing, overlap };
        Some(Self { pid: sample.pid, tid: sample.tid, time: sample.time, registers, shape })
    }
}

#[derive(Default)]
pub(super) struct Evidence {
    history: History,
    /// The time and the stack pointer of each recent sample, in order.
    samples: VecDeque<(u64, u64)>,
    precedents: Precedents,
    /// The last continuation, with the shape and the observations that it is for. Neighbours often share it.
    verdict: (Option<(Shape, [u64; 2])>, Vec<u64>),
    holes: Vec<Range<u64>>,
    /// Whether a walk has needed what was in a hole, so that the frames' sizes cannot be relied on.
    has_fallen_in: bool,
    advised: u64,
    newest: u64,
}

impl Evidence {
    pub fn observe(&mut self, observation: Observation) {
        if observation.is_first && !self.history.numbers().is_empty() {
            *self = Self::default();
        }
        self.newest = self.newest.max(observation.time.end);
        self.history.add(observation);
    }

    pub fn note_sample(&mut self, time: u64, sp: u64) {
        let later = self.samples.iter().rev().take_while(|&&(other, _)| other > time).count();
        self.samples.insert(self.samples.len() - later, (time, sp));
    }

    /// Drops what no sample from `time` on needs, and returns for how long nothing has been added by then.
    pub fn retire(&mut self, time: u64) -> u64 {
        let oldest = time.saturating_sub(DISORDER);
        self.history.forget_before(self.history.first_ending_after(oldest).saturating_sub(PAST));
        let first = self.history.at(self.history.numbers().start).map_or(oldest, |first| first.time().start);
        while self.samples.pop_front_if(|(time, _)| *time < first.min(oldest)).is_some() {}
        time.saturating_sub(self.newest)
    }

    /// What the observer may skip, if it is time to tell it again.
    pub fn advise<'t>(
        &mut self,
        cut: &Cut,
        unwinder: &mut Unwinder,
        task: impl FnOnce() -> Task<'t>,
    ) -> Option<Vec<Range<u64>>> {
        self.newest = self.newest.max(cut.time);
        if cut.time.abs_diff(self.advised) < ADVICE_INTERVAL {
            return None;
        }
        self.advised = cut.time;
        if let Some(snapshot) = self.history.at(self.history.first_starting_after(cut.time)) {
            let (links, end) = Code { unwinder, task: &task(), cut }.walk(&snapshot);
            match end {
                End::StackCut { address } if self.holes.iter().any(|hole| hole.contains(&address)) => {
                    (self.holes, self.has_fallen_in) = (Vec::new(), true);
                }
                End::Root if !self.has_fallen_in => {
                    let tops = links.iter().map(|link| link.frame.sp).chain([u64::MAX]);
                    let frames = [cut.shape.last.sp].into_iter().chain(tops.clone()).zip(tops);
                    let huge = frames.filter(|(sp, top)| top.saturating_sub(*sp) >= HUGE_FRAME);
                    self.holes = huge.map(|(sp, top)| sp + FRAME_EDGE..top - FRAME_EDGE).collect();
                }
                _ => {}
            }
        }
        Some(self.holes.clone())
    }

    /// The rest of a cut chain, as it is stored.
    pub fn outer_frames(&mut self, cut: &Cut, unwinder: &mut Unwinder, task: &Task<'_>) -> &[u64] {
        let history = &self.history;
        let before =
            history.first_ending_after(cut.time).checked_sub(1).and_then(|number| history.at(number));
        let Some((before, after)) = before.zip(history.at(history.first_starting_after(cut.time))) else {
            return &[GAP];
        };
        let numbers = [before.number, after.number];
        let (known, frames) = &mut self.verdict;
        if known.as_ref().is_some_and(|(shape, known)| *known == numbers && *shape == cut.shape) {
            return frames;
        }
        *known = Some((cut.shape.clone(), numbers));
        let start = before.number.saturating_sub(PAST - 1).max(history.numbers().start);
        let end = history.first_starting_after(cut.time.saturating_add(HINDSIGHT)).max(after.number + 1);
        let position = |time| self.samples.partition_point(|&(other, _)| other < time);
        let position_of = |number| history.at(number).map_or(0, |snapshot| position(snapshot.time().start));
        // The samples between the two observations, and one more on each side.
        let between = position(before.time().start).saturating_sub(1)..position(after.time().end) + 1;
        let neighbours = self.samples.range(between.start..between.end.min(self.samples.len()));
        Trial {
            code: Code { unwinder, task, cut },
            history,
            precedents: &mut self.precedents,
            before,
            after,
            window: start..end,
            samples_in_window: position_of(end - 1).saturating_sub(position_of(start)) as u64,
            samples_between: neighbours.len() as u64,
            highest_sp: neighbours.map(|&(_, sp)| sp).max().unwrap_or(0),
        }
        .decide(frames);
        frames
    }
}
