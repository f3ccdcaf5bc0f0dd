//! Packets as lines of text, and those lines as the same bytes again.
//!
//! A line is an offset, a name, and fields: numbers, `key=number` and bare words for flags. Bytes that the
//! fields do not determine, such as reserved bits, are given whole in `bytes=`.

use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};

use ferf_disasm::x86::Bits;

use crate::packet::{Ip, IpForm, LONG_TNT, Packet, Parser, SHORT_TNT, Transaction, find_psb};

/// The most undecoded bytes on a line.
const BYTES_PER_LINE: usize = 32;

const FORMS: [&str; 6] = ["suppressed", "low16", "low32", "extended48", "low48", "full"];
const TRANSACTIONS: [&str; 3] = ["commit", "begin", "abort"];

/// A word that is shown only if it holds.
struct Flag(&'static str, bool);

impl Display for Flag {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.1 { write!(out, " {}", self.0) } else { Ok(()) }
    }
}

struct Hex<'a>(&'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

impl Display for Ip {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(FORMS[(self.form as usize).min(FORMS.len() - 1)])?;
        if self.form == IpForm::Suppressed { Ok(()) } else { write!(out, " {:#x}", self.payload) }
    }
}

impl Display for Packet {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (with_fup, with_width) = (|fup| Flag("fup", fup), |wide| Flag("wide", wide));
        match *self {
            Self::Pad => out.write_str("pad"),
            Self::Tnt { bits, count, long } => {
                out.write_str(if long { "tnt.long" } else { "tnt" })?;
                out.write_str(if count == 0 { "" } else { " " })?;
                (0..count.min(64))
                    .rev()
                    .try_for_each(|at| out.write_str(["N", "T"][(bits >> at & 1) as usize]))
            }
            Self::Tip(ip) => write!(out, "tip {ip}"),
            Self::TipPge(ip) => write!(out, "tip.pge {ip}"),
            Self::TipPgd(ip) => write!(out, "tip.pgd {ip}"),
            Self::Fup(ip) => write!(out, "fup {ip}"),
            Self::ModeExec { bits, interrupts } => {
                write!(out, "mode.exec {}{}", bits as u8, Flag("if", interrupts))
            }
            Self::ModeTsx(state) => write!(out, "mode.tsx {}", TRANSACTIONS[state as usize]),
            Self::Pip { cr3, guest } => write!(out, "pip cr3={cr3:#x}{}", Flag("guest", guest)),
            Self::Vmcs(address) => write!(out, "vmcs {address:#x}"),
            Self::Psb => out.write_str("psb"),
            Self::PsbEnd => out.write_str("psbend"),
            Self::Ovf => out.write_str("ovf"),
            Self::TraceStop => out.write_str("tracestop"),
            Self::Tsc(ticks) => write!(out, "tsc {ticks:#x}"),
            Self::Tma { ctc, fast_counter } => write!(out, "tma ctc={ctc:#x} fc={fast_counter:#x}"),
            Self::Mtc(ctc) => write!(out, "mtc {ctc:#x}"),
            Self::Cyc(cycles) => write!(out, "cyc {cycles:#x}"),
            Self::Cbr(ratio) => write!(out, "cbr {ratio:#x}"),
            Self::Mnt(payload) => write!(out, "mnt {payload:#x}"),
            Self::Ptw { payload, wide, fup } => {
                write!(out, "ptw {payload:#x}{}{}", with_width(wide), with_fup(fup))
            }
            Self::Exstop { fup } => write!(out, "exstop{}", with_fup(fup)),
            Self::Mwait { hints, extensions } => {
                write!(out, "mwait hints={hints:#x} extensions={extensions:#x}")
            }
            Self::Pwre { state, sub_state, hardware } => {
                write!(out, "pwre state={state} substate={sub_state}{}", Flag("hardware", hardware))
            }
            Self::Pwrx { last, deepest, wake } => {
                write!(out, "pwrx last={last} deepest={deepest} wake={wake:#x}")
            }
            Self::Bbp { kind, wide } => write!(out, "bbp type={kind:#x}{}", with_width(wide)),
            Self::Bip { id, payload, wide } => write!(out, "bip id={id:#x} {payload:#x}{}", with_width(wide)),
            Self::Bep { fup } => write!(out, "bep{}", with_fup(fup)),
            Self::Cfe { kind, vector, fup } => {
                write!(out, "cfe type={kind:#x} vector={vector:#x}{}", with_fup(fup))
            }
            Self::Evd { kind, payload } => write!(out, "evd type={kind:#x} {payload:#x}"),
            Self::Trig { triggers, instructions, multiple, fup } => {
                write!(out, "trig {triggers:#x}")?;
                instructions.map_or(Ok(()), |count| write!(out, " instructions={count}"))?;
                write!(out, "{}{}", Flag("multiple", multiple), with_fup(fup))
            }
        }
    }
}

/// Lists a trace, and counts the bytes that are no packets: those before the first PSB, if there is one,
/// and those from a bad packet to the next PSB.
pub fn list(trace: &[u8], out: &mut (impl Write + ?Sized)) -> io::Result<usize> {
    let mut start = find_psb(trace, 0).unwrap_or(0);
    list_bytes(&trace[..start], 0, &"before the first PSB", out)?;
    let (mut undecoded, mut canonical) = (start, Vec::new());
    while start < trace.len() {
        let skip = if trace[start..].starts_with(&crate::PSB) { crate::PSB.len() } else { 1 };
        let end = find_psb(trace, start + skip).unwrap_or(trace.len());
        let (mut parser, mut last_ip) = (Parser::default(), 0);
        while start < end {
            let (packet, len) = match parser.parse(&trace[start..end]) {
                Ok(parsed) => parsed,
                Err(why) => {
                    list_bytes(&trace[start..end], start, &why, out)?;
                    undecoded += end - start;
                    break;
                }
            };
            write!(out, "{start:08x} {packet}")?;
            canonical.clear();
            packet.encode(&mut canonical);
            if canonical != trace[start..start + len] {
                write!(out, " bytes={}", Hex(&trace[start..start + len]))?;
            }
            match packet {
                Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                    if let Some(address) = ip.expand(&mut last_ip).filter(|&address| address != ip.payload) {
                        write!(out, "  # {address:#x}")?;
                    }
                }
                Packet::Ovf => last_ip = 0,
                _ => {}
            }
            out.write_all(b"\n")?;
            start += len;
        }
        start = end;
    }
    Ok(undecoded)
}

fn list_bytes(
    bytes: &[u8],
    start: usize,
    why: &dyn Display,
    out: &mut (impl Write + ?Sized),
) -> io::Result<()> {
    for (offset, line) in (start..).step_by(BYTES_PER_LINE).zip(bytes.chunks(BYTES_PER_LINE)) {
        write!(out, "{offset:08x} raw bytes={}", Hex(line))?;
        if offset == start { writeln!(out, "  # {why}") } else { writeln!(out) }?;
    }
    Ok(())
}

/// What is wrong with a line of a listing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum BadLine {
    #[error("{0:?} is not the name of a packet")]
    Name(String),
    #[error("expected {0}")]
    Expected(String),
    #[error("{0:?} is not a number; write decimal, or hexadecimal after 0x")]
    Number(String),
    #[error("{0:?} does not belong in this packet")]
    Extra(String),
    #[error("a value does not fit its field, or has low bits that the packet drops")]
    Range,
    #[error("bytes= is not this packet; remove it if you changed the fields")]
    Bytes,
}

/// The words of a line that have not been used yet.
struct Fields<'a>(Vec<&'a str>);

impl<'a> Fields<'a> {
    fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.0.iter().enumerate().find_map(|(index, word)| Some((index, read(word)?)))?;
        self.0.remove(index);
        Some(value)
    }

    fn flag(&mut self, name: &str) -> bool {
        self.take(|word| (word == name).then_some(())).is_some()
    }

    fn one_of(&mut self, names: &[&str]) -> Result<usize, BadLine> {
        self.take(|word| names.iter().position(|name| *name == word))
            .ok_or_else(|| BadLine::Expected(format!("one of {}", names.join(", "))))
    }

    fn text(&mut self, key: &str) -> Option<&'a str> {
        self.take(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn named<T: TryFrom<u64>>(&mut self, key: &str) -> Result<T, BadLine> {
        number(self.text(key).ok_or_else(|| BadLine::Expected(format!("{key}=NUMBER")))?)
    }

    fn bare<T: TryFrom<u64>>(&mut self) -> Result<T, BadLine> {
        let word = self.take(|word| word.starts_with(|first: char| first.is_ascii_digit()).then_some(word));
        number(word.ok_or_else(|| BadLine::Expected("a number".into()))?)
    }

    fn ip(&mut self) -> Result<Ip, BadLine> {
        let form = IpForm::ALL[self.one_of(&FORMS)?];
        Ok(Ip { form, payload: if form == IpForm::Suppressed { 0 } else { self.bare()? } })
    }

    fn tnt(&mut self, long: bool) -> Result<Packet, BadLine> {
        let (least, most) = if long { (0, LONG_TNT) } else { (1, SHORT_TNT) };
        let is_outcomes = |word: &&str| word.bytes().all(|letter| b"tn".contains(&letter));
        let outcomes = self.take(|word| Some(word).filter(is_outcomes)).unwrap_or("");
        if !(least..=usize::from(most)).contains(&outcomes.len()) {
            return Err(BadLine::Expected(format!("one word of up to {most} letters T and N")));
        }
        let bits = outcomes.bytes().fold(0, |bits, letter| bits << 1 | u64::from(letter == b't'));
        Ok(Packet::Tnt { bits, count: outcomes.len() as u8, long })
    }

    fn bytes(&mut self) -> Result<Option<Vec<u8>>, BadLine> {
        let Some(digits) = self.text("bytes") else { return Ok(None) };
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(pair.first()?)? << 4 | digit(pair.get(1)?)?) as u8);
        let bytes: Option<_> = digits.as_bytes().chunks(2).map(byte).collect();
        bytes.map(Some).ok_or_else(|| BadLine::Expected("pairs of hexadecimal digits after bytes=".into()))
    }

    fn packet(&mut self, name: &str) -> Result<Packet, BadLine> {
        Ok(match name {
            "pad" => Packet::Pad,
            "tnt" => self.tnt(false)?,
            "tnt.long" => self.tnt(true)?,
            "tip" => Packet::Tip(self.ip()?),
            "tip.pge" => Packet::TipPge(self.ip()?),
            "tip.pgd" => Packet::TipPgd(self.ip()?),
            "fup" => Packet::Fup(self.ip()?),
            "mode.exec" => Packet::ModeExec {
                bits: [Bits::B16, Bits::B32, Bits::B64][self.one_of(&["16", "32", "64"])?],
                interrupts: self.flag("if"),
            },
            "mode.tsx" => Packet::ModeTsx(Transaction::ALL[self.one_of(&TRANSACTIONS)?]),
            "pip" => Packet::Pip { cr3: self.named("cr3")?, guest: self.flag("guest") },
            "vmcs" => Packet::Vmcs(self.bare()?),
            "psb" => Packet::Psb,
            "psbend" => Packet::PsbEnd,
            "ovf" => Packet::Ovf,
            "tracestop" => Packet::TraceStop,
            "tsc" => Packet::Tsc(self.bare()?),
            "tma" => Packet::Tma { ctc: self.named("ctc")?, fast_counter: self.named("fc")? },
            "mtc" => Packet::Mtc(self.bare()?),
            "cyc" => Packet::Cyc(self.bare()?),
            "cbr" => Packet::Cbr(self.bare()?),
            "mnt" => Packet::Mnt(self.bare()?),
            "ptw" => Packet::Ptw { payload: self.bare()?, wide: self.flag("wide"), fup: self.flag("fup") },
            "exstop" => Packet::Exstop { fup: self.flag("fup") },
            "mwait" => Packet::Mwait { hints: self.named("hints")?, extensions: self.named("extensions")? },
            "pwre" => Packet::Pwre {
                state: self.named("state")?,
                sub_state: self.named("substate")?,
                hardware: self.flag("hardware"),
            },
            "pwrx" => Packet::Pwrx {
                last: self.named("last")?,
                deepest: self.named("deepest")?,
                wake: self.named("wake")?,
            },
            "bbp" => Packet::Bbp { kind: self.named("type")?, wide: self.flag("wide") },
            "bip" => Packet::Bip { id: self.named("id")?, payload: self.bare()?, wide: self.flag("wide") },
            "bep" => Packet::Bep { fup: self.flag("fup") },
            "cfe" => Packet::Cfe {
                kind: self.named("type")?,
                vector: self.named("vector")?,
                fup: self.flag("fup"),
            },
            "evd" => Packet::Evd { kind: self.named("type")?, payload: self.bare()? },
            "trig" => Packet::Trig {
                triggers: self.bare()?,
                instructions: self.text("instructions").map(number).transpose()?,
                multiple: self.flag("multiple"),
                fup: self.flag("fup"),
            },
            _ => return Err(BadLine::Name(excerpt(name))),
        })
    }
}

fn excerpt(word: &str) -> String {
    word.chars().take(40).collect()
}

fn number<T: TryFrom<u64>>(word: &str) -> Result<T, BadLine> {
    let value =
        word.strip_prefix("0x").map_or_else(|| word.parse(), |digits| u64::from_str_radix(digits, 16));
    T::try_from(value.map_err(|_| BadLine::Number(excerpt(word)))?).map_err(|_| BadLine::Range)
}

/// Appends the bytes of one line of a listing. Its offset, its comment and the case of letters are ignored.
pub fn assemble(line: &str, out: &mut Vec<u8>) -> Result<(), BadLine> {
    let line = line.split_once('#').map_or(line, |(before, _)| before).to_ascii_lowercase();
    let mut words = line.split_whitespace();
    let Some(first) = words.next() else { return Ok(()) };
    let is_offset = first != "cfe" && first.bytes().all(|digit| digit.is_ascii_hexdigit());
    let name = if is_offset { words.next().unwrap_or(first) } else { first };
    let mut fields = Fields(words.collect());
    let given = fields.bytes()?;
    let packet = if name == "raw" { None } else { Some(fields.packet(name)?) };
    if let Some(extra) = fields.0.first() {
        return Err(BadLine::Extra(excerpt(extra)));
    }
    let start = out.len();
    match (&given, packet) {
        (Some(bytes), _) => out.extend_from_slice(bytes),
        (None, Some(packet)) => packet.encode(out),
        (None, None) => return Err(BadLine::Expected("bytes=HEX".into())),
    }
    if packet
        .is_some_and(|packet| Parser::before(packet).parse(&out[start..]) != Ok((packet, out.len() - start)))
    {
        return Err(if given.is_some() { BadLine::Bytes } else { BadLine::Range });
    }
    Ok(())
}
