//! The copies of a function, inlined or not, and the statements of a source file.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::Index;
use super::entries::{DebugEntries, Entry, EntryId};
use super::lines::file_path;
use crate::demangle::display_name;

/// Far deeper than compilers nest blocks and inlined calls.
pub(super) const NESTING_LIMIT: usize = 1024;

/// One copy of a function's code.
#[derive(Clone, Debug)]
pub struct Instance {
    /// Its entry.
    pub id: EntryId,
    /// The function's name for the linker; its plain name if it has no other.
    pub stored: String,
    /// Its name with its scopes, demangled.
    pub shown: String,
    /// The file that defines it.
    pub file: Option<Arc<str>>,
    /// The line on which its definition starts.
    pub line: u32,
    /// Its first instruction.
    pub entry: u64,
    /// All its code.
    pub ranges: Vec<Range<u64>>,
    /// Whether it lies within another function.
    pub is_inlined: bool,
}

/// A place at which a statement begins.
#[derive(Clone, Debug)]
pub struct Statement {
    /// Its first instruction.
    pub address: u64,
    /// Its file.
    pub file: Arc<str>,
    /// Its line.
    pub line: u32,
    /// Whether the compiler marks it as the first after a prologue.
    pub ends_prologue: bool,
}

impl DebugEntries {
    /// Every copy of the functions whose plain or stored name is wanted.
    pub fn instances(&self, is_wanted: &dyn Fn(&[u8]) -> bool) -> Vec<Instance> {
        self.with(|index| {
            let mut search = Search { is_wanted, found: Vec::new(), scopes: HashMap::default() };
            (0..index.units.len()).for_each(|unit| _ = search.unit(index, unit));
            let describe = |&id: &EntryId| {
                let entry = index.entry(id).filter(|entry| !is_inlined_back(entry))?;
                let mut instance = instance(&entry)?;
                if let Some(scope) = entry.lineage().find_map(|it| search.scopes.get(&it.id))
                    && instance.stored == instance.shown
                {
                    instance.shown.insert_str(0, scope);
                }
                Some(instance)
            };
            search.found.iter().filter_map(describe).collect()
        })
    }

    /// The function at an address, then the inlined calls that are active there.
    pub fn instances_at(&self, address: u64) -> Vec<Instance> {
        self.with(|index| {
            let scopes =
                std::iter::successors(index.function_at(address), |scope| inner_scope(scope, address));
            let functions =
                scopes.take(NESTING_LIMIT).filter(|scope| scope.tag() != gimli::DW_TAG_lexical_block);
            functions.filter_map(|entry| instance(&entry)).collect()
        })
    }

    /// The statements of the files that are wanted, by address.
    pub fn statements(&self, is_wanted: &dyn Fn(&str) -> bool) -> Vec<Statement> {
        let mut found = Vec::new();
        self.with(|index| {
            (0..index.units.len()).for_each(|unit| _ = index.statements(unit, is_wanted, &mut found))
        });
        found.sort_by_key(|statement| statement.address);
        found
    }

    /// The statements within one copy of a function, by address.
    pub fn statements_in(&self, instance: &Instance) -> Vec<Statement> {
        let mut found = Vec::new();
        self.with(|index| index.statements(instance.id.unit, &|_| true, &mut found));
        found.retain(|it| {
            it.address == instance.entry || instance.ranges.iter().any(|range| range.contains(&it.address))
        });
        found.sort_by_key(|statement| statement.address);
        found
    }
}

impl<'a> Index<'a> {
    pub(super) fn function_at(&self, address: u64) -> Option<Entry<'_, 'a>> {
        self.units_at(address).into_iter().find_map(|unit| {
            let (_, inner) = self.outer_and_inner(unit)?;
            self.entry(EntryId {
                is_in_supplement: false,
                unit,
                offset: inner.functions.at(inner, address)?.offset,
            })
        })
    }

    fn statements(
        &self,
        unit: usize,
        is_wanted: &dyn Fn(&str) -> bool,
        found: &mut Vec<Statement>,
    ) -> Option<()> {
        let unit = self.units.get(unit)?;
        let root = &unit.header;
        let program =
            unit.sections.debug_line.program(unit.line_table?, root.address_size(), root.comp_dir, root.name);
        let mut rows = program.ok()?.rows();
        let path = |file| file_path(unit, rows.header(), file).filter(|path| is_wanted(path));
        let files: Vec<_> = (0..=rows.header().file_names().len() as u64).map(path).collect();
        files.iter().flatten().next()?;
        let mut sequence_start = None;
        while let Some((_, row)) = rows.next_row().ok()? {
            // The linker leaves the code that it drops at address zero.
            let is_live = *sequence_start.get_or_insert(row.address()) != 0;
            if row.end_sequence() {
                sequence_start = None;
            } else if is_live
                && (row.is_stmt() || row.prologue_end())
                && let Some(Some(file)) = files.get(row.file_index() as usize)
            {
                let line = row.line().and_then(|line| line.get().try_into().ok()).unwrap_or(0);
                found.push(Statement {
                    address: row.address(),
                    file: file.clone(),
                    line,
                    ends_prologue: row.prologue_end(),
                });
            }
        }
        Some(())
    }
}

/// The block or inlined call directly within `scope` that is active at an address.
pub(super) fn inner_scope<'i, 'a>(scope: &Entry<'i, 'a>, address: u64) -> Option<Entry<'i, 'a>> {
    let is_scope = |tag| matches!(tag, gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine);
    scope.children().into_iter().find(|child| is_scope(child.tag()) && child.covers(address))
}

fn instance(entry: &Entry<'_, '_>) -> Option<Instance> {
    let ranges = entry.ranges();
    let first = ranges.first()?.start;
    let stated = entry
        .address(gimli::DW_AT_entry_pc)
        .or_else(|| first.checked_add(entry.number(gimli::DW_AT_entry_pc)?));
    let stored = entry.text(gimli::DW_AT_linkage_name).or_else(|| entry.text(gimli::DW_AT_name))?;
    // A C library renames its functions for the linker, and is known by the names in its source.
    let shown = if stored.starts_with(b"_Z") || stored.starts_with(b"_R") { None } else { entry.name() };
    Some(Instance {
        id: entry.id,
        stored: String::from_utf8_lossy(stored).into(),
        shown: shown.unwrap_or_else(|| display_name(stored, true).into()),
        file: entry.lineage().find_map(|it| it.file(gimli::DW_AT_decl_file)),
        line: entry.lineage().find_map(|it| it.number(gimli::DW_AT_decl_line)?.try_into().ok()).unwrap_or(0),
        entry: stated.filter(|&address| address != 0).unwrap_or(first),
        ranges,
        is_inlined: entry.tag() == gimli::DW_TAG_inlined_subroutine,
    })
}

/// GCC splits a function in two, and may inline the second half again, as a call from the function's own name.
fn is_inlined_back(entry: &Entry<'_, '_>) -> bool {
    let is_same = |call, declared| {
        entry.number(call).is_some_and(|at| Some(at) == entry.lineage().find_map(|it| it.number(declared)))
    };
    is_same(gimli::DW_AT_call_line, gimli::DW_AT_decl_line)
        && is_same(gimli::DW_AT_call_column, gimli::DW_AT_decl_column)
        && entry.file(gimli::DW_AT_call_file)
            == entry.lineage().find_map(|it| it.file(gimli::DW_AT_decl_file))
}

struct Search<'w> {
    is_wanted: &'w dyn Fn(&[u8]) -> bool,
    found: Vec<EntryId>,
    /// The namespaces and classes around wanted functions. GCC gives those of one file no name for the linker.
    scopes: HashMap<EntryId, String>,
}

impl Search<'_> {
    fn unit(&mut self, index: &Index<'_>, number: usize) -> Option<()> {
        let mut entry = index.root(number)?;
        let mut entries = entry.unit.header.entries_raw(None).ok()?;
        let mut scopes: Vec<(isize, &[u8])> = Vec::new();
        let mut verdicts = HashMap::default();
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            while scopes.pop_if(|(outer, _)| *outer >= depth).is_some() {}
            let tag = abbreviation.tag();
            let is_function = matches!(tag, gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine);
            let is_scope = matches!(
                tag,
                gimli::DW_TAG_namespace | gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type
            );
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            if !is_function && !is_scope {
                continue;
            }
            entry.id.offset = offset;
            entry.unit.header.entries_raw(Some(offset)).ok()?.read_entry(&mut entry.raw).ok()?;
            if is_scope {
                scopes.extend(
                    entry.own(gimli::DW_AT_name).and_then(|name| Some((depth, entry.unit.string(name)?))),
                );
                continue;
            }
            let judge = || {
                let names = [gimli::DW_AT_name, gimli::DW_AT_linkage_name].into_iter();
                names.filter_map(|name| entry.text(name)).any(self.is_wanted)
            };
            let origin = entry.own(gimli::DW_AT_abstract_origin).and_then(super::Reference::new);
            if origin.map_or_else(judge, |origin| *verdicts.entry(origin).or_insert_with(judge)) {
                self.found.push(entry.id);
                if tag == gimli::DW_TAG_subprogram && !scopes.is_empty() {
                    let path = scopes.iter().map(|(_, name)| String::from_utf8_lossy(name) + "::");
                    self.scopes.insert(entry.id, path.collect());
                }
            }
        }
        Some(())
    }
}
