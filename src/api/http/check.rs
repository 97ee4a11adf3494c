//! `POST /check`.

use axum::Router;

use crate::api::Context;

pub(super) fn router(_context: &Context) -> Router {
    Router::new()
}
