//! Reading and clearing counters.

use std::thread::sleep;
use std::time::Duration;

use super::*;
use crate::servers::Cluster;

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
