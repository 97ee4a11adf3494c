//! A bounded log of descriptors that reached no rule, each with the reason.

use std::sync::Arc;
use std::time::Duration;

use super::ActiveRules;
use crate::metrics::Throttle;
use crate::model::Entry;
use crate::rules::escape;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sampler {
    throttle: Throttle,
}

impl Sampler {
    /// Logs at most one descriptor a second. With `secret_values`, only its keys: an explanation quotes values.
    pub(super) fn offer(
        &self,
        rules: &Arc<ActiveRules>,
        domain: &bytes::Bytes,
        entries: &[Entry],
        secret_values: bool,
    ) {
        if !self.throttle.admits(INTERVAL) {
            return;
        }
        let (rules, domain, entries) = (rules.clone(), domain.clone(), entries.to_vec());
        // Explaining searches the rules for near misses, which is too slow for a worker.
        tokio::task::spawn_blocking(move || {
            if secret_values {
                let keys: Vec<_> = entries
                    .iter()
                    .take(24)
                    .map(|entry| escape(&entry.key).to_string())
                    .collect();
                tracing::info!(domain = %escape(&domain), keys = keys.join(","), "a descriptor matched no rule");
            } else {
                let explanation = rules.set().explain(&domain, &entries).to_string();
                tracing::info!(domain = %escape(&domain), explanation, "a descriptor matched no rule");
            }
        });
    }
}
