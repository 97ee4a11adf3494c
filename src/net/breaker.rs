//! A circuit breaker for one server, and the task that keeps a connection to it.
//!
//! Calls never dial. They wait for the first dial, and for the one after a hang-up. Once a dial or
//! a ping has failed, the breaker is open: calls fail at once until a dial succeeds. A call's own
//! failure does not open it, and only brings the next ping forward.
//!
//! When the breaker opens, the calls already on the connection run to their deadlines. No more are
//! added, which limits how much a frozen server runs when it thaws.
//!
//! A server can also answer pings and yet refuse to count. Calls note its error replies in its
//! [`NodeStatus`], where the store's health check reads them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::outage::Outage;
use super::timeout::lag_aware_timeout;

/// The most calls that may wait on one server. It bounds memory when their timeout is long.
pub(crate) const MAX_WAITING: usize = 16_384;
/// Pings find a dead server while no calls flow, and keep an idle connection from being closed.
const PING_PERIOD: Duration = Duration::from_secs(1);

/// How to reach one server. Each error is a cause, in words for an operator.
pub(crate) trait Server: Send + Sync + 'static {
    /// The least time from the start of one dial to the start of the next.
    const REDIAL_PERIOD: Duration = Duration::from_millis(100);
    type Connection: Send + Sync + 'static;

    /// Opens a connection on which the server has answered. It must time out by itself.
    fn dial(&self) -> impl Future<Output = Result<Self::Connection, String>> + Send;

    fn ping(
        &self,
        connection: &Self::Connection,
    ) -> impl Future<Output = Result<(), String>> + Send;

    /// Waits until the connection is of no more use although the server may be well, as after a
    /// hang-up. It may return a replacement; otherwise the breaker dials again.
    fn until_stale(
        &self,
        _connection: &Self::Connection,
    ) -> impl Future<Output = Option<Self::Connection>> + Send {
        std::future::pending()
    }

    /// Called each time that calls are left without a connection.
    fn on_disconnect(&self) {}
}

/// One server, as `/health` and the metrics show it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct NodeHealth {
    pub address: String,
    /// False while the node's breaker is open, and while it is `refusing`.
    pub up: bool,
    /// It answers pings, but does not count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refusing: bool,
    /// Why it is not up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
}

/// Gives calls a connection of type `C` to one server, or says at once why there is none.
pub(crate) struct Breaker<C> {
    shared: Arc<Shared<C>>,
    /// One for each call that may wait on the server.
    permits: Semaphore,
    _task: AbortOnDropHandle<()>,
}

/// What a breaker shares with its task.
struct Shared<C> {
    status: Arc<NodeStatus>,
    state: watch::Sender<State<C>>,
    ping_now: Notify,
}

enum State<C> {
    /// Calls wait for the dial to end.
    Connecting,
    Up(Arc<C>),
    /// The breaker is open, for this reason.
    Down(Arc<str>),
}

impl<C> State<C> {
    /// What a call gets in this state, or `None` if it must wait.
    fn outcome(&self) -> Option<Result<Arc<C>, Arc<str>>> {
        match self {
            Self::Connecting => None,
            Self::Up(connection) => Some(Ok(connection.clone())),
            Self::Down(cause) => Some(Err(cause.clone())),
        }
    }
}

impl<C: Send + Sync + 'static> Breaker<C> {
    /// Starts dialling in the background. Messages call the server "`kind` at `address`".
    pub(crate) fn start(
        kind: &'static str,
        address: String,
        server: impl Server<Connection = C>,
        ping_timeout: Duration,
    ) -> Self {
        let shared = Arc::new(Shared {
            status: Arc::new(NodeStatus::new(kind, address)),
            state: watch::Sender::new(State::Connecting),
            ping_now: Notify::new(),
        });
        let task = tokio::spawn(shared.clone().stay_connected(server, ping_timeout));
        Self {
            shared,
            permits: Semaphore::new(MAX_WAITING),
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// The connection, or why the server is down. It waits for a dial that is under way.
    pub(crate) async fn connection(&self) -> Result<Arc<C>, Arc<str>> {
        let mut states = self.shared.state.subscribe();
        let state = states
            .wait_for(|state| !matches!(state, State::Connecting))
            .await;
        let outcome = state.ok().and_then(|state| state.outcome());
        outcome.unwrap_or_else(|| Err(self.message("its worker has stopped")))
    }

    /// The connection for one call, and the permit that the call holds while it waits.
    pub(crate) async fn admit(
        &self,
        deadline: Instant,
    ) -> Result<(Arc<C>, SemaphorePermit<'_>), Arc<str>> {
        let permit = self
            .permits
            .try_acquire()
            .map_err(|_| self.message("too many calls are waiting"))?;
        let outcome = self.shared.state.borrow().outcome();
        let connection = match outcome {
            Some(outcome) => outcome?,
            // Boxed, so that this rare wait does not enlarge every call's future.
            None => Box::pin(timeout_at(deadline, self.connection()))
                .await
                .map_err(|_| self.message("no connection within the store timeout"))??,
        };
        Ok((connection, permit))
    }

    /// Brings the next ping forward, after a call saw a sign of a hung or unready server.
    pub(crate) fn ping_now(&self) {
        self.shared.ping_now.notify_one();
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(*self.shared.state.borrow(), State::Down(_))
    }

    pub(crate) fn health(&self) -> NodeHealth {
        let down = self.shared.state.borrow().outcome().and_then(Result::err);
        let refusal = self.status().refusal.lock().clone();
        NodeHealth {
            address: self.status().address.clone(),
            up: down.is_none() && refusal.is_none(),
            refusing: down.is_none() && refusal.is_some(),
            error: down.or(refusal),
        }
    }

    pub(crate) fn status(&self) -> &Arc<NodeStatus> {
        &self.shared.status
    }

    /// Puts the server's name before `cause`.
    pub(crate) fn message(&self, cause: impl Display) -> Arc<str> {
        self.status().message(cause)
    }
}

impl<C> Shared<C> {
    /// The breaker's task: dials, pings until the connection fails, and dials again.
    async fn stay_connected<S: Server<Connection = C>>(
        self: Arc<Self>,
        server: S,
        ping_timeout: Duration,
    ) {
        let mut outage = Outage::of(self.status.kind, self.status.address.clone());
        loop {
            let next_dial = Instant::now() + S::REDIAL_PERIOD;
            let mut next = server.dial().await.map(Some);
            while let Ok(Some(connection)) = next {
                let connection = Arc::new(connection);
                self.state.send_replace(State::Up(connection.clone()));
                self.status.set_connected();
                outage.end();
                next = tokio::select! {
                    // A hang-up also fails the ping in flight, and is no outage.
                    biased;
                    replacement = server.until_stale(&connection) => Ok(replacement),
                    cause = self.until_ping_fails(&server, &connection, ping_timeout) => Err(cause),
                };
            }
            self.status.set_disconnected();
            let state = match next.err() {
                Some(cause) => {
                    outage.begin(&cause);
                    State::Down(self.status.message(cause))
                }
                None => State::Connecting,
            };
            self.state.send_replace(state);
            server.on_disconnect();
            sleep_until(next_dial).await;
        }
    }

    /// Pings every [`PING_PERIOD`], and returns the cause of the first failure.
    async fn until_ping_fails(
        &self,
        server: &impl Server<Connection = C>,
        connection: &C,
        ping_timeout: Duration,
    ) -> String {
        loop {
            _ = timeout(PING_PERIOD, self.ping_now.notified()).await;
            match lag_aware_timeout(ping_timeout, server.ping(connection)).await {
                Some(Ok(())) => {}
                Some(Err(cause)) => return cause,
                None => return "it does not answer".into(),
            }
        }
    }
}

/// Where the cause of an error reply lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// With the server, so the next call will fail too.
    Server,
    /// Perhaps only with one key, or one moment.
    Unclear,
}

/// An error reply that a call got.
#[derive(Clone, Debug)]
pub(crate) struct ErrorReply {
    pub cause: String,
    pub fault: Fault,
}

/// What calls, the breaker and the store's health check tell each other about one server.
pub(crate) struct NodeStatus {
    /// What messages call this sort of server, such as `Redis`.
    pub kind: &'static str,
    pub address: String,
    /// Why the server refuses to count. Set by the health check after an error reply.
    pub refusal: Mutex<Option<Arc<str>>>,
    /// The worst error reply that the health check has yet to see.
    error_reply: Mutex<Option<ErrorReply>>,
    /// 0 while there is no connection.
    connection_id: AtomicU64,
}

impl NodeStatus {
    fn new(kind: &'static str, address: String) -> Self {
        Self {
            kind,
            address,
            refusal: Mutex::default(),
            error_reply: Mutex::default(),
            connection_id: AtomicU64::new(0),
        }
    }

    /// A number that no other connection of this process has, or `None` while disconnected.
    pub(crate) fn connection_id(&self) -> Option<u64> {
        Some(self.connection_id.load(Relaxed)).filter(|&id| id != 0)
    }

    fn set_connected(&self) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        self.connection_id
            .store(NEXT_ID.fetch_add(1, Relaxed), Relaxed);
    }

    fn set_disconnected(&self) {
        self.connection_id.store(0, Relaxed);
    }

    /// Notes an error reply for the health check, and returns its cause with the server's name.
    pub(crate) fn note_error(&self, cause: impl Display, fault: Fault) -> Arc<str> {
        let mut noted = self.error_reply.lock();
        if fault == Fault::Server
            || noted
                .as_ref()
                .is_none_or(|noted| noted.fault == Fault::Unclear)
        {
            *noted = Some(ErrorReply {
                cause: cause.to_string(),
                fault,
            });
        }
        self.message(cause)
    }

    /// The worst error reply since this was last called.
    pub(crate) fn take_error(&self) -> Option<ErrorReply> {
        self.error_reply.lock().take()
    }

    /// Puts the server's name before `cause`.
    pub(crate) fn message(&self, cause: impl Display) -> Arc<str> {
        format!("{} at {}: {cause}", self.kind, self.address).into()
    }
}
