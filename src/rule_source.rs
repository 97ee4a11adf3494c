//! Feeds the engine its rules. A bad file is fatal at the start; any other bad set leaves the last good one in force.

mod files;
mod xds;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub(crate) use files::{RuleFiles, Select, Watcher};
pub(crate) use xds::{Xds, XdsSettings};

use crate::config::Settings;
use crate::health::Health;
use crate::rules::{self, Loaded, Problems};
use crate::runtime::{ActiveRules, Engine, Worker};
use crate::telemetry::audit::AuditLine;

const EXAMPLES: [(&str, &[u8]); 2] = [
    (
        "the built-in default",
        include_bytes!("../config/default.yaml"),
    ),
    (
        "the built-in example",
        include_bytes!("../config/example.yaml"),
    ),
];
/// Long enough for the calls that use replaced rules to end.
const RETIREMENT: Duration = Duration::from_secs(2);
const MAX_LOGGED_WARNINGS: usize = 100;

pub(crate) struct RuleSource {
    /// Cancelled by the first good rules.
    pub loaded: CancellationToken,
    watcher: Option<Watcher>,
}

impl RuleSource {
    pub(crate) fn start(
        settings: &Settings,
        worker: &Arc<Worker>,
        health: &Arc<Health>,
    ) -> Result<Self, tower::BoxError> {
        let (store, mut options) = (worker.clone(), settings.counting.defaults.options());
        options.check = Some(Arc::new(move |limit| store.check(limit)));
        let source = Self {
            loaded: CancellationToken::new(),
            watcher: None,
        };
        let sink = RuleInstaller {
            origin: if settings.xds.xds_addr.is_some() {
                "xds"
            } else {
                "files"
            },
            engine: worker.engine().clone(),
            health: health.clone(),
            loaded: source.loaded.clone(),
            runtime: Handle::current(),
        };
        if let Some(address) = &settings.xds.xds_addr {
            tokio::spawn(
                Xds::new(address, &settings.xds, options, move |change| {
                    sink.take(change)
                })?
                .run(),
            );
            return Ok(source);
        }
        let Some(path) = &settings.rules else {
            tracing::warn!(
                "no --rules given: using the built-in example, for the domains `demo` and `default`"
            );
            sink.take(Ok(rules::load_files(EXAMPLES, &options).map_err(unusable)?));
            return Ok(source);
        };
        // The watcher's thread waits here, so that a change cannot be overwritten by the first load.
        let order = Arc::new(parking_lot::Mutex::new(sink));
        let first = order.lock();
        let later = order.clone();
        let files = RuleFiles {
            path: path.clone(),
            select: settings.select.clone(),
        };
        let (loaded, watcher) = files
            .watch(options, move |change| later.lock().take(change))
            .map_err(unusable)?;
        if loaded.rules.is_empty() {
            tracing::warn!(
                ?path,
                "no rule files are there yet, so every request is allowed"
            );
        }
        first.take(Ok(loaded));
        Ok(Self {
            watcher: Some(watcher),
            ..source
        })
    }

    pub(crate) fn reload(&self) {
        if let Some(watcher) = &self.watcher {
            watcher.reload();
        }
    }
}

fn unusable(problems: Problems) -> String {
    format!("the rules cannot be loaded:\n{problems}")
}

struct RuleInstaller {
    origin: &'static str,
    engine: Arc<Engine>,
    health: Arc<Health>,
    loaded: CancellationToken,
    runtime: Handle,
}

impl RuleInstaller {
    fn audit(&self, before: &ActiveRules) {
        let summary = |rules: &ActiveRules| {
            let set = rules.set();
            json!({"digest": set.digest(), "domains": set.domains().count(), "rules": set.rules().len()})
        };
        let (before, after) = (
            summary(before),
            json!(self.engine.rules().as_deref().map(summary)),
        );
        let (action, message) = ("rules_reloaded", "loaded rules");
        AuditLine {
            action,
            message,
            subject: Value::Null,
            before,
            after,
            caller: self.origin,
            reason: None,
        }
        .log(&self.engine);
    }

    fn take(&self, change: Result<Loaded, Problems>) {
        let Loaded { rules, warnings } = match change {
            Ok(loaded) => loaded,
            Err(problems) => {
                let problems = problems.to_string();
                let rules_digest = self
                    .engine
                    .rules()
                    .map(|rules| rules.set().digest().to_owned());
                let (audit, caller) = ("rules_refused", self.origin);
                tracing::error!(
                    audit,
                    problems,
                    caller,
                    rules_digest,
                    "the new rules are refused; the last good ones stay in force"
                );
                return self.engine.metrics().record_reload(Some(problems));
            }
        };
        for warning in warnings.iter().take(MAX_LOGGED_WARNINGS) {
            tracing::warn!("{warning}");
        }
        let (domains, count) = (rules.domains().count(), rules.rules().len());
        let rules_digest = rules.digest().to_owned();
        let replaced = self.engine.set_rules(rules);
        self.engine.metrics().record_reload(None);
        match &replaced {
            Some(before) => self.audit(before),
            None => tracing::info!(domains, rules = count, rules_digest, "loaded rules"),
        }
        self.loaded.cancel();

        let health = self.health.clone();
        self.runtime.spawn(async move {
            health.publish().await;
            tokio::time::sleep(RETIREMENT).await;
            tokio::task::spawn_blocking(move || drop(replaced));
        });
    }
}
