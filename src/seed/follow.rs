//! Has a counter follow its predecessors: the Go service's key, or its own limit before an edit.
//!
//! A worker that meets such a key reads each predecessor before the key's batch goes out, and again
//! every five seconds. A record for each pair keeps the count that was last carried, so only the
//! change is added. A limit that is still in use is followed down too, as when a hold is settled.
//!
//! After a revert, in a rollout, or after two edits in a row, one count includes another. The
//! records between them say how much, and that is left out.
//!
//! A reset clears the earlier limits and the records with it. The Go service's key is not weir's
//! to change, so its record stays, and only later growth is carried.

mod moved;
mod record;

use std::sync::Arc;

use futures_util::future::try_join3;

use super::canary::{NOTICE_TIME, SWEEP_TIME};
use super::memory::END_MARGIN;
use super::snapshot::{self, Target};
use super::transfer::{self, Step, Stored, Transfer};
use super::{Access, Job, Seeder};
use crate::algorithm::{Counter, end_of_window, start_of_window};
use crate::model::{
    Algorithm, Allowance, Cost, GoKeys, Key, LockoutOp, Meter, Millis, Op, Predecessor, RateOp,
    RegisterReply, StoreError, UnixTime, Verdict, Window,
};
pub(super) use record::Following;
use record::{Record, rewrite};

const FOLLOW_SECONDS: u64 = 5;
const RETRY_SECONDS: u64 = 1;
/// For a limit that no replica has had for `LAST_CHARGES`.
const RETIRED_SECONDS: u64 = 3600;
/// How long settles and write-backs may still reach a limit that is no longer in force.
const LAST_CHARGES: Millis = 600_000;
const MAX_TORN_READS: usize = 5;
/// One predecessor of one counter.
struct Pair<'a> {
    origin: &'a Origin<'a>,
    target: Target<'a>,
    record: Key,
    /// The records of what the counter gets of this predecessor's count in other ways.
    overlaps: Vec<Key>,
}

/// The sum of a pair's `overlaps`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Overlap {
    amount: u64,
    is_changing: bool,
}

/// A predecessor, and the name that its records go by.
struct Origin<'a> {
    predecessor: &'a Predecessor,
    name: String,
}

impl<'a> Origin<'a> {
    fn new(predecessor: &'a Predecessor, now: UnixTime) -> Self {
        let name = match predecessor {
            Predecessor::Counter { key, .. } => key.as_str().to_owned(),
            Predecessor::GoService { stem, window, .. } => {
                format!("{stem}{}", start_of_window(*window, now.0) / 1000)
            }
        };
        Self { predecessor, name }
    }

    fn key(&self) -> Option<&'a Key> {
        match self.predecessor {
            Predecessor::Counter { key, .. } => Some(key),
            Predecessor::GoService { .. } => None,
        }
    }

    /// Whether nothing charges it any longer.
    fn is_final(&self, now: UnixTime) -> bool {
        (self.retired_at()).is_some_and(|retired_at| now.since(retired_at) > LAST_CHARGES)
    }

    /// `None` while it is in force.
    fn retired_at(&self) -> Option<UnixTime> {
        match self.predecessor {
            Predecessor::Counter { retired_at, .. } => *retired_at,
            Predecessor::GoService { .. } => None,
        }
    }
}

impl Seeder {
    /// The job that must run before a key's next batch, if its predecessors are due to be read.
    /// They are always read before a reset, which would otherwise be undone.
    pub(crate) fn follow_job(&self, key: &Key, next: NextOp, now: UnixTime) -> Option<Job> {
        let due = self.following.due(key).get();
        let is_due = due.is_none_or(|(_, due)| {
            // The second case is a clock that was set back.
            now.0 / 1000 >= due || due > now.0 / 1000 + 2 * RETIRED_SECONDS
        });
        (is_due || next.is_reset).then(|| Job::Follow(key.clone(), next))
    }

    /// What a counter is about to get from its predecessors, as far as this replica knows. It is 0
    /// once they have been followed.
    pub(crate) fn uncarried_count(&self, key: &Key, allowance: Allowance, now: UnixTime) -> u64 {
        let is_due =
            |_: &Meter| !key.predecessors().is_empty() && !self.following.due(key).was_read();
        let Some(Meter { algorithm, window }) = key.meter().filter(is_due) else {
            return 0;
        };
        let found = self
            .following
            .on_the_way
            .shard_of(key)
            .get_mut(key)
            .copied();
        let found = found.filter(|found| now < found.end).map(|it| it.count);
        let remembered = key.predecessors().iter().filter_map(|each| match each {
            Predecessor::Counter { key, .. } => self.remembered_count(key, now),
            Predecessor::GoService { .. } => None,
        });
        let count = Cost::new(remembered.chain(found).max().unwrap_or(0));
        // It goes into the window of the edit, which may be over.
        let edited_at = |each| Origin::new(each, now).retired_at().unwrap_or(now);
        let spent_at = key
            .predecessors()
            .iter()
            .map(edited_at)
            .max()
            .unwrap_or(now);
        let carry = RateOp::RaiseTo { count, spent_at };
        let reply = Counter::unused(algorithm).step(window, allowance, carry, now);
        reply.verdict.used.min(2 * allowance.capacity)
    }

    /// A call may not have the time to wait for the whole job, so its first read is made known.
    fn note_first_read(&self, key: &Key, count: u64, end: UnixTime, now: UnixTime) {
        if count > 0 && !self.following.due(key).was_read() {
            let found = Record {
                count,
                overlap: 0,
                end,
            };
            let mut shard = self.following.on_the_way.shard_of(key);
            shard.insert(key, found, now);
        }
    }

    /// A key's predecessors could not be read. Its calls go on without them for a second.
    pub(crate) fn postpone_follow(&self, key: &Key, now: UnixTime) {
        let due = self.following.due(key);
        due.set(due.was_read(), now, RETRY_SECONDS);
    }

    pub(crate) async fn follow(
        &self,
        key: &Key,
        next: NextOp,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let now = access.now();
        let predecessors = key.predecessors().iter();
        let origins: Vec<_> = predecessors.map(|each| Origin::new(each, now)).collect();
        for origin in &origins {
            let pair = self.pair(origin, &origins, key, next.allowance, now);
            match origin.predecessor {
                Predecessor::GoService { window, keys, .. } => {
                    self.follow_go_service(&pair, *window, keys, access).await?;
                }
                Predecessor::Counter { key, .. } if pair.is_too_late_to_move(key, now) => {}
                Predecessor::Counter { key, allowance, .. } if next.is_reset => {
                    self.reset_origin(&pair, key, *allowance, access).await?;
                    self.note_moved_count(&pair, key, access).await?;
                }
                Predecessor::Counter { key, allowance, .. } => {
                    self.follow_counter(&pair, key, *allowance, access).await?;
                    self.note_moved_count(&pair, key, access).await?;
                }
            }
        }
        let seconds = match origins.iter().all(|origin| origin.is_final(now)) {
            true => RETIRED_SECONDS,
            false => FOLLOW_SECONDS,
        };
        self.following.due(key).set(true, now, seconds);
        self.following.on_the_way.shard_of(key).remove(key);
        Ok(())
    }

    /// What a counter would say if it followed its earlier limits now. `stored` is what it says
    /// without that. Nothing is written.
    pub(crate) async fn preview(
        &self,
        key: &Key,
        allowance: Allowance,
        stored: Verdict,
        access: &dyn Access,
    ) -> Result<Preview, StoreError> {
        let mut preview = Preview {
            verdict: stored,
            first_source: None,
        };
        let Some(Meter { algorithm, window }) = key.meter() else {
            return Ok(preview);
        };
        let now = access.now();
        let mut counter = Counter::unused(algorithm);
        counter.copy(window, allowance, stored, now);
        let predecessors = key.predecessors().iter();
        let origins: Vec<_> = predecessors.map(|each| Origin::new(each, now)).collect();
        for origin in &origins {
            let Predecessor::Counter {
                key: source,
                allowance: its_allowance,
                ..
            } = origin.predecessor
            else {
                continue;
            };
            let pair = self.pair(origin, &origins, key, allowance, now);
            let old = Record::of(transfer::read(access, &pair.record).await?.words);
            let read = Record {
                overlap: self.overlap(&pair, access).await?.amount,
                count: snapshot::read(access, source, *its_allowance).await?.used,
                end: old.end,
            };
            let new = old.then(read, false);
            let change = (pair.target).correction(old.amount() as i64, new.amount() as i64);
            if let Some(Op::Rate(_, op)) = change.map(|change| capped(key, change)) {
                counter.step(window, allowance, op, now);
                preview.verdict = counter.step(window, allowance, RateOp::READ, now).verdict;
                preview.first_source.get_or_insert_with(|| source.clone());
            }
        }
        Ok(preview)
    }

    fn pair<'a>(
        &self,
        origin: &'a Origin,
        origins: &[Origin],
        key: &'a Key,
        allowance: Allowance,
        now: UnixTime,
    ) -> Pair<'a> {
        Pair {
            origin,
            record: self.keys.follow_key(&origin.name, key),
            overlaps: self.overlapping_records(origin, origins, key),
            target: Target {
                key,
                allowance,
                spent_at: origin.retired_at().unwrap_or(now),
                wait: 0,
            },
        }
    }

    /// The records of what an origin has taken from the counter, and from the other origins. The
    /// rest of its count is what it has admitted itself.
    fn overlapping_records(&self, origin: &Origin, origins: &[Origin], counter: &Key) -> Vec<Key> {
        let Some(key) = origin.key() else {
            return Vec::new();
        };
        let others = origins.iter().filter(|other| other.name != origin.name);
        let sources = others.map(|other| other.name.as_str());
        let sources = sources.chain([counter.as_str()]);
        sources
            .map(|name| self.keys.follow_key(name, key))
            .collect()
    }

    async fn follow_go_service(
        &self,
        pair: &Pair<'_>,
        window: Window,
        keys: &Arc<GoKeys>,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let now = access.now();
        let count = access.read_go_count(&pair.origin.name).await?;
        self.go_sightings.note_read(keys, window, count, now);
        let end = UnixTime(end_of_window(window, now.0));
        self.note_first_read(pair.target.key, count, end, now);
        let known = self.following.known(&pair.record, now).unwrap_or_default();
        if count <= known.count && (count == 0 || pair.overlaps.is_empty()) {
            return Ok(());
        }
        let read = Record {
            count,
            overlap: self.overlap(pair, access).await?.amount,
            end,
        };
        self.carry(pair, pair.target, read, None, access).await
    }

    async fn follow_counter(
        &self,
        pair: &Pair<'_>,
        key: &Key,
        allowance: Allowance,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let mut tries = 0;
        loop {
            let first_read = async {
                if tries > 0 || self.following.due(pair.target.key).was_read() {
                    return Ok(None);
                }
                let found = snapshot::read(access, key, allowance).await?;
                self.note_first_read(pair.target.key, found.used, found.expiry(key), access.now());
                Ok(Some(found))
            };
            let reading = transfer::read(access, &pair.record);
            let (found, overlap, first_read) =
                try_join3(reading, self.overlap(pair, access), first_read).await?;
            // A count that is read after its record is known to be the later one, even if lower.
            let snapshot = match first_read.filter(|_| found.version == 0) {
                Some(snapshot) => snapshot,
                None => snapshot::read(access, key, allowance).await?,
            };
            let read = Record {
                count: snapshot.used,
                overlap: overlap.amount,
                end: snapshot.expiry(key),
            };
            let old = Record::of(found.words);
            let is_same =
                read.count == old.count && (read.overlap <= old.overlap || read.count == 0);
            if is_same && !found.is_locked {
                self.following.remember(&pair.record, old, access.now());
                return Ok(());
            }
            // A transfer into the origin at this moment would be in one read and not in the other.
            let may_be_fed = !pair.origin.is_final(access.now()) || pair.overlaps.len() > 1;
            let is_torn =
                overlap.is_changing || (may_be_fed && self.overlap(pair, access).await? != overlap);
            tries += 1;
            if !is_torn || tries == MAX_TORN_READS {
                let target = Target {
                    wait: if key.meter().is_none() {
                        snapshot.reset
                    } else {
                        0
                    },
                    ..pair.target
                };
                return self.carry(pair, target, read, Some(found), access).await;
            }
            access.pause(1).await;
        }
    }

    async fn overlap(&self, pair: &Pair<'_>, access: &dyn Access) -> Result<Overlap, StoreError> {
        let mut overlap = Overlap::default();
        for key in &pair.overlaps {
            let found = transfer::read(access, key).await?;
            let stored = transfer::stored(found).map(|stored| Record::of(stored.words));
            let record = stored.or_else(|| self.following.known(key, access.now()));
            overlap.amount += record.map_or(0, Record::amount);
            overlap.is_changing |= found.is_locked;
        }
        Ok(overlap)
    }

    /// `found` is the record as it was before the predecessor was read.
    async fn carry(
        &self,
        pair: &Pair<'_>,
        target: Target<'_>,
        read: Record,
        found: Option<RegisterReply>,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let now = access.now();
        let known = self.following.known(&pair.record, now);
        let before = found.and_then(transfer::stored).map(|stored| stored.words);
        let is_new = known.is_none() && before.is_none();
        let may_be_lost = is_new && self.has_just_lost(&pair.record, SWEEP_TIME, access).await?;
        // The count that a sweep is about to put back may include this one.
        if may_be_lost
            && self.has_just_lost(target.key, NOTICE_TIME, access).await?
            && transfer::read(access, &pair.record).await?.version == 0
        {
            let cause = "a carried count may be on its way back after a loss of data";
            return Err(StoreError::NotApplied(cause.into()));
        }
        // A window that this replica has not seen start may hold the Go service's count already:
        // from a run side by side, or from an earlier release, which kept no record.
        let is_unseen = pair.origin.key().is_none() && !self.following.due(target.key).was_read();
        let may_have_it = may_be_lost || is_unseen;
        let is_lower = before.is_some_and(|words| read.count < Record::of(words).count);
        let may_fall = is_lower && read.count > 0 && self.is_lowered(pair.origin, access).await?;
        let plan = |stored: Option<Stored>| {
            let words = stored.map(|stored| stored.words);
            let stored = words.map(Record::of);
            let old = stored.or(known).unwrap_or_default();
            let may_fall = may_fall && words == before && now.plus(END_MARGIN) < old.end;
            let new = old.then(read, may_fall);
            let change = match old.count {
                0 if may_have_it => Some(target.raise_to(new.amount())),
                _ => target.correction(old.amount() as i64, new.amount() as i64),
            };
            (stored.unwrap_or_default() != new).then(|| Step {
                words: new.words(),
                change: change.map(|change| capped(target.key, change)),
            })
        };
        let longest = before.map(Record::of).or(known).unwrap_or_default();
        let transfer = Transfer {
            seeder: self,
            record: &pair.record,
            lifetime: read.lifetime(now).max(longest.lifetime(now)),
            target,
            floor: |words| Record::of(words).amount(),
        };
        if let Some(words) = transfer.run(access, found, plan).await?.words {
            self.following
                .remember(&pair.record, Record::of(words), now);
        }
        Ok(())
    }

    /// Whether the server of a key has lost data within this time.
    async fn has_just_lost(
        &self,
        key: &Key,
        time: Millis,
        access: &dyn Access,
    ) -> Result<bool, StoreError> {
        let now = access.now();
        let loss = self.last_loss(key, now, access).await?;
        Ok(loss.is_some_and(|loss| now.since(loss.before) < time))
    }

    /// Whether a fall in an origin's count is a refund or a settle, and neither fading nor a loss.
    async fn is_lowered(
        &self,
        origin: &Origin<'_>,
        access: &dyn Access,
    ) -> Result<bool, StoreError> {
        let now = access.now();
        let has_periods = |key: &&Key| key.meter().is_some_and(|meter| !meter.algorithm.fades());
        match origin.key().filter(has_periods) {
            Some(key) if !origin.is_final(now) => {
                Ok(self.last_loss(key, now, access).await?.is_none())
            }
            _ => Ok(false),
        }
    }

    /// Clears an earlier limit ahead of its successor's reset, or a revert would undo that.
    async fn reset_origin(
        &self,
        pair: &Pair<'_>,
        key: &Key,
        allowance: Allowance,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let ops = [match key.meter() {
            Some(_) => Op::Rate(allowance, RateOp::Reset),
            None => Op::Lockout(LockoutOp::Reset),
        }];
        self.change(key, &ops, access).await?;
        for key in pair.overlaps.iter().chain([&pair.record]) {
            // A record that was gone would be put back by a replica that remembers it.
            let clear = |old: Record| Record {
                end: old.end,
                ..Record::default()
            };
            let cleared = rewrite(key, |stored| stored.map(clear), access).await?;
            (self.following).remember(key, cleared.unwrap_or_default(), access.now());
        }
        Ok(())
    }
}

/// A counter with what its earlier limits have not given it yet.
pub(crate) struct Preview {
    pub verdict: Verdict,
    /// The first of them that has something to give.
    pub first_source: Option<Key>,
}

/// What a key's next batch has in it.
#[derive(Clone, Copy)]
pub(crate) struct NextOp {
    pub allowance: Allowance,
    pub is_reset: bool,
}

/// A month's count would keep an hourly bucket empty for days.
fn capped(key: &Key, change: Op) -> Op {
    let is_bucket = key
        .meter()
        .is_some_and(|it| it.algorithm == Algorithm::TokenBucket);
    match change {
        Op::Rate(
            allowance,
            RateOp::Add {
                cost,
                spent_at: Some(spent_at),
            },
        ) if is_bucket => Op::Rate(allowance, RateOp::AddCapped { cost, spent_at }),
        other => other,
    }
}
