//! Connections to one node, each lent to one transaction at a time. They are opened as they are needed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use crate::net::{Address, patiently};
use crate::store::redis::greeter::{Greeter, step};
use crate::store::redis::link::RedisLink;

/// The most connections for transactions, from one worker to one node.
const SEATS: usize = 32;
/// A connection that has been idle for longer may have been dropped by a firewall.
const MAX_IDLE: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    address: Address,
    greeter: Arc<Greeter>,
    seats: Arc<Semaphore>,
    /// With the time of their last use, the latest last.
    idle: Mutex<Vec<(RedisLink, Instant)>>,
}

/// Dropping it closes the connection.
pub(super) struct Lease {
    pub link: RedisLink,
    pool: Arc<Pool>,
    _seat: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(address: Address, greeter: Arc<Greeter>) -> Arc<Self> {
        Arc::new(Self {
            address,
            greeter,
            seats: Arc::new(Semaphore::new(SEATS)),
            idle: Mutex::default(),
        })
    }

    /// A connection with another password than `shared`, the node's own, may soon be closed, and is not lent again.
    pub(super) async fn lease(self: Arc<Self>, shared: &RedisLink) -> Result<Lease, String> {
        let seat = self
            .seats
            .clone()
            .acquire_owned()
            .await
            .map_err(|error| error.to_string())?;
        let pool = self.clone();
        let usable = |(link, used): &(RedisLink, Instant)| {
            *link.password.lock() == *shared.password.lock()
                && !link.pipe.closed.is_cancelled()
                && used.elapsed() < MAX_IDLE
        };
        if let Some((link, _)) = std::iter::from_fn(|| self.idle.lock().pop()).find(usable) {
            return Ok(Lease {
                link,
                pool,
                _seat: seat,
            });
        }
        // A dial may take longer than a call can wait. It then serves a later call.
        let (caller, dialled) = oneshot::channel();
        tokio::spawn(async move {
            let link = pool.greeter.dial(&pool.address).await;
            if let Err(Ok(lease)) = caller.send(link.map(|link| Lease {
                link,
                pool,
                _seat: seat,
            })) {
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
        if let Some(Ok(())) = patiently(
            self.pool.greeter.patience,
            step(&self.link, "PING", &redis::cmd("PING")),
        )
        .await
        {
            self.release();
        }
    }
}
