//! Stacks merged by their common beginnings.

use foldhash::HashMap;

use crate::profile::Key;
use crate::{FrameId, Names, Profile, Weight};

pub(crate) const NO_NODE: u32 = u32::MAX;

/// The way that stacks are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    FromRoot,
    FromLeaf,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// What the user of the tree made of this level's location; for a root, what it made of the context.
    pub step: u32,
    pub parent: u32,
    pub first_child: u32,
    pub next_sibling: u32,
    /// The stacks that pass through the node or end in it.
    pub total: Weight,
    /// The number of levels in the longest path from here, this one included.
    pub height: u32,
}

/// A forest. Parents come before their children.
#[derive(Default)]
pub(crate) struct CallTree {
    pub nodes: Vec<Node>,
    pub first_root: Option<u32>,
}

/// Grows a [`CallTree`] from a profile's entries.
pub(crate) struct Grower<'a> {
    profile: &'a Profile,
    names: &'a Names,
    /// The step for each location, unless each is its own.
    steps: Option<&'a [u32]>,
    direction: Direction,
    tree: CallTree,
    children: HashMap<(u32, u32), u32>,
    /// The last stack's root, its callers' number, and the node after each of its frames. The next often starts alike.
    last: (u32, u32),
    last_path: Vec<(FrameId, u32)>,
}

impl<'a> Grower<'a> {
    pub fn new(
        profile: &'a Profile,
        names: &'a Names,
        steps: Option<&'a [u32]>,
        direction: Direction,
    ) -> Self {
        let (tree, children) = (CallTree::default(), HashMap::default());
        Self { profile, names, steps, direction, tree, children, last: (NO_NODE, 0), last_path: Vec::new() }
    }

    /// Adds an entry's stack under the root `root`, and returns the node in which it ends.
    pub fn add(&mut self, root: u32, key: &Key, weight: Weight) -> u32 {
        let root = self.child(NO_NODE, root);
        if self.last.0 != root {
            self.last_path.clear();
        }
        let stack = self.profile.stack_of(key);
        let end = match self.direction {
            Direction::FromRoot if self.last == (root, key.callers) => {
                let callers = self.last_path.len() - 1;
                self.descend(root, callers, stack.take(1))
            }
            Direction::FromRoot => self.descend(root, 0, stack.rev()),
            Direction::FromLeaf => self.descend(root, 0, stack),
        };
        self.last = (root, key.callers);
        self.tree.nodes[end as usize].total += weight;
        end
    }

    /// Follows `frames` on from the first `depth` frames of the last stack.
    fn descend(&mut self, root: u32, mut depth: usize, frames: impl Iterator<Item = FrameId>) -> u32 {
        let mut node = depth.checked_sub(1).map_or(root, |above| self.last_path[above].1);
        let is_from_root = self.direction == Direction::FromRoot;
        for frame in frames {
            match self.last_path.get(depth) {
                Some(&(known, next)) if known == frame => node = next,
                _ => {
                    let (levels, steps) = (self.names.levels(frame), self.steps);
                    let step = |node: u32, location: u32| {
                        self.child(node, steps.map_or(location, |steps| steps[location as usize]))
                    };
                    node = if is_from_root { levels.rev().fold(node, step) } else { levels.fold(node, step) };
                    self.last_path.truncate(depth);
                    self.last_path.push((frame, node));
                }
            }
            depth += 1;
        }
        self.last_path.truncate(depth);
        node
    }

    #[inline]
    fn child(&mut self, parent: u32, step: u32) -> u32 {
        let CallTree { nodes, first_root } = &mut self.tree;
        let first =
            nodes.get(parent as usize).map_or(first_root.unwrap_or(NO_NODE), |parent| parent.first_child);
        // The newest child is found without the table, and so stays out of it until it gets a sibling.
        let Some(newest) = nodes.get(first as usize).filter(|newest| newest.step != step) else {
            return if first == NO_NODE { self.push(parent, step, first) } else { first };
        };
        if let Some(&known) = self.children.get(&(parent, step)) {
            return known;
        }
        self.children.insert((parent, newest.step), first);
        self.push(parent, step, first)
    }

    fn push(&mut self, parent: u32, step: u32, next_sibling: u32) -> u32 {
        let CallTree { nodes, first_root } = &mut self.tree;
        let id = nodes.len() as u32;
        nodes.push(Node {
            step,
            parent,
            first_child: NO_NODE,
            next_sibling,
            total: Weight::default(),
            height: 1,
        });
        match nodes.get_mut(parent as usize) {
            Some(parent) => parent.first_child = id,
            None => *first_root = Some(id),
        }
        id
    }

    pub fn finish(mut self) -> CallTree {
        let nodes = &mut self.tree.nodes;
        for id in (0..nodes.len()).rev() {
            let Node { parent, total, height, .. } = nodes[id];
            if let Some(parent) = nodes.get_mut(parent as usize) {
                parent.total += total;
                parent.height = parent.height.max(height + 1);
            }
        }
        self.tree
    }
}

/// A move in a walk through the tree.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Move {
    Enter(u32),
    Leave(u32),
}

impl CallTree {
    pub fn roots(&self) -> impl Iterator<Item = u32> {
        self.siblings(self.first_root.unwrap_or(NO_NODE))
    }

    pub fn children(&self, node: u32) -> impl Iterator<Item = u32> {
        self.siblings(self.nodes[node as usize].first_child)
    }

    fn siblings(&self, first: u32) -> impl Iterator<Item = u32> {
        let existing = |node: u32| (node != NO_NODE).then_some(node);
        std::iter::successors(existing(first), move |&node| existing(self.nodes[node as usize].next_sibling))
    }

    /// Goes depth first through `root` and all below it, without recursion, since stacks can be deep.
    pub fn walk(&self, root: u32) -> impl Iterator<Item = Move> {
        std::iter::successors(Some(Move::Enter(root)), move |&last| match last {
            Move::Enter(node) => Some(self.children(node).next().map_or(Move::Leave(node), Move::Enter)),
            Move::Leave(node) if node == root => None,
            Move::Leave(node) => {
                let Node { parent, next_sibling, .. } = self.nodes[node as usize];
                Some(if next_sibling == NO_NODE { Move::Leave(parent) } else { Move::Enter(next_sibling) })
            }
        })
    }
}
