//! Functions and source lines for a profile's frames, each looked up once.

use std::sync::Arc;

use ferf_abi::CpuMode;
use ferf_binaries::Symbol;
use rayon::prelude::*;

use crate::intern::{Interner, Slices};
use crate::{Filter, Frame, FrameId, Line, Profile, Unnamed, Weight};

/// Frames named in one piece of work: enough to outweigh its cost, few enough to share a large binary.
const FRAMES_PER_JOB: usize = 256;

/// How finely to name frames. Without inlines and lines, no debug information is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Naming {
    /// Whether inlined functions become frames of their own.
    pub inlines: bool,
    /// Whether frames get source lines.
    pub lines: bool,
    /// Whether frames keep their offsets in their functions.
    pub offsets: bool,
}

/// A function, or an address that is in none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// The file name of its binary.
    pub dso: Arc<str>,
    /// Its printable name, or why there is none.
    pub name: Result<Arc<str>, Unnamed>,
    /// The offset of its symbol, of the symbol that it was inlined into, or else of the address.
    pub offset: u64,
    /// Whether it was inlined.
    pub is_inlined: bool,
    /// The privilege level at which it ran.
    pub mode: CpuMode,
}

/// One level of a stack, as finely as the [`Naming`] tells them apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub function: u32,
    pub line: Option<Line>,
    pub offset: u64,
}

/// What a job finds out about some neighbouring frames in one function.
struct FoundFunction {
    function: Function,
    is_wanted: bool,
    frames: Vec<FoundFrame>,
}

#[derive(Default)]
struct FoundFrame {
    /// The inlined functions and their lines, innermost first.
    inlined: Vec<(Arc<str>, Option<Line>)>,
    line: Option<Line>,
    /// The line of the innermost function.
    own_line: Option<Line>,
    offset: u64,
}

/// The names of a [`Profile`]'s frames.
#[derive(Default)]
pub struct Names {
    functions: Interner<Function>,
    /// For each function, the address that it ran at if that is known and the same everywhere.
    addresses: Vec<Option<u64>>,
    /// For each function, whether the filter wants its code.
    wanted: Vec<bool>,
    pub(crate) locations: Interner<Location>,
    /// The locations that frames stand for on a stack, innermost first.
    levels: Slices<u32>,
    /// For each frame, its index in `levels`, and its location as a sampled instruction: as in perf,
    /// its real function at its innermost line.
    frames: Vec<(u32, u32)>,
}

impl Names {
    /// Names every frame of the profile, in parallel.
    pub fn new(profile: &Profile, naming: Naming, filter: &Filter) -> Self {
        let frames = &profile.frames;
        let place = |(id, frame): (FrameId, &Frame)| {
            (
                frame.object.as_ref().map_or(u32::MAX, |object| object.id),
                frame.offset,
                frame.mode,
                frame.is_return,
                id,
            )
        };
        let mut order: Vec<_> = (0..).zip(frames).map(place).collect();
        let found: Vec<Vec<FoundFunction>> = profile.pool.install(|| {
            order.par_sort_unstable();
            let name_all = |job: &[(_, _, _, _, FrameId)]| {
                look_up(job.iter().map(|key| &frames[key.4 as usize]), naming, filter)
            };
            // Loading a binary's tables holds up all who need them, so binaries first load side by side.
            let objects: Vec<_> = order.chunk_by(|a, b| a.0 == b.0).collect();
            objects.par_iter().with_max_len(1).for_each(|same| drop(name_all(&same[same.len() - 1..])));
            order.par_chunks(FRAMES_PER_JOB).with_max_len(1).map(name_all).collect()
        });
        let mut names = Self { frames: vec![(0, 0); frames.len()], ..Self::default() };
        let mut ids = order.iter().map(|key| key.4 as usize);
        for found in found.into_iter().flatten() {
            let function = names.number(found.function.clone(), found.is_wanted);
            for (frame, id) in found.frames.into_iter().zip(&mut ids) {
                names.frames[id] = names.add_frame(function, frame, filter);
                match names.addresses.get_mut(function as usize) {
                    Some(address) => *address = address.filter(|_| *address == frames[id].address),
                    None => names.addresses.resize(function as usize + 1, frames[id].address),
                }
            }
        }
        names
    }

    fn number(&mut self, function: Function, is_wanted: bool) -> u32 {
        let id = self.functions.intern(function);
        self.wanted.resize(self.functions.len(), is_wanted);
        id
    }

    fn add_frame(&mut self, function: u32, found: FoundFrame, filter: &Filter) -> (u32, u32) {
        let FoundFrame { inlined, line, own_line, offset } = found;
        let mut levels = Vec::new();
        for (name, line) in inlined {
            let outer = self.function(function);
            if outer.name.as_ref() == Ok(&name) {
                levels.push(self.locations.intern(Location { function, line, offset }));
                continue;
            }
            let is_wanted = match &filter.symbols[..] {
                [] => self.wanted[function as usize],
                _ => filter.wants_code([&*outer.dso; 2], Some(&name)),
            };
            let function = self.number(
                Function { name: Ok(name), is_inlined: true, dso: outer.dso.clone(), ..*outer },
                is_wanted,
            );
            levels.push(self.locations.intern(Location { function, line, offset }));
        }
        let own =
            (own_line != line).then(|| self.locations.intern(Location { function, line: own_line, offset }));
        let outermost = self.locations.intern(Location { function, line, offset });
        (self.levels.push(levels.into_iter().chain([outermost])), own.unwrap_or(outermost))
    }

    /// A function by its number.
    #[inline]
    pub fn function(&self, id: u32) -> &Function {
        &self.functions[id as usize]
    }

    /// Where an unnamed address was in memory, if that is the same in every process.
    pub fn address(&self, function: u32) -> Option<u64> {
        self.addresses.get(function as usize).copied().flatten()
    }

    #[inline]
    pub(crate) fn levels(&self, frame: FrameId) -> &[u32] {
        &self.levels[self.frames[frame as usize].0]
    }

    #[inline]
    pub(crate) fn own_location(&self, frame: FrameId) -> u32 {
        self.frames[frame as usize].1
    }

    #[inline]
    pub(crate) fn is_wanted(&self, location: u32) -> bool {
        self.wanted[self.locations[location as usize].function as usize]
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
    pub fn unnamed(&self, profile: &Profile) -> Vec<(Unnamed, Arc<str>, Weight)> {
        let mut causes = foldhash::HashMap::<_, Weight>::default();
        for (key, weight) in &profile.entries {
            let function =
                self.function(self.locations[self.own_location(key.instruction) as usize].function);
            if let Err(reason) = &function.name {
                *causes.entry((reason, &function.dso)).or_default() += *weight;
            }
        }
        let mut causes: Vec<_> =
            causes.into_iter().map(|((reason, dso), weight)| (reason.clone(), dso.clone(), weight)).collect();
        causes.sort_by_key(|(reason, dso, weight)| (u64::MAX - weight.samples, dso.clone(), reason.reason()));
        causes
    }
}

/// Names frames that are in order, so that neighbours share a function and its name is demangled once.
fn look_up<'a>(
    frames: impl Iterator<Item = &'a Frame>,
    naming: Naming,
    filter: &Filter,
) -> Vec<FoundFunction> {
    let (mut found, mut last) = (Vec::<FoundFunction>::new(), None);
    for frame in frames {
        let symbol = frame.symbol();
        let details = look_inside(frame, symbol.as_ref().ok(), naming);
        let identity = symbol
            .as_ref()
            .ok()
            .map(|&symbol| (frame.object.as_ref().map(|object| object.id), symbol, frame.mode));
        let is_same = std::mem::replace(&mut last, identity) == identity && identity.is_some();
        if let Some(same) = found.last_mut().filter(|_| is_same) {
            same.frames.push(details);
            continue;
        }
        let [path, dso] = frame.dso_names(symbol.as_ref().ok().copied());
        let offset = symbol.as_ref().map_or(frame.offset, |symbol| symbol.start);
        let name = symbol.map(|symbol| frame.symbol_name(symbol));
        let is_wanted = filter.wants_code([&path, &dso], name.as_deref().ok());
        let dso = found
            .last()
            .map(|last| &last.function.dso)
            .filter(|last| ***last == *dso)
            .cloned()
            .unwrap_or_else(|| dso.into());
        let function = Function { dso, name, offset, is_inlined: false, mode: frame.mode };
        found.push(FoundFunction { function, is_wanted, frames: vec![details] });
    }
    found
}

fn look_inside(frame: &Frame, symbol: Option<&Symbol>, naming: Naming) -> FoundFrame {
    let offset = symbol.map(|symbol| frame.offset.wrapping_sub(symbol.start));
    let has_inlines = naming.inlines && symbol.is_some();
    let mut found =
        FoundFrame { offset: offset.filter(|_| naming.offsets).unwrap_or(0), ..FoundFrame::default() };
    if naming.lines {
        let unknown = Line::Unknown(offset.unwrap_or_else(|| frame.link_address()));
        let mut levels = frame.source();
        levels.truncate(if has_inlines { usize::MAX } else { 1 });
        levels.iter_mut().for_each(|(_, line)| *line = line.take().or_else(|| Some(unknown.clone())));
        found.own_line = levels.first().map_or_else(|| Some(unknown.clone()), |(_, line)| line.clone());
        found.line = levels.pop().map_or(Some(unknown), |(_, line)| line);
        found.inlined = levels;
    } else if has_inlines {
        found.inlined = frame.inlines().into_iter().map(|name| (name, None)).collect();
    }
    found
}
