//! What one store call says of a long counter: the count that it found, and whether it lowered it.

use crate::model::{Allowance, Key, LockoutOp, Op, RateOp, Replies, Reply, StoreError, UnixTime};

/// A lockout has no allowance.
pub(crate) const NO_ALLOWANCE: Allowance = Allowance {
    rate: 1,
    capacity: 1,
};

/// One store call on a long counter or a lockout.
pub(crate) struct Exchange<'a> {
    pub key: &'a Key,
    pub ops: &'a [Op],
    pub result: &'a Result<Replies, StoreError>,
    /// The store applied it between these two times.
    pub sent: UnixTime,
    pub heard: UnixTime,
    /// Whether a job of `seed` made the call.
    pub is_correction: bool,
}

/// This replica has lowered a count on purpose.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lowering {
    pub(super) allowance: Allowance,
    /// `u64::MAX` for a reset.
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) sent: UnixTime,
    pub(super) heard: UnixTime,
    /// Whether another replica would take the fall for an eviction, unless it is noted.
    pub(super) looks_like_eviction: bool,
    /// Whether it takes back what a job of `seed` had added.
    pub(super) is_correction: bool,
}

impl Lowering {
    pub(super) fn is_reset(self) -> bool {
        self.from == u64::MAX
    }

    /// Whether another replica would act at once on the fall.
    pub(crate) fn is_urgent(self) -> bool {
        let is_small = is_small(self.from.saturating_mul(2), self.allowance);
        self.looks_like_eviction && has_plunged(self.from, self.to) && !is_small
    }

    /// Whether the two are one fall, with nothing in between.
    pub(super) fn leads_to(self, later: Self) -> bool {
        self.to == later.from && !self.is_reset() && self.is_correction == later.is_correction
    }

    /// One note for this and a later lowering.
    pub(crate) fn and_then(self, later: Self) -> Self {
        Self {
            from: self.from.max(later.from),
            sent: self.sent,
            looks_like_eviction: self.looks_like_eviction || later.looks_like_eviction,
            ..later
        }
    }
}

/// Whether a count has fallen past a power of two. Any fall to under half has.
pub(super) fn has_plunged(from: u64, to: u64) -> bool {
    to.leading_zeros() > from.leading_zeros()
}

pub(super) fn is_small(count: u64, allowance: Allowance) -> bool {
    count < (allowance.capacity / 4).min(16)
}

/// One hit of a large limit. Each denied call on a new key rolls such a count back, and a note of
/// that would leave a key behind.
pub(super) fn is_negligible(count: u64, allowance: Allowance) -> bool {
    count == 1 && is_small(count, allowance)
}

impl Exchange<'_> {
    pub(super) fn allowance(&self) -> Allowance {
        let last = self.ops.last().and_then(Op::as_rate);
        last.map_or(NO_ALLOWANCE, |(allowance, _)| allowance)
    }

    /// The count before the call, or a little more where the reply does not tell.
    pub(super) fn found(&self, replies: &[Reply]) -> u64 {
        match (self.ops[0], replies[0]) {
            (Op::Rate(_, op), Reply::Rate(reply)) => match op {
                RateOp::Take { cost, .. }
                | RateOp::Add {
                    cost,
                    spent_at: None,
                } if reply.receipt.is_some() => reply.verdict.used.saturating_sub(cost.get()),
                RateOp::Undo { cost, .. } | RateOp::Refund { cost } => {
                    reply.verdict.used + cost.get()
                }
                _ => reply.verdict.used,
            },
            (_, Reply::Lockout(reply)) => reply.violations.saturating_sub(reply.started.into()),
            _ => 0,
        }
    }

    /// Taking a cost back leaves an empty counter as it is.
    pub(super) fn may_have_found_none(&self) -> bool {
        let replies = self.result.as_deref().unwrap_or_default();
        let first = replies.first().and_then(Reply::verdict);
        self.found(replies) == 0 || first.is_some_and(|verdict| verdict.used == 0)
    }

    pub(super) fn has_reset(&self) -> bool {
        let replies = self.result.as_deref().unwrap_or_default();
        let has_cleared = |reply: &Reply| matches!(reply, Reply::Lockout(reply) if reply.cleared);
        self.ops.iter().any(Op::is_reset) || replies.iter().any(has_cleared)
    }

    pub(super) fn may_lower(&self) -> bool {
        self.ops.iter().any(|op| {
            matches!(
                op,
                Op::Rate(_, RateOp::Undo { .. } | RateOp::Refund { .. })
                    | Op::Lockout(LockoutOp::ClearViolations { .. })
            )
        })
    }

    pub(super) fn lowering(&self, from: u64, to: u64) -> Lowering {
        let allowance = self.allowance();
        let fades = (self.key.meter()).is_some_and(|meter| meter.algorithm.fades());
        Lowering {
            allowance,
            from,
            to,
            sent: self.sent,
            heard: self.heard,
            looks_like_eviction: (fades || has_plunged(from, to))
                && !is_negligible(from, allowance),
            is_correction: self.is_correction,
        }
    }
}
