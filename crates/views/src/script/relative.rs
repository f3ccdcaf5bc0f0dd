//! Times since an earlier line, which only the serial end of the pipeline can know.

use crate::digits;

/// Stands before and after each time in nanoseconds. No name can hold it, since it is a control character.
const MARK: u8 = 4;

/// The line from whose time others are measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// The first.
    First,
    /// The one before.
    Previous,
}

pub fn mark(out: &mut Vec<u8>, time: u64) {
    out.push(MARK);
    digits::decimal(out, time, 0);
    out.push(MARK);
}

pub struct Times {
    since: Since,
    is_precise: bool,
    /// Zero until a line has a time; made-up records have none.
    origin: u64,
    text: Vec<u8>,
}

impl Times {
    pub fn new(since: Since, is_precise: bool) -> Self {
        Self { since, is_precise, origin: 0, text: Vec::new() }
    }

    /// Replaces each marked time.
    pub fn subtract(&mut self, text: &[u8]) -> &[u8] {
        self.text.clear();
        for (index, piece) in text.split(|&byte| byte == MARK).enumerate() {
            let time = (index % 2 == 1).then(|| str::from_utf8(piece).ok()?.parse::<u64>().ok()).flatten();
            let Some(time) = time else {
                self.text.extend_from_slice(piece);
                continue;
            };
            let origin = if self.origin == 0 { time } else { self.origin };
            digits::time(&mut self.text, time.saturating_sub(origin), self.is_precise);
            self.origin = if self.since == Since::First { origin } else { time };
        }
        &self.text
    }
}
