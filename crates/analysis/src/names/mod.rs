//! Functions and source lines for a profile's frames, each looked up once.

mod lookup;

use std::ops::Range;
use std::sync::Arc;

use ferf_abi::CpuMode;
use foldhash::HashMap;
use rayon::prelude::*;

use self::lookup::{Found, Inside, Run, look_up};
use crate::frame_table::Frames;
use crate::intern::{Interner, ranks};
use crate::{Filter, FrameId, Line, Profile, Unnamed, Weight};

/// Frames named in one piece of work: enough to outweigh its cost, few enough to share a large binary.
const FRAMES_PER_JOB: FrameId = 256;
/// Jobs whose results are held at once.
const JOBS_PER_WAVE: usize = 256;

/// How finely to name frames. Without inlines and lines, no debug information is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Naming {
    /// Whether inlined functions become frames of their own.
    pub inlines: bool,
    /// Whether frames get source lines.
    pub lines: bool,
    /// Whether frames keep their offsets in their functions.
    pub offsets: bool,
    /// Whether binaries go by their paths, and not their file names.
    pub paths: bool,
}

/// A function, or an address that is in none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function<'a> {
    /// The file name of its binary.
    pub dso: &'a str,
    /// Its printable name, or why there is none.
    pub name: Result<&'a str, Unnamed>,
    /// The offset of its symbol, of the symbol that it was inlined into, or else of the address.
    pub offset: u64,
    /// Where an unnamed address was in memory, if that is the same in every process.
    pub address: Option<u64>,
    /// Whether it was inlined.
    pub is_inlined: bool,
    /// The privilege level at which it ran.
    pub mode: CpuMode,
}

/// A [`Function`], with numbers for its texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FunctionKey {
    pub offset: u64,
    pub dso: u32,
    pub name: Result<u32, Unnamed>,
    pub is_inlined: bool,
    mode: CpuMode,
}

struct FunctionEntry {
    key: FunctionKey,
    /// Zero if it varies. Otherwise, an address of zero has that offset too.
    address: u64,
    is_wanted: bool,
}

/// One level of a stack, as finely as the [`Naming`] tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub function: u32,
    pub line: Option<u32>,
    pub offset: u32,
}

#[derive(Clone, Debug)]
struct FrameLocations {
    /// As a sampled instruction: as in perf, its real function at its innermost line.
    own: u32,
    /// On a stack: some of `Names::inlined`, and then the function that holds those.
    inlined: Range<u32>,
    outermost: u32,
}

/// The names of a [`Profile`]'s frames.
#[derive(Default)]
pub struct Names {
    pub(crate) dsos: Interner<Arc<str>>,
    texts: Interner<Arc<str>>,
    pub(crate) lines: Interner<Line>,
    /// In order of binary and offset.
    functions: Vec<FunctionEntry>,
    named: HashMap<FunctionKey, u32>,
    /// `None` if locations are no finer than functions, and so have their numbers.
    locations: Option<Interner<Location>>,
    frames: Vec<FrameLocations>,
    inlined: Vec<u32>,
}

impl Names {
    /// Names every frame of the profile, in parallel.
    pub fn new(profile: &Profile, naming: Naming, filter: &Filter) -> Self {
        let (frames, count) = (&profile.frames, profile.frames.len() as FrameId);
        let mut names =
            Self { locations: (naming.lines || naming.offsets).then(Interner::default), ..Self::default() };
        names.frames.reserve(frames.len());
        let starts: Vec<FrameId> = (0..count).step_by(FRAMES_PER_JOB as usize).collect();
        let job =
            |&start: &FrameId| look_up(frames, start..count.min(start + FRAMES_PER_JOB), naming, filter);
        profile.pool.install(|| {
            // Loading a binary's tables holds up all who need them, so binaries first load side by side.
            let last_frames = frames.last_of_each_object();
            last_frames
                .par_iter()
                .with_max_len(1)
                .for_each(|&id| drop(look_up(frames, id..id + 1, naming, filter)));
            // Each wave is numbered while the next is looked up.
            let mut found: Vec<Found<'_>> = Vec::new();
            for wave in starts.chunks(JOBS_PER_WAVE).chain([&[][..]]) {
                let number = || {
                    std::mem::take(&mut found)
                        .into_iter()
                        .for_each(|found| names.add(found, frames, naming, filter))
                };
                found = rayon::join(number, || wave.par_iter().with_max_len(1).map(job).collect()).1;
            }
        });
        names
    }

    fn add(&mut self, found: Found<'_>, frames: &Frames, naming: Naming, filter: &Filter) {
        let mut insides = found.insides.into_iter().peekable();
        for Run { frames: ids, dso, name, offset, is_wanted } in found.runs {
            let last_dso = self
                .functions
                .last()
                .map(|last| last.key.dso)
                .filter(|&last| *self.dsos[last as usize] == *dso);
            let (dso, first) =
                (last_dso.unwrap_or_else(|| self.dsos.intern(dso.into())), frames.get(ids.start));
            let key = FunctionKey {
                offset,
                dso,
                name: name.map(|name| self.texts.intern(name)),
                is_inlined: false,
                mode: first.mode,
            };
            let function = self.number(key, is_wanted, first.address);
            for id in ids {
                let frame = frames.get(id);
                if key.name.is_err() && frame.address != Some(self.functions[function as usize].address) {
                    self.functions[function as usize].address = 0;
                }
                let inside =
                    insides.next_if(|(next, _)| *next == id).map(|(_, inside)| inside).unwrap_or_default();
                let offset = if naming.offsets { frame.offset.wrapping_sub(offset) as u32 } else { 0 };
                self.add_frame(function, offset, inside, filter);
            }
        }
    }

    /// As in perf, binaries of one name share a function that has the same name and offset in both.
    fn number(&mut self, key: FunctionKey, is_wanted: bool, address: Option<u64>) -> u32 {
        let next = self.functions.len() as u32;
        let id = match key.name {
            Ok(_) => *self.named.entry(key).or_insert(next),
            Err(_) => next - u32::from(self.functions.last().is_some_and(|last| last.key == key)),
        };
        if id == next {
            self.functions.push(FunctionEntry {
                key,
                address: address.filter(|_| key.name.is_err()).unwrap_or(0),
                is_wanted,
            });
        }
        id
    }

    fn add_frame(&mut self, function: u32, offset: u32, inside: Inside, filter: &Filter) {
        let (FunctionEntry { key: outer, is_wanted, .. }, start) =
            (&self.functions[function as usize], self.inlined.len() as u32);
        let (outer, is_outer_wanted, mut own_line) = (*outer, *is_wanted, None);
        for (name, line) in inside.inlined {
            let is_wanted = match &filter.symbols[..] {
                [] => is_outer_wanted,
                _ => filter.wants_code([&*self.dsos[outer.dso as usize]; 2], Some(&name)),
            };
            // A function that is inlined into itself stays one function.
            let name = Ok(self.texts.intern(name));
            let function =
                self.number(FunctionKey { name, is_inlined: name != outer.name, ..outer }, is_wanted, None);
            let line = line.map(|line| self.lines.intern(line));
            own_line = own_line.or(line);
            let location = self.locate(Location { function, line, offset });
            self.inlined.push(location);
        }
        let line = inside.line.map(|line| self.lines.intern(line));
        let [outermost, own] =
            [line, own_line.or(line)].map(|line| self.locate(Location { function, line, offset }));
        self.frames.push(FrameLocations { own, inlined: start..self.inlined.len() as u32, outermost });
    }

    fn locate(&mut self, location: Location) -> u32 {
        self.locations.as_mut().map_or(location.function, |locations| locations.intern(location))
    }

    #[inline]
    pub(crate) fn function(&self, id: u32) -> Function<'_> {
        let FunctionEntry { key, address, .. } = &self.functions[id as usize];
        Function {
            dso: &self.dsos[key.dso as usize],
            name: key.name.map(|name| &*self.texts[name as usize]),
            offset: key.offset,
            address: Some(*address).filter(|&address| address != 0),
            is_inlined: key.is_inlined,
            mode: key.mode,
        }
    }

    #[inline]
    pub(crate) fn function_key(&self, id: u32) -> &FunctionKey {
        &self.functions[id as usize].key
    }

    /// The place of each name, by its number, in alphabetical order.
    pub(crate) fn name_ranks(&self) -> Vec<u32> {
        ranks(&self.texts)
    }

    /// Whether each function has just one location, with the same number.
    pub(crate) fn are_coarse(&self) -> bool {
        self.locations.is_none()
    }

    pub(crate) fn location_count(&self) -> u32 {
        self.locations.as_ref().map_or(self.functions.len(), |locations| locations.len()) as u32
    }

    #[inline]
    pub(crate) fn location(&self, id: u32) -> Location {
        self.locations
            .as_ref()
            .map_or(Location { function: id, line: None, offset: 0 }, |locations| locations[id as usize])
    }

    /// The locations that a frame stands for on a stack, innermost first.
    #[inline]
    pub(crate) fn levels(&self, frame: FrameId) -> impl DoubleEndedIterator<Item = u32> {
        let FrameLocations { inlined, outermost, .. } = &self.frames[frame as usize];
        self.inlined[inlined.start as usize..inlined.end as usize].iter().copied().chain([*outermost])
    }

    #[inline]
    pub(crate) fn own_location(&self, frame: FrameId) -> u32 {
        self.frames[frame as usize].own
    }

    #[inline]
    pub(crate) fn is_wanted(&self, location: u32) -> bool {
        self.functions[self.location(location).function as usize].is_wanted
    }

    /// For each event, the samples that pass the whole filter.
    pub fn wanted_totals(&self, profile: &Profile) -> Vec<Weight> {
        let mut totals = vec![Weight::default(); profile.totals.len()];
        for (key, weight) in
            profile.entries.iter().filter(|(key, _)| self.is_wanted(self.own_location(key.instruction)))
        {
            totals[profile.event_of(key)] += *weight;
        }
        totals
    }

    /// The samples whose instruction has no name, by reason and binary, the most first.
    pub fn unnamed(&self, profile: &Profile) -> Vec<(Unnamed, &str, Weight)> {
        let mut causes = HashMap::<_, Weight>::default();
        for (key, weight) in &profile.entries {
            let function = self.function_key(self.location(self.own_location(key.instruction)).function);
            if let Err(reason) = function.name {
                *causes.entry((reason, function.dso)).or_default() += *weight;
            }
        }
        let mut causes: Vec<_> = causes
            .into_iter()
            .map(|((reason, dso), weight)| (reason, &*self.dsos[dso as usize], weight))
            .collect();
        causes.sort_by_key(|&(reason, dso, weight)| (u64::MAX - weight.samples, dso, reason.reason()));
        causes
    }
}
