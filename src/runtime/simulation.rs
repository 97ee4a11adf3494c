//! Several replicas of the real core against the Rust `step`, on a fake clock, held to the accuracy contract.
//!
//! A seed decides everything: the rules and flags, the traffic, and how the store and the network behave.
//!
//! ```sh
//! WEIR_SEEDS=100000 cargo test --lib simulation   # the long mode
//! WEIR_SEED=17 cargo test --lib simulation        # replays one seed, and prints what the store saw
//! ```

mod contract;
mod history;
mod holding;
mod sabotage;
mod scenario;
mod world;

use sabotage::Sabotage;
use scenario::Scenario;
use world::World;

const SEEDS: u64 = 300;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|text| text.parse().expect("a number"))
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> history::History {
    World::new(Scenario::of(seed), sabotage).run()
}

#[test]
fn the_contract_holds() {
    let seeds = variable("WEIR_SEED").map_or(0..variable("WEIR_SEEDS").unwrap_or(SEEDS), |seed| {
        seed..seed + 1
    });
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds.clone() {
        let history = run(seed, None);
        if variable("WEIR_SEED").is_some() {
            println!("{history}");
        }
        if let Err(breach) = contract::check(&history) {
            panic!(
                "{breach}\n{:?}\nReplay it with WEIR_SEED={seed}",
                history.scenario
            );
        }
        seen.extend(history.mechanisms());
    }
    if seeds.count() as u64 >= SEEDS {
        let missing: Vec<_> = history::MECHANISMS
            .iter()
            .filter(|name| !seen.contains(**name))
            .collect();
        assert!(missing.is_empty(), "no seed used {missing:?}");
    }
}

#[test]
fn a_seed_replays() {
    for seed in 0..10 {
        assert!(
            run(seed, None).to_string() == run(seed, None).to_string(),
            "seed {seed}"
        );
    }
}

#[test]
fn each_known_fault_breaks_its_line_of_the_contract() {
    for (sabotage, line) in sabotage::ALL {
        let breaks = |seed| {
            contract::check(&run(seed, Some(sabotage))).is_err_and(|breach| breach.line == line)
        };
        let mut seeds = (0..10 * SEEDS).filter(|&seed| sabotage.could_show_in(&Scenario::of(seed)));
        assert!(seeds.any(breaks), "{sabotage:?} went unnoticed");
    }
}
