//! A settle that finds no slot to free tries once more, a second later.
//!
//! When a client hangs up, Envoy resets the hold and sends its settle at once, perhaps to another
//! replica. The settle can then reach the store first, and the hold be answered before its reset is
//! read. Nothing else would free that slot. Trying again needs no marker in the store, where each
//! 429 would leave one, and costs a request that holds and settles in order nothing.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Debt, DebtKind};
use crate::model::{Now, Reply, SteadyTime};

/// Far longer than a reset takes to arrive, even if TCP has to send it again.
const DELAY: Duration = Duration::from_secs(1);
/// Past this many, the oldest are sent early.
const MAX_WAITING: usize = 32_768;

/// The retries that are waiting, and when each is due. The oldest is first.
#[derive(Default)]
pub(super) struct SlotRetries(VecDeque<(SteadyTime, Debt)>);

impl SlotRetries {
    /// Looks at a debt that the store has applied.
    pub(super) fn learn(&mut self, debt: &Debt, reply: Reply, now: Now) {
        let DebtKind::FreeSlot {
            ref key,
            id,
            max_hold,
            ..
        } = debt.kind
        else {
            return;
        };
        if matches!(reply, Reply::Slots(reply) if !reply.freed) {
            let key = key.clone();
            let kind = DebtKind::FreeLateSlot { key, id, max_hold };
            let retry = Debt { at: now.unix, kind };
            self.0.push_back((now.steady + DELAY, retry));
        }
    }

    pub(super) fn take_due(&mut self, now: SteadyTime) -> Option<Debt> {
        let is_full = self.0.len() > MAX_WAITING;
        let (_, debt) = self.0.pop_front_if(|(due, _)| is_full || *due <= now)?;
        Some(debt)
    }

    pub(super) fn next_due(&self) -> Option<SteadyTime> {
        self.0.front().map(|&(due, _)| due)
    }
}
