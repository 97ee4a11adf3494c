//! Redis with `?scripts=off`.

use super::cas::{Server, hit, serve, the_policy_answers_during_an_outage};
use crate::servers::{Cluster, Redis};
use crate::support::contention::two_instances_admit_exactly_the_limit;

fn without_scripts(url: String) -> String {
    url + "?scripts=off"
}

#[test]
fn two_instances_are_exact_with_only_the_documented_commands() {
    let docs = include_str!("../../../docs/stores.md");
    let acl = docs
        .lines()
        .find(|line| line.starts_with("ACL SETUSER"))
        .unwrap();
    let redis = Redis::start();
    redis.run(&acl.split(' ').collect::<Vec<_>>());
    two_instances_admit_exactly_the_limit(&without_scripts(format!(
        "redis://weir:PASSWORD@{}/1",
        redis.address()
    )));
}

#[test]
fn two_instances_are_exact_on_a_cluster() {
    let cluster = Cluster::start(3, 0);
    two_instances_admit_exactly_the_limit(&without_scripts(cluster.url()));
}

#[test]
fn it_is_killed_and_restarted_under_load() {
    let mut redis = Redis::start();
    the_policy_answers_during_an_outage(
        &without_scripts(redis.url()),
        "Redis",
        |state| match state {
            Server::Down => redis.process.kill(),
            Server::Up => redis.restart(),
        },
    );
}

#[test]
fn a_count_follows_its_slot_to_another_master() {
    let cluster = Cluster::start(3, 0);
    let weir = serve(&without_scripts(cluster.url()), 9).start();
    assert_eq!(hit(&weir, "a"), (true, 8));
    let from = cluster
        .nodes
        .iter()
        .position(|node| !node.keys().is_empty())
        .unwrap();
    let slot = cluster.nodes[from].query(&["CLUSTER", "KEYSLOT", &cluster.nodes[from].keys()[0]]);
    cluster.move_slot(slot, from, (from + 1) % 3, || {
        assert_eq!(hit(&weir, "a"), (true, 7))
    });
    assert_eq!(hit(&weir, "a"), (true, 6));
}

#[test]
fn counters_expire_and_do_not_meet_those_of_the_scripts() {
    let redis = Redis::start();
    let instances = [
        serve(&redis.url(), 5).start(),
        serve(&without_scripts(redis.url()), 5).start(),
    ];
    for left in [4, 3] {
        assert_eq!(
            instances.each_ref().map(|weir| hit(weir, "a")),
            [(true, left); 2]
        );
    }
    let key = "weir:1:fw:31536000:test|fixed_window=a";
    let [scripted, ours] =
        [key, &format!("{key}#cas")].map(|key| redis.query::<i64>(&["PEXPIRETIME", key]));
    assert!(
        (scripted..scripted + 30_000).contains(&ours),
        "{scripted}, {ours}"
    );
}
