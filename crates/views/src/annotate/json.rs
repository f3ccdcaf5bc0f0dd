//! Annotations as one JSON object. docs/annotate.md describes it.

use std::io::{self, Write};

use ferf_analysis::annotation::{Annotation, Instruction, NoListing, Place, Target};
use ferf_analysis::{Profile, Weight};
use ferf_disasm::Branch;
use serde::Serialize;
use serde_json::json;

use super::hot_lines::{HotLine, hot_lines, own_line};
use super::{Page, bytes_text, caveats, instruction_text};
use crate::report::open_list;

pub(super) fn open_event(
    out: &mut dyn Write,
    profile: &Profile,
    event: usize,
    is_first: bool,
) -> io::Result<()> {
    let (name, Weight { samples, period }) = (&profile.description.events[event].name, profile.totals[event]);
    out.write_all(if is_first { b"\n" } else { b",\n" })?;
    open_list(out, &json!({ "event": name, "samples": samples, "period": period }), "functions")
}

/// One function, with an instruction on each line.
pub(super) fn function(page: &Page<'_>, annotation: &Result<Annotation, NoListing>) -> Vec<u8> {
    let (function, event) = (page.function, page.section.events[0]);
    let Weight { samples, period } = function.weights[event];
    let mut head =
        json!({ "name": &*function.name, "dso": &*function.dso, "samples": samples, "period": period });
    let annotation = match annotation {
        Ok(annotation) => annotation,
        Err(failure) => {
            head["error"] = failure.to_string().into();
            return head.to_string().into_bytes();
        }
    };
    let line = |hot: &HotLine<'_>| {
        let place = PlaceJson::new(own_line(hot.instruction)?.0);
        serde_json::to_value(Weighed::new(page, place, hot.weights[0])).ok()
    };
    head["address"] = address(annotation.address).into();
    head["elf_machine"] = annotation.machine.elf_machine.into();
    head["notes"] = caveats(annotation).into();
    head["lines"] = hot_lines(page, annotation).iter().filter_map(line).collect();
    let mut out = Vec::new();
    let _ = open_list(&mut out, &head, "instructions");
    for (number, instruction) in annotation.instructions.iter().enumerate() {
        out.extend_from_slice(if number == 0 { b"\n" } else { b",\n" });
        let object = InstructionJson::new(page, annotation, instruction);
        let _ = serde_json::to_writer(&mut out, &Weighed::new(page, object, instruction.weight(event)));
    }
    out.extend_from_slice(b"\n]}");
    out
}

/// A string, since many readers of JSON round numbers above 2^53.
fn address(address: u64) -> String {
    format!("{address:#x}")
}

#[derive(Serialize)]
struct Weighed<T> {
    #[serde(flatten)]
    object: T,
    samples: u64,
    period: u64,
    percent: f64,
}

impl<T> Weighed<T> {
    fn new(page: &Page<'_>, object: T, weight: Weight) -> Self {
        let Weight { samples, period } = weight;
        Self { object, samples, period, percent: page.percent(page.section.events[0], weight) }
    }
}

#[derive(Serialize)]
struct PlaceJson<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    text: Option<&'a str>,
}

impl<'a> PlaceJson<'a> {
    fn new(Place { function, file, line, text }: &'a Place) -> Self {
        Self { function: function.as_deref(), file: file.as_deref(), line: *line, text: text.as_deref() }
    }
}

#[derive(Serialize)]
struct TargetJson<'a> {
    address: Option<String>,
    symbol: Option<&'a str>,
    offset: Option<u64>,
}

impl<'a> TargetJson<'a> {
    fn new(target: &'a Target) -> Self {
        let (symbol, offset) = target.label.as_ref().map(|label| (&*label.name, label.offset)).unzip();
        Self { address: target.address.map(address), symbol, offset }
    }
}

#[derive(Serialize)]
struct InstructionJson<'a> {
    address: String,
    bytes: String,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<TargetJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reference: Option<TargetJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<Vec<PlaceJson<'a>>>,
}

impl<'a> InstructionJson<'a> {
    fn new(page: &Page<'_>, annotation: &Annotation, instruction: &'a Instruction) -> Self {
        let (mut bytes, mut text) = (Vec::with_capacity(48), Vec::with_capacity(128));
        bytes_text(&mut bytes, &annotation.bytes[instruction.bytes.clone()]);
        instruction_text(&mut text, instruction);
        let depth = if page.spec.inlines { usize::MAX } else { 1 };
        let places = instruction.source.as_ref();
        Self {
            address: address(annotation.address.wrapping_add(instruction.bytes.start as u64)),
            bytes: String::from_utf8(bytes).unwrap_or_default(),
            text: String::from_utf8(text).unwrap_or_default(),
            branch: instruction.branch.map(|branch| match branch {
                Branch::Jump => "jump",
                Branch::Conditional => "conditional",
                Branch::Call => "call",
                Branch::Return => "return",
            }),
            target: instruction.target.as_deref().map(TargetJson::new),
            reference: instruction.reference.as_deref().map(TargetJson::new),
            source: places.map(|places| places.iter().rev().take(depth).map(PlaceJson::new).collect()),
        }
    }
}
