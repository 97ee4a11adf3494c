//! Envoy's `RateLimitService`, with health and reflection beside it.

pub(crate) mod codec;
mod convert;
mod extras;
pub(super) mod timeout;
pub(crate) mod wire;

use std::convert::Infallible;
use std::sync::Arc;

use hyper::body::Incoming;
use tokio::time::Instant;
use tonic::body::Body;
use tonic::codegen::BoxFuture;
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tower::Service;

pub(crate) use extras::ReplySettings;

use super::Context;
use crate::model::MAX_REQUEST_BYTES;
use crate::runtime::Refusal;
use codec::Codec;
use wire::{RateLimitRequest, RateLimitResponse};

const METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

/// Answers requests in Envoy's terms, whichever transport they came by.
pub(crate) struct Adapter {
    context: Context,
    replies: ReplySettings,
}

impl Adapter {
    pub(crate) fn new(context: &Context, replies: &ReplySettings) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), replies: replies.clone() })
    }

    pub(crate) async fn answer(
        &self,
        headers: &http::HeaderMap,
        asked: RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<RateLimitResponse, Refusal> {
        let mut span = self.context.traces.as_ref().map(|traces| traces.span(METHOD, headers));
        let original = self.replies.quotes_request().then(|| Box::new(asked.clone()));
        let request = convert::request(asked);
        let result = self.context.worker.decide(&request, deadline).await;
        if let Some(span) = &mut span {
            let outcome = result.as_ref().map(|decision| decision.over_limit).map_err(|refusal| refusal as _);
            span.describe(&request.domain, request.descriptors.len(), outcome);
        }
        let decision = result?;
        let mut response = convert::response(&decision);
        self.replies.add_to(&mut response, &decision, original.as_deref());
        Ok(response)
    }

    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
        deadline: Option<Instant>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let (metadata, _, asked) = request.into_parts();
        self.answer(metadata.as_ref(), asked, deadline).await.map(Response::new).map_err(|refusal| {
            Status::new(
                if refusal.is_invalid() { Code::InvalidArgument } else { Code::Unavailable },
                refusal.to_string(),
            )
        })
    }
}

/// Everything on the gRPC listener. The one method that matters skips the router, and tonic's generated server,
/// which would box each call three times.
#[derive(Clone)]
pub(crate) struct Services {
    adapter: Arc<Adapter>,
    others: Routes,
}

impl Services {
    pub(crate) fn new(context: &Context, replies: &ReplySettings) -> Result<Self, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others = Routes::new(context.health.grpc_service())
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        Ok(Self { adapter: Adapter::new(context, replies), others: others.prepare() })
    }
}

impl hyper::service::Service<http::Request<Incoming>> for Services {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn call(&self, call: http::Request<Incoming>) -> Self::Future {
        if call.uri().path().strip_prefix('/') != Some(METHOD) {
            // A router is always ready.
            return Box::pin(self.others.clone().call(call));
        }
        let (adapter, deadline) = (self.adapter.clone(), timeout::deadline(call.headers()));
        Box::pin(async move {
            let method = tower::service_fn(|request| adapter.should_rate_limit(request, deadline));
            let mut grpc = Grpc::new(Codec::default()).max_decoding_message_size(MAX_REQUEST_BYTES);
            Ok(grpc.unary(method, call).await)
        })
    }
}
