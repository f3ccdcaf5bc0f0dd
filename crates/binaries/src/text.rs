//! The pieces of a line in a symbol list, which kallsyms and perf maps have in common.

/// A line without its ending, its outer spaces and the byte-order mark that an editor may have added.
pub(crate) fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// The first word, and what follows the spaces after it.
pub(crate) fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = text.split_at(memchr::memchr2(b' ', b'\t', text).unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

/// A hexadecimal number, with or without `0x`.
pub(crate) fn hex_number(word: &[u8]) -> Option<u64> {
    u64::from_str_radix(
        str::from_utf8(word.strip_prefix(b"0x").or(word.strip_prefix(b"0X")).unwrap_or(word)).ok()?,
        16,
    )
    .ok()
}
