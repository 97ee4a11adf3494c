//! Which calls a worker drops when it is offered more than it can answer in time. There is no I/O here.
//!
//! A queue that only grows makes every call late. So once most calls wait half their timeout before the worker
//! turns to them, it is overloaded. It then takes only calls that have hardly waited, and only as many at once as it
//! can answer in half their timeout. Dropping the others costs little, and keeps every queue short. A burst or a
//! pause that the worker gets over by itself drops nothing.

use std::time::Duration;

use tokio::time::Instant;

/// Parts of a call's timeout: the wait that makes it late, the wait that drops it in an overload, and the time that
/// the worker then aims to take for it.
const LATE: f32 = 0.5;
const STALE: f32 = 0.25;
const AIM: f32 = 0.35;
/// An overload starts when most calls were late in a spell of at least this long, and this many.
const SPELL: Duration = Duration::from_millis(20);
const SPELL_CALLS: u32 = 64;
/// It ends when fewer than 1 in 100 calls were dropped for this long.
const CALM: Duration = Duration::from_millis(250);
/// How many calls an overloaded worker takes at once to begin with, and at least.
const FIRST_ROOM: f32 = 128.0;
const LEAST_ROOM: f32 = 2.0;

pub(super) struct Backlog {
    in_flight: u32,
    overload: Option<Overload>,
    /// When a call was last late.
    behind: Option<Instant>,
    /// Since when calls have been counted, how many, and how many of them were late or dropped.
    since: Instant,
    calls: u32,
    missed: u32,
}

struct Overload {
    began: Instant,
    /// How many calls may be in flight.
    room: f32,
}

/// When a call reached the socket, and how long its caller waits.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub arrived: Instant,
    pub timeout: Duration,
}

impl Timing {
    /// The part of the timeout that has passed.
    fn spent(self, now: Instant) -> f32 {
        (now - self.arrived).div_duration_f32(self.timeout)
    }
}

impl Backlog {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            in_flight: 0,
            overload: None,
            behind: None,
            since: now,
            calls: 0,
            missed: 0,
        }
    }

    fn is_overloaded(&self) -> bool {
        self.overload.is_some()
    }

    /// The worker turns to a call. Unless that is dropped, [`Self::ended`] must follow.
    pub(super) fn takes(&mut self, now: Instant, call: Timing) -> bool {
        self.judge_spell(now);
        let is_missed = match &self.overload {
            Some(overload) => call.spent(now) > STALE || self.in_flight as f32 >= overload.room,
            None => call.spent(now) > LATE,
        };
        (self.calls, self.missed) = (self.calls + 1, self.missed + u32::from(is_missed));
        self.behind = if is_missed { Some(now) } else { self.behind };
        let is_taken = !(is_missed && self.is_overloaded());
        self.in_flight += u32::from(is_taken);
        is_taken
    }

    fn judge_spell(&mut self, now: Instant) {
        let spell = now - self.since;
        if spell >= CALM || (!self.is_overloaded() && spell >= SPELL && self.calls >= SPELL_CALLS) {
            let too_many = if self.is_overloaded() {
                self.calls / 100
            } else {
                self.calls / 2
            };
            // A spell that ended long ago says nothing about now.
            let is_overloaded =
                self.missed > too_many && self.calls >= SPELL_CALLS && spell < 2 * CALM;
            let overload = self.overload.take().unwrap_or(Overload {
                began: now,
                room: FIRST_ROOM,
            });
            self.overload = is_overloaded.then_some(overload);
            (self.since, self.calls, self.missed) = (now, 0, 0);
        }
    }

    /// Work starts on a call that was taken, perhaps with many others.
    pub(super) fn started(&mut self, now: Instant, call: Timing) {
        self.behind = if call.spent(now) > LATE {
            Some(now)
        } else {
            self.behind
        };
    }

    /// Whether a call that ran out of time may have the worker to blame, and not the store.
    pub(super) fn has_delayed(&self, call: Timing) -> bool {
        self.is_overloaded() || self.behind.is_some_and(|behind| behind >= call.arrived)
    }

    /// A call that was `taken` then has been answered or reset.
    pub(super) fn ended(&mut self, now: Instant, taken: Instant, timeout: Duration) {
        self.in_flight -= 1;
        let Some(overload) = self
            .overload
            .as_mut()
            .filter(|overload| taken >= overload.began)
        else {
            return;
        };
        // A roomful of answers makes the room a quarter larger if they took no time, leaves it as it is if they took
        // the time aimed at, and makes it a quarter smaller if they took twice that.
        let slack = 1.0
            - Timing {
                arrived: taken,
                timeout,
            }
            .spent(now)
                / AIM;
        let is_used = self.in_flight as f32 >= overload.room / 4.0 - 1.0;
        overload.room += if slack < 0.0 || is_used {
            slack.max(-1.0) / 4.0
        } else {
            0.0
        };
        // Calls that are slow with no others in their way are waiting for the store, which is the failure policy's job.
        if overload.room < LEAST_ROOM {
            self.overload = None;
            (self.since, self.calls, self.missed) = (now, 0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(20);
    const COST: Duration = Duration::from_micros(100);

    /// One worker and its queue. An answer takes `COST`, and a drop a tenth of that.
    struct Queue {
        backlog: Backlog,
        arrival: Instant,
        now: Instant,
    }

    impl Queue {
        fn new() -> Self {
            let now = Instant::now();
            Self {
                backlog: Backlog::new(now),
                arrival: now,
                now,
            }
        }

        /// How many calls were answered in time, and how many dropped.
        fn offer(&mut self, calls: u32, gap: Duration) -> (u32, u32) {
            let (mut in_time, mut dropped) = (0, 0);
            for _ in 0..calls {
                self.arrival += gap;
                self.now = self.now.max(self.arrival);
                let call = Timing {
                    arrived: self.arrival,
                    timeout: TIMEOUT,
                };
                if !self.backlog.takes(self.now, call) {
                    (self.now, dropped) = (self.now + COST / 10, dropped + 1);
                } else {
                    self.now += COST;
                    self.backlog.ended(self.now, self.now - COST, TIMEOUT);
                    in_time += u32::from(self.now - self.arrival <= TIMEOUT);
                }
            }
            (in_time, dropped)
        }
    }

    #[test]
    fn an_overloaded_worker_keeps_answering_and_recovers() {
        // Each load lasts 2 s, in which the worker could answer 20,000 calls.
        for (calls, least) in [(21_000, 19_000), (30_000, 18_000), (60_000, 15_000)] {
            let mut queue = Queue::new();
            let (in_time, _) = queue.offer(calls, Duration::from_secs(2) / calls);
            assert!(in_time > least, "{in_time} of {calls}");
            queue.offer(3000, 2 * COST);
            assert_eq!(
                queue.offer(150, Duration::ZERO),
                (150, 0),
                "a burst is taken whole again"
            );
        }
    }

    #[test]
    fn a_slow_store_does_not_keep_a_worker_overloaded() {
        let mut queue = Queue::new();
        queue.offer(1000, COST / 3);
        assert!(queue.backlog.is_overloaded());
        // Each call now waits three quarters of its timeout, and there is always another.
        let (mut now, mut waiting) = (queue.now, std::collections::VecDeque::new());
        for _ in 0..10_000 {
            now += COST;
            while let Some(taken) = waiting.pop_front_if(|taken| now - *taken >= TIMEOUT * 3 / 4) {
                queue.backlog.ended(now, taken, TIMEOUT);
            }
            waiting.extend(
                queue
                    .backlog
                    .takes(
                        now,
                        Timing {
                            arrived: now,
                            timeout: TIMEOUT,
                        },
                    )
                    .then_some(now),
            );
        }
        assert_eq!(
            waiting.len(),
            150,
            "within a second, every call is taken again"
        );
    }

    #[test]
    fn bursts_and_a_few_slow_calls_drop_nothing() {
        let mut queue = Queue::new();
        for _ in 0..100 {
            assert_eq!(queue.offer(150, Duration::ZERO), (150, 0));
            queue.arrival += TIMEOUT;
        }
        for _ in 0..1000 {
            queue.now += TIMEOUT;
            let call = Timing {
                arrived: queue.now - TIMEOUT,
                timeout: TIMEOUT,
            };
            assert!(queue.backlog.takes(queue.now, call) && queue.backlog.has_delayed(call));
        }
    }
}
