//! One worker's part in summing a recording.

use ferf_abi::{Branch, Description};
use foldhash::HashMap;

use super::trace_texts::TraceTexts;
use super::{Detail, Key, NO_FRAME, Weight};
use crate::annotation::Callees;
use crate::intern::SliceInterner;
use crate::{Dimension, FrameId, Options, Resolver, SampleContext, Tracepoints};

/// What one worker has summed, by its own numbers.
#[derive(Default)]
pub(super) struct Sums {
    pub totals: Vec<Weight>,
    pub contexts: SliceInterner<u64>,
    pub stacks: SliceInterner<FrameId>,
    pub entries: HashMap<Key, Weight>,
    pub traces: TraceTexts,
}

pub(super) struct Folder<'a> {
    options: &'a Options,
    detail: &'a Detail,
    tracepoints: Option<&'a Tracepoints>,
    /// For each event, the one that its samples are summed as.
    homes: Vec<usize>,
    pub resolver: Resolver,
    pub sums: Sums,
    pub callees: Callees,
    /// The last context and its number, which the next sample usually shares.
    context: (Vec<u64>, Option<u32>),
    stack: Vec<FrameId>,
}

impl<'a> Folder<'a> {
    pub fn new(
        description: &Description,
        options: &'a Options,
        detail: &'a Detail,
        tracepoints: Option<&'a Tracepoints>,
    ) -> Self {
        let mut stacks = SliceInterner::default();
        stacks.intern(&[]);
        let (events, joins_kinds) = (&description.events, detail.dimensions.contains(&Dimension::CoreType));
        let first_copy = |event: usize| (0..event).find(|&other| events[event].is_copy_of(&events[other]));
        let home = |event| joins_kinds.then(|| first_copy(event)).flatten().unwrap_or(event);
        Self {
            homes: (0..events.len()).map(home).collect(),
            options,
            detail,
            tracepoints,
            resolver: Resolver::new(description, options),
            sums: Sums {
                totals: vec![Weight::default(); description.events.len()],
                stacks,
                ..Sums::default()
            },
            callees: Callees::default(),
            context: (vec![0; 1 + detail.dimensions.len()], None),
            stack: Vec::new(),
        }
    }

    #[inline]
    pub fn add(&mut self, context: &SampleContext<'_, '_>) {
        if self.detail.branches {
            return self.add_branches(context);
        }
        let weight = Weight { period: context.sample.period, samples: 1 };
        self.sums.totals[self.homes[context.index]] += weight;
        if !self.options.filter.wants_task(context.task) {
            return;
        }
        let instruction = self.resolver.instruction(context);
        if self.detail.callees {
            self.callees.note(self.resolver.frame(instruction), context.task);
        }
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
                (key.innermost, key.callers) = (innermost, self.sums.stacks.intern(callers));
            }
        }
        *self.sums.entries.entry(key).or_default() += weight;
    }

    #[inline(never)]
    fn add_branches(&mut self, context: &SampleContext<'_, '_>) {
        let (weight, is_wanted) =
            (Weight { period: 1, samples: 1 }, self.options.filter.wants_task(context.task));
        self.sums.totals[self.homes[context.index]] +=
            Weight { period: context.sample.branches.iter().len() as u64, samples: 1 };
        for branch in context.sample.branches.iter() {
            if is_wanted {
                let [instruction, innermost] =
                    [branch.from, branch.to].map(|address| self.resolver.address(context.task, address));
                let key = Key { context: self.context(context, &branch), instruction, innermost, callers: 0 };
                *self.sums.entries.entry(key).or_default() += weight;
            }
        }
    }

    #[inline]
    fn context(&mut self, context: &SampleContext<'_, '_>, branch: &Branch) -> u32 {
        let (values, number) = &mut self.context;
        let event = self.homes[context.index] as u64;
        let mut is_same = std::mem::replace(&mut values[0], event) == event;
        for ((index, slot), dimension) in values[1..].iter_mut().enumerate().zip(&self.detail.dimensions) {
            let value = match self.tracepoints.filter(|_| dimension.is_traced()) {
                Some(tracepoints) => {
                    self.sums.traces.number(tracepoints, (index, *dimension), context).into()
                }
                None if matches!(dimension, Dimension::Class) => {
                    self.options.classify.as_ref().map_or(0, |classify| classify(context.sample))
                }
                None => dimension.value(context, branch),
            };
            is_same &= std::mem::replace(slot, value) == value;
        }
        *number = number.filter(|_| is_same);
        *number.get_or_insert_with(|| self.sums.contexts.intern(values))
    }
}
