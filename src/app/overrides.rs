//! Opens the live overrides.

use std::sync::Arc;

use super::StartError;
use crate::limiter::Limiter;
use crate::overrides::Book;
use crate::settings::Settings;

/// Runs on the thread that serves the admin listener, before any listener opens.
pub(super) async fn start(_settings: &Settings, _limiter: &Arc<Limiter>) -> Result<Arc<Book>, StartError> {
    Ok(Arc::new(Book {}))
}
