//! Health checks: whether this process should be sent traffic, over HTTP and over gRPC.
//!
//! By default a failed store does not fail them. Deployments use the same check for liveness, and
//! restarting a rate limiter does not repair its store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use crate::config::HealthSettings;
use crate::runtime::Worker;
use crate::store::NodeHealth;

const STORE_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Envoy asks about the first; the Go service's users about the second.
const GRPC_NAMES: [&str; 3] = [
    "",
    "ratelimit",
    "envoy.service.ratelimit.v3.RateLimitService",
];

pub(crate) struct Health {
    settings: HealthSettings,
    workers: Vec<Arc<Worker>>,
    pub draining: CancellationToken,
    reporter: HealthReporter,
    /// What gRPC clients were last told. Telling them again would wake every `Watch`.
    published: tokio::sync::Mutex<[Option<bool>; GRPC_NAMES.len()]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StoreState {
    Ok,
    /// Some nodes are down.
    Degraded,
    Down,
}

#[derive(Debug, serde::Serialize)]
pub(crate) struct StoreHealth {
    pub status: StoreState,
    pub nodes: Vec<NodeHealth>,
}

impl Health {
    pub(crate) fn new(settings: HealthSettings, workers: Vec<Arc<Worker>>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            workers,
            draining: CancellationToken::new(),
            reporter: HealthReporter::new(),
            published: Default::default(),
        })
    }

    /// Why the process should get no traffic, if so.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        self.problem_needing(self.settings.needs_store)
    }

    fn problem_needing(&self, store: bool) -> Option<&'static str> {
        let has_rules = |worker: &Arc<Worker>| {
            worker
                .engine()
                .rules()
                .is_some_and(|rules| !rules.set().is_empty())
        };
        if self.draining.is_cancelled() {
            Some("draining")
        } else if self.settings.needs_rules && !self.workers.iter().all(has_rules) {
            Some("no rules are loaded")
        } else if store && self.store().status == StoreState::Down {
            Some("the store is unreachable")
        } else {
            None
        }
    }

    /// A node is up if every worker reaches it.
    pub(crate) fn store(&self) -> StoreHealth {
        let mut by_address = BTreeMap::<String, NodeHealth>::new();
        for node in self.workers.iter().flat_map(|worker| worker.nodes()) {
            if by_address.get(&node.address).is_none_or(|seen| seen.up) {
                by_address.insert(node.address.clone(), node);
            }
        }
        let nodes: Vec<_> = by_address.into_values().collect();
        let status = match nodes.iter().filter(|node| node.up).count() {
            up if up == nodes.len() => StoreState::Ok,
            0 => StoreState::Down,
            _ => StoreState::Degraded,
        };
        StoreHealth { status, nodes }
    }

    pub(crate) async fn start_draining(&self) {
        self.draining.cancel();
        self.publish().await;
    }

    /// Brings gRPC health up to date. HTTP health is worked out on each request.
    pub(crate) async fn publish(&self) {
        let mut published = self.published.lock().await;
        for (name, published) in GRPC_NAMES.into_iter().zip(&mut *published) {
            let ignores_store = name.is_empty() && self.settings.unnamed_ignores_store;
            let serving = self
                .problem_needing(self.settings.needs_store && !ignores_store)
                .is_none();
            if published.replace(serving) != Some(serving) {
                let status = if serving {
                    ServingStatus::Serving
                } else {
                    ServingStatus::NotServing
                };
                self.reporter.set_service_status(name, status).await;
            }
        }
    }

    /// Keeps gRPC health up to date with the store's, for as long as the process runs.
    pub(crate) async fn follow_store(self: Arc<Self>) {
        loop {
            tokio::time::sleep(STORE_POLL_INTERVAL).await;
            self.publish().await;
        }
    }

    pub(crate) fn grpc_service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }
}
