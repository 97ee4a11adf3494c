//! Carry-over: a counter starts from the count that envoyproxy/ratelimit has for the same window.
//!
//! Each batch of such a key starts with a guard. For a new key, the worker reads the other service's count, and the
//! guard is a `Carry` of it. Only the first `Carry` opens the window, so any number of replicas may race. For any other
//! key it is `Expect`, which costs nothing where the window is open. Where it is not, that voids the batch, and the
//! key is new after all. So a wrong guess at which keys are new costs one store call, and carries nothing twice.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI8, AtomicU16, Ordering::Relaxed};

use foldhash::quality::FixedState;

use super::{Ask, Batch, Counters};
use crate::algorithm::{end_of_window, start_of_window};
use crate::model::{Action, Allowance, Key, Micros, Millis, Now, Operation, StoreError, Verdicts};

/// 2 MiB of marks.
const PLACES: usize = 1 << 20;
/// How many surprises in a row turn the guess, at most.
const CONVICTION: i8 = 4;

/// Which keys a process takes for new. Those that it has met in their window are not. Another replica may have opened
/// any other, so that is taken to be as most of the last such keys were.
#[derive(Default)]
pub(super) struct Sightings {
    /// For each key and window, 16 bits of its hash, in a place that the others choose.
    marks: OnceLock<Box<[AtomicU16]>>,
    /// Below 0 if first sightings have lately found their windows open.
    novelty: AtomicI8,
}

impl Sightings {
    fn is_first(&self, key: &Key, now: Millis) -> bool {
        let hash = FixedState::default().hash_one((key, end_of_window(key.meter().window, now)));
        let marks = self
            .marks
            .get_or_init(|| (0..PLACES).map(|_| AtomicU16::new(0)).collect());
        let mark = (hash >> 48) as u16 | 1;
        marks[hash as usize % PLACES].swap(mark, Relaxed) != mark
    }

    fn learn(&self, was_new: bool) {
        let novelty = self.novelty.load(Relaxed) + if was_new { 1 } else { -1 };
        self.novelty
            .store(novelty.clamp(-CONVICTION, CONVICTION - 1), Relaxed);
    }
}

/// How far a lane has got with its key's count.
#[derive(Default)]
pub(super) struct Carry {
    step: Step,
    /// The key is met for the first time, and the store has yet to show whether it is new.
    is_guess: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    NotNeeded,
    Unread,
    /// The count of the window in which `at` lies.
    Read {
        count: u64,
        at: Millis,
    },
}

/// A read of the other service's count.
pub(crate) struct LookUp {
    pub name: String,
    /// A time in the window that it is for.
    at: Millis,
    /// When to give up on a read that may not be needed. Its key can be on a server that hangs while ours is well.
    pub patience: Option<Micros>,
}

impl Carry {
    /// What must be read before the next batch, if anything. `next` is the first in the lane.
    pub(super) fn look_up(
        &mut self,
        key: &Key,
        sightings: &Sightings,
        next: Option<&Ask>,
        now: Now,
    ) -> Option<LookUp> {
        let (stem, at) = (key.forerunner()?, now.unix);
        if self.step == Step::NotNeeded && sightings.is_first(key, at) {
            self.is_guess = true;
            self.step = if sightings.novelty.load(Relaxed) >= 0 {
                Step::Unread
            } else {
                Step::NotNeeded
            };
        }
        (self.step == Step::Unread).then(|| LookUp {
            name: format!("{stem}{}", start_of_window(key.meter().window, at) / 1000),
            at,
            patience: next
                .filter(|_| self.is_guess)
                .map(|next| next.deadline - now.steady),
        })
    }

    /// The operation that goes first in the next batch. Should that fail, the one after starts over.
    pub(super) fn guard(&mut self, key: &Key, allowance: Allowance) -> Option<Operation> {
        key.forerunner()?;
        Some(match std::mem::take(&mut self.step) {
            Step::Read { count, at } => Operation::new(Action::Carry(at), count, allowance),
            Step::NotNeeded | Step::Unread => Operation::new(Action::Expect, 0, allowance),
        })
    }
}

impl Counters {
    /// Takes the result of a batch with a guard, or of a read, which is one verdict with the count. Gives the batch
    /// back if its operations were applied or have failed. Otherwise they wait in the lane again.
    pub(super) fn carry_on(
        &mut self,
        batch: Batch,
        result: &Result<Verdicts, StoreError>,
        now: Now,
    ) -> Option<Batch> {
        let lane = self.lanes.get_mut(&batch.key)?;
        let was_guess = lane.carry.is_guess;
        lane.carry.step = match (&batch.look_up, result) {
            (Some(look_up), Ok(verdicts)) => Step::Read {
                count: verdicts[0].used,
                at: look_up.at,
            },
            // If the window is open, the count is not needed.
            (Some(_), Err(_)) if was_guess => {
                self.local.sightings.learn(false);
                lane.carry.is_guess = false;
                Step::NotNeeded
            }
            // To go on without the count would lose it for good.
            (Some(_), Err(error)) => {
                let error = StoreError::NotApplied(error.to_string().into());
                self.queued -= lane.queue.len();
                self.answers.extend(
                    lane.queue
                        .drain(..)
                        .map(|ask| (ask.waiter, Err(error.clone()))),
                );
                self.lanes.remove(&batch.key);
                self.debts.pause(now.steady);
                return None;
            }
            (None, _) => {
                lane.carry.is_guess = false;
                // A window that was open has had hits besides any count that was carried.
                if let (true, Ok(verdicts)) = (was_guess, result) {
                    self.local
                        .sightings
                        .learn(verdicts[0].used == batch.operations[0].cost);
                }
                if !batch.is_void(result) {
                    return Some(batch);
                }
                Step::Unread
            }
        };
        let Batch {
            key, asks, debts, ..
        } = batch;
        debts
            .into_iter()
            .for_each(|debts| self.debts.put_back(&key, *debts));
        self.queued += asks.len();
        lane.queue.insert_many(0, asks);
        self.ready.push_back(key);
        None
    }
}
