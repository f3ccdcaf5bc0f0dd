//! The tree of entries, for those who start from a name and want variables and types.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, UnitOffset};

use super::files::Files;
use super::lines::Lines;
use super::unit::{Unit, live};
use super::{DebugInfo, Index, REFERENCE_LIMIT, Reader, Reference};
use crate::Image;

/// A binary's functions, variables and types. Its addresses are virtual ones.
pub struct DebugEntries(DebugInfo);

/// Names one of its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EntryId {
    pub(super) is_in_supplement: bool,
    pub(super) unit: usize,
    pub(super) offset: UnitOffset,
}

impl DebugEntries {
    /// The DWARF of the file or of its debug file, if there is any.
    pub fn of(image: &Image) -> Option<Self> {
        let mut files = Files::find(image)?;
        files.has_all_sections = true;
        Some(Self(DebugInfo::new(files, |files| Index::new(files, true))))
    }

    pub(super) fn with<T>(&self, read: impl for<'a> FnOnce(&Index<'a>) -> T) -> T {
        self.0.with_dependent(|_, index| read(index))
    }
}

/// An entry, with the means to follow what it refers to.
#[derive(Clone)]
pub(super) struct Entry<'i, 'a> {
    pub index: &'i Index<'a>,
    pub id: EntryId,
    pub unit: &'i Unit<'a>,
    pub raw: DebuggingInformationEntry<Reader<'a>>,
}

impl<'a> Index<'a> {
    /// The unit that has an entry's line table, and the one that has the entry.
    fn units_of(&self, id: EntryId) -> Option<(&Unit<'a>, &Unit<'a>)> {
        if id.is_in_supplement {
            return self.supplement.as_ref()?.get(id.unit).map(|unit| (unit, unit));
        }
        self.outer_and_inner(id.unit)
    }

    pub(super) fn entry(&self, id: EntryId) -> Option<Entry<'_, 'a>> {
        let (_, unit) = self.units_of(id)?;
        Some(Entry { index: self, id, unit, raw: unit.header.entry(id.offset).ok()? })
    }

    pub(super) fn root(&self, unit: usize) -> Option<Entry<'_, 'a>> {
        let offset = self.outer_and_inner(unit)?.1.header.header.root_offset();
        self.entry(EntryId { is_in_supplement: false, unit, offset })
    }
}

impl<'i, 'a> Entry<'i, 'a> {
    pub fn tag(&self) -> DwTag {
        self.raw.tag()
    }

    pub fn own(&self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.raw.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.raw.attr(name)?.udata_value()
    }

    pub fn follow(&self, name: DwAt) -> Option<Self> {
        let (is_in_supplement, offset) = match Reference::new(self.own(name)?)? {
            Reference::Local(offset) => return self.index.entry(EntryId { offset, ..self.id }),
            Reference::SameFile(offset) if self.unit.is_split() => {
                return self.index.entry(EntryId { offset: self.unit.local(offset)?, ..self.id });
            }
            Reference::SameFile(offset) => (self.id.is_in_supplement, offset),
            Reference::Supplement(offset) => (true, offset),
        };
        let units = if is_in_supplement { self.index.supplement.as_ref()? } else { &self.index.units };
        self.index.entry(EntryId {
            is_in_supplement,
            unit: units.number_at(offset)?,
            offset: units.entry_at(offset)?.1,
        })
    }

    /// This entry, then those that it is a copy or the completion of.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<'i, 'a> {
        let origin = |entry: &Self| {
            entry.follow(gimli::DW_AT_abstract_origin).or_else(|| entry.follow(gimli::DW_AT_specification))
        };
        iter::successors(Some(self.clone()), origin).take(REFERENCE_LIMIT)
    }

    pub fn text(&self, name: DwAt) -> Option<&'a [u8]> {
        self.lineage().find_map(|entry| entry.unit.string(entry.own(name)?))
    }

    pub fn name(&self) -> Option<String> {
        self.text(gimli::DW_AT_name).map(|name| String::from_utf8_lossy(name).into())
    }

    pub fn declared_type(&self) -> Option<Self> {
        self.lineage().find_map(|entry| entry.follow(gimli::DW_AT_type))
    }

    /// The file that one of its attributes numbers.
    pub fn file(&self, name: DwAt) -> Option<Arc<str>> {
        let (number, (outer, _)) = (self.number(name)?.try_into().ok()?, self.index.units_of(self.id)?);
        outer
            .lines
            .get_or_init(|| Lines::read(outer, outer.sections.debug_line).unwrap_or_default())
            .file(number)
    }

    pub fn children(&self) -> Vec<Self> {
        let mut found = Vec::new();
        let mut read = || -> gimli::Result<()> {
            let mut tree = self.unit.header.entries_tree(Some(self.id.offset))?;
            let mut children = tree.root()?.children();
            while let Some(child) = children.next()? {
                let raw = child.entry().clone();
                found.push(Self { id: EntryId { offset: raw.offset(), ..self.id }, raw, ..*self });
            }
            Ok(())
        };
        let _ = read();
        found
    }

    pub fn address(&self, name: DwAt) -> Option<u64> {
        self.unit.sections.attr_address(&self.unit.header, self.own(name)?).ok()?
    }

    /// Its code, in the order listed.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let ranges = self.unit.sections.die_ranges(&self.unit.header, &self.raw);
        ranges.into_iter().flatten().map_while(Result::ok).filter_map(live).collect()
    }

    pub fn covers(&self, address: u64) -> bool {
        self.ranges().iter().any(|range| range.contains(&address))
    }
}
