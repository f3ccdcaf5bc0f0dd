//! The one model behind every summed view: distinct stacks and their weights, with no names yet.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use ferf_abi::{Branch, Description, Source};
use foldhash::HashMap;
use rayon::ThreadPool;
use rayon::slice::ParallelSliceMut;

use crate::frame::FrameTable;
use crate::intern::{Interner, SliceInterner, Slices};
use crate::sequencer::{Order, Sequencer};
use crate::timeline::Labels;
use crate::{
    Dimension, Error, Frame, FrameId, Options, Resolver, SampleContext, Summary, Tracepoints, pipeline,
};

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
    pub(crate) frames: Vec<Frame>,
    pub(crate) contexts: Slices<u64>,
    pub(crate) stacks: Slices<FrameId>,
    /// A key can stand more than once, since each worker has its own.
    pub(crate) entries: Vec<(Key, Weight)>,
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
            detail.dimensions.contains(&Dimension::Trace).then(|| Tracepoints::new(&description));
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
        let mut merged =
            Merged { totals: vec![Weight::default(); description.events.len()], ..Merged::default() };
        for (folder, counted) in workers {
            summary.absorb(&counted);
            merged.absorb(folder, &mut summary);
        }
        let Merged { totals, frames, contexts, stacks, mut entries, traces } = merged;
        // Workers number stacks as they meet them, so this puts alike stacks side by side for the call tree.
        pool.install(|| entries.par_sort_unstable_by_key(|(key, _)| (key.callers, key.context)));
        let (frames, contexts, traces) = (frames.into_frames(), contexts.into_slices(), traces.into_values());
        Ok(Self {
            description,
            summary,
            totals,
            detail,
            frames,
            contexts,
            stacks,
            entries,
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

/// One worker's sums.
struct Folder<'a> {
    options: &'a Options,
    detail: &'a Detail,
    tracepoints: Option<&'a Tracepoints>,
    resolver: Resolver,
    totals: Vec<Weight>,
    contexts: SliceInterner<u64>,
    stacks: SliceInterner<FrameId>,
    entries: HashMap<Key, Weight>,
    traces: SliceInterner<u8>,
    /// The last context and its number, which the next sample usually shares.
    context: (Vec<u64>, Option<u32>),
    stack: Vec<FrameId>,
    text: Vec<u8>,
}

impl<'a> Folder<'a> {
    fn new(
        description: &Description,
        options: &'a Options,
        detail: &'a Detail,
        tracepoints: Option<&'a Tracepoints>,
    ) -> Self {
        let mut stacks = SliceInterner::default();
        stacks.intern(&[]);
        Self {
            options,
            detail,
            tracepoints,
            resolver: Resolver::new(description, options),
            totals: vec![Weight::default(); description.events.len()],
            contexts: SliceInterner::default(),
            stacks,
            entries: HashMap::default(),
            traces: SliceInterner::default(),
            context: (vec![0; 1 + detail.dimensions.len()], None),
            stack: Vec::new(),
            text: Vec::new(),
        }
    }

    #[inline]
    fn add(&mut self, context: &SampleContext<'_, '_>) {
        if self.detail.branches {
            return self.add_branches(context);
        }
        let weight = Weight { period: context.sample.period, samples: 1 };
        self.totals[context.index] += weight;
        if !self.options.filter.wants_task(context.task) {
            return;
        }
        let instruction = self.resolver.instruction(context);
        let mut key = Key {
            context: self.context(context, &Branch::default()),
            instruction,
            innermost: NO_FRAME,
            callers: 0,
        };
        if self.detail.stacks {
            self.stack.clear();
            self.resolver.stack(context, |entry| self.stack.push(entry.frame));
            if let Some((&innermost, callers)) = self.stack.split_first() {
                (key.innermost, key.callers) = (innermost, self.stacks.intern(callers));
            }
        }
        *self.entries.entry(key).or_default() += weight;
    }

    #[inline(never)]
    fn add_branches(&mut self, context: &SampleContext<'_, '_>) {
        let (weight, is_wanted) =
            (Weight { period: 1, samples: 1 }, self.options.filter.wants_task(context.task));
        self.totals[context.index] +=
            Weight { period: context.sample.branches.iter().len() as u64, samples: 1 };
        for branch in context.sample.branches.iter() {
            if is_wanted {
                let [instruction, innermost] =
                    [branch.from, branch.to].map(|address| self.resolver.address(context.task, address));
                let key = Key { context: self.context(context, &branch), instruction, innermost, callers: 0 };
                *self.entries.entry(key).or_default() += weight;
            }
        }
    }

    #[inline]
    fn context(&mut self, context: &SampleContext<'_, '_>, branch: &Branch) -> u32 {
        let (values, number) = &mut self.context;
        let mut is_same = std::mem::replace(&mut values[0], context.index as u64) == context.index as u64;
        for (slot, dimension) in values[1..].iter_mut().zip(&self.detail.dimensions) {
            let value = match self.tracepoints.filter(|_| *dimension == Dimension::Trace) {
                Some(tracepoints) => {
                    self.text.clear();
                    tracepoints.print(context, &mut self.text);
                    self.traces.intern(&self.text).into()
                }
                None => dimension.value(context, branch),
            };
            is_same &= std::mem::replace(slot, value) == value;
        }
        *number = number.filter(|_| is_same);
        *number.get_or_insert_with(|| self.contexts.intern(values))
    }
}

/// The workers' sums, renumbered into one set of tables.
#[derive(Default)]
struct Merged {
    totals: Vec<Weight>,
    frames: FrameTable,
    contexts: SliceInterner<u64>,
    stacks: Slices<FrameId>,
    entries: Vec<(Key, Weight)>,
    traces: Interner<Arc<str>>,
}

impl Merged {
    fn absorb(&mut self, folder: Folder<'_>, summary: &mut Summary) {
        self.totals.iter_mut().zip(folder.totals).for_each(|(total, part)| *total += part);
        let mut contexts = folder.contexts.into_slices();
        if let Some(slot) =
            folder.detail.dimensions.iter().position(|&dimension| dimension == Dimension::Trace)
        {
            for values in contexts.items_mut().chunks_exact_mut(1 + folder.detail.dimensions.len()) {
                let text = String::from_utf8_lossy(&folder.traces[values[1 + slot] as u32]);
                values[1 + slot] = self.traces.intern(text.into()).into();
            }
        }
        let contexts: Vec<u32> = contexts.iter().map(|values| self.contexts.intern(values)).collect();
        let frames = self.frames.absorb(&folder.resolver.finish(summary));
        let renumber = |frame: FrameId| frames.get(frame as usize).copied().unwrap_or(NO_FRAME);
        let (mut stacks, first_stack) = (folder.stacks.into_slices(), self.stacks.len() as u32);
        stacks.items_mut().iter_mut().for_each(|frame| *frame = renumber(*frame));
        if first_stack == 0 {
            self.stacks = stacks;
        } else {
            self.stacks.append(stacks);
        }
        self.entries.extend(folder.entries.into_iter().map(|(key, weight)| {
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
