//! The sections that measure memory, and CPU at rest.

use std::fmt::Write;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use crate::service::{Service, Store, cpu_us};
use crate::speed::ALGORITHMS;
use crate::workload::{SPREAD, Values, Workload};
use crate::{Options, grpc};

/// A small limit, so that a bucket takes minutes to be whole again and its key lasts until it is
/// measured.
const ADDRESSES: Workload = Workload {
    entry_keys: &["remote_address"],
    write_value: |number, text| {
        write!(
            text,
            "{}",
            std::net::Ipv4Addr::from_bits((10 << 24) + number as u32)
        )
        .unwrap()
    },
    limit: 100,
    ..SPREAD
};

pub(crate) fn idle(options: &Options) {
    let services = Service::all_limiters(options, Store::redis, &SPREAD);
    for service in &services {
        grpc::run(service.ports.grpc, &SPREAD, Duration::from_millis(200));
    }
    thread::sleep(Duration::from_secs(1));
    let before: Vec<_> = services
        .iter()
        .map(|service| cpu_us(&service.process))
        .collect();
    let rest = options.seconds * options.rounds.into();
    thread::sleep(rest);
    println!(
        "\n### At rest for {rest:?}\n\n| Contender | CPU, % of a core | MiB |\n\
         | --- | ---: | ---: |"
    );
    for (service, before) in services.iter().zip(before) {
        let share = (cpu_us(&service.process) - before) / rest.as_micros() as f64;
        println!(
            "| {} | {:.3} | {:.1} |",
            service.name,
            share * 100.0,
            service.resident_mib()
        );
    }
}

/// Hash tables grow in steps, so the memory store is measured at several sizes.
pub(crate) fn key_bytes(options: &Options) {
    let sizes = [options.keys / 4, options.keys / 2, options.keys];
    println!("\n### Bytes per key, for IPv4 addresses\n");
    print!("| Algorithm | Redis, after a hit | Redis, after 100 hits |");
    for keys in sizes {
        print!(" Memory store, {keys} keys |");
    }
    println!("\n| --- |{}", " ---: |".repeat(5));
    for algorithm in ALGORITHMS {
        let start =
            |store| Service::weir(options, algorithm, store, &ADDRESSES.rules(Some(algorithm)));
        let once = redis_bytes_per_key(start(Store::redis()), options.keys / 10, 1);
        let full = redis_bytes_per_key(start(Store::redis()), options.keys / 500, 100);
        print!("| {algorithm} | {once:.0} | {full:.0} |");

        let weir = start(Store::Memory);
        // A run on one key first, so that connection buffers do not count as keys.
        grpc::run(
            weir.ports.grpc,
            &Workload {
                values: Values::Random(1),
                ..ADDRESSES
            },
            Duration::from_millis(200),
        );
        let empty = weir.resident_bytes();
        let mut filled = 1;
        for size in sizes {
            hit_each(&weir, filled..size);
            filled = size;
            print!(
                " {:.0} |",
                (weir.resident_bytes() - empty) / weir.metric("weir_memory_keys")
            );
        }
        println!();
    }
}

/// What deleting the keys frees, so it includes Redis's own tables of keys and expiries.
fn redis_bytes_per_key(mut weir: Service, keys: u64, hits: usize) -> f64 {
    for _ in 0..hits {
        hit_each(&weir, 0..keys);
    }
    // Its connections have buffers that shrink over time.
    weir.process.kill();
    let Store::Redis(redis) = &weir.store else {
        unreachable!("it was started on Redis")
    };
    // Redis 7 would allocate a histogram at each command's first use. Older ones refuse the
    // setting.
    _ = redis.try_query::<()>(&["CONFIG", "SET", "latency-tracking", "no"]);
    let used = || redis.info("used_memory").parse::<f64>().unwrap();
    let stored = redis.query::<f64>(&["DBSIZE"]);
    let full = used();
    redis.run(&["FLUSHALL", "SYNC"]);
    (full - used()) / stored
}

fn hit_each(weir: &Service, keys: Range<u64>) {
    let results = grpc::run(
        weir.ports.grpc,
        &Workload {
            values: Values::Each(keys),
            ..ADDRESSES
        },
        Duration::MAX,
    );
    assert_eq!(
        (results.denied, results.errors),
        (0, 0),
        "calls denied and failed"
    );
}

pub(crate) fn soak(options: &Options) {
    frozen_redis(options);
    ever_new_keys(options);
}

fn frozen_redis(options: &Options) {
    const STEPS: u32 = 12;
    let workload = Workload {
        pace: Some(10_000),
        in_flight: 1024,
        ..SPREAD
    };
    let weir = Service::weir(options, "weir", Store::redis(), &workload.rules(None));
    let redis = weir.store.processes()[0];
    let port = weir.ports.grpc;
    let step = options.freeze / STEPS;
    println!(
        "\n### Redis frozen for {:?}, at 20,000 calls a second with a 20 ms deadline\n",
        options.freeze
    );
    println!(
        "| Seconds | Redis | MiB | Answered by failure policy so far |\n\
         | ---: | --- | ---: | ---: |"
    );
    // One step before the freeze and two after it.
    let start = Instant::now();
    let duration = step * (STEPS + 3);
    let results = thread::scope(|scope| {
        let load = scope.spawn(|| grpc::run(port, &workload, duration));
        for index in 0..STEPS + 3 {
            let frozen = (1..=STEPS).contains(&index);
            if frozen {
                redis.freeze()
            } else {
                redis.thaw()
            }
            thread::sleep((step * (index + 1)).saturating_sub(start.elapsed()));
            let seconds = start.elapsed().as_secs_f64();
            let state = if frozen { "frozen" } else { "up" };
            let by_policy = weir.metric("weir_policy_decisions_total");
            println!(
                "| {seconds:.1} | {state} | {:.1} | {by_policy} |",
                weir.resident_mib()
            );
        }
        load.join().unwrap()
    });
    let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| results.latency_us(quantile));
    let rate = results.calls() / duration.as_secs_f64();
    println!(
        "\n{rate:.0} calls a second, {} failed; p50 {p50} µs, p99 {p99} µs, slowest {max} µs.",
        results.errors
    );
}

fn ever_new_keys(options: &Options) {
    let weir = Service::weir(options, "weir", Store::Memory, &ADDRESSES.rules(None));
    println!("\n### Distinct keys on the memory store\n");
    println!("| Keys sent | Keys held | Evicted | MiB |\n| ---: | ---: | ---: | ---: |");
    for step in 0..10 {
        let keys = step * options.keys..(step + 1) * options.keys;
        hit_each(&weir, keys.clone());
        let [held, evicted] =
            ["weir_memory_keys", "weir_memory_evictions_total"].map(|name| weir.metric(name));
        println!(
            "| {} | {held} | {evicted} | {:.1} |",
            keys.end,
            weir.resident_mib()
        );
    }
}
