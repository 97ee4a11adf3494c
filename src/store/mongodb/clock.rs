//! The server's time, carried forward from its last `hello` by this machine's steady clock. Replicas then agree on
//! the time to within a round trip, whatever their own clocks say.

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::Millis;

/// What the server's clock showed at an instant.
pub(super) struct ServerClock(Mutex<(Instant, Millis)>);

impl ServerClock {
    /// `told` has just been received.
    pub(super) fn new(told: Millis) -> Self {
        Self(Mutex::new((Instant::now(), told)))
    }

    pub(super) fn now(&self) -> Millis {
        let (at, time) = *self.0.lock();
        time + at.elapsed().as_millis() as Millis
    }

    /// The server read its clock at some time since `asked`. An estimate that fits with that is kept, so that a slow
    /// reply does not set the clock back.
    pub(super) fn correct(&self, asked: Instant, told: Millis) {
        let (estimate, latest) = (self.now(), told + asked.elapsed().as_millis() as Millis + 1);
        if !(told..=latest).contains(&estimate) {
            *self.0.lock() = (Instant::now(), estimate.clamp(told, latest));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_follows_the_server_both_ways_but_not_a_slow_reply() {
        let (clock, asked) = (ServerClock::new(5000), Instant::now());
        tokio::time::advance(Duration::from_millis(200)).await;
        clock.correct(asked, 5001);
        assert_eq!(clock.now(), 5200);
        clock.correct(Instant::now(), 9000);
        assert_eq!(clock.now(), 9000);
        clock.correct(Instant::now(), 3000);
        assert_eq!(clock.now(), 3001);
    }
}
