//! A worker's answer to a request.

use std::sync::Arc;

use smallvec::SmallVec;

use super::engine::ActiveRules;
use crate::decide::Status;
use crate::model::{MAX_DESCRIPTORS, StoreError};
use crate::rules::Rule;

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
