//! What is asked of one counter, and its answer.

use smallvec::SmallVec;

use super::{Allowance, Millis, Overdraft};

/// Costs and counts saturate here, so that the sum of two is exact in Lua's doubles.
pub(crate) const MAX_COUNT: u64 = 1 << 52;
/// The end of a fixed window is read from Redis less than this far off.
pub(crate) const RECEIPT_SLACK: Millis = 100;

/// The most operations in one store call.
pub(crate) const MAX_BATCH: usize = 256;

/// What to do with a cost. Of a rate, only `Charge`, `Reserve` and `DryRun` can be denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Record the cost if it fits. If it does not, `overdraft` decides.
    Charge,
    /// Record the cost only if it fits, and give a receipt with which it can be given back.
    Reserve,
    /// Judge the cost and record nothing.
    DryRun,
    Refund,
    /// Undo the cost with this receipt, unless time has already undone it.
    GiveBack(Millis),
    /// Record the cost as spent at this Unix time, even past the limit, and never in a later window.
    Late(Millis),
    /// As `Late`, but only if the cost does not fit now.
    Overdraw(Millis),
    /// For a fixed window: record the cost, with a receipt, only if the counter is overdrawn.
    Prepay,
    /// For a fixed window: as `GiveBack`, but never take the count below the capacity.
    Rebate(Millis),
    /// For a fixed window: record the cost, but at most a hundredth of what is left, with a receipt if that is any.
    Fetch,
    Reset,
    /// For a fixed window, first in a batch: deny this and skip the rest, unless the window is open.
    Expect,
    /// For a fixed window, first in a batch: unless the window is open, open it with the cost as spent at this time.
    /// After this or `Expect`, the window stays open even if its count falls to 0.
    Carry(Millis),
    /// For slots: take one in the name of this id, which is its receipt. For estimates: remember the cost with this
    /// receipt. `GiveBack` ends either.
    Hold(u64),
    /// For a lockout: start one that lasts for the cost in milliseconds, unless one is running.
    Lock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub action: Action,
    /// At most [`MAX_COUNT`].
    pub cost: u64,
    pub allowance: Allowance,
}

impl Operation {
    pub(crate) fn new(action: Action, cost: u64, allowance: Allowance) -> Self {
        Self {
            action,
            cost: cost.min(MAX_COUNT),
            allowance,
        }
    }

    /// The room that must be left for the operation to pass. A cost of zero asks "is anything left?" under
    /// `refuse` and "is it overdrawn?" under `charge`.
    pub(crate) fn need(&self) -> u64 {
        self.cost
            .max(u64::from(self.allowance.overdraft == Overdraft::Refuse))
    }

    pub(crate) fn is_charge(&self) -> bool {
        matches!(self.action, Action::Charge | Action::Reserve)
    }

    /// Whether the count rises even if the operation is denied.
    pub(crate) fn records_a_denial(&self) -> bool {
        self.action == Action::Charge
            && self.allowance.overdraft == Overdraft::Charge
            && self.cost > 0
    }

    /// Whether its receipt lets the operation be given back.
    pub(crate) fn is_reservation(&self) -> bool {
        matches!(self.action, Action::Reserve | Action::Hold(_))
    }

    /// Whether the operation could pass on an unused counter.
    pub(crate) fn can_ever_fit(&self) -> bool {
        self.need() <= self.allowance.capacity
    }
}

/// A counter's answer, describing it after the operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub admitted: bool,
    /// What counts against the limit now, in whole hits. It exceeds the capacity when overdrawn.
    pub used: u64,
    /// Until the whole limit is back.
    pub reset: Millis,
    /// Until the same operation would pass, or the window if it never can. 0 if admitted.
    pub retry: Millis,
    /// Names the window that a `Reserve`, `Prepay` or `Fetch` was recorded in. Otherwise 0.
    pub receipt: Millis,
}

/// One verdict per operation, in order.
pub(crate) type Verdicts = SmallVec<[Verdict; 1]>;
