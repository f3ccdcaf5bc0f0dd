//! A function's samples summed by source line.

use ferf_analysis::Weight;
use ferf_analysis::annotation::{Annotation, Instruction, Place};
use foldhash::HashMap;

use super::Page;

/// A line that has samples, or an instruction that has samples and no line.
pub(super) struct HotLine<'a> {
    /// Its first instruction with samples.
    pub instruction: &'a Instruction,
    /// For each of the section's events.
    pub weights: Vec<Weight>,
}

/// The innermost place of an instruction, if it has a file and a line.
pub(super) fn own_line(instruction: &Instruction) -> Option<(&Place, &str, u32)> {
    let place = instruction.source.as_ref()?.last()?;
    Some((place, place.file.as_deref()?, place.line?))
}

/// The lines with samples, the hottest first.
pub(super) fn hot_lines<'a>(page: &Page<'_>, annotation: &'a Annotation) -> Vec<HotLine<'a>> {
    let events = &page.section.events;
    let (mut lines, mut numbers) = (Vec::<HotLine<'a>>::new(), HashMap::default());
    let is_hit =
        |instruction: &&Instruction| events.iter().any(|&event| instruction.weight(event).samples > 0);
    for instruction in annotation.instructions.iter().filter(is_hit) {
        let key = own_line(instruction).map(|(_, file, line)| (file, line)).ok_or(instruction.bytes.start);
        let number = *numbers.entry(key).or_insert(lines.len());
        if number == lines.len() {
            lines.push(HotLine { instruction, weights: vec![Weight::default(); events.len()] });
        }
        lines[number]
            .weights
            .iter_mut()
            .zip(events)
            .for_each(|(sum, &event)| *sum += instruction.weight(event));
    }
    let size = |weight: &Weight| if page.spec.counts_hits { weight.samples } else { weight.period };
    lines.sort_by(|a, b| b.weights.iter().map(size).cmp(a.weights.iter().map(size)));
    lines
}
