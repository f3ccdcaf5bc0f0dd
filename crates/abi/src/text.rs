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
