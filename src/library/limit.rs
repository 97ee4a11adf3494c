//! A limit given in code. It becomes a rule, and is judged by the compiler of rule files.

use std::time::Duration;

use super::Error;
use crate::model::{Algorithm, Align, Overdraft, Window};
use crate::rules::spec::LimitSpec;

/// How much one key may spend, for [`Store::limiter`](super::Store::limiter), which also validates it.
///
/// A window is a whole number of seconds, up to ten years. A denied cost is not recorded, and a limit of 0 denies
/// everything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    algorithm: Algorithm,
    count: u32,
    window: Duration,
    burst: Option<u32>,
}

impl Limit {
    /// `count` in each window, with windows aligned to the Unix epoch. It is the cheapest, and admits up to twice
    /// `count` around a boundary.
    pub const fn fixed_window(count: u32, window: Duration) -> Self {
        Self {
            algorithm: Algorithm::FixedWindow,
            count,
            window,
            burst: None,
        }
    }

    /// Exactly "at most `count` in any window". It keeps up to an entry for each call, so `count` is at most 100,000.
    pub const fn sliding_log(count: u32, window: Duration) -> Self {
        Self {
            algorithm: Algorithm::SlidingLog,
            count,
            window,
            burst: None,
        }
    }

    /// About `count` in any window, estimated from the counts of two fixed ones.
    pub const fn sliding_counter(count: u32, window: Duration) -> Self {
        Self {
            algorithm: Algorithm::SlidingCounter,
            count,
            window,
            burst: None,
        }
    }

    /// A bucket that holds `burst`, starts full, and refills continuously at `count` per window.
    pub const fn token_bucket(count: u32, window: Duration, burst: u32) -> Self {
        Self {
            algorithm: Algorithm::TokenBucket,
            count,
            window,
            burst: Some(burst),
        }
    }

    /// At most `count` in flight, up to 100,000, for [`Limiter::hold`](super::Limiter::hold) or a
    /// [`RateLimitLayer`](super::RateLimitLayer). A slot that is never freed lapses after `max_hold`.
    pub const fn concurrent(count: u32, max_hold: Duration) -> Self {
        Self {
            algorithm: Algorithm::Concurrent,
            count,
            window: max_hold,
            burst: None,
        }
    }

    pub(super) fn spec(&self) -> Result<LimitSpec, Error> {
        let window = Window::of_seconds(self.window.as_secs(), Align::Epoch);
        let window = window
            .filter(|_| self.window.subsec_nanos() == 0)
            .ok_or_else(|| {
                let given = self.window;
                Error::configuration(format!(
                    "a window is a whole number of seconds, from 1 to 10 years, not {given:?}"
                ))
            })?;
        if self.algorithm == Algorithm::Concurrent {
            return Ok(LimitSpec {
                concurrent: Some(self.count),
                max_hold: Some(window),
                ..LimitSpec::default()
            });
        }
        Ok(LimitSpec {
            unit: Some(window.unit()),
            unit_multiplier: Some(window.multiplier()),
            requests_per_unit: Some(self.count.into()),
            algorithm: Some(self.algorithm),
            burst: self.burst.map(u64::from),
            overdraft: Some(Overdraft::Refuse),
            ..LimitSpec::default()
        })
    }
}
