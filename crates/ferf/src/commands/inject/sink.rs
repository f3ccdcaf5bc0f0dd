//! Writes a copy in the form that its place takes, whatever the form of the original.
//!
//! What a file has in its header, a pipe has in records, so build ids and BPF programs move between the two.

use std::collections::HashSet;
use std::io;

use ferf_abi::bpf::Catalog;
use ferf_abi::sideband::BuildId;
use ferf_abi::{ByteOrder, Chunk, Description, Record, RecordType};
use ferf_perfdata::{Feature, Form, Header, Output, Replacement, Writer};

pub struct Sink {
    writer: Writer,
    /// `None` for a pipe.
    replacement: Option<Replacement>,
    order: ByteOrder,
    bpf: Catalog,
    build_ids: HashSet<(Vec<u8>, Vec<u8>)>,
    waiting: Vec<u8>,
}

impl Sink {
    pub fn create(output: Output<'_>, header: Header, description: &Description) -> anyhow::Result<Self> {
        let replacement = match output {
            Output::File(path) => Replacement::of(path)?,
            _ => None,
        };
        let Header { mut features, order, form, .. } = header;
        let build_ids = features.build_ids.take().unwrap_or_default().0;
        features.auxtrace_index.iter_mut().for_each(|index| index.0.clear());
        let mut waiting = Vec::new();
        if replacement.is_none() {
            features.auxtrace_index = None;
            features.set_bpf(&Catalog::default(), order);
            if form != Form::Pipe {
                description.bpf.write_records(order, &mut waiting);
            }
        }
        let output = replacement.as_ref().map_or(output, |new| Output::File(new.path()));
        let writer = Writer::create(output, order, &description.events, features, None)?;
        let bpf = description.bpf.clone();
        let mut sink = Self { writer, replacement, order, bpf, build_ids: HashSet::new(), waiting };
        build_ids.into_iter().for_each(|entry| sink.add_build_id(entry));
        Ok(sink)
    }

    pub fn write(&mut self, chunk: &Chunk) -> io::Result<()> {
        for (_, record) in chunk.records(self.order) {
            match record.kind {
                // The writer has made its own.
                RecordType::HEADER_ATTR | RecordType::HEADER_TRACING_DATA => {}
                RecordType::HEADER_FEATURE => self.add_feature(&record),
                RecordType::HEADER_BUILD_ID => {
                    BuildId::parse(&record).into_iter().for_each(|entry| self.add_build_id(entry));
                }
                RecordType::AUXTRACE => {
                    self.flush()?;
                    self.writer.write_trace(record.bytes, &chunk.trace)?;
                }
                _ => self.waiting.extend_from_slice(record.bytes),
            }
        }
        self.flush()
    }

    /// Completes the copy. Only now does a file take the place of an earlier one.
    pub fn finish(mut self) -> anyhow::Result<()> {
        self.flush()?;
        if !self.bpf.programs().is_empty() {
            self.writer.features_mut().set_bpf(&self.bpf, self.order);
        }
        self.writer.finish()?;
        Ok(self.replacement.map_or(Ok(()), Replacement::commit)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        let written = self.writer.write(&self.waiting);
        self.waiting.clear();
        written
    }

    fn add_feature(&mut self, record: &Record<'_>) {
        let is_it = |feature: Feature| record.body().u64() == Ok(feature.0.into());
        if is_it(Feature::BPF_PROG_INFO) || is_it(Feature::BPF_BTF) {
            // One that is damaged is copied as it is.
            let _ = self.bpf.note(record);
            self.waiting.extend_from_slice(record.bytes);
        }
    }

    fn add_build_id(&mut self, entry: BuildId) {
        if !self.build_ids.insert((entry.path.clone(), entry.id.clone())) {
            return;
        }
        match self.replacement {
            Some(_) => self.writer.features_mut().build_ids.get_or_insert_default().0.push(entry),
            // Its path came in a record of much the same size.
            None => _ = entry.write(self.order, &mut self.waiting),
        }
    }
}
