//! One shard of a table: states that can be found by id, by expiry and by last use, in about 120
//! bytes each.
//!
//! The states of each rank form a doubly linked ring, in order of last use. Slot `rank` holds no
//! state and closes that ring: its `newer` is the least recently used state, and its `older` the
//! most recently used.

use std::collections::BTreeSet;

use hashbrown::HashTable;

use super::Rank;
use super::pages::Pages;
use crate::algorithm::State;
use crate::model::{Millis, StateKind};

/// Uniformly random, so its first half serves as its hash.
pub(super) type Id = [u64; 2];

const RANKS: [Rank; 3] = [Rank::Unspent, Rank::Spent, Rank::Denied];

pub(super) struct Shard {
    slots: Pages<Slot>,
    /// Each slot's key, if the table keeps them. Apart from the slots, so that other tables pay
    /// nothing.
    names: Pages<Box<str>>,
    free: Vec<u32>,
    by_id: HashTable<u32>,
    by_expiry: BTreeSet<(Millis, u32)>,
    /// The length of each rank's ring.
    lengths: [usize; RANKS.len()],
}

struct Slot {
    id: Id,
    state: State,
    /// The expiry, above two bits for the rank: a field of its own would take 8 more bytes.
    expiry_and_rank: u64,
    older: u32,
    newer: u32,
}

impl Slot {
    /// It is linked only to `index`.
    fn vacant(index: u32) -> Self {
        Self {
            id: [0; 2],
            state: State::unused(StateKind::Lockout),
            expiry_and_rank: 0,
            older: index,
            newer: index,
        }
    }

    fn expires(&self) -> Millis {
        self.expiry_and_rank >> 2
    }

    fn rank(&self) -> Rank {
        RANKS[self.expiry_and_rank as usize & 3]
    }
}

impl Default for Shard {
    fn default() -> Self {
        let mut slots = Pages::new();
        for rank in RANKS {
            slots.push(Slot::vacant(rank as u32));
        }
        Self {
            slots,
            names: Pages::new(),
            free: Vec::new(),
            by_id: HashTable::new(),
            by_expiry: BTreeSet::new(),
            lengths: [0; 3],
        }
    }
}

impl Shard {
    pub(super) fn find(&mut self, id: Id) -> Option<(u32, &mut State)> {
        let slot = *self.by_id.find(id[0], |&slot| self.slots[slot].id == id)?;
        Some((slot, &mut self.slots[slot].state))
    }

    /// Makes a state the most recently used. One that was denied keeps that rank while it is spent.
    pub(super) fn touch(&mut self, slot: u32, expires: Millis, rank: Rank) {
        let before = self.slots[slot].expires();
        let ranked = self.slots[slot].rank();
        if before != expires {
            self.by_expiry.remove(&(before, slot));
            self.by_expiry.insert((expires, slot));
        }
        self.unlink(slot);
        self.link_as_newest(
            slot,
            expires,
            if rank == Rank::Unspent {
                rank
            } else {
                rank.max(ranked)
            },
        );
    }

    pub(super) fn insert(
        &mut self,
        id: Id,
        state: State,
        expires: Millis,
        rank: Rank,
        name: Option<&str>,
    ) {
        let slot = self
            .free
            .pop()
            .unwrap_or_else(|| self.slots.push(Slot::vacant(0)));
        self.slots[slot] = Slot {
            id,
            state,
            ..Slot::vacant(slot)
        };
        self.link_as_newest(slot, expires, rank);
        self.by_id
            .insert_unique(id[0], slot, |&slot| self.slots[slot].id[0]);
        self.by_expiry.insert((expires, slot));
        if let Some(name) = name {
            while self.names.len() <= slot {
                self.names.push(Box::default());
            }
            self.names[slot] = name.into();
        }
    }

    /// The keys in up to `count` slots, and the next slot if there is one. A state never moves.
    pub(super) fn names(&self, from: u32, count: u32) -> (Vec<String>, Option<u32>) {
        let end = from.saturating_add(count).min(self.names.len());
        let names = (from..end)
            .map(|slot| &*self.names[slot])
            .filter(|name| !name.is_empty());
        (
            names.map(String::from).collect(),
            (end < self.names.len()).then_some(end),
        )
    }

    pub(super) fn remove(&mut self, slot: u32) {
        if slot < self.names.len() {
            self.names[slot] = Box::default();
        }
        self.unlink(slot);
        let removed = std::mem::replace(&mut self.slots[slot], Slot::vacant(slot));
        if let Ok(entry) = self.by_id.find_entry(removed.id[0], |&other| other == slot) {
            entry.remove();
        }
        self.by_expiry.remove(&(removed.expires(), slot));
        self.free.push(slot);
    }

    /// Removes one expired counter, if there is one.
    pub(super) fn remove_expired(&mut self, now: Millis) -> bool {
        let first = self
            .by_expiry
            .first()
            .copied()
            .filter(|&(expires, _)| expires <= now);
        first.map(|(_, slot)| self.remove(slot)).is_some()
    }

    /// Removes the least recently used state of the lowest rank that has more than its share.
    pub(super) fn evict(&mut self, unspent_share: usize) -> bool {
        let kept = [self.by_id.len() / unspent_share, self.by_id.len() / 16, 0];
        let rank = RANKS
            .into_iter()
            .find(|&rank| self.lengths[rank as usize] > kept[rank as usize]);
        rank.map(|rank| self.remove(self.slots[rank as u32].newer))
            .is_some()
    }

    fn unlink(&mut self, slot: u32) {
        let Slot { older, newer, .. } = self.slots[slot];
        self.slots[older].newer = newer;
        self.slots[newer].older = older;
        self.lengths[self.slots[slot].rank() as usize] -= 1;
    }

    fn link_as_newest(&mut self, slot: u32, expires: Millis, rank: Rank) {
        let newest = std::mem::replace(&mut self.slots[rank as u32].older, slot);
        self.slots[newest].newer = slot;
        let linked = &mut self.slots[slot];
        linked.older = newest;
        linked.newer = rank as u32;
        linked.expiry_and_rank = expires << 2 | rank as u64;
        self.lengths[rank as usize] += 1;
    }
}
