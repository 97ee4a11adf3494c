//! One call on its way: its operations go out together, each gets an answer from the store or from its failure
//! policy.

mod give_back;

use std::ops::Range;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::lanes::{Answer, Pending, Submitted};
use super::{Source, Worker};
use crate::model::{Action, FailurePolicy, Key, Millis, Operation, RateLimit, Verdict};
use crate::store::StoreError;

/// The wait that the policy `deny` reports: the store may be back by then.
const POLICY_RETRY: Millis = 1000;

pub(super) struct Call {
    /// One per descriptor.
    pub subjects: SmallVec<[Subject; 1]>,
    pub checks: SmallVec<[Check; 1]>,
}

pub(super) struct Subject {
    pub target: Target,
    /// The rule that the descriptor reached, whether or not it applies.
    pub matched: Option<usize>,
    pub shadow: bool,
    pub quota: bool,
    pub checks: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Nothing,
    Rule,
    Unlimited,
    Replaced,
    Override(RateLimit),
}

/// One limit of one descriptor.
pub(super) struct Check {
    pub limit: RateLimit,
    pub name: Bytes,
    pub key: Key,
    pub operation: Operation,
    pub progress: Progress,
    /// The store's answer to a `Reserve`, if the deadline came first.
    pub late: Option<Pending>,
    /// It was planned as a `Reserve`, and goes out as a dry run first.
    pub held: bool,
}

pub(super) enum Progress {
    Planned,
    Waiting(Pending),
    Answered(Answer),
    /// Under the policy `error`.
    Failed(StoreError),
}

impl Call {
    pub(super) fn with_capacity(descriptors: usize) -> Self {
        Self { subjects: SmallVec::with_capacity(descriptors), checks: SmallVec::with_capacity(descriptors) }
    }

    pub(super) fn submit(&mut self, worker: &Worker, now: Instant) {
        if self.may_give_back() {
            self.hold_back(worker, now);
        }
        self.checks.iter_mut().for_each(|check| check.submit(worker, now));
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.checks.iter().any(|check| matches!(check.progress, Progress::Waiting(_)))
    }

    pub(super) fn may_give_back(&self) -> bool {
        self.checks.iter().any(|check| check.held || check.operation.action == Action::Reserve)
    }

    pub(super) async fn settle(&mut self, worker: &Worker, deadline: Instant) {
        if self.is_waiting() {
            self.wait(worker, deadline).await;
        }
        if self.may_give_back() {
            // Boxed, so that calls that give nothing back do not carry its state.
            Box::pin(self.reconcile(worker, deadline)).await;
        }
    }

    async fn wait(&mut self, worker: &Worker, deadline: Instant) {
        let answers = async {
            for check in &mut self.checks {
                if let Progress::Waiting(pending) = &mut check.progress {
                    let result = pending.answer().await;
                    check.conclude(result, worker);
                }
            }
        };
        if timeout_at(deadline, answers).await.is_ok() {
            return;
        }
        for check in &mut self.checks {
            match std::mem::replace(&mut check.progress, Progress::Planned) {
                Progress::Waiting(mut pending) => {
                    let result = pending.try_answer().unwrap_or_else(|| {
                        check.late = (check.operation.action == Action::Reserve).then_some(pending);
                        Err(StoreError::PerhapsApplied("it did not answer before the caller's deadline".into()))
                    });
                    check.conclude(result, worker);
                }
                settled => check.progress = settled,
            }
        }
    }

    /// Whether a descriptor is denied, shadow mode aside.
    pub(super) fn is_denied(&self, subject: &Subject) -> bool {
        self.checks[subject.checks.clone()].iter().any(Check::is_denied)
    }

    /// Any ordinary descriptor is denied, or there are `quota_mode` descriptors and all of them are.
    pub(super) fn is_over_limit(&self) -> bool {
        let over = |subject: &Subject| !subject.shadow && self.is_denied(subject);
        let mut quotas = self.subjects.iter().filter(|each| each.quota && each.target != Target::Unlimited).peekable();
        self.subjects.iter().any(|subject| !subject.quota && over(subject))
            || quotas.peek().is_some() && quotas.all(over)
    }
}

impl Check {
    fn submit(&mut self, worker: &Worker, now: Instant) {
        if self.operation.allowance.rate == 0 {
            let admitted = self.operation.action == Action::Refund;
            let retry = if admitted { 0 } else { self.limit.meter.window.millis() };
            return self.answer(Verdict { admitted, retry, ..Verdict::default() }, Source::Store);
        }
        if self.operation.action == Action::Reset {
            worker.engine.local.apply_now(&self.key, &self.operation);
        }
        match worker.lanes_for(self.key.meter()).submit(&self.key, self.operation, now) {
            Submitted::Pending(pending) => self.progress = Progress::Waiting(pending),
            Submitted::Done(result) => self.conclude(result, worker),
        }
    }

    fn is_denied(&self) -> bool {
        matches!(self.progress, Progress::Answered(answer) if !answer.verdict.admitted)
    }

    fn answer(&mut self, verdict: Verdict, source: Source) {
        self.progress = Progress::Answered(Answer { verdict, source });
    }

    fn conclude(&mut self, result: Result<Answer, StoreError>, worker: &Worker) {
        match result {
            Ok(answer) => self.progress = Progress::Answered(answer),
            Err(error) => self.answer_by_policy(error, worker),
        }
    }

    fn answer_by_policy(&mut self, error: StoreError, worker: &Worker) {
        let engine = &worker.engine;
        let Operation { action, cost, .. } = self.operation;
        let allow =
            Verdict { admitted: true, used: if action == Action::Refund { 0 } else { cost }, ..Verdict::default() };
        match self.limit.on_store_failure.unwrap_or(engine.behaviour().on_store_failure) {
            // No policy can stand in for a reset that did not happen.
            _ if action == Action::Reset => self.progress = Progress::Failed(error),
            FailurePolicy::Error => self.progress = Progress::Failed(error),
            FailurePolicy::Local => {
                self.answer(engine.local.apply_now(&self.key, &self.operation).unwrap_or(allow), Source::Local);
            }
            FailurePolicy::Deny if action != Action::Refund => {
                self.answer(Verdict { retry: POLICY_RETRY, ..Verdict::default() }, Source::Policy);
            }
            FailurePolicy::Allow | FailurePolicy::Deny => self.answer(allow, Source::Policy),
        }
    }
}
