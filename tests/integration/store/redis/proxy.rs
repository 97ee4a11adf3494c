//! Redis behind twemproxy.

use super::traffic::*;
use crate::servers::{Nutcracker, Redis, free_port};

#[test]
fn hits_are_counted_exactly_behind_a_proxy_with_a_password() {
    let servers = [(); 2].map(|()| {
        let mut redis = Redis::start_with("redis-server", &["--requirepass", "secret"]);
        redis.password = Some("secret".into());
        redis
    });
    let proxy = Nutcracker::start(&servers, Some("secret"));
    let weir = weir_on(&proxy.url().replace("://", "://:secret@")).start();
    let traffic = Traffic::start(weir.client(), |number| number % 20);
    for server in &servers {
        traffic.until_served();
        server.run(&["SCRIPT", "FLUSH"]);
    }
    traffic.until_served();
    traffic.stop().assert_exact(&servers);
    assert!(servers.iter().all(|server| !server.keys().is_empty()));
    assert_every_algorithm_counts(&weir);
    assert!(!weir.logs().contains("Redis is down"));
}

#[test]
fn a_dead_or_demoted_server_behind_a_proxy_fails_only_its_own_keys() {
    let mut servers = [Redis::start(), Redis::start()];
    let proxy = Nutcracker::start(&servers, None);
    let weir = weir_on(&proxy.url()).start();
    let client = weir.client();
    assert!((0..20).all(|user| served(&client, user)));
    let [on_first, on_second] = servers.each_ref().map(|server| {
        (0..20)
            .find(|&user| server.keys().contains(&key(user)))
            .unwrap()
    });
    let hit = Traffic::start(weir.client(), move |_| on_first);
    let others = Traffic::start(weir.client(), move |_| on_second);

    servers[0].run(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]);
    hit.until_failing();
    servers[0].process.kill();
    hit.until_failing();
    servers[0].restart();
    hit.until_served();
    assert_eq!(others.stop().failed(), 0);
}

#[test]
fn what_a_proxy_cannot_do_is_named() {
    let servers = [Redis::start()];
    let proxy = Nutcracker::start(&servers, None);
    wait_for_outage(
        &weir_on(&format!("{}?db=1", proxy.url())).start(),
        "a proxy may have database 0 only",
    );
}
