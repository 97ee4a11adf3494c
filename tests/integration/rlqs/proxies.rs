//! Real Envoys, configured by `deploy/envoy/rlqs.yaml`. They report every 5 s, so these tests take
//! a while.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{post, used};
use crate::servers::Redis;
use crate::support::envoy::Envoy;
use crate::support::wait::{eventually, wait_for_time_in_window};
use crate::support::weir::Weir;

const RULES: &str = "
domain: demo
descriptors:
  - { key: api_key, rate_limit: { unit: second, requests_per_unit: 50 } }
  - { key: api_key, value: daily, rate_limit: { unit: day, requests_per_unit: 400 } }
";
const REPORT: f64 = 5.0;
/// For a report and its answer to get through on a busy machine.
const SLACK: f64 = 1.5;

/// Sends requests with this key at a steady rate, and gives the number admitted.
fn offer(envoy: &Envoy, key: &[u8], per_second: f64, seconds: f64) -> f64 {
    let mut socket =
        BufReader::new(TcpStream::connect(envoy.url("").trim_start_matches("http://")).unwrap());
    let request = [
        b"GET / HTTP/1.1\r\nhost: a\r\nx-api-key: ",
        key,
        b"\r\n\r\n",
    ]
    .concat();
    let start = Instant::now();
    let mut admitted = 0;
    for sent in 1..=(per_second * seconds) as u32 {
        socket.get_mut().write_all(&request).unwrap();
        let head: Vec<_> = (&mut socket)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap();
        socket
            .read_exact(&mut vec![0; length.parse().unwrap()])
            .unwrap();
        assert!(matches!(&head[0][9..12], "200" | "429"), "{head:?}");
        admitted += u32::from(head[0].contains("200"));
        sleep(
            Duration::from_secs_f64(f64::from(sent) / per_second).saturating_sub(start.elapsed()),
        );
    }
    admitted.into()
}

fn offer_both(envoys: &[Envoy; 2], key: &str, rates: [f64; 2], seconds: f64) -> [f64; 2] {
    thread::scope(|scope| {
        let loads = [0, 1].map(|index| {
            scope.spawn(move || offer(&envoys[index], key.as_bytes(), rates[index], seconds))
        });
        loads.map(|load| load.join().unwrap())
    })
}

fn two_of_each(redis: &Redis) -> ([Weir; 2], [Envoy; 2]) {
    let weirs = [(); 2].map(|()| Weir::serve(RULES).store(&redis.url()).start());
    let envoys = weirs
        .each_ref()
        .map(|weir| Envoy::with_quotas_from(&[&weir.grpc]).start());
    (weirs, envoys)
}

#[test]
fn two_proxies_share_a_rate_by_demand_and_keep_to_it_when_weir_is_killed() {
    let redis = Redis::start();
    let (mut weirs, envoys) = two_of_each(&redis);
    let holds_for = |seconds| {
        let start = Instant::now();
        let [busy, quiet] = offer_both(&envoys, "shared", [160.0, 40.0], seconds);
        let rate = (busy + quiet) / start.elapsed().as_secs_f64();
        assert!(
            (45.0..=55.0).contains(&rate) && (3.0..5.5).contains(&(busy / quiet)),
            "{busy} + {quiet}: {rate}"
        );
    };
    offer_both(&envoys, "shared", [160.0, 40.0], 2.0 * REPORT);
    holds_for(2.0 * REPORT);
    let decisions = |outcome| {
        weirs[0].metric(
            "weir_decisions_total",
            &[("rule", "api_key"), ("outcome", outcome)],
        )
    };
    assert!(decisions("allowed") > 400.0 && decisions("denied") > 1000.0);
    for weir in &mut weirs {
        weir.process.kill();
    }
    holds_for(2.0 * REPORT);
}

#[test]
fn a_daily_quota_stops_once_it_is_spent_and_shows_in_usage() {
    wait_for_time_in_window(Duration::from_secs(86_400), Duration::from_secs(120));
    let redis = Redis::start();
    let (weirs, envoys) = two_of_each(&redis);
    let offer = |seconds| {
        offer_both(&envoys, "daily", [32.0, 8.0], seconds)
            .iter()
            .sum::<f64>()
    };
    // The demand spends it in two reports, and it has two more to stop.
    let admitted = offer(4.0 * REPORT + SLACK);
    assert!((360.0..=440.0).contains(&admitted), "{admitted}");
    let admitted = admitted + offer(REPORT);
    eventually("usage has every request", || {
        used(&weirs[1], "key=api_key&value=daily") as f64 == admitted
    });
    assert!((390.0..=440.0).contains(&admitted), "{admitted}");
}

#[test]
fn a_block_arrives_within_a_report_whatever_other_buckets_are_called() {
    let weir = Weir::serve(RULES).start();
    let envoy = Envoy::with_quotas_from(&[&weir.grpc]).start();
    assert_eq!(
        [&b"\xff"[..], b"alice"].map(|key| offer(&envoy, key, 20.0, 0.5)),
        [10.0; 2]
    );
    post(
        &weir,
        "/config",
        "alice",
        json!({"limit": 0, "window_seconds": 60}),
    );
    offer(&envoy, b"alice", 10.0, REPORT + SLACK);
    assert_eq!(
        [&b"alice"[..], b"bob"].map(|key| offer(&envoy, key, 20.0, 0.5)),
        [0.0, 10.0]
    );
    weir.wait_for_log("not UTF-8");
    assert_eq!(
        envoy.stat("cluster.ratelimit.upstream_rq_total"),
        1,
        "the first stream lasted"
    );
}

#[test]
fn on_sigterm_a_proxy_moves_to_another_replica_and_limits_meanwhile() {
    let redis = Redis::start();
    let weirs = [(); 2].map(|()| {
        Weir::serve(RULES)
            .store(&redis.url())
            .flag("--drain", "60s")
            .start()
    });
    let checks = "health_checks: [{ grpc_health_check: {}, timeout: 10s, interval: 0.1s, \
        no_traffic_interval: 0.1s, \
                  healthy_threshold: 1, unhealthy_threshold: 1 }]";
    let envoy = Envoy::with_quotas_from(&[&weirs[0].grpc, &weirs[1].grpc])
        .cluster(checks)
        .start();
    let streams = || {
        weirs
            .each_ref()
            .map(|weir| weir.metric("weir_quota_streams", &[]))
    };
    offer(&envoy, b"alice", 150.0, 2.0);
    let before = streams();
    weirs[before.iter().position(|&count| count == 1.0).unwrap()].signal(Signal::SIGTERM);

    let start = Instant::now();
    let admitted = offer(&envoy, b"alice", 150.0, REPORT + SLACK);
    eventually("the stream has moved", || {
        streams() == [before[1], before[0]]
    });
    // A full bucket may come on top of the rate.
    assert!(
        (250.0..=50.0 * start.elapsed().as_secs_f64() + 50.0).contains(&admitted),
        "{admitted}"
    );
}
