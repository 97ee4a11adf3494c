//! Which store a counter is in, and the store call that a batch stands for.

use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::time::timeout;

use crate::counters::{Batch, LookUp};
use crate::model::{MAX_COUNT, Meter, StoreError, Verdict, Verdicts};
use crate::store::{NodeHealth, Store};

#[derive(Clone)]
pub(super) struct Stores {
    pub main: Arc<dyn Store>,
    /// For one-second windows, if they have a store of their own.
    pub per_second: Option<Arc<dyn Store>>,
}

impl Stores {
    pub(super) fn of(&self, meter: Meter) -> &dyn Store {
        &**self
            .per_second
            .as_ref()
            .filter(|_| meter.window.seconds() == 1)
            .unwrap_or(&self.main)
    }

    pub(super) async fn send(&self, batch: &Batch) -> Result<Verdicts, StoreError> {
        let store = self.of(batch.key.meter());
        match &batch.look_up {
            None => store.apply(&batch.key, &batch.operations).await,
            Some(look_up) => Box::pin(count(store, look_up)).await,
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<dyn Store>> {
        std::iter::once(&self.main).chain(&self.per_second)
    }

    pub(super) fn nodes(&self) -> Vec<NodeHealth> {
        self.all().flat_map(|store| store.nodes()).collect()
    }
}

/// The count of envoyproxy/ratelimit, as one verdict.
async fn count(
    store: &dyn Store,
    LookUp { name, patience, .. }: &LookUp,
) -> Result<Verdicts, StoreError> {
    let value = match timeout(
        patience.map_or(Duration::MAX, Duration::from_micros),
        store.read(name),
    )
    .await
    {
        Err(_) => {
            return Err(StoreError::NotApplied(
                "it did not answer a read for carry-over in time".into(),
            ));
        }
        Ok(Err(StoreError::Key(cause))) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!(%cause, "the counts of envoyproxy/ratelimit cannot be carried over"));
            None
        }
        Ok(value) => value?,
    };
    // Memcached pads a number that has shrunk with spaces.
    let count = value.and_then(|value| str::from_utf8(&value).ok()?.trim_end().parse::<u64>().ok());
    Ok([Verdict {
        used: count.unwrap_or(0).min(MAX_COUNT),
        ..Verdict::default()
    }]
    .into())
}
