//! What a process, or the kernel, has had mapped at each address and time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::history::{History, Stamp};
use super::runtime::Runtime;
use crate::Object;

/// Names one arrangement of code. Two lookups of a code address in the same epoch give the same answer.
pub(crate) type Epoch = u32;

/// A mapping, or what later mappings have left of it.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub addresses: Range<u64>,
    /// Added to an address, this gives the offset in the object.
    pub bias: u64,
    pub object: Arc<Object>,
    pub is_code: bool,
    pub since: Stamp,
    /// Whether what is there can change with no record of it, as in a runtime's memory.
    pub is_generated: bool,
}

impl Segment {
    /// Generated code, wherever it is.
    pub(super) fn of(object: Arc<Object>) -> Self {
        Self {
            addresses: 0..u64::MAX,
            bias: 0,
            object,
            is_code: true,
            since: Stamp::default(),
            is_generated: true,
        }
    }
}

/// When a change happens, and what is needed to note it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    pub at: Stamp,
    /// Not yet used by any address space.
    pub epoch: Epoch,
    /// No sample from before this time is still to be looked up.
    pub horizon: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AddressSpace {
    /// By start address. A forked child shares them with its parent until either changes.
    current: Arc<BTreeMap<u64, Segment>>,
    /// Segments that were mapped over, with the time of that, oldest first.
    replaced: Vec<(Stamp, Segment)>,
    epochs: History<Epoch>,
    /// What is known of the code that the process generates.
    pub(super) runtime: Option<Arc<Runtime>>,
}

impl AddressSpace {
    pub fn find(&self, address: u64, at: Stamp) -> Option<&Segment> {
        let mapping = self.mapping(address, at);
        let generated = self.runtime.as_ref().filter(|_| mapping.is_some_and(|mapping| mapping.is_generated));
        let found = generated.and_then(|runtime| runtime.find(address, at));
        // A file in memory may also be a program.
        let is_better = |found: &&Segment| {
            found.object.call_frame_info().is_some() || mapping.is_some_and(|it| !it.object.is_elf_file())
        };
        found.filter(is_better).or(mapping)
    }

    pub(super) fn mapping(&self, address: u64, at: Stamp) -> Option<&Segment> {
        let holds = |segment: &&Segment| segment.addresses.contains(&address);
        let current = self.current.range(..=address).next_back().map(|(_, segment)| segment).filter(holds);
        let segment = current.filter(|segment| segment.since <= at).or_else(|| {
            let later = &self.replaced[self.replaced.partition_point(|(until, _)| *until <= at)..];
            later.iter().map(|(_, segment)| segment).find(holds)
        });
        segment.filter(|segment| segment.since <= at)
    }

    pub(super) fn epoch(&self, at: Stamp, span: &mut Range<Stamp>) -> Option<Epoch> {
        self.epochs.at(at, span).copied()
    }

    pub(super) fn fork(&self, time: u64) -> Self {
        let mut epochs = History::default();
        if let Some(&epoch) = self.epochs.latest() {
            epochs.push(Stamp::default(), epoch, 0);
        }
        let runtime = self.runtime.as_ref().map(|parent| Arc::new(Runtime::forked(parent, time)));
        Self { current: self.current.clone(), replaced: Vec::new(), epochs, runtime }
    }

    /// Maps `segment` over `addresses`, or leaves a hole there.
    pub(super) fn replace(&mut self, addresses: Range<u64>, segment: Option<Segment>, change: Change) {
        if addresses.is_empty() {
            return;
        }
        let gone = self.replaced.partition_point(|(until, _)| until.time < change.horizon);
        if gone > self.replaced.len() / 2 {
            self.replaced.drain(..gone);
        }
        let mut moves_code = segment.as_ref().is_some_and(|segment| segment.is_code);
        let current = Arc::make_mut(&mut self.current);
        while let Some((_, old)) =
            current.range(..addresses.end).next_back().filter(|(_, old)| old.addresses.end > addresses.start)
        {
            let old = old.clone();
            current.remove(&old.addresses.start);
            let part = |addresses: Range<u64>| Segment { addresses, ..old.clone() };
            for kept in [old.addresses.start..addresses.start, addresses.end..old.addresses.end] {
                if !kept.is_empty() {
                    current.insert(kept.start, part(kept));
                }
            }
            moves_code |= old.is_code;
            let covered = old.addresses.start.max(addresses.start)..old.addresses.end.min(addresses.end);
            self.replaced.push((change.at, part(covered)));
        }
        current.extend(segment.map(|segment| (addresses.start, segment)));
        if moves_code {
            self.epochs.push(change.at, change.epoch, change.horizon);
        }
    }
}
