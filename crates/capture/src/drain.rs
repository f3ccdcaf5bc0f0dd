//! The thread that empties the rings into a bounded queue of pooled chunks.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ferf_abi::{ByteOrder, Chunk, EventSet, Record, RecordType, Records, SampleId, Sideband, misc};
use ferf_host::{Control, Errno, Host, Stop};

use crate::calls::Gaps;
use crate::duplicates::{Duplicates, retain};
use crate::lookout::Lookout;
use crate::opened::Opened;
use crate::waiting::Watch;
use crate::{CUT, Cuts};

const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// The sleep after a program has started. It grows with the program's age, so that the files of a brief one
/// are seen while it, or its container, is still there.
const SHORTEST_SLEEP: Duration = Duration::from_millis(10);
/// Samples are sent on together, since each chunk wakes several threads: once they take this much room, or
/// the first has waited this long.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_WAIT: Duration = Duration::from_millis(40);
const PATIENT: [RecordType; 3] = [RecordType::SAMPLE, RecordType::SWITCH, RecordType::SWITCH_CPU_WIDE];
const ORDER: ByteOrder = ByteOrder::NATIVE;

/// The sending end of the queue.
pub(crate) struct Queue {
    pub chunks: Sender<Chunk>,
    pub spare_buffers: Receiver<Vec<u8>>,
    /// Bytes sent and not yet taken.
    pub waiting: Arc<AtomicUsize>,
    /// Past this many waiting bytes, samples are dropped.
    pub limit: usize,
    pub events: EventSet,
    /// Dropped samples, by event.
    pub dropped: Vec<u64>,
    /// Empties the rings, if deep stacks are observed.
    pub lookout: Option<Lookout>,
    /// Whether dropped samples are preceded by a mark, as [`Gaps`] makes them.
    pub marks_gaps: bool,
}

/// What the thread owns.
pub(crate) struct Drain {
    pub host: Arc<dyn Host>,
    pub opened: Opened,
    pub stop: Stop,
    pub queue: Queue,
    pub watch: Option<Watch>,
    pub bpf: Option<crate::bpf::BpfWatch>,
    pub inbox: Option<crate::Inbox>,
    /// Whether the end of the last watched thread ends the session.
    pub ends_with_threads: bool,
    pub duplicates: Option<Duplicates>,
    pub gaps: Option<Gaps>,
    /// A process whose samples are dropped.
    pub hidden_pid: Option<i32>,
    pub cuts: Cuts,
    pub last_exec: Instant,
    pub batch: Batch,
}

/// Records that have left the rings, and wait to be sent.
#[derive(Default)]
pub(crate) struct Batch {
    buffer: Vec<u8>,
    len: usize,
    due: Option<Instant>,
}

impl Drain {
    /// Runs until stopped, enabling the events at `enable_at`. Ends with each event's total of lost samples.
    pub fn run(mut self, mut enable_at: Option<Instant>) -> Result<(), Errno> {
        ferf_host::wake_punctually();
        let mut had_records = false;
        while !self.stop.is_raised() {
            if enable_at.take_if(|time| *time <= Instant::now()).is_some() {
                self.opened.control(Control::Enable)?;
            }
            let until_enabling = enable_at.map(|time| time.saturating_duration_since(Instant::now()));
            let usual = (self.last_exec.elapsed() / 2).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
            let sleep = until_enabling.map_or(usual, |wait| wait.min(usual));
            let sleep = self.watch.as_ref().map_or(sleep, |watch| sleep.min(watch.longest_sleep()));
            let sleep = self.queue.lookout.as_mut().map_or(sleep, |lookout| lookout.shorten(sleep));
            let sleep =
                self.batch.due.map_or(sleep, |due| sleep.min(due.saturating_duration_since(Instant::now())));
            if !self.opened.rings.wait(&*self.host, &self.stop, sleep) && self.ends_with_threads {
                break;
            }
            let is_cut = self.cuts.take_due();
            had_records = self.pass(had_records || is_cut, if is_cut { CUT } else { 0 }) || is_cut;
        }
        let disabled = self.opened.control(Control::Disable);
        self.watch.iter_mut().for_each(Watch::stop);
        self.opened.traces.finish(|piece| self.queue.send_whole(piece));
        self.pass(false, 0);
        self.queue.send(&mut self.batch);
        self.queue.send_totals(&self.opened.lost());
        disabled
    }

    /// Empties every ring, and ends the round. Readers hold a round back until the next has ended, so a pass
    /// that finds nothing still ends one if the pass before it found something.
    fn pass(&mut self, ends_empty_round: bool, round_misc: u16) -> bool {
        let (mut has_records, mut is_urgent) = (false, round_misc != 0);
        self.duplicates.iter_mut().for_each(Duplicates::end_pass);
        for (index, ring) in self.opened.rings.iter_mut().enumerate() {
            let Batch { buffer, len, .. } = &mut self.batch;
            let start = *len;
            *len = match &mut self.queue.lookout {
                Some(lookout) => lookout.drain(ring, buffer, start),
                None => ring.drain(buffer, start),
            };
            self.gaps.iter_mut().for_each(|gaps| gaps.observe(index, &buffer[start..*len]));
            if let Some(pid) = self.hidden_pid {
                let is_own = |record: &Record<'_>| {
                    record.kind == RecordType::SAMPLE
                        && self.queue.events.sample(record).is_ok_and(|(_, sample)| sample.pid == pid)
                };
                *len = start + retain(&mut buffer[start..*len], |record| !is_own(record));
            }
            if let Some(duplicates) = &mut self.duplicates {
                *len = start + duplicates.remove(index, &mut buffer[start..*len]);
            }
            self.watch.iter_mut().for_each(|watch| watch.observe(index, &buffer[start..*len]));
            for (_, record) in Records::new(&buffer[start..*len], ORDER) {
                // What a side-band record names must be taken hold of while it is still there.
                is_urgent |= !PATIENT.contains(&record.kind);
                if record.kind == RecordType::COMM && record.misc & misc::COMM_EXEC != 0 {
                    self.last_exec = Instant::now();
                }
            }
            has_records |= *len > start;
            if *len >= BATCH_BYTES {
                self.queue.send(&mut self.batch);
            }
        }
        self.queue.lookout.iter_mut().for_each(Lookout::end_pass);
        // A trace that would overfill the queue stays in its ring, and the kernel tells of any gap.
        if round_misc == CUT || !self.queue.is_full() {
            has_records |= self.opened.traces.pass(round_misc == CUT, |piece| self.queue.send_whole(piece));
        }
        let mut round = self.watch.as_mut().map(Watch::finish_pass).unwrap_or_default();
        self.bpf.iter().for_each(|bpf| bpf.take(&mut round));
        round.extend(self.inbox.iter().flat_map(crate::Inbox::take));
        round.extend(
            self.gaps.iter_mut().flat_map(|gaps| gaps.finish_pass(|| self.opened.lost().iter().sum())),
        );
        has_records |= !round.is_empty();
        let (Batch { buffer, len, due }, now) = (&mut self.batch, Instant::now());
        if has_records || ends_empty_round {
            let _ = Record::write(&mut round, ORDER, RecordType::FINISHED_ROUND, round_misc, |_| {});
            buffer.resize(buffer.len().max(*len + round.len()), 0);
            buffer[*len..][..round.len()].copy_from_slice(&round);
            *len += round.len();
            due.get_or_insert(now + BATCH_WAIT);
        }
        if is_urgent || due.is_some_and(|due| due <= now) {
            self.queue.send(&mut self.batch);
        }
        has_records
    }
}

impl Queue {
    fn is_full(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > self.limit
    }

    fn send(&mut self, batch: &mut Batch) {
        if batch.len == 0 {
            return;
        }
        let empty = Batch { buffer: self.spare_buffers.try_recv().unwrap_or_default(), ..Batch::default() };
        let Batch { buffer, len, .. } = std::mem::replace(batch, empty);
        let mut chunk = Chunk { buffer, filled: 0..len, ..Chunk::default() };
        if self.is_full() {
            let buffer = self.without_samples(&chunk);
            chunk = Chunk::from(buffer);
        }
        self.send_whole(chunk);
    }

    fn send_whole(&self, chunk: Chunk) {
        self.waiting.fetch_add(chunk.filled.len() + chunk.trace.len(), Ordering::Relaxed);
        // A session raises the stop flag before it lets go of the other end.
        let _ = self.chunks.send(chunk);
    }

    /// The side-band records, after a LOST record for each event whose samples are left out.
    fn without_samples(&mut self, chunk: &Chunk) -> Vec<u8> {
        let mut losses = vec![(0, 0); self.events.len()];
        let (mut kept, mut oldest) = (Vec::new(), u64::MAX);
        for (_, record) in chunk.records(ORDER) {
            match self.events.index_of(&record) {
                Ok(event) if record.kind == RecordType::SAMPLE => {
                    losses[event] = (losses[event].0 + 1, self.events.time(&record));
                    oldest = oldest.min(losses[event].1);
                }
                _ => kept.extend_from_slice(record.bytes),
            }
        }
        let mut out = Vec::new();
        if self.marks_gaps && oldest != u64::MAX {
            self.write_loss(0, oldest, |id| Sideband::Lost { id, lost: 0 }, &mut out);
            let newest = losses.iter().map(|(_, time)| *time).max().unwrap_or(oldest);
            losses.iter_mut().for_each(|(_, time)| *time = newest);
        }
        for (event, (lost, time)) in losses.into_iter().enumerate().filter(|(_, (lost, _))| *lost > 0) {
            self.dropped[event] += lost;
            self.write_loss(event, time, |id| Sideband::Lost { id, lost }, &mut out);
        }
        out.extend(kept);
        out
    }

    fn send_totals(&self, lost_by_kernel: &[u64]) {
        let mut buffer = Vec::new();
        let totals = lost_by_kernel.iter().zip(&self.dropped).map(|(lost, dropped)| lost + dropped);
        for (event, lost) in totals.enumerate().filter(|(_, lost)| *lost > 0) {
            self.write_loss(event, 0, |_| Sideband::LostSamples { lost }, &mut buffer);
        }
        if !buffer.is_empty() {
            self.send_whole(Chunk::from(buffer));
        }
    }

    fn write_loss(
        &self,
        event: usize,
        time: u64,
        body: impl FnOnce(u64) -> Sideband<'static>,
        out: &mut Vec<u8>,
    ) {
        let event = &self.events[event];
        let id = event.ids.first().copied().unwrap_or(0);
        let trailer = SampleId { pid: -1, tid: -1, time, id, stream_id: id, cpu: 0 };
        // It has no text, so it always fits.
        let _ = body(id).write(&trailer, &event.attr, ORDER, out);
    }
}
