//! Load shedding: which calls a worker drops when it is offered more than it can answer in time.
//!
//! A queue that only grows makes every call late. So once most calls wait half their timeout before
//! the worker reads them, the worker is overloaded. It then accepts only calls that have hardly
//! waited, up to a concurrency limit that adapts to how fast it answers. Dropping the others costs
//! little, and keeps every queue short. A burst or a pause that the worker recovers from by itself
//! drops nothing.
//!
//! Envoy admits the request of a dropped call. That is harmless for a client within its limit, so
//! two kinds of call go first: one whose very message was denied last time, and a settle.
//!
//! There is no I/O here: the caller passes the time in.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::RandomState;
use memchr::memmem::Finder;
use tokio::time::Instant;

use super::timeout::deadline_after;
use crate::rules::SETTLE;

/// A call is late once it has waited this share of its timeout.
const LATE_SHARE: f32 = 0.5;
/// During an overload, a call is dropped once it has waited this share of its timeout.
const DROP_SHARE: f32 = 0.25;
/// The same for a call that was denied last time.
const DENIED_DROP_SHARE: f32 = 0.75;
/// The same when most calls are such. The queue then stays that long, and needs room for a pause:
/// once callers give up, their resets must be read too, and the worker may never catch up.
const DENIED_FLOOD_DROP_SHARE: f32 = 0.4;
/// The concurrency limit aims to have calls answered in this share of their timeout.
const TARGET_SHARE: f32 = 0.35;
/// An overload starts when most calls were late in a sample of at least this length and size.
const MIN_SAMPLE_TIME: Duration = Duration::from_millis(20);
const MIN_SAMPLE_CALLS: u32 = 64;
/// A call that has waited this share has no time left for the store. It cuts the sample short.
const EXPIRED_SHARE: f32 = 0.75;
/// How long a sample waits for enough calls.
const MAX_SAMPLE_TIME: Duration = Duration::from_millis(250);
/// An overload ends when at most 1 call in 100 was dropped for this long.
const RECOVERY_TIME: Duration = Duration::from_millis(100);
const INITIAL_CONCURRENCY: f32 = 128.0;
const MIN_CONCURRENCY: f32 = 2.0;
/// Denied messages are remembered in buckets of four, so that two seldom push each other out.
const DENIAL_BUCKETS: usize = 16_384;

/// A hash of a call's message.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    fn bucket(self) -> usize {
        self.0 as usize % DENIAL_BUCKETS
    }

    /// Never 0, which marks an empty place.
    fn tag(self) -> u16 {
        ((self.0 >> 48) as u16).max(1)
    }
}

/// How much is lost by dropping a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    Usual,
    /// Dropping it would admit a spent or blocked client, and denying it seldom needs the store.
    DeniedBefore,
    /// Dropping it would leave a slot taken, or a cost uncharged. It counts however late it is.
    Settle,
}

pub(super) struct OverloadControl {
    in_flight: u32,
    /// `Some` while the worker is overloaded.
    overload: Option<Overload>,
    /// When a call was last late or dropped.
    last_late: Option<Instant>,
    sample: Sample,
    /// The tags of messages that were denied. It only ranks calls, so a clash decides nothing.
    denied: Box<[[u16; 4]]>,
    hasher: RandomState,
    settle_key: Finder<'static>,
}

struct Overload {
    began: Instant,
    /// How many calls may be in flight.
    concurrency_limit: f32,
}

/// The calls since the worker's state was last judged.
struct Sample {
    began: Instant,
    calls: u32,
    /// Those that were late or, during an overload, dropped.
    missed: u32,
    denied_before: u32,
}

impl Sample {
    fn new(began: Instant) -> Self {
        Self {
            began,
            calls: 0,
            missed: 0,
            denied_before: 0,
        }
    }

    fn denied_drop_share(&self) -> f32 {
        if self.denied_before > self.calls.max(MIN_SAMPLE_CALLS) / 2 {
            DENIED_FLOOD_DROP_SHARE
        } else {
            DENIED_DROP_SHARE
        }
    }
}

/// When a call reached the socket, and how long its caller waits.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub arrived: Instant,
    pub timeout: Duration,
}

impl Timing {
    /// When to stop waiting for the store.
    pub(super) fn deadline(self) -> Option<Instant> {
        deadline_after(self.arrived, self.timeout)
    }

    /// The share of the timeout that has passed.
    fn spent(self, now: Instant) -> f32 {
        (now - self.arrived).div_duration_f32(self.timeout)
    }
}

impl OverloadControl {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            in_flight: 0,
            overload: None,
            last_late: None,
            sample: Sample::new(now),
            denied: vec![[0; 4]; DENIAL_BUCKETS].into(),
            hasher: RandomState::default(),
            settle_key: Finder::new(SETTLE),
        }
    }

    pub(super) fn fingerprint(&self, message: &[u8]) -> Fingerprint {
        Fingerprint(self.hasher.hash_one(message))
    }

    /// Ranks a call without decoding its message.
    pub(super) fn priority(&self, message: &[u8], fingerprint: Fingerprint) -> Priority {
        if self.settle_key.find(message).is_some() {
            Priority::Settle
        } else if self.denied[fingerprint.bucket()].contains(&fingerprint.tag()) {
            Priority::DeniedBefore
        } else {
            Priority::Usual
        }
    }

    /// Notes how a message was answered.
    pub(super) fn remember(&mut self, fingerprint: Fingerprint, is_denied: bool) {
        let bucket = &mut self.denied[fingerprint.bucket()];
        let place = bucket.iter().position(|&tag| tag == fingerprint.tag());
        if is_denied {
            // It moves to the front. If it is new, the one denied longest ago makes way.
            bucket[..=place.unwrap_or(3)].rotate_right(1);
            bucket[0] = fingerprint.tag();
        } else if let Some(place) = place {
            bucket[place] = 0;
        }
    }

    fn is_overloaded(&self) -> bool {
        self.overload.is_some()
    }

    /// Whether to serve a call that the worker has just read. If so, [`Self::finish`] must follow.
    pub(super) fn try_accept(&mut self, now: Instant, call: Timing, priority: Priority) -> bool {
        self.judge_sample(now, call);
        let is_missed = match &self.overload {
            Some(overload) => {
                call.spent(now) > DROP_SHARE || self.in_flight as f32 >= overload.concurrency_limit
            }
            None => call.spent(now) > LATE_SHARE,
        };
        self.sample.calls += 1;
        self.sample.denied_before += u32::from(priority == Priority::DeniedBefore);
        if is_missed {
            self.sample.missed += 1;
            self.last_late = Some(now);
            let goes_first = match priority {
                Priority::Usual => false,
                Priority::DeniedBefore => call.spent(now) <= self.sample.denied_drop_share(),
                Priority::Settle => true,
            };
            if self.is_overloaded() && !goes_first {
                return false;
            }
        }
        self.in_flight += 1;
        true
    }

    /// Once the sample is complete, starts or ends an overload by it, and begins the next sample.
    fn judge_sample(&mut self, now: Instant, next: Timing) {
        let Sample { calls, missed, .. } = self.sample;
        let age = now - self.sample.began;
        let has_enough_calls = calls >= MIN_SAMPLE_CALLS;
        let is_long_enough = match self.overload {
            Some(_) => age >= RECOVERY_TIME,
            None => age >= MIN_SAMPLE_TIME || next.spent(now) > EXPIRED_SHARE,
        };
        let is_complete = age >= MAX_SAMPLE_TIME || (is_long_enough && has_enough_calls);
        if !is_complete {
            return;
        }
        let tolerated = match self.overload {
            Some(_) => calls / 100,
            None => calls / 2,
        };
        // An older sample was followed by silence, and says nothing about now.
        let is_recent = age < 2 * MAX_SAMPLE_TIME;
        if missed > tolerated && has_enough_calls && is_recent {
            self.overload.get_or_insert(Overload {
                began: now,
                concurrency_limit: INITIAL_CONCURRENCY,
            });
        } else {
            self.overload = None;
        }
        self.sample = Sample::new(now);
    }

    /// Notes that a call is still waiting for the worker.
    pub(super) fn observe_wait(&mut self, now: Instant, call: Timing) {
        if call.spent(now) > LATE_SHARE {
            self.last_late = Some(now);
        }
    }

    /// Whether the worker, and not the store, may be why a call ran out of time. `lag` is how long
    /// it was held up during the call.
    pub(super) fn may_have_delayed(&self, call: Timing, lag: Duration) -> bool {
        self.is_overloaded()
            || self.last_late.is_some_and(|late| late >= call.arrived)
            || lag.div_duration_f32(call.timeout) > LATE_SHARE
    }

    /// Notes that a call has been answered or reset, and adapts the concurrency limit to its speed.
    pub(super) fn finish(&mut self, now: Instant, accepted: Instant, timeout: Duration) {
        self.in_flight -= 1;
        let Some(overload) = &mut self.overload else {
            return;
        };
        if accepted < overload.began {
            return;
        }
        // `slack` is 1 for an instant reply, 0 for one on target, and -1 for one that took twice
        // as long or more. Each reply moves the limit by a quarter of that, so a round of replies
        // moves it by up to 25%.
        let spent = (now - accepted).div_duration_f32(timeout);
        let slack = (1.0 - spent / TARGET_SHARE).max(-1.0);
        // A limit that is mostly unused must not go on growing.
        let is_in_use = self.in_flight as f32 >= overload.concurrency_limit / 4.0 - 1.0;
        if slack < 0.0 || is_in_use {
            overload.concurrency_limit += slack / 4.0;
        }
        // Calls that are slow with no others in their way are waiting for the store. That is for
        // the failure policy to handle.
        if overload.concurrency_limit < MIN_CONCURRENCY {
            self.overload = None;
            self.sample = Sample::new(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(20);
    const COST: Duration = Duration::from_micros(100);

    fn arrived_at(arrived: Instant) -> Timing {
        Timing {
            arrived,
            timeout: TIMEOUT,
        }
    }

    /// One worker and its queue. An answer takes `COST`, and a drop a tenth of that.
    struct Queue {
        control: OverloadControl,
        priority: Priority,
        arrival: Instant,
        now: Instant,
    }

    impl Queue {
        fn new() -> Self {
            let now = Instant::now();
            Self {
                control: OverloadControl::new(now),
                priority: Priority::Usual,
                arrival: now,
                now,
            }
        }

        /// Returns how many calls were answered in time, and how many were dropped.
        fn offer(&mut self, calls: u32, gap: Duration) -> (u32, u32) {
            let mut in_time = 0;
            let mut dropped = 0;
            for _ in 0..calls {
                self.arrival += gap;
                self.now = self.now.max(self.arrival);
                if self
                    .control
                    .try_accept(self.now, arrived_at(self.arrival), self.priority)
                {
                    self.now += COST;
                    self.control.finish(self.now, self.now - COST, TIMEOUT);
                    in_time += u32::from(self.now - self.arrival <= TIMEOUT);
                } else {
                    self.now += COST / 10;
                    dropped += 1;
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
                "a whole burst is accepted again"
            );
        }
    }

    #[test]
    fn an_overload_is_found_before_any_answer_is_late() {
        for speed in [1.1, 1.5, 3.0] {
            let (in_time, dropped) = Queue::new().offer(5000, COST.div_f32(speed));
            assert_eq!(in_time + dropped, 5000, "at {speed} times its speed");
        }
    }

    #[test]
    fn settles_and_calls_that_were_denied_go_first() {
        let mut queue = Queue::new();
        queue.offer(1000, COST / 3);
        let Queue { control, now, .. } = &mut queue;
        let mut accepts = |message: &[u8], waited: Duration, is_denied: bool| {
            let fingerprint = control.fingerprint(message);
            let priority = control.priority(message, fingerprint);
            control.remember(fingerprint, is_denied);
            control.try_accept(*now, arrived_at(*now - waited), priority)
        };
        let late = TIMEOUT * 2 / 3;
        assert!(!accepts(b"alice", late, true));
        assert!(accepts(b"alice", late, true));
        assert!(!accepts(b"alice", TIMEOUT, true), "nobody waits for it");
        assert!(accepts(b"alice", late, false));
        assert!(
            !accepts(b"alice", late, false),
            "it has been admitted since"
        );
        assert!(accepts(b"bob weir.settle 7", 2 * TIMEOUT, false));
    }

    #[test]
    fn a_flood_of_denied_calls_keeps_the_queue_under_half_a_timeout() {
        let mut queue = Queue::new();
        queue.priority = Priority::DeniedBefore;
        queue.offer(3000, COST * 2 / 3);
        for _ in 0..100 {
            let (in_time, _) = queue.offer(150, COST * 2 / 3);
            assert!(in_time > 50, "{in_time}");
        }
        assert!(queue.now - queue.arrival < TIMEOUT / 2);
    }

    #[test]
    fn thousands_of_denied_messages_keep_their_priority() {
        let mut control = OverloadControl::new(Instant::now());
        let messages = || (0..10_000).map(|user| format!("user {user}").into_bytes());
        for message in messages() {
            control.remember(control.fingerprint(&message), true);
        }
        let priority = |message: Vec<u8>| control.priority(&message, control.fingerprint(&message));
        let forgotten = messages().map(priority).filter(|&it| it == Priority::Usual);
        assert!(forgotten.count() < 100);
    }

    #[test]
    fn a_slow_store_does_not_keep_a_worker_overloaded() {
        let mut queue = Queue::new();
        queue.offer(1000, COST / 3);
        assert!(queue.control.is_overloaded());
        // Each call now waits three quarters of its timeout, and there is always another.
        let mut now = queue.now;
        let mut waiting = VecDeque::new();
        for _ in 0..10_000 {
            now += COST;
            while let Some(accepted) = waiting.pop_front_if(|at| now - *at >= TIMEOUT * 3 / 4) {
                queue.control.finish(now, accepted, TIMEOUT);
            }
            if queue
                .control
                .try_accept(now, arrived_at(now), Priority::Usual)
            {
                waiting.push_back(now);
            }
        }
        assert_eq!(
            waiting.len(),
            150,
            "within a second, every call is accepted again"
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
            let call = arrived_at(queue.now - TIMEOUT);
            assert!(queue.control.try_accept(queue.now, call, Priority::Usual));
            assert!(queue.control.may_have_delayed(call, Duration::ZERO));
        }
    }
}
