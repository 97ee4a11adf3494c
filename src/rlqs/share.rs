//! How much of a limit one proxy may admit until its next report. There is no I/O here.
//!
//! A proxy knows only its own demand and the sum of all proxies'. From those, each works out its part, and the parts
//! add up to the whole.
//!
//! - A limit that is whole again within a minute is over before reports could steer it. It is shared as a rate.
//! - A longer one is a budget. Its counter says what is left, and each report is answered with a part of that.

use crate::model::{Algorithm, Millis, RateLimit};

/// Envoy reports every 5 s, whatever it is told.
pub(super) const REPORT_SECONDS: f64 = 5.0;
const BUDGET_SECONDS: f64 = 60.0;
/// Envoy loses the fraction of a token whenever its assignment changes. Below this many tokens a report, that would
/// be too much of the share, and whole tokens are drawn by lot.
const FEW: f64 = 5.0;

/// The proxies that count in one counter, or some of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Crowd {
    pub proxies: u32,
    /// Requests a second, admitted or not.
    pub demand: f64,
}

/// One limit of a bucket's rule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Supply {
    pub limit: RateLimit,
    /// With this report's use. `None` if nothing counted it.
    pub used: Option<u64>,
    /// Until the whole limit is back.
    pub reset: Millis,
}

/// What a proxy is told to do with a bucket's requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Assignment {
    Allow,
    /// For at least this long, if weir should fall silent.
    Deny(Millis),
    /// A token bucket that stays as full as the one before it.
    Pace {
        tokens: f64,
        per_second: f64,
    },
    /// A token bucket that starts full. Its refill matters mostly if weir falls silent.
    Grant {
        tokens: f64,
        per_second: f64,
    },
}

impl Supply {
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
    fn budget(&self, used: u64, demand: Option<f64>, all: Crowd) -> f64 {
        let left = self.capacity() - used as f64;
        let returns = match self.limit.meter.algorithm {
            Algorithm::TokenBucket => 1.0,
            // Old hits fade at the limit's rate if they came evenly, and not yet at all if they came at once.
            Algorithm::SlidingLog | Algorithm::SlidingCounter if self.capacity() > 2.0 * FEW => 0.7,
            _ => 0.0,
        };
        let returning = returns * self.per_second() * REPORT_SECONDS;
        let part = part(
            demand,
            all,
            (left + returning).max(f64::MIN_POSITIVE) / REPORT_SECONDS,
        );
        // The others have tokens whose use they have yet to report, so half of what is left is kept for the next
        // round, and more of the last few. A proxy that has all the demand need not wait for anyone.
        let cautious = if left > 0.0 {
            0.5 * left / (left + 2.0)
        } else {
            1.0
        };
        // A log or a bucket makes up for an excess afterwards. A window forgets it, and so needs more care.
        let makes_up = matches!(
            self.limit.meter.algorithm,
            Algorithm::SlidingLog | Algorithm::TokenBucket
        );
        let alone = part.powf(if makes_up { 1.5 } else { 4.0 });
        part * (left * (alone + (1.0 - alone) * cautious) + returning)
    }
}

/// A proxy's part of a supply of so much a second. Each gets its demand and an equal part of any rest, or the same
/// part of its demand as the others. One whose demand is not known yet gets an equal part.
fn part(demand: Option<f64>, all: Crowd, per_second: f64) -> f64 {
    let equal = 1.0 / f64::from(all.proxies.max(1));
    match demand {
        Some(demand) if all.proxies > 1 && all.demand > per_second => demand / all.demand,
        Some(demand) if all.proxies > 1 => {
            (demand + (per_second - all.demand) * equal) / per_second
        }
        _ => equal,
    }
}

/// `all` includes this proxy, and `luck` is a random number from 0 to 1.
pub(super) fn assign(
    supplies: &[Supply],
    demand: Option<f64>,
    all: Crowd,
    luck: f64,
) -> Assignment {
    if supplies.is_empty() {
        return Assignment::Allow;
    } else if let Some(blocked) = supplies.iter().find(|supply| supply.capacity() == 0.0) {
        return Assignment::Deny(blocked.limit.meter.window.millis());
    }
    let (mut tokens, mut per_second, mut budget, mut refill) =
        (f64::MAX, f64::MAX, f64::MAX, f64::MAX);
    for supply in supplies {
        let part = part(demand, all, supply.per_second());
        refill = refill.min(part * supply.per_second());
        if let Some(used) = supply.used.filter(|_| supply.is_budget()) {
            budget = budget.min(supply.budget(used, demand, all));
            if budget <= 0.0 {
                return Assignment::Deny(if used as f64 >= supply.capacity() {
                    supply.reset
                } else {
                    0
                });
            }
        } else {
            tokens = tokens.min(part * supply.capacity());
            per_second = per_second.min(part * supply.per_second());
        }
    }
    let paced = per_second * REPORT_SECONDS;
    if budget >= tokens + paced && all.proxies <= 1 {
        Assignment::Pace { tokens, per_second }
    } else if budget >= tokens + paced && paced >= FEW {
        // Half a token makes up for the lost fraction. A bucket of one or two would often spill.
        Assignment::Pace {
            tokens: tokens.max(FEW),
            per_second: per_second + 0.5 / REPORT_SECONDS,
        }
    } else {
        grant(budget.min(paced), refill, demand, all, luck)
    }
}

/// Lets a proxy admit `wanted` requests until its next report, on average.
fn grant(wanted: f64, refill: f64, demand: Option<f64>, all: Crowd, luck: f64) -> Assignment {
    if wanted >= FEW {
        let per_second = refill.min(wanted / 2.0 / REPORT_SECONDS);
        return Assignment::Grant {
            tokens: wanted - (per_second * REPORT_SECONDS).floor(),
            per_second,
        };
    }
    let (tokens, chance) = match demand.map(|demand| demand * REPORT_SECONDS) {
        Some(requests) if requests > wanted && all.proxies > 1 => lottery(wanted, requests),
        // Tokens that nobody asks for cost nothing, and the next request should not be denied for want of one.
        _ if all.proxies > 1 => (wanted.ceil() + 1.0, 1.0),
        _ => (wanted.floor().max(1.0), wanted),
    };
    // Too slow to add a token before the next report.
    let per_second = refill.min(1.0 / (REPORT_SECONDS + 1.0));
    if luck < chance {
        Assignment::Grant { tokens, per_second }
    } else {
        Assignment::Deny(0)
    }
}

/// How many tokens to give, and with what chance, so that `wanted` are used on average. `requests` are expected, at
/// random times, so a token may go unused: of one request on average, the first token serves 0.63 and the second 0.26.
fn lottery(wanted: f64, requests: f64) -> (f64, f64) {
    let (mut tokens, mut served) = (0.0, 0.0);
    // The chances of exactly `tokens` requests, and of more.
    let (mut exactly, mut more) = ((-requests).exp(), 1.0);
    while served < wanted && tokens < 3.0 * FEW {
        more -= exactly;
        (tokens, served) = (tokens + 1.0, served + more);
        exactly *= requests / tokens;
    }
    (tokens, wanted / served)
}
