//! The admin listener: the API with which operators look at and change a running weir.
//!
//! [`router`] joins its routes with the console's and the Go service's debug routes. Every route
//! but the static pages passes the [`guard`], which checks the token or the request's origin.
//!
//! The listener's thread also accepts every connection, so handlers move long work off it with
//! [`in_background`]. They read counters on a store connection that no decision uses.

mod counters;
mod export;
mod import;

mod guard;
mod identify;
pub(crate) mod lists;
mod openapi;
pub(crate) mod overrides;
mod periods;
mod top;
pub(crate) mod usage;
mod walk;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};
use axum::{Extension, Router};
use http::StatusCode;

use crate::config::{AdminSettings, DebugRoutes};
use crate::context::Context;
use crate::http_api::ApiError;
use crate::listen::Listener;
use crate::overrides::storage::OverrideStore;
use crate::replicas::Replicas;
use crate::store::Store;
use guard::{Access, Guard};
pub(crate) use import::{ImportReply, read_override};
pub(crate) use top::announce_denials;

/// What the admin routes work with.
#[derive(Clone)]
pub(crate) struct Admin {
    pub context: Context,
    pub overrides: Arc<OverrideStore>,
    pub replicas: Arc<Replicas>,
    /// A connection that no decision uses.
    pub store: LazyStore,
}

impl Admin {
    async fn store(&self) -> Result<Arc<dyn Store>, ApiError> {
        let store = (self.store)()
            .map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))?;
        store.started().await;
        Ok(store)
    }
}

/// Connects when it is first asked for, and keeps that connection.
pub(crate) type LazyStore = Arc<dyn Fn() -> Result<Arc<dyn Store>, String> + Send + Sync>;

/// `local` says whether the listener is on loopback or a unix socket, and `http` is the HTTP
/// listener.
pub(crate) fn router(
    admin: Admin,
    console_routes: Router,
    console_pages: Router,
    go_routes: Router,
    settings: &AdminSettings,
    local: bool,
    http: &Listener,
) -> Result<Router, String> {
    let guard = Arc::new(Guard::new(settings, local)?);
    let guarded = |access| from_fn_with_state((guard.clone(), access), guard::check_access);
    if guard.tokens.is_some() && settings.debug_routes == DebugRoutes::Open {
        tracing::warn!(
            "/rlconfig and /stats show the rules without the admin token; to require it, use \
             --debug-routes token"
        );
    }
    let go_routes = match settings.debug_routes {
        // They show the secret values that rules spell out, so `read` is not enough.
        DebugRoutes::Token => go_routes.route_layer(guarded(Access::Change)),
        DebugRoutes::Open if settings.only_go_routes_without_token => go_routes,
        DebugRoutes::Open => go_routes.layer(guarded(Access::Debug)),
    };
    if !settings.serves_own_routes() {
        return Ok(go_routes);
    }
    let cursors = Extension(Arc::new(walk::HiddenCursors::default()));
    let reads = Router::new()
        .route("/stats/{client_id}", get(usage::stats))
        .route("/usage", get(usage::usage))
        .route("/top", get(top::top))
        .route("/counters", get(counters::counters).layer(cursors.clone()))
        .route("/periods", get(periods::periods).layer(cursors))
        .route("/config", get(overrides::list))
        .with_state(admin.clone())
        .merge(console_routes)
        .route_layer(guarded(Access::Read));
    let changes = Router::new()
        .route("/reset", post(usage::reset))
        .route(
            "/config",
            post(overrides::set)
                .put(overrides::restore)
                .delete(overrides::remove),
        )
        // An export changes nothing, but has whole values.
        .route("/export", get(export::export))
        .route("/import", post(import::import))
        .route("/config/sets/{name}", put(overrides::sets::replace))
        .with_state(admin)
        .route_layer(guarded(Access::Change));
    let scheme = if http.has_tls() { "https" } else { "http" };
    let http = http.address().clone();
    let pages = console_pages.route(
        "/openapi.json",
        get(async move || openapi::document(scheme, &http)),
    );
    Ok(pages
        .merge(reads)
        .merge(changes)
        .fallback_service(go_routes))
}

/// Runs work that grows with the rules or the overrides on a blocking thread.
pub(crate) async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(interrupted)?
}

/// Runs a change to its end even if the caller hangs up, so that it is neither left half made nor
/// missing from the audit log.
async fn uncancellable<T: Send + 'static>(
    change: impl Future<Output = T> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(change).await.map_err(interrupted)
}

fn interrupted(error: tokio::task::JoinError) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error)
}
