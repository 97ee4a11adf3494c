//! Which costs a denied or cancelled call takes back, and what that changes in this process.
//!
//! A rolled-back cost comes out of the reply, and out of the counts of the policy `local`. What the
//! store is owed for it is in `follow_up`.

use super::check::{Check, CheckKind, Fate, Progress, RateCheck, SlotCheck, Stored};
use super::follow_up;
use crate::counters::{Debt, Ending, Local};
use crate::model::{Cost, Estimate, RateOp, Receipt, Source, UnixTime};

/// What a denial takes back, besides holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rollback {
    /// Under `--shadow-mode`, where no call is really denied.
    Nothing,
    /// The other limits of the denied descriptor.
    Descriptor,
    WholeCall,
}

impl Rollback {
    /// Whether the denials so far mean that a check must not keep its cost. A denial in shadow mode
    /// counts for neither its descriptor nor its call.
    pub(super) fn covers(self, check: &Check, part_is_denied: bool, call_is_denied: bool) -> bool {
        if self == Self::Nothing || !check.is_reversible() {
            return false;
        }
        // A hold is for work that a denied call will not do.
        let goes_with_call = self == Self::WholeCall || check.is_hold();
        (call_is_denied && goes_with_call) || part_is_denied
    }
}

/// Takes a cost that is rolled back out of the reply, and out of the local count if it is there.
/// For a hold that `local` admitted, keeps the estimate there.
pub(super) fn apply_fate_to_answer(
    check: &Check,
    progress: &mut Progress,
    local: &Local,
    now: UnixTime,
) {
    let Some(Ok(told)) = &mut progress.told else {
        return;
    };
    if !told.verdict.admitted || progress.only_peeks {
        return;
    }
    let is_local = told.source == Source::Local;
    let receipt = told.local_receipt.unwrap_or(Receipt::EXPIRED);
    match (&check.kind, progress.fate) {
        (&CheckKind::Rate(RateCheck::Spend { cost, .. }), Some(Fate::RollBack)) if is_local => {
            told.verdict = local
                .rate(&check.counter(), RateOp::Undo { cost, receipt }, now)
                .verdict;
        }
        (&CheckKind::Slot(limit, SlotCheck::Take { id, .. }), Some(Fate::RollBack)) if is_local => {
            told.verdict = local.free_slot(&check.key, limit, id, now).verdict();
        }
        (&CheckKind::Rate(RateCheck::Spend { cost, .. }), Some(Fate::RollBack)) => {
            told.verdict.used = (Cost::new(told.verdict.used) - cost).get();
        }
        (CheckKind::Slot(_, SlotCheck::Take { .. }), Some(Fate::RollBack)) => {
            told.verdict.used = told.verdict.used.saturating_sub(1);
        }
        (
            &CheckKind::Rate(RateCheck::Spend {
                cost,
                hold: Some(ref hold),
                ..
            }),
            _,
        ) if is_local => {
            local.save_estimate(hold, Estimate { cost, receipt }, now);
        }
        _ => {}
    }
}

/// Ends a hold that was kept, but whose caller has left. Returns what the store is owed for that.
pub(super) fn cancel_hold(
    check: &Check,
    progress: &mut Progress,
    local: &Local,
    now: UnixTime,
) -> Option<Debt> {
    progress.fate = Some(Fate::RollBack);
    if progress.is_from(Source::Local) {
        match check.kind {
            CheckKind::Rate(RateCheck::Spend {
                hold: Some(ref hold),
                ..
            }) => {
                local.settle(hold, Ending::Cancelled, now);
            }
            CheckKind::Slot(limit, SlotCheck::Take { id, .. }) => {
                local.free_slot(&check.key, limit, id, now);
            }
            _ => {}
        }
    }
    // A pending operation is followed up by its new fate, once the store has answered.
    if progress.stored == Stored::Pending {
        return None;
    }
    follow_up::cancellation(check, progress, now)
}
