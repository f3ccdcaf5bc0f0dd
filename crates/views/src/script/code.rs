//! The fields that show the sampled instruction and its line of source.

use std::io::Write;

use ferf_analysis::annotation::{instruction_at, source_text};
use ferf_analysis::{Frame, FrameId};
use ferf_binaries::SourceFiles;
use foldhash::HashMap;

use super::fields::Fields;
use crate::annotate::{bytes_text, instruction_text};

/// Stands around a line of source, and between its thread, its place and its text. No text can hold it, since it
/// is a control character.
const MARK: u8 = 2;

/// One worker's texts of these fields, made once for each frame.
#[derive(Default)]
pub(super) struct CodeTexts(HashMap<(FrameId, u64), Vec<u8>>);

impl CodeTexts {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// As in perf, an instruction that cannot be had has length zero, and no bytes or text.
    pub fn instruction(&mut self, out: &mut Vec<u8>, fields: Fields, id: FrameId, frame: Frame<'_>) {
        let make = || {
            let (mut text, found) = (Vec::new(), instruction_at(frame).ok());
            if fields.contains(Fields::INSNLEN) {
                let _ = write!(text, " ilen: {}", found.as_ref().map_or(0, |(bytes, _)| bytes.len()));
            }
            if let Some((bytes, _)) = found.as_ref().filter(|_| fields.contains(Fields::INSN)) {
                text.extend_from_slice(b" insn: ");
                bytes_text(&mut text, bytes);
            }
            if let Some((_, instruction)) = found.as_ref().filter(|_| fields.contains(Fields::DISASM)) {
                text.extend_from_slice(b"\t\t");
                instruction_text(&mut text, instruction);
            }
            text
        };
        out.extend_from_slice(self.0.entry((id, fields.bits())).or_insert_with(make));
    }

    /// Writes the frame's line of source, marked for [`Repeats`].
    pub fn source(
        &mut self,
        out: &mut Vec<u8>,
        tid: i32,
        id: FrameId,
        frame: Frame<'_>,
        files: &SourceFiles,
    ) {
        let mark = char::from(MARK);
        let marked =
            |(file, line, text)| format!("{file}:{line}{mark}|{line:<8} {text}\n{mark}").into_bytes();
        let text = self
            .0
            .entry((id, 0))
            .or_insert_with(|| source_text(frame, files).map(marked).unwrap_or_default());
        if !text.is_empty() {
            let _ = write!(out, "{mark}{tid}{mark}");
            out.extend_from_slice(text);
        }
    }
}

/// perf shows a line only if it is not the thread's last, which only the serial end of the pipeline can know.
#[derive(Default)]
pub(super) struct Repeats {
    last_places: HashMap<Vec<u8>, Vec<u8>>,
    kept: Vec<u8>,
}

impl Repeats {
    pub fn remove(&mut self, text: &[u8]) -> &[u8] {
        self.kept.clear();
        let mut pieces = text.split(|&byte| byte == MARK);
        while let Some(other) = pieces.next() {
            self.kept.extend_from_slice(other);
            if let [Some(thread), Some(place), Some(line)] = [(); 3].map(|()| pieces.next())
                && self.last_places.get(thread).is_none_or(|last| last != place)
            {
                self.last_places.insert(thread.into(), place.into());
                self.kept.extend_from_slice(line);
            }
        }
        &self.kept
    }
}
