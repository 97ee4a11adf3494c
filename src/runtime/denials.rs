//! A worker's recent denials, so that a flood costs the store almost nothing.
//!
//! An entry answers only what the store would have answered, as far as this worker can know: the same quota and
//! cost, before the wait is over, with no other operation on the key in between. What other workers and
//! replicas do to the key shows after a second at most.

use std::time::Duration;

use hashbrown::HashMap;
use tokio::time::Instant;

use crate::model::{Action, Algorithm, Key, MAX_COUNT, Millis, Operation, Overdraft, Verdict};

const MAX_ENTRIES: usize = 16_384;
const MAX_AGE: Millis = 1000;
/// Each becomes a store call, and too many at once would hold up the worker.
const MAX_ARREARS_PER_SWEEP: usize = 256;

#[derive(Default)]
pub(super) struct Denials {
    entries: HashMap<Key, Denial>,
}

struct Denial {
    operation: Operation,
    verdict: Verdict,
    /// Waits count down from here, which is no earlier than the store's own clock did.
    received: Instant,
    until: Instant,
    /// The costs answered here under `overdraft: charge`, which the store has yet to record.
    arrears: u64,
}

impl Denial {
    fn covers(&self, operation: &Operation, now: Instant) -> bool {
        let same = operation.cost == self.operation.cost && operation.allowance == self.operation.allowance;
        same && is_charge(operation) && now < self.until
    }

    fn arrears(&self) -> Option<Operation> {
        (self.arrears > 0).then(|| Operation::new(Action::Prepay, self.arrears, self.operation.allowance))
    }
}

fn is_charge(operation: &Operation) -> bool {
    matches!(operation.action, Action::Charge | Action::Reserve)
}

impl Denials {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes note of a denial that was the last operation of its store call.
    pub(super) fn learn(
        &mut self,
        key: &Key,
        operation: &Operation,
        verdict: &Verdict,
        sent: Instant,
        received: Instant,
    ) {
        // Under `charge`, only in a fixed window does a cost count the same when it is recorded late.
        let exact =
            operation.allowance.overdraft == Overdraft::Refuse || key.meter().algorithm == Algorithm::FixedWindow;
        // The store's clock drops up to a millisecond.
        let until = sent + Duration::from_millis(verdict.retry.saturating_sub(1).min(MAX_AGE));
        let useful = is_charge(operation) && operation.can_ever_fit() && until > received;
        if exact && useful && self.entries.len() < MAX_ENTRIES {
            self.entries
                .insert(key.clone(), Denial { operation: *operation, verdict: *verdict, received, until, arrears: 0 });
        }
    }

    pub(super) fn covers(&self, key: &Key, operation: &Operation, now: Instant) -> bool {
        self.entries.get(key).is_some_and(|denial| denial.covers(operation, now))
    }

    pub(super) fn answer(&mut self, key: &Key, operation: &Operation, now: Instant) -> Option<Verdict> {
        let denial = self.entries.get_mut(key).filter(|denial| denial.covers(operation, now))?;
        if operation.allowance.overdraft == Overdraft::Charge {
            denial.arrears = (denial.arrears + operation.cost).min(MAX_COUNT);
        }
        let elapsed = now.saturating_duration_since(denial.received).as_millis() as Millis;
        Some(Verdict {
            used: (denial.verdict.used + denial.arrears).min(MAX_COUNT),
            reset: denial.verdict.reset.saturating_sub(elapsed),
            retry: denial.verdict.retry.saturating_sub(elapsed),
            ..denial.verdict
        })
    }

    /// To be called before anything is sent for a key. Returns the operation that must go first.
    pub(super) fn forget(&mut self, key: &Key) -> Option<Operation> {
        if self.entries.is_empty() { None } else { self.entries.remove(key)?.arrears() }
    }

    /// Drops lapsed entries and returns their arrears. A busy key's entry is left for its lane to take.
    pub(super) fn sweep(&mut self, now: Instant, is_busy: impl Fn(&Key) -> bool) -> Vec<(Key, Operation)> {
        let lapsed = self.entries.extract_if(|key, denial| denial.until <= now && !is_busy(key));
        lapsed.filter_map(|(key, denial)| Some((key, denial.arrears()?))).take(MAX_ARREARS_PER_SWEEP).collect()
    }
}
