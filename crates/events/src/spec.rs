//! The syntax of `-e`: lists, groups, terms and modifiers.

use crate::{Error, breakpoint};

/// One event alone, or those between braces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSpec {
    pub(crate) name: Option<String>,
    pub(crate) events: Vec<EventSpec>,
    pub(crate) is_braced: bool,
}

/// `head`, `head:modifiers` or `head/terms/modifiers`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EventSpec {
    pub text: String,
    /// The name of an event or a tracepoint; a breakpoint; or, if there are terms, perhaps the name of a PMU.
    pub head: String,
    pub terms: Option<Vec<Term>>,
    pub own_modifiers: String,
    /// Its own and its group's.
    pub modifiers: String,
}

impl EventSpec {
    pub fn is_tracepoint(&self) -> bool {
        self.head.contains(':') && !self.head.starts_with(breakpoint::PREFIX)
    }
}

/// `key` or `key=value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Term {
    pub key: String,
    pub value: Option<String>,
}

impl Term {
    /// The value as a number. A bare term means 1.
    pub fn number(&self) -> Result<u64, String> {
        let Some(value) = &self.value else { return Ok(1) };
        parse_number(value)
            .ok_or_else(|| format!("'{}' needs a number of at most 64 bits, not '{value}'", self.key))
    }
}

/// A decimal number, or a hexadecimal one after `0x`.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    hex.map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

impl GroupSpec {
    /// The number of events that it names.
    pub fn event_count(&self) -> usize {
        self.events.len()
    }
}

const MODIFIERS: &str = "ukhIGHpPSDWe";

/// Reads the argument of one `-e`.
pub fn parse(text: &str) -> Result<Vec<GroupSpec>, Error> {
    split(text)?.into_iter().map(parse_group).collect()
}

/// Splits at the commas that are outside braces, slashes and quotes.
fn split(text: &str) -> Result<Vec<&str>, Error> {
    let (mut items, mut start) = (Vec::new(), 0);
    let (mut in_group, mut in_terms, mut in_quotes) = (false, false, false);
    let is_in_breakpoint = |index: usize| {
        let event = text[text[..index].rfind([',', '{']).map_or(0, |at| at + 1)..].trim_start();
        event.starts_with(breakpoint::PREFIX) && index < text.len() - event.len() + breakpoint::extent(event)
    };
    for (index, character) in text.char_indices() {
        match character {
            '\'' => in_quotes = !in_quotes,
            _ if in_quotes => {}
            // A breakpoint's length follows a single slash.
            '/' if !in_terms && is_in_breakpoint(index) => {}
            '/' => in_terms = !in_terms,
            _ if in_terms => {}
            '{' if in_group => return Err(Error::new(text, "groups cannot be nested")),
            '}' if !in_group => return Err(Error::new(text, "this '}' closes no group")),
            '{' | '}' => in_group = !in_group,
            ',' if !in_group => items.push(text[std::mem::replace(&mut start, index + 1)..index].trim()),
            _ => {}
        }
    }
    let unclosed =
        [(in_quotes, '\''), (in_terms, '/'), (in_group, '}')].into_iter().find(|(is_open, _)| *is_open);
    if let Some((_, closer)) = unclosed {
        return Err(Error::new(text, format!("a closing {closer} is missing")));
    }
    items.push(text[start..].trim());
    if items.contains(&"") {
        return Err(Error::new(text, "an event's name is missing"));
    }
    Ok(items)
}

fn parse_group(text: &str) -> Result<GroupSpec, Error> {
    let braces = text.split_once('{').filter(|(name, _)| !name.contains('/'));
    let Some((name, (members, tail))) = braces.and_then(|(name, rest)| Some((name, rest.rsplit_once('}')?)))
    else {
        return Ok(GroupSpec { name: None, events: vec![parse_event(text, "")?], is_braced: false });
    };
    let modifiers = tail.strip_prefix(':').unwrap_or(tail);
    check_modifiers(modifiers).map_err(|cause| Error::new(text, cause))?;
    let events = split(members)?.into_iter().map(|member| parse_event(member, modifiers));
    let name = (!name.is_empty()).then(|| name.into());
    Ok(GroupSpec { name, events: events.collect::<Result<_, _>>()?, is_braced: true })
}

fn parse_event(text: &str, group_modifiers: &str) -> Result<EventSpec, Error> {
    let fail = |cause: String| Error::new(text, cause);
    let (head, rest) = text.split_at(head_length(text));
    let (terms, own) = match rest.strip_prefix('/').and_then(|rest| rest.rsplit_once('/')) {
        Some((terms, tail)) => (Some(parse_terms(terms)), tail.trim_start_matches(':')),
        None => (None, rest.strip_prefix(':').unwrap_or(rest)),
    };
    let modifiers = format!("{own}{group_modifiers}");
    check_modifiers(&modifiers).map_err(fail)?;
    Ok(EventSpec { text: text.into(), head: head.into(), terms, own_modifiers: own.into(), modifiers })
}

/// Where the first slash or colon from a place on is, or the end.
pub(crate) fn word_end(text: &str, from: usize) -> usize {
    text[from..].find(['/', ':']).map_or(text.len(), |end| from + end)
}

/// What follows a first colon is a tracepoint's name, unless it can be the modifiers of an event.
fn head_length(text: &str) -> usize {
    if text.starts_with(breakpoint::PREFIX) {
        return breakpoint::extent(text);
    }
    let (first, rest) = text.split_at(word_end(text, 0));
    let is_known = crate::names::generic(first).is_some() || crate::names::raw(first).is_some();
    match rest.strip_prefix(':') {
        Some(tail) if !is_known && !tail.chars().all(|letter| MODIFIERS.contains(letter)) => {
            word_end(text, first.len() + 1)
        }
        _ => first.len(),
    }
}

fn check_modifiers(modifiers: &str) -> Result<(), String> {
    match modifiers.chars().find(|&modifier| !MODIFIERS.contains(modifier)) {
        Some(other) => Err(format!("the modifier '{other}' is not supported; use letters of {MODIFIERS}")),
        None if modifiers.matches('p').count() > 3 => Err("the highest precision is ppp".into()),
        None => Ok(()),
    }
}

/// Reads `key=value,key`, as users and sysfs aliases write it.
pub(crate) fn parse_terms(text: &str) -> Vec<Term> {
    let mut in_quotes = false;
    let is_separator = |character: char| {
        in_quotes ^= character == '\'';
        character == ',' && !in_quotes
    };
    let terms = text.split(is_separator).map(str::trim).filter(|term| !term.is_empty());
    terms
        .map(|term| match term.split_once('=') {
            Some((key, value)) => {
                Term { key: key.trim().into(), value: Some(value.trim().trim_matches('\'').into()) }
            }
            None => Term { key: term.into(), value: None },
        })
        .collect()
}
