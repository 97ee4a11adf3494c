//! A master that Sentinel replaces.

use std::time::Instant;

use super::traffic::*;
use crate::servers::{Process, Redis, Sentinels};
use crate::support::wait::eventually;

fn fail_master(what: &str, fail: fn(&mut Process)) {
    let mut group = Sentinels::start();
    let weir = weir_with_short_timeout(&group.url()).start();
    let traffic = Traffic::at_risk(&weir, |_| true);
    traffic.until_served();
    let [master, replica] = &mut group.servers;
    fail(&mut master.process);
    let failure = Instant::now();
    let promotion = promotion_of(replica);
    traffic.until_served();
    wait_for_nodes(&weir, [replica.address()]);
    let hits = traffic.stop();
    hits.assert_counted_once_since(failure, [&*replica]);
    hits.report_recovery(what, promotion, replica);
}

#[test]
fn a_killed_master_is_replaced() {
    fail_master("Sentinel's promotion for a killed master", Process::kill);
}

#[test]
fn a_frozen_master_is_replaced() {
    fail_master("Sentinel's promotion for a frozen master", |process| {
        process.freeze()
    });
}

#[test]
fn a_planned_failover_is_followed_while_the_old_master_still_takes_writes() {
    let group = Sentinels::start();
    let [old, new] = &group.servers;
    // The Sentinels cannot demote it, so only asking them can show that it was replaced.
    old.run(&["ACL", "SETUSER", "default", "-replicaof", "-slaveof"]);
    let weir = weir_on(&group.url()).start();
    let traffic = Traffic::of_new_users(&weir);
    traffic.until_served();
    eventually("a failover starts", || {
        group.sentinels[0]
            .try_query::<()>(&["SENTINEL", "FAILOVER", "main"])
            .is_ok()
    });
    let promotion = promotion_of(new);
    eventually("every worker has left the old master", || {
        !old.query::<String>(&["CLIENT", "LIST"])
            .contains("cmd=eval")
    });
    wait_for_nodes(&weir, [new.address()]);
    traffic.until_served();
    let followed = Instant::now();
    traffic.until_served();
    let hits = traffic.stop();
    assert!(old.is_master());
    hits.assert_counted_once_since(followed, [new]);
    hits.report_recovery("Sentinel's planned promotion", promotion, new);
}

#[test]
fn losing_the_sentinels_fails_no_hit() {
    let mut group = Sentinels::start();
    group.sentinels[0].process.kill();
    group.sentinels[1].process.freeze();
    let weir = weir_on(&group.url()).start();
    let traffic = Traffic::of_new_users(&weir);
    traffic.until_served();
    group.sentinels[2].process.kill();
    eventually("weir has lost them", || {
        weir.logs().matches("Sentinel is down").count() >= 2
    });
    traffic.until_served();
    traffic.stop().assert_exact([&group.servers[0]]);
    assert_eq!(weir.get("/health").status, 200);
}

#[test]
fn the_sentinels_have_a_login_of_their_own() {
    let master = Redis::start_with("redis-server", &["--requirepass", "for-data"]);
    let users = "user default off\nuser watcher on >for-sentinels +sentinel|master \
        +sentinel|get-master-addr-by-name\n";
    let sentinel = Redis::sentinel(
        &master,
        &format!("sentinel auth-pass main for-data\n{users}"),
    );
    let url = |name: &str| format!("redis+sentinel://:for-data@{}/{name}", sentinel.address());
    let watcher = |name: &str| weir_on(&url(name)).flag("--store-sentinel-user", "watcher");

    assert_every_algorithm_counts(
        &watcher("main")
            .env("WEIR_STORE_SENTINEL_PASSWORD", "for-sentinels")
            .start(),
    );
    let no_login = weir_on(&url("main")).start();
    wait_for_outage(
        &no_login,
        &format!(
            "Sentinel at {}: it refused PING: it wants a password",
            sentinel.address()
        ),
    );
    let misnamed = watcher("other")
        .file("secret", "for-sentinels")
        .flag("--store-sentinel-password-file", "secret");
    wait_for_outage(&misnamed.start(), "it knows no master named other");
}
