//! The ways in which an override may not do what it seems to. Each is a clause, which the console
//! puts after "But".

use std::time::Duration;

use crate::admin::Admin;
use crate::admin::counters::read_counter;
use crate::admin::covered::Covered;
use crate::model::{Algorithm, Counted, Intent, Verdict};
use crate::overrides::storage::Record;
use crate::overrides::{Cover, Effect};
use crate::rules::{Rule, client_network};

/// What can be told before the override is set. `rules` are those that its subjects reach.
pub(super) fn before(
    covered: &Covered,
    record: &Record,
    rules: &[&Rule],
    shadow_mode: bool,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if rules.is_empty() {
        warnings.push(
            "this subject reaches no rule; check that callers send exactly these entries".into(),
        );
    }
    warnings.extend(
        covered
            .entries
            .iter()
            .filter_map(|(key, cover)| odd_value(key, cover.value()?)),
    );
    warnings.extend(
        rules
            .iter()
            .find_map(|rule| part_of_a_network(covered, rule)),
    );
    if !(record.blocks() && matches!(record.effect, Effect::Replace(_))) {
        warnings.extend(
            rules
                .iter()
                .find_map(|rule| against_rule(&record.effect, rule)),
        );
    }
    if shadow_mode && record.effect != Effect::Shadow {
        warnings.push("this weir runs with `--shadow-mode`, so it denies nobody".into());
    }
    warnings
}

fn odd_value(key: &str, value: &str) -> Option<String> {
    let (what, instead) = if value.trim().is_empty() {
        ("is blank", r#"; for every value, use `"any": true`"#)
    } else if value.trim() != value {
        ("starts or ends with white space", "")
    } else if value.contains('*') {
        (
            "has a `*`, which is no wildcard here",
            r#"; for every value, use `"any": true`"#,
        )
    } else if value.contains('/') && client_network(value.as_bytes()).is_some() {
        (
            "looks like a range",
            "; for every address in it, use `cidr`",
        )
    } else {
        return None;
    };
    Some(format!(
        "the value of `{key}` {what}, and only calls with exactly that text are covered{instead}"
    ))
}

fn part_of_a_network(covered: &Covered, rule: &Rule) -> Option<String> {
    let example = covered.example().descriptor_entries();
    covered.entries.iter().zip(rule.counted(&example)).find_map(|((key, cover), (_, counted))| {
        let own = match cover {
            Cover::Value(value) => client_network(value.as_bytes())?,
            Cover::Range(range) => *range,
            Cover::Any => return None,
        };
        let Counted::Network(network) = counted else { return None };
        (network.prefix_len() < own.prefix_len()).then(|| {
            format!(
                "the rule counts `{key}` by the network `{network}`, and this covers only part of it, so the client \
                 can move to another address; give that network as `cidr`"
            )
        })
    })
}

fn against_rule(effect: &Effect, rule: &Rule) -> Option<String> {
    let place = &rule.place;
    let count = rule.limits.len();
    let burst = rule.limits.first().and_then(|named| named.limit.burst);
    Some(match effect {
        Effect::Replace(_) if count > 1 => format!(
            "this replaces all {count} limits of the rule at {place}, so the others are dropped; \
             `limit_name` changes one, and `scale` all"
        ),
        Effect::Replace(_)
            if rule
                .limits
                .iter()
                .any(|it| it.lockout.is_some() || !it.limit.meter.algorithm.is_rate()) =>
        {
            format!(
                "this is a plain rate, so the `concurrent` or `lockout` of the rule at {place} is dropped; \
             `limit_name` and `scale` keep it"
            )
        }
        Effect::Replace(_) if rule.shadow_mode => {
            format!(
                "the rule at {place} is in shadow mode and this override is not, so it can deny"
            )
        }
        Effect::Replace(limit)
            if limit.meter.algorithm == Algorithm::TokenBucket && limit.burst.is_none() =>
        {
            let burst = burst.filter(|&burst| burst != limit.capacity())?;
            let capacity = limit.capacity();
            format!(
                "the burst goes from the rule's {burst} to {capacity}, the new limit; give `burst` to choose it"
            )
        }
        Effect::Scale(_) if count == 0 => {
            format!("the rule at {place} is unlimited, and stays so; use `limit`")
        }
        Effect::Amend(change) if rule.limits.iter().all(|named| named.name != change.name) => {
            format!(
                "the rule at {place} has no limit named `{}`, and stays as it is",
                change.name
            )
        }
        Effect::Scale(_) | Effect::Amend(_) if rule.shadow_mode => {
            format!("the rule at {place} stays in shadow mode, so it denies nobody")
        }
        _ => return None,
    })
}

/// A subject has one override, so changing a second limit of its list undoes the change to the
/// first.
pub(super) fn about_replaced(new: &Effect, old: &Effect) -> Option<String> {
    let Effect::Amend(new) = new else { return None };
    let undone = match old {
        Effect::Amend(old) if old.name != new.name => format!("`{}` is", old.name),
        Effect::Scale(_) => "the other limits are".into(),
        _ => return None,
    };
    Some(format!(
        "this takes the place of the subject's earlier override, so {undone} back at the rule's"
    ))
}

/// Once the override is set: whether what the subject has spent still keeps it out. The store is
/// read directly, so that setting an override shows in no metric of calls.
pub(super) async fn still_spent(
    covered: &Covered,
    record: &Record,
    admin: &Admin,
) -> Option<String> {
    let subject = covered
        .only_subject()
        .filter(|_| record.effect != Effect::Shadow && !record.blocks())?;
    let counters = admin
        .context
        .worker
        .counters(&subject.request(Intent::DryRun, 0));
    let store = admin.store().await.ok()?;
    for (key, limit) in counters
        .into_iter()
        .filter(|(_, limit)| limit.capacity() > 0)
    {
        let (Verdict { used, reset, .. }, capacity) = (
            read_counter(&*store, &key, &limit).await.ok()?,
            limit.capacity(),
        );
        if used >= capacity {
            let wait = humantime::format_duration(Duration::from_secs(reset.div_ceil(1000)));
            return Some(format!(
                "the subject has already used {used} of its {capacity}, perhaps with calls that were denied, so it is \
                 still denied, for up to {wait}; reset its counters (`POST /reset`) to let it in now"
            ));
        }
    }
    None
}
