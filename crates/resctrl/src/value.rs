//! What a counter's file says, and the arithmetic in which an unknown stays unknown.

use std::fmt;

/// Files are read one after another, so a part can seem to exceed its whole by this share.
const SKEW: f64 = 0.05;

/// Why there is no number. Recordings store these by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// The hardware has no data now.
    Unavailable = 1,
    /// The hardware failed.
    Error = 2,
    /// The group has no counter attached.
    Unassigned = 3,
    /// A running total was reset.
    Fell = 4,
    /// The file is gone, or holds no number.
    Unreadable = 5,
    /// The group appeared during the interval.
    NewGroup = 6,
    /// A part is larger than the whole that it should be taken from.
    Inconsistent = 7,
    /// The target has had no tasks yet.
    NoTasks = 8,
}

impl Gap {
    const REASONS: [(Self, &str); 8] = [
        (Self::Unavailable, "Unavailable"),
        (Self::Error, "Error"),
        (Self::Unassigned, "Unassigned"),
        (Self::Fell, "counter fell"),
        (Self::Unreadable, "unreadable"),
        (Self::NewGroup, "new group"),
        (Self::Inconsistent, "inconsistent"),
        (Self::NoTasks, "no tasks"),
    ];

    /// A word or two; the kernel's own where it has one.
    pub fn reason(self) -> &'static str {
        Self::REASONS[self as usize - 1].1
    }

    pub(crate) fn numbered(number: u8) -> Self {
        Self::REASONS.iter().map(|(gap, _)| *gap).find(|gap| *gap as u8 == number).unwrap_or(Self::Unreadable)
    }
}

/// A level, or how much a total grew.
pub type Value = Result<f64, Gap>;

/// The sum, if every part is known.
pub fn sum(parts: impl IntoIterator<Item = Value>) -> Value {
    parts.into_iter().reduce(|sum, part| Ok(sum? + part?)).unwrap_or(Err(Gap::NoTasks))
}

/// What is left of a whole without a part that was read a moment apart from it.
pub(crate) fn without(whole: Value, part: Value) -> Value {
    let (whole, part) = (whole?, part?);
    if part * (1.0 - SKEW) > whole { Err(Gap::Inconsistent) } else { Ok((whole - part).max(0.0)) }
}

/// The number in a file. Totals of bytes outgrow a float's precision within a day.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Number {
    /// What comes before the point.
    pub whole: u64,
    /// What follows it; only energy and activity have any.
    pub fraction: f64,
}

impl Number {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Gap> {
        let text = str::from_utf8(bytes.trim_ascii()).or(Err(Gap::Unreadable))?;
        if let Ok(whole) = text.parse() {
            return Ok(Self { whole, fraction: 0.0 });
        }
        let decimal = text.find('.').and_then(|point| {
            let fraction = text[point..].parse().ok().filter(|&fraction| fraction <= 1.0)?;
            Some(Self { whole: text[..point].parse().ok()?, fraction })
        });
        let word =
            [Gap::Unavailable, Gap::Error, Gap::Unassigned].into_iter().find(|gap| gap.reason() == text);
        decimal.ok_or(word.unwrap_or(Gap::Unreadable))
    }

    /// The nearest float.
    pub fn rounded(self) -> f64 {
        self.whole as f64 + self.fraction
    }

    pub(crate) fn since(self, earlier: Self) -> Value {
        if self < earlier {
            return Err(Gap::Fell);
        }
        Ok((self.whole - earlier.whole) as f64 + (self.fraction - earlier.fraction))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.fraction == 0.0 { self.whole.fmt(f) } else { self.rounded().fmt(f) }
    }
}

#[test]
fn differences_are_exact_and_words_are_gaps() {
    let number = |text: &str| Number::parse(text.as_bytes());
    let grew = |from, to| number(to)?.since(number(from)?);
    assert_eq!(grew("18446744073709551000\n", "18446744073709551064\r\n"), Ok(64.0));
    assert_eq!(grew("1.75", "3.25"), Ok(1.5));
    assert_eq!(grew("2", "1"), Err(Gap::Fell));
    assert_eq!(grew("Unassigned\n", "1"), Err(Gap::Unassigned));
    for bad in ["", "-1", "1.5e9", "nan", "18446744073709551616"] {
        assert_eq!(number(bad), Err(Gap::Unreadable), "{bad}");
    }
    assert_eq!(sum([Ok(1.0), Err(Gap::Error), Ok(2.0)]), Err(Gap::Error));
    assert_eq!([99.0, 50.0].map(|whole| without(Ok(whole), Ok(100.0))), [Ok(0.0), Err(Gap::Inconsistent)]);
}
