//! `ShouldRateLimit` in Envoy's terms, whichever transport it came by.

use std::sync::Arc;

use tokio::time::Instant;

use super::{ReplySettings, convert};
use crate::context::Context;
use crate::proto::{RateLimitRequest, RateLimitResponse};
use crate::runtime::{Outcome, Refusal};
use crate::telemetry::traces::Span;

pub(super) const METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

pub(crate) struct Adapter {
    context: Context,
    replies: ReplySettings,
}

impl Adapter {
    pub(crate) fn new(context: &Context, replies: &ReplySettings) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            replies: replies.clone(),
        })
    }

    /// For a call with these headers, if calls are traced.
    pub(crate) fn span(&self, headers: &http::HeaderMap) -> Option<Span> {
        self.context
            .traces
            .as_ref()
            .map(|traces| traces.span(METHOD, headers))
    }

    pub(crate) async fn answer(
        &self,
        mut span: Option<Span>,
        asked: RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<(RateLimitResponse, Outcome), Refusal> {
        let original = self
            .replies
            .quotes_request()
            .then(|| Box::new(asked.clone()));
        let request = convert::request(asked);
        let result = self.context.worker.decide(&request, deadline).await;
        if let Some(span) = &mut span {
            let outcome = result
                .as_ref()
                .map(|decision| decision.over_limit)
                .map_err(|refusal| refusal as _);
            span.describe(&request.domain, request.descriptors.len(), outcome);
        }
        let decision = result?;
        let quota_mode = self.context.worker.engine().behaviour().quota_mode;
        let mut response = convert::response(&decision);
        self.replies
            .add_to(&mut response, &decision, original.as_deref(), quota_mode);
        Ok((response, decision))
    }
}
