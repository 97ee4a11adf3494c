//! Many counters in this process, up to a stated number, for `memory://` and for the failure policy `local`.
//!
//! A counter is found by a 128-bit digest of its key under a random secret. That makes every key the same
//! small size, and leaves no way to aim two keys at one counter. The keys themselves are kept only for listing.
//!
//! To make room, expired counters go first, and then the least recently used of the lowest [`Rank`]. So a flood of
//! new values pushes out its own counters, and frees no client that has spent its limit.

mod pages;
mod shard;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;

use super::State;
use crate::model::{Allowance, Key, Millis, Verdict, narrow};
use shard::Shard;

/// Shards keep workers apart and a table's growth short. Eviction picks within a shard, so each stays large.
const MAX_SHARDS: usize = 64;
const MIN_KEYS_PER_SHARD: usize = 8192;

/// How much it matters that a counter is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    HasRoom,
    Spent,
    /// Above `Spent`, because under a limit of 1 every value of a flood is spent at once.
    Denied,
}

impl Rank {
    pub(crate) fn of(verdict: &Verdict, allowance: Allowance) -> Self {
        match verdict.used >= allowance.capacity {
            false => Self::HasRoom,
            true if verdict.admitted => Self::Spent,
            true => Self::Denied,
        }
    }
}

/// How a new counter finds its place.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub max_keys: usize,
    /// One part in this many is kept for counters that have room, or none of them could last until it is spent.
    pub unspent_share: usize,
    /// The table holds only a copy of this counter, so it loses nothing if it has to drop another copy.
    pub is_copy: bool,
}

pub(crate) struct Table {
    shards: Box<[Mutex<Shard>]>,
    hasher: SipHasher13,
    pub keeps_names: bool,
    keys: AtomicUsize,
    evictions: AtomicU64,
}

impl Table {
    /// For about `keys` counters or more.
    pub(crate) fn new(keys: usize) -> Self {
        let random = RandomState::new();
        Self {
            shards: (0..(keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARDS))
                .map(|_| Mutex::default())
                .collect(),
            hasher: SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)),
            keeps_names: false,
            keys: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
        }
    }

    /// Including expired ones that no new key has pushed out yet.
    pub(crate) fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    /// Counters dropped to make room before they had expired.
    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// The keys in up to `count` slots from a shard and a slot on, and where to go on from.
    pub(crate) fn names(
        &self,
        (shard, slot): (u64, u64),
        count: usize,
    ) -> (Vec<String>, Option<(u64, u64)>) {
        let Some(locked) = self.shards.get(shard as usize).map(Mutex::lock) else {
            return (Vec::new(), None);
        };
        let (names, next) = locked.names(narrow(slot), narrow(count as u64));
        let next_shard = (shard + 1 < self.shards.len() as u64).then_some((shard + 1, 0));
        (names, next.map(|slot| (shard, slot.into())).or(next_shard))
    }

    /// Changes a counter under its shard's lock. `change` returns its result, and the counter's new rank.
    pub(crate) fn update<T>(
        &self,
        key: &Key,
        room: Room,
        now: Millis,
        change: impl FnOnce(&mut State) -> (T, Rank),
    ) -> T {
        let digest = self.hasher.hash(key.as_bytes());
        let id = [digest.h1, digest.h2];
        let mut shard = self.shards[digest.h2 as usize % self.shards.len()].lock();
        // A copy's expiry wobbles with each reply, and moving it in the index costs more than a late removal.
        let grain = if room.is_copy { 4096 } else { 1 };
        let expiry = |state: &State| state.expires(key.meter().window).next_multiple_of(grain);
        if let Some((slot, state)) = shard.find(id) {
            let (result, rank) = change(state);
            match expiry(state) {
                0 => {
                    shard.remove(slot);
                    self.keys.fetch_sub(1, Relaxed);
                }
                expires => shard.touch(slot, expires, rank),
            }
            return result;
        }
        let mut state = State::unused(key.meter().algorithm);
        let (result, rank) = change(&mut state);
        let expires = expiry(&state);
        if expires > 0 {
            self.make_room(&mut shard, room, now);
            shard.insert(
                id,
                state,
                expires,
                rank,
                self.keeps_names.then(|| key.as_str()),
            );
        }
        result
    }

    /// Two expired keys go for each new one, so that memory follows the live keys with no sweeper.
    fn make_room(&self, shard: &mut Shard, room: Room, now: Millis) {
        if shard.remove_expired(now) {
            if shard.remove_expired(now) {
                self.keys.fetch_sub(1, Relaxed);
            }
        } else if self.keys.fetch_add(1, Relaxed) >= room.max_keys
            && shard.evict(room.unspent_share)
        {
            self.keys.fetch_sub(1, Relaxed);
            self.evictions.fetch_add((!room.is_copy).into(), Relaxed);
        }
    }
}
