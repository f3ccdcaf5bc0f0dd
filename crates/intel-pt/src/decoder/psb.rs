//! Points of synchronisation: what a PSB+ says, and where a trace can be cut.

use std::ops::Range;

use ferf_disasm::x86::Bits;

use super::clock::{Clock, whole_tsc};
use super::seam::{BranchFlags, Cause, Code, Sink, State};
use super::{Config, Following, Pass};
use crate::errata::Errata;
use crate::packet::{PSB, Packet, Parser, find_psb};

/// The packets at the start of `bytes` and their lengths, up to a bad one or a PSB.
fn packets(errata: Errata, mut bytes: &[u8]) -> impl Iterator<Item = (Packet, usize)> {
    let mut parser = Parser::default();
    std::iter::from_fn(move || {
        let (packet, len) =
            errata.parse(&mut parser, bytes).ok().filter(|(packet, _)| *packet != Packet::Psb)?;
        bytes = &bytes[len..];
        Some((packet, len))
    })
}

/// The packets that restate the CPU's state after the PSB at the start of `bytes`.
fn statuses(errata: Errata, bytes: &[u8]) -> impl Iterator<Item = (Packet, usize)> {
    use Packet::*;
    packets(errata, bytes.get(PSB.len()..).unwrap_or_default()).take_while(|(packet, _)| {
        packet.is_timing()
            || matches!(
                packet,
                Fup(_) | ModeExec { .. } | ModeTsx(_) | Pip { .. } | Vmcs(_) | Cbr(_) | Mnt(_)
            )
    })
}

/// Whether tracing is next said to begin, which shows that the FUP before these bytes was an erratum's.
pub(super) fn enables_next(errata: Errata, bytes: &[u8]) -> bool {
    use Packet::*;
    let is_flow = |packet: &Packet| matches!(packet, Tnt { .. } | Tip(_) | TipPge(_) | TipPgd(_) | Ovf);
    matches!(packets(errata, bytes).map(|(packet, _)| packet).find(is_flow), Some(TipPge(_)))
}

/// The gist of a PSB+.
#[derive(Default)]
struct Header {
    /// The next instruction, if tracing is on.
    address: Option<u64>,
    bits: Option<Bits>,
    /// It restates everything, so nothing before it matters.
    is_complete: bool,
}

impl Header {
    fn of(errata: Errata, bytes: &[u8]) -> Self {
        let (mut header, mut end) = (Self::default(), PSB.len());
        for (packet, len) in statuses(errata, bytes) {
            match packet {
                Packet::Fup(ip) => header.address = ip.expand(&mut 0),
                Packet::ModeExec { bits, .. } => header.bits = Some(bits),
                _ => {}
            }
            end += len;
        }
        let rest = bytes.get(end..).unwrap_or_default();
        header.address = header.address.filter(|_| !enables_next(errata, rest));
        let is_ended = matches!(packets(errata, rest).next(), Some((Packet::PsbEnd, _)));
        Self { is_complete: is_ended && header.address.is_some() && header.bits.is_some(), ..header }
    }
}

/// The end of what the PSB at `start` leads.
fn next_psb(trace: &[u8], start: usize) -> usize {
    find_psb(trace, start + PSB.len()).unwrap_or(trace.len())
}

/// Cuts a trace into pieces of at least `size` bytes, but for the last, that can be decoded in any order.
///
/// A cut is at a PSB that came while tracing was on, since only those restate the mode and CR3.
pub fn pieces(config: &Config, trace: &[u8], size: usize) -> Vec<Range<usize>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    let mut psb = find_psb(trace, 0).map_or(trace.len(), |first| next_psb(trace, first));
    while psb < trace.len() {
        let next = next_psb(trace, psb);
        if psb - start >= size && Header::of(config.errata, &trace[psb..next]).is_complete {
            pieces.push(start..psb);
            start = psb;
        }
        psb = next;
    }
    pieces.push(start..trace.len());
    pieces
}

impl<'a, C: Code + Sink> Pass<'a, C> {
    pub(super) fn decode(&mut self, trace: &'a [u8], piece: Range<usize>) {
        let mut psb = find_psb(trace, piece.start).unwrap_or(trace.len());
        if trace.get(piece.start..psb).is_some_and(|skipped| skipped.iter().any(|&byte| byte != 0)) {
            self.state.offset = piece.start;
            self.lose(Cause::BeforePsb(psb - piece.start), None);
        }
        while psb < trace.len() && !self.client.is_done() {
            let next = next_psb(trace, psb);
            self.bytes = &trace[..next];
            // The piece before has told of this PSB.
            self.synchronise(psb, psb == piece.start && psb != 0);
            if psb >= piece.end {
                return;
            }
            self.clock.ceiling =
                statuses(self.config.errata, &trace[next..]).find_map(|(packet, _)| match packet {
                    Packet::Tsc(low) => Some(whole_tsc(low, self.config.reference_tsc)),
                    _ => None,
                });
            self.read_packets();
            psb = next;
        }
    }

    fn synchronise(&mut self, offset: usize, is_quiet: bool) {
        let header = Header::of(self.config.errata, &self.bytes[offset..]);
        self.state.offset = offset;
        self.finish_before(&header);
        if header.is_complete {
            self.state = State { offset, cycles: self.state.cycles, ..State::default() };
            (self.clock, self.defers_tips, self.space_until) = (Clock::default(), false, u64::MAX);
        }
        (self.parser, self.last_ip, self.position) = (Parser::default(), 0, offset + PSB.len());
        self.calls.clear();
        if self.blocks.is_full() {
            (self.blocks, *self.strides) = Default::default();
        }
        let bytes = self.bytes;
        for (packet, len) in statuses(self.config.errata, &bytes[offset..]) {
            self.position += len;
            match packet {
                Packet::Fup(ip) => _ = ip.expand(&mut self.last_ip),
                Packet::Mnt(_) if !is_quiet => self.client.event(packet, None, &self.state),
                _ => self.note(packet),
            }
        }
        match header.address {
            Some(address) if is_quiet || self.flow == Following::Yes => self.go_far(address),
            Some(address) => self.begin(address),
            None => self.flow = Following::Off,
        }
        if is_quiet {
            self.state.cycles = 0;
        } else {
            self.client.event(Packet::Psb, header.address, &self.state);
        }
    }

    /// Brings the flow up to a PSB.
    fn finish_before(&mut self, header: &Header) {
        self.settle();
        if self.flow == Following::Yes {
            match header.address {
                Some(address) => self.walk_to(address),
                None => self.branch(None, None, BranchFlags::TRACE_END),
            }
        }
        self.arrive();
        let is_other_mode = self.is_mode_known && header.bits.is_some_and(|bits| bits != self.state.bits);
        if self.flow == Following::Yes && header.address.is_some() && is_other_mode {
            self.lose(Cause::Mismatch, header.address);
        }
    }
}
