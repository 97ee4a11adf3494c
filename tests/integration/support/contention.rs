//! The test of exactness that every shared store must pass.

use std::sync::Barrier;
use std::thread;

use super::weir::Weir;
use super::wire::descriptor;

pub(crate) const ALGORITHMS: [&str; 4] = [
    "fixed_window",
    "sliding_log",
    "sliding_counter",
    "token_bucket",
];

const CALLERS: usize = 200;
const CALLS_EACH: usize = 5;
const LIMIT: u32 = 500;

/// The domain `test`, with one key named after each algorithm. A year's window neither ends nor
/// refills in a test.
pub(crate) fn rule_per_algorithm(limit: u32) -> String {
    let rule = |name| {
        format!(
            "  - {{ key: {name}, rate_limit: {{ unit: year, requests_per_unit: {limit}, \
             algorithm: {name} }} }}\n"
        )
    };
    format!(
        "domain: test\ndescriptors:\n{}",
        ALGORITHMS.map(rule).concat()
    )
}

/// For each algorithm, 200 callers of two instances race for one key, and each unit of the limit
/// goes to one call.
pub(crate) fn two_instances_admit_exactly_the_limit(store: &str) {
    let rules = rule_per_algorithm(LIMIT);
    let start = || {
        Weir::serve(&rules)
            .store(store)
            .flag("--on-store-failure", "error")
            .flag("--workers", "2")
            .start()
    };
    let instances = [start(), start()];
    let clients: Vec<_> = (0..8).map(|index| instances[index % 2].client()).collect();
    for algorithm in ALGORITHMS {
        let barrier = &Barrier::new(CALLERS);
        let mut left: Vec<u32> = thread::scope(|scope| {
            let spawn = |index: usize| {
                let client = &clients[index % clients.len()];
                scope.spawn(move || {
                    barrier.wait();
                    [(); CALLS_EACH].map(|()| {
                        client
                            .hit("test", descriptor(algorithm, "contended"))
                            .verdict()
                    })
                })
            };
            let callers: Vec<_> = (0..CALLERS).map(spawn).collect();
            let verdicts = callers
                .into_iter()
                .flat_map(|caller| caller.join().unwrap());
            verdicts
                .filter_map(|(allowed, left)| allowed.then_some(left))
                .collect()
        });
        left.sort_unstable();
        assert_eq!(left.len(), LIMIT as usize, "calls admitted by {algorithm}");
        assert_eq!(
            left,
            Vec::from_iter(0..LIMIT),
            "what {algorithm} said was left"
        );
    }
}
