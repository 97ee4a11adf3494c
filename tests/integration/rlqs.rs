//! Envoy's quota service: through real Envoys, and report by report.

mod proxies;
mod reports;

use serde_json::{Value, json};

use crate::support::http;
use crate::support::weir::Weir;

fn used(weir: &Weir, query: &str) -> u64 {
    http::get(&weir.admin_url(&format!("/usage?domain=demo&{query}"))).json()["requests_in_window"]
        .as_u64()
        .unwrap()
}

/// Posts to an admin route about the subject `api_key=value`.
fn post(weir: &Weir, path: &str, value: &str, mut body: Value) {
    (body["domain"], body["entries"]) =
        (json!("demo"), json!([{"key": "api_key", "value": value}]));
    let reply = http::send(http::build("POST", &weir.admin_url(path)).json(&body));
    assert_eq!(reply.status, 200, "{reply:?}");
}
