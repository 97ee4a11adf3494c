//! Keeps something that calls can cause from being logged for each of them.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Throttle {
    last: Mutex<Option<Instant>>,
}

impl Throttle {
    /// True at most once in `interval`. It never blocks.
    pub(crate) fn admits(&self, interval: Duration) -> bool {
        let Some(mut last) = self.last.try_lock() else {
            return false;
        };
        let is_due = last.is_none_or(|at| at.elapsed() >= interval);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
