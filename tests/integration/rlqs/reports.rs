//! What single reports are answered, good and bad.

use serde_json::json;
use tonic::Code;

use super::{post, used};
use crate::servers::Redis;
use crate::support::grpc::{Replies, framed};
use crate::support::http;
use crate::support::quota::{
    ALLOW_ALL, DENY_ALL, QuotaResponse, Report, STREAM_QUOTAS, Strategy, Usage, usage,
};
use crate::support::wait::eventually;
use crate::support::weir::Weir;

const RULES: &str = "
domain: demo
normalize: { user: [lowercase] }
descriptors:
  - { key: api_key, rate_limit: { unit: year, requests_per_unit: 100 } }
  - { key: rate, rate_limit: { unit: second, requests_per_unit: 100 } }
  - { key: shadow, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 5 } }
  - key: user
    descriptors:
      - { key: path, rate_limit: { unit: year, requests_per_unit: 20 } }
      - { key: zone, rate_limit: { unit: year, requests_per_unit: 30 } }
  - key: zone
    descriptors: [{ key: user, rate_limit: { unit: year, requests_per_unit: 40 } }]
";

struct Proxy(Replies);

impl Proxy {
    fn new(weir: &Weir) -> Self {
        Self(weir.client().open(STREAM_QUOTAS).unwrap().replies())
    }

    fn send(&mut self, domain: &str, usages: Vec<Usage>) -> Result<QuotaResponse, Code> {
        self.0.write(framed(&Report {
            domain: domain.into(),
            usages,
        }));
        self.0.next()
    }

    /// What the bucket is left with.
    #[track_caller]
    fn report(&mut self, usage: Usage) -> Strategy {
        let actions = self.send("demo", vec![usage.clone()]).unwrap().actions;
        assert!(actions.iter().all(
            |action| action.id == usage.id && action.assignment.unwrap().lifetime.seconds >= 60
        ));
        actions.last().unwrap().assignment.unwrap().strategy
    }

    #[track_caller]
    fn tokens(&mut self, usage: Usage) -> u32 {
        self.report(usage).bucket.unwrap().max_tokens
    }

    #[track_caller]
    fn rate(&mut self, usage: Usage) -> f64 {
        let bucket = self.report(usage).bucket.unwrap();
        (f64::from(bucket.tokens_per_fill) / bucket.fill_interval.seconds as f64).round()
    }
}

#[test]
fn a_bucket_reaches_the_rule_with_exactly_its_keys_in_any_order() {
    let weir = Weir::serve(RULES).start();
    let mut proxy = Proxy::new(&weir);
    assert_eq!(
        proxy.tokens(usage(&[("path", "/"), ("user", "Ann")], 2, 0)),
        18
    );
    assert_eq!(
        proxy.tokens(usage(&[("user", "Ann"), ("path", "/")], 3, 0)),
        15
    );
    assert_eq!(used(&weir, "key=user&value=ann&key=path&value=/"), 5);
    for id in [
        &[("user", "a")][..],
        &[("user", "a"), ("path", "/"), ("more", "")],
        &[],
    ] {
        assert_eq!(proxy.report(usage(id, 1, 0)).blanket, Some(ALLOW_ALL));
    }
    assert_eq!(weir.metric("weir_unmatched_total", &[]), 3.0);

    assert!(!weir.logs().contains("RLQS"));
    assert_eq!(
        proxy.tokens(usage(&[("zone", "z"), ("user", "a")], 1, 0)),
        29
    );
    weir.wait_for_log("rules.yaml:11:9 and rules/rules.yaml:13:19 have the same keys");
}

#[test]
fn a_stream_follows_resets_overrides_reloads_and_shadow_mode() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES).store(&redis.url()).start();
    let mut proxy = Proxy::new(&weir);
    let alice = |allowed| usage(&[("api_key", "alice")], allowed, 0);
    assert_eq!(proxy.report(alice(130)).blanket, Some(DENY_ALL));
    assert_eq!(used(&weir, "key=api_key&value=alice"), 130);
    post(&weir, "/reset", "alice", json!({}));
    assert_eq!(proxy.tokens(alice(10)), 90);
    weir.write(
        "rules/rules.yaml",
        RULES.replace(
            "year, requests_per_unit: 100",
            "year, requests_per_unit: 200",
        ),
    );
    eventually("the new limit applies", || proxy.tokens(alice(0)) == 190);
    post(
        &weir,
        "/config",
        "alice",
        json!({"limit": 15, "window_seconds": 365 * 86_400}),
    );
    assert_eq!(proxy.tokens(alice(0)), 5);

    assert_eq!(
        proxy.report(usage(&[("shadow", "a")], 8, 0)).blanket,
        Some(ALLOW_ALL)
    );
    assert_eq!(
        weir.metric("weir_decisions_total", &[("outcome", "shadow")]),
        3.0
    );
    let busiest = &http::get(&weir.admin_url("/top?by=hits")).json()["subjects"][0];
    assert_eq!(
        (&busiest["entries"][0]["value"], &busiest["hits"]),
        (&json!("alice"), &json!(140))
    );
}

#[test]
fn shares_follow_demand_across_replicas_and_outlast_the_store() {
    let mut redis = Redis::start();
    let weirs = [(); 2].map(|()| {
        Weir::serve(RULES)
            .store(&redis.url())
            .arg("--prefetch")
            .start()
    });
    let [mut busy, mut quiet] = weirs.each_ref().map(Proxy::new);
    let mut rates = || {
        [
            busy.rate(usage(&[("rate", "a")], 400, 1200)),
            quiet.rate(usage(&[("rate", "a")], 100, 300)),
        ]
    };
    rates();
    assert_eq!(rates(), [80.0, 20.0]);
    redis.process.kill();
    assert_eq!(rates(), [80.0, 20.0]);
    // A budget goes on under the policy `local`.
    assert_eq!(
        [60, 30].map(|allowed| busy.tokens(usage(&[("api_key", "a")], allowed, 0))),
        [40, 10]
    );
    redis.restart();
    eventually("that use is written back", || {
        used(&weirs[1], "key=api_key&value=a") == 90
    });
    drop(busy);
    eventually("its stream and buckets are gone", || {
        ["weir_quota_streams", "weir_quota_buckets"].map(|name| weirs[0].metric(name, &[]))
            == [0.0; 2]
    });
}

#[test]
fn what_the_protocol_cannot_express_is_named_and_the_rest_applies() {
    let rules = "domain: demo
descriptors:
  - { key: slots, rate_limits: [{ concurrent: 1 }, { unit: year, requests_per_unit: 50 }] }
  - { key: login, rate_limit: { unit: year, requests_per_unit: 50, lockout: [1m] } }";
    let weir = Weir::serve(rules).start();
    let mut proxy = Proxy::new(&weir);
    for (key, word) in [("slots", "concurrent"), ("login", "lockout")] {
        assert_eq!(proxy.tokens(usage(&[(key, "a")], 5, 0)), 45);
        let names_it =
            |line: &str| line.contains("WARN") && line.contains(word) && line.contains(key);
        eventually("weir warns", || weir.logs().lines().any(names_it));
    }
}

#[test]
fn bad_reports_are_refused_or_bounded_and_harm_no_other_stream() {
    let weir = Weir::serve(RULES).start();
    let mut good = Proxy::new(&weir);
    let one = usage(&[("api_key", "good")], 1, 0);
    assert_eq!(good.tokens(one.clone()), 99);

    let keys: Vec<_> = (0..65).map(|key| key.to_string()).collect();
    let wide = usage(
        &Vec::from_iter(keys.iter().map(|key| (key.as_str(), ""))),
        1,
        0,
    );
    for (domain, usages) in [
        ("", vec![one.clone()]),
        ("demo", vec![Usage::default(); 65_537]),
        ("demo", vec![wide]),
    ] {
        assert_eq!(
            Proxy::new(&weir).send(domain, usages).err(),
            Some(Code::InvalidArgument)
        );
    }
    let mut garbled = Proxy::new(&weir);
    garbled.0.write(b"\0\0\0\0\x02\x12\x7f"[..].into());
    assert_eq!(
        garbled.0.next::<QuotaResponse>().err(),
        Some(Code::InvalidArgument)
    );

    let mut odd = Proxy::new(&weir);
    let mut huge = usage(&[("api_key", "huge")], u64::MAX, u64::MAX);
    huge.elapsed = Some(prost_types::Duration {
        seconds: i64::MIN,
        nanos: -1,
    });
    let actions = odd
        .send(
            "demo",
            vec![usage(&[("api_key", b"\xff")], 1, 0), huge.clone()],
        )
        .unwrap()
        .actions;
    assert_eq!(
        Vec::from_iter(actions.iter().map(|action| &action.id)),
        [&huge.id],
        "Envoy could not read the other"
    );
    assert_eq!(used(&weir, "key=api_key&value=huge"), 10_000_000);

    let later = good
        .send("", vec![one])
        .expect("only the first report needs a domain");
    assert_eq!(
        later.actions[1]
            .assignment
            .unwrap()
            .strategy
            .bucket
            .unwrap()
            .max_tokens,
        98
    );
}

#[test]
fn a_stream_keeps_a_bounded_number_of_buckets_and_sheds_idle_ones_past_it() {
    let weir = Weir::serve(RULES).start();
    let mut proxy = Proxy::new(&weir);
    let full = (0..65_536).map(|number| usage(&[("other", number.to_string())], 0, 0));
    let mut answered = proxy.send("demo", full.collect()).unwrap().actions.len();
    while answered < 65_536 {
        answered += proxy.0.next::<QuotaResponse>().unwrap().actions.len();
    }
    assert_eq!(
        proxy.tokens(usage(&[("api_key", "a")], 1, 0)),
        99,
        "a further bucket is still limited"
    );
    assert!(
        proxy
            .send("demo", vec![usage(&[("api_key", "a")], 0, 0)])
            .unwrap()
            .actions[0]
            .abandon
            .is_some()
    );
    assert_eq!(weir.metric("weir_quota_buckets", &[]), 65_536.0);
    weir.wait_for_log("65536 buckets for a stream");
}
