//! Timeouts for deciding that a server is down.
//!
//! A plain timeout also fires when this process is too busy to read the reply, and would then take
//! a healthy server for a dead one. [`lag_aware_timeout`] notices that its own thread is lagging,
//! and waits longer.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

const MIN_PING_TIMEOUT: Duration = Duration::from_millis(250);
const SLICES: u32 = 10;

/// How long a server may leave a ping unanswered before it counts as down.
pub(crate) fn ping_timeout(call_timeout: Duration) -> Duration {
    call_timeout.max(MIN_PING_TIMEOUT)
}

/// Awaits `reply`, or returns `None` once it has had `limit` to arrive.
///
/// The wait is cut into ten slices. A slice that ends late shows that this thread was too busy to
/// send or read, so it counts as only a fifth of one. A thread that is always late still finds a
/// dead server, after 50 slices.
pub(crate) async fn lag_aware_timeout<T>(
    limit: Duration,
    reply: impl Future<Output = T>,
) -> Option<T> {
    let mut reply = pin!(reply);
    let slice = limit / SLICES;
    let mut fifths = 0;
    while fifths < 5 * SLICES {
        let start = Instant::now();
        if let Ok(reply) = timeout(slice, &mut reply).await {
            return Some(reply);
        }
        fifths += if start.elapsed() < 2 * slice { 5 } else { 1 };
    }
    None
}

#[cfg(test)]
mod tests {
    use std::future::{pending, poll_fn};
    use std::task::Poll;

    use super::*;

    /// How many times a thread that runs once every `gap` gets to poll for the reply.
    async fn turns(gap: Duration) -> u32 {
        let mut wait = pin!(lag_aware_timeout(MIN_PING_TIMEOUT, pending::<()>()));
        let mut turns = 0;
        while poll_fn(|context| Poll::Ready(wait.as_mut().poll(context).is_pending())).await {
            tokio::time::advance(gap).await;
            turns += 1;
        }
        turns
    }

    #[tokio::test(start_paused = true)]
    async fn a_punctual_thread_waits_the_limit_and_a_late_one_gets_fifty_turns() {
        assert_eq!(turns(Duration::from_millis(1)).await, 250);
        assert_eq!(turns(2 * MIN_PING_TIMEOUT).await, 50);
    }
}
