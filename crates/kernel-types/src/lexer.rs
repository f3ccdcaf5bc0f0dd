//! Splits a `print fmt` line into C tokens.

/// Longer operators come first, so that they win.
const PUNCTUATION: [&str; 35] = [
    "->", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "(", ")", "[", "]", "{", "}", ",", "?", ":", "+",
    "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">", ".", ";", "=", "#", "\\",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token<'a> {
    Word(&'a str),
    /// With its base prefix and type suffix.
    Number(&'a str),
    /// What stands between double quotes.
    Text(&'a str),
    /// What stands between single quotes.
    Character(&'a str),
    Punctuation(&'static str),
}

pub(crate) fn tokens(source: &str) -> Option<Vec<Token<'_>>> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.bytes().next() {
        let word = rest.bytes().take_while(|&byte| byte.is_ascii_alphanumeric() || byte == b'_').count();
        let (token, length) = match first {
            b'"' => quoted(rest).map(|text| (Token::Text(text), text.len() + 2))?,
            b'\'' => quoted(rest).map(|text| (Token::Character(text), text.len() + 2))?,
            b'0'..=b'9' => (Token::Number(&rest[..word]), word),
            _ if word > 0 => (Token::Word(&rest[..word]), word),
            _ => {
                let mark = PUNCTUATION.into_iter().find(|mark| rest.starts_with(mark))?;
                (Token::Punctuation(mark), mark.len())
            }
        };
        tokens.push(token);
        rest = rest[length..].trim_start();
    }
    Some(tokens)
}

fn quoted(source: &str) -> Option<&str> {
    let bytes = source.as_bytes();
    let mut end = 1;
    while *bytes.get(end)? != bytes[0] {
        end += if bytes[end] == b'\\' { 2 } else { 1 };
    }
    source.get(1..end)
}

/// Appends the bytes that a C literal stands for.
pub(crate) fn unescape(literal: &str, out: &mut Vec<u8>) {
    let mut bytes = literal.bytes();
    while let Some(byte) = bytes.next() {
        out.push(match if byte == b'\\' { bytes.next() } else { None } {
            Some(b'n') => b'\n',
            Some(b't') => b'\t',
            Some(b'r') => b'\r',
            Some(b'0') => 0,
            Some(other) => other,
            None => byte,
        });
    }
}
