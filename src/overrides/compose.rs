//! Combines the overrides that cover a subject with its rule, into the limits that are in force.
//!
//! [`compose`] is a pure function, and the order of its input does not matter. It applies:
//!
//! 1. Blocks. Any block denies, unless a narrower override is `exempt`. The limits are still worked
//!    out, for the calls that a block does not stop, such as a reset.
//! 2. For each limit, the first override by [`precedence`] that bears on it: a `limit` with that
//!    `limit_name`, a plain `limit` or a `scale`.
//! 3. Top-ups, which are summed.
//! 4. Shadow mode, and the first `anchor` by precedence.
//!
//! Rules may change after an override was set. One whose result could no longer be counted is
//! passed over, so every limit that comes out can be counted.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::effect::{Amendment, Effect, LimitRef, Override};
use super::scope::Cover;
use crate::algorithm::period_at;
use crate::model::{
    Algorithm, AnchorSource, Descriptor, Intent, MAX_COUNT, MAX_LOG_LIMIT, Meter, Millis,
    RateLimit, UnixTime,
};
use crate::rules::Rule;

#[cfg(test)]
mod tests;

/// What applies to one subject.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InForce {
    /// The block that denies it.
    pub block: Option<Arc<Override>>,
    /// Its limits apart from any block, in the rule's order. Empty if it has none.
    pub limits: SmallVec<[LimitInForce; 1]>,
    /// Whether an override puts it in shadow mode. A block denies all the same.
    pub shadow: bool,
}

/// One limit, and how it came about.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LimitInForce {
    pub limit: RateLimit,
    pub origin: Origin,
    /// The `limit` or `scale` that gave it its number, before top-ups.
    pub changed_by: Option<Arc<Override>>,
    pub top_ups: Vec<Arc<Override>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The rule's limit at this index. It keeps its name, its lockout and what it is counted by.
    Rule(usize),
    /// The request's own `limit`.
    Request,
    /// A plain `limit`, in place of the rule's limits that no other override changes.
    Override,
}

impl InForce {
    /// Whether the rule's modes and metrics still apply, because not all its limits are replaced.
    fn keeps_rule(&self) -> bool {
        self.limits.is_empty() || self.limits.iter().any(|each| each.rule_index().is_some())
    }

    /// Whether calls that are over the limit are let through, by an override or by the rule.
    pub(crate) fn is_shadow(&self, rule: Option<&Rule>) -> bool {
        let by_rule = self.keeps_rule() && rule.is_some_and(|rule| rule.shadow_mode);
        self.block.is_none() && (self.shadow || by_rule)
    }

    /// Whether a block or a plain limit takes the place of the rule's limits.
    pub(crate) fn replaces_rule(&self) -> bool {
        self.block.is_some()
            || self
                .limits
                .iter()
                .any(|each| each.origin == Origin::Override)
    }

    /// The one limit that applies, if none of the rule's does.
    pub(crate) fn substitute(&self, rule: Option<&Rule>) -> Option<RateLimit> {
        let only = self.limits.first().filter(|_| !self.keeps_rule());
        self.blocking_limit(rule).or(only.map(|only| only.limit))
    }

    /// Whether an override has a say in the limit with this meter.
    pub(crate) fn bears_on(&self, meter: Meter) -> bool {
        let is_changed = |each: &LimitInForce| each.limit.meter == meter && each.is_overridden();
        self.block.is_some() || self.shadow || self.limits.iter().any(is_changed)
    }

    /// Whether an override is a top-up for an undated period, which for this call is over.
    pub(super) fn has_outlasted_period(
        &self,
        top_up: &Arc<Override>,
        descriptor: &Descriptor,
        now: Millis,
    ) -> bool {
        let Some(period) = top_up.undated_period() else {
            return false;
        };
        let target = self.limits.iter().find(|it| it.top_ups.contains(top_up));
        let limit = target.map(|target| target.limit.anchored_by(descriptor));
        match limit.filter(|limit| limit.meter.is_billing_period()) {
            Some(limit) if limit.anchor_source != AnchorSource::Fallback => {
                let holds = UnixTime(period.holds);
                let end = period_at(limit.meter.window, limit.anchoring(), holds).end;
                end.0 <= now
            }
            // A settle need not bring its hold's anchor, and must not announce a spent quota early.
            Some(_) if matches!(descriptor.intent, Intent::Settle(_)) => false,
            _ => top_up.has_expired(now),
        }
    }

    /// The limit of 0 that stands for the block in replies.
    fn blocking_limit(&self, rule: Option<&Rule>) -> Option<RateLimit> {
        let Effect::Block { meter, .. } = self.block.as_ref()?.effect else {
            return None;
        };
        Some(fitted(
            RateLimit::new(meter.algorithm, 0, meter.window),
            rule,
        ))
    }
}

impl LimitInForce {
    fn new(limit: RateLimit, origin: Origin, changed_by: Option<&Arc<Override>>) -> Self {
        Self {
            limit,
            origin,
            changed_by: changed_by.cloned(),
            top_ups: Vec::new(),
        }
    }

    pub(crate) fn rule_index(&self) -> Option<usize> {
        match self.origin {
            Origin::Rule(index) => Some(index),
            Origin::Request | Origin::Override => None,
        }
    }

    fn is_shadow_limit_of(&self, rule: Option<&Rule>) -> bool {
        let of_rule = rule.zip(self.rule_index());
        of_rule.is_some_and(|(rule, index)| rule.limits[index].shadow_mode)
    }

    pub(crate) fn is_overridden(&self) -> bool {
        let is_anchored = self.limit.anchor_source == AnchorSource::Settings;
        self.changed_by.is_some() || !self.top_ups.is_empty() || is_anchored
    }
}

/// `overrides` are the live ones that cover the subject, `requested` is the request's own `limit`,
/// and `can_count` says whether the store can count a limit.
pub(crate) fn compose(
    overrides: &[Arc<Override>],
    rule: Option<&Rule>,
    requested: Option<RateLimit>,
    can_count: &dyn Fn(&RateLimit) -> bool,
) -> InForce {
    let mut ranked: SmallVec<[&Arc<Override>; 4]> = overrides.iter().collect();
    ranked.sort_by_cached_key(|each| precedence(each, rule));
    let mut limits = changed_limits(&ranked, rule, requested, can_count);
    for each in &ranked {
        add_top_up(&mut limits, each, rule, can_count);
    }
    if let Some(anchor) = ranked.iter().find_map(|each| each.anchor) {
        for LimitInForce { limit, .. } in &mut limits {
            if limit.meter.is_billing_period() {
                limit.anchor = Some(anchor);
                limit.anchor_source = AnchorSource::Settings;
            }
        }
    }
    InForce {
        block: block_among(overrides).cloned(),
        limits,
        shadow: overrides.iter().any(|each| each.effect == Effect::Shadow),
    }
}

/// Of overrides that cover one subject, the block that denies it. Of several, the last to end.
pub(crate) fn block_among(overrides: &[Arc<Override>]) -> Option<&Arc<Override>> {
    let is_passed = |block: &Override| {
        overrides
            .iter()
            .any(|each| each.exempt && is_narrower(each, block))
    };
    let blocks = overrides
        .iter()
        .filter(|each| each.effect.is_block() && !is_passed(each));
    blocks.max_by_key(|block| (block.expires_at.is_none(), block.expires_at, block.revision))
}

/// Whether an exemption covers only a part of what a block does. Both cover one subject, so of two
/// covers of the same entry, the one with less breadth lies inside the other.
fn is_narrower(exemption: &Override, block: &Override) -> bool {
    let mut is_strict = false;
    for (index, (key, cover)) in exemption.scope.entries.iter().enumerate() {
        let blocked = if block.effect.is_everywhere() {
            block
                .scope
                .entries
                .iter()
                .find(|(blocked_key, _)| blocked_key == key)
        } else {
            block.scope.entries.get(index)
        };
        let blocked = blocked.map_or(&Cover::Any, |(_, cover)| cover);
        if cover.breadth() > blocked.breadth() {
            return false;
        }
        is_strict |= cover.breadth() < blocked.breadth();
    }
    is_strict
}

/// The order in which overrides compete for a limit. The least comes first.
fn precedence<'a>(each: &'a Override, rule: Option<&Rule>) -> impl Ord + use<'a> {
    let breadths: SmallVec<[u8; 8]> = each
        .scope
        .entries
        .iter()
        .map(|(_, cover)| cover.breadth())
        .collect();
    let target = each.effect.target();
    let is_renamed = target
        .zip(rule)
        .is_some_and(|(it, rule)| it.find_by_name(rule).is_none());
    (
        // The most specific, entry by entry from the left.
        breadths,
        // One that expires, before a permanent one.
        each.expires_at.is_none(),
        // One that names the limit, before one for all limits; its present name before an old one.
        target.is_none(),
        is_renamed,
        // One that was set alone, before those of sets, which go by their names.
        each.set.as_deref(),
        // Only two spellings of a subject, or two old names of a limit, get this far.
        Reverse(each.revision),
        each.scope_id,
    )
}

/// The limits after step 2. `ranked` is in order of precedence.
fn changed_limits(
    ranked: &[&Arc<Override>],
    rule: Option<&Rule>,
    requested: Option<RateLimit>,
    can_count: &dyn Fn(&RateLimit) -> bool,
) -> SmallVec<[LimitInForce; 1]> {
    // The first override for all limits hides every later one.
    let is_general =
        |each: &&Arc<Override>| matches!(each.effect, Effect::Replace(_) | Effect::Scale(_));
    let (ahead, rest) = ranked.split_at(ranked.iter().position(is_general).unwrap_or(ranked.len()));
    let general = rest.first().copied();
    let amended = rule.map_or_else(SmallVec::new, |rule| amended_limits(ahead, rule, can_count));

    let scaled_or_kept = |limit: RateLimit, origin: Origin| {
        if let Some(Effect::Scale(factor)) = general.map(|general| &general.effect) {
            let scaled = scaled(limit, *factor);
            if scaled.check().is_ok() && can_count(&scaled) {
                return LimitInForce::new(scaled, origin, general);
            }
        }
        LimitInForce::new(limit, origin, None)
    };
    let mut limits = amended;
    match (general.map(|general| &general.effect), requested) {
        (Some(Effect::Replace(limit)), _) => {
            let limit = fitted(*limit, rule);
            // It takes the place of the limits that a shadow limit was tried beside.
            limits.retain(|each| !each.is_shadow_limit_of(rule));
            if !uses_counter(&limits, limit.meter) {
                limits.push(LimitInForce::new(limit, Origin::Override, general));
            }
        }
        (_, Some(requested)) if limits.is_empty() => {
            limits.push(scaled_or_kept(requested, Origin::Request));
        }
        _ => {
            let of_rule = rule.map_or(&[][..], |rule| &rule.limits);
            for (index, named) in of_rule.iter().enumerate() {
                let origin = Origin::Rule(index);
                if limits
                    .get(index)
                    .is_none_or(|amended| amended.origin != origin)
                {
                    limits.insert(index, scaled_or_kept(named.limit, origin));
                }
            }
        }
    }
    limits
}

/// Those limits of a rule that an override with a `limit_name` changes, in the rule's order.
fn amended_limits(
    ranked: &[&Arc<Override>],
    rule: &Rule,
    can_count: &dyn Fn(&RateLimit) -> bool,
) -> SmallVec<[LimitInForce; 1]> {
    let mut limits = SmallVec::<[LimitInForce; 1]>::new();
    for (index, named) in rule.limits.iter().enumerate() {
        let is_rival = |other: &&LimitInForce| {
            let other = other.rule_index().map(|other| &rule.limits[other]);
            other.is_some_and(|other| other.counts_apart == named.counts_apart)
        };
        for each in ranked {
            if let Effect::Amend(amendment) = &each.effect
                && amendment.target.find(rule) == Some(index)
                && let Ok(limit) = amendment.apply(rule, index)
                && can_count(&limit)
                && !uses_counter(limits.iter().filter(is_rival), limit.meter)
            {
                limits.push(LimitInForce::new(limit, Origin::Rule(index), Some(each)));
                break;
            }
        }
    }
    limits
}

/// Two limits on one counter would charge each call twice.
fn uses_counter<'a>(limits: impl IntoIterator<Item = &'a LimitInForce>, meter: Meter) -> bool {
    limits
        .into_iter()
        .any(|each| each.limit.meter.shares_counter_with(meter))
}

/// If an override is a top-up, adds it to its limit.
fn add_top_up(
    limits: &mut [LimitInForce],
    candidate: &Arc<Override>,
    rule: Option<&Rule>,
    can_count: &dyn Fn(&RateLimit) -> bool,
) {
    let Effect::Add(top_up) = &candidate.effect else {
        return;
    };
    let index = rule.and_then(|rule| top_up.target.find(rule));
    let is_target = |each: &&mut LimitInForce| match (each.origin, rule.zip(index)) {
        (Origin::Rule(own), _) => Some(own) == index,
        (_, Some((rule, index))) if rule.limits[index].shadow_mode => false,
        // A limit in place of several stands for the one that has its window.
        (_, Some((rule, index))) if rule.limits.len() > 1 => {
            LimitRef::window_of(&each.limit) == LimitRef::window_of(&rule.limits[index].limit)
        }
        (_, found) => found.is_some() || top_up.target.name.is_empty(),
    };
    let Some(target) = limits.iter_mut().find(is_target) else {
        return;
    };
    let most = largest_count(&target.limit);
    let plus = |count: u64| count.saturating_add(top_up.amount).min(most);
    let raised = RateLimit {
        requests_per_unit: plus(target.limit.requests_per_unit),
        burst: target.limit.burst.map(plus),
        ..target.limit
    };
    if raised.check().is_ok() && can_count(&raised) {
        target.limit = raised;
        target.top_ups.push(candidate.clone());
    }
}

impl Amendment {
    /// What becomes of the rule's limit at `index`, or why that could not be counted.
    pub(crate) fn apply(&self, rule: &Rule, index: usize) -> Result<RateLimit, String> {
        let old = rule.limits[index].limit;
        let algorithm = self.algorithm.unwrap_or(old.meter.algorithm);
        let window = self.window.unwrap_or(old.meter.window);
        let mut meter = RateLimit::new(algorithm, 0, window)
            .anchored_like(&old)
            .meter;
        let is_taken = |meter| {
            rule.limits
                .iter()
                .any(|it| it.limit.meter.shares_counter_with(meter))
        };
        if has_same_shape(meter, old.meter) {
            // The rule's window also has its `align`, which a length in seconds cannot say.
            meter = old.meter;
        } else if is_taken(meter) {
            return Err("another limit of the rule has that algorithm and window".into());
        }
        let kept_burst = old.burst.filter(|_| meter.algorithm == old.meter.algorithm);
        let new = RateLimit {
            meter,
            requests_per_unit: self.requests_per_unit,
            burst: self.burst.or(kept_burst),
            anchor: old.anchor.filter(|_| meter.is_billing_period()),
            ..old
        };
        new.check()?;
        Ok(new)
    }
}

/// A limit in place of a rule's keeps the rule's `overdraft`. If the rule has a limit of the same
/// shape, it also keeps that limit's `align`, and so goes on with its count.
fn fitted(limit: RateLimit, rule: Option<&Rule>) -> RateLimit {
    let of_rule = rule.map_or(&[][..], |rule| &rule.limits);
    match of_rule
        .iter()
        .filter(|named| !named.counts_apart)
        .find(|named| has_same_shape(named.limit.meter, limit.meter))
    {
        Some(same) => RateLimit {
            meter: same.limit.meter,
            overdraft: same.limit.overdraft,
            anchor: same.limit.anchor,
            ..limit
        },
        None => {
            let overdraft = of_rule.first().and_then(|named| named.limit.overdraft);
            let limit = RateLimit { overdraft, ..limit };
            let period = of_rule.iter().find(|it| it.limit.meter.is_billing_period());
            period.map_or(limit, |period| limit.anchored_like(&period.limit))
        }
    }
}

fn has_same_shape(one: Meter, other: Meter) -> bool {
    one.algorithm == other.algorithm && one.window.seconds() == other.window.seconds()
}

/// Rounds to the nearest whole number, but not below 1: only a factor of 0 denies everything.
pub(crate) fn scaled(limit: RateLimit, factor: f64) -> RateLimit {
    let most = largest_count(&limit);
    let times = |count: u64| ((count as f64 * factor).round() as u64).clamp(1, most);
    let is_zero = factor == 0.0 || limit.requests_per_unit == 0;
    RateLimit {
        requests_per_unit: if is_zero {
            0
        } else {
            times(limit.requests_per_unit)
        },
        burst: limit.burst.map(times),
        ..limit
    }
}

/// The most that a limit's algorithm can count to.
fn largest_count(limit: &RateLimit) -> u64 {
    match limit.meter.algorithm {
        Algorithm::SlidingLog | Algorithm::Concurrent => MAX_LOG_LIMIT,
        _ => MAX_COUNT,
    }
}
