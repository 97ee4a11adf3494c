//! The ways of counting that a caller can meet.

use crate::model;

/// How hits are counted against a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A count per window.
    #[default]
    FixedWindow,
    /// Exactly "at most N in any window".
    SlidingLog,
    /// The current window's count, plus the previous one's weighted by its overlap.
    SlidingCounter,
    /// A bucket that starts full and refills continuously.
    TokenBucket,
    /// At most N in flight. Each takes a slot, which lapses if it is not freed.
    Concurrent,
}

impl Algorithm {
    /// The name that rule files use, such as `token_bucket`.
    pub const fn name(self) -> &'static str {
        let kind = match self {
            Self::FixedWindow => model::Algorithm::FixedWindow,
            Self::SlidingLog => model::Algorithm::SlidingLog,
            Self::SlidingCounter => model::Algorithm::SlidingCounter,
            Self::TokenBucket => model::Algorithm::TokenBucket,
            Self::Concurrent => model::Algorithm::Concurrent,
        };
        kind.name()
    }

    pub(super) fn of(limit: &model::RateLimit) -> Self {
        match limit.meter.algorithm {
            model::Algorithm::FixedWindow => Self::FixedWindow,
            model::Algorithm::SlidingLog => Self::SlidingLog,
            model::Algorithm::SlidingCounter => Self::SlidingCounter,
            model::Algorithm::TokenBucket => Self::TokenBucket,
            // No limit has the last two.
            model::Algorithm::Concurrent
            | model::Algorithm::Estimate
            | model::Algorithm::Lockout => Self::Concurrent,
        }
    }
}
