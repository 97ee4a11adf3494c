//! Which node has which keys. Calls read it without a lock; one background task replaces it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::greeter::Greeter;
use super::node::RedisNode;
use crate::net::Address;

pub(super) const SLOTS: u16 = 16_384;
/// A node that is importing its first slot is in no table, but calls are sent on to it.
const KEEP_AFTER_REDIRECT: Duration = Duration::from_secs(5);

pub(super) enum RouteTable {
    /// No master has been found yet, for this reason.
    Unknown(Arc<str>),
    One(Arc<RedisNode>),
    /// `owners` holds an index into `masters` for each slot, or one past them if no node serves the slot.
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

    /// Whether a master is missing or down, so that news of another is urgent.
    pub(super) fn is_wanting(&self) -> bool {
        self.masters().is_empty() || self.masters().iter().any(|node| node.breaker.is_open())
    }
}

/// Our own keys hold no braces, but those that are carried over may have a hash tag.
pub(super) fn slot(key: &str) -> u16 {
    let tag = key
        .split_once('{')
        .and_then(|(_, rest)| Some(rest.split_once('}')?.0))
        .filter(|tag| !tag.is_empty());
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key).as_bytes()) % SLOTS
}

pub(super) struct Routes {
    pub table: ArcSwap<RouteTable>,
    pub greeter: Arc<Greeter>,
    /// Raised by any sign that the table is out of date.
    pub doubt: Arc<Notify>,
    /// Cancelled once the first search for masters has ended, well or not.
    pub searched: CancellationToken,
    /// Cancelled once a server has redirected a call, which only a cluster does.
    pub redirected: CancellationToken,
    /// The nodes that calls were redirected to, and when last.
    targets: Mutex<HashMap<Address, (Arc<RedisNode>, Instant)>>,
}

impl Routes {
    pub(super) fn new(greeter: Greeter) -> Self {
        Self {
            table: ArcSwap::from_pointee(RouteTable::Unknown(
                "no Redis master has been found yet".into(),
            )),
            greeter: Arc::new(greeter),
            doubt: Arc::default(),
            searched: CancellationToken::new(),
            redirected: CancellationToken::new(),
            targets: Mutex::default(),
        }
    }

    /// The node that is in use at this address, else a new one. See [`RedisNode::start`] for `check_role`.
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
                    self.greeter.clone(),
                    self.doubt.clone(),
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
