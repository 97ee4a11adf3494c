//! From a store's URL to the store. Nothing else names a concrete one.

use std::sync::Arc;

use super::access::ConnectError;
use super::cas::{CasStore, Items};
use super::memcached::Memcached;
use super::redis::{RedisStore, Transactions};
use super::{Clock, MemoryStore, Store, StoreSettings, StoreUrl, vigil};
use crate::model::KeyFormat;

/// Returns at once; the store dials in the background, on the runtime that this is called in.
/// `memory` is what `memory://` stands for, since all workers must share it.
pub(crate) fn open(
    settings: &StoreSettings,
    memory: &Arc<MemoryStore>,
    clock: Clock,
    keys: &KeyFormat,
) -> Result<Arc<dyn Store>, ConnectError> {
    Ok(match &settings.url {
        StoreUrl::Memory => memory.clone(),
        StoreUrl::Redis(url) if url.scripts => {
            vigil::keep(RedisStore::connect(url, settings, clock)?, keys.clone())
        }
        _ => vigil::keep(CasStore::new(items(settings)?, clock), keys.clone()),
    })
}

/// A shared store as plain bytes under keys. Like [`open`], it dials in the background.
pub(crate) fn items(settings: &StoreSettings) -> Result<Items, ConnectError> {
    Ok(match &settings.url {
        StoreUrl::Memory => return Err("memory:// is not a shared store".into()),
        StoreUrl::Redis(url) => Transactions::connect(url, settings)?,
        StoreUrl::Memcached(url) => Memcached::connect(url, settings)?,
        #[cfg(feature = "mongodb")]
        StoreUrl::Mongodb(url) => super::mongodb::Mongodb::connect(url, settings)?,
        #[cfg(not(feature = "mongodb"))]
        StoreUrl::Mongodb(_) => {
            return Err(
                "this weir was built without MongoDB; use the container image, or build it with \
                        `cargo install --path . --features mongodb`"
                    .into(),
            );
        }
    })
}
