//! The sum of the demand that RLQS proxies have reported for one counter in one period.
//!
//! Replicas add their proxies' demand to it, and read the total to work out each proxy's share.

use crate::model::{MAX_COUNT, Millis};

/// How long a sum lasts after it was started: two of RLQS's periods, and a margin.
const LIFETIME: Millis = 20_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(super) sum: u64,
    pub(super) expires: Millis,
}

impl Demand {
    /// Returns the new sum, which is never below 0.
    pub(super) fn add(&mut self, change: i64, now: Millis) -> u64 {
        if self.expires <= now {
            *self = Self {
                sum: 0,
                expires: now + LIFETIME,
            };
        }
        self.sum = self.sum.saturating_add_signed(change).min(MAX_COUNT);
        if self.sum == 0 {
            self.expires = 0;
        }
        self.sum
    }
}
