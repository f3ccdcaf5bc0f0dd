//! Makes samples of a ring's steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferf_abi::decoded::{Synth, TraceError};
use ferf_abi::{ByteOrder, CpuMode};
use ferf_intel_pt::BranchFlags;
use foldhash::HashMap;

use super::Tracer;
use super::periods::Sampler;
use super::stacks::Stack;
use super::steps::{Kind, Loss, Step};
use super::survey::{Ring, Turn};
use crate::timeline::Stamp;

const BATCH_LEN: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;
/// The branches that may come between a recorded sample and its time.
const LATE_BRANCHES: usize = 1024;
const MAX_EVENT_DATA: usize = 64;

/// What only a trace can tell of a sample.
#[derive(Clone, Copy, Debug)]
pub struct Traced {
    /// The kind of branch that its instruction is, if any.
    pub flags: BranchFlags,
    /// The length of a branch's instruction; 0 if it has none.
    pub len: u8,
    /// The privilege level of a branch's target.
    pub target_mode: CpuMode,
    /// The calls that are open after a branch, if they were to be counted.
    pub depth: u32,
    /// The instructions so far in the same ring.
    pub executed: u64,
    /// The instructions and cycles since the last sample that had them; or zeros.
    pub ipc: [u64; 2],
}

/// A sample of the trace, or an error record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoded {
    /// `None` for an error, whose record is its raw data.
    pub event: Option<u32>,
    pub pid: i32,
    pub tid: i32,
    pub cpu: i32,
    pub mode: CpuMode,
    pub ip: u64,
    pub addr: u64,
    pub time: u64,
    pub period: u64,
    pub traced: Traced,
    /// Where its call chain, branches and raw data start in the batch's bytes, and where they end.
    pub parts: [u32; 4],
}

#[derive(Debug, Default)]
pub(crate) struct DecodedBatch {
    pub samples: Vec<Decoded>,
    pub bytes: Vec<u8>,
    /// The moment at which to look up samples that have no times.
    pub moment: Option<Stamp>,
}

/// What all rings share.
pub(super) struct Synthesis {
    pub tracer: Arc<Tracer>,
    pub batch: DecodedBatch,
    pub gaps: BTreeMap<&'static str, u64>,
    wanted_branches: BranchFlags,
    follows_threads: bool,
    kept_branches: usize,
    stacks: Vec<Stack>,
    /// By thread; and for the idle threads, which share an id, by CPU.
    stack_numbers: HashMap<(i32, i32), usize>,
    to_skip: u64,
    runs: u64,
}

/// How far one ring's samples have come.
pub(super) struct Cursor {
    pub ring: Arc<Ring>,
    tsc: u64,
    pub time: u64,
    turn: (Turn, u64),
    stack: usize,
    run: u64,
    /// The instructions and cycles of earlier pieces.
    base: [u64; 2],
    /// The same at the last sample with an IPC: of instructions, of cycles and of branches.
    counted: [[u64; 2]; 3],
    last_sampled: u64,
    sampler: Sampler,
    core_ratio: u64,
    interrupts: Option<u64>,
    event_data: Vec<u8>,
}

impl Cursor {
    pub fn new(tracer: &Tracer, ring: Arc<Ring>, time: u64) -> Self {
        Self {
            turn: (ring.turn(0).0, 0),
            ring,
            tsc: 0,
            time,
            stack: 0,
            run: 0,
            base: [0; 2],
            counted: [[0; 2]; 3],
            last_sampled: 0,
            sampler: Sampler::new(tracer.period()),
            core_ratio: 0,
            interrupts: None,
            event_data: Vec::new(),
        }
    }

    /// Moves to the time of the next step.
    #[inline]
    pub fn reach(&mut self, step: &Step, tracer: &Tracer) {
        if step.tsc > self.tsc || step.is_estimate {
            (self.tsc, self.time) = (step.tsc, tracer.time(step.tsc));
        }
    }

    #[inline]
    fn ipc(&mut self, event: usize, step: &Step, executed: u64) -> [u64; 2] {
        let (now, last) = ([executed, self.base[1].saturating_add(step.cycles)], &mut self.counted[event]);
        if !step.has_ipc || now[1] <= last[1] {
            return [0; 2];
        }
        let last = std::mem::replace(last, now);
        [now[0] - last[0], now[1] - last[1]]
    }
}

impl Synthesis {
    pub fn new(tracer: Arc<Tracer>) -> Self {
        let request = &tracer.request;
        let late = if request.last_branches[1] { LATE_BRANCHES } else { 0 };
        Self {
            batch: DecodedBatch::default(),
            gaps: BTreeMap::new(),
            wanted_branches: request.wanted_branches(),
            follows_threads: request.follows_calls() || request.last_branches.contains(&true),
            kept_branches: request.last_branches_len + late,
            stacks: vec![Stack::default()],
            stack_numbers: HashMap::default(),
            to_skip: request.skipped,
            runs: 0,
            tracer,
        }
    }

    pub fn start_batch(&mut self) {
        self.batch.samples.reserve(BATCH_LEN + 2 * 16);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.batch.samples.len() >= BATCH_LEN || self.batch.bytes.len() >= BATCH_BYTES
    }

    pub fn stack_of(&self, tid: i32, cpu: i32) -> &Stack {
        &self.stacks[self.stack_numbers.get(&stack_key(tid, cpu)).copied().unwrap_or(0)]
    }

    #[inline]
    pub fn take(&mut self, cursor: &mut Cursor, step: &Step) {
        if !(cursor.turn.0.since..cursor.turn.1).contains(&cursor.time) {
            self.change_turn(cursor);
        }
        match step.kind {
            Kind::Branch => self.branch(cursor, step),
            Kind::Run => self.run(cursor, step),
            Kind::Instruction | Kind::BranchingInstruction => {
                if cursor.sampler.pass(step.clock, 1).is_some() {
                    self.instruction(cursor, step);
                }
                cursor.sampler.end_run();
                if step.kind == Kind::BranchingInstruction {
                    self.branch(cursor, step);
                }
            }
            _ => self.take_rare(cursor, step),
        }
    }

    #[cold]
    fn change_turn(&mut self, cursor: &mut Cursor) {
        cursor.turn = cursor.ring.turn(cursor.time);
        let key = stack_key(cursor.turn.0.tid, cursor.ring.cpu);
        cursor.stack = *self.stack_numbers.entry(key).or_insert(self.stacks.len());
        self.stacks.resize_with(self.stacks.len().max(cursor.stack + 1), Stack::default);
    }

    #[inline(never)]
    fn take_rare(&mut self, cursor: &mut Cursor, step: &Step) {
        match step.kind {
            Kind::Transaction => {
                self.emit_whole(self.tracer.made.transactions, cursor, step, (1, [0; 2]), &[])
            }
            Kind::Packet(kind) => self.packet(kind, cursor, step),
            Kind::EventData if cursor.event_data.len() < 16 * MAX_EVENT_DATA => {
                cursor.event_data.extend([step.len.into(), step.to].map(u64::to_le_bytes).as_flattened());
            }
            Kind::Gap(loss) => {
                self.gap(loss, cursor.ring.cpu, Turn { since: cursor.time, ..cursor.turn.0 }, step.from)
            }
            Kind::Restart => {
                self.runs += 1;
                cursor.run = self.runs;
                cursor.sampler.pause();
            }
            Kind::End => {
                cursor.base = [cursor.base[0] + step.executed, cursor.base[1].saturating_add(step.cycles)]
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn branch(&mut self, cursor: &mut Cursor, step: &Step) {
        if step.flags.intersects(BranchFlags::TX_ABORT | BranchFlags::TRACE_END) {
            if step.flags.contains(BranchFlags::TX_ABORT) {
                self.emit_whole(self.tracer.made.transactions, cursor, step, (1, [0; 2]), &[]);
            } else {
                cursor.sampler.pause();
            }
        }
        if self.follows_threads {
            self.stacks[cursor.stack].follow(step, cursor.run, self.kept_branches);
        }
        if step.flags.intersects(self.wanted_branches) && !self.skips() {
            let ipc = cursor.ipc(2, step, cursor.base[0] + step.executed);
            self.emit(self.tracer.made.branches, cursor, step, (1, ipc), [0; 4]);
        }
    }

    #[inline]
    fn run(&mut self, cursor: &mut Cursor, step: &Step) {
        let (len, mut done) = (u64::from(step.len), 0);
        while done < len
            && let Some(count) = cursor.sampler.pass(step.clock.wrapping_add(done), len - done)
        {
            done += count;
            let offset: u64 = (0..done - 1).map(|index| step.to >> (4 * index) & 15).sum();
            let (from, executed) = (step.from.wrapping_add(offset), step.executed - (len - done));
            self.instruction(cursor, &Step { from, to: 0, len: 0, executed, ..*step });
        }
    }

    fn instruction(&mut self, cursor: &mut Cursor, step: &Step) {
        let (made, executed) = (&self.tracer.made, cursor.base[0] + step.executed);
        let (instructions, cycles) = (made.instructions, made.cycles);
        if instructions.is_some() && !self.skips() {
            let period = executed - std::mem::replace(&mut cursor.last_sampled, executed);
            let (ipc, parts) = (cursor.ipc(0, step, executed), self.parts(cursor, step, &[]));
            self.emit(instructions, cursor, step, (period, ipc), parts);
        }
        if cycles.is_some()
            && let ipc @ [_, 1..=u64::MAX] = cursor.ipc(1, step, executed)
        {
            self.emit_whole(cycles, cursor, step, (ipc[1], ipc), &[]);
        }
    }

    fn packet(&mut self, kind: Synth, cursor: &mut Cursor, step: &Step) {
        let (mut word, mut payload) = (step.clock, step.to.to_le_bytes().to_vec());
        match kind {
            // The ratio is given before the first sample that is not skipped, and then when it changes.
            Synth::Cbr if word == 0 || word == cursor.core_ratio || self.to_skip > 4 => return,
            Synth::Cbr => {
                let nominal = u64::from(self.tracer.config.nominal_ratio);
                let bus_khz = self.tracer.ticks(1_000_000_000).checked_div(1000 * nominal).unwrap_or(0);
                payload = word.wrapping_mul(bus_khz).to_le_bytes().to_vec();
                (cursor.core_ratio, word) = (word, word | nominal << 16);
                let parts = self.parts(cursor, step, &[&(word as u32).to_le_bytes(), &payload]);
                return self.emit(self.tracer.made.packets[kind as usize], cursor, step, (1, [0; 2]), parts);
            }
            Synth::Iflag if cursor.interrupts.replace(word).is_none_or(|last| last == word) => return,
            Synth::Evt => {
                payload = std::mem::take(&mut cursor.event_data);
                word |= (payload.len() as u64 / 16) << 16;
            }
            _ => {}
        }
        let raw = [&(word as u32).to_le_bytes(), &payload[..]];
        self.emit_whole(
            self.tracer.made.packets[kind as usize],
            cursor,
            &Step { to: 0, ..*step },
            (1, [0; 2]),
            &raw,
        );
    }

    /// Counts a gap, and gives it a record if that is wanted. `at.since` is its time.
    pub fn gap(&mut self, loss: Loss, cpu: i32, at: Turn, ip: u64) {
        let (message, cause) = match loss {
            Loss::BadPacket => ("Bad packet", "the trace is damaged"),
            Loss::NoCode => ("Failed to get instruction", "the code is missing (see --symfs and --vmlinux)"),
            Loss::Mismatch => ("Trace doesn't match instruction", "the code is not that which ran"),
            Loss::Overflow => ("Overflow packet", "the CPU dropped packets"),
            Loss::Truncated => ("Lost trace data", "a ring was full (record with a larger -m ,SIZE)"),
            Loss::EndlessLoop => ("Never-ending loop", "the code is not that which ran"),
        };
        *self.gaps.entry(cause).or_default() += 1;
        let request = &self.tracer.request;
        let is_hidden = request.hides_overflows && loss == Loss::Overflow
            || request.hides_losses && loss == Loss::Truncated;
        if request.errors && !is_hidden {
            let (Turn { since: time, pid, tid }, start) = (at, self.batch.bytes.len() as u32);
            let error =
                TraceError { code: loss as u32, cpu, pid, tid, ip, time, message: message.as_bytes() };
            error.write(ByteOrder::Little, &mut self.batch.bytes);
            let (parts, mode) = ([start, start, start, self.batch.bytes.len() as u32], CpuMode::Unknown);
            let traced = Traced {
                flags: BranchFlags::empty(),
                len: 0,
                target_mode: mode,
                depth: 0,
                executed: 0,
                ipc: [0; 2],
            };
            let decoded =
                Decoded { event: None, pid, tid, cpu, mode, ip, addr: 0, time, period: 0, traced, parts };
            self.batch.samples.push(decoded);
        }
    }

    #[inline]
    fn skips(&mut self) -> bool {
        self.to_skip.checked_sub(1).map(|left| self.to_skip = left).is_some()
    }

    /// Emits a sample with its stack and last branches, if its event is wanted and it is not skipped.
    fn emit_whole(
        &mut self,
        event: Option<u32>,
        cursor: &Cursor,
        step: &Step,
        weight: (u64, [u64; 2]),
        raw: &[&[u8]],
    ) {
        if event.is_some() && !self.skips() {
            let parts = self.parts(cursor, step, raw);
            self.emit(event, cursor, step, weight, parts);
        }
    }

    #[inline]
    fn parts(&mut self, cursor: &Cursor, step: &Step, raw: &[&[u8]]) -> [u32; 4] {
        let (stack, bytes, tracer) = (&self.stacks[cursor.stack], &mut self.batch.bytes, &*self.tracer);
        let chain = bytes.len();
        if tracer.request.stacks[0] {
            stack.write_chain(tracer, step.from, false, bytes);
        }
        let branches = bytes.len();
        if tracer.request.last_branches[0] {
            stack.write_branches(tracer, None, bytes);
        }
        let data = bytes.len();
        raw.iter().for_each(|part| bytes.extend_from_slice(part));
        [chain, branches, data, bytes.len()].map(|offset| offset as u32)
    }

    #[inline(always)]
    fn emit(
        &mut self,
        event: Option<u32>,
        cursor: &Cursor,
        step: &Step,
        weight: (u64, [u64; 2]),
        parts: [u32; 4],
    ) {
        let ((period, ipc), Turn { pid, tid, .. }) = (weight, cursor.turn.0);
        let target_mode = self.tracer.mode(step.to);
        let mode = if step.from == 0 { target_mode } else { self.tracer.mode(step.from) };
        let (depth, executed) = (self.stacks[cursor.stack].depth(), cursor.base[0] + step.executed);
        let traced = Traced { flags: step.flags, len: step.len, target_mode, depth, executed, ipc };
        let (cpu, ip, addr, time) = (cursor.ring.cpu, step.from, step.to, cursor.time);
        self.batch.samples.push(Decoded {
            event,
            pid,
            tid,
            cpu,
            mode,
            ip,
            addr,
            time,
            period,
            traced,
            parts,
        });
    }
}

fn stack_key(tid: i32, cpu: i32) -> (i32, i32) {
    (tid, if tid <= 0 { cpu } else { 0 })
}
