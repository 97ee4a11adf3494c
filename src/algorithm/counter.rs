//! The counter of a rate: what the five algorithms share.
//!
//! This file decides what an operation admits and records. An algorithm is a [`Ledger`], which
//! only says how recorded costs fade with time. `counter.lua` is the twin of [`step`].

use super::billing_period::BillingPeriod;
use super::fixed_window::FixedWindow;
use super::ledger::{Ledger, Moment};
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::token_bucket::TokenBucket;
use crate::model::{
    Algorithm, Allowance, Millis, Overdraft, RateOp, RateReply, Receipt, UnixTime, Verdict, Window,
};

/// A lease takes at most one part in this many of what is left.
pub(crate) const LEASE_SHARE: u64 = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    FixedWindow(FixedWindow),
    SlidingLog(SlidingLog),
    SlidingCounter(SlidingCounter),
    TokenBucket(TokenBucket),
    BillingPeriod(Box<BillingPeriod>),
}

impl Counter {
    /// A counter with its whole limit left.
    pub(crate) fn unused(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::FixedWindow => Self::FixedWindow(FixedWindow::default()),
            Algorithm::SlidingLog => Self::SlidingLog(SlidingLog::default()),
            Algorithm::SlidingCounter => Self::SlidingCounter(SlidingCounter::default()),
            Algorithm::TokenBucket => Self::TokenBucket(TokenBucket::default()),
            Algorithm::BillingPeriod => Self::BillingPeriod(Box::default()),
            Algorithm::Concurrent => unreachable!("`concurrent` has slots, and no counter"),
        }
    }

    pub(crate) fn step(
        &mut self,
        window: Window,
        allowance: Allowance,
        op: RateOp,
        now: UnixTime,
    ) -> RateReply {
        let at = Moment {
            window,
            allowance,
            now: now.0,
        };
        match self {
            Self::FixedWindow(ledger) => step(ledger, op, at),
            Self::SlidingLog(ledger) => step(ledger, op, at),
            Self::SlidingCounter(ledger) => step(ledger, op, at),
            Self::TokenBucket(ledger) => step(ledger, op, at),
            Self::BillingPeriod(ledger) => step(&mut **ledger, op, at),
        }
    }

    pub(crate) fn expires(&self, window: Window) -> Millis {
        match self {
            Self::FixedWindow(ledger) => ledger.expires(window),
            Self::SlidingLog(ledger) => ledger.expires(window),
            Self::SlidingCounter(ledger) => ledger.expires(window),
            Self::TokenBucket(ledger) => ledger.expires(window),
            Self::BillingPeriod(ledger) => ledger.expires(window),
        }
    }

    /// Rebuilds the counter from a store's verdict, so that counting can go on without the store.
    pub(crate) fn copy(
        &mut self,
        window: Window,
        allowance: Allowance,
        verdict: Verdict,
        now: UnixTime,
    ) {
        let at = Moment {
            window,
            allowance,
            now: now.0,
        };
        match self {
            Self::FixedWindow(ledger) => ledger.copy(at, verdict),
            Self::SlidingLog(ledger) => ledger.copy(at, verdict),
            Self::SlidingCounter(ledger) => ledger.copy(at, verdict),
            Self::TokenBucket(ledger) => ledger.copy(at, verdict),
            Self::BillingPeriod(ledger) => ledger.copy(at, verdict),
        }
    }
}

fn step<L: Ledger>(ledger: &mut L, op: RateOp, at: Moment) -> RateReply {
    let capacity = at.allowance.capacity;
    let used_before = ledger.used(at);
    let need = op.need().map(|need| need.get());
    let admitted = need.is_none_or(|need| used_before + need <= capacity);

    let mut receipt = None;
    let mut is_written = true;
    let leasable = capacity.saturating_sub(used_before) / LEASE_SHARE;
    match op {
        RateOp::Take { cost, overdraft }
            if !cost.is_zero() && (admitted || overdraft == Overdraft::Charge) =>
        {
            receipt = ledger.add(at, cost.get(), 0);
        }
        RateOp::Add { cost, spent_at } if !cost.is_zero() => {
            let ago = spent_at.map_or(0, |time| UnixTime(at.now).since(time));
            receipt = ledger.add(at, cost.get(), ago);
        }
        RateOp::AddCapped { cost, spent_at } if !cost.is_zero() => {
            receipt = ledger.add(at, cost.get(), UnixTime(at.now).since(spent_at));
            let most = used_before.max((2 * capacity).saturating_sub(1));
            let excess = ledger.used(at).saturating_sub(most);
            if excess > 0 {
                ledger.refund(at, excess);
            }
        }
        RateOp::RaiseTo { count, spent_at } if count.get() > used_before => {
            let ago = UnixTime(at.now).since(spent_at);
            receipt = ledger.add(at, count.get() - used_before, ago);
        }
        RateOp::Lease { most } if most.get().min(leasable) > 0 => {
            receipt = ledger.add(at, most.get().min(leasable), 0);
        }
        RateOp::Undo { cost, receipt } if !cost.is_zero() => {
            ledger.undo(at, cost.get(), receipt.0.0);
        }
        RateOp::Refund { cost } if !cost.is_zero() => ledger.refund(at, cost.get()),
        RateOp::Reset => ledger.reset(at),
        RateOp::Meet { .. } => ledger.create(at),
        _ => is_written = false,
    }
    if matches!(op, RateOp::Take { .. } | RateOp::Meet { .. }) {
        ledger.meet(at);
    }
    if is_written && ledger.expires(at.window) <= at.now {
        *ledger = L::default();
    }

    let used = ledger.used(at);
    let reset = if used == 0 { 0 } else { ledger.wait(at, 0) };
    let retry = match need.and_then(|need| capacity.checked_sub(need)) {
        _ if admitted => 0,
        Some(level) => ledger.wait(at, level),
        None => at.window.millis(),
    };
    RateReply {
        verdict: Verdict {
            admitted,
            used,
            reset,
            retry,
        },
        receipt: receipt.map(|time| Receipt(UnixTime(time))),
    }
}
