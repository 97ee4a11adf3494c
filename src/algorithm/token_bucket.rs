//! The token bucket: it refills at a steady rate, and a cost passes if there are enough tokens.
//!
//! The state says how many tokens are missing, not how many are left, so that a changed burst or
//! rate applies to what is already spent. Nothing ticks: each operation first works out the refill
//! since the last write.
//!
//! A millisecond seldom brings back a whole token, so a token is split into as many parts as the
//! window has milliseconds. Each millisecond then brings back exactly `rate` parts, and nothing is
//! rounded away.
//!
//! Take 7 a second: a token has 1,000 parts, and 7 parts come back each millisecond. A cost of 3
//! leaves 3 tokens missing. After 100 ms, 700 parts are back, so 2 tokens and 300 parts are
//! missing, which counts as 3 used. Those 2,300 parts take 329 ms more, and then the bucket is
//! full.

use super::ledger::{Ledger, Moment, mul_div};
use crate::model::{MAX_COUNT, MAX_WINDOW_MS, Millis, Verdict, Window};

/// The longest refill: ten years of debt, then ten years to fill the bucket.
const HORIZON: Millis = 2 * MAX_WINDOW_MS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TokenBucket {
    /// The whole tokens that were missing at `as_of`.
    pub(super) spent: u64,
    /// The parts that were missing besides: less than one token.
    pub(super) fraction: u64,
    pub(super) as_of: Millis,
    /// When the bucket is full at the rate of the last write. A store forgets it then, so it is
    /// full at any rate.
    pub(super) expires: Millis,
}

impl TokenBucket {
    /// The bucket as of now. A clock that stepped back refills nothing.
    fn refilled(mut self, at: Moment) -> Self {
        if at.now >= self.expires {
            return Self {
                as_of: at.now,
                ..Self::default()
            };
        }
        self.put_back(at, refill(at, at.now.saturating_sub(self.as_of)));
        Self {
            as_of: self.as_of.max(at.now),
            ..self
        }
    }

    /// Subtracts tokens and parts from what is missing. What a full bucket cannot take is lost.
    fn put_back(&mut self, at: Moment, (tokens, parts): (u64, u64)) {
        let borrow = u64::from(parts > self.fraction);
        match self.spent.checked_sub(tokens.saturating_add(borrow)) {
            Some(spent) => {
                self.spent = spent;
                self.fraction = self.fraction + borrow * at.window.millis() - parts;
            }
            None => {
                self.spent = 0;
                self.fraction = 0;
            }
        }
    }

    /// The first millisecond at which no more than `level` tokens are missing.
    fn falls_to(self, at: Moment, level: u64) -> Millis {
        let rate = at.allowance.rate;
        let (time, parts) = mul_div(self.spent - level, at.window.millis(), rate);
        self.as_of
            + time
                .saturating_add((parts + self.fraction).div_ceil(rate))
                .min(HORIZON)
    }

    fn write(&mut self, at: Moment, bucket: Self) {
        let full = bucket.spent + bucket.fraction == 0;
        *self = Self {
            expires: if full { 0 } else { bucket.falls_to(at, 0) },
            ..bucket
        };
    }
}

/// The tokens and parts that come back in this time.
fn refill(at: Moment, time: Millis) -> (u64, u64) {
    mul_div(at.allowance.rate, time.min(HORIZON), at.window.millis())
}

/// The tokens and parts of a cost that this much time cannot have brought back.
fn outstanding(at: Moment, cost: u64, time: Millis) -> (u64, u64) {
    let mut owed = TokenBucket {
        spent: cost,
        ..TokenBucket::default()
    };
    owed.put_back(at, refill(at, time));
    (owed.spent, owed.fraction)
}

impl Ledger for TokenBucket {
    fn used(&self, at: Moment) -> u64 {
        let bucket = self.refilled(at);
        bucket.spent + u64::from(bucket.fraction > 0)
    }

    fn wait(&self, at: Moment, level: u64) -> Millis {
        self.refilled(at).falls_to(at, level).min(self.expires) - at.now
    }

    fn expires(&self, _window: Window) -> Millis {
        self.expires
    }

    /// The receipt is the time at which the refill has paid for all earlier costs, and starts on
    /// this one.
    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Option<Millis> {
        // A late cost goes in as of its own time, so that it shares the refill since then with what
        // was missing. The bucket cannot go back past its last write, so up to that write the cost
        // is taken to have had the refill to itself.
        let then = Moment {
            now: at.now.saturating_sub(ago),
            ..at
        };
        let mut bucket = if at.now < self.expires {
            *self
        } else {
            Self::default()
        }
        .refilled(then);
        let ago = ago.min(bucket.as_of - then.now);
        let receipt = bucket.falls_to(at, 0).saturating_sub(1).max(bucket.as_of);
        let (tokens, parts) = outstanding(at, cost, ago);
        let parts = bucket.fraction + parts;
        bucket.spent += tokens + parts / at.window.millis();
        bucket.fraction = parts % at.window.millis();
        // An overdrawn bucket owes ten years of refill at most.
        let most = refill(at, MAX_WINDOW_MS)
            .0
            .saturating_add(at.allowance.capacity)
            .min(MAX_COUNT);
        if bucket.spent >= most {
            bucket.spent = most;
            bucket.fraction = 0;
        }
        self.write(at, bucket);
        Some(receipt)
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        self.undo(at, cost, Millis::MAX);
    }

    /// Returns only what the refill has not. At 7 a second, a cost of 3 that is undone 100 ms after
    /// its receipt returns 2 tokens and 300 parts. Without the cost, the other 700 parts could have
    /// spilled from a full bucket.
    fn undo(&mut self, at: Moment, cost: u64, receipt: Millis) {
        let mut bucket = self.refilled(at);
        bucket.put_back(
            at,
            outstanding(at, cost, bucket.as_of.saturating_sub(receipt)),
        );
        self.write(at, bucket);
    }

    fn copy(&mut self, at: Moment, verdict: Verdict) {
        *self = Self::default();
        self.add(at, verdict.used, 0);
    }
}
