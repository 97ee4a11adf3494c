//! Holds: a call takes a slot or charges an estimate, and a later call with the same id, at any replica, ends that.
//!
//! A slot is kept under its id. A rate's counter has no room for ids, so what a hold was charged is noted under a key
//! of its own, by the check that follows the counter's. A hold writes that note once it is admitted, and a settle takes
//! it and then corrects the counter. Whatever fails on the way, the counter is left too high and never too low.

use smallvec::SmallVec;

use super::call::{Call, Stage};
use super::check::{Check, Record, Role};
use super::{Counting, Planner};
use crate::model::{
    Action, Algorithm, Align, Answer, FailurePolicy, HoldId, Intent, MAX_COUNT, Meter, Millis,
    Operation, Overdraft, RECEIPT_SLACK, Source, StoreError, Verdict, Window,
};

/// A time that a store takes for its own present.
const NOW: Millis = MAX_COUNT;

impl Planner<'_> {
    /// Makes the last check that of a hold or of its end, if the call is one, and adds any check of its estimate.
    pub(super) fn plan_hold(
        &self,
        checks: &mut SmallVec<[Check; 1]>,
        intent: Intent,
        max_hold: Window,
    ) {
        let Some(check) = checks.last_mut() else {
            return;
        };
        let (Intent::Hold(HoldId(id)) | Intent::Settle(HoldId(id)) | Intent::Release(HoldId(id))) =
            intent
        else {
            return;
        };
        let (holds, cost) = (intent.spends(), check.operation.cost);
        check.operation.allowance.overdraft = Overdraft::Refuse;
        (check.limit.overdraft, check.terms.prefetch) = (Some(Overdraft::Refuse), false);
        check.role = if holds {
            Role::Hold
        } else {
            Role::Settle { found: None }
        };
        let concurrent = check.limit.meter.algorithm == Algorithm::Concurrent;
        if !holds && (concurrent || check.policy != FailurePolicy::Local) {
            check.policy = FailurePolicy::Allow;
        }
        if concurrent {
            (check.operation.action, check.operation.cost) = (
                if holds {
                    Action::Hold(id)
                } else {
                    Action::GiveBack(id)
                },
                1,
            );
            check.reversible = holds;
            return;
        }
        let mut estimate = self.beside(
            check,
            Meter {
                algorithm: Algorithm::Estimate,
                window: max_hold,
            },
            id,
        );
        (estimate.role, estimate.policy) = (Role::Estimate, FailurePolicy::Allow);
        if holds {
            (check.operation.action, check.reversible) = (Action::Reserve, cost > 0);
            estimate.defer();
        } else {
            // The counter's operation is known once the estimate is.
            check.defer();
            estimate.operation.action = Action::GiveBack(0);
        }
        // An estimate of 0 charges no window, and its settle is that of an unknown id.
        checks.extend((cost > 0 || !holds).then_some(estimate));
    }
}

impl Call {
    /// The call is decided. If the check before `index` keeps a hold's estimate, returns the operation that notes it.
    pub(super) fn note_estimate(
        &mut self,
        index: usize,
        counting: &mut impl Counting,
    ) -> Option<Operation> {
        let [counter, estimate] = self.checks.get_disjoint_mut([index - 1, index]).ok()?;
        let kept = estimate.record == Record::Deferred && !counter.gives_back;
        let answer = counter
            .answer()
            .filter(|answer| kept && answer.verdict.admitted)?;
        let note = Operation::new(
            Action::Hold(answer.verdict.receipt),
            counter.operation.cost,
            estimate.operation.allowance,
        );
        if answer.source == Source::Local {
            counting.locally(&estimate.key, &note);
        }
        (answer.source == Source::Store).then_some(note)
    }

    /// The store has answered the check at `index`, in time or not. If that ends a hold, does the rest.
    pub(super) fn end_hold(
        &mut self,
        index: usize,
        result: &Result<Answer, StoreError>,
        counting: &mut impl Counting,
    ) {
        let check = &mut self.checks[index];
        if !matches!(
            (&check.role, check.operation.action),
            (
                Role::Settle { found: None } | Role::Estimate,
                Action::GiveBack(_)
            )
        ) {
            return;
        }
        let in_store = result
            .as_ref()
            .ok()
            .map(|answer| answer.verdict)
            .filter(|verdict| verdict.receipt > 0);
        // The hold may have been admitted here, while the store was away.
        let hold = in_store.unwrap_or_else(|| counting.locally(&check.key, &check.operation));
        let found = Role::Settle {
            found: Some(hold.receipt > 0),
        };
        if matches!(check.role, Role::Settle { .. }) {
            // If the store was late for the hold, it has a slot here as well.
            if in_store.is_some() {
                counting.locally_too(&check.key, &check.operation);
            }
            check.role = found;
            return;
        }
        let counter = &mut self.checks[index - 1];
        let (action, cost) = correction(counter, hold);
        (
            counter.role,
            counter.operation.action,
            counter.operation.cost,
        ) = (found, action, cost);
        if matches!(action, Action::GiveBack(_)) {
            // If the store fails it, the local count is corrected as the debt is noted.
            counter.policy = FailurePolicy::Allow;
            if in_store.is_none() && cost > 0 {
                // A local receipt means nothing to the store, which is told of the whole estimate.
                counting.locally(&counter.key, &counter.operation);
                counter.operation.cost = 0;
            }
        }
        if self.stage == Stage::Reserve {
            counter.record = Record::Unasked;
            self.ask(index - 1, counting);
        } else {
            counter.record = Record::Missing;
            counter.settle(self.at, counting);
        }
    }
}

/// What turns a hold's estimate, which is its `used`, into the settle's cost. A release is planned as a read.
fn correction(counter: &Check, hold: Verdict) -> (Action, u64) {
    let (Meter { algorithm, window }, cost) = (counter.limit.meter, counter.operation.cost);
    if counter.operation.action == Action::DryRun {
        return (Action::GiveBack(0), 0);
    } else if cost <= hold.used {
        return (Action::GiveBack(hold.receipt), hold.used - cost);
    }
    // A time in the window that the receipt names. A bucket has no windows, and its refill has gone to the estimate.
    let time = match algorithm {
        _ if hold.receipt == 0 => NOW,
        Algorithm::FixedWindow if window.align() == Align::FirstHit => {
            (hold.receipt + RECEIPT_SLACK).saturating_sub(window.millis())
        }
        Algorithm::FixedWindow => hold.receipt.saturating_sub(5 * RECEIPT_SLACK),
        Algorithm::SlidingCounter | Algorithm::SlidingLog => hold.receipt,
        _ => NOW,
    };
    (Action::Late(time), cost - hold.used)
}
