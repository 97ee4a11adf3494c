//! Runs the jobs of `seed` over the simulated store and network, and has the store lose data.
//!
//! A job is a future. It leaves each store call or pause in its worker's mailbox, and the world
//! answers when the simulated time has come.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::super::history::{Lost, NODES, Purpose, node_of};
use super::super::scenario::{LossKind, go_count};
use super::*;
use crate::counters::SeedCall;
use crate::model::{Millis, StateKind, UnixTime};
use crate::seed::{Access, Job, Pending};

type Answer<T> = oneshot::Sender<Result<T, StoreError>>;
type Running = Pin<Box<dyn Future<Output = (Box<SeedCall>, Result<(), StoreError>)>>>;

pub(super) enum SeedEvent {
    /// A store call reaches the store. It has no `answer` if its reply is lost or late.
    Apply {
        worker: usize,
        purpose: Purpose,
        key: Key,
        ops: Vec<Op>,
        sent: Micros,
        replied: Micros,
        answer: Option<Answer<Replies>>,
    },
    Answer(Box<dyn FnOnce()>),
    Lose,
}

enum Wish {
    Apply(Purpose, Key, Vec<Op>, Answer<Replies>),
    ReadGoCount(Answer<u64>),
    Pause(Millis, Answer<()>),
    Report,
}

#[derive(Default)]
struct Mailbox {
    wishes: Mutex<Vec<Wish>>,
    is_woken: AtomicBool,
    is_closing: AtomicBool,
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
    }
}

/// One worker's jobs.
#[derive(Default)]
pub(super) struct Jobs {
    running: Vec<Running>,
    mailbox: Arc<Mailbox>,
}

impl Jobs {
    pub(super) fn is_woken(&self) -> bool {
        self.mailbox.is_woken.load(Relaxed)
    }
}

struct SimulatedAccess {
    mailbox: Arc<Mailbox>,
    clock: Clock,
    purpose: Purpose,
    may_evict: bool,
    seed: u64,
}

impl SimulatedAccess {
    fn wish<T: Send + 'static>(&self, wish: impl FnOnce(Answer<T>) -> Wish) -> Pending<'static, T> {
        let (answer, answered) = oneshot::channel();
        self.mailbox.wishes.lock().push(wish(answer));
        Box::pin(async { answered.await.expect("the world answers every wish") })
    }
}

impl Access for SimulatedAccess {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Pending<'a, Replies> {
        self.wish(|answer| Wish::Apply(self.purpose, key.clone(), ops.into(), answer))
    }

    fn read_go_count<'a>(&'a self, _name: &'a str) -> Pending<'a, u64> {
        self.wish(Wish::ReadGoCount)
    }

    fn nodes(&self) -> Vec<String> {
        NODES.map(String::from).into()
    }

    fn node_of(&self, key: &Key) -> Option<String> {
        Some(NODES[node_of(key, self.seed)].into())
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn may_evict(&self) -> bool {
        self.may_evict
    }

    fn now(&self) -> UnixTime {
        UnixTime(self.clock.now())
    }

    fn pause(&self, length: Millis) -> BoxFuture<'_, ()> {
        let paused = self.wish(|answer| Wish::Pause(length, answer));
        Box::pin(async { drop(paused.await) })
    }

    fn is_closing(&self) -> bool {
        self.mailbox.is_closing.load(Relaxed)
    }

    fn report_loss(&self, _cause: &str, _restored: u64) {
        self.mailbox.wishes.lock().push(Wish::Report);
    }
}

impl World {
    pub(super) fn start_job(&mut self, worker: usize, call: Box<SeedCall>) {
        let engine = &self.replicas[worker / self.history.scenario.workers].engine;
        let seeder = engine.seeder.clone();
        let jobs = &mut self.workers[worker].jobs;
        let access = SimulatedAccess {
            mailbox: jobs.mailbox.clone(),
            clock: self.clock.clone(),
            purpose: match call.job {
                Job::Follow(..) => Purpose::Follow,
                _ => Purpose::Restore,
            },
            may_evict: self.history.scenario.may_evict,
            seed: self.history.scenario.seed,
        };
        jobs.running.push(Box::pin(async move {
            let result = seeder.run(&call.job, &access).await;
            (call, result)
        }));
        jobs.mailbox.is_woken.store(true, Relaxed);
    }

    /// Lets each job that has been woken go on.
    pub(super) fn run_jobs(&mut self) {
        let is_due = |it: &Worker| it.jobs.is_woken() && it.state != WorkerState::Dead;
        while let Some(worker) = self.workers.iter().position(is_due) {
            let is_closing = self.workers[worker].state == WorkerState::Closing;
            let Jobs { running, mailbox } = &mut self.workers[worker].jobs;
            mailbox.is_woken.store(false, Relaxed);
            mailbox.is_closing.store(is_closing, Relaxed);
            let waker = Waker::from(mailbox.clone());
            let mut ended = Vec::new();
            running.retain_mut(
                |job| match job.as_mut().poll(&mut Context::from_waker(&waker)) {
                    Poll::Ready(end) => {
                        ended.push(end);
                        false
                    }
                    Poll::Pending => true,
                },
            );
            let wishes = std::mem::take(&mut *mailbox.wishes.lock());
            for wish in wishes {
                self.grant(worker, wish);
            }
            for (call, result) in ended {
                self.at_worker(worker, |calls, now| {
                    calls.counters.complete_seed(*call, result, now);
                });
            }
        }
    }

    fn answer_at<T: 'static>(&mut self, at: Micros, to: Answer<T>, result: Result<T, StoreError>) {
        let answer = move || _ = to.send(result);
        self.schedule(at, Event::Seed(SeedEvent::Answer(Box::new(answer))));
    }

    fn grant(&mut self, worker: usize, wish: Wish) {
        let timeout = self.history.scenario.behaviour.store_timeout.as_micros() as Micros;
        let refusal = StoreError::NotApplied("refused".into());
        let soon = self.now + self.rng.u64(..MS);
        match wish {
            Wish::Report => self.history.loss_reports.push(self.now),
            Wish::Pause(length, answer) => {
                self.answer_at(self.now + length.max(1) * MS, answer, Ok(()));
            }
            Wish::ReadGoCount(answer) => match self.fate(worker) {
                Some(fate) if !fate.is_lost && fate.replied <= self.now + timeout => {
                    self.answer_at(fate.replied, answer, Ok(go_count(fate.applied)));
                }
                _ => self.answer_at(soon, answer, Err(refusal)),
            },
            Wish::Apply(purpose, key, ops, answer) => {
                let Some(fate) = self.fate(worker) else {
                    return self.answer_at(soon, answer, Err(refusal));
                };
                let mut answer = Some(answer);
                let deadline = self.now + timeout;
                if let Some(answer) = answer.take_if(|_| fate.is_lost || fate.replied > deadline) {
                    let lost = StoreError::PerhapsApplied("lost".into());
                    self.answer_at(fate.replied.min(deadline), answer, Err(lost));
                }
                if !fate.is_lost || self.rng.bool() {
                    let apply = SeedEvent::Apply {
                        worker,
                        purpose,
                        key,
                        ops,
                        sent: self.now,
                        replied: fate.replied,
                        answer,
                    };
                    self.schedule(fate.applied, Event::Seed(apply));
                }
            }
        }
    }

    pub(super) fn seed_event(&mut self, event: SeedEvent) {
        match event {
            SeedEvent::Answer(answer) => answer(),
            SeedEvent::Lose => self.lose(),
            SeedEvent::Apply {
                worker,
                purpose,
                key,
                ops,
                sent,
                replied,
                answer,
            } => {
                let mut replies = Replies::new();
                for op in ops {
                    let before = self.history.count(&key, &op, self.now);
                    let unused = || State::unused(key.kind());
                    let state = self.history.store.entry(key.clone()).or_insert_with(unused);
                    let reply = state.step(&key, &op, unix(self.now));
                    replies.push(reply);
                    let used = reply.verdict().map_or(0, |verdict| verdict.used);
                    let entry = Entry {
                        sent,
                        at: self.now,
                        worker,
                        key: key.clone(),
                        op,
                        origin: Origin::Seed(purpose),
                        reply: Some(reply),
                        recorded: if op.is_reset() {
                            before
                        } else {
                            used.saturating_sub(before)
                        },
                        in_doubt: answer.is_none(),
                        heard: None,
                        after: Some(state.clone()),
                    };
                    match key.kind() {
                        StateKind::Register => self.history.registers.push(entry),
                        _ => self.history.journal.push(entry),
                    }
                }
                if let Some(answer) = answer {
                    self.answer_at(replied, answer, Ok(replies));
                }
            }
        }
    }

    fn lose(&mut self) {
        let history = &mut self.history;
        let loss = history.scenario.loss.expect("it was scheduled");
        let mut keys: Vec<_> = history.store.keys().cloned().collect();
        keys.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        let mut lost = Vec::new();
        for key in keys {
            let since = match loss.kind {
                LossKind::Eviction if key.is_long() && self.rng.bool() => 0,
                LossKind::Empty { nodes }
                    if (1..=nodes).contains(&node_of(&key, history.scenario.seed)) =>
                {
                    0
                }
                LossKind::Lag(lag) if node_of(&key, history.scenario.seed) == 1 => {
                    self.now.saturating_sub(lag)
                }
                _ => continue,
            };
            let writes = history.journal.iter().chain(&history.registers);
            let mut kept = writes.filter(|it| it.key == key && it.at < since);
            let state = kept
                .rfind(|it| it.after.is_some())
                .and_then(|it| it.after.clone());
            let state = state.unwrap_or_else(|| State::unused(key.kind()));
            history.store.insert(key.clone(), state.clone());
            lost.push((key, state));
        }
        history.lost = Some(Lost {
            first_entry: history.journal.len(),
            left: lost.into_iter().collect(),
        });
    }
}
