//! The time by which a store counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use crate::model::Millis;

/// Real time by default. Clones of a manual clock move together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Option<Arc<AtomicU64>>);

impl Clock {
    /// A clock that moves only when it is set.
    pub(crate) fn manual(now: Millis) -> Self {
        Self(Some(Arc::new(AtomicU64::new(now))))
    }

    /// Moves a manual clock; real time cannot be set.
    pub(crate) fn set(&self, now: Millis) {
        if let Some(time) = &self.0 {
            time.store(now, Ordering::Relaxed);
        }
    }

    /// `None` for real time, which a store with a clock of its own then uses.
    pub(crate) fn manual_now(&self) -> Option<Millis> {
        self.0.as_ref().map(|time| time.load(Ordering::Relaxed))
    }

    pub(crate) fn now(&self) -> Millis {
        let real = || {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |since| since.as_millis() as Millis)
        };
        self.manual_now().unwrap_or_else(real)
    }
}
