//! The overrides that cover many subjects or keep the rule, and what their replies warn of.

use super::*;
use crate::servers::Redis;

const SITE: &str = "
domain: shop
descriptors:
  - key: ip
    rate_limit: { unit: year, requests_per_unit: 5, align: first_hit }
    descriptors:
      - { key: path, rate_limit: { unit: year, requests_per_unit: 6, align: first_hit } }
      - key: path
        value: /login
        rate_limit: { unit: year, requests_per_unit: 7, align: first_hit }
  - key: net
    ip_prefix: { v4: 24, v6: 64 }
    rate_limit: { unit: year, requests_per_unit: 5, align: first_hit }
  - key: pool
    value: 'p*'
    share_threshold: true
    rate_limit: { unit: year, requests_per_unit: 5, align: first_hit }
  - key: plan
    rate_limits:
      - { name: hourly, unit: hour, requests_per_unit: 2, align: first_hit }
      - { name: yearly, unit: year, requests_per_unit: 4, algorithm: token_bucket, burst: 6 }
  - key: bucket
    rate_limit: { unit: year, requests_per_unit: 10, algorithm: token_bucket, burst: 20 }
  - { key: trial, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 5 } }
  - { key: slots, rate_limit: { concurrent: 2 } }
  - { key: login, rate_limit: { unit: year, requests_per_unit: 5, lockout: [1m] } }
  - { key: free, rate_limit: { unlimited: true } }
";

fn covering(entries: Value, terms: Value) -> Value {
    with(json!({"domain": "shop", "entries": entries}), terms)
}

fn per_year(limit: u32) -> Value {
    json!({"limit": limit, "window_seconds": YEAR_SECONDS})
}

fn admitted(weir: &Weir, key: &str, value: &str, calls: usize) -> usize {
    let client = weir.client();
    (0..calls)
        .filter(|_| client.hit("shop", descriptor(key, value)).allowed())
        .count()
}

fn limits(weir: &Weir, key: &str) -> Value {
    let usage = ok(get(weir, &format!("/usage?domain=shop&key={key}&value=a")));
    usage["limits"]
        .as_array()
        .unwrap()
        .iter()
        .map(|each| json!([each["limit"], each["burst"]]))
        .collect()
}

#[test]
fn the_most_specific_override_wins_on_every_replica_with_values_hashed_or_not() {
    let redis = Redis::start();
    for prefix in ["plain", "hashed"] {
        let launch = || {
            Weir::serve(SITE)
                .store(&redis.url())
                .flag("--key-prefix", prefix)
        };
        let start = || {
            if prefix == "hashed" {
                launch().arg("--hash-values")
            } else {
                launch()
            }
            .start()
        };
        let weir = start();
        let other = start();
        let any_path = json!({"key": "path", "any": true});
        let login = json!({"key": "path", "value": "/login"});
        for (ip, path, limit) in [
            (json!({"key": "ip", "any": true}), &login, 11),
            (json!({"key": "ip", "cidr": "10.0.0.0/8"}), &any_path, 12),
            (json!({"key": "ip", "cidr": "10.1.0.0/16"}), &login, 13),
            (json!({"key": "ip", "value": "10.1.0.1"}), &any_path, 14),
            (
                json!({"key": "ip", "value": "10.1.0.1"}),
                &json!({"key": "path", "value": "/a"}),
                15,
            ),
        ] {
            assert_eq!(
                ok(post(
                    &weir,
                    "/config",
                    &covering(json!([ip, path]), per_year(limit))
                ))
                .get("warning"),
                None
            );
        }
        eventually("the other replica has them", || {
            ok(get(&other, "/config"))["total"] == 5
        });
        let limit = |ip, path| {
            other
                .client()
                .hit("shop", descriptor("ip", ip).and("path", path))
                .status()
                .limit()
        };
        let subjects = [
            ("9.0.0.1", "/a"),
            ("9.0.0.1", "/login"),
            ("10.1.0.2:443", "/a"),
            ("10.2.0.1", "/login"),
            ("10.1.0.2", "/login"),
            ("10.1.0.1", "/login"),
            ("10.1.0.1", "/a"),
        ];
        assert_eq!(
            subjects.map(|(ip, path)| limit(ip, path).unwrap().0),
            [6, 11, 12, 12, 13, 14, 15]
        );
        ok(delete(
            &other,
            "/config?domain=shop&key=ip&cidr=10.0.0.0/8&key=path&any=true",
        ));
        assert_eq!(limit("10.2.0.1", "/login").unwrap().0, 11);
    }
}

#[test]
fn each_subject_that_is_covered_keeps_its_own_counter() {
    let weir = Weir::serve(SITE).start();
    assert_eq!(admitted(&weir, "ip", "10.0.0.1", 1), 1);
    for key in ["ip", "net", "pool"] {
        ok(post(
            &weir,
            "/config",
            &covering(json!([{"key": key, "any": true}]), per_year(3)),
        ));
    }
    assert_eq!(
        ["10.0.0.1", "10.0.0.2"].map(|ip| admitted(&weir, "ip", ip, 9)),
        [2, 3]
    );
    assert_eq!(
        ["p1", "p2"].map(|value| admitted(&weir, "pool", value, 9)),
        [3, 3]
    );
    // To the rule, a network is one client.
    assert_eq!(
        ["10.0.0.1", "10.0.0.2", "10.0.1.1"].map(|ip| admitted(&weir, "net", ip, 9)),
        [3, 0, 3]
    );
}

#[test]
fn a_named_limit_a_scale_and_shadow_keep_the_rule_and_its_counts() {
    let weir = Weir::serve(SITE).start();
    let set = |terms| ok(post(&weir, "/config", &with(shop("plan", "a"), terms)));
    assert_eq!(admitted(&weir, "plan", "a", 3), 2);
    assert_has(
        &set(json!({"limit_name": "hourly", "limit": 100})),
        json!({"limit_name": "hourly", "limit": 100}),
    );
    assert_eq!(limits(&weir, "plan"), json!([[100, null], [4, 6]]));
    assert_eq!(admitted(&weir, "plan", "a", 9), 4);
    let usage = ok(get(&weir, "/usage?domain=shop&key=plan&value=a"));
    assert_eq!(
        [&usage, &usage["limits"][0], &usage["limits"][1]].map(|it| &it["overridden"]),
        [true, true, false]
    );

    ok(delete(&weir, "/config?domain=shop&key=plan&value=a"));
    set(json!({"scale": 4.5}));
    assert_eq!(limits(&weir, "plan"), json!([[9, null], [18, 27]]));
    assert_eq!(admitted(&weir, "plan", "a", 9), 3);
    set(json!({"scale": 0.01}));
    assert_eq!(limits(&weir, "plan"), json!([[1, null], [1, 1]]));

    set(json!({"shadow": true}));
    assert_eq!(
        [
            admitted(&weir, "plan", "a", 4),
            admitted(&weir, "plan", "b", 4)
        ],
        [4, 2]
    );
    assert_eq!(
        weir.metric(
            "weir_decisions_total",
            &[("rule", "plan"), ("outcome", "shadow")]
        ),
        4.0
    );
}

#[test]
fn a_concurrent_limit_is_scaled_listed_and_blocked_on_every_replica() {
    let redis = Redis::start();
    let [weir, other] = [(); 2].map(|()| Weir::serve(SITE).store(&redis.url()).start());
    ok(post(
        &weir,
        "/config",
        &with(shop("slots", "a"), json!({"scale": 2})),
    ));
    assert_eq!(
        [
            admitted(&weir, "slots", "a", 6),
            admitted(&weir, "login", "a", 6)
        ],
        [4, 5]
    );
    let page = ok(get(&weir, "/counters"));
    assert_eq!(
        (page["counters"].as_array().unwrap().len(), &page["skipped"]),
        (2, &json!(0)),
        "{page}"
    );
    let slots = &ok(get(&weir, "/counters?rule=slots"))["counters"][0];
    assert_has(
        slots,
        json!({"used": 4, "limit": 4, "window_seconds": null, "overridden": true}),
    );

    ok(post(
        &weir,
        "/config",
        &with(shop("slots", "b"), per_year(0)),
    ));
    eventually("the other replica has both", || {
        ok(get(&other, "/config"))["total"] == 2
    });
    assert_eq!(admitted(&other, "slots", "b", 1), 0);
}

#[test]
fn a_change_that_will_not_do_what_it_seems_to_is_set_with_a_warning() {
    let weir = Weir::serve(SITE).start();
    for (subject, terms, words) in [
        (shop("ip", "10.0.0.0/8"), per_year(0), "looks like a range"),
        (shop("ip", "*"), per_year(0), "no wildcard"),
        (shop("ip", ""), per_year(0), "is blank"),
        (shop("ip", "10.0.0.1 "), per_year(0), "white space"),
        (
            shop("net", "2001:DB8::1"),
            per_year(0),
            "the network `2001:db8::/64`",
        ),
        (
            covering(json!([{"key": "net", "cidr": "10.0.0.0/25"}]), json!({})),
            per_year(0),
            "`10.0.0.0/24`",
        ),
        (
            covering(json!([{"key": "Ip", "any": true}]), json!({})),
            per_year(0),
            "reaches no rule",
        ),
        (shop("plan", "a"), per_year(9), "the others are dropped"),
        (
            shop("bucket", "a"),
            per_year(12),
            "from the rule's 20 to 12",
        ),
        (shop("slots", "a"), per_year(9), "is dropped"),
        (shop("login", "a"), per_year(9), "is dropped"),
        (shop("free", "a"), json!({"scale": 2}), "is unlimited"),
        (
            shop("trial", "a"),
            json!({"scale": 0}),
            "stays in shadow mode",
        ),
        (shop("trial", "a"), per_year(9), "so it can deny"),
        (
            shop("plan", "b"),
            json!({"limit_name": "hourly", "limit": 9}),
            "",
        ),
        (
            shop("plan", "b"),
            json!({"limit_name": "yearly", "limit": 9}),
            "",
        ),
        (shop("plan", "c"), per_year(0), ""),
        (
            covering(json!([{"key": "net", "cidr": "10.0.0.0/24"}]), json!({})),
            per_year(0),
            "",
        ),
    ] {
        let set = ok(post(&weir, "/config", &with(subject, terms)));
        let warning = set["warning"].as_str().unwrap_or_default();
        assert!(
            warning.contains(words) && warning.is_empty() == words.is_empty(),
            "{set}"
        );
    }
    let shadowed = Weir::serve(SITE).arg("--shadow-mode").start();
    let set = ok(post(
        &shadowed,
        "/config",
        &with(shop("ip", "a"), per_year(0)),
    ));
    assert!(
        set["warning"].as_str().unwrap().contains("--shadow-mode"),
        "{set}"
    );
}

#[test]
fn a_subject_still_over_its_raised_limit_is_told_why_and_offered_a_reset() {
    let weir = Weir::serve(SITE).arg("--all-or-nothing=false").start();
    assert_eq!(admitted(&weir, "ip", "a", 60), 5);
    let set = ok(post(&weir, "/config", &with(shop("ip", "a"), per_year(50))));
    let warning = set["warning"].as_str().unwrap();
    assert!(
        warning.contains("used 60 of its 50") && warning.contains("reset its counters"),
        "{warning}"
    );
    assert_eq!(admitted(&weir, "ip", "a", 1), 0);
    ok(post(&weir, "/reset", &shop("ip", "a")));
    assert_eq!(admitted(&weir, "ip", "a", 60), 50);
}

#[test]
fn terms_that_make_no_override_name_their_field() {
    let weir = Weir::serve(SITE).start();
    let entry = |more| covering(json!([with(json!({"key": "ip"}), more)]), per_year(1));
    let plan = |terms| with(shop("plan", "a"), terms);
    for (body, field) in [
        (entry(json!({})), "entries[0]"),
        (entry(json!({"any": false})), "entries[0]"),
        (entry(json!({"any": true, "value": "a"})), "entries[0]"),
        (entry(json!({"cidr": "10.0.0.1/8"})), "entries[0].cidr"),
        (entry(json!({"cidr": "ten"})), "entries[0].cidr"),
        (plan(json!({"scale": -1})), "scale"),
        (plan(json!({"scale": 2, "limit": 5})), "limit"),
        (plan(json!({"scale": 2, "shadow": true})), "shadow"),
        (plan(json!({"shadow": false})), "limit"),
        (
            plan(json!({"limit_name": "daily", "limit": 5})),
            "limit_name",
        ),
        (
            plan(json!({"limit_name": "hourly", "limit": 5, "burst": 9})),
            "limit",
        ),
        (
            plan(with(
                per_year(5),
                json!({"limit_name": "hourly", "algorithm": "token_bucket"}),
            )),
            "limit",
        ),
        (
            plan(json!({"shadow": true, "reason": "a".repeat(1025)})),
            "reason",
        ),
        (
            plan(json!({"shadow": true, "expires_at": "2001-01-01T00:00:00Z"})),
            "expires_at",
        ),
    ] {
        assert_names(&post(&weir, "/config", &body), field);
    }
    for limit in [json!(u64::MAX), json!(1e30), json!(-1), json!("many")] {
        let reply = post(
            &weir,
            "/config",
            &plan(json!({"limit": limit, "window_seconds": 60})),
        );
        assert_names(&reply, "limit");
        assert!(
            !["u32", "u64", "column"]
                .iter()
                .any(|word| reply.body.contains(word)),
            "{}",
            reply.body
        );
    }
    assert_eq!(ok(get(&weir, "/config"))["total"], 0);
}

#[test]
fn a_change_is_undone_even_when_its_values_are_no_longer_known() {
    let weir = Weir::serve(SITE).arg("--hash-values").start();
    let put = |body: &Value| http::send(http::build("PUT", &weir.admin_url("/config")).json(body));
    let first = ok(post(
        &weir,
        "/config",
        &with(
            shop("bucket", "a"),
            json!({"scale": 3, "expires_in_seconds": 900}),
        ),
    ));
    let brief = with(per_year(1), json!({"expires_in_seconds": 60}));
    let second = ok(post(&weir, "/config", &with(shop("bucket", "a"), brief)));
    assert_eq!(
        ok(put(&second["replaced"]))["expires_at"],
        first["expires_at"]
    );
    assert_eq!(limits(&weir, "bucket"), json!([[30, 60]]));

    let removed = ok(delete(&weir, "/config?domain=shop&key=bucket&value=a"));
    assert_eq!(limits(&weir, "bucket"), json!([[10, 20]]));
    assert_names(
        &put(&with(removed.clone(), json!({"values_hashed": false}))),
        "id",
    );
    ok(put(&removed));
    assert_eq!(limits(&weir, "bucket"), json!([[30, 60]]));
}

#[test]
fn each_scope_is_stored_with_a_copy_in_the_version_that_the_previous_release_reads() {
    let redis = Redis::start();
    let weir = Weir::serve(SITE).store(&redis.url()).start();
    for body in [
        with(
            shop("ip", "a"),
            with(per_year(0), json!({"reason": "abuse"})),
        ),
        with(shop("ip", "b"), json!({"scale": 2})),
        covering(json!([{"key": "ip", "any": true}]), per_year(0)),
    ] {
        ok(post(&weir, "/config", &body));
    }
    let pages = redis
        .keys()
        .into_iter()
        .filter(|key| key.contains(":ov:") && !key.ends_with("index"));
    let lines: Vec<_> = pages
        .flat_map(|page| redis.query::<Vec<String>>(&["SMEMBERS", &page]))
        .collect();
    let count = |start| lines.iter().filter(|line| line.starts_with(start)).count();
    assert_eq!([r#"{"v":2,"#, r#"{"v":3,"#].map(count), [2, 3]);
    let first: Vec<_> = lines
        .iter()
        .filter(|line| line.starts_with(r#"{"v":1,"#))
        .collect();
    assert!(
        lines.len() == 6 && first.len() == 1 && first[0].contains("abuse"),
        "{lines:?}"
    );

    let listed = |query| ok(get(&weir, &format!("/config?{query}")))["matching"].take();
    assert_eq!(
        [
            "blocks=true",
            "filter=ABUSE+ip%3Da",
            "filter=any+ip&blocks=true"
        ]
        .map(listed),
        [2, 1, 1]
    );
}
