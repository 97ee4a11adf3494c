//! Where a hold and its settle meet, so that they can reach different replicas in either order.
//!
//! A rate's counter has no room for ids, so a hold saves its estimate under a key that names the
//! counter and the id. The settle claims the estimate, and corrects the counter. While the store
//! is slow or away, the settle can get here first. It then leaves an [`EarlySettle`], which the
//! hold takes in place of saving, and the hold's replica corrects the counter. Either way, exactly
//! one of the two finds the other.

use super::slots::MAX_REPEATS;
use crate::model::{EarlySettle, Estimate, EstimateOp, EstimateReply, Millis};

/// Oldest first. There are several only if a caller repeats an id, and then all are estimates or
/// all are early settles.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Estimates {
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    /// Never earlier than that of the entry before.
    pub expires: Millis,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Estimate(Estimate),
    Settle(EarlySettle),
}

impl Estimates {
    pub(super) fn step(&mut self, op: EstimateOp, now: Millis) -> EstimateReply {
        self.entries.retain(|entry| entry.expires > now);
        match op {
            EstimateOp::Save { estimate, lifetime } => {
                if let Some(Content::Settle(settle)) = self.first() {
                    self.entries.remove(0);
                    return EstimateReply::Settled(settle);
                }
                self.push(Content::Estimate(estimate), now + lifetime);
                EstimateReply::Saved
            }
            EstimateOp::Claim { leave, lifetime } => {
                if let Some(Content::Estimate(estimate)) = self.first() {
                    self.entries.remove(0);
                    return EstimateReply::Claimed(estimate);
                }
                if let Some(settle) = leave {
                    self.push(Content::Settle(settle), now + lifetime);
                }
                EstimateReply::Unknown
            }
        }
    }

    pub(super) fn expires(&self) -> Millis {
        self.entries.last().map_or(0, |entry| entry.expires)
    }

    fn first(&self) -> Option<Content> {
        self.entries.first().map(|entry| entry.content)
    }

    fn push(&mut self, content: Content, expires: Millis) {
        let expires = expires.max(self.expires());
        if self.entries.len() < MAX_REPEATS {
            self.entries.push(Entry { expires, content });
        }
    }
}
