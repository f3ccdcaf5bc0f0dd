//! Learns where threads' stacks end, so that the recorder need not move what lies beyond.

use ferf_abi::live::StackEnd;
use foldhash::HashMap;

/// A program's outermost frame and its loader's lie this close together.
const TOLERANCE: u64 = 128;
/// The whole walks that must agree. A shorter thread would save nothing.
const AGREEMENTS: u32 = 32;
const MAX_THREADS: usize = 1 << 16;

#[derive(Clone, Copy)]
enum Root {
    At {
        sp: u64,
        walks: u32,
    },
    /// The thread has more than one stack, or one that outgrows its copies.
    Unsure,
}

#[derive(Default)]
pub(super) struct Roots(HashMap<i32, Root>);

impl Roots {
    /// Notes the stack pointer of a walk's outermost frame, or `None` for a walk that its copy cut short.
    pub fn note(&mut self, tid: i32, outermost: Option<u64>) -> Option<StackEnd> {
        if self.0.len() >= MAX_THREADS {
            self.0.retain(|_, root| matches!(root, Root::At { walks: AGREEMENTS.., .. }));
        }
        let root =
            self.0.entry(tid).or_insert(outermost.map_or(Root::Unsure, |sp| Root::At { sp, walks: 0 }));
        let Root::At { sp, walks } = root else { return None };
        if outermost.is_some_and(|outermost| outermost.abs_diff(*sp) <= TOLERANCE) {
            *walks = walks.saturating_add(1);
            let address = Some(sp.saturating_add(2 * TOLERANCE));
            return (*walks == AGREEMENTS).then_some(StackEnd { tid, address });
        }
        let was_told = *walks >= AGREEMENTS;
        *root = Root::Unsure;
        was_told.then_some(StackEnd { tid, address: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_told_once_and_withdrawn_for_good() {
        for surprise in [None, Some(0x9000)] {
            let mut roots = Roots::default();
            let mut tell = |outermost, times| -> Vec<_> {
                (0..times).filter_map(|_| roots.note(7, outermost)).map(|end| end.address).collect()
            };
            assert_eq!(tell(Some(0x5000), 100), [Some(0x5100)]);
            assert_eq!(tell(surprise, 3), [None]);
            assert_eq!(tell(Some(0x5000), 100), []);
        }
    }
}
