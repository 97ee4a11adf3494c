//! Workers, a store and the network between them, moved by one queue of events. It stands in for the driver.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fastrand::Rng;

use super::history::{Applied, Claim, History, Knowledge, Reply, unix};
use super::sabotage::Sabotage;
use super::scenario::{CARRIED, LENGTH, MS, Scenario};
use crate::algorithm::State;
use crate::counters::Batch;
use crate::decide::{Atomicity, Call, Planner};
use crate::model::{
    Action, Intent, Key, Micros, Now, Overdraft, Request, Source, StoreError, Verdict, Verdicts,
};
use crate::rules::{self, Options};
use crate::runtime::Engine;
use crate::runtime::core::Core;
use crate::store::{Clock, MemoryStore};

pub(super) struct World {
    history: History,
    sabotage: Option<Sabotage>,
    rng: Rng,
    now: Micros,
    clock: Clock,
    events: BTreeMap<(Micros, u64), Event>,
    scheduled: u64,
    store: HashMap<Key, State>,
    engines: Vec<Arc<Engine>>,
    workers: Vec<Simulated>,
}

struct Simulated {
    /// A caller is its request, and the number of its first claim.
    core: Core<(Request, usize)>,
    /// The first claim of each of the core's calls.
    first_claims: HashMap<usize, usize>,
    /// For each key, the journal's last entry from the last store call that answered a caller.
    last_heard: HashMap<Key, usize>,
    wake: Option<Micros>,
    takes_calls: bool,
    is_dead: bool,
}

enum Event {
    Arrive(Request),
    Apply(Flight),
    Reply(Flight, Result<Verdicts, StoreError>),
    Wake(usize),
    Reload(usize),
    Shutdown,
    Crash,
}

pub(super) struct Flight {
    worker: usize,
    pub batch: Batch,
    /// The claim behind each operation. Debts, reads after a give-back and charges made ahead have none.
    claims: Vec<Option<usize>>,
    last_entry: usize,
}

impl World {
    pub(super) fn new(scenario: Scenario, sabotage: Option<Sabotage>) -> Self {
        let (mut rng, clock) = (Rng::with_seed(!scenario.seed), Clock::manual(unix(0)));
        let engine = |_| {
            Engine::new(
                scenario.behaviour.clone(),
                Arc::new(MemoryStore::new(1000, clock.clone())),
            )
        };
        let engines: Vec<_> = (0..scenario.replicas).map(engine).collect();
        let workers = (0..scenario.replicas * scenario.workers).map(|number| Simulated {
            core: Core::new(engines[number / scenario.workers].local.clone()),
            first_claims: HashMap::new(),
            last_heard: HashMap::new(),
            wake: None,
            takes_calls: true,
            is_dead: false,
        });
        let workers = workers.collect();
        let mut events: Vec<_> = scenario
            .traffic(&mut rng)
            .into_iter()
            .map(|(at, it)| (at, Event::Arrive(it)))
            .collect();
        events.extend(
            (0..scenario.replicas)
                .filter(|_| scenario.reloads)
                .map(|it| (rng.u64(..LENGTH), Event::Reload(it))),
        );
        events.extend(scenario.shutdown.map(|at| (at, Event::Shutdown)));
        events.extend(scenario.crash.map(|at| (at, Event::Crash)));

        let history = History {
            scenario,
            claims: Vec::new(),
            calls: Vec::new(),
            journal: Vec::new(),
            local: Vec::new(),
            ended: 0,
        };
        let (queue, store) = Default::default();
        let mut world = Self {
            history,
            sabotage,
            rng,
            now: 0,
            clock,
            events: queue,
            scheduled: 0,
            store,
            engines,
            workers,
        };
        (0..world.engines.len()).for_each(|replica| world.load(replica, 0));
        events
            .into_iter()
            .for_each(|(at, event)| world.schedule(at, event));
        world
    }

    pub(super) fn run(mut self) -> History {
        while let Some(((at, _), event)) = self.events.pop_first() {
            assert!(
                at < 20 * LENGTH,
                "seed {} never comes to rest",
                self.history.scenario.seed
            );
            self.now = at;
            self.clock.set(unix(at));
            let workers = self.history.scenario.workers;
            match event {
                Event::Arrive(request) => self.arrive(request),
                Event::Apply(flight) => self.apply(flight),
                Event::Reply(flight, result) => self.reply(flight, result),
                Event::Wake(worker) if self.workers[worker].wake == Some(at) => {
                    self.workers[worker].wake = None;
                    self.turn(worker);
                }
                Event::Wake(_) => {}
                Event::Reload(replica) => self.load(replica, 1),
                Event::Shutdown => (0..workers).for_each(|worker| self.shut_down(worker)),
                Event::Crash => self
                    .workers
                    .iter_mut()
                    .rev()
                    .take(workers)
                    .for_each(Simulated::kill),
            }
        }
        let owes = |worker: &Simulated| !worker.is_dead && !worker.core.counters.is_idle();
        assert!(
            !self.workers.iter().any(owes),
            "seed {} leaves a worker asleep with work",
            self.history.scenario.seed
        );
        self.history
    }

    fn time(&self) -> Now {
        Now {
            steady: self.now,
            unix: unix(self.now),
        }
    }

    fn schedule(&mut self, at: Micros, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn load(&self, replica: usize, version: usize) {
        let loaded = rules::load_text(
            "rules",
            &self.history.scenario.rules[version],
            &Options::default(),
        );
        self.engines[replica]
            .set_rules(loaded.unwrap_or_else(|problems| panic!("{problems}")).rules);
    }

    fn shut_down(&mut self, worker: usize) {
        self.workers[worker].takes_calls = false;
        self.workers[worker].core.counters.close();
        self.turn(worker);
    }

    fn arrive(&mut self, request: Request) {
        let apart =
            self.history.scenario.refunds_apart && request.descriptors[0].intent == Intent::Refund;
        let first = if apart { self.workers.len() - 1 } else { 0 };
        let open = (first..self.workers.len()).filter(|&worker| self.workers[worker].takes_calls);
        let Some(worker) = self.rng.choice(open.collect::<Vec<_>>()) else {
            return;
        };
        let replica = worker / self.history.scenario.workers;
        let engine = self.engines[replica].clone();
        let (behaviour, rules, now) = (engine.behaviour(), engine.rules().unwrap(), self.time());
        let planner = Planner {
            behaviour,
            rules: rules.set(),
            overrides: engine.overrides(),
            can_count: &|_| true,
        };
        let call = Box::new(planner.plan(&request, now.unix));

        let longest = 2 * behaviour.store_timeout.as_micros() as Micros;
        let deadline = now.steady
            + if self.rng.bool() && self.history.scenario.hurried {
                15 * MS
            } else {
                longest
            };
        let first = self.history.claims.len();
        self.history
            .claims
            .extend(call.checks.iter().map(|check| Claim {
                call: first,
                replica,
                counted: false,
                key: check.key.clone(),
                operation: check.operation,
                billed: check.limit.overdraft == Some(Overdraft::Charge),
                arrived: now.steady,
                deadline,
                sent: None,
                denied_in_time: false,
                cached: None,
                reply: None,
            }));
        let Simulated {
            core, first_claims, ..
        } = &mut self.workers[worker];
        let at_once = core.start(call, deadline, now, |id| {
            first_claims.insert(id, first);
            (request.clone(), first)
        });
        core.decided
            .extend(at_once.map(|call| ((request, first), call)));
        self.turn(worker);
    }

    /// As the driver's turn.
    fn turn(&mut self, worker: usize) {
        if self.workers[worker].is_dead {
            return;
        }
        let now = self.time();
        self.workers[worker].core.tick(now);
        self.note_answers_given_here(worker);
        while let Some(batch) = self.workers[worker].core.next_batch(now) {
            self.send(worker, batch);
        }
        self.note_answers_given_here(worker);
        for ((request, first), call) in std::mem::take(&mut self.workers[worker].core.decided) {
            self.answer(request, first, &call);
        }
        let simulated = &mut self.workers[worker];
        if self.sabotage == Some(Sabotage::ExitAtOnce)
            && !simulated.takes_calls
            && !simulated.core.has_callers()
        {
            return simulated.kill();
        }
        let wake = simulated
            .core
            .next_wake(now)
            .map(|wake| wake.max(now.steady + 1));
        if let Some(wake) = wake.filter(|&wake| simulated.wake.is_none_or(|armed| wake < armed)) {
            simulated.wake = Some(wake);
            self.schedule(wake, Event::Wake(worker));
        }
    }

    fn note_answers_given_here(&mut self, worker: usize) {
        let Simulated {
            core,
            first_claims,
            last_heard,
            ..
        } = &self.workers[worker];
        let open = core
            .open_calls()
            .map(|(id, call)| (first_claims[&id], call));
        for (first, call) in open.chain(
            core.decided
                .iter()
                .map(|((_, first), call)| (*first, &**call)),
        ) {
            for (number, check) in (first..).zip(&call.checks) {
                let claim = &mut self.history.claims[number];
                if check.answer().is_some_and(|it| it.source == Source::Local)
                    && !std::mem::replace(&mut claim.counted, true)
                {
                    self.history.local.push(Knowledge::Counted(number));
                }
                let unsent = claim.sent.is_none() && claim.operation.allowance.rate > 0;
                if check.answer().is_some_and(|it| {
                    it.source == Source::Cache || it.source == Source::Store && unsent
                }) {
                    claim
                        .cached
                        .get_or_insert_with(|| (self.now, last_heard.get(&check.key).copied()));
                }
            }
        }
    }

    fn answer(&mut self, mut request: Request, first: usize, call: &Call) {
        self.history
            .calls
            .push((request.clone(), first, call.is_over_limit()));
        let scenario = &self.history.scenario;
        let whole_call =
            scenario.behaviour.atomicity != Atomicity::Independent && call.is_over_limit();
        for part in &call.parts {
            let denied =
                (whole_call || call.status(part).over_limit) && !scenario.behaviour.shadow_mode;
            for index in part.checks.clone() {
                let claim = &mut self.history.claims[first + index];
                let gives_back = denied && claim.operation.action == Action::Reserve;
                claim.reply = Some(Reply {
                    at: self.now,
                    answer: call.checks[index].answer().copied(),
                    gives_back,
                });
            }
        }
        // As Envoy does when a stream is done, after a 429 too.
        request
            .descriptors
            .retain(|descriptor| descriptor.intent == Intent::Charge);
        let is_done = call.is_over_limit() || !scenario.refunds_apart;
        if is_done && self.rng.f64() < scenario.refunds && !request.descriptors.is_empty() {
            request
                .descriptors
                .iter_mut()
                .for_each(|descriptor| descriptor.intent = Intent::Refund);
            let later = self.now + self.rng.u64(..300 * MS);
            self.schedule(later, Event::Arrive(request));
        }
    }

    fn send(&mut self, worker: usize, batch: Batch) {
        let first_claims = &self.workers[worker].first_claims;
        let mut claims = vec![None; batch.first_ask()];
        for ask in &batch.asks {
            let number = first_claims[&ask.waiter.0] + ask.waiter.1;
            let Claim { sent, cached, .. } = &mut self.history.claims[number];
            claims.push((sent.is_none() && cached.is_none()).then_some(number));
            sent.get_or_insert(
                self.now
                    + self
                        .sabotage
                        .map_or(0, |sabotage| sabotage.holds_back(&batch)),
            );
        }
        claims.resize(batch.operations.len(), None);
        let flight = Flight {
            worker,
            batch,
            claims,
            last_entry: 0,
        };
        let scenario = &self.history.scenario;
        if scenario.outage.contains(&self.now) || self.rng.f64() < scenario.faults / 2.0 {
            let soon = self.now + self.rng.u64(..MS);
            return self.schedule(
                soon,
                Event::Reply(flight, Err(StoreError::NotApplied("refused".into()))),
            );
        }
        let arrival = self.now + self.rng.u64(scenario.delay.clone());
        self.schedule(arrival, Event::Apply(flight));
    }

    fn apply(&mut self, mut flight: Flight) {
        let Batch {
            key,
            operations,
            sent,
            ..
        } = &flight.batch;
        let scenario = &self.history.scenario;
        let lost = self.rng.f64() < scenario.faults / 2.0;
        let (window, now) = (key.meter().window, unix(self.now));
        let state = self
            .store
            .entry(key.clone())
            .or_insert_with(|| State::unused(key.meter().algorithm));
        let mut whole = state.clone();
        let mut unrecorded = Ok(whole.apply(window, operations, now));
        if flight.batch.look_up.is_some() {
            unrecorded = Ok([Verdict {
                used: CARRIED,
                ..Verdict::default()
            }]
            .into());
        }
        let records_nothing = operations.is_empty() || flight.batch.is_void(&unrecorded);
        if records_nothing && (!lost || operations.is_empty()) {
            flight
                .claims
                .drain(..)
                .flatten()
                .for_each(|claim| self.history.claims[claim].sent = None);
            let result = if lost {
                Err(StoreError::PerhapsApplied("lost".into()))
            } else {
                unrecorded
            };
            let at = self.now + self.rng.u64(scenario.delay.clone());
            return self.schedule(at, Event::Reply(flight, result));
        }
        let arrives = !records_nothing && (!lost || self.rng.bool());
        let first = self.history.journal.len();
        for (&planned, &claim) in operations.iter().zip(&flight.claims) {
            let (mut verdict, mut recorded) = (None, 0);
            if arrives {
                let (given, cost) =
                    Sabotage::step(self.sabotage, state, window, &planned, unix(*sent), now);
                (verdict, recorded) = (Some(given), cost);
            }
            let (at, worker, key, after) = (
                self.now,
                flight.worker,
                key.clone(),
                State::unused(Default::default()),
            );
            self.history.journal.push(Applied {
                at,
                worker,
                key,
                operation: planned,
                claim,
                verdict,
                recorded,
                lost,
                after,
            });
        }
        // Only the whole batch knows to keep a window open at 0.
        if arrives && key.forerunner().is_some() && self.sabotage.is_none() {
            *state = whole;
        }
        flight.last_entry = self.history.journal.len() - 1;
        self.history.journal[flight.last_entry].after = state.clone();
        let (at, result) = if lost {
            let timeout = scenario.behaviour.store_timeout.as_micros() as Micros;
            (
                sent + timeout,
                Err(StoreError::PerhapsApplied("lost".into())),
            )
        } else {
            let verdicts = self.history.journal[first..]
                .iter()
                .filter_map(|applied| applied.verdict);
            (
                self.now + self.rng.u64(scenario.delay.clone()),
                Ok(verdicts.collect()),
            )
        };
        self.schedule(at, Event::Reply(flight, result));
    }

    fn reply(&mut self, flight: Flight, mut result: Result<Verdicts, StoreError>) {
        let (now, simulated) = (self.time(), &mut self.workers[flight.worker]);
        if simulated.is_dead {
            return;
        }
        if let (Ok(verdicts), false) = (&result, flight.claims.is_empty()) {
            for (claim, _) in flight
                .claims
                .iter()
                .zip(verdicts)
                .filter(|(_, verdict)| !verdict.admitted)
            {
                let claim = claim.map(|claim| &mut self.history.claims[claim]);
                claim
                    .into_iter()
                    .for_each(|claim| claim.denied_in_time = claim.reply.is_none());
            }
            if let (false, Some(last)) = (flight.batch.asks.is_empty(), verdicts.last()) {
                let (replica, key) = (
                    flight.worker / self.history.scenario.workers,
                    flight.batch.key.clone(),
                );
                self.history.local.push(Knowledge::Told {
                    replica,
                    key,
                    used: last.used,
                });
                simulated
                    .last_heard
                    .insert(flight.batch.key.clone(), flight.last_entry);
            }
        }
        self.sabotage
            .into_iter()
            .for_each(|sabotage| sabotage.garble(&flight.batch, &mut result));
        simulated.core.complete(flight.batch, &result, now);
        self.history.ended = self.now;
        self.turn(flight.worker);
    }
}

impl Simulated {
    fn kill(&mut self) {
        (self.takes_calls, self.is_dead) = (false, true);
    }
}
