//! File descriptors. Connections get all but a reserve, which is for the store and for files.
//!
//! A probe is a client like any other, so a new connection is never refused: older ones make room for it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Intake, Peer, Progress};
use crate::metrics::{Metrics, Throttle};

/// The reserve is an eighth of the process's limit, and at least this.
const LEAST_RESERVE: usize = 128;
/// Choosing whom to close looks at every connection, so one in this many is closed at a time.
const EVICT_ONE_IN: usize = 16;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Seats {
    count: usize,
    intake: Arc<Intake>,
    /// By the address of each peer in memory.
    taken: Mutex<HashMap<usize, Arc<Peer>>>,
    freed: Notify,
    logs: Throttle,
}

/// The right to keep one connection open.
pub(crate) struct Seat {
    seats: Arc<Seats>,
    pub peer: Arc<Peer>,
}

impl Seats {
    /// Raises the process's limit on open files as far as it may.
    pub(crate) fn new(metrics: Arc<Metrics>) -> io::Result<Arc<Self>> {
        let limit = usize::try_from(rlimit::increase_nofile_limit(u64::MAX)?).unwrap_or(usize::MAX);
        let count = limit
            .saturating_sub(LEAST_RESERVE.max(limit / 8))
            .max(limit / 4);
        let (held, taken, freed, logs) = Default::default();
        Ok(Arc::new(Self {
            count,
            intake: Arc::new(Intake { held, metrics }),
            taken,
            freed,
            logs,
        }))
    }

    /// If all are taken, waits until some connections have closed.
    pub(crate) async fn take(self: &Arc<Self>) -> Seat {
        loop {
            let freed = self.freed.notified();
            if let Some(peer) = self.take_or_evict() {
                return Seat {
                    seats: self.clone(),
                    peer,
                };
            }
            freed.await;
        }
    }

    fn take_or_evict(&self) -> Option<Arc<Peer>> {
        let mut taken = self.taken.lock();
        if taken.len() < self.count {
            let progress = Mutex::new(Progress {
                arrived: Instant::now(),
                was_empty: true,
                has_asked: false,
                head: Some(0),
            });
            let (held, evicted) = Default::default();
            let peer = Arc::new(Peer {
                intake: self.intake.clone(),
                held,
                progress,
                evicted,
            });
            taken.insert(Arc::as_ptr(&peer).addr(), peer.clone());
            return Some(peer);
        }
        // Those that never made a request go first, then those that have been quiet for longest.
        let mut peers: Vec<_> = taken.values().collect();
        peers.sort_by_cached_key(|peer| {
            let progress = peer.progress.lock();
            (progress.has_asked, progress.arrived)
        });
        for peer in peers
            .iter()
            .take(self.count.div_ceil(EVICT_ONE_IN))
            .filter(|peer| !peer.evicted.is_cancelled())
        {
            peer.evicted.cancel();
            self.intake.metrics.evicted_connections.add(1);
        }
        if self.logs.admits(LOG_INTERVAL) {
            tracing::warn!(
                connections = self.count,
                "closing the idlest connections; raise the limit on open files"
            );
        }
        None
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats
            .taken
            .lock()
            .remove(&Arc::as_ptr(&self.peer).addr());
        self.seats.freed.notify_waiters();
    }
}
