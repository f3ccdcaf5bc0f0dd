//! Reduces what the decoder finds in one piece to the steps that the wanted samples need.
//!
//! Times are as perf gives them. A timing packet dates the branch that the next packet is for, so whatever
//! runs before that branch keeps the older time.

use std::sync::mpsc::SyncSender;

use ferf_abi::decoded::Synth;
use ferf_intel_pt::{Branch, BranchFlags, Cause, Code, Gap, Packet, Run, Sink, Space, State, Transaction};

use super::code::{Ending, Program};
use super::cutter::Piece;

const BLOCK_LEN: usize = 4096;
/// The instructions whose lengths fit in a word.
const RUN_LEN: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// `len` instructions, none a branch, with four bits of `to` for the length of each.
    Run,
    /// The last instruction of a run, if it did not branch.
    Instruction,
    /// The same, if it did.
    BranchingInstruction,
    Branch,
    Transaction,
    /// The words of its raw data are `clock` and `to`.
    Packet(Synth),
    /// Data for the next [`Synth::Evt`]: its kind in `len`, and its value in `to`.
    EventData,
    Gap(Loss),
    /// What follows does not continue what came before.
    Restart,
    /// The end of a piece, with its totals.
    End,
}

/// Why there is a gap, under perf's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    BadPacket = 3,
    NoCode = 5,
    Mismatch = 6,
    Overflow = 7,
    Truncated = 8,
    EndlessLoop = 10,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub kind: Kind,
    pub len: u8,
    pub flags: BranchFlags,
    /// Unknown addresses are zero.
    pub from: u64,
    pub to: u64,
    pub tsc: u64,
    /// Whether `tsc` is an estimate, which holds even if it is earlier than the last.
    pub is_estimate: bool,
    /// What periods of time go by: the last time-stamp, and a tick for each instruction since.
    pub clock: u64,
    /// The piece's instructions and cycles, up to the end of the step.
    pub executed: u64,
    pub cycles: u64,
    /// Whether those are known to belong together.
    pub has_ipc: bool,
}

/// The last of the trace's times, and the number of instructions that came before it.
#[derive(Clone, Copy, Default)]
struct Reading {
    tsc: u64,
    executed: u64,
    cycles: u64,
}

/// The decoder tries every address that a trace gives it. In missing code, most of those are not shown.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trail {
    Followed,
    Lost,
    /// It is trying an address that has no code either.
    Hopeless,
}

pub(super) struct Stepper<'a, 'p> {
    program: &'a mut Program<'p>,
    sender: Option<SyncSender<Vec<Step>>>,
    steps: Vec<Step>,
    piece: &'a Piece,
    wanted_branches: BranchFlags,
    wants_runs: bool,
    has_cyc: bool,
    is_ipc_approximate: bool,
    /// For a period of time, its ticks; and the last such stretch that a whole run has been sent from. No later run
    /// within that one can be sampled.
    stretch: Option<(u64, Option<u64>)>,
    /// Until this many instructions have run, they need only be counted.
    easy_until: u64,
    is_at_start: bool,
    continues: bool,
    is_on: bool,
    trail: Trail,
    executed: u64,
    /// The address after the last instruction, or the last branch's target.
    next: u64,
    /// The time and cycles of the last state.
    seen: (Option<u64>, u64),
    latest: Reading,
    /// What steps are given.
    shown: Reading,
    has_new_cycles: bool,
    /// Whether the last instruction is the one that those cycles were counted up to.
    is_exact: bool,
    /// The cycles at the last taken branch for which that was so.
    exact_cycles: u64,
    /// Without CYC, the time and count that cycles are worked out from.
    cycle_base: Option<(u64, u64)>,
    /// An instruction that may turn out to be a branch.
    last: Option<Step>,
}

impl<'a, 'p> Stepper<'a, 'p> {
    pub fn new(program: &'a mut Program<'p>, piece: &'a Piece, sender: SyncSender<Vec<Step>>) -> Self {
        use BranchFlags as F;
        let (tracer, request) = (program.tracer, &program.tracer.request);
        let mut wanted_branches = request.wanted_branches() | F::TRACE_BEGIN | F::TRACE_END | F::TX_ABORT;
        if request.follows_calls() {
            wanted_branches |= F::CALL | F::RETURN;
        }
        if request.last_branches.contains(&true) {
            wanted_branches |= F::BRANCH;
        }
        let mut stepper = Self {
            program,
            sender: Some(sender),
            steps: Vec::with_capacity(piece.range.len().min(BLOCK_LEN)),
            piece,
            wanted_branches,
            wants_runs: request.samples_instructions(),
            has_cyc: tracer.attr.config & tracer.info.cyc_mask != 0,
            is_ipc_approximate: request.is_ipc_approximate,
            stretch: tracer.period().stretch().map(|ticks| (ticks, None)),
            easy_until: 0,
            is_at_start: piece.is_first,
            continues: !piece.is_first,
            is_on: !piece.is_first,
            trail: Trail::Followed,
            executed: 0,
            next: 0,
            seen: (None, 0),
            latest: Reading::default(),
            shown: Reading::default(),
            has_new_cycles: false,
            is_exact: false,
            exact_cycles: 0,
            cycle_base: None,
            last: None,
        };
        if piece.is_first && piece.offset == 0 {
            stepper.push(stepper.step(Kind::Restart, 0, 0));
        }
        stepper
    }

    pub fn finish(mut self) {
        self.flush_last();
        self.push(Step { cycles: self.latest.cycles, ..self.step(Kind::End, 0, 0) });
        self.send();
    }

    #[inline(always)]
    fn step(&self, kind: Kind, from: u64, to: u64) -> Step {
        Step {
            kind,
            len: 0,
            flags: BranchFlags::empty(),
            from,
            to,
            tsc: self.shown.tsc,
            is_estimate: false,
            clock: self.clock(),
            executed: self.executed,
            cycles: if self.is_exact || self.is_ipc_approximate {
                self.shown.cycles
            } else {
                self.exact_cycles
            },
            has_ipc: self.is_exact || self.is_ipc_approximate || !self.has_cyc,
        }
    }

    #[inline(always)]
    fn push(&mut self, step: Step) {
        self.steps.push(step);
        if self.steps.len() == BLOCK_LEN {
            self.send();
            self.steps.reserve_exact(BLOCK_LEN);
        }
    }

    #[cold]
    fn send(&mut self) {
        let steps = std::mem::take(&mut self.steps);
        self.sender = self.sender.take().filter(|sender| sender.send(steps).is_ok());
    }

    #[inline]
    fn flush_last(&mut self) {
        if let Some(last) = self.last.take() {
            self.push(last);
        }
    }

    /// Takes note of the timing packets that have come since the last call.
    #[inline]
    fn observe(&mut self, state: &State) {
        let (before, now) = (self.seen, (state.tsc, state.cycles));
        if before == now {
            return;
        }
        let tsc = state.tsc.unwrap_or(0);
        let mut cycles = self.latest.cycles;
        if self.is_on && self.has_cyc {
            cycles = cycles.saturating_add(now.1.saturating_sub(before.1));
        } else if self.is_on && self.program.tracer.config.nominal_ratio != 0 {
            let (since, base) = *self.cycle_base.get_or_insert((tsc, cycles));
            let bus_ticks = tsc.saturating_sub(since).saturating_mul(state.core_ratio.into());
            cycles = cycles
                .max(base.saturating_add(bus_ticks / u64::from(self.program.tracer.config.nominal_ratio)));
        }
        self.has_new_cycles |= before.1 != now.1 || !self.has_cyc;
        (self.seen, self.latest, self.easy_until) =
            (now, Reading { tsc, executed: self.executed, cycles }, 0);
    }

    /// The flow has come as far as the last packet.
    #[inline]
    fn catch_up(&mut self) {
        self.is_exact = std::mem::take(&mut self.has_new_cycles);
        self.shown = self.latest;
    }

    #[inline(never)]
    fn run_with_care(&mut self, run: Run<'_>, state: &State) {
        self.observe(state);
        self.flush_last();
        self.is_exact = false;
        let is_wanted = self.wants_runs && self.may_be_sampled(run.count);
        let count_after = self.executed + u64::from(run.count);
        if is_wanted {
            let mut part = Step { to: 0, ..self.step(Kind::Run, run.start, 0) };
            for (address, len) in run.instructions().take(run.count as usize - 1) {
                if part.len == RUN_LEN {
                    self.push(Step { executed: self.executed, ..part });
                    part = self.step(Kind::Run, address, 0);
                }
                part.to |= u64::from(len) << (4 * part.len);
                (part.len, self.executed) = (part.len + 1, self.executed + 1);
            }
            if part.len != 0 {
                self.push(Step { executed: self.executed, ..part });
            }
        }
        let is_behind = self.has_new_cycles || self.shown.tsc != self.latest.tsc;
        let ending = if is_behind || is_wanted { self.program.ending(&run, state) } else { Ending::Known };
        if ending != Ending::Known {
            self.catch_up();
        }
        if is_wanted {
            let mut flags = BranchFlags::empty();
            flags.set(BranchFlags::BRANCH | BranchFlags::CONDITIONAL, ending == Ending::Conditional);
            flags.set(BranchFlags::IN_TX, state.in_transaction);
            self.last =
                Some(Step { flags, executed: count_after, ..self.step(Kind::Instruction, run.last, 0) });
        }
        self.executed = count_after;
        self.easy_until =
            if is_wanted || is_behind { 0 } else { self.executed.saturating_add(self.unsampled()) };
    }

    fn may_be_sampled(&mut self, count: u32) -> bool {
        let clock = self.clock();
        let Some((ticks, sent)) = &mut self.stretch else { return true };
        let [first, last] = [0, u64::from(count) + 1].map(|later| clock.wrapping_add(later) & !(*ticks - 1));
        let whole = Some(first).filter(|_| first == last);
        std::mem::replace(sent, whole) != whole || whole.is_none()
    }

    /// How many more instructions are sure not to be sampled, after one that was not.
    fn unsampled(&self) -> u64 {
        match self.stretch {
            Some((ticks, _)) if self.wants_runs => (ticks - (self.clock() & (ticks - 1))).saturating_sub(1),
            _ => u64::MAX,
        }
    }

    #[inline(always)]
    fn clock(&self) -> u64 {
        self.latest.tsc.wrapping_add(self.executed - self.latest.executed)
    }

    /// The time that the instructions since the last time-stamp must have taken at least, as perf guesses it.
    fn estimated(&self, step: Step, state: &State) -> Step {
        let ticks = (self.executed - self.shown.executed).saturating_mul(2);
        let nominal = u64::from(self.program.tracer.config.nominal_ratio);
        let scaled =
            ticks.saturating_mul(nominal).checked_div(state.core_ratio.into()).filter(|_| nominal != 0);
        Step { tsc: step.tsc.saturating_add(scaled.unwrap_or(ticks)), is_estimate: step.tsc != 0, ..step }
    }

    #[inline(never)]
    fn branch_with_care(&mut self, from: u64, to: u64, flags: BranchFlags, state: &State) {
        use BranchFlags as F;
        if flags.contains(F::TRACE_BEGIN) {
            self.trail = if self.is_hopeless(to, state) { Trail::Hopeless } else { Trail::Followed };
        }
        if self.trail == Trail::Hopeless {
            // An interrupt may lead to known code, where the flow begins again.
            if to != 0 && !flags.contains(F::TRACE_BEGIN) {
                self.branch_with_care(0, to, F::BRANCH | F::TRACE_BEGIN, state);
            }
            return self.observe(state);
        }
        let has_instruction = !flags.intersects(F::ASYNC | F::TX_ABORT | F::TRACE_BEGIN);
        if !has_instruction {
            self.flush_last();
        }
        self.observe(state);
        if !has_instruction || flags.contains(F::TRACE_END) && !self.is_exact {
            self.catch_up();
        }
        self.easy_until = 0;
        if self.is_exact {
            self.exact_cycles = self.shown.cycles;
        }
        if flags.contains(F::TRACE_BEGIN) {
            (self.is_on, self.cycle_base) = (true, Some((self.latest.tsc, self.latest.cycles)));
        }
        self.is_on &= !flags.contains(F::TRACE_END);
        let len = if has_instruction { self.next.wrapping_sub(from) as u8 } else { 0 };
        let mut step = Step { flags, len, ..self.step(Kind::Branch, from, to) };
        if let Some(last) = self.last.take() {
            (step.kind, step.clock) = (Kind::BranchingInstruction, last.clock);
        }
        let kernel_start = self.program.tracer.kernel_start;
        if (from == 0 || from >= kernel_start) && (1..kernel_start).contains(&to) {
            step = self.estimated(step, state);
        }
        let is_wanted =
            flags.intersects(self.wanted_branches) || step.is_estimate || step.kind != Kind::Branch;
        // A trace that starts at a PSB was on already.
        if is_wanted && !self.is_at_start {
            self.push(step);
        }
    }

    /// Whether a gap only goes on at an address. As in perf, one that its packet has in full is shown even so.
    fn is_hopeless(&mut self, address: u64, state: &State) -> bool {
        let header = self.piece.bytes.get(state.offset).copied().unwrap_or(0);
        let is_compressed = header & 1 == 1 && matches!(header >> 5, 1 | 2 | 4);
        self.trail != Trail::Followed && is_compressed && self.bytes(state.space, address).is_empty()
    }

    fn packet(&mut self, kind: Synth, address: u64, word: u64, payload: u64) {
        if self.program.tracer.made.packets[kind as usize].is_some() {
            // What an instruction writes comes before it.
            if kind != Synth::Ptwrite {
                self.flush_last();
            }
            self.push(Step { clock: word, ..self.step(Kind::Packet(kind), address, payload) });
        }
    }
}

impl Sink for Stepper<'_, '_> {
    #[inline(always)]
    fn run(&mut self, run: Run<'_>, state: &State) {
        let executed = self.executed + u64::from(run.count);
        if executed >= self.easy_until || (state.tsc, state.cycles) != self.seen {
            self.run_with_care(run, state);
        } else {
            self.executed = executed;
        }
        self.next = run.last.wrapping_add(run.last_len.into());
    }

    #[inline(always)]
    fn branch(&mut self, Branch { from, to, flags }: Branch, state: &State) {
        use BranchFlags as F;
        const PLAIN: F = F::BRANCH.union(F::CALL).union(F::RETURN).union(F::CONDITIONAL).union(F::IN_TX);
        let (from, to) = (from.unwrap_or(0), to.unwrap_or(0));
        if self.easy_until == 0 || !PLAIN.contains(flags) {
            self.branch_with_care(from, to, flags, state);
        } else if flags.intersects(self.wanted_branches) {
            self.push(Step {
                flags,
                len: self.next.wrapping_sub(from) as u8,
                ..self.step(Kind::Branch, from, to)
            });
        }
        self.next = if to == 0 { from } else { to };
    }

    fn event(&mut self, packet: Packet, address: Option<u64>, state: &State) {
        self.observe(state);
        if packet == Packet::Psb && state.tsc.is_some() {
            // Its TSC sets the clock, even if that is the time of the last MTC.
            (self.latest.executed, self.easy_until) = (self.executed, 0);
        }
        // These wait for a branch, which has yet to be told of.
        if !matches!(packet, Packet::Pip { .. } | Packet::ModeExec { .. }) {
            self.catch_up();
        }
        let (at, is_placed) = (address.unwrap_or(self.next), u64::from(address.is_some()));
        let ratio = u64::from(state.core_ratio);
        match packet {
            Packet::Psb => {
                // As in perf, the first is at the start, whatever came before it.
                let distance = if std::mem::take(&mut self.is_at_start) { 0 } else { state.offset as u64 };
                self.packet(Synth::Psb, address.unwrap_or(0), 0, self.piece.offset + distance);
                self.packet(Synth::Cbr, address.unwrap_or(0), ratio, 0);
            }
            Packet::Cbr(_) => {
                self.cycle_base = Some((self.latest.tsc, self.latest.cycles));
                self.packet(Synth::Cbr, at, ratio, 0);
            }
            Packet::Ptw { payload, fup, .. } => self.packet(Synth::Ptwrite, at, fup.into(), payload),
            Packet::Mwait { hints, extensions } => {
                self.packet(Synth::Mwait, at, 0, u64::from(hints) | u64::from(extensions) << 32);
            }
            Packet::Pwre { state, sub_state, hardware } => {
                let payload = u64::from(hardware) << 7 | u64::from(sub_state) << 8 | u64::from(state) << 12;
                self.packet(Synth::Pwre, at, 0, payload);
            }
            Packet::Exstop { .. } => self.packet(Synth::Exstop, at, is_placed, 0),
            Packet::Pwrx { last, deepest, wake } => {
                self.packet(
                    Synth::Pwrx,
                    at,
                    0,
                    u64::from(deepest) | u64::from(last) << 4 | u64::from(wake) << 8,
                );
            }
            Packet::Evd { kind, payload } => {
                self.push(Step { len: kind, ..self.step(Kind::EventData, at, payload) })
            }
            Packet::Cfe { kind, vector, .. } => {
                self.packet(Synth::Evt, at, u64::from(kind) | is_placed << 7 | u64::from(vector) << 8, 0);
            }
            Packet::ModeExec { interrupts, .. } => self.packet(Synth::Iflag, at, interrupts.into(), 0),
            Packet::ModeTsx(change @ (Transaction::Begin | Transaction::Commit)) if address.is_some() => {
                let flags =
                    if change == Transaction::Begin { BranchFlags::IN_TX } else { BranchFlags::empty() };
                self.flush_last();
                self.push(Step { flags, ..self.step(Kind::Transaction, at, 0) });
            }
            _ => {}
        }
    }

    fn gap(&mut self, gap: Gap, state: &State) {
        let loss = match gap.cause {
            Cause::BeforePsb(_) => return,
            Cause::Overflow => Loss::Overflow,
            Cause::BadPacket(_) => Loss::BadPacket,
            Cause::MissingCode | Cause::BadInstruction => Loss::NoCode,
            Cause::EndlessLoop => Loss::EndlessLoop,
            _ => Loss::Mismatch,
        };
        let trail = std::mem::replace(
            &mut self.trail,
            if loss == Loss::NoCode { Trail::Lost } else { Trail::Followed },
        );
        if (trail, loss) == (Trail::Hopeless, Loss::NoCode) {
            return;
        }
        self.flush_last();
        self.observe(state);
        if loss == Loss::Overflow {
            (self.latest.executed, self.is_on) = (self.executed, false);
        }
        self.catch_up();
        self.push(self.estimated(self.step(Kind::Gap(loss), gap.address.unwrap_or(self.next), 0), state));
    }

    #[inline(always)]
    fn skippable(&self, state: &State) -> u64 {
        if self.wanted_branches.contains(BranchFlags::BRANCH) || (state.tsc, state.cycles) != self.seen {
            return 0;
        }
        self.easy_until.saturating_sub(self.executed)
    }

    #[inline(always)]
    fn skip(&mut self, count: u64, next: u64) {
        (self.executed, self.next) = (self.executed + count, next);
    }

    fn is_done(&self) -> bool {
        self.sender.is_none()
    }
}

impl Code for Stepper<'_, '_> {
    fn space(&mut self, address: u64, state: &State) -> Space {
        // A piece that continues another starts with no event but this.
        if std::mem::take(&mut self.continues) {
            self.seen.1 = state.cycles;
            self.observe(state);
            self.catch_up();
            (self.seen.1, self.next) = (0, address);
        }
        self.program.space(address, state)
    }

    fn bytes(&mut self, space: u64, address: u64) -> &[u8] {
        self.program.bytes(space, address, self.latest.tsc)
    }

    fn is_traced(&mut self, _space: u64, address: u64) -> bool {
        self.program.is_traced(address)
    }
}
