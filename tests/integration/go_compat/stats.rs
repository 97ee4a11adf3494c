//! The Go service's stat names, in statsd, in Prometheus and on `/stats`.

use std::io::Read;
use std::net::{TcpListener, UdpSocket};

use nix::sys::signal::Signal;

use super::{GoLaunch, RULES, go_metrics_url, shop, shop_on};
use crate::servers::Redis;
use crate::support::http;
use crate::support::metrics::Metrics;
use crate::support::wait::{TEST_TIMEOUT, eventually};
use crate::support::weir::{Launch, Weir};
use crate::support::wire::*;

/// Five calls: one that passes the near-limit mark, one that crosses the limit, and three more.
fn traffic(weir: &Weir) {
    let client = weir.client();
    let login = descriptor("path", "/login").and("address", "10.0.0.1:8|c");
    assert!(client.hit("shop", login.clone().cost(9)).allowed());
    assert!(!client.hit("shop", login.cost(3)).allowed());
    client.hit("shop", descriptor("user", "ann"));
    client.hit("nowhere", descriptor("user", "ann"));
    client.call(&request("shop", [])).unwrap_err();
}

const COUNTS: [(&str, u32); 10] = [
    ("ratelimit.service.call.should_rate_limit.service_error", 1),
    ("ratelimit.service.config_load_success", 1),
    ("ratelimit.service.rate_limit.nowhere.domain_not_found", 1),
    (
        "ratelimit.service.rate_limit.shop.path_/login.address_10_0_0_1_8_c.near_limit",
        2,
    ),
    (
        "ratelimit.service.rate_limit.shop.path_/login.address_10_0_0_1_8_c.over_limit",
        2,
    ),
    (
        "ratelimit.service.rate_limit.shop.path_/login.address_10_0_0_1_8_c.total_hits",
        12,
    ),
    (
        "ratelimit.service.rate_limit.shop.path_/login.address_10_0_0_1_8_c.within_limit",
        9,
    ),
    ("ratelimit.service.rate_limit.shop.user.total_hits", 1),
    ("ratelimit.service.rate_limit.shop.user.within_limit", 1),
    ("ratelimit_server.ShouldRateLimit.total_requests", 5),
];

fn with_statsd(port: u16, variables: &str) -> Launch {
    let launch = shop()
        .variables("WEIR_STORE=memory:// STATSD_HOST=127.0.0.1")
        .variables(variables);
    launch.env("STATSD_PORT", port.to_string())
}

fn stop(mut weir: Weir) {
    weir.signal(Signal::SIGINT);
    assert!(weir.wait().success());
}

#[test]
fn statsd_gets_the_last_counts_before_the_end() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let variables = "USE_STATSD=true STATS_FLUSH_INTERVAL=1h EXTRA_TAGS=zone:eu.1,app:edge";
    let weir = with_statsd(server.local_addr().unwrap().port(), variables).start();
    traffic(&weir);
    let page = http::get(&weir.admin_url("/stats")).body;
    assert!(
        COUNTS
            .iter()
            .all(|(name, count)| page.contains(&format!("{name}: {count}\n"))),
        "{page}"
    );
    stop(weir);

    let mut text = String::new();
    server.set_nonblocking(true).unwrap();
    server
        .accept()
        .unwrap()
        .0
        .read_to_string(&mut text)
        .unwrap();
    let (counters, timers): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.ends_with("|c"));
    assert_eq!(
        counters,
        COUNTS.map(|(name, count)| format!("{name}.__app=edge.__zone=eu_1:{count}|c"))
    );
    let timer = "ratelimit_server.ShouldRateLimit.response_time.__app=edge.__zone=eu_1:";
    assert!(
        timers.len() == 5
            && timers
                .iter()
                .all(|line| line.starts_with(timer) && line.ends_with("|ms")),
        "{text}"
    );
}

#[test]
fn statsd_gets_each_count_once_even_if_it_starts_late() {
    let port = crate::servers::free_port();
    let weir = Weir::serve(RULES)
        .flag("--statsd-addr", format!("127.0.0.1:{port}"))
        .flag("--statsd-interval", "20ms")
        .start();
    weir.client().hit("shop", descriptor("user", "ann").cost(2));
    weir.wait_for_log("cannot send to statsd");

    let server = TcpListener::bind(("127.0.0.1", port)).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut text = String::new();
    let mut wait_for = |line: &str| {
        eventually(line, || {
            while let Ok((mut stream, _)) = server.accept() {
                stream.read_to_string(&mut text).unwrap();
            }
            text.contains(line)
        });
    };
    wait_for("shop.user.total_hits:2|c");
    weir.client().hit("shop", descriptor("user", "bob"));
    wait_for("shop.user.total_hits:1|c");
    assert_eq!(text.matches("shop.user.total_hits").count(), 2, "{text}");
    assert_eq!(weir.logs().matches("cannot send to statsd").count(), 1);
}

#[test]
fn dogstatsd_gets_tags_and_mogrified_names() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let variables = r"USE_DOG_STATSD=true STATS_FLUSH_INTERVAL=1h EXTRA_TAGS=app:edge
        USE_DOG_STATSD_MOGRIFIERS=hits
        DOG_STATSD_MOGRIFIER_HITS_PATTERN=^ratelimit\.service\.rate_limit\.(\w+)\.(.*)\.total_hits$
        DOG_STATSD_MOGRIFIER_HITS_NAME=$1_hits DOG_STATSD_MOGRIFIER_HITS_TAGS=rule:$2";
    let weir = with_statsd(server.local_addr().unwrap().port(), variables).start();
    weir.client().hit(
        "shop",
        descriptor("path", "/login").and("address", "a,admin"),
    );
    stop(weir);

    let mut packet = [0; 1500];
    let length = server.recv(&mut packet).unwrap();
    let text = str::from_utf8(&packet[..length]).unwrap();
    assert!(
        text.contains("\nshop_hits:1|c|#app:edge,rule:path_/login.address_a_admin\n"),
        "{text}"
    );
    assert!(
        text.starts_with("ratelimit.service.config_load_success:1|c|#app:edge\n"),
        "{text}"
    );
}

#[test]
fn prometheus_has_the_default_names_even_if_the_mapping_file_is_missing() {
    let mut redis = Redis::start();
    let variables = "USE_PROMETHEUS=true PROMETHEUS_ADDR=127.0.0.1:0 PROMETHEUS_MAPPER_YAML=gone";
    let weir = shop_on(&redis)
        .variables(variables)
        .variables("PROMETHEUS_PATH=/p NEAR_LIMIT_RATIO=0.5 WEIR_ON_STORE_FAILURE=error")
        .start();
    traffic(&weir);
    redis.process.kill();
    weir.client()
        .call(&request("shop", [descriptor("user", "bob")]))
        .unwrap_err();

    let page = Metrics::scrape(&go_metrics_url(&weir, "/p"));
    let login = [
        ("domain", "shop"),
        ("key1", "path_/login"),
        ("key2", "address_10_0_0_1_8_c"),
    ];
    let method = ("grpc_method", "ShouldRateLimit");
    let expected: [(&str, &[_], f64); 11] = [
        ("rate_limit_total_hits", &login, 12.0),
        ("rate_limit_within_limit", &login, 9.0),
        ("rate_limit_near_limit", &login, 5.0),
        ("rate_limit_over_limit", &login, 2.0),
        (
            "rate_limit_within_limit",
            &[("domain", "shop"), ("key1", "user")],
            1.0,
        ),
        ("rate_limit_nowhere_domain_not_found", &[], 1.0),
        (
            "should_rate_limit_error",
            &[("err_type", "service_error")],
            1.0,
        ),
        (
            "should_rate_limit_error",
            &[("err_type", "redis_error")],
            1.0,
        ),
        ("total_requests", &[method], 6.0),
        ("response_time_seconds_bucket", &[method, ("le", "10")], 6.0),
        ("config_load_success", &[], 1.0),
    ];
    for (name, labels, value) in expected {
        let series = page.series(&format!("ratelimit_service_{name}"), labels);
        assert!(
            series.len() == 1 && series[0].value == value && series[0].labels.len() == labels.len(),
            "{name}: {series:?}"
        );
    }
    assert_eq!(http::get(&go_metrics_url(&weir, "/metrics")).status, 404);
    assert!(
        weir.logs()
            .contains("PROMETHEUS_MAPPER_YAML: cannot use gone")
    );
}

#[test]
fn a_mapping_file_renames_merges_and_drops() {
    let mapping = r#"
defaults: { ttl: 0, histogram_options: { buckets: [30000] } }
mappings:
  - { match: ".", match_type: regex, action: drop, name: dropped }
  - { match: "ratelimit.service.rate_limit.*.*.total_hits", name: wrong_type,
      match_metric_type: gauge }
  - { match: "ratelimit.service.rate_limit.*.*.total_hits", name: "${1}_hits", labels: { tier: 1 } }
  - { match: "ratelimit_server.*.response_time", name: took_ms, observer_type: histogram }
"#;
    let launch = |mapping| {
        let launch = Weir::serve(RULES).flag("--go-metrics-addr", "127.0.0.1:0");
        launch
            .flag("--go-metrics-mapping", "map.yaml")
            .file("map.yaml", mapping)
    };
    let weir = launch(mapping).start();
    weir.client().ask(
        "shop",
        [
            descriptor("user", "ann"),
            descriptor("burst", "ann").cost(4),
        ],
    );
    let page = http::get(&go_metrics_url(&weir, "/metrics")).body;
    let samples = Vec::from_iter(
        page.lines()
            .filter(|line| !line.starts_with('#') && !line.starts_with("took_ms_sum")),
    );
    let buckets = [
        r#"took_ms_bucket{le="30000"} 1"#,
        r#"took_ms_bucket{le="+Inf"} 1"#,
    ];
    assert_eq!(
        samples,
        [
            r#"shop_hits{tier="1"} 5"#,
            buckets[0],
            buckets[1],
            "took_ms_count 1"
        ]
    );

    assert!(
        launch("mappings: [{ match: a.b }]")
            .refused()
            .contains(r#"map.yaml: the mapping of "a.b": it has no `name`"#)
    );
}

#[test]
fn dots_in_keys_and_values_may_be_kept_out_of_the_names() {
    let rules = "domain: a.b
descriptors:
- key: x.host
  value: api.example
  rate_limit: { unit: year, requests_per_unit: 9 }
  descriptors:
  - { key: path, detailed_metric: true, rate_limit: { unit: year, requests_per_unit: 9 } }";
    let cases = [
        (
            "false",
            ["x.host_api.example", "x.host_api.example.path_/a.png"],
        ),
        (
            "true",
            ["x_host_api_example", "x_host_api_example.path_/a_png"],
        ),
    ];
    for (setting, names) in cases {
        let weir = super::standard()
            .file("data/ratelimit/config/a.yaml", rules)
            .env("WEIR_STORE", "memory://")
            .env("SANITIZE_DESCRIPTOR_METRIC_DOTS", setting)
            .start();
        let host = descriptor("x.host", "api.example");
        weir.client()
            .ask("a.b", [host.clone(), host.and("path", "/a.png")]);
        let page = http::get(&weir.admin_url("/stats")).body;
        for name in names {
            let line = format!("ratelimit.service.rate_limit.a.b.{name}.total_hits: 1\n");
            assert!(page.contains(&line), "{line}{page}");
        }
    }
}

#[test]
fn limits_hold_in_an_outage_and_its_calls_count_as_redis_errors() {
    let mut redis = Redis::start();
    let weir = shop_on(&redis).start();
    let client = weir.client();
    let hit = || client.hit("shop", descriptor("user", "ann")).allowed();
    assert!(hit());
    redis.process.kill();
    assert_eq!([hit(), hit()], [true, false]);
    let page = http::get(&weir.admin_url("/stats")).body;
    for line in ["redis_error: 2\n", "service_error: 0\n"] {
        assert!(page.contains(line), "{line}{page}");
    }
}
