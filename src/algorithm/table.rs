//! The states of many keys in this process, for `memory://` and for the failure policy `local`.
//!
//! A state is found by a 128-bit digest of its key under a random secret. That makes every key the
//! same small size, and leaves no way to aim two keys at one state. The keys themselves are kept
//! only for listing.
//!
//! In a full table, expired states go first, and then the least recently used of the lowest
//! [`Rank`]. So a flood of new values pushes out its own counters, and frees no client that has
//! spent its limit.

mod pages;
mod shard;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;

use super::State;
use crate::model::{Key, Op, Reply, SlotOp, UnixTime, Verdict, narrow};
use shard::Shard;

/// Shards keep workers apart, and bound the pause when the table grows. Eviction picks within a
/// shard, so each stays large.
const MAX_SHARDS: usize = 64;
const MIN_KEYS_PER_SHARD: usize = 8192;

/// How much it matters that a counter is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Unspent,
    Spent,
    /// Above `Spent`, because under a limit of 1 every value of a flood is spent at once.
    Denied,
}

impl Rank {
    /// The rank of a state after an operation.
    pub(crate) fn after(op: &Op, reply: &Reply) -> Self {
        match (*op, reply) {
            (Op::Rate(allowance, _), Reply::Rate(reply)) => {
                Self::of(reply.verdict, allowance.capacity)
            }
            (
                Op::Slots(SlotOp::Take { limit, .. } | SlotOp::Peek { limit }),
                Reply::Slots(reply),
            ) => Self::of(reply.verdict(), limit),
            (_, Reply::Lockout(reply)) if reply.is_locked() => Self::Denied,
            (_, Reply::Lockout(reply)) if reply.violations > 0 => Self::Spent,
            _ => Self::Unspent,
        }
    }

    pub(crate) fn of(verdict: Verdict, capacity: u64) -> Self {
        if verdict.used < capacity {
            Self::Unspent
        } else if verdict.admitted {
            Self::Spent
        } else {
            Self::Denied
        }
    }
}

/// When a new key pushes another out, and which.
#[derive(Clone, Copy)]
pub(crate) struct Eviction {
    pub max_keys: usize,
    /// One part in this many is kept for unspent counters, or none could last until it is spent.
    pub unspent_share: usize,
    /// The new key is only a copy of the store's, so what it pushes out is not counted as lost.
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

    /// Changes a state under its shard's lock. `change` returns its result, and the new rank.
    pub(crate) fn update<T>(
        &self,
        key: &Key,
        eviction: Eviction,
        now: UnixTime,
        change: impl FnOnce(&mut State) -> (T, Rank),
    ) -> T {
        let digest = self.hasher.hash(key.as_bytes());
        let id = [digest.h1, digest.h2];
        let mut shard = self.shards[digest.h2 as usize % self.shards.len()].lock();
        // A copy's expiry differs a little with each reply, and moving it in the index costs more
        // than a late removal.
        let grain = if eviction.is_copy { 4096 } else { 1 };
        let expiry = |state: &State| {
            state
                .expires(key)
                .map_or(0, |time| time.0.next_multiple_of(grain))
        };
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
        let mut state = State::unused(key.kind());
        let (result, rank) = change(&mut state);
        let expires = expiry(&state);
        if expires > 0 {
            self.make_room(&mut shard, eviction, now);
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
    fn make_room(&self, shard: &mut Shard, eviction: Eviction, now: UnixTime) {
        if shard.remove_expired(now.0) {
            if shard.remove_expired(now.0) {
                self.keys.fetch_sub(1, Relaxed);
            }
        } else if self.keys.fetch_add(1, Relaxed) >= eviction.max_keys
            && shard.evict(eviction.unspent_share)
        {
            self.keys.fetch_sub(1, Relaxed);
            self.evictions
                .fetch_add((!eviction.is_copy).into(), Relaxed);
        }
    }
}
