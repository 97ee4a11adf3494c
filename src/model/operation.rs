//! The operations that a store applies to the state under one key.
//!
//! Each kind of state has its own operations, and its own reply in `reply.rs`. `algorithm` says
//! what each operation does. Scripts are called by their hash, so operations are not stored data.

use std::ops::{Add, Sub};

use super::{Allowance, Anchoring, HoldId, MarkOp, Millis, Overdraft, Period, UnixTime, narrow};

/// Costs and counts saturate here, so that the sum of two is exact in Lua's doubles.
pub(crate) const MAX_COUNT: u64 = 1 << 52;

/// The most operations in one store call.
pub(crate) const MAX_BATCH: usize = 256;

/// A number of hits, from 0 to [`MAX_COUNT`]. Sums and differences saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost(u64);

impl Cost {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const ONE: Self = Self(1);

    pub(crate) fn new(hits: u64) -> Self {
        Self(hits.min(MAX_COUNT))
    }

    pub(crate) fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn is_zero(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn times(self, factor: u64) -> Self {
        Self::new(self.0.saturating_mul(factor))
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.0 + other.0)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// Says where in a counter a cost was recorded, so that undoing it cannot take from later costs.
/// It is a time, whose meaning each algorithm defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Receipt(pub UnixTime);

impl Receipt {
    /// For a cost that no counter holds. Undoing it changes nothing.
    pub(crate) const EXPIRED: Self = Self(UnixTime(1));
}

/// One operation. Its variant matches the [`StateKind`](super::StateKind) of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Rate(Allowance, RateOp),
    /// Only for the counter of a `billing_period`.
    Period(PeriodOp),
    Slots(SlotOp),
    Estimate(EstimateOp),
    Lockout(LockoutOp),
    Register(RegisterOp),
    /// Adds to the sum of the demand that RLQS proxies have reported. The change may be negative.
    AddDemand(i64),
    Mark(MarkOp),
    /// Reads the highest mark of the latest period, for an export.
    ReadMark,
}

/// An operation on the counter of a rate. Only `Take` and `Peek` can be denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RateOp {
    /// Records the cost if it fits. If it does not, `overdraft` decides whether it is recorded.
    Take {
        cost: Cost,
        overdraft: Overdraft,
    },
    /// As `Peek`, but a billing period notes the anchor, for a settle that does not bring it.
    Meet {
        need: Cost,
    },
    /// Says whether this much would fit, and records nothing.
    Peek {
        need: Cost,
    },
    /// Records a cost that is spent already, even past the limit. It counts from `spent_at`, or
    /// else from the store's present time. If its window has ended, nothing is recorded.
    Add {
        cost: Cost,
        spent_at: Option<UnixTime>,
    },
    /// As `Add`, but it raises the count to less than twice the capacity at most. A bucket then
    /// admits again once it has refilled its capacity.
    AddCapped {
        cost: Cost,
        spent_at: UnixTime,
    },
    /// Takes a recorded cost back, unless it has expired by itself.
    Undo {
        cost: Cost,
        receipt: Receipt,
    },
    /// Takes a cost off the newest hits.
    Refund {
        cost: Cost,
    },
    /// For prefetch: records up to `most`, but no more than a hundredth of what is left.
    Lease {
        most: Cost,
    },
    Reset,
    /// Records whatever the count lacks of `count`, as `Add` would. It can be repeated.
    RaiseTo {
        count: Cost,
        spent_at: UnixTime,
    },
}

impl RateOp {
    /// A read of the count.
    pub(crate) const READ: Self = Self::Peek { need: Cost::ONE };

    /// How much must be left for the operation to pass. `None` if it cannot be denied.
    pub(crate) fn need(self) -> Option<Cost> {
        match self {
            Self::Take { cost, .. } => Some(cost),
            Self::Meet { need } | Self::Peek { need } => Some(need),
            _ => None,
        }
    }
}

/// An operation on a billing period's history. [`Periods`](super::Periods) makes most of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeriodOp {
    /// Reads the open period. If nothing is spent in it yet, the anchor gives its start and end.
    ReadOpen(Anchoring),
    /// Reads an ended period. The newest is number 0.
    ReadEnded(u8),
    /// Puts a period back, or gives it these dates and at least this count. Twice does no harm.
    Restore(Period),
    /// As `Restore`, but this count is added to any that the period has.
    Merge(Period),
}

/// An operation on the slots of a `concurrent` limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlotOp {
    /// Takes a slot if fewer than `limit` are taken. It lapses after `lifetime`.
    Take {
        id: HoldId,
        limit: u64,
        lifetime: Millis,
    },
    /// Says whether fewer than `limit` are taken.
    Peek {
        limit: u64,
    },
    /// Frees the oldest slot of this id. If `timed`, the reply says how long the slot had left.
    Free {
        id: HoldId,
        timed: bool,
    },
    Reset,
}

/// What a hold was charged, and where in its counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Estimate {
    pub cost: Cost,
    pub receipt: Receipt,
}

/// What a settle leaves for a hold whose estimate has not reached the store yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EarlySettle {
    /// The request owes nothing more, so the whole estimate goes back.
    Paid,
    /// The request's real cost, which has not been charged.
    Unpaid(Cost),
}

/// An operation on the estimates of one hold id. A hold and its settle may come in either order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EstimateOp {
    /// Stores an estimate for `lifetime`. If its settle came first, takes that out instead.
    Save {
        estimate: Estimate,
        lifetime: Millis,
    },
    /// Takes out the oldest estimate. If there is none, stores `leave` for `lifetime`.
    Claim {
        leave: Option<EarlySettle>,
        lifetime: Millis,
    },
}

/// An operation on a subject's lockout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LockoutOp {
    Peek,
    /// Records a violation that happened `elapsed` ago, and locks the subject for `length` from
    /// then. If a lockout was running at that time, this is no new violation.
    Start {
        length: Millis,
        elapsed: Millis,
    },
    /// For a good login that was settled `elapsed` ago. A running lockout stands if it may have
    /// begun since.
    ClearViolations {
        elapsed: Millis,
    },
    /// Brings the violations and the time that is left up to these, where they are less.
    RaiseTo {
        violations: u64,
        wait: Millis,
    },
    Reset,
}

/// An operation on a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegisterOp {
    Read,
    /// Replaces the content if the register has this version. An unused one has version 0.
    Swap {
        version: u16,
        /// Each is at most [`MAX_COUNT`].
        words: [u64; 3],
        is_locked: bool,
        lifetime_seconds: u32,
    },
}

impl RegisterOp {
    pub(crate) fn swap(version: u16, words: [u64; 3], is_locked: bool, lifetime: Millis) -> Self {
        Self::Swap {
            version,
            words: words.map(|word| word.min(MAX_COUNT)),
            is_locked,
            lifetime_seconds: narrow(lifetime.div_ceil(1000)),
        }
    }
}

impl Op {
    pub(crate) fn is_reset(&self) -> bool {
        matches!(
            self,
            Self::Rate(_, RateOp::Reset)
                | Self::Slots(SlotOp::Reset)
                | Self::Lockout(LockoutOp::Reset)
        )
    }

    /// The parts of an operation on a rate.
    pub(crate) fn as_rate(&self) -> Option<(Allowance, RateOp)> {
        match *self {
            Self::Rate(allowance, op) => Some((allowance, op)),
            _ => None,
        }
    }
}
