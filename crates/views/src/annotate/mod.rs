//! `annotate`: hot functions instruction by instruction, as perf's two text forms or as JSON.

mod hot_lines;
mod json;
mod text;

use std::collections::BTreeMap;
use std::io::{self, Write};

use ferf_analysis::annotation::{Annotation, Annotator, HotFunction, Instruction, NoListing, Target};
use ferf_analysis::{Profile, Weight};
use ferf_disasm::Isa;

use crate::digits::percent;
use crate::notes;
use crate::sections::{Grouping, Section, sections};

/// The form of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// perf's `--stdio`: addresses, and a number on every instruction.
    #[default]
    Addresses,
    /// perf's `--stdio2`: labels and arrows for jumps.
    Arrows,
    /// One JSON object.
    Json,
}

/// The number that stands beside an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Measure {
    /// A percentage.
    #[default]
    Percent,
    /// The number of samples.
    Samples,
    /// The sum of their periods.
    Period,
}

/// What to show.
#[derive(Clone, Debug, Default)]
pub struct AnnotateSpec {
    /// The form of the output.
    pub form: Form,
    /// The number beside an instruction.
    pub measure: Measure,
    /// Whether percentages are of all the event's samples, and not of the function's.
    pub is_global: bool,
    /// Whether percentages are of numbers of samples, and not of periods.
    pub counts_hits: bool,
    /// How events are put side by side.
    pub grouping: Grouping,
    /// Functions with less than this percentage of each event are left out.
    pub percent_limit: f64,
    /// Whether source lines stand between the instructions.
    pub shows_source: bool,
    /// Whether the lines from which a function was inlined stand before its own.
    pub inlines: bool,
    /// Whether each function starts with its hottest lines.
    pub shows_hot_lines: bool,
    /// Whether instructions show their bytes.
    pub shows_bytes: bool,
    /// Whether binaries and source files show their folders.
    pub full_paths: bool,
    /// Whether hot instructions are coloured.
    pub is_coloured: bool,
}

/// What was printed.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The number of functions that were annotated.
    pub annotated: usize,
    /// Sentences about those that could not be, and why.
    pub skipped: Vec<String>,
}

/// One function and the events that are shown for it.
struct Page<'a> {
    spec: &'a AnnotateSpec,
    profile: &'a Profile,
    section: &'a Section,
    function: &'a HotFunction<'a>,
}

impl Page<'_> {
    /// The percentage that some of an event's samples make.
    fn percent(&self, event: usize, weight: Weight) -> f64 {
        let total =
            if self.spec.is_global { self.profile.totals[event] } else { self.function.weights[event] };
        match self.spec.counts_hits {
            true => percent(weight.samples, total.samples),
            false => percent(weight.period, total.period),
        }
    }

    /// The instruction's highest percentage among the events.
    fn heat(&self, instruction: &Instruction) -> f64 {
        let events = self.section.events.iter();
        events.map(|&event| self.percent(event, instruction.weight(event))).fold(0.0, f64::max)
    }

    fn render(&self, annotation: &Result<Annotation, NoListing>) -> Vec<u8> {
        match (self.spec.form, annotation) {
            (Form::Json, _) => json::function(self, annotation),
            (_, Ok(annotation)) => text::function(self, annotation),
            (_, Err(_)) => Vec::new(),
        }
    }
}

/// Prints the functions for each event or group of events, the hottest first.
pub fn write<'a>(
    out: &mut dyn Write,
    profile: &'a Profile,
    annotator: &Annotator<'a>,
    functions: &[HotFunction<'a>],
    spec: &AnnotateSpec,
) -> io::Result<Outcome> {
    let (mut annotated, mut skipped) = (0, BTreeMap::<String, Vec<String>>::new());
    let is_json = spec.form == Form::Json;
    let name = |event: usize| profile.description.events[event].name.clone();
    out.write_all(if is_json { b"{\"events\":[" } else { b"" })?;
    for (number, section) in sections(profile, &profile.totals, spec.grouping, name).iter().enumerate() {
        if is_json {
            json::open_event(out, profile, section.events[0], number == 0)?;
        }
        let render = |function, annotation| {
            let text = Page { spec, profile, section, function }.render(&annotation);
            (function, text, annotation.err())
        };
        let mut separator: &[u8] = b"\n";
        annotator.map(
            &shown(functions, section, spec.percent_limit),
            render,
            |(function, text, failure)| {
                match failure {
                    Some(failure) => {
                        skipped.entry(failure.to_string()).or_default().push(function.name.to_string())
                    }
                    None => annotated += 1,
                }
                out.write_all(if is_json { std::mem::replace(&mut separator, b",\n") } else { b"" })?;
                out.write_all(&text)
            },
        )?;
        out.write_all(if is_json { b"\n]}" } else { b"" })?;
    }
    out.write_all(if is_json { b"\n]}\n" } else { b"" })?;
    let sentence = |(cause, mut names): (String, Vec<String>)| {
        let mut seen = foldhash::HashSet::default();
        names.retain(|name| seen.insert(name.clone()));
        format!("Cannot annotate {}: {cause}.", notes::some_of(&names))
    };
    Ok(Outcome { annotated, skipped: skipped.into_iter().map(sentence).collect() })
}

/// The functions that are hot enough in one of the section's events, the hottest first.
fn shown<'f, 'a>(
    functions: &'f [HotFunction<'a>],
    section: &Section,
    limit: f64,
) -> Vec<&'f HotFunction<'a>> {
    let is_hot = |function: &&HotFunction<'_>| {
        section.events.iter().zip(&section.totals).any(|(&event, total)| {
            let weight = function.weights[event];
            weight.samples > 0 && percent(weight.period, total.period) >= limit
        })
    };
    let mut shown: Vec<_> = functions.iter().filter(is_hot).collect();
    shown.sort_by(|a, b| {
        let periods = |function: &'f HotFunction<'a>| {
            section.events.iter().map(|&event| function.weights[event].period)
        };
        periods(b).cmp(periods(a))
    });
    shown
}

/// As objdump's `name+0x1c`.
fn label_text(out: &mut Vec<u8>, target: &Target) {
    if let Some(label) = &target.label {
        out.extend_from_slice(label.name.as_bytes());
        if label.offset != 0 {
            out.push(b'+');
            crate::digits::hex(out, label.offset);
        }
    }
}

/// As objdump's `11d0 <name+0x1c>`.
fn target_text(out: &mut Vec<u8>, target: &Target) {
    target.address.into_iter().for_each(|address| crate::digits::bare_hex(out, address, 0));
    if target.label.is_some() {
        out.extend_from_slice(if target.address.is_some() { b" <" } else { b"<" });
        label_text(out, target);
        out.push(b'>');
    }
}

/// An instruction as objdump lays it out, with its target as `target` words it.
fn laid_out(out: &mut Vec<u8>, instruction: &Instruction, target: impl Fn(&mut Vec<u8>, &Target)) {
    if instruction.operands.is_empty() && instruction.target.is_none() {
        out.extend_from_slice(instruction.mnemonic.as_bytes());
    } else {
        crate::digits::left_aligned(out, &instruction.mnemonic, 6);
        out.push(b' ');
        out.extend_from_slice(instruction.operands.as_bytes());
    }
    instruction.target.iter().for_each(|address| target(out, address));
    if let Some(reference) = &instruction.reference {
        out.extend_from_slice(b"        # ");
        target_text(out, reference);
    }
}

/// An instruction as objdump shows it.
pub(crate) fn instruction_text(out: &mut Vec<u8>, instruction: &Instruction) {
    laid_out(out, instruction, target_text);
}

/// As `48 89 e5`.
pub(crate) fn bytes_text(out: &mut Vec<u8>, bytes: &[u8]) {
    for (index, &byte) in bytes.iter().enumerate() {
        out.extend_from_slice(if index == 0 { b"" } else { b" " });
        out.extend_from_slice(&crate::digits::hex16(0x100 | u64::from(byte))[14..]);
    }
}

/// Sentences about what a listing lacks, or may have wrong.
fn caveats(annotation: &Annotation) -> Vec<String> {
    let files = |files: &std::collections::BTreeSet<_>| {
        (!files.is_empty())
            .then(|| notes::some_of(&files.iter().map(ToString::to_string).collect::<Vec<_>>()))
    };
    let (gaps, misaligned) = (&annotation.gaps, annotation.misaligned_samples);
    let unknown = annotation.instructions.iter().filter(|instruction| instruction.is_unknown());
    let unknown: usize = unknown.map(|instruction| instruction.bytes.len()).sum();
    let is_arm = Isa::of_elf(annotation.machine.elf_machine, false, false) == Some(Isa::Arm);
    let no_lines = match (annotation.is_bpf, is_arm) {
        (true, true) => {
            "No source lines: the 32-bit Arm kernel does not say where they lie in a BPF program."
        }
        (true, false) => "No source lines: the kernel had none for this program; build it with clang -g.",
        (false, _) => "No source lines are known for this code.",
    };
    [
        gaps.has_no_lines.then(|| no_lines.into()),
        files(&gaps.missing)
            .map(|files| format!("Source not found: {files}; name its folder with --prefix.")),
        files(&gaps.changed)
            .map(|files| format!("Source changed since the build, so its lines may be wrong: {files}.")),
        (unknown > 0).then(|| format!("{unknown} bytes are data or unknown instructions; try --objdump.")),
        annotation
            .is_unlinked
            .then(|| "This is the module's file; the loader fills in the addresses in <>.".into()),
        (misaligned > 0).then(|| {
            format!("{misaligned} samples fell inside an instruction; the code that ran may differ.")
        }),
    ]
    .into_iter()
    .flatten()
    .collect()
}
