//! The sliding counter: the counts of this window and the last, both aligned to the epoch.
//!
//! What counts against the limit is `floor(previous x overlap) + current`, where the overlap is the
//! share of this window that is still to come. A receipt is the start of a cost's window.

use super::ledger::{Ledger, Moment, mul_div};
use crate::model::{MAX_COUNT, Millis, Verdict, Window};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlidingCounter {
    /// Of the current window.
    pub(super) start: Millis,
    pub(super) previous: u64,
    pub(super) current: u64,
}

impl SlidingCounter {
    /// The counts as of now. A clock that stepped back does not reopen an earlier window.
    fn rolled(self, at: Moment) -> Self {
        let length = at.window.millis();
        let start = at.now - at.now % length;
        if start <= self.start {
            self
        } else {
            Self {
                start,
                previous: if start == self.start + length {
                    self.current
                } else {
                    0
                },
                current: 0,
            }
        }
    }

    /// When `used` has fallen to `level`, given that it is above it now.
    fn falls_to(self, window: Window, level: u64) -> Millis {
        let length = window.millis();
        let (fading, allowed, end) = match level.checked_sub(self.current) {
            Some(allowed) => (self.previous, allowed, self.start + length),
            None => (self.current, level, self.start + 2 * length),
        };
        // The most time left for which `floor(fading x left / length) <= allowed`.
        let (quotient, remainder) = mul_div(allowed + 1, length, fading);
        end - (quotient - u64::from(remainder == 0))
    }
}

impl Ledger for SlidingCounter {
    fn used(&self, at: Moment) -> u64 {
        let Self {
            start,
            previous,
            current,
        } = self.rolled(at);
        let length = at.window.millis();
        let left = (start + length - at.now).min(length);
        (mul_div(previous, left, length).0 + current).min(MAX_COUNT)
    }

    fn wait(&self, at: Moment, level: u64) -> Millis {
        self.rolled(at).falls_to(at.window, level) - at.now
    }

    /// The current count is rounded up to a power of two. So few hits move the expiry, which costs
    /// Redis a fifth of a call.
    fn expires(&self, window: Window) -> Millis {
        match (self.previous, self.current) {
            (0, 0) => 0,
            (_, 0) => self.falls_to(window, 0),
            (_, current) => {
                let current = current.next_power_of_two();
                Self { current, ..*self }.falls_to(window, 0)
            }
        }
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Option<Millis> {
        // A count that has faded to less than a hit is dropped, as a store may have done already.
        if self.used(at) == 0 {
            *self = Self::default();
        }
        *self = self.rolled(at);
        let spent_at = at.now - ago;
        if ago == 0 || spent_at >= self.start {
            self.current = (self.current + cost).min(MAX_COUNT);
            Some(self.start)
        } else if spent_at + at.window.millis() >= self.start {
            self.previous = (self.previous + cost).min(MAX_COUNT);
            Some(self.start - at.window.millis())
        } else {
            None
        }
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        *self = self.rolled(at);
        self.previous = self
            .previous
            .saturating_sub(cost.saturating_sub(self.current));
        self.current = self.current.saturating_sub(cost);
    }

    fn undo(&mut self, at: Moment, cost: u64, receipt: Millis) {
        *self = self.rolled(at);
        if receipt == self.start {
            self.current = self.current.saturating_sub(cost);
        } else if receipt + at.window.millis() == self.start {
            self.previous = self.previous.saturating_sub(cost);
        }
    }

    /// The last window's count stays as this copy last saw it, and the rest belongs to this window.
    fn copy(&mut self, at: Moment, verdict: Verdict) {
        let used = self.used(at);
        if verdict.used > used {
            self.add(at, verdict.used - used, 0);
        } else if verdict.used < used {
            self.refund(at, used - verdict.used);
            if self.used(at) != verdict.used {
                *self = Self::default();
                self.add(at, verdict.used, 0);
            }
        }
    }
}
