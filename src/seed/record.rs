//! What the replicas have agreed on for one counter and one loss.
//!
//! Each replica *offers* what it remembers. The record keeps the newest count that any replica
//! remembers, and the lowest that any has found since the loss. The difference is added to the
//! counter, so what was admitted since the loss stays on top. A newer offer corrects an older one,
//! also downwards. That is why a reset or a refund which only one replica knows of is not undone.
//!
//! A refund at about the time of the loss looks like a part of it to the other replicas. So its own
//! replica offers that too, and the part of a fall that it explains is not put back.

use super::Lowering;
use super::snapshot::Target;
use super::transfer::{Step, Stored, Words};
use crate::model::UnixTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    /// The count before the loss, as of `as_of`.
    pub count: u64,
    pub as_of: UnixTime,
    /// What the loss left of it.
    pub base: u64,
    pub kind: Kind,
    /// The loss took a lowering with it, so the count may be below the base.
    pub may_lower: bool,
    /// The base is from before a lowering, so a lower count that is found later says nothing.
    pub is_base_known: bool,
}

/// What a record's count is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// It is from before the loss.
    Certain,
    /// It may have been read after the loss, but the counter now has less.
    Likely,
    /// The same, where the loss of a key should have left much less. Any other count outranks it.
    Doubtful,
    /// Nothing was lost: a replica has lowered the counter from the count to the base.
    Lowering,
    /// In the record of an eviction: `as_of` is the time of a note.
    Note,
}

const KINDS: [Kind; 5] = [
    Kind::Certain,
    Kind::Likely,
    Kind::Doubtful,
    Kind::Lowering,
    Kind::Note,
];

impl Record {
    pub(super) fn of([count, base, stamp]: Words) -> Self {
        Self {
            count,
            base,
            as_of: UnixTime(stamp >> 5),
            kind: KINDS[stamp as usize % 8 % KINDS.len()],
            may_lower: stamp & 8 > 0,
            is_base_known: stamp & 16 > 0,
        }
    }

    pub(super) fn words(self) -> Words {
        let flags = u64::from(self.may_lower) << 3 | u64::from(self.is_base_known) << 4;
        let stamp = self.as_of.0 << 5 | flags | self.kind as u64;
        [self.count, self.base, stamp]
    }

    /// A count from before the loss, of which `base` is left.
    pub(super) fn offer(count: u64, base: u64, as_of: UnixTime) -> Self {
        Self {
            count,
            as_of,
            base,
            kind: Kind::Certain,
            may_lower: false,
            is_base_known: false,
        }
    }

    /// A count of 0 as of a lowering. It outranks every older offer.
    pub(super) fn cleared_by(lowering: Lowering, kind: Kind) -> Self {
        Self {
            kind,
            ..Self::offer(0, 0, lowering.heard)
        }
    }

    pub(super) fn of_lowering(lowering: Lowering) -> Self {
        Self {
            kind: Kind::Lowering,
            ..Self::offer(lowering.from, lowering.to, lowering.heard)
        }
    }

    /// What has been added to the counter for it.
    pub(super) fn amount(self) -> i64 {
        let amount = self.count as i64 - self.base as i64;
        match self.kind {
            Kind::Lowering => 0,
            _ if self.may_lower => amount,
            _ => amount.max(0),
        }
    }

    pub(super) fn merge(self, offer: Self) -> Self {
        match (self.kind, offer.kind) {
            (Kind::Lowering, Kind::Lowering) => self.merge_lowerings(offer),
            (Kind::Lowering, _) => offer.explained_by(self),
            (_, Kind::Lowering) => self.explained_by(offer),
            (Kind::Doubtful, Kind::Certain | Kind::Likely) => offer,
            (Kind::Certain | Kind::Likely, Kind::Doubtful) => self,
            _ => self.merge_counts(offer),
        }
    }

    fn merge_counts(self, offer: Self) -> Self {
        let (older, newer) = match (offer.as_of, offer.count) > (self.as_of, self.count) {
            true => (self, offer),
            false => (offer, self),
        };
        // If the count fell further before the newer offer than after it, that fall was the loss.
        let is_misdated =
            older.count.saturating_sub(newer.count) > newer.count.saturating_sub(newer.base);
        let keeps_older = (older.kind, newer.kind) == (Kind::Certain, Kind::Likely)
            && (is_misdated || newer.count == older.count);
        // What is found after a correction downwards is no longer what the loss left.
        let keeps_base = self.amount() < 0 || (self.is_base_known && offer.base > 0);
        Self {
            base: if keeps_base {
                self.base
            } else {
                self.base.min(offer.base)
            },
            may_lower: self.may_lower || offer.may_lower,
            is_base_known: self.is_base_known,
            ..if keeps_older { older } else { newer }
        }
    }

    /// Two lowerings are one if they touch. Otherwise a loss may lie between them.
    fn merge_lowerings(self, other: Self) -> Self {
        let newer = if other.as_of > self.as_of {
            other
        } else {
            self
        };
        if self.base > other.count || other.base > self.count {
            return newer;
        }
        Self {
            count: self.count.max(other.count),
            base: self.base.min(other.base),
            ..newer
        }
    }

    /// This offer without the part of its fall that a lowering has caused.
    fn explained_by(self, lowering: Self) -> Self {
        let Self {
            count: from,
            base: to,
            ..
        } = lowering;
        let reaches_base = match self.base {
            // A counter with under half of its count is taken to be gone.
            0 => 2 * to < self.count && from >= self.count,
            base => (to..from).contains(&base),
        };
        if !reaches_base || lowering.as_of <= self.as_of || self.amount() <= 0 {
            self
        } else if from >= self.count {
            lowering
        } else {
            Self {
                base: from,
                is_base_known: true,
                ..self
            }
        }
    }

    /// What it takes to merge this offer into a stored record, unless that has it already.
    pub(super) fn offered_to(self, stored: Option<Stored>, target: Target) -> Option<Step> {
        let old = stored.map(|stored| Self::of(stored.words));
        let new = old.map_or(self, |old| old.merge(self));
        (old != Some(new)).then(|| Step {
            words: new.words(),
            change: target.correction(old.map_or(0, Self::amount), new.amount()),
        })
    }

    /// The least that the counter has once this record's transfer is done.
    pub(super) fn floor(words: Words) -> u64 {
        let record = Self::of(words);
        match record.kind {
            Kind::Lowering => 0,
            _ => record.count,
        }
    }
}
