//! A worker's stores: the main one, and perhaps another for windows of one second.

use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::time::timeout;

use crate::counters::PredecessorRead;
use crate::model::{Cost, StateKind, StoreError};
use crate::store::{NodeHealth, Store};

#[derive(Clone)]
pub(super) struct Stores {
    pub main: Arc<dyn Store>,
    pub per_second: Option<Arc<dyn Store>>,
}

impl Stores {
    /// The store that keeps this kind of state.
    pub(super) fn of(&self, kind: StateKind) -> &dyn Store {
        match (&self.per_second, kind) {
            (Some(store), StateKind::Counter(meter)) if meter.window.seconds() == 1 => &**store,
            _ => &*self.main,
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<dyn Store>> {
        std::iter::once(&self.main).chain(&self.per_second)
    }

    pub(super) fn nodes(&self) -> Vec<NodeHealth> {
        self.all().flat_map(|store| store.nodes()).collect()
    }

    /// The Go service's count. It is 0 if there is none, or if weir may not read it.
    pub(super) async fn read_predecessor(
        &self,
        read: &PredecessorRead,
    ) -> Result<Cost, StoreError> {
        let limit = read.timeout.unwrap_or(Duration::MAX);
        let value = match timeout(limit, self.main.read(&read.name)).await {
            Err(_) => {
                let cause = "it did not answer a read for carry-over in time";
                return Err(StoreError::NotApplied(cause.into()));
            }
            Ok(Err(StoreError::Key(cause))) => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    tracing::warn!(%cause, "the counts of envoyproxy/ratelimit cannot be carried over");
                });
                None
            }
            Ok(value) => value?,
        };
        // Memcached pads a number that has shrunk with spaces.
        let count = value.and_then(|value| str::from_utf8(&value).ok()?.trim_end().parse().ok());
        Ok(Cost::new(count.unwrap_or(0)))
    }
}
