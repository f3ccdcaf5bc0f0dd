//! A recording's samples as slices: each stack lasts until its thread's next one, and a trace's branches open and
//! close [`Calls`].
//!
//! Workers reduce samples to numbered names, and the serial end of the pipeline opens and closes slices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferf_abi::decoded::TraceError;
use ferf_abi::{AttrFlags, ByteOrder, EventType, RecordType, Sideband, Source, Words, printable};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{
    BranchFlags, Error, Frame, FrameId, GAP_NAME, Options, Resolver, SampleContext, Summary, Task, Visit,
};
use foldhash::HashMap;

use super::calls::{Calls, Transfer};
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
    let branches =
        options.tracer.as_ref().and_then(|tracer| tracer.branch_event()).filter(|it| events.contains(it));
    let new_worker = || {
        let mut worker = Worker {
            texts: &texts,
            options,
            inlines: inlines && branches.is_none(),
            branches,
            frames: HashMap::default(),
            generation: 0,
            comm: None,
        };
        move |visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>| match &visit.sample {
            Some(context) if events.contains(&context.index) => worker.reduce(context, resolver, out),
            None if worker.branches.is_some() => worker.reduce_break(visit, out),
            _ => {}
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

/// The kinds of message from a worker. Each is the words of its kind, time, pid, tid, thread name, a value and a
/// count, and then that many more.
mod kind {
    /// The value is its usual length, and the rest are its names from the outermost in.
    pub const STACK: u64 = 0;
    /// The value is the count of instructions, and the rest are as in a `Transfer`.
    pub const TRANSFER: u64 = 1;
    /// The value names the cause.
    pub const GAP: u64 = 2;
    pub const EXEC: u64 = 3;
}

struct Named {
    /// Innermost first.
    names: Vec<u64>,
    is_wanted: bool,
    is_entry: bool,
}

struct Worker<'a> {
    texts: &'a Texts,
    options: &'a Options,
    inlines: bool,
    /// The event of a trace's branches, if that is shown.
    branches: Option<usize>,
    frames: HashMap<FrameId, Named>,
    generation: u32,
    comm: Option<(Arc<str>, u64)>,
}

impl Worker<'_> {
    fn reduce(&mut self, context: &SampleContext<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.generation, resolver.generation()) != resolver.generation() {
            self.frames.clear();
        }
        let (sample, instruction) = (context.sample, resolver.instruction(context));
        if let Some(traced) = context.traced.filter(|_| self.branches == Some(context.index)) {
            let from = self.named(instruction, resolver).names[0];
            let target = resolver.target(context);
            let to = self.named(target, resolver);
            let resume = sample.ip.wrapping_add(traced.len.into());
            let rest =
                [traced.flags.bits().into(), from, to.names[0], sample.addr, to.is_entry.into(), resume];
            let is_jump =
                (BranchFlags::BRANCH | BranchFlags::CONDITIONAL | BranchFlags::IN_TX).contains(traced.flags);
            if !is_jump || from != to.names[0] {
                self.send(out, context.task, [kind::TRANSFER, sample.time, traced.executed], &rest);
            }
        } else if self.named(instruction, resolver).is_wanted {
            let (mut stack, mut names) = (Vec::new(), Vec::new());
            resolver.stack(context, |entry| stack.push(entry.frame));
            stack.extend(stack.is_empty().then_some(instruction));
            stack.into_iter().for_each(|frame| names.extend(&self.named(frame, resolver).names));
            names.reverse();
            self.send(out, context.task, [kind::STACK, sample.time, usual_length(context)], &names);
        }
    }

    /// Passes on a record after which no call is open.
    fn reduce_break(&mut self, visit: &Visit<'_, '_>, out: &mut Vec<u8>) {
        if visit.record.kind == RecordType::AUXTRACE_ERROR
            && let Ok(error) = TraceError::parse(&visit.record)
            && self.options.filter.wants_place(error.cpu, error.time)
        {
            let cause = self.texts.number(printable(error.message).into());
            self.send(out, &visit.task.other(error.pid, error.tid), [kind::GAP, error.time, cause], &[]);
        } else if let Ok(Some(Sideband::Comm(comm))) = Sideband::parse(&visit.record)
            && comm.is_exec
        {
            self.send(out, &visit.task.other(comm.pid, comm.tid), [kind::EXEC, 0, 0], &[]);
        }
    }

    fn send(&mut self, out: &mut Vec<u8>, task: &Task<'_>, [kind, time, value]: [u64; 3], rest: &[u64]) {
        if !self.options.filter.wants_task(task) {
            return;
        }
        let comm = task.comm();
        let known = self.comm.take().filter(|(text, _)| **text == *comm);
        let comm = known.unwrap_or_else(|| ((*comm).into(), self.texts.number((*comm).into())));
        let head = [
            kind,
            time,
            task.pid as u64,
            task.tid as u64,
            self.comm.insert(comm).1,
            value,
            rest.len() as u64,
        ];
        out.extend(head.iter().chain(rest).flat_map(|word| word.to_le_bytes()));
    }

    fn named(&mut self, id: FrameId, resolver: &Resolver) -> &Named {
        self.frames.entry(id).or_insert_with(|| {
            let frame = resolver.frame(id);
            let symbol = frame.symbol().ok();
            let ([path, dso], name) =
                (frame.dso_names(symbol), symbol.map(|symbol| frame.symbol_name(symbol)));
            let is_wanted = self.options.filter.wants_code([&path, &dso], name.as_deref());
            let mut names = if self.inlines && name.is_some() { frame.inlines() } else { Vec::new() };
            names.push(name.unwrap_or_else(|| nameless(frame, &dso)));
            let names = names.into_iter().map(|name| self.texts.number(name)).collect();
            Named { names, is_wanted, is_entry: symbol.is_none_or(|symbol| symbol.start == frame.offset) }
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
    /// The open slices of the last stack, outermost first, with its time and its usual length.
    open: Vec<Name>,
    time: u64,
    length: u64,
    calls: Calls,
}

impl Thread {
    fn show(&mut self, writer: &mut Writer<'_>, stack: &[Name], time: u64, length: u64) -> io::Result<()> {
        let time = time.max(self.time);
        // A thread that has missed a sample was not running.
        if self.length != 0 && time - self.time > self.length.saturating_mul(2) {
            self.close(writer, 0, self.time + self.length)?;
        }
        let shared = self.open.iter().zip(stack).take_while(|(open, new)| open == new).count();
        self.close(writer, shared, time)?;
        self.open.extend(&stack[shared..]);
        (self.time, self.length) = (time, length);
        stack[shared..].iter().try_for_each(|&name| writer.begin(self.track, time, name))
    }

    fn close(&mut self, writer: &mut Writer<'_>, kept: usize, time: u64) -> io::Result<()> {
        self.open.drain(kept..).try_for_each(|_| writer.end(self.track, time))
    }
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
        let (mut words, mut rest, mut stack) =
            (Words::new(bytes, ByteOrder::Little).iter(), Vec::new(), Vec::new());
        while words.len() != 0 {
            let [kind, time, pid, tid, comm, value, count] = [(); 7].map(|()| words.next().unwrap_or(0));
            let key = (pid as i32, tid as i32);
            if kind == kind::EXEC && !self.threads.contains_key(&key) {
                continue;
            }
            rest.clear();
            rest.extend(words.by_ref().take(count as usize));
            stack.clear();
            let numbers = if kind == kind::TRANSFER { &rest[1..3] } else { &rest };
            stack.extend(numbers.iter().map(|&number| self.name(number)));
            let mut describe = || self.writer.thread(key.0, key.1, &self.texts.get(comm));
            let thread = match self.threads.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(entry) => {
                    let track = describe()?;
                    entry.insert(Thread {
                        track,
                        comm,
                        open: Vec::new(),
                        time: 0,
                        length: 0,
                        calls: Calls::new(track),
                    })
                }
            };
            if std::mem::replace(&mut thread.comm, comm) != comm {
                describe()?;
            }
            match (kind, &rest[..]) {
                (kind::STACK, _) => thread.show(self.writer, &stack, time, value)?,
                (kind::TRANSFER, &[flags, _, _, target, is_entry, resume]) => {
                    let (flags, is_entry) = (BranchFlags::from_bits_retain(flags as u32), is_entry != 0);
                    let (from, to) = (stack[0], stack[1]);
                    let transfer =
                        Transfer { time, executed: value, flags, from, to, target, is_entry, resume };
                    thread.calls.take(self.writer, &transfer)?;
                }
                (kind::GAP, _) => thread.calls.lose(self.writer, time, &self.texts.get(value))?,
                _ => thread.calls.finish(self.writer)?,
            }
            self.samples += 1;
        }
        Ok(())
    }

    fn name(&mut self, number: u64) -> Name {
        self.names.resize(self.names.len().max(number as usize + 1), None);
        *self.names[number as usize].get_or_insert_with(|| self.writer.name(&self.texts.get(number)))
    }

    fn finish(self) -> io::Result<u64> {
        for mut thread in self.threads.into_values() {
            thread.close(self.writer, 0, thread.time.saturating_add(thread.length))?;
            thread.calls.finish(self.writer)?;
        }
        Ok(self.samples)
    }
}
