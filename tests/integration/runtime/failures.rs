//! What callers get while the store fails, and what impatient callers cannot do to the others.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tonic::Code;

use crate::servers::{Memcached, Process, Redis};
use crate::support::grpc::{Client, SHOULD_RATE_LIMIT, framed};
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::{Descriptor, YEAR, descriptor, request};

const RULES: &str = "
domain: test
descriptors:
  - { key: user, rate_limit: { unit: year, requests_per_unit: 2 } }
  - { key: local, rate_limit: { unit: year, requests_per_unit: 2, on_store_failure: local } }
  - { key: allow, rate_limit: { unit: year, requests_per_unit: 2, on_store_failure: allow } }
  - { key: deny, rate_limit: { unit: year, requests_per_unit: 2, on_store_failure: deny } }
  - { key: error, rate_limit: { unit: year, requests_per_unit: 2, on_store_failure: error } }
  - { key: roomy, rate_limit: { unit: year, requests_per_unit: 100000, on_store_failure: deny } }
  - { key: free, rate_limit: { unlimited: true } }
";

type Outcome = Result<bool, Code>;

/// What three calls against a limit of two get under each policy.
const POLICIES: [(&str, [Outcome; 3]); 4] = [
    ("local", [Ok(true), Ok(true), Ok(false)]),
    ("allow", [Ok(true); 3]),
    ("deny", [Ok(false); 3]),
    ("error", [Err(Code::Unavailable); 3]),
];

fn outcome(client: &Client, descriptor: Descriptor) -> Outcome {
    client
        .call(&request("test", [descriptor]))
        .map(|reply| reply.allowed())
        .map_err(|status| status.code())
}

/// It has a whole limit to itself in an outage, whoever else uses the Redis.
fn alone(redis: &Redis) -> Launch {
    Weir::serve(RULES)
        .store(&redis.url())
        .flag("--replicas", "1")
}

fn three_calls(client: &Client, descriptor: Descriptor) -> [Outcome; 3] {
    [(); 3].map(|()| outcome(client, descriptor.clone()))
}

#[test]
fn the_flag_chooses_the_failure_policy_and_local_is_the_default() {
    let mut redis = Redis::start();
    let serve = || alone(&redis);
    let mut weirs = Vec::from(
        POLICIES.map(|(name, expected)| (serve().flag("--on-store-failure", name), expected)),
    );
    weirs.push((serve(), POLICIES[0].1));
    weirs.push((serve().env("WEIR_ON_STORE_FAILURE", "deny"), POLICIES[2].1));
    let weirs: Vec<_> = weirs
        .into_iter()
        .map(|(launch, expected)| (launch.start(), expected))
        .collect();
    redis.process.kill();
    for (weir, expected) in weirs {
        assert_eq!(
            three_calls(&weir.client(), descriptor("user", "a")),
            expected
        );
        // A store that answered would give what `local` gives.
        assert_eq!(
            weir.metric("weir_policy_decisions_total", &[("rule", "user")]),
            3.0
        );
        assert_eq!(
            outcome(&weir.client(), descriptor("free", "a")),
            Ok(true),
            "it needs no store"
        );
    }
}

#[test]
fn a_rules_own_policy_beats_the_flag_and_outlasts_an_override() {
    let mut redis = Redis::start();
    let weirs = ["allow", "error"].map(|flag| alone(&redis).flag("--on-store-failure", flag));
    let weirs = weirs.map(|launch| launch.start());
    for (weir, (policy, _)) in weirs
        .iter()
        .flat_map(|weir| POLICIES.map(|policy| (weir, policy)))
    {
        let entries = [json!({"key": policy, "value": "c"})];
        let body =
            json!({"domain": "test", "entries": entries, "limit": 1, "window_seconds": 86_400_000});
        assert_eq!(
            http::send(http::build("POST", &weir.admin_url("/config")).json(&body)).status,
            200
        );
    }
    redis.process.kill();
    for weir in weirs {
        for (policy, expected) in POLICIES {
            assert_eq!(
                three_calls(&weir.client(), descriptor(policy, "a")),
                expected,
                "{policy}"
            );
            assert_eq!(
                weir.metric("weir_policy_decisions_total", &[("rule", policy)]),
                3.0,
                "{policy}"
            );
            // A limit of one, from the request and from an override, shows that the rule's two no
            // longer apply.
            let expected = [expected[0], expected[2], expected[2]];
            assert_eq!(
                three_calls(&weir.client(), descriptor(policy, "b").overridden(1, YEAR)),
                expected,
                "{policy}"
            );
            assert_eq!(
                three_calls(&weir.client(), descriptor(policy, "c")),
                expected,
                "{policy}"
            );
        }
        assert_eq!(
            weir.metric("weir_calls_total", &[("code", "unavailable")]),
            9.0
        );
    }
}

#[test]
fn a_frozen_redis_is_answered_for_by_the_callers_deadline() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--store-timeout", "10m")
        .start();
    let deadline = Duration::from_millis(20);
    let client = weir.client().with_timeout(deadline);
    redis.process.freeze();
    for (policy, expected) in POLICIES {
        let sent = Instant::now();
        assert_eq!(
            three_calls(&client, descriptor(policy, "a")),
            expected,
            "{policy}"
        );
        assert!(
            policy == "local" || sent.elapsed() > 3 * deadline / 2,
            "each call gives Redis most of its time"
        );
    }
    // A busy machine may delay any one reply. A weir that waited out the whole deadline would delay
    // them all.
    eventually("a reply beats its deadline", || {
        let sent = Instant::now();
        outcome(&client, descriptor("allow", "a")) == Ok(true) && sent.elapsed() < deadline
    });
    assert_eq!(
        weir.metric("weir_store_node_up", &[]),
        1.0,
        "it was not the breaker that answered"
    );
}

#[test]
fn the_deadline_runs_from_the_headers() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--store-timeout", "10m")
        .start();
    redis.process.freeze();
    let mut call = weir
        .client()
        .with_timeout(Duration::from_secs(2))
        .open(SHOULD_RATE_LIMIT)
        .unwrap();
    // Of two seconds, weir keeps half a second in hand and waits for the rest.
    let timeout = Duration::from_millis(1500);
    std::thread::sleep(timeout);
    let sent = Instant::now();
    call.write(framed(&request("test", [descriptor("allow", "a")])), true);
    assert!(call.answer().unwrap().allowed());
    assert!(
        sent.elapsed() < timeout,
        "the wait began again with the body"
    );
}

#[test]
fn the_store_timeout_answers_a_caller_without_a_deadline() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--store-timeout", "600ms")
        .start();
    let client = weir.client();
    assert_eq!(outcome(&client, descriptor("roomy", "a")), Ok(true));
    redis.process.freeze();
    let sent = Instant::now();
    assert_eq!(outcome(&client, descriptor("roomy", "a")), Ok(false));
    assert!(
        sent.elapsed() >= Duration::from_millis(600),
        "the flag sets the wait, not its default"
    );
    eventually("the breaker opens", || {
        assert_eq!(outcome(&client, descriptor("roomy", "a")), Ok(false));
        weir.metric("weir_store_node_up", &[]) == 0.0
    });
    assert!(weir.metric("weir_store_errors_total", &[]) > 0.0);
    redis.process.thaw();
    eventually("Redis answers again", || {
        outcome(&client, descriptor("roomy", "a")) == Ok(true)
    });
    assert_eq!(weir.metric("weir_store_node_up", &[]), 1.0);
}

#[test]
fn short_deadlines_and_reset_streams_neither_trip_the_breaker_nor_strand_others() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--store-timeout", "10m")
        .flag("--workers", "1")
        .start();
    let client = weir.client();
    let hasty = weir.client().with_timeout(Duration::from_millis(5));
    let call = request("test", [descriptor("roomy", "shared")]);
    redis.process.freeze();

    // The first caller starts the store call that everyone else queues behind, and is among those
    // who leave.
    let mut patient = Vec::new();
    for _ in 0..40 {
        let leaving = client.send(&call).unwrap();
        assert_eq!(
            outcome(&client, descriptor("free", "a")),
            Ok(true),
            "weir has read the call before it"
        );
        patient.push(client.send(&call).unwrap());
        leaving.reset();
        assert!(
            !hasty.call(&call).unwrap().allowed(),
            "the failure policy answers"
        );
    }
    assert_eq!(weir.metric("weir_store_node_up", &[]), 1.0);

    redis.process.thaw();
    assert!(
        patient
            .into_iter()
            .all(|call| call.answer().unwrap().allowed()),
        "Redis answers"
    );
    assert_eq!(weir.metric("weir_store_errors_total", &[]), 0.0);
    assert_eq!(
        weir.metric("weir_policy_decisions_total", &[]),
        40.0,
        "only the hasty calls went without Redis"
    );
    let (_, left) = client
        .hit("test", descriptor("roomy", "shared").cost(0))
        .verdict();
    assert!((40..=120).contains(&(100_000 - left)), "{left} left");
}

/// The store answers in time, but weir is paused for longer than any of its calls may wait.
fn a_pause_admits_no_spent_key(url: &str, store: &Process) {
    let launch = Weir::serve(RULES).store(url).flag("--workers", "1");
    let weir = launch.flag("--store-timeout", "2s").start();
    let client = weir.client();
    let user = || descriptor("allow", "alice");
    assert!(client.hit("test", user().cost(2)).allowed());

    store.freeze();
    // The first is sent to the store, and the second waits behind it.
    let calls = [(); 2].map(|()| {
        let call = client.send(&request("test", [user()])).unwrap();
        assert!(client.hit("test", descriptor("free", "a")).allowed());
        call
    });
    weir.process.freeze();
    // Its threads do not all stop at once.
    thread::sleep(Duration::from_millis(200));
    store.thaw();
    thread::sleep(Duration::from_millis(4500));
    weir.process.thaw();

    assert_eq!(
        calls.map(|call| call.answer().unwrap().allowed()),
        [false; 2]
    );
    assert_eq!(weir.metric("weir_policy_decisions_total", &[]), 0.0);
    assert_eq!(weir.metric("weir_store_errors_total", &[]), 0.0);
    assert_eq!(weir.get("/health").status, 200);
}

#[test]
fn a_paused_worker_does_not_take_redis_for_slow() {
    let redis = Redis::start();
    a_pause_admits_no_spent_key(&redis.url(), &redis.process);
}

#[test]
fn a_paused_worker_does_not_take_memcached_for_slow() {
    let memcached = Memcached::start();
    a_pause_admits_no_spent_key(&memcached.url(), &memcached.process);
}
