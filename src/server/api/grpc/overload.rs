//! Which calls a worker drops when it is offered more than it can answer in time. There is no I/O here.
//!
//! A queue that only grows makes every call late. So once most calls wait half their timeout before the worker
//! turns to them, it is overloaded, and takes only those that have hardly waited. Dropping the others costs little,
//! and keeps the queue short. A burst or a pause that the worker gets over by itself drops nothing.

use std::time::Duration;

use tokio::time::Instant;

/// The part of its timeout after which a call is late to start.
const LATE: f32 = 0.5;
/// An overload starts when most calls were late in a spell of at least this long, and this many.
const SPELL: Duration = Duration::from_millis(20);
const SPELL_CALLS: u32 = 64;
/// It ends when fewer than 1 in 100 calls were dropped for this long.
const CALM: Duration = Duration::from_millis(250);
/// The part of its timeout that a call may have waited in an overload. It waits several more times on its way to
/// the store and back, so the part is tuned until nine answers in ten take at most `PROMPT` of the timeout.
const FIRST_LEEWAY: f32 = 1.0 / 8.0;
const LEAST_LEEWAY: f32 = 1.0 / 64.0;
const PROMPT: f32 = 0.55;
const TUNING: Duration = Duration::from_millis(10);

pub(super) struct Backlog {
    /// `None` unless the worker is overloaded.
    leeway: Option<f32>,
    /// When a call was last late.
    behind: Option<Instant>,
    turns: Lateness,
    answers: Lateness,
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

/// How many calls there have been since some time, and how many of them were late.
#[derive(Clone, Copy)]
struct Lateness {
    since: Instant,
    calls: u32,
    late: u32,
}

impl Lateness {
    fn new(since: Instant) -> Self {
        Self { since, calls: 0, late: 0 }
    }

    fn count(&mut self, is_late: bool) {
        (self.calls, self.late) = (self.calls + 1, self.late + u32::from(is_late));
    }
}

impl Backlog {
    pub(super) fn new(now: Instant) -> Self {
        Self { leeway: None, behind: None, turns: Lateness::new(now), answers: Lateness::new(now) }
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.leeway.is_some()
    }

    /// The worker turns to a call. False means that it is dropped.
    pub(super) fn takes(&mut self, now: Instant, call: Timing) -> bool {
        let (Lateness { calls, late, .. }, spell) = (self.turns, now - self.turns.since);
        if spell >= CALM || (!self.is_overloaded() && spell >= SPELL && calls >= SPELL_CALLS) {
            let too_many = if self.is_overloaded() { calls / 100 } else { calls / 2 };
            // A spell that ended long ago says nothing about now.
            let is_overloaded = late > too_many && calls >= SPELL_CALLS && spell < 2 * CALM;
            self.leeway = is_overloaded.then(|| self.leeway.unwrap_or(FIRST_LEEWAY));
            self.turns = Lateness::new(now);
        }
        let is_late = call.spent(now) > self.leeway.unwrap_or(LATE);
        self.turns.count(is_late);
        self.behind = if is_late { Some(now) } else { self.behind };
        !(is_late && self.is_overloaded())
    }

    /// Work starts on a call that was taken, perhaps with many others.
    pub(super) fn started(&mut self, now: Instant, call: Timing) {
        self.behind = if call.spent(now) > LATE { Some(now) } else { self.behind };
    }

    /// Whether a call that ran out of time may have the worker to blame, and not the store.
    pub(super) fn has_delayed(&self, call: Timing) -> bool {
        self.is_overloaded() || self.behind.is_some_and(|behind| behind >= call.arrived)
    }

    pub(super) fn answered(&mut self, now: Instant, call: Timing) {
        let Some(leeway) = &mut self.leeway else { return };
        self.answers.count(call.spent(now) > PROMPT);
        if now - self.answers.since >= TUNING {
            let factor = if self.answers.late > self.answers.calls / 10 { 0.8 } else { 1.06 };
            *leeway = (*leeway * factor).clamp(LEAST_LEEWAY, LATE);
            self.answers = Lateness::new(now);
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
            Self { backlog: Backlog::new(now), arrival: now, now }
        }

        /// How many calls were answered in time, and how many dropped.
        fn offer(&mut self, calls: u32, gap: Duration) -> (u32, u32) {
            let (mut in_time, mut dropped) = (0, 0);
            for _ in 0..calls {
                self.arrival += gap;
                self.now = self.now.max(self.arrival);
                let call = Timing { arrived: self.arrival, timeout: TIMEOUT };
                if !self.backlog.takes(self.now, call) {
                    (self.now, dropped) = (self.now + COST / 10, dropped + 1);
                } else {
                    self.now += COST;
                    self.backlog.answered(self.now, call);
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
            assert_eq!(queue.offer(150, Duration::ZERO), (150, 0), "a burst is taken whole again");
        }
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
            let call = Timing { arrived: queue.now - TIMEOUT, timeout: TIMEOUT };
            assert!(queue.backlog.takes(queue.now, call) && queue.backlog.has_delayed(call));
        }
    }
}
