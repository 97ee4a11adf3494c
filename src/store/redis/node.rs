//! One server: its connection and its breaker.
//!
//! Calls never dial. While a task of the node's own dials for the first time, or after a hang-up, calls wait
//! for it. Once a dial has failed or the server has gone silent, they fail at once until a dial succeeds.

mod keeper;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use redis::{Cmd, ServerError, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use self::keeper::Keeper;
use super::dial::{Address, Dialer};
use super::link::Link;
use super::refusal::{Failure, classify, has_code, means_unready};
use crate::store::{NodeHealth, StoreError};

/// Calls that may wait on one node at once. It bounds memory when the store timeout is long.
pub(super) const MAX_WAITING: usize = 16_384;

#[derive(Clone)]
enum State {
    Dialling,
    Up(Arc<Link>),
    Down(Arc<str>),
}

pub(super) struct Node {
    pub address: Address,
    /// As in `Redis at host:6379`.
    name: String,
    state: watch::Receiver<State>,
    waiting: AtomicUsize,
    _keeper: AbortOnDropHandle<()>,
}

impl Node {
    /// `doubt` is raised when the node goes down, since its keys may then move. With `check_role`, a replica
    /// counts as down from the start; otherwise only once it has refused a write.
    pub(super) fn start(address: Address, dialer: Arc<Dialer>, doubt: Arc<Notify>, check_role: bool) -> Arc<Self> {
        let name = format!("{} at {address}", dialer.kind);
        let (publish, state) = watch::channel(State::Dialling);
        let keeper = Keeper { address: address.clone(), name: name.clone(), dialer, publish, doubt };
        let keeper = AbortOnDropHandle::new(tokio::spawn(keeper.run(check_role)));
        Arc::new(Self { address, name, state, waiting: AtomicUsize::new(0), _keeper: keeper })
    }

    /// The connection, once any first dial has ended, or why the node is down.
    pub(super) async fn link(&self) -> Result<Arc<Link>, Arc<str>> {
        let mut state = self.state.borrow().clone();
        if matches!(state, State::Dialling) {
            let mut changes = self.state.clone();
            let dialled = Box::pin(changes.wait_for(|state| !matches!(state, State::Dialling))).await;
            state = dialled.map_or(State::Dialling, |state| state.clone());
        }
        match state {
            State::Up(link) => Ok(link),
            State::Down(cause) => Err(cause),
            State::Dialling => Err("the runtime that kept the connection has stopped".into()),
        }
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), State::Down(_))
    }

    pub(super) fn health(&self) -> NodeHealth {
        let error = if let State::Down(cause) = &*self.state.borrow() { Some(cause.clone()) } else { None };
        NodeHealth { address: self.address.label(), up: error.is_none(), error }
    }

    /// Sends a command once, after ASKING if `asking`.
    pub(super) async fn send(&self, command: &Cmd, asking: bool, deadline: Instant) -> Result<Value, Failure> {
        let _place = Place::take(&self.waiting)
            .ok_or_else(|| StoreError::NotApplied(self.says("too many calls are waiting")))?;
        let mut used = None;
        let exchange = async {
            let link = used.insert(self.link().await.map_err(StoreError::NotApplied)?);
            let reply = if asking {
                Box::pin(link.ask_pair(&redis::cmd("ASKING"), command)).await.map(|(_, reply)| reply)
            } else {
                link.ask(command).await
            };
            match reply {
                Ok(Value::ServerError(error)) => Err(self.refused(link, &error)),
                Ok(reply) => Ok(reply),
                Err(_) => Err(StoreError::PerhapsApplied(self.says("the connection broke")).into()),
            }
        };
        timeout_at(deadline, exchange).await.unwrap_or_else(|_| {
            Err(Failure::Store(match used {
                Some(link) => {
                    link.suspect.notify_one();
                    StoreError::PerhapsApplied(self.says("no answer within the store timeout"))
                }
                None => StoreError::NotApplied(self.says("no connection within the store timeout")),
            }))
        })
    }

    pub(super) fn refused(&self, link: &Link, error: &ServerError) -> Failure {
        if has_code(error, "READONLY") {
            link.demoted.notify_one();
        } else if means_unready(error) {
            link.suspect.notify_one();
        }
        classify(error, &self.name)
    }

    pub(super) fn says(&self, cause: &str) -> Arc<str> {
        format!("{}: {cause}", self.name).into()
    }
}

/// One of a node's [`MAX_WAITING`] places.
struct Place<'a>(&'a AtomicUsize);

impl<'a> Place<'a> {
    fn take(waiting: &'a AtomicUsize) -> Option<Self> {
        let place = Self(waiting);
        (waiting.fetch_add(1, Ordering::Relaxed) < MAX_WAITING).then_some(place)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
