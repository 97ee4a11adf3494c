//! The denial cache: a worker's recent denials, so that a flood costs the store almost nothing.
//!
//! An entry answers only what the store would have answered, as far as this worker can know: the
//! same allowance and cost, before the wait is over, with nothing sent to the key in between. What
//! other workers and replicas do to the key shows after a second at most. The cache never admits,
//! and an answer from it records nothing.

use std::time::Duration;

use hashbrown::HashMap;

use super::{Ask, Caching};
use crate::model::{
    Allowance, Answer, Cost, Key, LockoutOp, Millis, Op, Reply, Source, SteadyTime,
};

const MAX_ENTRIES: usize = 16_384;
const MAX_AGE: Millis = 1000;
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Denials {
    entries: HashMap<Key, Denial>,
    next_sweep: SteadyTime,
}

struct Denial {
    question: Question,
    reply: Reply,
    /// Waits count down from here, which is no earlier than the store's own clock did.
    received: SteadyTime,
    expires: SteadyTime,
}

/// What an operation asks, as far as that decides whether it is denied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Question {
    Fits(Allowance, Cost),
    IsLockedOut,
}

impl Question {
    fn of(op: &Op) -> Option<Self> {
        match *op {
            Op::Rate(allowance, op) => op.need().map(|need| Self::Fits(allowance, need)),
            Op::Lockout(LockoutOp::Peek) => Some(Self::IsLockedOut),
            _ => None,
        }
    }
}

impl Denials {
    /// Takes note of the last ask of a store call. Returns whether its reply is now cached.
    pub(super) fn learn(
        &mut self,
        key: &Key,
        ask: &Ask,
        reply: Reply,
        sent: SteadyTime,
        received: SteadyTime,
    ) -> bool {
        let wait = match reply {
            Reply::Rate(reply) => reply.verdict.retry,
            Reply::Lockout(reply) => reply.wait,
            _ => 0,
        };
        if wait == 0 || ask.shortcuts.caching == Caching::Off || self.entries.len() >= MAX_ENTRIES {
            return false;
        }
        let question = match Question::of(&ask.op) {
            // A cost that can never fit reports no real wait.
            Some(Question::Fits(allowance, need)) if need.get() > allowance.capacity => {
                return false;
            }
            Some(question) => question,
            None => return false,
        };
        // The store's clock drops up to a millisecond.
        let expires = sent + Duration::from_millis((wait - 1).min(MAX_AGE));
        if expires > received {
            self.entries.insert(
                key.clone(),
                Denial {
                    question,
                    reply,
                    received,
                    expires,
                },
            );
        }
        expires > received
    }

    pub(super) fn answer(&self, key: &Key, op: &Op, now: SteadyTime) -> Option<Answer> {
        let denial = self.entries.get(key)?;
        if now >= denial.expires || Question::of(op) != Some(denial.question) {
            return None;
        }
        let elapsed = now.millis_since(denial.received);
        let mut reply = denial.reply;
        match &mut reply {
            Reply::Rate(reply) => {
                reply.verdict.reset = reply.verdict.reset.saturating_sub(elapsed);
                reply.verdict.retry = reply.verdict.retry.saturating_sub(elapsed);
                reply.receipt = None;
            }
            Reply::Lockout(reply) => reply.wait = reply.wait.saturating_sub(elapsed),
            _ => {}
        }
        Some(Answer {
            reply,
            source: Source::Cache,
        })
    }

    pub(super) fn forget(&mut self, key: &Key) {
        if !self.entries.is_empty() {
            self.entries.remove(key);
        }
    }

    /// Drops the entries that have expired, or all of them.
    pub(super) fn sweep(&mut self, now: SteadyTime, all: bool) {
        if all {
            self.entries.clear();
        } else if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.entries.retain(|_, denial| denial.expires > now);
        }
    }

    pub(super) fn next_sweep(&self) -> Option<SteadyTime> {
        (!self.entries.is_empty()).then_some(self.next_sweep)
    }
}
