//! Tables that give each distinct value a small number, in order of first sighting.

use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, Index};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// Numbers values. It dereferences to a slice of them.
#[derive(Clone, Debug)]
pub(crate) struct Interner<T> {
    values: Vec<T>,
    table: HashTable<u32>,
    hasher: RandomState,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), table: HashTable::new(), hasher: RandomState::default() }
    }
}

impl<T: Hash + Eq> Interner<T> {
    #[inline]
    pub fn intern(&mut self, value: T) -> u32 {
        let Self { values, table, hasher } = self;
        let rehash = |&id: &u32| hasher.hash_one(&values[id as usize]);
        match table.entry(hasher.hash_one(&value), |&id| values[id as usize] == value, rehash) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let id = *entry.insert(values.len() as u32).get();
                values.push(value);
                id
            }
        }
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

impl<T> Index<u32> for Slices<T> {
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
    /// Each slice's number and half of its hash, so that growing reads no slices.
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl<T> Default for SliceInterner<T> {
    fn default() -> Self {
        Self { slices: Slices::default(), table: HashTable::new(), hasher: RandomState::default() }
    }
}

impl<T: Copy + Hash + Eq> SliceInterner<T> {
    #[inline]
    pub fn intern(&mut self, slice: &[T]) -> u32 {
        let hash = self.hasher.hash_one(slice) as u32;
        let widen = |hash: u32| u64::from(hash) * 0x1_0000_0001;
        let is_same = |&(id, known): &(u32, u32)| known == hash && self.slices[id] == *slice;
        match self.table.entry(widen(hash), is_same, |&(_, known)| widen(known)) {
            Entry::Occupied(entry) => entry.get().0,
            Entry::Vacant(entry) => entry.insert((self.slices.push(slice.iter().copied()), hash)).get().0,
        }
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
