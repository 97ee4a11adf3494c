//! Carry-over: a counter starts from the count that envoyproxy/ratelimit has for the same window.
//!
//! Each batch of such a key starts with a guard. Usually that is `Expect`, which costs nothing where the window is
//! open, and voids the batch where it is not. The worker then reads the other service's key, and sends the batch
//! again behind a `Carry`. Only the first `Carry` opens the window, so any number of replicas may race.

use super::{Batch, Counters};
use crate::algorithm::start_of_window;
use crate::model::{Action, Allowance, Key, Millis, Now, Operation, StoreError, Verdicts};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Carry {
    #[default]
    NotNeeded,
    Unread,
    /// The count of the window in which `at` lies.
    Read {
        count: u64,
        at: Millis,
    },
}

impl Carry {
    /// The operation that goes first in the next batch. Should that fail, the one after starts over.
    pub(super) fn guard(&mut self, key: &Key, allowance: Allowance) -> Option<Operation> {
        key.forerunner()?;
        Some(match std::mem::take(self) {
            Self::Read { count, at } => Operation::new(Action::Carry(at), count, allowance),
            Self::NotNeeded | Self::Unread => Operation::new(Action::Expect, 0, allowance),
        })
    }
}

/// The other service's key for the window in which `at` lies.
pub(super) fn name(key: &Key, at: Millis) -> Option<String> {
    Some(format!("{}{}", key.forerunner()?, start_of_window(key.meter().window, at) / 1000))
}

impl Counters {
    /// Takes a void batch back into its lane, or the result of the read that followed: one verdict, with the count.
    pub(super) fn carry_on(&mut self, batch: Batch, result: &Result<Verdicts, StoreError>, now: Now) {
        let Batch { key, asks, look_up, debts, .. } = batch;
        debts.into_iter().for_each(|debts| self.debts.put_back(&key, *debts));
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        self.queued += asks.len();
        lane.queue.insert_many(0, asks);
        lane.carry = match (look_up, result) {
            (None, _) => Carry::Unread,
            (Some(look_up), Ok(verdicts)) => Carry::Read { count: verdicts[0].used, at: look_up.1 },
            // To go on without the count would lose it for good.
            (Some(_), Err(error)) => {
                let error = StoreError::NotApplied(error.to_string().into());
                self.queued -= lane.queue.len();
                self.answers.extend(lane.queue.drain(..).map(|ask| (ask.waiter, Err(error.clone()))));
                self.lanes.remove(&key);
                return self.debts.pause(now.steady);
            }
        };
        self.ready.push_back(key);
    }
}
