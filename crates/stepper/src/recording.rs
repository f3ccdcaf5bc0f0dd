//! Events, turned into the records and packets of a Processor Trace recording.
//!
//! Its clock is made up, since stepping takes thousands of times as long as what is stepped.

use std::collections::BTreeMap;
use std::io;

use ferf_abi::auxtrace::{AuxTrace, PtInfo, SwitchSource, TscConversion};
use ferf_abi::sideband::{self, Comm, Switch};
use ferf_abi::{
    Attr, AttrFlags, ByteOrder, Chunk, EventType, Record, RecordType, SampleId, SampleType, Sideband,
};
use ferf_events::pt::{self, Capabilities, Term};
use ferf_intel_pt::{Choices, Encoder, Timing};

use crate::{Event, Instruction, Task};

const ORDER: ByteOrder = ByteOrder::NATIVE;
/// Any number past the fixed types would do.
const PT_TYPE: EventType = EventType(8);
const TRACER_ID: u64 = 1;
const TRACKER_ID: u64 = 2;
/// The core and the time-stamp counter run at 1 GHz, and the crystal clock at 25 MHz.
const CORE_RATIO: u8 = 10;
const TSC_PER_CTC: (u32, u32) = (40, 1);
const TICKS_ARE_NANOSECONDS: TscConversion = TscConversion { shift: 10, mult: 1 << 10, zero: 0 };
const START: u64 = 1_000_000_000;
const KERNEL_VISIT: u64 = 1000;
/// What is held is written once the clock has run this long.
const ROUND: u64 = 1_000_000;

/// Takes records; or an AUXTRACE record and its trace.
type Sink<'a> = &'a mut dyn FnMut(&Chunk) -> io::Result<()>;

/// What a recording came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Instructions that were traced.
    pub instructions: u64,
    /// Places at which some were missed.
    pub gaps: u64,
    /// Programs that were not 64-bit ones.
    pub foreign_programs: u64,
}

/// The trace of one thread, or of one CPU.
struct Buffer {
    encoder: Encoder,
    /// The record for its next piece.
    piece: AuxTrace,
    /// The thread that writes to it, or that last did.
    task: Task,
    /// That thread's next instruction, while tracing is on.
    next: Option<u64>,
    time: u64,
}

/// A recording that is being made.
pub struct Recording {
    events: [ferf_abi::Event; 2],
    choices: Choices,
    /// The CPUs that have not been used yet; `None` if buffers are threads'.
    fresh_cpus: Option<Vec<u32>>,
    /// By the thread that has each.
    buffers: BTreeMap<i32, Buffer>,
    /// Those of CPUs that no thread has, or of threads that have ended, oldest first.
    idle: Vec<Buffer>,
    buffers_made: u32,
    records: Vec<u8>,
    time: u64,
    round_start: u64,
    totals: Totals,
}

fn choices(config: u64) -> Choices {
    let is_on = |term: Term| term.of(config) != 0;
    let timing = Timing {
        mtc_period: is_on(Term::MTC).then_some(Term::MTC_PERIOD.of(config) as u8),
        tsc_per_ctc: TSC_PER_CTC,
        cycles: is_on(Term::CYC),
        core_ratio: CORE_RATIO,
    };
    Choices {
        return_compression: !is_on(Term::NORETCOMP),
        psb_period: 2048 << Term::PSB_PERIOD.of(config),
        timing: is_on(Term::TSC).then_some(timing),
        ..Choices::default()
    }
}

/// The tracer, and the event that carries the side-band.
fn events(terms: &str, config: u64, is_per_cpu: bool) -> [ferf_abi::Event; 2] {
    use AttrFlags as F;
    let mut tracer = Attr {
        kind: PT_TYPE,
        config,
        sample_period: 1,
        sample_type: SampleType::IP | SampleType::TID | SampleType::TIME | SampleType::IDENTIFIER,
        flags: F::EXCLUDE_KERNEL | F::EXCLUDE_HV | F::SAMPLE_ID_ALL,
        ..Attr::default()
    };
    tracer.sample_type.set(SampleType::CPU, is_per_cpu);
    let Attr { kind, config, .. } = ferf_events::harmless_attr();
    let mut tracker = Attr { kind, config, ..tracer.clone() };
    tracker.flags |= F::MMAP | F::MMAP2 | F::COMM | F::COMM_EXEC | F::TASK | F::BUILD_ID;
    tracker.flags.set(F::CONTEXT_SWITCH, is_per_cpu);
    let name = format!("{}/stepped{}{terms}/u", pt::PMU, if terms.is_empty() { "" } else { "," });
    [(tracer, name, TRACER_ID), (tracker, "dummy:u".into(), TRACKER_ID)]
        .map(|(attr, name, id)| ferf_abi::Event { attr, name, ids: vec![id], group: None })
}

impl Recording {
    /// `terms` are those of `intel_pt//`. With `cpus`, threads take turns on those, and each has a buffer.
    pub fn new(terms: &str, cpus: &[u32]) -> Result<Self, String> {
        let (capabilities, is_per_cpu) =
            (Capabilities::of_encoder(CORE_RATIO.into(), TSC_PER_CTC), !cpus.is_empty());
        let mut config = capabilities.config(terms)?;
        if Term::BRANCH.of(config) == 0 {
            return Err("without branch the trace would be empty".into());
        }
        if Term::TSC.of(config) == 0 {
            if is_per_cpu || Term::CYC.of(config) != 0 {
                return Err(format!("{} needs tsc", if is_per_cpu { "a trace for each CPU" } else { "cyc" }));
            }
            config &= !(Term::MTC.mask() | Term::MTC_PERIOD.mask());
        }
        let (events, mut records) = (events(terms, config, is_per_cpu), Vec::new());
        let switches = if is_per_cpu { SwitchSource::PerThread } else { SwitchSource::None };
        let info = pt::describe(&events[0].attr, &capabilities, switches);
        let _has_no_filter =
            PtInfo { conversion: Some(TICKS_ARE_NANOSECONDS), is_per_cpu, ..info }.write(ORDER, &mut records);
        Ok(Self {
            events,
            choices: choices(config),
            fresh_cpus: is_per_cpu.then(|| cpus.iter().rev().copied().collect()),
            buffers: BTreeMap::new(),
            idle: Vec::new(),
            buffers_made: 0,
            records,
            time: START,
            round_start: 0,
            totals: Totals::default(),
        })
    }

    /// The events, as the file should describe them.
    pub fn events(&self) -> &[ferf_abi::Event] {
        &self.events
    }

    /// Notes what a thread has done, and now and then gives `sink` what has gathered.
    pub fn observe(&mut self, task: Task, event: Event<'_>, sink: Sink<'_>) -> io::Result<()> {
        let family = |parent: Task, time| sideband::Task {
            pid: task.pid,
            ppid: parent.pid,
            tid: task.tid,
            ptid: parent.tid,
            time,
            is_exec: false,
        };
        match event {
            Event::Executed { instruction, next } => self.execute(task, instruction, next),
            Event::Interrupted => self.interrupt(task.tid),
            Event::Lost => {
                self.interrupt(task.tid);
                self.totals.gaps += 1;
                self.buffers.entry(task.tid).and_modify(|buffer| buffer.encoder.overflow(None));
            }
            Event::Slept if self.fresh_cpus.is_none() => {}
            Event::Slept => self.release(task.tid, false),
            Event::Mapped(mmap) => self.note(task, Sideband::Mmap(mmap)),
            Event::Named { name, is_exec } => {
                self.note(task, Sideband::Comm(Comm { pid: task.pid, tid: task.tid, name, is_exec }));
            }
            Event::Foreign => self.totals.foreign_programs += 1,
            Event::Born { parent } => self.note(parent, Sideband::Fork(family(parent, self.time))),
            Event::Ended => {
                self.release(task.tid, false);
                self.note(task, Sideband::Exit(family(task, self.time)));
            }
        }
        if self.time - self.round_start >= ROUND { self.end_round(sink) } else { Ok(()) }
    }

    /// Gives `sink` the rest.
    pub fn finish(mut self, sink: Sink<'_>) -> io::Result<Totals> {
        while let Some(&tid) = self.buffers.keys().next() {
            self.release(tid, false);
        }
        self.end_round(sink).map(|()| self.totals)
    }

    fn execute(&mut self, task: Task, Instruction { ip, len, flow }: Instruction, next: Option<u64>) {
        if !self.buffers.contains_key(&task.tid) {
            self.schedule(task);
        }
        let Some(buffer) = self.buffers.get_mut(&task.tid) else { return };
        self.time += 1;
        self.totals.instructions += 1;
        buffer.advance(self.time);
        if std::mem::replace(&mut buffer.next, next).is_none() {
            buffer.encoder.enable(ip);
        }
        let classified = ferf_intel_pt::Classified { len, flow };
        if let Some(next) = next {
            return buffer.encoder.instruction(ip, classified, next);
        }
        buffer.encoder.leave(ip, classified, None);
        self.time += KERNEL_VISIT;
    }

    fn interrupt(&mut self, tid: i32) {
        if let Some(buffer) = self.buffers.get_mut(&tid)
            && let Some(next) = buffer.next.take()
        {
            buffer.encoder.disable(next);
            self.time += KERNEL_VISIT;
        }
    }

    /// Gives a thread a buffer: a new one, that of the CPU longest idle, or that of the one longest unused.
    fn schedule(&mut self, task: Task) {
        let place =
            self.fresh_cpus.as_mut().map_or(Some((task.tid, -1)), |cpus| Some((-1, cpus.pop()? as i32)));
        let mut buffer = if let Some((tid, cpu)) = place {
            let piece = AuxTrace { index: self.buffers_made, tid, cpu, ..AuxTrace::default() };
            self.buffers_made += 1;
            Buffer { encoder: Encoder::new(self.choices), piece, task, next: None, time: self.time }
        } else {
            let victim =
                self.buffers.values().min_by_key(|buffer| buffer.time).filter(|_| self.idle.is_empty());
            victim.map(|buffer| buffer.task.tid).inspect(|&tid| self.release(tid, true));
            self.idle.remove(0)
        };
        // The calls that the encoder remembers are another thread's.
        buffer.encoder.request_psb();
        buffer.task = task;
        self.buffers.insert(task.tid, buffer);
        self.switch(task, false, false);
        if place.is_some() {
            self.write(0, self.trailer(task), Sideband::ItraceStart { pid: task.pid, tid: task.tid });
        }
    }

    fn release(&mut self, tid: i32, is_preempted: bool) {
        self.interrupt(tid);
        self.buffers
            .get(&tid)
            .map(|buffer| buffer.task)
            .inspect(|&task| self.switch(task, true, is_preempted));
        self.idle.extend(self.buffers.remove(&tid));
    }

    fn switch(&mut self, task: Task, is_out: bool, is_preempted: bool) {
        if self.fresh_cpus.is_some() {
            self.note(task, Sideband::Switch(Switch { is_out, is_preempted, other: None }));
        }
    }

    fn trailer(&self, Task { pid, tid }: Task) -> SampleId {
        let cpu = self.buffers.get(&tid).map_or(0, |buffer| buffer.piece.cpu);
        SampleId { pid, tid, time: self.time, cpu, ..SampleId::default() }
    }

    fn note(&mut self, task: Task, body: Sideband<'_>) {
        self.write(1, self.trailer(task), body);
    }

    fn write(&mut self, event: usize, trailer: SampleId, body: Sideband<'_>) {
        let event = &self.events[event];
        // Only a path far beyond PATH_MAX does not fit.
        let _ = body.write(&SampleId { id: event.ids[0], ..trailer }, &event.attr, ORDER, &mut self.records);
        self.time += 1;
    }

    fn end_round(&mut self, sink: Sink<'_>) -> io::Result<()> {
        sink(&Chunk::from(std::mem::take(&mut self.records)))?;
        let mut pieces = Vec::new();
        for buffer in self.buffers.values_mut().chain(&mut self.idle) {
            let trace = buffer.encoder.take();
            if !trace.is_empty() {
                let chunk = AuxTrace { reference: self.time, ..buffer.piece }.with(trace, ORDER);
                pieces.push((buffer.task, buffer.piece, chunk.trace.len() as u64));
                buffer.piece.offset += chunk.trace.len() as u64;
                sink(&chunk)?;
            }
        }
        for (task, AuxTrace { offset, cpu, .. }, size) in pieces {
            self.write(0, SampleId { cpu, ..self.trailer(task) }, Sideband::Aux { offset, size, flags: 0 });
        }
        if self.fresh_cpus.is_none() {
            self.idle.clear();
        }
        self.round_start = self.time;
        let _always_fits = Record::write(&mut self.records, ORDER, RecordType::FINISHED_ROUND, 0, |_| {});
        sink(&Chunk::from(std::mem::take(&mut self.records)))
    }
}

impl Buffer {
    fn advance(&mut self, time: u64) {
        let cycles = time - std::mem::replace(&mut self.time, time);
        self.encoder.advance_time(time, if self.next.is_some() { cycles } else { 0 });
    }
}
