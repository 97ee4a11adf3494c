//! How often a key has broken its limit lately, and until when it is locked out for the last time.

use crate::model::{Action, Millis, Operation, Unit, Verdict};

const DAY: Millis = Unit::Day.seconds() * 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lockout {
    pub violations: u64,
    pub until: Millis,
    /// When the violations are forgotten.
    pub expires: Millis,
}

impl Lockout {
    /// Denies while the key is locked out. `used` is the violations, and a `Lock` that starts a lockout gets a receipt.
    pub(super) fn step(&mut self, operation: &Operation, now: Millis) -> Verdict {
        let violations = if now < self.expires {
            self.violations
        } else {
            0
        };
        let mut verdict = Verdict {
            used: violations,
            ..Verdict::default()
        };
        if operation.action == Action::Reset {
            (*self, verdict.used) = (Self::default(), 0);
        } else if operation.action == Action::Lock && now >= self.until {
            *self = Self::starting(violations + 1, operation.cost, now);
            (verdict.used, verdict.receipt) = (self.violations, self.until);
        }
        let retry = self.until.saturating_sub(now);
        Verdict {
            admitted: retry == 0,
            retry,
            reset: retry,
            ..verdict
        }
    }

    /// A locked key commits no violation, so the day is counted from the end of a lockout that outlasts it.
    /// Otherwise `[1d, 7d]` would never come to its second.
    pub(super) fn starting(violations: u64, length: Millis, now: Millis) -> Self {
        Self {
            violations,
            until: now + length,
            expires: now + DAY + if length < DAY { 0 } else { length },
        }
    }
}
