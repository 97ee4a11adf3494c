//! Asks the Sentinels where the master is.
//!
//! They are asked all the time, because after a planned failover the old master goes on accepting writes,
//! and losing them, for some seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use redis::{Value, cmd, from_redis_value_ref};

use super::greeter::Greeter;
use super::node::RedisNode;
use super::refusal::describe;
use super::routes::{RouteTable, Routes};
use super::survey::{Inquiry, Sighting, Topology};
use crate::net::{Address, HostPort, patiently};

pub(super) struct Sentinels {
    nodes: Vec<Arc<RedisNode>>,
    master: String,
}

impl Sentinels {
    pub(super) fn start(hosts: &[HostPort], master: &str, greeter: Greeter) -> Self {
        let greeter = Arc::new(greeter);
        let start = |host: &HostPort| {
            RedisNode::start(
                Address::Tcp(host.clone()),
                greeter.clone(),
                Arc::default(),
                false,
            )
        };
        Self {
            nodes: hosts.iter().map(start).collect(),
            master: master.to_owned(),
        }
    }

    async fn ask(&self, node: &RedisNode, patience: Duration) -> Result<Sighting<Address>, String> {
        let says = |cause: &str| node.breaker.says(cause).to_string();
        let link = node
            .breaker
            .link()
            .await
            .map_err(|cause| cause.to_string())?;
        // MASTER has the epoch, but keeps the old address until every replica has been told of the new one.
        let commands = ["MASTER", "GET-MASTER-ADDR-BY-NAME"]
            .map(|name| cmd("SENTINEL").arg(name).arg(&self.master).take());
        let replies = patiently(patience, link.ask_all(&commands, None))
            .await
            .and_then(Result::ok);
        let Some([state, address]) = replies.as_deref() else {
            return Err(says("it does not answer"));
        };
        let (host, port) = match address {
            Value::Nil => return Err(says(&format!("it knows no master named {}", self.master))),
            Value::ServerError(error) => {
                return Err(says(&format!("it refused SENTINEL: {}", describe(error))));
            }
            address => {
                from_redis_value_ref(address).map_err(|_| says("its reply cannot be read"))?
            }
        };
        let state: HashMap<String, String> = from_redis_value_ref(state).unwrap_or_default();
        let epoch = state
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok());
        Ok(Sighting {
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

    fn inquiries<'a>(&'a self, routes: &'a Routes, _urgent: bool) -> Vec<Inquiry<'a, Address>> {
        self.nodes
            .iter()
            .map(|node| Box::pin(self.ask(node, routes.greeter.patience)) as Inquiry<_>)
            .collect()
    }

    fn table(&mut self, master: Address, routes: &Routes) -> RouteTable {
        RouteTable::One(routes.node_at(&master, true))
    }
}
