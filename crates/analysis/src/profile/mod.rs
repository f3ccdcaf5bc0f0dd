//! The one model behind every summed view: distinct stacks and their weights, with no names yet.

mod folder;
mod merge;
mod trace_texts;

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use ferf_abi::{Description, Source};
use rayon::ThreadPool;

use self::folder::Folder;
use self::merge::Merged;
use crate::annotation::Callees;
use crate::frame_table::Frames;
use crate::intern::Slices;
use crate::sequencer::{Order, Sequencer};
use crate::timeline::Labels;
use crate::{Dimension, Error, FrameId, Options, Summary, Tracepoints, pipeline};

pub(crate) const NO_FRAME: FrameId = FrameId::MAX;

/// A number of samples, and the sum of their periods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    /// The number of events that the samples stand for.
    pub period: u64,
    /// The number of samples.
    pub samples: u64,
}

// Periods come from the file, so their sum can overflow; call graphs also subtract before they add.
impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.period = self.period.wrapping_add(other.period);
        self.samples = self.samples.wrapping_add(other.samples);
    }
}

impl SubAssign for Weight {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.period = self.period.wrapping_sub(other.period);
        self.samples = self.samples.wrapping_sub(other.samples);
    }
}

/// What a profile keeps of each sample, beside its event and its instruction.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    /// Properties to keep apart.
    pub dimensions: Vec<Dimension>,
    /// Whether to keep the stack.
    pub stacks: bool,
    /// Whether to count each branch in a sample's branch stack, in place of the sample.
    pub branches: bool,
    /// Whether to find what generated functions branch to, for annotation.
    pub callees: bool,
}

/// What some samples have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    /// The event's index, followed by a value for each dimension.
    pub context: u32,
    /// The sampled instruction, or where a branch came from.
    pub instruction: FrameId,
    /// The stack's first frame, or where a branch went. It is apart since it varies far more than the rest.
    pub innermost: FrameId,
    /// The rest of the stack, innermost first.
    pub callers: u32,
}

/// The sums of a recording.
pub struct Profile {
    /// The recording's events and machine.
    pub description: Description,
    /// What was lost or skipped.
    pub summary: Summary,
    /// For each event, all its samples in the selected times and CPUs, whatever else filters them out.
    pub totals: Vec<Weight>,
    pub(crate) detail: Detail,
    pub(crate) frames: Frames,
    pub(crate) contexts: Slices<u64>,
    pub(crate) stacks: Slices<FrameId>,
    /// A key can stand more than once, since each worker has its own.
    pub(crate) entries: Vec<(Key, Weight)>,
    pub(crate) callees: Callees,
    pub(crate) labels: Labels,
    pub(crate) traces: Vec<Arc<str>>,
    pub(crate) pool: ThreadPool,
}

impl Profile {
    /// Reads a whole recording.
    pub fn fold(source: &mut dyn Source, options: &Options, detail: Detail) -> Result<Self, Error> {
        let description = source.description().clone();
        let pool = pipeline::start_workers(options)?;
        let tracepoints =
            detail.dimensions.iter().any(|it| it.is_traced()).then(|| Tracepoints::new(&description));
        let mut sequencer = Sequencer::new(source, &description, options, Order::Any);
        let workers = pipeline::run(
            &pool,
            &mut sequencer,
            || (Folder::new(&description, options, &detail, tracepoints.as_ref()), Summary::default()),
            |(folder, summary), batch| {
                batch.visit(&description, &options.filter, summary, |visit| {
                    visit.sample.into_iter().for_each(|sample| folder.add(&sample))
                });
                Ok(())
            },
        )?;
        let (mut summary, labels) = sequencer.finish();
        let (mut sums, mut frames, mut callees) = (Vec::new(), Vec::new(), Callees::default());
        for (folder, counted) in workers {
            summary.absorb(&counted);
            frames.push(folder.resolver.finish(&mut summary));
            sums.push(folder.sums);
            callees.absorb(folder.callees);
        }
        let (frames, numbers) = pool.install(|| Frames::merge(frames));
        let Merged { totals, contexts, stacks, entries, traces } =
            pool.install(|| Merged::new(sums, &numbers, &detail));
        let (contexts, traces) = (contexts.into_slices(), traces.into_values());
        Ok(Self {
            description,
            summary,
            totals,
            detail,
            frames,
            contexts,
            stacks,
            entries,
            callees,
            labels,
            traces,
            pool,
        })
    }

    /// The number of samples, or of branches, whose threads pass the filter.
    pub fn kept_samples(&self) -> u64 {
        self.entries.iter().map(|(_, weight)| weight.samples).sum()
    }

    /// Whether the samples of these events weigh the same in every stack.
    pub fn has_one_period(&self, events: &[usize]) -> bool {
        let weights = self.entries.iter().filter(|(key, _)| events.contains(&self.event_of(key)));
        let mut periods =
            weights.map(|(_, weight)| (weight.period / weight.samples, weight.period % weight.samples));
        periods.next().is_none_or(|first| first.1 == 0 && periods.all(|period| period == first))
    }

    pub(crate) fn event_of(&self, key: &Key) -> usize {
        self.contexts[key.context][0] as usize
    }

    /// The key's stack, innermost first; its instruction alone if it has none.
    pub(crate) fn stack_of(&self, key: &Key) -> impl DoubleEndedIterator<Item = FrameId> {
        let innermost = if key.innermost == NO_FRAME { key.instruction } else { key.innermost };
        [innermost].into_iter().chain(self.stacks[key.callers].iter().copied())
    }
}
