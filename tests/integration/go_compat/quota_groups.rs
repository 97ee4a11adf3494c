//! Quota groups, with descriptors in the shape that Envoy AI Gateway gives them.

use serde_json::{Value, json};

use super::{GoLaunch, standard};
use crate::servers::Redis;
use crate::support::envoy::Envoy;
use crate::support::http;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::*;

/// Each backend has a quota for each tenant, and a default one that all tenants share.
const RULES: &str = "domain: ai
descriptors:
- key: backend_name
  value: main
  descriptors:
  - key: model_name_override
    descriptors:
    - key: tenant
      quota_mode: true
      rate_limit: { unit: year, requests_per_unit: 2 }
    - key: default
      quota_mode: true
      metadata: { route: main }
      rate_limit: { unit: year, requests_per_unit: 100 }
- key: backend_name
  value: spare
  descriptors:
  - key: model_name_override
    descriptors:
    - key: tenant
      quota_mode: true
      rate_limit: { unit: year, requests_per_unit: 4 }
    - key: default
      quota_mode: true
      metadata: { route: spare }
      rate_limit: { unit: year, requests_per_unit: 7 }
";

fn gateway(redis: &Redis) -> Launch {
    standard()
        .file("data/ratelimit/config/ai.yaml", RULES)
        .env("REDIS_URL", redis.address())
        .env("RESPONSE_DYNAMIC_METADATA", "true")
}

fn quota(backend: &str, model: &str, key: &str) -> Descriptor {
    descriptor("backend_name", backend)
        .and("model_name_override", model)
        .and(key, "ann")
}

#[test]
fn a_tenants_quota_holds_beside_a_default_one_and_a_descriptor_with_no_rule() {
    for variables in ["", "QUOTA_MODE=true"] {
        let redis = Redis::start();
        let weir = gateway(&redis).variables(variables).start();
        let client = weir.client();
        let ask = |model| {
            let descriptors = [
                quota("main", model, "tenant"),
                descriptor("no", "rule"),
                quota("main", model, "default"),
            ];
            client.ask("ai", descriptors).allowed()
        };
        let admitted = [(); 6].map(|()| ask("big"));
        assert_eq!(
            admitted,
            [true, true, false, false, false, false],
            "{variables}"
        );
        let two_models = [
            quota("main", "big", "tenant"),
            quota("main", "small", "tenant"),
        ];
        assert!(
            client.ask("ai", two_models).allowed(),
            "each model is a group"
        );
    }
}

/// The dynamic metadata of a call that could go to either backend.
fn metadata(weir: &Weir) -> Value {
    let mut descriptors = Vec::new();
    for key in ["default", "tenant", "no-rule"] {
        for backend in ["main", "spare"] {
            descriptors.push(json!({ "entries": [
                { "key": "backend_name", "value": backend },
                { "key": "model_name_override", "value": "big" },
                { "key": key, "value": "ann" },
            ]}));
        }
    }
    let request = json!({ "domain": "ai", "hitsAddend": 2, "descriptors": descriptors });
    let reply = http::send(http::build("POST", &weir.http_url("/json")).body(request.to_string()));
    reply.json()["dynamicMetadata"].take()
}

#[test]
fn the_metadata_offers_only_the_backends_that_have_room() {
    let redis = Redis::start();
    let weir = gateway(&redis).start();
    let backend = |name| json!({ "backend_name": name, "model_name_override": "big" });
    let steps = [
        (
            json!([backend("main"), backend("spare")]),
            json!({ "route": "main" }),
        ),
        (json!([backend("spare")]), json!({ "route": "spare" })),
        (json!([]), Value::Null),
    ];
    for (passed, merged) in steps {
        let metadata = metadata(&weir);
        assert_eq!(metadata["passedBackends"], passed);
        assert_eq!(metadata["metadata"], merged);
    }
}

#[test]
fn envoy_denies_only_once_every_backend_is_spent() {
    let redis = Redis::start();
    let weir = gateway(&redis).start();
    let mut filter = "domain: ai\nrate_limits:".to_owned();
    for backend in ["main", "spare"] {
        for bucket in [
            "request_headers: { header_name: x-tenant, descriptor_key: tenant }",
            "generic_key: { descriptor_key: default, descriptor_value: default }",
        ] {
            filter += &format!(
                "
- actions:
  - generic_key: {{ descriptor_key: backend_name, descriptor_value: {backend} }}
  - generic_key: {{ descriptor_key: model_name_override, descriptor_value: big }}
  - {bucket}"
            );
        }
    }
    let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(&filter).start();
    let status = |tenant| envoy.get("/", &[("x-tenant", tenant)]).status;
    // Ann has two calls on the main backend, and four on the spare one.
    assert_eq!(["ann"; 5].map(status), [200, 200, 200, 200, 429]);
    // Bob's own quota there has room for a third call, but the default one is then spent.
    assert_eq!(["bob"; 3].map(status), [200, 200, 429]);
}
