//! The samples that carry text arguments, one for each. docs/perf-data.md describes their stored form.

use ferf_abi::{ByteOrder, Event, Reader};

/// The name of their event, with the version of its layout.
pub const EVENT_NAME: &str = "syscall-strings-v1";
/// Set in that event's `config1` if every call that closes or copies a descriptor was recorded.
pub const FOLLOWS_DESCRIPTORS: u64 = 1;
/// The bytes before the text: its address, and its size with the closing zero, or 0 if it could not be read.
pub const HEADER: usize = 12;
/// The kernel's `PATH_MAX`, which counts the closing zero.
pub const LONGEST: usize = 4096;

/// Whether these are an event's samples.
pub fn is_event(event: &Event) -> bool {
    event.name == EVENT_NAME
}

/// A sample's address, and its text if all of that could be read.
pub fn parse(raw: &[u8], order: ByteOrder) -> Option<(u64, Option<&[u8]>)> {
    let mut reader = Reader::new(raw, order);
    let (address, size) = (reader.u64().ok()?, reader.i32().ok()?);
    let size = usize::try_from(size).ok().filter(|size| (1..=LONGEST).contains(size));
    Some((address, size.and_then(|size| reader.rest().get(..size - 1))))
}
