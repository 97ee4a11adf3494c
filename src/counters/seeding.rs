//! Starts the jobs of `seed` for one worker, and holds a key's queue back while one runs for it.
//!
//! A queue waits at a *gate*, for half the time that its first call has left. After that its calls
//! go on without the job's count, which still arrives later. A call that a predecessor's count is
//! known to deny goes to its failure policy instead.
//!
//! After a failure the store may be back with less than it had. So what is owed to a long counter
//! waits until that is known, and its count is put back.
//!
//! The call that finds a counter lost has been judged against an empty one. If the remembered
//! count would have denied it, it is rolled back and asked again behind the gate. So a spent quota
//! stays spent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::debt_queue::Owed;
use super::leases::late_lease;
use super::{Ask, Batch, CounterRef, Counters, Debt, DebtKind, Event, Hold};
use crate::model::{
    Allowance, Answer, Cost, EstimateReply, Key, LockoutOp, Now, Op, RateOp, Replies, Reply,
    Source, SteadyTime, StoreError, UnixTime,
};
use crate::seed::{Exchange, Job, Lowering, NO_ALLOWANCE, NextOp, OpenHold, Seeder};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// How soon after a long counter's reply the canaries are written.
const BEAT_DELAY: Duration = Duration::from_millis(200);
/// How long a gate stays shut if no call waits at it.
const IDLE_GATE_TIME: Duration = Duration::from_millis(100);
/// The same before a write-back, which may wait for other replicas to put a count back.
const WRITE_BACK_GATE_TIME: Duration = Duration::from_secs(2);
/// How long notes that are not urgent are gathered, so that each key gets one.
const NOTE_DELAY: Duration = Duration::from_millis(200);
/// The most jobs without a gate that run at once, and that wait. More are dropped.
const MAX_RUNNING: usize = 1024;
const MAX_WAITING: usize = 65_536;

/// A job, as it is handed to the worker's owner.
pub(crate) struct SeedCall {
    pub job: Job,
    gate: Option<GateId>,
}

impl SeedCall {
    pub(crate) fn holds_up_calls(&self) -> bool {
        self.gate.is_some()
    }
}

/// When a gate opens by itself, and a serial number.
type GateId = (SteadyTime, u64);

/// What a key's queue waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Predecessors,
    LostCount,
    WriteBack,
}

pub(super) struct Seeding {
    pub seeder: Arc<Seeder>,
    /// False for a store in this process, which cannot lose data apart from it.
    pub is_shared: bool,
    pub may_evict: bool,
    waiting: VecDeque<SeedCall>,
    running: usize,
    /// The jobs that found too many waiting, since this was last taken.
    pub dropped: Cost,
    /// The keys whose queues are held back.
    gates: BTreeMap<GateId, (Key, Gate)>,
    /// How many of those are of the kind `WriteBack`.
    pub waiting_write_backs: usize,
    /// When a store call for a long counter last failed.
    failed_at: Option<UnixTime>,
    next_serial: u64,
    notes: IndexMap<Key, Lowering>,
    notes_due: Option<SteadyTime>,
    /// `None` until this worker has met a long counter.
    next_watch: Option<SteadyTime>,
    /// `None` if no long counter has replied since the last beat.
    next_beat: Option<SteadyTime>,
}

impl Seeding {
    pub(super) fn new(seeder: Arc<Seeder>) -> Self {
        Self {
            seeder,
            is_shared: true,
            may_evict: false,
            waiting: VecDeque::new(),
            running: 0,
            dropped: Cost::ZERO,
            gates: BTreeMap::new(),
            waiting_write_backs: 0,
            failed_at: None,
            next_serial: 0,
            notes: IndexMap::new(),
            notes_due: None,
            next_watch: None,
            next_beat: None,
        }
    }

    pub(super) fn next_call(&mut self) -> Option<SeedCall> {
        let may_start = self.running < MAX_RUNNING;
        let call = (self.waiting).pop_front_if(|call| may_start || call.gate.is_some())?;
        self.running += 1;
        Some(call)
    }

    pub(super) fn next_wake(&self) -> Option<SteadyTime> {
        let gate = self.gates.first_key_value().map(|(&(until, _), _)| until);
        [gate, self.notes_due, self.next_watch, self.next_beat]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty() && self.notes.is_empty()
    }

    /// Shows `seed` a paid debt that opens or ends a hold on a long counter.
    pub(super) fn observe_hold(&self, debt: &Debt, reply: Reply, now: UnixTime) {
        let is_long = |hold: &Hold| self.is_shared && hold.counter.key.is_long();
        match (&debt.kind, reply) {
            (DebtKind::SaveEstimate { hold, estimate }, Reply::Estimate(EstimateReply::Saved))
                if is_long(hold) && !estimate.cost.is_zero() =>
            {
                let open = OpenHold {
                    counter: hold.counter.key.without_predecessors(),
                    allowance: hold.counter.allowance,
                    estimate: *estimate,
                    saved_at: now,
                    expiry: now.plus(hold.max_hold),
                };
                self.seeder.remember_hold(&hold.estimate_key, open);
            }
            (DebtKind::Settle { hold, .. }, Reply::Estimate(EstimateReply::Claimed(_)))
                if is_long(hold) =>
            {
                self.seeder.forget_hold(&hold.estimate_key);
            }
            _ => {}
        }
    }

    fn start(&mut self, job: Job) {
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back(SeedCall { job, gate: None });
        } else {
            self.dropped = self.dropped + Cost::ONE;
        }
    }

    /// A job that other work waits for.
    fn start_first(&mut self, job: Job) {
        self.waiting.push_front(SeedCall { job, gate: None });
    }

    fn start_gated(&mut self, key: Key, job: Job, first: Option<&Ask>, now: SteadyTime) {
        let (kind, idle_time) = match job {
            Job::Follow(..) => (Gate::Predecessors, IDLE_GATE_TIME),
            Job::PrepareWriteBack(..) => (Gate::WriteBack, WRITE_BACK_GATE_TIME),
            _ => (Gate::LostCount, IDLE_GATE_TIME),
        };
        let wait = first.map_or(idle_time, |ask| ask.deadline.since(now) / 2);
        self.next_serial += 1;
        let gate = (now + wait, self.next_serial);
        self.gates.insert(gate, (key, kind));
        self.waiting_write_backs += usize::from(kind == Gate::WriteBack);
        self.waiting.push_front(SeedCall {
            job,
            gate: Some(gate),
        });
    }
}

impl Counters {
    /// For a store in this process.
    pub(crate) fn never_restore(&mut self) {
        self.seeding.is_shared = false;
    }

    pub(crate) fn set_may_evict(&mut self, may_evict: bool) {
        self.seeding.may_evict = may_evict;
    }

    /// Takes the result of a job.
    pub(crate) fn complete_seed(
        &mut self,
        call: SeedCall,
        result: Result<(), StoreError>,
        now: Now,
    ) {
        self.seeding.running -= 1;
        if let (Job::Follow(key, _), Err(_)) = (&call.job, &result) {
            self.seeding.seeder.postpone_follow(key, now.unix);
        }
        if let Some(gate) = call.gate {
            self.open_gate(gate, result.err(), now);
        }
        while let Some(job) = self.seeding.seeder.take_job() {
            match job {
                Job::Sweep(_) => self.seeding.start_first(job),
                _ => self.seeding.start(job),
            }
        }
    }

    pub(super) fn tick_seeding(&mut self, now: Now) {
        while let Some((&gate, _)) = self.seeding.gates.first_key_value()
            && gate.0 <= now.steady
        {
            self.open_gate(gate, Some(super::too_late()), now);
        }
        let seeding = &mut self.seeding;
        let is_due = |time: &mut SteadyTime| self.is_closing || *time <= now.steady;
        if seeding.notes_due.take_if(is_due).is_some() {
            for (key, lowering) in std::mem::take(&mut seeding.notes) {
                seeding.start(Job::Note(key, lowering));
            }
        }
        if seeding.next_watch.take_if(is_due).is_some() && !self.is_closing {
            seeding.next_watch = Some(now.steady + WATCH_PERIOD);
            seeding.start_first(Job::Watch);
        }
        if seeding.next_beat.take_if(is_due).is_some() && !self.is_closing {
            seeding.start_first(Job::Beat);
        }
    }

    /// Holds a key's queue back if its predecessors are due to be read, and says whether it did.
    pub(super) fn waits_for_predecessors(&mut self, key: &Key, now: Now) -> bool {
        let Some(queue) = self.queues.get_mut(key) else {
            return false;
        };
        if std::mem::take(&mut queue.has_passed_gate) {
            return false;
        }
        let rate = queue.asks.first().and_then(|ask| ask.op.as_rate());
        let allowance =
            (rate.map(|(allowance, _)| allowance)).or_else(|| self.debts.allowance(key));
        let next = NextOp {
            allowance: allowance.unwrap_or(NO_ALLOWANCE),
            is_reset: queue.asks.iter().any(|ask| ask.op.is_reset()) || self.debts.has_reset(key),
        };
        let has_work = allowance.is_some() || key.meter().is_none();
        let job = self.seeding.seeder.follow_job(key, next, now.unix);
        let Some(job) = job.filter(|_| has_work) else {
            return false;
        };
        (self.seeding).start_gated(key.clone(), job, queue.asks.first(), now.steady);
        true
    }

    /// Holds a key's queue back if it has debts from before a failure, and says whether it did.
    pub(super) fn waits_before_write_back(&mut self, key: &Key, now: Now) -> bool {
        let Some(failed_at) = self.seeding.failed_at.filter(|_| key.is_long()) else {
            return false;
        };
        let Some(queue) = self.queues.get_mut(key) else {
            return false;
        };
        if queue.may_write_back || !self.debts.has_late(key, failed_at) {
            return false;
        }
        let job = Job::PrepareWriteBack(key.clone(), failed_at);
        (self.seeding).start_gated(key.clone(), job, queue.asks.first(), now.steady);
        true
    }

    fn open_gate(&mut self, gate: GateId, failure: Option<StoreError>, now: Now) {
        let Some((key, kind)) = self.seeding.gates.remove(&gate) else {
            return;
        };
        self.seeding.waiting_write_backs -= usize::from(kind == Gate::WriteBack);
        let Some(queue) = self.queues.get_mut(&key) else {
            return;
        };
        queue.has_passed_gate = kind == Gate::Predecessors;
        queue.may_write_back |= kind == Gate::WriteBack;
        if let Some(failure) = failure.filter(|_| kind == Gate::Predecessors) {
            let failure = StoreError::NotApplied(failure.to_string().into());
            let is_denied = |(allowance, op): (Allowance, RateOp)| {
                let count = (self.seeding.seeder).uncarried_count(&key, allowance, now.unix);
                let is_too_much = |need: Cost| count + need.get() > allowance.capacity;
                count > 0 && op.need().is_some_and(is_too_much)
            };
            // The predecessor's count would come after a reset, and undo it.
            let must_fail =
                |ask: &Ask| ask.op.is_reset() || ask.op.as_rate().is_some_and(is_denied);
            queue.asks.retain(|ask| {
                let fails = must_fail(ask);
                if fails {
                    let event = Event::Answered(Err(failure.clone()));
                    self.events.push_back((ask.ticket, event));
                    self.queued -= 1;
                }
                !fails
            });
        }
        self.ready.push_back(key);
    }

    /// Shows `seed` the result of a batch. Returns a job that the key's queue must wait for, and
    /// how much the counter seems to lack.
    pub(super) fn observe(
        &mut self,
        batch: &Batch,
        result: &Result<Replies, StoreError>,
        now: Now,
    ) -> Option<(Job, u64)> {
        let seeding = &mut self.seeding;
        if !seeding.is_shared || !batch.key.is_long() {
            return None;
        }
        if seeding.next_watch.is_none() && !self.is_closing {
            seeding.next_watch = Some(now.steady);
        }
        if result.is_err() {
            seeding.failed_at = Some(now.unix);
        } else if seeding.next_beat.is_none() {
            seeding.next_beat = Some(now.steady + BEAT_DELAY);
        }
        let exchange = Exchange {
            key: &batch.key,
            ops: &batch.ops,
            result,
            sent: now.unix.minus(now.steady.millis_since(batch.sent) + 1),
            heard: now.unix,
            is_correction: false,
        };
        if let Some(job) = seeding.seeder.observe_periods(&exchange) {
            seeding.start(job);
        }
        match seeding.seeder.observe(&exchange, seeding.may_evict)? {
            Job::Restore(shortfall) if !shortfall.is_small() => {
                let missing = shortfall.missing;
                return Some((Job::Restore(shortfall), missing));
            }
            Job::Note(key, lowering) if !lowering.is_urgent() => {
                let noted = seeding.notes.entry(key).or_insert(lowering);
                *noted = noted.and_then(lowering);
                seeding.notes_due.get_or_insert(now.steady + NOTE_DELAY);
            }
            job => seeding.start(job),
        }
        None
    }

    /// The same for a batch that was overdue, whose key's queue has moved on.
    pub(super) fn observe_late(
        &mut self,
        batch: &Batch,
        result: &Result<Replies, StoreError>,
        now: Now,
    ) {
        if let Some((job, _)) = self.observe(batch, result, now) {
            self.seeding.start(job);
        }
    }

    /// Answers the asks of a batch that found its counter lost, or puts them back in the queue.
    /// The queue then waits for the job that restores it.
    pub(super) fn restore_first(
        &mut self,
        batch: Batch,
        first_ask: usize,
        replies: &Replies,
        (job, missing): (Job, u64),
        now: Now,
    ) {
        let mut again = SmallVec::<[Ask; 1]>::new();
        for (ask, &reply) in batch.asks.iter().zip(&replies[first_ask..]) {
            if !would_be_denied(&ask.op, reply, missing) {
                let source = Source::Store;
                let event = Event::Answered(Ok(Answer { reply, source }));
                self.events.push_back((ask.ticket, event));
                continue;
            }
            if let Some(rollback) = rollback_of(&batch.key, &ask.op, reply, now) {
                self.debts.add(Owed::new(rollback, None));
            }
            again.push(*ask);
        }
        if let Some(unused) = late_lease(&batch, replies, now) {
            self.debts.add(Owed::new(unused, None));
        }
        self.queued += again.len();
        let queue = self.queues.entry(batch.key.clone()).or_default();
        queue.asks.insert_many(0, again);
        (self.seeding).start_gated(batch.key, job, queue.asks.first(), now.steady);
    }

    #[cfg(test)]
    pub(crate) fn is_restoring(&self, key: &Key) -> bool {
        self.seeding.gates.values().any(|(gated, _)| gated == key)
    }

    #[cfg(test)]
    pub(crate) fn stop_watching(&mut self) {
        self.seeding.next_watch = None;
    }

    /// For the simulation: whether a call's ask is in a key's queue.
    #[cfg(test)]
    pub(crate) fn is_queued(&self, key: &Key, ticket: super::Ticket) -> bool {
        let asks = self.queues.get(key).map_or(&[][..], |queue| &queue.asks);
        asks.iter().any(|ask| ask.ticket == ticket)
    }
}

/// Whether a counter that had `missing` more would have denied what this one admitted.
fn would_be_denied(op: &Op, reply: Reply, missing: u64) -> bool {
    match (*op, reply) {
        (Op::Rate(allowance, op), Reply::Rate(reply)) => match op {
            RateOp::Take { .. } => {
                reply.verdict.admitted && reply.verdict.used + missing > allowance.capacity
            }
            // It costs nothing to read again, and the answer is then the true count.
            RateOp::Meet { .. } | RateOp::Peek { .. } => true,
            _ => false,
        },
        (Op::Lockout(op), _) => op == LockoutOp::Peek,
        _ => false,
    }
}

fn rollback_of(key: &Key, op: &Op, reply: Reply, now: Now) -> Option<Debt> {
    let (allowance, RateOp::Take { cost, .. }) = op.as_rate()? else {
        return None;
    };
    let kind = DebtKind::Rollback {
        counter: CounterRef {
            key: key.clone(),
            meter: key.meter()?,
            allowance,
            // The policy `local` never saw this cost.
            remember: false,
            watch: None,
        },
        cost,
        receipt: reply.as_rate()?.receipt?,
    };
    Some(Debt { at: now.unix, kind })
}
