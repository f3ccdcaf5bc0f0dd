//! The variables that are in scope at an instruction.

use super::entries::{DebugEntries, Entry, EntryId};
use super::instances::{Instance, NESTING_LIMIT, inner_scope};
use super::locations::{Base, Location, Point, Unavailable};

/// A parameter, or a local or global variable.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its type, if that is known.
    pub kind: Option<EntryId>,
    /// Where it is.
    pub location: Location,
    /// Whether it is a parameter.
    pub is_parameter: bool,
}

impl DebugEntries {
    /// The first instruction after a function's prologue.
    pub fn prologue_end(&self, function: &Instance) -> Option<u64> {
        let statements = self.statements_in(function);
        let marked = statements.iter().find(|statement| statement.ends_prologue);
        marked.or_else(|| statements.iter().find(|it| it.address > function.entry)).map(|it| it.address)
    }

    /// The variables of `scope` at an address, outermost first, without those that others hide.
    pub fn variables(&self, scope: &Instance, address: u64) -> Vec<Variable> {
        let owner = self.instances_at(address).into_iter().next();
        let prologue = owner.as_ref().map_or(0..0, |it| it.entry..self.prologue_end(it).unwrap_or(it.entry));
        self.with(|index| {
            let function = owner.as_ref().and_then(|owner| index.entry(owner.id));
            let point = Point { address, function: function.as_ref(), is_entry: address == prologue.start };
            let blocks = std::iter::successors(index.entry(scope.id), |outer| {
                inner_scope(outer, address).filter(|inner| inner.tag() == gimli::DW_TAG_lexical_block)
            });
            let is_spill_unknown = (scope.entry..=prologue.end.max(scope.entry)).contains(&address)
                && index.root(scope.id.unit).is_some_and(|root| is_optimized_by_gcc(&root));
            let mut found: Vec<Variable> = Vec::new();
            for entry in blocks.take(NESTING_LIMIT).flat_map(|block| declared_in(&block)) {
                let Some(mut variable) = variable(&entry, &point, address == scope.entry) else { continue };
                if is_in_own_frame(&entry, &variable.location, &point) {
                    if is_spill_unknown && variable.is_parameter {
                        variable.location = Location::Unavailable(Unavailable::NotYetStored);
                    } else if prologue.contains(&address) {
                        variable.location = Location::Unavailable(Unavailable::InPrologue);
                    }
                }
                match found.iter_mut().find(|outer| outer.name == variable.name) {
                    Some(hidden) => *hidden = variable,
                    None => found.push(variable),
                }
            }
            found
        })
    }

    /// The global variables with this name that the code at an address may mean: its own file's, if it has one.
    /// Outer namespaces may be left out of the name.
    pub fn globals(&self, name: &str, address: u64) -> Vec<Variable> {
        self.with(|index| {
            let own = index.units_at(address);
            let in_unit = |unit: usize| {
                let roots = index.root(unit).into_iter();
                let mut found = roots.flat_map(|root| globals_in(root, name)).collect::<Vec<_>>();
                found.retain(|it| own.contains(&unit) || is_visible_elsewhere(it));
                let point = Point { address, function: None, is_entry: false };
                found.iter().filter_map(|entry| variable(entry, &point, false)).collect::<Vec<_>>()
            };
            let mut found: Vec<_> = own.iter().copied().flat_map(in_unit).collect();
            if found.is_empty() {
                found.extend((0..index.units.len()).flat_map(in_unit));
            }
            found.dedup_by(|a, b| a.location == b.location);
            found
        })
    }
}

fn variable(entry: &Entry<'_, '_>, point: &Point<'_, '_, '_>, is_at_start: bool) -> Option<Variable> {
    let is_parameter = entry.tag() == gimli::DW_TAG_formal_parameter;
    let location = point.locate(entry, is_parameter && is_at_start);
    Some(Variable {
        name: entry.name()?,
        kind: entry.declared_type().map(|it| it.id),
        location,
        is_parameter,
    })
}

/// A copy of a block leaves out its static variables, and those that are gone, but they still hide outer ones.
fn declared_in<'i, 'a>(block: &Entry<'i, 'a>) -> Vec<Entry<'i, 'a>> {
    let is_variable = |entry: &Entry<'_, '_>| {
        matches!(entry.tag(), gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable)
            && entry.own(gimli::DW_AT_declaration).is_none()
    };
    let original = block.follow(gimli::DW_AT_abstract_origin).map(|it| it.children()).unwrap_or_default();
    original.into_iter().chain(block.children()).filter(is_variable).collect()
}

/// Whether a location holds only once the function has made its frame and stored the variable there. A list of
/// locations says by itself when it holds, unless the frame base does not.
fn is_in_own_frame(entry: &Entry<'_, '_>, location: &Location, point: &Point<'_, '_, '_>) -> bool {
    let is_listed = entry.own(gimli::DW_AT_location).is_some_and(|value| value.exprloc_value().is_none());
    let Location::Memory(term) = location else { return false };
    match term.base {
        Base::FrameAddress => !is_listed && term.loads.first().unwrap_or(&term.offset).is_negative(),
        Base::Register(_) => !is_listed || point.frame_base().is_ok_and(|frame| frame.base == term.base),
        Base::Load | Base::Zero => false,
    }
}

/// Such code has no prologue that ends at a known statement.
fn is_optimized_by_gcc(root: &Entry<'_, '_>) -> bool {
    let producer = root.text(gimli::DW_AT_producer).unwrap_or_default();
    let level = producer.split(|&byte| byte == b' ').rfind(|word| word.starts_with(b"-O"));
    producer.starts_with(b"GNU") && level.is_some_and(|level| level != b"-O0")
}

/// Rust spreads one crate over many units, and gives a name for the linker to what they share.
fn is_visible_elsewhere(entry: &Entry<'_, '_>) -> bool {
    entry.lineage().any(|it| it.own(gimli::DW_AT_external).or(it.own(gimli::DW_AT_linkage_name)).is_some())
}

fn globals_in<'i, 'a>(root: Entry<'i, 'a>, name: &str) -> Vec<Entry<'i, 'a>> {
    let (mut scopes, mut found, mut declared) = (vec![(root, String::new())], Vec::new(), Vec::new());
    let (suffix, mut completions) = (format!("::{name}"), Vec::new());
    while let Some((scope, path)) = scopes.pop() {
        for child in scope.children() {
            let path = || format!("{path}::{}", child.name().unwrap_or_default());
            match (child.tag(), child.own(gimli::DW_AT_specification)) {
                (gimli::DW_TAG_namespace, _) => scopes.push((child.clone(), path())),
                (gimli::DW_TAG_variable, Some(_)) => completions.push(child),
                (gimli::DW_TAG_variable, None) if path().ends_with(&suffix) => {
                    declared.push(child.id);
                    found.push(child);
                }
                _ => {}
            }
        }
    }
    found.extend(completions.into_iter().filter(|entry| entry.lineage().any(|it| declared.contains(&it.id))));
    found.retain(|entry| {
        entry.own(gimli::DW_AT_declaration).is_none() || entry.own(gimli::DW_AT_const_value).is_some()
    });
    found
}
