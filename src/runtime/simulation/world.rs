//! Workers, their callers, a store and the network between them, moved by one queue of events.
//!
//! It stands in for the driver and for Envoy, and writes down what happens. It checks nothing.

mod callers;
mod quotas;
mod seeds;
mod store;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::contract::expected;
use super::history::{CallRecord, CallReply, Claim, Entry, History, LocalEvent, Origin, unix};
use super::scenario::{Edit, Flow, LENGTH, MS, Micros, Scenario, anchor_at, pick};
use crate::algorithm::State;
use crate::counters::{Batch, CallId, Overdue, StoreCall};
use crate::decide::{Call, Habit, OpenCalls, Started};
use crate::model::{
    self, Intent, Key, Now, Op, RateOp, Replies, Reply, Request, Source, SteadyTime, StoreError,
};
use crate::overrides::{Cover, Effect, Override, Scope};
use crate::rules::{self, Options};
use crate::runtime::{Engine, habits};
use crate::store::{Clock, MemoryStore};
use quotas::{Proxies, ProxyEvent};
use seeds::{Jobs, SeedEvent};

/// How long calls are still sent to a frozen store.
const BREAKER_DELAY: Micros = 250 * MS;
/// Idle workers watch their canaries until this time.
const LAST_WATCH: Micros = 4 * LENGTH;

pub(super) struct World {
    history: History,
    rng: Rng,
    now: Micros,
    clock: Clock,
    events: BTreeMap<(Micros, u64), Event>,
    scheduled: u64,
    replicas: Vec<Replica>,
    workers: Vec<Worker>,
    /// The holds that were settled before they had their reply.
    hung_up: BTreeSet<usize>,
    /// The store's record of the rules' versions.
    rule_history: Vec<Vec<u8>>,
    /// Whether that has the rules from after the reload.
    is_reload_shared: bool,
    proxies: Proxies,
}

struct Replica {
    engine: Arc<Engine>,
    /// The habits that the manual says it has learnt, by the rule's path.
    taught: Vec<(String, Habit)>,
    /// The changes to overrides that it has applied.
    edits: Vec<Arc<Edit>>,
    /// Whether it runs the rules from after the reload.
    has_reloaded: bool,
    /// Whether it has heard of those rules, from its own files or through the store.
    knows_reload: bool,
}

struct Worker {
    /// A caller is its call's number in the history.
    calls: OpenCalls<usize>,
    numbers: HashMap<CallId, usize>,
    /// For each key, the journal's last entry of the last store call, once its reply has come.
    last_heard: HashMap<Key, usize>,
    /// The same for the last store call that took a lease.
    last_lease: HashMap<Key, usize>,
    jobs: Jobs,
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
    Seed(SeedEvent),
    Wake(usize),
    Reload(usize),
    /// The replicas tell each other which rules they run, and have run.
    ShareHistory,
    Edit(usize, Arc<Edit>),
    Shutdown,
    Crash,
    Proxy(ProxyEvent),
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
        let mut world = Self {
            rng: Rng::with_seed(!scenario.seed),
            history: History {
                scenario,
                calls: Vec::new(),
                claims: Vec::new(),
                journal: Vec::new(),
                expired: Vec::new(),
                local: Vec::new(),
                notices: Vec::new(),
                crashed: HashMap::new(),
                proxies: Vec::new(),
                given_back: Vec::new(),
                registers: Vec::new(),
                lasting: Vec::new(),
                lost: None,
                loss_reports: Vec::new(),
                store: HashMap::new(),
                ended: 0,
            },
            now: 0,
            clock,
            events: BTreeMap::new(),
            scheduled: 0,
            hung_up: BTreeSet::new(),
            rule_history: Vec::new(),
            is_reload_shared: false,
            proxies: Proxies::default(),
            replicas: Vec::new(),
            workers: Vec::new(),
        };
        for _ in 0..world.history.scenario.replicas {
            world.add_replica();
        }
        world.schedule_scenario();
        world.schedule_fleet();
        world
    }

    /// Starts a replica, which has no rules yet. Returns its number.
    fn add_replica(&mut self) -> usize {
        let scenario = &self.history.scenario;
        let memory = Arc::new(MemoryStore::new(100_000, self.clock.clone()));
        let engine = Engine::new(scenario.behaviour.clone(), memory);
        let new_counters = || {
            let mut counters = engine.new_counters();
            counters.set_may_evict(scenario.may_evict);
            counters
        };
        self.workers.extend((0..scenario.workers).map(|_| Worker {
            calls: OpenCalls::new(new_counters()),
            jobs: Jobs::default(),
            numbers: HashMap::new(),
            last_heard: HashMap::new(),
            last_lease: HashMap::new(),
            wake: None,
            last_idle: 0,
            state: WorkerState::Serving,
        }));
        self.replicas.push(Replica {
            engine,
            taught: Vec::new(),
            edits: Vec::new(),
            has_reloaded: false,
            knows_reload: false,
        });
        self.replicas.len() - 1
    }

    fn workers_of(&self, replica: usize) -> Range<usize> {
        let per_replica = self.history.scenario.workers;
        replica * per_replica..(replica + 1) * per_replica
    }

    fn shut_down(&mut self, replica: usize) {
        for worker in self.workers_of(replica) {
            if self.workers[worker].state == WorkerState::Serving {
                self.workers[worker].state = WorkerState::Closing;
            }
            self.at_worker(worker, |calls, _| calls.counters.close());
        }
        self.end_streams_of_stopped_workers();
    }

    fn crash(&mut self, replica: usize) {
        for worker in self.workers_of(replica) {
            self.workers[worker].state = WorkerState::Dead;
            let last_idle = self.workers[worker].last_idle;
            self.history.crashed.insert(worker, last_idle);
        }
        self.end_streams_of_stopped_workers();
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
        if scenario.edits_team {
            for second in 0..LAST_WATCH / (1000 * MS) {
                self.schedule(second * 1000 * MS, Event::ShareHistory);
            }
        }
        for (at, request, flow) in traffic.into_iter().chain(scenario.last_reads()) {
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
            (
                scenario.loss.map(|loss| loss.at),
                Event::Seed(SeedEvent::Lose),
            ),
        ] {
            if let Some(at) = at {
                self.schedule(at, event);
            }
        }
    }

    pub(super) fn run(mut self) -> History {
        let seed = self.history.scenario.seed;
        let longest = 20 * LENGTH + self.history.scenario.fleet.length;
        while let Some(((at, _), event)) = self.events.pop_first() {
            assert!(at < longest, "seed {seed} never comes to rest");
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
                Event::Seed(event) => self.seed_event(event),
                Event::Wake(worker) if self.workers[worker].wake == Some(at) => {
                    self.workers[worker].wake = None;
                    self.at_worker(worker, |_, _| {});
                }
                Event::Wake(_) => {}
                Event::ShareHistory => self.share_history(),
                Event::Reload(replica) => self.load(replica, 1),
                Event::Edit(replica, edit) => {
                    self.edit(replica, &edit);
                    self.replicas[replica].edits.push(edit);
                }
                Event::Shutdown => self.shut_down(0),
                Event::Crash => self.crash(self.history.scenario.replicas - 1),
                Event::Proxy(event) => self.handle_proxy_event(event),
            }
            self.run_jobs();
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
        let is_serving = |&worker: &usize| self.workers[worker].state == WorkerState::Serving;
        self.history.lasting = (0..self.workers.len()).filter(is_serving).collect();
        self.history
    }

    fn schedule(&mut self, at: Micros, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn load(&mut self, replica: usize, version: usize) {
        self.replicas[replica].has_reloaded = version > 0;
        self.replicas[replica].knows_reload = version > 0;
        let text = &self.history.scenario.rules[version];
        let loaded = rules::load_text("rules", text, &Options::default());
        self.replicas[replica]
            .engine
            .set_rules(loaded.unwrap_or_else(|bad| panic!("{bad}")).rules);
    }

    fn share_history(&mut self) {
        let workers = self.history.scenario.workers;
        let is_serving =
            |&replica: &usize| self.workers[replica * workers].state == WorkerState::Serving;
        let serving: Vec<_> = (0..self.replicas.len()).filter(is_serving).collect();
        let generation = |&replica: &usize| self.replicas[replica].engine.generation();
        let alive: Vec<_> = serving.iter().filter_map(generation).collect();
        for replica in serving {
            if !self.is_store_away(replica * workers) {
                let replica = &mut self.replicas[replica];
                self.rule_history = (replica.engine)
                    .merge_history(&self.rule_history, &alive)
                    .concat();
                self.is_reload_shared |= replica.has_reloaded;
                replica.knows_reload |= self.is_reload_shared;
            }
        }
    }

    /// The subjects whose limits some replica has changed, and this one has not heard of it.
    fn unheard_edits(&self, replica: usize) -> Vec<model::Entry> {
        let replica = &self.replicas[replica];
        let is_heard = |edit: &Arc<Edit>| replica.edits.iter().any(|it| Arc::ptr_eq(it, edit));
        let all = self.replicas.iter().flat_map(|other| &other.edits);
        let unheard = all.filter(|edit| !is_heard(edit));
        let mut subjects: Vec<_> = unheard.map(|edit| edit.subject.clone()).collect();
        let is_reloaded = self.replicas.iter().any(|other| other.has_reloaded);
        if self.history.scenario.edits_team && is_reloaded && !replica.knows_reload {
            subjects.push(Scenario::team());
        }
        subjects
    }

    fn edit(&self, replica: usize, Edit { subject, effect }: &Edit) {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let entry = (
            text(&subject.key),
            Cover::Value(text(subject.value.expose())),
        );
        let scope = Scope::new("test".into(), [entry]);
        let overrides = self.replicas[replica].engine.overrides();
        match effect.clone() {
            Some(effect) => {
                let mut new = Override::new(scope, effect, 0);
                new.anchor = (new.effect == Effect::Anchor).then_some(anchor_at(3));
                overrides.insert([new], None);
            }
            None => overrides.remove_scope(scope.id()),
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
        if self.now > LAST_WATCH {
            simulated.calls.counters.stop_watching();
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
        let notices = calls.counters.notices.drain(..);
        self.history
            .notices
            .extend(notices.map(|notice| (replica, notice)));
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
                    counted.push((claim.spend().is_some(), check.limit.capacity(), index));
                }
            }
        }
        // The order within one step is not known, so what frees a limit is taken to come first, and
        // then the smallest limits. If any order fits, that one does.
        counted.sort_unstable();
        self.history.local.extend(
            counted
                .into_iter()
                .map(|(.., index)| LocalEvent::Counted(index)),
        );
    }
}

impl Worker {
    fn is_idle(&self) -> bool {
        self.calls.counters.is_idle() && self.calls.iter().next().is_none()
    }
}
