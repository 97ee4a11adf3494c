//! Proxies that behave as Envoy does, with the real claims and counters, on a fake clock.
//!
//! Claims share nothing but the store, so each proxy may as well be on a replica of its own.

use std::collections::HashMap;
use std::ops::Range;

use super::claim::Claim;
use super::share::{Assignment, LimitState};
use crate::algorithm::Counter;
use crate::model::{Algorithm, Align, Cost, Millis, RateLimit, RateOp, UnixTime, Window};

const TICK: Millis = 50;
const REPORT: Millis = 5000;
/// A multiple of 30 days, so that every window starts here.
const START: Millis = 660 * 30 * 86_400_000;
const MONTH: u64 = 30 * 86_400;
const SEEDS: Range<u64> = 0..3;

struct Proxy {
    claim: Claim,
    /// `None` until its first request.
    next_report: Option<Millis>,
    last_report: Millis,
    assignment: Assignment,
    tokens: f64,
    allowed: u64,
    denied: u64,
}

struct World {
    now: Millis,
    random: fastrand::Rng,
    counters: Vec<(RateLimit, Counter)>,
    totals: HashMap<u64, i64>,
    proxies: Vec<Option<Proxy>>,
    store_is_up: bool,
    weir_is_up: bool,
}

fn limit(algorithm: Algorithm, count: u32, seconds: u64) -> RateLimit {
    RateLimit::new(
        algorithm,
        count.into(),
        Window::of_seconds(seconds, Align::Epoch).unwrap(),
    )
}

/// The size and the refill of Envoy's token bucket.
fn bucket(assignment: Assignment) -> Option<(f64, f64)> {
    let (Assignment::Pace { tokens, per_second } | Assignment::Grant { tokens, per_second }) =
        assignment
    else {
        return None;
    };
    Some((tokens.round().max(1.0), per_second))
}

impl Proxy {
    fn admit(&mut self, requests: u64) -> u64 {
        let admitted = match (self.assignment, bucket(self.assignment)) {
            (Assignment::Deny(_), _) => 0,
            (_, None) => requests,
            (_, Some((size, per_second))) => {
                // Requests and tokens both come all through a tick.
                let tokens = self.tokens + per_second * TICK as f64 / 1000.0;
                let admitted = requests.min(tokens as u64);
                self.tokens = (tokens - admitted as f64).min(size);
                admitted
            }
        };
        self.allowed += admitted;
        self.denied += requests - admitted;
        admitted
    }

    fn take(&mut self, assignment: Assignment) {
        self.tokens = match (assignment, bucket(self.assignment), bucket(assignment)) {
            (Assignment::Pace { .. }, old, new) if old == new => self.tokens,
            (Assignment::Pace { .. }, Some((old, _)), Some((new, _))) => {
                (new * self.tokens / old).floor()
            }
            (.., new) => new.map_or(0.0, |(size, _)| size),
        };
        self.assignment = assignment;
    }
}

impl World {
    fn new(limits: &[RateLimit], seed: u64) -> Self {
        let counters = limits
            .iter()
            .map(|&limit| (limit, Counter::unused(limit.meter.algorithm)))
            .collect();
        Self {
            now: START,
            random: fastrand::Rng::with_seed(seed),
            counters,
            totals: HashMap::new(),
            proxies: Vec::new(),
            store_is_up: true,
            weir_is_up: true,
        }
    }

    /// Offers each proxy so many requests a second, at random times. Gives the total that they
    /// admit.
    fn run(&mut self, seconds: u64, demands: &[f64]) -> f64 {
        // A proxy that is left out has vanished without a word.
        self.proxies.resize_with(demands.len(), || None);
        let mut admitted = 0;
        for _ in 0..seconds * 1000 / TICK {
            self.now += TICK;
            for (index, demand) in demands.iter().enumerate() {
                let mut requests = self.poisson(demand * TICK as f64 / 1000.0);
                if self.proxies[index].is_none() && requests > 0 {
                    // The first request has no assignment yet.
                    requests -= 1;
                    admitted += 1;
                    self.proxies[index] = Some(Proxy {
                        claim: Claim::new(self.now),
                        next_report: None,
                        last_report: self.now,
                        assignment: Assignment::Allow,
                        tokens: 0.0,
                        allowed: 1,
                        denied: 0,
                    });
                }
                let Some(mut proxy) = self.proxies[index].take() else {
                    continue;
                };
                if proxy.next_report.is_none_or(|due| due <= self.now) {
                    self.report(&mut proxy);
                }
                admitted += proxy.admit(requests);
                self.proxies[index] = Some(proxy);
            }
        }
        admitted as f64
    }

    fn report(&mut self, proxy: &mut Proxy) {
        // One timer serves all of a proxy's buckets, so the second report may come at any time.
        let wait = if proxy.next_report.is_none() {
            self.random.u64(1..=REPORT)
        } else {
            REPORT
        };
        let stated = (self.now - proxy.last_report) / 1000 * 1000;
        proxy.next_report = Some(self.now + wait);
        proxy.last_report = self.now;
        let allowed = std::mem::take(&mut proxy.allowed);
        let denied = std::mem::take(&mut proxy.denied);
        if !self.weir_is_up {
            return;
        }
        proxy.claim.report(self.now, allowed + denied, stated);
        // Replicas' clocks differ by up to a second.
        let totals = proxy
            .claim
            .corrections(self.now + self.random.u64(..1000))
            .map(|(period, change)| {
                let total = self
                    .store_is_up
                    .then(|| self.totals.entry(period).or_default())?;
                *total += change;
                Some(u64::try_from(*total).expect("a claim takes back only what it entered"))
            });
        let limits = self.counters.iter_mut().map(|(limit, state)| {
            let add = RateOp::Add {
                cost: Cost::new(allowed),
                spent_at: None,
            };
            let now = UnixTime(self.now);
            let step = || {
                state
                    .step(limit.meter.window, limit.allowance(), add, now)
                    .verdict
            };
            let verdict = self.store_is_up.then(step);
            LimitState {
                limit: *limit,
                used: verdict.map(|verdict| verdict.used),
                reset: 1000,
            }
        });
        if let Some(assignment) =
            proxy
                .claim
                .assign(&Vec::from_iter(limits), totals, self.random.f64())
        {
            proxy.take(assignment);
        }
    }

    fn poisson(&mut self, mean: f64) -> u64 {
        if mean > 20.0 {
            return (mean + (self.random.f64() - 0.5) * (12.0 * mean).sqrt()).round() as u64;
        }
        let mut count = 0;
        let mut time = -self.random.f64().ln();
        while time < mean {
            count += 1;
            time -= self.random.f64().ln();
        }
        count
    }
}

#[track_caller]
fn assert_near(admitted: f64, expected: f64, case: impl std::fmt::Debug) {
    assert!(
        (0.9..=1.1).contains(&(admitted / expected)),
        "{admitted} for {expected}: {case:?}"
    );
}

/// `total` over so many proxies, the busiest with four times the demand of the idlest.
fn uneven(total: f64, proxies: usize) -> Vec<f64> {
    let weights = (0..proxies).map(|index| (1 + 3 * (index % 2)) as f64);
    weights
        .clone()
        .map(|weight| total * weight / weights.clone().sum::<f64>())
        .collect()
}

#[test]
fn a_rate_holds_from_the_third_report_on() {
    for seed in SEEDS {
        for (rate, proxies, excess) in [
            (50, 1, 2.0),
            (50, 2, 2.0),
            (50, 2, 20.0),
            (1000, 30, 3.0),
            (100_000, 200, 1.5),
        ] {
            let mut world = World::new(&[limit(Algorithm::FixedWindow, rate, 1)], seed);
            let demands = uneven(f64::from(rate) * excess, proxies);
            world.run(10, &demands);
            for report in 3..7 {
                assert_near(
                    world.run(5, &demands),
                    f64::from(rate) * 5.0,
                    (seed, rate, proxies, report),
                );
            }
        }
    }
}

#[test]
fn shares_follow_demand_and_proxies_that_come_and_go() {
    for seed in SEEDS {
        let mut world = World::new(&[limit(Algorithm::TokenBucket, 1000, 1)], seed);
        // Each step, and the seconds that it may take to converge. A proxy that vanishes is
        // forgotten within 17 s.
        let steps: [(&[f64], u64); 6] = [
            (&[1600.0, 400.0], 10),
            (&[50.0, 3000.0], 15),
            (&[50.0, 3000.0, 3000.0, 500.0], 15),
            (&[2000.0, 0.0, 0.0, 0.0], 15),
            (&[2000.0, 2000.0, 2000.0], 22),
            (&[2000.0], 22),
        ];
        for (demands, settling) in steps {
            world.run(settling, demands);
            assert_near(world.run(10, demands), 10_000.0, (seed, demands));
        }
    }
}

#[test]
fn demand_under_the_limit_is_admitted() {
    for (count, seconds, proxies) in [
        (50, 1, 2),
        (10, 1, 100),
        (600, 60, 10),
        (100_000, 86_400, 5),
    ] {
        let mut world = World::new(&[limit(Algorithm::FixedWindow, count, seconds)], 0);
        let demand = f64::from(count) / seconds as f64 / 2.0;
        let demands = uneven(demand, proxies);
        let mut denied = 0;
        for _ in 0..300 {
            world.run(1, &demands);
            // Each denial is seen up to five times before it is reported.
            denied += world
                .proxies
                .iter()
                .flatten()
                .map(|proxy| proxy.denied)
                .sum::<u64>();
        }
        assert!(
            (denied as f64) < 0.05 * demand * 300.0,
            "{denied} of {count} in {seconds} s"
        );
    }
}

#[test]
fn more_proxies_than_tokens_share_by_lot() {
    for (count, seconds, proxies, demand, run) in [
        (1, 1, 20, 5.0, 1500),
        (5, 1, 50, 100.0, 400),
        (10, 30, 10, 2.0, 3000),
    ] {
        let mut world = World::new(&[limit(Algorithm::SlidingLog, count, seconds)], 0);
        let demands = uneven(demand, proxies);
        world.run(60, &demands);
        assert_near(
            world.run(run, &demands),
            f64::from(count) / seconds as f64 * run as f64,
            (count, seconds),
        );
    }
}

#[test]
fn a_limit_of_minutes_holds_over_its_windows() {
    for algorithm in Algorithm::ALL {
        for (count, proxies, excess, minutes) in [
            (6000, 1, 2.0, 5),
            (6000, 2, 3.0, 5),
            (600, 20, 10.0, 10),
            (1, 3, 30.0, 300),
        ] {
            let mut world = World::new(&[limit(algorithm, count, 60)], 0);
            let demands = uneven(f64::from(count) / 60.0 * excess, proxies);
            world.run(120, &demands);
            assert_near(
                world.run(minutes * 60, &demands),
                f64::from(count) * minutes as f64,
                (algorithm, count, proxies),
            );
        }
    }
}

#[test]
fn a_long_window_stops_within_two_reports_and_opens_again() {
    for seed in SEEDS {
        for (count, seconds, proxies, demand) in [
            (1000, 3600, 1, 80.0),
            (5000, 86_400, 2, 300.0),
            (3_000_000, MONTH, 40, 100_000.0),
        ] {
            let mut world = World::new(&[limit(Algorithm::FixedWindow, count, seconds)], seed);
            let demands = uneven(demand, proxies);
            let case = (seed, count);
            let count = f64::from(count);
            let mut admitted = 0.0;
            while admitted < count && world.now < START + 200_000 {
                admitted += world.run(1, &demands);
            }
            assert_near(admitted + world.run(10, &demands), count, case);
            assert_eq!(world.run(30, &demands), 0.0, "{case:?}");

            world.now = START + seconds * 1000;
            for proxy in world.proxies.iter_mut().flatten() {
                proxy.last_report = world.now - REPORT;
            }
            assert_near(world.run(60, &demands), count, case);
        }
    }
}

#[test]
fn an_idle_bucket_is_abandoned_and_a_denied_one_much_later() {
    for (used, idle_for) in [(1, 60_000), (100, 600_000)] {
        let supply = LimitState {
            limit: limit(Algorithm::FixedWindow, 100, 86_400),
            used: Some(used),
            reset: 3_600_000,
        };
        let mut claim = Claim::new(START);
        let mut reports = (1..200).map(|number| START + number * REPORT);
        let abandoned = reports.find(|&now| {
            claim.report(now, u64::from(now == START + REPORT), REPORT);
            claim.assign(&[supply], [None; 2], 0.0);
            claim.is_idle(now)
        });
        assert_eq!(abandoned, Some(START + REPORT + idle_for));
    }
}

#[test]
fn the_tightest_limit_of_a_list_applies() {
    let mut world = World::new(
        &[
            limit(Algorithm::FixedWindow, 100, 1),
            limit(Algorithm::FixedWindow, 6000, 86_400),
        ],
        0,
    );
    let demands = uneven(500.0, 2);
    let first = world.run(10, &demands);
    let paced = world.run(20, &demands);
    assert_near(paced, 2000.0, "the rate");
    assert_near(first + paced + world.run(120, &demands), 6000.0, "the day");
}

#[test]
fn proxies_go_on_limiting_without_the_store_and_without_weir() {
    for (count, seconds) in [(100, 1), (6000, 60)] {
        let mut world = World::new(&[limit(Algorithm::TokenBucket, count, seconds)], 0);
        let demands = uneven(300.0, 3);
        world.run(120, &demands);
        let least = if seconds == 1 { 0.9 } else { 0.45 };
        for (store_is_up, weir_is_up) in [(false, true), (true, false)] {
            world.store_is_up = store_is_up;
            world.weir_is_up = weir_is_up;
            let share = world.run(60, &demands) / 6000.0;
            assert!(
                (least..=1.1).contains(&share),
                "{share} of {count}, {store_is_up}"
            );
        }
    }
}
