//! Times, as they are handed to code that may not read a clock.
//!
//! Two clocks are in use. The wall clock says in which window a cost was spent. A worker's steady
//! clock never steps, so deadlines and the lifetimes of cache entries use that.

use std::ops::Add;
use std::time::Duration;

/// A number of milliseconds.
pub(crate) type Millis = u64;

/// A time on the wall clock, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UnixTime(pub Millis);

impl UnixTime {
    /// How long after `earlier` this is, or 0 if it is not after it.
    pub(crate) fn since(self, earlier: Self) -> Millis {
        self.0.saturating_sub(earlier.0)
    }

    pub(crate) fn plus(self, length: Millis) -> Self {
        Self(self.0.saturating_add(length))
    }

    pub(crate) fn minus(self, length: Millis) -> Self {
        Self(self.0.saturating_sub(length))
    }
}

/// A time on a worker's steady clock, in microseconds since the worker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SteadyTime(u64);

impl SteadyTime {
    pub(crate) const START: Self = Self(0);
    /// The deadline of a call that has none.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// How long after `earlier` this is, or zero if it is not after it.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn millis_since(self, earlier: Self) -> Millis {
        self.0.saturating_sub(earlier.0) / 1000
    }
}

impl Add<Duration> for SteadyTime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as u64))
    }
}

/// One moment, on both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub steady: SteadyTime,
    pub unix: UnixTime,
}
