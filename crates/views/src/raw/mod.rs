//! A recording as it is stored: its header, its events and its records, in perf's words.
//!
//! Nothing here orders records, follows processes or opens the files that a recording names.

/// Appends formatted text to a `Vec<u8>`, which cannot fail.
macro_rules! put {
    ($out:expr, $($format:tt)*) => {{
        let _ = std::io::Write::write_fmt(&mut *$out, format_args!($($format)*));
    }};
}

mod attr;
mod bpf;
mod build_ids;
mod data_source;
mod dump;
mod events;
mod header;
mod notation;
mod sample;
mod sideband;
mod stats;
mod tool_records;
mod topology;
mod trace;

use ferf_abi::{Chunk, Damage, Source};

pub use build_ids::BuildIdList;
pub use data_source::write_data_source;
pub use dump::write_dump;
pub use events::{EventDetail, write_events};
pub use header::write_header;

pub(crate) use notation::{Hex, size_name};
pub use sideband::write_sideband;
pub use stats::write_stats;
pub(crate) use trace::write_trace_error;

/// Visits every chunk that can be read, and returns the damage that ended them, if any.
fn for_each_chunk(
    reader: &mut ferf_perfdata::Reader,
    mut visit: impl FnMut(&ferf_abi::Description, &Chunk) -> std::io::Result<()>,
) -> std::io::Result<Option<Damage>> {
    let mut chunk = Chunk::default();
    loop {
        match reader.fill(&mut chunk) {
            Ok(true) => visit(reader.description(), &chunk)?,
            end => return Ok(end.err()),
        }
    }
}
