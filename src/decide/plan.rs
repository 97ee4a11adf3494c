//! The first step of a call: from a request and one version of the rules to its checks.
//!
//! For each descriptor, the planner finds the limits in force: those of its rule, or the
//! request's own, or what `overrides::compose` makes of them. Each limit
//! and the descriptor's intent then make one [`Check`].

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use smallvec::SmallVec;

use super::call::{Call, Part, Target};
use super::check::{Check, CheckKind, Lockout, Progress, RateCheck, SlotCheck};
use super::quota_groups::QuotaGroups;
use super::rollback::Rollback;
use super::{Behaviour, Habits};
use crate::counters::{Caching, CounterRef, Ending, Hold, OnSuccess, Shortcuts, SlotLimit};
use crate::model::{
    Algorithm, Cost, Counted, DEFAULT_MAX_HOLD, Descriptor, FailurePolicy, HoldId, Intent, Key,
    MAX_COUNT, MAX_LOG_LIMIT, Millis, Overdraft, RateLimit, Request, RequestedLimit, Unit,
    UnixTime, Window,
};
use crate::overrides::{InForce, LimitInForce, LimitRef, Origin, Overrides};
use crate::rules::{NamedLimit, Rule, RuleSet};

pub(crate) struct Planner<'a> {
    pub behaviour: &'a Behaviour,
    pub rules: &'a RuleSet,
    pub overrides: &'a Overrides,
    /// The habits of a descriptor's rule, or of descriptors like it if it has none.
    pub habits: &'a (dyn Fn(Option<&Rule>, &Descriptor) -> &'a Habits + Sync),
    /// Whether the store can count a limit.
    pub can_count: &'a (dyn Fn(&RateLimit) -> bool + Sync),
    /// False for a store in this process, which is as quick as any cache and never fails.
    pub uses_shortcuts: bool,
}

/// One descriptor, while its checks are made.
struct Asked<'a> {
    domain: &'a [u8],
    descriptor: &'a Descriptor,
    rule: Option<&'a Rule>,
    /// Whether it is counted and not enforced.
    shadow: bool,
    at: UnixTime,
    /// For a report over RLQS, the time over which its cost was spent.
    report_span: Option<Millis>,
}

/// One limit of a descriptor, with what its rule says about it.
struct Limit<'a> {
    limit: RateLimit,
    name: Bytes,
    key: Key,
    /// The limit of the rule whose `max_hold` and `clear_on_success` it has.
    source: Option<&'a NamedLimit>,
    /// Whether it is `source` itself, and not a limit in its place.
    is_of_rule: bool,
    /// Whether it is one of a `rate_limits` list.
    listed: bool,
    lockouts: Vec<Lockout>,
    in_force: bool,
}

/// What a limit does with a cost that does not fit, and why.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Counting {
    /// The rule, or the kind of call, leaves no choice.
    Fixed(Overdraft),
    /// As the Go service: the cost is recorded, and a cost of 0 passes at exactly 0 left.
    LikeGo,
    /// Nothing is spelled out, so the rule's habits decide.
    ByHabit,
}

type Checks = SmallVec<[(Check, Progress); 1]>;

impl<'a> Planner<'a> {
    pub(crate) fn plan(&self, request: &Request, at: UnixTime) -> Call {
        self.plan_with(request, at, None)
    }

    /// For RLQS, where a proxy has admitted its requests already, over the last `span`. Their cost
    /// is recorded even past the limit. A report tells of no single request, so only rates apply.
    pub(crate) fn plan_report(&self, request: &Request, span: Millis, at: UnixTime) -> Call {
        self.plan_with(request, at, Some(span))
    }

    fn plan_with(&self, request: &Request, at: UnixTime, report_span: Option<Millis>) -> Call {
        let (mut parts, replaced) = self.parts(request, at);
        let mut checks = Checks::with_capacity(parts.len());
        let mut groups: Option<QuotaGroups> = None;
        for (part, descriptor) in parts.iter_mut().zip(&request.descriptors) {
            let asked = Asked {
                domain: &request.domain,
                descriptor,
                rule: part.matched.map(|id| &self.rules.rules()[id]),
                shadow: part.shadow || self.behaviour.shadow_mode,
                at,
                report_span,
            };
            let first = checks.len();
            self.add_limits_in_force(&asked, part, replaced.as_ref(), &mut checks);
            if is_reset_or_settle(descriptor.intent) {
                self.add_displaced_limits(&asked, part, first, &mut checks);
            }
            part.checks = first..checks.len();
            if self.is_quota(part, asked.rule) {
                part.quota_group = Some(groups.get_or_insert_default().join(&descriptor.entries));
            }
        }
        let rollback = if self.behaviour.shadow_mode {
            Rollback::Nothing
        } else if self.behaviour.all_or_nothing {
            Rollback::WholeCall
        } else {
            Rollback::Descriptor
        };
        Call::new(parts, checks, rollback, at)
    }

    /// A descriptor with no limit is no quota: it could never be spent, so it would let every call
    /// through. Nor is a blocked one, which another quota with room must not let through.
    fn is_quota(&self, part: &Part, rule: Option<&Rule>) -> bool {
        if part.in_force.as_ref().is_some_and(|it| it.block.is_some()) {
            return false;
        }
        match part.target {
            Target::Rule => self.behaviour.quota_mode || rule.is_some_and(|rule| rule.quota_mode),
            Target::Substitute(_) => self.behaviour.quota_mode,
            Target::Nothing | Target::Unlimited | Target::Replaced => false,
        }
    }

    /// What applies to each descriptor, and the names of the limits that those rules switch off.
    fn parts(
        &self,
        request: &Request,
        at: UnixTime,
    ) -> (SmallVec<[Part; 1]>, Option<HashSet<&'a Bytes>>) {
        let domain = self.rules.domain(&request.domain);
        let mut parts = SmallVec::with_capacity(request.descriptors.len());
        let mut replaced: Option<HashSet<&Bytes>> = None;
        for descriptor in &request.descriptors {
            let matched = domain.and_then(|domain| domain.find(&descriptor.entries));
            let rule = matched.map(|id| &self.rules.rules()[id]);
            let requested = descriptor.limit.filter(|_| domain.is_some());
            let requested = requested.map(|limit| self.requested_limit(limit, rule));

            let in_force = self.overrides.in_force(
                &request.domain,
                descriptor,
                rule,
                at.0,
                requested,
                self.can_count,
            );
            let substitute = match &in_force {
                Some(in_force) => in_force.substitute(rule),
                None => requested,
            };
            let target = match (substitute, rule) {
                (Some(limit), _) => Target::Substitute(with_settings_of(rule, limit)),
                (None, Some(rule)) if rule.limits.is_empty() => Target::Unlimited,
                (None, Some(_)) => Target::Rule,
                (None, None) => Target::Nothing,
            };
            let applied = rule.filter(|_| substitute.is_none());
            // An operator who raises a limit does not mean to switch on the rules that it replaces.
            let replacing = if in_force.as_ref().is_some_and(InForce::replaces_rule) {
                rule
            } else {
                applied
            };
            if let Some(rule) = replacing.filter(|rule| !rule.replaces.is_empty()) {
                replaced.get_or_insert_default().extend(&rule.replaces);
            }
            parts.push(Part {
                target,
                matched,
                shadow: match &in_force {
                    Some(in_force) => in_force.is_shadow(rule),
                    None => applied.is_some_and(|rule| rule.shadow_mode),
                },
                quota_group: None,
                follows_habits: false,
                checks: 0..0,
                in_force: in_force.map(Arc::new),
            });
        }
        (parts, replaced)
    }

    fn add_limits_in_force(
        &self,
        asked: &Asked,
        part: &mut Part,
        replaced: Option<&HashSet<&Bytes>>,
        checks: &mut Checks,
    ) {
        let is_on = |name: &Bytes| !replaced.is_some_and(|names| names.contains(name));
        let first = checks.len();
        match (part.target, part.in_force.clone(), asked.rule) {
            (Target::Substitute(limit), Some(in_force), _) if in_force.block.is_some() => {
                self.add_check(asked, part, self.plain_limit(asked, limit, false), checks);
            }
            (_, Some(in_force), _) => {
                for each in &in_force.limits {
                    let limit = self.composed_limit(asked, &in_force, each);
                    if !limit.is_of_rule || is_on(&limit.name) {
                        self.add_check(asked, part, limit, checks);
                    }
                }
            }
            (Target::Substitute(limit), None, _) => {
                self.add_check(asked, part, self.own_limit(asked, limit), checks);
            }
            (_, None, Some(rule)) => {
                for named in rule.limits.iter().filter(|named| is_on(&named.name)) {
                    let limit = self.rule_limit(asked, rule, named, named.limit);
                    self.add_check(asked, part, limit, checks);
                }
            }
            (_, None, None) => {}
        }
        let is_replaced = |rule: &Rule| rule.limits.iter().all(|named| !is_on(&named.name));
        if part.target == Target::Rule
            && checks.len() == first
            && asked.rule.is_some_and(is_replaced)
        {
            part.target = Target::Replaced;
        }
    }

    /// Adds the limits that something else has taken the place of. A reset clears what the subject
    /// will meet again. A settle must reach the limits that its hold reached before the change.
    fn add_displaced_limits(
        &self,
        asked: &Asked,
        part: &mut Part,
        first: usize,
        checks: &mut Checks,
    ) {
        if part.in_force.is_none() && !matches!(part.target, Target::Substitute(_)) {
            return;
        }
        let mut displaced = Vec::new();
        if let Some(blocked) = part.in_force.as_ref().filter(|it| it.block.is_some()) {
            displaced.extend(
                blocked
                    .limits
                    .iter()
                    .map(|it| self.composed_limit(asked, blocked, it)),
            );
        }
        if let Some(rule) = asked.rule {
            let limits = rule.limits.iter();
            displaced.extend(limits.map(|named| self.rule_limit(asked, rule, named, named.limit)));
        }
        if let Some(requested) = asked.descriptor.limit {
            let limit = with_settings_of(asked.rule, self.requested_limit(requested, asked.rule));
            displaced.push(self.own_limit(asked, limit));
        }
        for limit in displaced {
            let twin = checks[first..]
                .iter_mut()
                .find(|(check, _)| check.key == limit.key);
            match twin {
                None => self.add_check(
                    asked,
                    part,
                    Limit {
                        in_force: false,
                        ..limit
                    },
                    checks,
                ),
                // An override on the rule's own counter has no lockout, but a reset clears that
                // too.
                Some((check, progress)) if check.is_reset() && check.lockouts.is_empty() => {
                    check.lockouts = limit.lockouts.into();
                    *progress = Progress::new(check);
                }
                Some(_) => {}
            }
        }
    }

    /// One of a rule's limits. `limit` is what any override has made of it.
    fn rule_limit<'r>(
        &self,
        asked: &Asked,
        rule: &Rule,
        named: &'r NamedLimit,
        limit: RateLimit,
    ) -> Limit<'r> {
        let counted = rule.counted(&asked.descriptor.entries);
        let key = self.behaviour.keys.key(limit.meter, asked.domain, counted);
        let mut lockouts = Vec::new();
        if let Some(lengths) = &named.lockout {
            let lockout = |shadow| Lockout {
                key: self.behaviour.keys.lockout_key(&key, shadow),
                lengths: lengths.clone(),
                marker: self.behaviour.keys.lockout_marker(&key).filter(|_| !shadow),
            };
            lockouts.push(lockout(asked.shadow));
            if asked.descriptor.intent == Intent::Reset {
                lockouts.push(lockout(!asked.shadow));
            }
        }
        let name = named.name.clone();
        Limit {
            limit,
            name,
            key,
            source: Some(named),
            is_of_rule: true,
            listed: rule.listed,
            lockouts,
            in_force: true,
        }
    }

    /// One of the limits that overrides have had a say in.
    fn composed_limit<'r>(
        &self,
        asked: &Asked<'r>,
        in_force: &InForce,
        composed: &LimitInForce,
    ) -> Limit<'r> {
        if let (Origin::Rule(index), Some(rule)) = (composed.origin, asked.rule) {
            return self.rule_limit(asked, rule, &rule.limits[index], composed.limit);
        }
        let limit = with_settings_of(asked.rule, composed.limit);
        if composed.origin == Origin::Request {
            return self.own_limit(asked, limit);
        }
        let is_wide = composed
            .changed_by
            .as_ref()
            .is_some_and(|it| it.scope.is_wide());
        Limit {
            listed: in_force.limits.len() > 1,
            ..self.plain_limit(asked, limit, is_wide)
        }
    }

    /// A limit that an override puts in place of the rule's.
    fn plain_limit<'r>(&self, asked: &Asked<'r>, limit: RateLimit, is_wide: bool) -> Limit<'r> {
        // Under an override of many subjects, a network that the rule counts as one client stays
        // one. Otherwise, tightening a rule would free whoever has many addresses.
        let key = match asked.rule.filter(|_| is_wide) {
            Some(rule) => {
                let clients = rule.clients(&asked.descriptor.entries);
                self.behaviour.keys.key(limit.meter, asked.domain, clients)
            }
            None => self.key_by_values(asked, limit),
        };
        let source = asked.rule.and_then(|rule| rule.limits.first());
        Limit {
            limit,
            name: Bytes::new(),
            key,
            source,
            is_of_rule: false,
            listed: false,
            lockouts: Vec::new(),
            in_force: true,
        }
    }

    /// A request's own limit. The lockouts of the rule that it replaces still guard it.
    fn own_limit<'r>(&self, asked: &Asked<'r>, limit: RateLimit) -> Limit<'r> {
        let mut lockouts = Vec::new();
        if let Some(rule) = asked.rule.filter(|rule| !rule.shadow_mode) {
            for named in rule.limits.iter().filter(|named| named.lockout.is_some()) {
                lockouts.extend(self.rule_limit(asked, rule, named, named.limit).lockouts);
            }
        }
        let replaced = replaced_limit(asked.rule, limit.meter.window.unit());
        Limit {
            limit,
            name: replaced.map(|named| named.name.clone()).unwrap_or_default(),
            key: self.key_by_values(asked, limit),
            source: asked.rule.and_then(|rule| rule.limits.first()),
            is_of_rule: false,
            listed: false,
            lockouts,
            in_force: true,
        }
    }

    /// The key of a limit that counts each value by itself, whatever the rule shares.
    fn key_by_values(&self, asked: &Asked, limit: RateLimit) -> Key {
        let entries = &asked.descriptor.entries;
        let entries = asked
            .rule
            .map_or(entries[..].into(), |rule| rule.canonical(entries));
        let values = entries
            .iter()
            .map(|entry| (&entry.key[..], Counted::Value(&entry.value)));
        self.behaviour.keys.key(limit.meter, asked.domain, values)
    }

    /// A request's `limit` keeps the algorithm of the rule that it replaces, unless that is a log
    /// and too long for the store. It also keeps that rule's `overdraft`, and where its windows
    /// start.
    fn requested_limit(&self, requested: RequestedLimit, rule: Option<&Rule>) -> RateLimit {
        let defaults = self.rules.defaults();
        let unit = requested.window.unit();
        let replaced = replaced_limit(rule, unit).map(|named| named.limit);
        let limit_with = |algorithm| {
            let align = defaults.align_for(unit, algorithm);
            let window = Window::new(unit, requested.window.multiplier(), align);
            let mut window = window.unwrap_or(requested.window);
            if let Some(RateLimit { meter, .. }) = replaced
                && algorithm == Algorithm::FixedWindow
                && meter.algorithm == algorithm
            {
                window = window.aligned_like(meter.window);
            }
            RateLimit {
                overdraft: replaced.and_then(|limit| limit.overdraft),
                ..RateLimit::new(algorithm, requested.requests_per_unit.into(), window)
            }
        };
        let first = rule.and_then(|rule| rule.limits.first());
        let of_rule = first
            .map(|named| named.limit.meter.algorithm)
            .filter(|it| it.is_rate());
        let limit = limit_with(of_rule.unwrap_or(defaults.algorithm_for(unit)));
        let is_too_long = limit.meter.algorithm == Algorithm::SlidingLog
            && (limit.requests_per_unit > MAX_LOG_LIMIT || !(self.can_count)(&limit));
        if is_too_long {
            limit_with(Algorithm::SlidingCounter)
        } else {
            limit
        }
    }

    /// Makes the check that the descriptor's intent asks of one limit.
    fn add_check(&self, asked: &Asked, part: &mut Part, limit: Limit, checks: &mut Checks) {
        let intent = asked.descriptor.intent;
        let is_rate = limit.limit.meter.algorithm.is_rate();
        if (asked.report_span.is_some() && !is_rate) || !is_selected(asked, &limit) {
            return;
        }
        let policy = limit
            .limit
            .on_store_failure
            .unwrap_or(self.behaviour.on_store_failure);
        let remember = self.uses_shortcuts && is_rate && policy == FailurePolicy::Local;
        let mut shortcuts = Shortcuts {
            remember,
            ..Shortcuts::default()
        };

        let kind = if limit.limit.requests_per_unit == 0 && !is_reset_or_settle(intent) {
            CheckKind::Zero {
                admits: intent == Intent::Refund,
            }
        } else if is_rate {
            let counting = self.counting(&limit, intent);
            part.follows_habits |= counting == Counting::ByHabit;
            let kind = self.rate_check(asked, &limit, counting, remember);
            if self.uses_shortcuts {
                self.allow_shortcuts(&kind, &limit, counting, &mut shortcuts);
            }
            kind
        } else {
            self.slot_check(asked, &limit)
        };
        let asks_lockouts = matches!(
            kind,
            CheckKind::Rate(RateCheck::Spend { .. } | RateCheck::DryRun { .. } | RateCheck::Reset)
        );
        let check = Check {
            limit: limit.limit,
            name: limit.name,
            key: limit.key,
            kind,
            in_force: limit.in_force,
            policy,
            shortcuts,
            lockouts: if asks_lockouts {
                limit.lockouts.into()
            } else {
                Box::default()
            },
        };
        let progress = Progress::new(&check);
        checks.push((check, progress));
    }

    fn counting(&self, limit: &Limit, intent: Intent) -> Counting {
        let is_fixed_window = limit.limit.meter.algorithm == Algorithm::FixedWindow;
        // A denied hold holds nothing, and calls during a lockout do not count.
        if matches!(intent, Intent::Hold(_)) || !limit.lockouts.is_empty() {
            Counting::Fixed(Overdraft::Refuse)
        } else if let Some(overdraft) = limit.limit.overdraft {
            Counting::Fixed(overdraft)
        } else if is_fixed_window && !limit.listed && !self.behaviour.all_or_nothing {
            Counting::LikeGo
        } else {
            Counting::ByHabit
        }
    }

    fn rate_check(
        &self,
        asked: &Asked,
        limit: &Limit,
        counting: Counting,
        remember: bool,
    ) -> CheckKind {
        let cost = Cost::new(asked.descriptor.cost);
        if let Some(span) = asked.report_span {
            // Five seconds of requests do not all count against a limit of one second. Only the
            // last second's do.
            let share = (limit.limit.seconds_to_refill() * 1000.0 / span as f64).min(1.0);
            let cost = Cost::new((cost.get() as f64 * share).ceil() as u64);
            return CheckKind::Rate(RateCheck::Record(cost));
        }
        let need = if counting == Counting::LikeGo {
            cost
        } else {
            cost.max(Cost::ONE)
        };
        let spend = |hold| {
            let overdraft = match counting {
                Counting::Fixed(overdraft) => overdraft,
                Counting::LikeGo => Overdraft::Charge,
                Counting::ByHabit if self.habits_of(asked).may_be_a_bill(cost) => Overdraft::Charge,
                Counting::ByHabit => Overdraft::Refuse,
            };
            CheckKind::Rate(RateCheck::Spend {
                cost,
                need,
                overdraft,
                hold,
            })
        };
        let settle = |id, ending| CheckKind::Settle {
            hold: self.hold(limit, id, remember),
            ending,
        };
        match asked.descriptor.intent {
            Intent::Charge => spend(None),
            Intent::Hold(id) => spend(Some(self.hold(limit, id, remember))),
            Intent::Settle(id) if limit.in_force => settle(id, Ending::Cost(cost)),
            Intent::Settle(id) => settle(id, Ending::CostIfHeld(cost)),
            Intent::Release(id) => settle(id, Ending::KeepEstimate),
            Intent::DryRun => CheckKind::Rate(RateCheck::DryRun { need }),
            Intent::Refund => CheckKind::Rate(RateCheck::Refund(cost)),
            Intent::Reset => CheckKind::Rate(RateCheck::Reset),
        }
    }

    fn slot_check(&self, asked: &Asked, limit: &Limit) -> CheckKind {
        let habits = self.habits_of(asked);
        let check = match asked.descriptor.intent {
            Intent::Hold(id) => SlotCheck::Take { id, is_hold: true },
            Intent::Charge if asked.descriptor.cost > 0 => SlotCheck::Take {
                id: HoldId(fastrand::u64(1..MAX_COUNT)),
                is_hold: false,
            },
            Intent::Charge | Intent::DryRun => SlotCheck::DryRun,
            Intent::Settle(id) | Intent::Release(id) => {
                let timed = self.uses_shortcuts && habits.is_time_to_measure(asked.at);
                SlotCheck::Free { id, timed }
            }
            Intent::Refund => SlotCheck::Refund,
            Intent::Reset => SlotCheck::Reset,
        };
        let slots = SlotLimit {
            slots: limit.limit.requests_per_unit,
            max_hold: limit.limit.meter.window.millis(),
            usual_hold: habits.usual_hold(),
        };
        CheckKind::Slot(slots, check)
    }

    fn hold(&self, limit: &Limit, id: HoldId, remember: bool) -> Arc<Hold> {
        let on_success = if limit.source.is_some_and(|named| named.clear_on_success) {
            OnSuccess::Clear {
                lockout: limit.lockouts.first().map(|lockout| lockout.key.clone()),
            }
        } else {
            OnSuccess::Nothing
        };
        Arc::new(Hold {
            settled_locally: Default::default(),
            counter: CounterRef {
                key: limit.key.clone(),
                meter: limit.limit.meter,
                allowance: limit.limit.allowance(),
                remember,
            },
            estimate_key: self.behaviour.keys.estimate_key(&limit.key, id),
            max_hold: limit
                .source
                .map_or(DEFAULT_MAX_HOLD, |named| named.max_hold)
                .millis(),
            on_success,
        })
    }

    /// Only a call that spends can be answered from the denial cache or from a lease.
    fn allow_shortcuts(
        &self,
        kind: &CheckKind,
        limit: &Limit,
        counting: Counting,
        shortcuts: &mut Shortcuts,
    ) {
        let CheckKind::Rate(RateCheck::Spend {
            cost,
            overdraft,
            hold,
            ..
        }) = kind
        else {
            return;
        };
        // A denial from the cache records nothing. The Go service's own cache loses those too.
        let records_denials = *overdraft == Overdraft::Charge && !cost.is_zero();
        let may_lose_them = counting == Counting::LikeGo && self.behaviour.caches_recorded_denials;
        shortcuts.caching = if records_denials && !may_lose_them {
            Caching::Off
        } else if limit.lockouts.is_empty() {
            Caching::ReadAndWrite
        } else {
            Caching::WriteOnly
        };
        shortcuts.prefetch = limit.limit.meter.algorithm == Algorithm::FixedWindow
            && limit.limit.prefetch.unwrap_or(self.behaviour.prefetch)
            && hold.is_none()
            && limit.lockouts.is_empty();
    }

    fn habits_of(&self, asked: &Asked) -> &'a Habits {
        (self.habits)(asked.rule, asked.descriptor)
    }
}

/// A reset may name one limit of the rule. A limit in its place goes with it if it has its window.
fn is_selected(asked: &Asked, limit: &Limit) -> bool {
    let Some(name) = asked.descriptor.only_limit.as_deref() else {
        return true;
    };
    let is_named = |named: &NamedLimit| LimitRef::name_of(named) == name;
    if limit.is_of_rule {
        return limit.source.is_some_and(is_named);
    }
    let window = LimitRef::window_of(&limit.limit);
    let mut of_rule = asked.rule.iter().flat_map(|rule| &rule.limits);
    of_rule.any(|named| is_named(named) && LimitRef::window_of(&named.limit) == window)
}

fn is_reset_or_settle(intent: Intent) -> bool {
    matches!(
        intent,
        Intent::Reset | Intent::Settle(_) | Intent::Release(_)
    )
}

/// The limit of a rule that a request's own stands in for: the first rate of the same unit, or else
/// the first rate.
fn replaced_limit(rule: Option<&Rule>, unit: Unit) -> Option<&NamedLimit> {
    let mut rates = rule?
        .limits
        .iter()
        .filter(|named| named.limit.meter.algorithm.is_rate());
    let same_unit = rates
        .clone()
        .find(|named| named.limit.meter.window.unit() == unit);
    same_unit.or(rates.next())
}

/// A substitute keeps the failure policy and the prefetch of the rule's first limit.
fn with_settings_of(rule: Option<&Rule>, limit: RateLimit) -> RateLimit {
    let first = rule
        .and_then(|rule| rule.limits.first())
        .map_or(limit, |named| named.limit);
    RateLimit {
        on_store_failure: first.on_store_failure,
        prefetch: first.prefetch,
        ..limit
    }
}
