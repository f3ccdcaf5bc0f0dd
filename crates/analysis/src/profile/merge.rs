//! The workers' sums, renumbered into one set of tables.

use std::sync::Arc;

use rayon::prelude::*;

use super::folder::Sums;
use super::{Detail, Key, NO_FRAME, Weight};
use crate::FrameId;
use crate::intern::{Interner, SliceInterner, Slices};

#[derive(Default)]
pub(super) struct Merged {
    pub totals: Vec<Weight>,
    pub contexts: SliceInterner<u64>,
    pub stacks: Slices<FrameId>,
    pub entries: Vec<(Key, Weight)>,
    pub traces: Interner<Arc<str>>,
}

impl Merged {
    /// `frames` has the new number of each worker's frames.
    pub fn new(workers: Vec<Sums>, frames: &[Vec<FrameId>], detail: &Detail) -> Self {
        let mut merged = Self::default();
        merged.entries.reserve(workers.iter().map(|sums| sums.entries.len()).sum());
        workers.into_iter().zip(frames).for_each(|(sums, frames)| merged.absorb(sums, frames, detail));
        if detail.stacks {
            // Workers number stacks as they meet them, so this puts alike stacks side by side for the call tree.
            merged.entries.par_sort_unstable_by_key(|(key, _)| (key.callers, key.context));
        }
        merged
    }

    fn absorb(&mut self, sums: Sums, frames: &[FrameId], detail: &Detail) {
        self.totals.resize(sums.totals.len(), Weight::default());
        self.totals.iter_mut().zip(sums.totals).for_each(|(total, part)| *total += part);
        let mut contexts = sums.contexts.into_slices();
        for slot in (0..detail.dimensions.len()).filter(|&slot| detail.dimensions[slot].is_traced()) {
            for values in contexts.items_mut().chunks_exact_mut(1 + detail.dimensions.len()) {
                let text = String::from_utf8_lossy(&sums.traces.texts[values[1 + slot] as u32]);
                values[1 + slot] = self.traces.intern(text.into()).into();
            }
        }
        let contexts: Vec<u32> = contexts.iter().map(|values| self.contexts.intern(values)).collect();
        let renumber = |frame: FrameId| frames.get(frame as usize).copied().unwrap_or(NO_FRAME);
        let (mut stacks, first_stack) = (sums.stacks.into_slices(), self.stacks.len() as u32);
        stacks.items_mut().par_iter_mut().with_min_len(1 << 16).for_each(|frame| *frame = renumber(*frame));
        if first_stack == 0 {
            self.stacks = stacks;
        } else {
            self.stacks.append(stacks);
        }
        self.entries.extend(sums.entries.into_iter().map(|(key, weight)| {
            let (instruction, innermost) = (renumber(key.instruction), renumber(key.innermost));
            (
                Key {
                    context: contexts[key.context as usize],
                    instruction,
                    innermost,
                    callers: first_stack + key.callers,
                },
                weight,
            )
        }));
    }
}
