//! The admin listener: usage, resets, overrides, lists of subjects, the console and the Go service's debug routes.
//!
//! Only static pages are outside the guard.

mod caller;
pub(crate) mod config;
mod counters;
pub(crate) mod covered;
mod guard;
mod listing;
mod openapi;
mod seen;
pub(crate) mod selection;
mod token;
mod top;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use http::StatusCode;

use crate::context::Context;
use crate::http_api::subject::ApiError;
use crate::net::Address;
use crate::overrides::storage::Book;
use crate::store::Store;
use crate::store::url::Secret;
use guard::{Guard, Need};
use token::Token;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Admin")]
pub(crate) struct AdminSettings {
    /// Require this bearer token on the admin listener. Without one, only a loopback listener accepts changes
    #[arg(
        long,
        env = "WEIR_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        allow_hyphen_values = true
    )]
    pub admin_token: Option<Secret>,

    /// A file that holds that token, read again for each request
    #[arg(
        long,
        env = "WEIR_ADMIN_TOKEN_FILE",
        value_name = "FILE",
        conflicts_with = "admin_token"
    )]
    pub admin_token_file: Option<PathBuf>,

    /// Who may read /rlconfig and /stats
    #[arg(
        long,
        env = "WEIR_DEBUG_ROUTES",
        value_name = "ACCESS",
        default_value = "open",
        ignore_case = true
    )]
    pub debug_routes: DebugRoutes,

    /// Set by `weir compat`, whose debug port is open to the network.
    #[arg(skip)]
    pub only_go_routes_without_token: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum DebugRoutes {
    /// They need no token
    #[default]
    Open,
    /// Only whoever may make changes
    Token,
}

impl AdminSettings {
    /// Whether more is served than the Go service's routes.
    pub(crate) fn serves_own_routes(&self) -> bool {
        !self.only_go_routes_without_token
            || self.admin_token.is_some()
            || self.admin_token_file.is_some()
    }
}

/// What the admin routes work with.
#[derive(Clone)]
pub(crate) struct Admin {
    pub context: Context,
    pub book: Arc<Book>,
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

/// `local` says whether the listener is on loopback or a unix socket, and `http` where the HTTP port listens.
pub(crate) fn router(
    admin: Admin,
    console_routes: Router,
    console_pages: Router,
    settings: &AdminSettings,
    local: bool,
    http: &Address,
) -> Result<Router, String> {
    let guard = Arc::new(Guard {
        token: Token::new(settings)?,
        local,
    });
    let needing = |need| from_fn_with_state((guard.clone(), need), guard::admit);
    let go_routes = crate::go_compat::routes::debug_router(&admin.context);
    if guard.token.is_some() && settings.debug_routes == DebugRoutes::Open {
        tracing::warn!(
            "/rlconfig and /stats show the rules without the admin token; --debug-routes token closes them"
        );
    }
    let go_routes = match settings.debug_routes {
        DebugRoutes::Token => go_routes.route_layer(needing(Need::Change)),
        DebugRoutes::Open if settings.only_go_routes_without_token => go_routes,
        DebugRoutes::Open => go_routes.layer(needing(Need::Look)),
    };
    if !settings.serves_own_routes() {
        return Ok(go_routes);
    }
    let reads = Router::new()
        .route("/stats/{client_id}", get(counters::stats))
        .route("/usage", get(counters::usage))
        .route("/top", get(top::top))
        .route("/counters", get(listing::counters))
        .route("/config", get(config::list::list))
        .with_state(admin.clone())
        .merge(console_routes)
        .route_layer(needing(Need::Read));
    let changes = Router::new()
        .route("/reset", post(counters::reset))
        .route(
            "/config",
            post(config::set)
                .put(config::restore)
                .delete(config::remove),
        )
        .with_state(admin)
        .route_layer(needing(Need::Change));
    let http = http.clone();
    let pages = console_pages.route("/openapi.json", get(async move || openapi::document(&http)));
    Ok(pages
        .merge(reads)
        .merge(changes)
        .fallback_service(go_routes))
}

/// For work that grows with the rules or the overrides: this listener's thread also accepts every connection.
pub(crate) async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(interrupted)?
}

/// For a change: a caller who hangs up must not leave it half made, or out of the audit log.
async fn to_its_end<T: Send + 'static>(
    change: impl Future<Output = T> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(change).await.map_err(interrupted)
}

fn interrupted(error: tokio::task::JoinError) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error)
}
