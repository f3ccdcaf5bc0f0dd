//! A recording's samples as slices: each stack lasts until its thread's next one.
//!
//! Workers reduce samples to numbered names, and the serial end of the pipeline opens and closes slices.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferf_abi::{AttrFlags, ByteOrder, EventType, Source, Words};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Error, Frame, FrameId, GAP_NAME, Options, Resolver, SampleContext, Summary, Visit};
use foldhash::HashMap;

use super::{Name, Track, Writer};

/// Writes the samples of some events. Returns their number, with the summary.
pub fn timeline(
    writer: &mut Writer<'_>,
    source: &mut dyn Source,
    options: &Options,
    events: &[usize],
    inlines: bool,
) -> Result<(u64, Summary), Error> {
    let texts = Texts::default();
    let new_worker = || {
        let mut worker =
            Worker { texts: &texts, options, inlines, frames: HashMap::default(), generation: 0, comm: None };
        move |visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>| {
            if let Some(context) = visit.sample.as_ref().filter(|context| events.contains(&context.index)) {
                worker.reduce(context, resolver, out);
            }
        }
    };
    let mut slicer =
        Slicer { writer, texts: &texts, names: Vec::new(), threads: BTreeMap::new(), samples: 0 };
    let summary = ordered::run(source, options, Samples::Amended, new_worker, |bytes| slicer.take(bytes))?;
    Ok((slicer.finish()?, summary))
}

/// The names that all workers have met, numbered.
#[derive(Default)]
struct Texts(Mutex<Numbered>);
type Numbered = (HashMap<Arc<str>, u64>, Vec<Arc<str>>);

impl Texts {
    fn lock(&self) -> MutexGuard<'_, Numbered> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn number(&self, text: Arc<str>) -> u64 {
        let (numbers, texts) = &mut *self.lock();
        *numbers.entry(text).or_insert_with_key(|text| {
            texts.push(text.clone());
            texts.len() as u64 - 1
        })
    }

    fn get(&self, number: u64) -> Arc<str> {
        self.lock().1[number as usize].clone()
    }
}

struct Worker<'a> {
    texts: &'a Texts,
    options: &'a Options,
    inlines: bool,
    /// Each frame's names, innermost first, and whether the filter wants it.
    frames: HashMap<FrameId, (Vec<u64>, bool)>,
    generation: u32,
    comm: Option<(Arc<str>, u64)>,
}

impl Worker<'_> {
    /// Appends words: the time, pid, tid, thread name, usual length and number of names; and then the names.
    fn reduce(&mut self, context: &SampleContext<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.generation, resolver.generation()) != resolver.generation() {
            self.frames.clear();
        }
        let instruction = resolver.instruction(context);
        if !self.options.filter.wants_task(context.task) || !self.names(instruction, resolver).1 {
            return;
        }
        let (sample, comm) = (context.sample, context.task.comm());
        let known = self.comm.take().filter(|(text, _)| **text == *comm);
        let comm = known.unwrap_or_else(|| ((*comm).into(), self.texts.number((*comm).into())));
        let comm = self.comm.insert(comm).1;
        let mut stack = Vec::new();
        resolver.stack(context, |entry| stack.push(entry.frame));
        stack.extend(stack.is_empty().then_some(instruction));
        let mut names = Vec::new();
        stack.into_iter().for_each(|frame| names.extend(&self.names(frame, resolver).0));
        let head = [
            sample.time,
            sample.pid as u64,
            sample.tid as u64,
            comm,
            usual_length(context),
            names.len() as u64,
        ];
        out.extend(head.into_iter().chain(names.into_iter().rev()).flat_map(u64::to_le_bytes));
    }

    fn names(&mut self, id: FrameId, resolver: &Resolver) -> &(Vec<u64>, bool) {
        self.frames.entry(id).or_insert_with(|| {
            let frame = resolver.frame(id);
            let symbol = frame.symbol().ok();
            let ([path, dso], name) =
                (frame.dso_names(symbol), symbol.map(|symbol| frame.symbol_name(symbol)));
            let is_wanted = self.options.filter.wants_code([&path, &dso], name.as_deref());
            let mut names = if self.inlines && name.is_some() { frame.inlines() } else { Vec::new() };
            names.push(name.unwrap_or_else(|| nameless(frame, &dso)));
            (names.into_iter().map(|name| self.texts.number(name)).collect(), is_wanted)
        })
    }
}

fn nameless(frame: Frame<'_>, dso: &str) -> Arc<str> {
    if frame.is_gap() { GAP_NAME.into() } else { ferf_analysis::binary_label(dso).into() }
}

/// The time from a sample to the next of a thread that keeps running, or 0 if the event does not tell.
fn usual_length(context: &SampleContext<'_, '_>) -> u64 {
    let attr = &context.event.attr;
    if attr.kind == EventType::SOFTWARE && attr.config < 2 || context.event.name == ferf_abi::WALL_CLOCK {
        context.sample.period
    } else if attr.flags.contains(AttrFlags::FREQ) {
        1_000_000_000 / attr.sample_period.max(1)
    } else {
        0
    }
}

struct Thread {
    track: Track,
    comm: u64,
    /// The open slices' names, outermost first.
    open: Vec<u64>,
    time: u64,
    length: u64,
}

struct Slicer<'a, 'w> {
    writer: &'a mut Writer<'w>,
    texts: &'a Texts,
    names: Vec<Option<Name>>,
    threads: BTreeMap<(i32, i32), Thread>,
    samples: u64,
}

impl Slicer<'_, '_> {
    fn take(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (mut words, mut stack) = (Words::new(bytes, ByteOrder::Little).iter(), Vec::new());
        while let [Some(time), Some(pid), Some(tid), Some(comm), Some(length), Some(count)] =
            [(); 6].map(|()| words.next())
        {
            stack.clear();
            stack.extend(words.by_ref().take(count as usize));
            let key = (pid as i32, tid as i32);
            let mut thread = self.thread(key, comm)?;
            let time = time.max(thread.time);
            // A thread that has missed a sample was not running.
            if thread.length != 0 && time - thread.time > thread.length.saturating_mul(2) {
                let end = thread.time + thread.length;
                self.close(&mut thread, 0, end)?;
            }
            let shared = thread.open.iter().zip(&stack).take_while(|(open, new)| open == new).count();
            self.close(&mut thread, shared, time)?;
            for &number in &stack[shared..] {
                let name = self.name(number);
                self.writer.begin(thread.track, time, name)?;
                thread.open.push(number);
            }
            self.threads.insert(key, Thread { time, length, ..thread });
            self.samples += 1;
        }
        Ok(())
    }

    fn thread(&mut self, key: (i32, i32), comm: u64) -> io::Result<Thread> {
        let known = self.threads.remove(&key);
        let track = match &known {
            Some(thread) if thread.comm == comm => thread.track,
            _ => self.writer.thread(key.0, key.1, &self.texts.get(comm))?,
        };
        let thread = known.unwrap_or(Thread { track, comm, open: Vec::new(), time: 0, length: 0 });
        Ok(Thread { comm, ..thread })
    }

    fn name(&mut self, number: u64) -> Name {
        self.names.resize(self.names.len().max(number as usize + 1), None);
        *self.names[number as usize].get_or_insert_with(|| self.writer.name(&self.texts.get(number)))
    }

    fn close(&mut self, thread: &mut Thread, kept: usize, time: u64) -> io::Result<()> {
        thread.open.drain(kept..).try_for_each(|_| self.writer.end(thread.track, time))
    }

    fn finish(mut self) -> io::Result<u64> {
        for mut thread in std::mem::take(&mut self.threads).into_values() {
            let end = thread.time.saturating_add(thread.length);
            self.close(&mut thread, 0, end)?;
        }
        Ok(self.samples)
    }
}
