//! The places in the source that instructions came from, and what the lines there say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use ferf_abi::printable;
use ferf_binaries::{Binary, SourceFile, SourceFiles, SourceFrame};
use foldhash::HashMap;
use rayon::prelude::*;

use super::Instruction;
use crate::Frame;
use crate::frame::make_printable;

/// Instructions that are placed in one piece of work.
const INSTRUCTIONS_PER_JOB: usize = 4096;
/// A line is cut here, since one of minified code may be a whole program.
const LINE_LIMIT: usize = 400;

/// A line of a function. Its texts are printable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The function.
    pub function: Option<Arc<str>>,
    /// The source file's path.
    pub file: Option<Arc<str>>,
    /// The line, unless the compiler ties the code to none.
    pub line: Option<u32>,
    /// What the line says, less its indentation.
    pub text: Option<Arc<str>>,
}

/// What could not be shown of a function's source.
#[derive(Debug, Default)]
pub struct SourceGaps {
    /// Whether its binary has no lines for it at all.
    pub has_no_lines: bool,
    /// Files that were not found.
    pub missing: BTreeSet<Arc<str>>,
    /// Files that changed after the binary was written, or that lack a line which it names.
    pub changed: BTreeSet<Arc<str>>,
}

impl SourceGaps {
    fn join(mut self, other: Self) -> Self {
        self.missing.extend(other.missing);
        self.changed.extend(other.changed);
        self
    }
}

struct Placer<'a> {
    files: Option<&'a SourceFiles>,
    built: Option<SystemTime>,
    opened: HashMap<Arc<str>, Option<Arc<SourceFile>>>,
    gaps: SourceGaps,
}

impl Placer<'_> {
    fn place(&mut self, frame: &SourceFrame) -> Place {
        let SourceFrame { mut function, mut file, line, text } = frame.clone();
        let line = line.filter(|&line| line != 0);
        let text = self.files.and_then(|files| match text {
            Some(text) => Some(shown(text.as_bytes().trim_ascii())),
            None => self.read(files, file.as_ref()?, line?),
        });
        function.iter_mut().chain(&mut file).for_each(make_printable);
        Place { function, file, line, text }
    }

    fn read(&mut self, files: &SourceFiles, path: &Arc<str>, line: u32) -> Option<Arc<str>> {
        let name = || printable(path.as_bytes()).into();
        let open = || {
            let file = files.get(path);
            match &file {
                None => _ = self.gaps.missing.insert(name()),
                Some(file) if self.built.is_some() && file.modified > self.built => {
                    _ = self.gaps.changed.insert(name())
                }
                Some(_) => {}
            }
            file
        };
        let text = self.opened.entry(path.clone()).or_insert_with(open).as_ref()?.line(line);
        self.gaps.changed.extend(text.is_none().then(name));
        Some(shown(text?.trim_ascii()))
    }
}

/// Tabs are kept, and no other control character.
fn shown(line: &[u8]) -> Arc<str> {
    let pieces: Vec<_> =
        line[..line.len().min(LINE_LIMIT)].split(|&byte| byte == b'\t').map(printable).collect();
    (pieces.join("\t") + if line.len() > LINE_LIMIT { "..." } else { "" }).into()
}

/// Gives each instruction of the function at the offset `start` its places; with `files`, their texts too.
pub(super) fn place(
    instructions: &mut [Instruction],
    binary: &Binary,
    start: u64,
    files: Option<&SourceFiles>,
) -> SourceGaps {
    let built = files.and_then(|_| binary.modified());
    let job = |instructions: &mut [Instruction]| {
        let mut placer = Placer { files, built, opened: HashMap::default(), gaps: SourceGaps::default() };
        let (mut last, mut places) = (Vec::new(), None);
        for instruction in instructions {
            let frames = binary.source(start.wrapping_add(instruction.bytes.start as u64));
            if frames != last {
                places = (!frames.is_empty())
                    .then(|| frames.iter().rev().map(|frame| placer.place(frame)).collect());
                last = frames;
            }
            instruction.source.clone_from(&places);
        }
        placer.gaps
    };
    let gaps = instructions
        .par_chunks_mut(INSTRUCTIONS_PER_JOB)
        .map(job)
        .reduce(SourceGaps::default, SourceGaps::join);
    SourceGaps { has_no_lines: instructions.iter().all(|instruction| instruction.source.is_none()), ..gaps }
}

/// The innermost line at a frame: its file, its number and its printable text with its indentation.
pub fn source_text(frame: Frame<'_>, files: &SourceFiles) -> Option<(Arc<str>, u32, Arc<str>)> {
    let SourceFrame { file, line, text, .. } =
        frame.object?.binary()?.source(frame.offset).into_iter().next()?;
    let (mut file, line) = (file?, line?);
    let text = match text {
        Some(text) => shown(text.as_bytes()),
        None => shown(files.get(&file)?.line(line)?),
    };
    make_printable(&mut file);
    Some((file, line, text))
}
