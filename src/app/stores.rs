//! From a store's URL to the store. Nothing else names a concrete one.

use std::sync::Arc;

use super::StartError;
use crate::store::redis::RedisStore;
use crate::store::{Clock, MemoryStore, Store, StoreSettings, StoreUrl};

/// Returns at once; the store dials in the background, on the runtime that this is called in.
/// `memory` is what `memory://` stands for, since all workers must share it.
pub(crate) fn open(
    settings: &StoreSettings,
    memory: &Arc<MemoryStore>,
    clock: Clock,
) -> Result<Arc<dyn Store>, StartError> {
    Ok(match &settings.url {
        StoreUrl::Memory => memory.clone(),
        StoreUrl::Redis(url) if url.scripts => Arc::new(RedisStore::connect(url, settings, clock)?),
        _ => return Err("this store is not supported".into()),
    })
}
