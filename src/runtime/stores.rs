//! Which store a counter is in.

use std::sync::Arc;

use crate::model::Meter;
use crate::store::{NodeHealth, Store};

#[derive(Clone)]
pub(super) struct Stores {
    pub main: Arc<dyn Store>,
    /// For one-second windows, if they have a store of their own.
    pub per_second: Option<Arc<dyn Store>>,
}

impl Stores {
    pub(super) fn of(&self, meter: Meter) -> &dyn Store {
        &**self.per_second.as_ref().filter(|_| meter.window.seconds() == 1).unwrap_or(&self.main)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<dyn Store>> {
        std::iter::once(&self.main).chain(&self.per_second)
    }

    pub(super) fn nodes(&self) -> Vec<NodeHealth> {
        self.all().flat_map(|store| store.nodes()).collect()
    }
}
