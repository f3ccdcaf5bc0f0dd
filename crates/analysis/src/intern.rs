//! Tables that give each distinct value a small number, in order of first sighting.

use std::hash::{BuildHasher, Hash};
use std::ops::{self, Deref};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use rayon::slice::ParallelSliceMut;

/// Finds the numbers of values that are stored elsewhere.
#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    /// Each value's number and half of its hash, so that growing reads no values.
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl Index {
    /// The number of the value that `is_same` accepts; or else `next`, which the caller must then store.
    #[inline]
    pub fn find_or_add(&mut self, value: impl Hash, next: usize, is_same: impl Fn(u32) -> bool) -> u32 {
        let hash = self.hasher.hash_one(value) as u32;
        let widen = |hash: u32| u64::from(hash) * 0x1_0000_0001;
        let entry = self.table.entry(
            widen(hash),
            |&(id, known)| known == hash && is_same(id),
            |&(_, known)| widen(known),
        );
        entry.or_insert((next as u32, hash)).get().0
    }

    pub fn clear(&mut self) {
        self.table.clear();
    }
}

/// Numbers values. It dereferences to a slice of them.
#[derive(Clone, Debug)]
pub(crate) struct Interner<T> {
    values: Vec<T>,
    index: Index,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), index: Index::default() }
    }
}

impl<T: Hash + Eq> Interner<T> {
    #[inline]
    pub fn intern(&mut self, value: T) -> u32 {
        let id = self.index.find_or_add(&value, self.values.len(), |id| self.values[id as usize] == value);
        if id as usize == self.values.len() {
            self.values.push(value);
        }
        id
    }

    pub fn into_values(self) -> Vec<T> {
        self.values
    }
}

impl<T> Deref for Interner<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.values
    }
}

/// The place of each value in their sorted order.
pub(crate) fn ranks<T: Ord + Sync>(values: &[T]) -> Vec<u32> {
    let mut order: Vec<u32> = (0..values.len() as u32).collect();
    order.par_sort_unstable_by_key(|&id| &values[id as usize]);
    let mut ranks = vec![0; values.len()];
    (0..).zip(order).for_each(|(rank, id)| ranks[id as usize] = rank);
    ranks
}

/// Many short slices in one allocation, indexed by their number.
#[derive(Clone, Debug)]
pub(crate) struct Slices<T> {
    items: Vec<T>,
    bounds: Vec<usize>,
}

impl<T> Default for Slices<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bounds: vec![0] }
    }
}

impl<T> Slices<T> {
    #[inline]
    pub fn push(&mut self, slice: impl IntoIterator<Item = T>) -> u32 {
        self.items.extend(slice);
        self.bounds.push(self.items.len());
        self.len() as u32 - 1
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn iter(&self) -> impl Iterator<Item = &[T]> {
        self.bounds.windows(2).map(|bounds| &self.items[bounds[0]..bounds[1]])
    }

    pub fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    /// Appends another list, whose numbers all grow by the former [`Self::len`].
    pub fn append(&mut self, mut other: Self) {
        let base = self.items.len();
        self.items.append(&mut other.items);
        self.bounds.extend(other.bounds[1..].iter().map(|bound| base + bound));
    }
}

impl<T> ops::Index<u32> for Slices<T> {
    type Output = [T];

    #[inline]
    fn index(&self, id: u32) -> &[T] {
        &self.items[self.bounds[id as usize]..self.bounds[id as usize + 1]]
    }
}

/// Numbers slices. It dereferences to the [`Slices`] that it has seen.
#[derive(Clone, Debug)]
pub(crate) struct SliceInterner<T> {
    slices: Slices<T>,
    index: Index,
}

impl<T> Default for SliceInterner<T> {
    fn default() -> Self {
        Self { slices: Slices::default(), index: Index::default() }
    }
}

impl<T: Copy + Hash + Eq> SliceInterner<T> {
    #[inline]
    pub fn intern(&mut self, slice: &[T]) -> u32 {
        let id = self.index.find_or_add(slice, self.slices.len(), |id| self.slices[id] == *slice);
        if id as usize == self.slices.len() {
            self.slices.push(slice.iter().copied());
        }
        id
    }

    pub fn into_slices(self) -> Slices<T> {
        self.slices
    }
}

impl<T> Deref for SliceInterner<T> {
    type Target = Slices<T>;

    #[inline]
    fn deref(&self) -> &Slices<T> {
        &self.slices
    }
}
