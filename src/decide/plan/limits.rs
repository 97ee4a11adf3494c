//! Makes each limit that a descriptor meets, with its key and its lockouts.
//!
//! A limit is a rule's, an override's, or the request's own. The last two keep some settings of the
//! rule whose place they take.

use std::sync::Arc;

use bytes::Bytes;

use super::{Asked, Planner};
use crate::decide::check::Lockout;
use crate::model::{
    Algorithm, Counted, DEFAULT_MAX_HOLD, Descriptor, Intent, Key, MAX_LOG_LIMIT, Meter, Millis,
    RateLimit, RequestedLimit, SHADOW_ENTRY, SubjectLimit, Unit, ValueDigest, Window,
};
use crate::overrides::{InForce, LimitInForce, Origin};
use crate::rules::{LimitDefaults, NamedLimit, Rule};

/// One limit of a descriptor, with what its rule says about it.
#[derive(Clone)]
pub(super) struct Limit<'a> {
    pub limit: RateLimit,
    pub name: Bytes,
    pub key: Key,
    /// The limit of the rule whose `max_hold` and `clear_on_success` it has.
    pub source: Option<&'a NamedLimit>,
    /// Whether it is `source` itself, and not a limit in its place.
    pub is_of_rule: bool,
    /// Whether it is one of a `rate_limits` list.
    pub listed: bool,
    pub lockouts: Vec<Lockout>,
    pub in_force: bool,
}

impl Limit<'_> {
    pub(super) fn with_anchor_of(mut self, descriptor: &Descriptor) -> Self {
        self.limit = self.limit.anchored_by(descriptor);
        self
    }

    pub(super) fn max_hold(&self) -> Millis {
        let max_hold = self.source.map_or(DEFAULT_MAX_HOLD, |named| named.max_hold);
        max_hold.millis()
    }

    pub(super) fn is_shadow(&self) -> bool {
        self.is_of_rule && self.source.is_some_and(|named| named.shadow_mode)
    }
}

impl Asked<'_> {
    /// What an event about one of the rule's limits says of it. `limit` is that in force.
    pub(super) fn subject_limit(
        &self,
        rule: &Rule,
        named: &NamedLimit,
        limit: RateLimit,
    ) -> SubjectLimit {
        let entries = &self.descriptor.entries;
        let domain = rule.domain.clone();
        SubjectLimit::new(domain, entries, named.name.clone(), limit.capacity())
    }
}

impl Planner<'_> {
    /// One of a rule's limits. `limit` is what any override has made of it.
    pub(super) fn rule_limit<'r>(
        &self,
        asked: &Asked,
        rule: &Rule,
        named: &'r NamedLimit,
        limit: RateLimit,
    ) -> Limit<'r> {
        let counted = rule.counted(&asked.descriptor.entries);
        let counted = counted.chain(named.counts_apart.then_some(SHADOW_ENTRY));
        let key = self.key(asked, limit.meter, counted, Some(rule));
        let mut lockouts = Vec::new();
        if let Some(lengths) = &named.lockout {
            let lockout = |shadow: bool| Lockout {
                key: self.behaviour.keys.lockout_key(&key, shadow),
                lengths: lengths.clone(),
                marker: self.behaviour.keys.lockout_marker(&key).filter(|_| !shadow),
                about: (!shadow).then(|| Arc::new(asked.subject_limit(rule, named, limit))),
            };
            let shadow = asked.shadow || named.shadow_mode;
            lockouts.push(lockout(shadow));
            if asked.descriptor.intent == Intent::Reset {
                lockouts.push(lockout(!shadow));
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
    pub(super) fn composed_limit<'r>(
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
    pub(super) fn plain_limit<'r>(
        &self,
        asked: &Asked<'r>,
        limit: RateLimit,
        is_wide: bool,
    ) -> Limit<'r> {
        // Under an override of many subjects, a network that the rule counts as one client stays
        // one. Otherwise, tightening a rule would free whoever has many addresses.
        let key = match asked.rule.filter(|_| is_wide) {
            Some(rule) => {
                let clients = rule.without_uncounted(rule.clients(&asked.descriptor.entries));
                self.key(asked, limit.meter, clients, Some(rule))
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
    pub(super) fn own_limit<'r>(&self, asked: &Asked<'r>, limit: RateLimit) -> Limit<'r> {
        let mut lockouts = Vec::new();
        if let Some(rule) = asked.rule.filter(|rule| !rule.shadow_mode) {
            let enforced = rule.limits.iter().filter(|named| !named.shadow_mode);
            for named in enforced.filter(|named| named.lockout.is_some()) {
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

    /// `counted_by` is the rule that has said what each entry is counted by, if one has.
    fn key<'e>(
        &self,
        asked: &Asked,
        meter: Meter,
        entries: impl Iterator<Item = (&'e [u8], Counted<'e>)>,
        counted_by: Option<&Rule>,
    ) -> Key {
        let entries = entries.map(|(key, counted)| {
            if asked.descriptor.by_digest.is_some()
                && let Counted::Value(value) = counted
                && let Some(digest) = ValueDigest::parse_bytes(value)
            {
                let is_network = counted_by.is_some_and(|rule| rule.reads_address(key));
                return (key, Counted::Digest { digest, is_network });
            }
            (key, counted)
        });
        let keys = &self.behaviour.keys;
        keys.key_with(asked.hashed, meter, asked.domain, entries)
    }

    /// The key of a limit that counts each value by itself, whatever the rule shares.
    fn key_by_values(&self, asked: &Asked, limit: RateLimit) -> Key {
        let entries = &asked.descriptor.entries;
        let entries = asked
            .rule
            .map_or(entries[..].into(), |rule| rule.canonical(entries));
        let values = entries
            .iter()
            .map(|entry| (&entry.key[..], Counted::Value(entry.value.expose())));
        match asked.rule {
            Some(rule) => self.key(asked, limit.meter, rule.without_uncounted(values), None),
            None => self.key(asked, limit.meter, values, None),
        }
    }

    /// A request's `limit` keeps the algorithm of the rule that it replaces, unless that is a log
    /// and too long for the store. It also keeps that rule's `overdraft`, and where its windows
    /// start.
    pub(super) fn requested_limit(
        &self,
        requested: RequestedLimit,
        rule: Option<&Rule>,
        defaults: LimitDefaults,
    ) -> RateLimit {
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
            let limit = RateLimit {
                overdraft: replaced.and_then(|limit| limit.overdraft),
                ..RateLimit::new(algorithm, requested.requests_per_unit.into(), window)
            };
            replaced.map_or(limit, |replaced| limit.anchored_like(&replaced))
        };
        let first = rule.and_then(|rule| rule.limits.first());
        // A paid quota goes on with its count, wherever it is in its list.
        let of_rule = replaced
            .filter(|limit| limit.meter.is_billing_period())
            .or(first.map(|named| named.limit))
            .map(|limit| limit.meter.algorithm)
            .filter(|it| it.is_rate() && it.fits(unit));
        let limit = limit_with(of_rule.unwrap_or(defaults.algorithm_for(unit)));
        let is_too_long = limit.meter.algorithm == Algorithm::SlidingLog
            && (limit.requests_per_unit > MAX_LOG_LIMIT || !(self.can_count)(&limit));
        if is_too_long {
            limit_with(Algorithm::SlidingCounter)
        } else {
            limit
        }
    }
}

/// The limit of a rule that a request's own stands in for: the first rate of the same unit, or else
/// the first rate.
fn replaced_limit(rule: Option<&Rule>, unit: Unit) -> Option<&NamedLimit> {
    let mut rates = rule?
        .limits
        .iter()
        .filter(|named| named.limit.meter.algorithm.is_rate() && !named.shadow_mode);
    let same_unit = rates
        .clone()
        .find(|named| named.limit.meter.window.unit() == unit);
    same_unit.or(rates.next())
}

/// A substitute keeps the failure policy and the prefetch of the rule's first limit.
pub(super) fn with_settings_of(rule: Option<&Rule>, limit: RateLimit) -> RateLimit {
    let first = rule
        .and_then(|rule| rule.limits.first())
        .map_or(limit, |named| named.limit);
    RateLimit {
        on_store_failure: first.on_store_failure,
        prefetch: first.prefetch,
        ..limit
    }
}
