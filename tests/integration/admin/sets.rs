//! `PUT /config/sets/NAME`: a billing system's sync.

use super::composing::{PLANS, ann, limits_of, put};
use super::*;
use crate::servers::Redis;

fn plan(user: &str, limit: u64) -> Value {
    with(
        shop("user", user),
        json!({"limit_name": "monthly", "limit": limit}),
    )
}

fn sync(weir: &Weir, name_and_query: &str, plans: &[Value]) -> Reply {
    put(
        weir,
        &format!("/config/sets/{name_and_query}"),
        &json!({"overrides": plans}),
    )
}

fn monthly(weir: &Weir) -> [Value; 4] {
    ["a", "b", "c", "d"].map(|user| limits_of(weir, "user", user)[1].take())
}

#[test]
fn a_set_becomes_its_list_and_a_dry_run_only_tells_the_difference() {
    let weir = Weir::serve(PLANS).start();
    ok(sync(
        &weir,
        "billing",
        &[plan("a", 1), plan("b", 2), plan("c", 3)],
    ));
    let unchanged = ok(get(&weir, "/config?domain=shop&key=user&value=a"));
    let next = [plan("a", 1), plan("b", 20), plan("d", 4)];
    let counts = json!({"added": 1, "changed": 1, "removed": 1, "unchanged": 1});

    let dry = ok(sync(&weir, "billing?dry_run=true", &next));
    assert_has(&dry, counts.clone());
    let limit = |place: &str| dry.pointer(&format!("/difference/{place}/limit")).unwrap();
    let places = [
        "added/0",
        "changed/0/before",
        "changed/0/after",
        "removed/0",
    ];
    assert_eq!(places.map(limit), [4, 2, 20, 3]);
    assert_eq!(monthly(&weir), [1, 2, 3, 1000]);

    assert_has(&ok(sync(&weir, "billing", &next)), counts);
    assert_eq!(monthly(&weir), [1, 20, 1000, 4]);
    assert_eq!(
        ok(get(&weir, "/config?domain=shop&key=user&value=a")),
        unchanged
    );
    assert_eq!(weir.logs().matches("set_replaced").count(), 2);
}

#[test]
fn overrides_outside_the_set_are_left_alone_and_one_set_by_hand_comes_first() {
    let weir = Weir::serve(PLANS).start();
    ok(post(&weir, "/config", &plan("a", 7)));
    ok(sync(&weir, "trials", &[plan("b", 8)]));
    let reply = ok(sync(
        &weir,
        "billing",
        &[plan("c", 3), plan("b", 2), plan("a", 1)],
    ));
    assert!(
        reply["warnings"][0]
            .as_str()
            .unwrap()
            .starts_with("overrides[2]: "),
        "{reply}"
    );
    assert_eq!(monthly(&weir), [7, 2, 3, 1000]);
    assert_eq!(ok(get(&weir, "/config?set=billing"))["matching"], 3);
    ok(sync(&weir, "billing", &[]));
    assert_eq!(monthly(&weir), [7, 8, 1000, 1000]);
}

#[test]
fn one_bad_item_refuses_the_whole_list_and_is_named() {
    let weir = Weir::serve(PLANS).start();
    ok(sync(&weir, "billing", &[plan("a", 1)]));
    for (item, field) in [
        (
            ann(json!({"limit_name": "weekly", "limit": 5})),
            "overrides[1].limit_name",
        ),
        (ann(json!({"limit": "many"})), "overrides[1].limit"),
        (
            ann(json!({"limit_name": "burst", "add": 5, "reference": "a"})),
            "overrides[1].expires_at",
        ),
        (plan("b", 3), "overrides[1]"),
        (json!(7), "overrides[1]"),
    ] {
        assert_names(&sync(&weir, "billing", &[plan("b", 2), item]), field);
    }
    assert_eq!(put(&weir, "/config/sets/billing", &json!({})).status, 400);
    assert_names(&sync(&weir, "billing?dryrun=true", &[]), "dryrun");
    assert_eq!(monthly(&weir), [1, 1000, 1000, 1000]);
}

#[test]
fn a_list_past_the_usual_body_limit_reaches_another_replica() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| Weir::serve(PLANS).store(&redis.url()).start());
    let reason = json!({"reason": "x".repeat(1000)});
    let plans: Vec<_> = (0..4500)
        .map(|user| with(plan(&user.to_string(), 9), reason.clone()))
        .collect();
    assert_eq!(ok(sync(&one, "billing", &plans))["added"], 4500);
    eventually("the other has them", || {
        ok(get(&other, "/config?page_size=1"))["total"] == 4500
    });
    assert_eq!(limits_of(&other, "user", "4499"), json!([10, 9]));
    assert_names(
        &sync(&one, "billing", &vec![json!({}); 100_001]),
        "overrides",
    );
}
