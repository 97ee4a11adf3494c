//! The sections that measure what overrides and `/top` cost each call.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::time::Instant;

use serde_json::{Value, json};

use crate::Options;
use crate::comparison::compare;
use crate::service::{Service, Store};
use crate::workload::{DOMAIN, SPREAD, Values, Workload};

const MAX_OVERRIDES: u64 = 100_000;
const FIRST_ADDRESS: u32 = Ipv4Addr::new(10, 0, 0, 0).to_bits();

/// On the memory store, where the cost of matching shows most. A call that no override covers
/// searches the longest.
pub(crate) fn overrides(options: &Options) {
    let count = options.keys.min(MAX_OVERRIDES) as u32;
    let address = |number: u32| Ipv4Addr::from_bits(FIRST_ADDRESS + (number << 12));
    let kinds: [(&str, &dyn Fn(u32) -> Value); 3] = [
        ("values", &|n| json!([{"key": "user", "value": address(n)}])),
        (
            "ranges of 13 lengths",
            &|n| json!([{"key": "user", "cidr": format!("{}/{}", address(n), 20 + n % 13)}]),
        ),
        (
            "values, then any",
            &|n| json!([{"key": "user", "value": address(n)}, {"key": "path", "any": true}]),
        ),
    ];
    let write_value =
        |number, text: &mut String| write!(text, "9.0.{}.{}", number / 100, number % 100).unwrap();
    let workload = Workload {
        write_value,
        ..SPREAD
    };
    let start = |name| Service::weir(options, name, Store::Memory, &workload.rules(None));
    let mut services = vec![start("no overrides")];
    crate::servers::cryptography();
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .build()
        .unwrap();
    for (name, entries) in kinds {
        let service = start(name);
        let url = format!("http://127.0.0.1:{}/config/sets/bench", service.ports.admin);
        let item = |number| json!({"domain": DOMAIN, "entries": entries(number), "scale": 2});
        let body = json!({"overrides": (0..count).map(item).collect::<Vec<_>>()});
        let started = Instant::now();
        let reply = client.put(url).json(&body).send().unwrap();
        reply.error_for_status().unwrap();
        println!(
            "\nA set of {count} {name} is stored in {:.1?}.",
            started.elapsed()
        );
        services.push(service);
    }
    compare(
        options,
        &format!("{count} overrides of each kind, on the memory store"),
        &workload,
        services,
    );
}

/// `weir compat` tracks its busiest subjects only if it has an admin token, since it serves `/top`
/// only then.
pub(crate) fn top(options: &Options) {
    let workload = Workload {
        values: Values::Random(options.keys),
        ..SPREAD
    };
    let contenders = [
        ("without /top", &[][..]),
        ("with /top", &[("WEIR_ADMIN_TOKEN", "bench")]),
    ];
    let services = contenders
        .map(|(name, variables)| Service::compat(options, name, variables, &workload.rules(None)));
    compare(
        options,
        &format!("Tracking the busiest of {} keys", options.keys),
        &workload,
        services.into(),
    );
}
