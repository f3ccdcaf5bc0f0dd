//! The part of naming that reads binaries, and so runs in parallel.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::Naming;
use crate::frame_table::Frames;
use crate::{Filter, Frame, FrameId, GAP_NAME, Line, Unnamed};

/// Some neighbouring frames in one function.
pub(super) struct Run<'a> {
    pub frames: Range<FrameId>,
    pub dso: Cow<'a, str>,
    pub name: Result<Arc<str>, Unnamed>,
    pub offset: u64,
    pub is_wanted: bool,
}

/// What debug information adds to one frame.
#[derive(Default)]
pub(super) struct Inside {
    /// The inlined functions and their lines, innermost first.
    pub inlined: Vec<(Arc<str>, Option<Line>)>,
    pub line: Option<Line>,
}

#[derive(Default)]
pub(super) struct Found<'a> {
    pub runs: Vec<Run<'a>>,
    /// In order, for the frames that have anything.
    pub insides: Vec<(FrameId, Inside)>,
}

/// Names frames that are in order, so that neighbours share a function and its name is demangled once.
pub(super) fn look_up<'a>(
    frames: &'a Frames,
    ids: Range<FrameId>,
    naming: Naming,
    filter: &Filter,
) -> Found<'a> {
    let (mut found, mut last) = (Found::default(), None);
    for id in ids {
        let frame = frames.get(id);
        let symbol = frame.symbol();
        let offset = symbol.map_or(frame.offset, |symbol| symbol.start);
        found
            .insides
            .extend(look_inside(frame, symbol.ok().map(|_| offset), naming).map(|inside| (id, inside)));
        let identity = Some((frame.object.map(|object| object.id), symbol, offset, frame.mode));
        if let Some(run) = found.runs.last_mut().filter(|_| last == identity) {
            run.frames.end = id + 1;
            continue;
        }
        last = identity;
        let [path, dso] = frame.dso_names(symbol.ok());
        let name =
            if frame.is_gap() { Ok(GAP_NAME.into()) } else { symbol.map(|symbol| frame.symbol_name(symbol)) };
        let is_wanted = filter.wants_code([&path, &dso], name.as_deref().ok());
        let dso = if naming.paths { path } else { dso };
        found.runs.push(Run { frames: id..id + 1, dso, name, offset, is_wanted });
    }
    found
}

fn look_inside(frame: Frame<'_>, function: Option<u64>, naming: Naming) -> Option<Inside> {
    let has_inlines = naming.inlines && function.is_some();
    if !naming.lines {
        let inlined = has_inlines.then(|| frame.inlines()).filter(|names| !names.is_empty())?;
        return Some(Inside { inlined: inlined.into_iter().map(|name| (name, None)).collect(), line: None });
    }
    let unknown = || {
        Line::Unknown(function.map_or_else(|| frame.link_address(), |start| frame.offset.wrapping_sub(start)))
    };
    let mut inlined = frame.source();
    inlined.truncate(if has_inlines { usize::MAX } else { 1 });
    inlined.iter_mut().for_each(|(_, line)| *line = line.take().or_else(|| Some(unknown())));
    Some(Inside { line: inlined.pop().map_or_else(|| Some(unknown()), |(_, line)| line), inlined })
}
