//! Gives the jobs of `seed` a worker's store, the process's clock, and the place to report a loss.

use std::sync::Once;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::engine::Engine;
use super::{Restored, Worker};
use crate::model::{Allowance, Key, Millis, Op, Period, Replies, StoreError, UnixTime, Verdict};
use crate::seed::{Access, NextOp, Pending, Preview};
use crate::store::Store;

pub(super) struct StoreAccess<'a> {
    pub engine: &'a Engine,
    /// The store of long counters.
    pub store: &'a dyn Store,
    /// `None` for a store in this process, whose jobs run without an async runtime.
    pub closing: Option<&'a CancellationToken>,
}

impl Access for StoreAccess<'_> {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Pending<'a, Replies> {
        self.store.apply(key, ops)
    }

    /// It is also 0 if weir may not read it.
    fn read_go_count<'a>(&'a self, name: &'a str) -> Pending<'a, u64> {
        Box::pin(async move {
            let value = match self.store.read(name).await {
                Err(StoreError::Key(cause)) => {
                    static WARNED: Once = Once::new();
                    WARNED.call_once(|| {
                        tracing::warn!(
                            %cause,
                            "the counts of envoyproxy/ratelimit cannot be carried over, so those \
                             limits start from 0"
                        );
                    });
                    None
                }
                value => value?,
            };
            // Memcached pads a number that has shrunk with spaces.
            let parse = |value: Vec<u8>| str::from_utf8(&value).ok()?.trim_end().parse().ok();
            Ok(value.and_then(parse).unwrap_or(0))
        })
    }

    fn nodes(&self) -> Vec<String> {
        let nodes = self.store.nodes().into_iter();
        nodes.map(|node| node.address).collect()
    }

    fn node_of(&self, key: &Key) -> Option<String> {
        let status = self.store.node_status(key.as_str())?;
        Some(status.address.clone())
    }

    fn is_shared(&self) -> bool {
        self.store.in_process().is_none()
    }

    fn may_evict(&self) -> bool {
        self.store.may_evict()
    }

    fn now(&self) -> UnixTime {
        self.engine.now()
    }

    fn pause(&self, length: Millis) -> BoxFuture<'_, ()> {
        let length = Duration::from_millis(length);
        Box::pin(async move {
            match self.closing {
                Some(closing) => {
                    closing
                        .run_until_cancelled(tokio::time::sleep(length))
                        .await;
                }
                // Another thread holds a record, for a few microseconds.
                None => std::thread::sleep(length),
            }
        })
    }

    fn is_closing(&self) -> bool {
        self.closing.is_none_or(CancellationToken::is_cancelled)
    }

    fn report_loss(&self, cause: &str, restored: u64) {
        let restored = Restored {
            counters: restored as usize,
            ..Restored::default()
        };
        self.engine.data_loss.report(cause, restored);
    }
}

impl Worker {
    /// What a counter in `store` would say to a call, which first follows its earlier limits.
    pub(crate) async fn preview(
        &self,
        store: &dyn Store,
        key: &Key,
        allowance: Allowance,
        stored: Verdict,
    ) -> Result<Preview, StoreError> {
        let access = self.reading(store);
        let seeder = &self.engine.seeder;
        seeder.preview(key, allowance, stored, &access).await
    }

    /// Whether an edit has carried any billing period's count into another.
    pub(crate) async fn has_moved_counts(&self, store: &dyn Store) -> Result<bool, StoreError> {
        let access = self.reading(store);
        self.engine.seeder.has_moved_counts(&access).await
    }

    /// Takes out of a counter's ended periods what an edit has carried into another.
    pub(crate) async fn leave_out_moved_count(
        &self,
        store: &dyn Store,
        key: &Key,
        periods: &mut Vec<Period>,
    ) -> Result<(), StoreError> {
        let access = self.reading(store);
        let seeder = &self.engine.seeder;
        seeder.leave_out_moved_count(key, periods, &access).await
    }

    /// For work that only reads, and so never waits.
    fn reading<'a>(&'a self, store: &'a dyn Store) -> StoreAccess<'a> {
        StoreAccess {
            engine: &self.engine,
            store,
            closing: None,
        }
    }

    /// Adds to a counter what its predecessors have not yet given it, as a call would.
    pub(crate) async fn carry_into(
        &self,
        key: &Key,
        allowance: Allowance,
    ) -> Result<(), StoreError> {
        let closing = CancellationToken::new();
        let access = StoreAccess {
            engine: &self.engine,
            store: &*self.stores.main,
            closing: Some(&closing),
        };
        let next = NextOp {
            allowance,
            is_reset: false,
        };
        self.engine.seeder.follow(key, next, &access).await
    }
}
