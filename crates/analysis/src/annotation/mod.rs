//! Functions instruction by instruction: the samples on each, where it branches to, and its source.
//!
//! An [`Annotator`] lists a profile's [`HotFunction`]s and makes an [`Annotation`] of each. Native, BPF and
//! JIT code all come through [`Object::code`]. How an annotation looks belongs to the views.

mod callees;
mod listing;
mod source;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use ferf_binaries::{Binary, GeneratedFunction, Machine, Missing, Origin, SourceFiles, Symbol};
use ferf_disasm::{OutsideError, Syntax};
use foldhash::HashMap;
use rayon::prelude::*;

pub(crate) use self::callees::Callees;
pub use self::listing::{Instruction, Label, Target, instruction_at};
pub use self::source::{Place, SourceGaps, source_text};
use crate::{Filter, FrameId, Object, Profile, Unnamed, Weight};

/// The largest function that is annotated, in bytes.
pub const SIZE_LIMIT: u64 = 16 << 20;
/// Functions whose results each worker may hold at once.
const WAVE_PER_WORKER: usize = 32;

/// How to annotate.
#[derive(Clone, Debug, Default)]
pub struct AnnotationSpec {
    /// How x86 instructions are written.
    pub syntax: Syntax,
    /// An objdump to word the instructions, in place of the built-in disassemblers.
    pub objdump: Option<PathBuf>,
    /// Whether instructions get their places in the source.
    pub lines: bool,
    /// Whether those places get their text.
    pub source_text: bool,
}

/// Why a function cannot be annotated.
#[derive(Debug, thiserror::Error)]
pub enum NoListing {
    /// Its bytes cannot be had.
    #[error("{}; {}", .0.reason(), .0.remedy())]
    NoCode(Unnamed),
    /// Its machine is not one that the built-in disassemblers know.
    #[error("ferf has no disassembler for ELF machine {0}; name one with --objdump")]
    UnknownMachine(u16),
    /// Its symbol is larger than [`SIZE_LIMIT`].
    #[error("the symbol is larger than {} MiB; look at its samples with `ferf report --sort symoff`", SIZE_LIMIT >> 20)]
    TooLarge,
    /// The outside disassembler failed.
    #[error(transparent)]
    Outside(#[from] OutsideError),
}

impl From<Missing> for NoListing {
    fn from(missing: Missing) -> Self {
        Self::NoCode(Unnamed::Binary(missing))
    }
}

/// Some samples of one event at one offset of an object.
#[derive(Clone, Copy, Debug)]
struct Hit {
    offset: u64,
    event: usize,
    weight: Weight,
}

/// A function that has samples.
#[derive(Debug)]
pub struct HotFunction<'a> {
    /// What holds it.
    pub object: &'a Arc<Object>,
    /// Its printable name.
    pub name: Arc<str>,
    /// The path of its binary.
    pub dso: Arc<str>,
    /// The short name of its binary.
    pub short_dso: Arc<str>,
    /// Its samples, for each of the recording's events.
    pub weights: Vec<Weight>,
    symbol: Symbol,
    /// By offset.
    hits: Vec<Hit>,
}

impl HotFunction<'_> {
    /// Its code and lines, if it is a BPF function or one from a jitdump.
    pub fn generated(&self) -> Option<&GeneratedFunction> {
        generated(self.object)
    }

    fn offsets(&self) -> Range<u64> {
        self.symbol.start..self.symbol.end
    }
}

fn generated(object: &Object) -> Option<&GeneratedFunction> {
    if let Origin::Generated(function) = object.binary()?.origin() { Some(function) } else { None }
}

/// One function, instruction by instruction.
#[derive(Debug)]
pub struct Annotation {
    /// What the code is for.
    pub machine: Machine,
    /// The address of the first byte, as a disassembler of the file would show it.
    pub address: u64,
    /// The code.
    pub bytes: Vec<u8>,
    /// The instructions, which cover the bytes in order.
    pub instructions: Vec<Instruction>,
    /// What could not be shown of the source.
    pub gaps: SourceGaps,
    /// Whether the kernel compiled the code from a BPF program.
    pub is_bpf: bool,
    /// Whether the code is from a module's file, in which addresses have yet to be filled in.
    pub is_unlinked: bool,
    /// Samples that are not at the start of their instruction, as when code was patched after it was loaded.
    pub misaligned_samples: u64,
}

/// Annotates the functions of a profile.
pub struct Annotator<'a> {
    profile: &'a Profile,
    spec: &'a AnnotationSpec,
    sources: &'a SourceFiles,
}

impl<'a> Annotator<'a> {
    /// The profile should have been folded with [`crate::Detail::callees`].
    pub fn new(profile: &'a Profile, spec: &'a AnnotationSpec, sources: &'a SourceFiles) -> Self {
        Self { profile, spec, sources }
    }

    /// The functions that have samples and pass the filter, by binary and offset.
    pub fn functions(&self, filter: &Filter) -> Vec<HotFunction<'a>> {
        let profile = self.profile;
        let entries = profile.entries.iter();
        let mut hits: Vec<_> =
            entries.map(|(key, weight)| (key.instruction, profile.event_of(key), *weight)).collect();
        let object_of =
            |&(frame, ..): &(FrameId, _, _)| profile.frames.get(frame).object.map(|object| object.id);
        let found: Vec<_> = profile.pool.install(|| {
            hits.par_sort_unstable_by_key(|&(frame, event, _)| (frame, event));
            let by_object: Vec<_> = hits.chunk_by(|a, b| object_of(a) == object_of(b)).collect();
            by_object
                .into_par_iter()
                .with_max_len(1)
                .flat_map_iter(|hits| self.gather(hits, filter))
                .collect()
        });
        let mut functions = merge_twins(found);
        functions.sort_by(|a, b| (&a.dso, a.symbol.start, &a.name).cmp(&(&b.dso, b.symbol.start, &b.name)));
        functions
    }

    /// The functions of one object. One may stand several times, if others are nested in it.
    fn gather(&self, hits: &[(FrameId, usize, Weight)], filter: &Filter) -> Vec<HotFunction<'a>> {
        let frames = &self.profile.frames;
        let first = frames.get(hits[0].0);
        let [path, short] = first.dso_names(None);
        // The kernel's symbols may turn out to be a module's.
        let is_ruled_out = |object: &&Arc<Object>| object.is_file() && !filter.wants_dso([&path, &short]);
        let Some(object) = first.object.filter(|object| !is_ruled_out(object)) else { return Vec::new() };
        let mut functions: Vec<HotFunction<'a>> = Vec::new();
        for &(frame, event, weight) in hits {
            let offset = frames.get(frame).offset;
            let Ok(symbol) = object.symbol(offset) else { continue };
            if functions.last().is_none_or(|last| last.symbol != symbol) {
                let [dso, short_dso] = object.names(Some(symbol)).map(Arc::from);
                let (name, weights) =
                    (object.symbol_name(symbol), vec![Weight::default(); self.profile.totals.len()]);
                functions.push(HotFunction {
                    object,
                    name,
                    dso,
                    short_dso,
                    weights,
                    symbol,
                    hits: Vec::new(),
                });
            }
            if let Some(function) = functions.last_mut() {
                function.weights[event] += weight;
                function.hits.push(Hit { offset, event, weight });
            }
        }
        functions
            .retain(|function| filter.wants_code([&function.dso, &function.short_dso], Some(&function.name)));
        functions
    }

    /// Decodes a function, and puts its samples and its source beside its instructions.
    pub fn annotate(&self, function: &HotFunction<'_>) -> Result<Annotation, NoListing> {
        let offsets = function.offsets();
        if offsets.end.saturating_sub(offsets.start) > SIZE_LIMIT {
            return Err(NoListing::TooLarge);
        }
        let code = function.object.code(offsets.clone()).map_err(NoListing::NoCode)?;
        let index_of = |hit: &Hit| hit.offset.wrapping_sub(offsets.start) as usize;
        let sampled: Vec<usize> = function.hits.iter().map(index_of).collect();
        if sampled.last().is_some_and(|&last| last >= code.bytes.len()) {
            return Err(Missing::NoCode.into());
        }
        let binary = function.object.binary().filter(|_| self.spec.lines);
        let list = || {
            let mut instructions = listing::decode(&code, &sampled, self.spec)?;
            listing::link(&mut instructions, &code, function, &self.profile.callees);
            binary.inspect(|binary| binary.expand_lines());
            Ok::<_, NoListing>(instructions)
        };
        // Opening the debug information takes longer than all the rest, so it starts first.
        let mut instructions =
            self.profile.pool.join(|| binary.map(|binary| binary.source(offsets.start)), list).1?;
        let mut misaligned_samples = 0;
        for (hit, &index) in function.hits.iter().zip(&sampled) {
            let at = instructions.partition_point(|instruction| instruction.bytes.end <= index);
            let instruction = instructions.get_mut(at).ok_or(Missing::NoCode)?;
            instruction.weights.resize(function.weights.len(), Weight::default());
            instruction.weights[hit.event] += hit.weight;
            misaligned_samples += if instruction.bytes.start == index { 0 } else { hit.weight.samples };
        }
        let gaps = match binary {
            Some(binary) => {
                let files = self.spec.source_text.then_some(self.sources);
                self.profile.pool.install(|| source::place(&mut instructions, binary, offsets.start, files))
            }
            None => SourceGaps::default(),
        };
        let (machine, address, is_unlinked) = (code.machine, code.address, !code.unlinked.is_empty());
        let bytes = code.bytes.into_owned();
        let is_bpf = function.name.as_bytes().starts_with(crate::bpf::NAME_PREFIX);
        Ok(Annotation {
            machine,
            address,
            bytes,
            instructions,
            gaps,
            is_bpf,
            is_unlinked,
            misaligned_samples,
        })
    }

    /// Annotates functions and maps them in parallel, and hands the results to `take` in order. Few are held
    /// at once.
    pub fn map<'f, T: Send, E>(
        &self,
        functions: &[&'f HotFunction<'a>],
        map: impl Fn(&'f HotFunction<'a>, Result<Annotation, NoListing>) -> T + Sync,
        mut take: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        let pool = &self.profile.pool;
        functions.chunks(WAVE_PER_WORKER * pool.current_num_threads()).try_for_each(|wave| {
            let one = |&function: &&'f HotFunction<'a>| map(function, self.annotate(function));
            let mapped: Vec<T> = pool.install(|| wave.par_iter().with_max_len(1).map(one).collect());
            mapped.into_iter().try_for_each(&mut take)
        })
    }
}

/// Joins the parts of a function: the recording may map one file, or the kernel, as several objects.
fn merge_twins(found: Vec<HotFunction<'_>>) -> Vec<HotFunction<'_>> {
    let (mut functions, mut known) = (Vec::<HotFunction<'_>>::new(), HashMap::default());
    for function in found {
        let binary = function.object.binary();
        let identity = match binary.filter(|_| function.object.is_file()) {
            Some(file) => Ok(file.origin().build_id()),
            None => Err(binary.map(Arc::<Binary>::as_ptr)),
        };
        let key = (identity, function.dso.clone(), function.name.clone(), function.offsets());
        let index = *known.entry(key).or_insert(functions.len());
        match functions.get_mut(index) {
            Some(twin) => {
                twin.weights.iter_mut().zip(function.weights).for_each(|(sum, weight)| *sum += weight);
                twin.hits.extend(function.hits);
            }
            None => functions.push(function),
        }
    }
    functions.iter_mut().for_each(|function| function.hits.sort_by_key(|hit| hit.offset));
    functions
}
