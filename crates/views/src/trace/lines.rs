//! The columns of a line.

use ferf_analysis::Task;

use crate::digits::{decimal, pad, zero_padded};

/// Results line up this far after the thread.
const CALL_WIDTH: usize = 70;

/// Times, relative to the first unless they are shown in full.
pub(super) struct Clock {
    pub origin: Option<u64>,
}

/// As `%*.3f` of the milliseconds.
pub(super) fn milliseconds(out: &mut Vec<u8>, nanoseconds: u64, width: usize) {
    let microseconds = nanoseconds.saturating_add(500) / 1000;
    decimal(out, microseconds / 1000, width - 4);
    out.push(b'.');
    zero_padded::<3>(out, (microseconds % 1000) as u32);
}

impl Clock {
    /// Appends `TIME (DURATION ms): `, with blanks for what is not known.
    pub fn write(&self, out: &mut Vec<u8>, time: Option<u64>, duration: Option<u64>) {
        match time {
            Some(time) => milliseconds(out, time.saturating_sub(self.origin.unwrap_or(0)), 10),
            None => out.extend_from_slice(b"         ?"),
        }
        let Some(duration) = duration else { return out.extend_from_slice(b" (         ): ") };
        out.extend_from_slice(b" (");
        milliseconds(out, duration, 6);
        out.extend_from_slice(b" ms): ");
    }
}

/// Appends `NAME/TID `.
pub(super) fn thread(out: &mut Vec<u8>, task: &Task<'_>) {
    out.extend_from_slice(task.comm().as_bytes());
    out.push(b'/');
    decimal(out, task.tid, 0);
    out.push(b' ');
}

/// Pads the call that began at `start`, and appends the `= ` before its result.
pub(super) fn equals(out: &mut Vec<u8>, start: usize) {
    pad(out, CALL_WIDTH.saturating_sub(out.len() - start).max(1));
    out.extend_from_slice(b"= ");
}

/// Appends a call that has not returned.
pub(super) fn unfinished(out: &mut Vec<u8>, call: &[u8]) {
    out.extend_from_slice(call);
    pad(out, (CALL_WIDTH - 3).saturating_sub(call.len()).max(1));
    out.extend_from_slice(b"...\n");
}
