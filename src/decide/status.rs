//! The last stage of a call: where each descriptor stands, in terms that every transport can turn into its reply.

use std::borrow::Cow;
use std::cmp::Reverse;

use bytes::Bytes;

use super::check::Role;
use super::{Call, Check, Part, Target};
use crate::model::{Action, Answer, Millis, RateLimit, Source, StoreError, Verdict, Window};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    /// False for a denial in shadow mode.
    pub over_limit: bool,
    pub standing: Standing,
    /// The rule that applied: none if it was replaced, or another limit took its place.
    pub rule: Option<usize>,
    /// The rule that the descriptor reached, whether or not it applied.
    pub matched: Option<usize>,
    /// Empty for a lone limit, whose reading is in `standing`, so that the usual call allocates nothing.
    several: Box<[Reading]>,
}

impl Status {
    /// One for each limit that has an answer, in the rule's order.
    pub(crate) fn readings(&self) -> &[Reading] {
        match &self.standing {
            Standing::Limited(lone) if self.several.is_empty() => std::slice::from_ref(lone),
            _ => &self.several,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// No rule, an unknown domain, or a rule that another replaced.
    NoLimit,
    Unlimited,
    /// Of a list of limits, the denial with the longest wait, else the one with the least left; the first of equals.
    Limited(Reading),
}

/// One limit's state after a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub limit: RateLimit,
    pub name: Bytes,
    pub verdict: Verdict,
    pub source: Source,
    pub locked_out: bool,
    /// Whether an operator's override bears on this limit.
    pub overridden: bool,
}

impl Reading {
    /// `None` for a `concurrent` limit.
    pub(crate) fn window(&self) -> Option<Window> {
        self.limit
            .meter
            .algorithm
            .is_rate()
            .then_some(self.limit.meter.window)
    }

    /// 0 for a denial, even if a smaller cost would fit: Envoy's headers report the lowest.
    pub(crate) fn remaining(&self) -> u64 {
        if self.verdict.admitted {
            self.limit.capacity().saturating_sub(self.verdict.used)
        } else {
            0
        }
    }

    /// Until the whole limit is back or, for a denial, until the same call would pass.
    pub(crate) fn wait(&self) -> Millis {
        if self.verdict.admitted {
            self.verdict.reset
        } else {
            self.verdict.retry
        }
    }

    /// A denial's wait in whole seconds, rounded up so that a client that waits this long is not early.
    pub(crate) fn retry_after(&self) -> u64 {
        self.wait().div_ceil(1000).max(1)
    }

    /// The name that clients are told: the limit's own, or else one such as `100-per-60s`.
    pub(crate) fn public_name(&self) -> Cow<'_, str> {
        match &self.name[..] {
            [] if self.window().is_none() => {
                format!("{}-in-flight", self.limit.requests_per_unit).into()
            }
            [] => format!(
                "{}-per-{}s",
                self.limit.requests_per_unit,
                self.limit.meter.window.seconds()
            )
            .into(),
            name => String::from_utf8_lossy(name),
        }
    }
}

impl Call {
    pub(crate) fn status(&self, part: &Part) -> Status {
        let telling = self.readings(part).min_by_key(|each| {
            (
                each.verdict.admitted,
                Reverse(each.verdict.retry),
                each.remaining(),
            )
        });
        let unlimited = if part.target == Target::Unlimited {
            Standing::Unlimited
        } else {
            Standing::NoLimit
        };
        Status {
            over_limit: !part.shadow && self.is_denied(part),
            standing: telling.map_or(unlimited, Standing::Limited),
            rule: part
                .matched
                .filter(|_| matches!(part.target, Target::Rule | Target::Unlimited)),
            matched: part.matched,
            several: if part.checks.len() > 1 {
                self.readings(part).collect()
            } else {
                Box::default()
            },
        }
    }

    /// One for each limit of a descriptor that has an answer, in the rule's order.
    pub(crate) fn readings(&self, part: &Part) -> impl Iterator<Item = Reading> {
        let checks = &self.checks[part.checks.clone()];
        checks
            .iter()
            .enumerate()
            .filter(|(_, check)| check.is_limit())
            .filter_map(|(index, check)| {
                let &Answer {
                    mut verdict,
                    source,
                    ..
                } = check.answer()?;
                let mut beside = checks[index + 1..]
                    .iter()
                    .take_while(|next| !next.is_limit());
                let lockout = beside.find(|next| next.is_denied()).and_then(Check::answer);
                if let Some(lockout) = lockout {
                    verdict.admitted = false;
                    verdict.retry = verdict.retry.max(lockout.verdict.retry);
                    verdict.reset = verdict.reset.max(lockout.verdict.retry);
                }
                let locked_out = lockout.is_some_and(|lockout| lockout.source != Source::Policy);
                let overridden = part
                    .in_force
                    .as_ref()
                    .is_some_and(|in_force| in_force.effect.bears_on(&check.name));
                Some(Reading {
                    limit: check.limit,
                    name: check.name.clone(),
                    verdict,
                    source,
                    locked_out,
                    overridden,
                })
            })
    }

    /// For a descriptor that ends a hold, whether there was one.
    pub(crate) fn found_hold(&self, part: &Part) -> bool {
        self.checks[part.checks.clone()]
            .iter()
            .any(|check| check.role == Role::Settle { found: Some(true) })
    }

    /// Whether a descriptor was the violation that started a lockout.
    pub(crate) fn started_lockout(&self, part: &Part) -> bool {
        let started = |check: &Check| {
            check
                .answer()
                .is_some_and(|answer| answer.verdict.receipt > 0)
        };
        self.checks[part.checks.clone()]
            .iter()
            .any(|check| check.operation.action == Action::Lock && started(check))
    }

    /// Whether a failure policy answered, or failed, any limit of a descriptor.
    pub(crate) fn met_policy(&self, part: &Part) -> bool {
        let by_store = |check: &Check| {
            check
                .answer()
                .is_some_and(|it| matches!(it.source, Source::Store | Source::Cache))
        };
        !self.checks[part.checks.clone()]
            .iter()
            .all(|check| by_store(check) || check.role == Role::Estimate)
    }

    /// The first failure that no policy answered for.
    pub(crate) fn failure(&self) -> Option<&StoreError> {
        self.checks
            .iter()
            .find_map(|check| check.told.as_ref()?.as_ref().err())
    }
}
