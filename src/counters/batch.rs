//! What a call asks of a counter, and the store call that carries it.

use smallvec::SmallVec;

use super::carry::LookUp;
use super::debts::Owed;
use crate::model::{Action, Key, Micros, Operation, StoreError, Terms, Verdicts};

/// Who gets an operation's answer: a call, and one of its checks.
pub(crate) type Waiter = (usize, usize);

#[derive(Clone, Copy)]
pub(crate) struct Ask {
    pub operation: Operation,
    pub waiter: Waiter,
    pub deadline: Micros,
    pub terms: Terms,
}

impl Ask {
    /// Whether a prepayment or a fetch that follows this would be kept for calls like it.
    pub(super) fn goes_with(&self, ahead: &Operation) -> bool {
        let wanted = if ahead.action == Action::Fetch {
            self.may_prefetch()
        } else {
            self.may_prepay()
        };
        wanted && ahead.allowance == self.operation.allowance
    }

    pub(super) fn may_prefetch(&self) -> bool {
        self.terms.prefetch && self.operation.is_charge() && self.operation.cost > 0
    }

    pub(super) fn may_prepay(&self) -> bool {
        self.terms.prepay && self.operation.records_a_denial()
    }
}

/// One store call: any guard and debts, then an operation for each of `asks`, then any charge made ahead.
pub(crate) struct Batch {
    pub key: Key,
    pub operations: SmallVec<[Operation; 1]>,
    pub asks: SmallVec<[Ask; 1]>,
    pub sent: Micros,
    /// In place of operations.
    pub look_up: Option<Box<LookUp>>,
    pub(super) debts: Option<Box<Owed>>,
}

impl Batch {
    /// Whether its guard found no open window, so that nothing in it was applied.
    pub(crate) fn is_void(&self, result: &Result<Verdicts, StoreError>) -> bool {
        self.key.forerunner().is_some()
            && result.as_ref().is_ok_and(|verdicts| !verdicts[0].admitted)
    }

    /// Where the operations of `asks` start.
    pub(crate) fn first_ask(&self) -> usize {
        usize::from(self.key.forerunner().is_some())
            + self.debts.as_ref().map_or(0, |debts| debts.len())
    }
}
