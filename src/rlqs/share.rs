//! How much of a limit one proxy may admit until its next report. There is no I/O here.
//!
//! A proxy's share follows from its own demand and the total demand of all proxies, so each replica
//! can work out the shares of its own proxies, and all the shares add up to the limit.
//!
//! - A limit that refills within a minute passes too quickly for reports to steer it. It is shared
//!   as a rate.
//! - A longer one is a *budget*. Its counter says what is left, and each report is granted a part.

use crate::model::{Algorithm, Millis, RateLimit};

/// Envoy reports every 5 s, whatever it is told.
pub(super) const REPORT_SECONDS: f64 = 5.0;
/// A limit that takes at least this long to refill is a budget.
const BUDGET_SECONDS: f64 = 60.0;
/// Envoy loses the fraction of a token whenever its assignment changes. Below this many tokens a
/// report, that loss would be too much of the share, so whole tokens are handed out at random.
const FEW_TOKENS: f64 = 5.0;

/// A group of proxies that share one counter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Proxies {
    pub count: u32,
    /// Requests a second, admitted or not.
    pub demand: f64,
}

/// One limit of a bucket's rule, and the state of its counter.
#[derive(Clone, Copy, Debug)]
pub(super) struct LimitState {
    pub limit: RateLimit,
    /// The count, with this report's requests. `None` if nothing could count them.
    pub used: Option<u64>,
    /// The time until the whole limit is back.
    pub reset: Millis,
}

/// What a proxy is told to do with a bucket's requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Assignment {
    Allow,
    /// Deny, and go on denying for this long if weir stops answering.
    Deny(Millis),
    /// A token bucket that starts as full, in proportion, as the one that it replaces.
    Pace {
        tokens: f64,
        per_second: f64,
    },
    /// A token bucket that starts full. Its refill matters mostly if weir stops answering.
    Grant {
        tokens: f64,
        per_second: f64,
    },
}

impl LimitState {
    fn capacity(&self) -> f64 {
        self.limit.capacity() as f64
    }

    fn per_second(&self) -> f64 {
        self.limit.requests_per_unit as f64 / self.limit.meter.window.seconds() as f64
    }

    pub(super) fn is_budget(&self) -> bool {
        self.limit.seconds_to_refill() >= BUDGET_SECONDS
    }

    /// What the proxy may admit of a budget until its next report.
    fn budget(&self, used: u64, demand: Option<f64>, all: Proxies) -> f64 {
        let left = self.capacity() - used as f64;
        let refill_share = match self.limit.meter.algorithm {
            Algorithm::TokenBucket => 1.0,
            // Old hits expire at the limit's rate if they came evenly, and not yet if in a burst.
            Algorithm::SlidingLog | Algorithm::SlidingCounter
                if self.capacity() > 2.0 * FEW_TOKENS =>
            {
                0.7
            }
            _ => 0.0,
        };
        let refilled = refill_share * self.per_second() * REPORT_SECONDS;
        let available = (left + refilled).max(f64::MIN_POSITIVE);
        let share = share_of(available / REPORT_SECONDS, demand, all);

        // Other proxies hold tokens whose use they have yet to report. So only half of what is left
        // is handed out in one round, and less than half of the last few tokens.
        let cautious = if left > 0.0 {
            0.5 * left / (left + 2.0)
        } else {
            1.0
        };
        // That caution fades as this proxy's share nears 1. A log or a token bucket carries an
        // excess forward. A window forgets it, so there the caution fades later.
        let exponent = match self.limit.meter.algorithm {
            Algorithm::SlidingLog | Algorithm::TokenBucket => 1.5,
            _ => 4.0,
        };
        let alone = share.powf(exponent);
        share * (left * (alone + (1.0 - alone) * cautious) + refilled)
    }
}

/// A proxy's share, from 0 to 1, of a rate. If the rate meets all demand, each proxy gets its
/// demand and an equal part of the rest. If not, shares are in proportion to demand. A proxy whose
/// demand is not known yet gets an equal share.
fn share_of(per_second: f64, demand: Option<f64>, all: Proxies) -> f64 {
    let equal = 1.0 / f64::from(all.count.max(1));
    match demand {
        Some(demand) if all.count > 1 && all.demand > per_second => demand / all.demand,
        Some(demand) if all.count > 1 => (demand + (per_second - all.demand) * equal) / per_second,
        _ => equal,
    }
}

/// The assignment that keeps a proxy within its share of every limit.
///
/// `all` includes this proxy, and `random` is a random number from 0 to 1.
pub(super) fn assign(
    limits: &[LimitState],
    demand: Option<f64>,
    all: Proxies,
    random: f64,
) -> Assignment {
    if limits.is_empty() {
        return Assignment::Allow;
    }
    if let Some(blocked) = limits.iter().find(|limit| limit.capacity() == 0.0) {
        return Assignment::Deny(blocked.limit.meter.window.millis());
    }
    // The tightest of the limits that are shared as rates: a bucket's size, and its refill.
    let mut tokens = f64::MAX;
    let mut per_second = f64::MAX;
    // The tightest of the budgets.
    let mut budget = f64::MAX;
    // The proxy's share of the slowest limit of either kind.
    let mut refill = f64::MAX;
    for limit in limits {
        let share = share_of(limit.per_second(), demand, all);
        refill = refill.min(share * limit.per_second());
        if let Some(used) = limit.used.filter(|_| limit.is_budget()) {
            budget = budget.min(limit.budget(used, demand, all));
            if budget <= 0.0 {
                let is_spent = used as f64 >= limit.capacity();
                return Assignment::Deny(if is_spent { limit.reset } else { 0 });
            }
        } else {
            tokens = tokens.min(share * limit.capacity());
            per_second = per_second.min(share * limit.per_second());
        }
    }
    let paced = per_second * REPORT_SECONDS;
    if budget >= tokens + paced && all.count <= 1 {
        Assignment::Pace { tokens, per_second }
    } else if budget >= tokens + paced && paced >= FEW_TOKENS {
        // Half a token makes up for the lost fraction. A smaller bucket would often overflow.
        Assignment::Pace {
            tokens: tokens.max(FEW_TOKENS),
            per_second: per_second + 0.5 / REPORT_SECONDS,
        }
    } else {
        grant(budget.min(paced), refill, demand, all, random)
    }
}

/// Lets a proxy admit `wanted` requests until its next report, on average.
fn grant(wanted: f64, refill: f64, demand: Option<f64>, all: Proxies, random: f64) -> Assignment {
    if wanted >= FEW_TOKENS {
        let per_second = refill.min(wanted / 2.0 / REPORT_SECONDS);
        return Assignment::Grant {
            tokens: wanted - (per_second * REPORT_SECONDS).floor(),
            per_second,
        };
    }
    let (tokens, chance) = match demand.map(|demand| demand * REPORT_SECONDS) {
        Some(requests) if requests > wanted && all.count > 1 => lottery(wanted, requests),
        // Unused tokens cost nothing, so a proxy with little demand gets a spare one.
        _ if all.count > 1 => (wanted.ceil() + 1.0, 1.0),
        _ => (wanted.floor().max(1.0), wanted),
    };
    // Too slow to add a token before the next report.
    let per_second = refill.min(1.0 / (REPORT_SECONDS + 1.0));
    if random < chance {
        Assignment::Grant { tokens, per_second }
    } else {
        Assignment::Deny(0)
    }
}

/// How many tokens to grant, and with what probability, so that `wanted` are used on average.
///
/// `requests` are expected, as a Poisson process, so a token may go unused. With one request
/// expected, the first token is used with a probability of 0.63 and the second with 0.26.
fn lottery(wanted: f64, requests: f64) -> (f64, f64) {
    let mut tokens = 0.0;
    let mut used = 0.0;
    // The probabilities of exactly `tokens` requests, and of more.
    let mut exactly = (-requests).exp();
    let mut more = 1.0;
    while used < wanted && tokens < 3.0 * FEW_TOKENS {
        more -= exactly;
        tokens += 1.0;
        used += more;
        exactly *= requests / tokens;
    }
    (tokens, wanted / used)
}
