//! Common uses of rules, each run in memory and on a Redis Cluster.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::servers::Cluster;
use crate::support::envoy::Envoy;
use crate::support::weir::Weir;
use crate::support::wire::{DAY, HOUR, MINUTE, SECOND, descriptor};

/// Runs the scenario on each store, with these descriptors in the domain `demo`.
fn on_each_store(descriptors: &str, flags: &[&str], scenario: impl Fn(&Weir)) -> Cluster {
    let cluster = Cluster::start(3, 0);
    for store in ["memory://", &cluster.url()] {
        println!("on {store}");
        let launch = Weir::serve(&format!("domain: demo\ndescriptors:{descriptors}")).store(store);
        scenario(
            &flags
                .iter()
                .fold(launch, |launch, flag| launch.arg(flag))
                .start(),
        );
    }
    cluster
}

#[test]
fn a_burst_limit_and_a_sustained_limit_share_a_descriptor() {
    let rules = "
- key: user
  rate_limits:
  - { unit: second, requests_per_unit: 10, align: first_hit }
  - { unit: minute, requests_per_unit: 100, align: first_hit }";
    on_each_store(rules, &[], |weir| {
        let client = weir.client();
        // A busy machine may spread 11 hits over more than a second; such a try shows nothing.
        let burst = (0..50).find_map(|user| {
            let start = Instant::now();
            let replies: Vec<_> = (0..11)
                .map(|_| client.hit("demo", descriptor("user", user.to_string())))
                .collect();
            (start.elapsed() < Duration::from_millis(900)).then_some(replies)
        });
        let burst = burst.unwrap();
        assert!(burst[..10].iter().all(|reply| reply.allowed()));
        assert_eq!(
            (burst[10].allowed(), burst[10].status().limit()),
            (false, Some((10, SECOND)))
        );

        // Far more than 100 hits arrive, but those that the first limit denies cost the second
        // nothing.
        let mut admitted = 0;
        let denial = loop {
            let reply = client.hit("demo", descriptor("user", "steady"));
            match (reply.allowed(), reply.status().limit()) {
                (true, _) => admitted += 1,
                (false, Some((10, SECOND))) => sleep(Duration::from_millis(100)),
                (false, limit) => break limit,
            }
            assert!(admitted <= 100);
        };
        assert_eq!((admitted, denial), (100, Some((100, MINUTE))));
    });
}

#[test]
fn a_blocked_user_stops_draining_a_shared_limit() {
    let rules = "
- { key: shared, rate_limit: { unit: minute, requests_per_unit: 10, align: first_hit } }
- { key: user, rate_limit: { unit: minute, requests_per_unit: 3, align: first_hit } }";
    let cluster = on_each_store(rules, &["--all-or-nothing"], |weir| {
        let client = weir.client();
        let send = || {
            client
                .ask(
                    "demo",
                    [descriptor("shared", "all"), descriptor("user", "alice")],
                )
                .allowed()
        };
        assert_eq!([(); 5].map(|()| send()), [true, true, true, false, false]);
        assert_eq!(
            client
                .hit("demo", descriptor("shared", "all").cost(0))
                .verdict(),
            (true, 7)
        );
    });
    let keys = cluster
        .nodes
        .iter()
        .flat_map(|node| node.keys())
        .filter(|key| key.contains(":fw:"));
    let slots: HashSet<u16> = keys
        .map(|key| cluster.nodes[0].query(&["CLUSTER", "KEYSLOT", &key]))
        .collect();
    assert_eq!(slots.len(), 2);
}

#[test]
fn a_regex_matches_the_whole_value_and_an_unquoted_true_is_text() {
    let rules = "
- { key: path, regex: '/(abc|xyz)/123', rate_limit: { unit: day, requests_per_unit: 1, align: \
        first_hit } }
- { key: beta, value: true, rate_limit: { unit: day, requests_per_unit: 2 } }";
    on_each_store(rules, &[], |weir| {
        let hit = |key, value| weir.client().hit("demo", descriptor(key, value));
        let paths = ["/xyz/123", "/xyz/123", "/abc/123", "/abc/1234", "/abc/1234"];
        assert_eq!(
            paths.map(|path| hit("path", path).allowed()),
            [true, false, true, true, true]
        );
        assert_eq!(
            ["true", "false"].map(|value| hit("beta", value).status().limit()),
            [Some((2, DAY)), None]
        );
    });
}

#[test]
fn a_range_is_exempt_from_the_limit_for_each_address() {
    let rules = "
- { key: ip, ip_prefix: { v6: 64 }, rate_limit: { unit: minute, requests_per_unit: 5, align: \
        first_hit } }
- { key: ip, cidr: 10.0.0.0/8, rate_limit: { unlimited: true } }";
    on_each_store(rules, &[], |weir| {
        let client = weir.client();
        let hit = |address: &str| client.hit("demo", descriptor("ip", address)).verdict();
        assert_eq!([(); 8].map(|()| hit("10.1.2.3")), [(true, u32::MAX); 8]);
        let five_pass = [
            (true, 4),
            (true, 3),
            (true, 2),
            (true, 1),
            (true, 0),
            (false, 0),
        ];
        assert_eq!([(); 6].map(|()| hit("192.0.2.1")), five_pass);
        assert_eq!(
            [1, 2, 3, 4, 5, 6].map(|host| hit(&format!("2001:db8::{host}"))),
            five_pass
        );
    });
}

#[test]
fn retry_after_is_the_longest_wait_of_a_list() {
    let rules = "
- key: api_key
  rate_limits:
  - { unit: minute, requests_per_unit: 1, align: first_hit }
  - { unit: hour, requests_per_unit: 1, align: first_hit }";
    on_each_store(rules, &[], |weir| {
        let envoy = Envoy::in_front_of(&[&weir.grpc]).start();
        let start = Instant::now();
        let [first, second] = [(); 2].map(|()| envoy.get("/", &[("x-api-key", "a")]));
        let wait: u64 = second.header("retry-after").unwrap().parse().unwrap();
        assert_eq!([first.status, second.status], [200, 429]);
        assert!(
            (3599 - start.elapsed().as_secs()..=3600).contains(&wait),
            "{wait}"
        );
        assert_eq!(
            weir.client()
                .hit("demo", descriptor("api_key", "a"))
                .status()
                .limit(),
            Some((1, HOUR))
        );
    });
}

#[test]
fn retry_after_is_the_longest_wait_of_a_calls_descriptors() {
    let rules = "
- { key: short, rate_limit: { unit: minute, requests_per_unit: 1, align: first_hit } }
- { key: long, rate_limit: { unit: hour, requests_per_unit: 1, align: first_hit } }";
    let action = |key| {
        format!(
            "{{ actions: [{{ generic_key: {{ descriptor_key: {key}, descriptor_value: a }} }}] }}"
        )
    };
    on_each_store(rules, &[], |weir| {
        let actions = format!("rate_limits: [{}, {}]", action("short"), action("long"));
        let envoy = Envoy::in_front_of(&[&weir.grpc]).filter(&actions).start();
        let start = Instant::now();
        let [first, second] = [(); 2].map(|()| envoy.get("/", &[]));
        let wait: u64 = second.header("retry-after").unwrap().parse().unwrap();
        assert_eq!([first.status, second.status], [200, 429]);
        assert!(
            (3599 - start.elapsed().as_secs()..=3600).contains(&wait),
            "{wait}"
        );
    });
}

#[test]
fn a_retry_after_the_reported_wait_passes_on_every_algorithm() {
    let algorithms = [
        "fixed_window",
        "sliding_log",
        "sliding_counter",
        "token_bucket",
    ];
    let rule = |algorithm| {
        let limit = |units| {
            format!(
                "{{ algorithm: {algorithm}, unit: second, unit_multiplier: {units}, \
                 requests_per_unit: 2 }}"
            )
        };
        format!(
            "\n- {{ key: {algorithm}, rate_limits: [{}, {}] }}",
            limit(1),
            limit(3)
        )
    };
    on_each_store(&algorithms.map(rule).concat(), &[], |weir| {
        std::thread::scope(|scope| {
            for algorithm in algorithms {
                let client = weir.client();
                scope.spawn(move || {
                    let hit = || client.hit("demo", descriptor(algorithm, "v"));
                    let denial = (0..100)
                        .map(|_| hit())
                        .find(|reply| !reply.allowed())
                        .unwrap();
                    sleep(Duration::from_secs(
                        denial.status().reset_seconds().try_into().unwrap(),
                    ));
                    assert!(hit().allowed(), "{algorithm}");
                });
            }
        });
    });
}
