//! One Redis server behind its breaker, and the reasons to leave a connection that still works: the server has
//! become a replica, or its name now leads elsewhere.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ServerError, Value, cmd, from_redis_value};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::greeter::{Greeter, step};
use super::link::{RedisLink, pack};
use super::refusal::{Setback, classify, has_code, is_unknown_command, means_unready};
use crate::net::{Address, Breaker, HostPort, Server, patiently};
use crate::store::{StoreError, unanswered};

const PASSWORD_PERIOD: Duration = Duration::from_secs(1);
const LOOKUP_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct RedisNode {
    pub address: Address,
    pub breaker: Breaker<RedisLink>,
}

impl RedisNode {
    /// `doubt` is raised when the node goes down, since its keys may then move. With `check_role`, a replica
    /// counts as down from the start; otherwise only once it has refused a write.
    pub(super) fn start(
        address: Address,
        greeter: Arc<Greeter>,
        doubt: Arc<Notify>,
        check_role: bool,
    ) -> Arc<Self> {
        let Greeter { kind, patience, .. } = *greeter;
        let server = RedisServer {
            address: address.clone(),
            greeter,
            doubt,
            check_role,
            demoted: false.into(),
        };
        Arc::new(Self {
            breaker: Breaker::start(kind, address.label(), server, patience),
            address,
        })
    }

    /// Sends a command once, after ASKING if `asking`.
    pub(super) async fn send(
        &self,
        command: impl Fn(&mut Vec<u8>),
        asking: bool,
        deadline: Instant,
    ) -> Result<Value, Setback> {
        let (link, _place) = self
            .breaker
            .admit(deadline)
            .await
            .map_err(StoreError::NotApplied)?;
        match link
            .ask(command, asking, Some(deadline))
            .await
            .map_err(|why| unanswered(&self.breaker, why))?
        {
            Value::ServerError(error) => Err(self.refused(&link, &error)),
            reply => Ok(reply),
        }
    }

    /// As `send`, for a command on one key that weir can do without. If the server or its ACL does not allow it, that
    /// is a [`StoreError::Key`], and not held against the node. `WRONGTYPE` is a reply like any other.
    pub(super) async fn attempt(
        &self,
        command: &str,
        key: &str,
        asking: bool,
        deadline: Instant,
    ) -> Result<Value, Setback> {
        let (link, _place) = self
            .breaker
            .admit(deadline)
            .await
            .map_err(StoreError::NotApplied)?;
        let write = |out: &mut Vec<u8>| pack(out, 2, [command, key].map(str::as_bytes));
        match link
            .ask(write, asking, Some(deadline))
            .await
            .map_err(|why| unanswered(&self.breaker, why))?
        {
            Value::ServerError(error) if has_code(&error, "NOPERM") => Err(StoreError::Key(
                self.breaker
                    .says("the ACL denies this user its keys (NOPERM)"),
            )
            .into()),
            Value::ServerError(error) if is_unknown_command(&error) => Err(StoreError::Key(
                self.breaker
                    .says(format_args!("it does not know {command}")),
            )
            .into()),
            Value::ServerError(error) if !has_code(&error, "WRONGTYPE") => {
                Err(self.refused(&link, &error))
            }
            reply => Ok(reply),
        }
    }

    pub(super) fn refused(&self, link: &RedisLink, error: &ServerError) -> Setback {
        if has_code(error, "READONLY") {
            link.demoted.notify_one();
        } else if means_unready(error) {
            self.breaker.suspect();
        }
        classify(error, |cause, certain| {
            self.breaker.pulse().rebuffed(cause, certain)
        })
    }
}

/// Where to find a node that the one at `source` names. A node that has no name for another means its own host.
pub(super) fn neighbour(source: &Address, mut named: HostPort) -> Address {
    if let ("" | "?", Address::Tcp(own)) = (named.host.as_str(), source) {
        named.host.clone_from(&own.host);
    }
    Address::Tcp(named)
}

/// Logs, once for each node, that it refuses TIME.
pub(super) fn tell_of_own_clock(node: &str) {
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if TOLD.lock().insert(node.into()) {
        tracing::warn!(
            node,
            "Redis refuses TIME, so each replica counts by its own clock; keep those clocks in step"
        );
    }
}

struct RedisServer {
    address: Address,
    greeter: Arc<Greeter>,
    doubt: Arc<Notify>,
    check_role: bool,
    /// Whether the last link ended on READONLY. The address may lead to the new master, by DNS or a load balancer.
    demoted: AtomicBool,
}

impl RedisServer {
    async fn dial_master(&self) -> Result<RedisLink, String> {
        // A name may lead to a master and its replicas, so repeated dials must not all end at its first address.
        let mut dialer = self.greeter.dialer.clone();
        dialer.shuffle = true;
        let link = dialer
            .dial(&self.address, |dialled| self.greeter.greet(dialled))
            .await?;
        // Unlike ROLE and INFO, HELLO is open to every ACL user.
        match patiently(self.greeter.patience, link.ask_all(&[cmd("HELLO")], None))
            .await
            .ok_or("it does not answer")?
        {
            Ok(hello) if hello.iter().any(is_replica) => Err("it is a replica (READONLY)".into()),
            Ok(_) => Ok(link),
            // A proxy that hangs up on HELLO has no role to check.
            Err(_) => self.greeter.dial(&self.address).await,
        }
    }

    /// Logs in again whenever the password file has changed, since a server closes a connection whose token has run
    /// out. It never ends.
    async fn follow_password(&self, link: &RedisLink) {
        let mut warned = false;
        loop {
            sleep(PASSWORD_PERIOD).await;
            if self.greeter.password() == *link.password.lock() {
                continue;
            }
            // A proxy may log a connection out for a wrong password, so a spare one tries it first.
            let outcome = match self.greeter.dial(&self.address).await {
                Err(cause) if cause.contains("refused AUTH") => Err(cause),
                _ => self.greeter.log_in(link).await,
            };
            if let (Err(cause), false) =
                (&outcome, std::mem::replace(&mut warned, outcome.is_err()))
            {
                let node = self.address.label();
                tracing::warn!(
                    node,
                    cause,
                    "the new password does not work yet; the connection keeps its old login"
                );
            }
        }
    }

    /// Ends with a new connection, once the host's name no longer leads to where `link` goes.
    async fn follow_name(&self, link: &RedisLink) -> Option<RedisLink> {
        let (Address::Tcp(host), Some(peer)) = (&self.address, link.pipe.peer) else {
            return None;
        };
        loop {
            sleep(LOOKUP_PERIOD).await;
            if self
                .greeter
                .dialer
                .resolve(host)
                .await
                .is_ok_and(|peers| !peers.contains(&peer))
                && let Ok(link) = self.dial_master().await
            {
                return Some(link);
            }
        }
    }
}

impl Server for RedisServer {
    type Link = RedisLink;

    async fn dial(&self) -> Result<RedisLink, String> {
        let check_role = self.check_role || self.demoted.load(Relaxed);
        let link = if check_role {
            self.dial_master().await
        } else {
            self.greeter.dial(&self.address).await
        };
        link.inspect(|_| self.demoted.store(false, Relaxed))
    }

    async fn ping(&self, link: &RedisLink) -> Result<(), String> {
        step(link, "PING", &cmd("PING")).await
    }

    async fn outlived(&self, link: &RedisLink) -> Option<RedisLink> {
        tokio::select! {
            () = link.pipe.closed.cancelled() => {}
            () = link.demoted.notified() => self.demoted.store(true, Relaxed),
            () = self.follow_password(link) => {}
            Some(next) = self.follow_name(link) => return Some(next),
        }
        None
    }

    fn lost(&self) {
        self.doubt.notify_one();
    }
}

fn is_replica(hello: &Value) -> bool {
    let fields: HashMap<String, Value> = from_redis_value(hello.clone()).unwrap_or_default();
    matches!(fields.get("role"), Some(Value::BulkString(role)) if role == b"replica")
}
