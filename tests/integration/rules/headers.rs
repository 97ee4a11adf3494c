//! What a client is told: every limit, the IETF's headers, and `on_deny`.

use serde_json::{Value, json};

use crate::servers::Redis;
use crate::support::envoy::Envoy;
use crate::support::http::{self, Reply};
use crate::support::weir::Weir;

const RULES: &str = r#"
domain: default
on_deny: { body: "file {name}" }
descriptors:
  - key: client_id
    descriptors:
      - key: endpoint
        rate_limits:
          - { unit: year, requests_per_unit: 50, align: first_hit, name: année }
          - { unit: hour, requests_per_unit: 2, align: first_hit }
  - { key: short, rate_limit: { unit: hour, requests_per_unit: 1, align: first_hit } }
  - key: long
    on_deny: { body: "long {limit}", headers: { x-why: "{name}" } }
    rate_limit: { unit: day, requests_per_unit: 1, align: first_hit, name: "a\r\nset-cookie: x" }
  - key: bucket
    rate_limit: { unit: hour, requests_per_unit: 1, algorithm: token_bucket, burst: 9 }
"#;

const FILTER: &str = "
domain: default
rate_limits:
  - actions: [{ request_headers: { header_name: long, descriptor_key: long } }]
  - actions: [{ request_headers: { header_name: short, descriptor_key: short } }]
  - actions: [{ request_headers: { header_name: bucket, descriptor_key: bucket } }]
";

fn post(url: &str, body: Value) -> Reply {
    http::send(http::build("POST", url).json(&body))
}

fn ann() -> Value {
    json!({"client_id": "ann", "endpoint": "/a"})
}

/// The name, limit, use and rest of each limit.
fn limits(reply: &Reply) -> Value {
    let fields = |each: &Value| {
        ["name", "limit", "requests_in_window", "remaining"].map(|field| each[field].clone())
    };
    json!(
        reply.json()["limits"]
            .as_array()
            .unwrap()
            .iter()
            .map(fields)
            .collect::<Vec<_>>()
    )
}

#[test]
fn http_replies_list_every_limit_in_the_rules_order() {
    let redis = Redis::start();
    for store in ["memory://".into(), redis.url()] {
        let weir = Weir::serve(RULES).store(&store).start();
        let [first, _, denied] = [(); 3].map(|()| post(&weir.http_url("/check"), ann()));
        assert_eq!(
            limits(&first),
            json!([["année", 50, 1, 49], [null, 2, 1, 1]])
        );
        assert_eq!(
            (first.json()["limit"].as_u64(), first.header("ratelimit")),
            (Some(2), None)
        );
        let spent = json!([["année", 50, 2, 48], [null, 2, 2, 0]]);
        assert_eq!((denied.status, limits(&denied)), (429, spent.clone()));
        for path in ["/stats/ann?endpoint=/a", "/usage?client_id=ann&endpoint=/a"] {
            assert_eq!(limits(&http::get(&weir.admin_url(path))), spent);
        }
        assert_eq!(
            limits(&post(&weir.admin_url("/reset"), ann())),
            json!([["année", 50, 0, 50], [null, 2, 0, 2]])
        );
        assert_eq!(
            limits(&http::get(
                &weir.admin_url("/usage?domain=default&key=none&value=a")
            )),
            json!([])
        );
    }
}

#[test]
fn ietf_headers_have_an_item_for_each_limit() {
    let weir = Weir::serve(RULES).env("WEIR_IETF_HEADERS", "true").start();
    let reply = post(&weir.http_url("/check"), ann());
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""ann%C3%A9e";q=50;w=31536000, "2-per-3600s";q=2;w=3600"#)
    );
    assert_eq!(
        reply.header("ratelimit"),
        Some(r#""ann%C3%A9e";r=49;t=31536000, "2-per-3600s";r=1;t=3600"#)
    );

    let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(FILTER).start();
    let reply = envoy.get("/", &[("short", "secret"), ("bucket", "secret")]);
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""1-per-3600s";q=1;w=3600, "1-per-3600s-2";q=1;w=3600"#)
    );
    // The bucket has 8 left, which is more than its quota.
    assert_eq!(
        reply.header("ratelimit"),
        Some(r#""1-per-3600s";r=0;t=3600, "1-per-3600s-2";r=1;t=3600"#)
    );
    assert_eq!(envoy.get("/", &[]).header("ratelimit"), None);
}

#[test]
fn the_rule_with_the_longest_wait_shapes_the_429() {
    let weir = Weir::serve(RULES).start();
    let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(FILTER).start();
    let both = [("short", "a"), ("long", "a")];
    let [admitted, denied] = [(); 2].map(|()| envoy.get("/", &both));
    assert_eq!(
        (
            admitted.status,
            admitted.header("x-why"),
            admitted.header("ratelimit")
        ),
        (200, None, None)
    );
    assert_eq!((denied.status, &*denied.body), (429, "long 1"));
    assert_eq!(
        [denied.header("x-why"), denied.header("set-cookie")],
        [Some("a%0D%0Aset-cookie: x"), None]
    );
    assert_eq!(
        envoy.get("/", &[("short", "a"), ("long", "b")]).body,
        "file 1-per-3600s"
    );

    let blocked = json!({
        "domain": "default",
        "entries": [{"key": "long", "value": "c"}],
        "limit": 0,
        "window_seconds": 9,
    });
    assert_eq!(post(&weir.admin_url("/config"), blocked).status, 200);
    assert_eq!(envoy.get("/", &[("long", "c")]).body, "long 0");
}

#[test]
fn shadow_mode_sends_nothing_of_on_deny() {
    let weir = Weir::serve(RULES).arg("--shadow-mode").start();
    let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(FILTER).start();
    let [_, over] = [(); 2].map(|()| envoy.get("/", &[("long", "a")]));
    assert_eq!(
        (over.status, &*over.body, over.header("x-why")),
        (200, "hello\n", None)
    );
}
