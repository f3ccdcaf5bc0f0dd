//! A unit's functions by address, and the calls that were inlined into each.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{Abbreviation, AttributeValue, EntriesRaw, UnitOffset};

use super::unit::{Unit, live};
use super::{Reader, Reference};
use crate::ranges::RangeIndex;

#[derive(Default)]
pub(super) struct Functions {
    /// Found by jumping over the children of functions and types, which are most of a unit.
    outer: OnceLock<FunctionList>,
    /// With nested functions and the methods of local classes, such as lambdas.
    all: OnceLock<FunctionList>,
}

struct FunctionList {
    functions: Vec<Function>,
    by_address: RangeIndex<usize>,
}

pub(super) struct Function {
    pub offset: UnitOffset,
    inlined: OnceLock<Box<InlinedCalls>>,
}

struct InlinedCalls {
    /// In the order of their entries, so each is followed by those within it.
    calls: Vec<InlinedCall>,
    by_address: RangeIndex<usize>,
}

pub(super) struct InlinedCall {
    pub callee: Reference,
    pub file: Option<u32>,
    pub line: Option<u32>,
    /// The first call that is not within this one.
    end: usize,
}

impl Functions {
    pub(super) fn at(&self, unit: &Unit<'_>, address: u64) -> Option<&Function> {
        [(&self.outer, true), (&self.all, false)].into_iter().find_map(|(list, jump)| {
            let list = list.get_or_init(|| FunctionList::read(unit, jump));
            list.by_address.at(address).first().map(|&index| &list.functions[index])
        })
    }
}

impl FunctionList {
    /// Lists the functions that have code, as far as the unit can be read.
    fn read(unit: &Unit<'_>, jump: bool) -> Self {
        let (mut functions, mut ranges) = (Vec::new(), Vec::new());
        let mut walk = || -> gimli::Result<()> {
            let mut entries = unit.header.entries_raw(None)?;
            while !entries.is_empty() {
                let offset = entries.next_offset();
                let Some(abbreviation) = entries.read_abbreviation()? else { continue };
                let is_function = abbreviation.tag() == gimli::DW_TAG_subprogram;
                let may_jump = jump && abbreviation.has_children() && !is_scope(abbreviation.tag());
                if !is_function && !may_jump {
                    entries.skip_attributes(abbreviation.attributes())?;
                    continue;
                }
                let entry = Entry::read(&mut entries, abbreviation)?;
                if is_function && entry.add_ranges(unit, functions.len(), &mut ranges) {
                    functions.push(Function { offset, inlined: OnceLock::new() });
                }
                if let Some(sibling) = entry.sibling.filter(|&sibling| may_jump && sibling > offset) {
                    entries = unit.header.entries_raw(Some(sibling))?;
                }
            }
            Ok(())
        };
        let _ = walk();
        Self { functions, by_address: ranges.into_iter().collect() }
    }
}

fn is_scope(tag: gimli::DwTag) -> bool {
    matches!(tag, gimli::DW_TAG_compile_unit | gimli::DW_TAG_namespace | gimli::DW_TAG_module)
}

impl Function {
    /// The inlined calls that are active at `address`, outermost first.
    pub(super) fn calls_at(&self, unit: &Unit<'_>, address: u64) -> Vec<&InlinedCall> {
        let inlined = self.inlined.get_or_init(|| {
            let none = || InlinedCalls { calls: Vec::new(), by_address: [].into_iter().collect() };
            Box::new(InlinedCalls::read(unit, self.offset).unwrap_or_else(|_| none()))
        });
        let (mut chain, mut within) = (Vec::new(), 0..usize::MAX);
        for index in inlined.by_address.at(address) {
            // Code that two calls share is given to the first.
            if within.contains(&index) {
                within = index + 1..inlined.calls[index].end;
                chain.push(&inlined.calls[index]);
            }
        }
        chain
    }
}

impl InlinedCalls {
    fn read(unit: &Unit<'_>, function: UnitOffset) -> gimli::Result<Self> {
        let (mut calls, mut ranges) = (Vec::<InlinedCall>::new(), Vec::new());
        // The calls whose children are being read, with their depths.
        let mut open = Vec::new();
        let mut entries = unit.header.entries_raw(Some(function))?;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            while let Some((index, _)) =
                open.pop_if(|&mut (_, call_depth): &mut (usize, isize)| depth <= call_depth)
            {
                calls[index].end = calls.len();
            }
            if depth <= 0 && offset != function {
                break;
            }
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            if abbreviation.tag() != gimli::DW_TAG_inlined_subroutine {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let entry = Entry::read(&mut entries, abbreviation)?;
            if entry.add_ranges(unit, calls.len(), &mut ranges) {
                open.push((calls.len(), depth));
                let callee = entry.origin.unwrap_or(Reference::Local(offset));
                calls.push(InlinedCall {
                    callee,
                    file: entry.call_file,
                    line: entry.call_line,
                    end: usize::MAX,
                });
            }
        }
        calls.shrink_to_fit();
        Ok(Self { calls, by_address: ranges.into_iter().collect() })
    }
}

/// The attributes that place an entry.
#[derive(Default)]
struct Entry<'a> {
    low_pc: Option<AttributeValue<Reader<'a>>>,
    high_pc: Option<AttributeValue<Reader<'a>>>,
    ranges: Option<AttributeValue<Reader<'a>>>,
    sibling: Option<UnitOffset>,
    origin: Option<Reference>,
    call_file: Option<u32>,
    call_line: Option<u32>,
}

impl<'a> Entry<'a> {
    #[inline]
    fn read(entries: &mut EntriesRaw<'_, Reader<'a>>, abbreviation: &Abbreviation) -> gimli::Result<Self> {
        let mut entry = Self::default();
        let specifications = abbreviation.attributes();
        // Unwanted attributes are skipped in runs, which is several times faster than decoding them.
        let mut unread = 0;
        for (position, &specification) in specifications.iter().enumerate() {
            let mut read = || {
                entries.skip_attributes(&specifications[unread..position])?;
                unread = position + 1;
                entries.read_attribute(specification)
            };
            let number = |value: Option<u64>| value?.try_into().ok();
            match specification.name() {
                gimli::DW_AT_low_pc => entry.low_pc = Some(read()?.raw_value()),
                gimli::DW_AT_high_pc => entry.high_pc = Some(read()?.raw_value()),
                gimli::DW_AT_ranges => entry.ranges = Some(read()?.value()),
                gimli::DW_AT_abstract_origin => entry.origin = Reference::new(read()?.raw_value()),
                gimli::DW_AT_call_file => entry.call_file = number(read()?.udata_value()),
                gimli::DW_AT_call_line => entry.call_line = number(read()?.udata_value()),
                gimli::DW_AT_sibling => {
                    if let AttributeValue::UnitRef(offset) = read()?.raw_value() {
                        entry.sibling = Some(offset);
                    }
                }
                _ => {}
            }
        }
        entries.skip_attributes(&specifications[unread..])?;
        Ok(entry)
    }

    /// Adds the entry's code to `ranges` under `index`, and tells whether it had any.
    fn add_ranges(&self, unit: &Unit<'a>, index: usize, ranges: &mut Vec<(Range<u64>, usize)>) -> bool {
        let before = ranges.len();
        let list = self.ranges.and_then(|value| unit.sections.attr_ranges(&unit.header, value).ok()?);
        let listed = list.into_iter().flatten().map_while(Result::ok);
        ranges.extend(listed.chain(self.single_range(unit)).filter_map(live).map(|range| (range, index)));
        ranges.len() > before
    }

    fn single_range(&self, unit: &Unit<'a>) -> Option<gimli::Range> {
        let address = |value| unit.sections.attr_address(&unit.header, value).ok()?;
        let (begin, high_pc) = (address(self.low_pc?)?, self.high_pc?);
        Some(gimli::Range {
            begin,
            end: address(high_pc).or_else(|| begin.checked_add(high_pc.udata_value()?))?,
        })
    }
}
