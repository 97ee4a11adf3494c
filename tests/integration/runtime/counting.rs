//! What a call costs and which counter pays, over gRPC, on the memory store and on Redis.

use std::time::Duration;

use crate::servers::{Cluster, Redis};
use crate::support::contention::{
    ALGORITHMS, rule_per_algorithm, two_instances_admit_exactly_the_limit,
};
use crate::support::grpc::Client;
use crate::support::wait::wait_for_time_in_window;
use crate::support::weir::Weir;
use crate::support::wire::{MINUTE, OK, OVER_LIMIT, Override, Request, YEAR, descriptor, request};

const RULES: &str = "
domain: test
descriptors:
  - { key: user, rate_limit: { unit: year, requests_per_unit: 10 } }
  - { key: strict, rate_limit: { unit: year, requests_per_unit: 10, overdraft: refuse } }
  - { key: budget, rate_limit: { unit: year, requests_per_unit: 1000 } }
  - { key: bucket, rate_limit: { unit: year, requests_per_unit: 1000, algorithm: token_bucket, overdraft: charge } }
  - { key: closed, rate_limit: { unit: year, requests_per_unit: 0 } }
  - { key: each, value: 'files/*', rate_limit: { unit: year, requests_per_unit: 2 } }
  - { key: all, value: 'files/*', share_threshold: true, rate_limit: { unit: year, requests_per_unit: 2 } }
  - { key: shadow, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
  - { key: free, rate_limit: { unlimited: true } }
  - { key: plan, rate_limit: { unit: year, requests_per_unit: 2, name: basic } }
  - { key: upgrade, rate_limit: { unit: year, requests_per_unit: 50, replaces: [{ name: basic }] } }
  - { key: half_minute, rate_limit: { unit: second, unit_multiplier: 30, requests_per_unit: 60, align: first_hit } }
";

fn on_each_store(rules: &str, test: impl Fn(&Client)) {
    on_each_store_with(rules, "--all-or-nothing", test);
}

/// Where calls count as in the Go service.
fn on_each_store_like_go(rules: &str, test: impl Fn(&Client)) {
    on_each_store_with(rules, "--all-or-nothing=false", test);
}

fn on_each_store_with(rules: &str, flag: &str, test: impl Fn(&Client)) {
    let redis = Redis::start();
    for store in ["memory://".to_owned(), redis.url()] {
        println!("on {store}");
        let weir = Weir::serve(rules)
            .store(&store)
            .flag("--on-store-failure", "error")
            .arg(flag)
            .start();
        test(&weir.client());
    }
}

#[test]
fn two_instances_on_one_redis_admit_exactly_the_limit() {
    let redis = Redis::start();
    two_instances_admit_exactly_the_limit(&redis.url());
}

#[test]
fn two_instances_on_a_cluster_admit_exactly_the_limit() {
    let cluster = Cluster::start(3, 0);
    two_instances_admit_exactly_the_limit(&cluster.url());
}

#[test]
fn the_cost_is_the_descriptors_else_the_requests_else_one() {
    on_each_store(RULES, |client| {
        let call = |hits_addend, user| {
            client
                .call(&Request {
                    hits_addend,
                    ..request("test", [user])
                })
                .unwrap()
        };
        let user = || descriptor("user", "a");
        assert_eq!(call(0, user()).verdict(), (true, 9));
        assert_eq!(call(3, user()).verdict(), (true, 6));
        assert_eq!(call(3, user().cost(2)).verdict(), (true, 4));
        assert_eq!(call(3, user().cost(0)).verdict(), (true, 4));
    });
}

#[test]
fn a_cost_of_zero_reads_without_spending() {
    on_each_store(&rule_per_algorithm(10), |client| {
        for algorithm in ALGORITHMS {
            let verdicts = [4, 0, 0, 6].map(|cost| {
                client
                    .hit("test", descriptor(algorithm, "a").cost(cost))
                    .verdict()
            });
            assert_eq!(
                verdicts,
                [(true, 6), (true, 6), (true, 6), (true, 0)],
                "{algorithm}"
            );
        }
    });
}

#[test]
fn a_refund_never_rises_above_the_limit() {
    on_each_store(&rule_per_algorithm(10), |client| {
        for algorithm in ALGORITHMS {
            let key = || descriptor(algorithm, "a");
            let calls = [
                key().cost(4),
                key().refund(1),
                key().refund(5),
                key().cost(10),
                key().cost(0).refund(2),
            ];
            let verdicts = calls.map(|call| client.hit("test", call).verdict());
            assert_eq!(
                verdicts,
                [(true, 6), (true, 7), (true, 10), (true, 0), (true, 2)],
                "{algorithm}"
            );
        }
    });
}

#[test]
fn a_late_charge_overdraws_a_budget_until_it_is_refunded() {
    on_each_store(RULES, |client| {
        for rule in ["budget", "bucket"] {
            let key = || descriptor(rule, "a");
            let calls = [
                key().cost(0),
                key().cost(1200),
                key().cost(0),
                key().refund(100),
                key().cost(0),
            ];
            assert_eq!(
                calls.map(|call| client.hit("test", call).allowed()),
                [true, false, false, true, false]
            );
            assert_eq!(
                client.hit("test", key().refund(150)).verdict(),
                (true, 50),
                "{rule}"
            );
            assert_eq!(
                client.hit("test", key().cost(0)).verdict(),
                (true, 50),
                "{rule}"
            );
        }
    });
}

#[test]
fn overdraft_says_whether_a_denied_cost_is_recorded() {
    on_each_store_like_go(RULES, |client| {
        let allowed = |key, value, costs: [u64; 3]| {
            costs.map(|n| client.hit("test", descriptor(key, value).cost(n)))
        };
        let allowed = |key, value, costs| allowed(key, value, costs).map(|reply| reply.allowed());
        assert_eq!(allowed("user", "a", [8, 5, 2]), [true, false, false]);
        assert_eq!(allowed("strict", "a", [8, 5, 2]), [true, false, true]);
        assert_eq!(
            allowed("user", "spent exactly", [10, 0, 1]),
            [true, true, false]
        );
        assert_eq!(
            allowed("strict", "spent exactly", [10, 0, 1]),
            [true, false, false]
        );
        assert_eq!(
            allowed("user", "never wraps", [u64::MAX, u64::MAX, 2]),
            [false; 3]
        );
        assert_eq!(allowed("closed", "a", [0, 1, 0]), [false; 3]);
    });
}

#[test]
fn descriptors_are_charged_independently_and_equal_ones_in_order() {
    on_each_store_like_go(RULES, |client| {
        let six = || descriptor("user", "a").cost(6);
        let reply = client.ask(
            "test",
            [
                six(),
                descriptor("user", "b"),
                six(),
                descriptor("budget", "a"),
            ],
        );
        assert_eq!(
            reply.verdicts(),
            [(OK, 4), (OK, 9), (OVER_LIMIT, 0), (OK, 999)]
        );
        assert!(!reply.allowed());
        assert_eq!(
            client.hit("test", descriptor("user", "b")).verdict(),
            (true, 8)
        );
    });
}

#[test]
fn share_threshold_gives_a_wildcard_one_counter() {
    on_each_store(RULES, |client| {
        let files = |key| {
            ["files/a", "files/b", "files/c"].map(|file| client.hit("test", descriptor(key, file)))
        };
        assert_eq!(files("each").map(|reply| reply.verdict()), [(true, 1); 3]);
        assert_eq!(
            files("all").map(|reply| reply.verdict()),
            [(true, 1), (true, 0), (false, 0)]
        );
    });
}

#[test]
fn a_replaced_rule_is_neither_charged_nor_reported() {
    on_each_store(RULES, |client| {
        for left in [49, 48, 47] {
            let reply = client.ask(
                "test",
                [descriptor("plan", "a"), descriptor("upgrade", "a")],
            );
            assert_eq!(reply.verdicts(), [(OK, 0), (OK, left)]);
            assert_eq!(
                (
                    reply.statuses[0].limit(),
                    reply.statuses[0].duration_until_reset
                ),
                (None, None)
            );
        }
        assert_eq!(
            client.hit("test", descriptor("plan", "a")).verdict(),
            (true, 1)
        );
    });
}

#[test]
fn an_override_limits_a_descriptor_that_has_no_rule() {
    on_each_store(RULES, |client| {
        wait_for_time_in_window(Duration::from_secs(60), Duration::from_secs(10));
        let replies =
            [(); 3].map(|()| client.hit("test", descriptor("no rule", "a").overridden(2, MINUTE)));
        assert_eq!(
            replies.each_ref().map(|reply| reply.verdict()),
            [(true, 1), (true, 0), (false, 0)]
        );
        assert_eq!(replies[2].status().limit(), Some((2, MINUTE)));
        assert_eq!(
            client
                .hit("unknown", descriptor("user", "a").overridden(0, MINUTE))
                .verdict(),
            (true, 0)
        );
    });
}

#[test]
fn an_override_replaces_the_rule_and_its_modes() {
    on_each_store(RULES, |client| {
        let once = |key, value| descriptor(key, value).overridden(1, YEAR);
        for key in ["user", "shadow", "free", "closed"] {
            assert_eq!(
                [(); 2].map(|()| client.hit("test", once(key, "a")).allowed()),
                [true, false],
                "{key}"
            );
        }
        assert_eq!(
            client
                .ask("test", [once("all", "files/a"), once("all", "files/b")])
                .verdicts(),
            [(OK, 0); 2]
        );
        assert_eq!(
            client
                .ask("test", [descriptor("plan", "a"), once("upgrade", "a")])
                .verdicts(),
            [(OK, 1), (OK, 0)]
        );
        assert!(
            !client
                .hit("test", descriptor("user", "b").overridden(0, YEAR))
                .allowed()
        );
    });
}

#[test]
fn an_override_keeps_the_algorithm_and_needs_a_valid_unit() {
    on_each_store_like_go(&rule_per_algorithm(10), |client| {
        // Only a fixed window records the cost that it denies.
        for algorithm in ALGORITHMS {
            let hit = |cost| {
                client
                    .hit(
                        "test",
                        descriptor(algorithm, "a").overridden(5, YEAR).cost(cost),
                    )
                    .allowed()
            };
            assert_eq!(
                [hit(6), hit(5)],
                [false, algorithm != "fixed_window"],
                "{algorithm}"
            );
        }
        let large = client.hit(
            "test",
            descriptor("sliding_log", "b").overridden(u32::MAX, YEAR),
        );
        assert_eq!(large.verdict(), (true, u32::MAX - 1));
        for unit in [0, 99, -1] {
            let reply = client.hit("test", descriptor("fixed_window", "b").overridden(0, unit));
            assert_eq!(
                (reply.allowed(), reply.status().limit()),
                (true, Some((10, YEAR)))
            );
        }
        let mut multiplied = descriptor("fixed_window", "c");
        multiplied.limit = Some(Override {
            requests_per_unit: 3,
            unit: MINUTE,
            unit_multiplier: Some(5),
        });
        let limit = client
            .hit("test", multiplied)
            .status()
            .current_limit
            .clone()
            .unwrap();
        assert_eq!(
            (limit.requests_per_unit, limit.unit, limit.unit_multiplier),
            (3, MINUTE, Some(5))
        );
    });
}

#[test]
fn sixty_in_thirty_seconds() {
    on_each_store(RULES, |client| {
        let reply = client.ask("test", vec![descriptor("half_minute", "a"); 61]);
        let (denied, admitted) = reply.statuses.split_last().unwrap();
        assert!(
            admitted.iter().all(|status| status.code == OK) && denied.code == OVER_LIMIT,
            "{reply:?}"
        );
        assert!((1..=30).contains(&denied.reset_seconds()));
    });
}

#[test]
fn a_retry_after_the_reported_wait_passes() {
    let rules = rule_per_algorithm(3).replace("unit: year", "unit: second, unit_multiplier: 2");
    on_each_store(&rules, |client| {
        let wait_for_denial = |algorithm| {
            let mut replies = (0..1000).map(|_| client.hit("test", descriptor(algorithm, "a")));
            replies
                .find(|reply| !reply.allowed())
                .expect("a denial")
                .status()
                .reset_seconds()
        };
        std::thread::scope(|scope| {
            for algorithm in ALGORITHMS {
                scope.spawn(move || {
                    let wait = wait_for_denial(algorithm);
                    assert!((1..=3).contains(&wait), "{algorithm} says {wait} s");
                    std::thread::sleep(Duration::from_secs(wait.unsigned_abs()));
                    assert!(
                        client.hit("test", descriptor(algorithm, "a")).allowed(),
                        "{algorithm}"
                    );
                });
            }
        });
    });
}
