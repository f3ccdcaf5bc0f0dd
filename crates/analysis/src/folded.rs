//! A profile as distinct stacks of names, for flame graphs and their like.

use std::borrow::Cow;

use crate::call_tree::{CallTree, Direction, Grower};
use crate::intern::Interner;
use crate::table::comm_text;
use crate::{Dimension, Function, Names, Profile, Weight};

/// One distinct stack.
#[derive(Clone, Copy, Debug)]
pub struct FoldedStack<'a> {
    /// The thread's name, if the profile kept it, and then the functions from the outermost in.
    pub names: &'a [&'a str],
    /// How many of the first names are the same as in the previous stack.
    pub shared: usize,
    /// The samples that have exactly this stack.
    pub weight: Weight,
}

/// Visits the distinct stacks of some events, in order of their names.
///
/// Addresses with no name go by their binary's, in brackets. A stack that is lighter than `min_share` of
/// the total is cut where it becomes so, and counts for the part that is left.
pub fn for_each_stack<E>(
    profile: &Profile,
    names: &Names,
    events: &[usize],
    min_share: f64,
    mut visit: impl FnMut(FoldedStack<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let (tree, labels) = grow(profile, names, events);
    let total: f64 = tree.roots().map(|root| tree.nodes[root as usize].total.period as f64).sum();
    let is_shown = |&node: &u32| tree.nodes[node as usize].total.period as f64 >= total * min_share;
    let label = |node: u32| &*labels[tree.nodes[node as usize].step as usize];
    let (mut path, mut shared) = (Vec::new(), 0);
    let mut to_visit: Vec<(u32, usize)> = tree.roots().map(|root| (root, 0)).collect();
    to_visit.sort_by_key(|&(node, _)| std::cmp::Reverse(label(node)));
    while let Some((node, depth)) = to_visit.pop() {
        path.truncate(depth);
        path.push(label(node));
        shared = depth.min(shared);
        let (mut weight, first_child) = (tree.nodes[node as usize].total, to_visit.len());
        for child in tree.children(node).filter(is_shown) {
            weight -= tree.nodes[child as usize].total;
            to_visit.push((child, depth + 1));
        }
        to_visit[first_child..].sort_by_key(|&(node, _)| std::cmp::Reverse(label(node)));
        if weight.samples > 0 {
            visit(FoldedStack { names: &path, shared, weight })?;
            shared = path.len();
        }
    }
    Ok(())
}

/// A tree whose steps are indices into the labels.
fn grow<'a>(profile: &Profile, names: &'a Names, events: &[usize]) -> (CallTree, Vec<Cow<'a, str>>) {
    let (mut labels, mut last) = (Interner::default(), None);
    let mut step = |location: u32| {
        let function = names.function(names.location(location).function);
        // Unnamed addresses come in long runs from one binary.
        let same = last.filter(|&(name, dso, _)| (name, dso) == (function.name.ok(), function.dso));
        last.insert(
            same.unwrap_or_else(|| (function.name.ok(), function.dso, labels.intern(label(function)))),
        )
        .2
    };
    let steps: Vec<u32> = (0..names.location_count()).map(&mut step).collect();
    let comm = profile.detail.dimensions.iter().position(|&dimension| dimension == Dimension::Comm);
    let root_label = |values: &[u64]| {
        comm.map_or_else(|| "all".into(), |slot| comm_text(profile, values[1 + slot]).to_string())
    };
    let roots: Vec<u32> =
        profile.contexts.iter().map(|values| labels.intern(root_label(values).into())).collect();
    let mut grower = Grower::new(profile, names, Some(&steps), Direction::FromRoot);
    for (key, weight) in &profile.entries {
        if events.contains(&profile.event_of(key)) && names.is_wanted(names.own_location(key.instruction)) {
            grower.add(roots[key.context as usize], key, *weight);
        }
    }
    (grower.finish(), labels.into_values())
}

fn label(function: Function<'_>) -> Cow<'_, str> {
    function.name.map_or_else(|_| binary_label(function.dso), Cow::from)
}

/// What code with no name goes by in a stack: its binary's name, in brackets.
pub fn binary_label(dso: &str) -> Cow<'_, str> {
    if dso.starts_with('[') { dso.into() } else { format!("[{dso}]").into() }
}
