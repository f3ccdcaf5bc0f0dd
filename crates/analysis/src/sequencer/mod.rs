//! The one serial stage. It reads chunks, keeps the timeline, and releases records in [`Batch`]es once
//! the timeline holds everything that happened before them.

mod batch;
mod neighbours;
mod traced;
mod watermark;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferf_abi::sideband::BuildId;
use ferf_abi::{Chunk, Description, JitPiece, Record, RecordType, Sideband, Source};

pub(crate) use self::batch::{Amendment, Batch};
use self::batch::{Held, Item};
pub use self::batch::{SampleContext, Visit};
use self::neighbours::Neighbours;
use self::watermark::Watermark;
use crate::timeline::{Builder, Labels, Stamp};
use crate::trace::{DecodedBatch, Merger};
use crate::{Options, Summary};

/// Bytes held without a round marker before the source is read a second time to find its order.
const LOOK_AHEAD_AFTER: u64 = 8 << 20;
/// Bytes held before the oldest are released whatever may follow.
const MAX_WINDOW: u64 = 2 << 30;
const MANY_CHUNKS: usize = 32;
/// Records in one time-ordered batch, and their bytes. Their text is held until it can be written.
const BATCH_ITEMS: usize = 512;
const BATCH_BYTES: usize = 256 << 10;

/// What a consumer needs of the batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Every record once, as it came.
    Stream,
    /// Amended samples in any order. Nothing is sorted unless amendments need it.
    Any,
    /// Every record in time order, samples amended.
    Time,
    /// Every record once, in time order.
    TimeUnamended,
}

pub(crate) struct Sequencer<'a> {
    source: &'a mut dyn Source,
    description: &'a Description,
    options: &'a Options,
    builder: Builder,
    summary: Summary,
    watermark: Watermark,
    /// Side-band records that wait for the watermark.
    pending: BTreeMap<Stamp, Box<[u8]>>,
    /// Chunks that are not wholly released, and the number of the first.
    window: VecDeque<Arc<Held>>,
    first_in_window: u32,
    /// Records that wait to be released in time order, if that is wanted. The first `ready` are sorted and may go.
    queue: Option<VecDeque<Item>>,
    ready: usize,
    neighbours: Option<Neighbours>,
    /// Released chunks, whose buffers are reused once the workers let go of them.
    released: Vec<Arc<Held>>,
    position: u64,
    newest: u64,
    batches: u64,
    is_at_end: bool,
    /// Once the first [`JitPiece`] has been met, whether the source could be read ahead for all of them.
    has_all_pieces: Option<bool>,
    /// Whether threads and mappings are kept after they have ended.
    keeps_history: bool,
    /// With a trace to decode, its samples. The timeline is then whole from the start.
    merger: Option<Merger>,
}

impl<'a> Sequencer<'a> {
    pub fn new(
        source: &'a mut dyn Source,
        description: &'a Description,
        options: &'a Options,
        order: Order,
    ) -> Self {
        let mut sequencer = Self::of_records(source, description, options, order);
        if let Some(tracer) = options.tracer.as_ref().filter(|_| order != Order::Stream) {
            sequencer.add_trace(tracer);
        }
        sequencer
    }

    fn of_records(
        source: &'a mut dyn Source,
        description: &'a Description,
        options: &'a Options,
        order: Order,
    ) -> Self {
        let amends = matches!(order, Order::Any | Order::Time) && Neighbours::are_needed(description);
        Self {
            source,
            description,
            options,
            builder: Builder::new(description, &options.search),
            summary: Summary::default(),
            watermark: Watermark::default(),
            pending: BTreeMap::new(),
            window: VecDeque::new(),
            first_in_window: 0,
            queue: (amends || matches!(order, Order::Time | Order::TimeUnamended)).then(VecDeque::new),
            ready: 0,
            neighbours: amends.then(Neighbours::default),
            released: Vec::new(),
            position: 0,
            newest: 0,
            batches: 0,
            is_at_end: false,
            has_all_pieces: None,
            keeps_history: false,
            merger: None,
        }
    }

    pub fn next_batch(&mut self) -> Option<Batch> {
        loop {
            let released = if self.queue.is_some() {
                self.release_decoded().or_else(|| self.release_items())
            } else {
                self.release_chunk()
            };
            if released.is_some() || self.is_at_end {
                self.batches += 1;
                return released;
            }
            self.read_chunk();
        }
    }

    pub fn finish(mut self) -> (Summary, Labels) {
        if let Some(merger) = self.merger {
            merger.finish(&mut self.summary);
        }
        (self.summary, self.builder.into_labels())
    }

    fn read_chunk(&mut self) {
        let free = self.released.iter().position(|held| Arc::strong_count(held) == 1);
        let mut held =
            free.and_then(|index| Arc::into_inner(self.released.swap_remove(index))).unwrap_or_default();
        let before = self.watermark.time();
        let mut has_untimed = false;
        match self.source.fill(&mut held.chunk) {
            Ok(true) => has_untimed = self.hold(held),
            end => {
                self.summary.damage = end.err();
                self.is_at_end = true;
                self.watermark.raise(u64::MAX);
            }
        }
        if let Some((report, share)) = self.options.progress.as_ref().zip(self.source.progress()) {
            report(share);
        }
        if self.watermark.time() > before || has_untimed {
            self.catch_up();
        }
    }

    /// Adds a chunk to the window, and returns whether it queued records that wait for nothing.
    fn hold(&mut self, mut held: Held) -> bool {
        let number = self.first_in_window + self.window.len() as u32;
        let (watermark, events) = (self.watermark.time(), &self.description.events);
        let (mut oldest, mut newest) = (u64::MAX, 0);
        let mut has_untimed = false;
        for (offset, record) in held.chunk.records(self.description.order) {
            let time = events.time(&record);
            newest = newest.max(time);
            if record.kind == RecordType::SAMPLE {
                self.summary.samples += 1;
                oldest = oldest.min(time);
            } else {
                let stamp = Stamp { time, position: self.position + offset as u64 };
                self.note(&record, stamp, held.chunk.offset_of(offset), newest);
            }
            if let Some(queue) = &mut self.queue {
                // A record with no time goes out with those that the rounds before it have released.
                has_untimed |= time <= watermark;
                let time = if time == 0 { self.watermark.time() } else { time };
                newest = newest.max(time);
                queue.push_back(Item { time, chunk: number, offset: offset as u32 });
            }
        }
        (held.position, held.oldest, held.newest) = (self.position, oldest, newest);
        self.position += held.chunk.bytes().len() as u64;
        self.newest = self.newest.max(newest);
        // A record that comes alone, such as that of a piece of trace, must not keep a whole buffer waiting.
        if self.window.len() > MANY_CHUNKS && held.chunk.filled.end < held.chunk.buffer.len() / 16 {
            held.chunk.buffer = held.chunk.buffer[..held.chunk.filled.end].to_vec();
        }
        self.window.push_back(Arc::new(held));
        self.bound_window(number);
        has_untimed
    }

    fn bound_window(&mut self, last_chunk: u32) {
        let held = self.position - self.window[0].position;
        if held > LOOK_AHEAD_AFTER && self.watermark.is_stuck() {
            self.watermark.look_ahead(self.source);
        }
        self.watermark.finish_chunk(last_chunk as usize);
        if held > MAX_WINDOW && self.watermark.time() < self.window[0].newest {
            self.summary.overflowed_window = true;
            let half = self.window.iter().take(self.window.len().div_ceil(2));
            self.watermark.raise(half.map(|held| held.newest).max().unwrap_or(0));
        }
    }

    #[inline(never)]
    fn note(&mut self, record: &Record<'_>, stamp: Stamp, offset: u64, newest_in_chunk: u64) {
        let parsed = match record.kind {
            RecordType::FINISHED_ROUND => {
                return self.watermark.finish_round(self.newest.max(newest_in_chunk));
            }
            RecordType::HEADER_BUILD_ID | RecordType::HEADER_FEATURE | RecordType::HEADER_EVENT_TYPE
                if self.merger.is_some() =>
            {
                return;
            }
            RecordType::HEADER_BUILD_ID => {
                BuildId::parse(record).map(|entry| self.builder.objects.note_build_id(entry)).map(|()| None)
            }
            RecordType::HEADER_FEATURE => self.builder.objects.bpf.note(record).map(|()| None),
            RecordType::HEADER_EVENT_TYPE => return self.note_piece(record, stamp),
            RecordType::TIME_CONV => return self.builder.jit_files.clocks.note_ticks(record),
            kind if kind.name().is_none() => {
                return *self.summary.unknown_records.entry(kind.0).or_default() += 1;
            }
            _ => Sideband::parse(record),
        };
        let summary = &mut self.summary;
        match parsed {
            Ok(Some(Sideband::Lost { lost, .. })) => {
                summary.lost_records = summary.lost_records.saturating_add(lost);
                self.builder.note_loss();
            }
            Ok(Some(Sideband::LostSamples { lost }))
                if record.misc & ferf_abi::misc::LOST_SAMPLES_BPF == 0 =>
            {
                summary.lost_samples = summary.lost_samples.saturating_add(lost);
            }
            Ok(Some(Sideband::Switch(_))) | Ok(None) => {}
            Ok(Some(_)) if self.merger.is_some() => {}
            Ok(Some(sideband)) if stamp.time == 0 => {
                self.apply_pending();
                self.builder.apply(stamp, &sideband);
            }
            Ok(Some(_)) => drop(self.pending.insert(stamp, record.bytes.into())),
            Err(cause) => summary.count_malformed(offset, cause),
        }
    }

    /// Runtimes describe their code long after it has run, so pieces are fetched ahead where that is possible.
    fn note_piece(&mut self, record: &Record<'_>, stamp: Stamp) {
        let Some(piece) = JitPiece::parse(record) else { return };
        let has_all = self.has_all_pieces.unwrap_or_else(|| self.fetch_pieces());
        self.has_all_pieces = Some(has_all);
        if !has_all {
            self.queue_piece(&piece, record, stamp.position);
        }
    }

    fn fetch_pieces(&mut self) -> bool {
        let Some(mut again) = self.source.reopen() else { return false };
        let (mut chunk, mut count) = (Chunk::default(), 0);
        while again.fill(&mut chunk) == Ok(true) {
            for (_, record) in chunk.records(self.description.order) {
                if let Some(piece) = JitPiece::parse(&record) {
                    self.builder.jit_files.foresee(&piece);
                    self.queue_piece(&piece, &record, count);
                    count += 1;
                }
            }
        }
        true
    }

    /// A piece takes effect after every other record of the moment at which its process was noticed.
    fn queue_piece(&mut self, piece: &JitPiece<'_>, record: &Record<'_>, order: u64) {
        self.pending.insert(Stamp { time: piece.known_at, position: order | 1 << 63 }, record.bytes.into());
    }

    fn apply_pending(&mut self) {
        while let Some(entry) =
            self.pending.first_entry().filter(|entry| entry.key().time <= self.watermark.time())
        {
            let (stamp, bytes) = entry.remove_entry();
            let Ok(record) = Record::parse(&bytes, self.description.order) else { continue };
            if let Some(piece) = JitPiece::parse(&record) {
                self.builder.apply_piece(&piece);
            } else if let Ok(Some(sideband)) = Sideband::parse(&record) {
                self.builder.apply(stamp, &sideband);
            }
        }
    }

    /// Brings the timeline and the queue up to the watermark.
    fn catch_up(&mut self) {
        let watermark = self.watermark.time();
        if !self.keeps_history {
            let oldest = self.window.iter().map(|held| held.oldest);
            self.builder.retire(oldest.fold(watermark.min(self.newest), u64::min));
        }
        self.apply_pending();
        if let Some(queue) = &mut self.queue {
            // Each ring's records are already in order, and this sort merges such runs.
            queue.make_contiguous().sort_by_key(|item| item.time);
            self.ready = queue.partition_point(|item| item.time <= watermark);
        }
    }

    fn pop_finished_chunk(&mut self) -> Option<Arc<Held>> {
        let held = self.window.pop_front_if(|held| held.newest <= self.watermark.time())?;
        self.first_in_window += 1;
        self.released.push(held.clone());
        Some(held)
    }

    fn release_chunk(&mut self) -> Option<Batch> {
        let held = self.pop_finished_chunk()?;
        self.apply_pending();
        Some(Batch {
            index: self.batches,
            timeline: self.builder.snapshot(),
            newest: self.newest,
            chunks: vec![held],
            items: None,
            amendments: Vec::new(),
            decoded: DecodedBatch::default(),
        })
    }

    fn release_items(&mut self) -> Option<Batch> {
        let (mut chunks, mut items, mut amendments) = (Vec::<Arc<Held>>::new(), Vec::new(), Vec::new());
        let mean_size = (self.position / self.summary.samples.max(1)).max(1) as usize;
        let count = self.ready.min((BATCH_BYTES / mean_size).clamp(16, BATCH_ITEMS));
        let count = self.records_before_decoded(count);
        let amends = self.neighbours.is_some() || self.merger.is_some();
        let mut emit = |held: &Arc<Held>, item: Item, mut amendment: Amendment| {
            if let Some(merger) = &self.merger
                && let Some((record, at)) = held.record(item, self.description)
            {
                merger.amend(self.description, &record, at, &mut amendment);
            }
            let known = chunks.iter().rposition(|known| Arc::ptr_eq(known, held));
            let chunk = known.unwrap_or_else(|| (chunks.len(), chunks.push(held.clone())).0);
            items.push(Item { chunk: chunk as u32, ..item });
            amendments.extend(amends.then_some(amendment));
        };
        for item in self.queue.as_mut()?.drain(..count) {
            let held = &self.window[(item.chunk - self.first_in_window) as usize];
            match &mut self.neighbours {
                Some(neighbours) => neighbours.pass(self.description, held, item, &mut emit),
                None => emit(held, item, Amendment::default()),
            }
        }
        self.ready -= count;
        if self.ready == 0 {
            if let Some(neighbours) = self.neighbours.as_mut().filter(|_| self.is_at_end) {
                neighbours.finish(self.description, &mut emit);
            }
            while self.pop_finished_chunk().is_some() {}
        }
        (count > 0 || !items.is_empty()).then(|| {
            self.apply_pending();
            Batch {
                index: self.batches,
                timeline: self.builder.snapshot(),
                newest: self.newest,
                chunks,
                items: Some(items),
                amendments,
                decoded: DecodedBatch::default(),
            }
        })
    }
}
