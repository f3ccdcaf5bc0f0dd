//! Finds all the address ranges that hold an address, however they nest or overlap.

use std::ops::Range;

struct Node<T> {
    range: Range<u64>,
    /// The greatest end in the subtree of which this node is the root.
    reach: u64,
    value: T,
}

/// An interval tree laid out in a sorted array: the middle of each slice is that slice's root.
pub(crate) struct RangeIndex<T>(Box<[Node<T>]>);

impl<T> FromIterator<(Range<u64>, T)> for RangeIndex<T> {
    fn from_iter<I: IntoIterator<Item = (Range<u64>, T)>>(ranges: I) -> Self {
        let mut nodes: Box<[_]> =
            ranges.into_iter().map(|(range, value)| Node { range, reach: 0, value }).collect();
        nodes.sort_unstable_by_key(|node| node.range.start);
        set_reach(&mut nodes);
        Self(nodes)
    }
}

impl<T: Copy + Ord> RangeIndex<T> {
    /// The values of the ranges that hold `address`, least first.
    pub(crate) fn at(&self, address: u64) -> Vec<T> {
        let mut found = Vec::new();
        all(&self.0, address, &mut |value| {
            found.push(value);
            true
        });
        found.sort_unstable();
        found
    }

    /// The same values in `room`, unless they are too many for it.
    pub(crate) fn few_at<'a>(&self, address: u64, room: &'a mut [T]) -> Option<&'a mut [T]> {
        let mut slots = room.iter_mut();
        all(&self.0, address, &mut |value| slots.next().map(|slot| *slot = value).is_some()).then_some(())?;
        let spare = slots.len();
        let count = room.len() - spare;
        room[..count].sort_unstable();
        Some(&mut room[..count])
    }
}

fn set_reach<T>(nodes: &mut [Node<T>]) -> u64 {
    let (left, [root, right @ ..]) = nodes.split_at_mut(nodes.len() / 2) else { return 0 };
    root.reach = root.range.end.max(set_reach(left)).max(set_reach(right));
    root.reach
}

fn all<T: Copy>(nodes: &[Node<T>], address: u64, visit: &mut impl FnMut(T) -> bool) -> bool {
    let (left, [root, right @ ..]) = nodes.split_at(nodes.len() / 2) else { return true };
    if root.reach <= address {
        return true;
    }
    all(left, address, visit)
        && (address < root.range.start
            || (root.range.end <= address || visit(root.value)) && all(right, address, visit))
}

#[cfg(test)]
mod tests {
    use super::RangeIndex;

    #[test]
    fn agrees_with_a_linear_search() {
        for count in 0..40u64 {
            let ranges: Vec<_> = (0..count).map(|n| (n * 37 % 50..n * 37 % 50 + n * n % 23, n)).collect();
            let index: RangeIndex<_> = ranges.iter().cloned().collect();
            for address in 0..80 {
                let holding = ranges.iter().filter(|(range, _)| range.contains(&address));
                assert_eq!(index.at(address), holding.map(|&(_, n)| n).collect::<Vec<_>>());
            }
        }
    }
}
