//! One proxy's claim on one bucket: its demand, and how the other replicas learn of it. There is no I/O here.
//!
//! The store keeps a tally of all claims on a counter for each period of 8 s. With each report a claim corrects its
//! entry in the tallies of this period and the next. So the current tally is the sum of the latest claims, and that
//! of a proxy which has vanished is gone within two periods.

use super::share::{Assignment, Crowd, Supply, assign};
use crate::model::Millis;

/// Longer than the time between reports, by a margin for delays and for replicas' clocks.
pub(super) const PERIOD: Millis = 8000;
/// A tally is one number: the demand in 256ths of a request a second, above 20 bits that count the proxies.
const PROXY_BITS: u32 = 20;
const DEMAND_UNITS: f64 = 256.0;
const MAX_DEMAND: f64 = 1_000_000.0;
/// Demand is measured over the last report, or as many as it takes to see this many requests, up to a minute.
const STEADY_REQUESTS: f64 = 25.0;
const STEADY_SECONDS: f64 = 60.0;
/// An abandoned bucket's next request meets no limit, so one that is denied is kept for longer.
const IDLE: Millis = 60_000;
const IDLE_WHILE_DENIED: Millis = 600_000;

pub(super) struct Claim {
    reported: Millis,
    active: Millis,
    /// The requests that demand is measured by, and the seconds that they took.
    requests: f64,
    seconds: f64,
    /// What the tallies of `period` and of the one after it hold of this claim.
    period: u64,
    entered: [u64; 2],
    /// As last seen, for when the store is away.
    others: Crowd,
    assigned: Option<Assignment>,
}

/// A period, and a change to its tally.
type Correction = (u64, i64);

impl Claim {
    pub(super) fn new(now: Millis) -> Self {
        let (requests, seconds, period, entered, others, assigned) = Default::default();
        Self {
            reported: now,
            active: now,
            requests,
            seconds,
            period,
            entered,
            others,
            assigned,
        }
    }

    /// Takes a report of so many requests, and gives the time that it covers. Envoy cuts that to whole seconds.
    pub(super) fn report(&mut self, now: Millis, requests: u64, stated: Millis) -> Millis {
        let elapsed = now
            .saturating_sub(self.reported)
            .clamp(stated, stated + 999);
        self.reported = now;
        self.active = if requests > 0 { now } else { self.active };
        let (requests, seconds) = (requests as f64, elapsed as f64 / 1000.0);
        // A new bucket is reported at its first request, which says nothing of a rate.
        if seconds > 0.0 {
            // A change of demand should not be averaged away.
            let expected = self.demand().unwrap_or(0.0) * seconds;
            let has_changed = (requests - expected).powi(2) > 16.0 * expected.max(1.0);
            let room = ((STEADY_REQUESTS - requests) / self.requests)
                .min((STEADY_SECONDS - seconds) / self.seconds);
            let kept = if has_changed || room.is_nan() {
                0.0
            } else {
                room.clamp(0.0, 1.0)
            };
            (self.requests, self.seconds) = (
                self.requests * kept + requests,
                self.seconds * kept + seconds,
            );
        }
        elapsed
    }

    fn demand(&self) -> Option<f64> {
        (self.seconds >= 0.1).then(|| (self.requests / self.seconds).min(MAX_DEMAND))
    }

    fn entry(&self) -> u64 {
        ((self.demand().unwrap_or(0.0) * DEMAND_UNITS).round() as u64) << PROXY_BITS | 1
    }

    /// How long ago the bucket was last reported.
    pub(super) fn silence(&self, now: Millis) -> Millis {
        now.saturating_sub(self.reported)
    }

    pub(super) fn is_idle(&self, now: Millis) -> bool {
        let is_denied = matches!(self.assigned, Some(Assignment::Deny(1..)));
        now.saturating_sub(self.active) >= if is_denied { IDLE_WHILE_DENIED } else { IDLE }
    }

    /// What brings the tallies of this period and the next up to date.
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

    /// The bucket now counts in another counter, whose tallies hold nothing of it.
    pub(super) fn move_on(&mut self) {
        (self.entered, self.others) = Default::default();
    }

    /// For a stream that has ended. Its proxy goes on with its share, and will soon claim it again elsewhere, so the
    /// current period keeps its entry.
    pub(super) fn withdrawal(&self) -> Correction {
        (self.period + 1, -(self.entered[1] as i64))
    }

    /// `tallies` are as the corrections left them, where the store made those. `None` leaves the proxy as it is.
    pub(super) fn assign(
        &mut self,
        supplies: &[Supply],
        tallies: [Option<u64>; 2],
        luck: f64,
    ) -> Option<Assignment> {
        let entry = self.entry();
        for (entered, _) in self
            .entered
            .iter_mut()
            .zip(tallies)
            .filter(|(_, tally)| tally.is_some())
        {
            *entered = entry;
        }
        // A tally without this claim in it was lost by the store, and says nothing of the others either.
        if let Some(others) = tallies[0].and_then(|tally| tally.checked_sub(entry)) {
            let demand = (others >> PROXY_BITS) as f64 / DEMAND_UNITS;
            self.others = Crowd {
                proxies: (others % (1 << PROXY_BITS)) as u32,
                demand,
            };
        }
        let is_blind = |supply: &Supply| supply.used.is_none() && supply.is_budget();
        if self.assigned.is_some() && supplies.iter().any(is_blind) {
            return None;
        }
        let all = Crowd {
            proxies: self.others.proxies + 1,
            demand: self.others.demand + self.demand().unwrap_or(0.0),
        };
        self.assigned = Some(assign(supplies, self.demand(), all, luck));
        self.assigned
    }
}
