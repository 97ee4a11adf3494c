//! Connections to one node, each lent to one transaction at a time. They are opened as they are needed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout};

use crate::store::redis::dial::{Address, Dialer};
use crate::store::redis::link::Link;
use crate::store::redis::node::MAX_WAITING;

/// The most connections for transactions, from one worker to one node.
const SEATS: usize = 32;
/// A connection that has been idle for longer may have been dropped by a firewall.
const MAX_IDLE: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    address: Address,
    dialer: Arc<Dialer>,
    /// For calls that wait for a seat.
    places: Semaphore,
    seats: Arc<Semaphore>,
    /// With the time of their last use, the latest last.
    idle: Mutex<Vec<(Link, Instant)>>,
}

/// Dropping it closes the connection.
pub(super) struct Lease {
    pub link: Link,
    pool: Arc<Pool>,
    _seat: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(address: Address, dialer: Arc<Dialer>) -> Arc<Self> {
        let (places, seats) = (Semaphore::new(MAX_WAITING), Arc::new(Semaphore::new(SEATS)));
        Arc::new(Self { address, dialer, places, seats, idle: Mutex::default() })
    }

    pub(super) async fn lease(self: Arc<Self>) -> Result<Lease, String> {
        let _place = self.places.try_acquire().map_err(|_| "too many calls are waiting")?;
        let seat = self.seats.clone().acquire_owned().await.map_err(|error| error.to_string())?;
        let pool = self.clone();
        let usable = |(link, used): &(Link, Instant)| !link.closed.is_cancelled() && used.elapsed() < MAX_IDLE;
        if let Some((link, _)) = std::iter::from_fn(|| self.idle.lock().pop()).find(usable) {
            return Ok(Lease { link, pool, _seat: seat });
        }
        // A dial may take longer than a call can wait. It then serves a later call.
        let (caller, dialled) = oneshot::channel();
        tokio::spawn(async move {
            let link = pool.dialer.dial(&pool.address).await;
            if let Err(Ok(lease)) = caller.send(link.map(|link| Lease { link, pool, _seat: seat })) {
                lease.release();
            }
        });
        dialled.await.map_err(|_| "its worker has stopped")?
    }
}

impl Lease {
    pub(super) fn release(self) {
        self.pool.idle.lock().push((self.link, Instant::now()));
    }

    /// After a timeout. Closing every such connection would add a storm of dials to an overload.
    pub(super) async fn release_if_answered(self) {
        if let Ok(Ok(_)) = timeout(self.pool.dialer.patience, self.link.ask(&redis::cmd("PING"))).await {
            self.release();
        }
    }
}
