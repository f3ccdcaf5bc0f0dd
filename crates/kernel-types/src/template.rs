//! A printf string bound to its arguments.

use std::iter::repeat_n;
use std::vec;

use crate::Symbols;
use crate::expression::{Expression, Integer, Node, Record};
use crate::field::Layout;
use crate::pointer::Pointer;
use crate::render::{self, Radix};

/// The kernel prints an event into one page, so no real width exceeds this.
const MAX_WIDTH: usize = 4096;

#[derive(Debug)]
enum Kind {
    Number(Integer, Radix),
    Character,
    Text,
    Pointer(Pointer),
}

#[derive(Debug, Default)]
struct Flags {
    left: bool,
    zeros: bool,
    alternate: bool,
    positive_sign: &'static str,
}

#[derive(Debug)]
struct Conversion {
    flags: Flags,
    width: Option<Expression>,
    precision: Option<Expression>,
    kind: Kind,
    value: Expression,
    /// The text before it, padded, if that fits.
    short_literal: Option<[u8; 16]>,
}

/// Conversions, each after its literal text.
#[derive(Debug)]
pub(crate) struct Template {
    pieces: Vec<(Vec<u8>, Conversion)>,
    tail: Vec<u8>,
}

impl Template {
    pub fn new(text: &[u8], arguments: Vec<Expression>, long_size: u8) -> Option<Self> {
        let mut rest = text.strip_suffix(b"\n").unwrap_or(text);
        let mut arguments = arguments.into_iter();
        let (mut pieces, mut literal) = (Vec::new(), Vec::new());
        loop {
            ferf_abi::write_printable(&mut literal, take_while(&mut rest, |byte| byte != b'%'));
            if rest.split_off_first().is_none() {
                return Some(Self { pieces, tail: literal });
            } else if let Some(after) = rest.strip_prefix(b"%") {
                literal.push(b'%');
                rest = after;
            } else {
                let mut conversion = Conversion::parse(&mut rest, &mut arguments, long_size)?;
                let padded = std::array::from_fn(|index| literal.get(index).copied().unwrap_or(0));
                conversion.short_literal = Some(padded).filter(|padded| literal.len() <= padded.len());
                pieces.push((std::mem::take(&mut literal), conversion));
            }
        }
    }

    pub fn print(&self, record: &Record<'_>, symbols: &Symbols<'_>, out: &mut Vec<u8>) {
        for (literal, conversion) in &self.pieces {
            match &conversion.short_literal {
                Some(padded) => ferf_abi::write_first(out, padded, literal.len()),
                None => out.extend_from_slice(literal),
            }
            if conversion.print_plain(record, out).is_some() {
                continue;
            }
            render::or_unknown(out, |out| conversion.print(record, symbols, out));
        }
        out.extend_from_slice(&self.tail);
    }

    pub fn kernel_made_values(&self) -> usize {
        self.pieces.iter().filter(|(_, it)| matches!(it.value.node, Node::KernelMade(_))).count()
    }

    /// Prints what follows `name=`, up to the template's next space.
    pub fn print_labelled(
        &self,
        name: &str,
        record: &Record<'_>,
        symbols: &Symbols<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        fn last_word(literal: &[u8]) -> &[u8] {
            literal.rsplit(|&byte| byte == b' ').next().unwrap_or_default()
        }
        let (first, prefix) = self.pieces.iter().enumerate().find_map(|(index, (literal, _))| {
            Some((index, last_word(literal).strip_prefix(name.as_bytes())?.strip_prefix(b"=")?))
        })?;
        let joined = self.pieces[first + 1..].iter().take_while(|(literal, _)| !literal.contains(&b' '));
        let joined = joined.map(|(literal, conversion)| (&literal[..], conversion));
        for (literal, conversion) in [(prefix, &self.pieces[first].1)].into_iter().chain(joined) {
            out.extend_from_slice(literal);
            render::or_unknown(out, |out| conversion.print(record, symbols, out));
        }
        Some(())
    }

    /// Prints a field with its conversion, if it is an argument by itself.
    pub fn print_argument(
        &self,
        field: &Layout,
        record: &Record<'_>,
        symbols: &Symbols<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let (literal, conversion) = self.pieces.iter().find(|(_, it)| it.value.array() == Some(*field))?;
        out.extend_from_slice(if literal.ends_with(b"0x") { b"0x" } else { b"" });
        render::or_unknown(out, |out| conversion.print(record, symbols, out));
        Some(())
    }
}

fn take_while<'a>(rest: &mut &'a [u8], wanted: impl Fn(u8) -> bool) -> &'a [u8] {
    let taken;
    (taken, *rest) = rest.split_at(rest.iter().take_while(|&&byte| wanted(byte)).count());
    taken
}

/// A width or a precision: digits, or `*` for the next argument.
fn amount(rest: &mut &[u8], arguments: &mut vec::IntoIter<Expression>) -> Option<Expression> {
    if let Some(after) = rest.strip_prefix(b"*") {
        *rest = after;
        return arguments.next();
    }
    let value: u16 = str::from_utf8(take_while(rest, |byte| byte.is_ascii_digit())).ok()?.parse().ok()?;
    Some(Expression { node: Node::Constant(value.into()), integer: Integer::INT, height: 0 })
}

fn insert(out: &mut Vec<u8>, at: usize, byte: u8, count: usize) {
    if count > 0 {
        out.extend(repeat_n(byte, count));
        out[at..].rotate_right(count);
    }
}

impl Conversion {
    /// Reads what follows a `%`.
    fn parse(rest: &mut &[u8], arguments: &mut vec::IntoIter<Expression>, long_size: u8) -> Option<Self> {
        let marks = take_while(rest, |byte| b"-+ #0".contains(&byte));
        let flags = Flags {
            left: marks.contains(&b'-'),
            zeros: marks.contains(&b'0'),
            alternate: marks.contains(&b'#'),
            positive_sign: ["+", " "]
                .into_iter()
                .find(|sign| marks.contains(&sign.as_bytes()[0]))
                .unwrap_or(""),
        };
        let width = amount(rest, arguments);
        let precision =
            if take_while(rest, |byte| byte == b'.').is_empty() { None } else { amount(rest, arguments) };
        let size = match take_while(rest, |byte| b"hlLzZtj".contains(&byte)) {
            b"hh" => 1,
            b"h" => 2,
            b"" => 4,
            b"ll" | b"L" | b"j" => 8,
            _ => long_size,
        };
        let number = |signed, radix| Kind::Number(Integer { size, signed }, radix);
        let kind = match rest.split_off_first()? {
            b'd' | b'i' => number(true, Radix::Decimal),
            b'u' => number(false, Radix::Decimal),
            b'o' => number(false, Radix::Octal),
            b'x' => number(false, Radix::Hex),
            b'X' => number(false, Radix::UpperHex),
            b'c' => Kind::Character,
            b's' => Kind::Text,
            b'p' => Kind::Pointer(Pointer::parse(take_while(rest, |byte| byte.is_ascii_alphanumeric()))),
            _ => return None,
        };
        Some(Self { flags, width, precision, kind, value: arguments.next()?, short_literal: None })
    }

    /// Prints a number that needs neither padding nor a prefix, as most are.
    #[inline]
    fn print_plain(&self, record: &Record<'_>, out: &mut Vec<u8>) -> Option<()> {
        let (Kind::Number(integer, radix), None, None) = (&self.kind, &self.width, &self.precision) else {
            return None;
        };
        let value = integer.convert(self.value.number(Some(record))?);
        self.prefix(value, *integer, *radix).is_empty().then(|| render::number(value, *radix, out))
    }

    #[inline(never)]
    fn print(&self, record: &Record<'_>, symbols: &Symbols<'_>, out: &mut Vec<u8>) -> Option<()> {
        if let Node::KernelMade(fields) = &self.value.node {
            out.push(b'{');
            render::fields(fields, record, out);
            out.push(b'}');
            return Some(());
        }
        let evaluate = |amount: &Option<Expression>| Some(amount.as_ref()?.number(Some(record))? as i32);
        let signed_width = evaluate(&self.width);
        let width = signed_width.map(|width| (width.unsigned_abs() as usize).min(MAX_WIDTH));
        let precision = evaluate(&self.precision).and_then(|precision| usize::try_from(precision).ok());
        let left = self.flags.left || signed_width.is_some_and(i32::is_negative);
        let start = out.len();
        match &self.kind {
            &Kind::Number(integer, radix) => {
                let value = integer.convert(self.value.number(Some(record))?);
                let negative = integer.signed && (value as i64) < 0;
                out.extend_from_slice(self.prefix(value, integer, radix).as_bytes());
                let digits_start = out.len();
                render::number(if negative { value.wrapping_neg() } else { value }, radix, out);
                let end = match precision {
                    Some(precision) => digits_start + precision.min(MAX_WIDTH),
                    None if self.flags.zeros && !left => start + width.unwrap_or(0),
                    None => 0,
                };
                insert(out, digits_start, b'0', end.saturating_sub(out.len()));
            }
            Kind::Character => render::string(&[self.value.number(Some(record))? as u8], out),
            Kind::Text => render::text(&self.value, record, precision.unwrap_or(usize::MAX), out)?,
            Kind::Pointer(pointer) => {
                pointer.print(&self.value, width, record, symbols, out)?;
                if pointer.takes_width() {
                    return Some(());
                }
            }
        }
        let missing = (start + width.unwrap_or(0)).saturating_sub(out.len());
        insert(out, if left { out.len() } else { start }, b' ', missing);
        Some(())
    }

    fn prefix(&self, value: u64, integer: Integer, radix: Radix) -> &'static str {
        match radix {
            _ if integer.signed && (value as i64) < 0 => "-",
            _ if integer.signed => self.flags.positive_sign,
            _ if !self.flags.alternate || value == 0 => "",
            Radix::Decimal => "",
            Radix::Octal => "0",
            Radix::Hex => "0x",
            Radix::UpperHex => "0X",
        }
    }
}
