//! Marks where a ring began to lose records.
//!
//! The kernel tells of a loss only once the ring has room again. By then a thread may have lost the exit of one
//! call and the entry of the next, and have left that one on another CPU. So a LOST record of no records is
//! added, with the time of the last record before the gap.

use ferf_abi::{ByteOrder, EventSet, Record, RecordType, Records, SampleId, Sideband};

#[derive(Clone, Copy, Default)]
struct Lane {
    /// Where and when its last record was made, unless a gap after that has been marked.
    last: Option<(i32, u64)>,
    /// Whether this pass took so much from it that it may have been full.
    was_busy: bool,
}

pub(crate) struct Gaps {
    events: EventSet,
    ring_bytes: usize,
    lanes: Vec<Lane>,
    lost: u64,
    marks: Vec<u8>,
}

impl Gaps {
    pub fn new(events: EventSet, ring_bytes: usize) -> Self {
        Self { events, ring_bytes, lanes: Vec::new(), lost: 0, marks: Vec::new() }
    }

    /// Notes what was taken from a ring.
    pub fn observe(&mut self, ring: usize, records: &[u8]) {
        self.lanes.resize(self.lanes.len().max(ring + 1), Lane::default());
        self.lanes[ring].was_busy = records.len() >= self.ring_bytes / 4;
        let mut previous = None;
        for (_, record) in Records::new(records, ByteOrder::NATIVE) {
            if record.kind == RecordType::LOST {
                self.note(ring, previous);
                self.mark(ring);
            }
            previous = Some(record);
        }
        self.note(ring, previous);
    }

    fn note(&mut self, ring: usize, record: Option<Record<'_>>) {
        let Some(record) = record else { return };
        self.lanes[ring].last = match record.kind {
            RecordType::SAMPLE => self.events.sample(&record).ok().map(|(_, it)| (it.cpu, it.time)),
            _ => self.events.sample_id(&record).ok().map(|(_, it)| (it.cpu, it.time)),
        };
    }

    fn mark(&mut self, ring: usize) {
        if let Some((cpu, time)) = self.lanes[ring].last.take() {
            let event = &self.events[0];
            let id = event.ids.first().copied().unwrap_or(0);
            let trailer = SampleId { pid: -1, tid: -1, time, id, stream_id: id, cpu };
            let _ = Sideband::Lost { id, lost: 0 }.write(
                &trailer,
                &event.attr,
                ByteOrder::NATIVE,
                &mut self.marks,
            );
        }
    }

    /// The marks of this pass. `count_lost` asks the kernel for its total, which is too slow to do each time.
    pub fn finish_pass(&mut self, count_lost: impl FnOnce() -> u64) -> Vec<u8> {
        let busy: Vec<_> = (0..self.lanes.len()).filter(|&ring| self.lanes[ring].was_busy).collect();
        let lost = if busy.is_empty() { self.lost } else { count_lost() };
        if std::mem::replace(&mut self.lost, lost) < lost {
            busy.into_iter().for_each(|ring| self.mark(ring));
        }
        std::mem::take(&mut self.marks)
    }
}
