//! Envoy's `RateLimitService`, with its quota service, health and reflection beside it.

mod adapter;
pub(crate) mod codec;
mod convert;
mod extras;
mod overload;
pub(crate) mod timeout;
mod unary;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt, future};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::Service;

pub(crate) use adapter::Adapter;

use crate::config::ReplySettings;
use crate::context::Context;
use crate::listen::{ArrivingBody, Peer};
use crate::metrics::{DropCause, Metrics, Throttle};
use crate::proto::{RateLimitRequest, RateLimitResponse};
use crate::rlqs::{self, QuotaService};
use crate::rules::shown;
use crate::runtime::{Outcome, Source, Standing};
use crate::telemetry::traces::Span;
use overload::{Backlog, Timing};

const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Everything on one worker's part of the gRPC listener. The one method that matters skips the router, and tonic's
/// generated server, which would box each call three times.
pub(crate) struct Services {
    adapter: Arc<Adapter>,
    quotas: Arc<QuotaService>,
    others: Routes,
    backlog: Mutex<Backlog>,
    metrics: Arc<Metrics>,
    overload_logs: Throttle,
}

/// Tells the backlog when a call is over, however it ends.
struct TakenCall {
    services: Arc<Services>,
    /// With when it was taken.
    timing: Option<(Timing, Instant)>,
}

impl Drop for TakenCall {
    fn drop(&mut self) {
        if let Some((timing, taken)) = self.timing {
            self.services
                .backlog
                .lock()
                .ended(Instant::now(), taken, timing.timeout);
        }
    }
}

impl Services {
    pub(crate) fn new(
        context: &Context,
        replies: &ReplySettings,
    ) -> Result<Arc<Self>, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(crate::proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others = Routes::new(
            context
                .health
                .grpc_service()
                .accept_compressed(CompressionEncoding::Gzip),
        )
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
        Ok(Arc::new(Self {
            adapter: Adapter::new(context, replies),
            quotas: QuotaService::new(context.worker.clone(), context.health.draining.clone()),
            others: others.prepare(),
            backlog: Mutex::new(Backlog::new(Instant::now())),
            metrics: context.worker.engine().metrics().clone(),
            overload_logs: Throttle::default(),
        }))
    }

    /// An error resets its stream, which is the cheapest answer.
    pub(crate) fn call(
        self: &Arc<Self>,
        call: http::Request<Incoming>,
        peer: &Arc<Peer>,
    ) -> impl Future<Output = Result<http::Response<Body>, h2::Error>> + use<> {
        let arrived = peer.has_asked();
        let path = call.uri().path().strip_prefix('/').unwrap_or_default();
        if path == rlqs::METHOD {
            let call = ArrivingBody::wrap(call, peer).map(ArrivingBody::into_stream);
            return self.quotas.clone().call(call).map(Ok).boxed().left_future();
        } else if path != adapter::METHOD {
            let is_stream = path.starts_with("grpc.reflection.");
            if !is_stream && !path.starts_with("grpc.health.") {
                self.count_unknown(call.uri().path());
            }
            let call = ArrivingBody::wrap(call, peer);
            let call = if is_stream {
                call.map(ArrivingBody::into_stream)
            } else {
                call
            };
            // A router is always ready.
            return self
                .others
                .clone()
                .call(call)
                .map_err(|never| match never {})
                .boxed()
                .left_future();
        }
        // A caller without a timeout wants its answer however late.
        let timing = timeout::of(call.headers()).map(|timeout| Timing { arrived, timeout });
        let timed = timing.map(|timing| (timing, Instant::now()));
        if timed.is_some_and(|(timing, now)| !self.backlog.lock().takes(now, timing)) {
            self.count_dropped();
            return future::err(h2::Reason::REFUSED_STREAM.into()).right_future();
        }
        let (taken, call) = (
            TakenCall {
                services: self.clone(),
                timing: timed,
            },
            ArrivingBody::wrap(call, peer),
        );
        let peer = timing.map(|_| peer.clone());
        let answer = async move {
            let taken = taken;
            let services = &taken.services;
            timing.inspect(|&timing| services.backlog.lock().started(Instant::now(), timing));
            let timing = timing.zip(peer.as_deref());
            let method = |headers: &_, asked| {
                services.should_rate_limit(services.adapter.span(headers), asked, timing)
            };
            Ok(unary::serve(call, method).await)
        };
        answer.boxed().left_future()
    }

    async fn should_rate_limit(
        &self,
        span: Option<Span>,
        asked: RateLimitRequest,
        timing: Option<(Timing, &Peer)>,
    ) -> Result<RateLimitResponse, Status> {
        let deadline = timing.and_then(|(timing, _)| {
            timing
                .arrived
                .checked_add(timeout::patience(timing.timeout))
        });
        let (response, outcome) =
            self.adapter
                .answer(span, asked, deadline)
                .await
                .map_err(|refusal| {
                    let code = if refusal.is_invalid() {
                        Code::InvalidArgument
                    } else {
                        Code::Unavailable
                    };
                    Status::new(code, refusal.to_string())
                })?;
        // The failure policy stands in for a slow store, not a slow worker: the store may have denied this call.
        if is_admitted_by_policy(&outcome)
            && deadline.is_some_and(|deadline| deadline <= Instant::now())
            && timing.is_some_and(|(timing, peer)| self.has_delayed(timing, peer))
        {
            self.count_dropped();
            return Err(Status::unavailable("weir is overloaded"));
        }
        Ok(response)
    }

    /// Calls that are still in the socket show that the worker is behind, before it has turned to any of them.
    fn has_delayed(&self, timing: Timing, peer: &Peer) -> bool {
        let mut backlog = self.backlog.lock();
        peer.unread_since()
            .inspect(|&arrived| backlog.started(Instant::now(), Timing { arrived, ..timing }));
        backlog.has_delayed(timing)
    }

    /// A proxy that calls an older name of the service gets UNIMPLEMENTED, and by default limits nothing.
    fn count_unknown(&self, path: &str) {
        self.metrics.unknown_methods.add(1);
        if self.metrics.unknown_method_logs.admits(LOG_INTERVAL) {
            let advice = "its requests are not limited; have the caller use API version V3";
            tracing::warn!(method = %shown(path), "a call names a method that weir does not have, so {advice}");
        }
    }

    fn count_dropped(&self) {
        let dropped = self.metrics.dropped(DropCause::Overload);
        dropped.add(1);
        // Even a look at the clock is much of the cost of a drop.
        if dropped.get() % 64 == 1 && self.overload_logs.admits(LOG_INTERVAL) {
            tracing::warn!(
                "dropping calls that cannot be answered in time; weir needs more CPU or more replicas"
            );
        }
    }
}

fn is_admitted_by_policy(outcome: &Outcome) -> bool {
    !outcome.over_limit
        && outcome
            .statuses
            .iter()
            .any(|status| match &status.standing {
                Standing::Limited(reading) => {
                    matches!(reading.source, Source::Local | Source::Policy)
                }
                Standing::NoLimit | Standing::Unlimited => false,
            })
}
