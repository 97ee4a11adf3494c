//! A cluster whose masters die, freeze, trade slots, join and leave.

use std::time::Instant;

use super::traffic::*;
use crate::servers::{Cluster, Process, Redis};
use crate::support::wait::eventually;
use crate::support::weir::Weir;

/// Few enough that each user is hit at every stage of a test.
const USERS: usize = 10;

/// The first of three masters has these.
fn on_first_master(slot: u16) -> bool {
    slot < 16_384 / 3
}

fn addresses(cluster: &Cluster, indexes: &[usize]) -> Vec<String> {
    indexes
        .iter()
        .map(|&index| cluster.nodes[index].address())
        .collect()
}

fn error_count(node: &Redis, code: &str) -> usize {
    node.info(&format!("errorstat_{code}"))
        .strip_prefix("count=")
        .map_or(0, |count| count.parse().unwrap())
}

fn fail_first_master(what: &str, fail: fn(&mut Process)) {
    let mut cluster = Cluster::start(3, 1);
    // The one host that weir is told of is the one that fails.
    let weir =
        weir_with_short_timeout(&format!("redis+cluster://{}", cluster.nodes[0].address())).start();
    let hit = Traffic::at_risk(&weir, on_first_master);
    let others = Traffic::on_slots(weir.client(), |slot| !on_first_master(slot));
    hit.until_served();
    fail(&mut cluster.nodes[0].process);
    let failure = Instant::now();
    let promotion = promotion_of(&cluster.nodes[3]);
    hit.until_served();
    wait_for_nodes(&weir, addresses(&cluster, &[1, 2, 3]));
    others.stop().assert_exact(&cluster.nodes[1..3]);
    let hit = hit.stop();
    assert!(hit.failed() > 0);
    hit.assert_counted_once_since(failure, [&cluster.nodes[3]]);
    hit.report_recovery(what, promotion, &cluster.nodes[3]);
}

#[test]
fn a_killed_master_fails_only_its_own_keys_until_its_replica_takes_over() {
    fail_first_master("the promotion for a killed master", Process::kill);
}

#[test]
fn a_master_frozen_for_good_fails_only_its_own_keys_until_its_replica_takes_over() {
    fail_first_master("the promotion for a frozen master", |process| {
        process.freeze()
    });
}

#[test]
fn a_planned_failover_fails_no_hit() {
    let cluster = Cluster::start(3, 1);
    let weir = weir_on(&cluster.url()).start();
    let traffic = Traffic::start(weir.client(), |number| number % USERS);
    traffic.until_served();
    cluster.nodes[3].run(&["CLUSTER", "FAILOVER"]);
    wait_for_nodes(&weir, addresses(&cluster, &[1, 2, 3]));
    traffic.until_served();
    traffic.stop().assert_exact(&cluster.nodes[1..4]);
}

#[test]
fn with_its_only_master_gone_it_asks_the_replica() {
    let mut cluster = Cluster::start(1, 1);
    eventually("the master lists its replica", || {
        cluster.nodes[0].query::<Vec<Vec<redis::Value>>>(&["CLUSTER", "SLOTS"])[0].len() == 4
    });
    let weir = weir_on(&format!("redis+cluster://{}", cluster.nodes[0].address())).start();
    let traffic = Traffic::of_new_users(&weir);
    traffic.until_served();
    cluster.nodes[0].process.kill();
    traffic.until_failing();
    let takeover = Instant::now();
    cluster.nodes[1].run(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    traffic.until_served();
    traffic
        .stop()
        .assert_counted_once_since(takeover, [&cluster.nodes[1]]);
}

/// Moves those of the users' slots that started on the first master, with hits served at each
/// stage.
fn move_busy_slots(cluster: &Cluster, traffic: &Traffic, from: usize, to: usize) {
    for slot in (0..USERS).map(slot).filter(|&slot| on_first_master(slot)) {
        cluster.move_slot(slot, from, to, || traffic.until_served());
        traffic.until_served();
    }
}

#[test]
fn resharding_fails_no_hit() {
    let cluster = Cluster::start(3, 1);
    let weir = weir_on(&cluster.url()).start();
    let traffic = Traffic::start(weir.client(), |number| number % USERS);
    traffic.until_served();
    move_busy_slots(&cluster, &traffic, 0, 1);
    traffic.stop().assert_exact(&cluster.nodes[..3]);
    assert!(error_count(&cluster.nodes[0], "ASK") > 0);
}

#[test]
fn a_node_joins_and_leaves_and_no_hit_fails() {
    let mut cluster = Cluster::start(3, 0);
    let weir = weir_on(&cluster.url()).start();
    let traffic = Traffic::start(weir.client(), |number| number % USERS);
    let new = cluster.add_node();
    move_busy_slots(&cluster, &traffic, 0, new);
    wait_for_nodes(&weir, addresses(&cluster, &[0, 1, 2, new]));
    move_busy_slots(&cluster, &traffic, new, 0);
    wait_for_nodes(&weir, addresses(&cluster, &[0, 1, 2]));
    cluster.remove_node(new);
    traffic.until_served();
    traffic.stop().assert_exact(&cluster.nodes);
}

/// gravitee 17370
#[test]
fn flushed_scripts_fail_no_hit() {
    let cluster = Cluster::start(3, 1);
    let weir = weir_on(&cluster.url()).start();
    let traffic = Traffic::start(weir.client(), |number| number % USERS);
    for _ in 0..5 {
        traffic.until_served();
        cluster.nodes[0].run(&["SCRIPT", "FLUSH"]);
    }
    traffic.until_served();
    traffic.stop().assert_exact(&cluster.nodes[..3]);
    assert!(error_count(&cluster.nodes[0], "NOSCRIPT") > 5);
}

#[test]
fn cut_connections_count_no_hit_twice_and_spare_the_other_shards() {
    let cluster = Cluster::start(3, 1);
    let weir = weir_on(&cluster.url()).start();
    let hit = Traffic::on_slots(weir.client(), on_first_master);
    let others = Traffic::on_slots(weir.client(), |slot| !on_first_master(slot));
    for _ in 0..20 {
        cut_connections(&cluster.nodes[0]);
        hit.until_served();
    }
    others.stop().assert_exact(&cluster.nodes[1..3]);
    hit.stop().assert_counted_once([&cluster.nodes[0]]);
}

#[track_caller]
fn assert_reaches_every_master(weir: &Weir, cluster: &Cluster, names: Vec<String>) {
    let traffic = Traffic::of_new_users(weir);
    traffic.until_served();
    wait_for_nodes(weir, names);
    traffic.stop().assert_exact(&cluster.nodes);
    assert!(cluster.nodes.iter().all(|node| !node.keys().is_empty()));
}

/// envoyproxy/ratelimit 265
#[test]
fn a_plain_url_that_points_at_a_cluster_works() {
    let cluster = Cluster::start(3, 0);
    let weir = weir_on(&cluster.nodes[1].url()).start();
    assert_reaches_every_master(&weir, &cluster, addresses(&cluster, &[0, 1, 2]));
}

#[test]
fn nodes_may_announce_host_names_or_no_host() {
    let cluster = Cluster::start_with(
        "redis-server",
        &["--cluster-announce-hostname", "localhost"],
        3,
        0,
    );
    for (endpoint, host) in [("hostname", "localhost"), ("unknown-endpoint", "127.0.0.1")] {
        for node in &cluster.nodes {
            node.run(&["CONFIG", "SET", "cluster-preferred-endpoint-type", endpoint]);
            node.run(&["FLUSHALL"]);
        }
        let weir = weir_on(&cluster.nodes[0].url()).start();
        let names = cluster
            .nodes
            .iter()
            .map(|node| format!("{host}:{}", node.port))
            .collect();
        assert_reaches_every_master(&weir, &cluster, names);
    }
}

#[test]
fn started_with_the_cluster_down_it_uses_the_cluster_once_it_is_up() {
    let mut cluster = Cluster::start(3, 0);
    for node in &mut cluster.nodes {
        node.process.kill();
    }
    let weir = weir_on(&cluster.url()).start();
    wait_for_outage(&weir, "cannot connect");
    for node in &mut cluster.nodes {
        node.restart();
    }
    let client = weir.client();
    eventually("every shard serves", || {
        (0..USERS).all(|user| served(&client, user))
    });
    wait_for_nodes(&weir, addresses(&cluster, &[0, 1, 2]));
}

#[test]
fn a_cluster_url_that_points_at_a_single_redis_names_the_mistake() {
    let redis = Redis::start();
    let weir = weir_on(&format!("redis+cluster://{}", redis.address())).start();
    wait_for_outage(&weir, "it is not a cluster; use redis://");
}

/// envoyproxy/ratelimit 297
#[test]
fn a_plain_urls_host_may_leave_its_cluster_and_become_a_single_server() {
    for others_stay in [true, false] {
        let mut cluster = Cluster::start(3, 0);
        let weir = weir_on(&cluster.nodes[0].url()).start();
        let traffic = Traffic::of_new_users(&weir);
        wait_for_nodes(&weir, addresses(&cluster, &[0, 1, 2]));
        let killed = if others_stay { 1 } else { 3 };
        for node in &mut cluster.nodes[..killed] {
            node.process.kill();
        }
        let single = Redis::start_on(cluster.nodes[0].port, "redis-server", "", &[]);
        wait_for_nodes(&weir, [single.address()]);
        let switch = Instant::now();
        traffic.until_served();
        traffic.stop().assert_counted_once_since(switch, [&single]);
    }
}
