//! A worker's recent denials, so that a flood costs the store almost nothing.
//!
//! An entry answers only what the store would have answered, as far as this worker can know: the same allowance and
//! cost, before the wait is over, with nothing that could free room in between. What other workers and replicas do
//! to the key shows after a second at most.
//!
//! A fixed window also counts the costs that it denies. Were those sent afterwards, their refunds could overtake
//! them and erase other hits. So they are charged ahead: the second denial in a row also pays for the next 2, the
//! one after those for 6, and so on. What is not used comes off again, as a rebate.

use hashbrown::HashMap;

use super::Ask;
use crate::model::{Action, Key, MAX_COUNT, Micros, Millis, Operation, Verdict};

const MAX_ENTRIES: usize = 16_384;
const MAX_AGE: Millis = 1000;
/// Leaves time for the sweep and the rebate within `MAX_AGE`.
const MAX_PREPAID_AGE: Millis = 800;
const SWEEP_INTERVAL: Micros = 100_000;
/// A rebate cannot tell a reset from refunds, so it stops at the limit, and would swallow refunds that had gone
/// below it. So a worker that sees a refund charges nothing ahead for this long.
const REFUND_MEMORY: Micros = 3_600_000_000;

#[derive(Default)]
pub(super) struct Denials {
    entries: HashMap<Key, Denial>,
    next_sweep: Micros,
    no_prepaying_until: Micros,
}

struct Denial {
    operation: Operation,
    verdict: Verdict,
    /// Waits count down from here, which is no earlier than the store's own clock did.
    received: Micros,
    until: Micros,
    /// The cost that was charged ahead, in the window that `receipt` names, and how much of it is used.
    prepaid: u64,
    receipt: Millis,
    used: u64,
}

impl Denial {
    fn is_for(&self, operation: &Operation) -> bool {
        operation.is_charge()
            && (operation.cost, operation.allowance)
                == (self.operation.cost, self.operation.allowance)
    }

    fn covers(&self, operation: &Operation, now: Micros) -> bool {
        let paid = !operation.records_a_denial() || self.used + operation.cost <= self.prepaid;
        self.is_for(operation) && paid && now < self.until
    }

    fn rebate(&self) -> Option<Operation> {
        let unused = Some(self.prepaid - self.used).filter(|&unused| unused > 0)?;
        Some(Operation::new(
            Action::Rebate(self.receipt),
            unused,
            self.operation.allowance,
        ))
    }
}

impl Denials {
    /// Takes note of a denial that was the last of its store call, and of the cost and receipt of any prepayment.
    pub(super) fn learn(
        &mut self,
        key: &Key,
        ask: &Ask,
        verdict: Verdict,
        prepaid: Option<(u64, Millis)>,
        sent: Micros,
        received: Micros,
    ) {
        let operation = ask.operation;
        let (prepaid, receipt) = prepaid
            .filter(|&(_, receipt)| receipt > 0)
            .unwrap_or_default();
        let age = if prepaid > 0 {
            MAX_PREPAID_AGE
        } else {
            MAX_AGE
        };
        // The store's clock drops up to a millisecond. A cost that can never fit reports no real wait.
        let until = sent
            + 1000
                * if operation.can_ever_fit() {
                    verdict.retry.saturating_sub(1).min(age)
                } else {
                    0
                };
        let useful = operation.is_charge()
            && (ask.may_prepay() || !operation.records_a_denial())
            && until > received;
        // Whatever was charged ahead needs an entry, for its rebate.
        if prepaid > 0 || useful && self.entries.len() < MAX_ENTRIES {
            self.entries.insert(
                key.clone(),
                Denial {
                    operation,
                    verdict,
                    received,
                    until,
                    prepaid,
                    receipt,
                    used: 0,
                },
            );
        }
    }

    pub(super) fn covers(&self, key: &Key, operation: &Operation, now: Micros) -> bool {
        self.entries
            .get(key)
            .is_some_and(|denial| denial.covers(operation, now))
    }

    pub(super) fn answer(
        &mut self,
        key: &Key,
        operation: &Operation,
        now: Micros,
    ) -> Option<Verdict> {
        let denial = self
            .entries
            .get_mut(key)
            .filter(|denial| denial.covers(operation, now))?;
        if operation.records_a_denial() {
            denial.used += operation.cost;
        }
        let elapsed = now.saturating_sub(denial.received) / 1000;
        Some(Verdict {
            used: (denial.verdict.used + denial.used).min(MAX_COUNT),
            reset: denial.verdict.reset.saturating_sub(elapsed),
            retry: denial.verdict.retry.saturating_sub(elapsed),
            ..denial.verdict
        })
    }

    /// Drops a key's entry before `next` is sent. Returns its rebate, and a prepayment if `next` goes on with the flood.
    pub(super) fn retire(
        &mut self,
        key: &Key,
        next: Option<&Ask>,
        now: Micros,
    ) -> [Option<Operation>; 2] {
        if next.is_some_and(|next| next.operation.action == Action::Refund) {
            self.no_prepaying_until = now + REFUND_MEMORY;
        }
        let entry = if self.entries.is_empty() {
            None
        } else {
            self.entries.remove(key)
        };
        let Some(denial) = entry else {
            return [None; 2];
        };
        let Operation {
            cost, allowance, ..
        } = denial.operation;
        let goes_on = next.is_some_and(|next| next.may_prepay() && denial.is_for(&next.operation));
        let total = 2 * (denial.used + cost);
        // A count that reached its ceiling could not be taken back exactly.
        let prepays = goes_on && now >= self.no_prepaying_until && total < MAX_COUNT >> 12;
        [
            denial.rebate(),
            prepays.then(|| Operation::new(Action::Prepay, total, allowance)),
        ]
    }

    /// Drops lapsed entries, or all of them, and returns their rebates.
    pub(super) fn sweep(&mut self, now: Micros, all: bool) -> Vec<(Key, Operation)> {
        if now < self.next_sweep && !all {
            return Vec::new();
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        let lapsed = self
            .entries
            .extract_if(|_, denial| all || denial.until <= now);
        lapsed
            .filter_map(|(key, denial)| Some((key, denial.rebate()?)))
            .collect()
    }

    pub(super) fn next_sweep(&self) -> Option<Micros> {
        (!self.entries.is_empty()).then_some(self.next_sweep)
    }
}
