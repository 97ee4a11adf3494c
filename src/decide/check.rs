//! One limit of one descriptor. What its caller is told and what the store recorded are kept apart, because they
//! differ whenever the store is late or fails.

use std::sync::Arc;

use bytes::Bytes;

use super::Counting;
use crate::model::{
    Action, Answer, FailurePolicy, Key, Millis, Operation, RateLimit, Source, StoreError, Terms,
    Verdict,
};

/// The wait that the policy `deny` reports: the store may be back by then.
const POLICY_RETRY: Millis = 1000;

#[derive(Clone)]
pub(crate) struct Check {
    pub limit: RateLimit,
    pub name: Bytes,
    pub key: Key,
    pub operation: Operation,
    /// What the caller is told, once that is known. An error stands under the policy `error`.
    pub told: Option<Result<Answer, StoreError>>,
    pub terms: Terms,
    pub(super) record: Record,
    pub(super) policy: FailurePolicy,
    /// It was planned as a `Reserve`.
    pub(super) reversible: bool,
    /// The call's denial means that this limit must not keep the cost.
    pub(super) gives_back: bool,
    pub(super) role: Role,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Role {
    Limit,
    /// A limit that a hold is taken on.
    Hold,
    /// A limit whose hold is ended. `found` says whether there was one, once that is known.
    Settle {
        found: Option<bool>,
    },
    /// Not a limit, but the estimate of a hold on the limit before it.
    Estimate,
    /// Not a limit, but the lockout of the limit before it, with its waits.
    Lockout(Arc<[Millis]>),
}

/// What is known of the operation's effect in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Unasked,
    /// Its operation depends on the answer to another check.
    Deferred,
    Asked,
    Admitted {
        receipt: Millis,
    },
    Denied,
    /// The store failed, and certainly recorded nothing.
    Missing,
    /// The reservation is on its way back, with a read of the counter behind it.
    Returning,
    /// An estimate is being noted, or a lockout started.
    Following,
    /// Nothing more can be done: the count is right, or it cannot be known whether it is.
    Closed,
}

impl Record {
    pub(super) fn of(result: &Result<Answer, StoreError>) -> Self {
        match result {
            Ok(Answer { verdict, .. }) if verdict.admitted => Self::Admitted {
                receipt: verdict.receipt,
            },
            Ok(_) => Self::Denied,
            Err(StoreError::NotApplied(_)) => Self::Missing,
            Err(StoreError::PerhapsApplied(_) | StoreError::Key(_)) => Self::Closed,
        }
    }
}

impl Check {
    pub(crate) fn answer(&self) -> Option<&Answer> {
        self.told.as_ref()?.as_ref().ok()
    }

    /// Whether its key is a limit's counter, and not state that is kept beside one.
    pub(crate) fn is_limit(&self) -> bool {
        !matches!(self.role, Role::Estimate | Role::Lockout(_))
    }

    /// It admits the call, unless it is asked after all.
    pub(super) fn defer(&mut self) {
        self.record = Record::Deferred;
        self.told = Some(Ok(Answer::new(
            Verdict {
                admitted: true,
                ..Verdict::default()
            },
            Source::Policy,
        )));
    }

    pub(super) fn is_denied(&self) -> bool {
        self.answer().is_some_and(|answer| !answer.verdict.admitted)
    }

    /// Sends the operation. Returns its result, unless that is still to come.
    pub(super) fn ask(
        &mut self,
        index: usize,
        counting: &mut impl Counting,
    ) -> Option<Result<Answer, StoreError>> {
        if self.operation.allowance.rate == 0 {
            let admitted = self.operation.action == Action::Refund;
            let wait = if self.limit.meter.algorithm.is_rate() {
                self.limit.meter.window.millis()
            } else {
                POLICY_RETRY
            };
            let retry = if admitted { 0 } else { wait };
            self.told = Some(Ok(Answer::new(
                Verdict {
                    admitted,
                    retry,
                    ..Verdict::default()
                },
                Source::Store,
            )));
            self.record = Record::Closed;
            return self.told.clone();
        }
        if self.operation.action == Action::Reset {
            counting.locally(&self.key, &self.operation);
        }
        self.record = Record::Asked;
        counting
            .ask(index, self, self.operation)
            .inspect(|result| self.conclude(result.clone(), counting))
    }

    /// Takes a result that came in time.
    pub(super) fn conclude(
        &mut self,
        result: Result<Answer, StoreError>,
        counting: &mut impl Counting,
    ) {
        self.record = Record::of(&result);
        match result {
            Ok(answer) => self.told = Some(Ok(answer)),
            Err(error) => self.answer_by_policy(error, counting),
        }
    }

    pub(super) fn answer_by_policy(&mut self, error: StoreError, counting: &mut impl Counting) {
        let Operation { action, cost, .. } = self.operation;
        let uncounted = |verdict| Ok(Answer::new(verdict, Source::Policy));
        self.told = Some(match (self.policy, action) {
            // No policy can stand in for a reset that did not happen.
            (FailurePolicy::Error, _) | (_, Action::Reset) => Err(error),
            (FailurePolicy::Local, _) => Ok(Answer::new(
                counting.locally(&self.key, &self.operation),
                Source::Local,
            )),
            (_, Action::Refund) => uncounted(Verdict {
                admitted: true,
                ..Verdict::default()
            }),
            (FailurePolicy::Allow, _) => uncounted(Verdict {
                admitted: true,
                used: cost,
                ..Verdict::default()
            }),
            (FailurePolicy::Deny, _) => uncounted(Verdict {
                retry: POLICY_RETRY,
                ..Verdict::default()
            }),
        });
    }
}
