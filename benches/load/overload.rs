//! More calls than a service can answer, sent whether or not it keeps up, and reset after 20 ms as
//! Envoy does. Envoy admits the request of a call that is dropped or late, so both count as lost.
//!
//! A shared machine's speed changes from one second to the next. So each trial measures the peak
//! afresh, right before it offers a multiple of that.

use std::fmt::{self, Display};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use crate::comparison::{WARM_UP, median};
use crate::service::{Service, Store, cpu_us, on_core, own_cpu_us};
use crate::workload::{FLOOD, HOT, Results, SPREAD, Values, Workload};
use crate::{Options, grpc};

/// Times the peak rate.
const LOADS: [f64; 3] = [0.7, 1.5, 3.0];
const RECOVERY: Duration = Duration::from_millis(200);
const PEAK_TIME: Duration = Duration::from_millis(300);
/// Beside the load, on a connection of its own. With this many keys, few are in the denial cache.
const SPENT: Workload = Workload {
    entry_keys: &["spent"],
    values: Values::Random(1000),
    connections: 1,
    pace: Some(1000),
    resets_late_calls: true,
    ..FLOOD
};

/// Where weir runs.
#[derive(Clone, Copy)]
pub(crate) enum Placement {
    /// Wherever the scheduler likes, as do the load generator and Redis.
    Shared,
    /// On one core, while the load generator and Redis share another.
    OwnCore,
}

impl Placement {
    fn run<T>(self, core: usize, work: impl FnOnce() -> T) -> T {
        match self {
            Self::Shared => work(),
            Self::OwnCore => on_core(core, work),
        }
    }
}

impl Display for Placement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Shared => "on shared cores",
            Self::OwnCore => "on its own core",
        })
    }
}

pub(crate) struct Trial {
    /// Calls a second.
    peak: f64,
    /// Shares of the peak rate.
    offered: f64,
    pub(crate) in_time: f64,
    /// Shares of the calls that were sent. The first are dropped or late.
    pub(crate) unanswered: f64,
    dropped: f64,
    /// The share of the spent keys' calls that were not denied in time.
    spent_admitted: f64,
    /// The shares of a core that were used.
    weir_cpu: f64,
    redis_cpu: f64,
    generator_cpu: f64,
    slowest_probe_ms: f64,
    resident_mib: f64,
    /// The share of calls answered in time at half the peak rate, right after the load.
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
    for (title, workload) in [
        ("spread", SPREAD),
        ("flood", FLOOD),
        ("41 descriptors", many),
    ] {
        measure(options, title, &workload, Placement::OwnCore);
    }
}

/// Prints a table, and returns the medians for each of [`LOADS`].
pub(crate) fn measure(
    options: &Options,
    title: &str,
    workload: &Workload,
    placement: Placement,
) -> [Trial; 3] {
    let spent_rule = SPENT.rules(None);
    let rules = workload.rules(None) + spent_rule.split_once("descriptors:\n").unwrap().1;
    let store = placement.run(1, Store::redis);
    let service = placement.run(0, || Service::weir(options, "weir", store, &rules));
    placement.run(1, || {
        let each_spent_key = Workload {
            values: Values::Each(0..1000),
            pace: Some(10_000),
            ..SPENT
        };
        // The first call of each spends it, and the second is denied.
        for _ in 0..2 {
            grpc::run(service.ports.grpc, &each_spent_key, Duration::MAX);
        }
        grpc::run(service.ports.grpc, workload, WARM_UP);

        println!("\n### Overload, {title}, {placement}\n");
        println!(
            "| Peak, calls/s | Offered, of peak | In time, of peak | Dropped or late | Dropped | \
             Spent admitted | Cores: weir | Redis | Generator | Slowest probe ms | MiB | \
             In time afterwards |"
        );
        println!("|{}", " ---: |".repeat(12));
        LOADS.map(|load| {
            let trials: Vec<_> = (0..options.rounds)
                .map(|_| trial(&service, workload, load, options.seconds))
                .collect();
            let trial = Trial::median(&trials);
            trial.print();
            trial
        })
    })
}

impl Trial {
    fn median(trials: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(trials.iter().map(figure));
        let probes = trials.iter().map(|trial| trial.slowest_probe_ms);
        Self {
            peak: of(|trial| trial.peak),
            offered: of(|trial| trial.offered),
            in_time: of(|trial| trial.in_time),
            unanswered: of(|trial| trial.unanswered),
            dropped: of(|trial| trial.dropped),
            spent_admitted: of(|trial| trial.spent_admitted),
            weir_cpu: of(|trial| trial.weir_cpu),
            redis_cpu: of(|trial| trial.redis_cpu),
            generator_cpu: of(|trial| trial.generator_cpu),
            slowest_probe_ms: probes.fold(0.0, f64::max),
            resident_mib: of(|trial| trial.resident_mib),
            afterwards: of(|trial| trial.afterwards),
        }
    }

    fn print(&self) {
        println!(
            "| {:.0} | {:.2} | {:.2} | {:.3} | {:.3} | {:.3} | {:.2} | {:.2} | {:.2} | {:.0} | \
             {:.1} | {:.3} |",
            self.peak,
            self.offered,
            self.in_time,
            self.unanswered,
            self.dropped,
            self.spent_admitted,
            self.weir_cpu,
            self.redis_cpu,
            self.generator_cpu,
            self.slowest_probe_ms,
            self.resident_mib,
            self.afterwards,
        );
    }
}

fn trial(service: &Service, workload: &Workload, load: f64, duration: Duration) -> Trial {
    let ports = service.ports;
    let dropped = || service.metric("weir_dropped_calls_total");
    let dropped_before = dropped();
    let peak = grpc::run(ports.grpc, workload, PEAK_TIME).calls() / PEAK_TIME.as_secs_f64();
    let offer = |load: f64, duration| {
        let paced = Workload {
            pace: Some((peak * load) as u32 / workload.connections as u32),
            resets_late_calls: true,
            in_flight: 16_000,
            ..workload.clone()
        };
        grpc::run(ports.grpc, &paced, duration)
    };
    let redis = service.store.processes()[0];
    let cpu = || [cpu_us(&service.process), cpu_us(redis), own_cpu_us()];
    let cpu_before = cpu();
    let (results, spent, slowest_probe) = thread::scope(|scope| {
        let spent = scope.spawn(|| grpc::run(ports.grpc, &SPENT, duration));
        let probes = scope.spawn(|| slowest_probe(ports.http, duration));
        (
            offer(load, duration),
            spent.join().unwrap(),
            probes.join().unwrap(),
        )
    });
    let cpu_after = cpu();
    let elapsed_us = duration.as_secs_f64() * 1e6;
    let cores = |index: usize| (cpu_after[index] - cpu_before[index]) / elapsed_us;
    let resident_mib = service.resident_mib();
    let dropped = dropped() - dropped_before;
    let afterwards = offer(0.5, RECOVERY);
    let answered = |results: &Results| (results.allowed + results.denied) as f64;
    let at_peak = peak * duration.as_secs_f64();
    Trial {
        peak,
        offered: results.calls() / at_peak,
        in_time: answered(&results) / at_peak,
        unanswered: results.errors as f64 / results.calls(),
        dropped: dropped / results.calls(),
        spent_admitted: spent.share_not_denied(),
        weir_cpu: cores(0),
        redis_cpu: cores(1),
        generator_cpu: cores(2),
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
