//! The lines of a stack, under its call.

use std::io::Write;

use ferf_analysis::{Frame, FrameId, GAP_NAME, Resolver, SampleContext};
use foldhash::HashMap;

const INDENT: usize = 39;

#[derive(Default)]
pub(super) struct Stacks {
    pub inlines: bool,
    /// The texts of the frames of one of the resolver's generations.
    texts: HashMap<FrameId, Vec<u8>>,
    generation: u32,
    frames: Vec<FrameId>,
}

impl Stacks {
    pub fn write(&mut self, out: &mut Vec<u8>, context: &SampleContext<'_, '_>, resolver: &mut Resolver) {
        if context.sample.callchain.is_empty() && !context.event.attr.has_stack_copy() {
            return;
        }
        if std::mem::replace(&mut self.generation, resolver.generation()) != self.generation {
            self.texts.clear();
        }
        resolver.stack(context, |entry| self.frames.push(entry.frame));
        for id in self.frames.drain(..) {
            out.extend_from_slice(
                self.texts.entry(id).or_insert_with(|| text(resolver.frame(id), self.inlines)),
            );
        }
    }
}

fn text(frame: Frame<'_>, inlines: bool) -> Vec<u8> {
    let (mut out, symbol) = (Vec::new(), frame.symbol().ok());
    for name in (inlines && symbol.is_some()).then(|| frame.inlines()).into_iter().flatten() {
        let _ = writeln!(out, "{:INDENT$}{name} (inlined)", "");
    }
    let [path, _] = frame.dso_names(symbol);
    let _ = match symbol {
        Some(symbol) => writeln!(out, "{:INDENT$}{} ({path})", "", frame.symbol_name(symbol)),
        None if frame.is_gap() => writeln!(out, "{:INDENT$}{GAP_NAME}", ""),
        None => writeln!(out, "{:INDENT$}[{:#x}] ({path})", "", frame.offset),
    };
    out
}
