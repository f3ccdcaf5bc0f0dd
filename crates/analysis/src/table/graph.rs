//! The call graph under one row. It is built when asked for, and only as deep as its threshold lets it show.
//!
//! As in perf, a sample taken in the row's own code adds its whole stack, and one taken elsewhere adds the
//! part of its stack from the row's code on. The second kind is read from the table's tree. That tree holds
//! the first kind too, so those are subtracted from it.

use super::{Direction, Row, Table};
use crate::intern::SliceInterner;
use crate::profile::NO_FRAME;
use crate::{Function, Line, Weight};

/// What makes two levels of a call graph the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GraphKey {
    /// Their function.
    #[default]
    Function,
    /// Their function and source line.
    Line,
    /// As for lines, and by their offset where there is no line.
    Address,
}

/// The weight below which a branch of a graph is left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Threshold {
    /// A percentage of all the event's samples.
    OfTotal(f64),
    /// A percentage of the branch's siblings and itself.
    OfParent(f64),
}

/// The shape of call graphs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GraphSpec {
    /// Whether they lead from callers to callees.
    pub from_root: bool,
    /// What merges levels.
    pub key: GraphKey,
    /// What is left out.
    pub threshold: Threshold,
}

/// A run of levels that the same samples pass through.
#[derive(Clone, Debug, Default)]
pub struct GraphNode<'t> {
    /// Each level's function, and its line if the graph's key has lines.
    pub levels: Vec<(Function<'t>, Option<&'t Line>)>,
    /// The samples that pass through it.
    pub total: Weight,
    /// Those that go on beyond it, whether or not their branches are shown.
    pub beyond: Weight,
    /// The branches that are heavy enough, heaviest first, as indices into the graph's nodes.
    pub children: Vec<usize>,
}

/// A row's call graph. The first node is its root, and has no levels.
#[derive(Clone, Debug)]
pub struct CallGraph<'t> {
    /// Every node, each after its parent.
    pub nodes: Vec<GraphNode<'t>>,
}

/// Some stacks, at the level that they have been followed to.
#[derive(Clone, Copy)]
struct Cursor {
    label: u32,
    /// Negated, for stacks that are taken out of a subtree.
    weight: Weight,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Subtree(u32),
    Path { path: u32, depth: u32 },
}

impl<'t> Row<'t> {
    pub(super) fn has_graph(self) -> bool {
        self.table
            .spec
            .graph
            .is_some_and(|spec| self.weight().period >= self.least_weight(spec.threshold, self.weight()))
    }

    fn least_weight(self, threshold: Threshold, siblings: Weight) -> u64 {
        match threshold {
            Threshold::OfTotal(percent) => {
                (self.table.profile.totals[self.table.events[0]].period as f64 * (percent / 100.0)) as u64
            }
            Threshold::OfParent(percent) => (siblings.period as f64 * (percent / 100.0)).ceil() as u64,
        }
    }

    /// The row's call graph for the table's first event, unless the table has none or the row is too light.
    pub fn call_graph(self) -> Option<CallGraph<'t>> {
        let spec = self.table.spec.graph.filter(|_| self.has_graph())?;
        let (follower, cursors) = Follower::start(self);
        let mut nodes = vec![GraphNode { total: self.weight(), ..GraphNode::default() }];
        // Each entry is a node, and the sorted cursors for the level after it.
        let mut open = vec![(0, cursors)];
        while let Some((node, mut cursors)) = open.pop() {
            let mut branches = split(&cursors);
            while node != 0 && branches.len() == 1 && branches[0].1 == nodes[node].total {
                nodes[node].levels.push(follower.level(cursors[branches[0].0.start].label, spec.key));
                cursors = follower.advance(&cursors[branches[0].0.clone()]);
                branches = split(&cursors);
            }
            branches.iter().for_each(|(_, weight)| nodes[node].beyond += *weight);
            let least = self.least_weight(spec.threshold, nodes[node].beyond);
            branches.retain(|(_, weight)| weight.period >= least);
            // perf shows equal branches by falling address, which is the order of the labels reversed.
            branches.sort_by_key(|(range, weight)| std::cmp::Reverse((weight.period, range.start)));
            for (range, total) in branches {
                let (child, levels) =
                    (nodes.len(), vec![follower.level(cursors[range.start].label, spec.key)]);
                nodes[node].children.push(child);
                nodes.push(GraphNode { levels, total, ..GraphNode::default() });
                open.push((child, follower.advance(&cursors[range])));
            }
        }
        Some(CallGraph { nodes })
    }
}

/// The runs of cursors with one label, and their weights, less those that cancel out.
fn split(cursors: &[Cursor]) -> Vec<(std::ops::Range<usize>, Weight)> {
    let mut start = 0;
    let runs = cursors.chunk_by(|a, b| a.label == b.label).map(|run| {
        let mut weight = Weight::default();
        run.iter().for_each(|cursor| weight += cursor.weight);
        start += run.len();
        (start - run.len()..start, weight)
    });
    runs.filter(|(_, weight)| weight.samples != 0).collect()
}

struct Follower<'t> {
    table: &'t Table<'t>,
    /// The distinct stacks of the row's own samples, as locations.
    paths: SliceInterner<u32>,
}

impl<'t> Follower<'t> {
    fn start(row: Row<'t>) -> (Self, Vec<Cursor>) {
        let table = row.table;
        let of_row = |pairs: &'t [(u32, u32)]| {
            let pairs = &pairs[pairs.partition_point(|pair| pair.0 < row.id)..];
            pairs.iter().take_while(move |pair| pair.0 == row.id).map(|pair| pair.1)
        };
        let (mut paths, mut weights, mut path) =
            (SliceInterner::default(), Vec::<[Weight; 2]>::new(), Vec::new());
        for (key, weight) in of_row(&table.own_entries).map(|entry| &table.profile.entries[entry as usize]) {
            let locations = table.profile.stack_of(key).flat_map(|frame| table.names.levels(frame));
            path.clear();
            locations.for_each(|location| path.push(location));
            if table.direction() == Direction::FromRoot {
                path.reverse();
            }
            let id = paths.intern(&path) as usize;
            weights.resize(paths.len(), Default::default());
            let [in_tree, in_graph] = &mut weights[id];
            *in_tree += *weight;
            // A sample whose stack is empty stands in the tree as its instruction, but has no graph.
            if key.innermost != NO_FRAME {
                *in_graph += *weight;
            }
        }
        let this = Self { table, paths };
        let mut cursors: Vec<Cursor> = of_row(&table.first_nodes).map(|node| this.subtree(node)).collect();
        let place = table.keys[row.id as usize].place;
        for (path, [in_tree, in_graph]) in (0..).zip(weights) {
            cursors.extend(this.path(path, 0, in_graph));
            let first =
                this.paths[path].iter().position(|&step| table.classes.places[step as usize] == place);
            if let Some(depth) = first.filter(|_| table.spec.children) {
                let mut negated = Weight::default();
                negated -= in_tree;
                cursors.extend(this.path(path, depth as u32, negated));
            }
        }
        cursors.sort_unstable_by_key(|cursor| cursor.label);
        (this, cursors)
    }

    fn subtree(&self, id: u32) -> Cursor {
        let node = &self.table.tree.nodes[id as usize];
        Cursor {
            label: self.table.classes.labels[node.step as usize],
            weight: node.total,
            place: Place::Subtree(id),
        }
    }

    fn path(&self, path: u32, depth: u32, weight: Weight) -> Option<Cursor> {
        let step = *self.paths[path].get(depth as usize)?;
        Some(Cursor {
            label: self.table.classes.labels[step as usize],
            weight,
            place: Place::Path { path, depth },
        })
    }

    /// The cursors for the next level, sorted by label.
    fn advance(&self, cursors: &[Cursor]) -> Vec<Cursor> {
        let mut next = Vec::with_capacity(cursors.len());
        for cursor in cursors {
            match cursor.place {
                Place::Subtree(node) => {
                    next.extend(self.table.tree.children(node).map(|child| self.subtree(child)))
                }
                Place::Path { path, depth } => next.extend(self.path(path, depth + 1, cursor.weight)),
            }
        }
        next.sort_unstable_by_key(|cursor| cursor.label);
        next
    }

    fn level(&self, label: u32, key: GraphKey) -> (Function<'t>, Option<&'t Line>) {
        let names = self.table.names;
        let location = names.location(label);
        let line = location.line.filter(|_| key != GraphKey::Function);
        (names.function(location.function), line.map(|line| &names.lines[line as usize]))
    }
}
