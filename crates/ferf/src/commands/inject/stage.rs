//! Makes a source of another and of an edit to its records, so that edits can be chained.

use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use ferf_abi::{Chunk, Damage, Description, Record, Source};

/// An edit to a stream of records.
pub trait Stage: Send + 'static {
    /// Appends what is to stand in the record's place.
    fn pass(&mut self, record: &Record<'_>, out: &mut Vec<u8>) -> anyhow::Result<()>;

    /// Appends what is still held back at the end.
    fn finish(&mut self, _out: &mut Vec<u8>) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Why a stage gave up. A source can tell only of damage, after which what was read is still worth keeping.
#[derive(Clone, Default)]
pub struct Failure(Arc<Mutex<Option<anyhow::Error>>>);

impl Failure {
    pub fn check(&self) -> anyhow::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    fn note(&self, error: anyhow::Error) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }
}

/// The records of `source`, as `stage` edits them if there is one. They end early if it fails.
pub fn after(source: Box<dyn Source>, stage: Option<impl Stage>, failure: &Failure) -> Box<dyn Source> {
    let Some(stage) = stage else { return source };
    Box::new(Staged { source, stage, failure: failure.clone(), spare: Vec::new(), end: None })
}

struct Staged<S> {
    source: Box<dyn Source>,
    stage: S,
    failure: Failure,
    spare: Vec<u8>,
    /// How the source ended, once it has.
    end: Option<Result<bool, Damage>>,
}

impl<S: Stage> Source for Staged<S> {
    fn description(&self) -> &Description {
        self.source.description()
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        if let Some(end) = &self.end {
            return end.clone();
        }
        let (order, out) = (self.source.description().order, &mut self.spare);
        out.clear();
        let edited = match self.source.fill(chunk) {
            // A piece of trace goes with its one record.
            Ok(true) if !chunk.trace.is_empty() => return Ok(true),
            Ok(true) => chunk.records(order).try_for_each(|(_, record)| self.stage.pass(&record, out)),
            end => {
                self.end = Some(end);
                chunk.trace.clear();
                self.stage.finish(out)
            }
        };
        if let Err(error) = edited {
            self.failure.note(error);
            self.end = Some(Ok(false));
            return Ok(false);
        }
        mem::swap(&mut chunk.buffer, out);
        chunk.filled = 0..chunk.buffer.len();
        Ok(true)
    }
}
