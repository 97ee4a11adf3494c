//! The library's stores, limits and rules, and what a limiter answers.

use std::time::Duration;

use weir::{Algorithm, Error, ErrorKind, Limit, Store};

use super::{HOUR, failing_store, open};
use crate::servers::Redis;
use crate::support::wait::{eventually, wait_for_time_in_window};
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - key: path
    value: /login
    descriptors:
      - key: user
        rate_limits:
          - { unit: hour, requests_per_unit: 3, algorithm: sliding_log }
          - { unit: day, requests_per_unit: 9, algorithm: sliding_log }
      - { key: user, value: root, rate_limit: { unlimited: true } }
  - key: watched
    shadow_mode: true
    rate_limit: { unit: hour, requests_per_unit: 1, algorithm: sliding_log }
  - key: sturdy
    rate_limit:
      { unit: hour, requests_per_unit: 1, algorithm: sliding_log, on_store_failure: local }
";

#[test]
fn every_algorithm_checks_tries_reads_and_resets_in_memory_and_on_redis() {
    let redis = Redis::start();
    let day = 24 * HOUR;
    wait_for_time_in_window(day, Duration::from_secs(60));
    for store in [open("memory://"), open(&redis.url())] {
        for (algorithm, limit) in [
            (Algorithm::FixedWindow, Limit::fixed_window(10, day)),
            (Algorithm::SlidingLog, Limit::sliding_log(10, day)),
            (Algorithm::SlidingCounter, Limit::sliding_counter(10, day)),
            (Algorithm::TokenBucket, Limit::token_bucket(10, day, 10)),
        ] {
            let limiter = store.limiter("uploads", limit).unwrap().blocking();
            let first = limiter.check("alice", 7).unwrap();
            let usage = first.usage().unwrap();
            assert_eq!((first.is_allowed(), first.retry_after()), (true, None));
            assert_eq!(
                (usage.algorithm, usage.limit, usage.window),
                (algorithm, 10, day)
            );
            assert_eq!((usage.used, usage.remaining), (7, 3));
            assert!(usage.reset_after > Duration::ZERO);

            assert!(limiter.dry_run("alice", 3).unwrap().is_allowed());
            assert!(!limiter.dry_run("alice", 4).unwrap().is_allowed());
            assert!(limiter.check("alice", 4).unwrap().retry_after().unwrap() > Duration::ZERO);
            assert!(!limiter.check("alice", u64::MAX).unwrap().is_allowed());
            assert_eq!(
                limiter.usage("alice").unwrap().unwrap().remaining,
                3,
                "{algorithm:?}"
            );

            assert!(limiter.check(b"\xff{bob}\r\n", 10).unwrap().is_allowed());
            assert!(!limiter.check("alice", 10).unwrap().is_allowed());
            limiter.reset("alice").unwrap();
            assert!(limiter.check("alice", 10).unwrap().is_allowed());
            assert_eq!(limiter.usage(b"\xff{bob}\r\n").unwrap().unwrap().used, 10);
        }
    }
}

#[test]
fn threads_and_tasks_on_two_stores_admit_exactly_the_limit() {
    let redis = Redis::start();
    let [first, second] = [(); 2].map(|()| {
        open(&redis.url())
            .limiter("hot", Limit::sliding_log(100, HOUR))
            .unwrap()
    });
    let threads = [(); 4].map(|()| {
        let limiter = first.blocking();
        std::thread::spawn(move || {
            (0..50)
                .filter(|_| limiter.check("key", 1).unwrap().is_allowed())
                .count()
        })
    });
    let by_tasks = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let check = |limiter: weir::Limiter| async move {
            limiter.check("key", 1).await.unwrap().is_allowed()
        };
        let tasks: tokio::task::JoinSet<_> = (0..200).map(|_| check(second.clone())).collect();
        tasks
            .join_all()
            .await
            .into_iter()
            .filter(|&allowed| allowed)
            .count()
    });
    assert_eq!(
        by_tasks
            + threads
                .map(|thread| thread.join().unwrap())
                .iter()
                .sum::<usize>(),
        100
    );
}

#[test]
fn a_limiter_needs_nothing_of_the_callers_runtime() {
    let redis = Redis::start();
    // It has neither timers nor I/O, and is gone before the last check.
    let limiter = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(async {
            let limiter = open(&redis.url())
                .limiter("calls", Limit::sliding_log(1000, HOUR))
                .unwrap();
            assert!(limiter.check("key", 1).await.unwrap().is_allowed());
            // More calls than a task's budget between yields.
            for _ in 0..300 {
                assert!(limiter.blocking().check("key", 1).unwrap().is_allowed());
            }
            limiter
        });
    assert_eq!(limiter.blocking().usage("key").unwrap().unwrap().used, 301);

    drop(limiter);
    eventually("only the test is connected", || {
        redis.info("connected_clients") == "1"
    });
}

#[test]
fn stored_keys_have_the_prefix_and_can_hide_their_values() {
    let redis = Redis::start();
    let store = Store::builder(&redis.url())
        .timeout(HOUR)
        .key_prefix("shop");
    for store in [store.clone(), store.hash_values()] {
        let limiter = store
            .open()
            .unwrap()
            .limiter("api", Limit::sliding_log(1, HOUR))
            .unwrap();
        assert!(limiter.blocking().check("alice", 1).unwrap().is_allowed());
    }
    let mut keys = redis.keys();
    keys.sort();
    assert_eq!(
        keys,
        [
            "shop:1:sl:3600:api|key=#2bd806c97f0e00af1a1fc3328fa763a9",
            "shop:1:sl:3600:api|key=alice"
        ]
    );
}

#[test]
fn rules_share_their_counters_with_the_service() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES).store(&redis.url()).start();
    let rules = open(&redis.url()).rules(RULES).unwrap();
    let logins = rules
        .limiter("shop", &[("path", "/login")], "user")
        .unwrap()
        .blocking();

    weir.client()
        .hit("shop", descriptor("path", "/login").and("user", "alice"));
    assert_eq!(
        logins.check("alice", 2).unwrap().usage().unwrap().remaining,
        0
    );
    assert!(!logins.check("alice", 1).unwrap().is_allowed());

    let unlimited = logins.check("root", 1000).unwrap();
    assert_eq!((unlimited.is_allowed(), unlimited.usage()), (true, None));
    assert!(
        rules
            .limiter("shop", &[], "watched")
            .unwrap()
            .blocking()
            .check("alice", 2)
            .unwrap()
            .is_allowed()
    );
}

#[test]
fn a_failed_store_is_an_error_unless_the_rule_has_a_policy() {
    let (_redis, store) = failing_store();
    let limiter = store
        .limiter("login", Limit::sliding_log(5, HOUR))
        .unwrap()
        .blocking();
    for error in [
        limiter.check("alice", 1).unwrap_err(),
        limiter.reset("alice").unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Store);
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    }
    let sturdy = store
        .rules(RULES)
        .unwrap()
        .limiter("shop", &[], "sturdy")
        .unwrap()
        .blocking();
    assert_eq!(
        [(); 2].map(|()| sturdy.check("alice", 1).unwrap().is_allowed()),
        [true, false]
    );
}

#[test]
fn a_frozen_store_times_out_and_is_used_again_when_it_thaws() {
    let redis = Redis::start();
    let store = Store::builder(&redis.url())
        .timeout(Duration::from_millis(200))
        .open()
        .unwrap();
    let limiter = store
        .limiter("calls", Limit::sliding_log(5, HOUR))
        .unwrap()
        .blocking();
    eventually("the store answers", || limiter.usage("key").is_ok());
    redis.process.freeze();
    assert_eq!(
        limiter.check("key", 1).unwrap_err().kind(),
        ErrorKind::Store
    );
    redis.process.thaw();
    eventually("the store answers again", || limiter.usage("key").is_ok());
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    #[track_caller]
    fn refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Configuration);
        assert!(
            error.to_string().contains(cause) && !error.to_string().contains("hunter2"),
            "{error}"
        );
    }
    refused(Store::open("localhost:6379"), "starts with memory://");
    refused(
        Store::open("redis://:hunter2@127.0.0.1:port"),
        "port is not a number",
    );
    refused(
        Store::builder("memory://").timeout(Duration::MAX).open(),
        "timeout",
    );
    refused(Store::builder("memory://").max_keys(0).open(), "max_keys");
    assert!(!format!("{:?}", Store::builder("redis://:hunter2@127.0.0.1")).contains("hunter2"));

    let store = open("memory://");
    refused(store.limiter("", Limit::fixed_window(1, HOUR)), "name");
    for window in [
        Duration::ZERO,
        Duration::from_millis(1500),
        100_000 * HOUR,
        Duration::MAX,
    ] {
        refused(
            store.limiter("api", Limit::fixed_window(1, window)),
            "whole number of seconds",
        );
    }
    refused(
        store.limiter("api", Limit::sliding_log(100_001, HOUR)),
        "at most 100000",
    );
    refused(
        store.limiter("api", Limit::token_bucket(1, HOUR, 0)),
        "`burst` must be at least 1",
    );
    refused(store.rules("domain: shop\ndescriptor: []"), "rules:2:1");
    refused(
        store.rules(RULES).unwrap().limiter("shpo", &[], "user"),
        "no domain \"shpo\"",
    );
}

#[test]
fn a_hold_is_settled_at_its_cost_or_dropped_at_its_estimate() {
    let redis = crate::servers::Redis::start();
    let tokens = open(&redis.url())
        .limiter("tokens", Limit::sliding_log(100, HOUR))
        .unwrap()
        .blocking();
    let [settled, dropped, denied] = [(); 3].map(|()| tokens.hold("alice", 40).unwrap());
    assert_eq!(
        [&settled, &dropped, &denied].map(|hold| hold.is_allowed()),
        [true, true, false]
    );
    assert_eq!(denied.settle_blocking(5).unwrap().unwrap().used, 80);
    assert_eq!(settled.settle_blocking(70).unwrap().unwrap().used, 110);
    drop(dropped);
    crate::support::wait::eventually("no estimate is left", || {
        redis.keys().iter().all(|key| !key.contains(":he:"))
    });
    assert_eq!(tokens.usage("alice").unwrap().unwrap().used, 110);
}

#[test]
fn limits_past_32_bits_are_counted_and_reported_whole() {
    const LIMIT: u64 = 50_000_000_000;
    let redis = Redis::start();
    let year = 365 * 24 * HOUR;
    let rules = format!(
        "{{ domain: d, descriptors: [{{ key: k, rate_limit: \
         {{ unit: year, requests_per_unit: {LIMIT} }} }}] }}"
    );
    for store in [open("memory://"), open(&redis.url())] {
        let limiters = [
            store.limiter("bytes", Limit::fixed_window(LIMIT, year)),
            store.rules(&rules).unwrap().limiter("d", &[], "k"),
        ];
        for limiter in limiters {
            let decision = limiter.unwrap().blocking().check("a", 1 << 33).unwrap();
            let usage = decision.usage().unwrap();
            assert_eq!(usage.limit, LIMIT);
            assert_eq!(usage.used, 1 << 33);
            assert_eq!(usage.remaining, LIMIT - (1 << 33));
        }
        for too_large in [
            Limit::fixed_window(u64::MAX, year),
            Limit::token_bucket(1, year, u64::MAX),
            Limit::concurrent(u64::MAX, HOUR),
        ] {
            let error = store.limiter("bytes", too_large).unwrap_err();
            assert!(error.to_string().contains("at most"), "{error}");
        }
    }
}
