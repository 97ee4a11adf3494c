//! How long a worker has been held up, so that it does not take its own delay for the store's.
//!
//! A worker is held up when its process is paused or throttled, or when other tasks take all its
//! time. While it waits for the store, its driver asks for a turn at regular times. The time by
//! which a turn comes late is lag, and does not count towards the store timeout. The period between
//! turns does count, so a worker that is always late finds a slow store too.

use std::time::Duration;

use crate::model::SteadyTime;

/// A shorter period would slow a lone call: each sleep under a near timer costs the kernel more.
const MAX_PERIOD: Duration = Duration::from_millis(20);
const TURNS_PER_TIMEOUT: u32 = 5;
/// Any timer may be this late.
const TOLERANCE: Duration = Duration::from_millis(3);

pub(super) struct Lag {
    period: Duration,
    /// `None` while the worker does not wait for the store.
    next_turn: Option<SteadyTime>,
    pub total: Duration,
}

impl Lag {
    pub(super) fn new(store_timeout: Duration) -> Self {
        Self {
            period: MAX_PERIOD.min(store_timeout / TURNS_PER_TIMEOUT),
            next_turn: None,
            total: Duration::ZERO,
        }
    }

    /// Notes that the worker waits for the store, and says when its next turn is due.
    pub(super) fn expect_turn(&mut self, now: SteadyTime) -> SteadyTime {
        *self.next_turn.get_or_insert(now + self.period)
    }

    pub(super) fn rest(&mut self) {
        self.next_turn = None;
    }

    /// Notes that the driver runs, and returns the new total.
    pub(super) fn measure(&mut self, now: SteadyTime) -> Duration {
        if let Some(due) = self.next_turn.replace(now + self.period) {
            let lateness = now.since(due);
            if lateness > TOLERANCE {
                self.total += lateness;
            }
        }
        self.total
    }
}
