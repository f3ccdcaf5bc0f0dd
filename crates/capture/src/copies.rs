//! Takes from a ring only as much of each stack copy as an unwinder needs.
//!
//! The kernel gives every copy the same room, and fills it up to the first page that it cannot read. Most of
//! that is unused, or lies beyond the thread's outermost frame.

use ferf_abi::{Attr, EventSet, SampleType};
use ferf_host::Ring;

const WORD: usize = 8;
/// A smaller room saves nothing, and a record with a long path could pass for it.
const SMALLEST_ROOM: u32 = 8 << 10;

/// The room for a stack copy, if all samples have the same and end with it.
pub(crate) fn sole_room(events: &EventSet) -> Option<usize> {
    use SampleType as S;
    let later = S::WEIGHT | S::WEIGHT_STRUCT | S::DATA_SRC | S::TRANSACTION | S::REGS_INTR | S::PHYS_ADDR;
    let later = later | S::CGROUP | S::DATA_PAGE_SIZE | S::CODE_PAGE_SIZE | S::AUX;
    let attrs = || events.iter().map(|event| &event.attr).filter(|attr| !attr.is_dummy());
    let room = attrs().next().map(|attr| attr.sample_stack_user).filter(|&room| room >= SMALLEST_ROOM)?;
    let ends_with_it = |attr: &Attr| attr.sample_stack_user == room && !attr.sample_type.intersects(later);
    attrs().all(ends_with_it).then_some(room as usize)
}

/// Like [`Ring::drain`], where every record longer than `room` ends with a copy that has this much.
///
/// `needed` is shown each such sample without its copy, and may limit the bytes that are kept. A copy that
/// did not fill its room keeps one spare word, by which it is still known as such.
pub(crate) fn drain(
    ring: &mut Ring,
    (buffer, mut at): (&mut Vec<u8>, usize),
    room: usize,
    mut needed: impl FnMut(&[u8]) -> Option<usize>,
) -> usize {
    ring.take(|unread| {
        let mut start = 0;
        while unread.size() - start >= WORD {
            let [.., low, high] = unread.word(start);
            let size = usize::from(u16::from_ne_bytes([low, high])).clamp(WORD, unread.size() - start);
            buffer.resize(buffer.len().max(at + size), 0);
            let out = &mut buffer[at..at + size];
            // A copy is its room's size, the room, and the size that is used.
            let number = |offset| u64::from_ne_bytes(unread.word(start + offset)) as usize;
            let head = size.checked_sub(room + 2 * WORD).filter(|&head| head >= WORD && number(head) == room);
            at += if let Some(head) = head {
                unread.copy(start, &mut out[..head]);
                let used = number(size - WORD).min(room);
                let bare = close(out, head, 0, 0);
                let kept = needed(&out[..bare]).map_or(used, |needed| needed.min(used));
                unread.copy(start + head + WORD, &mut out[head + WORD..][..kept]);
                close(out, head, (kept + 1).next_multiple_of(WORD).min(room), kept)
            } else {
                unread.copy(start, out);
                size
            };
            start += size;
        }
    });
    at
}

/// Writes the sizes of a sample whose copy begins at `head`, and returns the record's.
fn close(record: &mut [u8], head: usize, room: usize, used: usize) -> usize {
    let mut size = head + WORD + room;
    record[head..][..WORD].copy_from_slice(&(room as u64).to_ne_bytes());
    if room != 0 {
        record[size..][..WORD].copy_from_slice(&(used as u64).to_ne_bytes());
        size += WORD;
    }
    record[6..WORD].copy_from_slice(&(size as u16).to_ne_bytes());
    size
}
