//! What a reply carries besides its statuses.

use super::wire::{RateLimitRequest, RateLimitResponse};
use crate::limiter::Decision;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Replies")]
pub(crate) struct ReplySettings {}

impl ReplySettings {
    /// Whether `add_to` needs the request as it came.
    pub(super) fn quotes_request(&self) -> bool {
        false
    }

    pub(super) fn add_to(
        &self,
        _response: &mut RateLimitResponse,
        _decision: &Decision,
        _asked: Option<&RateLimitRequest>,
    ) {
    }
}
