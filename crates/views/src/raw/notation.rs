//! How perf spells numbers, sizes and sets.

use std::fmt;

use ferf_abi::RecordType;

/// A number as C's `%#x` prints it, which gives zero no prefix.
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { f.write_str("0") } else { write!(f, "{:#x}", self.0) }
    }
}

pub fn hex_digits(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
}

/// A size in the largest unit of which it is at least two: `4K`, `1024M`.
pub fn size_name(bytes: u64) -> String {
    let unit = (1..4).take_while(|unit| bytes >> (10 * unit) > 1).count();
    format!("{}{}", bytes >> (10 * unit), ["B", "K", "M", "G"][unit])
}

/// Ascending numbers, with runs shortened: `0-3,8`.
pub fn number_list(numbers: impl Iterator<Item = i64>) -> String {
    let mut runs: Vec<(i64, i64)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let run =
        |(first, last): (i64, i64)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    join(runs.into_iter().map(run), ",")
}

/// The positions of the ones, in words that are each `width` bits wide.
pub fn set_bits(words: impl Iterator<Item = u64>, width: i64) -> impl Iterator<Item = i64> {
    words.zip(0..).flat_map(move |(word, index)| {
        (0..width).filter(move |bit| word >> bit & 1 != 0).map(move |bit| index * width + bit)
    })
}

pub fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// What follows `PERF_RECORD_` in perf's output.
pub fn record_name(kind: RecordType) -> &'static str {
    kind.name().map_or("UNKNOWN", |name| name.trim_start_matches("HEADER_"))
}
