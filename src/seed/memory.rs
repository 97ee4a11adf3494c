//! What this replica last heard of each long counter and lockout, so that it can put them back.
//!
//! Each reply is compared with the one before it. Counts fall a little all the time, by rollbacks
//! and settles at other replicas. So only a fall past a power of two is a [`Shortfall`], which may
//! be an eviction. A replica that causes such a fall itself leaves a note of that [`Lowering`] in
//! the store. For a counter that fades, only a fall to nothing is a shortfall.
//!
//! A loss is noticed only at the next beat, and replies until then overwrite the latest snapshot.
//! So an entry also keeps an earlier one: from before the canaries were last found well, or from
//! before the count last fell.

use std::sync::Arc;

use super::exchange::{Exchange, Lowering, has_plunged, is_negligible, is_small};
use super::recent::{Entry, Recent};
use super::{Job, LastReply, Seeder, Snapshot};
use crate::algorithm::{END_SLACK, end_of_window};
use crate::model::{Algorithm, Align, Allowance, Key, Meter, Millis, StoreError, UnixTime};

/// A count this near its end may be gone for that reason.
pub(super) const END_MARGIN: Millis = 2000;
/// How much earlier than the truth a call's time of sending may be given.
const ROUNDING: Millis = 2;
/// A reply that takes no longer than this tells its period's end to the nearest second.
const PROMPT_REPLY: Millis = 750;
/// How long it is remembered that a count was lowered to 0.
const LEAST_LIFETIME: Millis = 3_600_000;
pub(super) type Memory = Recent<Remembered>;

#[derive(Clone, Debug)]
pub(super) struct Remembered {
    pub allowance: Allowance,
    pub latest: Seen,
    pub earlier: Option<Earlier>,
    /// `None` unless this replica has lowered the count.
    lowerings: Option<Arc<Lowerings>>,
    expiry: UnixTime,
    pub last_reply: Option<LastReply>,
}

#[derive(Debug)]
struct Lowerings {
    last: Lowering,
    /// The last that was noted in the store.
    noted: Option<Lowering>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Seen {
    pub snapshot: Snapshot,
    pub heard: UnixTime,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Earlier {
    pub seen: Seen,
    /// The count that the next store call found.
    pub next_found: u64,
    pub next_heard: UnixTime,
    /// This replica has reset the counter. Any other count of 0 may be what a loss has left.
    pub is_reset: bool,
}

/// A counter has been found with much less than was remembered.
#[derive(Clone, Debug)]
pub(crate) struct Shortfall {
    pub key: Key,
    pub(super) remembered: Remembered,
    pub(super) found: u64,
    pub(super) heard: UnixTime,
    /// Whether `found` is what was spent since the counter was lost, and no rest of the old count.
    pub(super) is_new_count: bool,
    /// How much is missing.
    pub missing: u64,
    /// What the same store call did to the count.
    pub(super) lowering: Option<Lowering>,
}

impl Seen {
    /// When the store had this count. The time that was left of a window with a known end gives
    /// that by the store's own clock, which orders replicas' replies whatever their delays and
    /// clocks.
    pub(super) fn counted_at(self, key: &Key) -> UnixTime {
        let Snapshot { used, reset, as_of } = self.snapshot;
        let delay = self.heard.since(as_of);
        let end = match key.meter().filter(|_| used > 0) {
            // A period ends on a whole second.
            Some(meter) if meter.is_billing_period() && delay <= PROMPT_REPLY => {
                (as_of.0 + delay / 2 + reset + 500) / 1000 * 1000
            }
            Some(Meter {
                algorithm: Algorithm::FixedWindow,
                window,
            }) if window.align() != Align::FirstHit => {
                end_of_window(window, self.snapshot.end().minus(END_SLACK).0)
            }
            _ => return as_of,
        };
        // A lowering is dated by its reply, and goes after the other counts of its millisecond.
        let is_lowering = delay == 0;
        UnixTime(end).minus(reset).plus(is_lowering.into())
    }
}

impl Earlier {
    /// Nothing from before a reset is ever put back.
    fn of_reset(mut seen: Seen) -> Self {
        seen.snapshot.used = 0;
        Self {
            seen,
            next_found: 0,
            next_heard: seen.heard,
            is_reset: true,
        }
    }
}

impl Entry for Remembered {
    fn expiry(&self) -> UnixTime {
        self.expiry
    }

    /// So a flood of new values pushes out its own counters.
    fn value(&self) -> impl Ord {
        (self.sixteenths_used(), self.latest.heard)
    }
}

impl Shortfall {
    /// Whether so little is missing that it can wait a second.
    pub(crate) fn is_small(&self) -> bool {
        is_small(self.missing + self.found, self.remembered.allowance)
    }
}

impl Remembered {
    pub(super) fn sixteenths_used(&self) -> u64 {
        let capacity = self.allowance.capacity.max(1);
        16 * self.latest.snapshot.used.min(capacity) / capacity
    }

    pub(super) fn last_lowering(&self) -> Option<Lowering> {
        self.lowerings.as_ref().map(|it| it.last)
    }

    pub(super) fn noted_lowering(&self) -> Option<Lowering> {
        self.lowerings.as_ref()?.noted
    }

    /// 0 if this replica has never lowered the count.
    pub(super) fn lowered_at(&self) -> UnixTime {
        self.last_lowering().map(|it| it.heard).unwrap_or_default()
    }

    /// When the call of the latest snapshot was sent. A lowering's snapshot is dated by its reply.
    fn latest_sent(&self) -> UnixTime {
        let lowering = self.last_lowering();
        let own = lowering.filter(|it| it.heard == self.latest.heard);
        own.map_or(self.latest.snapshot.as_of, |it| it.sent)
    }

    fn add_lowering(&mut self, lowering: Lowering) {
        let goes_on = self.last_lowering().filter(|last| last.leads_to(lowering));
        let last = goes_on.map_or(lowering, |last| last.and_then(lowering));
        let noted = match lowering.looks_like_eviction {
            true => Some(last),
            false => self.noted_lowering(),
        };
        self.lowerings = Some(Arc::new(Lowerings { last, noted }));
    }

    /// Whether the latest snapshot must become the earlier one, before a store call that found this
    /// count overwrites it.
    fn must_keep_latest(
        &self,
        key: &Key,
        found: u64,
        now: UnixTime,
        verified_at: UnixTime,
    ) -> bool {
        let latest = self.latest.snapshot.used;
        let Some(earlier) = self.earlier else {
            return self.latest.heard < verified_at || found < latest;
        };
        if self.latest.heard < verified_at || earlier.next_heard < verified_at {
            return true;
        }
        // Of two falls, the one from higher up or the much deeper one is the likelier to be a loss.
        found < latest && {
            let count = earlier.seen.snapshot.count_at(key, self.allowance, now);
            count <= latest || (2 * found < latest && count < 2 * latest)
        }
    }

    fn keep_latest(&mut self, next_found: u64, next_heard: UnixTime) {
        let was_reset = self.earlier.is_some_and(|earlier| earlier.is_reset);
        self.earlier = Some(Earlier {
            seen: self.latest,
            next_found,
            next_heard,
            is_reset: was_reset && self.latest.snapshot.used == 0,
        });
    }

    /// How much is missing, if `found` is too little for anything but a loss or a noted lowering.
    fn missing(&self, exchange: &Exchange, found: u64, may_evict: bool) -> Option<u64> {
        let Snapshot { used, .. } = self.latest.snapshot;
        if !has_plunged(used, found) || is_negligible(used, self.allowance) {
            return None;
        }
        let key = exchange.key;
        let is_live = exchange.heard.plus(END_MARGIN) < self.latest.snapshot.end();
        let fades = key.meter().is_none_or(|meter| meter.algorithm.fades());
        let soon = exchange.heard.plus(END_MARGIN);
        let expected = self.latest.snapshot.count_at(key, self.allowance, soon);
        // A bucket whose rate was raised refills sooner.
        let is_same_limit = self.allowance == exchange.allowance();
        // Another replica may have started the counter again since it was evicted.
        let is_gone = match key.meter().map(|meter| meter.algorithm) {
            Some(Algorithm::TokenBucket) if may_evict && 2 * found < expected => is_same_limit,
            // Most of a sliding window can expire at once.
            _ if fades => exchange.may_have_found_none() && is_same_limit,
            _ => exchange.may_have_found_none() || may_evict,
        };
        (is_live && is_gone && expected > found).then(|| expected - found)
    }

    fn update(&mut self, key: &Key, allowance: Allowance, seen: Seen) {
        self.allowance = allowance;
        self.latest = seen;
        self.expiry = self.expiry.max(seen.snapshot.expiry(key));
    }
}

impl Seeder {
    /// Remembers what a store call says of a long counter or a lockout.
    pub(crate) fn observe(&self, exchange: &Exchange, may_evict: bool) -> Option<Job> {
        let key = exchange.key;
        let replies = match exchange.result {
            Ok(replies) => replies,
            Err(StoreError::PerhapsApplied(_)) => return self.observe_doubt(exchange),
            Err(_) => return None,
        };
        let mut snapshot = Snapshot::of(replies.last()?, exchange.sent)?;
        let found = exchange.found(replies);
        let lowering = if exchange.has_reset() {
            Some(exchange.lowering(u64::MAX, snapshot.used))
        } else {
            let is_lowered = snapshot.used < found && exchange.may_lower();
            is_lowered.then(|| exchange.lowering(found, snapshot.used))
        };
        if lowering.is_some() {
            // It must count as newer than what any replica heard before it.
            snapshot.as_of = exchange.heard;
        }
        let seen = Seen {
            snapshot,
            heard: exchange.heard,
        };
        let to_note = lowering.filter(|lowering| {
            lowering.looks_like_eviction || self.canaries.is_soon_after_loss(lowering.heard)
        });
        let note = || to_note.map(|lowering| Job::Note(key.clone(), lowering));

        // Other replicas may restore, so they need the note.
        if !self.restores {
            return note();
        }
        let mut shard = self.memory.shard_of(key);
        let Some(remembered) = shard.get_mut(key) else {
            if snapshot.used > 0 || lowering.is_some() {
                shard.insert(key, first_entry(exchange, seen, lowering), exchange.heard);
            }
            return note();
        };
        let is_reset = lowering.is_some_and(Lowering::is_reset);
        let missing = remembered.missing(exchange, found, may_evict);
        // Two workers' calls can be answered in either order.
        let may_be_older = exchange.sent <= remembered.latest.heard;
        let is_lower = snapshot.used < remembered.latest.snapshot.used;
        let is_overtaken = exchange.sent.plus(ROUNDING) < remembered.lowered_at();
        if is_overtaken && !is_lower && !is_reset {
            return note();
        }
        // Its own lowering is likely to be the newer, unless it was sent earlier and found less.
        let is_stale_lowering = missing.is_some()
            || (exchange.sent.plus(ROUNDING) < remembered.latest_sent()
                && found < remembered.latest.snapshot.used);
        if may_be_older && is_lower && !is_reset && (lowering.is_none() || is_stale_lowering) {
            return note();
        }
        let missing = missing.filter(|_| !is_reset && !may_be_older);
        let shortfall = missing.map(|missing| Shortfall {
            key: key.clone(),
            remembered: remembered.clone(),
            found,
            heard: exchange.heard,
            is_new_count: missing > found && !exchange.may_lower(),
            missing,
            lowering: to_note,
        });

        if is_reset {
            remembered.earlier = Some(Earlier::of_reset(seen));
        } else if remembered.must_keep_latest(key, found, seen.heard, self.canaries.verified_at()) {
            remembered.keep_latest(found, seen.heard);
        }
        if let Some(lowering) = lowering {
            remembered.add_lowering(lowering);
        }
        remembered.update(key, exchange.allowance(), seen);
        shortfall.map(Job::Restore).or_else(note)
    }

    /// A call whose reply was lost may have lowered the count.
    fn observe_doubt(&self, exchange: &Exchange) -> Option<Job> {
        let key = exchange.key;
        let from = if exchange.has_reset() {
            self.memory.shard_of(key).remove(key);
            u64::MAX
        } else {
            exchange.may_lower().then_some(0)?
        };
        let lowering = Lowering {
            looks_like_eviction: true,
            ..exchange.lowering(from, 0)
        };
        Some(Job::Note(key.clone(), lowering))
    }

    /// The canary has been found well after this time, so what was heard by then is from before
    /// any later loss.
    pub(super) fn keep_as_earlier(&self, key: &Key, verified_at: UnixTime) {
        if let Some(remembered) = self.memory.shard_of(key).get_mut(key)
            && remembered.latest.heard <= verified_at
        {
            remembered.keep_latest(u64::MAX, verified_at);
        }
    }

    pub(super) fn remembered(&self, key: &Key) -> Option<Remembered> {
        self.memory.shard_of(key).get_mut(key).cloned()
    }

    pub(super) fn remembered_count(&self, key: &Key, now: UnixTime) -> Option<u64> {
        let Remembered {
            latest, allowance, ..
        } = self.remembered(key)?;
        Some(latest.snapshot.count_at(key, allowance, now))
    }

    pub(super) fn last_lowering(&self, key: &Key) -> Option<Lowering> {
        self.remembered(key)?.last_lowering()
    }

    /// Replaces a snapshot from before a loss, once it has been put back.
    pub(super) fn refresh(&self, key: &Key, seen: Seen) {
        let mut shard = self.memory.shard_of(key);
        let Some(remembered) = shard.get_mut(key) else {
            return;
        };
        remembered.earlier = None;
        if remembered.latest.heard <= seen.snapshot.as_of {
            remembered.update(key, remembered.allowance, seen);
        }
    }
}

fn first_entry(exchange: &Exchange, seen: Seen, lowering: Option<Lowering>) -> Remembered {
    let mut expiry = seen.snapshot.expiry(exchange.key);
    if lowering.is_some() {
        let window = exchange
            .key
            .meter()
            .map_or(0, |meter| meter.window.millis());
        expiry = expiry.max(seen.heard.plus(window.max(LEAST_LIFETIME)));
    }
    let reset = lowering.filter(|lowering| lowering.is_reset() && lowering.to == 0);
    let mut entry = Remembered {
        allowance: exchange.allowance(),
        latest: seen,
        earlier: reset.map(|_| Earlier::of_reset(seen)),
        lowerings: None,
        expiry,
        last_reply: None,
    };
    if let Some(lowering) = lowering {
        entry.add_lowering(lowering);
    }
    entry
}
