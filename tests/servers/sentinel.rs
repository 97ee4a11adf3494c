//! A master and its replica, watched by three Sentinels under the name `main`.

use std::collections::HashMap;

use super::{Redis, free_port, wait_until};

pub(crate) struct Sentinels {
    /// The first master, and its replica.
    pub servers: [Redis; 2],
    pub sentinels: [Redis; 3],
}

impl Sentinels {
    pub(crate) fn start() -> Self {
        let master = Redis::start();
        let replica = Redis::start_with(
            "redis-server",
            &["--replicaof", "127.0.0.1", &master.port.to_string()],
        );
        replica.wait_for_sync();
        let sentinels = [(); 3].map(|()| Redis::sentinel(&master, ""));
        for sentinel in &sentinels {
            wait_until("the Sentinels know each other and the replica", || {
                let master: HashMap<String, String> =
                    sentinel.query(&["SENTINEL", "MASTER", "main"]);
                let replicas: Vec<HashMap<String, String>> =
                    sentinel.query(&["SENTINEL", "REPLICAS", "main"]);
                master["num-other-sentinels"] == "2"
                    && replicas
                        .iter()
                        .any(|state| state["master-link-status"] == "ok")
            });
        }
        Self {
            servers: [master, replica],
            sentinels,
        }
    }

    /// For `--store`.
    pub(crate) fn url(&self) -> String {
        format!(
            "redis+sentinel://{}/main",
            self.sentinels.each_ref().map(Redis::address).join(",")
        )
    }
}

impl Redis {
    /// One Sentinel that watches `master` as `main`. `config` is added to its configuration file.
    pub(crate) fn sentinel(master: &Redis, config: &str) -> Self {
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 2000\n\
             sentinel failover-timeout main 5000\n{config}",
            master.port
        );
        Self::start_on(free_port(), "redis-server", &config, &["--sentinel"])
    }
}
