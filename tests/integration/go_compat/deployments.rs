//! The variables of real deployments, with only addresses and paths changed.

use std::os::unix::fs::symlink;
use std::time::Duration;

use super::control_plane::{ControlPlane, Rule, resource, rule};
use super::{GoLaunch, RULES, go_metrics_url, ratelimit, shop_on, standard};
use crate::servers::{Nutcracker, Redis};
use crate::support::certificates::Authority;
use crate::support::grpc::Client;
use crate::support::http;
use crate::support::metrics::Metrics;
use crate::support::wait::{eventually, wait_for_time_in_window};
use crate::support::weir::Weir;
use crate::support::wire::*;

const MINUTE_LONG: Duration = Duration::from_secs(60);

#[test]
fn istio() {
    let rules = "domain: ratelimit\ndescriptors:
  - { key: PATH, value: /productpage, rate_limit: { unit: minute, requests_per_unit: 1 } }
  - { key: PATH, rate_limit: { unit: minute, requests_per_unit: 100 } }";
    let redis = Redis::start();
    let launch = standard()
        .env("LOG_LEVEL", "debug")
        .env("REDIS_URL", redis.address());
    let weir = launch
        .file("data/ratelimit/config/config.yaml", rules)
        .file("data/ratelimit/config/.swp", "[")
        .start();

    wait_for_time_in_window(MINUTE_LONG, MINUTE_LONG / 6);
    let client = weir.client();
    let verdicts = ["/productpage", "/productpage", "/api"]
        .map(|path| client.hit("ratelimit", descriptor("PATH", path)));
    assert_eq!(
        verdicts.map(|reply| reply.verdict()),
        [(true, 0), (false, 0), (true, 99)]
    );
    assert_eq!(redis.keys().len(), 2);
    assert!(
        !weir.logs().contains("WARN"),
        "every variable has its effect"
    );
}

#[test]
fn contour_whose_redis_starts_later() {
    let rules = "domain: contour\ndescriptors:
  - { key: generic_key, value: foo, rate_limit: { unit: minute, requests_per_unit: 1 } }
  - { key: remote_address, rate_limit: { unit: minute, requests_per_unit: 3 } }";
    let mut redis = Redis::start();
    redis.process.kill();
    let launch = standard()
        .env("LOG_LEVEL", "debug")
        .env("REDIS_URL", format!("localhost:{}", redis.port));
    let weir = launch
        .file("data/ratelimit/config/ratelimit-config.yaml", rules)
        .start();
    let client = weir.client();
    let probe = || {
        client.call(&request(
            "contour",
            [descriptor("remote_address", "10.0.0.9").cost(0)],
        ))
    };
    assert!(probe().unwrap().allowed());
    assert_eq!(weir.get("/healthcheck").status, 503);

    redis.restart();
    weir.wait_until_ready();
    assert_eq!(weir.get("/healthcheck").body, "OK");
    wait_for_time_in_window(MINUTE_LONG, MINUTE_LONG / 6);
    let ask = || {
        client.ask(
            "contour",
            [
                descriptor("generic_key", "foo"),
                descriptor("remote_address", "10.0.0.1"),
            ],
        )
    };
    assert_eq!(
        [ask().verdicts(), ask().verdicts()],
        [[(OK, 0), (OK, 2)], [(OVER_LIMIT, 0), (OK, 1)]]
    );
    eventually("both counts are in Redis", || redis.keys().len() == 2);
}

/// In the shape of Envoy Gateway's: a glob for rules of one level, and a regex for deeper ones.
fn gateway_mapping() -> String {
    let mut text = "mappings:\n".to_owned();
    for stat in ["total_hits", "over_limit"] {
        let rest = format!(
            "name: ratelimit_service_rate_limit_{stat}, timer_type: histogram, \
             labels: {{ domain: $1, key1: $2"
        );
        let deep =
            format!(r"ratelimit\.service\.rate_limit\.([^\.]*)\.([^\.]*)\.([^\.]*)(\..*)?\.{stat}");
        text += &format!("- {{ match: 'ratelimit.service.rate_limit.*.*.{stat}', {rest} }} }}\n");
        text += &format!("- {{ match: '{deep}', match_type: regex, {rest}, key2: $3 }} }}\n");
    }
    text + "- { match: 'ratelimit_server.*.response_time', \
            name: ratelimit_service_response_time_seconds, scale: 0.001 }"
}

#[test]
fn envoy_gateway() {
    let redis = Redis::start();
    let authority = Authority::new("envoy-gateway");
    let server = ControlPlane::start_tls(&authority, "127.0.0.1");
    let identity = authority.issue(&["localhost"]);
    let weir = standard()
        .variables(
            "CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_NODE_ID=envoy-ratelimit
             FORCE_START_WITHOUT_INITIAL_CONFIG=true
             GRPC_SERVER_USE_TLS=true GRPC_SERVER_TLS_CERT=certs/tls.crt
             GRPC_SERVER_TLS_KEY=certs/tls.key
             GRPC_SERVER_TLS_CA_CERT=certs/ca.crt CONFIG_GRPC_XDS_SERVER_USE_TLS=true
             CONFIG_GRPC_XDS_CLIENT_TLS_CERT=certs/tls.crt
             CONFIG_GRPC_XDS_CLIENT_TLS_KEY=certs/tls.key
             CONFIG_GRPC_XDS_SERVER_TLS_CACERT=certs/ca.crt
             USE_PROMETHEUS=true PROMETHEUS_ADDR=127.0.0.1:0
             PROMETHEUS_MAPPER_YAML=statsd-exporter/conf.yaml",
        )
        .env("CONFIG_GRPC_XDS_SERVER_URL", server.address())
        .env("REDIS_URL", redis.address())
        .file("certs/tls.crt", &identity.certificate)
        .file("certs/tls.key", &identity.key)
        .file("certs/ca.crt", authority.pem())
        .file("statsd-exporter/conf.yaml", gateway_mapping())
        .start();
    assert_eq!(
        weir.get("/healthcheck").status,
        200,
        "the probes pass before any policy exists"
    );

    let mut stream = server.accept().unwrap();
    assert_eq!(stream.request().node.unwrap().id, "envoy-ratelimit");
    let below = vec![rule("rule-0-match-0", 2, YEAR)];
    let route = Rule {
        key: "route".into(),
        value: "route".into(),
        below,
        ..Rule::default()
    };
    assert_eq!(
        stream
            .push("1", vec![resource("default/eg/http", vec![route])])
            .version,
        "1"
    );

    let client = Client::connect_tls(&weir.grpc, authority.client_config(Some(&identity))).unwrap();
    let hit = |user| {
        client
            .hit(
                "default/eg/http",
                descriptor("route", "route").and("rule-0-match-0", user),
            )
            .allowed()
    };
    assert_eq!(
        ["ann", "ann", "ann", "ann", "bob"].map(hit),
        [true, true, false, false, true]
    );

    let page = Metrics::scrape(&go_metrics_url(&weir, "/metrics"));
    let labels = [
        ("domain", "default/eg/http"),
        ("key1", "route_route"),
        ("key2", "rule-0-match-0"),
    ];
    assert_eq!(
        page.sum("ratelimit_service_rate_limit_total_hits", &labels),
        5.0
    );
    assert_eq!(
        page.sum("ratelimit_service_rate_limit_over_limit", &labels),
        2.0
    );
    assert_eq!(
        page.sum(
            "ratelimit_service_response_time_seconds_bucket",
            &[("le", "10")]
        ),
        5.0
    );
    assert_eq!(page.sum("ratelimit_service_config_load_success", &[]), 1.0);
}

#[test]
fn a_watched_root_that_is_swapped_and_twemproxy_on_the_way_to_redis() {
    let servers = [Redis::start()];
    let proxy = Nutcracker::start(&servers, None);
    let releases = tempfile::tempdir().unwrap();
    let current = releases.path().join("current");
    let next = releases.path().join("next");
    for (release, link, rules) in [
        ("1", &current, RULES.into()),
        ("2", &next, RULES.replace(": 2 ", ": 7 ")),
    ] {
        let folder = releases.path().join(release).join("ratelimit");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("config.yaml"), rules).unwrap();
        std::fs::write(folder.join("other.yaml"), "not rules").unwrap();
        symlink(release, link).unwrap();
    }
    let weir = ratelimit()
        .variables("RUNTIME_SUBDIRECTORY=ratelimit USE_STATSD=false LOG_LEVEL=INFO")
        .env("RUNTIME_ROOT", &current)
        .env("REDIS_URL", proxy.url().trim_start_matches("redis+unix://"))
        .arg("--stray")
        .start();
    assert_eq!(
        weir.client()
            .hit("shop", descriptor("user", "ann"))
            .verdict(),
        (true, 1)
    );
    std::fs::rename(next, current).unwrap();
    eventually("the new rules load", || {
        http::get(&weir.admin_url("/rlconfig"))
            .body
            .contains("requests_per_unit=7")
    });
    assert_eq!(
        weir.client()
            .hit("shop", descriptor("user", "ann"))
            .verdict(),
        (true, 5)
    );
}

#[test]
fn weir_compat_is_the_same_and_weirs_own_variables_win() {
    let weir = Weir::command(&["compat", "-stray", "argument"])
        .variables(
            "WEIR_HTTP_ADDR=127.0.0.1:0 WEIR_ADMIN_ADDR=127.0.0.1:0 GRPC_UDS=grpc.sock
             USE_STATSD=false LOG_LEVEL=info
             WEIR_STORE=memory:// WEIR_RULES=rules.yaml SHADOW_MODE=true WEIR_SHADOW_MODE=false
             REDIS_POOL_SIZE=4",
        )
        .file("rules.yaml", RULES)
        .start();
    let client = Client::connect(&format!("unix:{}", weir.path("grpc.sock").display()));
    assert!(
        !client
            .hit("shop", descriptor("user", "ann").cost(3))
            .allowed()
    );
    assert_eq!(
        weir.logs().matches("REDIS_POOL_SIZE has no effect").count(),
        1
    );
}

#[test]
fn health_needs_rules_and_redis_only_when_asked_to() {
    let mut redis = Redis::start();
    let empty = || standard().env("REDIS_URL", redis.address());
    assert_eq!(empty().start().get("/healthcheck").status, 200);
    let weir = empty()
        .variables("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED=true")
        .start();
    assert_eq!(weir.get("/healthcheck").status, 503);
    weir.write("data/ratelimit/config/shop.yaml", RULES);
    eventually("rules make it healthy", || {
        weir.client().serving("ratelimit").unwrap()
    });

    let strict = shop_on(&redis)
        .variables("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION=true")
        .start();
    eventually("Redis makes it healthy", || {
        strict.get("/healthcheck").status == 200
    });
    redis.process.kill();
    eventually("losing Redis makes it unhealthy", || {
        !strict.client().serving("ratelimit").unwrap()
    });
    assert_eq!(
        [
            strict.get("/healthcheck").status,
            weir.get("/healthcheck").status
        ],
        [503, 200]
    );
}

#[test]
fn a_client_needs_a_certificate_with_the_san() {
    let redis = Redis::start();
    let authority = Authority::new("mesh");
    let own = authority.issue(&["localhost"]);
    let launch = shop_on(&redis)
        .file("cert", own.certificate)
        .file("key", own.key)
        .file("ca", authority.pem());
    let tls = "GRPC_SERVER_USE_TLS=1 GRPC_SERVER_TLS_CERT=cert GRPC_SERVER_TLS_KEY=key
               GRPC_CLIENT_TLS_SAN=envoy";
    let weir = launch
        .variables(tls)
        .env("GRPC_CLIENT_TLS_CACERT", "ca")
        .start();
    let served = [Some("envoy"), Some("other"), None].map(|name| {
        let config = authority.client_config(name.map(|name| authority.issue(&[name])).as_ref());
        Client::connect_tls(&weir.grpc, config)
            .and_then(|client| client.serving(""))
            .is_ok()
    });
    assert_eq!(served, [true, false, false]);
    assert!(
        shop_on(&redis)
            .variables(tls)
            .refused()
            .contains("without GRPC_CLIENT_TLS_CACERT")
    );
}
