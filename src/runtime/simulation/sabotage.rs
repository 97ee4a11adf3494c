//! Faults that a rate limiter can have, put between the core and its store, to show that the checks notice them.

use super::scenario::{MS, Scenario};
use crate::algorithm::State;
use crate::counters::Batch;
use crate::model::{
    Action, Micros, Millis, Operation, Overdraft, StoreError, Verdict, Verdicts, Window,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    /// A reservation's denial is not final: it needs a second store call, and that one times out.
    OverturnDenials,
    /// A reservation that meets the end of a window is judged, and not recorded.
    SkipAtWindowEnd,
    /// Denials from the cache are not charged ahead, so their refunds can come first.
    ChargeDenialsAfterwards,
    /// Operations wait in their lane with no deadline.
    QueueForEver,
    /// A replica stops as soon as its callers have their replies.
    ExitAtOnce,
}

/// Each with the line of the contract that it breaks.
pub(super) const ALL: [(Sabotage, u8); 5] = [
    (Sabotage::OverturnDenials, 4),
    (Sabotage::SkipAtWindowEnd, 2),
    (Sabotage::ChargeDenialsAfterwards, 1),
    (Sabotage::QueueForEver, 5),
    (Sabotage::ExitAtOnce, 3),
];

impl Sabotage {
    /// Spares the runs in which it has no effect.
    pub(super) fn could_show_in(self, scenario: &Scenario) -> bool {
        match self {
            Self::ChargeDenialsAfterwards => scenario.refunds > 0.0 && scenario.refunds_apart,
            Self::ExitAtOnce => scenario.shutdown.is_some(),
            _ => true,
        }
    }

    /// The store's work on one operation: its verdict, and the cost that it recorded.
    pub(super) fn step(
        sabotage: Option<Self>,
        state: &mut State,
        window: Window,
        operation: &Operation,
        sent: Millis,
        now: Millis,
    ) -> (Verdict, u64) {
        let read = Operation::new(Action::DryRun, 0, operation.allowance);
        let before = state.step(window, &read, now).used;
        let verdict = match (sabotage, operation.action) {
            (Some(Self::SkipAtWindowEnd), Action::Reserve) if sent / 1000 != now / 1000 => {
                return (state.clone().step(window, operation, now), 0);
            }
            (Some(Self::ChargeDenialsAfterwards), Action::Prepay | Action::Rebate(_)) => {
                state.clone().step(window, operation, now)
            }
            (_, Action::Carry(_)) => state.apply(window, &[*operation], now)[0],
            _ => state.step(window, operation, now),
        };
        let recorded = match operation.action {
            Action::Charge
                if verdict.admitted || operation.allowance.overdraft == Overdraft::Charge =>
            {
                operation.cost
            }
            Action::Reserve if verdict.admitted => operation.cost,
            Action::Prepay | Action::Fetch | Action::Carry(_) => verdict.used - before,
            _ => 0,
        };
        (verdict, recorded)
    }

    pub(super) fn garble(self, batch: &Batch, result: &mut Result<Verdicts, StoreError>) {
        let denied = |(operation, verdict): (&Operation, &Verdict)| {
            operation.action == Action::Reserve && !verdict.admitted
        };
        if self == Self::OverturnDenials
            && batch
                .operations
                .iter()
                .zip(result.iter().flatten())
                .any(denied)
        {
            *result = Err(StoreError::PerhapsApplied("timed out".into()));
        }
    }

    /// How much later than the core says a batch really leaves.
    pub(super) fn holds_back(self, batch: &Batch) -> Micros {
        if self == Self::QueueForEver && batch.asks.len() > 1 {
            1000 * MS
        } else {
            0
        }
    }
}
