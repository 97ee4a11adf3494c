//! Admitting from blocks that were charged ahead: almost no store calls, and never too much.

use nix::sys::signal::Signal;

use crate::servers::{Memcached, Redis};
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::descriptor;

const RULES: &str = "
domain: test
descriptors:
  - { key: large, rate_limit: { unit: year, requests_per_unit: 1000000 } }
  - { key: medium, rate_limit: { unit: year, requests_per_unit: 1500 } }
  - { key: small, rate_limit: { unit: year, requests_per_unit: 50 } }
  - { key: always, rate_limit: { unit: year, requests_per_unit: 1000000, prefetch: true } }
  - { key: never, rate_limit: { unit: year, requests_per_unit: 1000000, prefetch: false } }
";

fn weir_on(url: &str) -> Launch {
    Weir::serve(RULES)
        .store(url)
        .flag("--on-store-failure", "error")
        .flag("--workers", "1")
        .flag("--drain", "0s")
}

fn stored(redis: &Redis, rule: &str) -> u32 {
    redis.query(&["GET", &format!("weir:1:fw:31536000:test|{rule}=a")])
}

/// How many store calls this many hits take, one after another.
fn store_calls(weir: &Weir, rule: &str, hits: usize) -> usize {
    let client = weir.client();
    let count = || weir.metric("weir_store_call_duration_seconds_count", &[]);
    let before = count();
    for _ in 0..hits {
        assert!(client.hit("test", descriptor(rule, "a")).allowed());
    }
    (count() - before) as usize
}

#[test]
fn a_busy_key_takes_few_store_calls_unless_its_limit_is_small_or_its_rule_says_no() {
    let redis = Redis::start();
    let memcached = Memcached::start();
    for url in [redis.url(), memcached.url()] {
        let flagged = weir_on(&url).arg("--prefetch").start();
        let plain = weir_on(&url).start();
        let exact = [(&flagged, "small"), (&flagged, "never"), (&plain, "large")];
        assert_eq!(
            exact.map(|(weir, rule)| store_calls(weir, rule, 40)),
            [40; 3],
            "{url}"
        );
        // These come last, since returning a lease is a store call too.
        assert!(
            store_calls(&flagged, "large", 300) < 30 && store_calls(&plain, "always", 300) < 30,
            "{url}"
        );
    }
}

#[test]
fn a_key_seen_once_takes_its_cost_and_the_rest_of_a_block_goes_back_when_idle_and_at_exit() {
    let redis = Redis::start();
    let mut weir = weir_on(&redis.url()).arg("--prefetch").start();
    store_calls(&weir, "large", 1);
    assert_eq!(stored(&redis, "large"), 1);
    let client = weir.client();
    for left in (999_900..999_999).rev() {
        assert_eq!(
            client.hit("test", descriptor("large", "a")).verdict(),
            (true, left)
        );
    }
    assert!(
        (100..=10_100).contains(&stored(&redis, "large")),
        "at most a hundredth is held"
    );
    eventually("the block is back", || stored(&redis, "large") == 100);

    store_calls(&weir, "always", 100);
    weir.signal(Signal::SIGTERM);
    assert!(weir.wait().success());
    assert_eq!(stored(&redis, "always"), 100);
}

#[test]
fn two_replicas_admit_exactly_the_limit() {
    let redis = Redis::start();
    let weirs = [(); 2].map(|()| weir_on(&redis.url()).arg("--prefetch").start());
    let admitted: usize = std::thread::scope(|scope| {
        let passing = |client: crate::support::grpc::Client| {
            move || {
                (0..1600)
                    .filter(|_| client.hit("test", descriptor("medium", "a")).allowed())
                    .count()
            }
        };
        weirs
            .each_ref()
            .map(|weir| scope.spawn(passing(weir.client())))
            .map(|thread| thread.join().unwrap())
            .iter()
            .sum()
    });
    assert_eq!(admitted, 1500);
}

#[test]
fn a_limit_of_zero_applies_at_once_to_a_worker_that_holds_a_block() {
    let redis = Redis::start();
    let weir = weir_on(&redis.url()).arg("--prefetch").start();
    store_calls(&weir, "large", 50);
    let hit = |limit| {
        weir.client().hit(
            "test",
            descriptor("large", "a").overridden(limit, crate::support::wire::YEAR),
        )
    };
    assert!(!hit(0).allowed());
    assert_eq!(
        hit(60).verdict(),
        (true, 9),
        "the block is given back before a lowered limit is judged"
    );
}
