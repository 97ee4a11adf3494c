//! The store loses long counters and lockouts, and the replicas put them back.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::servers::{Cluster, Memcached, Redis};
use crate::support::api::{get, ok, post, shop};
use crate::support::wait::{eventually, eventually_some, wait_for_time_in_window};
use crate::support::weir::{Launch, Weir};
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - { key: fixed, rate_limit: { unit: day, requests_per_unit: 100 } }
  - { key: first, rate_limit: { unit: day, requests_per_unit: 100, align: first_hit } }
  - { key: log, rate_limit: { unit: year, requests_per_unit: 100, algorithm: sliding_log } }
  - { key: sliding, rate_limit: { unit: year, requests_per_unit: 100, algorithm: sliding_counter } }
  - { key: bucket, rate_limit: { unit: year, requests_per_unit: 100, algorithm: token_bucket } }
  - { key: period, rate_limit: { unit: year, requests_per_unit: 100, algorithm: billing_period } }
  - { key: login, rate_limit: { unit: minute, requests_per_unit: 1, lockout: [1h] } }
";
const RATES: [&str; 6] = ["fixed", "first", "log", "sliding", "bucket", "period"];

fn launch(url: &str) -> Launch {
    wait_for_time_in_window(Duration::from_secs(86_400), Duration::from_secs(120));
    Weir::serve(RULES).store(url)
}

fn replica(url: &str) -> Weir {
    let weir = launch(url).start();
    weir.wait_until_ready();
    weir
}

fn spend(weir: &Weir, key: &str, value: &str, cost: u64) -> (bool, u32) {
    let hit = descriptor(key, value).cost(cost);
    weir.client().hit("shop", hit).verdict()
}

/// A fixed window's count, read past weir, so that no replica meets the key.
fn stored(redis: &Redis, value: &str) -> Option<u64> {
    let key = format!("weir:1:fw:86400:shop|fixed={value}");
    redis.try_query(&["GET", &key]).ok().flatten()
}

/// Waits until each replica has seen its canary after all that it has heard so far.
fn wait_for_looks(redis: &Redis, canary: &str) {
    wait_for_calls(redis, canary, 4);
}

/// Waits for this many more script calls on a key.
fn wait_for_calls(redis: &Redis, key: &str, count: usize) {
    let mut monitor = redis.connection().unwrap();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    monitor
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    let mut calls = 0;
    while calls < count {
        let command = format!("{:?}", monitor.recv_response().unwrap());
        calls += usize::from(command.contains("EVALSHA") && command.contains(key));
    }
}

fn assert_reported(weir: &Weir) {
    weir.wait_for_log("the store has lost data");
    assert!(weir.metric("weir_store_data_loss_total", &[]) >= 1.0);
    assert_eq!(weir.get("/health").json()["status"], "degraded");
}

#[test]
fn a_spent_quota_and_a_lockout_deny_the_first_call_after_an_empty_restart() {
    let mut redis = Redis::start();
    let weir = replica(&redis.url());
    for key in RATES {
        assert_eq!(spend(&weir, key, "a", 100), (true, 0));
    }
    eventually("the user is locked out", || {
        !spend(&weir, "login", "a", 1).0
    });
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.restart();
    for key in RATES.into_iter().chain(["login"]) {
        assert!(!spend(&weir, key, "a", 1).0, "{key}");
    }
    let newcomer = replica(&redis.url());
    for key in RATES {
        eventually("the count is back", || spend(&newcomer, key, "a", 0).1 == 0);
    }
    eventually("the lockout is back", || {
        !spend(&newcomer, "login", "a", 0).0
    });
    assert_reported(&weir);
}

#[test]
fn racing_replicas_put_back_the_newest_count_once_under_what_was_admitted_since() {
    let redis = Redis::start();
    let weirs = [(); 3].map(|()| replica(&redis.url()));
    let users: Vec<_> = (0..50).map(|user| user.to_string()).collect();
    for user in &users {
        assert_eq!(spend(&weirs[0], "fixed", user, 30), (true, 70));
        assert_eq!(spend(&weirs[1], "fixed", user, 20), (true, 50));
    }
    // The first replica knows of neither.
    for user in ["reset", "refunded"] {
        spend(&weirs[0], "fixed", user, 80);
    }
    ok(post(&weirs[1], "/reset", &shop("fixed", "reset")));
    let refund = descriptor("fixed", "refunded").refund(10);
    weirs[1].client().hit("shop", refund);
    wait_for_looks(&redis, "weir:1:canary:0");

    // The third replica knows nothing, and admits calls before the others can notice.
    for weir in &weirs[..2] {
        weir.signal(Signal::SIGSTOP);
    }
    redis.run(&["FLUSHALL"]);
    for user in &users {
        assert_eq!(spend(&weirs[2], "fixed", user, 7), (true, 93));
    }
    for weir in &weirs[..2] {
        weir.signal(Signal::SIGCONT);
    }
    weirs[1].wait_for_log("the counters that this replica remembers are back");
    for weir in &weirs[..2] {
        assert_reported(weir);
    }
    wait_for_looks(&redis, "weir:1:canary:0");
    for user in &users {
        assert_eq!(stored(&redis, user), Some(57), "{user}");
    }
    assert_eq!(stored(&redis, "reset"), None);
    assert_eq!(stored(&redis, "refunded"), Some(70));
}

#[test]
fn a_first_hit_window_that_is_put_back_ends_when_it_would_have() {
    let redis = Redis::start();
    let key = "weir:1:fw:86400f:shop|first=a";
    redis.run(&["SET", key, "99", "EX", "600"]);
    let weir = replica(&redis.url());
    assert_eq!(spend(&weir, "first", "a", 1), (true, 0));
    redis.run(&["DEL", key]);
    eventually("it is spent again", || !spend(&weir, "first", "a", 1).0);
    eventually("the window has its end", || {
        (1..=600).contains(&redis.query::<i64>(&["TTL", key]))
    });
}

#[test]
fn a_reset_or_a_refund_through_another_replica_is_not_taken_for_a_loss() {
    let redis = Redis::start();
    let [first, second] = [(); 2].map(|()| replica(&redis.url()));
    for key in RATES {
        for user in ["reset", "refunded"] {
            assert_eq!(spend(&first, key, user, 90), (true, 10));
        }
        ok(post(&second, "/reset", &shop(key, "reset")));
        let refund = descriptor(key, "refunded").refund(90);
        second.client().hit("shop", refund);
    }
    eventually("each has left its note", || {
        let notes = redis.keys().into_iter().filter(|key| key.contains(":rr:"));
        notes.count() >= 2 * RATES.len()
    });
    for key in RATES {
        for user in ["reset", "refunded"] {
            assert_eq!(spend(&first, key, user, 20), (true, 80), "{key}, {user}");
            assert_eq!(spend(&first, key, user, 1), (true, 79), "{key}, {user}");
        }
    }
    assert_eq!(first.metric("weir_store_data_loss_total", &[]), 0.0);
}

#[test]
fn a_counter_that_a_flood_evicts_is_put_back_when_it_is_next_met() {
    let policy = ["--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru"];
    let redis = Redis::start_with("redis-server", &policy);
    let weir = replica(&redis.url());
    assert_eq!(spend(&weir, "fixed", "a", 100), (true, 0));
    let filler = "x".repeat(50_000);
    let mut number = 0;
    eventually("the counter is evicted", || {
        for _ in 0..20 {
            number += 1;
            redis.run(&["SET", &format!("other:{number}"), &filler, "EX", "600"]);
        }
        redis.query::<u8>(&["EXISTS", "weir:1:fw:86400:shop|fixed=a"]) == 0
    });
    redis.run(&["CONFIG", "SET", "maxmemory", "64mb"]);
    assert!(!spend(&weir, "fixed", "a", 1).0);
    eventually("the count is back", || stored(&redis, "a") == Some(100));
    assert_reported(&weir);
}

#[test]
fn a_counter_can_be_evicted_again_and_again() {
    let redis = Redis::start();
    let weir = replica(&redis.url());
    for used in [30, 60, 90] {
        assert_eq!(spend(&weir, "fixed", "a", 30), (true, 100 - used));
        wait_for_looks(&redis, "weir:1:canary:0");
        redis.run(&["DEL", "weir:1:fw:86400:shop|fixed=a"]);
        spend(&weir, "fixed", "a", 0);
        eventually("it is back", || stored(&redis, "a") == Some(used.into()));
    }
}

#[test]
fn a_failover_to_a_copy_that_lagged_loses_no_count_and_undoes_no_reset() {
    let mut redis = Redis::start();
    let weir = replica(&redis.url());
    for user in ["idle", "busy", "reset"] {
        spend(&weir, "fixed", user, 40);
    }
    wait_for_looks(&redis, "weir:1:canary:0");
    // To weir, an old snapshot is the same as a copy that lagged.
    redis.run(&["SAVE"]);
    spend(&weir, "fixed", "busy", 15);
    spend(&weir, "fixed", "new", 5);
    ok(post(&weir, "/reset", &shop("fixed", "reset")));
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.restart();
    weir.wait_for_log("the counters that this replica remembers are back");
    let counts = ["idle", "busy", "new", "reset"].map(|user| stored(&redis, user));
    assert_eq!(counts, [Some(40), Some(55), Some(5), None]);
    weir.wait_for_log("has lost its latest writes");
}

#[test]
fn a_hold_that_spans_a_loss_costs_what_its_settle_says() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| replica(&redis.url()));
    let call = |weir: &Weir, user, stage, cost| {
        let call = descriptor("fixed", user).and(stage, user).cost(cost);
        assert!(weir.client().hit("shop", call).allowed());
    };
    for user in ["early", "late"] {
        spend(&one, "fixed", user, 10);
        call(&one, user, "weir.hold", 50);
    }
    wait_for_looks(&redis, "weir:1:canary:0");
    one.signal(Signal::SIGSTOP);
    redis.run(&["FLUSHALL"]);
    call(&other, "early", "weir.settle", 20);
    one.signal(Signal::SIGCONT);
    one.wait_for_log("the counters that this replica remembers are back");
    call(&other, "late", "weir.settle", 20);
    eventually("each has paid 30", || {
        ["early", "late"].map(|user| stored(&redis, user)) == [Some(30); 2]
    });
}

#[test]
fn a_settle_after_a_loss_gives_its_estimate_back_under_every_algorithm() {
    let redis = Redis::start();
    let weir = replica(&redis.url());
    let call = |key, stage, cost| {
        let call = descriptor(key, "a").and(stage, "id").cost(cost);
        assert!(weir.client().hit("shop", call).allowed());
    };
    for key in RATES {
        call(key, "weir.hold", 50);
    }
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.run(&["FLUSHALL"]);
    weir.wait_for_log("the counters that this replica remembers are back");
    for key in RATES {
        call(key, "weir.settle", 20);
        eventually(key, || spend(&weir, key, "a", 0).1 >= 79);
        assert!(spend(&weir, key, "a", 0).1 <= 80, "{key}");
    }
}

#[test]
fn what_an_outage_admits_and_refunds_is_written_back_on_top_of_what_was_lost() {
    let mut redis = Redis::start();
    let weir = replica(&redis.url());
    spend(&weir, "fixed", "spender", 10);
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.run(&["SAVE"]);
    spend(&weir, "fixed", "spender", 40);
    spend(&weir, "fixed", "refunded", 80);
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.process.kill();
    assert!(spend(&weir, "fixed", "spender", 20).0);
    let refund = descriptor("fixed", "refunded").refund(30);
    assert!(weir.client().hit("shop", refund).allowed());
    redis.restart();
    eventually("both are written back", || {
        ["spender", "refunded"].map(|user| stored(&redis, user)) == [Some(70), Some(50)]
    });
}

#[test]
fn a_reset_outlasts_the_replica_that_made_it() {
    let redis = Redis::start();
    let [stays, leaves] = [(); 2].map(|()| replica(&redis.url()));
    for user in ["kept", "reset"] {
        spend(&stays, "fixed", user, 100);
    }
    ok(post(&leaves, "/reset", &shop("fixed", "reset")));
    eventually("the reset is noted", || {
        redis.keys().iter().any(|key| key.contains(":rr:"))
    });
    drop(leaves);
    // The other replica reads its idle counters again.
    wait_for_calls(&redis, "fixed=reset", 1);
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.run(&["FLUSHALL"]);
    stays.wait_for_log("the counters that this replica remembers are back");
    let counts = ["kept", "reset"].map(|user| stored(&redis, user));
    assert_eq!(counts, [Some(100), None]);
}

#[test]
fn an_edit_gives_nothing_away_while_the_store_is_frozen() {
    let redis = Redis::start();
    let weir = launch(&redis.url()).flag("--store-timeout", "3s").start();
    weir.wait_until_ready();
    spend(&weir, "fixed", "spent", 100);
    spend(&weir, "fixed", "half", 50);
    let edited = RULES.replace(
        "key: fixed, rate_limit: {",
        "key: fixed, rate_limit: { algorithm: sliding_log,",
    );
    weir.write("rules/rules.yaml", edited);
    eventually("the rules are reloaded", || {
        let usage = ok(get(&weir, "/usage?domain=shop&key=fixed&value=other"));
        usage["algorithm"] == "sliding_log"
    });
    redis.process.freeze();
    assert_eq!(spend(&weir, "fixed", "spent", 1), (false, 0));
    assert_eq!(spend(&weir, "fixed", "half", 1), (true, 49));
}

#[test]
fn a_real_replica_that_lagged_takes_over_and_gets_what_it_missed() {
    let mut cluster = Cluster::start(1, 1);
    let weirs = [(); 2].map(|()| replica(&cluster.url()));
    for user in ["idle", "busy", "reset"] {
        spend(&weirs[0], "fixed", user, 40);
    }
    let canary = "weir:1:canary:0";
    wait_for_looks(&cluster.nodes[0], canary);
    assert_eq!(cluster.nodes[0].query::<u64>(&["WAIT", "1", "900"]), 1);

    // The copy is cut off, and cannot log in again.
    cluster.nodes[1].run(&["CONFIG", "SET", "masterauth", "wrong"]);
    cluster.nodes[1].run(&["CONFIG", "SET", "masteruser", "nobody"]);
    cluster.nodes[0].run(&["CLIENT", "KILL", "TYPE", "replica"]);
    spend(&weirs[0], "fixed", "busy", 10);
    spend(&weirs[1], "fixed", "busy", 5);
    spend(&weirs[1], "fixed", "new", 5);
    ok(post(&weirs[1], "/reset", &shop("fixed", "reset")));
    wait_for_looks(&cluster.nodes[0], canary);
    cluster.nodes[0].process.kill();
    cluster.nodes[1].run(&["CLUSTER", "FAILOVER", "TAKEOVER"]);

    for weir in &weirs {
        weir.wait_for_log("has lost its latest writes");
    }
    let counts = || ["idle", "busy", "new", "reset"].map(|it| stored(&cluster.nodes[1], it));
    eventually("the new master has what it missed", || {
        counts() == [Some(40), Some(55), Some(5), None]
    });
    assert_eq!(spend(&weirs[0], "fixed", "busy", 1), (true, 44));
}

#[test]
fn one_node_of_a_cluster_gets_its_counters_back_and_the_others_keep_theirs() {
    let cluster = Cluster::start(3, 0);
    let weirs = [(); 2].map(|()| replica(&cluster.url()));
    let users: Vec<_> = (0..60).map(|user| user.to_string()).collect();
    for user in &users {
        for weir in &weirs {
            spend(weir, "fixed", user, 25);
        }
    }
    let node = &cluster.nodes[1];
    let canary = || node.query::<Vec<String>>(&["KEYS", "*:canary:*"]).pop();
    eventually("the node has a canary", || canary().is_some());
    wait_for_looks(node, &canary().unwrap());
    node.run(&["FLUSHALL"]);
    let count = |user: &String| cluster.nodes.iter().find_map(|node| stored(node, user));
    eventually("all are back", || {
        users.iter().all(|it| count(it).is_some())
    });
    for weir in &weirs {
        assert_reported(weir);
    }
    wait_for_looks(node, &canary().unwrap());
    assert!(users.iter().all(|user| count(user) == Some(50)));
}

#[test]
fn a_node_that_took_over_the_slots_of_another_gets_each_count_back_once() {
    let cluster = Cluster::start(2, 0);
    let weir = replica(&cluster.url());
    let users: Vec<_> = (0..20).map(|user| user.to_string()).collect();
    for user in &users {
        spend(&weir, "fixed", user, 30);
    }
    let canary_of = |node: usize| {
        eventually_some("it has a canary", || {
            let canaries = cluster.nodes[node].query::<Vec<String>>(&["KEYS", "*:canary:*"]);
            canaries.into_iter().min()
        })
    };
    let slot = cluster.nodes[1].query(&["CLUSTER", "KEYSLOT", &canary_of(1)]);
    let own = canary_of(0);
    cluster.move_slot(slot, 1, 0, || {});
    let moved_on = canary_of(1);
    wait_for_looks(&cluster.nodes[1], &moved_on);
    wait_for_looks(&cluster.nodes[0], &canary_of(0).min(own));
    cluster.nodes[0].run(&["FLUSHALL"]);
    weir.wait_for_log("the counters that this replica remembers are back");
    wait_for_looks(&cluster.nodes[1], &moved_on);
    let count = |user: &String| cluster.nodes.iter().find_map(|node| stored(node, user));
    assert!(users.iter().all(|user| count(user) == Some(30)));
    assert_eq!(
        cluster.nodes[0]
            .query::<Vec<String>>(&["KEYS", "*:canary:*"])
            .len(),
        1
    );
}

#[test]
fn a_restart_that_keeps_the_data_is_no_loss() {
    let mut redis = Redis::start_with("redis-server", &["--appendonly", "yes"]);
    let weir = replica(&redis.url());
    spend(&weir, "fixed", "a", 40);
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.restart();
    wait_for_looks(&redis, "weir:1:canary:0");
    assert_eq!(stored(&redis, "a"), Some(40));
    assert_eq!(weir.metric("weir_store_data_loss_total", &[]), 0.0);
}

#[test]
fn a_canary_that_is_lost_alone_doubles_nothing() {
    let redis = Redis::start();
    let weir = replica(&redis.url());
    spend(&weir, "fixed", "a", 40);
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.run(&["DEL", "weir:1:canary:0"]);
    wait_for_looks(&redis, "weir:1:canary:0");
    assert_eq!(stored(&redis, "a"), Some(40));
}

#[test]
fn memcached_gets_its_counters_back() {
    let mut memcached = Memcached::start();
    let weir = replica(&memcached.url());
    assert_eq!(spend(&weir, "fixed", "a", 60), (true, 40));
    memcached.restart();
    let newcomer = replica(&memcached.url());
    eventually("it is back", || {
        spend(&weir, "fixed", "a", 0);
        spend(&newcomer, "fixed", "a", 0).1 == 40
    });
    assert_reported(&weir);
}

#[test]
fn without_restoring_a_loss_is_still_reported() {
    let redis = Redis::start();
    let weir = launch(&redis.url()).arg("--restore=false").start();
    assert_eq!(spend(&weir, "fixed", "a", 100), (true, 0));
    wait_for_looks(&redis, "weir:1:canary:0");
    redis.run(&["FLUSHALL"]);
    assert_reported(&weir);
    assert_eq!(spend(&weir, "fixed", "a", 1), (true, 99));
}
