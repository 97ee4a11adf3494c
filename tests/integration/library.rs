//! The crate's public API, as a dependent crate sees it, and the programs in `examples/`.

mod examples;
mod layer;
mod limiter;

use std::time::Duration;

use weir::Store;

use crate::support::wait::TEST_TIMEOUT;

const HOUR: Duration = Duration::from_secs(3600);

/// A busy machine must not look like a dead store.
fn open(url: &str) -> Store {
    Store::builder(url).timeout(TEST_TIMEOUT).open().unwrap()
}

/// A Redis that refuses every command, for want of a password.
fn failing_store() -> (crate::servers::Redis, Store) {
    let redis = crate::servers::Redis::start_with("redis-server", &["--requirepass", "right"]);
    let store = open(&format!("redis://:hunter2@{}", redis.address()));
    (redis, store)
}
