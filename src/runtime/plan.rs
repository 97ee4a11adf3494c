//! From a request and one version of the rules to the operations that it needs. Nothing here waits.

use bytes::Bytes;
use foldhash::HashSet;

use super::call::{Call, Check, Progress, Subject, Target};
use super::{ActiveRules, Atomicity, Worker};
use crate::model::{
    Action, Algorithm, Allowance, Counted, Descriptor, Intent, Key, MAX_LOG_LIMIT, Operation, Overdraft, RateLimit,
    Request, RequestedLimit,
};
use crate::rules::{NamedLimit, Rule};

pub(super) fn plan(worker: &Worker, rules: &ActiveRules, request: &Request) -> Call {
    let engine = worker.engine();
    let behaviour = engine.behaviour();
    let all_rules = rules.set().rules();
    let domain = rules.set().domain(&request.domain);
    let mut call = Call::with_capacity(request.descriptors.len());
    let mut replaced: Option<HashSet<&Bytes>> = None;

    for descriptor in &request.descriptors {
        let rule = domain.and_then(|domain| domain.find(&descriptor.entries)).map(|id| &all_rules[id]);
        let requested = descriptor.limit.filter(|_| domain.is_some()).map(|limit| requested_limit(limit, rule, worker));
        let operators = engine.overrides().get(&request.domain, &descriptor.entries).map(|set| fitted(set, rule));
        let target = match (operators.or(requested), rule) {
            (Some(limit), _) => {
                let on_store_failure = rule.and_then(|rule| rule.limits.first()?.limit.on_store_failure);
                Target::Override(RateLimit { on_store_failure, ..limit })
            }
            (None, Some(_)) => Target::Rule,
            (None, None) => Target::Nothing,
        };
        let applied = rule.filter(|_| target == Target::Rule);
        // An operator who raises a limit does not mean to switch on the rules that it replaces.
        if let Some(rule) = operators.map_or(applied, |_| rule).filter(|rule| !rule.replaces.is_empty()) {
            replaced.get_or_insert_default().extend(&rule.replaces);
        }
        call.subjects.push(Subject {
            target,
            matched: rule.map(|rule| rule.id),
            shadow: applied.is_some_and(|rule| rule.shadow_mode),
            quota: behaviour.quota_mode || applied.is_some_and(|rule| rule.quota_mode),
            checks: 0..0,
        });
    }

    let several = request.descriptors.len() > 1;
    let check_of = |rule: &Rule, named: &NamedLimit, descriptor: &Descriptor| {
        let key = behaviour.keys.key(named.limit.meter, &request.domain, rule.counted(&descriptor.entries));
        let operation = operation(descriptor, &named.limit, behaviour.atomicity, several, rule.listed);
        check(named.limit, named.name.clone(), key, operation)
    };
    for (subject, descriptor) in call.subjects.iter_mut().zip(&request.descriptors) {
        let first = call.checks.len();
        match (subject.target, subject.matched.map(|id| &all_rules[id])) {
            (Target::Override(limit), _) => {
                let values = descriptor.entries.iter().map(|entry| (&entry.key[..], Counted::Value(&entry.value)));
                let key = behaviour.keys.key(limit.meter, &request.domain, values);
                let operation = operation(descriptor, &limit, behaviour.atomicity, several, false);
                call.checks.push(check(limit, Bytes::new(), key, operation));
            }
            (Target::Rule, Some(rule)) if rule.limits.is_empty() => subject.target = Target::Unlimited,
            (Target::Rule, Some(rule)) => {
                for named in &rule.limits {
                    if !replaced.as_ref().is_some_and(|names| names.contains(&named.name)) {
                        call.checks.push(check_of(rule, named, descriptor));
                    }
                }
                if call.checks.len() == first {
                    (subject.target, subject.quota) = (Target::Replaced, behaviour.quota_mode);
                }
            }
            _ => {}
        }
        subject.checks = first..call.checks.len();
        // A reset also clears what the subject will meet when its override ends. The reply does not describe that.
        if let (Intent::Reset, Target::Override(_), Some(id)) = (descriptor.intent, subject.target, subject.matched) {
            let rule = &all_rules[id];
            call.checks.extend(rule.limits.iter().map(|named| check_of(rule, named, descriptor)));
        }
    }
    call
}

fn check(limit: RateLimit, name: Bytes, key: Key, operation: Operation) -> Check {
    Check { limit, name, key, operation, progress: Progress::Planned, late: None, held: false }
}

/// An operator's override keeps the rule's `overdraft` and, where it can go on with the rule's count, its `align`.
fn fitted(set: RateLimit, rule: Option<&Rule>) -> RateLimit {
    let mut limits = rule.into_iter().flat_map(|rule| &rule.limits).map(|named| named.limit);
    let shape = |limit: &RateLimit| (limit.meter.algorithm, limit.meter.window.seconds());
    match limits.clone().find(|limit| shape(limit) == shape(&set)) {
        Some(RateLimit { meter, overdraft, .. }) => RateLimit { meter, overdraft, ..set },
        None => RateLimit { overdraft: limits.next().and_then(|limit| limit.overdraft), ..set },
    }
}

/// A request's `limit` keeps the algorithm of the rule that it replaces, unless it is a log too long for the store.
fn requested_limit(requested: RequestedLimit, rule: Option<&Rule>, worker: &Worker) -> RateLimit {
    let with = |algorithm| RateLimit::new(algorithm, requested.requests_per_unit, requested.window);
    let algorithm = rule.and_then(|rule| rule.limits.first()).map(|named| named.limit.meter.algorithm);
    let limit = with(algorithm.unwrap_or_default());
    let too_long = algorithm == Some(Algorithm::SlidingLog)
        && (limit.requests_per_unit > MAX_LOG_LIMIT || worker.check(&limit).is_err());
    if too_long { with(Algorithm::SlidingCounter) } else { limit }
}

fn operation(
    descriptor: &Descriptor,
    limit: &RateLimit,
    atomicity: Atomicity,
    several: bool,
    listed: bool,
) -> Operation {
    let charges_by_default =
        limit.meter.algorithm == Algorithm::FixedWindow && !listed && atomicity != Atomicity::AllOrNothing;
    let overdraft = limit.overdraft.unwrap_or(if charges_by_default { Overdraft::Charge } else { Overdraft::Refuse });
    // A limit that spells out `charge` keeps its charge: it may be a bill for work already done.
    let reversible = (listed || several && atomicity != Atomicity::Independent)
        && limit.overdraft != Some(Overdraft::Charge)
        && descriptor.cost > 0;
    let action = match descriptor.intent {
        Intent::Charge if reversible => Action::Reserve,
        Intent::Charge => Action::Charge,
        Intent::Refund => Action::Refund,
        Intent::DryRun => Action::DryRun,
        Intent::Reset => Action::Reset,
    };
    // A limit of 0 never reaches the store, but its reset must: an earlier limit may have left a count.
    let least = u32::from(action == Action::Reset);
    let allowance =
        Allowance { rate: limit.requests_per_unit.max(least), capacity: limit.capacity().max(least), overdraft };
    Operation::new(action, descriptor.cost, allowance)
}
