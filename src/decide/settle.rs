//! Once a call is decided, brings the store in line with what its caller is told.
//!
//! - A denied call gives back what it reserved.
//! - A reservation never overdraws, so a limit that is charged for its denials has that cost confirmed afterwards.
//! - What `local` admitted and the store certainly lacks is written back, to the window in which it was spent.

use super::Counting;
use super::call::{Call, Scope};
use super::check::{Check, Record, Role};
use crate::model::{
    Action, Align, Answer, FailurePolicy, Millis, Operation, Overdraft, RECEIPT_SLACK, Source,
    StoreError,
};

impl Call {
    pub(super) fn mark_what_gives_back(&mut self) {
        let denied = self.scope != Scope::Nothing && self.is_over_limit();
        let whole_call = denied && self.scope == Scope::WholeCall;
        for part in &self.parts {
            let gives_back =
                whole_call || self.scope != Scope::Nothing && !part.shadow && self.is_denied(part);
            for check in &mut self.checks[part.checks.clone()] {
                // A hold is for work that a denied call will not do.
                check.gives_back =
                    (gives_back || denied && check.role == Role::Hold) && check.reversible;
            }
        }
    }

    /// Every check has been told something. With `wait`, the reply is held until the give-backs have landed.
    pub(super) fn settle(&mut self, wait: bool, counting: &mut impl Counting) {
        let mut deniers = 0;
        if self.checks.iter().any(|check| check.reversible) {
            self.mark_what_gives_back();
            deniers = self.checks.iter().filter(|check| check.is_denied()).count();
        }
        for (index, check) in self.checks.iter_mut().enumerate() {
            check.confirm(self.at, deniers == 1, counting);
            check.take_back_the_answer(counting);
            if check.settle(self.at, counting) && wait {
                let read = Operation::new(Action::DryRun, 0, check.operation.allowance);
                check.record = Record::Returning;
                match counting.ask(index, check, read) {
                    Some(result) => check.read_after_give_back(result),
                    None => {
                        (self.awaited, self.outstanding) = (self.awaited + 1, self.outstanding + 1)
                    }
                }
            }
        }
        for index in 1..self.checks.len() {
            let operation = match self.checks[index].role {
                Role::Estimate => self.note_estimate(index, counting),
                Role::Lockout(_) => self.start_lockout(index, deniers == 1, counting),
                _ => None,
            };
            let (check, Some(operation)) = (&mut self.checks[index], operation) else {
                continue;
            };
            if wait {
                check.record = Record::Following;
                match counting.ask(index, check, operation) {
                    Some(result) => check.followed(result, counting),
                    None => {
                        (self.awaited, self.outstanding) = (self.awaited + 1, self.outstanding + 1)
                    }
                }
            } else if check.role == Role::Estimate {
                counting.owe(&check.key, operation, 0);
            }
        }
    }
}

impl Check {
    /// Takes the answer to the note of an estimate, or to the start of a lockout.
    pub(super) fn followed(
        &mut self,
        result: Result<Answer, StoreError>,
        counting: &mut impl Counting,
    ) {
        self.record = Record::Closed;
        match result {
            Ok(answer) => self.told = Some(Ok(answer)),
            Err(error) if self.policy == FailurePolicy::Local => {
                self.answer_by_policy(error, counting)
            }
            Err(_) => {}
        }
    }

    /// Sends what the store's record lacks, if that is known by now. Returns whether it was a give-back.
    pub(super) fn settle(&mut self, at: Millis, counting: &mut impl Counting) -> bool {
        let local = self
            .answer()
            .filter(|answer| answer.source == Source::Local)
            .map(|answer| answer.verdict);
        // A limit that spells out `charge` also keeps what it denies, which may be a bill for work already done.
        let billed = self.limit.overdraft == Some(Overdraft::Charge);
        let spends = self.operation.is_charge() || matches!(self.operation.action, Action::Late(_));
        let spent = local.is_some_and(|it| it.admitted || billed)
            && spends
            && self.key.meter().algorithm.is_rate();
        // A `first_hit` window that is not open starts with the late cost, so that is dated at its window's start.
        let window = self.key.meter().window;
        let start = local
            .filter(|it| window.align() == Align::FirstHit && it.receipt > 0)
            .map(|it| it.receipt);
        let at = start.map_or(at, |end| {
            at.min((end + RECEIPT_SLACK).saturating_sub(window.millis()))
        });
        let action = match self.record {
            Record::Admitted { receipt } if self.gives_back && self.operation.is_reservation() => {
                Action::GiveBack(receipt)
            }
            _ if self.gives_back || self.operation.cost == 0 => return false,
            Record::Missing if matches!(self.role, Role::Settle { .. }) => {
                match self.operation.action {
                    Action::Late(time) => Action::Late(time.min(at)),
                    give_back => give_back,
                }
            }
            Record::Missing if spent => Action::Late(at),
            Record::Missing if local.is_some() && self.operation.action == Action::Refund => {
                Action::Refund
            }
            Record::Denied if spent && !self.operation.records_a_denial() => Action::Late(at),
            _ => return false,
        };
        self.record = Record::Closed;
        let used = self.answer().map_or(0, |answer| answer.verdict.used);
        counting.owe(
            &self.key,
            Operation {
                action,
                ..self.operation
            },
            used,
        );
        self.gives_back
    }

    /// In a burst, a shared limit can be full of reservations that are all about to be given back. Charging it for
    /// those denials would use it up for good, so in a crowd only a call's sole denier is charged.
    fn confirm(&mut self, at: Millis, sole_denier: bool, counting: &mut impl Counting) {
        if self.reversible
            && self.record == Record::Denied
            && self.operation.allowance.overdraft == Overdraft::Charge
            && let Some(Ok(answer)) = &mut self.told
            && (sole_denier || !answer.crowded || !self.gives_back)
        {
            answer.verdict.used += self.operation.cost;
            counting.owe(
                &self.key,
                Operation {
                    action: Action::Overdraw(at),
                    ..self.operation
                },
                answer.verdict.used,
            );
        }
    }

    /// Takes a reservation that will not be kept out of the reply, and out of the local count if it is there.
    fn take_back_the_answer(&mut self, counting: &mut impl Counting) {
        if self.gives_back
            && self.operation.is_reservation()
            && let Some(Ok(Answer {
                verdict, source, ..
            })) = &mut self.told
            && verdict.admitted
        {
            match source {
                Source::Local => {
                    let give_back = Operation {
                        action: Action::GiveBack(verdict.receipt),
                        ..self.operation
                    };
                    *verdict = counting.locally(&self.key, &give_back);
                }
                _ => verdict.used = verdict.used.saturating_sub(self.operation.cost),
            }
        }
    }

    pub(super) fn read_after_give_back(&mut self, result: Result<Answer, StoreError>) {
        self.record = Record::Closed;
        if let (Some(Ok(told)), Ok(read)) = (&mut self.told, result) {
            (told.verdict.used, told.verdict.reset) = (read.verdict.used, read.verdict.reset);
        }
    }
}
