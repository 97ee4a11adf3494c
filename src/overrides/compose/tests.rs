//! Composing, by examples and by properties over seeded random overrides.

use fastrand::Rng;

use super::*;
use crate::model::{Align, Descriptor, Entry, Intent, Window};
use crate::overrides::{Overrides, Scope, TopUp};
use crate::rules::{Options, RuleSet, load_text};

const MINUTE: u64 = 60;
const MONTH: u64 = 30 * 86_400;
const ANN: [&str; 2] = ["10.0.0.1", "/a"];
/// Scopes that cover [`ANN`], from the most specific. `*` is any value.
const SCOPES: [[&str; 2]; 5] = [
    ANN,
    ["10.0.0.1", "*"],
    ["10.0.0.0/8", "/a"],
    ["*", "/a"],
    ["*", "*"],
];

fn rules(burst_name: &str) -> RuleSet {
    let text = format!(
        "
domain: d
descriptors:
  - key: ip
    descriptors:
      - key: path
        rate_limits:
          - {{ name: {burst_name}, unit: minute, requests_per_unit: 10 }}
          - {{ name: monthly, unit: month, requests_per_unit: 1000 }}"
    );
    load_text("rules", &text, &Options::default())
        .unwrap()
        .rules
}

fn on(values: &[&str], effect: Effect) -> Override {
    let cover = |text: &&str| match (*text, text.parse()) {
        ("*", _) => Cover::Any,
        (_, Ok(range)) => Cover::Range(range),
        (value, Err(_)) => Cover::Value(value.into()),
    };
    let entries = ["ip", "path"]
        .map(String::from)
        .into_iter()
        .zip(values.iter().map(cover));
    Override::new(Scope::new("d".into(), entries), effect, 0)
}

fn expiring(permanent: Override) -> Override {
    Override {
        expires_at: Some(1000),
        ..permanent
    }
}

fn fixed(hits: u64, seconds: u64) -> RateLimit {
    RateLimit::new(
        Algorithm::FixedWindow,
        hits,
        Window::of_seconds(seconds, Align::Epoch).unwrap(),
    )
}

fn block(everywhere: bool) -> Effect {
    Effect::Block {
        meter: fixed(0, MINUTE).meter,
        everywhere,
    }
}

fn target(name: &str) -> LimitRef {
    let window_seconds = Some(if name == "monthly" { MONTH } else { MINUTE });
    LimitRef {
        name: name.into(),
        window_seconds,
    }
}

fn named(name: &str, hits: u64) -> Effect {
    Effect::Amend(Box::new(Amendment {
        target: target(name),
        requests_per_unit: hits,
        algorithm: None,
        window: None,
        burst: None,
    }))
}

fn add(name: &str, amount: u64) -> Effect {
    Effect::Add(Box::new(TopUp {
        undated: None,
        target: target(name),
        amount,
        reference: amount.to_string(),
    }))
}

/// What applies to [`ANN`] at a time.
fn in_force_at(table: &Overrides, rules: &RuleSet, now: u64) -> InForce {
    let entries = vec![Entry::new("ip", ANN[0]), Entry::new("path", ANN[1])];
    let descriptor = Descriptor::new(entries, Intent::Charge, 1);
    let rule = rules.rules().first();
    compose(
        &table.covering_descriptor(b"d", &descriptor, rule, now),
        rule,
        None,
        &|_| true,
    )
}

fn table_of(overrides: &[Override]) -> Overrides {
    let table = Overrides::default();
    table.insert(overrides.to_vec(), None);
    table
}

fn in_force(overrides: &[Override]) -> InForce {
    in_force_at(&table_of(overrides), &rules("burst"), 0)
}

fn numbers(in_force: &InForce) -> Vec<u64> {
    in_force
        .limits
        .iter()
        .map(|each| each.limit.requests_per_unit)
        .collect()
}

#[test]
fn each_limit_takes_the_most_specific_override_that_bears_on_it() {
    let monthly = on(&SCOPES[1], named("monthly", 500_000));
    let burst = on(&ANN, named("burst", 50));
    assert_eq!(
        numbers(&in_force(&[monthly.clone(), burst.clone()])),
        [50, 500_000]
    );

    let doubled = |scope: usize| on(&SCOPES[scope], Effect::Scale(2.0));
    assert_eq!(
        numbers(&in_force(&[monthly.clone(), doubled(4)])),
        [20, 500_000]
    );
    assert_eq!(
        numbers(&in_force(&[monthly.clone(), doubled(1)])),
        [20, 500_000]
    );
    assert_eq!(numbers(&in_force(&[monthly, doubled(0)])), [20, 2000]);

    for (index, scope) in SCOPES.iter().enumerate() {
        let mut overrides = vec![on(scope, Effect::Scale(3.0))];
        overrides.extend((index + 1..SCOPES.len()).map(doubled));
        assert_eq!(numbers(&in_force(&overrides)), [30, 3000], "{scope:?}");
    }
}

#[test]
fn a_plain_limit_replaces_the_limits_that_no_closer_override_names() {
    let plan = on(&SCOPES[1], Effect::Replace(fixed(7000, MONTH)));
    assert_eq!(numbers(&in_force(std::slice::from_ref(&plan))), [7000]);
    assert_eq!(
        numbers(&in_force(&[plan.clone(), on(&ANN, named("burst", 50))])),
        [50, 7000]
    );
    assert_eq!(
        numbers(&in_force(&[plan.clone(), on(&ANN, named("monthly", 9))])),
        [9]
    );
    assert_eq!(
        numbers(&in_force(&[plan.clone(), on(&ANN, add("monthly", 5))])),
        [7005]
    );
    assert_eq!(
        numbers(&in_force(&[plan, on(&ANN, add("burst", 5))])),
        [7000]
    );
}

#[test]
fn a_plan_returns_after_a_raise_a_top_up_and_a_block_have_expired() {
    let table = table_of(&[
        Override {
            set: Some("billing".into()),
            ..on(&ANN, named("monthly", 100_000))
        },
        expiring(on(&ANN, named("monthly", 200_000))),
        expiring(on(&ANN, add("monthly", 5))),
        expiring(on(&SCOPES[4], add("monthly", 7))),
        expiring(on(&ANN, block(false))),
    ]);
    let during = in_force_at(&table, &rules("burst"), 999);
    assert!(during.block.is_some());
    assert_eq!(numbers(&during), [10, 200_012]);
    let after = in_force_at(&table, &rules("burst"), 1000);
    assert!(after.block.is_none());
    assert_eq!(numbers(&after), [10, 100_000]);
}

#[test]
fn a_renamed_limit_keeps_its_overrides_until_one_has_its_new_name() {
    let table = table_of(&[on(&ANN, named("burst", 50)), on(&ANN, add("burst", 1))]);
    assert_eq!(
        numbers(&in_force_at(&table, &rules("spike"), 0)),
        [51, 1000]
    );
    table.insert([on(&ANN, named("spike", 70))], None);
    assert_eq!(
        numbers(&in_force_at(&table, &rules("spike"), 0)),
        [71, 1000]
    );
}

#[test]
fn only_an_exemption_that_lies_inside_a_block_passes_it() {
    for (blocked, everywhere, exempted, passes) in [
        (&SCOPES[4][..], false, ANN, true),
        (&SCOPES[2], false, ANN, true),
        (&ANN, false, ANN, false),
        (&ANN, false, SCOPES[4], false),
        // Each covers subjects that the other does not.
        (&SCOPES[3], false, SCOPES[1], false),
        (&["10.0.0.0/8"], true, SCOPES[1], true),
        (&["10.0.0.1"], true, ANN, true),
        (&["10.0.0.1"], true, SCOPES[1], false),
        (&["10.0.0.1"], true, SCOPES[3], false),
    ] {
        let result = in_force(&[
            on(blocked, block(everywhere)),
            on(&exempted, Effect::Exempt),
        ]);
        assert_eq!(result.block.is_none(), passes, "{blocked:?} {exempted:?}");
    }
}

/// Overrides with distinct ids. None is `exempt`.
fn random_overrides(random: &mut Rng) -> Vec<Override> {
    let mut overrides: Vec<Override> = Vec::new();
    for _ in 0..random.u8(1..8) {
        let name = random.choice(["burst", "monthly", "renamed"]).unwrap();
        let amount = random.u64(1..100);
        let effect = match random.u8(..12) {
            0 => block(random.bool()),
            1 => Effect::Shadow,
            2 | 3 => Effect::Scale(amount as f64 / 10.0),
            4 | 5 => Effect::Replace(fixed(amount, random.choice([1, MINUTE, MONTH]).unwrap())),
            6 | 7 => add(name, amount),
            _ => named(name, amount),
        };
        let new = Override {
            expires_at: random.bool().then(|| random.u64(1..1000)),
            set: random
                .choice([None, Some("a"), Some("b")])
                .unwrap()
                .map(Box::from),
            revision: random.u64(..),
            ..on(&random.choice(SCOPES).unwrap(), effect)
        };
        if overrides.iter().all(|old| old.id() != new.id()) {
            overrides.push(new);
        }
    }
    overrides
}

fn for_random_overrides(mut check: impl FnMut(&mut Rng, &RuleSet, Vec<Override>)) {
    let rules = rules("burst");
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let overrides = random_overrides(&mut random);
        check(&mut random, &rules, overrides);
    }
}

#[test]
fn the_order_of_setting_does_not_matter() {
    for_random_overrides(|random, rules, mut overrides| {
        // Revisions grow in the order of setting.
        let mut set_in_order = || {
            random.shuffle(&mut overrides);
            let numbered = (1..).zip(&overrides);
            let shared: Vec<_> = numbered
                .map(|(revision, it)| {
                    Arc::new(Override {
                        revision,
                        ..it.clone()
                    })
                })
                .collect();
            let result = compose(&shared, rules.rules().first(), None, &|_| true);
            let limits: Vec<_> = result
                .limits
                .iter()
                .map(|it| (it.limit, it.origin))
                .collect();
            (
                limits,
                result.block.map(|block| block.expires_at),
                result.shadow,
            )
        };
        assert_eq!(set_in_order(), set_in_order());
    });
}

#[test]
fn a_block_always_wins_and_changes_no_limit() {
    for_random_overrides(|random, rules, mut overrides| {
        let before = in_force_at(&table_of(&overrides), rules, 0);
        overrides.push(on(&random.choice(SCOPES).unwrap(), block(random.bool())));
        let after = in_force_at(&table_of(&overrides), rules, 0);
        assert_eq!(
            after.blocking_limit(None).map(|limit| limit.capacity()),
            Some(0)
        );
        assert_eq!(after.limits, before.limits);
    });
}

#[test]
fn adding_an_override_and_removing_it_changes_nothing() {
    let mut had_an_effect = 0;
    for_random_overrides(|_, rules, mut overrides| {
        let added = overrides.pop().unwrap();
        let table = table_of(&overrides);
        let before = in_force_at(&table, rules, 0);
        table.insert([added.clone()], None);
        had_an_effect += usize::from(in_force_at(&table, rules, 0) != before);

        let number = added.scope_id.page();
        let mut page = table.page(number);
        page.retain(|each| each.id() != added.id());
        table.replace_page(number, page, None);
        assert_eq!(in_force_at(&table, rules, 0), before);
    });
    assert!(had_an_effect > 200, "{had_an_effect}");
}

#[test]
fn every_limit_can_be_counted_and_has_a_counter_of_its_own() {
    for_random_overrides(|_, rules, overrides| {
        let limits = in_force_at(&table_of(&overrides), rules, 0).limits;
        assert!(!limits.is_empty());
        for (index, each) in limits.iter().enumerate() {
            assert_eq!(each.limit.check(), Ok(()));
            assert!(
                !uses_counter(&limits[..index], each.limit.meter),
                "{limits:?}"
            );
        }
    });
}
