//! What a seed stands for: a fleet, its rules and flags, its traffic and its weather.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::decide::{Atomicity, Behaviour};
use crate::model::{
    Algorithm, Descriptor, Entry, FailurePolicy, Intent, KeyFormat, Micros, Request,
};

pub(super) const MS: Micros = 1000;
/// Calls arrive for this long.
pub(super) const LENGTH: Micros = 4000 * MS;

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub seed: u64,
    pub replicas: usize,
    pub workers: usize,
    pub behaviour: Behaviour,
    /// The rules at the start, and after a reload.
    pub rules: [String; 2],
    pub reloads: bool,
    /// The rules and the traffic are those of [`super::holding`].
    pub holds: bool,
    /// Half the calls have Envoy's short deadline.
    pub hurried: bool,
    /// The shares of calls that are refunded, and that are resets.
    pub refunds: f64,
    pub resets: f64,
    /// Refunds all go to the last worker, which the others then know nothing of, and are only for denied calls.
    pub refunds_apart: bool,
    /// One way, between a worker and the store.
    pub delay: Range<Micros>,
    /// The share of store calls that are refused or lost.
    pub faults: f64,
    /// All store calls are refused.
    pub outage: Range<Micros>,
    /// When the first replica is told to stop, and when the last one dies.
    pub shutdown: Option<Micros>,
    pub crash: Option<Micros>,
}

/// The keys of the rules, each with the number of its values.
const KEYS: [(&str, usize); 6] = [
    ("plain", 2),
    ("team", 1),
    ("user", 3),
    ("list", 2),
    ("mode", 2),
    ("large", 2),
];

/// What the Go service has counted under each of its keys.
pub(super) const CARRIED: u64 = 2;

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub(super) fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let atomicity = pick(
            rng,
            &[
                Atomicity::Independent,
                Atomicity::AllOrNothing,
                Atomicity::OthersGiveBack,
            ],
        );
        let policies = [
            FailurePolicy::Allow,
            FailurePolicy::Deny,
            FailurePolicy::Error,
        ];
        let replicas = rng.u32(1..=3);
        let mut keys = KeyFormat::default();
        keys.carry_over = (rng.u8(..4) == 0).then(String::new);
        let behaviour = Behaviour {
            keys,
            replicas,
            prefetch: rng.u8(..3) == 0,
            atomicity,
            on_store_failure: if rng.u8(..4) == 0 {
                pick(rng, &policies)
            } else {
                FailurePolicy::Local
            },
            store_timeout: Duration::from_millis(pick(rng, &[100, 150])),
            shadow_mode: rng.u8(..20) == 0,
            quota_mode: rng.u8(..20) == 0,
            ..Behaviour::default()
        };
        let (shapes, outage) = (rng.u64(..), rng.u64(..LENGTH));
        Self {
            seed,
            replicas: replicas as usize,
            workers: rng.usize(1..=2),
            behaviour,
            rules: [0, 2].map(|more| rules(&mut Rng::with_seed(shapes), more)),
            holds: false,
            hurried: true,
            reloads: rng.u8(..4) == 0,
            refunds: pick(rng, &[0.0, 0.0, 0.0, 0.3, 1.0]),
            refunds_apart: rng.bool(),
            resets: pick(rng, &[0.0, 0.0, 0.0, 0.02]),
            delay: pick(rng, &[50, 50, 50, 4 * MS])..pick(rng, &[5 * MS, 5 * MS, 10 * MS, 45 * MS]),
            faults: pick(rng, &[0.0, 0.0, 0.0, 0.05, 0.3]),
            outage: outage..outage + pick(rng, &[0, 0, 0, 50 * MS, 1500 * MS]),
            shutdown: (rng.u8(..3) == 0).then(|| rng.u64(..LENGTH)),
            crash: (rng.u8(..10) == 0).then(|| rng.u64(..LENGTH)),
        }
    }

    /// Whether the store answers every call.
    pub(super) fn is_fair(&self) -> bool {
        self.faults == 0.0 && self.outage.is_empty()
    }

    /// Runs of equal requests: from lone calls to floods, and often across the end of a second.
    pub(super) fn traffic(&self, rng: &mut Rng) -> Vec<(Micros, Request)> {
        if self.holds {
            return super::holding::traffic(rng);
        }
        let mut calls = Vec::new();
        for _ in 0..rng.usize(5..25) {
            let mut at = if rng.bool() {
                rng.u64(..LENGTH)
            } else {
                rng.u64(1..4) * 1000 * MS - rng.u64(..20 * MS)
            };
            let descriptors = (0..pick(rng, &[1, 1, 2, 2, 3]))
                .map(|_| self.descriptor(rng))
                .collect();
            let request = Request {
                domain: "test".into(),
                descriptors,
            };
            let gap = pick(rng, &[1, MS, 5 * MS, 40 * MS]);
            let count = pick(rng, &[1, 1, 4, 15, 40]);
            // The last few come once the refunds of the others are in.
            for number in 0..count + rng.usize(..3) {
                at += if number == count {
                    400 * MS
                } else {
                    rng.u64(..gap)
                };
                calls.extend((at < LENGTH).then(|| (at, request.clone())));
            }
        }
        calls
    }

    fn descriptor(&self, rng: &mut Rng) -> Descriptor {
        let (key, values) = pick(rng, &KEYS);
        let intent = match rng.f64() {
            share if share < 3.0 * self.resets => Intent::Reset,
            share if share > 0.97 => Intent::DryRun,
            _ => Intent::Charge,
        };
        let entry = Entry::new(key, rng.usize(..values).to_string());
        Descriptor::new(
            vec![entry],
            intent,
            pick(rng, &[1, 1, 1, 1, 1, 1, 0, 2, 3, 20]),
        )
    }
}

/// `more` raises the limits.
fn rules(rng: &mut Rng, more: u32) -> String {
    let mut limit = |count: u32, units: &[&str], usual: bool| {
        let algorithm = if usual {
            Algorithm::FixedWindow
        } else {
            pick(rng, &Algorithm::ALL)
        };
        let overdraft = if usual {
            ""
        } else {
            pick(
                rng,
                &["", "", "", "overdraft: charge,", "overdraft: refuse,"],
            )
        };
        // A bucket that was last written at another rate is not comparable with one that was not.
        let size = match algorithm {
            Algorithm::TokenBucket => {
                format!("requests_per_unit: {count}, burst: {}", count + more)
            }
            _ => format!("requests_per_unit: {}", count + more),
        };
        format!(
            "{{ {overdraft} unit: {}, algorithm: {}, {size} }}",
            pick(rng, units),
            algorithm.name()
        )
    };
    let either = &["second", "hour"];
    let rules = [
        format!("key: plain, rate_limit: {}", limit(5, either, true)),
        format!("key: team, rate_limit: {}", limit(25, either, false)),
        format!("key: user, rate_limit: {}", limit(4, either, false)),
        format!(
            "key: list, rate_limits: [{}, {}]",
            limit(4, &["second"], false),
            limit(12, &["hour"], false)
        ),
        format!(
            "key: mode, value: '0', shadow_mode: true, rate_limit: {}",
            limit(3, either, false)
        ),
        format!(
            "key: mode, value: '1', quota_mode: true, rate_limit: {}",
            limit(3, either, false)
        ),
        format!(
            "key: large, rate_limits: [{}, {}]",
            limit(700, &["second"], true),
            limit(300, &["hour"], true)
        ),
        format!(
            "key: large, value: '0', rate_limit: {}",
            limit(400, either, true)
        ),
    ];
    format!(
        "domain: test\ndescriptors:\n{}",
        rules.map(|rule| format!("- {{ {rule} }}\n")).concat()
    )
}
