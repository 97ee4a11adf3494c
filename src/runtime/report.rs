//! From a settled call to its decision and its metrics.

use std::sync::Arc;

use smallvec::SmallVec;

use super::call::{Call, Check, Progress, Subject, Target};
use super::{ActiveRules, Engine, Outcome, Reading, Refusal, Source, Standing, Status};
use crate::metrics::{CallCode, Judged, Series, WorkerMetrics};
use crate::model::{Descriptor, Intent, Request};

pub(super) fn code(result: &Result<Outcome, Refusal>) -> CallCode {
    match result {
        Ok(decision) if decision.over_limit => CallCode::OverLimit,
        Ok(_) => CallCode::Ok,
        Err(refusal) if refusal.is_invalid() => CallCode::Invalid,
        Err(_) => CallCode::Unavailable,
    }
}

pub(super) fn report(
    engine: &Engine,
    metrics: &WorkerMetrics,
    rules: Arc<ActiveRules>,
    request: &Request,
    call: Call,
) -> Result<Outcome, Refusal> {
    let mut statuses = SmallVec::with_capacity(call.subjects.len());
    for (subject, descriptor) in call.subjects.iter().zip(&request.descriptors) {
        let checks = &call.checks[subject.checks.clone()];
        let usage = most_telling(checks);
        if descriptor.intent == Intent::Charge {
            let failed = checks.iter().any(is_unanswered_by_store);
            record(engine, &rules, request, descriptor, subject, usage.as_ref(), failed);
        }
        if usage.as_ref().is_some_and(|usage| usage.source == Source::Cache) {
            metrics.cache_hits.add(1);
        }
        let unlimited = if subject.target == Target::Unlimited { Standing::Unlimited } else { Standing::NoLimit };
        statuses.push(Status {
            over_limit: !subject.shadow && call.is_denied(subject),
            standing: usage.map_or(unlimited, Standing::Limited),
            rule: subject.matched.filter(|_| matches!(subject.target, Target::Rule | Target::Unlimited)),
        });
    }

    let mut over_limit = call.is_over_limit();
    if over_limit && engine.behaviour().shadow_mode {
        metrics.shadowed_calls.add(1);
        over_limit = false;
    }
    // A denial holds whatever the failed limit would have said, and an error would let the request through.
    for check in call.checks.iter().filter(|_| !over_limit) {
        if let Progress::Failed(error) = &check.progress {
            metrics.failed_calls.add(1);
            return Err(Refusal::Store(error.clone()));
        }
    }
    Ok(Outcome { over_limit, statuses, rules })
}

fn is_unanswered_by_store(check: &Check) -> bool {
    !matches!(check.progress, Progress::Answered(answer) if matches!(answer.source, Source::Store | Source::Cache))
}

/// The denial with the longest wait, else the limit with the least left; the first of equals.
fn most_telling(checks: &[Check]) -> Option<Reading> {
    let usages = checks.iter().filter_map(|check| {
        let Progress::Answered(answer) = check.progress else { return None };
        Some(Reading { limit: check.limit, name: check.name.clone(), verdict: answer.verdict, source: answer.source })
    });
    usages.min_by_key(|usage| (usage.verdict.admitted, std::cmp::Reverse(usage.verdict.retry), usage.remaining()))
}

fn record(
    engine: &Engine,
    rules: &Arc<ActiveRules>,
    request: &Request,
    descriptor: &Descriptor,
    subject: &Subject,
    usage: Option<&Reading>,
    by_policy: bool,
) {
    let (behaviour, all) = (engine.behaviour(), engine.metrics().series());
    let count = |series: &Series| {
        if by_policy {
            series.by_policy.add(1);
        }
        match usage {
            Some(usage) => series.record(Judged {
                verdict: usage.verdict,
                cost: descriptor.cost,
                capacity: usage.limit.capacity().into(),
                near_ratio: behaviour.near_limit_ratio,
                shadow: subject.shadow,
                shadow_everything: behaviour.shadow_mode,
                cached: usage.source == Source::Cache,
            }),
            None if subject.target == Target::Unlimited => series.allowed.add(1),
            None => {}
        }
    };
    match (subject.target, subject.matched.map(|id| &rules.set().rules()[id])) {
        (Target::Replaced, _) => {}
        (Target::Nothing, _) => {
            match rules.series_of_domain(&request.domain) {
                Some(series) => series.unmatched.add(1),
                None => all.of_unknown_domain(&request.domain).unknown_domain.add(1),
            }
            if behaviour.log_unmatched {
                engine.unmatched.offer(rules, &request.domain, &descriptor.entries, behaviour.keys.hashes_values());
            }
        }
        (Target::Override(_), rule) => {
            let own = rule.map_or_else(
                || all.of_overrides(&request.domain),
                |rule| rules.series_of(rule, engine.metrics()).clone(),
            );
            let detailed = behaviour.detailed_override_metrics.then(|| all.of_descriptor(&own, &descriptor.entries));
            count(&detailed.flatten().unwrap_or(own));
        }
        (Target::Rule | Target::Unlimited, Some(rule)) => {
            let own = rules.series_of(rule, engine.metrics());
            count(all.of_values(own, rule, &descriptor.entries).as_ref().unwrap_or(own));
        }
        (Target::Rule | Target::Unlimited, None) => {}
    }
}
