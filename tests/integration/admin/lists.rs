//! `GET /top` and `GET /counters`: the busiest clients, and those near their limit.

use std::collections::BTreeSet;

use super::*;
use crate::servers::{Cluster, Memcached, Redis};
use crate::support::weir::Launch;

const SITE: &str = "
domain: shop
descriptors:
  - key: user
    rate_limit: { unit: year, requests_per_unit: 5, align: first_hit, overdraft: charge }
  - { key: user, value: vip, rate_limit: { unit: year, requests_per_unit: 50, align: first_hit } }
  - key: net
    ip_prefix: { v4: 32, v6: 64 }
    rate_limit: { unit: year, requests_per_unit: 2, algorithm: sliding_log }
  - key: pool
    value: 'p*'
    share_threshold: true
    rate_limit: { unit: year, requests_per_unit: 9, align: first_hit }
  - key: plan
    rate_limits:
      - { name: hourly, unit: hour, requests_per_unit: 2, align: first_hit }
      - { name: yearly, unit: year, requests_per_unit: 4, algorithm: token_bucket, burst: 6 }
---
domain: 'a:b'
descriptors:
  - { key: '=key', rate_limit: { unit: year, requests_per_unit: 5, align: first_hit } }
";
const ODD: &str = "a|b=\"c\",\n é";

fn traffic(weir: &Weir) {
    ok(post(
        weir,
        "/config",
        &with(shop("user", "raised"), json!({"scale": 3})),
    ));
    let client = weir.client();
    let calls = [
        ("user", "ann", 8),
        ("user", "vip", 9),
        ("user", "raised", 4),
        ("pool", "p1", 1),
        ("pool", "p2", 1),
    ];
    let more = [
        ("plan", "a", 2),
        ("net", "10.0.0.1:80", 1),
        ("net", "2001:db8::1", 2),
        ("net", "2001:db8::2", 1),
    ];
    for (key, value, times) in calls.into_iter().chain(more) {
        for _ in 0..times {
            client.hit("shop", descriptor(key, value));
        }
    }
    client.hit("a:b", descriptor("=key", ODD));
}

/// Each listed thing as `VALUE` and the fields that are asked for.
fn rows(list: &Value, fields: &[&str]) -> Vec<String> {
    let row = |each: &Value| {
        let value = each["entries"][0]["value"].as_str().unwrap().to_owned();
        fields
            .iter()
            .fold(value, |row, field| format!("{row} {}", each[field]))
    };
    list.as_array().unwrap().iter().map(row).collect()
}

fn all_counters(weir: &Weir, query: &str) -> Value {
    let mut counters = Vec::new();
    let mut after = Some(String::new());
    while let Some(cursor) = after {
        let page = ok(get(weir, &format!("/counters?{query}{cursor}")));
        assert_eq!(page["skipped"], 0);
        counters.extend(page["counters"].as_array().unwrap().clone());
        after = page["next"].as_str().map(|next| format!("&after={next}"));
    }
    counters.into()
}

fn listed(weir: &Weir, query: &str) -> BTreeSet<String> {
    rows(&all_counters(weir, query), &["used", "limit"])
        .into_iter()
        .collect()
}

#[test]
fn the_busiest_are_ranked_and_narrowed() {
    let weir = Weir::serve(SITE).flag("--workers", "2").start();
    traffic(&weir);
    weir.client().hit("shop", descriptor("user", "ann"));
    ok(get(&weir, "/usage?domain=shop&key=user&value=ann"));
    let top = |query| {
        rows(
            &ok(get(&weir, &format!("/top?{query}")))["subjects"],
            &["rule", "hits", "denied"],
        )
    };
    assert_eq!(
        top("by=denied"),
        [r#"ann "user" 9 4"#, r#"2001:db8::/64 "net" 3 1"#]
    );
    assert_eq!(
        top("by=hits&rule=user&page_size=2"),
        [r#"ann "user" 9 4"#, r#"raised "user" 4 0"#]
    );
    assert_eq!(top("by=hits&domain=a:b"), [format!(r#"{ODD} "=key" 1 0"#)]);
    assert_names(&get(&weir, "/top?by=cost"), "by");

    weir.client()
        .hit("long", descriptor("user", "x".repeat(100_000)));
    let long = ok(get(&weir, "/top?by=hits&domain=long"));
    assert!(
        long["subjects"][0]["values_hashed"] == true && long.to_string().len() < 300,
        "{long}"
    );
}

#[track_caller]
fn assert_lists(launch: Launch) {
    let weir = launch.flag("--key-prefix", "w[*]").start();
    traffic(&weir);
    let near = ["ann 8 5", "2001:db8::/64 2 2", "a 2 2"];
    let others = ["vip 9 50", "raised 4 15", "p* 2 9", "a 2 4", "10.0.0.1 1 2"];
    // A denied subject's count is a little high until its cached denial has lapsed.
    eventually("those near their limit are listed", || {
        listed(&weir, "min_used=0.8") == near.map(String::from).into()
    });
    assert_eq!(
        listed(&weir, "domain=shop"),
        near.into_iter().chain(others).map(String::from).collect()
    );
    assert_eq!(listed(&weir, "domain=a:b"), [format!("{ODD} 1 5")].into());

    let client = weir.client();
    for user in 0..60 {
        client.hit("shop", descriptor("user", user.to_string()));
    }
    assert!(ok(get(&weir, "/counters?page_size=5"))["next"].is_string());
    assert_eq!(listed(&weir, "rule=user&page_size=5").len(), 62);
    assert_eq!(
        get(&weir, "/counters?rule=user&page_size=5&format=csv")
            .body
            .lines()
            .count(),
        63
    );
}

#[test]
fn counters_are_listed_from_memory() {
    assert_lists(Weir::serve(SITE));
}

#[test]
fn a_few_counters_in_memory_fit_one_page_and_a_reset_one_is_gone() {
    let weir = Weir::serve(SITE).start();
    traffic(&weir);
    ok(post(&weir, "/reset", &shop("user", "ann")));
    let page = ok(get(&weir, "/counters?rule=user"));
    assert_eq!(
        (rows(&page["counters"], &[]), &page["next"]),
        (vec!["raised".into()], &Value::Null)
    );
}

#[test]
fn counters_are_listed_from_redis_with_scripts_and_without() {
    for options in ["", "?scripts=off"] {
        let redis = Redis::start();
        assert_lists(Weir::serve(SITE).store(&format!("{}{options}", redis.url())));
    }
}

#[test]
fn counters_are_listed_from_every_master_of_a_cluster() {
    let cluster = Cluster::start(3, 0);
    assert_lists(Weir::serve(SITE).store(&cluster.url()));
}

#[cfg(feature = "mongodb")]
#[test]
fn counters_are_listed_from_mongodb() {
    let mongodb = crate::servers::Mongodb::start();
    assert_lists(Weir::serve(SITE).store(&mongodb.url()));
}

#[test]
fn memcached_says_that_it_cannot_list() {
    let memcached = Memcached::start();
    let reply = get(
        &Weir::serve(SITE).store(&memcached.url()).start(),
        "/counters",
    );
    assert!(
        reply.status == 501 && reply.body.contains("Memcached"),
        "{reply:?}"
    );
}

#[test]
fn with_hashed_values_no_value_is_shown_and_the_limits_are_still_known() {
    let weir = Weir::serve(SITE).arg("--hash-values").start();
    traffic(&weir);
    let counters = all_counters(&weir, "domain=shop");
    let top = ok(get(&weir, "/top?by=hits"));
    for value in ["ann", "raised", "2001:db8", "10.0.0.1"] {
        assert!(
            !format!("{counters}{top}").contains(value),
            "{value} in {counters}{top}"
        );
    }
    let limits: BTreeSet<_> = counters
        .as_array()
        .unwrap()
        .iter()
        .map(|each| each["limit"].as_u64().unwrap())
        .collect();
    assert_eq!(limits, [2, 4, 5, 9, 15, 50].into());
    let digest = &ok(get(&weir, "/top"))["subjects"][0]["entries"][0]["value"];
    assert!(rows(&counters, &["used"]).contains(&format!("{} 8", digest.as_str().unwrap())));
}

#[test]
fn csv_keeps_text_as_text_and_bad_parameters_are_named() {
    let weir = Weir::serve(SITE).start();
    traffic(&weir);
    let reply = get(&weir, "/counters?format=csv&domain=a:b");
    assert_eq!(
        reply.header("content-type"),
        Some("text/csv; charset=utf-8")
    );
    let mut reader = csv::Reader::from_reader(reply.body.as_bytes());
    let rows: Vec<std::collections::BTreeMap<String, String>> =
        reader.deserialize().map(Result::unwrap).collect();
    let cells = ["subject", "rule", "used", "limit"].map(|column| rows[0][column].clone());
    assert_eq!(
        cells,
        [
            &format!("'=key={}", ODD.replace('\n', "\\n")),
            "'=key",
            "1",
            "5"
        ]
    );

    weir.client().hit(
        "shop",
        descriptor("user", "own").overridden(7, crate::support::wire::HOUR),
    );
    assert!(listed(&weir, "rule=user").contains("own 1 null"));
    weir.client().hit(
        "shop",
        descriptor("user", "x".repeat(96))
            .and("a".repeat(96), "b".repeat(96))
            .overridden(7, crate::support::wire::YEAR),
    );
    assert_eq!(ok(get(&weir, "/counters"))["skipped"], 1);
    for (query, field) in [
        ("min_used=80%25", "min_used"),
        ("format=xml", "format"),
        ("after=x", "after"),
    ] {
        assert_names(&get(&weir, &format!("/counters?{query}")), field);
    }
}

#[test]
fn a_user_who_is_locked_out_and_has_stopped_calling_is_listed_with_the_real_wait() {
    let rules = "
domain: shop
descriptors:
  - { key: user, rate_limit: { name: tries, unit: second, requests_per_unit: 1, lockout: [10m] } }";
    let redis = Redis::start();
    for store in ["memory://".into(), redis.url()] {
        let weir = Weir::serve(rules).store(&store).start();
        let client = weir.client();
        eventually("ann is denied", || {
            !client.hit("shop", descriptor("user", "ann")).allowed()
        });
        let list = || all_counters(&weir, "min_used=0.8&limit_name=tries");
        eventually("only the lockout is left", || {
            rows(&list(), &["used", "remaining", "locked_out"]) == ["ann 0 0 true"]
        });
        assert!((500..=600).contains(&list()[0]["reset_after"].as_u64().unwrap()));
        ok(post(&weir, "/reset", &shop("user", "ann")));
        assert_eq!(list(), json!([]));
    }
}

#[test]
fn both_lists_are_searched_by_words_and_counters_are_narrowed_to_one_limit() {
    let weir = Weir::serve(SITE).start();
    traffic(&weir);
    assert_eq!(listed(&weir, "limit_name=yearly"), ["a 2 4".into()].into());
    assert_eq!(
        listed(&weir, "filter=USER%3Drai"),
        ["raised 4 15".into()].into()
    );
    assert_eq!(
        rows(&ok(get(&weir, "/top?by=hits&filter=vip"))["subjects"], &[]),
        ["vip"]
    );
}
