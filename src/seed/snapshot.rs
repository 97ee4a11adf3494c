//! A count as it was at one time, and the operations that put it into a counter or a lockout.

use super::{Access, Lowering};
use crate::algorithm::{Counter, Lockout};
use crate::model::{
    Algorithm, Align, Allowance, Cost, Key, LockoutOp, Meter, Millis, Op, RateOp, Receipt, Reply,
    StoreError, UnixTime, Verdict,
};

/// A snapshot is dated by the sending of its call, which may be this much too early.
const DATING_ERROR: Millis = 500;

/// What a store said of a counter, or of a lockout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Snapshot {
    /// The count, or the number of violations.
    pub used: u64,
    /// How long after `as_of` the whole limit is back, or the lockout is over.
    pub reset: Millis,
    pub as_of: UnixTime,
}

impl Snapshot {
    /// `None` for a reply of any other kind of state.
    pub(crate) fn of(reply: &Reply, as_of: UnixTime) -> Option<Self> {
        let (used, reset) = match reply {
            Reply::Rate(reply) => (reply.verdict.used, reply.verdict.reset),
            Reply::Lockout(reply) => (reply.violations, reply.wait),
            _ => return None,
        };
        Some(Self { used, reset, as_of })
    }

    pub(super) fn end(self) -> UnixTime {
        self.as_of.plus(self.reset)
    }

    /// When nothing of it counts any longer.
    pub(super) fn expiry(self, key: &Key) -> UnixTime {
        match key.meter() {
            Some(_) => self.end(),
            None => self.as_of.plus(Lockout::remembered_for(self.reset)),
        }
    }

    /// What still counts at a later time. A snapshot does not say when each cost was spent, so
    /// they are taken to be as recent as it allows.
    pub(super) fn count_at(self, key: &Key, allowance: Allowance, now: UnixTime) -> u64 {
        if now >= self.expiry(key) {
            return 0;
        }
        let Some(meter) = key.meter().filter(|meter| meter.algorithm.fades()) else {
            return self.used;
        };
        let verdict = Verdict {
            used: self.used,
            reset: self.reset,
            ..Verdict::default()
        };
        let mut counter = Counter::unused(meter.algorithm);
        counter.copy(meter.window, allowance, verdict, self.as_of);
        let read = counter.step(meter.window, allowance, RateOp::READ, now.max(self.as_of));
        read.verdict.used
    }
}

/// A counter or a lockout that a count goes into.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub key: &'a Key,
    /// A lockout has no use for it.
    pub allowance: Allowance,
    /// When the count is taken to have been spent.
    pub spent_at: UnixTime,
    /// How long a lockout has left.
    pub wait: Millis,
}

impl<'a> Target<'a> {
    /// Dates the count so that it ends when the snapshot's does.
    pub(super) fn of_snapshot(
        key: &'a Key,
        allowance: Allowance,
        snapshot: Snapshot,
        now: UnixTime,
    ) -> Self {
        let ends_a_window_after_its_cost = key.meter().filter(|meter| {
            meter.algorithm == Algorithm::SlidingLog || meter.window.align() == Align::FirstHit
        });
        let spent_at = match ends_a_window_after_its_cost {
            // A rollback finds no hit that is dated before its own.
            Some(meter) if meter.algorithm == Algorithm::SlidingLog => {
                let newest_hit = snapshot.end().minus(meter.window.millis());
                newest_hit.plus(DATING_ERROR).min(now)
            }
            Some(meter) => snapshot.end().minus(meter.window.millis()),
            None => now,
        };
        Self {
            key,
            allowance,
            spent_at,
            wait: snapshot.end().since(now),
        }
    }

    /// For taking back what was put back by mistake.
    pub(super) fn of_lowering(key: &'a Key, lowering: Lowering, now: UnixTime) -> Self {
        Self {
            key,
            allowance: lowering.allowance,
            spent_at: now,
            wait: 0,
        }
    }

    pub(super) fn raise_to(self, count: u64) -> Op {
        match self.key.meter() {
            Some(_) => self.rate(RateOp::RaiseTo {
                count: Cost::new(count),
                spent_at: self.spent_at,
            }),
            None => Op::Lockout(LockoutOp::RaiseTo {
                violations: count,
                wait: self.wait,
            }),
        }
    }

    /// The operation that turns a transfer of `before` into one of `after`, if it takes any.
    pub(super) fn correction(self, before: i64, after: i64) -> Option<Op> {
        let cost = Cost::new(after.abs_diff(before));
        if self.key.meter().is_none() {
            return match after {
                _ if after < before => Some(Op::Lockout(LockoutOp::Reset)),
                1.. => Some(self.raise_to(after.unsigned_abs())),
                _ => None,
            };
        }
        let spent_at = Some(self.spent_at);
        match after - before {
            0 => None,
            1.. => Some(self.rate(RateOp::Add { cost, spent_at })),
            // It comes out of the period that it went into, even if that has ended.
            _ if self.key.meter().is_some_and(Meter::is_billing_period) => {
                let receipt = Receipt(self.spent_at.plus(1));
                Some(self.rate(RateOp::Undo { cost, receipt }))
            }
            _ => Some(self.rate(RateOp::Refund { cost })),
        }
    }

    pub(super) fn rate(self, op: RateOp) -> Op {
        Op::Rate(self.allowance, op)
    }
}

pub(super) fn read_op(key: &Key, allowance: Allowance) -> Op {
    match key.meter() {
        Some(_) => Op::Rate(allowance, RateOp::READ),
        None => Op::Lockout(LockoutOp::Peek),
    }
}

pub(super) async fn read(
    access: &dyn Access,
    key: &Key,
    allowance: Allowance,
) -> Result<Snapshot, StoreError> {
    let op = read_op(key, allowance);
    let sent = access.now();
    let replies = access.apply(key, &[op]).await?;
    Ok(Snapshot::of(&replies[0], sent).unwrap_or_default())
}
