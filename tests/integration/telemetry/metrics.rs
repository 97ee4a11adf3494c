//! `/metrics`.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use crate::servers::{Redis, program};
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: test
descriptors:
  - key: path
    value: /login
    descriptors:
      - { key: user, rate_limit: { unit: year, requests_per_unit: 10 } }
  - { key: trial, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
  - { key: detailed, detailed_metric: true, rate_limit: { unit: year, requests_per_unit: 10 } }
  - key: tenant
    value_to_metric: true
    descriptors:
      - { key: user, rate_limit: { unit: year, requests_per_unit: 10 } }
  - key: region
    descriptors:
      - { key: user, detailed_metric: true, rate_limit: { unit: year, requests_per_unit: 10 } }
";

fn rules_with_decisions(weir: &Weir) -> BTreeSet<String> {
    let metrics = weir.metrics();
    let series = metrics.series("weir_decisions_total", &[]);
    series
        .iter()
        .filter(|series| series.value > 0.0)
        .map(|series| series.labels["rule"].clone())
        .collect()
}

#[test]
fn decisions_calls_and_latencies_are_counted() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--workers", "2")
        .start();
    let clients = [weir.client(), weir.client()];
    for client in clients.iter().cycle().take(13) {
        client.hit("test", descriptor("path", "/login").and("user", "alice"));
    }
    clients[0].ask(
        "test",
        [
            descriptor("trial", "a"),
            descriptor("trial", "a"),
            descriptor("no rule", "a"),
        ],
    );

    let metrics = weir.metrics();
    let decisions = |rule, outcome| {
        metrics.sum(
            "weir_decisions_total",
            &[("domain", "test"), ("rule", rule), ("outcome", outcome)],
        )
    };
    let outcomes = ["allowed", "denied", "shadow"];
    assert_eq!(
        outcomes.map(|outcome| decisions("path_/login.user", outcome)),
        [10.0, 3.0, 0.0]
    );
    assert_eq!(
        outcomes.map(|outcome| decisions("trial", outcome)),
        [1.0, 0.0, 1.0]
    );
    assert_eq!(
        metrics.sum("weir_near_limit_total", &[("rule", "path_/login.user")]),
        2.0,
        "the 9th and 10th"
    );
    assert_eq!(
        metrics.sum("weir_unmatched_total", &[("domain", "test")]),
        1.0
    );
    assert_eq!(
        ["ok", "over_limit"].map(|code| metrics.sum("weir_calls_total", &[("code", code)])),
        [11.0, 3.0]
    );
    assert_eq!(
        metrics.sum("weir_call_duration_seconds_bucket", &[("le", "+Inf")]),
        14.0
    );
    assert!(metrics.sum("weir_call_duration_seconds_sum", &[]) > 0.0);
    assert!((12.0..=15.0).contains(&metrics.sum("weir_store_call_duration_seconds_count", &[])));
    assert_eq!(
        metrics.sum("weir_store_node_up", &[("node", &redis.address())]),
        1.0
    );
    assert_eq!(
        metrics.sum("weir_policy_decisions_total", &[])
            + metrics.sum("weir_store_errors_total", &[]),
        0.0
    );
}

#[test]
fn a_flood_is_answered_from_the_cache_of_denials() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES).store(&redis.url()).start();
    let client = weir.client();
    let allowed = (0..300)
        .filter(|_| client.hit("test", descriptor("detailed", "a")).allowed())
        .count();
    assert_eq!(allowed, 10);
    let cached = weir.metric("weir_deny_cache_hits_total", &[]);
    assert!(cached > 200.0, "{cached}");
    assert_eq!(
        weir.metric("weir_decisions_total", &[("outcome", "denied")]),
        290.0
    );
}

#[test]
fn reloads_are_counted_and_keep_the_counts_of_decisions() {
    let weir = Weir::serve(RULES).start();
    weir.client().hit("test", descriptor("trial", "a"));
    let reloads = |result| weir.metric("weir_rule_reloads_total", &[("result", result)]);
    let loaded = reloads("ok");
    let rules = weir.metric("weir_rules", &[]);

    weir.write("rules/rules.yaml", "domain: [");
    eventually("the error is counted", || reloads("error") > 0.0);
    assert_eq!(
        (reloads("ok"), weir.metric("weir_rules", &[])),
        (loaded, rules)
    );

    weir.write(
        "rules/rules.yaml",
        format!("{RULES}  - {{ key: new, rate_limit: {{ unlimited: true }} }}\n"),
    );
    eventually("the reload is counted", || {
        reloads("ok") > loaded && weir.metric("weir_rules", &[]) == rules + 1.0
    });
    weir.client().hit("test", descriptor("trial", "b"));
    assert_eq!(
        weir.metric("weir_decisions_total", &[("rule", "trial")]),
        2.0
    );
}

#[test]
fn values_reach_labels_only_where_a_rule_asks() {
    let weir = Weir::serve(RULES).start();
    let by_user = |key, value| descriptor(key, value).and("user", "alice");
    let descriptors = [
        by_user("path", "/login"),
        by_user("tenant", "acme"),
        by_user("region", "eu"),
    ];
    weir.client().ask(
        "test",
        descriptors.into_iter().chain([descriptor("detailed", "x")]),
    );
    let expected = [
        "path_/login.user",
        "tenant_acme.user",
        "region_eu.user_alice",
        "detailed_x",
    ];
    assert_eq!(
        rules_with_decisions(&weir),
        expected.map(String::from).into()
    );
}

#[test]
fn series_past_10000_fold_into_the_rules_own() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    for thousand in 0..10 {
        client.ask(
            "test",
            (0..1000).map(|value| descriptor("detailed", format!("{thousand}-{value}"))),
        );
    }
    assert_eq!(weir.metric("weir_series_folded_total", &[]), 0.0);

    client.ask(
        "test",
        ["one more", "0-0"].map(|value| descriptor("detailed", value)),
    );
    let metrics = weir.metrics();
    let decisions = |rule| metrics.sum("weir_decisions_total", &[("rule", rule)]);
    assert_eq!(
        ["detailed", "detailed_one more", "detailed_0-0"].map(decisions),
        [1.0, 0.0, 2.0]
    );
    assert_eq!(metrics.sum("weir_series_folded_total", &[]), 1.0);

    // The name of an unknown domain is a request's text too.
    for domain in ["unknown 1", "unknown 2"] {
        client.hit(domain, descriptor("user", "a"));
    }
    let metrics = weir.metrics();
    let unmatched = metrics.series("weir_unmatched_total", &[]);
    assert!(
        unmatched
            .iter()
            .all(|series| !series.labels["domain"].starts_with("unknown ")),
        "{unmatched:?}"
    );
    assert_eq!(metrics.sum("weir_unmatched_total", &[]), 2.0);
}

#[test]
fn promtool_accepts_the_metrics_after_hostile_values() {
    let hostile_rule =
        r#"  - { key: "a\"b\\", value: "c\nd", rate_limit: { unit: year, requests_per_unit: 1 } }"#;
    let weir = Weir::serve(&format!("{RULES}{hostile_rule}")).start();
    let long = "é".repeat(30_000);
    let values: [&[u8]; 11] = [
        b"\"",
        b"\\",
        b"\\n",
        b"\n",
        b"a\"} 1\nweir_injected{a=\"",
        b"\r\0\t",
        b"\xff",
        b"\xfe",
        b"",
        long.as_bytes(),
        &long.as_bytes()[1..],
    ];
    let descriptors = values.map(|value| descriptor("detailed", value));
    weir.client().ask(
        "test",
        descriptors
            .into_iter()
            .chain([descriptor("a\"b\\", "c\nd")]),
    );

    let text = weir.get("/metrics").body;
    weir.write("metrics.txt", &text);
    let mut promtool = Command::new(program("promtool"));
    let output = promtool
        .args(["check", "metrics"])
        .stdin(File::open(weir.path("metrics.txt")).unwrap())
        .output();
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");

    // promtool lets these pass, but a Prometheus server drops or refuses them.
    let series: Vec<_> = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.rsplit_once(' '))
        .collect();
    let names: BTreeSet<_> = series.iter().map(|sample| sample.unwrap().0).collect();
    assert_eq!(names.len(), series.len(), "a series is repeated");
    assert!(
        names
            .iter()
            .all(|name| name.len() < 2000 && !name.starts_with("weir_injected"))
    );
    assert_eq!(
        weir.metric("weir_decisions_total", &[("outcome", "allowed")]),
        12.0
    );
}
