//! Items in a Redis that forbids scripts: WATCH, GET and TIME, and then a write between MULTI and EXEC.
//!
//! Any EXEC on a connection clears its WATCH, so a transaction has a connection to itself. A node's shared
//! connection still decides whether it is up, and the transactions' connections last no longer than that one.

mod pool;

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::{Cmd, Pipeline, Value, cmd, from_redis_value_ref};
use tokio::time::{Instant, timeout_at};

use self::pool::Pool;
use super::dial::{self, ConnectError};
use super::link::Link;
use super::node::Node;
use super::refusal::Failure;
use super::router::{Router, Trip};
use crate::model::Millis;
use crate::store::cas::{Backend, Change, Found, Swap, Write};
use crate::store::url::RedisUrl;
use crate::store::{NodeHealth, StoreError, StoreSettings};

/// The scripts keep counters in other forms. With names of their own, neither meets a value that it cannot read.
const SUFFIX: &str = "#cas";
const MAX_VALUE: usize = 512 << 20;

pub(crate) struct Transactions {
    router: Router,
    /// A pool for each node's shared connection.
    pools: Mutex<Vec<(Weak<Link>, Arc<Pool>)>>,
}

impl Transactions {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &RedisUrl, settings: &StoreSettings) -> Result<Self, ConnectError> {
        Ok(Self { router: Router::start(url, settings, dial::system_resolver())?, pools: Mutex::default() })
    }

    fn pool(&self, node: &Node, shared: &Arc<Link>) -> Arc<Pool> {
        let mut pools = self.pools.lock();
        if let Some((_, pool)) = pools.iter().find(|(link, _)| link.as_ptr() == Arc::as_ptr(shared)) {
            return pool.clone();
        }
        pools.retain(|(link, _)| link.strong_count() > 0);
        let pool = Pool::new(node.address.clone(), self.router.dialer().clone());
        pools.push((Arc::downgrade(shared), pool.clone()));
        pool
    }

    async fn attempt(&self, trip: &Trip, key: &str, change: Change<'_>, deadline: Instant) -> Result<Swap, Failure> {
        let node = &*trip.node;
        let leased = timeout_at(deadline, async {
            let shared = node.link().await?;
            let lease = self.pool(node, &shared).lease().await;
            lease.map(|lease| (shared.clone(), lease)).map_err(|cause| node.says(&cause))
        });
        let leased = leased.await.unwrap_or_else(|_| Err(node.says("no connection within the store timeout")));
        let (shared, lease) = leased.map_err(StoreError::NotApplied)?;
        let mut transaction = Transaction { trip, shared: &shared, own: &lease.link, writing: false };
        let outcome = timeout_at(deadline, transaction.run(key, change)).await;
        let writing = transaction.writing;
        let outcome = match outcome {
            Ok(outcome) => {
                lease.release();
                outcome
            }
            Err(_) => {
                shared.suspect.notify_one();
                tokio::spawn(lease.release_if_answered());
                Err(StoreError::PerhapsApplied(node.says("no answer within the store timeout")).into())
            }
        };
        outcome.map_err(|failure| match failure {
            Failure::Store(StoreError::PerhapsApplied(cause)) if !writing => StoreError::NotApplied(cause).into(),
            failure => failure,
        })
    }
}

impl Backend for Transactions {
    fn swap<'a>(
        &'a self,
        key: &'a str,
        change: Change<'a>,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Swap, StoreError>> {
        Box::pin(async move {
            let key = [key, SUFFIX].concat();
            let mut trip = self.router.trip(&key, deadline).await?;
            loop {
                match self.attempt(&trip, &key, change, deadline).await {
                    Ok(swap) => return Ok(swap),
                    Err(failure) => self.router.redirect(&mut trip, failure)?,
                }
            }
        })
    }

    fn kind(&self) -> &'static str {
        "Redis"
    }

    fn max_value(&self) -> usize {
        MAX_VALUE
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
    shared: &'a Link,
    own: &'a Link,
    writing: bool,
}

impl Transaction<'_> {
    async fn run(&mut self, key: &str, change: Change<'_>) -> Result<Swap, Failure> {
        // The last transaction here left its WATCH on if it wrote nothing.
        let mut read = redis::pipe();
        read.cmd("UNWATCH");
        self.asking(&mut read).cmd("WATCH").arg(key);
        self.asking(&mut read).cmd("GET").arg(key).cmd("TIME");
        let replies = self.send(&read).await?;
        self.first_refusal(&replies)?;
        let (value, now) = match &replies[..] {
            [.., Value::BulkString(value), time] => (Some(&value[..]), millis(time)),
            [.., Value::Nil, time] => (None, millis(time)),
            _ => return Err(self.lost("its reply does not fit the command")),
        };
        let command: Cmd = match change(Found { value, now }) {
            Write::Nothing => return Ok(Swap::Done),
            Write::Delete => cmd("DEL").arg(key).take(),
            Write::Put { value, lifetime } => {
                let lifetime = lifetime.map(|lifetime| ("PX", lifetime.as_millis().max(1)));
                cmd("SET").arg(key).arg(value).arg(lifetime).take()
            }
        };

        self.writing = true;
        let mut write = redis::pipe();
        self.asking(&mut write).cmd("MULTI").add_command(command).cmd("EXEC");
        let replies = self.send(&write).await?;
        match &replies[..] {
            [.., Value::ServerError(_), Value::Okay | Value::Int(_), _] => {
                Err(self.lost("it refused MULTI, and so wrote without a transaction"))
            }
            [.., Value::Nil] => Ok(Swap::Conflict),
            [.., Value::Array(results)] => self.first_refusal(results).map(|()| Swap::Done),
            _ => self.first_refusal(&replies).and_then(|()| Err(self.lost("its reply does not fit the command"))),
        }
    }

    /// ASKING holds for one command, or from MULTI to EXEC.
    fn asking<'a>(&self, pipeline: &'a mut Pipeline) -> &'a mut Pipeline {
        if self.trip.asking { pipeline.cmd("ASKING") } else { pipeline }
    }

    async fn send(&self, pipeline: &Pipeline) -> Result<Vec<Value>, Failure> {
        self.own.ask_all(pipeline).await.map_err(|_| self.lost("the connection broke"))
    }

    fn first_refusal(&self, replies: &[Value]) -> Result<(), Failure> {
        replies.iter().try_for_each(|reply| match reply {
            Value::ServerError(error) => Err(self.trip.node.refused(self.shared, error)),
            _ => Ok(()),
        })
    }

    fn lost(&self, cause: &str) -> Failure {
        StoreError::PerhapsApplied(self.trip.node.says(cause)).into()
    }
}

fn millis(time: &Value) -> Option<Millis> {
    let (seconds, micros): (u64, u64) = from_redis_value_ref(time).ok()?;
    seconds.checked_mul(1000)?.checked_add(micros / 1000)
}
