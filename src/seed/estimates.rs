//! Remembers the estimates of holds on long counters, and puts them back after a loss.
//!
//! A count that is put back includes those estimates. A settle that found no estimate would charge
//! its whole cost on top. One that has come first has left a note, and is corrected here.

use futures_util::StreamExt;

use super::canary::Loss;
use super::recent::Entry;
use super::{Access, SWEEP_WIDTH, Seeder, retry};
use crate::model::{
    Allowance, Cost, EarlySettle, Estimate, EstimateOp, EstimateReply, Key, Op, RateOp, Reply,
    StoreError, UnixTime,
};

/// A hold whose settle has not come to this replica. It may have gone to another.
#[derive(Clone)]
pub(crate) struct OpenHold {
    pub counter: Key,
    pub allowance: Allowance,
    pub estimate: Estimate,
    pub saved_at: UnixTime,
    pub expiry: UnixTime,
}

impl Entry for OpenHold {
    fn expiry(&self) -> UnixTime {
        self.expiry
    }

    /// The oldest is the likeliest to be settled.
    fn value(&self) -> impl Ord {
        self.saved_at
    }
}

impl Seeder {
    /// `key` is that of the estimate.
    pub(crate) fn remember_hold(&self, key: &Key, hold: OpenHold) {
        if self.restores {
            let now = hold.saved_at;
            self.holds.shard_of(key).insert(key, hold, now);
        }
    }

    pub(crate) fn forget_hold(&self, key: &Key) {
        self.holds.shard_of(key).remove(key);
    }

    /// The counts must be back already.
    pub(super) async fn restore_estimates(&self, loss: &Loss, access: &dyn Access) {
        let all = self.holds.on_node(access.node_of(&loss.canary), access);
        let put_back = |(key, hold): (Key, OpenHold)| async move {
            let is_lost = hold.saved_at < loss.before && !loss.has_spared(hold.saved_at);
            if is_lost && !access.is_closing() {
                _ = self.put_back_estimate(&key, &hold, access).await;
            }
        };
        all.for_each_concurrent(SWEEP_WIDTH, put_back).await;
    }

    async fn put_back_estimate(
        &self,
        key: &Key,
        hold: &OpenHold,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        // A second estimate under one id does no harm, so this can be repeated.
        let save = [Op::Estimate(EstimateOp::Save {
            estimate: hold.estimate,
            lifetime: hold.expiry.since(access.now()).max(1),
        })];
        let replies = retry(access, || access.apply(key, &save)).await?;
        let Reply::Estimate(EstimateReply::Settled(settle)) = replies[0] else {
            return Ok(());
        };
        self.forget_hold(key);
        let unpaid = match settle {
            EarlySettle::Paid => Cost::ZERO,
            EarlySettle::Unpaid(cost) => cost,
        };
        let Estimate { cost, receipt } = hold.estimate;
        let undo = RateOp::Undo {
            cost: cost - unpaid,
            receipt,
        };
        let undo = [Op::Rate(hold.allowance, undo)];
        let attempt = || async {
            match self.change(&hold.counter, &undo, access).await {
                // Twice would take off too much.
                Err(StoreError::PerhapsApplied(_)) => Ok(()),
                result => result.map(drop),
            }
        };
        retry(access, attempt).await
    }
}
