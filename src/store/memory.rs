//! Counters in this process, up to a stated number of keys.
//!
//! A counter is found by a 128-bit digest of its key under a random secret. That makes every key the same
//! small size, keeps clients' values out of memory, and leaves no way to aim two keys at one counter.

mod pages;
mod shard;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;

use super::{Clock, Store, StoreError};
use crate::algorithm::State;
use crate::model::{Key, Millis, Operation, Verdict, Verdicts};
use shard::Shard;

/// Shards keep workers apart and a table's growth short. Eviction picks within a shard, so each stays large.
const MAX_SHARDS: usize = 64;
const MIN_KEYS_PER_SHARD: usize = 8192;

pub(crate) struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    hasher: SipHasher13,
    clock: Clock,
    max_keys: usize,
    keys: AtomicUsize,
    evictions: AtomicU64,
}

impl MemoryStore {
    pub(crate) fn new(max_keys: usize, clock: Clock) -> Self {
        let random = RandomState::new();
        Self {
            shards: (0..(max_keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARDS)).map(|_| Mutex::default()).collect(),
            hasher: SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)),
            clock,
            max_keys,
            keys: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Including expired ones that no new key has pushed out yet.
    pub(crate) fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    /// Counters dropped to make room before they had expired.
    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    fn update<T>(&self, key: &Key, change: impl FnOnce(&mut State, Millis) -> T) -> T {
        let digest = self.hasher.hash(key.as_bytes());
        let id = [digest.h1, digest.h2];
        let mut shard = self.shards[digest.h2 as usize % self.shards.len()].lock();
        let now = self.clock.now();
        let window = key.meter().window;
        if let Some((slot, state)) = shard.touch(id) {
            let result = change(state, now);
            match state.expires(window) {
                0 => {
                    shard.remove(slot);
                    self.keys.fetch_sub(1, Relaxed);
                }
                expires => shard.set_expiry(slot, expires),
            }
            return result;
        }
        let mut state = State::unused(key.meter().algorithm);
        let result = change(&mut state, now);
        let expires = state.expires(window);
        if expires > 0 {
            self.make_room(&mut shard, now);
            shard.insert(id, state, expires);
        }
        result
    }

    /// Two expired keys go for each new one, so that memory follows the live keys with no sweeper.
    fn make_room(&self, shard: &mut Shard, now: Millis) {
        if shard.remove_expired(now) {
            if shard.remove_expired(now) {
                self.keys.fetch_sub(1, Relaxed);
            }
        } else if self.keys.fetch_add(1, Relaxed) >= self.max_keys && shard.remove_least_recent() {
            self.keys.fetch_sub(1, Relaxed);
            self.evictions.fetch_add(1, Relaxed);
        }
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, key: &'a Key, operations: &'a [Operation]) -> BoxFuture<'a, Result<Verdicts, StoreError>> {
        let window = key.meter().window;
        Box::pin(async move {
            Ok(self.update(key, |state, now| operations.iter().map(|each| state.step(window, each, now)).collect()))
        })
    }

    fn is_in_process(&self) -> bool {
        true
    }

    fn apply_now(&self, key: &Key, operation: &Operation) -> Option<Verdict> {
        Some(self.update(key, |state, now| state.step(key.meter().window, operation, now)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Action, Algorithm, Align, Allowance, Counted, KeyFormat, Meter, Overdraft, Window};

    fn used_after(store: &MemoryStore, action: Action, name: &str, seconds: u64) -> u64 {
        let window = Window::of_seconds(seconds, Align::FirstHit).unwrap();
        let entries = [(&b"k"[..], Counted::Value(name.as_bytes()))];
        let meter = Meter { algorithm: Algorithm::FixedWindow, window };
        let key = KeyFormat::new("t", false).unwrap().key(meter, b"d", entries);
        let allowance = Allowance { rate: 9, capacity: 9, overdraft: Overdraft::Charge };
        store.apply_now(&key, &Operation::new(action, 1, allowance)).unwrap().used
    }

    #[test]
    fn expired_keys_go_first_and_then_the_least_recently_used() {
        let clock = Clock::manual(1000);
        let store = MemoryStore::new(3, clock.clone());
        for (name, seconds) in [("old", 60), ("busy", 60), ("brief", 1)] {
            used_after(&store, Action::Charge, name, seconds);
        }
        clock.set(3000);
        used_after(&store, Action::Charge, "fourth", 60);
        assert_eq!((store.keys(), store.evictions()), (3, 0));

        assert_eq!(used_after(&store, Action::Charge, "old", 60), 2);
        used_after(&store, Action::Charge, "fifth", 60);
        assert_eq!((store.keys(), store.evictions()), (3, 1));
        let used = ["old", "busy", "fourth", "fifth"].map(|name| used_after(&store, Action::DryRun, name, 60));
        assert_eq!(used, [2, 0, 1, 1]);
    }

    #[test]
    fn a_sharded_store_holds_exactly_its_limit() {
        let store = MemoryStore::new(20_000, Clock::manual(1000));
        for name in 0..20_000 {
            used_after(&store, Action::Charge, &name.to_string(), 60);
        }
        assert_eq!((store.keys(), store.evictions()), (20_000, 0));
        used_after(&store, Action::Charge, "one more", 60);
        assert_eq!((store.keys(), store.evictions()), (20_000, 1));
    }

    #[test]
    fn a_counter_that_is_whole_takes_no_room() {
        let store = MemoryStore::new(3, Clock::manual(1000));
        used_after(&store, Action::DryRun, "a", 60);
        used_after(&store, Action::Charge, "b", 60);
        used_after(&store, Action::Refund, "b", 60);
        assert_eq!(store.keys(), 0);
    }
}
