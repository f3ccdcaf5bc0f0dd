//! Compilation units, and what has been learnt about each so far.

use std::ops::Range;
use std::sync::{Arc, OnceLock, RwLock};

use foldhash::HashMap;
use gimli::{
    AttributeValue, DebugInfoOffset, DebugLineOffset, DwarfFileType, UnitHeader, UnitOffset, UnitType,
};

use super::functions::Functions;
use super::lines::Lines;
use super::{Reader, Reference, Sections};

/// The units of one file, numbered in order and parsed on first use.
pub(super) struct Units<'a> {
    pub sections: Arc<Sections<'a>>,
    offsets: Vec<usize>,
    parsed: Vec<OnceLock<Option<Box<Unit<'a>>>>>,
}

impl<'a> Units<'a> {
    pub(super) fn new(sections: Arc<Sections<'a>>) -> Self {
        let offsets: Vec<_> =
            sections.units().map_while(Result::ok).map(|header| header.offset().0).collect();
        Self { sections, parsed: offsets.iter().map(|_| OnceLock::new()).collect(), offsets }
    }

    pub(super) fn len(&self) -> usize {
        self.offsets.len()
    }

    /// The unit that holds an offset in `.debug_info`.
    pub(super) fn number_at(&self, offset: usize) -> Option<usize> {
        self.offsets.partition_point(|&start| start <= offset).checked_sub(1)
    }

    pub(super) fn get(&self, number: usize) -> Option<&Unit<'a>> {
        self.parsed[number].get_or_init(|| self.parse(number).map(Box::new)).as_deref()
    }

    pub(super) fn entry_at(&self, offset: usize) -> Option<(&Unit<'a>, UnitOffset)> {
        let unit = self.get(self.number_at(offset)?)?;
        Some((unit, unit.local(offset)?))
    }

    /// A unit's code. The unit is not kept, since most that are asked this are never needed again.
    pub(super) fn ranges(&self, number: usize) -> Vec<Range<u64>> {
        let ranges = self.parse(number).and_then(|unit| self.sections.unit_ranges(&unit.header).ok());
        ranges.into_iter().flatten().map_while(Result::ok).filter_map(live).collect()
    }

    fn parse(&self, number: usize) -> Option<Unit<'a>> {
        Unit::new(&self.sections, self.sections.unit_header(DebugInfoOffset(self.offsets[number])).ok()?)
    }
}

pub(super) struct Unit<'a> {
    pub sections: Arc<Sections<'a>>,
    pub header: gimli::Unit<Reader<'a>>,
    pub line_table: Option<DebugLineOffset>,
    /// The unit in a `.dwo` or `.dwp`, if this one is a skeleton.
    pub split: OnceLock<Option<Box<Unit<'a>>>>,
    pub functions: Functions,
    pub lines: OnceLock<Lines>,
    pub names: RwLock<HashMap<Reference, Option<Arc<str>>>>,
}

impl<'a> Unit<'a> {
    /// Reads the root entry. `gimli::Unit::new` would parse the line table's header as well.
    pub(super) fn new(sections: &Arc<Sections<'a>>, header: UnitHeader<Reader<'a>>) -> Option<Self> {
        let abbreviations = sections.abbreviations(&header).ok()?;
        let root = header.entry(&abbreviations, header.root_offset()).ok()?;
        let (encoding, file_type) = (header.encoding(), sections.file_type);
        let mut unit = gimli::Unit {
            abbreviations,
            name: None,
            comp_dir: None,
            low_pc: 0,
            str_offsets_base: gimli::DebugStrOffsetsBase::default_for_encoding_and_file(encoding, file_type),
            addr_base: gimli::DebugAddrBase(0),
            loclists_base: gimli::DebugLocListsBase::default_for_encoding_and_file(encoding, file_type),
            rnglists_base: gimli::DebugRngListsBase::default_for_encoding_and_file(encoding, file_type),
            line_program: None,
            dwo_id: None,
            header,
        };
        if let UnitType::Skeleton(id) | UnitType::SplitCompilation(id) = unit.header.type_() {
            unit.dwo_id = Some(id);
        }
        let mut line_table = None;
        for attribute in root.attrs() {
            match attribute.value() {
                AttributeValue::DebugStrOffsetsBase(base) => unit.str_offsets_base = base,
                AttributeValue::DebugAddrBase(base) => unit.addr_base = base,
                AttributeValue::DebugRngListsBase(base) => unit.rnglists_base = base,
                AttributeValue::DebugLocListsBase(base) => unit.loclists_base = base,
                AttributeValue::DwoId(id) => unit.dwo_id = Some(id),
                AttributeValue::DebugLineRef(offset) => line_table = Some(offset),
                _ => {}
            }
        }
        let string = |name| sections.attr_string(&unit, root.attr_value(name)?).ok();
        (unit.name, unit.comp_dir) = (string(gimli::DW_AT_name), string(gimli::DW_AT_comp_dir));
        let low_pc = root.attr_value(gimli::DW_AT_low_pc);
        unit.low_pc = low_pc.and_then(|value| sections.attr_address(&unit, value).ok()?).unwrap_or(0);
        Some(Self {
            sections: sections.clone(),
            header: unit,
            line_table,
            split: OnceLock::new(),
            functions: Functions::default(),
            lines: OnceLock::new(),
            names: RwLock::default(),
        })
    }

    pub(super) fn is_split(&self) -> bool {
        self.sections.file_type == DwarfFileType::Dwo
    }

    /// An offset in `.debug_info`, if it lies in this unit.
    pub(super) fn local(&self, offset: usize) -> Option<UnitOffset> {
        DebugInfoOffset(offset).to_unit_offset(&self.header.header)
    }

    pub(super) fn string(&self, value: AttributeValue<Reader<'a>>) -> Option<&'a [u8]> {
        self.sections.attr_string(&self.header, value).ok().map(|string| string.slice())
    }
}

/// A range, unless it is that of code which the linker dropped and so left at address zero.
pub(super) fn live(range: gimli::Range) -> Option<Range<u64>> {
    (range.begin != 0 && range.begin < range.end).then_some(range.begin..range.end)
}
