//! Asks the Sentinels where the master is.
//!
//! They are asked all the time, because after a planned failover the old master goes on accepting
//! writes, and losing them, for some seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use redis::{Value, cmd, from_redis_value_ref};

use super::connector::Connector;
use super::errors::describe;
use super::node::RedisNode;
use super::topology::{Query, RouteTable, Routes, Topology, View};
use crate::net::{Address, HostPort, lag_aware_timeout};

pub(super) struct Sentinels {
    nodes: Vec<Arc<RedisNode>>,
    master: String,
}

impl Sentinels {
    pub(super) fn start(hosts: &[HostPort], master: &str, connector: Connector) -> Self {
        let connector = Arc::new(connector);
        let start = |host: &HostPort| {
            RedisNode::start(
                Address::Tcp(host.clone()),
                connector.clone(),
                Arc::default(),
                false,
            )
        };
        Self {
            nodes: hosts.iter().map(start).collect(),
            master: master.to_owned(),
        }
    }

    async fn query_master(
        &self,
        node: &RedisNode,
        ping_timeout: Duration,
    ) -> Result<View<Address>, String> {
        let message = |cause: &str| node.breaker.message(cause).to_string();
        let connection = node
            .breaker
            .connection()
            .await
            .map_err(|cause| cause.to_string())?;
        // MASTER has the epoch, but keeps the old address until every replica has been told of the
        // new one.
        let commands = ["MASTER", "GET-MASTER-ADDR-BY-NAME"]
            .map(|name| cmd("SENTINEL").arg(name).arg(&self.master).take());
        let replies = lag_aware_timeout(ping_timeout, connection.request_all(&commands, None))
            .await
            .and_then(Result::ok);
        let Some([state, address]) = replies.as_deref() else {
            return Err(message("it does not answer"));
        };
        let (host, port) = match address {
            Value::Nil => {
                return Err(message(&format!(
                    "it knows no master named {}",
                    self.master
                )));
            }
            Value::ServerError(error) => {
                return Err(message(&format!(
                    "it refused SENTINEL: {}",
                    describe(error)
                )));
            }
            address => {
                from_redis_value_ref(address).map_err(|_| message("its reply cannot be read"))?
            }
        };
        let state: HashMap<String, String> = from_redis_value_ref(state).unwrap_or_default();
        let epoch = state
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok());
        Ok(View {
            epoch: epoch.unwrap_or(0),
            layout: Address::Tcp(HostPort { host, port }),
        })
    }
}

impl Topology for Sentinels {
    type Layout = Address;
    const PERIOD: Duration = Duration::from_millis(500);

    fn subject(&self) -> String {
        self.master.clone()
    }

    fn queries<'a>(&'a self, routes: &'a Routes, _urgent: bool) -> Vec<Query<'a, Address>> {
        self.nodes
            .iter()
            .map(|node| {
                Box::pin(self.query_master(node, routes.connector.ping_timeout)) as Query<_>
            })
            .collect()
    }

    fn table(&mut self, master: Address, routes: &Routes) -> RouteTable {
        RouteTable::One(routes.node_at(&master, true))
    }
}
