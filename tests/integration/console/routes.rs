//! The routes that the console reads, without a browser.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::support::http::{self, Reply};
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - key: user
    detailed_metric: true
    rate_limit: { unit: day, requests_per_unit: 2, algorithm: sliding_log }
";

fn overview(weir: &Weir, query: &str) -> Value {
    http::get(&weir.admin_url(&format!("/console/overview?{query}"))).json()
}

fn replay(weir: &Weir, script: &Value) -> Reply {
    http::send(http::build("POST", &weir.admin_url("/console/playground")).json(script))
}

#[test]
fn pages_come_with_a_strict_policy() {
    let weir = Weir::serve(RULES).start();
    for path in ["/", "/docs", "/console/console.js"] {
        let reply = http::get(&weir.admin_url(path));
        let policy = reply.header("content-security-policy").unwrap();
        assert!(
            policy.starts_with("default-src 'none'; script-src 'self';"),
            "{policy}"
        );
        assert!(
            policy.contains("frame-ancestors 'none'") && !policy.contains("unsafe"),
            "{policy}"
        );
    }
}

#[test]
fn a_rule_counts_the_series_of_its_values() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    for user in ["alice", "alice", "alice", "bob"] {
        client.hit("shop", descriptor("user", user));
    }
    client.hit("shop", descriptor("other", "x"));
    client.hit("elsewhere", descriptor("user", "x"));
    let overview = overview(&weir, "");
    let counts = json!({"allowed": 3, "denied": 1, "shadow": 0});
    assert_eq!(
        (&overview["rules"][0]["counts"], &overview["counts"]),
        (&counts, &counts)
    );
    assert_eq!(overview["unmatched"], 2);
}

#[test]
fn the_most_rules_are_paged_filtered_and_ranked_on_the_server() {
    let mut rules = String::from("domain: big\ndescriptors:\n");
    for index in 0..100_000 {
        writeln!(
            rules,
            "- {{key: k, value: V{index}, rate_limit: {{unit: day, requests_per_unit: 0}}}}"
        )
        .unwrap();
    }
    let weir = Weir::serve(&rules).start();
    weir.client().hit("big", descriptor("k", "V77777"));
    let page = |query| {
        let overview = overview(&weir, query);
        let rules = overview["rules"].as_array().unwrap();
        json!([
            overview["matching"],
            overview["page"],
            rules.len(),
            rules[0]["path"][0]["value"]
        ])
    };
    assert_eq!(page(""), json!([100_000, 0, 100, "V0"]));
    assert_eq!(page("page=5000"), json!([100_000, 999, 100, "V99900"]));
    assert_eq!(page("filter=BIG+k%3Dv9999"), json!([11, 0, 11, "V9999"]));
    assert_eq!(
        page("order=most_denied"),
        json!([100_000, 0, 100, "V77777"])
    );
    assert_eq!(page("order=busiest"), json!([100_000, 0, 100, "V77777"]));
}

#[test]
fn the_playground_keeps_nothing_and_counts_nothing() {
    let weir = Weir::serve(RULES).start();
    let events = json!([{"at_ms": 0, "count": 50}]);
    let script = json!({"limit": 5, "window_seconds": 60, "events": events, "now_ms": 30_000});
    let first = replay(&weir, &script).json();
    let lanes = first["lanes"].as_array().unwrap().iter();
    let lanes: Value = lanes
        .map(|lane| json!([lane["admitted"], lane["remaining"], lane["retry_ms"]]))
        .collect();
    assert_eq!(
        lanes,
        json!([
            [[5], 0, 30_000],
            [[5], 0, 30_000],
            [[5], 0, 30_001],
            [[5], 2, 0]
        ])
    );
    assert_eq!(replay(&weir, &script).json(), first);
    assert_eq!(
        (
            weir.metric("weir_memory_keys", &[]),
            weir.metric("weir_calls_total", &[])
        ),
        (0.0, 0.0)
    );
}

#[test]
fn the_playground_refuses_a_script_past_its_bounds() {
    let weir = Weir::serve(RULES).start();
    let event = |at_ms: u64, count: u32| json!({"at_ms": at_ms, "count": count});
    for (field, value) in [
        ("limit", json!(0)),
        ("limit", json!(1001)),
        ("window_seconds", json!(0)),
        ("window_seconds", json!(u64::MAX)),
        ("now_ms", json!(u64::MAX)),
        ("events", json!([event(0, u32::MAX)])),
        ("events", json!(vec![event(0, 1); 1001])),
        ("events", json!([event(2, 1), event(1, 1)])),
        ("events", json!([event(11, 1)])),
    ] {
        let mut script = json!({"limit": 5, "window_seconds": 60, "events": [], "now_ms": 10});
        script[field] = value;
        let reply = replay(&weir, &script);
        assert!(
            reply.status == 400 && reply.body.contains(field),
            "{field}: {reply:?}"
        );
    }
}
