//! Names from recordings, made safe to print.

use std::borrow::Cow;
use std::fmt::Write;

/// The name as text, with control characters and bytes that are not UTF-8 spelled `\xNN`.
pub fn printable(name: &[u8]) -> Cow<'_, str> {
    let is_plain = |text: &&str| {
        text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) || !text.contains(char::is_control)
    };
    if let Some(text) = str::from_utf8(name).ok().filter(is_plain) {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(name.len() + 8);
    let escape = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\x{byte:02x}");
        }
    };
    for piece in name.utf8_chunks() {
        for character in piece.valid().chars() {
            if character.is_control() {
                escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        escape(&mut text, piece.invalid());
    }
    Cow::Owned(text)
}

/// Appends [`printable`] of the name.
pub fn write_printable(out: &mut Vec<u8>, name: &[u8]) {
    out.extend_from_slice(printable(name).as_bytes());
}

/// A number's 16 hex digits, highest first. They are made eight at a time, since `script` prints little else.
#[inline]
pub fn hex_digits(value: u64) -> [u8; 16] {
    const EACH: u64 = u64::MAX / 255;
    let eight = |half: u64| {
        let spread = |parts: u64, bits: u32, mask: u64| (parts | parts << bits) & mask;
        let nibbles =
            spread(spread(spread(half, 16, 0xffff_0000_ffff), 8, 0x00ff_00ff_00ff_00ff), 4, 15 * EACH);
        let letters = (nibbles + 6 * EACH) >> 4 & EACH;
        u128::from(nibbles + u64::from(b'0') * EACH + letters * u64::from(b'a' - b'0' - 10))
    };
    (eight(value >> 32) << 64 | eight(value & 0xffff_ffff)).to_be_bytes()
}

/// The digits of `%x`, and then padding; and how many digits there are.
#[inline]
pub fn short_hex(value: u64) -> ([u8; 16], usize) {
    let skipped = (value | 1).leading_zeros() / 4;
    (hex_digits(value << (4 * skipped)), 16 - skipped as usize)
}

/// Appends the first bytes of an array. A copy of fixed size is one instruction, where one of varying size is a call.
#[inline]
pub fn write_first<const SIZE: usize>(out: &mut Vec<u8>, bytes: &[u8; SIZE], count: usize) {
    let end = out.len() + count;
    out.extend_from_slice(bytes);
    out.truncate(end);
}

#[test]
fn hex_is_that_of_the_formatter() {
    for value in (0..64).flat_map(|shift| [0xfedc_ba98_7654_3210 >> shift, 0x9a << shift]).chain([0_u64]) {
        let (digits, count) = short_hex(value);
        assert_eq!(digits[..count], *format!("{value:x}").as_bytes());
        assert_eq!(hex_digits(value), *format!("{value:016x}").as_bytes());
    }
}
