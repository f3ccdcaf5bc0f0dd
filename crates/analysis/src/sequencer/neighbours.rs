//! The parts of a sample that depend on other records: counter differences and deferred user frames.

use std::sync::Arc;

use ferf_abi::{
    AttrFlags, Description, ReadFormat, Record, RecordType, Sample, SampleType, Sideband, Writer, context,
};
use foldhash::HashMap;

use super::batch::{Amendment, Held, Item};
use crate::timeline::Stamp;

/// A sample whose user frames are still to come.
struct Waiting {
    held: Arc<Held>,
    item: Item,
    cookie: u64,
}

/// Sees records in time order, and passes them on with their amendments.
#[derive(Default)]
pub(super) struct Neighbours {
    /// The last value of each counter, by its id and, if threads inherit it, by thread.
    readings: HashMap<(u64, i32), u64>,
    waiting: HashMap<i32, Vec<Waiting>>,
}

impl Neighbours {
    pub fn are_needed(description: &Description) -> bool {
        let mut attrs = description.events.iter().map(|event| &event.attr);
        attrs.any(|attr| {
            attr.sample_type.contains(SampleType::READ) || attr.flags.contains(AttrFlags::DEFER_CALLCHAIN)
        })
    }

    pub fn pass(
        &mut self,
        description: &Description,
        held: &Arc<Held>,
        item: Item,
        emit: &mut impl FnMut(&Arc<Held>, Item, Amendment),
    ) {
        let Some(record) = record_at(description, held, item) else { return };
        if let Ok(Some(Sideband::CallchainDeferred { cookie, callchain })) = Sideband::parse(&record) {
            let tid = description.events.sample_id(&record).map_or(-1, |(_, id)| id.tid);
            for waiting in self.waiting.remove(&tid).unwrap_or_default() {
                let user_frames =
                    (waiting.cookie == cookie).then(|| (callchain.as_bytes(), stamp(held, item)));
                self.release(description, &waiting, user_frames, emit);
            }
        }
        let sample =
            (record.kind == RecordType::SAMPLE).then(|| description.events.sample(&record).ok()).flatten();
        let Some((event, sample)) = sample else { return emit(held, item, Amendment::default()) };
        match sample.deferred_cookie() {
            Some(cookie) => {
                self.waiting.entry(sample.tid).or_default().push(Waiting { held: held.clone(), item, cookie })
            }
            None => self.read_counters(description, event, &sample, |reading| {
                emit(held, item, Amendment { reading, callchain: None, branches: None })
            }),
        }
    }

    /// Passes on the samples whose user frames never came.
    pub fn finish(&mut self, description: &Description, emit: &mut impl FnMut(&Arc<Held>, Item, Amendment)) {
        let mut left: Vec<Waiting> = self.waiting.drain().flat_map(|(_, waiting)| waiting).collect();
        left.sort_by_key(|waiting| (waiting.item.time, waiting.item.chunk, waiting.item.offset));
        left.iter().for_each(|waiting| self.release(description, waiting, None, emit));
    }

    fn release(
        &mut self,
        description: &Description,
        waiting: &Waiting,
        user_frames: Option<(&[u8], Stamp)>,
        emit: &mut impl FnMut(&Arc<Held>, Item, Amendment),
    ) {
        let record = record_at(description, &waiting.held, waiting.item);
        let Some((event, sample)) = record.and_then(|record| description.events.sample(&record).ok()) else {
            return;
        };
        let (user_frames, walked_at) = user_frames.unwrap_or((&[], stamp(&waiting.held, waiting.item)));
        let chain = sample.callchain.as_bytes();
        let mut callchain = chain[..chain.len() - 16].to_vec();
        Writer::new(&mut callchain, description.order).u64(context::USER).bytes(user_frames);
        let callchain = Some((Arc::from(callchain), walked_at));
        self.read_counters(description, event, &sample, |reading| {
            emit(
                &waiting.held,
                waiting.item,
                Amendment { reading, callchain: callchain.clone(), branches: None },
            );
        });
    }

    /// A sample that reads counters stands for one sample of each counter that has advanced.
    fn read_counters(
        &mut self,
        description: &Description,
        event: usize,
        sample: &Sample<'_>,
        mut emit: impl FnMut(Option<(usize, u64)>),
    ) {
        let attr = &description.events[event].attr;
        if !(attr.sample_type.contains(SampleType::READ) && attr.read_format.contains(ReadFormat::ID)) {
            return emit(None);
        }
        let thread = if attr.flags.contains(AttrFlags::INHERIT) { sample.tid } else { -1 };
        for counter in sample.counters.iter() {
            let Some(event) = description.events.index_of_id(counter.id) else { continue };
            let last = self.readings.insert((counter.id, thread), counter.value).unwrap_or(0);
            // A counter that fell belongs to a new thread with an old id, and started from zero.
            let period = counter.value.checked_sub(last).unwrap_or(counter.value);
            if period != 0 {
                emit(Some((event, period)));
            }
        }
    }
}

fn stamp(held: &Held, item: Item) -> Stamp {
    Stamp { time: item.time, position: held.position + u64::from(item.offset) }
}

fn record_at<'a>(description: &Description, held: &'a Held, item: Item) -> Option<Record<'a>> {
    Record::parse(&held.chunk.bytes()[item.offset as usize..], description.order).ok()
}
