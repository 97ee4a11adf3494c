//! Items in a Redis that forbids scripts: WATCH, GET and TIME, and then a write between MULTI and EXEC.
//!
//! Any EXEC on a connection clears its WATCH, so a transaction has a connection to itself. A node's shared
//! connection still decides whether it is up, and the transactions' connections last no longer than that one.

mod pool;

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::{Cmd, Value, cmd, from_redis_value_ref};
use tokio::time::{Instant, timeout_at};

use self::pool::Pool;
use super::greeter::Greeter;
use super::link::RedisLink;
use super::node::{RedisNode, tell_of_own_clock};
use super::refusal::Setback;
use super::router::{Router, Trip};
use crate::model::Millis;
use crate::net::Pulse;
use crate::store::access::ConnectError;
use crate::store::cas::{Backend, Change, Found, Items, Swap, Swapping, Write};
use crate::store::url::RedisUrl;
use crate::store::{
    KeyStep, KeyWalk, NodeHealth, StoreError, StoreSettings, unanswered, unwritten,
};

/// The scripts keep counters in other forms. With names of their own, neither meets a value that it cannot read.
const SUFFIX: &str = "#cas";
const MAX_VALUE: usize = 512 << 20;

pub(crate) struct Transactions {
    router: Router,
    /// A pool for each node's shared connection.
    pools: Mutex<Vec<(Weak<RedisLink>, Arc<Pool>)>>,
}

impl Transactions {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &RedisUrl, settings: &StoreSettings) -> Result<Items, ConnectError> {
        let backend = Box::new(Self {
            router: Router::start(url, settings, Greeter::new(url, settings)?)?,
            pools: Mutex::default(),
        });
        Ok(Items {
            backend,
            kind: "Redis",
            max_value: MAX_VALUE,
            timeout: settings.timeout,
        })
    }

    fn pool(&self, node: &RedisNode, shared: &Arc<RedisLink>) -> Arc<Pool> {
        let mut pools = self.pools.lock();
        if let Some((_, pool)) = pools
            .iter()
            .find(|(link, _)| link.as_ptr() == Arc::as_ptr(shared))
        {
            return pool.clone();
        }
        pools.retain(|(link, _)| link.strong_count() > 0);
        let pool = Pool::new(node.address.clone(), self.router.greeter().clone());
        pools.push((Arc::downgrade(shared), pool.clone()));
        pool
    }

    async fn attempt(
        &self,
        trip: &Trip,
        key: &str,
        change: Change<'_>,
        deadline: Instant,
    ) -> Result<Swap, Setback> {
        let breaker = &trip.node.breaker;
        let (shared, _place) = breaker
            .admit(deadline)
            .await
            .map_err(StoreError::NotApplied)?;
        let lease = timeout_at(deadline, self.pool(&trip.node, &shared).lease(&shared)).await;
        let lease = lease.unwrap_or_else(|_| Err("no connection within the store timeout".into()));
        let lease = lease.map_err(|cause| StoreError::NotApplied(breaker.says(cause)))?;
        let outcome = Transaction {
            trip,
            shared: &shared,
            own: &lease.link,
            deadline,
        }
        .run(key, change)
        .await;
        if Instant::now() < deadline {
            lease.release();
        } else {
            tokio::spawn(lease.release_if_answered());
        }
        outcome
    }
}

impl Backend for Transactions {
    fn swap<'a>(&'a self, key: &'a str, change: Change<'a>, deadline: Instant) -> Swapping<'a> {
        Box::pin(async move {
            let key = [key, SUFFIX].concat();
            let mut trip = self.router.trip(&key, deadline).await?;
            loop {
                match self.attempt(&trip, &key, change, deadline).await {
                    Ok(swap) => return Ok(swap),
                    Err(setback) => self.router.redirect(&mut trip, setback)?,
                }
            }
        })
    }

    fn read<'a>(&'a self, name: &'a str, deadline: Instant) -> crate::store::ForeignRead<'a> {
        Box::pin(self.router.read(name, deadline))
    }

    fn pulse(&self, key: &str) -> Option<Arc<Pulse>> {
        self.router.pulse(&[key, SUFFIX].concat())
    }

    fn keys<'a>(&'a self, walk: KeyWalk<'a>) -> KeyStep<'a> {
        Box::pin(super::scan::scan(&self.router, walk, SUFFIX))
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.router.started())
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.router.nodes()
    }
}

struct Transaction<'a> {
    trip: &'a Trip,
    shared: &'a RedisLink,
    own: &'a RedisLink,
    deadline: Instant,
}

impl Transaction<'_> {
    async fn run(&self, key: &str, change: Change<'_>) -> Result<Swap, Setback> {
        let of_read = |setback| {
            if let Setback::Store(error) = setback {
                unwritten(error).into()
            } else {
                setback
            }
        };
        // The last transaction on this connection left its WATCH on if it wrote nothing.
        let read = [
            cmd("UNWATCH"),
            cmd("WATCH").arg(key).take(),
            cmd("GET").arg(key).take(),
            cmd("TIME"),
        ];
        let replies = self.send(read, &[1, 2]).await.map_err(of_read)?;
        self.first_refusal(&replies[..replies.len() - 1])
            .map_err(of_read)?;
        if let [.., Value::ServerError(_)] = replies[..] {
            tell_of_own_clock(&self.trip.node.breaker.pulse().address);
        }
        let (value, now) = match &replies[..] {
            [.., Value::BulkString(value), time] => (Some(&value[..]), millis(time)),
            [.., Value::Nil, time] => (None, millis(time)),
            _ => return Err(of_read(self.lost("its reply does not fit the command"))),
        };
        let command: Cmd = match change(Found { value, now }) {
            Write::Nothing => return Ok(Swap::Done),
            Write::Delete => cmd("DEL").arg(key).take(),
            Write::Put { value, lifetime } => {
                let lifetime = lifetime.map(|lifetime| ("PX", lifetime.as_millis().max(1)));
                cmd("SET").arg(key).arg(value).arg(lifetime).take()
            }
        };

        let replies = self
            .send([cmd("MULTI"), command, cmd("EXEC")], &[0])
            .await?;
        match &replies[..] {
            [.., Value::ServerError(_), Value::Okay | Value::Int(_), _] => {
                let cause = "it refused MULTI, and so wrote without a transaction; allow MULTI wherever WATCH is";
                Err(StoreError::PerhapsApplied(
                    self.trip.node.breaker.pulse().rebuffed(cause, true),
                )
                .into())
            }
            [.., Value::Nil] => Ok(Swap::Conflict),
            [.., Value::Array(results)] => self.first_refusal(results).map(|()| Swap::Done),
            _ => self
                .first_refusal(&replies)
                .and_then(|()| Err(self.lost("its reply does not fit the command"))),
        }
    }

    /// `keyed` lists the commands that need ASKING before them, which holds for one command or from MULTI to EXEC.
    async fn send(
        &self,
        commands: impl Into<Vec<Cmd>>,
        keyed: &[usize],
    ) -> Result<Vec<Value>, Setback> {
        let mut commands = commands.into();
        keyed
            .iter()
            .rev()
            .filter(|_| self.trip.asking)
            .for_each(|&index| commands.insert(index, cmd("ASKING")));
        let replies = self.own.ask_all(&commands, Some(self.deadline)).await;
        replies.map_err(|why| unanswered(&self.trip.node.breaker, why).into())
    }

    fn first_refusal(&self, replies: &[Value]) -> Result<(), Setback> {
        replies.iter().try_for_each(|reply| match reply {
            Value::ServerError(error) => Err(self.trip.node.refused(self.shared, error)),
            _ => Ok(()),
        })
    }

    fn lost(&self, cause: &str) -> Setback {
        StoreError::PerhapsApplied(self.trip.node.breaker.says(cause)).into()
    }
}

fn millis(time: &Value) -> Option<Millis> {
    let (seconds, micros): (u64, u64) = from_redis_value_ref(time).ok()?;
    seconds.checked_mul(1000)?.checked_add(micros / 1000)
}
