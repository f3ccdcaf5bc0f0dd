//! Reads runtimes' dumps and perf maps, from a recording or from the disk, into their [`Runtime`]s.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ferf_abi::sideband::Mmap;
use ferf_abi::{ClockMap, Description, JitFile, JitPiece};
use ferf_binaries::{GeneratedFunction, JitDump, JitEvent, Machine, Missing, Placement, perf_map_functions};
use foldhash::HashMap;

use super::Segment;
use super::runtime::{Content, Placed, Runtime};
use crate::DumpClocks;
use crate::object::{Home, Objects, machine_of};

const ANY_TIME: Range<u64> = 0..u64::MAX;
/// How many nanoseconds a converted time may seem to lie after the moment at which it had been written.
const CLOCK_SLACK: u64 = 1_000_000;

/// What a recording has kept of a process's dumps.
#[derive(Default)]
struct Kept {
    bytes: usize,
    clock: Option<ClockMap>,
    has_ended: bool,
    /// The file on the disk has more, and has been read instead.
    is_superseded: bool,
}

pub(crate) struct JitFiles {
    machine: Machine,
    pub clocks: DumpClocks,
    /// By process, as far as the recording has been read ahead.
    kept: HashMap<i32, Kept>,
    /// The dumps that have more pieces to come, by process and number.
    readers: HashMap<i32, HashMap<u32, JitDump>>,
}

impl JitFiles {
    pub fn new(description: &Description) -> Self {
        Self {
            machine: machine_of(description),
            clocks: DumpClocks::new(description),
            kept: HashMap::default(),
            readers: HashMap::default(),
        }
    }

    /// Notes a piece that is yet to be applied.
    pub fn foresee(&mut self, piece: &JitPiece<'_>) {
        match piece.file {
            JitFile::Dump(_) => {
                let kept = self.kept.entry(piece.pid).or_default();
                (kept.bytes, kept.clock) = (kept.bytes + piece.bytes.len(), piece.clock.or(kept.clock));
            }
            JitFile::End => _ = self.kept.entry(piece.pid).and_modify(|kept| kept.has_ended = true),
            JitFile::Map => {}
        }
    }

    /// Reads the dump that a process has mapped, unless the recording has all of it.
    pub(super) fn read_mapped(&mut self, mmap: &Mmap<'_>, runtime: &mut Runtime, objects: &mut Objects) {
        let kept = self.kept.get_mut(&mmap.pid);
        if objects.is_live() || kept.as_ref().is_some_and(|kept| kept.has_ended) {
            return;
        }
        let (bytes, clock) = match (objects.read_jit_dump(mmap), kept) {
            (Ok(bytes), Some(kept)) if bytes.len() > kept.bytes => {
                kept.is_superseded = true;
                (bytes, kept.clock)
            }
            (_, Some(_)) => return,
            (Ok(bytes), None) => (bytes, None),
            (Err(fault), None) => {
                runtime.fault = Some(fault);
                return explain(runtime, mmap.pid, objects);
            }
        };
        let mut dump = JitDump::new(objects.demangles());
        let events = dump.read(bytes);
        let clock = clock.or_else(|| self.clocks.of(dump.header()?));
        add_dumped(runtime, mmap.pid, events, clock, ANY_TIME, objects);
        runtime.fault = Some(if dump.is_damaged() { Missing::DamagedJitDump } else { Missing::Undescribed });
        explain(runtime, mmap.pid, objects);
    }

    pub(super) fn apply(&mut self, piece: &JitPiece<'_>, runtime: &mut Runtime, objects: &mut Objects) {
        let (written, before) = (piece.written[0]..piece.written[1], (runtime.fault, runtime.has_kept_map));
        match piece.file {
            JitFile::Map if piece.bytes.is_empty() => return,
            JitFile::Map => {
                let home = objects.home(piece.pid);
                let place = |function: Arc<GeneratedFunction>| Placement {
                    may_be_older: true,
                    ..placement(function.address, function, written.clone(), &home, objects)
                };
                runtime.mapped.extend(perf_map_functions(piece.bytes, self.machine).map(place));
                runtime.has_kept_map = true;
                runtime.fault.get_or_insert(Missing::Undescribed);
            }
            JitFile::Dump(_) if self.kept.get(&piece.pid).is_some_and(|kept| kept.is_superseded) => {}
            JitFile::Dump(number) => {
                let new = || JitDump::new(objects.demangles());
                let dump = self.readers.entry(piece.pid).or_default().entry(number).or_insert_with(new);
                // A runtime may keep its records in a buffer for any length of time.
                add_dumped(
                    runtime,
                    piece.pid,
                    dump.read(piece.bytes.into()),
                    piece.clock,
                    0..written.end,
                    objects,
                );
                runtime.fault =
                    Some(if dump.is_damaged() { Missing::DamagedJitDump } else { Missing::Undescribed });
            }
            JitFile::End => {
                self.readers.remove(&piece.pid);
                runtime.has_kept_map = true;
            }
        }
        if before != (runtime.fault, runtime.has_kept_map) {
            explain(runtime, piece.pid, objects);
        }
    }
}

/// Gives a runtime what stands for the addresses that it cannot name.
fn explain(runtime: &mut Runtime, pid: i32, objects: &mut Objects) {
    let mut nameless = |why, tries_map| Segment::of(objects.for_nameless_code(pid, why, tries_map));
    runtime.ambiguous.get_or_insert_with(|| {
        [Missing::UntimedJitDump, Missing::AmbiguousPerfMap].map(|why| nameless(why, false))
    });
    let why = runtime.fault.or(runtime.has_kept_map.then_some(Missing::NoPerfMap));
    runtime.undescribed = why.map(|why| nameless(why, !runtime.has_kept_map));
}

fn add_dumped(
    runtime: &mut Runtime,
    pid: i32,
    events: Vec<JitEvent>,
    clock: Option<ClockMap>,
    written: Range<u64>,
    objects: &mut Objects,
) {
    let (home, mut placements) = (objects.home(pid), Vec::with_capacity(events.len()));
    for JitEvent { time, address, moved_from, function, .. } in events {
        let time = clock.map(|clock| clock.time_of(time));
        let time = time.filter(|time| time.saturating_sub(CLOCK_SLACK) <= written.end);
        let announced = time.map_or(written.clone(), |time| time..time);
        if let Some(old) = moved_from.filter(|_| time.is_some()) {
            let addresses = old..old.saturating_add(function.size);
            placements.push(Placement {
                addresses,
                announced: announced.clone(),
                may_be_older: false,
                code: None,
            });
        }
        placements.push(placement(address, function, announced, &home, objects));
    }
    runtime.dumped.extend(placements);
}

fn placement(
    address: u64,
    function: Arc<GeneratedFunction>,
    announced: Range<u64>,
    home: &Arc<Home>,
    objects: &mut Objects,
) -> Placement<Content> {
    let addresses = address..address.saturating_add(function.size);
    let placed = Placed { id: objects.next_id(), function, home: home.clone(), segment: OnceLock::new() };
    Placement { addresses, announced, may_be_older: false, code: Some(placed) }
}
