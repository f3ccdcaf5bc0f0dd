//! A profile regrouped by sort keys: the rows of a report.

mod classes;
mod graph;
mod sort_key;

use std::cmp::Reverse;

use foldhash::HashMap;
use rayon::prelude::*;

use self::classes::{Classes, UNWANTED};
pub use self::graph::{CallGraph, GraphKey, GraphNode, GraphSpec, Threshold};
pub(crate) use self::sort_key::comm_text;
pub use self::sort_key::{CodeKey, SortKey, Value};
use crate::call_tree::{CallTree, Direction, Grower, Move, NO_NODE};

use crate::profile::Key;
use crate::{Names, Profile, Weight};

const NO_ROW: u32 = u32::MAX;

/// The shape of a table.
#[derive(Clone, Debug, Default)]
pub struct TableSpec {
    /// The columns that tell rows apart.
    pub keys: Vec<SortKey>,
    /// Whether callers get rows too, with the weight of all that they call.
    pub children: bool,
    /// The call graph to be had for each row.
    pub graph: Option<GraphSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RowKey {
    scope: u32,
    place: u32,
    target: u32,
}

/// A row's weights for one event.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cell {
    /// The samples taken in the row's own code.
    pub own: Weight,
    /// Those, and the samples that have the row's code on their stack. Zero unless children were asked for.
    pub children: Weight,
}

/// The rows for one event, or for a group of them side by side.
pub struct Table<'a> {
    profile: &'a Profile,
    names: &'a Names,
    spec: &'a TableSpec,
    events: &'a [usize],
    classes: Classes,
    keys: Vec<RowKey>,
    /// The first row of each place. Most have no other, and those need no hashing.
    first_rows: Vec<u32>,
    other_rows: HashMap<RowKey, u32>,
    /// One for each event of each row.
    cells: Vec<Cell>,
    /// The longest stack that each row's call graph holds.
    depths: Vec<u32>,
    /// The first event's stacks; only if children were asked for.
    tree: CallTree,
    /// Pairs of a row and an index into the profile's entries, sorted: the first event's own samples.
    own_entries: Vec<(u32, u32)>,
    /// Pairs of a row and a node, sorted: where its code first stands on a stack in `tree`.
    first_nodes: Vec<(u32, u32)>,
    order: Vec<u32>,
}

/// One row of a [`Table`].
#[derive(Clone, Copy)]
pub struct Row<'t> {
    table: &'t Table<'t>,
    id: u32,
}

impl<'a> Table<'a> {
    /// Sums the samples of `events`. Rows are ordered by the first of them.
    pub fn new(profile: &'a Profile, names: &'a Names, spec: &'a TableSpec, events: &'a [usize]) -> Self {
        let mut table = Self {
            profile,
            names,
            spec,
            events,
            classes: profile.pool.install(|| Classes::new(profile, names, spec)),
            keys: Vec::new(),
            first_rows: vec![NO_ROW; names.location_count() as usize],
            other_rows: HashMap::default(),
            cells: Vec::new(),
            depths: Vec::new(),
            tree: CallTree::default(),
            own_entries: Vec::new(),
            first_nodes: Vec::new(),
            order: Vec::new(),
        };
        (0..events.len()).for_each(|column| table.add_event(column));
        profile.pool.install(|| {
            table.own_entries.par_sort_unstable();
            table.first_nodes.par_sort_unstable();
            Self { order: table.sorted_rows(), ..table }
        })
    }

    /// The rows, heaviest first.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.order.iter().map(|&id| Row { table: self, id })
    }

    /// The same rows in the order that is quickest to read.
    pub fn unordered_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let first = self.first_rows.iter().filter(|&&id| id != NO_ROW);
        first.chain(self.other_rows.values()).map(|&id| Row { table: self, id })
    }

    /// Maps the rows in parallel, and hands the results to `take` in order. Few are held at once.
    pub fn map_rows<T: Send, E>(
        &self,
        rows: &[Row<'_>],
        map: impl Fn(&[Row<'_>]) -> T + Sync,
        mut take: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        // Only the first rows are heavy enough for a call graph, and each of those can be long.
        let (mut rest, mut size) = (rows, if self.spec.graph.is_some() { 1 } else { 1024 });
        while !rest.is_empty() {
            let (wave, later) =
                rest.split_at(rest.len().min(size * 8 * self.profile.pool.current_num_threads()));
            let mapped: Vec<T> =
                self.profile.pool.install(|| wave.par_chunks(size).with_max_len(1).map(&map).collect());
            mapped.into_iter().try_for_each(&mut take)?;
            size = if later.first().is_some_and(|row| row.has_graph()) { size } else { 1024 };
            rest = later;
        }
        Ok(())
    }

    fn direction(&self) -> Direction {
        if self.spec.graph.is_none_or(|graph| graph.from_root) {
            Direction::FromRoot
        } else {
            Direction::FromLeaf
        }
    }

    #[inline]
    fn row(&mut self, key: RowKey) -> u32 {
        let (next, first) = (self.keys.len() as u32, &mut self.first_rows[key.place as usize]);
        let id = match self.keys.get(*first as usize) {
            Some(known) if *known == key => *first,
            Some(_) => *self.other_rows.entry(key).or_insert(next),
            None => {
                *first = next;
                next
            }
        };
        if id == next {
            self.keys.push(key);
            self.depths.push(0);
            self.cells.extend(self.events.iter().map(|_| Cell::default()));
        }
        id
    }

    fn cell(&mut self, row: u32, column: usize) -> &mut Cell {
        &mut self.cells[row as usize * self.events.len() + column]
    }

    fn own_key(&self, key: &Key) -> RowKey {
        let location = |frame: u32| self.names.own_location(frame);
        RowKey {
            scope: self.classes.scopes[key.context as usize],
            place: self.classes.places[location(key.instruction) as usize],
            target: if self.profile.detail.branches {
                self.classes.targets[location(key.innermost) as usize]
            } else {
                0
            },
        }
    }

    fn add_event(&mut self, column: usize) {
        let profile = self.profile;
        let mut grower = Grower::new(profile, self.names, None, self.direction());
        let mut ends = Vec::new();
        for (index, (key, weight)) in (0..).zip(&profile.entries) {
            if profile.event_of(key) != self.events[column] {
                continue;
            }
            let row_key = self.own_key(key);
            let end = self.spec.children.then(|| grower.add(row_key.scope, key, *weight));
            if row_key.place == UNWANTED {
                continue;
            }
            let row = self.row(row_key);
            self.cell(row, column).own += *weight;
            ends.extend(end.map(|end| (end, row, index)));
            if column == 0 && self.spec.graph.is_some() {
                self.own_entries.push((row, index));
            }
        }
        if self.spec.children {
            let tree = grower.finish();
            self.add_children(&tree, &ends, column);
            if column == 0 {
                self.tree = tree;
            }
        }
    }

    /// Gives each row the weight of the stacks that hold its code, once each however often it recurs.
    /// `ends` has the node, the row and the entry of each sample, whose own code may not be on its stack.
    fn add_children(&mut self, tree: &CallTree, ends: &[(u32, u32, u32)], column: usize) {
        let (mut first_end, mut next_end) = (vec![NO_NODE; tree.nodes.len()], vec![NO_NODE; ends.len()]);
        for (index, &(node, ..)) in (0..).zip(ends) {
            next_end[index as usize] = std::mem::replace(&mut first_end[node as usize], index);
        }
        let keeps_graph = column == 0 && self.spec.graph.is_some();
        let mut on_stack = vec![0_u32; self.classes.places.len()];
        for root in tree.roots() {
            let (scope, mut depth) = (tree.nodes[root as usize].step, 0);
            for step in tree.walk(root) {
                let (Move::Enter(id) | Move::Leave(id)) = step;
                if id == root {
                    continue;
                }
                let node = &tree.nodes[id as usize];
                let place = self.classes.places[node.step as usize];
                let count = on_stack.get_mut(place as usize);
                if let Move::Leave(_) = step {
                    count.into_iter().for_each(|count| *count -= 1);
                    depth -= 1;
                    continue;
                }
                depth += 1;
                if count.is_some_and(|count| std::mem::replace(count, *count + 1) == 0) {
                    let row = self.row(RowKey { scope, place, target: 0 });
                    self.cell(row, column).children += node.total;
                    if keeps_graph {
                        self.depths[row as usize] = self.depths[row as usize].max(node.height);
                        self.first_nodes.push((row, id));
                    }
                }
                let mut end = first_end[id as usize];
                while let Some(&(_, row, entry)) = ends.get(end as usize) {
                    if on_stack[self.keys[row as usize].place as usize] == 0 {
                        let (_, weight) = self.profile.entries[entry as usize];
                        self.cell(row, column).children += weight;
                    }
                    if keeps_graph {
                        self.depths[row as usize] = self.depths[row as usize].max(depth);
                    }
                    end = next_end[end as usize];
                }
            }
        }
    }

    /// As perf orders rows: by weight, with a caller before what it calls, and then by name.
    fn sorted_rows(&self) -> Vec<u32> {
        let cells = |id: u32| Row { table: self, id }.cells();
        let periods = |id: u32, weight: fn(&Cell) -> Weight| {
            cells(id).iter().map(move |cell| Reverse(weight(cell).period))
        };
        let depth = |id: u32| {
            self.depths[id as usize] ^ if self.direction() == Direction::FromRoot { u32::MAX } else { 0 }
        };
        let ranks = |id: u32| self.classes.ranks(&self.spec.keys, self.keys[id as usize], self.names);
        let compare = |a: u32, b: u32| {
            (periods(a, |cell| cell.children).cmp(periods(b, |cell| cell.children)))
                .then_with(|| depth(a).cmp(&depth(b)))
                .then_with(|| periods(a, |cell| cell.own).cmp(periods(b, |cell| cell.own)))
                .then_with(|| ranks(a).cmp(ranks(b)))
        };
        // The start of that order, held beside each row, settles nearly every comparison without a cache miss.
        let is_brief = self.events.len() == 1 && self.names.are_coarse();
        let brief = |id: u32| {
            let (cell, mut ranks) = (cells(id)[0], ranks(id).map(|rank| rank.0));
            let ranks: [u64; 3] = std::array::from_fn(|_| ranks.next().unwrap_or(0));
            if is_brief {
                (Reverse(cell.children.period), depth(id), Reverse(cell.own.period), ranks)
            } else {
                Default::default()
            }
        };
        let mut rows: Vec<_> = (0..self.keys.len() as u32)
            .into_par_iter()
            .with_min_len(4096)
            .map(|id| (brief(id), id))
            .collect();
        rows.par_sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| compare(a.1, b.1)));
        rows.iter().map(|&(_, id)| id).collect()
    }
}

impl<'t> Row<'t> {
    /// The row's weights, one for each of the table's events.
    pub fn cells(self) -> &'t [Cell] {
        &self.table.cells[self.id as usize * self.table.events.len()..][..self.table.events.len()]
    }

    /// The weight that ranks the row: the first event's, with children if the table has them.
    pub fn weight(self) -> Weight {
        let cell = self.cells()[0];
        if self.table.spec.children { cell.children } else { cell.own }
    }

    /// The row's values, one for each sort key.
    #[inline]
    pub fn values(self) -> impl Iterator<Item = Value<'t>> {
        let Table { classes, spec, keys, names, .. } = self.table;
        classes.values(&spec.keys, keys[self.id as usize], names)
    }
}
