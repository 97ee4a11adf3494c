//! The admin listener.

mod console;

use std::sync::Arc;

use axum::Router;

use super::Context;
use crate::overrides::Book;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Admin")]
pub(crate) struct AdminSettings {
    /// Set by `weir compat`, whose debug port is open to the network.
    #[arg(skip)]
    pub only_go_routes_without_token: bool,
}

/// `local` says whether the listener is on loopback or a unix socket.
pub(crate) fn router(
    context: &Context,
    _settings: &AdminSettings,
    _book: Arc<Book>,
    _local: bool,
) -> Result<Router, String> {
    Ok(console::pages().merge(console::router(context)).fallback_service(super::go::debug_router(context)))
}
