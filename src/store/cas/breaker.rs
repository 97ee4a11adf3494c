//! One server's breaker, and the task that keeps it connected.
//!
//! Calls never dial. They wait for the first dial, and for the one after a hang-up. Once a dial or a ping has
//! failed, they fail at once until a dial succeeds. A call's own failure only brings the next ping forward.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::store::redis::outage::Outage;
use crate::store::{NodeHealth, StoreError};

/// Calls that may wait on one server at once. It bounds memory when the store timeout is long.
pub(super) const MAX_WAITING: usize = 16_384;
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const LEAST_PATIENCE: Duration = Duration::from_millis(250);

/// How to reach one server. Errors are causes, in words for an operator.
pub(super) trait Server: Send + Sync + 'static {
    const KIND: &'static str;
    /// The least time from the start of one dial to that of the next.
    const REDIAL_PERIOD: Duration;
    type Link: Send + Sync + 'static;

    fn address(&self) -> String;

    /// Ends by itself, with a link on which the server has answered.
    fn dial(&self, patience: Duration) -> impl Future<Output = Result<Self::Link, String>> + Send;

    fn ping(link: &Self::Link) -> impl Future<Output = Result<(), String>> + Send;

    /// Ends once the link is known to be closed, which need not mean that the server is down.
    fn hung_up(link: &Self::Link) -> impl Future<Output = ()> + Send;
}

/// Why a call failed, and so whether its write may have been applied.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The server, or the queue before it, declined a command.
    Refused(String),
    /// What became of the last command is unknown.
    Lost(String),
    Key(StoreError),
}

/// What a call is given: the link, and a flag to raise before it sends a write.
pub(super) struct Turn<L> {
    pub link: Arc<L>,
    pub writing: bool,
}

/// `None` while dialling.
type Status<L> = Option<Result<Arc<L>, Arc<str>>>;

pub(super) struct Breaker<S: Server> {
    address: String,
    status: watch::Receiver<Status<S::Link>>,
    suspect: Arc<Notify>,
    places: Semaphore,
    _keeper: AbortOnDropHandle<()>,
}

impl<S: Server> Breaker<S> {
    pub(super) fn start(server: S, store_timeout: Duration) -> Self {
        let (address, suspect) = (server.address(), Arc::<Notify>::default());
        let (publish, status) = watch::channel(None);
        let keeper = tokio::spawn(keep(server, publish, suspect.clone(), store_timeout.max(LEAST_PATIENCE)));
        Self { address, status, suspect, places: Semaphore::new(MAX_WAITING), _keeper: AbortOnDropHandle::new(keeper) }
    }

    /// The link, once any dial that calls wait for has ended, or why the server is down.
    pub(super) async fn link(&self) -> Result<Arc<S::Link>, Arc<str>> {
        if let Some(status) = &*self.status.borrow() {
            return status.clone();
        }
        let mut changes = self.status.clone();
        let status = Box::pin(changes.wait_for(Option::is_some)).await.ok().and_then(|status| status.clone());
        status.unwrap_or_else(|| Err(says::<S>(&self.address, "its worker has stopped")))
    }

    /// Runs `exchange` on the link until `deadline`, and classifies its failure.
    pub(super) async fn call<T>(
        &self,
        deadline: Instant,
        exchange: impl AsyncFnOnce(&mut Turn<S::Link>) -> Result<T, Fault>,
    ) -> Result<T, StoreError> {
        let says = |cause: &str| says::<S>(&self.address, cause);
        let _place =
            self.places.try_acquire().map_err(|_| StoreError::NotApplied(says("too many calls are waiting")))?;
        let link = timeout_at(deadline, self.link()).await;
        let link = link.unwrap_or_else(|_| Err(says("no connection within the store timeout")));
        let mut turn = Turn { link: link.map_err(StoreError::NotApplied)?, writing: false };
        let outcome = timeout_at(deadline, exchange(&mut turn)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(Fault::Lost("no answer within the store timeout".into())));
        outcome.map_err(|fault| match fault {
            Fault::Key(error) => error,
            Fault::Refused(cause) => StoreError::NotApplied(says(&cause)),
            Fault::Lost(cause) => {
                self.suspect.notify_one();
                if turn.writing {
                    StoreError::PerhapsApplied(says(&cause))
                } else {
                    StoreError::NotApplied(says(&cause))
                }
            }
        })
    }

    pub(super) fn health(&self) -> NodeHealth {
        let error = self.status.borrow().clone().and_then(Result::err);
        NodeHealth { address: self.address.clone(), up: error.is_none(), error }
    }
}

fn says<S: Server>(address: &str, cause: &str) -> Arc<str> {
    format!("{} at {address}: {cause}", S::KIND).into()
}

async fn keep<S: Server>(server: S, publish: watch::Sender<Status<S::Link>>, suspect: Arc<Notify>, patience: Duration) {
    let mut outage = Outage::of(S::KIND, server.address());
    loop {
        let next_dial = Instant::now() + S::REDIAL_PERIOD;
        let failure = match server.dial(patience).await.map(Arc::new) {
            Ok(link) => {
                publish.send_replace(Some(Ok(link.clone())));
                outage.end();
                tokio::select! {
                    biased;
                    () = S::hung_up(&link) => None,
                    cause = first_failed_ping::<S>(&link, &suspect, patience) => Some(cause),
                }
            }
            Err(cause) => Some(cause),
        };
        publish.send_replace(failure.map(|cause| {
            outage.begin(&cause);
            Err(says::<S>(&server.address(), &cause))
        }));
        sleep_until(next_dial).await;
    }
}

async fn first_failed_ping<S: Server>(link: &S::Link, suspect: &Notify, patience: Duration) -> String {
    loop {
        let _ = timeout(QUIET_PERIOD, suspect.notified()).await;
        let mut ping = pin!(S::ping(link));
        // One stall of this process can use up one of the two waits, but not both.
        let answer = match timeout(patience / 2, &mut ping).await {
            Err(_) => timeout(patience / 2, ping).await,
            answer => answer,
        };
        if let Err(cause) = answer.unwrap_or_else(|_| Err("it does not answer".into())) {
            return cause;
        }
    }
}
