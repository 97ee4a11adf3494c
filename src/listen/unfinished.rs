//! The memory and the time that a request may take to arrive. One that arrives whole never comes here.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::Peer;
use crate::metrics::DropCause;

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MAX_HELD: usize = 128 << 20;
const MAX_HELD_BY_ONE: usize = 32 << 20;
/// The last quarter of [`MAX_HELD`] is for connections that hold no more than this, so that usual requests get
/// through while a few connections hold all that they can.
const MODEST: usize = 64 << 10;

/// Why weir stopped waiting for the rest of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unarrived {
    #[error("the request stopped arriving for {} s", LONGEST_PAUSE.as_secs())]
    Stalled,
    #[error("unfinished requests may hold {} MiB, and one connection's {} MiB", MAX_HELD >> 20, MAX_HELD_BY_ONE >> 20)]
    NoRoom,
}

/// A request of which more is awaited. Dropping it frees its share of the memory.
pub(super) struct Unfinished {
    peer: Arc<Peer>,
    held: usize,
    pause: Pin<Box<Sleep>>,
}

impl Unfinished {
    pub(super) fn new(peer: &Arc<Peer>) -> Self {
        Self {
            peer: peer.clone(),
            held: 0,
            pause: Box::pin(sleep(LONGEST_PAUSE)),
        }
    }

    /// Call this whenever there is nothing to read, with the `bytes` that the request holds by now.
    pub(super) fn poll(&mut self, bytes: usize, context: &mut Context<'_>) -> Poll<Unarrived> {
        let why = match self.hold(bytes) {
            Ok(()) => self
                .pause
                .as_mut()
                .poll(context)
                .map(|()| Unarrived::Stalled),
            Err(why) => Poll::Ready(why),
        };
        // A connection that never spoke had no call to lose.
        if why.is_ready() && bytes > 0 {
            self.peer
                .intake
                .metrics
                .dropped(DropCause::Unfinished)
                .add(1);
        }
        why
    }

    /// Any change in `bytes` shows that the request is still arriving.
    pub(super) fn hold(&mut self, bytes: usize) -> Result<(), Unarrived> {
        if bytes == self.held {
            return Ok(());
        }
        self.pause.as_mut().reset(Instant::now() + LONGEST_PAUSE);
        let has_grown = bytes > self.held;
        let (by_all, by_peer) = self.account(bytes);
        let room = if by_peer <= MODEST {
            MAX_HELD
        } else {
            MAX_HELD / 4 * 3
        };
        if has_grown && (by_all > room || by_peer > MAX_HELD_BY_ONE) {
            self.account(0);
            return Err(Unarrived::NoRoom);
        }
        Ok(())
    }

    /// Gives what all connections hold afterwards, and what this one does.
    fn account(&mut self, bytes: usize) -> (usize, usize) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.held, bytes));
        let totals = [&self.peer.intake.held, &self.peer.held];
        totals
            .map(|total| total.fetch_add(change, Relaxed).wrapping_add(change))
            .into()
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.account(0);
    }
}
