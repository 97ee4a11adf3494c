//! Lockouts: a key that breaks its limit stays denied for a while, and for longer each time.
//!
//! The lockout is kept under a key of its own, and is asked together with the counter, like a second limit of a list.
//! So a call that it denies gives back what it took from the counter.

use std::sync::Arc;

use smallvec::SmallVec;

use super::call::Call;
use super::check::{Check, Role};
use super::{Counting, Planner};
use crate::model::{
    Action, Algorithm, FailurePolicy, Intent, Meter, Millis, Operation, Overdraft, Source, Window,
};

impl Planner<'_> {
    /// Adds the check of a lockout for the counter at `counter`.
    pub(super) fn plan_lockout(
        &self,
        checks: &mut SmallVec<[Check; 1]>,
        counter: usize,
        intent: Intent,
        waits: &Arc<[Millis]>,
    ) {
        let check = &mut checks[counter];
        let mut lockout = self.beside(
            check,
            Meter {
                algorithm: Algorithm::Lockout,
                window: Window::DAY,
            },
            0,
        );
        (lockout.role, lockout.terms.remember) = (
            Role::Lockout(waits.clone()),
            check.policy == FailurePolicy::Local,
        );
        lockout.operation.action = match intent {
            Intent::Charge | Intent::Hold(_) => Action::Charge,
            Intent::DryRun => Action::DryRun,
            Intent::Reset => Action::Reset,
            Intent::Refund | Intent::Settle(_) | Intent::Release(_) => return,
        };
        (check.operation.allowance.overdraft, check.terms.prefetch) = (Overdraft::Refuse, false);
        if check.operation.is_charge() && check.operation.cost > 0 {
            (check.operation.action, check.reversible) = (Action::Reserve, true);
        }
        checks.push(lockout);
    }
}

impl Call {
    /// The call is decided. If it is a violation of the lockout at `index`, returns the operation that starts one.
    pub(super) fn start_lockout(
        &mut self,
        index: usize,
        sole_denier: bool,
        counting: &mut impl Counting,
    ) -> Option<Operation> {
        let counter = self.checks[..index]
            .iter()
            .rfind(|check| check.is_limit())?;
        // A denial from the cache repeats one that was a violation already. A limit of 0 cannot be kept to.
        // In a burst that another limit denies too, the counter may be full only of costs that are on their way back.
        let counted = counter.answer().is_some_and(|answer| {
            matches!(answer.source, Source::Store | Source::Local)
                && (sole_denier || !answer.crowded)
        });
        let broken = counted && counter.is_denied() && counter.operation.allowance.rate > 0;
        let lockout = &mut self.checks[index];
        let (Role::Lockout(waits), Some(Ok(told))) = (&lockout.role, &mut lockout.told) else {
            return None;
        };
        if !broken
            || !told.verdict.admitted
            || told.source == Source::Policy
            || lockout.operation.action != Action::Charge
        {
            return None;
        }
        let wait = *waits.get(told.verdict.used as usize).or(waits.last())?;
        lockout.operation = Operation::new(Action::Lock, wait, lockout.operation.allowance);
        if told.source == Source::Local {
            told.verdict = counting.locally(&lockout.key, &lockout.operation);
            return None;
        }
        // What the caller is told if the store is too slow to say.
        (told.verdict.admitted, told.verdict.retry) = (false, wait);
        Some(lockout.operation)
    }
}
