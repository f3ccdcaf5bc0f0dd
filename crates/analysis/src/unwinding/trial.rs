//! Decides which frames beyond a sample's copy the observations bear out. `docs/stacks.md` has the rules.

use std::ops::Range;

use ferf_unwind::{End, Fit, Frame, Memory, Twin, Unwinder};
use foldhash::{HashMap, HashSet};

use super::evidence::{Cut, HUGE_FRAME};
use super::history::{History, Snapshot};
use crate::stack::locator;
use crate::{GAP, Task};

/// With fewer observations than this, callers that take turns could go unseen.
const MIN_OBSERVATIONS: u64 = 12;
/// The same is true with more samples than this for each observation, or between the nearest two.
const MAX_SAMPLES_PER_OBSERVATION: u64 = 24;
const MAX_SAMPLES_BETWEEN: u64 = 256;
/// A call that most observations saw, and at least this many, may be absent from a few around the sample.
const MIN_FOR_ABSENCE: u64 = 32;
const MAX_ABSENCE: u64 = 6;
const MAX_PRECEDENTS: usize = 1 << 16;

/// A frame, and how its call fits the frame inside it.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub frame: Frame,
    fit: Fit,
}

/// What earlier trials of the same thread have found.
#[derive(Default)]
pub(super) struct Precedents {
    /// Callers have taken turns in these return slots, each seen from a walk that was cut at this stack pointer.
    contested: HashSet<(u64, u64)>,
    /// Return slots near the root that have changed, and whether all their values were in one function.
    restless: HashMap<u64, bool>,
    /// The last walk that reached the root.
    trunk: Vec<Link>,
}

/// The sampled process's code.
pub(super) struct Code<'a, 't> {
    pub unwinder: &'a mut Unwinder,
    pub task: &'a Task<'t>,
    pub cut: &'a Cut,
}

impl Code<'_, '_> {
    /// Continues the cut walk through one observation, up to the first call that cannot have been made.
    pub fn walk(&mut self, snapshot: &Snapshot<'_>) -> (Vec<Link>, End) {
        let (mut links, mut registers) = (Vec::new(), (*self.cut.registers).clone());
        let visit = |&frame: &Frame| links.push(Link { frame, fit: Fit::Impossible });
        let end = self.unwinder.unwind(&mut registers, snapshot, locator(self.task), visit);
        let (mut pair, mut fit) = ([self.cut.shape.last.address, 0], Fit::Impossible);
        for (index, link) in links.iter_mut().enumerate() {
            // Recursion asks the same question many times over.
            if pair != [link.frame.address, pair[0]] {
                pair = [link.frame.address, pair[0]];
                fit = self.fit(pair);
            }
            link.fit = fit;
            if fit == Fit::Impossible {
                links.truncate(index);
                return (links, End::BadRule);
            }
        }
        (links, end)
    }

    fn fit(&mut self, call_and_callee: [u64; 2]) -> Fit {
        self.unwinder.fit(&self.cut.registers, call_and_callee, locator(self.task))
    }

    /// Calls through pointers are so common that they count only for the huge frame's own caller.
    fn has_twin(&mut self, call_and_callee: [u64; 2], is_callee_huge: bool) -> bool {
        let twin = self.unwinder.twin(call_and_callee, locator(self.task));
        twin.is_some_and(|twin| is_callee_huge || twin == Twin::ByName)
    }

    fn function_start(&self, address: u64) -> Option<u64> {
        address.checked_sub(locator(self.task)(address)?.offset_in_function()?)
    }
}

/// Observations, as ranges of their numbers, newest first.
struct Witnesses(Vec<Range<u64>>);

impl Witnesses {
    fn any_in(&self, numbers: &Range<u64>) -> bool {
        let older = self.0.partition_point(|range| range.start >= numbers.end);
        self.0.get(older).is_some_and(|range| range.end > numbers.start)
    }

    fn count(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Keeps those in `runs`, which are also newest first.
    fn keep(&mut self, runs: impl Iterator<Item = Range<u64>>) {
        let mut kept = Vec::new();
        for run in runs {
            let older = self.0[self.0.partition_point(|range| range.start >= run.end)..].iter();
            let overlapping = older.take_while(|range| range.end > run.start);
            kept.extend(overlapping.map(|range| range.start.max(run.start)..range.end.min(run.end)));
        }
        self.0 = kept;
    }
}

/// The evidence on one sample.
pub(super) struct Trial<'a, 't> {
    pub code: Code<'a, 't>,
    pub history: &'a History,
    pub precedents: &'a mut Precedents,
    /// The nearest observations that lie wholly on either side of the sample.
    pub before: Snapshot<'a>,
    pub after: Snapshot<'a>,
    pub window: Range<u64>,
    pub samples_in_window: u64,
    pub samples_between: u64,
    /// The thread has returned this far between the two observations, or just outside them.
    pub highest_sp: u64,
}

impl<'a> Trial<'a, '_> {
    /// Replaces `frames` with the rest of the chain, as it is stored.
    pub fn decide(mut self, frames: &mut Vec<u64>) {
        frames.clear();
        let observations = self.window.end - self.window.start;
        if observations < MIN_OBSERVATIONS.max(self.samples_in_window / MAX_SAMPLES_PER_OBSERVATION)
            || self.samples_between > MAX_SAMPLES_BETWEEN
        {
            return frames.push(GAP);
        }
        let (links, end) = self.best_walk();
        let accepted = self.accept(&links);
        frames.extend(links[..accepted].iter().map(|link| link.frame.address.wrapping_add(1)));
        let is_whole = end == End::Root && accepted == links.len();
        let last = links[..accepted].last().map_or(self.code.cut.shape.last, |link| link.frame);
        let doubted = links.get(accepted).map_or(0, |link| link.frame.return_slot);
        if end == End::Root && !links.is_empty() {
            self.precedents.trunk = links;
        }
        if !is_whole {
            frames.push(GAP);
            frames.extend(self.trunk(last.sp.max(doubted)).iter().rev());
        }
    }

    /// A walk through the nearest observation in which every call fits.
    fn best_walk(&mut self) -> (Vec<Link>, End) {
        let first = self.code.walk(&self.after);
        let is_sound = |(links, end): &(Vec<Link>, End)| {
            *end == End::Root && links.iter().all(|link| link.fit > Fit::Foreign)
        };
        if is_sound(&first) {
            return first;
        }
        let pair = |step| [self.after.number + step, self.before.number.wrapping_sub(step)];
        let others = (0..=MAX_ABSENCE).flat_map(pair).skip(1).filter_map(|number| self.history.at(number));
        others.map(|snapshot| self.code.walk(&snapshot)).find(is_sound).unwrap_or(first)
    }

    /// A slot's values in the window, newest first.
    fn runs(&self, slot: u64) -> impl Iterator<Item = (Range<u64>, u64)> + use<'a> {
        let Range { start, end } = self.window;
        let runs = self.history.runs(slot, self.code.cut.registers.word_size());
        runs.skip_while(move |(run, _)| run.start >= end).take_while(move |(run, _)| run.end > start)
    }

    /// The observations that match as much of the sample's own copy as the nearest two do, and how many
    /// slots that is.
    fn witnesses(&self) -> (Witnesses, usize) {
        let (cut, mut witnesses) = (self.code.cut, Witnesses(vec![self.window.clone()]));
        let size = cut.registers.word_size();
        let matches = |&&(slot, value): &&(u64, u64)| {
            self.before.read(slot, size) == Ok(value) && self.after.read(slot, size) == Ok(value)
        };
        let matched = cut.shape.overlap.iter().take_while(matches).count();
        for &(slot, value) in &cut.shape.overlap[..matched] {
            witnesses.keep(self.runs(slot).filter(|run| run.1 == value).map(|run| run.0));
        }
        (witnesses, matched)
    }

    /// How many of the links hold, from the innermost.
    fn accept(&mut self, links: &[Link]) -> usize {
        let shape = &self.code.cut.shape;
        let (mut witnesses, matched) = self.witnesses();
        let (mut callee, mut calls_huge_frame) = (shape.last, false);
        for (index, link) in links.iter().enumerate() {
            // What a frame leaves behind outlives it. Where it may have come and gone unseen, only the code
            // can say who called it.
            let is_unmatched = index == 0 && matched == 0 && !shape.overlap.is_empty();
            let may_be_stale = is_unmatched || link.frame.return_slot < self.highest_sp;
            let is_huge = link.frame.sp.saturating_sub(callee.sp) >= HUGE_FRAME;
            if (is_huge || calls_huge_frame)
                && self.code.has_twin([link.frame.address, callee.address], is_huge)
            {
                // The twin is called from somewhere else, perhaps in the same function.
                if let Some(outer) = links.get(index + 1) {
                    self.precedents.restless.entry(outer.frame.return_slot).or_insert(true);
                }
                return index;
            }
            // An address from a register follows from the frames inside it.
            if link.frame.return_slot != 0 && !self.holds(link, callee.address, may_be_stale, &mut witnesses)
            {
                return index;
            }
            (callee, calls_huge_frame) = (link.frame, is_huge);
        }
        links.len()
    }

    fn holds(&mut self, link: &Link, callee: u64, mut may_be_stale: bool, witnesses: &mut Witnesses) -> bool {
        let (slot, cut) = (link.frame.return_slot, self.code.cut);
        if !self.is_watched(slot) || self.precedents.contested.contains(&(slot, cut.shape.last.sp)) {
            return false;
        }
        if self.runs(slot).any(|(_, content)| cut.registers.call_address(content) != link.frame.address) {
            if self.has_rival(link, callee, witnesses) {
                return false;
            }
            let is_witness = |side: Snapshot<'_>| witnesses.any_in(&(side.number..side.number + 1));
            let is_absent = !is_witness(self.before) || !is_witness(self.after);
            if is_absent && !self.is_usual(witnesses) {
                return false;
            }
            may_be_stale |= is_absent;
        }
        link.fit == Fit::Certain || !may_be_stale
    }

    /// Whether the nearest observations read a slot, and enough of the others.
    fn is_watched(&self, slot: u64) -> bool {
        let covers = |number| self.history.at(number).is_some_and(|snapshot| snapshot.covers(slot));
        let earliest = self.before.number.saturating_sub(MIN_OBSERVATIONS - 2).max(self.window.start);
        let latest = (self.after.number + MIN_OBSERVATIONS - 2).min(self.window.end - 1);
        self.before.covers(slot) && self.after.covers(slot) && (covers(earliest) || covers(latest))
    }

    fn is_usual(&self, witnesses: &Witnesses) -> bool {
        let (before, after) = (self.before.number, self.after.number);
        witnesses.count() >= MIN_FOR_ABSENCE.max((self.window.end - self.window.start) / 2)
            && witnesses.any_in(&(before.saturating_sub(MAX_ABSENCE)..before + 1))
            && witnesses.any_in(&(after..after + MAX_ABSENCE + 1))
    }

    /// Whether a witness saw another caller that fits. Keeps only the witnesses of this one.
    fn has_rival(&mut self, link: &Link, callee: u64, witnesses: &mut Witnesses) -> bool {
        let (slot, cut) = (link.frame.return_slot, self.code.cut);
        let weakest = if link.fit == Fit::Certain { Fit::Possible } else { Fit::Foreign };
        let (mut own, mut callers) = (Vec::new(), Vec::new());
        for (run, content) in self.runs(slot).filter(|(run, _)| witnesses.any_in(run)) {
            let call = cut.registers.call_address(content);
            // A frame that a signal interrupted is at the very address that is stored.
            if call == link.frame.address || content == link.frame.address {
                own.push(run);
                callers.push(link.frame.address);
            } else if self.code.fit([call, callee]) >= weakest {
                callers.push(call);
            }
        }
        witnesses.keep(own.into_iter());
        callers.dedup();
        let take_turns = callers.iter().skip(2).any(|call| callers[..2].contains(call));
        if take_turns && link.fit > Fit::Foreign && self.precedents.contested.len() < MAX_PRECEDENTS {
            self.precedents.contested.insert((slot, cut.shape.last.sp));
        }
        callers.iter().any(|&call| call != link.frame.address)
    }

    /// The frames from the root inwards, above `floor`, on which every observation agrees. If they agree only on
    /// the function of the last, it is given by its start, since its call is unknown.
    fn trunk(&mut self, floor: u64) -> Vec<u64> {
        let mut frames = Vec::new();
        for Link { frame, .. } in self.precedents.trunk.iter().rev() {
            let slot = frame.return_slot;
            if slot <= floor || !self.is_watched(slot) {
                break;
            }
            let (calls, returns) = self.calls_around(frame);
            let precedent = self.precedents.restless.get(&slot).copied();
            if calls == [frame.address] && precedent.is_none() && slot >= self.highest_sp {
                frames.push(frame.address.wrapping_add(1));
                continue;
            }
            let start = self.code.function_start(frame.address).filter(|&start| {
                precedent != Some(false)
                    && calls.iter().all(|&call| self.code.function_start(call) == Some(start))
            });
            if returns {
                self.precedents.restless.insert(slot, start.is_some());
            }
            frames.extend(start.map(|start| start + 1));
            break;
        }
        frames
    }

    /// The distinct calls in a frame's slot, near the sample or between sightings of the frame, and whether it
    /// was seen to leave and come back. What came before it or replaced it for good does not count.
    fn calls_around(&self, frame: &Frame) -> (Vec<u64>, bool) {
        let (slot, registers) = (frame.return_slot, &self.code.cut.registers);
        let was_read = |run: &Range<u64>| self.history.at(run.start).is_some_and(|it| it.covers(slot));
        let seen = self.runs(slot).filter(|(run, content)| *content != 0 || was_read(run));
        let runs: Vec<_> = seen.map(|(run, content)| (run, registers.call_address(content))).collect();
        let near = self.before.number.saturating_sub(MIN_OBSERVATIONS)..self.after.number + MIN_OBSERVATIONS;
        let is_own = |(_, call): &(Range<u64>, u64)| *call == frame.address;
        let life = runs.iter().position(is_own).unwrap_or(0)..runs.iter().rposition(is_own).unwrap_or(0);
        let returns = runs[life.clone()].iter().any(|run| !is_own(run));
        let counted = runs
            .iter()
            .enumerate()
            .filter(|(index, (run, _))| life.contains(index) || run.start < near.end && near.start < run.end);
        let mut calls: Vec<_> = counted.map(|(_, &(_, call))| call).collect();
        calls.sort_unstable();
        calls.dedup();
        (calls, returns)
    }
}
