//! The code that one process has generated, at any time.

use std::sync::{Arc, OnceLock};

use ferf_binaries::{CodeHistory, GeneratedFunction, Missing, Occupant, Placement};

use super::{Segment, Stamp};
use crate::object::Home;

/// A function at one place. Few are ever sampled, so its object is made only then.
pub(super) struct Placed {
    pub id: u32,
    pub function: Arc<GeneratedFunction>,
    pub home: Arc<Home>,
    pub segment: OnceLock<Box<Segment>>,
}

/// `None` where a function has moved away.
pub(super) type Content = Option<Placed>;

#[derive(Clone, Default)]
pub(crate) struct Runtime {
    pub(super) dumped: CodeHistory<Content>,
    pub(super) mapped: CodeHistory<Content>,
    /// The process that it was forked from, and when.
    parent: Option<(Arc<Runtime>, u64)>,
    /// The times at which it became another program.
    execs: Vec<u64>,
    /// What stands for an address that several functions of a dump, or of a map, may have had.
    pub(super) ambiguous: Option<[Segment; 2]>,
    /// What stands for an address that none had, if there is more to say than its mapping does.
    pub(super) undescribed: Option<Segment>,
    /// Why its dump gives no names.
    pub(super) fault: Option<Missing>,
    /// Whether the recording has its perf map, or shows that it wrote none.
    pub(super) has_kept_map: bool,
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Runtime")
    }
}

impl Runtime {
    /// A child starts with its parent's code, and with the same reasons for lacking names.
    pub(super) fn forked(parent: &Arc<Self>, time: u64) -> Self {
        // A child that has added nothing is passed over, so that a line of forks makes no long chain.
        let is_plain = parent.dumped.is_empty() && parent.mapped.is_empty();
        let origin = match (is_plain, parent.execs.is_empty()) {
            (true, true) => parent.parent.clone(),
            (true, false) => None,
            (false, _) => Some((parent.clone(), time)),
        };
        Self {
            parent: origin,
            ambiguous: parent.ambiguous.clone(),
            undescribed: parent.undescribed.clone(),
            ..Self::default()
        }
    }

    pub(super) fn exec(&mut self, time: u64) {
        self.execs.push(time);
        if !self.has_kept_map {
            // The reason was the parent's or the old program's, and would hide the new one's map.
            self.undescribed = None;
        }
    }

    /// What is at an address in memory that may hold generated code. A dump knows more than a map does.
    pub fn find(&self, address: u64, at: Stamp) -> Option<&Segment> {
        let dumped = self.occupant(|runtime| &runtime.dumped, address, at.time);
        let mapped = || self.occupant(|runtime| &runtime.mapped, address, at.time);
        let (occupant, source) = if matches!(dumped, Occupant::None) { (mapped(), 1) } else { (dumped, 0) };
        match occupant {
            Occupant::Known(Placement { addresses, code: Some(placed), .. }) => {
                Some(placed.segment.get_or_init(|| {
                    let object = placed.home.function(placed.id, placed.function.clone());
                    let bias = placed.function.address.wrapping_sub(addresses.start);
                    Box::new(Segment { addresses: addresses.clone(), bias, ..Segment::of(object) })
                }))
            }
            Occupant::Ambiguous => self.ambiguous.as_ref().map(|segments| &segments[source]),
            _ => self.undescribed.as_ref(),
        }
    }

    fn occupant(
        &self,
        history: fn(&Self) -> &CodeHistory<Content>,
        address: u64,
        time: u64,
    ) -> Occupant<'_, Content> {
        let exec = self.execs.iter().copied().rfind(|&exec| exec <= time);
        let inherited = match (&self.parent, exec) {
            (Some((parent, forked)), None) => parent.occupant(history, address, *forked),
            _ => Occupant::None,
        };
        history(self).find(address, exec.unwrap_or(0)..time, inherited, |one, other| {
            let [one_name, other_name] = [one, other].map(|it| it.code.as_ref().map(|it| &it.function.name));
            one.addresses.start == other.addresses.start && one_name == other_name
        })
    }
}
