//! The admin listener: usage, resets, overrides, the console and the Go service's debug routes.
//!
//! Only static pages are outside the guard.

mod config;
mod console;
mod counters;
mod guard;
mod openapi;
mod token;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};

use super::Context;
use crate::server::overrides::Book;
use crate::store::url::Secret;
use guard::{Guard, Need};
use token::Token;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Admin")]
pub(crate) struct AdminSettings {
    /// Require this bearer token on the admin listener. Without one, only a loopback listener accepts changes
    #[arg(long, env = "WEIR_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", allow_hyphen_values = true)]
    pub admin_token: Option<Secret>,

    /// A file that holds that token, read again for each request
    #[arg(long, env = "WEIR_ADMIN_TOKEN_FILE", value_name = "FILE", conflicts_with = "admin_token")]
    pub admin_token_file: Option<PathBuf>,

    /// Set by `weir compat`, whose debug port is open to the network.
    #[arg(skip)]
    pub only_go_routes_without_token: bool,
}

#[derive(Clone)]
struct Admin {
    context: Context,
    book: Arc<Book>,
}

/// `local` says whether the listener is on loopback or a unix socket.
pub(crate) fn router(
    context: &Context,
    settings: &AdminSettings,
    book: Arc<Book>,
    local: bool,
) -> Result<Router, String> {
    let token = Token::new(settings)?;
    let mut go_routes = super::go::debug_router(context);
    if settings.only_go_routes_without_token && token.is_none() {
        return Ok(go_routes);
    }
    let guard = Arc::new(Guard { token, local });
    let needing = |need| from_fn_with_state((guard.clone(), need), guard::admit);
    if !settings.only_go_routes_without_token {
        go_routes = go_routes.layer(needing(Need::Look));
    }
    let admin = Admin { context: context.clone(), book };
    let reads = Router::new()
        .route("/stats/{client_id}", get(counters::stats))
        .route("/usage", get(counters::usage))
        .route("/config", get(config::list))
        .with_state(admin.clone())
        .merge(console::router(context))
        .route_layer(needing(Need::Read));
    let changes = Router::new()
        .route("/reset", post(counters::reset))
        .route("/config", post(config::set).delete(config::remove))
        .with_state(admin)
        .route_layer(needing(Need::Change));
    let pages = console::pages().route("/openapi.json", get(openapi::document));
    Ok(pages.merge(reads).merge(changes).fallback_service(go_routes))
}
