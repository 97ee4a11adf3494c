//! Holds and lockouts in the simulation: settles that are lost, late, repeated and out of order, at any replica.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::history::{Claim, History, unix};
use super::scenario::{LENGTH, MS, Scenario, pick};
use super::world::World;
use super::{SEEDS, variable};
use crate::decide::Behaviour;
use crate::model::{
    Action, Algorithm, Descriptor, Entry, HoldId, Intent, Micros, Millis, Operation, Request,
    Source,
};

const MAX_HOLD: Micros = 2000 * MS;
/// Longer than any call can take.
const APART: Micros = 400 * MS;
const SLOTS: usize = 3;
const WAITS: [Millis; 2] = [1000, 2000];

fn scenario(seed: u64) -> Scenario {
    let (usual, rng) = (Scenario::of(seed), &mut Rng::with_seed(seed));
    // Their windows outlast a run, and a bucket's refill stays below one token.
    let mut budget = || {
        let algorithm = pick(rng, &Algorithm::ALL).name();
        format!("{{ unit: day, algorithm: {algorithm}, requests_per_unit: 150, max_hold: 2s }}")
    };
    let slots = format!("{{ concurrent: {SLOTS}, max_hold: 2s }}");
    let rules = format!(
        "domain: test\ndescriptors:
- {{ key: slots, rate_limit: {slots} }}
- {{ key: budget, rate_limit: {} }}
- {{ key: both, rate_limits: [{slots}, {}] }}
- {{ key: login, rate_limit: {{ unit: second, requests_per_unit: 8, lockout: [1s, 2s], max_hold: 2s }} }}",
        budget(),
        budget()
    );
    let behaviour = Behaviour {
        shadow_mode: false,
        quota_mode: false,
        ..usual.behaviour.clone()
    };
    // Only a run in which no deadline is missed has exact counts to check.
    Scenario {
        holds: true,
        hurried: rng.u8(..3) == 0,
        rules: [rules.clone(), rules],
        refunds: 0.0,
        behaviour,
        ..usual
    }
}

/// As Envoy does, it settles a hold whether or not that was admitted.
pub(super) fn traffic(rng: &mut Rng) -> Vec<(Micros, Request)> {
    let (mut calls, races) = (Vec::new(), rng.u8(..4) == 0);
    for _ in 0..rng.usize(3..12) {
        let mut at = rng.u64(APART..LENGTH);
        let keys = pick(
            rng,
            &[
                &["slots"][..],
                &["budget"],
                &["both"],
                &["login"],
                &["budget", "slots"],
            ],
        );
        for _ in 0..pick(rng, &[1, 2, 8, 20]) {
            at += rng.u64(..5 * MS);
            let id = HoldId(calls.len() as u64 + 1);
            let request = |intent, cost| {
                let descriptors = keys
                    .iter()
                    .map(|key| Descriptor::new(vec![Entry::new(key, "a")], intent, cost));
                Request {
                    domain: "test".into(),
                    descriptors: descriptors.collect(),
                }
            };
            calls.push((at, request(Intent::Hold(id), pick(rng, &[0, 1, 4, 4, 10]))));
            let usual = at + APART + rng.u64(..APART);
            let settles = match rng.u8(..10) {
                0 => vec![],
                1 => vec![at - APART],
                2 => vec![at + MAX_HOLD + APART],
                3 => vec![usual, usual + APART],
                4 if races => vec![at + rng.u64(..10 * MS)],
                _ => vec![usual],
            };
            calls.extend(
                settles
                    .into_iter()
                    .map(|at| (at, request(Intent::Settle(id), pick(rng, &[0, 0, 1, 4, 7])))),
            );
        }
    }
    calls
}

/// One limit of one hold, with the settles of its id in order.
struct Held<'h> {
    hold: &'h Claim,
    admitted: bool,
    settles: Vec<&'h Claim>,
}

impl Held<'_> {
    fn by_the_store(&self) -> bool {
        self.admitted && self.hold.is_from(Source::Store)
    }

    /// What it must cost in the end, if nothing failed and no settle raced it.
    fn due(&self) -> Option<u64> {
        let (start, mut estimate) = (
            self.hold.arrived,
            if self.admitted {
                self.hold.operation.cost
            } else {
                0
            },
        );
        let mut due = 0;
        for settle in &self.settles {
            if settle.arrived.abs_diff(start) < APART {
                return None;
            } else if (start..start + MAX_HOLD).contains(&settle.arrived) {
                estimate = 0;
            }
            due += settle.operation.cost;
        }
        Some(due + estimate)
    }
}

/// For each counter, its holds that got a reply.
fn holds(history: &History) -> BTreeMap<&str, Vec<Held<'_>>> {
    let mut calls: Vec<_> = history.calls.iter().collect();
    calls.sort_by_key(|(_, first, _)| *first);
    let limits = |first: usize| {
        let own = history.claims[first..]
            .iter()
            .take_while(move |claim| claim.call == first);
        own.filter(|claim| {
            !matches!(
                claim.key.meter().algorithm,
                Algorithm::Estimate | Algorithm::Lockout
            )
        })
    };
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for (request, first, denied) in &calls {
        let Intent::Hold(id) = request.descriptors[0].intent else {
            assert!(!denied, "a settle was denied");
            continue;
        };
        let settles = calls
            .iter()
            .filter(|(other, ..)| other.descriptors[0].intent == Intent::Settle(id));
        for hold in limits(*first) {
            let settles = settles
                .clone()
                .flat_map(|(_, first, _)| limits(*first))
                .filter(|it| it.key == hold.key);
            by_key.entry(hold.key.as_str()).or_default().push(Held {
                hold,
                admitted: !denied,
                settles: settles.collect(),
            });
        }
    }
    by_key
}

/// Returns the kinds of check that were made.
fn check(history: &History) -> BTreeSet<&'static str> {
    let (scenario, mut made) = (&history.scenario, BTreeSet::new());
    let all_answered = scenario.crash.is_none();
    let in_time = history
        .claims
        .iter()
        .all(|claim| claim.reply.is_some_and(|reply| reply.at < claim.deadline));
    let calm = all_answered && scenario.is_fair() && in_time;
    for (key, holds) in holds(history) {
        let (meter, allowance) = (holds[0].hold.key.meter(), holds[0].hold.operation.allowance);
        let used_at = |at: Micros| {
            let mut entries = history
                .journal
                .iter()
                .filter(|applied| applied.key.as_str() == key && applied.at <= at);
            let read = Operation::new(Action::DryRun, 0, allowance);
            entries.next_back().map_or(0, |last| {
                last.after.clone().step(meter.window, &read, unix(at)).used
            })
        };
        if meter.algorithm == Algorithm::Concurrent && all_answered {
            let end = |held: &Held| {
                held.settles
                    .iter()
                    .map(|it| it.arrived)
                    .fold(held.hold.arrived + MAX_HOLD - MS, u64::min)
            };
            let open = |at| {
                holds.iter().filter(move |held| {
                    held.by_the_store() && held.hold.reply.unwrap().at <= at && at < end(held)
                })
            };
            let most = holds
                .iter()
                .map(|held| open(held.hold.reply.unwrap().at).count())
                .max()
                .unwrap();
            assert!(most <= SLOTS, "{most} were in flight on {key}");
            made.extend((most == SLOTS).then_some("full"));
            // Only an admitted hold whose settle has not just come, in order, may have a slot.
            for at in (0..2 * LENGTH).step_by(100 * MS as usize).filter(|_| calm) {
                let may_hold = |held: &&Held| {
                    let (age, start) = (at.checked_sub(held.hold.arrived), held.hold.arrived);
                    let freed = held
                        .settles
                        .iter()
                        .any(|it| (start + APART..at.saturating_sub(APART)).contains(&it.arrived));
                    age.is_some_and(|age| {
                        age < APART || held.admitted && !freed && age < MAX_HOLD + APART
                    })
                };
                assert!(
                    used_at(at) <= holds.iter().filter(may_hold).count() as u64,
                    "{key} keeps a slot at {at}"
                );
                made.insert("freed");
            }
        } else if meter.algorithm.is_rate() && meter.window.seconds() > 1 && all_answered {
            let carried = history.journal.iter().filter(|applied| {
                applied.key.as_str() == key && matches!(applied.operation.action, Action::Carry(_))
            });
            let used = used_at(history.ended.max(2 * LENGTH))
                - carried.map(|applied| applied.recorded).sum::<u64>();
            let costs = |held: &Held| {
                held.settles
                    .iter()
                    .chain([&held.hold])
                    .map(|it| it.operation.cost)
                    .collect::<Vec<_>>()
            };
            let least: u64 = holds
                .iter()
                .filter(|held| held.by_the_store())
                .flat_map(|held| costs(held).into_iter().min())
                .sum();
            let everything = history
                .claims
                .iter()
                .filter(|claim| claim.key.as_str() == key)
                .map(|it| it.operation.cost);
            assert!(
                (least..=everything.sum()).contains(&used),
                "{key} ends at {used}, and at least {least} was due"
            );
            // A replica that has stopped takes no holds, and the others may still get their settles.
            if let Some(due) = holds
                .iter()
                .map(Held::due)
                .sum::<Option<u64>>()
                .filter(|_| calm && scenario.shutdown.is_none())
            {
                assert_eq!(used, due, "{key}");
                made.insert("exact");
            }
        }
    }
    made.extend(lockouts(history));
    made
}

fn lockouts(history: &History) -> Option<&'static str> {
    let locks = history
        .journal
        .iter()
        .filter(|applied| applied.operation.action == Action::Lock);
    let started: Vec<_> = locks
        .filter(|lock| lock.verdict.is_some_and(|verdict| verdict.receipt > 0))
        .collect();
    for (number, lock) in started.iter().enumerate() {
        assert_eq!(
            lock.operation.cost,
            WAITS[number.min(1)],
            "lockout {number}"
        );
        let during = lock.at..lock.at + (lock.operation.cost - 1) * MS;
        for (_, first, denied) in &history.calls {
            let asked = history.claims[*first..]
                .iter()
                .take_while(|claim| claim.call == *first)
                .find(|it| it.key == lock.key);
            let within = |claim: &&Claim| {
                during.contains(&claim.arrived) && during.contains(&claim.reply.unwrap().at)
            };
            let told = asked
                .filter(within)
                .is_some_and(|claim| claim.is_from(Source::Store));
            assert!(
                *denied || !told,
                "claim {first} was admitted during a lockout"
            );
        }
    }
    (started.len() > 1).then_some("grew")
}

#[test]
fn holds_and_lockouts_keep_their_promises() {
    let seeds = variable("WEIR_SEED").map_or(0..variable("WEIR_SEEDS").unwrap_or(SEEDS), |seed| {
        seed..seed + 1
    });
    let mut made = BTreeSet::new();
    for seed in seeds.clone() {
        let history = World::new(scenario(seed), None).run();
        if variable("WEIR_SEED").is_some() {
            println!("{history}");
        }
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&history)));
        made.extend(
            checked.unwrap_or_else(|_| {
                panic!("{:?}\nReplay it with WEIR_SEED={seed}", history.scenario)
            }),
        );
    }
    if seeds.count() as u64 >= SEEDS {
        assert_eq!(made, ["exact", "freed", "full", "grew"].into());
    }
}
