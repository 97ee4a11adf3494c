//! Two epoch-aligned counts: `floor(previous x overlap) + current`, where the overlap is the share of the
//! current window that is still to come.

use super::{Ledger, Moment, mul_div};
use crate::model::{MAX_COUNT, Millis, Window};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SlidingCounter {
    /// Of the current window.
    pub start: Millis,
    pub previous: u64,
    pub current: u64,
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
        let (fading, room, end) = match level.checked_sub(self.current) {
            Some(room) => (self.previous, room, self.start + length),
            None => (self.current, level, self.start + 2 * length),
        };
        // The most time left for which `floor(fading x left / length) <= room`.
        let (quotient, remainder) = mul_div(room + 1, length, fading);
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

    fn expires(&self, window: Window) -> Millis {
        if self.previous + self.current == 0 {
            0
        } else {
            self.falls_to(window, 0)
        }
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Millis {
        // A count that has faded to less than a hit is dropped, as a store may have done already.
        *self = if self.used(at) == 0 {
            Self::default()
        } else {
            *self
        }
        .rolled(at);
        if ago == 0 || at.now - ago >= self.start {
            self.current = (self.current + cost).min(MAX_COUNT);
        } else if at.now - ago + at.window.millis() >= self.start {
            self.previous = (self.previous + cost).min(MAX_COUNT);
        }
        self.start
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        *self = self.rolled(at);
        self.previous = self
            .previous
            .saturating_sub(cost.saturating_sub(self.current));
        self.current = self.current.saturating_sub(cost);
    }

    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis) {
        *self = self.rolled(at);
        if receipt == self.start {
            self.current = self.current.saturating_sub(cost);
        } else if receipt + at.window.millis() == self.start {
            self.previous = self.previous.saturating_sub(cost);
        }
    }
}
