//! `inject --itrace`: the records in time order, with samples in place of the trace.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use ferf_abi::{Chunk, Damage, Description, Record, RecordType, Sample, Source};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Error, Options, Resolver, Summary, Tracer, Visit};
use ferf_perfdata::Reader;
use ferf_views::notes;

use crate::output;

const OF_TRACE: [RecordType; 5] = [
    RecordType::AUXTRACE,
    RecordType::AUXTRACE_INFO,
    RecordType::AUX,
    RecordType::ITRACE_START,
    RecordType::FINISHED_ROUND,
];

/// The analysis gives its output when it likes, so it has a thread of its own.
pub struct Decoded {
    description: Description,
    chunks: Receiver<Vec<u8>>,
    analysis: Option<JoinHandle<Result<Summary, Error>>>,
}

impl Decoded {
    /// With `strips`, the recording's own samples are left out.
    pub fn start(mut reader: Reader, tracer: Arc<Tracer>, strips: bool) -> io::Result<Self> {
        let (description, (sender, chunks)) = (reader.description().clone(), sync_channel(4));
        let (order, options) = (description.order, Options { tracer: Some(tracer), ..Options::default() });
        let events = description.events.clone();
        let copy = move |visit: &Visit<'_, '_>, _: &mut Resolver, out: &mut Vec<u8>| match visit.sample {
            Some(context) if context.traced.is_none() && strips => {}
            Some(context)
                if context.traced.is_some() || events.index_of(&visit.record) != Ok(context.index) =>
            {
                let id = context.event.ids[0];
                // Only a recorded sample that was nearly too large before it gained a stack does not fit.
                if !(Sample { id, stream_id: id, ..*context.sample }).write(&context.event.attr, order, out) {
                    out.extend_from_slice(visit.record.bytes);
                }
            }
            _ if OF_TRACE.contains(&visit.record.kind) => {}
            _ => out.extend_from_slice(visit.record.bytes),
        };
        let send = move |records: &[u8]| {
            let mut records = records.to_vec();
            let _always_fits = Record::write(&mut records, order, RecordType::FINISHED_ROUND, 0, |_| {});
            sender.send(records).map_err(|_| io::ErrorKind::BrokenPipe.into())
        };
        let run = move || ordered::run(&mut reader, &options, Samples::AsRecorded, || copy.clone(), send);
        Ok(Self { description, chunks, analysis: Some(std::thread::Builder::new().spawn(run)?) })
    }
}

impl Source for Decoded {
    fn description(&self) -> &Description {
        &self.description
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        if let Ok(records) = self.chunks.recv() {
            *chunk = records.into();
            return Ok(true);
        }
        let Some(analysis) = self.analysis.take() else { return Ok(false) };
        let outcome = analysis.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let summary = outcome.map_err(|error| Damage { offset: 0, cause: error.to_string() })?;
        output::warn(notes::about_input(&Summary { damage: None, ..summary.clone() }));
        summary.damage.map_or(Ok(false), Err)
    }
}
