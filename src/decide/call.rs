//! The stages of a call. All its limits are asked at once, and that one round decides it: whatever is sent
//! afterwards only puts the counts right, so no later failure can change the answer.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::check::{Check, Record, Role};
use crate::model::{Action, Answer, Key, Millis, Operation, RateLimit, StoreError, Verdict};
use crate::overrides::Override;

/// The counters, as a call sees them.
pub(crate) trait Counting {
    /// Whether `ask` would deny the check at once, from the cache.
    fn knows_denied(&self, check: &Check) -> bool;

    /// `None` if the answer comes later, through [`Call::hear`] with this `index`.
    fn ask(
        &mut self,
        index: usize,
        check: &Check,
        operation: Operation,
    ) -> Option<Result<Answer, StoreError>>;

    /// Has the store apply an operation that no caller waits for, ahead of whatever is asked of the key later.
    /// `used` is the count as last seen.
    fn owe(&mut self, key: &Key, operation: Operation, used: u64);

    /// Applies an operation to this process's own count, for the failure policy `local`.
    fn locally(&mut self, key: &Key, operation: &Operation) -> Verdict;

    /// As `locally`, for an operation that the store has applied. It is nothing if the two are one.
    fn locally_too(&mut self, _key: &Key, _operation: &Operation) {}
}

#[derive(Clone)]
pub(crate) struct Call {
    /// One for each descriptor.
    pub parts: SmallVec<[Part; 1]>,
    pub checks: SmallVec<[Check; 1]>,
    /// What a denial makes the call give back.
    pub(super) scope: Scope,
    pub(super) stage: Stage,
    /// The answers that the stage waits for.
    pub(super) awaited: usize,
    /// The answers that the store has yet to give, awaited or not.
    pub(super) outstanding: usize,
    /// When the call came, which names the window that its costs belong to.
    pub at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Each limit has been asked to take its cost.
    Reserve,
    /// The call is decided. The reply waits until a denial's reservations are back, and until an estimate is noted
    /// or a lockout started.
    GiveBack,
    /// The reply can be made. The store may still answer, too late for the caller but not for the counts.
    Report,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Under `--shadow-mode`, where no call is really denied.
    Nothing,
    /// The other limits of the denied descriptor.
    Descriptor,
    WholeCall,
}

/// One descriptor of a call.
#[derive(Clone)]
pub(crate) struct Part {
    pub target: Target,
    /// The rule that the descriptor reached, whether or not it applies.
    pub matched: Option<usize>,
    /// The operator's override that covers the descriptor.
    pub in_force: Option<Arc<Override>>,
    pub shadow: bool,
    pub quota: bool,
    pub checks: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Nothing,
    Rule,
    Unlimited,
    Replaced,
    /// An operator's override or the request's own limit, in place of any rule's.
    Substitute(RateLimit),
}

impl Call {
    pub(crate) fn start(&mut self, counting: &mut impl Counting) {
        if self.checks.iter().any(|check| check.reversible) {
            self.spare_if_doomed(counting);
        }
        for index in 0..self.checks.len() {
            self.ask(index, counting);
        }
        self.advance(counting);
    }

    /// Takes the answer to an operation for which [`Counting::ask`] had none.
    pub(crate) fn hear(
        &mut self,
        index: usize,
        result: Result<Answer, StoreError>,
        counting: &mut impl Counting,
    ) {
        self.outstanding -= 1;
        let check = &mut self.checks[index];
        if check.record == Record::Returning {
            check.read_after_give_back(result);
            self.awaited = self.awaited.saturating_sub(1);
        } else if check.record == Record::Following {
            check.followed(result, counting);
            self.awaited = self.awaited.saturating_sub(1);
        } else {
            if self.stage == Stage::Reserve {
                check.conclude(result.clone(), counting);
                self.awaited -= 1;
            } else {
                check.record = Record::of(&result);
                check.settle(self.at, counting);
            }
            self.end_hold(index, &result, counting);
        }
        self.advance(counting);
    }

    /// The deadline has come: the failure policy answers for whatever the store has not.
    pub(crate) fn expire(&mut self, counting: &mut impl Counting) {
        if self.stage == Stage::Reserve {
            let late =
                StoreError::PerhapsApplied("it did not answer before the caller's deadline".into());
            for check in self
                .checks
                .iter_mut()
                .filter(|check| check.record == Record::Asked)
            {
                check.answer_by_policy(late.clone(), counting);
            }
            self.settle(false, counting);
        }
        self.stage = Stage::Report;
    }

    pub(crate) fn can_report(&self) -> bool {
        self.stage == Stage::Report
    }

    /// Whether nothing more will be heard.
    pub(crate) fn is_over(&self) -> bool {
        self.outstanding == 0
    }

    /// Whether a descriptor is denied, shadow mode aside.
    pub(super) fn is_denied(&self, part: &Part) -> bool {
        self.checks[part.checks.clone()]
            .iter()
            .any(Check::is_denied)
    }

    /// Any ordinary descriptor is denied, or there are `quota_mode` descriptors and all of them are. No further
    /// answer can make a true result false.
    pub(crate) fn is_over_limit(&self) -> bool {
        let over = |part: &Part| !part.shadow && self.is_denied(part);
        let mut quotas = self
            .parts
            .iter()
            .filter(|part| part.quota && part.target != Target::Unlimited)
            .peekable();
        self.parts.iter().any(|part| !part.quota && over(part))
            || quotas.peek().is_some() && quotas.all(over)
    }

    /// A reservation takes room from other callers until it is given back. So the denials that need no store are
    /// taken first, and the limits that they would make give back are only read.
    fn spare_if_doomed(&mut self, counting: &mut impl Counting) {
        if !self.checks.iter().all(|check| {
            check.operation.is_charge()
                || matches!(check.role, Role::Hold)
                || check.record == Record::Deferred
        }) {
            return;
        }
        for index in 0..self.checks.len() {
            if self.checks[index].operation.allowance.rate == 0
                || counting.knows_denied(&self.checks[index])
            {
                self.ask(index, counting);
            }
        }
        self.mark_what_gives_back();
        for check in self
            .checks
            .iter_mut()
            .filter(|check| check.gives_back && check.record == Record::Unasked)
        {
            check.operation.action = Action::DryRun;
        }
    }

    pub(super) fn ask(&mut self, index: usize, counting: &mut impl Counting) {
        if self.checks[index].record == Record::Unasked {
            match self.checks[index].ask(index, counting) {
                Some(result) => self.end_hold(index, &result, counting),
                None => (self.awaited, self.outstanding) = (self.awaited + 1, self.outstanding + 1),
            }
        }
    }

    fn advance(&mut self, counting: &mut impl Counting) {
        if self.stage == Stage::Reserve && self.awaited == 0 {
            self.stage = Stage::GiveBack;
            self.settle(true, counting);
        }
        if self.awaited == 0 {
            self.stage = Stage::Report;
        }
    }
}
