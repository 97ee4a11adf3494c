//! The task that keeps a node connected, and decides when it is down.
//!
//! A call's timeout only raises a suspicion; a PING decides. A connection that is given up is not cut: the
//! calls on it end by themselves. No more are added, which limits what a frozen server runs when it thaws.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use redis::{RedisResult, Value, cmd, from_redis_value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::State;
use crate::store::redis::dial::{Address, Dialer};
use crate::store::redis::link::Link;
use crate::store::redis::outage::Outage;
use crate::store::redis::refusal::{describe, means_unready};

const REDIAL_PERIOD: Duration = Duration::from_millis(100);
/// Finds a dead server while no calls flow, and keeps an idle connection from being closed.
const PING_PERIOD: Duration = Duration::from_secs(1);
const LOOKUP_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Keeper {
    pub address: Address,
    pub name: String,
    pub dialer: Arc<Dialer>,
    pub publish: watch::Sender<State>,
    pub doubt: Arc<Notify>,
}

/// Why a connection is given up.
enum End {
    HungUp,
    /// The same address may lead to the new master, by way of DNS or a load balancer.
    Demoted,
    Replaced(Link),
    Down(String),
}

impl Keeper {
    pub(super) async fn run(self, always_check_role: bool) {
        let mut outage = Outage::of(self.dialer.kind, self.address.to_string());
        let mut demoted = false;
        let mut replacement = None;
        loop {
            let next_dial = Instant::now() + REDIAL_PERIOD;
            let dialled = match replacement.take() {
                Some(link) => Ok(link),
                None => self.dial(always_check_role || demoted).await,
            };
            let end = match dialled {
                Ok(link) => {
                    let link = Arc::new(link);
                    self.publish.send_replace(State::Up(link.clone()));
                    outage.end();
                    let end = self.watch(&link).await;
                    demoted = matches!(end, End::Demoted);
                    end
                }
                Err(cause) => End::Down(cause),
            };
            let state = match end {
                End::Replaced(link) => {
                    replacement = Some(link);
                    continue;
                }
                End::HungUp | End::Demoted => State::Dialling,
                End::Down(cause) => {
                    outage.begin(&cause);
                    State::Down(format!("{}: {cause}", self.name).into())
                }
            };
            self.publish.send_replace(state);
            self.doubt.notify_one();
            sleep_until(next_dial).await;
        }
    }

    async fn dial(&self, check_role: bool) -> Result<Link, String> {
        if !check_role {
            return self.dialer.dial(&self.address).await;
        }
        let link = self.dialer.dial_at_random(&self.address).await?;
        // Unlike ROLE and INFO, HELLO is open to every ACL user.
        match self.ask(&link, "HELLO").await? {
            Ok(hello) if is_replica(&hello) => Err("it is a replica (READONLY)".into()),
            Ok(_) => Ok(link),
            // A proxy that hangs up on HELLO has no role to check.
            Err(_) => self.dialer.dial(&self.address).await,
        }
    }

    async fn watch(&self, link: &Link) -> End {
        tokio::select! {
            () = link.closed.cancelled() => End::HungUp,
            () = link.demoted.notified() => End::Demoted,
            end = self.ping_until_failure(link) => end,
            link = self.follow_name(link) => End::Replaced(link),
        }
    }

    async fn ping_until_failure(&self, link: &Link) -> End {
        loop {
            let _ = timeout(PING_PERIOD, link.suspect.notified()).await;
            match self.ask(link, "PING").await {
                Ok(Ok(Value::ServerError(error))) if means_unready(&error) => return End::Down(describe(&error)),
                Ok(Ok(_)) => {}
                Ok(Err(_)) => return End::HungUp,
                Err(cause) => return End::Down(cause),
            }
        }
    }

    /// Ends with a new connection, once the host's name no longer leads to where `link` goes.
    async fn follow_name(&self, link: &Link) -> Link {
        let (Address::Tcp(host), Some(peer)) = (&self.address, link.peer) else { return std::future::pending().await };
        loop {
            sleep(LOOKUP_PERIOD).await;
            if self.dialer.resolve(host).await.is_ok_and(|peers| !peers.contains(&peer))
                && let Ok(link) = self.dial(true).await
            {
                return link;
            }
        }
    }

    async fn ask(&self, link: &Link, name: &str) -> Result<RedisResult<Value>, String> {
        let command = cmd(name);
        let mut reply = pin!(link.ask(&command));
        // Two waits, so that one stall of this process cannot pass for the server's silence.
        for _ in 0..2 {
            if let Ok(reply) = timeout(self.dialer.patience / 2, &mut reply).await {
                return Ok(reply);
            }
        }
        Err("it does not answer".into())
    }
}

fn is_replica(hello: &Value) -> bool {
    let fields: HashMap<String, Value> = from_redis_value(hello.clone()).unwrap_or_default();
    matches!(fields.get("role"), Some(Value::BulkString(role)) if role == b"replica")
}
