//! One worker's open calls, joined to its [`Counters`].
//!
//! This is all of a worker that is not I/O. Its owner starts calls, sends the store calls that it
//! hands out, and tells it their results and the time. The runtime does that with a real store and
//! a timer, and the simulation with fake ones.

use std::collections::BTreeSet;
use std::time::Duration;

use slab::Slab;

use super::call::{Call, Context};
use crate::counters::{CallId, Counters, StoreCall};
use crate::model::{Now, SteadyTime};

/// `T` is the way back to a caller.
pub(crate) struct OpenCalls<T> {
    /// A call stays until the store has answered all its operations, which may be after its reply.
    calls: Slab<OpenCall<T>>,
    next_serial: u32,
    /// Of the calls that have no reply yet.
    deadlines: BTreeSet<(SteadyTime, CallId)>,
    pub counters: Counters,
    /// The calls whose replies can be made.
    pub decided: Vec<(T, Box<Call>)>,
}

struct OpenCall<T> {
    id: CallId,
    call: Box<Call>,
    deadline: SteadyTime,
    /// `None` once it has its reply.
    caller: Option<T>,
}

pub(crate) enum Started {
    /// The call needed no store.
    Decided(Box<Call>),
    /// It will be put in `decided`, by its deadline.
    Open(CallId),
}

impl<T> OpenCalls<T> {
    pub(crate) fn new(counters: Counters) -> Self {
        Self {
            calls: Slab::new(),
            next_serial: 0,
            deadlines: BTreeSet::new(),
            counters,
            decided: Vec::new(),
        }
    }

    /// `caller` is called only if the call has to wait.
    pub(crate) fn start(
        &mut self,
        mut call: Box<Call>,
        deadline: SteadyTime,
        now: Now,
        caller: impl FnOnce() -> T,
    ) -> Started {
        let id = CallId {
            slot: self.calls.vacant_key() as u32,
            serial: self.next_serial,
        };
        self.next_serial = self.next_serial.wrapping_add(1);
        call.start(&mut Context {
            counters: &mut self.counters,
            id,
            deadline,
            now,
        });
        if call.is_over() {
            return Started::Decided(call);
        }
        self.calls.insert(OpenCall {
            id,
            call,
            deadline,
            caller: Some(caller()),
        });
        self.deadlines.insert((deadline, id));
        Started::Open(id)
    }

    /// The caller has left without its answer. `reply` is that answer, if it was on its way.
    pub(crate) fn cancel(&mut self, id: CallId, reply: Option<Box<Call>>, now: Now) {
        if self.is_open(id) {
            self.advance(id, now, Call::cancel);
        } else if let Some(mut call) = reply {
            let deadline = now.steady;
            call.cancel(&mut Context {
                counters: &mut self.counters,
                id,
                deadline,
                now,
            });
        }
    }

    /// The next store call to make, if any. Its result goes to `counters`.
    pub(crate) fn next_store_call(&mut self, now: Now) -> Option<StoreCall> {
        loop {
            self.deliver_events(now);
            let call = self.counters.next_store_call(now);
            if call.is_some() || self.counters.events.is_empty() {
                return call;
            }
        }
    }

    /// Tells the calls what has come from the store.
    pub(crate) fn deliver_events(&mut self, now: Now) {
        while let Some((ticket, event)) = self.counters.events.pop_front() {
            if self.is_open(ticket.call) {
                self.advance(ticket.call, now, |call, context| {
                    call.hear(ticket, event, context)
                });
            }
        }
    }

    /// Does what the passing of time calls for. An answer that is here counts, even if it is late.
    pub(crate) fn tick(&mut self, now: Now) {
        self.deliver_events(now);
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= now.steady
        {
            self.advance(id, now, Call::expire);
        }
        self.counters.tick(now);
    }

    /// Gives every call that waits for its reply more time, up to the `latest` for its caller.
    pub(crate) fn postpone(&mut self, by: Duration, latest: impl Fn(&T) -> SteadyTime) {
        self.deadlines.clear();
        for (_, open) in &mut self.calls {
            if let Some(caller) = &open.caller {
                open.deadline = latest(caller).min(open.deadline + by);
                self.deadlines.insert((open.deadline, open.id));
            }
        }
        for ask in self.counters.queued_asks() {
            if let Some(open) = self.calls.get(ask.ticket.call.slot as usize) {
                ask.deadline = open.deadline;
            }
        }
    }

    /// When `tick` next has work.
    pub(crate) fn next_wake(&self, now: Now) -> Option<SteadyTime> {
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        deadline
            .into_iter()
            .chain(self.counters.next_wake(now))
            .min()
    }

    fn is_open(&self, id: CallId) -> bool {
        self.calls
            .get(id.slot as usize)
            .is_some_and(|open| open.id == id)
    }

    fn advance(&mut self, id: CallId, now: Now, event: impl FnOnce(&mut Call, &mut Context)) {
        let open = &mut self.calls[id.slot as usize];
        let deadline = open.deadline;
        event(
            &mut open.call,
            &mut Context {
                counters: &mut self.counters,
                id,
                deadline,
                now,
            },
        );
        let caller = open.caller.take_if(|_| open.call.can_reply());
        if caller.is_some() {
            self.deadlines.remove(&(deadline, id));
        }
        if open.call.is_over() {
            let call = self.calls.remove(id.slot as usize).call;
            self.decided.extend(caller.map(|caller| (caller, call)));
        } else {
            self.decided
                .extend(caller.map(|caller| (caller, open.call.clone())));
        }
    }

    #[cfg(test)]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (CallId, &Call)> {
        self.calls.iter().map(|(_, open)| (open.id, &*open.call))
    }
}
