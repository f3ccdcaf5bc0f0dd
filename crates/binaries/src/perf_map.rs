//! `/tmp/perf-PID.map`, in which a runtime lists the code that it has generated.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use crate::cache::{Member, note_use};
use crate::mapping::open_regular;
use crate::ranges::RangeIndex;
use crate::text::{hex_number, split_word, trim_line};
use crate::{ContainedMap, Missing, SearchOptions, Symbol, host};

/// As much as an index can address.
pub(crate) const SIZE_LIMIT: u64 = u32::MAX as u64;

pub(crate) struct PerfMap {
    text: Vec<u8>,
    /// The offset of each line in `text`, which is also its symbol's index.
    lines: RangeIndex<u32>,
}

impl PerfMap {
    /// `kept_as` is the id under which a recorder put a container's map in the cache.
    pub(crate) fn load(pid: u32, kept_as: Option<&[u8]>, options: &SearchOptions) -> Result<Self, Missing> {
        let kept = || {
            let copies = options.cached(kept_as?, Member::PerfMap.file_name());
            copies.iter().find_map(|path| read_trusted(open_regular(path)).inspect(|_| note_use(path)).ok())
        };
        let in_container = || {
            let map = host::is_recorded_host(options).then(|| ContainedMap::of(pid))?;
            map.filter(|map| kept_as.is_none_or(|id| id == map.id()))?.read_changed()
        };
        let path = format!("/tmp/perf-{pid}.map");
        let here =
            || read_trusted(open_regular(&options.rooted(&path)).or_else(|_| open_regular(path.as_ref())));
        let text = match kept_as {
            Some(_) => in_container().or_else(kept).map_or_else(here, Ok)?,
            None => here().or_else(|missing| in_container().ok_or(missing))?,
        };
        let starts = [0].into_iter().chain(memchr::memchr_iter(b'\n', &text).map(|newline| newline + 1));
        let lines = starts.filter_map(|start| Some((parse(&text, start)?.0, start as u32))).collect();
        Ok(Self { text, lines })
    }

    pub(crate) fn text(&self) -> &[u8] {
        &self.text
    }

    /// The symbol at `address`. Runtimes reuse memory and only append to the map, so the last line wins.
    pub(crate) fn find(&self, address: u64) -> Option<Symbol> {
        let index = self.lines.at(address).pop()?;
        let (Range { start, end }, _) = parse(&self.text, index as usize)?;
        Some(Symbol { index, start, end })
    }

    pub(crate) fn name(&self, index: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(parse(&self.text, index as usize).map_or(&[], |(_, name)| name))
    }
}

fn read_trusted(file: io::Result<File>) -> Result<Vec<u8>, Missing> {
    let file = file.map_err(|error| match error.into() {
        Missing::FileNotFound => Missing::NoPerfMap,
        other => other,
    })?;
    let owner = file.metadata()?.uid();
    if owner != 0 && Some(owner) != host::user() {
        return Err(Missing::UntrustedPerfMap);
    }
    let mut text = Vec::new();
    file.take(SIZE_LIMIT).read_to_end(&mut text)?;
    Ok(text)
}

/// Parses the line `START SIZE NAME` at an offset in `text`.
fn parse(text: &[u8], offset: usize) -> Option<(Range<u64>, &[u8])> {
    let rest = text.get(offset..)?;
    let (start, rest) = split_word(trim_line(&rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())]));
    let (size, name) = split_word(rest);
    let start = hex_number(start)?;
    (!name.is_empty()).then_some((start..start.checked_add(hex_number(size)?.max(1))?, name))
}
