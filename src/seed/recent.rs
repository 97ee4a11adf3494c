//! A bounded map from keys to what is remembered of them, which the workers of a process share.
//!
//! A full map drops the least valuable of a few entries for each new one. Expired entries go as new
//! ones come, so memory follows the live keys with no sweeper.

use std::future::ready;
use std::hash::BuildHasher;

use foldhash::fast::{FixedState, RandomState};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use indexmap::IndexMap;
use parking_lot::{Mutex, MutexGuard};

use super::{Access, SWEEP_WIDTH};
use crate::model::{Key, UnixTime};

/// Shards keep workers apart, and bound the time for which a sweep holds a lock.
pub(super) const SHARDS: usize = 64;
/// With all shards full, that is 229,376 keys, the most that fit without doubling the tables.
const KEYS_PER_SHARD: usize = 3584;
const SAMPLES: usize = 8;

pub(super) trait Entry: Clone {
    fn expiry(&self) -> UnixTime;

    /// The lowest is dropped first.
    fn value(&self) -> impl Ord;
}

pub(super) struct Recent<V> {
    shards: Box<[Mutex<Shard<V>>]>,
}

pub(super) struct Shard<V> {
    entries: IndexMap<Key, V, RandomState>,
    /// The next entry to look at for one to drop.
    cursor: usize,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        let shard = || Shard {
            entries: IndexMap::default(),
            cursor: 0,
        };
        Self {
            shards: (0..SHARDS).map(|_| Mutex::new(shard())).collect(),
        }
    }
}

impl<V: Entry> Recent<V> {
    pub(super) fn shard_of(&self, key: &Key) -> MutexGuard<'_, Shard<V>> {
        // A fixed hash keeps the order of a sweep the same, so that a simulated run repeats.
        self.shards[FixedState::default().hash_one(key) as usize % SHARDS].lock()
    }

    /// `visit` may change the entries.
    pub(super) fn visit_shard(&self, shard: usize, mut visit: impl FnMut(&Key, &mut V)) {
        for (key, each) in &mut self.shards[shard].lock().entries {
            visit(key, each);
        }
    }

    /// The live entries on one server.
    pub(super) fn on_node<'a>(
        &'a self,
        node: Option<String>,
        access: &'a dyn Access,
    ) -> BoxStream<'a, (Key, V)>
    where
        V: Send,
    {
        let is_there = move |(key, _): &(Key, V)| ready(access.node_of(key) == node);
        self.chosen(|_| true, access).filter(is_there).boxed()
    }

    /// The live entries that `choose` picks. Each shard is copied after a pause, since copying all
    /// at once would hold up the worker's calls.
    pub(super) fn chosen<'a>(
        &'a self,
        choose: fn(&V) -> bool,
        access: &'a dyn Access,
    ) -> BoxStream<'a, (Key, V)>
    where
        V: Send,
    {
        let copy = move |shard: usize| async move {
            let entries = self.copy_of_shard(shard, choose, access.now());
            let is_large = self.shards[shard].lock().entries.len() > SWEEP_WIDTH;
            if is_large {
                access.pause(1).await;
            }
            stream::iter(entries)
        };
        stream::iter(0..SHARDS).then(copy).flatten().boxed()
    }

    fn copy_of_shard(&self, shard: usize, choose: fn(&V) -> bool, now: UnixTime) -> Vec<(Key, V)> {
        let shard = self.shards[shard].lock();
        let entries = shard.entries.iter();
        let chosen = entries.filter(|(_, each)| each.expiry() > now && choose(each));
        chosen
            .map(|(key, each)| (key.clone(), each.clone()))
            .collect()
    }
}

impl<V: Entry> Shard<V> {
    pub(super) fn get_mut(&mut self, key: &Key) -> Option<&mut V> {
        self.entries.get_mut(key)
    }

    pub(super) fn is_under_half_full(&self) -> bool {
        self.entries.len() < KEYS_PER_SHARD / 2
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.entries.swap_remove(key);
    }

    pub(super) fn insert(&mut self, key: &Key, entry: V, now: UnixTime) {
        if let Some(known) = self.get_mut(key) {
            *known = entry;
            return;
        }
        for _ in 0..2 {
            if let Some(index) = self.next_index()
                && self.entries[index].expiry() <= now
            {
                self.entries.swap_remove_index(index);
            }
        }
        if self.entries.len() >= KEYS_PER_SHARD {
            let samples = [(); SAMPLES].map(|()| self.next_index());
            let worth = |&index: &usize| {
                let each = &self.entries[index];
                (each.expiry() > now, each.value())
            };
            if let Some(index) = samples.into_iter().flatten().min_by_key(worth) {
                self.entries.swap_remove_index(index);
            }
        }
        self.entries.insert(key.without_predecessors(), entry);
    }

    fn next_index(&mut self) -> Option<usize> {
        self.cursor = (self.cursor + 1).checked_rem(self.entries.len())?;
        Some(self.cursor)
    }
}
