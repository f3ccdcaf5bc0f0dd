//! A unit's line table, sorted by address.

use std::sync::Arc;

use gimli::{DebugLine, LineProgramHeader};

use super::Reader;
use super::unit::Unit;
use crate::search::path_of;

#[derive(Default)]
pub(super) struct Lines {
    rows: Vec<Row>,
    /// By the numbers that rows and inlined calls use.
    files: Vec<Option<Arc<str>>>,
}

struct Row {
    address: u64,
    /// [`GAP`] where a sequence ends.
    file: u32,
    line: u32,
}

const GAP: u32 = u32::MAX;

impl Lines {
    pub(super) fn read<'a>(unit: &Unit<'a>, section: DebugLine<Reader<'a>>) -> Option<Self> {
        let header = &unit.header;
        let mut program = section
            .program(unit.line_table?, header.address_size(), header.comp_dir, header.name)
            .ok()?
            .rows();
        let mut rows = Vec::<Row>::new();
        let mut sequence = 0;
        while let Ok(Some((_, row))) = program.next_row() {
            // Of several rows for one address, the last describes the instruction.
            if rows[sequence..].last().is_some_and(|last| last.address == row.address()) {
                rows.pop();
            }
            let file = if row.end_sequence() { GAP } else { row.file_index().min(u64::from(GAP - 1)) as u32 };
            let line = row.line().and_then(|line| line.get().try_into().ok()).unwrap_or(0);
            rows.push(Row { address: row.address(), file, line });
            if row.end_sequence() {
                // The linker leaves the code that it drops at address zero.
                if rows[sequence].address == 0 || rows[sequence].file == GAP {
                    rows.truncate(sequence);
                }
                sequence = rows.len();
            }
        }
        rows.truncate(sequence);
        rows.sort_by_key(|row| (row.address, row.file != GAP));
        rows.shrink_to_fit();
        let header = program.header();
        let files =
            (0..=header.file_names().len() as u64).map(|file| file_path(unit, header, file)).collect();
        Some(Self { rows, files })
    }

    pub(super) fn at(&self, address: u64) -> Option<(Option<Arc<str>>, u32)> {
        let row = self.rows[..self.rows.partition_point(|row| row.address <= address)].last()?;
        (row.file != GAP).then(|| (self.file(row.file), row.line))
    }

    pub(super) fn file(&self, number: u32) -> Option<Arc<str>> {
        self.files.get(number as usize)?.clone()
    }
}

pub(super) fn file_path<'a>(
    unit: &Unit<'a>,
    header: &LineProgramHeader<Reader<'a>>,
    number: u64,
) -> Option<Arc<str>> {
    let file = header.file(number)?;
    let folder = file.directory(header).and_then(|folder| unit.string(folder)).unwrap_or_default();
    // Folders are relative to the one that the compiler ran in.
    let base = unit.header.comp_dir.map(|base| path_of(base.slice())).filter(|base| base.is_absolute());
    Some(
        base.unwrap_or(path_of(b""))
            .join(path_of(folder))
            .join(path_of(unit.string(file.path_name())?))
            .to_string_lossy()
            .into(),
    )
}
