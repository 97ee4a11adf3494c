//! The record of what has been carried into a counter, and what a replica keeps of such records.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::quality::FixedState;
use futures_util::StreamExt;

use crate::model::{Key, Millis, RegisterOp, StoreError, UnixTime};
use crate::seed::canary::Loss;
use crate::seed::recent::{Entry, Recent};
use crate::seed::transfer::{self, Words};
use crate::seed::{Access, SWEEP_WIDTH, Seeder, retry};

/// A record must not expire before its predecessor does.
const RECORD_MARGIN: Millis = 1000;
/// 2 MiB of due times.
const DUE_TIMES: usize = 1 << 18;

#[derive(Default)]
pub(in crate::seed) struct Following {
    /// When each key is next due, at a place that its hash chooses. A key that has lost its place
    /// to another is only read early. See [`Due`].
    due: OnceLock<Box<[AtomicU64]>>,
    /// The records that this replica has seen. They save a read, and outlive a loss of data.
    records: Recent<Record>,
    /// By a counter's own key, what a predecessor was found to have while its first job still runs.
    pub(super) on_the_way: Recent<Record>,
}

/// What has been carried from one predecessor into one counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Record {
    /// The predecessor's count.
    pub count: u64,
    /// The part of it that the counter has got in another way.
    pub overlap: u64,
    /// When the predecessor's count ends by itself.
    pub end: UnixTime,
}

/// One key's entry in `Following::due`: 29 bits of its hash, whether it has been read, and 34 bits
/// of Unix seconds.
pub(super) struct Due<'a> {
    place: &'a AtomicU64,
    tag: u64,
}

impl Due<'_> {
    /// Whether the key has been read, and when it is due.
    pub(super) fn get(&self) -> Option<(bool, u64)> {
        let entry = self.place.load(Relaxed);
        (entry >> 35 == self.tag).then_some((entry >> 34 & 1 > 0, entry % (1 << 34)))
    }

    pub(super) fn was_read(&self) -> bool {
        self.get().is_some_and(|(was_read, _)| was_read)
    }

    pub(super) fn set(&self, was_read: bool, now: UnixTime, seconds: u64) {
        let due = now.0.div_ceil(1000) + seconds;
        let entry = self.tag << 35 | u64::from(was_read) << 34 | due;
        self.place.store(entry, Relaxed);
    }
}

impl Record {
    pub(super) fn of([count, overlap, end]: Words) -> Self {
        Self {
            count,
            overlap,
            end: UnixTime(end),
        }
    }

    pub(super) fn words(self) -> Words {
        [self.count, self.overlap, self.end.0]
    }

    pub(super) fn amount(self) -> u64 {
        self.count.saturating_sub(self.overlap)
    }

    pub(super) fn lifetime(self, now: UnixTime) -> Millis {
        self.end.since(now) + RECORD_MARGIN
    }

    /// The record after a read of the predecessor.
    pub(super) fn then(self, read: Self, may_fall: bool) -> Self {
        let new = Self {
            count: read.count.max(if may_fall { 0 } else { self.count }),
            overlap: read.overlap.max(self.overlap),
            end: self.end,
        };
        if new == self {
            return self;
        }
        Self {
            end: read.end.max(self.end),
            ..new
        }
    }
}

impl Entry for Record {
    fn expiry(&self) -> UnixTime {
        self.end
    }

    fn value(&self) -> impl Ord {
        self.count
    }
}

impl Following {
    pub(super) fn due(&self, key: &Key) -> Due<'_> {
        let hash = FixedState::default().hash_one((key, key.predecessors()));
        let all = (self.due).get_or_init(|| (0..DUE_TIMES).map(|_| AtomicU64::new(0)).collect());
        Due {
            place: &all[hash as usize % DUE_TIMES],
            tag: hash >> 35,
        }
    }

    pub(super) fn known(&self, key: &Key, now: UnixTime) -> Option<Record> {
        let known = *self.records.shard_of(key).get_mut(key)?;
        (now < known.end).then_some(known)
    }

    pub(super) fn remember(&self, key: &Key, record: Record, now: UnixTime) {
        if now < record.end {
            self.records.shard_of(key).insert(key, record, now);
        }
    }
}

impl Seeder {
    /// Puts back the records that a server has lost. Without them a count would be carried again.
    pub(in crate::seed) async fn restore_follow_records(&self, loss: &Loss, access: &dyn Access) {
        let node = access.node_of(&loss.canary);
        let all = self.following.records.on_node(node, access);
        let put_back = |(key, known): (Key, Record)| {
            let merge = move |stored: Option<Record>| {
                Some(stored.map_or(known, |it| it.then(known, false)))
            };
            async move {
                if !access.is_closing() {
                    _ = retry(access, || rewrite(&key, merge, access)).await;
                }
            }
        };
        all.for_each_concurrent(SWEEP_WIDTH, put_back).await;
    }
}

/// Changes a record, and leaves its counter alone. Returns what the record then is.
pub(super) async fn rewrite(
    key: &Key,
    change: impl Fn(Option<Record>) -> Option<Record>,
    access: &dyn Access,
) -> Result<Option<Record>, StoreError> {
    let mut found = transfer::read(access, key).await?;
    loop {
        let stored = transfer::stored(found).map(|stored| Record::of(stored.words));
        let Some(new) = change(stored).filter(|&new| Some(new) != stored) else {
            return Ok(stored);
        };
        let lifetime = new.lifetime(access.now());
        let swap = RegisterOp::swap(found.version, new.words(), false, lifetime);
        found = transfer::apply(access, key, swap).await?;
        if found.swapped {
            return Ok(Some(new));
        }
    }
}
