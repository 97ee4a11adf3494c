//! Waiting for a server, without taking this process's own delays for the server's silence.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

const LEAST: Duration = Duration::from_millis(250);
const SLICES: u32 = 10;

/// How long a server may leave a ping unanswered before it counts as down.
pub(crate) fn patience(call_timeout: Duration) -> Duration {
    call_timeout.max(LEAST)
}

/// Gives `None` once `reply` has had `limit` to arrive.
///
/// The wait is cut into slices. One that ends late shows that this thread was too busy to send or read, so it counts
/// for a fifth. A thread that is always late still finds a dead server, after five times as many slices.
pub(crate) async fn patiently<T>(limit: Duration, reply: impl Future<Output = T>) -> Option<T> {
    let (mut reply, slice, mut fifths) = (pin!(reply), limit / SLICES, 0);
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

    /// How many turns a thread that gets one every `gap` has to hear a reply in.
    async fn turns(gap: Duration) -> u32 {
        let (mut wait, mut turns) = (pin!(patiently(LEAST, pending::<()>())), 0);
        while poll_fn(|context| Poll::Ready(wait.as_mut().poll(context).is_pending())).await {
            tokio::time::advance(gap).await;
            turns += 1;
        }
        turns
    }

    #[tokio::test(start_paused = true)]
    async fn a_punctual_thread_waits_the_limit_and_a_late_one_gets_fifty_turns() {
        assert_eq!(turns(Duration::from_millis(1)).await, 250);
        assert_eq!(turns(2 * LEAST).await, 50);
    }
}
