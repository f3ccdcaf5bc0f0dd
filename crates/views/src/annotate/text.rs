//! One function as `--stdio` and `--stdio2` print it.

use std::io::Write;

use ferf_abi::AttrFlags;
use ferf_analysis::Weight;
use ferf_analysis::annotation::{Annotation, Instruction, Place, Target};
use ferf_disasm::Branch;

use super::hot_lines::{hot_lines, own_line};
use super::{Form, Measure, Page, bytes_text, caveats, instruction_text, label_text, laid_out, target_text};
use crate::digits::{bare_hex, decimal, hundredths, left_aligned, pad};
use crate::source_line;

/// As in perf, a line is warm above this percentage, and hot from the next.
const WARM: f64 = 0.5;
const HOT: f64 = 5.0;

struct Printer<'a> {
    page: &'a Page<'a>,
    annotation: &'a Annotation,
    out: Vec<u8>,
    /// The width of one event's number.
    column: usize,
    /// The most digits in an address, or under arrows in a label.
    digits: usize,
    /// The width of the longest instruction's bytes.
    bytes: usize,
}

pub(super) fn function(page: &Page<'_>, annotation: &Annotation) -> Vec<u8> {
    let has_arrows = page.spec.form == Form::Arrows;
    let end = if has_arrows { 0 } else { annotation.address }.saturating_add(annotation.bytes.len() as u64);
    let longest = annotation.instructions.iter().map(|instruction| instruction.bytes.len()).max();
    let mut printer = Printer {
        page,
        annotation,
        out: Vec::with_capacity(64 * annotation.instructions.len()),
        column: if page.spec.measure == Measure::Period { 12 } else { 8 },
        digits: (end | 1).ilog2() as usize / 4 + 1,
        bytes: 3 * longest.unwrap_or(0),
    };
    if page.spec.shows_hot_lines {
        printer.summary();
    }
    printer.heading();
    let mut last: &[Place] = &[];
    for (number, instruction) in annotation.instructions.iter().enumerate() {
        let places = instruction.source.as_deref().unwrap_or_default();
        if page.spec.shows_source && !std::ptr::eq(places, last) {
            printer.source(places, last);
            last = places;
        }
        printer.instruction(number, instruction);
    }
    printer.out
}

impl Printer<'_> {
    fn has_arrows(&self) -> bool {
        self.page.spec.form == Form::Arrows
    }

    fn width(&self) -> usize {
        self.column * self.page.section.events.len()
    }

    /// Starts a line that has no numbers.
    fn margin(&mut self) {
        let width = self.width();
        if self.has_arrows() {
            pad(&mut self.out, width + 1);
        } else {
            pad(&mut self.out, width);
            self.out.extend_from_slice(b" : ");
        }
    }

    fn summary(&mut self) {
        let (page, rule) = (self.page, "-".repeat(46));
        let _ = write!(self.out, "\nSorted summary for file {}\n{rule}\n\n", page.function.dso);
        let start = self.out.len();
        for line in hot_lines(page, self.annotation) {
            let weights = || page.section.events.iter().copied().zip(line.weights.iter().copied());
            if weights().any(|(event, weight)| page.percent(event, weight) > WARM) {
                weights().for_each(|(event, weight)| self.number(event, weight));
                self.out.push(b' ');
                self.line_name(line.instruction);
                if let Some(text) = own_line(line.instruction).and_then(|(place, ..)| place.text.as_ref()) {
                    let _ = write!(self.out, "  {text}");
                }
                self.out.push(b'\n');
            }
        }
        if self.out.len() == start {
            let _ = writeln!(self.out, " Nothing higher than {WARM}%");
        }
    }

    fn line_name(&mut self, instruction: &Instruction) {
        let address = self.annotation.address.wrapping_add(instruction.bytes.start as u64);
        let _ = match own_line(instruction) {
            Some((_, file, line)) => {
                write!(self.out, "{}:{line}", source_line::file(file, self.page.spec.full_paths))
            }
            None => write!(self.out, "{}[{address:x}]", self.page.function.short_dso),
        };
    }

    fn heading(&mut self) {
        let Page { spec, section, function, profile } = *self.page;
        let (title, name, width) = (&section.title, &function.name, self.width());
        let unit = ["Percent", "Samples", "Period"][spec.measure as usize];
        let scope = if spec.is_global { "global" } else { "local" };
        let kind = format!("percent: {scope} {}", if spec.counts_hits { "hits" } else { "period" });
        if self.has_arrows() {
            let mut total = Weight::default();
            section.events.iter().for_each(|&event| total += function.weights[event]);
            let (attr, plural) = (
                &profile.description.events[section.events[0]].attr,
                ["", "s"][usize::from(section.is_group)],
            );
            let rate = attr.flags.contains(AttrFlags::FREQ).then(|| format!(" {} Hz,", attr.sample_period));
            let (Weight { samples, period }, rate) = (total, rate.unwrap_or_default());
            let _ = writeln!(
                self.out,
                "Samples: {samples}  of event{plural} '{title}',{rate} Event count (approx.): {period}, [{kind}]\n\
                 {name}() {}\n{unit}",
                function.dso
            );
        } else {
            let dso = if spec.full_paths { &function.dso } else { &function.short_dso };
            let samples = function.weights[section.events[0]].samples;
            let line = format!(
                " {unit:width$}|\tSource code & Disassembly of {dso} for {title} ({samples} samples, {kind})"
            );
            let _ = writeln!(self.out, "{line}\n{}", "-".repeat(line.len() + 1));
        }
        for caveat in caveats(self.annotation) {
            self.margin();
            let _ = writeln!(self.out, "({caveat})");
        }
        if !self.has_arrows() {
            self.margin();
            let digits = if self.annotation.machine.is_64 { 16 } else { 8 };
            let _ = writeln!(self.out, "{:0digits$x} <{name}>:", self.annotation.address);
        }
    }

    /// Prints the places that the last instruction did not have, each inlined one further in than its caller.
    fn source(&mut self, places: &[Place], last: &[Place]) {
        if places.is_empty() && !last.is_empty() {
            self.margin();
            self.out.extend_from_slice(b"??:?\n");
        }
        let is_same = |a: &Place, b: &Place| (a.line, &a.file, &a.function) == (b.line, &b.file, &b.function);
        let innermost = places.len().saturating_sub(1);
        let first = match places.iter().zip(last).take_while(|(a, b)| is_same(a, b)).count() {
            _ if !self.page.spec.inlines => {
                innermost + usize::from(places.last().zip(last.last()).is_some_and(|(a, b)| is_same(a, b)))
            }
            // Back from an inlined function, its caller's line stands again.
            shared if shared < last.len() => shared.min(innermost),
            shared => shared,
        };
        for (depth, place) in places.iter().enumerate().skip(first) {
            let depth = if self.page.spec.inlines { depth } else { 0 };
            self.margin();
            pad(&mut self.out, 2 * depth);
            let file = source_line::file(place.file.as_deref().unwrap_or("??"), self.page.spec.full_paths);
            self.out.extend_from_slice(file.as_bytes());
            self.out.push(b':');
            match place.line {
                Some(line) => decimal(&mut self.out, line, 0),
                None => self.out.push(b'?'),
            }
            if let Some(function) = place.function.as_ref().filter(|_| depth > 0) {
                [" (", function, ")"].iter().for_each(|part| self.out.extend_from_slice(part.as_bytes()));
            }
            if let Some(text) = place.text.as_ref().filter(|text| !text.is_empty()) {
                ["  ", text].iter().for_each(|part| self.out.extend_from_slice(part.as_bytes()));
            }
            self.out.push(b'\n');
        }
    }

    fn number(&mut self, event: usize, weight: Weight) {
        let (spec, percent) = (self.page.spec, self.page.percent(event, weight));
        let is_coloured = spec.is_coloured && percent > WARM;
        if is_coloured {
            self.out.extend_from_slice(if percent >= HOT { b"\x1b[31m" } else { b"\x1b[32m" });
        }
        self.out.push(b' ');
        match spec.measure {
            _ if weight.samples == 0 && self.has_arrows() => pad(&mut self.out, self.column - 1),
            Measure::Percent if weight.samples == 0 => self.out.extend_from_slice(b"   0.00"),
            Measure::Percent => hundredths(&mut self.out, percent, self.column - 1),
            Measure::Samples => decimal(&mut self.out, weight.samples, self.column - 1),
            Measure::Period => decimal(&mut self.out, weight.period, self.column - 1),
        }
        if is_coloured {
            self.out.extend_from_slice(b"\x1b[m");
        }
    }

    fn instruction(&mut self, number: usize, instruction: &Instruction) {
        let page = self.page;
        page.section.events.iter().for_each(|&event| self.number(event, instruction.weight(event)));
        let index = instruction.bytes.start as u64;
        if !self.has_arrows() {
            self.out.extend_from_slice(b" :   ");
            bare_hex(&mut self.out, self.annotation.address.wrapping_add(index), self.digits);
            self.out.extend_from_slice(b":   ");
        } else if instruction.is_jumped_to {
            bare_hex(&mut self.out, index, self.digits + 2);
            self.out.extend_from_slice(b": ");
        } else {
            pad(&mut self.out, self.digits + 4);
        }
        if page.spec.shows_bytes {
            let end = self.out.len() + self.bytes;
            bytes_text(&mut self.out, &self.annotation.bytes[instruction.bytes.clone()]);
            self.out.resize(end, b' ');
        }
        if self.has_arrows() {
            left_aligned(&mut self.out, arrow(number, instruction), 2);
            laid_out(&mut self.out, instruction, |out, target| short_target(out, target, instruction));
        } else {
            instruction_text(&mut self.out, instruction);
        }
        if page.spec.shows_hot_lines && page.heat(instruction) > WARM {
            self.out.extend_from_slice(b" // ");
            self.line_name(instruction);
        }
        self.out.push(b'\n');
    }
}

fn arrow(number: usize, instruction: &Instruction) -> &'static str {
    match (instruction.branch, instruction.target.as_ref().and_then(|target| target.instruction)) {
        (None, _) => "",
        (Some(Branch::Return), _) => "← ",
        (Some(Branch::Call), _) | (_, None) => "→ ",
        (_, Some(target)) if target > number => "↓ ",
        _ => "↑ ",
    }
}

/// A label in the function, or the name of what is outside it.
fn short_target(out: &mut Vec<u8>, target: &Target, instruction: &Instruction) {
    match &target.label {
        Some(label) if target.instruction.is_some() && instruction.branch != Some(Branch::Call) => {
            bare_hex(out, label.offset, 0)
        }
        Some(_) => label_text(out, target),
        None => target_text(out, target),
    }
}
