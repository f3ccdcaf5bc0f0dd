//! `script`: every sample in time order, as perf prints it.

mod branch;
mod code;
mod fields;
mod frames;
mod indents;
mod json;
mod line;
mod registers;
mod relative;
mod trace;
mod widening;

use std::io::Write;

use ferf_abi::{Description, Event, RecordType, SampleType, Source, printable};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Filter, Options, Resolver, Summary, Tracepoints, Visit};
use ferf_binaries::SourceFiles;

pub use self::fields::{FieldError, FieldRequest};
use self::fields::{Fields, fields_of};
use self::line::Printer;
pub use self::registers::Lanes;
use self::registers::Registers;
pub(crate) use self::registers::register_name;
pub use self::relative::Since;

/// What to print.
#[derive(Clone, Debug, Default)]
pub struct ScriptSpec {
    /// Changes to the default fields, in order.
    pub fields: Vec<FieldRequest>,
    /// Whether samples show their stacks.
    pub stacks: bool,
    /// Whether inlined functions are frames of their own.
    pub inlines: bool,
    /// Whether times have nine decimals, and not six.
    pub nanoseconds: bool,
    /// What times are measured from, if not the start of the clock.
    pub since: Option<Since>,
    /// Whether source files show their folders.
    pub full_source_path: bool,
    /// How vector registers are cut, if not into their words.
    pub lanes: Option<Lanes>,
    /// Whether each sample is a JSON object.
    pub is_json: bool,
    /// The other types of record to print.
    pub shown_records: Vec<RecordType>,
    /// Whether the recording has a hardware trace.
    pub has_trace: bool,
    /// The width to which the names of binaries are cut or padded.
    pub dso_width: Option<usize>,
}

impl ScriptSpec {
    /// Whether branches are to be indented, for which their depth must be counted.
    pub fn indents_calls(&self) -> bool {
        self.fields.iter().any(FieldRequest::indents_calls)
    }
}

/// Why a script could not be printed.
#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    /// The fields do not suit the recording.
    #[error(transparent)]
    Fields(#[from] FieldError),
    /// The analysis failed.
    #[error(transparent)]
    Analysis(#[from] ferf_analysis::Error),
}

/// How one event's lines look.
struct Layout {
    fields: Fields,
    shows_stack: bool,
    is_branch: bool,
    /// The event's name and a colon, if that is a field.
    label: Vec<u8>,
}

/// What all workers share.
struct Script<'a> {
    spec: &'a ScriptSpec,
    filter: &'a Filter,
    description: &'a Description,
    layouts: Vec<Layout>,
    tracepoints: Tracepoints,
    registers: Registers,
    sources: SourceFiles,
}

/// Prints a recording.
pub fn write(
    out: &mut (dyn Write + Send),
    source: &mut dyn Source,
    options: &Options,
    spec: &ScriptSpec,
) -> Result<Summary, ScriptError> {
    let description = &source.description().clone();
    let script = Script {
        spec,
        filter: &options.filter,
        description,
        layouts: layouts(&description.events, spec)?,
        tracepoints: Tracepoints::new(description),
        registers: Registers::new(description.elf_machine, spec.lanes),
        sources: SourceFiles::new(None, 0, options.search.symfs.clone()),
    };
    let shows = |field| script.layouts.iter().any(|layout| layout.fields.contains(field));
    let has_indents = shows(Fields::CALLINDENT);
    let new_printer = || {
        let mut printer = Printer::new(&script);
        move |visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>| {
            if has_indents && out.is_empty() {
                indents::start(out);
            }
            printer.print(visit, resolver, out)
        }
    };
    let mut column = shows(Fields::DATA_SRC).then(widening::Column::default);
    let mut repeats = shows(Fields::SRCCODE).then(code::Repeats::default);
    let mut times = spec.since.map(|since| relative::Times::new(since, spec.nanoseconds));
    let mut indents = has_indents.then(indents::Indents::default);
    let mut write = |text: &[u8]| {
        let text = times.as_mut().map_or(text, |times| times.subtract(text));
        let text = column.as_mut().map_or(text, |column| column.pad(text));
        out.write_all(repeats.as_mut().map_or(text, |repeats| repeats.remove(text)))
    };
    let sink = |text: &[u8]| match &mut indents {
        Some(indents) => indents.pad(text).into_iter().try_for_each(&mut write),
        None => write(text),
    };
    Ok(ordered::run(source, options, Samples::Amended, new_printer, sink)?)
}

fn layouts(events: &[Event], spec: &ScriptSpec) -> Result<Vec<Layout>, FieldError> {
    let name = |event: &Event| printable(event.name.as_bytes()).into_owned();
    let width = events.iter().map(|event| name(event).len()).max().unwrap_or(0);
    let layout = |event: &Event| {
        let shows_stack = spec.stacks
            && (event.attr.sample_type.contains(SampleType::CALLCHAIN) || event.attr.has_stack_copy());
        let fields = fields_of(event, spec, shows_stack)?;
        let mut label = Vec::new();
        if fields.contains(Fields::EVENT) {
            crate::digits::right_aligned(&mut label, &name(event), width);
            label.extend_from_slice(b": ");
        }
        Ok(Layout { fields, shows_stack, is_branch: fields::is_branch(&event.attr) && !shows_stack, label })
    };
    let layouts: Vec<_> = events.iter().map(layout).collect::<Result<_, _>>()?;
    let has_registers = layouts.iter().any(|layout| layout.fields.intersects(Fields::IREGS | Fields::UREGS));
    if spec.lanes.is_some() && !has_registers { Err(FieldError::Lanes) } else { Ok(layouts) }
}
