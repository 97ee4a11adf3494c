//! Envoy's rate limit quota service (RLQS), with which proxies limit requests by themselves.
//!
//! Each proxy keeps a stream open. Every 5 s it reports the requests of each *bucket*, which is
//! Envoy's name for a subject, and is assigned its share of that bucket's limits. No request waits
//! for any of this.
//!
//! - `wire` reads reports and writes assignments.
//! - `stream` records each reported bucket in the store, and answers it.
//! - `claim` measures one proxy's demand, and sums that of all proxies through the store.
//! - `share` divides a limit by those demands.
//!
//! The protocol is at
//! <https://www.envoyproxy.io/docs/envoy/latest/api-v3/service/rate_limit_quota/v3/rlqs.proto>.

mod claim;
mod share;
#[cfg(test)]
mod simulation;
mod stream;
mod warnings;
mod wire;

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};

use crate::listen::RequestBody;
use crate::model::MAX_REQUEST_BYTES;
use crate::runtime::Worker;
use stream::ProxyStream;
use warnings::Warnings;

pub(crate) const METHOD: &str =
    "envoy.service.rate_limit_quota.v3.RateLimitQuotaService/StreamRateLimitQuotas";

/// The most streams that one process serves.
const MAX_STREAMS: u64 = 10_000;
/// The most buckets that it remembers, over all streams.
const MAX_BUCKETS: u64 = 500_000;
/// A worker records at most this many buckets at once, so that reports do not delay its calls.
const BUCKETS_AT_ONCE: usize = 256;

/// One worker's part of the service.
pub(crate) struct QuotaService {
    worker: Arc<Worker>,
    draining: CancellationToken,
    /// One for each bucket that is being recorded.
    permits: Semaphore,
    warnings: Warnings,
}

impl QuotaService {
    pub(crate) fn new(worker: Arc<Worker>, draining: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            worker,
            draining,
            permits: Semaphore::new(BUCKETS_AT_ONCE),
            warnings: Warnings::default(),
        })
    }

    pub(crate) async fn call(
        self: Arc<Self>,
        call: http::Request<RequestBody>,
    ) -> http::Response<Body> {
        let method = tower::service_fn(|request: Request<Streaming<Bytes>>| {
            let result = match ProxyStream::open(self.clone(), request.into_inner()) {
                Some(stream) => Ok(Response::new(stream.responses())),
                None => Err(Status::resource_exhausted(format!(
                    "a replica serves at most {MAX_STREAMS} quota streams"
                ))),
            };
            std::future::ready(result)
        });
        Grpc::new(wire::QuotaCodec)
            .max_decoding_message_size(MAX_REQUEST_BYTES)
            .streaming(method, call)
            .await
    }
}
