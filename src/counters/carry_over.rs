//! Carry-over: a counter starts from the count that the Go service has for the same window.
//!
//! The Go service's key is the counter's predecessor. Each batch of such a counter starts with a
//! guard. For a new key, the worker first reads the predecessor, and the guard is `OpenWith` its
//! count. Only the first of those opens the window, so any number of replicas may race. For any
//! other key the guard is `RequireOpen`, which costs nothing where the window is open. Where it is
//! not, the batch is void, and the key is new after all. So a wrong guess at which keys are new
//! costs one store call, and carries nothing twice.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI8, AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use foldhash::quality::FixedState;

use super::{Ask, Batch, Counters};
use crate::algorithm::start_of_window;
use crate::model::{Cost, Key, Millis, Now, Op, RateOp, Replies, StoreError, UnixTime};

/// 2 MiB of marks.
const MARKS: usize = 1 << 20;
/// The guess changes after at most this many wrong ones in a row.
const MAX_STREAK: i8 = 4;

/// Which keys a process takes for new. Those that it has seen in their window are not. Another
/// replica may have opened any other key, so that is taken to be like most of the last such keys.
#[derive(Default)]
pub(super) struct SeenKeys {
    /// For each key and window, 16 bits of its hash, at a place that the other bits choose.
    marks: OnceLock<Box<[AtomicU16]>>,
    /// Below 0 if unseen keys have lately had their windows open.
    streak: AtomicI8,
}

impl SeenKeys {
    /// Marks a key as seen in a window, and says whether it was not before.
    fn insert(&self, key: &Key, window_start: Millis) -> bool {
        let hash = FixedState::default().hash_one((key, window_start));
        let marks = self
            .marks
            .get_or_init(|| (0..MARKS).map(|_| AtomicU16::new(0)).collect());
        let mark = (hash >> 48) as u16 | 1;
        marks[hash as usize % MARKS].swap(mark, Relaxed) != mark
    }

    fn are_usually_new(&self) -> bool {
        self.streak.load(Relaxed) >= 0
    }

    fn learn(&self, was_new: bool) {
        let streak = self.streak.load(Relaxed) + if was_new { 1 } else { -1 };
        self.streak
            .store(streak.clamp(-MAX_STREAK, MAX_STREAK - 1), Relaxed);
    }
}

/// How far a key's queue has got with its predecessor's count.
#[derive(Default)]
pub(super) struct CarryOver {
    step: Step,
    /// The key is seen for the first time, and the store has yet to show whether it is new.
    is_guess: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    NotNeeded,
    Unread,
    Read {
        count: Cost,
        at: UnixTime,
    },
}

/// A read of the Go service's count.
pub(crate) struct PredecessorRead {
    /// The counter that it is for.
    pub key: Key,
    /// The Go service's key.
    pub name: String,
    /// A time in the window that it is for.
    at: UnixTime,
    /// For a read that may not be needed. Its key can be on a server that hangs while ours is well.
    pub timeout: Option<Duration>,
}

impl CarryOver {
    /// What must be read before the next batch, if anything. `next` is the first ask in the queue.
    pub(super) fn read(
        &mut self,
        key: &Key,
        seen: &SeenKeys,
        next: Option<&Ask>,
        now: Now,
    ) -> Option<PredecessorRead> {
        let predecessor = key.predecessor()?;
        let window_start = start_of_window(key.meter()?.window, now.unix.0);
        if self.step == Step::NotNeeded && seen.insert(key, window_start) {
            self.is_guess = true;
            if seen.are_usually_new() {
                self.step = Step::Unread;
            }
        }
        (self.step == Step::Unread).then(|| PredecessorRead {
            key: key.clone(),
            name: format!("{predecessor}{}", window_start / 1000),
            at: now.unix,
            timeout: next
                .filter(|_| self.is_guess)
                .map(|next| next.deadline.since(now.steady)),
        })
    }

    /// The operation that goes before `first` in the next batch. If that fails, all starts over.
    pub(super) fn guard(&mut self, key: &Key, first: &Op) -> Option<Op> {
        key.predecessor()?;
        let (allowance, _) = first.as_rate()?;
        let guard = match std::mem::take(&mut self.step) {
            Step::Read { count, at } => RateOp::OpenWith { count, read_at: at },
            Step::NotNeeded | Step::Unread => RateOp::RequireOpen,
        };
        Some(Op::Rate(allowance, guard))
    }
}

impl Counters {
    /// Takes the result of a read of a predecessor.
    pub(crate) fn complete_read(
        &mut self,
        read: PredecessorRead,
        result: Result<Cost, StoreError>,
        now: Now,
    ) {
        let Some(queue) = self.queues.get_mut(&read.key) else {
            return;
        };
        let carry_over = &mut queue.carry_over;
        match result {
            Ok(count) => carry_over.step = Step::Read { count, at: read.at },
            // If the window is open, the count is not needed.
            Err(_) if carry_over.is_guess => {
                self.local.seen_keys.learn(false);
                *carry_over = CarryOver::default();
            }
            // To go on without the count would lose it for good.
            Err(error) => {
                self.fail_asks(&read.key, &error);
                self.queues.remove(&read.key);
                self.debts.pause(now.steady);
                return;
            }
        }
        self.ready.push_back(read.key);
    }

    /// If a batch was void, puts its operations back in the queue, behind a read of the
    /// predecessor. Otherwise gives the batch back.
    pub(super) fn requeue_if_void(
        &mut self,
        batch: Batch,
        result: &Result<Replies, StoreError>,
    ) -> Option<Batch> {
        if !batch.has_guard() {
            return Some(batch);
        }
        let queue = self.queues.get_mut(&batch.key)?;
        if std::mem::take(&mut queue.carry_over.is_guess)
            && let Ok(replies) = result
            && let Some(verdict) = replies[0].verdict()
        {
            // A window that was open has had hits besides any count that was carried.
            let carried = match batch.ops[0] {
                Op::Rate(_, RateOp::OpenWith { count, .. }) => count.get(),
                _ => 0,
            };
            self.local.seen_keys.learn(verdict.used == carried);
        }
        if !batch.is_void(result) {
            return Some(batch);
        }
        queue.carry_over.step = Step::Unread;
        self.queued += batch.asks.len();
        queue.asks.insert_many(0, batch.asks);
        self.debts.skipped(&batch.key, batch.debts);
        self.ready.push_back(batch.key);
        None
    }
}
