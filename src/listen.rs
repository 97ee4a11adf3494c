//! What clients may take of the process before their requests are whole: file descriptors, memory and time.
//!
//! No client can take so much of one that another client, a probe or the store goes without.

mod body;
pub(crate) mod handshake;
pub(crate) mod listener;
mod seats;
mod socket;
mod unfinished;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub(crate) use body::{ArrivingBody, PREFIX_BYTES};
pub(crate) use seats::{Seat, Seats};
pub(crate) use socket::WatchedSocket;
pub(crate) use unfinished::Unarrived;

use crate::metrics::Metrics;

/// What all connections share.
struct Intake {
    /// The bytes that unfinished requests hold.
    held: AtomicUsize,
    metrics: Arc<Metrics>,
}

/// The client of one connection.
pub(crate) struct Peer {
    intake: Arc<Intake>,
    /// This connection's part of [`Intake::held`].
    held: AtomicUsize,
    progress: Mutex<Progress>,
    /// Cancelled when the connection must give up its file descriptor.
    evicted: CancellationToken,
}

struct Progress {
    /// When the oldest of the bytes that were last read reached the socket.
    arrived: Instant,
    /// Whether the socket has been found empty since then.
    was_empty: bool,
    has_asked: bool,
    /// The bytes so far of HTTP/2's preface or of an HTTP/1.1 request's head, while one may be on its way.
    head: Option<usize>,
}

impl Peer {
    /// Call this when a request's head is whole. It says since when that may have been waiting for the worker.
    pub(crate) fn has_asked(&self) -> Instant {
        let mut progress = self.progress.lock();
        (progress.has_asked, progress.head) = (true, None);
        progress.arrived
    }

    /// Since when the worker has not got to the end of what this client has sent.
    pub(crate) fn unread_since(&self) -> Option<Instant> {
        let progress = self.progress.lock();
        (!progress.was_empty).then_some(progress.arrived)
    }

    /// For HTTP/1.1: whatever arrives next is a new request's head.
    pub(crate) fn was_answered(&self) {
        self.progress.lock().head = Some(0);
    }

    pub(crate) async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}
