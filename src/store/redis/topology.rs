//! Which Redis master has which keys, and the background task that keeps that current.
//!
//! Calls read the [`RouteTable`] without a lock, and never wait for a refresh after the first.
//! [`refresh_forever`] asks several servers at once, on a timer and after any sign that the table
//! is out of date. Servers disagree while news spreads, or while one is cut off. Each failover
//! raises an epoch, so the answer with the highest epoch wins.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::connector::Connector;
use super::node::RedisNode;
use crate::net::{Address, Outage};

pub(super) const SLOTS: u16 = 16_384;
/// A node that is importing its first slot is in no table, but calls are sent on to it.
const KEEP_AFTER_REDIRECT: Duration = Duration::from_secs(5);

pub(super) enum RouteTable {
    /// No master has been found yet, for this reason.
    Unknown(Arc<str>),
    One(Arc<RedisNode>),
    /// `owners` holds an index into `masters` for each slot, or one past them if no node serves the
    /// slot.
    Slots {
        masters: Vec<Arc<RedisNode>>,
        owners: Vec<u16>,
    },
}

impl RouteTable {
    pub(super) fn node(&self, key: &str) -> Result<&Arc<RedisNode>, Arc<str>> {
        match self {
            Self::Unknown(cause) => Err(cause.clone()),
            Self::One(node) => Ok(node),
            Self::Slots { masters, owners } => owners
                .get(usize::from(slot(key)))
                .and_then(|&owner| masters.get(usize::from(owner)))
                .ok_or_else(|| "no node of the Redis Cluster serves the key's slot".into()),
        }
    }

    pub(super) fn masters(&self) -> &[Arc<RedisNode>] {
        match self {
            Self::Unknown(_) => &[],
            Self::One(node) => std::slice::from_ref(node),
            Self::Slots { masters, .. } => masters,
        }
    }

    /// Whether a master is missing or down, so that a refresh is urgent.
    pub(super) fn lacks_a_master(&self) -> bool {
        self.masters().is_empty() || self.masters().iter().any(|node| node.breaker.is_open())
    }
}

/// The cluster slot of a key. weir's own keys hold no braces, but the Go service's may have a hash
/// tag.
pub(super) fn slot(key: &str) -> u16 {
    let tag = key
        .split_once('{')
        .and_then(|(_, rest)| Some(rest.split_once('}')?.0))
        .filter(|tag| !tag.is_empty());
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key).as_bytes()) % SLOTS
}

/// The routing table, and what the router and the refresh task share beside it.
pub(super) struct Routes {
    pub table: ArcSwap<RouteTable>,
    pub connector: Arc<Connector>,
    /// Notified by any sign that the table is out of date.
    pub refresh_now: Arc<Notify>,
    /// Cancelled once the first refresh has ended, well or not.
    pub first_refresh: CancellationToken,
    /// Cancelled once a server has redirected a call, which only a cluster does.
    pub redirected: CancellationToken,
    /// The nodes that calls were redirected to, and when last.
    targets: Mutex<HashMap<Address, (Arc<RedisNode>, Instant)>>,
}

impl Routes {
    pub(super) fn new(connector: Connector) -> Self {
        Self {
            table: ArcSwap::from_pointee(RouteTable::Unknown(
                "no Redis master has been found yet".into(),
            )),
            connector: Arc::new(connector),
            refresh_now: Arc::default(),
            first_refresh: CancellationToken::new(),
            redirected: CancellationToken::new(),
            targets: Mutex::default(),
        }
    }

    /// The node that is in use at this address, else a new one. See [`RedisNode::start`] for
    /// `check_role`.
    pub(super) fn node_at(&self, address: &Address, check_role: bool) -> Arc<RedisNode> {
        let master = self
            .table
            .load()
            .masters()
            .iter()
            .find(|node| node.address == *address)
            .cloned();
        master
            .or_else(|| {
                self.targets
                    .lock()
                    .get(address)
                    .map(|(node, _)| node.clone())
            })
            .unwrap_or_else(|| {
                RedisNode::start(
                    address.clone(),
                    self.connector.clone(),
                    self.refresh_now.clone(),
                    check_role,
                )
            })
    }

    pub(super) fn redirect_to(&self, address: Address) -> Arc<RedisNode> {
        let node = self.node_at(&address, false);
        self.targets
            .lock()
            .insert(address, (node.clone(), Instant::now()));
        self.redirected.cancel();
        node
    }

    /// Nodes that are no longer needed close once their last call has ended.
    pub(super) fn install(&self, table: RouteTable) {
        self.table.store(Arc::new(table));
        self.targets
            .lock()
            .retain(|_, (_, used)| used.elapsed() < KEEP_AFTER_REDIRECT);
    }
}

const MIN_PERIOD: Duration = Duration::from_millis(100);
/// How long the others are waited for after the first answer.
const GRACE: Duration = Duration::from_millis(50);
/// An epoch can really fall, when the servers are rebuilt. A lower one is accepted after this many
/// refreshes in a row.
const MAX_STALE_REFRESHES: u32 = 10;

/// Where one server says that the masters are.
pub(super) struct View<T> {
    /// `u64::MAX` beats every other answer of its refresh, and none of a later one.
    pub epoch: u64,
    pub layout: T,
}

/// A question to one server. It times out by itself.
pub(super) type Query<'a, T> = BoxFuture<'a, Result<View<T>, String>>;

/// A way to learn where the masters are.
pub(super) trait Topology {
    type Layout;
    /// The time between refreshes while all is well.
    const PERIOD: Duration;

    /// What is being looked for, for logs.
    fn subject(&self) -> String;

    /// `urgent` when a master is down or the last refresh found nothing.
    fn queries<'a>(&'a self, routes: &'a Routes, urgent: bool) -> Vec<Query<'a, Self::Layout>>;

    /// Builds the routing table from the winning answer.
    fn table(&mut self, layout: Self::Layout, routes: &Routes) -> RouteTable;
}

pub(super) async fn refresh_forever<T: Topology>(mut topology: T, routes: Arc<Routes>) {
    let mut outage = Outage::of(routes.connector.kind, topology.subject());
    let mut epoch = 0;
    let mut stale_refreshes = 0;
    let mut urgent = true;
    loop {
        let found = newest(topology.queries(&routes, urgent)).await;
        let failed = found.is_err();
        match found {
            Ok(answer) if answer.epoch < epoch && stale_refreshes < MAX_STALE_REFRESHES => {
                stale_refreshes += 1
            }
            Ok(answer) => {
                epoch = if answer.epoch == u64::MAX {
                    0
                } else {
                    answer.epoch
                };
                stale_refreshes = 0;
                routes.install(topology.table(answer.layout, &routes));
                outage.end();
            }
            // Masters that were found earlier stay in use, and report their own outages.
            Err(cause) if routes.table.load().masters().is_empty() => {
                outage.begin(&cause);
                routes.install(RouteTable::Unknown(cause.into()));
            }
            Err(cause) => tracing::debug!(cause, "cannot learn where the Redis masters are"),
        }
        routes.first_refresh.cancel();
        sleep(MIN_PERIOD).await;
        if !routes.table.load().lacks_a_master() {
            let _ = timeout(T::PERIOD - MIN_PERIOD, routes.refresh_now.notified()).await;
        }
        urgent = failed || routes.table.load().lacks_a_master();
    }
}

/// The answer with the highest epoch, or every cause if there is none.
async fn newest<T>(queries: Vec<Query<'_, T>>) -> Result<View<T>, String> {
    let mut answers: FuturesUnordered<_> = queries.into_iter().collect();
    let mut causes = Vec::new();
    let mut best = loop {
        match answers.next().await {
            Some(Ok(answer)) => break answer,
            Some(Err(cause)) => causes.push(cause),
            None => return Err(causes.join("; ")),
        }
    };
    let others = async {
        while let Some(answer) = answers.next().await {
            if let Some(newer) = answer.ok().filter(|answer| answer.epoch > best.epoch) {
                best = newer;
            }
        }
    };
    let _ = timeout(GRACE, others).await;
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(millis: u64, outcome: Result<u64, &'static str>) -> Query<'static, ()> {
        Box::pin(async move {
            sleep(Duration::from_millis(millis)).await;
            Ok(View {
                epoch: outcome?,
                layout: (),
            })
        })
    }

    #[tokio::test(start_paused = true)]
    async fn the_newest_answer_wins_and_a_silent_server_is_not_waited_for() {
        let queries = vec![
            after(0, Err("refused")),
            after(1, Ok(3)),
            after(9, Ok(4)),
            after(20, Ok(2)),
            after(900, Ok(9)),
        ];
        assert_eq!(newest(queries).await.unwrap().epoch, 4);
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_answer_every_cause_is_given() {
        assert_eq!(
            newest(vec![after(0, Err("a")), after(900, Err("b"))])
                .await
                .err()
                .unwrap(),
            "a; b"
        );
    }
}
