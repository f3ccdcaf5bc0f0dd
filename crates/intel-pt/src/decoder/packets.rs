//! What each packet between two PSBs means.

use std::mem;

use ferf_disasm::x86::Far;

use super::blocks::Ending;
use super::psb::enables_next;
use super::seam::{BranchFlags, Cause, Code, Sink};
use super::walk::Goal;
use super::{Following, Fup, Pass};
use crate::packet::{Ip, Packet, Transaction};

/// Whether an EVD can belong to a CFE of this type: a fault's address to an interrupt, an exit's details to a VM exit.
fn describes(data: Packet, event: u8) -> bool {
    match data {
        Packet::Evd { kind: 0, .. } => matches!(event, 1 | 9),
        Packet::Evd { kind: 1 | 2, .. } => matches!(event, 8 | 9),
        _ => true,
    }
}

impl<C: Code + Sink> Pass<'_, C> {
    pub(super) fn read_packets(&mut self) {
        let bytes = self.bytes;
        self.is_plain = false;
        while let Some(&header) = bytes.get(self.position) {
            self.state.offset = self.position;
            if self.is_plain {
                // Nearly all of a trace is short TNTs and TIPs.
                if let room @ 1.. = self.client.skippable(&self.state) {
                    self.hurry(room);
                    if self.position != self.state.offset {
                        continue;
                    }
                } else if let Some(outcomes) = self.short_tnt(header) {
                    self.follow_outcomes(outcomes.into(), outcomes.ilog2() as u8);
                    continue;
                } else if let Some(target) = self.tip(header) {
                    self.follow_to_target(target);
                    continue;
                }
            }
            self.read_packet();
        }
        self.release(None);
    }

    /// Reads the next packet if it is a short TNT. Its outcomes are the bits below a 1.
    #[inline(always)]
    pub(super) fn short_tnt(&mut self, header: u8) -> Option<u8> {
        if header & 1 != 0 || header <= 2 {
            return None;
        }
        self.position += 1;
        Some(header >> 1)
    }

    /// Reads the next packet if it is a TIP with a target.
    #[inline(always)]
    pub(super) fn tip(&mut self, header: u8) -> Option<u64> {
        if header & 0x1f != 0x0d {
            return None;
        }
        let (ip, len) = Ip::parse(header, &self.bytes[self.position..]).ok()?;
        let target = ip.expand(&mut self.last_ip)?;
        self.position += len;
        Some(target)
    }

    #[inline(never)]
    fn read_packet(&mut self) {
        match self.config.errata.parse(&mut self.parser, &self.bytes[self.position..]) {
            Ok((packet, len)) => {
                self.position += len;
                if packet.is_timing() && self.is_plain {
                    return self.keep_time(packet);
                }
                self.take(packet);
            }
            Err(why) => {
                self.settle();
                self.lose(Cause::BadPacket(why), None);
                self.position = self.bytes.len();
            }
        }
        self.is_plain = self.flow == Following::Yes
            && (self.next_fup == Fup::Interrupt && self.interrupted.is_none())
            && (self.held.is_empty() && self.on_arrival.is_empty() && !self.parser.is_in_block());
    }

    fn take(&mut self, packet: Packet) {
        use Packet::*;
        if let Cfe { kind, .. } = packet
            && self
                .held
                .iter()
                .rev()
                .take_while(|held| matches!(held, Evd { .. }))
                .any(|data| !describes(*data, kind))
        {
            self.lose(Cause::OutOfPlace, None);
        }
        let is_on = self.flow != Following::Off;
        match packet {
            Pad | Psb | PsbEnd => {}
            Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) => {
                // A sleep's start must not get the time of its end.
                if matches!(packet, Tsc(_) | Mtc(_)) && matches!(self.held.last(), Some(Pwre { .. })) {
                    self.release(None);
                }
                self.keep_time(packet);
            }
            Tnt { bits, count, .. } => self.take_tnt(bits, count),
            Tip(ip) => self.take_tip(ip),
            TipPge(ip) => self.take_enable(ip),
            TipPgd(ip) => self.take_disable(ip),
            Fup(ip) => self.take_fup(ip),
            Ovf => {
                self.settle();
                self.arrive();
                self.lose(Cause::Overflow, None);
                (self.flow, self.last_ip) = (Following::Overflowed, 0);
            }
            Pip { .. } => self.take_pip(packet),
            ModeExec { .. } if is_on => {
                self.on_arrival.push(packet);
                self.expect_mode_fup();
            }
            ModeTsx(state) if is_on => {
                self.held.push(packet);
                self.next_fup =
                    if state == Transaction::Abort { super::Fup::Abort } else { super::Fup::Mode };
            }
            Ptw { fup: true, .. } => self.hold(packet, super::Fup::PtWrite),
            Ptw { .. } => {
                self.settle();
                let address = self.run_ptwrite();
                self.announce(packet, address);
            }
            Exstop { fup: true } | Bep { fup: true } | Cfe { fup: true, .. } | Trig { fup: true, .. } => {
                self.hold(packet, super::Fup::Event);
            }
            Mwait { .. } | Pwre { .. } | Bbp { .. } | Bip { .. } | Evd { .. } | Cfe { .. } => {
                self.held.push(packet)
            }
            Cbr(_) | Mnt(_) | Vmcs(_) => self.announce(packet, None),
            ModeExec { .. }
            | ModeTsx(_)
            | Exstop { .. }
            | Bep { .. }
            | Trig { .. }
            | Pwrx { .. }
            | TraceStop => {
                self.release(None);
                self.announce(packet, None);
            }
        }
    }

    fn expect_mode_fup(&mut self) {
        if self.next_fup == Fup::Interrupt {
            self.next_fup = Fup::Mode;
        }
    }

    fn hold(&mut self, packet: Packet, fup: Fup) {
        self.held.push(packet);
        self.next_fup = fup;
    }

    #[inline]
    fn keep_time(&mut self, packet: Packet) {
        self.clock.apply(packet, &self.config, &mut self.state);
        if self.state.tsc.is_some_and(|now| now >= self.space_until) && self.flow == Following::Yes {
            self.go_far(self.blocks[self.at].start);
        }
    }

    /// Brings the state up to date with a packet.
    pub(super) fn note(&mut self, packet: Packet) {
        match packet {
            Packet::ModeExec { bits, .. } => (self.state.bits, self.is_mode_known) = (bits, true),
            Packet::ModeTsx(state) => self.state.in_transaction = state == Transaction::Begin,
            Packet::Pip { cr3, guest } => (self.state.cr3, self.state.guest) = (Some(cr3), guest),
            Packet::Vmcs(address) => self.state.vmcs = Some(address),
            _ => self.clock.apply(packet, &self.config, &mut self.state),
        }
    }

    fn announce(&mut self, packet: Packet, address: Option<u64>) {
        self.note(packet);
        self.client.event(packet, address, &self.state);
    }

    fn release(&mut self, address: Option<u64>) {
        for index in 0..self.held.len() {
            self.announce(self.held[index], address);
        }
        self.held.clear();
    }

    /// Applies the CR3 and mode that waited for a branch.
    pub(super) fn arrive(&mut self) {
        for index in 0..self.on_arrival.len() {
            self.announce(self.on_arrival[index], None);
        }
        self.on_arrival.clear();
    }

    /// Gives up on the packets that would have completed an event.
    pub(super) fn settle(&mut self) {
        (self.next_fup, self.interrupted) = (Fup::Interrupt, None);
        self.release(None);
    }

    fn take_tnt(&mut self, bits: u64, count: u8) {
        self.settle();
        match self.flow {
            Following::Yes => self.follow_outcomes(bits, count),
            Following::Off => self.lose(Cause::OutOfPlace, None),
            Following::Lost | Following::Overflowed => {}
        }
    }

    /// The target of an indirect branch in the midst of a TNT.
    #[cold]
    pub(super) fn deferred_target(&mut self) -> Option<u64> {
        loop {
            let mut parser = self.parser;
            match self.config.errata.parse(&mut parser, &self.bytes[self.position..]).ok()? {
                (Packet::Tip(ip), len) => {
                    (self.position, self.defers_tips) = (self.position + len, true);
                    return ip.expand(&mut self.last_ip);
                }
                (packet, len) if packet.is_timing() || matches!(packet, Packet::Cbr(_)) => {
                    self.position += len;
                    self.take(packet);
                }
                _ => return None,
            }
        }
    }

    fn take_tip(&mut self, ip: Ip) {
        let interrupted = self.interrupted;
        self.settle();
        let Some(target) = ip.expand(&mut self.last_ip) else { return self.lose(Cause::OutOfPlace, None) };
        match (self.flow, interrupted) {
            (Following::Yes, Some(source)) => {
                self.interrupt(source, Some(target), BranchFlags::empty());
                self.go_far(target);
            }
            (Following::Yes, None) => {
                self.follow_to_target(target);
                if !self.on_arrival.is_empty() && self.flow == Following::Yes {
                    self.arrive();
                    self.go_far(target);
                }
            }
            (Following::Off, _) => {
                self.lose(Cause::OutOfPlace, None);
                self.resume_at_tip(target);
            }
            (Following::Lost | Following::Overflowed, _) => self.resume_at_tip(target),
        }
    }

    /// The outcomes that follow a deferred TIP's branch came before it, so no such TIP is a safe place to resume.
    #[cold]
    pub(super) fn resume_at_tip(&mut self, target: u64) {
        if !self.defers_tips {
            self.begin(target);
        }
    }

    fn interrupt(&mut self, (from, is_abort): (u64, bool), to: Option<u64>, more: BranchFlags) {
        let was_guest = self.state.guest;
        self.arrive();
        let kind = match to {
            _ if is_abort => BranchFlags::TX_ABORT,
            None => BranchFlags::ASYNC,
            Some(_) if was_guest && !self.state.guest => {
                BranchFlags::ASYNC | BranchFlags::CALL | BranchFlags::VM_EXIT
            }
            Some(_) => BranchFlags::ASYNC | BranchFlags::CALL | BranchFlags::INTERRUPT,
        };
        self.branch(Some(from), to, kind | more);
    }

    fn take_enable(&mut self, ip: Ip) {
        self.settle();
        let target = ip.expand(&mut self.last_ip);
        if self.flow == Following::Yes || target.is_none() {
            self.lose(Cause::OutOfPlace, None);
        }
        if let Some(target) = target {
            self.begin(target);
        }
    }

    fn take_disable(&mut self, ip: Ip) {
        let (interrupted, target) = (self.interrupted, ip.expand(&mut self.last_ip));
        self.settle();
        if self.flow == Following::Yes {
            match interrupted.filter(|&(_, is_abort)| is_abort || !self.is_at_faulty_vm_entry()) {
                Some(source) => self.interrupt(source, target, BranchFlags::TRACE_END),
                None => self.follow_out(target),
            }
        }
        self.arrive();
        self.flow = Following::Off;
    }

    fn is_at_faulty_vm_entry(&mut self) -> bool {
        self.config.errata.skd022 && {
            let block = self.read_block(self.at);
            block.ending == Ending::Far(Far::VmEntry) && block.last() == block.start
        }
    }

    fn take_fup(&mut self, ip: Ip) {
        let purpose = mem::replace(&mut self.next_fup, Fup::Interrupt);
        self.interrupted = None;
        let Some(address) = ip.expand(&mut self.last_ip) else { return self.release(None) };
        if self.flow == Following::Overflowed {
            let is_event = matches!(purpose, Fup::Event | Fup::PtWrite);
            self.release(Some(address));
            if !is_event && enables_next(self.config.errata, &self.bytes[self.position..]) {
                self.flow = Following::Off;
            } else if !is_event {
                self.begin(address);
                self.interrupted = (purpose == Fup::Abort).then_some((address, true));
            }
            return;
        }
        if self.flow == Following::Yes {
            if purpose == Fup::Abort && self.config.errata.bdm64 && !self.leads_to(address) {
                self.go_far(address);
            }
            self.walk_to(address);
        }
        if self.flow == Following::Lost {
            self.begin(address);
        }
        match purpose {
            _ if self.flow == Following::Off => {}
            Fup::Interrupt | Fup::Abort => self.interrupted = Some((address, purpose == Fup::Abort)),
            Fup::PtWrite => _ = self.run_ptwrite(),
            Fup::Mode | Fup::Event if self.on_arrival.is_empty() => {}
            Fup::Mode | Fup::Event => {
                self.arrive();
                self.go_far(address);
            }
        }
        self.release(Some(address));
    }

    /// Runs up to and through the next `ptwrite`, and returns its address.
    fn run_ptwrite(&mut self) -> Option<u64> {
        let block = (self.flow == Following::Yes).then(|| self.walk(Goal::Ending(Ending::PtWrite)))??;
        if block.ending != Ending::PtWrite {
            self.mismatch(&block);
            return None;
        }
        self.run(&block);
        self.at = block.next[0];
        Some(block.last())
    }

    /// A PIP belongs to an interrupt, or else to the next move to CR3 or far transfer.
    fn take_pip(&mut self, pip: Packet) {
        self.on_arrival.push(pip);
        if self.flow == Following::Yes && self.interrupted.is_some() {
            return;
        }
        match (self.flow == Following::Yes).then(|| self.walk(Goal::Ending(Ending::MovToCr3))).flatten() {
            Some(block) if matches!(block.ending, Ending::Far(_)) => {}
            Some(block) => {
                if block.ending == Ending::MovToCr3 {
                    self.run(&block);
                    self.at = block.next[0];
                }
                self.arrive();
                self.go_far(self.blocks[self.at].start);
            }
            None => self.arrive(),
        }
    }
}
