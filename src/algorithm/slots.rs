//! The slots of a `concurrent` limit that are taken.
//!
//! Each slot has the id of its hold, and a time at which it lapses if nobody frees it. An id may
//! hold several slots, and freeing it frees the oldest.

use std::collections::BTreeSet;

use crate::model::{HoldId, Millis, SlotOp, SlotReply, UnixTime};

/// The most holds of one id at a time. It bounds the work of finding them.
pub(super) const MAX_REPEATS: usize = 64;

/// The same slots in two orders. The last of each triple is a serial number, which keeps equal
/// slots apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slots {
    by_id: BTreeSet<(HoldId, Millis, u64)>,
    by_lapse: BTreeSet<(Millis, HoldId, u64)>,
    serial: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub id: HoldId,
    pub lapses: Millis,
    serial: u64,
}

impl Slots {
    pub(super) fn step(&mut self, op: SlotOp, now: Millis) -> SlotReply {
        self.drop_lapsed(UnixTime(now));
        let taken = self.taken();
        let mut reply = SlotReply {
            admitted: true,
            taken,
            freed: false,
            time_left: None,
        };
        match op {
            SlotOp::Take {
                id,
                limit,
                lifetime,
            } => {
                reply.admitted = taken < limit && self.of(id).count() < MAX_REPEATS;
                if reply.admitted {
                    let newest = self.of(id).last().map_or(0, |slot| slot.lapses);
                    self.insert(id, newest.max(now + lifetime));
                }
            }
            SlotOp::Peek { limit } => reply.admitted = taken < limit,
            SlotOp::Free { id, timed } => {
                let oldest = self.of(id).next();
                if let Some(slot) = oldest {
                    self.remove(slot);
                    reply.freed = true;
                    reply.time_left = timed.then_some(slot.lapses - now);
                }
            }
            SlotOp::Reset => *self = Self::default(),
        }
        reply.taken = self.taken();
        reply
    }

    /// Drops the slots that lapse at `time` or before.
    pub(crate) fn drop_lapsed(&mut self, time: UnixTime) {
        while let Some(slot) = self.next_to_lapse().filter(|slot| slot.lapses <= time.0) {
            self.remove(slot);
        }
    }

    /// Frees the slot that would lapse first, whatever its id, if that is at `time` or before.
    pub(crate) fn free_oldest(&mut self, time: UnixTime) {
        if let Some(slot) = self.next_to_lapse().filter(|slot| slot.lapses <= time.0) {
            self.remove(slot);
        }
    }

    pub(crate) fn taken(&self) -> u64 {
        self.by_id.len() as u64
    }

    pub(super) fn expires(&self) -> Millis {
        self.by_lapse.last().map_or(0, |&(lapses, ..)| lapses)
    }

    /// In the order in which they lapse.
    pub(super) fn iter(&self) -> impl Iterator<Item = Slot> {
        self.by_lapse
            .iter()
            .map(|&(lapses, id, serial)| Slot { id, lapses, serial })
    }

    pub(super) fn insert(&mut self, id: HoldId, lapses: Millis) {
        self.serial += 1;
        self.by_id.insert((id, lapses, self.serial));
        self.by_lapse.insert((lapses, id, self.serial));
    }

    fn next_to_lapse(&self) -> Option<Slot> {
        self.iter().next()
    }

    fn remove(&mut self, Slot { id, lapses, serial }: Slot) {
        self.by_id.remove(&(id, lapses, serial));
        self.by_lapse.remove(&(lapses, id, serial));
    }

    /// Oldest first.
    fn of(&self, id: HoldId) -> impl Iterator<Item = Slot> {
        let all_of_id = (id, 0, 0)..=(id, Millis::MAX, u64::MAX);
        self.by_id
            .range(all_of_id)
            .map(|&(id, lapses, serial)| Slot { id, lapses, serial })
    }
}
