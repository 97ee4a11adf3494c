//! Calls to `POST /check` and the admin routes, and the rules that their tests share.

use serde_json::{Value, json};

use crate::support::http::{self, Reply};
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

/// Every window here starts at its first hit, or is a year long, so that none ends during a test.
pub(crate) const RULES: &str = "
domain: default
descriptors:
  - key: client_id
    descriptors:
      - { key: endpoint, rate_limit: { unit: hour, requests_per_unit: 3, align: first_hit } }
---
domain: shop
descriptors:
  - { key: user, rate_limit: { unit: year, requests_per_unit: 5, algorithm: sliding_log } }
  - { key: bucket, rate_limit: { unit: year, requests_per_unit: 1, algorithm: token_bucket, \
    burst: 4 } }
  - { key: shadow, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 0 } }
  - { key: strict, rate_limit: { unit: year, requests_per_unit: 5, on_store_failure: error } }
  - { key: free, rate_limit: { unlimited: true } }
";
pub(crate) const YEAR_SECONDS: u64 = 365 * 86_400;

pub(crate) fn shop(key: &str, value: &str) -> Value {
    json!({"domain": "shop", "entries": [{"key": key, "value": value}]})
}

pub(crate) fn client(id: &str) -> Value {
    json!({"client_id": id, "endpoint": "/search"})
}

pub(crate) fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

pub(crate) fn check(weir: &Weir, body: &Value) -> Reply {
    http::send(http::build("POST", &weir.http_url("/check")).json(body))
}

pub(crate) fn post(weir: &Weir, path: &str, body: &Value) -> Reply {
    http::send(http::build("POST", &weir.admin_url(path)).json(body))
}

pub(crate) fn get(weir: &Weir, path: &str) -> Reply {
    http::get(&weir.admin_url(path))
}

pub(crate) fn delete(weir: &Weir, path: &str) -> Reply {
    http::send(http::build("DELETE", &weir.admin_url(path)))
}

pub(crate) fn yearly(user: &str, limit: u32) -> Value {
    with(
        shop("user", user),
        json!({"limit": limit, "window_seconds": YEAR_SECONDS}),
    )
}

/// The body of a 200.
#[track_caller]
pub(crate) fn ok(reply: Reply) -> Value {
    assert_eq!(reply.status, 200, "{}", reply.body);
    reply.json()
}

#[track_caller]
pub(crate) fn assert_has(body: &Value, expected: Value) {
    assert_eq!(*body, with(body.clone(), expected));
}

#[track_caller]
pub(crate) fn assert_names(reply: &Reply, field: &str) {
    assert_eq!(
        (reply.status, reply.json()["field"].as_str()),
        (400, Some(field)),
        "{}",
        reply.body
    );
    assert!(
        reply.json()["error"].as_str().unwrap().contains(field),
        "{}",
        reply.body
    );
}

/// The limit that gRPC reports for a user. It spends nothing.
pub(crate) fn grpc_limit(weir: &Weir, user: &str) -> u32 {
    weir.client()
        .hit("shop", descriptor("user", user).cost(0))
        .status()
        .limit()
        .unwrap()
        .0
}

#[track_caller]
pub(crate) fn wait_for_limit(weir: &Weir, user: &str, limit: u32) {
    eventually(&format!("{user} has the limit {limit}"), || {
        grpc_limit(weir, user) == limit
    });
}
