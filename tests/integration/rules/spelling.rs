//! One client is one count, in calls, overrides, resets and usage alike.

use serde_json::{Value, json};

use crate::support::http;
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

#[test]
fn a_port_earns_no_new_count_and_leaves_no_range() {
    let weir = Weir::serve(RULES).start();
    assert_eq!(allows(&weir, "address", ["198.51.100.7:5001", "198.51.100.7:5002"]), [true, false]);
    assert_eq!(allows(&weir, "address", ["2001:db8::1", "[2001:db8::1]:443", "2001:db8::/64"]), [true, false, false]);
    assert_eq!(allows(&weir, "address", ["203.0.113.9:1", "203.0.113.0/24", "203.0.112.0/23"]), [false, false, true]);
    let own_limit = |value| weir.client().hit("shop", descriptor("address", value).overridden(1, YEAR)).allowed();
    assert_eq!(["192.0.2.1:1", "192.0.2.1:2"].map(own_limit), [true, false]);
}

#[test]
fn a_query_or_a_capital_earns_no_new_count() {
    let weir = Weir::serve(RULES).start();
    assert_eq!(allows(&weir, "path", ["/login", "/login?x=1"]), [true, false]);
    assert_eq!(allows(&weir, "user", ["Ann@Example.com", "ann@example.com"]), [true, false]);

    let usage = admin(&weir, "GET", "/usage?domain=shop&key=user&value=%20ANN@example.com", json!({}));
    assert_eq!(usage["requests_in_window"], 2);
    assert_eq!(admin(&weir, "POST", "/reset", subject("user", "aNN@example.COM"))["cleared"], true);
    assert_eq!(allows(&weir, "user", ["ann@example.com"; 2]), [true, false]);
}
