//! Reading and clearing counters.

use std::thread::sleep;
use std::time::Duration;

use super::*;
use crate::servers::{Cluster, Redis};
use crate::support::wire::YEAR;

#[test]
fn usage_is_read_without_spending_it() {
    let weir = Weir::serve(RULES).start();
    ok(check(&weir, &with(client("a/b c"), json!({"cost": 2}))));
    for path in [
        "/stats/a%2Fb%20c?endpoint=/search",
        "/usage?client_id=a%2Fb+c&endpoint=%2Fsearch",
        "/usage?domain=default&key=client_id&value=a/b+c&key=endpoint&value=/search",
    ] {
        assert_has(
            &ok(get(&weir, path)),
            json!({"client_id": "a/b c", "requests_in_window": 2, "remaining": 1}),
        );
    }
    assert_has(
        &ok(get(&weir, "/stats/new?endpoint=/")),
        json!({"requests_in_window": 0, "remaining": 3}),
    );
    assert_eq!(weir.metric("weir_decisions_total", &[]), 1.0);
}

#[test]
fn a_bad_query_names_its_parameter() {
    let weir = Weir::serve(RULES).start();
    for (path, field) in [
        ("/stats/a", "endpoint"),
        ("/stats/%FF?endpoint=/", "client_id"),
        ("/stats/a?endpoint=/&endpoint=/", "endpoint"),
        ("/stats/a?endpoint=/&domain=shop", "domain"),
        ("/usage", "client_id"),
        ("/usage?domain=shop", "key"),
        ("/usage?domain=shop&key=user", "value"),
        ("/usage?key=user&value=a", "domain"),
    ] {
        assert_names(&get(&weir, path), field);
    }
    assert_eq!(get(&weir, "/usage?client_id=%FF&endpoint=/").status, 400);
}

#[test]
fn a_reset_is_logged_and_says_whether_there_was_anything_to_clear() {
    let weir = Weir::serve(RULES).start();
    assert_eq!(
        check(&weir, &with(client("a\nb"), json!({"cost": 9}))).status,
        429
    );
    assert_has(
        &ok(post(&weir, "/reset", &client("a\nb"))),
        json!({"cleared": true, "remaining": 3}),
    );
    assert_eq!(ok(check(&weir, &client("a\nb")))["remaining"], 2);
    assert!(
        weir.logs()
            .lines()
            .any(|line| line.contains("counters reset") && line.contains(r#""a\nb""#))
    );
    assert_eq!(
        ok(post(&weir, "/reset", &shop("other", "a")))["cleared"],
        false
    );
}

/// Thread 191 of envoyproxy/ratelimit.
#[test]
fn one_second_after_a_reset_every_replica_sees_it_and_other_users_are_unchanged() {
    let cluster = Cluster::start(3, 0);
    let replicas = [(); 2].map(|()| {
        Weir::serve(RULES)
            .store(&cluster.url())
            .flag("--workers", "2")
            .start()
    });
    let clients = replicas.each_ref().map(Weir::client);
    clients[0].hit("shop", descriptor("user", "b").cost(2));
    for (user, next) in [("a", &clients[0]), ("a2", &clients[1])] {
        assert_eq!(
            clients[0]
                .hit("shop", descriptor("user", user).cost(5))
                .verdict(),
            (true, 0)
        );
        // Both replicas now have the denial in their caches.
        for client in &clients {
            assert!(!client.hit("shop", descriptor("user", user)).allowed());
        }
        ok(post(&replicas[0], "/reset", &shop("user", user)));
        sleep(Duration::from_secs(1));
        assert_eq!(
            next.hit("shop", descriptor("user", user)).verdict(),
            (true, 4)
        );
    }
    assert_eq!(
        clients[1].hit("shop", descriptor("user", "b")).verdict(),
        (true, 2)
    );
}

#[test]
fn a_reset_clears_a_requests_own_limit_of_several_units() {
    let weir = Weir::serve(RULES).start();
    let mut call = descriptor("other", "a").overridden(1, YEAR);
    call.limit.as_mut().unwrap().unit_multiplier = Some(3);
    let allowed = || weir.client().hit("shop", call.clone()).allowed();
    assert_eq!([allowed(), allowed()], [true, false]);
    let subject = json!({"domain": "shop", "entries": [{"key": "other", "value": "a"}]});
    ok(post(&weir, "/reset", &subject));
    assert!(allowed());
}

#[test]
fn what_a_requests_own_limit_counted_is_shown_and_reset() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES).store(&redis.url()).start();
    // The first rule is by the hour, and the second subject has none.
    let subjects = [
        ("default", "client_id", "endpoint"),
        ("shop", "other", "path"),
    ];
    for (domain, first, second) in subjects {
        let call = || descriptor(first, "a").and(second, "/").overridden(2, YEAR);
        let allowed = || weir.client().hit(domain, call()).allowed();
        assert_eq!([(); 3].map(|()| allowed()), [true, true, false]);
        let usage = || {
            ok(get(
                &weir,
                &format!("/usage?domain={domain}&key={first}&value=a&key={second}&value=/"),
            ))
        };
        assert_has(
            &usage()["request_limits"][0],
            json!({"window_seconds": YEAR_SECONDS, "requests_in_window": 2}),
        );

        let subject = json!({"domain": domain, "entries": usage()["entries"]});
        assert_eq!(ok(post(&weir, "/reset", &subject))["cleared"], true);
        assert_eq!(usage().get("request_limits"), None);
        eventually("it is let in", allowed);
    }
}

#[test]
fn a_reset_of_one_limit_leaves_the_others_and_one_under_a_block_clears_the_plans_counter() {
    let weir = Weir::serve(super::composing::PLANS).start();
    let ann = super::composing::ann;
    let used =
        |usage: Value| [0, 1].map(|index| usage["limits"][index]["requests_in_window"].clone());
    ok(check(&weir, &ann(json!({"cost": 4}))));
    assert_eq!(
        used(ok(post(
            &weir,
            "/reset",
            &ann(json!({"limit_name": "burst"}))
        ))),
        [0, 4]
    );
    assert_names(
        &post(&weir, "/reset", &ann(json!({"limit_name": "weekly"}))),
        "limit_name",
    );

    ok(post(&weir, "/config", &yearly("ann", 9)));
    assert_eq!(ok(check(&weir, &ann(json!({"cost": 9}))))["remaining"], 0);
    ok(post(&weir, "/config", &ann(json!({"block": true}))));
    ok(post(&weir, "/reset", &ann(json!({}))));
    ok(delete(&weir, "/config?domain=shop&key=user&value=ann"));
    assert_eq!(ok(check(&weir, &ann(json!({}))))["remaining"], 8);
}
