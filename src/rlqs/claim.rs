//! One proxy's demand for one bucket, and how other replicas learn of it. There is no I/O here.
//!
//! For each counter and each period of 8 s, the store keeps a total: the sum of all proxies'
//! claims. With each report, a claim corrects its own entry in the totals of this period and the
//! next. So the current total is the sum of the latest claims, and the claim of a proxy that has
//! vanished is gone within two periods.

use super::share::{Assignment, LimitState, Proxies, assign};
use crate::model::Millis;

/// Longer than the time between reports, by a margin for delays and for replicas' clocks.
pub(super) const PERIOD: Millis = 8000;
/// A total is one number: its low 20 bits count the proxies, and the rest is their demand, in
/// 256ths of a request a second.
const PROXY_BITS: u32 = 20;
const DEMAND_UNITS: f64 = 256.0;
const MAX_DEMAND: f64 = 1_000_000.0;
/// Demand is measured over the last report, or as many as it takes to see this many requests, up
/// to a minute.
const STEADY_REQUESTS: f64 = 25.0;
const STEADY_SECONDS: f64 = 60.0;
/// A bucket with no requests for this long is abandoned. Its next request then meets no limit, so
/// a bucket that is being denied is kept for longer.
const IDLE: Millis = 60_000;
const IDLE_WHILE_DENIED: Millis = 600_000;

pub(super) struct Claim {
    last_report: Millis,
    last_request: Millis,
    /// The requests that demand is measured by, and the seconds that they took.
    requests: f64,
    seconds: f64,
    period: u64,
    /// This claim's entries in the totals of `period` and of the one after it.
    entered: [u64; 2],
    /// The other proxies, as last seen. It is used while the store is down.
    others: Proxies,
    assigned: Option<Assignment>,
}

/// A period, and a change to its total.
type Correction = (u64, i64);

impl Claim {
    pub(super) fn new(now: Millis) -> Self {
        Self {
            last_report: now,
            last_request: now,
            requests: 0.0,
            seconds: 0.0,
            period: 0,
            entered: [0; 2],
            others: Proxies::default(),
            assigned: None,
        }
    }

    /// Notes a report, and returns the time that it covers. Envoy states that in whole seconds, so
    /// the fraction comes from this replica's clock.
    pub(super) fn report(&mut self, now: Millis, requests: u64, stated: Millis) -> Millis {
        let elapsed = self.silence(now).clamp(stated, stated + 999);
        self.last_report = now;
        if requests > 0 {
            self.last_request = now;
        }
        // A new bucket is reported at its first request, which says nothing of a rate.
        if elapsed > 0 {
            self.measure_demand(requests as f64, elapsed as f64 / 1000.0);
        }
        elapsed
    }

    /// Keeps as much of the earlier reports as it takes to have a steady measure.
    fn measure_demand(&mut self, requests: f64, seconds: f64) {
        // Four standard deviations off is a change of demand, which must not be averaged away.
        let expected = self.demand().unwrap_or(0.0) * seconds;
        let has_changed = (requests - expected).powi(2) > 16.0 * expected.max(1.0);
        let by_requests = (STEADY_REQUESTS - requests) / self.requests;
        let by_seconds = (STEADY_SECONDS - seconds) / self.seconds;
        let needed = by_requests.min(by_seconds);
        let kept = if has_changed || needed.is_nan() {
            0.0
        } else {
            needed.clamp(0.0, 1.0)
        };
        self.requests = self.requests * kept + requests;
        self.seconds = self.seconds * kept + seconds;
    }

    /// Requests a second, once enough time has been measured.
    fn demand(&self) -> Option<f64> {
        (self.seconds >= 0.1).then(|| (self.requests / self.seconds).min(MAX_DEMAND))
    }

    /// What this claim adds to a total.
    fn entry(&self) -> u64 {
        ((self.demand().unwrap_or(0.0) * DEMAND_UNITS).round() as u64) << PROXY_BITS | 1
    }

    /// How long ago the bucket was last reported.
    pub(super) fn silence(&self, now: Millis) -> Millis {
        now.saturating_sub(self.last_report)
    }

    pub(super) fn is_idle(&self, now: Millis) -> bool {
        let is_denied = matches!(self.assigned, Some(Assignment::Deny(1..)));
        now.saturating_sub(self.last_request) >= if is_denied { IDLE_WHILE_DENIED } else { IDLE }
    }

    /// What brings the totals of this period and the next up to date.
    pub(super) fn corrections(&mut self, now: Millis) -> [Correction; 2] {
        let period = now / PERIOD;
        self.entered = match period.wrapping_sub(self.period) {
            0 => self.entered,
            1 => [self.entered[1], 0],
            _ => [0, 0],
        };
        self.period = period;
        let change = |next: usize| self.entry() as i64 - self.entered[next] as i64;
        [0, 1].map(|next| (period + next as u64, change(next)))
    }

    /// The bucket now counts in another counter, whose totals hold nothing of it.
    pub(super) fn forget_totals(&mut self) {
        self.entered = [0; 2];
        self.others = Proxies::default();
    }

    /// Takes the claim out of the next period's total, when its stream has ended. The current one
    /// keeps it, since the proxy goes on using its share and will soon report it elsewhere.
    pub(super) fn withdrawal(&self) -> Correction {
        (self.period + 1, -(self.entered[1] as i64))
    }

    /// Works out the proxy's next assignment. `None` leaves it with the one that it has.
    ///
    /// `totals` are the sums after [`Self::corrections`], or `None` where the store failed.
    pub(super) fn assign(
        &mut self,
        limits: &[LimitState],
        totals: [Option<u64>; 2],
        random: f64,
    ) -> Option<Assignment> {
        let entry = self.entry();
        for (entered, total) in self.entered.iter_mut().zip(totals) {
            if total.is_some() {
                *entered = entry;
            }
        }
        // A total that lacks this claim was lost by the store, and says nothing of the others.
        if let Some(others) = totals[0].and_then(|total| total.checked_sub(entry)) {
            let demand = (others >> PROXY_BITS) as f64 / DEMAND_UNITS;
            self.others = Proxies {
                count: (others % (1 << PROXY_BITS)) as u32,
                demand,
            };
        }
        let is_unknown_budget = |limit: &LimitState| limit.used.is_none() && limit.is_budget();
        if self.assigned.is_some() && limits.iter().any(is_unknown_budget) {
            return None;
        }
        let all = Proxies {
            count: self.others.count + 1,
            demand: self.others.demand + self.demand().unwrap_or(0.0),
        };
        self.assigned = Some(assign(limits, self.demand(), all, random));
        self.assigned
    }
}
