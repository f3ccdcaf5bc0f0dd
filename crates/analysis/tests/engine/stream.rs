//! Made-up recordings, held in memory.

use std::sync::Arc;

use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::*;

const ORDER: ByteOrder = ByteOrder::Big;

pub fn attr() -> Attr {
    Attr {
        kind: EventType::SOFTWARE,
        sample_type: SampleType::IP
            | SampleType::TID
            | SampleType::TIME
            | SampleType::PERIOD
            | SampleType::CALLCHAIN,
        flags: AttrFlags::SAMPLE_ID_ALL,
        ..Attr::default()
    }
}

pub fn words(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    values.into_iter().flat_map(u64::to_be_bytes).collect()
}

pub fn sample(attr: &Attr, (pid, tid): (i32, i32), time: u64, period: u64, chain: &[u64]) -> Vec<u8> {
    let (callchain, mut out) = (words(chain.iter().copied()), Vec::new());
    let ip = chain.iter().copied().find(|&word| word < context::MAX).unwrap_or(0);
    let misc = CpuMode::User as u16;
    let sample = Sample {
        misc,
        ip,
        pid,
        tid,
        time,
        period,
        callchain: Words::new(&callchain, ORDER),
        ..Sample::default()
    };
    assert!(sample.write(attr, ORDER, &mut out));
    out
}

pub fn sideband(record: Sideband<'_>, tid: i32, time: u64) -> Vec<u8> {
    let mut out = Vec::new();
    assert!(record.write(&SampleId { pid: tid, tid, time, ..SampleId::default() }, &attr(), ORDER, &mut out));
    out
}

pub fn mmap(pid: i32, time: u64, start: u64, len: u64, path: &str) -> Vec<u8> {
    let (mode, identity, path) = (CpuMode::User, FileIdentity::None, path.as_bytes());
    let mmap = Mmap {
        mode,
        pid,
        tid: pid,
        start,
        len,
        pgoff: 0x1000,
        identity,
        prot: 5,
        flags: 0,
        is_code: true,
        path,
    };
    sideband(Sideband::Mmap(mmap), pid, time)
}

pub fn round() -> Vec<u8> {
    let mut out = Vec::new();
    assert!(Record::write(&mut out, ORDER, RecordType::FINISHED_ROUND, 0, |_| {}));
    out
}

#[derive(Clone)]
pub struct Stream {
    description: Description,
    chunks: Arc<Vec<Vec<u8>>>,
    next: usize,
}

impl Stream {
    pub fn new(attr: Attr, records: &[Vec<u8>], records_per_chunk: usize) -> Self {
        let events = EventSet::new(vec![Event { attr, name: "made-up".into(), ids: vec![1], group: None }]);
        let description = Description { order: ORDER, events, ..Description::default() };
        Self {
            description,
            chunks: Arc::new(records.chunks(records_per_chunk).map(<[_]>::concat).collect()),
            next: 0,
        }
    }
}

impl Source for Stream {
    fn description(&self) -> &Description {
        &self.description
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        let Some(bytes) = self.chunks.get(self.next) else { return Ok(false) };
        self.next += 1;
        chunk.buffer.clone_from(bytes);
        chunk.filled = 0..bytes.len();
        Ok(true)
    }

    fn reopen(&self) -> Option<Box<dyn Source>> {
        Some(Box::new(Self { next: 0, ..self.clone() }))
    }

    fn progress(&self) -> Option<f64> {
        Some(self.next as f64 / self.chunks.len() as f64)
    }
}
