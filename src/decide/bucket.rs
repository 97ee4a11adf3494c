//! The calls behind RLQS. A proxy has admitted its requests already, so these only record and read.

use bytes::Bytes;
use smallvec::SmallVec;

use super::call::{Call, Scope, Stage};
use super::check::{Check, Record, Role};
use super::plan::Planner;
use crate::model::{
    Action, Algorithm, Allowance, FailurePolicy, Key, MAX_COUNT, Millis, Operation, Overdraft,
    RateLimit, Request, Terms,
};

impl Planner<'_> {
    /// Records the request's costs, even past their limits. They were spent over the last `elapsed`.
    pub(crate) fn plan_spent(&self, request: &Request, elapsed: Millis, at: Millis) -> Call {
        let mut call = self.plan(request, at);
        // A report tells of neither single requests nor their ends, so only rates apply. It has one descriptor.
        call.checks
            .retain(|check| check.key.meter().algorithm.is_rate());
        call.parts
            .iter_mut()
            .for_each(|part| part.checks = 0..call.checks.len());
        for check in &mut call.checks {
            // Five seconds of requests do not all count against a limit of one second: only the last second's do.
            let memory = check.limit.seconds_to_refill() * 1000.0;
            let cost = check.operation.cost as f64 * (memory / elapsed as f64).min(1.0);
            check.operation = Operation::new(
                Action::Late(at),
                cost.ceil() as u64,
                check.operation.allowance,
            );
            (check.reversible, check.terms.prefetch) = (false, false);
        }
        call
    }
}

impl Call {
    /// Adds to numbers in the store that are no limits. Each check's verdict has its number as `used`.
    pub(crate) fn adding(changes: impl IntoIterator<Item = (Key, i64)>, at: Millis) -> Self {
        let checks = changes.into_iter().map(|(key, change)| {
            let allowance = Allowance {
                rate: MAX_COUNT,
                capacity: MAX_COUNT,
                overdraft: Overdraft::Refuse,
            };
            let action = if change < 0 {
                Action::Refund
            } else {
                Action::Charge
            };
            Check {
                limit: RateLimit::new(Algorithm::FixedWindow, MAX_COUNT, key.meter().window),
                name: Bytes::new(),
                key,
                operation: Operation::new(action, change.unsigned_abs(), allowance),
                terms: Terms {
                    prepay: false,
                    prefetch: false,
                    remember: false,
                },
                told: None,
                record: Record::Unasked,
                policy: FailurePolicy::Error,
                reversible: false,
                gives_back: false,
                role: Role::Limit,
            }
        });
        let (parts, checks) = (SmallVec::new(), checks.collect());
        Self {
            parts,
            checks,
            scope: Scope::Nothing,
            stage: Stage::Reserve,
            awaited: 0,
            outstanding: 0,
            at,
        }
    }
}
