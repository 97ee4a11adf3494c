//! Limits that stand or fall together: each reserves its cost, and a denied call gives back what they took.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::{Call, Check, Progress};
use crate::model::{Action, Key, Operation, Overdraft, Verdict};
use crate::runtime::lanes::{Answer, Lanes, Pending, Submitted};
use crate::runtime::{Atomicity, Source, Worker};

impl Call {
    /// A reservation takes room from other callers until it is given back, and one that overdraws takes it for
    /// good. So a call that is known to be denied, or that could overdraw, is judged before it reserves.
    pub(super) fn hold_back(&mut self, worker: &Worker, now: Instant) {
        let doomed = |check: &Check| {
            let Check { key, operation, .. } = check;
            operation.allowance.rate == 0 || worker.lanes_for(key.meter()).knows_denied(key, operation, now)
        };
        let reserves = |check: &Check| check.operation.action == Action::Reserve;
        let overdraws = |check: &Check| reserves(check) && check.operation.allowance.overdraft == Overdraft::Charge;
        if self.checks.iter().any(|check| overdraws(check) || doomed(check)) {
            for check in self.checks.iter_mut().filter(|check| reserves(check) && !doomed(check)) {
                (check.operation.action, check.held) = (Action::DryRun, true);
            }
        }
    }

    pub(super) async fn reconcile(&mut self, worker: &Worker, deadline: Instant) {
        if self.checks.iter().any(|check| check.held) {
            self.release(worker);
            self.wait(worker, deadline).await;
        }
        let mut returns = SmallVec::<[_; 4]>::new();
        for index in self.owing(worker) {
            returns.extend(self.checks[index].give_back(worker).map(|pending| (index, pending)));
        }
        for (index, mut pending) in returns {
            if let Ok(Ok(answer)) = timeout_at(deadline, pending.answer()).await {
                self.checks[index].restore(answer.verdict);
            }
        }
    }

    /// Sends what was held back, unless it would only be given back.
    fn release(&mut self, worker: &Worker) {
        let (owing, now) = (self.owing(worker), Instant::now());
        for (index, check) in self.checks.iter_mut().enumerate().filter(|(_, check)| check.held) {
            let stays_charged = check.is_denied() && check.operation.allowance.overdraft == Overdraft::Charge;
            if stays_charged || owing.binary_search(&index).is_err() {
                check.operation.action = if stays_charged { Action::Charge } else { Action::Reserve };
                check.submit(worker, now);
            }
        }
    }

    /// The checks that may not keep what they reserve, in order.
    fn owing(&self, worker: &Worker) -> SmallVec<[usize; 4]> {
        let behaviour = worker.engine.behaviour();
        if behaviour.shadow_mode {
            return SmallVec::new();
        }
        let whole_call = behaviour.atomicity != Atomicity::Independent && self.is_over_limit();
        let owing = self.subjects.iter().filter(|subject| whole_call || !subject.shadow && self.is_denied(subject));
        owing.flat_map(|subject| subject.checks.clone()).collect()
    }
}

impl Check {
    /// Undoes an admitted `Reserve` wherever it was recorded. Returns what the reply should wait for.
    fn give_back(&mut self, worker: &Worker) -> Option<Pending> {
        let lanes = worker.lanes_for(self.key.meter());
        if let Some(late) = self.late.take() {
            tokio::spawn(give_back_late(lanes.clone(), self.key.clone(), self.operation, late));
        }
        let Progress::Answered(Answer { verdict, source }) = self.progress else { return None };
        let undo = undo(self.operation, verdict)?;
        let after = match source {
            Source::Local => worker.engine.local.apply_now(&self.key, &undo)?,
            Source::Store => match lanes.submit(&self.key, undo, Instant::now()) {
                Submitted::Pending(pending) => return Some(pending),
                Submitted::Done(result) => result.ok()?.verdict,
            },
            Source::Cache | Source::Policy => return None,
        };
        self.restore(after);
        None
    }

    /// Reports what is left after the give-back.
    fn restore(&mut self, after: Verdict) {
        if let Progress::Answered(answer) = &mut self.progress {
            answer.verdict = after;
        }
    }
}

fn undo(operation: Operation, verdict: Verdict) -> Option<Operation> {
    let reserved = operation.action == Action::Reserve && verdict.admitted;
    reserved.then_some(Operation { action: Action::GiveBack(verdict.receipt), ..operation })
}

async fn give_back_late(lanes: Arc<Lanes>, key: Key, operation: Operation, mut late: Pending) {
    if let Some(undo) = late.answer().await.ok().and_then(|answer| undo(operation, answer.verdict)) {
        lanes.submit(&key, undo, Instant::now());
    }
}
