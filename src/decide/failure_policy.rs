//! What a caller is told when the store fails, or does not answer by the deadline.
//!
//! `local` counts in this process. `allow` and `deny` give a fixed answer and count nothing.
//! `error` fails the call. The end of a hold is always admitted, since its debt is paid later.

use super::check::{Check, CheckKind, Progress, SlotCheck, Told, ToldLockout};
use crate::counters::Local;
use crate::model::{
    FailurePolicy, Key, LockoutOp, LockoutReply, Millis, Op, RateOp, SlotOp, Source, StoreError,
    UnixTime, Verdict,
};

/// The wait that the policy `deny` reports: the store may be back by then.
pub(super) const POLICY_WAIT: Millis = 1000;

const ADMITTED: Verdict = Verdict {
    admitted: true,
    used: 0,
    reset: 0,
    retry: 0,
};

/// The answer for a check's own operation.
pub(super) fn answer(
    check: &Check,
    op: Op,
    error: StoreError,
    local: &Local,
    now: UnixTime,
) -> Result<Told, StoreError> {
    let verdict = match check.policy {
        // No policy can stand in for a reset that did not happen.
        _ if check.is_reset() => return Err(error),
        FailurePolicy::Error => return Err(error),
        FailurePolicy::Local => {
            let mut told = apply_locally(check, op, local, now);
            told.verdict = check.verdict_for_caller(told.verdict);
            return Ok(told);
        }
        _ if check.is_refund() => ADMITTED,
        FailurePolicy::Allow => Verdict {
            used: cost_of(op),
            ..ADMITTED
        },
        FailurePolicy::Deny => Verdict {
            retry: POLICY_WAIT,
            ..Verdict::default()
        },
    };
    Ok(Told::new(verdict, Source::Policy))
}

/// The answer for one of a check's lockouts.
pub(super) fn answer_lockout(
    check: &Check,
    key: &Key,
    error: StoreError,
    local: &Local,
    now: UnixTime,
) -> Result<ToldLockout, StoreError> {
    let wait = match check.policy {
        _ if check.is_reset() => return Err(error),
        FailurePolicy::Error => return Err(error),
        FailurePolicy::Local => {
            let reply = local.lockout(key, LockoutOp::Peek, now);
            return Ok(ToldLockout {
                reply,
                source: Source::Local,
            });
        }
        FailurePolicy::Allow => 0,
        FailurePolicy::Deny => POLICY_WAIT,
    };
    Ok(ToldLockout {
        reply: LockoutReply {
            wait,
            ..LockoutReply::default()
        },
        source: Source::Policy,
    })
}

/// Answers the end of a hold, whose debt is not paid yet. `store_has_looked` says whether the store
/// has at least searched for the hold, so that only the correction is outstanding.
pub(super) fn answer_settle(
    check: &Check,
    progress: &mut Progress,
    store_has_looked: bool,
    local: &Local,
    now: UnixTime,
) {
    let mut told = Told::new(ADMITTED, Source::Policy);
    match check.kind {
        _ if check.policy != FailurePolicy::Local => {}
        CheckKind::Settle { ref hold, ending } => {
            if !store_has_looked {
                progress.found_hold = local.settle(hold, ending, now);
            }
            let verdict = local.rate(&hold.counter, RateOp::READ, now).verdict;
            told = Told::new(
                Verdict {
                    admitted: true,
                    retry: 0,
                    ..verdict
                },
                Source::Local,
            );
        }
        CheckKind::Slot(limit, SlotCheck::Free { id, .. }) => {
            let reply = local.free_slot(&check.key, limit, id, now);
            if !reply.freed {
                local.free_for_other_replica(&check.key, limit, now);
            }
            progress.found_hold = reply.freed;
            told = Told::new(reply.verdict(), Source::Local);
        }
        _ => {}
    }
    progress.told = Some(Ok(told));
}

pub(super) fn apply_locally(check: &Check, op: Op, local: &Local, now: UnixTime) -> Told {
    match (op, &check.kind) {
        (Op::Rate(_, op), _) => {
            let reply = local.rate(&check.counter(), op, now);
            Told {
                verdict: reply.verdict,
                source: Source::Local,
                local_receipt: reply.receipt,
            }
        }
        (Op::Slots(op), &CheckKind::Slot(limit, _)) => Told::new(
            local.slots(&check.key, limit, op, now).verdict(),
            Source::Local,
        ),
        _ => unreachable!("a check asks for a rate or for slots"),
    }
}

/// What an operation would add to an unused limit.
fn cost_of(op: Op) -> u64 {
    match op {
        Op::Rate(_, RateOp::Take { cost, .. } | RateOp::Add { cost, .. }) => cost.get(),
        Op::Slots(SlotOp::Take { .. }) => 1,
        _ => 0,
    }
}
