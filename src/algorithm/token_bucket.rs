//! A bucket, kept as the tokens that are missing from it, so that a changed burst or rate applies to what is
//! already spent. Each millisecond brings back `rate / window` tokens; fractions are counted in units of
//! `1 / window`, so none is ever rounded away.

use super::{Ledger, Moment, mul_div};
use crate::model::{MAX_COUNT, MAX_WINDOW_MS, Millis, Window};

/// The longest refill: ten years of debt, then ten years to fill the bucket.
const HORIZON: Millis = 2 * MAX_WINDOW_MS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct TokenBucket {
    pub spent: u64,
    /// Less than the window in milliseconds.
    pub fraction: u64,
    /// When `spent` was true.
    pub as_of: Millis,
    /// When the bucket is full at the rate of the last write. From then on it is full at any rate.
    pub expires: Millis,
}

impl TokenBucket {
    fn refilled(mut self, at: Moment) -> Self {
        if at.now >= self.expires {
            return Self { as_of: at.now, ..Self::default() };
        }
        self.take(at, earned(at, at.now.saturating_sub(self.as_of)));
        self.as_of = self.as_of.max(at.now);
        self
    }

    fn take(&mut self, at: Moment, (whole, fraction): (u64, u64)) {
        let borrow = u64::from(fraction > self.fraction);
        (self.spent, self.fraction) = match self.spent.checked_sub(whole.saturating_add(borrow)) {
            Some(spent) => (spent, self.fraction + borrow * at.window.millis() - fraction),
            None => (0, 0),
        };
    }

    /// The first millisecond at which no more than `level` tokens are missing.
    fn falls_to(self, at: Moment, level: u64) -> Millis {
        let rate = u64::from(at.allowance.rate);
        let (time, remainder) = mul_div(self.spent - level, at.window.millis(), rate);
        self.as_of + time.saturating_add((remainder + self.fraction).div_ceil(rate)).min(HORIZON)
    }

    fn write(&mut self, at: Moment, bucket: Self) {
        let full = bucket.spent + bucket.fraction == 0;
        *self = Self { expires: if full { 0 } else { bucket.falls_to(at, 0) }, ..bucket };
    }
}

/// The whole tokens and the fraction that come back in this time.
fn earned(at: Moment, time: Millis) -> (u64, u64) {
    mul_div(at.allowance.rate.into(), time.min(HORIZON), at.window.millis())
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

    /// The receipt is a time until which the bucket would not have been full without this cost.
    fn add(&mut self, at: Moment, cost: u64) -> Millis {
        let mut bucket = self.refilled(at);
        let receipt = bucket.falls_to(at, 0).saturating_sub(1).max(bucket.as_of);
        let most = earned(at, MAX_WINDOW_MS).0.saturating_add(at.allowance.capacity.into()).min(MAX_COUNT);
        bucket.spent += cost;
        if bucket.spent >= most {
            (bucket.spent, bucket.fraction) = (most, 0);
        }
        self.write(at, bucket);
        receipt
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        let mut bucket = self.refilled(at);
        bucket.take(at, (cost, 0));
        self.write(at, bucket);
    }

    /// Without the cost, tokens earned after the receipt's time might have overflowed, so they count as repaid.
    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis) {
        let mut bucket = self.refilled(at);
        let mut owed = Self { spent: cost, ..Self::default() };
        owed.take(at, earned(at, bucket.as_of.saturating_sub(receipt)));
        bucket.take(at, (owed.spent, owed.fraction));
        self.write(at, bucket);
    }
}
