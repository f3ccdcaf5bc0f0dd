//! Writes the trace that a CPU would, from the instructions that it ran and what befell it.

use std::collections::VecDeque;
use std::mem;

use ferf_disasm::x86::{Bits, Classified, Flow};

use crate::packet::{Ip, IpForm, LONG_TNT, Packet, SHORT_TNT, Transaction};

/// The calls that a CPU remembers for return compression.
const REMEMBERED_CALLS: usize = 64;

/// The ways in which CPUs and their settings differ.
#[derive(Clone, Copy, Debug)]
pub struct Choices {
    /// A return to where its call was made is one bit, not an address.
    pub return_compression: bool,
    /// A TNT holds up to 47 branches, not 6.
    pub long_tnt: bool,
    /// An indirect branch's TIP waits for the TNT to fill.
    pub deferred_tips: bool,
    /// An address leaves out what it shares with the last one.
    pub ip_compression: bool,
    /// The bytes after which a PSB is due.
    pub psb_period: usize,
    /// The PADs before each packet that has an address.
    pub padding: u8,
    /// Without this the trace has no times.
    pub timing: Option<Timing>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            return_compression: true,
            long_tnt: false,
            deferred_tips: false,
            ip_compression: true,
            psb_period: 16 << 10,
            padding: 0,
            timing: None,
        }
    }
}

/// The timing packets to write besides TSC.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// An MTC comes every 2 to this power, at most 15, ticks of the crystal clock.
    pub mtc_period: Option<u8>,
    /// The TSC's rate over the crystal clock's, as numerator and denominator. MTC needs both above zero.
    pub tsc_per_ctc: (u32, u32),
    /// Whether to write CYCs.
    pub cycles: bool,
    /// The ratio of the core's clock to the bus's, or zero for no CBR.
    pub core_ratio: u8,
}

impl Timing {
    /// The crystal clock and fast counter at a TSC, if MTCs are on.
    fn crystal(&self, tsc: u64) -> Option<(u64, u16)> {
        self.mtc_period?;
        let (numerator, denominator) = (u128::from(self.tsc_per_ctc.0), u128::from(self.tsc_per_ctc.1));
        let scaled = u128::from(tsc) * denominator;
        let ctc = scaled.checked_div(numerator)?;
        Some((ctc as u64, (scaled % numerator).checked_div(denominator)?.min(0x1ff) as u16))
    }
}

/// Turns execution into packets. Tracing starts off, in 64-bit mode.
///
/// Call [`enable`](Self::enable), then [`instruction`](Self::instruction) for each one that runs, until
/// [`leave`](Self::leave) or [`disable`](Self::disable). A `rep` instruction is one, however often it repeats.
pub struct Encoder {
    choices: Choices,
    bytes: Vec<u8>,
    /// The bytes since the last PSB, or none before the first.
    since_psb: Option<usize>,
    outcomes: (u64, u8),
    deferred: Vec<u64>,
    last_ip: u64,
    calls: VecDeque<u64>,
    is_enabled: bool,
    bits: Bits,
    next_bits: Option<Bits>,
    paging: Option<Packet>,
    next_paging: Option<Packet>,
    in_transaction: bool,
    tsc: u64,
    is_tsc_due: bool,
    unreported_cycles: u64,
}

impl Encoder {
    /// An empty trace.
    pub fn new(choices: Choices) -> Self {
        Self {
            choices,
            bytes: Vec::new(),
            since_psb: None,
            outcomes: (0, 0),
            deferred: Vec::new(),
            last_ip: 0,
            calls: VecDeque::new(),
            is_enabled: false,
            bits: Bits::B64,
            next_bits: None,
            paging: None,
            next_paging: None,
            in_transaction: false,
            tsc: 0,
            is_tsc_due: false,
            unreported_cycles: 0,
        }
    }

    /// Tracing begins, and `address` is the first instruction.
    pub fn enable(&mut self, address: u64) {
        self.synchronise_if_due(None);
        if self.is_tsc_due {
            self.put_tsc();
        }
        self.put_paging();
        // A PSB has no mode while tracing is off.
        self.next_bits.get_or_insert(self.bits);
        self.put_mode();
        self.put_address(Packet::TipPge, Some(address));
        self.is_enabled = true;
    }

    /// An instruction ran, and `next` is the one after it.
    pub fn instruction(&mut self, address: u64, instruction: Classified, next: u64) {
        self.synchronise_if_due(Some(address));
        let following = address.wrapping_add(instruction.len.into());
        match instruction.flow {
            Flow::Plain | Flow::Jump(_) | Flow::PtWrite => {}
            Flow::MovToCr3 => self.put_paging(),
            Flow::Conditional(_) => self.put_outcome(next != following),
            // Such a call only fetches the instruction pointer.
            Flow::Call(target) if target == following => {}
            Flow::Call(_) => self.remember_call(following),
            Flow::IndirectCall => {
                self.remember_call(following);
                self.put_indirect(next);
            }
            Flow::IndirectJump => self.put_indirect(next),
            Flow::Return if self.calls.pop_back() == Some(next) => self.put_outcome(true),
            Flow::Return => {
                // Decoders differ on whether this return pops a call, so none of the earlier ones is relied on.
                self.calls.clear();
                self.put_address(Packet::Tip, Some(next));
            }
            Flow::Far(_) => self.put_far(next),
        }
    }

    /// A branch ran and left what is traced: a system call, with no `target`, or a jump out of an address filter.
    pub fn leave(&mut self, address: u64, instruction: Classified, target: Option<u64>) {
        self.synchronise_if_due(Some(address));
        if !matches!(instruction.flow, Flow::Far(_)) {
            self.calls.clear();
        }
        self.put_address(Packet::TipPgd, target);
        self.is_enabled = false;
    }

    /// Tracing ends before the instruction at `address`, as at an interrupt when the kernel is not traced.
    pub fn disable(&mut self, address: u64) {
        self.put_address(Packet::Fup, Some(address));
        self.put_address(Packet::TipPgd, None);
        self.is_enabled = false;
    }

    /// An interrupt, a fault or a VM exit came before the instruction at `address`, and `handler` is traced.
    pub fn interrupt(&mut self, address: u64, handler: u64) {
        self.put_address(Packet::Fup, Some(address));
        self.put_far(handler);
    }

    /// The next far transfer, interrupt or enabling leads to code of this mode.
    pub fn set_mode(&mut self, bits: Bits) {
        self.next_bits = Some(bits);
    }

    /// The next move to CR3, far transfer, interrupt or enabling leads to this address space.
    pub fn set_cr3(&mut self, cr3: u64, guest: bool) {
        self.next_paging = Some(Packet::Pip { cr3, guest });
    }

    /// A transaction begins or is committed before the instruction at `address`.
    pub fn transaction(&mut self, address: u64, begins: bool) {
        self.in_transaction = begins;
        self.packet(Packet::ModeTsx(if begins { Transaction::Begin } else { Transaction::Commit }));
        self.put_address(Packet::Fup, Some(address));
    }

    /// The transaction is undone before the instruction at `address`, and `handler` runs next.
    pub fn abort(&mut self, address: u64, handler: u64) {
        self.in_transaction = false;
        self.packet(Packet::ModeTsx(Transaction::Abort));
        self.interrupt(address, handler);
    }

    /// The last instruction was a `ptwrite` of 8 bytes or of 4. With its `address`, a FUP follows.
    pub fn ptwrite(&mut self, payload: u64, wide: bool, address: Option<u64>) {
        self.packet(Packet::Ptw { payload, wide, fup: address.is_some() });
        if address.is_some() {
            self.put_address(Packet::Fup, address);
        }
    }

    /// The CPU lost packets. Tracing resumes at an address, or is off.
    pub fn overflow(&mut self, resume: Option<u64>) {
        self.packet(Packet::Ovf);
        self.calls.clear();
        self.last_ip = 0;
        self.is_enabled = resume.is_some();
        if self.is_enabled {
            self.put_address(Packet::Fup, resume);
        }
    }

    /// The time-stamp counter has reached `tsc`, and the core has run for `cycles` more.
    pub fn advance_time(&mut self, tsc: u64, cycles: u64) {
        let Some(timing) = self.choices.timing else { return };
        let before = mem::replace(&mut self.tsc, tsc);
        if self.since_psb.is_none() {
            return;
        }
        if timing.cycles {
            self.unreported_cycles = self.unreported_cycles.saturating_add(cycles);
        }
        let period = |tsc| Some(timing.crystal(tsc)?.0 >> timing.mtc_period?.min(15));
        match period(before).zip(period(tsc)) {
            _ if !self.is_enabled => self.is_tsc_due |= tsc != before,
            Some((before, now)) if now.wrapping_sub(before) > 64 => self.put_tsc(),
            Some((before, now)) => {
                (before..now).for_each(|period| self.packet(Packet::Mtc((period + 1) as u8)))
            }
            None => {}
        }
    }

    /// Writes a packet that has no address, such as one for a power event, after all that is pending.
    pub fn packet(&mut self, packet: Packet) {
        self.flush();
        self.put(packet);
    }

    /// Makes a PSB due, as when a new buffer starts.
    pub fn request_psb(&mut self) {
        self.since_psb = self.since_psb.map(|_| usize::MAX);
    }

    /// The bytes that [`take`](Self::take) would give, give or take a pending TNT.
    pub fn buffered(&self) -> usize {
        self.bytes.len()
    }

    /// The trace since the last call. It ends with a whole packet, and nothing is pending.
    pub fn take(&mut self) -> Vec<u8> {
        self.flush();
        mem::take(&mut self.bytes)
    }

    fn put(&mut self, packet: Packet) {
        use Packet::*;
        let before = self.bytes.len();
        let is_timed =
            matches!(packet, Tnt { .. } | Tip(_) | TipPge(_) | TipPgd(_) | Mtc(_) | Tsc(_) | Ptw { .. });
        if is_timed && self.unreported_cycles != 0 {
            Cyc(mem::take(&mut self.unreported_cycles)).encode(&mut self.bytes);
        }
        packet.encode(&mut self.bytes);
        self.since_psb = self.since_psb.map(|count| count.saturating_add(self.bytes.len() - before));
    }

    fn flush(&mut self) {
        let (bits, count) = mem::take(&mut self.outcomes);
        if count != 0 {
            self.put(Packet::Tnt { bits, count, long: count > SHORT_TNT });
        }
        for target in mem::take(&mut self.deferred) {
            self.put_address(Packet::Tip, Some(target));
        }
    }

    fn put_outcome(&mut self, taken: bool) {
        self.outcomes = (self.outcomes.0 << 1 | u64::from(taken), self.outcomes.1 + 1);
        if self.outcomes.1 == if self.choices.long_tnt { LONG_TNT } else { SHORT_TNT } {
            self.flush();
        }
    }

    fn put_indirect(&mut self, target: u64) {
        if self.choices.deferred_tips && self.outcomes.1 != 0 && self.deferred.len() < 4 {
            self.deferred.push(target);
        } else {
            self.put_address(Packet::Tip, Some(target));
        }
    }

    fn put_far(&mut self, target: u64) {
        self.put_paging();
        self.put_mode();
        self.put_address(Packet::Tip, Some(target));
    }

    fn put_paging(&mut self) {
        if let Some(pip) = self.next_paging.take() {
            self.paging = Some(pip);
            self.packet(pip);
        }
    }

    fn put_mode(&mut self) {
        if let Some(bits) = self.next_bits.take() {
            self.bits = bits;
            self.packet(Packet::ModeExec { bits, interrupts: false });
        }
    }

    fn put_address(&mut self, packet: fn(Ip) -> Packet, address: Option<u64>) {
        self.flush();
        (0..self.choices.padding).for_each(|_| self.put(Packet::Pad));
        let ip = address.map_or(Ip::SUPPRESSED, |address| {
            let shortest = if self.choices.ip_compression { IpForm::Low16 } else { IpForm::Extended48 };
            let forms = IpForm::ALL.into_iter().skip(shortest as usize);
            let mut ips = forms.map(|form| Ip::new(form, address));
            let fitting = ips.find(|ip| ip.expand(&mut { self.last_ip }) == Some(address));
            self.last_ip = address;
            fitting.unwrap_or(Ip::new(IpForm::Full, address))
        });
        self.put(packet(ip));
    }

    fn remember_call(&mut self, return_address: u64) {
        if self.calls.len() == REMEMBERED_CALLS {
            self.calls.pop_front();
        }
        if self.choices.return_compression {
            self.calls.push_back(return_address);
        }
    }

    fn put_tsc(&mut self) {
        self.is_tsc_due = false;
        let Some(timing) = self.choices.timing else { return };
        self.packet(Packet::Tsc(self.tsc));
        if let Some((ctc, fast_counter)) = timing.crystal(self.tsc) {
            self.put(Packet::Tma { ctc: ctc as u16, fast_counter });
        }
    }

    fn synchronise_if_due(&mut self, address: Option<u64>) {
        if self.since_psb.is_some_and(|count| count < self.choices.psb_period.max(1)) {
            return;
        }
        self.packet(Packet::Psb);
        self.calls.clear();
        self.last_ip = 0;
        self.put_tsc();
        if let Some(ratio) = self.choices.timing.map(|timing| timing.core_ratio).filter(|&ratio| ratio != 0) {
            self.put(Packet::Cbr(ratio));
        }
        if let Some(pip) = self.paging {
            self.put(pip);
        }
        if self.in_transaction {
            self.put(Packet::ModeTsx(Transaction::Begin));
        }
        if address.is_some() {
            self.put(Packet::ModeExec { bits: self.bits, interrupts: false });
            self.put_address(Packet::Fup, address);
        }
        self.put(Packet::PsbEnd);
        self.since_psb = Some(0);
    }
}
