//! Annotations as one JSON object. docs/annotate.md describes it.

use std::io::{self, Write};

use ferf_analysis::annotation::{Annotation, Instruction, NoListing, Place, Target};
use ferf_analysis::{Profile, Weight};
use ferf_disasm::Branch;
use serde_json::{Value as Json, json};

use super::hot_lines::{hot_lines, own_line};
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
    let lines = hot_lines(page, annotation);
    let lines = lines
        .iter()
        .filter_map(|hot| Some(weighed(page, place(own_line(hot.instruction)?.0), hot.weights[0])));
    head["address"] = address(annotation.address);
    head["elf_machine"] = annotation.machine.elf_machine.into();
    head["notes"] = caveats(annotation).into();
    head["lines"] = lines.collect();
    let mut out = Vec::new();
    let _ = open_list(&mut out, &head, "instructions");
    for (number, each) in annotation.instructions.iter().enumerate() {
        out.extend_from_slice(if number == 0 { b"\n" } else { b",\n" });
        let _ = serde_json::to_writer(
            &mut out,
            &weighed(page, instruction(page, annotation, each), each.weight(event)),
        );
    }
    out.extend_from_slice(b"\n]}");
    out
}

/// A string, since many readers of JSON round numbers above 2^53.
fn address(address: u64) -> Json {
    format!("{address:#x}").into()
}

fn weighed(page: &Page<'_>, mut object: Json, weight: Weight) -> Json {
    object["samples"] = weight.samples.into();
    object["period"] = weight.period.into();
    object["percent"] = page.percent(page.section.events[0], weight).into();
    object
}

fn place(Place { function, file, line, text }: &Place) -> Json {
    json!({ "function": function.as_deref(), "file": file.as_deref(), "line": line, "text": text.as_deref() })
}

fn target(target: &Target) -> Json {
    let (symbol, offset) = target.label.as_ref().map(|label| (&*label.name, label.offset)).unzip();
    json!({ "address": target.address.map(address), "symbol": symbol, "offset": offset })
}

fn instruction(page: &Page<'_>, annotation: &Annotation, instruction: &Instruction) -> Json {
    let (mut bytes, mut text) = (Vec::new(), Vec::new());
    bytes_text(&mut bytes, &annotation.bytes[instruction.bytes.clone()]);
    instruction_text(&mut text, instruction);
    let mut object = json!({
        "address": address(annotation.address.wrapping_add(instruction.bytes.start as u64)),
        "bytes": String::from_utf8_lossy(&bytes),
        "text": String::from_utf8_lossy(&text),
    });
    let branch = instruction.branch.map(|branch| match branch {
        Branch::Jump => "jump",
        Branch::Conditional => "conditional",
        Branch::Call => "call",
        Branch::Return => "return",
    });
    let depth = if page.spec.inlines { usize::MAX } else { 1 };
    let places = instruction.source.as_ref().filter(|_| page.spec.shows_source);
    let optional = [
        ("branch", branch.map(Json::from)),
        ("target", instruction.target.as_deref().map(target)),
        ("reference", instruction.reference.as_deref().map(target)),
        ("source", places.map(|places| places.iter().rev().take(depth).map(place).collect())),
    ];
    optional
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .for_each(|(name, value)| object[name] = value);
    object
}
