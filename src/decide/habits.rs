//! What a rule's traffic has shown about how it is used.
//!
//! Gateways check an LLM budget at a cost of 0, and send the real cost after the response. Envoy
//! also sends refunds after a 429. Those second calls look like first ones, but they are for costs
//! that must be recorded even if they do not fit. So once a rule has seen such traffic, its limits
//! count as under `overdraft: charge`, unless they spell out otherwise.
//!
//! How long the rule's holds last is kept here too, for the failure policy `local`.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use foldhash::quality::FixedState;

use crate::model::{Cost, Descriptor, Intent, Millis, UnixTime};

/// A rule has the length of one hold measured this often. It costs the store a little more.
const TIMING_INTERVAL: Millis = 1000;

/// Something that a rule's callers have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Habit {
    /// A check at a cost of 0, over Envoy's protocol.
    ChecksAtZero = 1,
    /// A refund, over Envoy's protocol.
    Refunds = 2,
    /// A call to a `concurrent` limit that is no hold.
    TakesSlotsWithoutHolds = 4,
    /// A report over RLQS, for a rule with limits that RLQS cannot enforce.
    ReportsOverRlqs = 8,
}

impl Habit {
    /// The habit that a descriptor shows, of those that change `overdraft`.
    pub(crate) fn of(descriptor: &Descriptor) -> Option<Self> {
        match descriptor.intent {
            _ if !descriptor.from_envoy => None,
            Intent::Charge if descriptor.cost == 0 => Some(Self::ChecksAtZero),
            Intent::Refund => Some(Self::Refunds),
            _ => None,
        }
    }
}

/// The habits of one rule's callers. All workers share them.
#[derive(Default)]
pub(crate) struct Habits {
    seen: AtomicU8,
    /// A moving average in milliseconds, plus 1. So 0 means that none has been measured.
    usual_hold: AtomicU64,
    last_timed: AtomicU64,
}

impl Habits {
    pub(crate) fn has(&self, habit: Habit) -> bool {
        self.seen.load(Relaxed) & habit as u8 != 0
    }

    /// Returns whether the habit is new. It reads first, so that workers do not contend for it.
    pub(crate) fn learn(&self, habit: Habit) -> bool {
        !self.has(habit) && self.seen.fetch_or(habit as u8, Relaxed) & habit as u8 == 0
    }

    /// Whether a cost may be for work that is done, and so must be recorded even if it is denied.
    pub(super) fn may_be_a_bill(&self, cost: Cost) -> bool {
        self.has(Habit::Refunds) || (cost > Cost::ONE && self.has(Habit::ChecksAtZero))
    }

    pub(super) fn usual_hold(&self) -> Option<Millis> {
        self.usual_hold.load(Relaxed).checked_sub(1)
    }

    /// Whether the next settle should measure its hold.
    pub(super) fn is_time_to_measure(&self, now: UnixTime) -> bool {
        let is_due = now.0.abs_diff(self.last_timed.load(Relaxed)) >= TIMING_INTERVAL;
        if is_due {
            self.last_timed.store(now.0, Relaxed);
        }
        is_due
    }

    pub(crate) fn record_hold(&self, length: Millis) {
        let usual = self
            .usual_hold()
            .map_or(length, |usual| (3 * usual + length) / 4);
        self.usual_hold.store(usual + 1, Relaxed);
    }

    /// Whether there is anything that a reload of the rules should keep.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        self.has(Habit::ChecksAtZero) || self.has(Habit::Refunds) || self.usual_hold().is_some()
    }

    /// Takes over from the same rule in the last version. Its warnings are given anew.
    pub(crate) fn inherit(&self, earlier: &Self) {
        for habit in [Habit::ChecksAtZero, Habit::Refunds] {
            if earlier.has(habit) {
                self.learn(habit);
            }
        }
        self.usual_hold
            .store(earlier.usual_hold.load(Relaxed), Relaxed);
    }
}

/// How many lists of keys can have habits of their own. Any more share one set.
const UNRULED_SHAPES: usize = 1024;
const MAX_PROBES: usize = 8;

/// The habits of descriptors that bring their own limit and reach no rule. Those of one domain and
/// one list of keys stand for a rule.
pub(crate) struct UnruledHabits {
    /// A hash table that only grows, so that a reader takes no lock.
    by_shape: Box<[OnceLock<(u64, Habits)>]>,
    overflow: Habits,
}

impl Default for UnruledHabits {
    fn default() -> Self {
        let by_shape = (0..UNRULED_SHAPES).map(|_| OnceLock::new()).collect();
        Self {
            by_shape,
            overflow: Habits::default(),
        }
    }
}

impl UnruledHabits {
    pub(crate) fn of(&self, domain: &[u8], descriptor: &Descriptor) -> &Habits {
        let mut hasher = FixedState::default().build_hasher();
        domain.hash(&mut hasher);
        for entry in &descriptor.entries {
            entry.key.hash(&mut hasher);
        }
        let shape = hasher.finish();
        for probe in 0..MAX_PROBES {
            let place = &self.by_shape[(shape as usize).wrapping_add(probe) % UNRULED_SHAPES];
            let (owner, habits) = place.get_or_init(|| (shape, Habits::default()));
            if *owner == shape {
                return habits;
            }
        }
        &self.overflow
    }
}
