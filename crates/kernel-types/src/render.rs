//! Turns values into text: numbers, strings, flag names, arrays and bitmaps.

use std::io::Write;

use ferf_abi::{short_hex, write_first};

use crate::Field;
use crate::expression::{Expression, Names, Node, Record};
use crate::field::Layout;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Radix {
    Decimal,
    Octal,
    Hex,
    UpperHex,
}

#[inline]
pub(crate) fn number(value: u64, radix: Radix, out: &mut Vec<u8>) {
    if value < 8 {
        return out.push(b'0' + value as u8);
    }
    match radix {
        Radix::Decimal if value < 1000 => {
            let digits = [value / 100, value / 10 % 10, value % 10, 0].map(|digit| b'0' + digit as u8);
            let count = 1 + usize::from(value >= 10) + usize::from(value >= 100);
            write_first(out, &(u32::from_le_bytes(digits) >> (8 * (3 - count))).to_le_bytes(), count)
        }
        Radix::Decimal => out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes()),
        Radix::Hex => {
            let (digits, count) = short_hex(value);
            write_first(out, &digits, count)
        }
        Radix::Octal => _ = write!(out, "{value:o}"),
        Radix::UpperHex => _ = write!(out, "{value:X}"),
    }
}

pub(crate) fn address(value: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0x");
    number(value, Radix::Hex, out);
}

/// A C string, which ends at its first zero.
pub(crate) fn string(bytes: &[u8], out: &mut Vec<u8>) {
    ferf_abi::write_printable(out, bytes.split(|&byte| byte == 0).next().unwrap_or_default());
}

/// Replaces the output of a `print` that fails with `?`.
pub(crate) fn or_unknown(out: &mut Vec<u8>, print: impl FnOnce(&mut Vec<u8>) -> Option<()>) {
    let start = out.len();
    if print(out).is_none() {
        out.truncate(start);
        out.push(b'?');
    }
}

pub(crate) fn joined<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    out: &mut Vec<u8>,
    mut print: impl FnMut(T, &mut Vec<u8>),
) {
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(separator.as_bytes());
        }
        print(item, out);
    }
}

pub(crate) fn hex_bytes<'a>(bytes: impl IntoIterator<Item = &'a u8>, separator: &str, out: &mut Vec<u8>) {
    joined(bytes, separator, out, |&byte, out| {
        number((byte >> 4).into(), Radix::Hex, out);
        number((byte & 15).into(), Radix::Hex, out);
    });
}

/// The argument of a `%s`. Of a string, at most `limit` bytes are read.
pub(crate) fn text(value: &Expression, record: &Record<'_>, limit: usize, out: &mut Vec<u8>) -> Option<()> {
    let evaluate = |expression: &Expression| expression.number(Some(record));
    let mut limited = |bytes: &[u8]| string(&bytes[..bytes.len().min(limit)], out);
    match &value.node {
        Node::Text(bytes) => limited(bytes),
        Node::Field(layout) if !layout.is_scalar() => limited(record.bytes(layout)?),
        Node::Cast(inner) => text(inner, record, limit, out)?,
        Node::Choice(parts) => text(Expression::chosen(parts, Some(record))?, record, limit, out)?,
        Node::Flags { value, separator, names } => flags(evaluate(value)?, value, separator, names, out),
        Node::Symbolic { value, names } => {
            let number = evaluate(value)?;
            match names.iter().find(|(key, _)| value.integer.promoted().convert(*key) == number) {
                Some((_, name)) => ferf_abi::write_printable(out, name),
                None => address(own_bits(number, value), out),
            }
        }
        Node::Hex { array, length, separator } => {
            hex_bytes(record.bytes(array)?.iter().take(evaluate(length)? as usize), separator, out);
        }
        Node::Array { array, count_and_size } => {
            let size = evaluate(&count_and_size[1]).filter(|size| matches!(size, 1 | 2 | 4 | 8))?;
            let elements = record.elements(array, size as u8)?.take(evaluate(&count_and_size[0])? as usize);
            joined(elements, " ", out, |element, out| number(element, Radix::Decimal, out));
        }
        Node::Bitmask(layout) => bitmask(layout, record, out)?,
        Node::CpuList(layout) => bit_list(layout, usize::MAX, record, out)?,
        Node::Constant(0) => {}
        _ => {
            let pointer = evaluate(value)?;
            match record.kernel.strings.get(&pointer) {
                Some(bytes) => limited(bytes),
                None => number(pointer, Radix::Hex, out),
            }
        }
    }
    Some(())
}

/// A number without the extension of its sign.
fn own_bits(number: u64, source: &Expression) -> u64 {
    number & (u64::MAX >> (64 - 8 * source.integer.size))
}

fn flags(number: u64, source: &Expression, separator: &[u8], names: &Names, out: &mut Vec<u8>) {
    let (start, mut left) = (out.len(), own_bits(number, source));
    let separate =
        |out: &mut Vec<u8>| ferf_abi::write_printable(out, if out.len() > start { separator } else { b"" });
    for (mask, name) in names {
        let mask = if (*mask as i64) < 0 { own_bits(*mask, source) } else { *mask };
        if mask != 0 && left & mask == mask {
            separate(out);
            ferf_abi::write_printable(out, name);
            left &= !mask;
        }
    }
    if left != 0 {
        separate(out);
        address(left, out);
    }
}

/// Groups of 32 bits, the highest first.
pub(crate) fn bitmask(layout: &Layout, record: &Record<'_>, out: &mut Vec<u8>) -> Option<()> {
    let size = record.kernel.long_size;
    let longs = record.elements(layout, size)?.rev();
    let groups = longs.flat_map(|long| (0..size / 4).rev().map(move |half| (long >> (32 * half)) as u32));
    joined(groups, ",", out, |group, out| hex_bytes(&group.to_be_bytes(), "", out));
    Some(())
}

/// The set bits among the first `limit`, as ranges: `0-3,8`.
pub(crate) fn bit_list(layout: &Layout, limit: usize, record: &Record<'_>, out: &mut Vec<u8>) -> Option<()> {
    let size = record.kernel.long_size;
    let bits = record.elements(layout, size)?.flat_map(|long| (0..size * 8).map(move |bit| long >> bit & 1));
    let mut set = (0..).zip(bits.take(limit)).filter(|&(_, bit)| bit == 1).map(|(index, _)| index).peekable();
    let ranges = std::iter::from_fn(|| {
        let first = set.next()?;
        let last = (first + 1..).map_while(|next| set.next_if_eq(&next)).last();
        Some([Some(first), last].into_iter().flatten())
    });
    joined(ranges, ",", out, |ends, out| joined(ends, "-", out, |end, out| number(end, Radix::Decimal, out)));
    Some(())
}

/// `field=value` pairs, for a format that cannot be compiled.
pub(crate) fn fields(fields: &[Field], record: &Record<'_>, out: &mut Vec<u8>) {
    joined(fields.iter().filter(|field| !field.is_common()), " ", out, |field, out| {
        ferf_abi::write_printable(out, field.name().as_bytes());
        out.push(b'=');
        or_unknown(out, |out| field_value(&field.layout, record, out));
    });
}

pub(crate) fn field_value(layout: &Layout, record: &Record<'_>, out: &mut Vec<u8>) -> Option<()> {
    if layout.is_text && !layout.is_scalar() {
        return record.bytes(layout).map(|bytes| string(bytes, out));
    }
    joined(record.elements(layout, layout.element.size)?, ",", out, |value, out| {
        if layout.element.signed {
            out.extend_from_slice(
                itoa::Buffer::new().format(layout.element.convert(value) as i64).as_bytes(),
            );
        } else if value >> 63 == 1 {
            address(value, out);
        } else {
            number(value, Radix::Decimal, out);
        }
    });
    Some(())
}
