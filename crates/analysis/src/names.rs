//! Functions and source lines for a profile's frames, each looked up once.

use std::sync::Arc;

use ferf_abi::{CpuMode, printable};
use ferf_binaries::{SourceFrame, Symbol};
use rayon::prelude::*;

use crate::intern::{Interner, Slices};
use crate::{Filter, Frame, FrameId, Profile, Unnamed, Weight};

/// Frames named in one piece of work: enough to outweigh its cost, few enough to share a large binary.
const FRAMES_PER_JOB: usize = 256;

/// How much debug information to read. With neither, none is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Naming {
    /// Whether inlined functions become frames of their own.
    pub inlines: bool,
    /// Whether frames get source lines.
    pub lines: bool,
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

/// A place in the source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Line {
    /// A printable path, and a line in that file.
    Known(Arc<str>, u32),
    /// There is no line for this offset in the function, or for this link address if there is no function.
    Unknown(u64),
}

impl Line {
    /// The line that the debug information gives, if any.
    pub fn of(source: &SourceFrame) -> Option<Self> {
        Some(Self::Known(printable_arc(source.file.as_ref()?), source.line?))
    }
}

/// A function at a line: one level of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub function: u32,
    pub line: Option<Line>,
}

/// What a job finds out about one frame.
struct Found {
    function: Function,
    is_wanted: bool,
    /// The inlined functions and their lines, innermost first.
    inlined: Vec<(Arc<str>, Option<Line>)>,
    line: Option<Line>,
    /// The line of the innermost function.
    own_line: Option<Line>,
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
    /// The locations that each frame stands for on a stack, innermost first, in the order of `rank`.
    levels: Slices<u32>,
    /// The location of each frame as a sampled instruction: as in perf, its real function at its innermost line.
    own: Vec<u32>,
    rank: Vec<u32>,
}

impl Names {
    /// Names every frame of the profile, in parallel.
    pub fn new(profile: &Profile, naming: Naming, filter: &Filter) -> Self {
        let frames = &profile.frames;
        let mut order: Vec<(u32, u64, u8, FrameId)> = (0..)
            .zip(frames)
            .map(|(id, frame)| {
                let object = frame.object.as_ref().map_or(u32::MAX, |object| object.id);
                (object, frame.offset, (frame.mode as u8) << 1 | u8::from(frame.is_return), id)
            })
            .collect();
        let found: Vec<Vec<Found>> = profile.pool.install(|| {
            order.par_sort_unstable();
            // Loading a binary's tables holds up all who need them, so binaries first load side by side.
            let objects: Vec<_> = order.chunk_by(|a, b| a.0 == b.0).collect();
            objects.par_iter().with_max_len(1).for_each(|same| {
                drop(look_up(
                    same[same.len() - 1..].iter().map(|key| &frames[key.3 as usize]),
                    naming,
                    filter,
                ))
            });
            let jobs = order.par_chunks(FRAMES_PER_JOB).with_max_len(1);
            jobs.map(|job| look_up(job.iter().map(|key| &frames[key.3 as usize]), naming, filter)).collect()
        });
        let mut names = Self { rank: vec![0; frames.len()], ..Self::default() };
        for (rank, (found, key)) in (0..).zip(found.into_iter().flatten().zip(order)) {
            names.rank[key.3 as usize] = rank;
            names.add(found, frames[key.3 as usize].address, filter);
        }
        names
    }

    fn add(&mut self, found: Found, address: Option<u64>, filter: &Filter) {
        let mut number = |function: Function| {
            let is_wanted = match function.name.as_deref() {
                Ok(name) if function.is_inlined && !filter.symbols.is_empty() => {
                    filter.wants_code([&*function.dso; 2], Some(name))
                }
                _ => found.is_wanted,
            };
            let id = self.functions.intern(function);
            match self.addresses.get_mut(id as usize) {
                Some(known) => *known = known.filter(|_| *known == address),
                None => (self.addresses.push(address), self.wanted.push(is_wanted)).0,
            }
            id
        };
        let inlined = found.inlined.into_iter().map(|(name, line)| {
            (Function { name: Ok(name), is_inlined: true, ..found.function.clone() }, line)
        });
        let mut function = 0;
        let levels = inlined.chain([(found.function.clone(), found.line)]).map(|(level, line)| {
            function = number(level);
            self.locations.intern(Location { function, line })
        });
        self.levels.push(levels);
        self.own.push(self.locations.intern(Location { function, line: found.own_line }));
    }

    /// A function by its number.
    #[inline]
    pub fn function(&self, id: u32) -> &Function {
        &self.functions[id as usize]
    }

    /// Where an unnamed address was in memory, if that is the same in every process.
    pub fn address(&self, function: u32) -> Option<u64> {
        self.addresses[function as usize]
    }

    #[inline]
    pub(crate) fn levels(&self, frame: FrameId) -> &[u32] {
        &self.levels[self.rank[frame as usize]]
    }

    #[inline]
    pub(crate) fn own_location(&self, frame: FrameId) -> u32 {
        self.own[self.rank[frame as usize] as usize]
    }

    #[inline]
    pub(crate) fn is_wanted(&self, location: u32) -> bool {
        self.wanted[self.locations[location as usize].function as usize]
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
fn look_up<'a>(frames: impl Iterator<Item = &'a Frame>, naming: Naming, filter: &Filter) -> Vec<Found> {
    let mut last: Option<((Option<u32>, Option<Symbol>, CpuMode), Function, bool)> = None;
    frames
        .map(|frame| {
            let symbol = frame.symbol();
            let identity =
                (frame.object.as_ref().map(|object| object.id), symbol.as_ref().ok().copied(), frame.mode);
            let (_, function, is_wanted) = match last.take().filter(|(known, ..)| *known == identity) {
                Some(same) => last.insert(same),
                None => last.insert(describe(frame, &symbol, filter, identity)),
            };
            let function = match &symbol {
                Ok(_) => function.clone(),
                Err(reason) => {
                    Function { name: Err(reason.clone()), offset: frame.offset, ..function.clone() }
                }
            };
            let mut found =
                Found { function, is_wanted: *is_wanted, inlined: Vec::new(), line: None, own_line: None };
            if naming.lines {
                add_lines(&mut found, frame, symbol.ok(), naming);
            } else if naming.inlines && symbol.is_ok() {
                found.inlined = frame.inlines().iter().map(|name| (printable_arc(name), None)).collect();
            }
            found
        })
        .collect()
}

fn describe<I>(
    frame: &Frame,
    symbol: &Result<Symbol, Unnamed>,
    filter: &Filter,
    identity: I,
) -> (I, Function, bool) {
    let [path, dso] = frame.dso_names(symbol.as_ref().ok().copied());
    let name = symbol.clone().map(|symbol| frame.symbol_name(symbol));
    let is_wanted = filter.wants_code([&path, &dso], name.as_deref().ok());
    let offset = symbol.as_ref().map_or(frame.offset, |symbol| symbol.start);
    (identity, Function { dso: dso.into(), name, offset, is_inlined: false, mode: frame.mode }, is_wanted)
}

fn add_lines(found: &mut Found, frame: &Frame, symbol: Option<Symbol>, naming: Naming) {
    let unknown = || {
        Line::Unknown(
            symbol.map_or_else(|| frame.link_address(), |symbol| frame.offset.wrapping_sub(symbol.start)),
        )
    };
    let line_of = |source: Option<&SourceFrame>| Some(source.and_then(Line::of).unwrap_or_else(unknown));
    let source = frame.source();
    found.own_line = line_of(source.first());
    found.line = found.own_line.clone();
    if let Some((outermost, inlined)) = source.split_last().filter(|_| naming.inlines && symbol.is_some()) {
        found.line = line_of(Some(outermost));
        found.inlined = inlined.iter().map(|level| (inlined_name(level), line_of(Some(level)))).collect();
    }
}

/// The printable name of an inlined function.
pub fn inlined_name(level: &SourceFrame) -> Arc<str> {
    level.function.as_ref().map_or_else(|| "??".into(), printable_arc)
}

fn printable_arc(text: &Arc<str>) -> Arc<str> {
    match printable(text.as_bytes()) {
        std::borrow::Cow::Borrowed(_) => text.clone(),
        std::borrow::Cow::Owned(escaped) => escaped.into(),
    }
}
