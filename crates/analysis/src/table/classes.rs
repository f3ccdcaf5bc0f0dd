//! Sorts contexts and locations into the classes that the sort keys cannot tell apart.

use foldhash::HashMap;

use super::sort_key::{Rank, Ranks, SampleValue};
use super::{CodeKey, GraphKey, RowKey, SortKey, TableSpec, Value};
use crate::intern::{Interner, SliceInterner, ranks};
use crate::{Line, Names, Profile};

/// The place of code that the filter leaves out.
pub(super) const UNWANTED: u32 = u32::MAX;

/// A class of locations goes by the first location in it.
pub(super) struct Classes {
    ranks: Ranks,
    values: Interner<SampleValue>,
    value_ranks: Vec<u32>,
    /// For each class of contexts, an index into `values` for each [`SortKey::Sample`] key.
    scope_values: SliceInterner<u32>,
    /// The class of each context.
    pub scopes: Vec<u32>,
    /// The class of each location under the [`SortKey::Code`] keys.
    pub places: Vec<u32>,
    /// The same under the [`SortKey::Target`] keys.
    pub targets: Vec<u32>,
    /// The same for how a call graph shows it.
    pub labels: Vec<u32>,
}

impl Classes {
    pub fn new(profile: &Profile, names: &Names, spec: &TableSpec) -> Self {
        let (mut values, mut scope_values, mut list) =
            (Interner::default(), SliceInterner::default(), Vec::new());
        let mut scope = |context: &[u64]| {
            list.clear();
            for &key in &spec.keys {
                let SortKey::Sample(dimension) = key else { continue };
                let slot = profile.detail.dimensions.iter().position(|&kept| kept == dimension);
                list.push(values.intern(slot.map_or(SampleValue::Unknown, |slot| {
                    SampleValue::new(dimension, context[1 + slot], profile)
                })));
            }
            scope_values.intern(&list)
        };
        let scopes = profile.contexts.iter().map(&mut scope).collect();
        let code_ranks = Ranks::new(names);
        let classify = |pick: fn(&SortKey) -> Option<CodeKey>, is_wanted: &dyn Fn(u32) -> bool| {
            classify(names, &code_ranks, &spec.keys.iter().filter_map(pick).collect::<Vec<_>>(), is_wanted)
        };
        let targets =
            || classify(|key| if let SortKey::Target(key) = key { Some(*key) } else { None }, &|_| true);
        Self {
            scopes,
            places: classify(
                |key| if let SortKey::Code(key) = key { Some(*key) } else { None },
                &|location| names.is_wanted(location),
            ),
            targets: if profile.detail.branches { targets() } else { Vec::new() },
            labels: spec.graph.map_or_else(Vec::new, |graph| labels(names, graph.key)),
            ranks: code_ranks,
            value_ranks: ranks(&values),
            values,
            scope_values,
        }
    }

    /// Maps a row's value under each key: by its index in `values`, or by its key and a location.
    #[inline]
    fn each_key<T>(
        &self,
        keys: &[SortKey],
        row: RowKey,
        sample: impl Fn(usize) -> T,
        code: impl Fn(CodeKey, u32) -> T,
    ) -> impl Iterator<Item = T> {
        let mut values = self.scope_values[row.scope].iter();
        keys.iter().filter_map(move |&key| match key {
            SortKey::Sample(_) => values.next().map(|&value| sample(value as usize)),
            SortKey::Code(key) => Some(code(key, row.place)),
            SortKey::Target(key) => Some(code(key, row.target)),
        })
    }

    #[inline]
    pub fn values<'a>(
        &'a self,
        keys: &[SortKey],
        row: RowKey,
        names: &'a Names,
    ) -> impl Iterator<Item = Value<'a>> {
        self.each_key(
            keys,
            row,
            |value| self.values[value].borrowed(),
            move |key, location| key.value(location, names),
        )
    }

    #[inline]
    pub fn ranks(&self, keys: &[SortKey], row: RowKey, names: &Names) -> impl Iterator<Item = Rank> {
        self.each_key(
            keys,
            row,
            |value| (self.value_ranks[value].into(), 0),
            move |key, location| self.ranks.of(key, location, names),
        )
    }
}

fn classify(names: &Names, ranks: &Ranks, keys: &[CodeKey], is_wanted: &dyn Fn(u32) -> bool) -> Vec<u32> {
    let is_each_apart = names.are_coarse() && keys.contains(&CodeKey::Symbol);
    let (mut classes, mut firsts, mut list) = (SliceInterner::default(), Vec::new(), Vec::new());
    let class = |location: u32| {
        if !is_wanted(location) {
            return UNWANTED;
        } else if is_each_apart {
            return location;
        }
        list.clear();
        list.extend(keys.iter().map(|&key| ranks.of(key, location, names)));
        let class = classes.intern(&list);
        firsts.resize(classes.len(), location);
        firsts[class as usize]
    };
    (0..names.location_count()).map(class).collect()
}

fn labels(names: &Names, key: GraphKey) -> Vec<u32> {
    let mut firsts = HashMap::default();
    let label = |id: u32| {
        let location = names.location(id);
        let line = location.line.filter(|&line| match key {
            GraphKey::Function => false,
            GraphKey::Line => matches!(names.lines[line as usize], Line::Known(..)),
            GraphKey::Address => true,
        });
        // Inlined functions merge by name, whatever they were inlined into.
        match names.function_key(location.function) {
            function if function.is_inlined => *firsts.entry((None, function.name.ok(), line)).or_insert(id),
            _ if names.are_coarse() => id,
            _ => *firsts.entry((Some(location.function), None, line)).or_insert(id),
        }
    };
    (0..names.location_count()).map(label).collect()
}
