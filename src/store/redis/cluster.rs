//! Asks a Redis Cluster which master has which slots.
//!
//! Only masters are kept connected, and they are asked first: a failover needs the votes of most of
//! them, so they know of it. With fewer than two masters up, the URL's hosts and the replicas are
//! dialled for one question each.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use redis::{Value, cmd, from_redis_value_ref};

use super::connection::RedisConnection;
use super::errors::describe;
use super::node::{RedisNode, announced_address};
use super::topology::{Query, RouteTable, Routes, SLOTS, Topology, View};
use crate::net::{Address, HostPort, lag_aware_timeout};

const MASTERS_ASKED: usize = 3;
const FALLBACKS_ASKED: usize = 8;

pub(super) struct Cluster {
    seeds: Vec<Address>,
    replicas: Vec<Address>,
    /// True for a plain `redis://` URL, whose host may stop being a cluster node.
    optional: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct SlotRange {
    slots: RangeInclusive<u16>,
    master: Address,
    replicas: Vec<Address>,
}

impl Cluster {
    pub(super) fn new(seeds: Vec<Address>) -> Self {
        Self {
            seeds,
            replicas: Vec::new(),
            optional: false,
        }
    }

    /// The cluster that the host of a plain URL has turned out to be in, for as long as it is in
    /// one.
    pub(super) fn behind(host: Address) -> Self {
        Self {
            optional: true,
            ..Self::new(vec![host])
        }
    }
}

impl Topology for Cluster {
    type Layout = Vec<SlotRange>;
    const PERIOD: Duration = Duration::from_secs(5);

    fn subject(&self) -> String {
        self.seeds
            .iter()
            .map(Address::to_string)
            .collect::<Vec<_>>()
            .join(",")
    }

    fn queries<'a>(&'a self, routes: &'a Routes, urgent: bool) -> Vec<Query<'a, Self::Layout>> {
        let ping_timeout = routes.connector.ping_timeout;
        let may_be_single = move |address: &Address| self.optional && self.seeds.contains(address);
        let table = routes.table.load();
        let mut queries: Vec<Query<_>> = Vec::new();
        for node in fastrand::choose_multiple(
            table
                .masters()
                .iter()
                .filter(|node| !node.breaker.is_open()),
            MASTERS_ASKED,
        ) {
            let node = node.clone();
            queries.push(Box::pin(async move {
                let connection = node
                    .breaker
                    .connection()
                    .await
                    .map_err(|cause| cause.to_string())?;
                query_slots(
                    &connection,
                    &node.address,
                    ping_timeout,
                    may_be_single(&node.address),
                )
                .await
                .map_err(|cause| format!("Redis at {}: {cause}", node.address))
            }));
        }
        let fallbacks = match queries.len() {
            ..2 if urgent => {
                fastrand::choose_multiple(self.seeds.iter().chain(&self.replicas), FALLBACKS_ASKED)
            }
            _ => Vec::new(),
        };
        let hosts = self
            .seeds
            .iter()
            .filter(|host| self.optional && !fallbacks.contains(host));
        for address in hosts.chain(fallbacks.iter().copied()) {
            queries.push(Box::pin(async move {
                let answer = async {
                    query_slots(
                        &routes.connector.dial(address).await?,
                        address,
                        ping_timeout,
                        may_be_single(address),
                    )
                    .await
                };
                answer
                    .await
                    .map_err(|cause| format!("Redis at {address}: {cause}"))
            }));
        }
        queries
    }

    fn table(&mut self, layout: Self::Layout, routes: &Routes) -> RouteTable {
        let mut masters = Vec::<Arc<RedisNode>>::new();
        let mut owners = vec![u16::MAX; SLOTS.into()];
        self.replicas.clear();
        for SlotRange {
            slots,
            master,
            replicas,
        } in layout
        {
            let owner = masters
                .iter()
                .position(|node| node.address == master)
                .unwrap_or_else(|| {
                    masters.push(routes.node_at(&master, false));
                    self.replicas.extend(replicas);
                    masters.len() - 1
                });
            owners[usize::from(*slots.start())..=usize::from(*slots.end())].fill(owner as u16);
        }
        RouteTable::Slots { masters, owners }
    }
}

/// Asks one server for the cluster's slots. With `may_be_single`, a server that is in no cluster
/// has every slot, whatever the old cluster says.
async fn query_slots(
    connection: &RedisConnection,
    address: &Address,
    ping_timeout: Duration,
    may_be_single: bool,
) -> Result<View<Vec<SlotRange>>, String> {
    let commands = ["INFO", "SLOTS"].map(|name| cmd("CLUSTER").arg(name).take());
    let replies = lag_aware_timeout(ping_timeout, connection.request_all(&commands, None))
        .await
        .ok_or("it does not answer")?;
    let Ok([info, slots]) = replies.as_deref() else {
        return Err("it hung up at CLUSTER; for a proxy, use redis://".into());
    };
    let layout = match slots {
        Value::ServerError(error)
            if error
                .details()
                .is_some_and(|text| text.contains("cluster support disabled")) =>
        {
            let layout = vec![SlotRange {
                slots: 0..=SLOTS - 1,
                master: address.clone(),
                replicas: Vec::new(),
            }];
            let single = Some(View {
                epoch: u64::MAX,
                layout,
            })
            .filter(|_| may_be_single);
            return single.ok_or_else(|| "it is not a cluster; use redis://".into());
        }
        Value::ServerError(error) => {
            return Err(format!("it refused CLUSTER SLOTS: {}", describe(error)));
        }
        slots => parse(slots, address).ok_or("its reply to CLUSTER SLOTS cannot be read")?,
    };
    if layout.is_empty() {
        return Err("its cluster has no slots assigned".into());
    }
    let info: String = from_redis_value_ref(info).unwrap_or_default();
    let epoch = info
        .lines()
        .find_map(|line| line.strip_prefix("cluster_current_epoch:")?.parse().ok());
    Ok(View {
        epoch: epoch.unwrap_or(0),
        layout,
    })
}

/// Reads `[[first, last, [host, port, ...], replica...]...]` as told by the node at `source`.
fn parse(reply: &Value, source: &Address) -> Option<Vec<SlotRange>> {
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else {
            return None;
        };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        Some(announced_address(
            source,
            HostPort {
                host: host.unwrap_or_default(),
                port: from_redis_value_ref(port).ok()?,
            },
        ))
    };
    let range = |range: &Value| {
        let [first, last, master, replicas @ ..] = range.as_sequence()? else {
            return None;
        };
        let slots: RangeInclusive<u16> =
            from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
        let replicas = replicas.iter().filter_map(address).collect();
        (!slots.is_empty() && *slots.end() < SLOTS).then_some(SlotRange {
            slots,
            master: address(master)?,
            replicas,
        })
    };
    reply.as_sequence()?.iter().map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: &str, port: u16) -> Address {
        Address::Tcp(HostPort {
            host: host.into(),
            port,
        })
    }

    fn parse_range(first: i64, last: i64, host: Value) -> Option<Vec<SlotRange>> {
        let range = vec![
            Value::Int(first),
            Value::Int(last),
            Value::Array(vec![host, Value::Int(7)]),
        ];
        parse(&Value::Array(vec![Value::Array(range)]), &at("asked", 1))
    }

    #[test]
    fn a_node_with_no_host_is_on_the_host_that_was_asked() {
        let text = |text: &str| Value::BulkString(text.into());
        for (host, expected) in [
            (text("named"), "named"),
            (text(""), "asked"),
            (text("?"), "asked"),
            (Value::Nil, "asked"),
        ] {
            let range = SlotRange {
                slots: 0..=16_383,
                master: at(expected, 7),
                replicas: Vec::new(),
            };
            assert_eq!(parse_range(0, 16_383, host), Some(vec![range]));
        }
    }

    #[test]
    fn a_reply_with_impossible_slots_is_refused() {
        for (first, last) in [(0, 16_384), (5, 4), (-1, 4)] {
            assert_eq!(parse_range(first, last, Value::Nil), None);
        }
    }
}
