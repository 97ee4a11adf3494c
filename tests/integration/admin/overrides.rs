//! What an override does within one process.

use super::*;
use crate::servers::Redis;
use crate::support::wire::{MINUTE, YEAR};

#[test]
fn an_override_is_set_listed_applied_and_removed() {
    let weir = Weir::serve(RULES).start();
    let limit =
        json!({"algorithm": "token_bucket", "limit": 1, "burst": 2, "window_seconds": 86_400});
    let set = ok(post(
        &weir,
        "/config",
        &with(client("alice"), limit.clone()),
    ));
    assert_has(&set, with(client("alice"), limit.clone()));
    assert_has(&set, json!({"persistent": false, "expires_at": null}));
    assert!(
        set["note"]
            .as_str()
            .unwrap()
            .contains("lost when it restarts")
    );
    assert_eq!(set.get("warning"), None);

    assert_eq!(
        [(); 3].map(|()| check(&weir, &client("alice")).status),
        [200, 200, 429]
    );
    assert_has(
        &ok(get(&weir, "/stats/alice?endpoint=/search")),
        with(limit, json!({"overridden": true})),
    );
    assert_has(
        &ok(check(&weir, &client("bob"))),
        json!({"limit": 3, "overridden": false}),
    );
    assert_eq!(ok(post(&weir, "/reset", &client("alice")))["remaining"], 2);

    let list = ok(get(&weir, "/config"));
    assert_has(&list, json!({"total": 1, "next": null, "sync_error": null}));
    assert_has(&set, list["overrides"][0].clone());
    assert_eq!(
        ok(get(&weir, "/config?client_id=alice&endpoint=/search"))["overrides"],
        list["overrides"]
    );
    assert_eq!(
        ok(get(&weir, "/config?client_id=bob&endpoint=/search"))["overrides"],
        json!([])
    );

    assert_eq!(
        ok(delete(&weir, "/config?client_id=alice&endpoint=/search")),
        list["overrides"][0]
    );
    assert_eq!(
        delete(&weir, "/config?client_id=alice&endpoint=/search").status,
        404
    );
    assert_has(
        &ok(check(&weir, &client("alice"))),
        json!({"limit": 3, "overridden": false}),
    );
    for message in ["override set", "override removed"] {
        assert!(
            weir.logs()
                .lines()
                .any(|line| line.contains(message) && line.contains("alice")),
            "{message}"
        );
    }
}

#[test]
fn it_keeps_the_rules_algorithm_and_so_what_was_spent() {
    let weir = Weir::serve(RULES).start();
    weir.client().hit("shop", descriptor("user", "a").cost(5));
    assert_eq!(
        ok(post(&weir, "/config", &yearly("a", 8)))["algorithm"],
        "sliding_log"
    );
    assert_eq!(
        weir.client().hit("shop", descriptor("user", "a")).verdict(),
        (true, 2)
    );
    ok(post(&weir, "/config", &yearly("a", 0)));
    assert!(!weir.client().hit("shop", descriptor("user", "a")).allowed());
    assert_eq!(ok(get(&weir, "/config"))["total"], 2);
}

#[test]
fn it_beats_unlimited_no_rule_and_a_requests_own_limit() {
    let weir = Weir::serve(RULES).start();
    for key in ["free", "other", "user"] {
        ok(post(
            &weir,
            "/config",
            &with(yearly("a", 7), shop(key, "a")),
        ));
        let reply = weir
            .client()
            .hit("shop", descriptor(key, "a").overridden(100, MINUTE));
        assert_eq!(reply.status().limit(), Some((7, YEAR)), "{key}");
    }
}

#[test]
fn it_lapses_at_its_expiry() {
    let weir = Weir::serve(RULES).start();
    for (user, seconds) in [("brief", 1), ("long", 3600)] {
        let set = ok(post(
            &weir,
            "/config",
            &with(yearly(user, 9), json!({"expires_in_seconds": seconds})),
        ));
        let time = |field: &str| humantime::parse_rfc3339(set[field].as_str().unwrap()).unwrap();
        assert_eq!(
            time("expires_at")
                .duration_since(time("set_at"))
                .unwrap()
                .as_secs(),
            seconds
        );
    }
    wait_for_limit(&weir, "brief", 5);
    eventually("one override is left", || {
        ok(get(&weir, "/config"))["total"] == 1
    });
    assert_eq!(grpc_limit(&weir, "long"), 9);
}

#[test]
fn a_bad_override_names_its_field_and_changes_nothing() {
    let weir = Weir::serve(RULES).start();
    ok(post(&weir, "/config", &yearly("a", 9)));
    for (change, field) in [
        (json!({"limit": null}), "limit"),
        (json!({"limit": -1}), "limit"),
        (json!({"limit": 1_u64 << 32}), "limit"),
        (
            json!({"limit": 100_001, "algorithm": "sliding_log"}),
            "limit",
        ),
        (json!({"window_seconds": null}), "window_seconds"),
        (json!({"window_seconds": 0}), "window_seconds"),
        (json!({"window_seconds": u64::MAX}), "window_seconds"),
        (json!({"algorithm": "leaky"}), "algorithm"),
        (json!({"burst": 3}), "burst"),
        (json!({"burst": 0, "algorithm": "token_bucket"}), "burst"),
        (json!({"expires_in_seconds": 0}), "expires_in_seconds"),
        (
            json!({"expires_in_seconds": u64::MAX}),
            "expires_in_seconds",
        ),
        (json!({"ttl": 60}), "ttl"),
        (shop("user", &"a".repeat(8192)), "entries"),
    ] {
        assert_names(
            &post(&weir, "/config", &with(yearly("a", 1), change)),
            field,
        );
    }
    for (query, field) in [
        ("", "client_id"),
        ("?id=7", "id"),
        ("?client_id=a", "endpoint"),
        ("?user=a", "user"),
    ] {
        assert_names(&delete(&weir, &format!("/config{query}")), field);
    }
    assert_names(&get(&weir, "/config?page_size=0"), "page_size");
    assert_eq!(grpc_limit(&weir, "a"), 9);
}

#[test]
fn with_hashed_values_neither_the_store_nor_the_log_has_the_value() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .arg("--hash-values")
        .flag("--key-prefix", "team")
        .start();
    let set = ok(post(&weir, "/config", &yearly("hunter2", 9)));
    ok(post(&weir, "/reset", &shop("user", "hunter2")));
    assert_eq!(
        weir.client()
            .hit("shop", descriptor("user", "hunter2"))
            .verdict(),
        (true, 8)
    );

    let keys = redis.keys();
    assert!(
        keys.iter().all(|key| key.starts_with("team:1:")),
        "{keys:?}"
    );
    let page = keys
        .iter()
        .find(|key| key.contains(":ov:") && !key.ends_with("index"))
        .unwrap();
    let stored = redis.query::<Vec<String>>(&["SMEMBERS", page]).concat();
    let digest = set["entries"][0]["value"].as_str().unwrap();
    assert!(
        stored.contains(digest) && keys.iter().any(|key| key.ends_with(digest)),
        "{stored} {keys:?}"
    );
    for text in [
        stored,
        keys.concat(),
        weir.logs(),
        get(&weir, "/config").body,
    ] {
        assert!(!text.contains("hunter2"), "{text}");
    }

    let other_prefix = Weir::serve(RULES).store(&redis.url()).start();
    eventually("it has read the store", || {
        ok(get(&other_prefix, "/config"))["sync_error"].is_null()
    });
    assert_eq!(grpc_limit(&other_prefix, "hunter2"), 5);
    assert_eq!(
        ok(delete(
            &weir,
            &format!("/config?id={}", set["id"].as_str().unwrap())
        ))["values_hashed"],
        true
    );
    assert_eq!(grpc_limit(&weir, "hunter2"), 5);
}

#[test]
fn one_for_a_subject_that_reaches_no_rule_is_set_with_a_warning() {
    let weir = Weir::serve(RULES).start();
    let set = ok(post(
        &weir,
        "/config",
        &with(shop("usr", "a"), json!({"limit": 0, "window_seconds": 60})),
    ));
    assert!(set["warning"].as_str().unwrap().contains("reaches no rule"));
    assert_eq!(check(&weir, &shop("usr", "a")).status, 429);
}
