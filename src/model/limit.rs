//! A limit, and its two halves.
//!
//! The [`Meter`] is the algorithm and the window. It is part of a counter's key, so changing it
//! gives a new counter. The [`Allowance`] is the numbers, which can change while a count goes on.

use super::{
    Align, Anchor, AnchorSource, Anchoring, Descriptor, MAX_COUNT, MAX_WINDOW_MS, SentAnchor, Unit,
    Window,
};

/// The largest limit of a `sliding_log` or of `concurrent`, whose state grows with it.
pub(crate) const MAX_LOG_LIMIT: u64 = 100_000;

/// How a limit counts: as one of five kinds of rate, or by requests in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    #[default]
    FixedWindow,
    SlidingLog,
    SlidingCounter,
    TokenBucket,
    BillingPeriod,
    Concurrent,
}

impl Algorithm {
    /// Those that count a rate over a window of any length.
    pub(crate) const ALL: [Self; 4] = [
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingCounter,
        Self::TokenBucket,
    ];

    /// Those that `algorithm` can name.
    pub(crate) const NAMED: [Self; 5] = [
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingCounter,
        Self::TokenBucket,
        Self::BillingPeriod,
    ];

    /// The name that rule files use, such as `token_bucket`.
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::FixedWindow => "fixed_window",
            Self::SlidingLog => "sliding_log",
            Self::SlidingCounter => "sliding_counter",
            Self::TokenBucket => "token_bucket",
            Self::BillingPeriod => "billing_period",
            Self::Concurrent => "concurrent",
        }
    }

    /// Whether it counts in periods, each of which starts from 0.
    pub(crate) fn has_periods(self) -> bool {
        matches!(self, Self::FixedWindow | Self::BillingPeriod)
    }

    /// Whether its costs stop counting one by one, and not all at the end of a period.
    pub(crate) fn fades(self) -> bool {
        self.is_rate() && !self.has_periods()
    }

    pub(crate) fn is_rate(self) -> bool {
        self != Self::Concurrent
    }

    /// Whether it can count over a window of this unit. A billing period is a day or longer.
    pub(crate) fn fits(self, unit: Unit) -> bool {
        self != Self::BillingPeriod || unit.seconds() >= Unit::Day.seconds()
    }
}

/// What happens to a cost that does not fit. Both deny the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Overdraft {
    /// Record it in full.
    Charge,
    /// Record nothing.
    Refuse,
}

/// Who answers when the store cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FailurePolicy {
    /// Count in this process's memory.
    Local,
    /// Answer OK.
    Allow,
    /// Answer OVER_LIMIT.
    Deny,
    /// Fail the call with UNAVAILABLE.
    Error,
}

/// What gives a counter's state its meaning. Limits with different meters never share a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Meter {
    pub algorithm: Algorithm,
    pub window: Window,
}

impl Meter {
    /// A billing period always follows the calendar, so its month is never just 30 days.
    pub(crate) fn new(algorithm: Algorithm, mut window: Window) -> Self {
        if algorithm == Algorithm::BillingPeriod && window.zone().is_none() {
            let calendar = Window::new(window.unit(), window.multiplier(), Align::Calendar);
            window = calendar.unwrap_or(window);
        }
        Self { algorithm, window }
    }

    pub(crate) fn is_billing_period(self) -> bool {
        self.algorithm == Algorithm::BillingPeriod
    }

    /// Whether it is a rate whose window is an hour or more.
    pub(crate) fn is_long(self) -> bool {
        self.algorithm.is_rate() && self.window.seconds() >= Unit::Hour.seconds()
    }

    /// Whether both count in one counter, as "60 seconds" and "1 minute" do.
    pub(crate) fn shares_counter_with(self, other: Self) -> bool {
        if self.algorithm != other.algorithm {
            return false;
        }
        if self.algorithm == Algorithm::Concurrent {
            return true;
        }
        let one = self.window;
        let other = other.window;
        let same_length = one.calendar_months() == other.calendar_months()
            && (one.calendar_months().is_some() || one.seconds() == other.seconds());
        // In a time zone, seven days start on a Thursday and a week on a Monday.
        let same_first_day =
            one.zone().is_none() || (one.unit() == Unit::Day) == (other.unit() == Unit::Day);
        same_length && same_first_day && one.align() == other.align() && one.zone() == other.zone()
    }
}

/// The numbers that an operation on a rate is judged against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowance {
    /// Hits per window. Never 0: such a limit is answered without a store. A billing period has no
    /// use for it and keeps its anchor here, so that an operation is no larger for that.
    pub rate: u64,
    /// The most that fits at once: a bucket's burst, otherwise `rate`.
    pub capacity: u64,
}

impl Allowance {
    /// Marks a `rate` that is an anchor. No count is this large.
    const ANCHORED: u64 = 1 << 63;

    pub(crate) fn of_period(capacity: u64, anchoring: Anchoring) -> Self {
        Self {
            rate: Self::ANCHORED | anchoring.to_number(),
            capacity,
        }
    }

    /// For an allowance that [`Self::of_period`] made. Any other gives the start of 1970.
    pub(crate) fn anchoring(self) -> Anchoring {
        let number = self.rate.checked_sub(Self::ANCHORED);
        number.and_then(Anchoring::from_number).unwrap_or_default()
    }
}

/// One `rate_limit` of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RateLimit {
    pub meter: Meter,
    pub requests_per_unit: u64,
    /// Only for `token_bucket`.
    pub burst: Option<u64>,
    /// `None` unless spelled out, because the default depends on the call.
    pub overdraft: Option<Overdraft>,
    pub on_store_failure: Option<FailurePolicy>,
    /// Only for `fixed_window`.
    pub prefetch: Option<bool>,
    /// Only for `billing_period`. In a check, it is the one that applies to the call.
    pub anchor: Option<Anchor>,
    pub anchor_source: AnchorSource,
}

impl RateLimit {
    pub(crate) fn new(algorithm: Algorithm, requests_per_unit: u64, window: Window) -> Self {
        Self {
            meter: Meter::new(algorithm, window),
            requests_per_unit,
            burst: None,
            overdraft: None,
            on_store_failure: None,
            prefetch: None,
            anchor: None,
            anchor_source: AnchorSource::Fallback,
        }
    }

    /// A billing period that stands in for another keeps that one's anchor and time zone.
    pub(crate) fn anchored_like(mut self, other: &Self) -> Self {
        self.anchor = None;
        if self.meter.is_billing_period() && other.meter.is_billing_period() {
            self.meter.window = self.meter.window.aligned_like(other.meter.window);
            self.anchor = other.anchor;
        }
        self
    }

    /// Picks a billing period's anchor: that of an override, else the descriptor's, else its own.
    pub(crate) fn anchored_by(mut self, descriptor: &Descriptor) -> Self {
        if !self.meter.is_billing_period() || self.anchor_source == AnchorSource::Settings {
            return self;
        }
        if let SentAnchor::Given(anchor) = descriptor.anchor {
            self.anchor = Some(anchor);
            self.anchor_source = AnchorSource::Entry;
        } else if descriptor.intent.spends() {
            self.anchor_source = AnchorSource::Settings;
        }
        self
    }

    pub(crate) fn anchoring(&self) -> Anchoring {
        Anchoring::new(self.anchor, self.anchor_source, self.meter.window)
    }

    pub(crate) fn capacity(&self) -> u64 {
        if self.requests_per_unit == 0 {
            0
        } else {
            self.burst.unwrap_or(self.requests_per_unit)
        }
    }

    /// A limit of 0 gives 1. It denies without a store, but a reset or a settle must still reach
    /// the count that an earlier limit left.
    pub(crate) fn allowance(&self) -> Allowance {
        if self.meter.is_billing_period() {
            return Allowance::of_period(self.capacity().max(1), self.anchoring());
        }
        Allowance {
            rate: self.requests_per_unit.max(1),
            capacity: self.capacity().max(1),
        }
    }

    /// How long a limit that is used up takes to be whole again, at most.
    pub(crate) fn seconds_to_refill(&self) -> f64 {
        self.capacity() as f64 * self.meter.window.seconds() as f64
            / self.requests_per_unit.max(1) as f64
    }

    /// Why no store can count this limit, if so.
    pub(crate) fn check(&self) -> Result<(), String> {
        let Meter { algorithm, window } = self.meter;
        let refill_ms = u128::from(self.capacity()) * u128::from(window.millis());
        if algorithm == Algorithm::SlidingLog && self.requests_per_unit > MAX_LOG_LIMIT {
            Err(format!(
                "a sliding_log limit is at most {MAX_LOG_LIMIT}; use sliding_counter for more"
            ))
        } else if algorithm == Algorithm::Concurrent && self.requests_per_unit > MAX_LOG_LIMIT {
            Err(format!("`concurrent` is at most {MAX_LOG_LIMIT}"))
        } else if self.requests_per_unit.max(self.capacity()) > MAX_COUNT {
            Err(format!("a limit or a burst is at most {MAX_COUNT}"))
        } else if !algorithm.fits(window.unit()) {
            Err("a billing_period is a whole number of days, weeks, months or years".into())
        } else if algorithm != Algorithm::BillingPeriod && self.anchor.is_some() {
            Err(format!(
                "`anchor` applies only to billing_period, not to {}",
                algorithm.name()
            ))
        } else if !matches!(algorithm, Algorithm::FixedWindow | Algorithm::BillingPeriod)
            && window.align() != Align::Epoch
        {
            Err(format!(
                "`align` applies only to fixed_window, not to {}",
                algorithm.name()
            ))
        } else if algorithm != Algorithm::TokenBucket && self.burst.is_some() {
            Err(format!(
                "`burst` applies only to token_bucket, not to {}",
                algorithm.name()
            ))
        } else if algorithm != Algorithm::FixedWindow && self.prefetch == Some(true) {
            Err(format!(
                "`prefetch` applies only to fixed_window, not to {}",
                algorithm.name()
            ))
        } else if self.burst == Some(0) {
            Err("`burst` must be at least 1; a limit of 0 denies everything".into())
        } else if refill_ms > u128::from(MAX_WINDOW_MS) * u128::from(self.requests_per_unit) {
            Err(
                "at this rate the bucket would take more than 10 years to refill; lower `burst`"
                    .into(),
            )
        } else {
            Ok(())
        }
    }
}

/// A count for a field of 32 bits, where larger ones saturate.
pub(crate) fn narrow(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
