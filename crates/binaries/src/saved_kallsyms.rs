//! The kernel's own symbols, looked up in the cache's copy of `/proc/kallsyms` without parsing it.
//!
//! The kernel lists its own symbols first, in order of address, so the text can be bisected. They are the
//! same in every boot but for one shift. Modules are not, and are left to the full list.

use std::borrow::Cow;
use std::path::Path;

use crate::kallsyms::{LINE_LIMIT, Line};
use crate::kernel::Reference;
use crate::mapping::{Mapping, open_regular};
use crate::{Symbol, cache};

/// A symbol's index is the offset of its line, and must stay below the marks that are added to it.
const SIZE_LIMIT: usize = 1 << 30;
/// How many lines that name no function or variable are passed over.
const SKIP_LIMIT: usize = 64;

pub(crate) struct SavedKallsyms {
    text: Mapping,
    shift: u64,
}

impl SavedKallsyms {
    /// `None` unless the copy has addresses, and the recording says where its kernel was.
    pub(crate) fn open(path: &Path, reference: &Reference) -> Option<Self> {
        let (name, recorded) = reference.as_ref().filter(|(_, address)| *address != 0)?;
        let text =
            Mapping::new(&open_regular(path).ok()?).ok().filter(|text| text.bytes().len() < SIZE_LIMIT)?;
        let list = Self { text, shift: 0 };
        let (_, _, line) =
            list.line(memchr::memmem::find(list.text.bytes(), format!(" {name}\n").as_bytes())?)?;
        let shift = Some(line.address).filter(|&address| address != 0)?.wrapping_sub(*recorded);
        cache::note_use(path);
        Some(Self { shift, ..list })
    }

    /// The line around an offset, with its start and the start of the next.
    fn line(&self, offset: usize) -> Option<(usize, usize, Line<'_>)> {
        let (before, after) = self.text.bytes().split_at_checked(offset)?;
        let start = memchr::memrchr(b'\n', before).map_or(0, |newline| newline + 1);
        let end = offset + memchr::memchr(b'\n', &after[..after.len().min(LINE_LIMIT as usize)])?;
        Some((start, end + 1, Line::parse(self.text.bytes()[start..end].trim_ascii())?))
    }

    /// The symbol at a recorded address, if that is between two of the kernel's own.
    pub(crate) fn find(&self, recorded: u64) -> Option<Symbol> {
        let address = recorded.wrapping_add(self.shift);
        let (mut low, mut high) = (0, self.text.bytes().len());
        while low < high {
            let (start, next, line) = self.line(low.midpoint(high))?;
            if line.module.is_empty() && line.address <= address { low = next } else { high = start }
        }
        let earlier = |start: usize| self.line(start.checked_sub(1)?);
        let is_symbol = |(_, _, line): &(usize, usize, Line<'_>)| line.is_symbol();
        let (index, _, first) = std::iter::successors(earlier(low), |(start, ..)| earlier(*start))
            .take(SKIP_LIMIT)
            .find(is_symbol)?;
        let (_, _, next) = std::iter::successors(self.line(low), |(_, next, _)| self.line(*next))
            .take(SKIP_LIMIT)
            .find(is_symbol)?;
        let is_between = next.module.is_empty() && (first.address..next.address).contains(&address);
        is_between.then(|| {
            Symbol { index: index as u32, start: first.address, end: next.address }.moved_back(self.shift)
        })
    }

    pub(crate) fn name(&self, index: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.line(index as usize).map_or(&[], |(_, _, line)| line.name))
    }
}
