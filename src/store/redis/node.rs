//! One Redis server behind its breaker.
//!
//! [`RedisNode`] is what calls send to. [`RedisServer`] tells the breaker how to dial and ping, and
//! when to leave a connection that still works: the server has become a replica, or its name now
//! resolves elsewhere. It also logs in again when the password file changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ServerError, Value, cmd, from_redis_value};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::connection::{RedisConnection, pack};
use super::connector::{Connector, expect_ok};
use super::errors::{CommandError, classify, has_code, is_unknown_command, means_unready};
use crate::net::{Address, Breaker, HostPort, Server, Unanswered, lag_aware_timeout};
use crate::store::{OnOverdue, StoreError, unanswered};

const PASSWORD_PERIOD: Duration = Duration::from_secs(1);
const LOOKUP_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct RedisNode {
    pub address: Address,
    pub breaker: Breaker<RedisConnection>,
}

/// When a command must have its reply, and what happens if it was sent and has none.
#[derive(Clone, Copy)]
pub(super) struct Deadline<'a> {
    pub at: Instant,
    /// If present, this is called, and the wait goes on. Otherwise the command fails.
    pub on_overdue: Option<OnOverdue<'a>>,
}

impl From<Instant> for Deadline<'_> {
    fn from(at: Instant) -> Self {
        Self {
            at,
            on_overdue: None,
        }
    }
}

impl RedisNode {
    /// Starts connecting. `refresh_now` is notified when the node goes down, since its keys may
    /// then move. With `check_role`, a replica counts as down from the start; otherwise only once
    /// it has refused a write.
    pub(super) fn start(
        address: Address,
        connector: Arc<Connector>,
        refresh_now: Arc<Notify>,
        check_role: bool,
    ) -> Arc<Self> {
        let Connector {
            kind, ping_timeout, ..
        } = *connector;
        let server = RedisServer {
            address: address.clone(),
            connector,
            refresh_now,
            check_role,
            demoted: false.into(),
        };
        Arc::new(Self {
            breaker: Breaker::start(kind, address.label(), server, ping_timeout),
            address,
        })
    }

    /// Sends a command once, after ASKING if `asking`.
    pub(super) async fn send(
        &self,
        command: impl Fn(&mut Vec<u8>),
        asking: bool,
        deadline: Deadline<'_>,
    ) -> Result<Value, CommandError> {
        match self.exchange(command, asking, deadline).await? {
            (connection, Value::ServerError(error)) => {
                Err(self.on_error_reply(&connection, &error))
            }
            (_, reply) => Ok(reply),
        }
    }

    /// Sends a command, and gives its reply with the connection that it came on.
    async fn exchange(
        &self,
        command: impl Fn(&mut Vec<u8>),
        asking: bool,
        deadline: Deadline<'_>,
    ) -> Result<(Arc<RedisConnection>, Value), StoreError> {
        let admitted = self.breaker.admit(deadline.at).await;
        let (connection, permit) = admitted.map_err(StoreError::NotApplied)?;
        // An overdue command gives up its permit, or a dead connection could starve the next one.
        let permit = Mutex::new(Some(permit));
        let on_overdue = deadline.on_overdue.map(|on_overdue| {
            let permit = &permit;
            move |why| {
                drop(permit.lock().take());
                on_overdue(&unanswered(&self.breaker, why));
            }
        });
        let on_overdue = on_overdue
            .as_ref()
            .map(|call| call as &(dyn Fn(Unanswered) + Sync));
        match connection
            .request_and_wait(command, asking, Some(deadline.at), on_overdue)
            .await
        {
            Ok(reply) => Ok((connection, reply)),
            Err(why) => Err(unanswered(&self.breaker, why)),
        }
    }

    /// As `send`, for a command on one key that weir can do without. If the server or its ACL does
    /// not allow it, that is a [`StoreError::Key`], and not held against the node. `WRONGTYPE` is a
    /// reply like any other.
    pub(super) async fn send_optional(
        &self,
        command: &str,
        key: &str,
        asking: bool,
        deadline: Deadline<'_>,
    ) -> Result<Value, CommandError> {
        let write = |out: &mut Vec<u8>| pack(out, 2, [command, key].map(str::as_bytes));
        let (connection, reply) = self.exchange(write, asking, deadline).await?;
        match reply {
            Value::ServerError(error) if has_code(&error, "NOPERM") => Err(StoreError::Key(
                self.breaker
                    .message("the ACL denies this user its keys (NOPERM)"),
            )
            .into()),
            Value::ServerError(error) if is_unknown_command(&error) => Err(StoreError::Key(
                self.breaker
                    .message(format_args!("it does not know {command}")),
            )
            .into()),
            Value::ServerError(error) if !has_code(&error, "WRONGTYPE") => {
                Err(self.on_error_reply(&connection, &error))
            }
            reply => Ok(reply),
        }
    }

    /// Classifies an error reply, and tells the breaker what it shows about the server.
    pub(super) fn on_error_reply(
        &self,
        connection: &RedisConnection,
        error: &ServerError,
    ) -> CommandError {
        if has_code(error, "READONLY") {
            connection.demoted.notify_one();
        } else if means_unready(error) {
            self.breaker.ping_now();
        }
        classify(error, |cause, fault| {
            self.breaker.status().note_error(cause, fault)
        })
    }
}

/// The address of a node that the one at `source` has announced. An empty or unknown host means
/// that of `source`.
pub(super) fn announced_address(source: &Address, mut named: HostPort) -> Address {
    if let ("" | "?", Address::Tcp(own)) = (named.host.as_str(), source) {
        named.host.clone_from(&own.host);
    }
    Address::Tcp(named)
}

/// Logs, once for each node, that it refuses TIME.
pub(super) fn warn_of_refused_time(node: &str) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().insert(node.into()) {
        tracing::warn!(
            node,
            "Redis refuses TIME, so each replica counts by its own clock; keep those clocks in step"
        );
    }
}

struct RedisServer {
    address: Address,
    connector: Arc<Connector>,
    refresh_now: Arc<Notify>,
    check_role: bool,
    /// Whether the last connection ended on READONLY. The address may lead to the new master, by
    /// DNS or a load balancer.
    demoted: AtomicBool,
}

impl RedisServer {
    /// Dials, and refuses a server that turns out to be a replica.
    async fn dial_master(&self) -> Result<RedisConnection, String> {
        // A name may lead to a master and its replicas, so repeated dials must not all end at its
        // first address.
        let mut dialer = self.connector.dialer.clone();
        dialer.shuffle = true;
        let connection = dialer
            .dial(&self.address, |socket| self.connector.handshake(socket))
            .await?;
        // Unlike ROLE and INFO, HELLO is open to every ACL user.
        match lag_aware_timeout(
            self.connector.ping_timeout,
            connection.request_all(&[cmd("HELLO")], None),
        )
        .await
        .ok_or("it does not answer")?
        {
            Ok(hello) if hello.iter().any(is_replica) => Err("it is a replica (READONLY)".into()),
            Ok(_) => Ok(connection),
            // A proxy that hangs up on HELLO has no role to check.
            Err(_) => self.connector.dial(&self.address).await,
        }
    }

    /// Logs in again whenever the password file has changed, since a server closes a connection
    /// whose token has run out. It never ends.
    async fn follow_password(&self, connection: &RedisConnection) {
        let mut is_failing = false;
        loop {
            sleep(PASSWORD_PERIOD).await;
            if self.connector.login() == *connection.login.lock() {
                continue;
            }
            // A proxy may log a connection out for a wrong password, so a spare one tries it first.
            let outcome = match self.connector.dial(&self.address).await {
                Err(cause) if cause.contains("refused AUTH") => Err(cause),
                _ => self.connector.log_in(connection).await,
            };
            let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
            if let Err(cause) = &outcome
                && !was_failing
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

    /// Ends with a new connection, once the host's name no longer leads to where `connection` goes.
    async fn follow_name(&self, connection: &RedisConnection) -> Option<RedisConnection> {
        let (Address::Tcp(host), Some(peer)) = (&self.address, connection.pipe.peer) else {
            return None;
        };
        loop {
            sleep(LOOKUP_PERIOD).await;
            if self
                .connector
                .dialer
                .resolve(host)
                .await
                .is_ok_and(|peers| !peers.contains(&peer))
                && let Ok(connection) = self.dial_master().await
            {
                return Some(connection);
            }
        }
    }
}

impl Server for RedisServer {
    type Connection = RedisConnection;

    async fn dial(&self) -> Result<RedisConnection, String> {
        let check_role = self.check_role || self.demoted.load(Relaxed);
        let connection = if check_role {
            self.dial_master().await
        } else {
            self.connector.dial(&self.address).await
        };
        connection.inspect(|_| self.demoted.store(false, Relaxed))
    }

    async fn ping(&self, connection: &RedisConnection) -> Result<(), String> {
        expect_ok(connection, "PING", &cmd("PING")).await
    }

    async fn until_stale(&self, connection: &RedisConnection) -> Option<RedisConnection> {
        tokio::select! {
            () = connection.pipe.closed.cancelled() => {}
            () = connection.demoted.notified() => self.demoted.store(true, Relaxed),
            () = self.follow_password(connection) => {}
            Some(next) = self.follow_name(connection) => return Some(next),
        }
        None
    }

    fn on_disconnect(&self) {
        self.refresh_now.notify_one();
    }
}

fn is_replica(hello: &Value) -> bool {
    let fields: HashMap<String, Value> = from_redis_value(hello.clone()).unwrap_or_default();
    matches!(fields.get("role"), Some(Value::BulkString(role)) if role == b"replica")
}
