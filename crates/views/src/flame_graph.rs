//! A flame graph, as one SVG file with search and zoom.

use std::io::{self, Write};

use inferno::flamegraph::{self, Options, TextTruncateDirection};

use crate::folded::{self, Stacks, Unit};

/// Narrower frames, as a percentage of the width, are left out: they are under a pixel even when zoomed.
const MIN_WIDTH: f64 = 0.01;

/// Draws the stacks, which must have samples.
pub fn write(out: &mut dyn Write, stacks: Stacks<'_>, title: &str) -> io::Result<()> {
    let mut lines = Vec::new();
    folded::write_heavier_than(&mut lines, stacks, MIN_WIDTH / 100.0)?;
    let event = stacks.events.first().map_or("", |&event| &stacks.profile.description.events[event].name);
    let mut options = Options::default();
    options.title = ferf_abi::printable(title.as_bytes()).into();
    options.count_name = match stacks.unit {
        Unit::Samples => "samples".into(),
        Unit::Period if event.contains("-clock") => "ns".into(),
        Unit::Period => "events".into(),
    };
    options.min_width = MIN_WIDTH;
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Right;
    flamegraph::from_lines(&mut options, String::from_utf8_lossy(&lines).lines(), out)
}
