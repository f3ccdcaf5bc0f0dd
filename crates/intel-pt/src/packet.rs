//! Packets, from bytes and to bytes, as Intel's manual (volume 3, "Intel Processor Trace") lays them out.

use ferf_disasm::x86::Bits;

/// The bytes of a PSB, which no other packets can form.
pub const PSB: [u8; 16] = [2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82];

/// The most branches in a short TNT.
pub(crate) const SHORT_TNT: u8 = 6;
/// The most branches in a long TNT.
pub(crate) const LONG_TNT: u8 = 47;

/// One packet. Reserved bits are not kept. A field named `fup` promises a FUP with the event's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Packet {
    Pad,
    /// The outcomes of `count` branches, 1 for taken, with the latest in bit 0.
    Tnt {
        bits: u64,
        count: u8,
        long: bool,
    },
    /// The target of an indirect or asynchronous branch.
    Tip(Ip),
    /// Where tracing begins.
    TipPge(Ip),
    /// The target of the branch that ends tracing.
    TipPgd(Ip),
    /// Where an event happened.
    Fup(Ip),
    ModeExec {
        bits: Bits,
        interrupts: bool,
    },
    ModeTsx(Transaction),
    /// A new value of CR3, less its five lowest bits.
    Pip {
        cr3: u64,
        guest: bool,
    },
    /// The address of a virtual CPU's control structure.
    Vmcs(u64),
    Psb,
    PsbEnd,
    Ovf,
    TraceStop,
    /// The low 56 bits of the time-stamp counter.
    Tsc(u64),
    /// The low bits of the crystal clock at the last TSC, and the TSC's ticks since it changed.
    Tma {
        ctc: u16,
        fast_counter: u16,
    },
    Mtc(u8),
    /// Core cycles since the last CYC.
    Cyc(u64),
    /// The ratio of the core's clock to the bus's.
    Cbr(u8),
    Mnt(u64),
    /// The operand of a `ptwrite`, of 8 bytes if `wide` and otherwise of 4.
    Ptw {
        payload: u64,
        wide: bool,
        fup: bool,
    },
    Exstop {
        fup: bool,
    },
    Mwait {
        hints: u32,
        extensions: u32,
    },
    /// Entry to a sleep state.
    Pwre {
        state: u8,
        sub_state: u8,
        hardware: bool,
    },
    /// Return from a sleep state.
    Pwrx {
        last: u8,
        deepest: u8,
        wake: u8,
    },
    /// The start of a block of BIPs, of 8 bytes each if `wide` and otherwise of 4.
    Bbp {
        kind: u8,
        wide: bool,
    },
    Bip {
        id: u8,
        payload: u64,
        wide: bool,
    },
    Bep {
        fup: bool,
    },
    /// An interrupt, a VM exit or their like.
    Cfe {
        kind: u8,
        vector: u8,
        fup: bool,
    },
    /// Data for the next CFE.
    Evd {
        kind: u8,
        payload: u64,
    },
    /// The triggers that fired, and the instructions since the last packet with an address or outcome.
    Trig {
        triggers: u8,
        instructions: Option<u16>,
        multiple: bool,
        fup: bool,
    },
}

/// What a MODE.TSX says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    /// None is open, or the open one has been committed.
    Commit = 0,
    /// One is open.
    Begin = 1,
    /// The open one has been undone.
    Abort = 2,
}

impl Transaction {
    pub(crate) const ALL: [Self; 3] = [Self::Commit, Self::Begin, Self::Abort];
}

/// How much of an address a packet holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpForm {
    /// None of it.
    Suppressed = 0,
    /// The low 16 bits. The rest is the last address's.
    Low16 = 1,
    /// The low 32 bits.
    Low32 = 2,
    /// The low 48 bits, to be sign-extended.
    Extended48 = 3,
    /// The low 48 bits.
    Low48 = 4,
    /// All of it.
    Full = 6,
}

impl IpForm {
    pub(crate) const ALL: [Self; 6] =
        [Self::Suppressed, Self::Low16, Self::Low32, Self::Extended48, Self::Low48, Self::Full];

    #[inline]
    fn len(self) -> usize {
        // A table by value would be built on the stack for each packet.
        const LENGTHS: &[usize] = &[0, 2, 4, 6, 6, 0, 8];
        LENGTHS[self as usize]
    }

    #[inline]
    fn mask(self) -> u64 {
        const MASKS: &[u64] = &[0, 0xffff, 0xffff_ffff, (1 << 48) - 1, (1 << 48) - 1, 0, u64::MAX];
        MASKS[self as usize]
    }
}

/// A compressed address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Ip {
    pub form: IpForm,
    pub payload: u64,
}

impl Ip {
    /// No address.
    pub const SUPPRESSED: Self = Self { form: IpForm::Suppressed, payload: 0 };

    /// The part of an address that a form holds.
    pub fn new(form: IpForm, address: u64) -> Self {
        Self { form, payload: address & form.mask() }
    }

    /// The whole address, which also becomes the `last` one.
    #[inline]
    pub fn expand(self, last: &mut u64) -> Option<u64> {
        *last = match self.form {
            IpForm::Suppressed => return None,
            IpForm::Extended48 => ((self.payload << 16) as i64 >> 16) as u64,
            form => *last & !form.mask() | self.payload,
        };
        Some(*last)
    }

    #[inline]
    pub(crate) fn parse(header: u8, bytes: &[u8]) -> Result<(Self, usize), BadPacket> {
        let form = match header >> 5 {
            0 => IpForm::Suppressed,
            1 => IpForm::Low16,
            2 => IpForm::Low32,
            3 => IpForm::Extended48,
            4 => IpForm::Low48,
            6 => IpForm::Full,
            _ => return Err(BadPacket::Unknown),
        };
        Ok((Self { form, payload: number(bytes, 1, form.len())? }, 1 + form.len()))
    }
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPacket {
    /// The header or a field has a reserved value.
    #[error("unknown packet")]
    Unknown,
    /// The bytes end inside it.
    #[error("cut packet")]
    Cut,
}

/// The little-endian number of `len` bytes, at most 8, at `start`.
#[inline]
fn number(bytes: &[u8], start: usize, len: usize) -> Result<u64, BadPacket> {
    if let Some(word) = bytes.get(start..).and_then(<[u8]>::first_chunk) {
        return Ok(u64::from_le_bytes(*word) & u64::MAX.checked_shr(64 - 8 * len as u32).unwrap_or(0));
    }
    let bytes = bytes.get(start..start + len).ok_or(BadPacket::Cut)?;
    Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// Reads packets in order. It remembers whether a block is open, since a BIP looks like a TNT.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parser {
    /// Whether the open block's items are wide.
    block: Option<bool>,
}

impl Parser {
    /// The packet at the start of `bytes`, and its length.
    #[inline]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
        let header = *bytes.first().ok_or(BadPacket::Cut)?;
        let (packet, len) = match self.block {
            Some(wide) if header & 7 == 4 => {
                let len = if wide { 8 } else { 4 };
                (Packet::Bip { id: header >> 3, payload: number(bytes, 1, len)?, wide }, 1 + len)
            }
            _ => parse_outside_block(header, bytes)?,
        };
        match packet {
            Packet::Bbp { wide, .. } => self.block = Some(wide),
            _ if self.block.is_some() && !packet.may_be_in_block() => self.block = None,
            _ => {}
        }
        Ok((packet, len))
    }

    pub(crate) fn is_in_block(self) -> bool {
        self.block.is_some()
    }

    /// A parser in the state in which this packet can come.
    pub(crate) fn before(packet: Packet) -> Self {
        Self { block: if let Packet::Bip { wide, .. } = packet { Some(wide) } else { None } }
    }
}

#[inline]
fn parse_outside_block(header: u8, bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
    let with_ip = |packet: fn(Ip) -> Packet| Ip::parse(header, bytes).map(|(ip, len)| (packet(ip), len));
    match header {
        0 => Ok((Packet::Pad, 1)),
        2 => parse_extended(bytes),
        _ if header & 1 == 0 => Ok((tnt(u64::from(header >> 1), false), 1)),
        _ if header & 3 == 3 => parse_cyc(header, bytes),
        0x19 => Ok((Packet::Tsc(number(bytes, 1, 7)?), 8)),
        0x59 => Ok((Packet::Mtc(number(bytes, 1, 1)? as u8), 2)),
        0x99 => Ok((parse_mode(number(bytes, 1, 1)? as u8)?, 2)),
        0xd9 => {
            let [flags, triggers] = (number(bytes, 1, 2)? as u16).to_le_bytes();
            let instructions = if flags & 0x40 == 0 { None } else { Some(number(bytes, 3, 2)? as u16) };
            let (multiple, fup) = (flags & 0x20 != 0, flags & 0x80 != 0);
            Ok((Packet::Trig { triggers, instructions, multiple, fup }, instructions.map_or(3, |_| 5)))
        }
        _ => match header & 0x1f {
            0x01 => with_ip(Packet::TipPgd),
            0x0d => with_ip(Packet::Tip),
            0x11 => with_ip(Packet::TipPge),
            0x1d => with_ip(Packet::Fup),
            _ => Err(BadPacket::Unknown),
        },
    }
}

/// The outcomes are the bits below the highest that is set.
#[inline]
fn tnt(marked: u64, long: bool) -> Packet {
    let count = marked.ilog2();
    Packet::Tnt { bits: marked ^ 1 << count, count: count as u8, long }
}

#[inline]
fn parse_cyc(header: u8, bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
    let (mut cycles, mut len, mut has_more) = (u128::from(header >> 3), 1, header & 4 != 0);
    while has_more {
        if len == 15 {
            return Err(BadPacket::Unknown);
        }
        let byte = *bytes.get(len).ok_or(BadPacket::Cut)?;
        cycles |= u128::from(byte >> 1) << (7 * len - 2);
        (len, has_more) = (len + 1, byte & 1 != 0);
    }
    Ok((Packet::Cyc(u64::try_from(cycles).map_err(|_| BadPacket::Unknown)?), len))
}

fn parse_mode(payload: u8) -> Result<Packet, BadPacket> {
    match (payload >> 5, usize::from(payload & 3)) {
        (0, mode @ 0..=2) => Ok(Packet::ModeExec {
            bits: [Bits::B16, Bits::B64, Bits::B32][mode],
            interrupts: payload & 4 != 0,
        }),
        (1, state @ 0..=2) => Ok(Packet::ModeTsx(Transaction::ALL[state])),
        _ => Err(BadPacket::Unknown),
    }
}

fn parse_extended(bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
    let opcode = number(bytes, 1, 1)? as u8;
    let fup = opcode & 0x80 != 0;
    let of = |len: usize, packet: &dyn Fn(u64) -> Packet| Ok((packet(number(bytes, 2, len)?), 2 + len));
    let nibble = |value: u64, index: u32| (value >> (4 * index)) as u8 & 0xf;
    match opcode {
        0x82 if bytes.starts_with(&PSB) => Ok((Packet::Psb, PSB.len())),
        0x82 if PSB.starts_with(bytes) => Err(BadPacket::Cut),
        0x23 => Ok((Packet::PsbEnd, 2)),
        0xf3 => Ok((Packet::Ovf, 2)),
        0x83 => Ok((Packet::TraceStop, 2)),
        0x62 | 0xe2 => Ok((Packet::Exstop { fup }, 2)),
        0x33 | 0xb3 => Ok((Packet::Bep { fup }, 2)),
        0xa3 if number(bytes, 2, 6)? != 0 => of(6, &|marked| tnt(marked, true)),
        0x43 => of(6, &|value| Packet::Pip { cr3: value >> 1 << 5, guest: value & 1 != 0 }),
        0xc8 => of(5, &|page| Packet::Vmcs(page << 12)),
        0x03 => of(2, &|ratio| Packet::Cbr(ratio as u8)),
        0x73 => of(5, &|value| Packet::Tma { ctc: value as u16, fast_counter: (value >> 24) as u16 & 0x1ff }),
        0x12 | 0x92 => of(4, &|payload| Packet::Ptw { payload, wide: false, fup }),
        0x32 | 0xb2 => of(8, &|payload| Packet::Ptw { payload, wide: true, fup }),
        0xc2 => of(8, &|value| Packet::Mwait { hints: value as u32, extensions: (value >> 32) as u32 }),
        0x22 => of(2, &|value| Packet::Pwre {
            state: nibble(value, 3),
            sub_state: nibble(value, 2),
            hardware: value & 0x80 != 0,
        }),
        0xa2 => of(5, &|value| Packet::Pwrx {
            last: nibble(value, 1),
            deepest: nibble(value, 0),
            wake: nibble(value, 2),
        }),
        0x63 => of(1, &|value| Packet::Bbp { kind: value as u8 & 0x1f, wide: value & 0x80 == 0 }),
        0x13 => of(2, &|value| Packet::Cfe {
            kind: value as u8 & 0x1f,
            vector: (value >> 8) as u8,
            fup: value & 0x80 != 0,
        }),
        0x53 => {
            Ok((Packet::Evd { kind: number(bytes, 2, 1)? as u8 & 0x3f, payload: number(bytes, 3, 8)? }, 11))
        }
        0xc3 if number(bytes, 2, 1)? == 0x88 => Ok((Packet::Mnt(number(bytes, 3, 8)?), 11)),
        _ => Err(BadPacket::Unknown),
    }
}

impl Packet {
    /// Whether it is padding or time, which can come between any two packets.
    #[inline]
    pub(crate) fn is_timing(self) -> bool {
        matches!(self, Self::Pad | Self::Tsc(_) | Self::Tma { .. } | Self::Mtc(_) | Self::Cyc(_))
    }

    #[inline]
    fn may_be_in_block(self) -> bool {
        use Packet::*;
        self.is_timing()
            || matches!(self, Cbr(_) | Mnt(_) | Fup(_))
            || matches!(self, Bip { .. } | Exstop { .. } | Pwre { .. } | Pwrx { .. })
    }

    /// Appends its bytes. A value that does not fit its field gives some other packet.
    pub fn encode(self, out: &mut Vec<u8>) {
        let mut put = |header: &[u8], value: u64, len: usize| {
            out.extend_from_slice(header);
            out.extend_from_slice(&value.to_le_bytes()[..len]);
        };
        let top = |flag: bool| u8::from(flag) << 7;
        let width = |wide: bool| if wide { 8 } else { 4 };
        let mut put_ip =
            |opcode: u8, ip: Ip| put(&[opcode | (ip.form as u8) << 5], ip.payload, ip.form.len());
        match self {
            Self::Tip(ip) => put_ip(0x0d, ip),
            Self::TipPge(ip) => put_ip(0x11, ip),
            Self::TipPgd(ip) => put_ip(0x01, ip),
            Self::Fup(ip) => put_ip(0x1d, ip),
            Self::Pad => out.push(0),
            Self::Tnt { bits, count, long: false } => put(&[], (1 << (count & 63) | bits) << 1, 1),
            Self::Tnt { bits, count, long: true } => put(&[2, 0xa3], 1 << (count & 63) | bits, 6),
            Self::ModeExec { bits, interrupts } => {
                let mode = u8::from(bits == Bits::B64) | u8::from(bits == Bits::B32) << 1;
                out.extend([0x99, mode | u8::from(interrupts) << 2]);
            }
            Self::ModeTsx(state) => out.extend([0x99, 0x20 | state as u8]),
            Self::Pip { cr3, guest } => put(&[2, 0x43], cr3 >> 5 << 1 | u64::from(guest), 6),
            Self::Vmcs(address) => put(&[2, 0xc8], address >> 12, 5),
            Self::Psb => out.extend(PSB),
            Self::PsbEnd => out.extend([2, 0x23]),
            Self::Ovf => out.extend([2, 0xf3]),
            Self::TraceStop => out.extend([2, 0x83]),
            Self::Tsc(ticks) => put(&[0x19], ticks, 7),
            Self::Tma { ctc, fast_counter } => {
                put(&[2, 0x73], u64::from(ctc) | u64::from(fast_counter) << 24, 5)
            }
            Self::Mtc(ctc) => out.extend([0x59, ctc]),
            Self::Cyc(cycles) => encode_cyc(cycles, out),
            Self::Cbr(ratio) => out.extend([2, 0x03, ratio, 0]),
            Self::Mnt(payload) => put(&[2, 0xc3, 0x88], payload, 8),
            Self::Ptw { payload, wide, fup } => {
                put(&[2, 0x12 | u8::from(wide) << 5 | top(fup)], payload, width(wide))
            }
            Self::Exstop { fup } => out.extend([2, 0x62 | top(fup)]),
            Self::Mwait { hints, extensions } => {
                put(&[2, 0xc2], u64::from(hints) | u64::from(extensions) << 32, 8)
            }
            Self::Pwre { state, sub_state, hardware } => {
                out.extend([2, 0x22, top(hardware), state << 4 | sub_state])
            }
            Self::Pwrx { last, deepest, wake } => put(&[2, 0xa2, last << 4 | deepest], wake.into(), 4),
            Self::Bbp { kind, wide } => out.extend([2, 0x63, kind | top(!wide)]),
            Self::Bip { id, payload, wide } => put(&[id << 3 | 4], payload, width(wide)),
            Self::Bep { fup } => out.extend([2, 0x33 | top(fup)]),
            Self::Cfe { kind, vector, fup } => out.extend([2, 0x13, kind | top(fup), vector]),
            Self::Evd { kind, payload } => put(&[2, 0x53, kind], payload, 8),
            Self::Trig { triggers, instructions, multiple, fup } => {
                let flags = top(fup) | u8::from(instructions.is_some()) << 6 | u8::from(multiple) << 5;
                put(
                    &[0xd9, flags, triggers],
                    instructions.unwrap_or(0).into(),
                    instructions.map_or(0, |_| 2),
                );
            }
        }
    }
}

fn encode_cyc(cycles: u64, out: &mut Vec<u8>) {
    let mut rest = cycles >> 5;
    out.push((cycles as u8) << 3 | u8::from(rest != 0) << 2 | 3);
    while rest != 0 {
        out.push((rest as u8) << 1 | u8::from(rest >> 7 != 0));
        rest >>= 7;
    }
}

/// The offset of the first PSB that starts at or after `from`.
pub fn find_psb(trace: &[u8], from: usize) -> Option<usize> {
    let start = from + memchr::memmem::find(trace.get(from..)?, &PSB)?;
    // The packet before it may end with the same two bytes, so PSBs are counted from the pattern's end.
    // Such an ending is at most eight bytes, which bounds the search.
    let more = trace[start + PSB.len()..].chunks(2).take(7).take_while(|pair| *pair == &PSB[..2]).count();
    Some(if more <= 4 { start + 2 * more } else { start })
}
