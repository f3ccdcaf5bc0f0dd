//! Folded stacks: one line for each distinct stack, its names joined by semicolons, and then its weight.

use std::io::{self, Write};

use ferf_analysis::{Names, Profile, for_each_stack};

use crate::digits;

/// What the number after each stack counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Samples.
    Samples,
    /// The events that the samples stand for, such as cycles or nanoseconds.
    Period,
}

impl Unit {
    /// Samples if each stands for as many events, since those are easier to read; and else the period.
    pub fn truest(profile: &Profile, events: &[usize]) -> Self {
        if profile.has_one_period(events) { Self::Samples } else { Self::Period }
    }
}

/// The stacks of a profile to show as one.
#[derive(Clone, Copy)]
pub struct Stacks<'a> {
    /// Folded with its stacks.
    pub profile: &'a Profile,
    /// Its names.
    pub names: &'a Names,
    /// The events whose samples are added together.
    pub events: &'a [usize],
    /// What the weights count.
    pub unit: Unit,
}

/// Writes every stack.
pub fn write(out: &mut dyn Write, stacks: Stacks<'_>) -> io::Result<()> {
    write_heavier_than(out, stacks, 0.0)
}

pub(crate) fn write_heavier_than(out: &mut dyn Write, stacks: Stacks<'_>, min_share: f64) -> io::Result<()> {
    let (mut line, mut ends) = (Vec::new(), Vec::new());
    for_each_stack(stacks.profile, stacks.names, stacks.events, min_share, |stack| {
        ends.truncate(stack.shared);
        line.truncate(ends.last().copied().unwrap_or(0));
        for name in &stack.names[stack.shared..] {
            line.extend_from_slice(if ends.is_empty() { b"" } else { b";" });
            // A semicolon would split the name, as in Rust's `[T; N]`, and a leading `#` makes a comment.
            let is_special = |(index, byte): (usize, u8)| {
                if byte == b';' || (byte == b'#' && index == 0 && ends.is_empty()) { b':' } else { byte }
            };
            line.extend(name.bytes().enumerate().map(is_special));
            ends.push(line.len());
        }
        line.push(b' ');
        digits::decimal(
            &mut line,
            if stacks.unit == Unit::Samples { stack.weight.samples } else { stack.weight.period },
            0,
        );
        line.push(b'\n');
        out.write_all(&line)
    })
}
