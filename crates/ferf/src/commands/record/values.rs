//! The values of `record`'s flags, as perf spells them.

use ferf_abi::Record;

const LARGEST_RING: usize = 1 << 30;
pub const HIGHEST_LEVEL: i32 = 22;

#[derive(Clone, Copy, Debug)]
pub enum Frequency {
    Hertz(u64),
    Highest,
}

pub fn frequency(text: &str) -> Result<Frequency, &'static str> {
    if text.eq_ignore_ascii_case("max") {
        return Ok(Frequency::Highest);
    }
    text.parse().ok().filter(|&hertz| hertz > 0).map(Frequency::Hertz).ok_or("give a number above 0, or max")
}

pub fn clock(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_lowercase();
    Ok(match name.strip_prefix("clock_").unwrap_or(&name) {
        "realtime" | "real" | "0" => 0,
        "monotonic" | "mono" | "1" => 1,
        "monotonic_raw" | "raw" | "4" => 4,
        "boottime" | "boot" | "7" => 7,
        "tai" | "11" => 11,
        _ => return Err("use monotonic, monotonic_raw, realtime, boottime or tai"),
    })
}

#[derive(Clone, Copy, Debug)]
pub enum CallGraphMode {
    None,
    FramePointers(u16),
    Dwarf(Option<u32>),
    Lbr,
}

pub fn call_graph(text: &str) -> Result<CallGraphMode, String> {
    Ok(match text.split_once(',').map_or((text, None), |(method, size)| (method, Some(size))) {
        ("no" | "none", None) => CallGraphMode::None,
        ("lbr", None) => CallGraphMode::Lbr,
        ("fp", None) => CallGraphMode::FramePointers(0),
        ("fp", Some(depth)) => CallGraphMode::FramePointers(
            depth.parse().map_err(|_| "fp takes only a depth, in frames; defer is not supported")?,
        ),
        ("dwarf", None) => CallGraphMode::Dwarf(None),
        ("dwarf", Some(bytes)) => {
            let bytes = bytes.parse().ok().filter(|bytes| (1..=Record::MAX_SIZE as u32).contains(bytes));
            let bytes =
                bytes.ok_or(format!("the kernel copies from 1 to {} bytes of stack", Record::MAX_SIZE))?;
            CallGraphMode::Dwarf(Some(bytes.next_multiple_of(8)))
        }
        _ => return Err("use dwarf[,BYTES], fp[,DEPTH] or lbr".into()),
    })
}

#[derive(Clone, Copy, Debug)]
pub enum RingSize {
    Pages(usize),
    Bytes(usize),
}

impl RingSize {
    pub fn bytes(self, page: usize) -> usize {
        match self {
            Self::Pages(pages) => pages.saturating_mul(page).min(LARGEST_RING),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// The sizes of the rings of records, and of those of a trace.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingSizes {
    pub data: Option<RingSize>,
    pub trace: Option<RingSize>,
}

pub fn ring_sizes(text: &str) -> Result<RingSizes, &'static str> {
    Ok(match text.split_once(',') {
        None => RingSizes { data: Some(ring_size(text)?), trace: None },
        Some((data, trace)) => RingSizes {
            data: (!data.is_empty()).then(|| ring_size(data)).transpose()?,
            trace: Some(ring_size(trace)?),
        },
    })
}

pub fn ring_size(text: &str) -> Result<RingSize, &'static str> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let number = digits.parse::<usize>().ok().filter(|&number| number > 0);
    let bytes = |unit: usize| number?.checked_mul(unit).filter(|&bytes| bytes <= LARGEST_RING);
    let size = match text[digits.len()..].to_ascii_uppercase().as_str() {
        "" => bytes(4 << 10).and(number).map(RingSize::Pages),
        "B" => bytes(1).map(RingSize::Bytes),
        "K" => bytes(1 << 10).map(RingSize::Bytes),
        "M" => bytes(1 << 20).map(RingSize::Bytes),
        "G" => bytes(1 << 30).map(RingSize::Bytes),
        _ => None,
    };
    size.ok_or("give a number of pages, or a size such as 512K or 16M, up to 1G")
}
