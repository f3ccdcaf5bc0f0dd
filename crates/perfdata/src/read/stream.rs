//! The records of one file or pipe, with compressed ones replaced by their contents.

use std::io::{self, Read};

use ferf_abi::{ByteOrder, Chunk, Damage, Malformed, Record, RecordType};
use zstd::stream::raw::{Decoder, Operation};

use super::framer::{CHUNK_SIZE, Framer};
use super::input::Input;

const COMPRESSED: [RecordType; 2] = [RecordType::COMPRESSED, RecordType::COMPRESSED2];
const WITH_PAYLOAD: [RecordType; 2] = [RecordType::AUXTRACE, RecordType::HEADER_TRACING_DATA];

/// Where a stream's records are, and how to read them.
#[derive(Clone)]
pub struct Plan {
    pub input: Input,
    pub order: ByteOrder,
    /// The offset of the first record.
    pub offset: u64,
    /// The offset at which the header says that the records end.
    pub declared_end: Option<u64>,
    pub read_size: usize,
    /// Rounds promise nothing about the records of other files.
    pub drops_rounds: bool,
    /// The file's name, if it is one of several.
    pub name: Option<String>,
}

impl Plan {
    pub fn new(input: Input, order: ByteOrder, offset: u64) -> Self {
        Self {
            input,
            order,
            offset,
            declared_end: None,
            read_size: CHUNK_SIZE,
            drops_rounds: false,
            name: None,
        }
    }

    fn dropped(&self) -> &'static [RecordType] {
        if self.drops_rounds { &[RecordType::FINISHED_ROUND] } else { &[] }
    }
}

/// What is delivered besides plain records.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub compressed_records: bool,
    pub traces: bool,
}

pub struct Stream {
    /// Its input and offset advance as records are read.
    plan: Plan,
    framer: Framer,
    /// The size of the payload that follows the last record.
    payload: u64,
    inflater: Option<Inflater>,
}

impl Stream {
    /// `read_ahead` is what has already been taken from the plan's input.
    pub fn new(plan: Plan, read_ahead: Vec<u8>) -> Self {
        let solitary = [&COMPRESSED, &WITH_PAYLOAD, plan.dropped()].concat();
        let framer = Framer::new(plan.order, plan.read_size, &solitary, read_ahead);
        Self { plan, framer, payload: 0, inflater: None }
    }

    /// What has been taken from the input, and not delivered.
    pub fn held(&self) -> &[u8] {
        self.framer.held()
    }

    /// The number of bytes that have not been delivered, if it is known.
    pub fn remaining(&self) -> Option<u64> {
        Some(self.plan.input.remaining()? + self.framer.held().len() as u64)
    }

    /// As [`ferf_abi::Source::fill`].
    pub fn fill(&mut self, chunk: &mut Chunk, extras: Extras) -> Result<bool, Damage> {
        chunk.trace.clear();
        loop {
            let is_inflated = self.inflate(chunk)?;
            if !is_inflated && !self.read(chunk)? {
                return self.check_end().map(|()| false);
            }
            let offset = chunk.offset;
            let first =
                Record::parse(chunk.bytes(), self.plan.order).map_err(|cause| self.damage(offset, cause))?;
            if self.plan.dropped().contains(&first.kind) {
                continue;
            }
            if is_inflated {
                return Ok(true);
            }
            let bad_record = |cause| format!("a record cannot be read: {cause}");
            self.payload = payload_size(&first).map_err(|cause| self.damage(offset, bad_record(cause)))?;
            if extras.traces && first.kind == RecordType::AUXTRACE {
                return self.read_trace(&mut chunk.trace).map(|()| true);
            }
            if !COMPRESSED.contains(&first.kind) {
                return Ok(true);
            }
            let compressed =
                compressed_bytes(&first).map_err(|cause| self.damage(offset, bad_record(cause)))?;
            self.start_inflating(compressed, offset).map_err(|cause| self.damage(offset, cause))?;
            if extras.compressed_records {
                return Ok(true);
            }
        }
    }

    /// Takes as much of the payload as there is. If that is not all, the next read reports the damage.
    fn read_trace(&mut self, trace: &mut Vec<u8>) -> Result<(), Damage> {
        trace.reserve(self.payload.min(self.remaining().unwrap_or(0)) as usize);
        let read = self.framer.held().chain(&mut self.plan.input).take(self.payload).read_to_end(trace);
        let count = read.map_err(|cause| self.damage(self.plan.offset, cause))? as u64;
        self.framer.discard(count);
        self.plan.offset += count;
        self.payload -= count;
        Ok(())
    }

    fn read(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        let payload = std::mem::take(&mut self.payload);
        let skipped = self.plan.input.skip(self.framer.discard(payload));
        if !skipped.map_err(|cause| self.damage(self.plan.offset, cause))? {
            return Err(
                self.damage(self.plan.offset, format!("the data ends inside a payload of {payload} bytes"))
            );
        }
        self.plan.offset += payload;
        let run = self.framer.next_run(&mut chunk.buffer, |buffer| self.plan.input.read(buffer));
        let run = run.map_err(|cause| self.damage(self.plan.offset, cause))?;
        (chunk.filled, chunk.offset, chunk.is_inflated) = (0..run, self.plan.offset, false);
        self.plan.offset += run as u64;
        Ok(run != 0)
    }

    fn start_inflating(&mut self, compressed: &[u8], offset: u64) -> io::Result<()> {
        let inflater = match &mut self.inflater {
            Some(inflater) => inflater,
            none => none.insert(Inflater {
                decoder: Decoder::new()?,
                framer: Framer::new(self.plan.order, self.plan.read_size, self.plan.dropped(), Vec::new()),
                compressed: Vec::new(),
                consumed: 0,
                offset,
            }),
        };
        compressed.clone_into(&mut inflater.compressed);
        (inflater.consumed, inflater.offset) = (0, offset);
        Ok(())
    }

    fn inflate(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        let Some(Inflater { decoder, framer, compressed, consumed, offset }) = &mut self.inflater else {
            return Ok(false);
        };
        let run = framer.next_run(&mut chunk.buffer, |buffer| {
            loop {
                let status = decoder.run_on_buffers(&compressed[*consumed..], buffer)?;
                *consumed += status.bytes_read;
                if status.bytes_written != 0 || status.bytes_read == 0 {
                    return Ok(status.bytes_written);
                }
            }
        });
        (chunk.offset, chunk.is_inflated) = (*offset, true);
        let run = run.map_err(|cause| self.damage(chunk.offset, format!("in compressed data: {cause}")))?;
        chunk.filled = 0..run;
        Ok(run != 0)
    }

    fn check_end(&self) -> Result<(), Damage> {
        let (offset, held) = (self.plan.offset, self.framer.held().len() as u64);
        let missing = self.plan.declared_end.map_or(0, |end| end.saturating_sub(offset + held));
        match &self.inflater {
            _ if missing != 0 => {
                Err(self
                    .damage(offset, format!("the file is cut short: {missing} bytes of records are missing")))
            }
            _ if held != 0 => Err(self.damage(offset, "the data ends inside a record")),
            Some(inflater) if !inflater.framer.held().is_empty() => {
                Err(self.damage(inflater.offset, "the compressed data ends inside a record"))
            }
            _ => Ok(()),
        }
    }

    fn damage(&self, offset: u64, cause: impl ToString) -> Damage {
        let place = self.plan.name.as_ref().map(|name| format!("in {name}, ")).unwrap_or_default();
        Damage { offset, cause: place + &cause.to_string() }
    }
}

/// One zstd stream runs through all of a file's compressed records, and its records may straddle them.
struct Inflater {
    decoder: Decoder<'static>,
    framer: Framer,
    /// The latest compressed record: its contents, how much of them is decoded, and its offset.
    compressed: Vec<u8>,
    consumed: usize,
    offset: u64,
}

/// The number of bytes that follow a record without counting toward its size.
pub fn payload_size(record: &Record<'_>) -> Result<u64, Malformed> {
    match record.kind {
        RecordType::AUXTRACE => record.body().u64(),
        RecordType::HEADER_TRACING_DATA => record.body().u32().map(u64::from),
        _ => Ok(0),
    }
}

fn compressed_bytes<'a>(record: &Record<'a>) -> Result<&'a [u8], Malformed> {
    let mut body = record.body();
    let size = if record.kind == RecordType::COMPRESSED2 { body.u64()? } else { body.rest().len() as u64 };
    body.bytes(size)
}
