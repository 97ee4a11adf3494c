//! The slots of a `concurrent` limit that are taken: each has an id, and lapses one window after it was taken.
//!
//! An id may hold several slots, and freeing it frees the oldest. A call with no id gets one made up, which only the
//! give-back of that call knows.

use std::collections::BTreeSet;

use super::Moment;
use crate::model::{Action, Millis, Operation, Verdict};

/// The most holds of one id at a time. It bounds the work of finding them.
pub(super) const MAX_REPEATS: usize = 64;
/// When a slot will be freed cannot be known, so this is the wait that is reported.
const WAIT: Millis = 1000;

/// The last of each triple is a serial number, which keeps equal slots apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Slots {
    by_id: BTreeSet<(u64, Millis, u64)>,
    pub by_lapse: BTreeSet<(Millis, u64, u64)>,
    serial: u64,
}

impl Slots {
    pub(super) fn step(&mut self, operation: &Operation, at: Moment) -> Verdict {
        while let Some(&(lapse, id, serial)) = self.by_lapse.first().filter(|slot| slot.0 <= at.now)
        {
            self.free((id, lapse, serial));
        }
        let used = self.by_id.len() as u64;
        let (mut admitted, mut receipt) = (true, 0);
        match operation.action {
            Action::Charge | Action::Reserve | Action::Hold(_) | Action::DryRun => {
                let made_up = ((at.now % (1 << 34)) << 17) + used + 1;
                let id = if let Action::Hold(id) = operation.action {
                    id
                } else {
                    made_up
                };
                let takes = operation.action != Action::DryRun && operation.cost > 0;
                admitted =
                    used < at.allowance.capacity && !(takes && self.of(id).count() >= MAX_REPEATS);
                if admitted && takes {
                    self.take(
                        id,
                        self.of(id)
                            .last()
                            .map_or(0, |slot| slot.1)
                            .max(at.now + at.window.millis()),
                    );
                    receipt = id;
                }
            }
            Action::GiveBack(id) => {
                for slot in self
                    .of(id)
                    .take(operation.cost.min(MAX_REPEATS as u64) as usize)
                    .collect::<Vec<_>>()
                {
                    self.free(slot);
                    receipt = id;
                }
            }
            Action::Reset => *self = Self::default(),
            _ => {}
        }
        verdict(admitted, self.by_id.len() as u64, receipt)
    }

    pub(super) fn expires(&self) -> Millis {
        self.by_lapse.last().map_or(0, |slot| slot.0)
    }

    pub(super) fn take(&mut self, id: u64, lapse: Millis) {
        self.serial += 1;
        self.by_id.insert((id, lapse, self.serial));
        self.by_lapse.insert((lapse, id, self.serial));
    }

    fn free(&mut self, (id, lapse, serial): (u64, Millis, u64)) {
        self.by_id.remove(&(id, lapse, serial));
        self.by_lapse.remove(&(lapse, id, serial));
    }

    /// Oldest first.
    fn of(&self, id: u64) -> impl Iterator<Item = (u64, Millis, u64)> {
        self.by_id
            .range((id, 0, 0)..=(id, Millis::MAX, u64::MAX))
            .copied()
    }
}

/// The receipt is the id whose slot was taken or freed.
pub(super) fn verdict(admitted: bool, used: u64, receipt: u64) -> Verdict {
    Verdict {
        admitted,
        used,
        reset: if used > 0 { WAIT } else { 0 },
        retry: if admitted { 0 } else { WAIT },
        receipt,
    }
}
