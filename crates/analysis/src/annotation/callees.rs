//! What generated functions branch to. They have no symbol table, and addresses are reused, so their targets
//! are looked up while the recording is read, as they were at each function's first sample.

use std::sync::Arc;

use ferf_disasm::Syntax;
use foldhash::HashMap;

use super::listing::Reader;
use super::{Label, SIZE_LIMIT, generated};
use crate::timeline::Stamp;
use crate::{Frame, Object, Task};

/// An object, and an offset in it.
type Callee = (Arc<Object>, u64);

struct Caller {
    first_sample: Stamp,
    /// The addresses outside it that it names, in order, each with what was there.
    targets: Vec<(u64, Option<Callee>)>,
}

/// By the id of a generated function's object.
#[derive(Default)]
pub(crate) struct Callees(HashMap<u32, Caller>);

impl Callees {
    /// Takes note of a sampled instruction.
    pub fn note(&mut self, frame: Frame<'_>, task: &Task<'_>) {
        let Some(object) = frame.object.filter(|object| generated(object).is_some()) else { return };
        let caller = self.0.entry(object.id).or_insert_with(|| {
            let targets = outside_targets(object, frame.offset).unwrap_or_default();
            Caller { first_sample: Stamp::END, targets: targets.into_iter().map(|at| (at, None)).collect() }
        });
        if task.moment() < caller.first_sample {
            caller.first_sample = task.moment();
            for (address, found) in &mut caller.targets {
                let segment = task.find(frame.mode, *address);
                *found = segment.map(|segment| (segment.object.clone(), address.wrapping_add(segment.bias)));
            }
        }
    }

    /// Adds what another worker found.
    pub fn absorb(&mut self, other: Self) {
        for (id, caller) in other.0 {
            if self.0.get(&id).is_none_or(|known| caller.first_sample < known.first_sample) {
                self.0.insert(id, caller);
            }
        }
    }

    pub(super) fn label(&self, caller: &Object, address: u64) -> Option<Label> {
        let targets = &self.0.get(&caller.id)?.targets;
        let (object, offset) =
            targets[targets.binary_search_by_key(&address, |(at, _)| *at).ok()?].1.as_ref()?;
        let symbol = object.symbol(*offset).ok()?;
        Some(Label { name: object.symbol_name(symbol), offset: offset.wrapping_sub(symbol.start) })
    }
}

fn outside_targets(object: &Object, offset: u64) -> Option<Vec<u64>> {
    let symbol = object.symbol(offset).ok().filter(|symbol| symbol.end - symbol.start <= SIZE_LIMIT)?;
    let code = object.code(symbol.start..symbol.end).ok()?;
    let (mut reader, mut start, mut targets) = (Reader::new(&code, Syntax::default()), 0, Vec::new());
    while let Some(instruction) = reader.read(start, usize::MAX) {
        start = instruction.bytes.end;
        targets.extend(instruction.target.iter().chain(&instruction.reference).filter_map(|at| at.address));
    }
    targets.retain(|address| !(symbol.start..symbol.end).contains(address));
    targets.sort_unstable();
    targets.dedup();
    Some(targets)
}
