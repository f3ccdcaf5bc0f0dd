//! Inlined calls and source lines from DWARF.
//!
//! An address leads to a unit, a function and that function's inlined calls. Each step is parsed on first
//! use and once only, so threads wait for each other only when they need the very same piece. The
//! addr2line crate cannot be shared between threads, and reads line tables even when only names are wanted.

mod entries;
mod files;
mod functions;
mod instances;
mod lines;
mod locations;
mod types;
mod unit;
mod variables;

use std::sync::{Arc, OnceLock, PoisonError};

use gimli::{AttributeValue, EndianSlice, RunTimeEndian, UnitOffset};

pub use self::entries::{DebugEntries, EntryId};
use self::files::Files;
use self::functions::InlinedCall;
pub use self::instances::{Instance, Statement};
use self::lines::Lines;
pub use self::locations::{Base, Location, Term, Unavailable};
pub use self::types::{Field, Type};
use self::unit::{Unit, Units};
pub use self::variables::Variable;
use crate::demangle::display_name;
use crate::ranges::RangeIndex;
use crate::{Image, SourceFrame};

type Reader<'a> = EndianSlice<'a, RunTimeEndian>;
type Sections<'a> = gimli::Dwarf<Reader<'a>>;

/// How many references are followed from a function to its name. Compilers need three.
const REFERENCE_LIMIT: usize = 16;

self_cell::self_cell!(
    /// One binary's DWARF, by virtual address.
    pub(crate) struct DebugInfo {
        owner: Files,
        #[not_covariant]
        dependent: Index,
    }
);

impl DebugInfo {
    pub(crate) fn load(image: &Image, demangle: bool) -> Option<Self> {
        Some(Self::new(Files::find(image)?, |files| Index::new(files, demangle)))
    }

    pub(crate) fn inlines(&self, address: u64) -> Vec<Arc<str>> {
        self.with_dependent(|files, index| index.inlines(address).filter(|_| !files.is_damaged()))
            .unwrap_or_default()
    }

    pub(crate) fn source(&self, address: u64) -> Vec<SourceFrame> {
        self.with_dependent(|files, index| index.source(address).filter(|_| !files.is_damaged()))
            .unwrap_or_default()
    }
}

/// Where an entry is, as seen from some unit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reference {
    Local(UnitOffset),
    SameFile(usize),
    Supplement(usize),
}

impl Reference {
    fn new(value: AttributeValue<Reader<'_>>) -> Option<Self> {
        match value {
            AttributeValue::UnitRef(offset) => Some(Self::Local(offset)),
            AttributeValue::DebugInfoRef(offset) => Some(Self::SameFile(offset.0)),
            AttributeValue::DebugInfoRefSup(offset) => Some(Self::Supplement(offset.0)),
            _ => None,
        }
    }
}

struct Index<'a> {
    files: &'a Files,
    units: Units<'a>,
    /// The units that dwz moved to a file shared between binaries.
    supplement: Option<Units<'a>>,
    /// Unit numbers by address, as `.debug_aranges` lists them.
    listed: RangeIndex<usize>,
    is_listed: Vec<bool>,
    /// The same for the units that it leaves out, which by default are all of clang's.
    unlisted: OnceLock<RangeIndex<usize>>,
    demangle: bool,
}

/// The function at an address.
struct Found<'i, 'a> {
    /// The unit that has the line table: the skeleton, if the DWARF is split.
    outer: &'i Unit<'a>,
    /// The unit that has the entries.
    unit: &'i Unit<'a>,
    function: UnitOffset,
    /// Outermost first.
    calls: Vec<&'i InlinedCall>,
}

impl<'a> Index<'a> {
    fn new(files: &'a Files, demangle: bool) -> Self {
        let sections = files.sections();
        let supplement = sections.sup.clone().map(Units::new);
        let units = Units::new(Arc::new(sections));
        let mut is_listed = vec![false; units.len()];
        let mut listed = Vec::new();
        for header in units.sections.debug_aranges.headers().map_while(Result::ok) {
            let Some(number) = units.number_at(header.debug_info_offset().0) else { continue };
            for entry in header.entries().map_while(Result::ok) {
                is_listed[number] = true;
                listed.extend(unit::live(entry.range()).map(|range| (range, number)));
            }
        }
        Self {
            files,
            units,
            supplement,
            listed: listed.into_iter().collect(),
            is_listed,
            unlisted: OnceLock::new(),
            demangle,
        }
    }

    fn units_at(&self, address: u64) -> Vec<usize> {
        let listed = self.listed.at(address);
        if !listed.is_empty() {
            return listed;
        }
        let index_unlisted = || {
            let numbers = (0..self.units.len()).filter(|&number| !self.is_listed[number]);
            let ranges = |number| self.units.ranges(number).into_iter().map(move |range| (range, number));
            numbers.flat_map(ranges).collect()
        };
        self.unlisted.get_or_init(index_unlisted).at(address)
    }

    /// A unit, and the one that has its entries: itself, unless it is a skeleton.
    fn outer_and_inner(&self, number: usize) -> Option<(&Unit<'a>, &Unit<'a>)> {
        let outer = self.units.get(number)?;
        let split =
            outer.split.get_or_init(|| self.files.split_unit(outer, number, self.units.len()).map(Box::new));
        Some((outer, split.as_deref().unwrap_or(outer)))
    }

    fn find(&self, address: u64) -> Option<Found<'_, 'a>> {
        self.units_at(address).into_iter().find_map(|number| {
            let (outer, unit) = self.outer_and_inner(number)?;
            let function = unit.functions.at(unit, address)?;
            Some(Found { outer, unit, function: function.offset, calls: function.calls_at(unit, address) })
        })
    }

    fn inlines(&self, address: u64) -> Option<Vec<Arc<str>>> {
        let Found { unit, calls, .. } = self.find(address)?;
        let name = |call: &&InlinedCall| self.name(unit, call.callee).unwrap_or_else(|| "??".into());
        Some(calls.iter().rev().map(name).collect())
    }

    fn source(&self, address: u64) -> Option<Vec<SourceFrame>> {
        let Some(Found { outer, unit, function, calls }) = self.find(address) else {
            // Assembly may have lines but no functions.
            return self.units_at(address).into_iter().find_map(|number| {
                let (file, line) = self.lines(self.units.get(number)?).at(address)?;
                Some(vec![SourceFrame { function: None, file, line: Some(line), text: None }])
            });
        };
        let lines = self.lines(outer);
        let leaf = lines.at(address).map_or((None, None), |(file, line)| (file, Some(line)));
        let call_sites =
            calls.iter().rev().map(|call| (call.file.and_then(|file| lines.file(file)), call.line));
        let functions = calls.iter().rev().map(|call| call.callee).chain([Reference::Local(function)]);
        let frame = |(function, (file, line))| SourceFrame {
            function: self.name(unit, function),
            file,
            line,
            text: None,
        };
        Some(functions.zip([leaf].into_iter().chain(call_sites)).map(frame).collect())
    }

    fn lines<'i>(&self, unit: &'i Unit<'a>) -> &'i Lines {
        unit.lines.get_or_init(|| Lines::read(unit, self.files.debug_line()).unwrap_or_default())
    }

    fn name(&self, unit: &Unit<'a>, function: Reference) -> Option<Arc<str>> {
        if let Some(name) = unit.names.read().unwrap_or_else(PoisonError::into_inner).get(&function) {
            return name.clone();
        }
        let name = self.raw_name(unit, function).map(|raw| display_name(raw, self.demangle).into());
        unit.names.write().unwrap_or_else(PoisonError::into_inner).insert(function, name.clone());
        name
    }

    /// The linkage name of an entry or of those that it completes; failing that, the first plain name.
    fn raw_name<'i>(&'i self, mut unit: &'i Unit<'a>, function: Reference) -> Option<&'a [u8]> {
        let (mut file, mut next, mut plain) = (&self.units, Some(function), None);
        for _ in 0..REFERENCE_LIMIT {
            let offset;
            (unit, offset) = match next {
                None => break,
                Some(Reference::Local(offset)) => (unit, offset),
                Some(Reference::SameFile(offset)) if unit.is_split() => (unit, unit.local(offset)?),
                Some(Reference::SameFile(offset)) => file.entry_at(offset)?,
                Some(Reference::Supplement(offset)) => {
                    file = self.supplement.as_ref()?;
                    file.entry_at(offset)?
                }
            };
            let entry = unit.header.entry(offset).ok()?;
            let string = |name| unit.string(entry.attr_value(name)?);
            if let Some(linkage) = string(gimli::DW_AT_linkage_name) {
                return Some(linkage);
            }
            plain = plain.or_else(|| string(gimli::DW_AT_name));
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            next = origin.or_else(|| entry.attr_value(gimli::DW_AT_specification)).and_then(Reference::new);
        }
        plain
    }
}
