//! An engine's side of `edits`: it keeps the history of its rules, and gives each version of them
//! the earlier ones that the planner needs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::{ActiveRules, Engine};
use crate::edits::{Generation, GenerationId, History, Shards};

impl ActiveRules {
    /// Whether some rule has a version with other keys.
    pub(crate) fn has_earlier_rules(&self) -> bool {
        self.earlier.load().is_some()
    }
}

impl Engine {
    /// What this replica announces that it runs. `None` until it has rules.
    pub(crate) fn generation(&self) -> Option<GenerationId> {
        Some(self.rules()?.generation)
    }

    /// Puts rules in force. No call meets them before they have their predecessors.
    pub(super) fn install(
        &self,
        active: ActiveRules,
        generation: Generation,
    ) -> Option<Arc<ActiveRules>> {
        let mut history = self.history.lock();
        history.run(generation, self.now());
        let earlier = history.earlier_rules(active.set());
        active.earlier.store(earlier.map(Arc::new));
        self.rules.swap(Some(Arc::new(active)))
    }

    /// Takes in the store's lines, and returns all that it should hold. `alive` has the generations
    /// that the other replicas announce. It takes time in proportion to the rules.
    pub(crate) fn merge_history(&self, lines: &[Vec<u8>], alive: &[GenerationId]) -> Shards {
        let mut history = self.history.lock();
        history.merge(lines, alive, self.now());
        self.apply_history(&history);
        let dropped = history.take_dropped();
        if dropped > 0 {
            tracing::warn!(
                dropped,
                "too many rules have been edited or removed to remember them all; those whose \
                 windows end first are no longer carried over"
            );
        }
        history.lines()
    }

    /// How this replica's rules count, as lines for an export.
    pub(crate) fn export_rules(&self) -> Vec<Vec<u8>> {
        self.history.lock().own_lines()
    }

    /// Makes the rules of an export the predecessors of those that count differently here.
    pub(crate) fn import_rules(&self, lines: &[Vec<u8>]) {
        let mut history = self.history.lock();
        history.import(lines, self.now());
        self.history_imports.fetch_add(1, Relaxed);
        self.apply_history(&history);
    }

    /// It changes whenever the history has something new for the store.
    pub(crate) fn history_revision(&self) -> (Option<GenerationId>, u64) {
        (self.generation(), self.history_imports.load(Relaxed))
    }

    fn apply_history(&self, history: &History) {
        if let Some(active) = self.rules() {
            let earlier = history.earlier_rules(active.set());
            active.earlier.store(earlier.map(Arc::new));
        }
    }

    /// How many rules have a limit with a predecessor, and how many of those follow a limit that
    /// another replica still runs.
    pub(crate) fn carried_rules(&self) -> (usize, usize) {
        let earlier = self.rules().and_then(|active| active.earlier.load_full());
        earlier.map_or((0, 0), |earlier| earlier.count(self.now()))
    }
}
