//! How the samples of a hardware trace take their places among the records.

use std::collections::VecDeque;
use std::sync::Arc;

use ferf_abi::{Description, Record};

use super::{Batch, Held, Item, Order, Sequencer};
use crate::timeline::Stamp;
use crate::trace::{Merger, Survey};
use crate::{Filter, Summary, Tracer};

impl Held {
    /// One of its records, and that record's moment.
    pub(super) fn record(&self, item: Item, description: &Description) -> Option<(Record<'_>, Stamp)> {
        let record = Record::parse(&self.chunk.bytes()[item.offset as usize..], description.order).ok()?;
        Some((record, Stamp { time: item.time, position: self.position + u64::from(item.offset) }))
    }
}

impl Sequencer<'_> {
    /// Reads the recording once beforehand, since decoders run ahead of the records that tell of their code.
    pub(super) fn add_trace(&mut self, tracer: &Arc<Tracer>) {
        let Some(mut again) = self.source.reopen() else { return };
        let options = crate::Options { progress: None, ..self.options.clone() };
        let mut first = Sequencer::of_records(&mut *again, self.description, &options, Order::TimeUnamended);
        first.keeps_history = true;
        let mut survey = Survey::new(tracer, self.description);
        while let Some(batch) = first.next_batch() {
            batch.visit(self.description, &Filter::default(), &mut Summary::default(), |visit| {
                survey.note(&visit)
            });
        }
        (self.builder, self.keeps_history) = (first.builder, true);
        self.merger = Some(Merger::new(tracer, survey, self.builder.snapshot(), options.workers()));
        self.queue.get_or_insert_with(VecDeque::new);
    }

    /// How many of the next `count` records no sample of the trace precedes.
    pub(super) fn records_before_decoded(&mut self, count: usize) -> usize {
        let (Some(merger), Some(queue)) = (&mut self.merger, &self.queue) else { return count };
        let is_preceded = |&item: &Item| {
            let record =
                self.window[(item.chunk - self.first_in_window) as usize].record(item, self.description);
            record.is_some_and(|(record, at)| merger.comes_before(self.description, &record, at))
        };
        queue.iter().take(count).position(is_preceded).unwrap_or(count)
    }

    /// Samples of the trace, if any come before the next record.
    pub(super) fn release_decoded(&mut self) -> Option<Batch> {
        loop {
            let is_due = match self.ready {
                0 => self.is_at_end && self.merger.as_mut()?.comes_last(),
                _ => self.records_before_decoded(1) == 0,
            };
            let decoded = self.merger.as_mut().filter(|_| is_due)?.release();
            if !decoded.samples.is_empty() {
                let (index, timeline, newest) = (self.batches, self.builder.snapshot(), self.newest);
                let (chunks, items, amendments) = Default::default();
                return Some(Batch { index, timeline, newest, chunks, items, amendments, decoded });
            }
        }
    }
}
