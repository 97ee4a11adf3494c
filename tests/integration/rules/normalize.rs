//! One client is one count, in calls, overrides, resets and usage alike.

use serde_json::{Value, json};

use crate::servers::Redis;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::{YEAR, descriptor};

const RULES: &str = include_str!("../../fixtures/rules/spelling.yaml");

fn allows<const N: usize>(weir: &Weir, key: &str, values: [&str; N]) -> [bool; N] {
    values.map(|value| weir.client().hit("shop", descriptor(key, value)).allowed())
}

#[track_caller]
fn admin(weir: &Weir, method: &str, path: &str, body: Value) -> Value {
    let reply = http::send(http::build(method, &weir.admin_url(path)).json(&body));
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()
}

fn subject(key: &str, value: &str) -> Value {
    json!({"domain": "shop", "entries": [{"key": key, "value": value}]})
}

fn block(weir: &Weir, key: &str, value: &str) -> Value {
    let mut body = subject(key, value);
    body["limit"] = json!(0);
    body["window_seconds"] = json!(60);
    admin(weir, "POST", "/config", body)
}

#[test]
fn a_port_earns_no_new_count_and_leaves_no_range() {
    let weir = Weir::serve(RULES).start();
    assert_eq!(
        allows(&weir, "address", ["198.51.100.7:5001", "198.51.100.7:5002"]),
        [true, false]
    );
    assert_eq!(
        allows(
            &weir,
            "address",
            ["2001:db8::1", "[2001:db8::1]:443", "2001:db8::/64"]
        ),
        [true, false, false]
    );
    assert_eq!(
        allows(
            &weir,
            "address",
            ["203.0.113.9:1", "203.0.113.0/24", "203.0.112.0/23"]
        ),
        [false, false, true]
    );
    let own_limit = |value| {
        weir.client()
            .hit("shop", descriptor("address", value).overridden(1, YEAR))
            .allowed()
    };
    assert_eq!(["192.0.2.1:1", "192.0.2.1:2"].map(own_limit), [true, false]);
}

#[test]
fn a_query_or_a_capital_earns_no_new_count() {
    let weir = Weir::serve(RULES).start();
    assert_eq!(
        allows(&weir, "path", ["/login", "/login?x=1"]),
        [true, false]
    );
    assert_eq!(
        allows(&weir, "user", ["Ann@Example.com", "ann@example.com"]),
        [true, false]
    );

    let usage = admin(
        &weir,
        "GET",
        "/usage?domain=shop&key=user&value=%20ANN@example.com",
        json!({}),
    );
    assert_eq!(usage["requests_in_window"], 1);
    assert_eq!(
        admin(&weir, "POST", "/reset", subject("user", "aNN@example.COM"))["cleared"],
        true
    );
    assert_eq!(allows(&weir, "user", ["ann@example.com"; 2]), [true, false]);
}

#[test]
fn an_override_covers_every_spelling_and_any_removes_it() {
    let weir = Weir::serve(RULES).start();
    let reply = block(&weir, "address", "2001:DB8:2:0::1");
    assert!(
        reply["warning"]
            .as_str()
            .is_some_and(|warning| warning.contains("2001:db8:2::/64")),
        "{reply}"
    );
    block(&weir, "user", "Ann");
    assert_eq!(
        allows(
            &weir,
            "address",
            ["2001:db8:2::1", "[2001:db8:2::1]:80", "2001:db8:2::2"]
        ),
        [false, false, true]
    );
    assert_eq!(allows(&weir, "user", ["ann", "ANN "]), [false; 2]);
    admin(
        &weir,
        "DELETE",
        "/config?domain=shop&key=user&value=aNN",
        json!({}),
    );
    assert_eq!(allows(&weir, "user", ["Ann"]), [true]);
}

/// Rules that read no value store an override under its text as typed, as weir 0.1 did under any
/// rules.
#[test]
fn an_override_stored_as_it_was_typed_keeps_applying() {
    for hashed in ["false", "true"] {
        let redis = Redis::start();
        let start = |rules| {
            Weir::serve(rules)
                .store(&redis.url())
                .env("WEIR_HASH_VALUES", hashed)
                .start()
        };
        let earlier = start("{domain: shop, descriptors: []}");
        block(&earlier, "user", "Ann");
        block(&earlier, "address", "2001:DB8:2:0::1");
        let weir = start(RULES);
        eventually("the overrides are read", || {
            weir.logs().contains("overrides read")
        });
        assert_eq!(allows(&weir, "user", ["Ann"]), [false]);
        assert_eq!(allows(&weir, "address", ["2001:DB8:2:0::1"]), [false]);
        if hashed == "false" {
            assert_eq!(allows(&weir, "user", ["ann"]), [false]);
            assert_eq!(allows(&weir, "address", ["2001:db8:2::1"]), [false]);
        }
        admin(
            &weir,
            "DELETE",
            "/config?domain=shop&key=user&value=Ann",
            json!({}),
        );
        assert_eq!(allows(&weir, "user", ["Ann"]), [true]);
    }
}

#[test]
fn an_override_follows_a_reload_that_adds_normalize() {
    let weir = Weir::serve(
        &RULES
            .replace("[trim, lowercase]", "[]")
            .replace("unit: 1,", "unit: 9999,"),
    )
    .start();
    block(&weir, "user", "Ann");
    assert_eq!(allows(&weir, "user", ["Ann", "ANN"]), [false, true]);
    crate::rule_source::reload(&weir, "ok", || {
        weir.write("rules/rules.yaml", RULES.replace("unit: 1,", "unit: 9999,"))
    });
    assert_eq!(allows(&weir, "user", ["Ann"]), [false]);
    eventually("every spelling is blocked", || {
        allows(&weir, "user", ["ANN"]) == [false]
    });
    admin(
        &weir,
        "DELETE",
        "/config?domain=shop&key=user&value=aNN",
        json!({}),
    );
    assert_eq!(allows(&weir, "user", ["Ann"]), [true]);
}
