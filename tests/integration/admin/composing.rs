//! Several overrides on one subject: blocks, plans, raises and top-ups.

use super::*;
use crate::servers::Redis;

pub(super) const PLANS: &str = "
domain: shop
descriptors:
  - key: user
    rate_limits:
      - { name: burst, unit: hour, requests_per_unit: 10, align: first_hit }
      - { name: monthly, unit: month, requests_per_unit: 1000, align: first_hit }
    descriptors:
      - { key: path, rate_limit: { unit: year, requests_per_unit: 5 } }
  - key: path
    descriptors:
      - { key: user, rate_limit: { unit: year, requests_per_unit: 5 } }
  - { key: daily, rate_limit: { unit: day, requests_per_unit: 1 } }
  - { key: slots, rate_limit: { concurrent: 2 } }
  - key: unnamed
    rate_limits:
      - { unit: hour, requests_per_unit: 3 }
      - { unit: day, requests_per_unit: 7 }
";

pub(super) fn ann(terms: Value) -> Value {
    with(shop("user", "ann"), terms)
}

/// Each limit of a subject. A block is one limit of 0.
pub(super) fn limits_of(weir: &Weir, key: &str, value: &str) -> Value {
    let usage = ok(get(
        weir,
        &format!("/usage?domain=shop&key={key}&value={value}"),
    ));
    usage["limits"]
        .as_array()
        .unwrap()
        .iter()
        .map(|each| each["limit"].clone())
        .collect()
}

fn anns_limits(weir: &Weir) -> Value {
    limits_of(weir, "user", "ann")
}

fn set(weir: &Weir, body: Value) -> Value {
    ok(post(weir, "/config", &body))
}

pub(super) fn put(weir: &Weir, path: &str, body: &Value) -> Reply {
    http::send(http::build("PUT", &weir.admin_url(path)).json(body))
}

fn by_id(listed: &Value) -> String {
    format!("/config?id={}", listed["id"].as_str().unwrap())
}

fn warning(reply: &Value) -> &str {
    reply["warning"].as_str().unwrap_or_default()
}

/// Ann on one path, or with `None` on any.
fn on_path(path: Option<&str>, terms: Value) -> Value {
    let path = match path {
        Some(path) => json!({"key": "path", "value": path}),
        None => json!({"key": "path", "any": true}),
    };
    with(
        json!({"domain": "shop", "entries": [{"key": "user", "value": "ann"}, path]}),
        terms,
    )
}

fn is_allowed_on(weir: &Weir, path: &str) -> bool {
    weir.client()
        .hit("shop", descriptor("user", "ann").and("path", path))
        .allowed()
}

#[test]
fn on_two_replicas_a_plan_a_top_up_a_raise_and_a_block_each_apply_and_end_alone() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| Weir::serve(PLANS).store(&redis.url()).start());
    let expect = |limits: Value| {
        for weir in [&one, &other] {
            eventually(&format!("the limits are {limits}"), || {
                anns_limits(weir) == limits
            });
        }
        let allowed = other
            .client()
            .hit("shop", descriptor("user", "ann"))
            .allowed();
        assert_eq!(allowed, limits != json!([0]));
    };
    let plans = json!({"overrides": [ann(json!({"limit_name": "monthly", "limit": 100_000}))]});
    ok(put(&one, "/config/sets/billing", &plans));
    expect(json!([10, 100_000]));
    let top_up = set(
        &other,
        ann(json!({"limit_name": "monthly", "add": 500, "reference": "o1"})),
    );
    expect(json!([10, 100_500]));
    let raise = json!({"limit_name": "burst", "limit": 50, "expires_in_seconds": 3600});
    let raise = set(&one, ann(raise));
    expect(json!([50, 100_500]));
    let block = set(&other, ann(json!({"block": true})));
    expect(json!([0]));

    let synced = ok(put(&one, "/config/sets/billing", &plans));
    assert!(
        synced["warnings"][0]
            .as_str()
            .unwrap()
            .contains("the block of"),
        "{synced}"
    );
    expect(json!([0]));
    ok(delete(&one, &by_id(&block)));
    expect(json!([50, 100_500]));
    ok(delete(&other, &by_id(&raise)));
    expect(json!([10, 100_500]));
    ok(put(
        &other,
        "/config/sets/billing",
        &json!({"overrides": []}),
    ));
    expect(json!([10, 1500]));
    ok(delete(&one, &by_id(&top_up)));
    expect(json!([10, 1000]));
    let usage = ok(get(&one, "/usage?domain=shop&key=user&value=ann"));
    assert_eq!(usage["limits"][1]["requests_in_window"], 7);
}

#[test]
fn a_plan_returns_after_a_block_and_setting_it_again_lifts_none() {
    let weir = Weir::serve(RULES).start();
    set(&weir, yearly("a", 100_000));
    set(
        &weir,
        with(yearly("a", 0), json!({"expires_in_seconds": 1})),
    );
    wait_for_limit(&weir, "a", 100_000);

    let block = set(&weir, yearly("a", 0));
    let plan = set(&weir, yearly("a", 9));
    assert_eq!(grpc_limit(&weir, "a"), 0);
    assert_eq!(
        (&plan["blocked_by"], &plan["replaced"]["limit"]),
        (&block["id"], &json!(100_000))
    );
    assert!(
        warning(&plan).contains("the block of `shop: user=a`"),
        "{plan}"
    );
    assert_eq!(
        ok(get(&weir, "/config?filter=blocked"))["overrides"][0]["id"],
        block["id"]
    );
}

#[test]
fn a_wide_block_beats_a_raise_unless_that_is_exempt_and_a_new_replica_logs_the_raise() {
    let redis = Redis::start();
    let start = || Weir::serve(PLANS).store(&redis.url()).start();
    let weir = start();
    let raise = set(&weir, on_path(Some("/a"), json!({"scale": 9})));
    let block = set(&weir, on_path(None, json!({"block": true})));
    assert!(!is_allowed_on(&weir, "/a"));
    assert_eq!(
        ok(get(&weir, &by_id(&raise)))["overrides"][0]["blocked_by"],
        block["id"]
    );
    start().wait_for_log(raise["id"].as_str().unwrap());

    set(
        &weir,
        on_path(Some("/a"), json!({"scale": 9, "exempt": true})),
    );
    set(&weir, on_path(Some("/b"), json!({"exempt": true})));
    assert_eq!(
        ["/a", "/b", "/c"].map(|path| is_allowed_on(&weir, path)),
        [true, true, false]
    );
    set(&weir, on_path(Some("/a"), json!({"block": true})));
    assert!(!is_allowed_on(&weir, "/a"));
}

#[test]
fn a_block_everywhere_covers_each_descriptor_that_contains_its_entries() {
    for hashed in ["false", "true"] {
        let weir = Weir::serve(PLANS).env("WEIR_HASH_VALUES", hashed).start();
        let allowed = |domain, user| {
            let descriptors = [
                descriptor("user", user),
                descriptor("user", user).and("path", "/a"),
                descriptor("path", "/a").and("user", user),
                descriptor("daily", user),
            ];
            descriptors.map(|each| weir.client().hit(domain, each.cost(0)).allowed())
        };
        set(&weir, ann(json!({"shadow": true})));
        let block = set(&weir, ann(json!({"block": true, "everywhere": true})));
        assert_eq!(warning(&block), "");
        assert_eq!(allowed("shop", "ann"), [false, false, false, true]);
        assert_eq!(
            [allowed("shop", "bob"), allowed("other", "ann")],
            [[true; 4]; 2]
        );
        // By entries, the newest goes.
        assert_eq!(
            ok(delete(&weir, "/config?domain=shop&key=user&value=ann"))["id"],
            block["id"]
        );
        assert_eq!(allowed("shop", "ann"), [true; 4]);
    }
}

#[test]
fn in_quota_mode_a_quota_with_room_lets_no_blocked_call_through() {
    let weir = Weir::serve(PLANS).arg("--quota-mode").start();
    let call = || vec![descriptor("user", "ann"), descriptor("unnamed", "a")];
    assert!(weir.client().ask("shop", call()).allowed());
    set(&weir, ann(json!({"block": true})));
    assert!(!weir.client().ask("shop", call()).allowed());
}

#[test]
fn each_limit_has_overrides_of_its_own_even_if_it_has_no_name() {
    let weir = Weir::serve(PLANS).start();
    set(
        &weir,
        ann(json!({"limit_name": "monthly", "limit": 500_000})),
    );
    set(&weir, ann(json!({"limit_name": "burst", "limit": 20})));
    assert_eq!(anns_limits(&weir), json!([20, 500_000]));

    let hidden = set(&weir, ann(json!({"scale": 2})));
    assert!(warning(&hidden).contains("takes precedence"), "{hidden}");
    let hiding = set(&weir, ann(json!({"scale": 3, "expires_in_seconds": 3600})));
    assert!(
        warning(&hiding).contains("multiplies the rule's own numbers"),
        "{hiding}"
    );
    assert_eq!(anns_limits(&weir), json!([30, 3000]));

    set(
        &weir,
        with(
            shop("unnamed", "a"),
            json!({"limit_name": "7-per-86400s", "limit": 70}),
        ),
    );
    assert_eq!(limits_of(&weir, "unnamed", "a"), json!([3, 70]));
}

#[test]
fn a_renamed_limit_keeps_its_overrides_and_one_that_is_gone_is_marked_logged_and_counted() {
    let weir = Weir::serve(PLANS).start();
    set(&weir, ann(json!({"limit_name": "monthly", "limit": 500})));
    let orphan = set(&weir, ann(json!({"limit_name": "burst", "limit": 20})));
    assert_eq!(weir.metric("weir_overrides_limit_gone", &[]), 0.0);
    let edited = PLANS
        .replace("monthly", "quota")
        .replace("burst, unit: hour", "spike, unit: day");
    weir.write("rules/rules.yaml", edited);
    eventually("the rules are reloaded", || {
        anns_limits(&weir) == json!([10, 500])
    });
    weir.wait_for_log("name a limit that the rules do not have");
    assert_eq!(weir.metric("weir_overrides_limit_gone", &[]), 1.0);
    for listed in ok(get(&weir, "/config"))["overrides"].as_array().unwrap() {
        assert_eq!(
            listed["limit_gone"] == true,
            listed["id"] == orphan["id"],
            "{listed}"
        );
    }
}

#[test]
fn an_undo_that_names_its_revision_leaves_what_others_have_set() {
    let weir = Weir::serve(RULES).start();
    let undo = |made: &Value| {
        delete(
            &weir,
            &format!("{}&expected_revision={}", by_id(made), made["revision"]),
        )
        .status
    };
    let raise = set(&weir, with(yearly("a", 9), json!({"expected_revision": 0})));
    assert!(
        raise["set_by"].as_str().unwrap().contains("127.0.0.1"),
        "{raise}"
    );
    let block = set(&weir, yearly("a", 0));
    assert_eq!([undo(&raise), undo(&raise)], [200, 409]);
    assert_eq!(grpc_limit(&weir, "a"), 0);

    let again = set(&weir, yearly("a", 0));
    assert_eq!((undo(&block), &again["id"]), (409, &block["id"]));
    let stale = json!({"expected_revision": block["revision"]});
    assert_eq!(
        post(&weir, "/config", &with(yearly("a", 0), stale.clone())).status,
        409
    );
    assert_eq!(put(&weir, "/config", &with(block, stale)).status, 409);
    assert_eq!(undo(&again), 200);
    assert_eq!(grpc_limit(&weir, "a"), 5);
}

#[test]
fn top_ups_are_summed_once_each_and_end_with_their_counters_window() {
    let weir = Weir::serve(PLANS).start();
    let top_up = |amount: u64, reference: &str| {
        set(
            &weir,
            ann(json!({"limit_name": "burst", "add": amount, "reference": reference})),
        )
    };
    let time = |listed: &Value, field: &str| {
        let time = humantime::parse_rfc3339(listed[field].as_str().unwrap()).unwrap();
        time.duration_since(std::time::UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let reset_after = || {
        let usage = ok(get(&weir, "/usage?domain=shop&key=user&value=ann"));
        usage["limits"][0]["reset_after"].as_u64().unwrap()
    };
    assert!(
        weir.client()
            .hit("shop", descriptor("user", "ann").cost(10))
            .allowed()
    );
    eventually("some of the window has passed", || reset_after() < 3599);
    let first = top_up(2, "a");
    let lasts = time(&first, "expires_at") - time(&first, "set_at");
    assert!((reset_after() - 1..3600).contains(&lasts), "{first}");

    assert_has(
        &top_up(2, "a"),
        json!({"repeated": true, "revision": first["revision"]}),
    );
    assert!(warning(&top_up(9, "a")).contains("already added 2"));
    top_up(1, "b");
    let calls = [(); 4].map(|()| check(&weir, &shop("user", "ann")).status);
    assert_eq!(calls, [200, 200, 200, 429]);
    assert_eq!(weir.logs().matches("override set").count(), 2);

    let daily = set(
        &weir,
        with(shop("daily", "a"), json!({"add": 1, "reference": "a"})),
    );
    assert_eq!(
        time(&daily, "expires_at"),
        (time(&daily, "set_at") / 86_400 + 1) * 86_400
    );
}

#[test]
fn fields_that_do_not_go_together_are_named() {
    let weir = Weir::serve(PLANS).start();
    let one = json!({"add": 1, "reference": "a"});
    for (body, field) in [
        (ann(json!({"add": 1, "limit_name": "burst"})), "reference"),
        (ann(one.clone()), "limit_name"),
        (
            ann(json!({"add": 0, "limit_name": "burst", "reference": "a"})),
            "add",
        ),
        (on_path(None, one.clone()), "expires_in_seconds"),
        (with(shop("slots", "a"), one.clone()), "expires_in_seconds"),
        (with(shop("unknown", "a"), one), "add"),
        (ann(json!({"scale": 2, "reference": "a"})), "reference"),
        (ann(json!({"block": true, "limit": 5})), "limit"),
        (ann(json!({"block": true, "exempt": true})), "exempt"),
        (with(yearly("a", 0), json!({"exempt": true})), "exempt"),
        (
            with(yearly("a", 5), json!({"everywhere": true})),
            "everywhere",
        ),
        (ann(json!({"everywhere": true})), "limit"),
    ] {
        assert_names(&post(&weir, "/config", &body), field);
    }
    assert_eq!(ok(get(&weir, "/config"))["total"], 0);
}

#[test]
fn a_block_everywhere_holds_however_its_value_comes_to_be_spelled() {
    let rules = format!(
        "{PLANS}
  - key: route
    descriptors:
      - {{ key: ip, ip_prefix: {{ v6: 64 }}, rate_limit: {{ unit: year, requests_per_unit: 5 }} }}
"
    );
    let weir = Weir::serve(&rules).start();
    let allowed = |call| weir.client().hit("shop", call).allowed();
    for (key, value) in [("user", "Ann"), ("ip", "2001:DB8::1")] {
        set(
            &weir,
            with(shop(key, value), json!({"block": true, "everywhere": true})),
        );
    }
    for address in ["2001:DB8::1", "2001:db8::1"] {
        assert!(
            !allowed(descriptor("route", "a").and("ip", address)),
            "{address}"
        );
    }

    let edited = rules.replace("requests_per_unit: 1 }", "requests_per_unit: 2 }");
    weir.write(
        "rules/rules.yaml",
        format!("normalize: {{ user: [lowercase] }}{edited}"),
    );
    eventually("the rules are reloaded", || {
        limits_of(&weir, "daily", "a") == json!([2])
    });
    assert!(!allowed(descriptor("path", "/a").and("user", "Ann")));
}
