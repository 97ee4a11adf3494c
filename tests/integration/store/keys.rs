//! The counters that calls leave in a store: their names, their lifetimes and their number.

use std::net::Ipv4Addr;

use crate::servers::Redis;
use crate::support::contention::{ALGORITHMS, rule_per_algorithm};
use crate::support::grpc::Client;
use crate::support::weir::Weir;
use crate::support::wire::{Descriptor, OK, YEAR, descriptor};

const ONCE: &str =
    "domain: test\ndescriptors: [{ key: user, rate_limit: { unit: year, requests_per_unit: 1 } }]";

#[test]
fn every_redis_key_expires() {
    let redis = Redis::start();
    let refusing = rule_per_algorithm(3).replace("algorithm:", "overdraft: refuse, algorithm:");
    let rules = format!(
        "{refusing}---\n{}",
        refusing
            .replace("refuse", "charge")
            .replace("test", "charging")
    );
    let weir = Weir::serve(&rules).store(&redis.url()).start();
    let client = weir.client();
    let histories: [&[i64]; 7] = [
        &[1],
        &[1, 1, 1, 1, 1],
        &[9],
        &[0],
        &[-1],
        &[2, -1],
        &[2, -5],
    ];
    for domain in ["test", "charging"] {
        for (algorithm, history) in ALGORITHMS
            .iter()
            .flat_map(|name| histories.map(|history| (name, history)))
        {
            for &cost in history {
                let key = descriptor(algorithm, format!("{history:?}")).cost(cost.unsigned_abs());
                client.hit(
                    domain,
                    Descriptor {
                        is_negative_hits: cost < 0,
                        ..key
                    },
                );
            }
        }
    }
    let keys = redis.keys();
    assert!(keys.len() >= 2 * 4 * 3, "{keys:?}");
    for key in keys {
        // The longest is a bucket that is three years' worth in debt.
        assert!(
            (1..=3 * 365 * 86_400 + 1).contains(&redis.query::<i64>(&["TTL", &key])),
            "{key}"
        );
    }
}

#[test]
fn distinct_descriptors_never_share_a_counter() {
    let mut descriptors = Vec::new();
    for joint in ["_", ".", ":", "|", "=", "~", "#", " ", "\0", "%7C"] {
        descriptors.push(descriptor("a", format!("b{joint}c{joint}d")));
        descriptors.push(descriptor(format!("a{joint}b{joint}c"), "d"));
        descriptors.push(descriptor("a", format!("b{joint}c")).and("d", ""));
    }
    let long = "x".repeat(5000);
    let values = [
        "",
        "b|c=d",
        "%FF",
        "\u{fffd}",
        "{tag}",
        "B",
        "b",
        &long,
        &format!("{long}1"),
        &format!("{long}2"),
    ];
    descriptors.extend(values.map(|value| descriptor("a", value)));
    descriptors.extend([
        descriptor("a", b"\xff"),
        descriptor("a", b"\xfe"),
        descriptor("a", "b").and("c", "d"),
    ]);
    descriptors.extend(["1", "2"].map(|last| {
        (0..20)
            .fold(Descriptor::default(), |d, _| d.and("a", &long))
            .and("z", last)
    }));
    let descriptors: Vec<_> = descriptors
        .into_iter()
        .map(|descriptor| descriptor.overridden(1, YEAR))
        .collect();

    let rules = format!("{ONCE}\n---\n{}", ONCE.replace("test", "test_a"));
    let redis = Redis::start();
    for store in ["memory://".to_owned(), redis.url()] {
        let weir = Weir::serve(&rules).store(&store).start();
        for domain in ["test", "test_a"] {
            assert_eq!(
                weir.client().ask(domain, descriptors.clone()).verdicts(),
                vec![(OK, 0); descriptors.len()]
            );
        }
        assert!(
            weir.client()
                .ask("test", descriptors.clone())
                .statuses
                .iter()
                .all(|status| status.code != OK)
        );
    }
    let keys = redis.keys();
    assert_eq!(keys.len(), 2 * descriptors.len());
    for key in keys {
        assert!(
            key.len() < 250
                && key
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic() && byte != b'{'),
            "{key}"
        );
    }
}

#[test]
fn keys_are_readable_unless_values_are_hashed() {
    let redis = Redis::start();
    let plain = Weir::serve(ONCE)
        .store(&redis.url())
        .flag("--key-prefix", "plain")
        .start();
    let hashed = Weir::serve(ONCE)
        .store(&redis.url())
        .arg("--hash-values")
        .start();
    let allowed = |weir: &Weir, value| {
        weir.client()
            .hit("test", descriptor("user", value))
            .allowed()
    };

    assert_eq!(
        ["Bearer abc", "Bearer abc", "Bearer abd"].map(|value| allowed(&hashed, value)),
        [true, false, true]
    );
    let keys = redis.keys();
    assert!(
        keys.len() == 2
            && keys
                .iter()
                .all(|key| key.starts_with("weir:") && !key.contains("Bearer")),
        "{keys:?}"
    );

    assert!(allowed(&plain, "alice"));
    assert_eq!(
        redis.query::<Vec<String>>(&["KEYS", "plain*|*"]),
        ["plain:1:fw:31536000:test|user=alice"]
    );
}

fn hit_users(client: &Client, users: std::ops::Range<u32>) -> usize {
    let reply = client.ask(
        "test",
        users.map(|user| descriptor("user", user.to_string())),
    );
    reply
        .statuses
        .iter()
        .filter(|status| status.code == OK)
        .count()
}

#[test]
fn the_memory_store_holds_max_keys_and_then_drops_the_least_recently_used() {
    let weir = Weir::serve(ONCE).flag("--max-keys", "1000").start();
    let client = weir.client();
    let usage =
        || ["weir_memory_keys", "weir_memory_evictions_total"].map(|name| weir.metric(name, &[]));
    assert_eq!(hit_users(&client, 0..1000), 1000);
    assert_eq!(usage(), [1000.0, 0.0]);
    assert_eq!(hit_users(&client, 0..1), 0);
    assert_eq!(hit_users(&client, 1000..1001), 1);
    assert_eq!(usage(), [1000.0, 1.0]);
    assert_eq!(
        hit_users(&client, 2..1001) + hit_users(&client, 0..1),
        0,
        "these are still counted"
    );
    assert_eq!(hit_users(&client, 1..2), 1, "this was dropped");
}

#[test]
fn ever_new_addresses_with_an_override_add_no_series_and_no_keys() {
    let weir = Weir::serve(ONCE).flag("--max-keys", "2000").start();
    let client = weir.client();
    let send_thousand = |thousand: u32| {
        let addresses = (thousand * 1000..)
            .take(1000)
            .map(|bits| Ipv4Addr::from_bits(bits).to_string());
        assert!(
            client
                .ask(
                    "test",
                    addresses.map(|ip| descriptor("remote_address", ip).overridden(5, YEAR))
                )
                .allowed()
        );
    };
    send_thousand(0);
    let lines = weir.get("/metrics").body.lines().count();
    for thousand in 1..50 {
        send_thousand(thousand);
    }
    assert_eq!(weir.get("/metrics").body.lines().count(), lines);
    assert_eq!(
        weir.metric("weir_decisions_total", &[("outcome", "allowed")]),
        50_000.0
    );
    assert_eq!(weir.metric("weir_memory_keys", &[]), 2000.0);
}
