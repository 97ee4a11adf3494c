//! A client's view through a real Envoy, with `failure_mode_deny` on so that an error cannot pass
//! for a 200.

use std::sync::Arc;

use crate::servers::{Cluster, free_port};
use crate::support::contention::ALGORITHMS;
use crate::support::envoy::Envoy;
use crate::support::http::Reply;
use crate::support::load::Load;
use crate::support::wait::{eventually, eventually_some};
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

fn hourly(limit: u32) -> String {
    let limit = format!("{{ unit: hour, requests_per_unit: {limit}, align: first_hit }}");
    format!("domain: demo\ndescriptors:\n  - {{ key: api_key, rate_limit: {limit} }}\n")
}

fn on_a_cluster(rules: &str) -> (Cluster, Weir) {
    let cluster = Cluster::start(3, 0);
    let weir = Weir::serve(rules)
        .store(&cluster.url())
        .flag("--on-store-failure", "error")
        .start();
    (cluster, weir)
}

fn as_user(envoy: &Envoy, api_key: &str) -> Reply {
    envoy.get("/", &[("x-api-key", api_key)])
}

#[track_caller]
fn number(reply: &Reply, header: &str) -> u64 {
    reply.header(header).expect(header).parse().unwrap()
}

#[test]
fn clients_get_200_200_429_with_headers_from_a_cluster() {
    let (cluster, weir) = on_a_cluster(&hourly(2));
    let envoy = Envoy::in_front_of(&[&weir.grpc]).start();
    for user in 0..12 {
        for (status, remaining) in [(200, 1), (200, 0), (429, 0)] {
            let reply = as_user(&envoy, &format!("user{user}"));
            assert_eq!(
                (reply.status, number(&reply, "x-ratelimit-remaining")),
                (status, remaining)
            );
            assert_eq!(reply.header("x-ratelimit-limit"), Some("2, 2;w=3600"));
            assert!(
                (3500..=3600).contains(&number(&reply, "x-ratelimit-reset")),
                "{reply:?}"
            );
            assert_eq!(
                reply.header("retry-after"),
                reply.header("x-ratelimit-reset").filter(|_| status == 429)
            );
            assert_eq!(reply.body == "hello\n", status == 200);
        }
    }
    let keys: Vec<_> = cluster.nodes.iter().map(|node| node.keys().len()).collect();
    assert!(
        keys.iter().sum::<usize>() == 12 && !keys.contains(&0),
        "keys on each master: {keys:?}"
    );
}

#[test]
fn every_algorithm_limits_through_envoy() {
    let rule = |name| {
        let limit = format!(
            "{{ unit: year, unit_multiplier: 2, requests_per_unit: 2, algorithm: {name} }}"
        );
        format!("  - {{ key: api_key, value: {name}, rate_limit: {limit} }}\n")
    };
    let (_cluster, weir) = on_a_cluster(&format!(
        "domain: demo\ndescriptors:\n{}",
        ALGORITHMS.map(rule).concat()
    ));
    let envoy = Envoy::in_front_of(&[&weir.grpc]).start();
    for algorithm in ALGORITHMS {
        let replies = [(); 3].map(|()| as_user(&envoy, algorithm));
        assert_eq!(
            replies.each_ref().map(|reply| reply.status),
            [200, 200, 429],
            "{algorithm}"
        );
        assert_eq!(
            replies[2].header("x-ratelimit-limit"),
            Some("2, 2;w=63072000")
        );
        assert!(number(&replies[2], "retry-after") > 1, "{algorithm}");
    }
    let unmatched = as_user(&envoy, "no rule");
    assert_eq!(
        (unmatched.status, unmatched.header("x-ratelimit-limit")),
        (200, None)
    );
}

#[test]
fn an_edited_limit_applies_to_what_is_already_spent() {
    let (_cluster, weir) = on_a_cluster(&hourly(2));
    let envoy = Envoy::in_front_of(&[&weir.grpc]).start();
    assert_eq!(
        [(); 3].map(|()| as_user(&envoy, "alice").status),
        [200, 200, 429]
    );

    std::fs::write(weir.path("rules/rules.yaml"), hourly(5)).unwrap();
    eventually("the new limit holds", || {
        as_user(&envoy, "bob").header("x-ratelimit-limit") == Some("5, 5;w=3600")
    });
    // Two of the five are gone, since the denied request cost nothing.
    assert_eq!(
        [(); 4].map(|()| as_user(&envoy, "alice").status),
        [200, 200, 200, 429]
    );
}

#[test]
fn a_token_budget_is_charged_after_each_response() {
    let (_cluster, weir) = on_a_cluster(&hourly(1000));
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .filter("rate_limits: []")
        .app(
            "response_headers_to_add: \
            [{ header: { key: x-tokens-used, value: '%REQ(x-tokens)%' } }]",
        )
        .route(
            "
typed_per_filter_config:
  envoy.filters.http.ratelimit:
    '@type': type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
    rate_limits:
      - actions: [{ request_headers: { header_name: x-api-key, descriptor_key: api_key } }]
        hits_addend: { number: 0 }
      - actions: [{ request_headers: { header_name: x-api-key, descriptor_key: api_key } }]
        hits_addend: { format: '%RESP(x-tokens-used)%' }
        apply_on_stream_done: true
",
        )
        .start();
    let client = weir.client();
    let mut budget = (true, 1000);
    for (tokens, after) in [("600", (true, 400)), ("700", (false, 0))] {
        let reply = envoy.get("/", &[("x-api-key", "alice"), ("x-tokens", tokens)]);
        assert_eq!(
            (reply.status, number(&reply, "x-ratelimit-remaining")),
            (200, budget.1.into())
        );
        budget = eventually_some("the tokens are charged", || {
            Some(
                client
                    .hit("demo", descriptor("api_key", "alice").cost(0))
                    .verdict(),
            )
            .filter(|now| *now != budget)
        });
        assert_eq!(budget, after);
    }
    assert_eq!(as_user(&envoy, "alice").status, 429);
    assert_eq!(as_user(&envoy, "bob").status, 200);
}

#[test]
fn odd_bytes_and_sizes_in_a_value_are_limited_like_any_other() {
    let (_cluster, weir) = on_a_cluster(&hourly(2));
    let actions = "[{ query_parameters: { query_parameter_name: k, descriptor_key: api_key } }]";
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .filter(&format!("rate_limits: [{{ actions: {actions} }}]"))
        .start();
    for value in [
        "%FF",
        "%FE",
        "%00",
        "a%0D%0Ax-evil:1",
        "",
        &"x".repeat(50_000),
    ] {
        let statuses = [(); 3].map(|()| envoy.get(&format!("/?k={value}"), &[]).status);
        assert_eq!(statuses, [200, 200, 429], "{value:.20}");
    }
}

#[test]
fn envoy_reaches_weir_over_a_unix_socket() {
    let weir = Weir::serve(&hourly(2))
        .flag("--grpc-addr", "unix:weir.sock")
        .start();
    let envoy =
        Envoy::in_front_of(&[&format!("unix:{}", weir.path("weir.sock").display())]).start();
    assert_eq!(
        [(); 3].map(|()| as_user(&envoy, "alice").status),
        [200, 200, 429]
    );
}

#[test]
fn the_error_policy_leaves_the_decision_to_envoy() {
    let absent = format!("redis://127.0.0.1:{}", free_port());
    let weir = Weir::serve(&hourly(2))
        .store(&absent)
        .flag("--on-store-failure", "error")
        .start();
    for (filter, status) in [
        ("failure_mode_deny: true", 500),
        ("failure_mode_deny: false", 200),
    ] {
        let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(filter).start();
        assert_eq!(as_user(&envoy, "alice").status, status);
    }
}

#[test]
fn envoys_connection_outlives_a_stall_in_which_it_gives_up_on_every_call() {
    let weir = Weir::serve(&hourly(2)).start();
    let envoy = Arc::new(
        Envoy::in_front_of(&[&weir.grpc])
            .filter("timeout: 0.02s")
            .start(),
    );
    let load = Load::start(32, {
        let envoy = envoy.clone();
        move |call| as_user(&envoy, &call.to_string()).status
    });
    load.until("weir answers", 1, |&status| status == 200);
    weir.process.freeze();
    load.until("calls time out", 1500, |&status| status == 500);
    weir.process.thaw();
    load.until("weir answers again", 100, |&status| status == 200);
    load.stop();
    assert_eq!(envoy.stat("cluster.ratelimit.upstream_cx_total"), 1);
}

#[test]
fn every_limit_header_of_a_bucket_gives_its_burst_to_the_client_and_the_application() {
    let rules = "domain: demo
descriptors:
- key: api_key
  rate_limit: { unit: minute, requests_per_unit: 2, algorithm: token_bucket, burst: 10 }";
    let weir = Weir::serve(rules)
        .env("WEIR_RESPONSE_HEADERS", "true")
        .env("WEIR_REQUEST_HEADERS", "true")
        .env("WEIR_PER_UNIT_HEADERS", "true")
        .start();
    let echo = "response_headers_to_add:
- header: { key: app-saw, value: '%REQ(ratelimit-remaining)% of %REQ(ratelimit-limit)%' }";
    let envoy = Envoy::in_front_of(&[&weir.grpc]).app(echo).start();
    let reply = as_user(&envoy, "ann");
    let expected = [
        ("x-ratelimit-limit", "10, 10;w=60"),
        ("x-ratelimit-remaining", "9"),
        ("ratelimit-limit", "10"),
        ("ratelimit-limit-minutes", "10"),
        ("app-saw", "9 of 10"),
    ];
    for (name, value) in expected {
        assert_eq!(reply.header(name), Some(value), "{name}");
    }
}
