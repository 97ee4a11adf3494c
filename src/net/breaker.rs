//! One server's breaker, and the task that keeps a link to it.
//!
//! Calls never dial. They wait for the first dial, and for the one after a hang-up. Once a dial or a ping has failed,
//! they fail at once until a dial succeeds. A call's own failure only brings the next ping forward.
//!
//! A link that is given up is not cut: the calls on it end by themselves. No more are added, which limits what a
//! frozen server runs when it thaws.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::outage::Outage;
use super::patience::patiently;
use super::pulse::Pulse;

/// Calls that may wait on one server at once. It bounds memory when their timeout is long.
pub(crate) const MAX_WAITING: usize = 16_384;
/// Finds a dead server while no calls flow, and keeps an idle connection from being closed.
const PING_PERIOD: Duration = Duration::from_secs(1);

/// How to reach one server. Errors are causes, in words for an operator.
pub(crate) trait Server: Send + Sync + 'static {
    /// The least time from the start of one dial to that of the next.
    const REDIAL_PERIOD: Duration = Duration::from_millis(100);
    type Link: Send + Sync + 'static;

    /// Ends by itself, with a link on which the server has answered.
    fn dial(&self) -> impl Future<Output = Result<Self::Link, String>> + Send;

    fn ping(&self, link: &Self::Link) -> impl Future<Output = Result<(), String>> + Send;

    /// Ends once `link` is of no more use although the server may be well, as after a hang-up. It may give the next.
    fn outlived(&self, _link: &Self::Link) -> impl Future<Output = Option<Self::Link>> + Send {
        std::future::pending()
    }

    /// Called each time that calls are left without a link.
    fn lost(&self) {}
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct NodeHealth {
    pub address: String,
    /// False while the node's breaker is open, so that calls for its keys fail at once, and while it is `refusing`.
    pub up: bool,
    /// It answers, but does not count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refusing: bool,
    /// Why it is not up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
}

/// The link or why the server is down, or `None` during a dial that calls wait for.
type Reach<L> = Option<Result<Arc<L>, Arc<str>>>;

pub(crate) struct Breaker<L> {
    keeper: Arc<Keeper<L>>,
    places: Semaphore,
    _task: AbortOnDropHandle<()>,
}

/// What a breaker shares with its task.
struct Keeper<L> {
    pulse: Arc<Pulse>,
    reach: watch::Sender<Reach<L>>,
    suspect: Notify,
}

impl<L: Send + Sync + 'static> Breaker<L> {
    /// Messages call the server "`kind` at `address`". It is down once a ping has waited for `patience`.
    pub(crate) fn start(
        kind: &'static str,
        address: String,
        server: impl Server<Link = L>,
        patience: Duration,
    ) -> Self {
        let pulse = Arc::new(Pulse::new(kind, address));
        let keeper = Arc::new(Keeper {
            pulse,
            reach: watch::Sender::new(None),
            suspect: Notify::new(),
        });
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.clone().keep(server, patience)));
        Self {
            keeper,
            places: Semaphore::new(MAX_WAITING),
            _task: task,
        }
    }

    /// The link, once any dial that calls wait for has ended, or why the server is down.
    pub(crate) async fn link(&self) -> Result<Arc<L>, Arc<str>> {
        let reach = self
            .keeper
            .reach
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|reach| reach.clone());
        reach.unwrap_or_else(|| Err(self.says("its worker has stopped")))
    }

    /// The link for one call, and that call's place among the [`MAX_WAITING`].
    pub(crate) async fn admit(
        &self,
        deadline: Instant,
    ) -> Result<(Arc<L>, SemaphorePermit<'_>), Arc<str>> {
        let place = self
            .places
            .try_acquire()
            .map_err(|_| self.says("too many calls are waiting"))?;
        let reach = self.keeper.reach.borrow().clone();
        let link = match reach {
            Some(link) => link,
            None => Box::pin(timeout_at(deadline, self.link()))
                .await
                .unwrap_or_else(|_| Err(self.says("no connection within the store timeout"))),
        };
        Ok((link?, place))
    }

    /// For a call that saw a sign of a hung or unready server.
    pub(crate) fn suspect(&self) {
        self.keeper.suspect.notify_one();
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(*self.keeper.reach.borrow(), Some(Err(_)))
    }

    pub(crate) fn health(&self) -> NodeHealth {
        let down = self.keeper.reach.borrow().clone().and_then(Result::err);
        let refusal = self
            .pulse()
            .refusal
            .lock()
            .clone()
            .filter(|_| down.is_none());
        let (refusing, error) = (refusal.is_some(), down.or(refusal));
        NodeHealth {
            address: self.pulse().address.clone(),
            up: error.is_none(),
            refusing,
            error,
        }
    }

    pub(crate) fn pulse(&self) -> &Arc<Pulse> {
        &self.keeper.pulse
    }

    /// Puts the server's name before `cause`.
    pub(crate) fn says(&self, cause: impl Display) -> Arc<str> {
        self.pulse().says(cause)
    }
}

impl<L> Keeper<L> {
    async fn keep<S: Server<Link = L>>(self: Arc<Self>, server: S, patience: Duration) {
        let mut outage = Outage::of(self.pulse.kind, self.pulse.address.clone());
        loop {
            let next_dial = Instant::now() + S::REDIAL_PERIOD;
            let mut next = server.dial().await.map(Some);
            while let Ok(Some(link)) = next {
                let link = Arc::new(link);
                self.reach.send_replace(Some(Ok(link.clone())));
                self.pulse.set_linked(true);
                outage.end();
                next = tokio::select! {
                    // A hang-up also fails the ping in flight, and is no outage.
                    biased;
                    replacement = server.outlived(&link) => Ok(replacement),
                    cause = self.first_failed_ping(&server, &link, patience) => Err(cause),
                };
            }
            self.pulse.set_linked(false);
            self.reach.send_replace(next.err().map(|cause| {
                outage.begin(&cause);
                Err(self.pulse.says(cause))
            }));
            server.lost();
            sleep_until(next_dial).await;
        }
    }

    async fn first_failed_ping(
        &self,
        server: &impl Server<Link = L>,
        link: &L,
        patience: Duration,
    ) -> String {
        loop {
            _ = timeout(PING_PERIOD, self.suspect.notified()).await;
            let answer = patiently(patience, server.ping(link)).await;
            if let Err(cause) = answer.unwrap_or_else(|| Err("it does not answer".into())) {
                return cause;
            }
        }
    }
}
