//! Sorts contexts and locations into the classes that the sort keys cannot tell apart.

use super::{GraphKey, SortKey, TableSpec, Value};
use crate::intern::{Interner, SliceInterner};
use crate::names::Location;
use crate::{Line, Names, Profile};

/// The class of code that the filter leaves out.
pub(super) const UNWANTED: u32 = u32::MAX;

/// What makes two levels of a call graph the same.
#[derive(PartialEq, Eq, Hash)]
enum Label<'a> {
    Function(u32, Option<&'a Line>),
    /// Inlined functions merge by name, whatever they were inlined into.
    Inlined(&'a str, Option<&'a Line>),
}

/// One level of a stack, as far as the table can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    /// Its class under the [`SortKey::Code`] keys.
    pub place: u32,
    /// The first location that a call graph shows in the same way.
    pub label: u32,
}

#[derive(Default)]
pub(super) struct Classes {
    pub values: Interner<Value>,
    /// Each class is a list of indices into `values`, one for each key of its kind.
    pub lists: SliceInterner<u32>,
    /// The class of each context under the [`SortKey::Sample`] keys.
    pub scopes: Vec<u32>,
    /// The class of each location under the [`SortKey::Target`] keys.
    pub targets: Vec<u32>,
    /// The index in `steps` of each location.
    pub step_of: Vec<u32>,
    pub steps: Interner<Step>,
}

impl Classes {
    pub fn new(profile: &Profile, names: &Names, spec: &TableSpec) -> Self {
        let mut classes = Self::default();
        let mut list = Vec::new();
        for context in profile.contexts.iter() {
            let scope =
                classes.class(spec, &mut list, |key| {
                    let SortKey::Sample(dimension) = key else { return None };
                    let slot = profile.detail.dimensions.iter().position(|&kept| kept == dimension);
                    Some(slot.map_or(Value::Unknown, |slot| {
                        Value::of_sample(dimension, context[1 + slot], profile)
                    }))
                });
            classes.scopes.push(scope);
        }
        let mut labels = foldhash::HashMap::default();
        for (id, location) in (0..).zip(names.locations.iter()) {
            let mut class = |classes: &mut Self, is_target: bool| {
                classes.class(spec, &mut list, |key| match (key, is_target) {
                    (SortKey::Code(key), false) | (SortKey::Target(key), true) => {
                        Some(Value::of_code(key, location, names))
                    }
                    _ => None,
                })
            };
            let place = if names.is_wanted(id) { class(&mut classes, false) } else { UNWANTED };
            if profile.detail.branches {
                let target = class(&mut classes, true);
                classes.targets.push(target);
            }
            let label =
                spec.graph.map_or(0, |graph| *labels.entry(label(location, graph.key, names)).or_insert(id));
            classes.step_of.push(classes.steps.intern(Step { place, label }));
        }
        classes
    }

    fn class(
        &mut self,
        spec: &TableSpec,
        list: &mut Vec<u32>,
        value: impl Fn(SortKey) -> Option<Value>,
    ) -> u32 {
        list.clear();
        list.extend(spec.keys.iter().filter_map(|&key| value(key)).map(|value| self.values.intern(value)));
        self.lists.intern(list)
    }

    #[inline]
    pub fn step(&self, location: u32) -> Step {
        self.steps[self.step_of[location as usize] as usize]
    }
}

fn label<'a>(location: &'a Location, key: GraphKey, names: &'a Names) -> Label<'a> {
    let line = location.line.as_ref().filter(|line| match key {
        GraphKey::Function => false,
        GraphKey::Line => matches!(line, Line::Known(..)),
        GraphKey::Address => true,
    });
    let function = names.function(location.function);
    match &function.name {
        Ok(name) if function.is_inlined => Label::Inlined(name, line),
        _ => Label::Function(location.function, line),
    }
}
