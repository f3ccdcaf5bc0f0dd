//! What the first pass learns: where each ring's trace is in the file, and whose it is at each time.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferf_abi::auxtrace::{AuxTrace, SwitchSource, TRUNCATED};
use ferf_abi::sideband::Switch;
use ferf_abi::{Description, EventType, RecordType, Sideband};
use ferf_kernel_types::TracingData;
use foldhash::HashMap;

use super::Tracer;
use crate::Visit;
use crate::timeline::Stamp;

/// An AUXTRACE record, and where its trace is in the file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub record: AuxTrace,
    pub position: u64,
}

/// A thread, and the time from which a ring is its.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub since: u64,
    pub pid: i32,
    pub tid: i32,
}

/// The trace of one CPU, or of one thread.
#[derive(Debug)]
pub(super) struct Ring {
    pub cpu: i32,
    pub extents: Vec<Extent>,
    /// The offsets in the ring's stream after which trace was lost, in order.
    pub losses: Vec<u64>,
    /// In order, and the first since time 0.
    turns: Vec<Turn>,
    /// For a trace without times, the moment whose mappings it is decoded with: that of its thread's exit.
    pub moment: Option<Stamp>,
}

impl Ring {
    /// Whose the ring is at a time, and until when.
    pub fn turn(&self, time: u64) -> (Turn, u64) {
        let next = self.turns.partition_point(|turn| turn.since <= time);
        (self.turns[next - 1], self.turns.get(next).map_or(u64::MAX, |turn| turn.since))
    }

    pub fn stamp(&self, time: u64) -> Stamp {
        self.moment.unwrap_or(Stamp::after(time))
    }
}

/// Is shown every record, in time order.
pub(crate) struct Survey<'a> {
    tracer: &'a Tracer,
    description: &'a Description,
    /// The `config` of `sched:sched_switch`, and the offset of the next thread in its samples.
    tracepoint: Option<(u64, usize)>,
    extents: BTreeMap<u32, Vec<Extent>>,
    /// By CPU, or else by thread.
    losses: HashMap<i32, Vec<u64>>,
    turns: HashMap<i32, Vec<Turn>>,
    pids: HashMap<i32, i32>,
    exits: HashMap<i32, Stamp>,
}

impl<'a> Survey<'a> {
    pub fn new(tracer: &'a Tracer, description: &'a Description) -> Self {
        let formats = description.tracing_data.as_deref().and_then(|bytes| TracingData::parse(bytes).ok());
        let tracepoints = description.events.iter().filter(|event| event.attr.kind == EventType::TRACEPOINT);
        let mut switches = tracepoints.filter_map(|event| {
            let format =
                formats.as_ref()?.format(event.attr.config).filter(|it| it.name() == "sched_switch")?;
            Some((
                event.attr.config,
                format.fields().iter().find(|field| field.name() == "next_pid")?.offset(),
            ))
        });
        let tracepoint = switches.next().filter(|_| tracer.info.switches == SwitchSource::Tracepoint);
        let (extents, losses, turns, exits) = Default::default();
        Self {
            tracer,
            description,
            tracepoint,
            extents,
            losses,
            turns,
            pids: [(0, 0)].into_iter().collect(),
            exits,
        }
    }

    pub fn note(&mut self, visit: &Visit<'_, '_>) {
        let record = &visit.record;
        if let Some((context, (config, offset))) = visit.sample.zip(self.tracepoint) {
            let (attr, sample) = (&context.event.attr, context.sample);
            if (attr.kind, attr.config) == (EventType::TRACEPOINT, config)
                && let Some(&next) = sample.raw.get(offset..).and_then(<[u8]>::first_chunk)
            {
                self.switch(sample.cpu, sample.time, -1, i32::from_le_bytes(next));
            }
        } else if record.kind == RecordType::AUXTRACE {
            let position = visit.offset + record.bytes.len() as u64;
            if let Ok(record) = AuxTrace::parse(record) {
                self.extents.entry(record.index).or_default().push(Extent { record, position });
            }
        } else if let Ok(Some(sideband)) = Sideband::parse(record) {
            self.note_sideband(visit, sideband);
        }
    }

    fn note_sideband(&mut self, visit: &Visit<'_, '_>, sideband: Sideband<'_>) {
        let id = self.description.events.sample_id(&visit.record).map(|(_, id)| id).unwrap_or_default();
        match sideband {
            Sideband::Comm(comm) => _ = self.pids.insert(comm.tid, comm.pid),
            Sideband::Fork(task) => _ = self.pids.insert(task.tid, task.pid),
            Sideband::Exit(task) => _ = self.exits.insert(task.tid, visit.task.moment()),
            Sideband::ItraceStart { pid, tid } => self.switch(id.cpu, id.time, pid, tid),
            Sideband::Switch(Switch { is_out: false, .. }) => self.switch(id.cpu, id.time, id.pid, id.tid),
            Sideband::Switch(Switch { other: Some((pid, tid)), .. }) => {
                self.switch(id.cpu, id.time, pid, tid)
            }
            Sideband::Aux { offset, size, flags } if flags & TRUNCATED != 0 => {
                let owner = if self.tracer.info.is_per_cpu { id.cpu } else { id.tid };
                self.losses.entry(owner).or_default().push(offset.saturating_add(size));
            }
            _ => {}
        }
    }

    fn switch(&mut self, cpu: i32, since: u64, pid: i32, tid: i32) {
        let pid = if pid == -1 { self.pid_of(tid) } else { pid };
        self.pids.insert(tid, pid);
        let turns = self.turns.entry(cpu).or_default();
        let last = turns.last().copied();
        if last.is_none_or(|last| (last.pid, last.tid) != (pid, tid)) {
            turns.push(Turn { since: since.max(last.map_or(0, |last| last.since)), pid, tid });
        }
    }

    fn pid_of(&self, tid: i32) -> i32 {
        self.pids.get(&tid).copied().unwrap_or(-1)
    }

    pub(super) fn into_rings(mut self) -> Vec<Arc<Ring>> {
        let Tracer { is_timeless, ref info, .. } = *self.tracer;
        let extents = std::mem::take(&mut self.extents);
        let ring = |extents: Vec<Extent>| {
            let AuxTrace { cpu, tid, .. } = extents[0].record;
            let switches = self.turns.remove(&cpu).filter(|_| info.is_per_cpu && !is_timeless);
            let first = if switches.is_some() && info.switches != SwitchSource::None { -1 } else { tid };
            let mut turns = vec![Turn { since: 0, pid: self.pid_of(first), tid: first }];
            turns.extend(switches.into_iter().flatten());
            let mut losses =
                self.losses.remove(if info.is_per_cpu { &cpu } else { &tid }).unwrap_or_default();
            losses.sort_unstable();
            let moment =
                is_timeless.then(|| self.exits.get(&tid).copied().unwrap_or(Stamp::after(u64::MAX - 1)));
            Arc::new(Ring { cpu, extents, losses, turns, moment })
        };
        extents.into_values().map(ring).collect()
    }
}
