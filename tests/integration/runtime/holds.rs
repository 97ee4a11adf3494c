//! Holds, concurrency, lockouts and large budgets, with the two calls of a request at different
//! replicas.

use std::time::Duration;

use serde_json::{Value, json};

use crate::servers::{Cluster, Memcached, Nutcracker, Redis};
use crate::support::grpc::Client;
use crate::support::http::{self, Reply};
use crate::support::wait::{eventually, wait_for_time_in_window};
use crate::support::weir::{Launch, Weir};
use crate::support::wire::{Descriptor, descriptor};

const RULES: &str = "
domain: test
descriptors:
  - { key: slots, rate_limit: { concurrent: 2 } }
  - { key: fixed_window, rate_limit: { unit: year, requests_per_unit: 100, overdraft: charge } }
  - { key: first_hit, rate_limit: { unit: year, requests_per_unit: 100, align: first_hit } }
  - { key: sliding_log, rate_limit: { unit: year, requests_per_unit: 100, algorithm: sliding_log } }
  - { key: sliding_counter, rate_limit: { unit: year, requests_per_unit: 100, algorithm: sliding_counter } }
  - { key: token_bucket, rate_limit: { unit: year, requests_per_unit: 100, algorithm: token_bucket } }
  - { key: brief, rate_limit: { unit: second, requests_per_unit: 100, align: first_hit } }
  - { key: both, rate_limits: [{ concurrent: 1, name: open }, { unit: year, requests_per_unit: 100 }] }
  - { key: login, rate_limit: { unit: year, requests_per_unit: 2, lockout: [1h, 2h] } }
  - { key: quick, rate_limit: { unit: second, requests_per_unit: 2, align: first_hit, lockout: [1s, 1h] } }
  - { key: literal, descriptors: [{ key: weir.hold, rate_limit: { unit: year, requests_per_unit: 7 } }] }
  - key: tokens
    rate_limit: { unit: month, requests_per_unit: 20000000000, align: calendar, timezone: Asia/Shanghai }
  - { key: daily, rate_limit: { unit: day, requests_per_unit: 5, align: calendar, timezone: Asia/Shanghai } }
";

fn serve(store: &str) -> Launch {
    Weir::serve(RULES)
        .store(store)
        .flag("--store-timeout", "20s")
}

fn hold(key: &str, id: impl AsRef<[u8]>, cost: u64) -> Descriptor {
    descriptor(key, "a").and("weir.hold", id).cost(cost)
}

fn settle(key: &str, id: impl AsRef<[u8]>, cost: u64) -> Descriptor {
    descriptor(key, "a").and("weir.settle", id).cost(cost)
}

fn post(url: String, key: &str, mut fields: Value) -> Reply {
    (fields["domain"], fields["entries"]) = (json!("test"), json!([{ "key": key, "value": "a" }]));
    http::send(http::build("POST", &url).json(&fields))
}

fn usage(weir: &Weir, key: &str) -> Value {
    post(
        weir.http_url("/check"),
        key,
        json!({ "cost": 0, "dry_run": true }),
    )
    .json()
}

fn used(weir: &Weir, key: &str) -> u64 {
    usage(weir, key)["requests_in_window"].as_u64().unwrap()
}

fn passes(client: &Client, descriptor: Descriptor) -> bool {
    client.hit("test", descriptor).allowed()
}

fn the_table_holds(one: &Weir, other: &Weir) {
    let [first, second] = [one, other].map(Weir::client);
    let long = [b"\xff\0{".as_slice(); 100_000].concat();
    assert_eq!(
        [&b""[..], &long, b"c"].map(|id| passes(&first, hold("slots", id, 50))),
        [true, true, false]
    );
    let denial = first.hit("test", hold("slots", "c", 1));
    assert_eq!(
        (denial.status().reset_seconds(), denial.status().limit()),
        (1, Some((2, 0)))
    );
    assert_eq!(
        [&b"c"[..], &long, &long].map(|id| second.hit("test", settle("slots", id, 1)).verdict()),
        [(true, 0), (true, 1), (true, 1)]
    );

    for key in [
        "fixed_window",
        "first_hit",
        "sliding_log",
        "sliding_counter",
        "token_bucket",
    ] {
        assert_eq!(
            ["a", "b", "c"].map(|id| passes(&first, hold(key, id, 40))),
            [true, true, false],
            "{key}"
        );
        let after = |(id, cost)| {
            Some(passes(&second, settle(key, id, cost)))
                .filter(|ok| *ok)
                .map(|_| used(other, key))
        };
        let settles = [("c", 0), ("a", 10), ("a", 5), ("b", 90), ("d", 1)];
        assert_eq!(
            settles.map(after),
            [80, 50, 55, 105, 106].map(Some),
            "{key}"
        );
    }

    // A denial by either limit of a list takes nothing from the other.
    assert_eq!(
        [("a", 101), ("b", 30), ("c", 30)].map(|(id, cost)| passes(&first, hold("both", id, cost))),
        [false, true, false]
    );
    assert!(passes(&second, settle("both", "b", 20)));
    let limits = &usage(other, "both")["limits"];
    assert_eq!(
        [0, 1].map(|limit| limits[limit]["requests_in_window"].as_u64()),
        [Some(0), Some(20)]
    );
    assert_eq!(
        (&limits[0]["algorithm"], &limits[0]["window_seconds"]),
        (&json!("concurrent"), &Value::Null)
    );

    // Nor does a call that another descriptor denies.
    assert!(
        !first
            .ask(
                "test",
                [hold("both", "d", 30), descriptor("token_bucket", "a")]
            )
            .allowed()
    );
    assert_eq!(usage(other, "both")["limits"][1]["requests_in_window"], 20);

    assert_eq!(
        [(); 3].map(|()| passes(&first, descriptor("login", "a"))),
        [true, true, false]
    );
    assert!(passes(&second, descriptor("login", "a").refund(2)));
    let locked = second.hit("test", descriptor("login", "a"));
    assert!(
        !locked.allowed() && (3500..=3600).contains(&locked.status().reset_seconds()),
        "{locked:?}"
    );
    assert_eq!(
        (used(other, "login"), &usage(other, "login")["locked_out"]),
        (0, &json!(true))
    );
    for key in ["login", "slots"] {
        assert_eq!(post(other.admin_url("/reset"), key, json!({})).status, 200);
        eventually("the reset shows", || passes(&second, hold(key, "e", 1)));
        assert_eq!(used(other, key), 1);
    }
    assert_eq!(
        one.metric("weir_policy_decisions_total", &[])
            + other.metric("weir_policy_decisions_total", &[]),
        0.0
    );
}

fn on_two_replicas(store: &str, flags: &[&str]) {
    let [one, other] = [(); 2].map(|()| {
        flags
            .iter()
            .fold(serve(store), |launch, flag| launch.arg(flag))
            .start()
    });
    the_table_holds(&one, &other);
}

#[test]
fn in_memory() {
    let weir = serve("memory://").start();
    the_table_holds(&weir, &weir);
}

#[test]
fn on_a_cluster_under_all_or_nothing() {
    let cluster = Cluster::start(3, 0);
    on_two_replicas(&cluster.url(), &["--all-or-nothing"]);
}

#[test]
fn on_redis_with_the_documented_acl_and_no_key_without_an_expiry() {
    let (redis, page) = (Redis::start(), include_str!("../../../docs/redis.md"));
    let line = page
        .lines()
        .find(|line| line.starts_with("ACL SETUSER"))
        .unwrap();
    let more = page
        .split_once("`concurrent` limit also needs `")
        .unwrap()
        .1
        .split_once('`')
        .unwrap()
        .0;
    redis.run(&line.split(' ').chain(more.split(' ')).collect::<Vec<_>>());
    on_two_replicas(
        &format!("redis://weir:PASSWORD@{}", redis.address()),
        &["--prefetch"],
    );
    let keys = redis.keys();
    assert!(
        keys.iter()
            .all(|key| redis.query::<i64>(&["PTTL", key]) != -1),
        "{keys:?}"
    );
    let weir = serve(&redis.url()).start();
    let listed = http::get(&weir.admin_url("/counters")).json();
    let slots = listed["counters"]
        .as_array()
        .unwrap()
        .iter()
        .find(|counter| counter["algorithm"] == "concurrent");
    assert_eq!(
        (slots.map(|slots| &slots["used"]), &listed["skipped"]),
        (Some(&json!(1)), &json!(0)),
        "{listed}"
    );
    // The others are settles that found no hold, whose second word is 0.
    let is_estimate = |key: &&String| {
        key.contains(":he:") && redis.query::<Vec<u8>>(&["GET", key])[8..] != [0; 8]
    };
    assert_eq!(
        keys.iter().filter(is_estimate).count(),
        1,
        "only an open hold has an estimate"
    );
}

#[test]
fn behind_a_proxy() {
    let servers = [Redis::start(), Redis::start()];
    let proxy = Nutcracker::start(&servers, None);
    on_two_replicas(&proxy.url(), &[]);
}

#[test]
fn on_memcached() {
    let memcached = Memcached::start();
    on_two_replicas(&memcached.url(), &[]);
}

#[cfg(feature = "mongodb")]
#[test]
fn on_mongodb() {
    let mongodb = crate::servers::Mongodb::start();
    on_two_replicas(&mongodb.url(), &[]);
}

#[test]
fn money_back_stays_out_of_a_later_window_and_lockouts_grow() {
    let redis = Redis::start();
    let weir = serve(&redis.url()).start();
    let client = weir.client();
    assert!(
        ["less", "more"]
            .iter()
            .all(|id| passes(&client, hold("brief", id, 40)))
    );
    eventually("the window ends", || used(&weir, "brief") == 0);
    assert!(passes(&client, settle("brief", "less", 0)));
    std::thread::sleep(Duration::from_millis(150));
    assert_eq!(
        client.hit("test", settle("brief", "more", 90)).verdict(),
        (true, 50)
    );

    let mut waits = Vec::new();
    eventually("the second lockout starts", || {
        let reply = client.hit("test", descriptor("quick", "a").cost(2));
        waits.extend((!reply.allowed()).then(|| reply.status().reset_seconds()));
        waits.last() > Some(&1)
    });
    assert_eq!(
        (
            waits[0],
            waits[waits.len() - 1],
            weir.metric("weir_lockouts_total", &[])
        ),
        (1, 3600, 2.0)
    );
}

#[test]
fn under_local_holds_are_counted_a_lockout_goes_on_and_no_settle_fails() {
    let mut redis = Redis::start();
    let [local, failing] = ["local", "error"].map(|policy| {
        serve(&redis.url())
            .flag("--on-store-failure", policy)
            .start()
    });
    let client = local.client();
    assert_eq!(
        [(); 3].map(|()| passes(&client, descriptor("login", "a"))),
        [true, true, false]
    );
    assert!(passes(&client, descriptor("login", "a").refund(2)));
    redis.process.kill();

    assert_eq!(usage(&local, "login")["locked_out"], true);
    assert_eq!(
        ["a", "b", "c"].map(|id| passes(&client, hold("slots", id, 1))),
        [true, true, false]
    );
    assert!(passes(&client, settle("slots", "a", 1)) && passes(&client, hold("slots", "c", 1)));
    assert_eq!(
        ["a", "b", "c"].map(|id| passes(&client, hold("sliding_log", id, 40))),
        [true, true, false]
    );
    assert!(
        passes(&client, settle("sliding_log", "a", 10))
            && passes(&client, settle("sliding_log", "b", 45))
    );
    assert_eq!(used(&local, "sliding_log"), 55);
    assert!(
        ["slots", "first_hit"]
            .iter()
            .all(|key| passes(&failing.client(), settle(key, "x", 9)))
    );

    redis.restart();
    eventually("the settle is written back", || {
        usage(&local, "first_hit")["requests_in_window"] == 9
    });
}

#[test]
fn check_takes_a_hold_and_a_settle() {
    let weir = serve("memory://").arg("--ietf-headers").start();
    let check = |fields| post(weir.http_url("/check"), "both", fields);
    let held = check(json!({ "hold": "a", "cost": 60 }));
    assert!(
        held.header("ratelimit-policy")
            .unwrap()
            .starts_with(r#""open";q=1;qu="concurrent-requests", "#)
    );
    let denied = check(json!({ "hold": "b" }));
    assert_eq!(
        (held.status, denied.status, denied.header("retry-after")),
        (200, 429, Some("1"))
    );
    assert_eq!(
        check(json!({ "settle": "a", "cost": 130 })).json()["limits"][1]["requests_in_window"],
        130
    );
    assert_eq!(check(json!({ "hold": "a", "settle": "a" })).status, 400);
    assert_eq!(weir.metric("weir_settles_total", &[("hold", "found")]), 1.0);
    assert_eq!(
        weir.client().hit("test", hold("literal", "x", 3)).verdict(),
        (true, 4),
        "a rule has that key"
    );
}

#[test]
fn a_missing_hold_is_warned_of_once_and_a_hold_may_cost_nothing() {
    let weir = serve("memory://").start();
    let client = weir.client();
    assert_eq!(
        [(); 3].map(|()| passes(&client, descriptor("slots", "a"))),
        [true, true, false]
    );
    weir.wait_for_log("weir.hold");
    assert_eq!(weir.logs().matches("WARN").count(), 1);

    let request = || {
        passes(&client, hold("token_bucket", "id", 0))
            && passes(&client, settle("token_bucket", "id", 120))
    };
    assert_eq!([(); 2].map(|()| request()), [true, false]);
}

#[test]
fn a_budget_may_pass_32_bits_and_a_day_may_end_at_a_local_midnight() {
    wait_for_time_in_window(Duration::from_secs(3600), Duration::from_secs(20));
    let redis = Redis::start();
    let weir = serve(&redis.url()).start();
    let spend = |cost| {
        weir.client()
            .hit("test", descriptor("tokens", "a").cost(cost))
    };
    assert_eq!(
        (spend(1).verdict(), spend(0).status().limit().unwrap().0),
        ((true, u32::MAX), u32::MAX)
    );
    assert_eq!(usage(&weir, "tokens")["remaining"], 19_999_999_999_u64);
    assert_eq!(
        [19_999_999_990, 10].map(|cost| spend(cost).verdict()),
        [(true, 9), (false, 0)]
    );

    let reset = weir
        .client()
        .hit("test", descriptor("daily", "a"))
        .status()
        .reset_seconds();
    let end = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + reset;
    assert!(
        (end % 86_400 - 16 * 3600).abs() < 20,
        "midnight in Shanghai is 16:00 UTC, not {}",
        end % 86_400
    );
}
