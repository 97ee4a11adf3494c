//! The limiter's answer, in terms that every transport can turn into its own reply.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::ActiveRules;
use crate::model::{MAX_DESCRIPTORS, Millis, RateLimit, Verdict};
use crate::rules::Rule;
use crate::store::StoreError;

pub(crate) struct Outcome {
    pub over_limit: bool,
    /// One per descriptor, in order.
    pub statuses: SmallVec<[Status; 1]>,
    pub(super) rules: Arc<ActiveRules>,
}

impl Outcome {
    /// The rule that applied to a descriptor: none if it was replaced or overridden.
    pub(crate) fn rule(&self, status: &Status) -> Option<&Rule> {
        status.rule.map(|id| &self.rules.set().rules()[id])
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    /// False for a denial in shadow mode.
    pub over_limit: bool,
    pub standing: Standing,
    pub(super) rule: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// No rule, an unknown domain, or a rule that another replaced.
    NoLimit,
    Unlimited,
    /// Of a list of limits, the denial with the longest wait, else the one with the least left.
    Limited(Reading),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub limit: RateLimit,
    pub name: Bytes,
    pub verdict: Verdict,
    pub source: Source,
}

impl Reading {
    /// 0 for a denial, even if a smaller cost would fit: Envoy's headers report the lowest.
    pub(crate) fn remaining(&self) -> u32 {
        let used = u32::try_from(self.verdict.used).unwrap_or(u32::MAX);
        if self.verdict.admitted { self.limit.capacity().saturating_sub(used) } else { 0 }
    }

    /// Until the whole limit is back or, for a denial, until the same call would pass.
    pub(crate) fn wait(&self) -> Millis {
        if self.verdict.admitted { self.verdict.reset } else { self.verdict.retry }
    }
}

/// Where a verdict came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Store,
    /// The cache of denials.
    Cache,
    /// This process's memory, under the failure policy `local`.
    Local,
    /// The failure policy `allow` or `deny`: nothing was counted.
    Policy,
}

/// Why there is no decision. A denial is not one of these.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the domain must not be empty")]
    EmptyDomain,
    #[error("the request must have at least one descriptor")]
    NoDescriptors,
    #[error("a request may have at most {MAX_DESCRIPTORS} descriptors")]
    TooManyDescriptors,
    #[error("no rules have been loaded yet")]
    NoRules,
    #[error("the service is stopping")]
    Stopping,
    #[error("the store failed: {0}")]
    Store(StoreError),
}

impl Refusal {
    /// Whether the request is at fault, not the service.
    pub(crate) fn is_invalid(&self) -> bool {
        matches!(self, Self::EmptyDomain | Self::NoDescriptors | Self::TooManyDescriptors)
    }
}
