//! `%p` and the kernel's extensions of it (Documentation/core-api/printk-formats.rst).

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use crate::Symbols;
use crate::expression::{Expression, Record};
use crate::field::read_unsigned;
use crate::render::{self, Radix};

const AF_INET: u64 = 2;
const AF_INET6: u64 = 10;

/// How an IP address is written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Style {
    /// `%pi`: IPv4 with leading zeros, IPv6 without colons.
    contiguous: bool,
    compressed: bool,
}

#[derive(Debug)]
pub(crate) enum Pointer {
    Plain,
    Function { offset: bool },
    Mac { separator: &'static str, reversed: bool },
    Ip4(Style),
    Ip6(Style),
    Socket { style: Style, port: bool },
    Uuid { little_endian: bool, upper: bool },
    Bytes { separator: &'static str },
    Bitmap { list: bool },
}

impl Pointer {
    /// Reads the letters after `%p`.
    pub fn parse(letters: &[u8]) -> Self {
        let has = |letter| letters.iter().skip(1).any(|&other| other == letter);
        let style = Style { contiguous: letters.starts_with(b"i"), compressed: has(b'c') };
        match letters {
            [b's' | b'f', ..] => Self::Function { offset: false },
            [b'S' | b'F' | b'B', ..] => Self::Function { offset: true },
            [b'M', ..] => Self::Mac { separator: if has(b'F') { "-" } else { ":" }, reversed: has(b'R') },
            [b'm', ..] => Self::Mac { separator: "", reversed: has(b'R') },
            [b'I' | b'i', b'4', ..] => Self::Ip4(style),
            [b'I' | b'i', b'6', ..] => Self::Ip6(style),
            [b'I' | b'i', b'S', ..] => Self::Socket { style, port: has(b'p') },
            [b'U', ..] => Self::Uuid { little_endian: has(b'l') || has(b'L'), upper: has(b'B') || has(b'L') },
            b"hC" => Self::Bytes { separator: ":" },
            b"hD" => Self::Bytes { separator: "-" },
            b"hN" => Self::Bytes { separator: "" },
            b"h" => Self::Bytes { separator: " " },
            [b'b', ..] => Self::Bitmap { list: has(b'l') },
            _ => Self::Plain,
        }
    }

    /// Whether the width is the size of the data, rather than of the text.
    pub fn takes_width(&self) -> bool {
        matches!(self, Self::Bytes { .. } | Self::Bitmap { .. })
    }

    pub fn print(
        &self,
        value: &Expression,
        width: Option<usize>,
        record: &Record<'_>,
        symbols: &Symbols<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let bytes = || record.bytes(&value.array()?);
        let address = || Some(value.number(Some(record))? & (u64::MAX >> (64 - 8 * record.kernel.long_size)));
        match *self {
            Self::Plain => match address()? {
                0 => out.extend_from_slice(b"(nil)"),
                address => render::address(address, out),
            },
            Self::Function { offset } => function(address()?, offset, symbols, out),
            Self::Mac { separator, reversed: false } => render::hex_bytes(bytes()?.get(..6)?, separator, out),
            Self::Mac { separator, .. } => render::hex_bytes(bytes()?.get(..6)?.iter().rev(), separator, out),
            Self::Ip4(style) => ip4(bytes()?, style, out)?,
            Self::Ip6(style) => ip6(bytes()?, style, out)?,
            Self::Socket { style, port } => socket(bytes()?, style, port, record.kernel.big_endian, out)?,
            Self::Uuid { little_endian, upper } => uuid(*bytes()?.first_chunk()?, little_endian, upper, out),
            Self::Bytes { separator } => {
                render::hex_bytes(bytes()?.iter().take(width.unwrap_or(1)), separator, out)
            }
            Self::Bitmap { list: true } => render::bit_list(&value.array()?, width?, record, out)?,
            Self::Bitmap { list: false } => render::bitmask(&value.array()?, record, out)?,
        }
        Some(())
    }
}

fn function(address: u64, with_offset: bool, symbols: &Symbols<'_>, out: &mut Vec<u8>) {
    let Some((name, offset)) = symbols(address) else { return render::address(address, out) };
    ferf_abi::write_printable(out, name.as_bytes());
    if with_offset {
        out.push(b'+');
        render::address(offset, out);
    }
}

fn ip4(bytes: &[u8], style: Style, out: &mut Vec<u8>) -> Option<()> {
    let octets @ [a, b, c, d] = *bytes.first_chunk()?;
    if style.contiguous {
        write!(out, "{a:03}.{b:03}.{c:03}.{d:03}").ok()
    } else {
        write!(out, "{}", Ipv4Addr::from(octets)).ok()
    }
}

fn ip6(bytes: &[u8], style: Style, out: &mut Vec<u8>) -> Option<()> {
    let octets: [u8; 16] = *bytes.first_chunk()?;
    if style.compressed && !style.contiguous {
        return write!(out, "{}", Ipv6Addr::from(octets)).ok();
    }
    let separator = if style.contiguous { "" } else { ":" };
    render::joined(octets.chunks(2), separator, out, |group, out| render::hex_bytes(group, "", out));
    Some(())
}

/// A `sockaddr_in` or `sockaddr_in6`.
fn socket(bytes: &[u8], style: Style, port: bool, big_endian: bool, out: &mut Vec<u8>) -> Option<()> {
    match read_unsigned(bytes.get(..2)?, big_endian) {
        AF_INET => ip4(bytes.get(4..)?, style, out)?,
        AF_INET6 => {
            out.extend(port.then_some(b'['));
            ip6(bytes.get(8..)?, style, out)?;
            out.extend(port.then_some(b']'));
        }
        _ => return None,
    }
    if port {
        out.push(b':');
        render::number(read_unsigned(bytes.get(2..4)?, true), Radix::Decimal, out);
    }
    Some(())
}

fn uuid(mut bytes: [u8; 16], little_endian: bool, upper: bool, out: &mut Vec<u8>) {
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16];
    if little_endian {
        groups.iter().take(3).for_each(|group| bytes[group.clone()].reverse());
    }
    let start = out.len();
    render::joined(groups, "-", out, |group, out| render::hex_bytes(&bytes[group], "", out));
    if upper {
        out[start..].make_ascii_uppercase();
    }
}
