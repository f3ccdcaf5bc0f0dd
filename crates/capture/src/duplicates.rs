//! Keeps one stream of records from a thread that has both inherited events and been given its own.

use ferf_abi::{ByteOrder, EventSet, Record, RecordType, Sideband, misc};
use foldhash::HashMap;

/// For each thread, ring and event, the first id to report is the one that counts.
pub(crate) struct Duplicates {
    events: EventSet,
    chosen: HashMap<i32, HashMap<(usize, usize), u64>>,
    /// Threads that exited in this pass over the rings, and in the last. Other rings may hold more of them.
    exited: [Vec<i32>; 2],
}

impl Duplicates {
    /// The events' records must carry their ids.
    pub fn new(events: EventSet) -> Self {
        Self { events, chosen: HashMap::default(), exited: Default::default() }
    }

    /// Moves the records to keep, all from one ring, to the front, and returns their length.
    pub fn remove(&mut self, ring: usize, records: &mut [u8]) -> usize {
        retain(records, |record| self.is_chosen(ring, record))
    }

    /// Ends a pass over the rings, and forgets threads whose numbers may be used again.
    pub fn end_pass(&mut self) {
        self.exited.swap(0, 1);
        self.exited[0].drain(..).for_each(|tid| _ = self.chosen.remove(&tid));
    }

    fn is_chosen(&mut self, ring: usize, record: &Record<'_>) -> bool {
        let origin = match record.kind {
            RecordType::LOST | RecordType::LOST_SAMPLES => return true,
            RecordType::SAMPLE => self.events.sample(record).map(|(event, by)| (event, by.tid, by.id)),
            _ => self.events.sample_id(record).map(|(event, by)| (event, by.tid, by.id)),
        };
        let Ok((event, tid, id)) = origin else { return true };
        if record.kind == RecordType::COMM && record.misc & misc::COMM_EXEC != 0 {
            // The thread that ran exec has taken its leader's number, and brought its own events.
            self.chosen.remove(&tid);
        }
        if let Ok(Some(Sideband::Exit(task))) = Sideband::parse(record) {
            self.exited[0].push(task.tid);
        }
        *self.chosen.entry(tid).or_default().entry((ring, event)).or_insert(id) == id
    }
}

/// Moves the wanted records to the front, and returns their length.
pub(crate) fn retain(records: &mut [u8], mut is_wanted: impl FnMut(&Record<'_>) -> bool) -> usize {
    let (mut read, mut kept) = (0, 0);
    while let Ok(record) = Record::parse(&records[read..], ByteOrder::NATIVE) {
        let len = record.bytes.len();
        if is_wanted(&record) {
            if kept != read {
                records.copy_within(read..read + len, kept);
            }
            kept += len;
        }
        read += len;
    }
    kept
}
