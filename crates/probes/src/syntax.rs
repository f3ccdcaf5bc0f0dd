//! The text of a probe: `[[GROUP:]EVENT=]POINT [[NAME=]ARGUMENT[:TYPE]]...`.

use crate::{Result, error};

/// A probe that is asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub(crate) group: Option<String>,
    pub(crate) event: Option<String>,
    pub(crate) point: Point,
    pub(crate) arguments: Vec<Argument>,
}

/// Where a probe goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Point {
    pub(crate) text: String,
    pub(crate) place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Function { name: String, file: Option<String>, within: Within },
    Line { file: String, line: u32 },
    Address(u64),
    Marker { provider: String, name: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Within {
    Entry,
    Return,
    Offset(u64),
    /// Counted from the line on which the function's definition starts.
    Line(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Argument {
    pub name: Option<String>,
    /// Without its name and its cast.
    pub text: String,
    pub cast: Option<String>,
}

/// The characters that are outside every bracket, with their places.
pub(crate) fn unbracketed(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0usize;
    text.char_indices().filter(move |&(at, character)| {
        let was_outside = depth == 0;
        let is_operator = || text[..at].trim_end_matches('<').ends_with("operator");
        match character {
            '<' if is_operator() => {}
            '>' if text[..at].ends_with('-') => {}
            '(' | '<' | '[' | '{' => depth += 1,
            ')' | '>' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside
    })
}

/// Whether there is a colon here that is no half of `::`.
fn is_lone_colon(text: &str, at: usize) -> bool {
    text[at..].starts_with(':') && !text[at + 1..].starts_with(':') && !text[..at].ends_with(':')
}

/// Whether the kernel takes it as the name of a group, an event or a field.
pub(crate) fn is_identifier(text: &str) -> bool {
    text.starts_with(|first: char| !first.is_ascii_digit())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

pub(crate) fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

impl Request {
    /// Reads one probe.
    pub fn parse(text: &str) -> Result<Self> {
        let ends = unbracketed(text).filter(|(_, character)| character.is_whitespace()).map(|(at, _)| at);
        let mut start = 0;
        let words = ends.chain([text.len()]).map(|end| text[std::mem::replace(&mut start, end)..end].trim());
        let mut words = words.filter(|word| !word.is_empty());
        let first = words.next().ok_or_else(|| error!("the probe is empty; name a function"))?;
        let (label, point) = match first.split_once('=').filter(|(label, _)| !label.contains("operator")) {
            Some((label, point)) => (Some(label), point),
            None => (None, first),
        };
        let (group, event) = match label.and_then(|label| label.split_once(':')) {
            Some((group, event)) => (Some(group), Some(event)),
            None => (None, label),
        };
        if let Some(name) = group.into_iter().chain(event).find(|name| !is_identifier(name)) {
            return Err(error!("'{name}' cannot name an event or a group; use letters, digits and _"));
        }
        Ok(Self {
            group: group.map(Into::into),
            event: event.map(Into::into),
            point: Point::parse(point)?,
            arguments: words.map(Argument::parse).collect::<Result<_>>()?,
        })
    }

    /// The file that a marker's `@FILE` names.
    pub fn marker_file(&self) -> Option<&str> {
        self.point
            .text
            .split_once('@')
            .filter(|_| matches!(self.point.place, Place::Marker { .. }))
            .map(|(_, file)| file)
    }
}

impl Point {
    /// Reads `FUNCTION[@FILE][+OFFSET|:LINE|%return]`, `FILE:LINE`, `0xADDRESS` or `sdt_PROVIDER:NAME`.
    pub fn parse(text: &str) -> Result<Self> {
        let place = marker(text).map_or_else(|| place(text), Ok)?;
        Ok(Self { text: text.into(), place })
    }

    pub(crate) fn is_return(&self) -> bool {
        matches!(self.place, Place::Function { within: Within::Return, .. })
    }
}

fn marker(text: &str) -> Option<Place> {
    let bare = text.split('@').next()?;
    let (provider, name) = match bare.strip_prefix('%') {
        Some(rest) => rest.split_once(':').unwrap_or(("*", rest)),
        None => bare.split_once(':').filter(|(provider, name)| {
            provider.starts_with("sdt_")
                && !name.starts_with(|first: char| first == ':' || first.is_ascii_digit())
        })?,
    };
    Some(Place::Marker {
        provider: provider.strip_prefix("sdt_").unwrap_or(provider).into(),
        name: name.into(),
    })
}

fn place(text: &str) -> Result<Place> {
    let is_mark = |&(at, character): &(usize, char)| match character {
        '@' | ';' => true,
        '+' => text[at + 1..].starts_with(|next: char| next.is_ascii_digit()),
        '%' => !text[..at].ends_with("operator"),
        _ => is_lone_colon(text, at),
    };
    let marks: Vec<_> = unbracketed(text).filter(is_mark).map(|(at, _)| at).chain([text.len()]).collect();
    let (name, mut file, mut within) = (&text[..marks[0]], None, Within::Entry);
    for part in marks.windows(2).map(|pair| &text[pair[0]..pair[1]]) {
        let next = match part.split_at(1) {
            ("@", path) if file.is_none() && !path.is_empty() => {
                file = Some(path.to_owned());
                continue;
            }
            (";", _) => {
                return Err(error!(
                    "'{text}': patterns of source text are not supported; give a line, which -L shows"
                ));
            }
            ("%", "return") => Some(Within::Return),
            ("+", offset) => number(offset).map(Within::Offset),
            (":", line) => line.parse().ok().map(Within::Line),
            _ => None,
        };
        within = next.filter(|_| within == Within::Entry).ok_or_else(|| {
            error!(
                "'{text}' cannot have '{part}'; a function takes @FILE and one of +OFFSET, :LINE and %return"
            )
        })?;
    }
    Ok(match (name, file, within) {
        ("", Some(file), Within::Line(line)) => Place::Line { file, line },
        ("", ..) => return Err(error!("'{text}' names no function; write FUNCTION or FILE:LINE")),
        (_, None, Within::Line(line)) if name.contains(['.', '/']) => Place::Line { file: name.into(), line },
        (_, None, Within::Entry) if name.starts_with("0x") => {
            Place::Address(number(name).ok_or_else(|| error!("'{name}' is no address of 64 bits"))?)
        }
        (_, file, Within::Offset(0) | Within::Line(0)) => {
            Place::Function { name: name.into(), file, within: Within::Entry }
        }
        (_, file, within) => Place::Function { name: name.into(), file, within },
    })
}

impl Argument {
    fn parse(word: &str) -> Result<Self> {
        let (name, rest) = match word.split_once('=').filter(|(name, _)| !name.starts_with('\\')) {
            Some((name, _)) if !is_identifier(name) => {
                return Err(error!("'{name}' cannot name a field; use letters, digits and _"));
            }
            Some((name, rest)) => (Some(name.to_owned()), rest),
            None => (None, word),
        };
        let colon = rest
            .char_indices()
            .map(|(at, _)| at)
            .rfind(|&at| is_lone_colon(rest, at) && !rest[at..].contains('"'));
        let (text, cast) = colon.map_or((rest, None), |at| (&rest[..at], Some(rest[at + 1..].to_owned())));
        if text.is_empty() || cast.as_deref() == Some("") || word.contains(char::is_whitespace) {
            return Err(error!("'{word}' is no argument; write [NAME=]VARIABLE[:TYPE]"));
        }
        Ok(Self { name, text: text.into(), cast })
    }

    /// Whether it is in the kernel's own syntax, and so names no variable.
    pub fn is_raw(&self) -> bool {
        self.text.starts_with(['%', '@', '+', '-', '$', '\\'])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_colons_spaces_and_operators() {
        for name in [
            "a::b",
            "<a::B as c::D<u8>>::e",
            "f(int, char*)",
            "A::operator+",
            "A::operator<<",
            "A::operator==",
            "f.isra.0",
        ] {
            let request = Request::parse(&format!("{name}@x.c%return r=$retval:s32")).unwrap();
            let expected =
                Place::Function { name: name.into(), file: Some("x.c".into()), within: Within::Return };
            assert_eq!(request.point.place, expected);
            assert_eq!(
                request.arguments,
                [Argument { name: Some("r".into()), text: "$retval".into(), cast: Some("s32".into()) }]
            );
        }
    }

    #[test]
    fn what_makes_no_sense_is_refused() {
        for text in [
            "", "=f", "a-b=f", "f:", "f:x", "f+4:2", "f%ret", "f;x=*", "@a.c", "f 1=x", "f x:", "0xg", "f@",
            "é:=é",
        ] {
            assert!(Request::parse(text).is_err(), "{text}");
        }
    }
}
