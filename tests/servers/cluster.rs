//! A Redis Cluster whose slots are spread evenly over its masters.

use super::{Redis, free_port, wait_until};

const SLOTS: usize = 16_384;

pub(crate) struct Cluster {
    /// The first masters, then their replicas in the same order.
    pub nodes: Vec<Redis>,
    name: String,
    arguments: Vec<String>,
}

impl Cluster {
    /// Starts a cluster. That takes two seconds, during which a new master refuses writes.
    pub(crate) fn start(masters: usize, replicas_each: usize) -> Self {
        Self::start_with("redis-server", &[], masters, replicas_each)
    }

    pub(crate) fn start_with(
        name: &str,
        arguments: &[&str],
        masters: usize,
        replicas_each: usize,
    ) -> Self {
        let arguments = arguments
            .iter()
            .map(|&argument| argument.to_owned())
            .collect();
        let mut cluster = Self {
            nodes: Vec::new(),
            name: name.to_owned(),
            arguments,
        };
        for index in 0..masters * (1 + replicas_each) {
            let node = cluster.start_node();
            node.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            if index < masters {
                let slots = index * SLOTS / masters..(index + 1) * SLOTS / masters;
                node.run(&[
                    "CLUSTER",
                    "ADDSLOTSRANGE",
                    &slots.start.to_string(),
                    &(slots.end - 1).to_string(),
                ]);
            }
            cluster.introduce(node);
        }
        cluster.wait_for_agreement();
        let replicas = &cluster.nodes[masters..];
        for (replica, master) in replicas.iter().zip(cluster.nodes[..masters].iter().cycle()) {
            replica.run(&["CLUSTER", "REPLICATE", &id(master)]);
        }
        for replica in replicas {
            replica.wait_for_sync();
        }
        // A master votes only for a node that it knows to be a replica.
        for node in &cluster.nodes {
            wait_until("every node knows the replicas", || {
                node.query::<String>(&["CLUSTER", "NODES"])
                    .matches("slave")
                    .count()
                    == replicas.len()
            });
        }
        cluster
    }

    /// Keeps the nodes from giving up on each other, so that one that was frozen resumes as it was.
    pub(crate) fn disable_failure_detection(&self) {
        for node in &self.nodes {
            node.run(&["CONFIG", "SET", "cluster-node-timeout", "600000"]);
        }
    }

    fn start_node(&self) -> Redis {
        let config = format!(
            "cluster-enabled yes\ncluster-port {}\ncluster-node-timeout 2000\n\
             cluster-require-full-coverage no\n\
             cluster-allow-replica-migration no\ncluster-replica-validity-factor 0\n",
            free_port()
        );
        let arguments: Vec<&str> = self.arguments.iter().map(String::as_str).collect();
        Redis::start_on(free_port(), &self.name, &config, &arguments)
    }

    fn introduce(&mut self, node: Redis) {
        let (_, bus): (String, String) = node.query(&["CONFIG", "GET", "cluster-port"]);
        for other in &self.nodes {
            other.run(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), &bus]);
        }
        self.nodes.push(node);
    }

    fn wait_for_agreement(&self) {
        let ids: Vec<String> = self.nodes.iter().map(id).collect();
        for node in &self.nodes {
            wait_until("the cluster has formed", || {
                let known: String = node.query(&["CLUSTER", "NODES"]);
                let info: String = node.query(&["CLUSTER", "INFO"]);
                ids.iter().all(|id| known.contains(id))
                    && info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
            });
        }
    }

    /// Adds a master that has no slots yet, and gives its index.
    pub(crate) fn add_node(&mut self) -> usize {
        self.introduce(self.start_node());
        self.wait_for_agreement();
        self.nodes.len() - 1
    }

    /// Takes a node that has no slots out of the cluster, and stops it.
    pub(crate) fn remove_node(&mut self, index: usize) {
        let id = id(&self.nodes.remove(index));
        for node in &self.nodes {
            node.run(&["CLUSTER", "FORGET", &id]);
        }
    }

    /// For `--store`. It lists every node.
    pub(crate) fn url(&self) -> String {
        format!(
            "redis+cluster://{}",
            self.nodes
                .iter()
                .map(Redis::address)
                .collect::<Vec<_>>()
                .join(",")
        )
    }

    /// The first step of [`Self::move_slot`], after which the keys are still where they were.
    pub(crate) fn start_moving_slot(&self, slot: u16, from: usize, to: usize) {
        let slot = slot.to_string();
        let source = &self.nodes[from];
        let target = &self.nodes[to];
        target.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source)]);
        source.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target)]);
    }

    /// Moves a slot between masters as `redis-cli --cluster reshard` does. `midway` runs when its
    /// keys have moved but the slot has not, which is when clients are told ASK.
    pub(crate) fn move_slot(&self, slot: u16, from: usize, to: usize, midway: impl FnOnce()) {
        self.start_moving_slot(slot, from, to);
        let slot = slot.to_string();
        let source = &self.nodes[from];
        let target = &self.nodes[to];
        for key in source.query::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000000"]) {
            source.run(&[
                "MIGRATE",
                "127.0.0.1",
                &target.port.to_string(),
                &key,
                "0",
                "30000",
            ]);
        }
        midway();
        // The target claims the slot with the next epoch, so it must know the latest.
        wait_until("the nodes agree on the epoch", || {
            let epoch = |node: &Redis| {
                let info: String = node.query(&["CLUSTER", "INFO"]);
                let mut lines = info.lines().map(str::to_owned);
                lines.find(|line| line.starts_with("cluster_current_epoch"))
            };
            epoch(source) == epoch(target)
        });
        for node in [target, source] {
            node.run(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(target)]);
        }
    }
}

fn id(node: &Redis) -> String {
    node.query(&["CLUSTER", "MYID"])
}
