//! Runs workers over the sequencer's batches, and puts what they produce back in order.
//!
//! The sequencer has no thread of its own. Workers take turns at it, so each works on bytes that are
//! still in its cache, and input is read no faster than it is used.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use crate::Options;
use crate::sequencer::{Batch, Sequencer};

/// Bytes that may wait for an earlier batch before the workers that made them stop.
const MAX_WAITING_BYTES: usize = 8 << 20;

/// Why an analysis could not be finished. Damaged input is not an error: see [`crate::Summary`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The workers could not be started.
    #[error("cannot start worker threads; lower --num-threads or raise the process limit")]
    Threads(#[from] ThreadPoolBuildError),
    /// The output could not be written.
    #[error("cannot write the output")]
    Output(#[from] io::Error),
}

pub(crate) fn start_workers(options: &Options) -> Result<ThreadPool, Error> {
    Ok(ThreadPoolBuilder::new()
        .num_threads(options.workers())
        .thread_name(|index| format!("ferf-worker-{index}"))
        .build()?)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives every batch to one worker, and returns the workers. The first error stops them all.
pub(crate) fn run<W: Send>(
    pool: &ThreadPool,
    sequencer: &mut Sequencer<'_>,
    new_worker: impl Fn() -> W + Sync,
    work: impl Fn(&mut W, &Batch) -> io::Result<()> + Sync,
) -> io::Result<Vec<W>> {
    let (sequencer, has_failed) = (Mutex::new(sequencer), AtomicBool::new(false));
    let next_batch = || Some(lock(&sequencer)).filter(|_| !has_failed.load(Ordering::Relaxed))?.next_batch();
    let workers = pool.broadcast(|_| {
        let mut worker = new_worker();
        while let Some(batch) = next_batch() {
            work(&mut worker, &batch).inspect_err(|_| has_failed.store(true, Ordering::Relaxed))?;
        }
        Ok(worker)
    });
    workers.into_iter().collect()
}

struct Turns<T> {
    next: u64,
    waiting: BTreeMap<u64, Vec<T>>,
    waiting_bytes: usize,
    spare: Vec<Vec<T>>,
    has_failed: bool,
}

/// Passes each batch's output to a sink in the order of the batches.
pub(crate) struct InOrder<T, S> {
    sink: Mutex<S>,
    turns: Mutex<Turns<T>>,
    advanced: Condvar,
}

impl<T, S: FnMut(&[T]) -> io::Result<()>> InOrder<T, S> {
    pub fn new(sink: S) -> Self {
        let turns = Turns {
            next: 0,
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            spare: Vec::new(),
            has_failed: false,
        };
        Self { sink: Mutex::new(sink), turns: Mutex::new(turns), advanced: Condvar::new() }
    }

    /// Takes a batch's output and leaves an empty buffer. A worker that is ahead leaves it for whoever catches up.
    pub fn submit(&self, index: u64, output: &mut Vec<T>) -> io::Result<()> {
        let must_wait = |turns: &mut Turns<T>| {
            turns.next != index && turns.waiting_bytes > MAX_WAITING_BYTES && !turns.has_failed
        };
        let mut turns =
            self.advanced.wait_while(lock(&self.turns), must_wait).unwrap_or_else(PoisonError::into_inner);
        if turns.next != index {
            turns.waiting_bytes += size_of_val(&output[..]);
            let spare = turns.spare.pop().unwrap_or_default();
            turns.waiting.insert(index, std::mem::replace(output, spare));
            return Ok(());
        }
        loop {
            drop(turns);
            let written = if output.is_empty() { Ok(()) } else { lock(&self.sink)(output) };
            output.clear();
            turns = lock(&self.turns);
            turns.has_failed |= written.is_err();
            self.advanced.notify_all();
            written?;
            turns.next += 1;
            let next = turns.next;
            let Some(waiting) = turns.waiting.remove(&next) else { return Ok(()) };
            turns.waiting_bytes -= size_of_val(&waiting[..]);
            turns.spare.push(std::mem::replace(output, waiting));
        }
    }
}
