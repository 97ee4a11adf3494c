//! Counters in a store that runs none of our code: read the state, step it here, and write it back
//! unless someone else has written meanwhile.
//!
//! This file knows the algorithms and nothing of servers. [`items`] retries conflicts, over any
//! back end.

mod items;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub(super) use self::items::{Backend, Change, Swap, Swapping};
pub(crate) use self::items::{Found, Items, Write};
use super::health::{HealthCheck, HealthChecked, TrialReason, trial_operations};
use super::{
    Applying, Clock, ForeignRead, KeyStep, KeyWalk, LossRisk, NodeHealth, RiskQuery, Store,
    StoreError, foreign_value,
};
use crate::algorithm::State;
use crate::model::{Algorithm, Key, Op, RateLimit, Replies, UnixTime};
use crate::net::NodeStatus;

/// The first byte of a stored counter.
const FORMAT_VERSION: u8 = 1;
/// What one hit of a log takes, encoded.
const HIT_BYTES: usize = 16;
/// How long a counter is kept past its end, where the server's clock is not the one that counts.
/// Were it gone, a replica whose clock is behind would open the finished window again.
const SKEW_ALLOWANCE: Duration = Duration::from_secs(10);

pub(crate) struct CasStore {
    items: Items,
    clock: Clock,
    health_check: HealthCheck,
}

impl CasStore {
    pub(crate) fn new(items: Items, clock: Clock) -> Self {
        Self {
            items,
            clock,
            health_check: HealthCheck::default(),
        }
    }

    fn step(&self, key: &Key, ops: &[Op], found: Found) -> Result<(Write, Replies), StoreError> {
        let (now, allowance) = match found.now.filter(|_| self.clock.manual_now().is_none()) {
            Some(server_time) => (server_time, Duration::ZERO),
            None => (self.clock.now(), SKEW_ALLOWANCE),
        };
        let now = UnixTime(now);
        let unused = || State::unused(key.kind());
        let state = match found.value {
            None => Some(unused()),
            Some([FORMAT_VERSION, state @ ..]) => State::decode(key.kind(), state),
            Some(_) => None,
        };
        // A reset is the way to clear a value that weir did not write.
        let cleared = || ops.iter().any(Op::is_reset).then(unused);
        let mut state = state.or_else(cleared).ok_or_else(foreign_value)?;
        let replies = state.apply(key, ops, now);

        let write = match state.expires(key) {
            None if found.value.is_some() => Write::Delete,
            None => Write::Nothing,
            // The stored state had run out, and the operations recorded nothing.
            Some(expires) if expires <= now => Write::Nothing,
            Some(expires) => {
                let mut value =
                    Vec::with_capacity(found.value.map_or(HIT_BYTES + 1, <[u8]>::len) + HIT_BYTES);
                value.push(FORMAT_VERSION);
                state.encode(&mut value);
                if found.value == Some(&value) {
                    Write::Nothing
                } else {
                    Write::Put {
                        value,
                        lifetime: Some(Duration::from_millis(expires.since(now)) + allowance),
                    }
                }
            }
        };
        Ok((write, replies))
    }
}

impl Store for CasStore {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Applying<'a> {
        let step = move |found: Found| self.step(key, ops, found);
        Box::pin(self.items.update(key.as_str(), step))
    }

    fn keys<'a>(&'a self, walk: KeyWalk<'a>) -> KeyStep<'a> {
        self.items.backend.keys(walk)
    }

    fn read<'a>(&'a self, name: &'a str) -> ForeignRead<'a> {
        self.items
            .backend
            .read(name, tokio::time::Instant::now() + self.items.timeout)
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.health_check.first_round())
    }

    fn node_status(&self, key: &str) -> Option<Arc<NodeStatus>> {
        self.items.backend.node_status(key)
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.items.backend.nodes()
    }

    fn loss_risks(&self, query: RiskQuery) -> BoxFuture<'_, Vec<LossRisk>> {
        self.items.backend.loss_risks(query)
    }

    fn may_evict(&self) -> bool {
        self.health_check.may_evict()
    }

    fn check(&self, limit: &RateLimit) -> Result<(), String> {
        // A full log holds one hit more than its limit, and the version byte needs room too.
        // Rounded down to thousands.
        let most = (self.items.max_value / HIT_BYTES - 2) / 1000 * 1000;
        let kind = self.items.kind;
        match limit.meter.algorithm {
            _ if limit.requests_per_unit as usize <= most => Ok(()),
            Algorithm::SlidingLog => Err(format!(
                "on {kind}, a sliding_log limit is at most {most}, because the log must fit in one \
                 item; use sliding_counter for more"
            )),
            Algorithm::Concurrent => Err(format!(
                "on {kind}, `concurrent` is at most {most}, because the slots must fit in one item"
            )),
            _ => Ok(()),
        }
    }
}

impl HealthChecked for CasStore {
    fn health_check(&self) -> &HealthCheck {
        &self.health_check
    }

    async fn first_dial(&self) {
        self.items.backend.started().await;
    }

    /// To the server, every algorithm is the same, so one key is enough.
    async fn trial(&self, keys: &[Key], reason: TrialReason) -> Result<(), StoreError> {
        let is_due = reason == TrialReason::ErrorReply
            || (reason == TrialReason::NewConnection && !self.items.backend.evicts());
        let Some(key) = keys.first().filter(|_| is_due) else {
            return Ok(());
        };
        for operation in trial_operations() {
            self.apply(key, &[operation]).await?;
        }
        Ok(())
    }
}
