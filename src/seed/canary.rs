//! Notices that a server has lost data, by a register on each: its canary.
//!
//! | The canary | Means |
//! | --- | --- |
//! | Is gone, or has another birth | The server has lost everything |
//! | Has an older beat than this replica has seen | A copy that lagged has taken over |
//!
//! The first replica to notice writes that into the canary. So all replicas give a loss the same
//! id, and share the records of what they put back.
//!
//! Each write is a *beat*. A replica beats soon after each use of a long counter, so several times
//! a second at most, and otherwise reads the canary once a second. What it has heard since its last
//! look may be from either side of a loss.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::transfer::{self, Words};
use super::{Access, Job, Seeder};
use crate::model::{Key, Millis, RegisterOp, StoreError, UnixTime};

/// Each worker asks for a look at the canaries, and one is enough for all.
const LEAST_GAP: Millis = 150;
/// How long the replicas may take to notice a loss.
pub(super) const NOTICE_TIME: Millis = 1500;
/// How long they may take to put back what they remember.
pub(super) const SWEEP_TIME: Millis = 10_000;
const LIFETIME: Millis = 30 * 24 * 3_600_000;
/// Enough to find a key on a master that has one slot of 16,384.
const KEYS_SEARCHED: u64 = 200_000;
const KEYS_SEARCHED_AGAIN: u64 = 256;
const MAX_CONFLICTS: usize = 16;

#[derive(Default)]
pub(super) struct Canaries {
    all: Mutex<Vec<Arc<Canary>>>,
    /// The servers that canaries were last searched for.
    searched: Mutex<Vec<String>>,
    /// In Unix milliseconds: all that was heard before this time is from before any unswept loss.
    verified_at: AtomicU64,
    /// In Unix milliseconds: when this replica last noticed a loss.
    noticed_at: AtomicU64,
    /// The losses whose sweep has not ended.
    open_losses: AtomicUsize,
}

struct Canary {
    number: u64,
    key: Key,
    /// Held during a look, so that looks are in order and callers share one.
    turn: tokio::sync::Mutex<()>,
    last: Mutex<Option<Look>>,
    /// Whether this replica has used long counters since its last beat.
    needs_beat: AtomicBool,
    loss: Mutex<Option<Arc<Loss>>>,
}

/// What this replica last found in a canary, or wrote to it.
#[derive(Clone, Copy)]
struct Look {
    content: Content,
    sent: UnixTime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Content {
    birth: u64,
    /// The time of the last write. It rises with each, whatever the replicas' clocks say.
    beat: u64,
    /// The beat that the server last fell back to, or 0.
    fell_back_to: u64,
}

#[derive(Debug)]
pub(crate) struct Loss {
    /// The same at every replica.
    pub(super) id: [u64; 2],
    pub(super) canary: Key,
    pub(super) extent: Extent,
    /// It happened between these two times.
    pub(super) after: UnixTime,
    pub(super) before: UnixTime,
    pub(super) cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    Everything,
    /// The canary is gone, but other keys may have survived.
    SomeKeys,
    /// What was written after this time.
    Since(UnixTime),
}

impl Canary {
    fn new(number: u64, key: Key) -> Arc<Self> {
        Arc::new(Self {
            number,
            key,
            turn: tokio::sync::Mutex::default(),
            last: Mutex::default(),
            needs_beat: AtomicBool::new(false),
            loss: Mutex::default(),
        })
    }

    /// Reads it, and writes a beat if that is needed. `known` is what this replica saw last.
    ///
    /// The read must come first. A copy that lagged repeats the versions that it has lost, so an
    /// old version could overwrite the mark of a loss.
    async fn update(
        &self,
        known: Option<Content>,
        access: &dyn Access,
    ) -> Result<Content, StoreError> {
        let mut reply = transfer::read(access, &self.key).await?;
        let needs_beat = self.needs_beat.swap(false, Relaxed) || reply.age > LIFETIME / 4;
        for conflicts in 0..MAX_CONFLICTS {
            let found = transfer::stored(reply).map(|stored| Content::of(stored.words));
            let sound = found.filter(|found| !found.has_fallen_back(known));
            // After a conflict, another replica has just written the beat.
            if let Some(sound) = sound.filter(|_| !needs_beat || conflicts > 0) {
                return Ok(sound);
            }
            let now = access.now();
            let content = found.map_or(Content::born(now), |found| found.next(known, now));
            let swap = RegisterOp::swap(reply.version, content.words(), false, LIFETIME);
            reply = match transfer::apply(access, &self.key, swap).await {
                Ok(reply) if reply.swapped => return Ok(content),
                Ok(reply) => reply,
                Err(_) => {
                    self.needs_beat.store(true, Relaxed);
                    match sound {
                        Some(sound) => return Ok(sound),
                        None => transfer::read(access, &self.key).await?,
                    }
                }
            };
        }
        Err(StoreError::NotApplied(
            "other replicas kept writing the canary".into(),
        ))
    }
}

impl Content {
    fn born(now: UnixTime) -> Self {
        Self {
            birth: now.0,
            beat: now.0,
            fell_back_to: 0,
        }
    }

    fn of([birth, beat, fell_back_to]: Words) -> Self {
        Self {
            birth,
            beat,
            fell_back_to,
        }
    }

    fn words(self) -> Words {
        [self.birth, self.beat, self.fell_back_to]
    }

    /// Whether this is older than what this replica saw last, and does not say so yet.
    fn has_fallen_back(self, known: Option<Self>) -> bool {
        known.is_some_and(|known| {
            known.birth == self.birth
                && self.beat < known.beat
                && self.fell_back_to <= known.fell_back_to
        })
    }

    /// What to write over this. `known` is what this replica saw last.
    fn next(mut self, known: Option<Self>, now: UnixTime) -> Self {
        if let Some(known) = known.filter(|_| self.has_fallen_back(known)) {
            self.fell_back_to = self.beat.max(known.fell_back_to + 1);
            self.beat = known.beat;
        }
        self.beat = now.0.max(self.beat + 1);
        self
    }
}

impl Loss {
    /// Whether what was heard at this time is certainly from before it.
    pub(super) fn came_after(&self, heard: UnixTime) -> bool {
        heard < self.after
    }

    /// Whether what was heard at this time is still in the store.
    pub(super) fn has_spared(&self, heard: UnixTime) -> bool {
        matches!(self.extent, Extent::Since(time) if heard < time)
    }
}

impl Canaries {
    pub(super) fn verified_at(&self) -> UnixTime {
        UnixTime(self.verified_at.load(Relaxed))
    }

    /// Whether other replicas may still be putting counts back at this time.
    pub(super) fn is_soon_after_loss(&self, time: UnixTime) -> bool {
        time < UnixTime(self.noticed_at.load(Relaxed)).plus(SWEEP_TIME)
    }

    /// The loss on the server of a key, if this time is soon after it.
    pub(super) fn recent_loss(
        &self,
        key: &Key,
        time: UnixTime,
        access: &dyn Access,
    ) -> Option<Arc<Loss>> {
        if !self.is_soon_after_loss(time) {
            return None;
        }
        let loss = self.beside(key, access)?.loss.lock().clone();
        loss.filter(|loss| !loss.came_after(time) && time.since(loss.before) < SWEEP_TIME)
    }

    pub(super) fn end_sweep(&self) {
        self.open_losses.fetch_sub(1, Relaxed);
    }

    fn beside(&self, key: &Key, access: &dyn Access) -> Option<Arc<Canary>> {
        let node = access.node_of(key);
        let all = self.all.lock();
        let is_beside = |canary: &&Arc<Canary>| access.node_of(&canary.key) == node;
        all.iter().find(is_beside).cloned()
    }
}

impl Seeder {
    /// Writes each canary, so that a copy which lacks this replica's latest calls also lacks a
    /// beat.
    pub(super) async fn beat(&self, access: &dyn Access) {
        let now = access.now();
        let mut last_look = UnixTime::default();
        for canary in &*self.canaries.all.lock() {
            canary.needs_beat.store(true, Relaxed);
            let last = canary.last.lock().map(|last| last.sent);
            last_look = last_look.max(last.unwrap_or_default());
        }
        let wait = last_look.plus(LEAST_GAP).since(now);
        if wait > 0 {
            access.pause(wait.min(LEAST_GAP)).await;
        }
        self.look_at_all(now, access).await;
    }

    /// Looks at each canary, unless this replica has just done so.
    pub(super) async fn watch_canaries(&self, access: &dyn Access) {
        self.look_at_all(access.now().minus(LEAST_GAP), access)
            .await;
    }

    async fn look_at_all(&self, since: UnixTime, access: &dyn Access) {
        self.place_canaries(access);
        let all = self.canaries.all.lock().clone();
        // A server that fails is tried again at the next watch, and its failure is logged by calls.
        join_all(all.iter().map(|canary| self.look(canary, since, access))).await;
        let looks = all
            .iter()
            .map(|canary| canary.last.lock().map(|it| it.sent));
        if let Some(oldest) = looks.flatten().min()
            && self.canaries.open_losses.load(Relaxed) == 0
        {
            self.canaries.verified_at.store(oldest.0, Relaxed);
        }
    }

    /// The last loss on the server of a key, by a look that is sent after `since`.
    pub(super) async fn last_loss(
        &self,
        key: &Key,
        since: UnixTime,
        access: &dyn Access,
    ) -> Result<Option<Arc<Loss>>, StoreError> {
        let Some(canary) = self.canaries.beside(key, access) else {
            return Ok(None);
        };
        self.look(&canary, since, access).await?;
        Ok(canary.loss.lock().clone())
    }

    /// Gives each server the first canary key that falls on it, and no other. So every replica
    /// picks the same, also after slots have moved.
    fn place_canaries(&self, access: &dyn Access) {
        let mut nodes = access.nodes();
        nodes.sort();
        let mut searched = self.canaries.searched.lock();
        let mut all = self.canaries.all.lock();
        // A server with no slot has no key, and searching for one takes long.
        let tries = match *searched == nodes {
            true => all.last().map_or(0, |last| last.number) + KEYS_SEARCHED_AGAIN,
            false => KEYS_SEARCHED,
        };
        let mut bare = nodes.clone();
        let mut placed = Vec::new();
        for number in 0..tries {
            if bare.is_empty() {
                break;
            }
            let key = self.keys.canary_key(number);
            // While a key has no server, it is not known which canaries are first.
            let Some(node) = access.node_of(&key) else {
                return;
            };
            if let Some(index) = bare.iter().position(|bare| *bare == node) {
                bare.swap_remove(index);
                let known = all.iter().find(|canary| canary.number == number).cloned();
                placed.push(known.unwrap_or_else(|| Canary::new(number, key)));
            }
        }
        if !placed.is_empty() {
            *all = placed;
            *searched = nodes;
        }
    }

    /// Looks at a canary, unless this replica has done so after `since`.
    async fn look(
        &self,
        canary: &Canary,
        since: UnixTime,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let _turn = canary.turn.lock().await;
        let sent = access.now();
        // A canary that has not been looked at for long may have expired.
        let last = (*canary.last.lock()).filter(|last| sent.since(last.sent) < LIFETIME / 2);
        if last.is_some_and(|last| since < last.sent && last.sent <= sent) {
            return Ok(());
        }
        let content = canary.update(last.map(|it| it.content), access).await?;
        let look = Look { content, sent };
        if let Some(last) = last
            && let Some(loss) = self.loss_between(canary, last, content, access).await
        {
            let loss = Arc::new(loss);
            access.report_loss(&loss.cause, 0);
            *canary.loss.lock() = Some(loss.clone());
            self.canaries.noticed_at.store(access.now().0, Relaxed);
            self.canaries.open_losses.fetch_add(1, Relaxed);
            self.leave_job(Job::Sweep(loss));
        }
        *canary.last.lock() = Some(look);
        Ok(())
    }

    async fn loss_between(
        &self,
        canary: &Canary,
        last: Look,
        found: Content,
        access: &dyn Access,
    ) -> Option<Loss> {
        let Content {
            birth,
            fell_back_to,
            ..
        } = found;
        let is_reborn = birth != last.content.birth;
        if !is_reborn && fell_back_to == last.content.fell_back_to {
            return None;
        }
        let node = access.node_of(&canary.key).unwrap_or_default();
        let mut loss = Loss {
            id: [birth, fell_back_to],
            canary: canary.key.clone(),
            extent: Extent::Since(UnixTime(fell_back_to)),
            after: last.sent,
            before: access.now(),
            cause: format!("the store at {node} has lost its latest writes"),
        };
        if is_reborn {
            loss.before = loss.before.min(UnixTime(birth + 1)).max(last.sent);
            loss.cause = format!("the store at {node} has lost its data");
            loss.extent = self.extent_of(&loss, access).await;
        }
        Some(loss)
    }
}
