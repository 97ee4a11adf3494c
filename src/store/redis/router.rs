//! Sends a command to the master of its key, whatever the topology, within one deadline.
//!
//! It sends a command again only after a redirect, which says that the command did not run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Value;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::Cluster;
use super::greeter::Greeter;
use super::node::{RedisNode, neighbour};
use super::refusal::Setback;
use super::routes::{RouteTable, Routes};
use super::sentinel::Sentinels;
use super::survey::follow;
use crate::net::{Address, HostPort, Pulse};
use crate::store::access::ConnectError;
use crate::store::url::{RedisServers, RedisUrl};
use crate::store::{NodeHealth, StoreError, StoreSettings};

const MAX_REDIRECTS: usize = 5;

/// A `redis://` URL may lead to a node of a cluster, which shows when it redirects a call. The token of that address is
/// then cancelled, so that all workers learn the cluster. An idle one would otherwise know no other node when it dies.
static CLUSTERED: Mutex<BTreeMap<String, CancellationToken>> = Mutex::new(BTreeMap::new());

pub(super) struct Router {
    routes: Arc<Routes>,
    timeout: Duration,
    /// The hosts in the URL, which stand for the masters until these are found.
    seeds: Vec<HostPort>,
    _follower: AbortOnDropHandle<()>,
}

/// Where a call has got to, on its way to its key.
pub(super) struct Trip {
    pub node: Arc<RedisNode>,
    /// Whether the node takes the key only after ASKING.
    pub asking: bool,
    redirects: usize,
}

impl Router {
    pub(super) fn start(
        url: &RedisUrl,
        settings: &StoreSettings,
        greeter: Greeter,
    ) -> Result<Self, ConnectError> {
        let routes = Arc::new(Routes::new(greeter));
        let direct = |address: Address| {
            routes.install(RouteTable::One(routes.node_at(&address, false)));
            routes.searched.cancel();
            let routes = routes.clone();
            let known = CLUSTERED
                .lock()
                .entry(address.to_string())
                .or_default()
                .clone();
            tokio::spawn(async move {
                known
                    .run_until_cancelled(routes.redirected.cancelled())
                    .await;
                known.cancel();
                follow(Cluster::behind(address), routes).await;
            })
        };
        let (follower, seeds) = match &url.servers {
            RedisServers::Single(host) => (direct(Address::Tcp(host.clone())), Vec::new()),
            RedisServers::Unix(path) => (direct(Address::Unix(path.clone())), Vec::new()),
            RedisServers::Cluster(seeds) => {
                let cluster = Cluster::new(seeds.iter().cloned().map(Address::Tcp).collect());
                (tokio::spawn(follow(cluster, routes.clone())), seeds.clone())
            }
            RedisServers::Sentinel {
                sentinels: seeds,
                master,
            } => {
                let sentinels =
                    Sentinels::start(seeds, master, routes.greeter.for_sentinels(settings)?);
                (
                    tokio::spawn(follow(sentinels, routes.clone())),
                    seeds.clone(),
                )
            }
        };
        Ok(Self {
            routes,
            timeout: settings.timeout,
            seeds,
            _follower: AbortOnDropHandle::new(follower),
        })
    }

    /// For a call that starts now. It covers every command and redirect of that call.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(super) async fn send(
        &self,
        key: &str,
        command: impl Fn(&mut Vec<u8>),
        deadline: Instant,
    ) -> Result<Value, Setback> {
        let mut trip = self.trip(key, deadline).await?;
        loop {
            match trip.node.send(&command, trip.asking, deadline).await {
                Ok(reply) => return Ok(reply),
                Err(setback) => self.redirect(&mut trip, setback)?,
            }
        }
    }

    /// See [`RedisNode::attempt`].
    pub(super) async fn attempt(
        &self,
        command: &str,
        key: &str,
        deadline: Instant,
    ) -> Result<Value, StoreError> {
        let mut trip = self.trip(key, deadline).await?;
        loop {
            match trip.node.attempt(command, key, trip.asking, deadline).await {
                Ok(value) => return Ok(value),
                Err(setback) => self.redirect(&mut trip, setback)?,
            }
        }
    }

    /// `GET`, for a key that the ACL may well deny.
    pub(super) async fn read(
        &self,
        key: &str,
        deadline: Instant,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(
            if let Value::BulkString(value) = self.attempt("GET", key, deadline).await? {
                Some(value)
            } else {
                None
            },
        )
    }

    pub(super) async fn trip(&self, key: &str, deadline: Instant) -> Result<Trip, StoreError> {
        let node = match self.master(key) {
            Ok(node) => node,
            Err(_) => Box::pin(self.master_after_search(key, deadline)).await?,
        };
        Ok(Trip {
            node,
            asking: false,
            redirects: 0,
        })
    }

    /// Moves the trip on to the node that a redirect names. Any other setback ends it.
    pub(super) fn redirect(&self, trip: &mut Trip, setback: Setback) -> Result<(), Setback> {
        match setback {
            Setback::Redirect { to, ask } if trip.redirects < MAX_REDIRECTS => {
                let node = self.routes.redirect_to(neighbour(&trip.node.address, to));
                *trip = Trip {
                    node,
                    asking: ask,
                    redirects: trip.redirects + 1,
                };
                if !ask {
                    self.routes.doubt.notify_one();
                }
                Ok(())
            }
            Setback::Store(StoreError::NotApplied(_) | StoreError::PerhapsApplied(_)) => {
                self.routes.doubt.notify_one();
                Err(setback)
            }
            _ => Err(setback),
        }
    }

    pub(super) fn greeter(&self) -> &Arc<Greeter> {
        &self.routes.greeter
    }

    pub(super) fn pulse(&self, key: &str) -> Option<Arc<Pulse>> {
        Some(self.master(key).ok()?.breaker.pulse().clone())
    }

    fn master(&self, key: &str) -> Result<Arc<RedisNode>, Arc<str>> {
        self.routes.table.load().node(key).cloned()
    }

    /// Only the first search is waited for.
    async fn master_after_search(
        &self,
        key: &str,
        deadline: Instant,
    ) -> Result<Arc<RedisNode>, StoreError> {
        self.routes.doubt.notify_one();
        let _ = timeout_at(deadline, self.routes.searched.cancelled()).await;
        self.master(key).map_err(StoreError::NotApplied)
    }

    pub(super) async fn masters(&self) -> Result<Vec<Arc<RedisNode>>, StoreError> {
        self.master_after_search("", self.deadline()).await?;
        Ok(self.routes.table.load().masters().to_vec())
    }

    pub(super) async fn started(&self) {
        self.routes.searched.cancelled().await;
        for node in self.routes.table.load_full().masters() {
            let _ = node.breaker.link().await;
        }
    }

    pub(super) fn nodes(&self) -> Vec<NodeHealth> {
        match &**self.routes.table.load() {
            RouteTable::Unknown(cause) => {
                let down = |seed: &HostPort| NodeHealth {
                    address: seed.to_string(),
                    up: false,
                    refusing: false,
                    error: Some(cause.clone()),
                };
                self.seeds.iter().map(down).collect()
            }
            table => table
                .masters()
                .iter()
                .map(|node| node.breaker.health())
                .collect(),
        }
    }
}
