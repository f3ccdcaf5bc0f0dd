//! `sched latency` and `sched timehist`, as perf prints them. What cannot be known is a `?`.

mod latency;
mod summary;
mod timehist;

pub use latency::write_latency;
pub use timehist::{Timehist, TimehistSpec};

/// Seconds and microseconds, unpadded.
fn timestamp(nanoseconds: u64) -> String {
    format!("{}.{:06}", nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000 / 1000)
}

/// Milliseconds with `width` digits before the point, and then a space.
fn milliseconds(out: &mut Vec<u8>, nanoseconds: Option<u64>, width: usize) {
    match nanoseconds {
        Some(nanoseconds) => {
            crate::digits::decimal(out, nanoseconds / 1_000_000, width);
            out.push(b'.');
            crate::digits::zero_padded::<3>(out, (nanoseconds % 1_000_000 / 1000) as u32);
        }
        None => crate::digits::right_aligned(out, "?", width + 4),
    }
    out.push(b' ');
}
