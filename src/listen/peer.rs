//! The state of each open connection, and the limit on their number.
//!
//! Connections may use all of the process's file descriptors but a reserve, which is for the store
//! and for files. A health probe looks like any other client, so a new connection is never
//! refused. Instead, the idlest connections are closed to make way for it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::metrics::{Metrics, Throttle};

/// The reserve is an eighth of the process's limit on open files, and at least this many.
const MIN_RESERVE: usize = 128;
/// Choosing what to close sorts every connection, so one in this many is closed at a time.
const EVICT_ONE_IN: usize = 16;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The client of one connection.
pub(crate) struct Peer {
    pub(super) shared: Arc<Shared>,
    /// This connection's part of [`Shared::unfinished_bytes`].
    pub(super) unfinished_bytes: AtomicUsize,
    pub(super) progress: Mutex<Progress>,
    evicted: CancellationToken,
}

/// What all connections share.
pub(super) struct Shared {
    /// The memory held by requests that have not fully arrived.
    pub unfinished_bytes: AtomicUsize,
    pub metrics: Arc<Metrics>,
}

/// How far a connection's socket has been read.
pub(super) struct Progress {
    /// The earliest time at which the bytes last read may have reached the socket.
    pub arrived: Instant,
    /// When they were read.
    pub read: Instant,
    /// Whether the socket has been found empty since `arrived`.
    pub is_drained: bool,
    pub requests: u64,
    /// The bytes read so far of the HTTP/2 preface, or of an HTTP/1.1 request's headers. `None`
    /// while neither is expected.
    pub head_bytes: Option<usize>,
}

/// When a request's headers came.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    /// The earliest time at which they may have reached the socket.
    pub earliest: Instant,
    pub read: Instant,
}

impl Peer {
    fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            unfinished_bytes: AtomicUsize::new(0),
            progress: Mutex::new(Progress {
                arrived: Instant::now(),
                read: Instant::now(),
                is_drained: true,
                requests: 0,
                head_bytes: Some(0),
            }),
            evicted: CancellationToken::new(),
        }
    }

    /// Notes that a request's headers have been read.
    pub(crate) fn on_request(&self) -> Arrival {
        let mut progress = self.progress.lock();
        progress.requests += 1;
        progress.head_bytes = None;
        Arrival {
            earliest: progress.arrived,
            read: progress.read,
        }
    }

    /// Notes that an HTTP/1.1 request has been answered, so the next bytes start a new one.
    pub(crate) fn on_response(&self) {
        self.progress.lock().head_bytes = Some(0);
    }

    /// Since when the socket has had unread bytes, if it may still have some.
    pub(crate) fn unread_since(&self) -> Option<Instant> {
        let progress = self.progress.lock();
        (!progress.is_drained).then_some(progress.arrived)
    }

    /// Completes when the connection must close to free its file descriptor.
    pub(crate) async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

/// Limits the open connections of all listeners together.
pub(crate) struct ConnectionLimit {
    max: usize,
    shared: Arc<Shared>,
    /// Keyed by each peer's address in memory.
    open: Mutex<HashMap<usize, Arc<Peer>>>,
    closed: Notify,
    logs: Throttle,
}

/// The right to keep one connection open.
pub(crate) struct Permit {
    limit: Arc<ConnectionLimit>,
    pub peer: Arc<Peer>,
}

impl ConnectionLimit {
    /// Also raises the process's soft limit on open files to its hard limit.
    pub(crate) fn new(metrics: Arc<Metrics>) -> io::Result<Arc<Self>> {
        let files = rlimit::increase_nofile_limit(u64::MAX)?;
        let files = usize::try_from(files).unwrap_or(usize::MAX);
        let reserve = MIN_RESERVE.max(files / 8);
        Ok(Arc::new(Self {
            max: files.saturating_sub(reserve).max(files / 4),
            shared: Arc::new(Shared {
                unfinished_bytes: AtomicUsize::new(0),
                metrics,
            }),
            open: Mutex::default(),
            closed: Notify::new(),
            logs: Throttle::default(),
        }))
    }

    /// At the limit, this evicts some connections and waits for one to close.
    pub(crate) async fn acquire(self: &Arc<Self>) -> Permit {
        loop {
            let closed = self.closed.notified();
            if let Some(peer) = self.add_or_evict() {
                let limit = self.clone();
                return Permit { limit, peer };
            }
            closed.await;
        }
    }

    fn add_or_evict(&self) -> Option<Arc<Peer>> {
        let mut open = self.open.lock();
        if open.len() >= self.max {
            self.evict_idlest(open.values().collect());
            return None;
        }
        let peer = Arc::new(Peer::new(self.shared.clone()));
        open.insert(Arc::as_ptr(&peer).addr(), peer.clone());
        Some(peer)
    }

    /// Those that never sent a request go first, then those that have been quiet for longest.
    fn evict_idlest(&self, mut peers: Vec<&Arc<Peer>>) {
        peers.sort_by_cached_key(|peer| {
            let progress = peer.progress.lock();
            (progress.requests > 0, progress.arrived)
        });
        peers.truncate(self.max.div_ceil(EVICT_ONE_IN));
        for peer in peers {
            if !peer.evicted.is_cancelled() {
                peer.evicted.cancel();
                self.shared.metrics.evicted_connections.add(1);
            }
        }
        if self.logs.admits(LOG_INTERVAL) {
            tracing::warn!(
                connections = self.max,
                "closing the idlest connections; raise the limit on open files"
            );
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let key = Arc::as_ptr(&self.peer).addr();
        self.limit.open.lock().remove(&key);
        self.limit.closed.notify_waiters();
    }
}
