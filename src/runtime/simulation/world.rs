//! Workers, their callers, a store and the network between them, moved by one queue of events.
//!
//! It stands in for the driver and for Envoy, and writes down what happens. It checks nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::contract::expected;
use super::history::{CallRecord, CallReply, Claim, Entry, History, LocalEvent, Origin, unix};
use super::scenario::{CARRIED, Edit, Flow, LENGTH, MS, Micros, Scenario, pick};
use crate::algorithm::State;
use crate::counters::{Batch, CallId, Overdue, PredecessorRead, StoreCall};
use crate::decide::{Call, Habit, OpenCalls, Started};
use crate::model::{
    Cost, Intent, Key, Now, Op, RateOp, Replies, Reply, Request, Source, SteadyTime, StoreError,
};
use crate::overrides::{Override, SubjectId};
use crate::rules::{self, Options};
use crate::runtime::{Engine, habits};
use crate::store::{Clock, MemoryStore};

/// How long calls are still sent to a frozen store.
const BREAKER_DELAY: Micros = 250 * MS;

pub(super) struct World {
    history: History,
    rng: Rng,
    now: Micros,
    clock: Clock,
    events: BTreeMap<(Micros, u64), Event>,
    scheduled: u64,
    replicas: Vec<Replica>,
    workers: Vec<Worker>,
}

struct Replica {
    engine: Arc<Engine>,
    /// The habits that the manual says it has learnt, by the rule's path.
    taught: Vec<(String, Habit)>,
}

struct Worker {
    /// A caller is its call's number in the history.
    calls: OpenCalls<usize>,
    numbers: HashMap<CallId, usize>,
    /// For each key, the journal's last entry of the last store call, once its reply has come.
    last_heard: HashMap<Key, usize>,
    /// The same for the last store call that took a lease.
    last_lease: HashMap<Key, usize>,
    wake: Option<Micros>,
    last_idle: Micros,
    state: WorkerState,
}

#[derive(Clone, Copy, PartialEq)]
enum WorkerState {
    Serving,
    Closing,
    Dead,
}

enum Event {
    Arrive(Request, Flow),
    HangUp(usize, CallId),
    /// A store call reaches the store.
    Apply(Flight),
    Overdue(usize, Overdue),
    Reply(Flight, Result<Replies, StoreError>),
    ReadReply(usize, Box<PredecessorRead>, Result<Cost, StoreError>),
    Wake(usize),
    Reload(usize),
    Edit(usize, Arc<Edit>),
    Shutdown,
    Crash,
}

/// A batch on its way, and what will become of it.
struct Flight {
    worker: usize,
    batch: Batch,
    origins: Vec<Origin>,
    sent: Micros,
    replied: Micros,
    is_lost: bool,
    /// Its entries in the journal.
    first_entry: Option<usize>,
}

fn steady(time: Micros) -> SteadyTime {
    SteadyTime::START + Duration::from_micros(time)
}

impl World {
    pub(super) fn new(scenario: Scenario) -> Self {
        let clock = Clock::manual(unix(0).0);
        let mut replicas = Vec::new();
        let mut workers = Vec::new();
        for _ in 0..scenario.replicas {
            let memory = Arc::new(MemoryStore::new(100_000, clock.clone()));
            let engine = Engine::new(scenario.behaviour.clone(), memory);
            workers.extend((0..scenario.workers).map(|_| Worker {
                calls: OpenCalls::new(engine.local.clone()),
                numbers: HashMap::new(),
                last_heard: HashMap::new(),
                last_lease: HashMap::new(),
                wake: None,
                last_idle: 0,
                state: WorkerState::Serving,
            }));
            replicas.push(Replica {
                engine,
                taught: Vec::new(),
            });
        }
        let mut world = Self {
            rng: Rng::with_seed(!scenario.seed),
            history: History {
                scenario,
                calls: Vec::new(),
                claims: Vec::new(),
                journal: Vec::new(),
                expired: Vec::new(),
                local: Vec::new(),
                crashed: HashMap::new(),
                store: HashMap::new(),
                ended: 0,
            },
            now: 0,
            clock,
            events: BTreeMap::new(),
            scheduled: 0,
            replicas,
            workers,
        };
        world.schedule_scenario();
        world
    }

    fn schedule_scenario(&mut self) {
        let scenario = self.history.scenario.clone();
        let traffic = scenario.traffic(&mut self.rng);
        for (at, edit) in scenario.edits(&mut self.rng, &traffic) {
            let edit = Arc::new(edit);
            for replica in 0..scenario.replicas {
                let lag = self.rng.u64(..100 * MS);
                self.schedule(at + lag, Event::Edit(replica, edit.clone()));
            }
        }
        for (at, request, flow) in traffic {
            self.schedule(at, Event::Arrive(request, flow));
        }
        for replica in 0..scenario.replicas {
            self.load(replica, 0);
            if scenario.reloads {
                let at = self.rng.u64(..LENGTH);
                self.schedule(at, Event::Reload(replica));
            }
        }
        for (at, event) in [
            (scenario.shutdown, Event::Shutdown),
            (scenario.crash, Event::Crash),
        ] {
            if let Some(at) = at {
                self.schedule(at, event);
            }
        }
    }

    pub(super) fn run(mut self) -> History {
        let seed = self.history.scenario.seed;
        let per_replica = self.history.scenario.workers;
        while let Some(((at, _), event)) = self.events.pop_first() {
            assert!(at < 20 * LENGTH, "seed {seed} never comes to rest");
            self.now = at;
            self.clock.set(unix(at).0);
            match event {
                Event::Arrive(request, flow) => self.arrive(request, flow),
                Event::HangUp(call, id) => self.hang_up(call, id),
                Event::Apply(flight) => self.apply(flight),
                Event::Overdue(worker, overdue) => self.at_worker(worker, |calls, now| {
                    calls.counters.mark_overdue(overdue, now);
                }),
                Event::Reply(flight, result) => self.reply(flight, result),
                Event::ReadReply(worker, read, count) => self.at_worker(worker, |calls, now| {
                    calls.counters.complete_read(*read, count, now);
                }),
                Event::Wake(worker) if self.workers[worker].wake == Some(at) => {
                    self.workers[worker].wake = None;
                    self.at_worker(worker, |_, _| {});
                }
                Event::Wake(_) => {}
                Event::Reload(replica) => self.load(replica, 1),
                Event::Edit(replica, edit) => self.edit(replica, &edit),
                Event::Shutdown => {
                    for worker in 0..per_replica {
                        if self.workers[worker].state == WorkerState::Serving {
                            self.workers[worker].state = WorkerState::Closing;
                        }
                        self.at_worker(worker, |calls, _| calls.counters.close());
                    }
                }
                Event::Crash => {
                    for worker in self.workers.len() - per_replica..self.workers.len() {
                        self.workers[worker].state = WorkerState::Dead;
                        self.history
                            .crashed
                            .insert(worker, self.workers[worker].last_idle);
                    }
                }
            }
        }
        for worker in self
            .workers
            .iter()
            .filter(|worker| worker.state != WorkerState::Dead)
        {
            assert!(
                worker.is_idle(),
                "seed {seed} leaves a worker asleep with work"
            );
        }
        self.history
    }

    fn schedule(&mut self, at: Micros, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn load(&self, replica: usize, version: usize) {
        let text = &self.history.scenario.rules[version];
        let loaded = rules::load_text("rules", text, &Options::default());
        self.replicas[replica]
            .engine
            .set_rules(loaded.unwrap_or_else(|bad| panic!("{bad}")).rules);
    }

    fn edit(&self, replica: usize, Edit { subject, effect }: &Edit) {
        let id = SubjectId::of(b"test", std::slice::from_ref(subject));
        let set = effect.clone().map(|effect| Override {
            id,
            wide: None,
            effect,
            expires_at: None,
        });
        self.replicas[replica]
            .engine
            .overrides()
            .replace(id.page(), set);
    }

    /// A call comes to a worker that is picked at random.
    fn arrive(&mut self, request: Request, flow: Flow) {
        let serving =
            (0..self.workers.len()).filter(|&it| self.workers[it].state == WorkerState::Serving);
        let Some(worker) = self.rng.choice(serving.collect::<Vec<_>>()) else {
            return;
        };
        let replica = worker / self.history.scenario.workers;
        let Replica { engine, taught } = &mut self.replicas[replica];
        let rules = engine.rules().unwrap();
        let now = unix(self.now);
        let call = engine.plan(
            &rules,
            &request.domain,
            &|_| true,
            true,
            |planner| match flow {
                Flow::Report => planner.plan_report(&request, 100, now),
                _ => planner.plan(&request, now),
            },
        );
        habits::learn_from_request(engine, &rules, &request, &call);

        let number = self.history.calls.len();
        let first_claim = self.history.claims.len();
        for (descriptor, check, expected) in
            expected(engine.behaviour(), &rules, &request, &call, taught)
        {
            if request.descriptors[descriptor].intent == Intent::Reset {
                self.history
                    .local
                    .push(LocalEvent::Counted(self.history.claims.len()));
            }
            self.history.claims.push(Claim {
                call: number,
                descriptor,
                check,
                expected,
                sent: None,
                entry: None,
                lockout_entries: Vec::new(),
                denied_in_time: false,
                told: None,
                rests_on: None,
                verdict: None,
                lockout_wait: None,
            });
        }
        let longest = 2 * engine.behaviour().store_timeout.as_micros() as Micros;
        let deadline = self.now + if self.rng.bool() { 15 * MS } else { longest };
        self.history.calls.push(CallRecord {
            request,
            flow,
            worker,
            arrived: self.now,
            deadline,
            claims: first_claim..self.history.claims.len(),
            cancelled: None,
            reply: None,
        });

        let now = Now {
            steady: steady(self.now),
            unix: now,
        };
        let calls = &mut self.workers[worker].calls;
        match calls.start(Box::new(call), steady(deadline), now, || number) {
            Started::Decided(call) => calls.decided.push((number, call)),
            Started::Open(id) => {
                self.workers[worker].numbers.insert(id, number);
                if flow == Flow::Hold && self.rng.f64() < self.history.scenario.hang_ups {
                    let at = self.now + self.rng.u64(..20 * MS);
                    self.schedule(at, Event::HangUp(number, id));
                }
            }
        }
        self.at_worker(worker, |_, _| {});
    }

    /// Envoy resets a hold whose client has left, and sends its settle at once.
    fn hang_up(&mut self, number: usize, id: CallId) {
        let call = &mut self.history.calls[number];
        if call.reply.is_none() {
            call.cancelled = Some(self.now);
            let worker = call.worker;
            self.at_worker(worker, |calls, now| calls.cancel(id, None, now));
            self.settle(number, false);
        }
    }

    /// Has a worker that is alive handle an event, and then do all that it can, as the driver does.
    fn at_worker(&mut self, worker: usize, event: impl FnOnce(&mut OpenCalls<usize>, Now)) {
        if self.workers[worker].state == WorkerState::Dead {
            return;
        }
        let now = Now {
            steady: steady(self.now),
            unix: unix(self.now),
        };
        event(&mut self.workers[worker].calls, now);
        loop {
            self.workers[worker].calls.tick(now);
            self.observe(worker);
            while let Some(call) = self.workers[worker].calls.next_store_call(now) {
                self.observe(worker);
                self.send(worker, call);
            }
            self.observe(worker);
            let decided = std::mem::take(&mut self.workers[worker].calls.decided);
            if decided.is_empty() {
                break;
            }
            for (number, call) in decided {
                self.answer(number, call, now);
            }
        }

        let simulated = &mut self.workers[worker];
        if simulated.is_idle() {
            simulated.last_idle = self.now + 1;
        }
        let Some(wake) = simulated.calls.next_wake(now) else {
            return;
        };
        let wake = (wake.since(SteadyTime::START).as_micros() as Micros).max(self.now + 1);
        if simulated.wake.is_none_or(|armed| wake < armed) {
            simulated.wake = Some(wake);
            self.schedule(wake, Event::Wake(worker));
        }
    }

    /// Writes down the debts that have arisen, and the answers that have been given.
    fn observe(&mut self, worker: usize) {
        let replica = worker / self.history.scenario.workers;
        let Worker {
            calls,
            numbers,
            last_heard,
            last_lease,
            ..
        } = &mut self.workers[worker];
        let log = calls.counters.take_debt_log();
        let owed = log
            .added
            .into_iter()
            .map(|debt| LocalEvent::Owed { replica, debt });
        self.history.local.extend(owed);
        self.history
            .expired
            .extend(log.expired.into_iter().map(|debt| (self.now, debt)));

        let open = calls.iter().map(|(id, call)| (numbers[&id], call));
        let mut counted = Vec::new();
        for (number, call) in open.chain(
            calls
                .decided
                .iter()
                .map(|(number, call)| (*number, &**call)),
        ) {
            for (index, (check, progress)) in
                self.history.calls[number].claims.clone().zip(call.checks())
            {
                let claim = &mut self.history.claims[index];
                let Some(told) = progress.answer().filter(|_| claim.told.is_none()) else {
                    continue;
                };
                claim.told = Some((self.now, told.source));
                let heard = if told.source == Source::Cache {
                    &last_heard
                } else {
                    &last_lease
                };
                claim.rests_on = heard.get(&check.key).copied();
                if told.source == Source::Local {
                    counted.push((claim.spend().is_some(), index));
                }
            }
        }
        // The order within one step is not known, so what frees a limit is taken to come first.
        counted.sort_unstable();
        self.history.local.extend(
            counted
                .into_iter()
                .map(|(_, index)| LocalEvent::Counted(index)),
        );
    }

    /// A call has its reply. Its client may then make a second call.
    fn answer(&mut self, number: usize, call: Box<Call>, now: Now) {
        let record = &mut self.history.calls[number];
        let over_limit = call.is_over_limit();
        let is_served = !over_limit || self.history.scenario.behaviour.shadow_mode;
        record.reply = Some(CallReply {
            at: self.now,
            over_limit,
            failed: !over_limit && call.failure().is_some(),
            denied: call
                .parts
                .iter()
                .map(|part| call.status(part).over_limit)
                .collect(),
        });
        for (index, (_, progress)) in record.claims.clone().zip(call.checks()) {
            self.history.claims[index].verdict = progress.answer().map(|told| told.verdict);
            self.history.claims[index].lockout_wait = progress.lockout_wait();
        }
        let rules = self.replicas[record.worker / self.history.scenario.workers]
            .engine
            .rules();
        habits::learn_from_reply(&rules.unwrap(), &record.request, &call);

        match record.flow {
            Flow::Hold if record.cancelled.is_some() => {}
            Flow::Hold => {
                let worker = &mut self.workers[record.worker];
                let id = worker
                    .numbers
                    .iter()
                    .find(|(_, it)| **it == number)
                    .map(|(id, _)| *id);
                // The caller may leave while its reply is on the way.
                let left = id.filter(|_| self.rng.f64() < self.history.scenario.hang_ups / 4.0);
                if let Some(id) = left {
                    record.cancelled = Some(self.now);
                    worker.calls.cancel(id, Some(call), now);
                }
                self.settle(number, is_served && left.is_none());
            }
            Flow::CheckThenBill if is_served => {
                let cost = pick(&mut self.rng, &[1, 2, 30]);
                self.follow(number, 300 * MS, |_| Some((Intent::Charge, cost)));
            }
            // As Envoy does when a stream is done, after a 429 too.
            Flow::Plain if self.rng.f64() < self.history.scenario.refunds => {
                self.follow(number, 300 * MS, |(intent, cost)| {
                    (intent == Intent::Charge).then_some((Intent::Refund, cost))
                });
            }
            _ => {}
        }
    }

    /// Ends a hold, as a gateway would.
    fn settle(&mut self, number: usize, is_served: bool) {
        let (costs, within): (&[_], _) = match is_served {
            true => (
                &[None, Some(0), Some(1), Some(2), Some(7), Some(45)],
                pick(&mut self.rng, &[5, 300, 1500]),
            ),
            // Envoy may have given up on the hold, and let the request through.
            false => (&[None, Some(0), Some(0), Some(7)], 2),
        };
        let cost = pick(&mut self.rng, costs);
        let may_repeat = cost.is_some() && !self.history.scenario.overrides;
        let times = match self.rng.u8(..20) {
            0 | 1 => 0,
            2 if may_repeat => 2,
            _ => 1,
        };
        for _ in 0..times {
            self.follow(number, within * MS, |(intent, _)| match (intent, cost) {
                (Intent::Hold(id), Some(cost)) => Some((Intent::Settle(id), cost)),
                (Intent::Hold(id), None) => Some((Intent::Release(id), 1)),
                _ => None,
            });
        }
    }

    /// Schedules a second call, with the descriptors of the first and new intents and costs.
    fn follow(
        &mut self,
        number: usize,
        within: Micros,
        change: impl Fn((Intent, u64)) -> Option<(Intent, u64)>,
    ) {
        let mut request = self.history.calls[number].request.clone();
        request.descriptors.retain_mut(|descriptor| {
            let Some((intent, cost)) = change((descriptor.intent, descriptor.cost)) else {
                return false;
            };
            descriptor.intent = intent;
            descriptor.cost = cost;
            true
        });
        if !request.descriptors.is_empty() {
            let at = self.now + self.rng.u64(..within);
            self.schedule(at, Event::Arrive(request, Flow::Second));
        }
    }

    /// Decides what becomes of a store call.
    fn send(&mut self, worker: usize, call: StoreCall) {
        let faults = self.history.scenario.faults.clone();
        let is_cut_off =
            worker < self.history.scenario.workers && faults.partition.contains(&self.now);
        let breaker_is_open =
            (faults.freeze.start + BREAKER_DELAY..faults.freeze.end).contains(&self.now);
        let fault = (self.rng.f64() < faults.share).then(|| self.rng.u8(..3));
        let is_refused =
            faults.outage.contains(&self.now) || is_cut_off || breaker_is_open || fault == Some(0);
        let refusal = StoreError::NotApplied("refused".into());
        let soon = self.now + self.rng.u64(..MS);

        let batch = match call {
            StoreCall::Apply(batch) => batch,
            StoreCall::ReadPredecessor(read) if is_refused => {
                return self.schedule(soon, Event::ReadReply(worker, read, Err(refusal)));
            }
            StoreCall::ReadPredecessor(read) => {
                let at = self.now + 2 * self.rng.u64(faults.delay);
                return self.schedule(at, Event::ReadReply(worker, read, Ok(Cost::new(CARRIED))));
            }
        };
        let origins = self.origins(worker, &batch);
        let mut flight = Flight {
            worker,
            batch,
            origins,
            sent: self.now,
            replied: soon,
            is_lost: fault == Some(1),
            first_entry: None,
        };
        if is_refused {
            return self.schedule(soon, Event::Reply(flight, Err(refusal)));
        }

        let timeout = self.history.scenario.behaviour.store_timeout.as_micros() as Micros;
        let mut delays = [(); 2].map(|()| self.rng.u64(faults.delay.clone()));
        if fault.is_some() && self.rng.u8(..3) > 0 {
            delays[self.rng.usize(..2)] += self.rng.u64(timeout..4 * timeout);
        }
        let mut applied = self.now + delays[0];
        if faults.freeze.contains(&applied) {
            applied = faults.freeze.end + self.rng.u64(..MS);
        }
        flight.replied = applied + delays[1];
        if flight.replied > self.now + timeout {
            let overdue = flight
                .batch
                .overdue(StoreError::PerhapsApplied("overdue".into()));
            self.schedule(self.now + timeout, Event::Overdue(worker, overdue));
        }
        self.schedule(applied, Event::Apply(flight));
    }

    /// Who is behind each operation of a batch that is being sent.
    fn origins(&mut self, worker: usize, batch: &Batch) -> Vec<Origin> {
        let Worker {
            calls,
            numbers,
            last_heard,
            ..
        } = &mut self.workers[worker];
        last_heard.remove(&batch.key);
        assert!(
            batch.asks.is_empty() || !calls.counters.owes(&batch.key),
            "an ask went ahead of a debt"
        );
        let mut origins = vec![Origin::Worker; batch.has_guard().into()];
        origins.extend(batch.debts().cloned().map(Origin::Debt));
        for ask in &batch.asks {
            let claim = self.history.calls[numbers[&ask.ticket.call]].claims.start
                + ask.ticket.check as usize;
            if ask.ticket.lockout.is_some() {
                origins.push(Origin::LockoutOf(claim));
            } else {
                self.history.claims[claim].sent = Some(self.now);
                origins.push(Origin::Claim(claim));
            }
        }
        origins.resize(batch.ops.len(), Origin::Worker);
        origins
    }

    fn apply(&mut self, mut flight: Flight) {
        let Batch { key, ops, .. } = &flight.batch;
        let now = unix(self.now);
        let state = self
            .history
            .store
            .entry(key.clone())
            .or_insert_with(|| State::unused(key.kind()));
        let mut changed = state.clone();
        let replies = changed.apply(key, ops, now);
        let is_void = flight.batch.is_void(&Ok(replies.clone()));
        if is_void && !flight.is_lost {
            return self.schedule(flight.replied, Event::Reply(flight, Ok(replies)));
        }

        let arrives = !is_void && (!flight.is_lost || self.rng.bool());
        let mut used = ops[0].as_rate().map_or(0, |(allowance, _)| {
            state
                .step(key, &Op::Rate(allowance, RateOp::READ), now)
                .verdict()
                .unwrap()
                .used
        });
        if arrives {
            *state = changed;
        }
        let after = state.clone();
        flight.first_entry = Some(self.history.journal.len());
        for ((&op, &reply), origin) in ops.iter().zip(&replies).zip(&flight.origins) {
            if let Origin::Claim(claim) = *origin {
                self.history.claims[claim].entry = Some(self.history.journal.len());
            }
            let before = used;
            used = reply.as_rate().map_or(0, |reply| reply.verdict.used);
            self.history.journal.push(Entry {
                sent: flight.sent,
                at: self.now,
                worker: flight.worker,
                key: key.clone(),
                op,
                origin: origin.clone(),
                reply: arrives.then_some(reply),
                recorded: if arrives {
                    used.saturating_sub(before)
                } else {
                    0
                },
                in_doubt: flight.is_lost,
                after: None,
            });
        }
        self.history.journal.last_mut().unwrap().after = Some(after);
        let result = if flight.is_lost {
            Err(StoreError::PerhapsApplied("lost".into()))
        } else {
            Ok(replies)
        };
        self.schedule(flight.replied, Event::Reply(flight, result));
    }

    fn reply(&mut self, flight: Flight, result: Result<Replies, StoreError>) {
        let timeout = self.history.scenario.behaviour.store_timeout.as_micros() as Micros;
        let is_late = self.now > flight.sent + timeout;
        if let (Ok(replies), Some(first), false) = (&result, flight.first_entry, is_late) {
            self.note_replies(&flight, replies, first);
        } else if flight.batch.is_void(&result) && !is_late {
            // Its asks wait in the queue again.
            for origin in &flight.origins {
                if let Origin::Claim(claim) = *origin {
                    self.history.claims[claim].sent = None;
                }
            }
        }
        if self.workers[flight.worker].state != WorkerState::Dead {
            self.history.ended = self.now;
        }
        self.at_worker(flight.worker, |calls, now| match is_late {
            true => calls.counters.complete_late(flight.batch, result, now),
            false => calls.counters.complete(flight.batch, result, now),
        });
    }

    /// Writes down what a worker learns from replies that have come within the store timeout.
    fn note_replies(&mut self, flight: &Flight, replies: &[Reply], first_entry: usize) {
        let key = &flight.batch.key;
        for ((origin, reply), entry) in flight.origins.iter().zip(replies).zip(first_entry..) {
            let (&Origin::Claim(index) | &Origin::LockoutOf(index)) = origin else {
                continue;
            };
            let claim = &mut self.history.claims[index];
            if self.history.calls[claim.call].reply.is_some() {
                continue;
            }
            match reply {
                Reply::Lockout(_) => claim.lockout_entries.push(entry),
                _ => claim.denied_in_time = reply.verdict().is_some_and(|it| !it.admitted),
            }
        }
        let worker = &mut self.workers[flight.worker];
        worker
            .last_heard
            .insert(key.clone(), first_entry + replies.len() - 1);
        if let Some(Op::Rate(_, RateOp::Lease { .. })) = flight.batch.ops.last() {
            worker
                .last_lease
                .insert(key.clone(), first_entry + replies.len() - 1);
        }
        if let Some(reply) = replies.last().and_then(Reply::as_rate) {
            self.history.local.push(LocalEvent::Told {
                at: self.now,
                replica: flight.worker / self.history.scenario.workers,
                key: key.clone(),
                used: reply.verdict.used,
                certain: !flight.batch.asks.is_empty() && !worker.calls.counters.owes(key),
            });
        }
    }
}

impl Worker {
    fn is_idle(&self) -> bool {
        self.calls.counters.is_idle() && self.calls.iter().next().is_none()
    }
}
