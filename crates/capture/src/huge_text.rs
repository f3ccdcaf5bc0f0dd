//! Recognises, in a running process, text that it has moved onto anonymous huge pages.

use ferf_abi::sideband::{FileIdentity, HUGE_PAGE, Mmap};

/// Turns each such mapping back into the part of the file that it replaced. `mappings` are in address order.
pub(crate) fn restore(mappings: &mut [Mmap<'_>]) {
    for index in 0..mappings.len() {
        if let Some(original) = original(mappings, index) {
            mappings[index] = original;
        }
    }
}

/// The replacement is a hole in a file's mappings, which go on after it.
fn original<'a>(mappings: &[Mmap<'a>], index: usize) -> Option<Mmap<'a>> {
    let huge = mappings[index];
    let is_hole = huge.is_code && !is_file(&huge) && (huge.start | huge.len).is_multiple_of(HUGE_PAGE);
    let next = mappings.get(index + 1).filter(|next| is_hole && is_file(next))?;
    let previous = mappings[..index].last().filter(|previous| previous.identity == next.identity);
    let bias = |mapping: &Mmap<'_>| mapping.pgoff.wrapping_sub(mapping.start);
    let model = match previous {
        Some(previous) if previous.is_code || bias(previous) == bias(next) => previous,
        _ if next.is_code && next.start - huge.start == huge.len && next.pgoff >= huge.len => next,
        _ => return None,
    };
    let pgoff = huge.start.wrapping_add(bias(model));
    Some(Mmap { pgoff, identity: model.identity, path: model.path, ..huge })
}

fn is_file(mapping: &Mmap<'_>) -> bool {
    matches!(mapping.identity, FileIdentity::Inode { inode: 1.., .. }) && !mapping.is_anonymous()
}
