//! A map from ids to values that is cheap to copy, since copies share what has not changed.

use std::sync::Arc;

use foldhash::HashMap;

const SHARDS: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct SharedMap<V> {
    shards: [Arc<HashMap<i32, Arc<V>>>; SHARDS],
}

impl<V> Default for SharedMap<V> {
    fn default() -> Self {
        Self { shards: std::array::repeat(Arc::default()) }
    }
}

impl<V: Clone + Default> SharedMap<V> {
    #[inline]
    pub fn get(&self, id: i32) -> Option<&V> {
        self.shards[id as usize % SHARDS].get(&id).map(Arc::as_ref)
    }

    /// The value for `id`, made if there is none, and copied first if another map shares it.
    pub fn edit(&mut self, id: i32) -> &mut V {
        Arc::make_mut(self.shard(id).entry(id).or_default())
    }

    pub fn remove(&mut self, id: i32) {
        self.shard(id).remove(&id);
    }

    fn shard(&mut self, id: i32) -> &mut HashMap<i32, Arc<V>> {
        Arc::make_mut(&mut self.shards[id as usize % SHARDS])
    }
}
