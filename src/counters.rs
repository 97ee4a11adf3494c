//! What one worker knows and owes for each key, and so what it sends to the store next. It does no I/O.
//!
//! A key has at most one store call in flight. Operations that arrive meanwhile wait in its lane and go out
//! together, in order, as the next [`Batch`], behind the key's debts. No timer is involved, so a lone call never
//! waits. An operation whose deadline passes in the lane is never sent: its caller has been answered.

mod batch;
mod blocks;
mod carry;
mod debts;
mod denials;
mod local;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use smallvec::SmallVec;

use crate::model::{
    Action, Answer, Key, MAX_BATCH, Micros, Now, Operation, Source, StoreError, Verdict, Verdicts,
};
pub(crate) use batch::{Ask, Batch, Waiter};
pub(crate) use carry::LookUp;
pub(crate) use local::Local;

use blocks::Blocks;
use carry::Carry;
use debts::Debts;
use denials::Denials;

/// Past these, an operation that would have to wait behind another fails at once.
pub(crate) const MAX_QUEUED_PER_KEY: usize = 16_384;
const MAX_QUEUED: usize = 65_536;

/// What went wrong or was put right, since the metrics were last told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    /// Operations that found their lane full.
    pub crowded_out: u64,
    /// Costs that `local` admitted and the store has now recorded.
    pub written_back: u64,
    /// Costs of debts that were given up for want of room, and of those whose store call got no reply.
    pub debts_dropped: u64,
    pub debts_in_doubt: u64,
}

pub(crate) struct Counters {
    pub local: Arc<Local>,
    /// The keys that are in `ready` or have a batch in flight. None with a waiting caller has a denial or a block.
    lanes: HashMap<Key, Lane>,
    ready: VecDeque<Key>,
    queued: usize,
    denials: Denials,
    blocks: Blocks,
    debts: Debts,
    closing: bool,
    /// For the calls, which have yet to hear them.
    pub answers: VecDeque<(Waiter, Result<Answer, StoreError>)>,
    pub tally: Tally,
}

#[derive(Default)]
struct Lane {
    queue: SmallVec<[Ask; 1]>,
    /// A prepayment or a fetch for the next batch, since the last one has run out.
    ahead: Option<Operation>,
    carry: Carry,
}

impl Counters {
    pub(crate) fn new(local: Arc<Local>) -> Self {
        let (lanes, ready, queued, denials, blocks, debts, closing, answers, tally) =
            Default::default();
        Self {
            local,
            lanes,
            ready,
            queued,
            denials,
            blocks,
            debts,
            closing,
            answers,
            tally,
        }
    }

    pub(crate) fn knows_denied(&self, key: &Key, operation: &Operation, now: Now) -> bool {
        self.denials.covers(key, operation, now.steady)
    }

    /// `None` if the answer will be put in `answers`.
    pub(crate) fn ask(
        &mut self,
        key: &Key,
        ask: Ask,
        now: Now,
    ) -> Option<Result<Answer, StoreError>> {
        if let Some(answer) = answer_here(&mut self.denials, &mut self.blocks, key, &ask, now) {
            return Some(Ok(answer));
        }
        let ahead = self.retire(key, Some(&ask), now);
        let no_room = self.queued >= MAX_QUEUED;
        let lane = self.lane(key);
        if lane.queue.len() >= MAX_QUEUED_PER_KEY || no_room && !lane.queue.is_empty() {
            self.tally.crowded_out += 1;
            return Some(Err(StoreError::NotApplied(
                "too many calls are waiting for it".into(),
            )));
        }
        lane.queue.push(ask);
        lane.ahead = ahead.or(lane.ahead);
        self.queued += 1;
        None
    }

    /// See [`Debts`]. `used` is the key's count as last seen.
    pub(crate) fn owe(&mut self, key: &Key, operation: Operation, used: u64, now: Now) {
        if matches!(operation.action, Action::GiveBack(_)) {
            let [rebate, _] = self.denials.retire(key, None, now.steady);
            self.take_back(key, rebate, now);
        }
        self.debts.add(key, operation, used, now, &mut self.tally);
        // The store has just failed a write-back's call, so that waits its turn. The rest is due at once.
        if !matches!(operation.action, Action::Late(_) | Action::Refund) {
            self.lane(key);
        }
    }

    pub(crate) fn has_batch(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next store call to make; its result goes to [`Self::complete`]. If this gives none and leaves `answers`,
    /// ask again once they are heard: what those calls then owe must go first.
    pub(crate) fn next_batch(&mut self, now: Now) -> Option<Batch> {
        while self.answers.is_empty() {
            let key = self.ready.pop_front().or_else(|| {
                let key = self
                    .debts
                    .next_due(now.steady, |key| self.lanes.contains_key(key))?;
                self.lanes.insert(key.clone(), Lane::default());
                Some(key)
            })?;
            if let Some(batch) = self.fill(key, now) {
                return Some(batch);
            }
        }
        None
    }

    pub(crate) fn complete(
        &mut self,
        mut batch: Batch,
        result: &Result<Verdicts, StoreError>,
        now: Now,
    ) {
        if batch.key.forerunner().is_some() {
            let Some(applied) = self.carry_on(batch, result, now) else {
                return;
            };
            batch = applied;
        }
        let first = batch.first_ask();
        let Batch {
            key,
            operations,
            asks,
            sent,
            debts,
            ..
        } = batch;
        if let Some(debts) = debts {
            self.debts.conclude(
                &key,
                *debts,
                result.as_ref().err(),
                sent,
                now,
                &mut self.tally,
            );
        }
        let crowded = asks.len() > 1;
        self.answers
            .extend(asks.iter().zip(first..).map(|(ask, index)| {
                let answer = |verdicts: &Verdicts| Answer {
                    verdict: verdicts[index],
                    source: Source::Store,
                    crowded,
                };
                (
                    ask.waiter,
                    result.as_ref().map(answer).map_err(StoreError::clone),
                )
            }));
        if let (Some(ask), Ok(verdicts)) = (asks.last(), result) {
            let last = first + asks.len() - 1;
            let (verdict, ahead) = (
                verdicts[last],
                operations
                    .get(last + 1)
                    .zip(verdicts.get(last + 1).copied()),
            );
            if ask.terms.remember {
                let used = ahead.map_or(verdict.used, |(_, ahead)| ahead.used);
                self.local.remember(
                    &key,
                    ask.operation.allowance,
                    &Verdict { used, ..verdict },
                    now.unix,
                );
            }
            let fetched = ahead
                .filter(|(ahead, _)| ahead.action == Action::Fetch)
                .map(|(_, verdict)| verdict);
            let prepaid = ahead
                .filter(|_| fetched.is_none())
                .map(|(prepay, verdict)| (prepay.cost, verdict.receipt));
            if !verdict.admitted {
                self.denials
                    .learn(&key, ask, verdict, prepaid, sent, now.steady);
            }
            if ask.terms.prefetch {
                self.blocks
                    .learn(&key, &asks, verdict, fetched, sent, now.steady);
            }
            if !verdict.admitted || ask.terms.prefetch {
                self.answer_lane_here(&key, now);
            }
        }
        let due = result.is_ok() && self.debts.has(&key);
        if let EntryRef::Occupied(lane) = self.lanes.entry_ref(&key) {
            if lane.get().queue.is_empty() && !due {
                drop(lane.remove())
            } else {
                self.ready.push_back(key)
            }
        }
    }

    /// Drops the denials and blocks that have lapsed.
    pub(crate) fn tick(&mut self, now: Now) {
        let mut unused = self.denials.sweep(now.steady, self.closing);
        unused.append(&mut self.blocks.sweep(now.steady, self.closing));
        // The tables' order is random, and a simulated run must repeat.
        unused.sort_by(|(one, _), (other, _)| one.as_str().cmp(other.as_str()));
        for (key, operation) in unused {
            self.take_back(&key, Some(operation), now);
            self.debts.try_soon(key);
        }
    }

    /// When `tick` or `next_batch` next has work that no event will bring.
    pub(crate) fn next_wake(&self, now: Now) -> Option<Micros> {
        [
            self.denials.next_sweep(),
            self.blocks.next_sweep(),
            self.debts.next_retry(now.steady),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// From now on nothing is kept back, so that the worker becomes idle as soon as the store allows.
    pub(crate) fn close(&mut self) {
        self.closing = true;
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.lanes.is_empty()
            && self.debts.keys() == 0
            && self
                .denials
                .next_sweep()
                .or(self.blocks.next_sweep())
                .is_none()
    }

    pub(crate) fn keys_in_debt(&self) -> usize {
        self.debts.keys()
    }

    fn lane(&mut self, key: &Key) -> &mut Lane {
        self.lanes.entry_ref(key).or_insert_with(|| {
            self.ready.push_back(key.clone());
            Lane::default()
        })
    }

    /// Forgets a key's denial and block, because `next` is going to the store. Returns what to charge ahead with it.
    fn retire(&mut self, key: &Key, next: Option<&Ask>, now: Now) -> Option<Operation> {
        let [rebate, prepay] = self.denials.retire(key, next, now.steady);
        let [give_back, fetch] = self.blocks.retire(key, next, now.steady);
        self.take_back(key, rebate, now);
        self.take_back(key, give_back, now);
        prepay.or(fetch).filter(|_| !self.closing)
    }

    /// For the unused part of what was charged ahead.
    fn take_back(&mut self, key: &Key, unused: Option<Operation>, now: Now) {
        if let Some(unused) = unused {
            self.debts
                .add(key, unused, unused.allowance.capacity, now, &mut self.tally);
        }
    }

    /// A denial or a block has just come. It answers those at the head of the lane, and must go if any are left.
    fn answer_lane_here(&mut self, key: &Key, now: Now) {
        if self.closing || self.debts.frees_room(key) {
            self.retire(key, None, now);
        }
        let Some(Lane { queue, .. }) = self.lanes.get_mut(key) else {
            return;
        };
        let before = self.answers.len();
        self.answers.extend(queue.iter().map_while(|ask| {
            if ask.deadline <= now.steady {
                return Some((ask.waiter, Err(too_late())));
            }
            let answer = answer_here(&mut self.denials, &mut self.blocks, key, ask, now)?;
            Some((
                ask.waiter,
                Ok(Answer {
                    crowded: true,
                    ..answer
                }),
            ))
        }));
        self.queued -= queue.drain(..self.answers.len() - before).len();
        if let Some(next) = queue.first().copied() {
            self.lane(key).ahead = self.retire(key, Some(&next), now);
        }
    }

    fn fill(&mut self, key: Key, now: Now) -> Option<Batch> {
        let Lane {
            queue,
            ahead,
            carry,
        } = self.lanes.get_mut(&key)?;
        let is_late = |ask: &Ask| ask.deadline <= now.steady;
        if queue.iter().any(is_late) {
            self.answers.extend(
                queue
                    .iter()
                    .filter(|ask| is_late(ask))
                    .map(|ask| (ask.waiter, Err(too_late()))),
            );
            self.queued -= self.answers.len();
            queue.retain(|ask| !is_late(ask));
            self.ready.push_front(key);
            return None;
        }
        if let Some(look_up) = carry.look_up(&key, &self.local.sightings, queue.first(), now) {
            let (look_up, (operations, asks)) = (Some(Box::new(look_up)), Default::default());
            return Some(Batch {
                key,
                operations,
                asks,
                sent: now.steady,
                look_up,
                debts: None,
            });
        }
        // Two places are kept, for a guard and for what is charged ahead.
        let debts = self.debts.take(&key, MAX_BATCH - 2, now);
        let mut operations: SmallVec<_> =
            debts.iter().flat_map(|debts| debts.operations()).collect();
        let asks: SmallVec<[Ask; 1]> = queue
            .drain(..queue.len().min(MAX_BATCH - 2 - operations.len()))
            .collect();
        self.queued -= asks.len();
        operations.extend(asks.iter().map(|ask| ask.operation));
        operations.extend(
            ahead
                .take()
                .filter(|ahead| asks.last().is_some_and(|ask| ask.goes_with(ahead))),
        );
        let Some(&Operation { allowance, .. }) = operations.first() else {
            self.lanes.remove(&key);
            return None;
        };
        carry
            .guard(&key, allowance)
            .into_iter()
            .for_each(|guard| operations.insert(0, guard));
        Some(Batch {
            key,
            operations,
            asks,
            sent: now.steady,
            look_up: None,
            debts,
        })
    }
}

fn answer_here(
    denials: &mut Denials,
    blocks: &mut Blocks,
    key: &Key,
    ask: &Ask,
    now: Now,
) -> Option<Answer> {
    let denied = denials
        .answer(key, &ask.operation, now.steady)
        .map(|verdict| Answer::new(verdict, Source::Cache));
    denied.or_else(|| {
        blocks
            .answer(key, ask, now.steady)
            .map(|verdict| Answer::new(verdict, Source::Store))
    })
}

fn too_late() -> StoreError {
    StoreError::NotApplied("it did not answer before the caller's deadline".into())
}
