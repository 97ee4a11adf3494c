//! Asks the Sentinels where the master is.
//!
//! They are asked all the time, because after a planned failover the old master goes on accepting writes,
//! and losing them, for some seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use redis::{Value, cmd, from_redis_value};
use tokio::time::timeout;

use super::dial::{Address, Dialer};
use super::node::Node;
use super::refusal::describe;
use super::routes::{Routes, Table};
use super::survey::{Answer, Question, Topology};
use crate::store::url::HostPort;

pub(super) struct Sentinels {
    nodes: Vec<Arc<Node>>,
    master: String,
}

impl Sentinels {
    pub(super) fn start(hosts: &[HostPort], master: &str, dialer: Dialer) -> Self {
        let dialer = Arc::new(dialer);
        let start = |host: &HostPort| Node::start(Address::Tcp(host.clone()), dialer.clone(), Arc::default(), false);
        Self { nodes: hosts.iter().map(start).collect(), master: master.to_owned() }
    }

    async fn ask(&self, node: &Node, patience: Duration) -> Result<Answer<Address>, String> {
        let says = |cause: &str| format!("Sentinel at {}: {cause}", node.address);
        let link = node.link().await.map_err(|cause| cause.to_string())?;
        // MASTER has the epoch, but keeps the old address until every replica has been told of the new one.
        let question = |name: &str| cmd("SENTINEL").arg(name).arg(&self.master).take();
        let replies = timeout(patience, link.ask_pair(&question("MASTER"), &question("GET-MASTER-ADDR-BY-NAME"))).await;
        let Ok(Ok((state, address))) = replies else { return Err(says("it does not answer")) };
        let (host, port) = match address {
            Value::Nil => return Err(says(&format!("it knows no master named {}", self.master))),
            Value::ServerError(error) => return Err(says(&format!("it refused SENTINEL: {}", describe(&error)))),
            address => from_redis_value(address).map_err(|_| says("its reply cannot be read"))?,
        };
        let state: HashMap<String, String> = from_redis_value(state).unwrap_or_default();
        let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
        Ok(Answer { epoch: epoch.unwrap_or(0), layout: Address::Tcp(HostPort { host, port }) })
    }
}

impl Topology for Sentinels {
    type Layout = Address;
    const PERIOD: Duration = Duration::from_millis(500);

    fn subject(&self) -> String {
        self.master.clone()
    }

    fn questions<'a>(&'a self, routes: &'a Routes, _urgent: bool) -> Vec<Question<'a, Address>> {
        self.nodes.iter().map(|node| Box::pin(self.ask(node, routes.dialer.patience)) as Question<_>).collect()
    }

    fn table(&mut self, master: Address, routes: &Routes) -> Table {
        Table::One(routes.node_at(&master, true))
    }
}
