//! The first stage of a call: from a request and one version of the rules to the operations that it needs.

use bytes::Bytes;
use foldhash::HashSet;
use smallvec::SmallVec;

use super::call::{Call, Part, Scope, Stage, Target};
use super::check::{Check, Record, Role};
use super::{Atomicity, Behaviour};
use crate::model::{
    Action, Algorithm, Allowance, Counted, DEFAULT_MAX_HOLD, Descriptor, FailurePolicy, Intent,
    Key, MAX_LOG_LIMIT, Meter, Millis, Operation, Overdraft, RateLimit, Request, RequestedLimit,
    Terms, Window,
};
use crate::overrides::{Effect, Overrides};
use crate::rules::{NamedLimit, Rule, RuleSet};

pub(crate) struct Planner<'a> {
    pub behaviour: &'a Behaviour,
    pub rules: &'a RuleSet,
    pub overrides: &'a Overrides,
    /// Whether the store can count a limit.
    pub can_count: &'a (dyn Fn(&RateLimit) -> bool + Sync),
}

impl Planner<'_> {
    pub(crate) fn plan(&self, request: &Request, at: Millis) -> Call {
        let (mut parts, replaced) = self.parts(request, at);
        let mut checks = SmallVec::with_capacity(parts.len());
        let (keys, several) = (&self.behaviour.keys, parts.len() > 1);
        let add = |checks: &mut SmallVec<_>,
                   rule: &Rule,
                   named: &NamedLimit,
                   effect: Option<&Effect>,
                   asked: &Descriptor| {
            let limit = effect
                .map(|effect| effect.on(named, rule))
                .filter(self.can_count)
                .unwrap_or(named.limit);
            let key = keys.key(limit.meter, &request.domain, rule.counted(&asked.entries));
            let counter = checks.len();
            checks.push(self.check(limit, named.name.clone(), key, asked, several, rule.listed));
            self.plan_hold(checks, asked.intent, named.max_hold);
            if let Some(waits) = &named.lockout {
                self.plan_lockout(checks, counter, asked.intent, waits);
            }
        };
        for (part, descriptor) in parts.iter_mut().zip(&request.descriptors) {
            let first = checks.len();
            let rule = part.matched.map(|id| &self.rules.rules()[id]);
            let effect = part.in_force.as_ref().map(|in_force| &in_force.effect);
            match (part.target, rule) {
                (Target::Substitute(limit), _) => {
                    let key = self.substitutes_key(limit, &request.domain, descriptor, part, rule);
                    checks.push(self.check(limit, Bytes::new(), key, descriptor, several, false));
                    let max_hold = rule
                        .and_then(|rule| rule.limits.first())
                        .map(|named| named.max_hold);
                    self.plan_hold(
                        &mut checks,
                        descriptor.intent,
                        max_hold.unwrap_or(DEFAULT_MAX_HOLD),
                    );
                }
                (Target::Rule, Some(rule)) if rule.limits.is_empty() => {
                    part.target = Target::Unlimited
                }
                (Target::Rule, Some(rule)) => {
                    for named in &rule.limits {
                        if !replaced
                            .as_ref()
                            .is_some_and(|names| names.contains(&named.name))
                        {
                            add(&mut checks, rule, named, effect, descriptor);
                        }
                    }
                    if checks.len() == first {
                        (part.target, part.quota) = (Target::Replaced, self.behaviour.quota_mode);
                    }
                }
                _ => {}
            }
            part.checks = first..checks.len();
            // A reset also clears what the subject will meet when its override ends. The reply does not describe that.
            let beaten = matches!(part.target, Target::Substitute(_))
                || matches!(effect, Some(Effect::Amend(_)));
            if let Some(rule) = rule.filter(|_| descriptor.intent == Intent::Reset && beaten) {
                rule.limits
                    .iter()
                    .for_each(|named| add(&mut checks, rule, named, None, descriptor));
            }
        }
        let scope = match self.behaviour.atomicity {
            _ if self.behaviour.shadow_mode => Scope::Nothing,
            Atomicity::Independent => Scope::Descriptor,
            Atomicity::AllOrNothing | Atomicity::OthersGiveBack => Scope::WholeCall,
        };
        Call {
            parts,
            checks,
            scope,
            stage: Stage::Reserve,
            awaited: 0,
            outstanding: 0,
            at,
        }
    }

    /// What applies to each descriptor, and the names of the limits that those rules switch off.
    fn parts(
        &self,
        request: &Request,
        at: Millis,
    ) -> (SmallVec<[Part; 1]>, Option<HashSet<&Bytes>>) {
        let domain = self.rules.domain(&request.domain);
        let mut parts = SmallVec::with_capacity(request.descriptors.len());
        let mut replaced: Option<HashSet<&Bytes>> = None;
        for descriptor in &request.descriptors {
            let rule = domain
                .and_then(|domain| domain.find(&descriptor.entries))
                .map(|id| &self.rules.rules()[id]);
            let requested = descriptor
                .limit
                .filter(|_| domain.is_some())
                .map(|limit| self.requested(limit, rule));
            let in_force = self.overrides.get(&request.domain, descriptor, rule, at);
            let effect = in_force.as_ref().map(|in_force| &in_force.effect);
            let target = match (
                effect.map_or(requested, |effect| effect.substitute(requested, rule)),
                rule,
            ) {
                (Some(limit), _) => {
                    let first = rule
                        .and_then(|rule| rule.limits.first())
                        .map_or(limit, |named| named.limit);
                    Target::Substitute(RateLimit {
                        on_store_failure: first.on_store_failure,
                        prefetch: first.prefetch,
                        ..limit
                    })
                }
                (None, Some(_)) => Target::Rule,
                (None, None) => Target::Nothing,
            };
            let applied = rule.filter(|_| target == Target::Rule);
            // An operator who raises a limit does not mean to switch on the rules that it replaces.
            let replacing = if matches!(effect, Some(Effect::Replace(_))) {
                rule
            } else {
                applied
            };
            if let Some(rule) = replacing.filter(|rule| !rule.replaces.is_empty()) {
                replaced.get_or_insert_default().extend(&rule.replaces);
            }
            parts.push(Part {
                target,
                matched: rule.map(|rule| rule.id),
                shadow: effect == Some(&Effect::Shadow)
                    || applied.is_some_and(|rule| rule.shadow_mode),
                quota: self.behaviour.quota_mode || applied.is_some_and(|rule| rule.quota_mode),
                checks: 0..0,
                in_force,
            });
        }
        (parts, replaced)
    }

    /// A substitute counts by the descriptor's values. Where it is an override of many subjects, a network that the
    /// rule counts as one client stays one: otherwise, tightening a rule would free whoever has many addresses.
    fn substitutes_key(
        &self,
        limit: RateLimit,
        domain: &[u8],
        asked: &Descriptor,
        part: &Part,
        rule: Option<&Rule>,
    ) -> Key {
        let is_wide = part
            .in_force
            .as_ref()
            .is_some_and(|it| it.wide.is_some() && matches!(it.effect, Effect::Replace(_)));
        if let Some(rule) = rule.filter(|_| is_wide) {
            return self
                .behaviour
                .keys
                .key(limit.meter, domain, rule.clients(&asked.entries));
        }
        let entries = rule.map_or(asked.entries[..].into(), |rule| {
            rule.canonical(&asked.entries)
        });
        let values = entries
            .iter()
            .map(|entry| (&entry.key[..], Counted::Value(&entry.value)));
        self.behaviour.keys.key(limit.meter, domain, values)
    }

    /// A request's `limit` keeps the algorithm of the rule that it replaces, unless it is a log too long for the store.
    fn requested(&self, requested: RequestedLimit, rule: Option<&Rule>) -> RateLimit {
        let (defaults, window) = (self.rules.defaults(), requested.window);
        let with = |algorithm| {
            let aligned = Window::new(
                window.unit(),
                window.multiplier(),
                defaults.align_for(window.unit(), algorithm),
            );
            RateLimit::new(
                algorithm,
                requested.requests_per_unit.into(),
                aligned.unwrap_or(window),
            )
        };
        let of_rule = rule
            .and_then(|rule| rule.limits.first())
            .map(|named| named.limit.meter.algorithm);
        let limit = with(
            of_rule
                .filter(|it| it.is_rate())
                .unwrap_or(defaults.algorithm_for(window.unit())),
        );
        let too_long = limit.meter.algorithm == Algorithm::SlidingLog
            && (limit.requests_per_unit > MAX_LOG_LIMIT || !(self.can_count)(&limit));
        if too_long {
            with(Algorithm::SlidingCounter)
        } else {
            limit
        }
    }

    fn check(
        &self,
        limit: RateLimit,
        name: Bytes,
        key: Key,
        asked: &Descriptor,
        several: bool,
        listed: bool,
    ) -> Check {
        let atomicity = self.behaviour.atomicity;
        let charges = limit.meter.algorithm == Algorithm::FixedWindow
            && !listed
            && atomicity != Atomicity::AllOrNothing;
        let overdraft = limit.overdraft.unwrap_or(if charges {
            Overdraft::Charge
        } else {
            Overdraft::Refuse
        });
        // A limit that spells out `charge` keeps its charge: it may be a bill for work already done.
        let reversible = (listed || several && atomicity != Atomicity::Independent)
            && limit.overdraft != Some(Overdraft::Charge)
            && asked.intent == Intent::Charge
            && asked.cost > 0;
        let action = match asked.intent {
            Intent::Charge if reversible => Action::Reserve,
            Intent::Charge | Intent::Hold(_) | Intent::Settle(_) => Action::Charge,
            Intent::Refund => Action::Refund,
            Intent::DryRun | Intent::Release(_) => Action::DryRun,
            Intent::Reset => Action::Reset,
        };
        // A limit of 0 never reaches the store, but a reset or a settle must: an earlier limit may have left a count.
        let least = u64::from(matches!(
            asked.intent,
            Intent::Reset | Intent::Settle(_) | Intent::Release(_)
        ));
        let is_rate = limit.meter.algorithm.is_rate();
        // A call takes one slot, whatever its cost.
        let cost = if is_rate {
            asked.cost
        } else {
            asked.cost.min(1)
        };
        let (rate, capacity) = (
            limit.requests_per_unit.max(least),
            limit.capacity().max(least),
        );
        let operation = Operation::new(
            action,
            cost,
            Allowance {
                rate,
                capacity,
                overdraft,
            },
        );
        let policy = limit
            .on_store_failure
            .unwrap_or(self.behaviour.on_store_failure);
        let terms = Terms {
            // A limit that spells out `overdraft: charge` is meant for refunds and bills, and is counted call by call.
            prepay: limit.overdraft.is_none(),
            prefetch: limit.meter.algorithm == Algorithm::FixedWindow
                && limit.prefetch.unwrap_or(self.behaviour.prefetch),
            remember: policy == FailurePolicy::Local && is_rate,
        };
        Check {
            terms,
            limit,
            name,
            key,
            operation,
            told: None,
            record: Record::Unasked,
            policy,
            reversible,
            gives_back: false,
            role: Role::Limit,
        }
    }

    /// A check that reads state which is kept beside a counter.
    pub(super) fn beside(&self, counter: &Check, meter: Meter, id: u64) -> Check {
        Check {
            key: self.behaviour.keys.beside(&counter.key, meter, id),
            operation: Operation::new(
                Action::DryRun,
                1,
                Allowance {
                    rate: 1,
                    capacity: 1,
                    overdraft: Overdraft::Refuse,
                },
            ),
            terms: Terms {
                prepay: false,
                prefetch: false,
                remember: false,
            },
            reversible: false,
            ..counter.clone()
        }
    }
}
