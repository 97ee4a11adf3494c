//! One worker's open calls and its counters, joined. Like them it does no I/O: [`super::driver`] runs it against a
//! store and a timer, and the simulation against fake ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use slab::Slab;

use crate::counters::{Ask, Batch, Counters, Local};
use crate::decide::{Call, Check, Counting};
use crate::model::{Action, Answer, Key, Micros, Now, Operation, StoreError, Verdict, Verdicts};

/// `T` is the way back to a caller.
pub(super) struct Core<T> {
    /// A call stays until the store has answered all of its operations, which may be after its deadline.
    calls: Slab<Open<T>>,
    deadlines: BTreeSet<(Micros, usize)>,
    pub counters: Counters,
    /// The calls whose replies can be made.
    pub decided: Vec<(T, Box<Call>)>,
}

struct Open<T> {
    call: Box<Call>,
    deadline: Micros,
    caller: Option<T>,
}

impl<T> Core<T> {
    pub(super) fn new(local: Arc<Local>) -> Self {
        Self {
            calls: Slab::new(),
            deadlines: BTreeSet::new(),
            counters: Counters::new(local),
            decided: Vec::new(),
        }
    }

    /// Returns the call if it needed no store. Otherwise it will be put in `decided`, by `deadline`.
    pub(super) fn start(
        &mut self,
        mut call: Box<Call>,
        deadline: Micros,
        now: Now,
        caller: impl FnOnce(usize) -> T,
    ) -> Option<Box<Call>> {
        let id = self.calls.vacant_key();
        call.start(&mut Turn {
            counters: &mut self.counters,
            id,
            deadline,
            now,
        });
        if call.is_over() {
            return Some(call);
        }
        self.calls.insert(Open {
            call,
            deadline,
            caller: Some(caller(id)),
        });
        self.deadlines.insert((deadline, id));
        None
    }

    pub(super) fn next_batch(&mut self, now: Now) -> Option<Batch> {
        loop {
            let batch = self.counters.next_batch(now);
            if batch.is_some() || !self.deliver(now) {
                return batch;
            }
        }
    }

    pub(super) fn complete(
        &mut self,
        batch: Batch,
        result: &Result<Verdicts, StoreError>,
        now: Now,
    ) {
        self.counters.complete(batch, result, now);
        self.deliver(now);
    }

    /// Does what the passing of time calls for.
    pub(super) fn tick(&mut self, now: Now) {
        while let Some(&(_, id)) = self
            .deadlines
            .first()
            .filter(|(deadline, _)| *deadline <= now.steady)
        {
            self.advance(id, now, |call, turn| call.expire(turn));
        }
        self.counters.tick(now);
    }

    pub(super) fn next_wake(&self, now: Now) -> Option<Micros> {
        self.deadlines
            .first()
            .map(|(deadline, _)| *deadline)
            .into_iter()
            .chain(self.counters.next_wake(now))
            .min()
    }

    /// Whether there were any answers.
    fn deliver(&mut self, now: Now) -> bool {
        let any = !self.counters.answers.is_empty();
        while let Some(((id, index), result)) = self.counters.answers.pop_front() {
            self.advance(id, now, |call, turn| call.hear(index, result, turn));
        }
        any
    }

    fn advance(&mut self, id: usize, now: Now, event: impl FnOnce(&mut Call, &mut Turn)) {
        let Open {
            call,
            deadline,
            caller,
        } = &mut self.calls[id];
        event(
            call,
            &mut Turn {
                counters: &mut self.counters,
                id,
                deadline: *deadline,
                now,
            },
        );
        let caller = caller.take_if(|_| call.can_report());
        if caller.is_some() {
            self.deadlines.remove(&(*deadline, id));
        }
        if call.is_over() {
            let call = self.calls.remove(id).call;
            self.decided.extend(caller.map(|caller| (caller, call)));
        } else {
            self.decided
                .extend(caller.map(|caller| (caller, call.clone())));
        }
    }
}

/// The counters, while one call has its turn.
struct Turn<'a> {
    counters: &'a mut Counters,
    id: usize,
    deadline: Micros,
    now: Now,
}

impl Counting for Turn<'_> {
    fn knows_denied(&self, check: &Check) -> bool {
        self.counters
            .knows_denied(&check.key, &check.operation, self.now)
    }

    fn ask(
        &mut self,
        index: usize,
        check: &Check,
        operation: Operation,
    ) -> Option<Result<Answer, StoreError>> {
        let ask = Ask {
            operation,
            waiter: (self.id, index),
            deadline: self.deadline,
            terms: check.terms,
        };
        self.counters.ask(&check.key, ask, self.now)
    }

    fn owe(&mut self, key: &Key, operation: Operation, used: u64) {
        if matches!(operation.action, Action::GiveBack(_)) {
            self.counters.local.forgive(key, &operation, self.now.unix);
        }
        self.counters.owe(key, operation, used, self.now);
    }

    fn locally_too(&mut self, key: &Key, operation: &Operation) {
        self.locally(key, operation);
    }

    fn locally(&mut self, key: &Key, operation: &Operation) -> Verdict {
        self.counters.local.apply(key, operation, self.now.unix)
    }
}

#[cfg(test)]
impl<T> Core<T> {
    pub(super) fn open_calls(&self) -> impl Iterator<Item = (usize, &Call)> {
        self.calls.iter().map(|(id, open)| (id, &*open.call))
    }

    pub(super) fn has_callers(&self) -> bool {
        !self.deadlines.is_empty()
    }
}
