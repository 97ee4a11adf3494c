//! Envoy's rate limit service (RLS), and the routing of every call on the gRPC listener.
//!
//! Each worker has one [`GrpcService`]. A `ShouldRateLimit` call takes these steps:
//!
//! 1. `timeout` reads how long its caller waits.
//! 2. `unary` takes its message out of its frames.
//! 3. `overload` drops it if the worker could not answer by then.
//! 4. `handler` has the worker decide it, and builds the reply, to which `extras` adds headers.
//!
//! Other methods go to `rlqs`, or to tonic's health and reflection services. The protocol is at
//! <https://www.envoyproxy.io/docs/envoy/latest/api-v3/service/ratelimit/v3/rls.proto>.

mod extras;
mod handler;
mod overload;
pub(crate) mod timeout;
mod unary;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Either;
use h2::RecvStream;
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tower::Service;

pub(crate) use handler::{Handler, PROBE_HEADER};

use crate::config::ReplySettings;
use crate::context::Context;
use crate::listen::{Peer, RequestBody, Responder, send_response, unless_reset};
use crate::metrics::{DropCause, Metrics, Throttle};
use crate::proto::codec::decode;
use crate::proto::{self, RateLimitResponse};
use crate::rlqs::{self, QuotaService};
use crate::rules::shown;
use crate::runtime::{Outcome, Refusal, Source, Standing, Worker};
use overload::{Fingerprint, OverloadControl, Timing};
use unary::Serving;

const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// Reading the clock is much of the cost of dropping a call, so only one drop in this many tries
/// to log.
const DROPS_PER_LOG_CHECK: u64 = 64;

/// One worker's part of the gRPC listener. `ShouldRateLimit` skips tonic's router and generated
/// server, which would box each call three times.
pub(crate) struct GrpcService {
    worker: Arc<Worker>,
    handler: Arc<Handler>,
    quotas: Arc<QuotaService>,
    health_and_reflection: Routes,
    overload: Mutex<OverloadControl>,
    metrics: Arc<Metrics>,
    overload_logs: Throttle,
}

impl GrpcService {
    pub(crate) fn new(
        context: &Context,
        replies: &ReplySettings,
    ) -> Result<Arc<Self>, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = context.health.grpc_service();
        let routes = Routes::new(health.accept_compressed(CompressionEncoding::Gzip))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        Ok(Arc::new(Self {
            worker: context.worker.clone(),
            handler: Handler::new(context, replies),
            quotas: QuotaService::new(context.worker.clone(), context.health.draining.clone()),
            health_and_reflection: routes.prepare(),
            overload: Mutex::new(OverloadControl::new(Instant::now())),
            metrics: context.worker.engine().metrics().clone(),
            overload_logs: Throttle::default(),
        }))
    }

    /// Answers one request. One that is dropped gives its responder back.
    pub(crate) fn call<'a>(
        &'a self,
        request: http::Request<RecvStream>,
        responder: Responder,
        peer: &'a Arc<Peer>,
    ) -> Result<Serving<'a, impl Future<Output = ()> + Send + 'a>, Responder> {
        let arrival = peer.on_request();
        let (head, stream) = request.into_parts();
        let body = RequestBody::of_grpc(&head, stream, peer);
        if head.uri.path().strip_prefix('/') != Some(handler::METHOD) {
            let request = http::Request::from_parts(head, body);
            let serving = self.serve_other_method(request, responder);
            return Ok(Either::Right(Box::pin(serving) as _));
        }
        let arrived = arrival.earliest;
        let timing = timeout::of(&head.headers).map(|timeout| Timing { arrived, timeout });
        let call = RateLimitCall {
            service: self,
            peer,
            timing,
            begun: arrival.read,
        };
        unary::serve(call, head.headers, body, responder)
    }

    async fn serve_other_method(
        &self,
        request: http::Request<RequestBody>,
        mut responder: Responder,
    ) {
        let response = pin!(self.call_other_method(request));
        if let Some(response) = unless_reset(&mut responder, response).await {
            // The caller may have left.
            _ = send_response(&mut responder, response).await;
        }
    }

    async fn call_other_method(
        &self,
        mut request: http::Request<RequestBody>,
    ) -> http::Response<Body> {
        let method = request.uri().path().strip_prefix('/').unwrap_or_default();
        if method == rlqs::METHOD {
            return self.quotas.clone().call(request.into_body());
        }
        if method.starts_with("grpc.reflection.") {
            request = request.map(RequestBody::into_stream);
        } else if !method.starts_with("grpc.health.") {
            self.count_unknown_method(request.uri().path());
        }
        // A router is always ready, so it needs no `poll_ready`.
        let response = self.health_and_reflection.clone().call(request);
        let Ok(response) = response.await;
        response
    }

    /// A proxy that calls an older version of the service gets UNIMPLEMENTED, and by default then
    /// limits nothing.
    fn count_unknown_method(&self, path: &str) {
        self.metrics.unknown_methods.add(1);
        if self.metrics.unknown_method_logs.admits(LOG_INTERVAL) {
            tracing::warn!(
                method = %shown(path),
                "a call names a method that weir does not have, so its requests are not limited; \
                 have the caller use API version V3"
            );
        }
    }

    fn count_dropped(&self) {
        let dropped = self.metrics.dropped(DropCause::Overload);
        dropped.add(1);
        if dropped.get() % DROPS_PER_LOG_CHECK == 1 && self.overload_logs.admits(LOG_INTERVAL) {
            tracing::warn!(
                "dropping calls that cannot be answered in time; \
                 weir needs more CPU or more replicas"
            );
        }
    }
}

/// One `ShouldRateLimit` call.
#[derive(Clone, Copy)]
struct RateLimitCall<'a> {
    service: &'a GrpcService,
    peer: &'a Peer,
    /// `None` if the caller has no timeout. It then wants its answer however late, so its call is
    /// never dropped.
    timing: Option<Timing>,
    /// When the worker got to it. A message that comes later than that is the caller's delay.
    begun: Instant,
}

/// A call that overload control has accepted. Dropping it says that the call is over, whether it
/// was answered or reset.
struct AcceptedCall<'a> {
    call: RateLimitCall<'a>,
    message: Bytes,
    /// `None` if the caller has no timeout.
    fingerprint: Option<Fingerprint>,
}

impl Drop for AcceptedCall<'_> {
    fn drop(&mut self) {
        if let Some(timing) = self.call.timing {
            let mut overload = self.call.service.overload.lock();
            overload.finish(Instant::now(), self.call.begun, timing.timeout);
        }
    }
}

impl AcceptedCall<'_> {
    async fn answer(&mut self, headers: &HeaderMap) -> Result<RateLimitResponse, Status> {
        let service = self.call.service;
        let deadline = self.call.timing.and_then(Timing::deadline);
        let lag_before = service.worker.lag();
        let message = decode(std::mem::take(&mut self.message))?;
        let handler = &service.handler;
        let answer = handler.answer(handler.caller(headers), message, deadline);
        let (response, outcome) = answer.await.map_err(refusal_status)?;
        // The failure policy is for a slow store. If it was the worker that made the call late, a
        // healthy store might have denied it, so the call fails instead.
        if is_admitted_by_policy(&outcome)
            && deadline.is_some_and(|deadline| deadline <= Instant::now())
            && self.call.was_delayed_by_worker(lag_before)
        {
            service.count_dropped();
            return Err(overloaded());
        }
        if let Some(fingerprint) = self.fingerprint {
            let mut overload = service.overload.lock();
            overload.remember(fingerprint, outcome.over_limit);
        }
        Ok(response)
    }
}

impl<'a> RateLimitCall<'a> {
    /// `None` if overload control drops the call.
    fn accept(self, message: Bytes) -> Option<AcceptedCall<'a>> {
        let mut accepted = None;
        if let Some(timing) = self.timing {
            let mut overload = self.service.overload.lock();
            let fingerprint = overload.fingerprint(&message);
            let priority = overload.priority(&message, fingerprint);
            if !overload.try_accept(self.begun, timing, priority) {
                self.service.count_dropped();
                return None;
            }
            accepted = Some(fingerprint);
        }
        Some(AcceptedCall {
            call: self,
            message,
            fingerprint: accepted,
        })
    }

    fn was_delayed_by_worker(self, lag_before: Duration) -> bool {
        let Some(timing) = self.timing else {
            return false;
        };
        let mut overload = self.service.overload.lock();
        // The first calls of a flood run out of time before the worker has read a late one. Only
        // the bytes still waiting in the socket show that it is behind. Without this probe, a flood
        // of large calls admits spent keys, as a test in `listen/limits.rs` shows.
        if let Some(arrived) = self.peer.unread_since() {
            overload.observe_wait(Instant::now(), Timing { arrived, ..timing });
        }
        overload.may_have_delayed(timing, self.service.worker.lag() - lag_before)
    }
}

fn overloaded() -> Status {
    Status::unavailable("weir is overloaded")
}

fn refusal_status(refusal: Refusal) -> Status {
    if refusal.is_invalid() {
        Status::invalid_argument(refusal.to_string())
    } else {
        Status::unavailable(refusal.to_string())
    }
}

/// Whether the call was admitted without the store's answer for one of its descriptors.
fn is_admitted_by_policy(outcome: &Outcome) -> bool {
    let by_policy = |standing: &Standing| match standing {
        Standing::Limited(reading) => matches!(reading.source, Source::Local | Source::Policy),
        Standing::NoLimit | Standing::Unlimited => false,
    };
    let mut statuses = outcome.statuses.iter();
    !outcome.over_limit && statuses.any(|status| by_policy(&status.standing))
}
