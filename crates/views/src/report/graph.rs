//! Call graphs as text: a tree, a list of stacks, or folded lines.

use std::io::Write;

use ferf_analysis::{CallGraph, Function, GraphKey, GraphNode, Line, Weight};

use super::columns::{Wording, inlined_mark};
use super::{GraphMode, GraphStyle, GraphValue};
use crate::digits::{self, pad};
use crate::source_line;

const MARGIN: usize = 12;
const BAR: &[u8; 11] = b"|          ";
const NO_BAR: &[u8; 11] = b"           ";

pub(super) struct GraphText<'a> {
    pub out: &'a mut Vec<u8>,
    pub wording: Wording<'a>,
    pub style: GraphStyle,
    pub graph: &'a CallGraph<'a>,
    /// The period of all the event's samples.
    pub total: u64,
}

/// Siblings that are being printed.
struct Siblings<'a> {
    left: &'a [usize],
    /// What their percentages are of, and what of that they have not yet accounted for.
    whole: Weight,
    rest: Weight,
    /// The length of the indentation before their own bar.
    indent: usize,
}

impl<'a> GraphText<'a> {
    pub fn write(&mut self) {
        match self.style.mode {
            GraphMode::Graph | GraphMode::Fractal => self.tree(),
            GraphMode::Flat | GraphMode::Folded => self.stacks(),
        }
    }

    fn shown(&self, nodes: &'a [usize]) -> &'a [usize] {
        &nodes[..nodes.len().min(self.style.limit.unwrap_or(usize::MAX))]
    }

    fn tree(&mut self) {
        let (start, nodes) = (self.out.len(), &self.graph.nodes);
        let (mut parent, mut margin) = (&nodes[0], MARGIN);
        // A single branch with all of the row's weight needs no percentage.
        if let [only] = parent.children[..]
            && nodes[only].total.period == parent.total.period
        {
            parent = &nodes[only];
            let repeats_row = self.wording.spec.columns.first().is_some_and(|column| column.name == "symbol");
            for (index, level) in parent
                .levels
                .iter()
                .skip(repeats_row.into())
                .take(self.style.limit.unwrap_or(usize::MAX))
                .enumerate()
            {
                pad(self.out, margin);
                if index == 0 {
                    self.out.extend_from_slice(b"|\n");
                    pad(self.out, margin);
                    self.out.extend_from_slice(b"---");
                    margin += 3;
                }
                self.level(level);
                self.out.push(b'\n');
            }
        }
        self.branches(parent, margin);
        if self.out.len() > start {
            self.out.push(b'\n');
        }
    }

    fn branches(&mut self, top: &'a GraphNode<'a>, margin: usize) {
        let (nodes, is_fractal) = (&self.graph.nodes, self.style.mode == GraphMode::Fractal);
        let all = Weight { period: self.total, samples: 0 };
        let whole = if is_fractal { nodes[0].total } else { all };
        let mut indent = vec![b' '; margin];
        let mut open = vec![Siblings { left: self.shown(&top.children), whole, rest: whole, indent: margin }];
        while let Some(siblings) = open.last_mut() {
            indent.truncate(siblings.indent);
            let Some((&id, left)) = siblings.left.split_first() else {
                if is_fractal && siblings.rest.period != 0 && siblings.rest != siblings.whole {
                    self.branch_start(&indent, false, siblings.rest, siblings.whole.period);
                    self.out.extend_from_slice(b"[...]\n");
                }
                open.pop();
                continue;
            };
            let node = &nodes[id];
            siblings.left = left;
            siblings.rest -= node.total;
            let has_more = !left.is_empty() || (is_fractal && siblings.rest.period != 0);
            self.out.extend_from_slice(&indent);
            self.out.extend_from_slice(BAR);
            self.out.push(b'\n');
            self.branch_start(&indent, has_more, node.total, siblings.whole.period);
            indent.extend_from_slice(if has_more { BAR } else { NO_BAR });
            for (index, level) in node.levels.iter().enumerate() {
                self.out.extend_from_slice(if index == 0 { &[] } else { &indent });
                self.level(level);
                self.out.push(b'\n');
            }
            let whole = if is_fractal { node.beyond } else { all };
            open.push(Siblings {
                left: self.shown(&node.children),
                whole,
                rest: whole,
                indent: indent.len(),
            });
        }
    }

    fn branch_start(&mut self, indent: &[u8], has_more: bool, weight: Weight, whole: u64) {
        self.out.extend_from_slice(indent);
        self.out.extend_from_slice(if has_more { b"|--" } else { b" --" });
        self.value(weight, whole);
        self.out.extend_from_slice(b"--");
    }

    /// Each stack that ends in the graph, heaviest first.
    fn stacks(&mut self) {
        let nodes = &self.graph.nodes;
        let least = ((self.total as f64 * (self.style.min_percent / 100.0)) as u64).max(1);
        let mut parents = vec![0; nodes.len()];
        nodes
            .iter()
            .enumerate()
            .for_each(|(id, node)| node.children.iter().for_each(|&child| parents[child] = id));
        let ending = |id: usize| {
            let mut weight = nodes[id].total;
            weight -= nodes[id].beyond;
            weight
        };
        let mut ends: Vec<usize> = (1..nodes.len()).filter(|&id| ending(id).period >= least).collect();
        ends.sort_by_key(|&id| std::cmp::Reverse(ending(id).period));
        let separator = self.wording.spec.separator.as_deref().unwrap_or(";");
        let (first, next, last) = match self.style.mode {
            GraphMode::Flat => ("\n                ", "\n                ", "\n\n"),
            _ => (" ", separator, "\n"),
        };
        for &end in ends.iter().take(self.style.limit.unwrap_or(usize::MAX)) {
            pad(self.out, if self.style.mode == GraphMode::Flat { 11 } else { 0 });
            self.value(ending(end), self.total);
            let path: Vec<usize> =
                std::iter::successors(Some(end), |&id| (id != 0).then(|| parents[id])).collect();
            for (index, level) in path.iter().rev().flat_map(|&id| &nodes[id].levels).enumerate() {
                self.out.extend_from_slice(if index == 0 { first } else { next }.as_bytes());
                self.level(level);
            }
            self.out.extend_from_slice(last.as_bytes());
        }
    }

    fn value(&mut self, weight: Weight, whole: u64) {
        match self.style.value {
            GraphValue::Percent => {
                digits::hundredths(self.out, digits::percent(weight.period, whole), 0);
                self.out.push(b'%');
            }
            GraphValue::Period => digits::decimal(self.out, weight.period, 0),
            GraphValue::Count => digits::decimal(self.out, weight.samples, 0),
        }
    }

    fn level(&mut self, &(function, line): &(Function<'_>, Option<&Line>)) {
        match (function.name, function.address.unwrap_or(function.offset)) {
            (Ok(name), _) => self.out.extend_from_slice(name.as_bytes()),
            (Err(_), 0) => return self.out.push(b'0'),
            (Err(_), address) => return digits::hex(self.out, address),
        }
        if let Some(line) =
            line.filter(|line| self.style.key == GraphKey::Address || matches!(line, Line::Known(..)))
        {
            let _ = write!(
                self.out,
                " {}",
                source_line::text(line, Some(""), "", self.wording.spec.full_source_path)
            );
        }
        self.out.extend_from_slice(inlined_mark(function).as_bytes());
    }
}
