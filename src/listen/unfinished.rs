//! The limits on the memory and the time that a request may take while it arrives.
//!
//! A reader that finds nothing to read creates an [`UnfinishedRequest`], which counts the bytes
//! held so far and times the pause. A request that arrives in one piece never needs one.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::Peer;
use crate::metrics::DropCause;

const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_TOTAL_BYTES: usize = 128 << 20;
const MAX_CONNECTION_BYTES: usize = 32 << 20;
/// The last quarter of [`MAX_TOTAL_BYTES`] is reserved for connections that hold no more than
/// this. So ordinary requests get through while a few connections hold all that they can.
const SMALL_CONNECTION_BYTES: usize = 64 << 10;

/// Why weir stopped waiting for the rest of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("the request stopped arriving for {} s", MAX_PAUSE.as_secs())]
    Stalled,
    #[error(
        "unfinished requests may hold {} MiB, and one connection's {} MiB",
        MAX_TOTAL_BYTES >> 20,
        MAX_CONNECTION_BYTES >> 20
    )]
    MemoryLimit,
}

/// A request that has not fully arrived. Dropping it frees its share of the memory limits.
pub(super) struct UnfinishedRequest {
    peer: Arc<Peer>,
    bytes: usize,
    pause: Pin<Box<Sleep>>,
}

/// The bytes that unfinished requests hold.
struct Held {
    total: usize,
    by_connection: usize,
}

impl UnfinishedRequest {
    pub(super) fn new(peer: &Arc<Peer>) -> Self {
        Self {
            peer: peer.clone(),
            bytes: 0,
            pause: Box::pin(sleep(MAX_PAUSE)),
        }
    }

    /// Call this whenever there is nothing to read, with the bytes that the request holds by now.
    /// It is ready when the request must be given up.
    pub(super) fn poll(&mut self, bytes: usize, context: &mut Context<'_>) -> Poll<ReadError> {
        let error = match self.reserve(bytes) {
            Err(error) => error,
            Ok(()) => {
                ready!(self.pause.as_mut().poll(context));
                ReadError::Stalled
            }
        };
        // A connection that never sent a byte had no call to drop.
        if bytes > 0 {
            let metrics = &self.peer.shared.metrics;
            metrics.dropped(DropCause::Unfinished).add(1);
        }
        Poll::Ready(error)
    }

    /// Counts `bytes` against the memory limits. Any change in them restarts the pause's timer.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<(), ReadError> {
        if bytes == self.bytes {
            return Ok(());
        }
        self.pause.as_mut().reset(Instant::now() + MAX_PAUSE);
        let has_grown = bytes > self.bytes;
        let held = self.resize(bytes);
        let max_total = if held.by_connection <= SMALL_CONNECTION_BYTES {
            MAX_TOTAL_BYTES
        } else {
            MAX_TOTAL_BYTES / 4 * 3
        };
        if has_grown && (held.total > max_total || held.by_connection > MAX_CONNECTION_BYTES) {
            self.resize(0);
            return Err(ReadError::MemoryLimit);
        }
        Ok(())
    }

    fn resize(&mut self, bytes: usize) -> Held {
        // When the request shrinks this wraps around, and adding it subtracts.
        let change = bytes.wrapping_sub(self.bytes);
        self.bytes = bytes;
        let total = self.peer.shared.unfinished_bytes.fetch_add(change, Relaxed);
        let by_connection = self.peer.unfinished_bytes.fetch_add(change, Relaxed);
        Held {
            total: total.wrapping_add(change),
            by_connection: by_connection.wrapping_add(change),
        }
    }
}

impl Drop for UnfinishedRequest {
    fn drop(&mut self) {
        self.resize(0);
    }
}
