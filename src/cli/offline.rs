//! Decides calls with no running service, for `weir test` and `weir replay`.
//!
//! It is the service's own decision path, with counters in memory and a clock that the caller sets.

use std::sync::Arc;
use std::time::Duration;

use crate::config::CountingSettings;
use crate::model::{Millis, Request};
use crate::rules::RuleSet;
use crate::runtime::{ActiveRules, Engine, Outcome, Refusal, Worker};
use crate::store::{Clock, MemoryStore};

/// So many that no counter is evicted before it expires, which would change a result.
const MAX_KEYS: usize = u32::MAX as usize;

pub(super) struct OfflineService {
    worker: Arc<Worker>,
    clock: Clock,
    pub rules: Arc<ActiveRules>,
}

impl OfflineService {
    pub(super) fn new(rules: RuleSet, settings: &CountingSettings) -> Result<Self, String> {
        let clock = Clock::manual(0);
        let store = Arc::new(MemoryStore::new(MAX_KEYS, clock.clone()));
        let engine = Engine::new(settings.behaviour(Duration::from_secs(1))?, store.clone());
        engine.set_rules(rules);
        let rules = engine.rules().ok_or(Refusal::NoRules.to_string())?;
        Ok(Self {
            worker: Worker::new(engine, store, None),
            clock,
            rules,
        })
    }

    pub(super) fn with_empty_counters(&self) -> Self {
        let store = Arc::new(MemoryStore::new(MAX_KEYS, self.clock.clone()));
        let worker = Worker::new(self.worker.engine().clone(), store, None);
        Self {
            worker,
            clock: self.clock.clone(),
            rules: self.rules.clone(),
        }
    }

    pub(super) fn decide(&self, at: Millis, request: &Request) -> Result<Outcome, Refusal> {
        self.clock.set(at);
        // Counters in memory answer at once, so this never waits and needs no runtime.
        futures_executor::block_on(self.worker.decide(request, None))
    }
}
