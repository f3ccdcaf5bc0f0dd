//! One thread's stack as it was at each recent observation. Observations are known by their numbers.

use std::collections::VecDeque;
use std::ops::Range;

use ferf_abi::live::Observation;
use ferf_unwind::{End, Memory};
use foldhash::HashMap;

const BLOCK_WORDS: usize = 128;
const BLOCK: u64 = 8 * BLOCK_WORDS as u64;

#[derive(Clone, Copy, Default)]
struct Word {
    value: u64,
    /// The length that the log had with the word's last change in it, or zero.
    change: u64,
}

struct Change {
    observation: u64,
    before: Word,
}

struct Look {
    time: Range<u64>,
    spans: Vec<Range<u64>>,
}

/// The latest value of each word, with a log that leads back to its earlier ones.
#[derive(Default)]
pub(super) struct History {
    looks: VecDeque<Look>,
    dropped_looks: u64,
    blocks: HashMap<u64, Box<[Word; BLOCK_WORDS]>>,
    log: VecDeque<Change>,
    dropped_changes: u64,
}

impl History {
    pub fn add(&mut self, Observation { time, spans, changes, .. }: Observation) {
        let observation = self.numbers().end;
        self.looks.push_back(Look { time, spans });
        for run in changes.chunk_by(|one, next| one.0 / BLOCK == next.0 / BLOCK) {
            let zeros = || Box::new([Word::default(); BLOCK_WORDS]);
            let block = self.blocks.entry(run[0].0 / BLOCK).or_insert_with(zeros);
            for &(address, value) in run {
                let word = &mut block[(address % BLOCK / 8) as usize];
                self.log.push_back(Change { observation, before: *word });
                *word = Word { value, change: self.dropped_changes + self.log.len() as u64 };
            }
        }
    }

    pub fn forget_before(&mut self, number: u64) {
        while self.dropped_looks < number && self.looks.pop_front().is_some() {
            self.dropped_looks += 1;
        }
        while self.log.pop_front_if(|change| change.observation <= self.dropped_looks).is_some() {
            self.dropped_changes += 1;
        }
    }

    pub fn numbers(&self) -> Range<u64> {
        self.dropped_looks..self.dropped_looks + self.looks.len() as u64
    }

    /// The number of the first observation that had not ended by this time.
    pub fn first_ending_after(&self, time: u64) -> u64 {
        self.dropped_looks + self.looks.partition_point(|look| look.time.end <= time) as u64
    }

    /// The number of the first observation that began after this time.
    pub fn first_starting_after(&self, time: u64) -> u64 {
        self.dropped_looks + self.looks.partition_point(|look| look.time.start <= time) as u64
    }

    pub fn at(&self, number: u64) -> Option<Snapshot<'_>> {
        let look = self.looks.get(usize::try_from(number.checked_sub(self.dropped_looks)?).ok()?)?;
        Some(Snapshot { history: self, number, look })
    }

    /// The values that an aligned word of four or eight bytes has had, each with its observations, newest
    /// first. An observation that did not read the word leaves it as it was, which at first is zero.
    #[inline]
    pub fn runs(&self, address: u64, size: u8) -> impl Iterator<Item = (Range<u64>, u64)> {
        let block = self.blocks.get(&(address / BLOCK));
        let latest = block.map_or_else(Word::default, |block| block[(address % BLOCK / 8) as usize]);
        let mut next = Some((latest, self.numbers().end));
        std::iter::from_fn(move || {
            let (word, end) = next?;
            let index = word.change.checked_sub(self.dropped_changes + 1);
            let change = index.map(|index| &self.log[index as usize]);
            next = change.map(|change| (change.before, change.observation));
            let start = change.map_or(self.dropped_looks, |change| change.observation);
            let is_high_half = (address & 4 != 0) != cfg!(target_endian = "big");
            let half = if is_high_half { word.value >> 32 } else { word.value & 0xffff_ffff };
            Some((start..end, if size == 8 { word.value } else { half }))
        })
    }
}

/// The stack as one observation found it.
#[derive(Clone, Copy)]
pub(super) struct Snapshot<'h> {
    history: &'h History,
    look: &'h Look,
    pub number: u64,
}

impl Snapshot<'_> {
    pub fn time(&self) -> Range<u64> {
        self.look.time.clone()
    }

    #[inline]
    pub fn covers(&self, address: u64) -> bool {
        self.look.spans.iter().any(|span| span.contains(&address))
    }
}

impl Memory for Snapshot<'_> {
    #[inline]
    fn read(&self, address: u64, size: u8) -> Result<u64, End> {
        if !matches!((size, address % 8), (8, 0) | (4, 0 | 4)) {
            return Err(End::BadRule);
        }
        let run = self.history.runs(address, size).find(|(numbers, _)| numbers.contains(&self.number));
        run.filter(|_| self.covers(address)).map(|(_, value)| value).ok_or_else(|| End::missing(address))
    }

    #[inline]
    fn surrounds(&self, address: u64) -> bool {
        let spans = &self.look.spans;
        spans.first().zip(spans.last()).is_some_and(|(low, high)| (low.start..=high.end).contains(&address))
    }

    /// A running thread's byte order is this machine's.
    fn is_big_endian(&self) -> bool {
        cfg!(target_endian = "big")
    }
}
