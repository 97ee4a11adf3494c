//! What an override does to a subject's limits.
//!
//! Rules may change after an override was set, so whatever the rule, the result is a limit that can
//! be counted.

use crate::model::{Algorithm, MAX_COUNT, MAX_LOG_LIMIT, Meter, RateLimit, Window};
use crate::rules::{NamedLimit, Rule};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Effect {
    /// One limit in place of all the rule's. The other effects keep the rule, and so its counters.
    Replace(RateLimit),
    Amend(Amendment),
    /// Multiplies every limit. It is finite, and not negative.
    Scale(f64),
    /// Counts, and denies nobody.
    Shadow,
}

/// A change to the one limit of a rule that has this name. What is `None` stays as the rule has it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Amendment {
    pub name: String,
    pub requests_per_unit: u64,
    pub algorithm: Option<Algorithm>,
    pub window: Option<Window>,
    pub burst: Option<u64>,
}

impl Effect {
    /// Whether it denies every call.
    pub(crate) fn is_block(&self) -> bool {
        match self {
            Self::Replace(limit) => limit.requests_per_unit == 0,
            Self::Scale(factor) => *factor == 0.0,
            Self::Amend(_) | Self::Shadow => false,
        }
    }

    /// Whether it does anything to the limit of this name.
    pub(crate) fn bears_on(&self, name: &[u8]) -> bool {
        !matches!(self, Self::Amend(amendment) if amendment.name.as_bytes() != name)
    }

    /// What becomes of one limit of a rule that is kept. If that could not be counted, the limit
    /// stays as it is.
    pub(crate) fn on(&self, named: &NamedLimit, rule: &Rule) -> RateLimit {
        self.try_on(named, rule).unwrap_or(named.limit)
    }

    /// The same, with the reason why it could not be counted.
    pub(crate) fn try_on(&self, named: &NamedLimit, rule: &Rule) -> Result<RateLimit, String> {
        let changed = match self {
            Self::Scale(factor) => scaled(named.limit, *factor),
            Self::Amend(amendment) if named.name == amendment.name => amendment.on(named.limit),
            _ => return Ok(named.limit),
        };
        let moved = !changed.meter.shares_counter_with(named.limit.meter);
        if moved
            && rule
                .limits
                .iter()
                .any(|other| other.limit.meter.shares_counter_with(changed.meter))
        {
            return Err("another limit of the rule has that algorithm and window".into());
        }
        changed.check().map(|()| changed)
    }

    /// The limit that takes the place of the rule's, if any does. `requested` is the request's own
    /// `limit`.
    pub(crate) fn substitute(
        &self,
        requested: Option<RateLimit>,
        rule: Option<&Rule>,
    ) -> Option<RateLimit> {
        match self {
            Self::Replace(limit) => Some(fitted(*limit, rule)),
            Self::Amend(_) => None,
            Self::Scale(factor) => requested.map(|limit| scaled(limit, *factor)),
            Self::Shadow => requested,
        }
    }
}

/// A limit that replaces a rule's keeps its `overdraft` and, where it can go on with the rule's
/// count, its `align`.
pub(crate) fn fitted(set: RateLimit, rule: Option<&Rule>) -> RateLimit {
    let mut limits = rule
        .into_iter()
        .flat_map(|rule| &rule.limits)
        .map(|named| named.limit);
    let shape = |limit: &RateLimit| (limit.meter.algorithm, limit.meter.window.seconds());
    match limits.clone().find(|limit| shape(limit) == shape(&set)) {
        Some(RateLimit {
            meter, overdraft, ..
        }) => RateLimit {
            meter,
            overdraft,
            ..set
        },
        None => RateLimit {
            overdraft: limits.next().and_then(|limit| limit.overdraft),
            ..set
        },
    }
}

impl Amendment {
    fn on(&self, limit: RateLimit) -> RateLimit {
        let Meter { algorithm, window } = limit.meter;
        let meter = Meter {
            algorithm: self.algorithm.unwrap_or(algorithm),
            window: self.window.unwrap_or(window),
        };
        // The rule's window also has its `align`, which a length in seconds cannot say.
        let stays = meter.algorithm == algorithm && meter.window.seconds() == window.seconds();
        RateLimit {
            meter: if stays { limit.meter } else { meter },
            requests_per_unit: self.requests_per_unit,
            burst: self
                .burst
                .or(limit.burst.filter(|_| meter.algorithm == algorithm)),
            ..limit
        }
    }
}

/// To the nearest whole number, from 1 to the most that the algorithm counts: only a factor of 0
/// blocks.
fn scaled(limit: RateLimit, factor: f64) -> RateLimit {
    let most = if matches!(
        limit.meter.algorithm,
        Algorithm::SlidingLog | Algorithm::Concurrent
    ) {
        MAX_LOG_LIMIT
    } else {
        MAX_COUNT
    };
    let times = |amount: u64| ((amount as f64 * factor).round() as u64).clamp(1, most);
    let blocks = factor == 0.0 || limit.requests_per_unit == 0;
    let requests_per_unit = if blocks {
        0
    } else {
        times(limit.requests_per_unit)
    };
    RateLimit {
        requests_per_unit,
        burst: limit.burst.map(times),
        ..limit
    }
}
