//! Envoy's quota service (RLQS). Each proxy keeps a stream open, reports what it admitted of each bucket, and is
//! told its share of the bucket's limits. No request waits for any of this.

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

/// Of one process.
const MAX_STREAMS: u64 = 10_000;
const MAX_BUCKETS: u64 = 500_000;
/// A worker has at most this many buckets at the store, so that reports do not hold up its other calls.
const BUCKETS_AT_ONCE: usize = 256;

/// One worker's part of the service.
pub(crate) struct QuotaService {
    worker: Arc<Worker>,
    draining: CancellationToken,
    turns: Semaphore,
    warnings: Warnings,
}

impl QuotaService {
    pub(crate) fn new(worker: Arc<Worker>, draining: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            worker,
            draining,
            turns: Semaphore::new(BUCKETS_AT_ONCE),
            warnings: Warnings::default(),
        })
    }

    pub(crate) async fn call(
        self: Arc<Self>,
        call: http::Request<RequestBody>,
    ) -> http::Response<Body> {
        let method = tower::service_fn(|request: Request<Streaming<Bytes>>| {
            let stream = ProxyStream::open(self.clone(), request.into_inner()).ok_or_else(|| {
                Status::resource_exhausted(format!(
                    "a replica serves at most {MAX_STREAMS} quota streams"
                ))
            });
            std::future::ready(stream.map(|stream| Response::new(stream.responses())))
        });
        Grpc::new(wire::QuotaCodec)
            .max_decoding_message_size(MAX_REQUEST_BYTES)
            .streaming(method, call)
            .await
    }
}
