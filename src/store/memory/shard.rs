//! Counters that can be found by id, by expiry and by last use, in about 120 bytes each.

use std::collections::BTreeSet;

use hashbrown::HashTable;

use super::pages::Pages;
use crate::algorithm::State;
use crate::model::{Algorithm, Millis};

/// Uniformly random, so its first half serves as its hash.
pub(super) type Id = [u64; 2];

/// Slot 0 holds no counter. It closes the ring of use: just newer than it is the least recently used.
const RING: u32 = 0;

pub(super) struct Shard {
    slots: Pages<Slot>,
    free: Vec<u32>,
    by_id: HashTable<u32>,
    by_expiry: BTreeSet<(Millis, u32)>,
}

struct Slot {
    id: Id,
    state: State,
    expires: Millis,
    older: u32,
    newer: u32,
}

impl Slot {
    fn vacant() -> Self {
        Self { id: [0; 2], state: State::unused(Algorithm::default()), expires: 0, older: RING, newer: RING }
    }
}

impl Default for Shard {
    fn default() -> Self {
        let mut slots = Pages::new();
        slots.push(Slot::vacant());
        Self { slots, free: Vec::new(), by_id: HashTable::new(), by_expiry: BTreeSet::new() }
    }
}

impl Shard {
    /// Finds a counter and makes it the most recently used.
    pub(super) fn touch(&mut self, id: Id) -> Option<(u32, &mut State)> {
        let slot = *self.by_id.find(id[0], |&slot| self.slots[slot].id == id)?;
        self.unlink(slot);
        self.link_as_newest(slot);
        Some((slot, &mut self.slots[slot].state))
    }

    pub(super) fn set_expiry(&mut self, slot: u32, expires: Millis) {
        let before = std::mem::replace(&mut self.slots[slot].expires, expires);
        if before != expires {
            self.by_expiry.remove(&(before, slot));
            self.by_expiry.insert((expires, slot));
        }
    }

    pub(super) fn insert(&mut self, id: Id, state: State, expires: Millis) {
        let slot = self.free.pop().unwrap_or_else(|| self.slots.push(Slot::vacant()));
        self.slots[slot] = Slot { id, state, expires, older: RING, newer: RING };
        self.link_as_newest(slot);
        self.by_id.insert_unique(id[0], slot, |&slot| self.slots[slot].id[0]);
        self.by_expiry.insert((expires, slot));
    }

    pub(super) fn remove(&mut self, slot: u32) {
        self.unlink(slot);
        let Slot { id, expires, .. } = std::mem::replace(&mut self.slots[slot], Slot::vacant());
        if let Ok(entry) = self.by_id.find_entry(id[0], |&other| other == slot) {
            entry.remove();
        }
        self.by_expiry.remove(&(expires, slot));
        self.free.push(slot);
    }

    /// Removes one expired counter, if there is one.
    pub(super) fn remove_expired(&mut self, now: Millis) -> bool {
        let first = self.by_expiry.first().copied().filter(|&(expires, _)| expires <= now);
        first.map(|(_, slot)| self.remove(slot)).is_some()
    }

    pub(super) fn remove_least_recent(&mut self) -> bool {
        let oldest = Some(self.slots[RING].newer).filter(|&slot| slot != RING);
        oldest.map(|slot| self.remove(slot)).is_some()
    }

    fn unlink(&mut self, slot: u32) {
        let Slot { older, newer, .. } = self.slots[slot];
        self.slots[older].newer = newer;
        self.slots[newer].older = older;
    }

    fn link_as_newest(&mut self, slot: u32) {
        let newest = std::mem::replace(&mut self.slots[RING].older, slot);
        self.slots[newest].newer = slot;
        (self.slots[slot].older, self.slots[slot].newer) = (newest, RING);
    }
}
