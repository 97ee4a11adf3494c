//! More calls than a service can answer, sent whether or not it keeps up, and reset after 20 ms as
//! Envoy does.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use crate::comparison::median;
use crate::service::{Service, Store};
use crate::workload::{FLOOD, HOT, Results, SPREAD, Values, Workload};
use crate::{Options, grpc};

/// Times the peak rate.
const LOADS: [f64; 3] = [0.7, 1.5, 3.0];
const RECOVERY: Duration = Duration::from_secs(1);
/// Beside the load, on a connection of its own. With this many keys, few are in the cache of
/// denials.
const SPENT: Workload = Workload {
    entry_keys: &["spent"],
    values: Values::Random(1000),
    connections: 1,
    pace: Some(300),
    resets_late_calls: true,
    ..FLOOD
};

struct Trial {
    /// Shares of the peak rate.
    offered: f64,
    in_time: f64,
    /// Shares of the calls that were sent.
    dropped: f64,
    by_policy: f64,
    spent_admitted: f64,
    slowest_probe_ms: f64,
    resident_mib: f64,
    /// The share of calls answered in time at half the peak rate, in the second after the load.
    afterwards: f64,
}

pub(crate) fn overload(options: &Options) {
    let many: Vec<_> = (0..41)
        .map(|number| &*format!("user{number}").leak())
        .collect();
    // Few values, so that batches leave Redis idle and the limit is weir's own CPU.
    let many = Workload {
        entry_keys: many.leak(),
        values: Values::Random(2),
        ..HOT
    };
    for (title, workload) in [("1 descriptor", SPREAD), ("41 descriptors", many)] {
        let spent_rule = SPENT.rules(None);
        let rules = workload.rules(None) + spent_rule.split_once("descriptors:\n").unwrap().1;
        let service = Service::weir(options, "weir", Store::redis(), &rules);
        grpc::run(
            service.ports.grpc,
            &Workload {
                values: Values::Each(0..1000),
                pace: None,
                resets_late_calls: false,
                ..SPENT
            },
            Duration::MAX,
        );
        let rate = |_| {
            grpc::run(service.ports.grpc, &workload, options.seconds).calls()
                / options.seconds.as_secs_f64()
        };
        let peak = median((0..options.rounds).map(rate));

        println!("\n### Overload, {title}: a peak of {peak:.0} calls a second\n");
        println!(
            "| Offered, of peak | In time, of peak | Dropped | By policy | Spent admitted | \
             Slowest probe ms | MiB | In time afterwards |"
        );
        println!("|{}", " ---: |".repeat(8));
        for load in LOADS {
            let trials: Vec<_> = (0..options.rounds)
                .map(|_| trial(&service, &workload, peak, load, options.seconds))
                .collect();
            let of = |figure: fn(&Trial) -> f64| median(trials.iter().map(figure));
            println!(
                "| {:.2} | {:.2} | {:.3} | {:.3} | {} | {:.0} | {:.1} | {:.3} |",
                of(|trial| trial.offered),
                of(|trial| trial.in_time),
                of(|trial| trial.dropped),
                of(|trial| trial.by_policy),
                trials.iter().map(|trial| trial.spent_admitted).sum::<f64>(),
                trials
                    .iter()
                    .map(|trial| trial.slowest_probe_ms)
                    .fold(0.0, f64::max),
                of(|trial| trial.resident_mib),
                of(|trial| trial.afterwards),
            );
        }
    }
}

fn trial(
    service: &Service,
    workload: &Workload,
    peak: f64,
    load: f64,
    duration: Duration,
) -> Trial {
    let ports = service.ports;
    let offer = |load: f64, duration| {
        let pace = Some((peak * load) as u32 / workload.connections as u32);
        grpc::run(
            ports.grpc,
            &Workload {
                pace,
                resets_late_calls: true,
                in_flight: 16_000,
                ..workload.clone()
            },
            duration,
        )
    };
    let counters = || {
        ["weir_dropped_calls_total", "weir_policy_decisions_total"].map(|name| service.metric(name))
    };
    let before = counters();
    let (results, spent, slowest_probe) = thread::scope(|scope| {
        let spent = scope.spawn(|| grpc::run(ports.grpc, &SPENT, duration));
        let probes = scope.spawn(|| slowest_probe(ports.http, duration));
        (
            offer(load, duration),
            spent.join().unwrap(),
            probes.join().unwrap(),
        )
    });
    let resident_mib = service.resident_mib();
    let after = counters();
    let afterwards = offer(0.5, RECOVERY);
    let answered = |results: &Results| (results.allowed + results.denied) as f64;
    let at_peak = peak * duration.as_secs_f64();
    Trial {
        offered: results.calls() / at_peak,
        in_time: answered(&results) / at_peak,
        dropped: (after[0] - before[0]) / results.calls(),
        by_policy: (after[1] - before[1]) / results.calls() / workload.entry_keys.len() as f64,
        spent_admitted: spent.allowed as f64,
        slowest_probe_ms: slowest_probe.as_secs_f64() * 1e3,
        resident_mib,
        afterwards: answered(&afterwards) / afterwards.calls(),
    }
}

/// Asks for health as a kubelet does, on a new connection each time.
fn slowest_probe(port: u16, duration: Duration) -> Duration {
    let start = Instant::now();
    let mut slowest = Duration::ZERO;
    while start.elapsed() < duration {
        let sent = Instant::now();
        let mut reply = String::new();
        let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket
            .write_all(b"GET /healthcheck HTTP/1.0\r\n\r\n")
            .unwrap();
        socket.read_to_string(&mut reply).unwrap();
        assert!(reply.ends_with("OK"), "{reply}");
        slowest = slowest.max(sent.elapsed());
        thread::sleep(Duration::from_millis(100));
    }
    slowest
}
