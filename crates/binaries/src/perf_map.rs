//! `/tmp/perf-PID.map`, in which a runtime lists the code that it has generated.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::cache::{Member, note_use};
use crate::jit::{open_trusted, read_all};
use crate::live::Process;
use crate::ranges::RangeIndex;
use crate::text::{hex_number, split_word, trim_line};
use crate::{GeneratedFunction, Machine, Missing, SearchOptions, Symbol, host};

/// How many names are shown for an address that several functions have had.
const MOST_CANDIDATES: usize = 3;

/// The functions of some whole lines of a map, in their order.
pub fn perf_map_functions(text: &[u8], machine: Machine) -> impl Iterator<Item = Arc<GeneratedFunction>> {
    lines(text).map(move |(_, Range { start, end }, name)| {
        let (name, no_code) = (String::from_utf8_lossy(name).into(), || Err(Missing::NoCodeInPerfMap));
        Arc::new(GeneratedFunction::new(name, start, end - start, machine, no_code))
    })
}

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
            copies.iter().find_map(|path| open_trusted(path, None).inspect(|_| note_use(path)).ok())
        };
        let running = || {
            let process = host::is_recorded_host(options).then(|| Process::of(pid))??;
            kept_as.is_none_or(|id| process.id().as_deref() == Some(id)).then(|| process.open_map().ok())?
        };
        let path = format!("/tmp/perf-{pid}.map");
        let here = || match open_trusted(&options.rooted(&path), None) {
            Err(Missing::FileNotFound) => open_trusted(path.as_ref(), None),
            found => found,
        };
        let file = match kept_as {
            Some(_) => running().or_else(kept).map_or_else(here, Ok),
            None => here().or_else(|missing| running().ok_or(missing)),
        };
        let text = read_all(file.map_err(|missing| match missing {
            Missing::FileNotFound => Missing::NoPerfMap,
            other => other,
        })?)?;
        let lines = lines(&text).map(|(start, addresses, _)| (addresses, start as u32)).collect();
        Ok(Self { text, lines })
    }

    pub(crate) fn text(&self) -> &[u8] {
        &self.text
    }

    /// The symbol at `address`. Runtimes reuse memory, and the map does not say when. So where lines with several
    /// names overlap, the symbol is the part that they share, and stands for all of them.
    pub(crate) fn find(&self, address: u64) -> Result<Symbol, Missing> {
        let mut lines = self.newest_first(address);
        let (index, own, name) = lines.next().ok_or(Missing::NoSymbol)?;
        let (mut shared, mut is_sole) = (own.clone(), true);
        for (_, other, other_name) in lines {
            shared = shared.start.max(other.start)..shared.end.min(other.end);
            is_sole &= other_name == name;
        }
        let Range { start, end } = if is_sole { own } else { shared };
        Ok(Symbol { index, start, end })
    }

    pub(crate) fn name(&self, symbol: Symbol) -> Cow<'_, str> {
        let mut names: Vec<&[u8]> = Vec::new();
        for (_, addresses, name) in self.newest_first(symbol.start) {
            if addresses.end >= symbol.end && names.len() <= MOST_CANDIDATES && !names.contains(&name) {
                names.push(name);
            }
        }
        if let Some(more) = names.get_mut(MOST_CANDIDATES) {
            *more = b"...";
        }
        match names[..] {
            [name] => String::from_utf8_lossy(name),
            _ => format!("[one of] {}", String::from_utf8_lossy(&names.join(&b" | "[..]))).into(),
        }
    }

    fn newest_first(&self, address: u64) -> impl Iterator<Item = (u32, Range<u64>, &[u8])> {
        let line =
            |index| parse(&self.text, index as usize).map(|(addresses, name)| (index, addresses, name));
        self.lines.at(address).into_iter().rev().filter_map(line)
    }
}

/// The lines of `text` that name something. A process can put any file in the place of its map, even one that
/// it may not read, and the rest of that must not get into a recording.
pub(crate) fn only_lines(text: &[u8]) -> Vec<u8> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| parse(line, 0).is_some()).collect::<Vec<_>>().concat()
}

/// Each line that names something: its offset in `text`, its addresses and the name.
fn lines(text: &[u8]) -> impl Iterator<Item = (usize, Range<u64>, &[u8])> {
    let starts = [0].into_iter().chain(memchr::memchr_iter(b'\n', text).map(|newline| newline + 1));
    starts.filter_map(|start| parse(text, start).map(|(addresses, name)| (start, addresses, name)))
}

/// Parses the line `START SIZE NAME` at an offset in `text`.
fn parse(text: &[u8], offset: usize) -> Option<(Range<u64>, &[u8])> {
    let rest = text.get(offset..)?;
    let (start, rest) = split_word(trim_line(&rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())]));
    let (size, name) = split_word(rest);
    let start = hex_number(start)?;
    (!name.is_empty()).then_some((start..start.checked_add(hex_number(size)?.max(1))?, name))
}
