//! What one worker knows and owes for each key, and so what it sends to the store next.
//!
//! A key has at most one store call in flight. Operations that arrive meanwhile wait in the key's
//! queue, and go out together, in order, as the next [`Batch`]. No timer is involved, so a lone
//! call never waits. An operation whose deadline passes in the queue is never sent.
//!
//! A batch starts with the key's [`Debt`]s: the effects of calls that are decided already. Some
//! operations need no store call, because the denial cache or a prefetched lease answers them.
//!
//! Nothing here does I/O. The owner takes batches, sends them, and hands back their results.

mod batch;
mod debt;
mod debt_queue;
mod denials;
mod leases;
mod local;
mod notices;
mod seeding;
mod slot_retries;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use smallvec::SmallVec;

pub(crate) use batch::{Ask, Batch, Caching, CallId, Event, Overdue, Shortcuts, StoreCall, Ticket};
pub(crate) use debt::{CounterRef, Debt, DebtKind, Ending, Hold, OnSuccess};
#[cfg(test)]
use debt_queue::DebtLog;
pub(crate) use debt_queue::DebtStats;
pub(crate) use leases::Lease;
pub(crate) use local::{Local, SlotLimit};
pub(crate) use notices::Sighting;
pub(crate) use seeding::SeedCall;

use crate::model::{
    Answer, Key, MAX_BATCH, Notice, Now, Op, RateOp, Replies, Reply, Source, SteadyTime, StoreError,
};
use crate::seed::Seeder;
use debt_queue::{DebtQueue, Owed};
use denials::Denials;
use leases::{Leases, late_lease};
use seeding::Seeding;
use slot_retries::SlotRetries;

/// Past these, an operation that would have to wait behind another fails at once.
pub(crate) const MAX_QUEUED_PER_KEY: usize = 16_384;
const MAX_QUEUED: usize = 65_536;
/// A batch keeps one place for a lease.
const MAX_DEBTS_AND_ASKS: usize = MAX_BATCH - 1;

pub(crate) struct Counters {
    pub local: Arc<Local>,
    /// The keys that are in `ready` or have a store call in flight. A key with a waiting ask has
    /// no cached denial and no lease.
    queues: HashMap<Key, Queue>,
    /// The keys whose next store call can be made.
    ready: VecDeque<Key>,
    /// The asks in all queues.
    queued: usize,
    denials: Denials,
    leases: Leases,
    debts: DebtQueue,
    slot_retries: SlotRetries,
    seeding: Seeding,
    /// The store calls that are overdue and may still get their reply.
    overdue: usize,
    is_closing: bool,
    /// What the calls have yet to be told.
    pub events: VecDeque<(Ticket, Event)>,
    /// The asks that found their queue full, since this was last taken.
    pub refused_asks: u64,
    /// What the owner has yet to raise as events.
    pub notices: Vec<Notice>,
}

#[derive(Default)]
struct Queue {
    asks: SmallVec<[Ask; 1]>,
    /// The lease to take with the next batch, since the last one has run out.
    lease: Option<Op>,
    /// Whether a debt that should not wait has come since the last batch.
    has_urgent_debt: bool,
    /// Whether it has just waited for its predecessors to be read.
    has_passed_gate: bool,
    /// Whether its late debts have waited for any lost count to be put back.
    may_write_back: bool,
}

impl Counters {
    pub(crate) fn new(local: Arc<Local>, seeder: Arc<Seeder>) -> Self {
        Self {
            local,
            queues: HashMap::new(),
            ready: VecDeque::new(),
            queued: 0,
            denials: Denials::default(),
            leases: Leases::default(),
            debts: DebtQueue::default(),
            slot_retries: SlotRetries::default(),
            seeding: Seeding::new(seeder),
            overdue: 0,
            is_closing: false,
            events: VecDeque::new(),
            refused_asks: 0,
            notices: Vec::new(),
        }
    }

    /// The denial that the store would give for this operation, if the cache knows of one.
    pub(crate) fn cached_denial(&self, key: &Key, op: &Op, now: Now) -> Option<Answer> {
        self.denials.answer(key, op, now.steady)
    }

    /// Asks the store for an operation. `None` if the answer comes later, as an [`Event`].
    pub(crate) fn ask(
        &mut self,
        key: &Key,
        ask: Ask,
        now: Now,
    ) -> Option<Result<Answer, StoreError>> {
        if let Some(answer) = answer_without_store(&self.denials, &mut self.leases, key, &ask, now)
        {
            return Some(Ok(answer));
        }
        let lease = self.drop_shortcuts(key, Some(&ask), now);
        let is_full = self.queued >= MAX_QUEUED;
        let queue = self.queue(key);
        if queue.asks.len() >= MAX_QUEUED_PER_KEY || (is_full && !queue.asks.is_empty()) {
            self.refused_asks += 1;
            return Some(Err(StoreError::NotApplied(
                "too many calls are waiting for it".into(),
            )));
        }
        queue.asks.push(ask);
        queue.lease = lease.or(queue.lease);
        self.queued += 1;
        None
    }

    /// Has the store apply a debt, ahead of whatever is asked of its key later. The `watcher` is
    /// told how the first attempt went. The debt does not depend on it.
    pub(crate) fn owe(&mut self, debt: Debt, watcher: Option<Ticket>, now: Now) {
        self.local.anticipate(&debt, now.unix);
        self.send_debt(debt, watcher, now);
    }

    /// Has the store take back what a proxy has left of a [`Lease`], with the key's next store call
    /// or soon. A stream that ends may return very many at once.
    pub(crate) fn give_back(&mut self, debt: Debt, now: Now) {
        match &debt.kind {
            DebtKind::Refund { counter, cost } => {
                let refund = RateOp::Refund { cost: *cost };
                self.local.rate(counter, refund, now.unix);
            }
            _ => self.local.anticipate(&debt, now.unix),
        }
        self.owe_at_pace(debt);
    }

    fn send_debt(&mut self, debt: Debt, watcher: Option<Ticket>, now: Now) {
        if debt.is_write_back() {
            // The store has just failed this key, so the debt waits its turn.
            self.denials.forget(debt.key());
        } else {
            self.drop_shortcuts(debt.key(), None, now);
            self.queue(debt.key()).has_urgent_debt = true;
        }
        self.debts.add(Owed::new(debt, watcher));
    }

    /// The asks that have not been sent.
    pub(crate) fn queued_asks(&mut self) -> impl Iterator<Item = &mut Ask> {
        self.queues.values_mut().flat_map(|queue| &mut queue.asks)
    }

    pub(crate) fn has_store_call(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next store call to make. If this gives none and leaves `events`, ask again once those
    /// are delivered, because what their calls then owe must go first.
    pub(crate) fn next_store_call(&mut self, now: Now) -> Option<StoreCall> {
        while self.events.is_empty() {
            if let Some(call) = self.seeding.next_call() {
                return Some(StoreCall::Seed(Box::new(call)));
            }
            let key = self.ready.pop_front().or_else(|| {
                let waiting = self.seeding.waiting_write_backs;
                let is_busy = |key: &Key| self.queues.contains_key(key);
                let key = self.debts.next_due(now.steady, waiting, is_busy)?;
                self.queues.insert(key.clone(), Queue::default());
                Some(key)
            })?;
            if let Some(call) = self.store_call_for(key, now) {
                return Some(call);
            }
        }
        None
    }

    /// Takes the result of a batch that was not overdue.
    pub(crate) fn complete(
        &mut self,
        mut batch: Batch,
        result: Result<Replies, StoreError>,
        now: Now,
    ) {
        let restoring = self.observe(&batch, &result, now);
        let first_ask = batch.first_ask();
        if !batch.debts.is_empty() {
            self.debts
                .record_call(result.is_ok(), batch.sent, now.steady);
            self.conclude_debts(&mut batch, &result, now);
        }
        if let (Some(restoring), Ok(replies)) = (restoring, &result) {
            return self.restore_first(batch, first_ask, replies, restoring, now);
        }
        self.answer_asks(&batch.asks, first_ask, &result);
        match &result {
            Ok(replies) => self.learn(&batch, first_ask, replies, now),
            // The debts left no place for the asks, and would do so again.
            Err(error) if first_ask >= MAX_DEBTS_AND_ASKS => self.fail_asks(&batch.key, error),
            Err(_) => {}
        }
        let debts_are_due = result.is_ok() && self.debts.has(&batch.key);
        self.release(batch.key, debts_are_due);
    }

    /// A batch has had no reply within the store timeout. Its calls go on without it, and its key
    /// is free for the next store call. Its result must still go to [`Self::complete_late`].
    pub(crate) fn mark_overdue(&mut self, batch: Overdue, now: Now) {
        self.overdue += 1;
        if batch.has_debts {
            self.debts.record_call(false, now.steady, now.steady);
        }
        for ticket in batch.asks {
            self.events
                .push_back((ticket, Event::Overdue(batch.error.clone())));
        }
        for ticket in batch.watchers {
            self.events.push_back((ticket, Event::DebtDelayed));
        }
        self.release(batch.key, false);
    }

    /// Takes the result of a batch that was overdue. Its replies are too old to cache or remember.
    pub(crate) fn complete_late(
        &mut self,
        mut batch: Batch,
        result: Result<Replies, StoreError>,
        now: Now,
    ) {
        self.overdue -= 1;
        self.observe_late(&batch, &result, now);
        let first_ask = batch.first_ask();
        for owed in &mut batch.debts {
            owed.watcher = None;
        }
        self.conclude_debts(&mut batch, &result, now);
        self.answer_asks(&batch.asks, first_ask, &result);
        if let Some(lease) = result
            .ok()
            .and_then(|replies| late_lease(&batch, &replies, now))
        {
            self.owe_at_pace(lease);
        }
    }

    /// Drops the denials and leases that have lapsed, and queues the retries that are due.
    pub(crate) fn tick(&mut self, now: Now) {
        self.tick_seeding(now);
        while let Some(retry) = self.slot_retries.take_due(now.steady) {
            self.owe_at_pace(retry);
        }
        self.denials.sweep(now.steady, self.is_closing);
        let mut unused = self.leases.sweep(now, self.is_closing);
        // The table's order is random, and a simulated run must repeat.
        unused.sort_by(|one, other| one.key().as_str().cmp(other.key().as_str()));
        for debt in unused {
            self.debts.try_soon(debt.key().clone());
            self.debts.add(Owed::new(debt, None));
        }
    }

    /// When `tick` or `next_store_call` next has work that no event will bring.
    pub(crate) fn next_wake(&self, now: Now) -> Option<SteadyTime> {
        [
            self.denials.next_sweep(),
            self.leases.next_sweep(),
            self.debts.next_retry(now.steady),
            self.slot_retries.next_due(),
            self.seeding.next_wake(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// From now on nothing is cached or leased, so that the worker is soon idle.
    pub(crate) fn close(&mut self) {
        self.is_closing = true;
    }

    /// Whether the store has everything that this worker owes it.
    pub(crate) fn is_idle(&self) -> bool {
        self.queues.is_empty()
            && self.overdue == 0
            && self.seeding.is_idle()
            && self.debts.keys() == 0
            && self.leases.next_sweep().is_none()
            && self.slot_retries.next_due().is_none()
    }

    pub(crate) fn keys_in_debt(&self) -> usize {
        self.debts.keys()
    }

    #[cfg(test)]
    pub(crate) fn owes(&self, key: &Key) -> bool {
        self.debts.has(key)
    }

    /// For the simulation: the debts that have arisen, and those that have expired unpaid.
    #[cfg(test)]
    pub(crate) fn take_debt_log(&mut self) -> DebtLog {
        std::mem::take(&mut self.debts.log)
    }

    /// What has become of debts since this was last called.
    pub(crate) fn take_debt_stats(&mut self) -> DebtStats {
        let mut stats = std::mem::take(&mut self.debts.stats);
        stats.dropped = stats.dropped + std::mem::take(&mut self.seeding.dropped);
        stats
    }

    /// A key's queue. A new one is ready for a store call.
    fn queue(&mut self, key: &Key) -> &mut Queue {
        self.queues.entry_ref(key).or_insert_with(|| {
            self.ready.push_back(key.clone());
            Queue::default()
        })
    }

    /// The key's store call has ended. Makes it ready for the next, if there is anything to send.
    fn release(&mut self, key: Key, debts_are_due: bool) {
        let EntryRef::Occupied(entry) = self.queues.entry_ref(&key) else {
            return;
        };
        let queue = entry.get();
        if debts_are_due || queue.has_urgent_debt || !queue.asks.is_empty() {
            self.ready.push_back(key);
        } else {
            entry.remove();
        }
    }

    /// Forgets a key's denial and returns its lease, because `next` is going to the store. Gives
    /// the lease to take along with `next`.
    fn drop_shortcuts(&mut self, key: &Key, next: Option<&Ask>, now: Now) -> Option<Op> {
        self.denials.forget(key);
        let ended = self.leases.end(key, next, now)?;
        if let Some(unused) = ended.unused {
            self.debts.add(Owed::new(unused, None));
        }
        ended.renewal.filter(|_| !self.is_closing)
    }

    fn store_call_for(&mut self, key: Key, now: Now) -> Option<StoreCall> {
        let mut queue = self.queues.get_mut(&key)?;
        let is_late = |ask: &Ask| ask.deadline <= now.steady;
        if queue.asks.iter().any(is_late) {
            for ask in queue.asks.iter().filter(|ask| is_late(ask)) {
                self.events
                    .push_back((ask.ticket, Event::Answered(Err(too_late()))));
                self.queued -= 1;
            }
            queue.asks.retain(|ask| !is_late(ask));
            self.ready.push_front(key);
            return None;
        }
        let has_predecessors = !key.predecessors().is_empty();
        if has_predecessors || self.debts.keys() > 0 {
            if self.waits_before_write_back(&key, now)
                || (has_predecessors && self.waits_for_predecessors(&key, now))
            {
                return None;
            }
            queue = self.queues.get_mut(&key)?;
        }

        queue.may_write_back = false;
        queue.has_urgent_debt = false;
        let debts = self.debts.take(&key, MAX_DEBTS_AND_ASKS, now.unix);
        let ask_count = queue.asks.len().min(MAX_DEBTS_AND_ASKS - debts.len());
        let asks: SmallVec<[Ask; 1]> = queue.asks.drain(..ask_count).collect();
        self.queued -= ask_count;

        let mut ops: SmallVec<[Op; 1]> = debts.iter().map(|owed| owed.debt.op(now.unix)).collect();
        ops.extend(asks.iter().map(|ask| ask.op));
        if let Some(lease) = queue.lease.take()
            && asks.last().is_some_and(|ask| ask.could_use(&lease))
        {
            ops.push(lease);
        }
        if ops.is_empty() {
            self.queues.remove(&key);
            return None;
        }
        Some(StoreCall::Apply(Batch {
            key,
            ops,
            asks,
            debts,
            sent: now.steady,
        }))
    }

    /// Goes on with each debt of a batch that has ended: to what follows it, or back to the queue.
    fn conclude_debts(
        &mut self,
        batch: &mut Batch,
        result: &Result<Replies, StoreError>,
        now: Now,
    ) {
        let replies = match result {
            Ok(replies) => replies,
            Err(error) => {
                let mut debts = std::mem::take(&mut batch.debts);
                for watcher in debts.iter_mut().filter_map(|owed| owed.watcher.take()) {
                    self.events.push_back((watcher, Event::DebtDelayed));
                }
                return self.debts.failed(&batch.key, debts, error, now.steady);
            }
        };
        for (owed, &reply) in batch.debts.iter().zip(replies) {
            self.debts.paid(&owed.debt);
            self.take_notice_of(owed, reply, now);
            self.seeding.observe_hold(&owed.debt, reply, now.unix);
            self.slot_retries.learn(&owed.debt, reply, now);
            let follow_ups = owed.debt.follow_ups(reply, now.unix);
            self.local
                .anticipate_follow_ups(&owed.debt, reply, &follow_ups, now.unix);
            if let Some(watcher) = owed.watcher {
                let event = Event::DebtPaid {
                    reply,
                    follow_ups: follow_ups.len(),
                };
                self.events.push_back((watcher, event));
            }
            for debt in follow_ups {
                if owed.watcher.is_some() {
                    self.send_debt(debt, owed.watcher, now);
                } else {
                    self.owe_at_pace(debt);
                }
            }
        }
    }

    /// Queues a debt that may be one of many after an outage, and that no reply waits for.
    fn owe_at_pace(&mut self, debt: Debt) {
        self.denials.forget(debt.key());
        self.debts.try_soon(debt.key().clone());
        self.debts.add(Owed::new(debt, None));
    }

    fn answer_asks(&mut self, asks: &[Ask], first: usize, result: &Result<Replies, StoreError>) {
        for (ask, index) in asks.iter().zip(first..) {
            let answer = match result {
                Ok(replies) => Ok(Answer {
                    reply: replies[index],
                    source: Source::Store,
                }),
                Err(error) => Err(error.clone()),
            };
            self.events.push_back((ask.ticket, Event::Answered(answer)));
        }
    }

    /// Fails the asks in a key's queue, which the store has not seen, with the cause of `error`.
    fn fail_asks(&mut self, key: &Key, error: &StoreError) {
        let Some(queue) = self.queues.get_mut(key) else {
            return;
        };
        let error = StoreError::NotApplied(error.to_string().into());
        self.queued -= queue.asks.len();
        for ask in queue.asks.drain(..) {
            self.events
                .push_back((ask.ticket, Event::Answered(Err(error.clone()))));
        }
    }

    /// Keeps what a batch's replies say of its key: for `local`, the denial cache and prefetch.
    fn learn(&mut self, batch: &Batch, first_ask: usize, replies: &[Reply], now: Now) {
        let key = &batch.key;
        // While debts are waiting, the store's state is about to change.
        let has_debts = self.debts.has(key);
        if batch.is_remembered()
            && !has_debts
            && let (Some(op), Some(reply)) = (batch.ops.last(), replies.last())
        {
            self.local.remember(key, op, reply, now.unix);
        }

        let Some(ask) = batch.asks.last() else { return };
        let last = first_ask + batch.asks.len() - 1;
        let is_cached = self
            .denials
            .learn(key, ask, replies[last], batch.sent, now.steady);
        if ask.shortcuts.prefetch {
            self.leases.learn(
                batch,
                replies[last],
                replies.get(last + 1).copied(),
                now.steady,
            );
        }
        if is_cached || ask.shortcuts.prefetch {
            if has_debts || self.is_closing {
                self.drop_shortcuts(key, None, now);
            }
            self.answer_queue_without_store(key, now);
        }
    }

    /// A new denial or lease answers the asks at the head of the queue. If any are left, it goes.
    fn answer_queue_without_store(&mut self, key: &Key, now: Now) {
        let Some(queue) = self.queues.get_mut(key) else {
            return;
        };
        let mut answered = 0;
        for ask in &queue.asks {
            let result = if ask.deadline <= now.steady {
                Err(too_late())
            } else {
                match answer_without_store(&self.denials, &mut self.leases, key, ask, now) {
                    Some(answer) => Ok(answer),
                    None => break,
                }
            };
            self.events.push_back((ask.ticket, Event::Answered(result)));
            answered += 1;
        }
        queue.asks.drain(..answered);
        self.queued -= answered;
        if let Some(next) = queue.asks.first().copied() {
            self.queue(key).lease = self.drop_shortcuts(key, Some(&next), now);
        }
    }
}

fn answer_without_store(
    denials: &Denials,
    leases: &mut Leases,
    key: &Key,
    ask: &Ask,
    now: Now,
) -> Option<Answer> {
    if ask.shortcuts.caching == Caching::ReadAndWrite
        && let Some(denial) = denials.answer(key, &ask.op, now.steady)
    {
        return Some(denial);
    }
    leases.answer(key, ask, now.steady)
}

fn too_late() -> StoreError {
    StoreError::NotApplied("it did not answer before the caller's deadline".into())
}
