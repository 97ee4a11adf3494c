//! The messages of Envoy's quota service, written from its field numbers and not from weir's
//! `proto/`.

use prost::Message;
use prost_types::Duration;

pub(crate) const STREAM_QUOTAS: &str =
    "/envoy.service.rate_limit_quota.v3.RateLimitQuotaService/StreamRateLimitQuotas";
pub(crate) const ALLOW_ALL: i32 = 0;
pub(crate) const DENY_ALL: i32 = 1;

#[derive(Clone, Message)]
pub(crate) struct Report {
    #[prost(string, tag = "1")]
    pub(crate) domain: String,
    #[prost(message, repeated, tag = "2")]
    pub(crate) usages: Vec<Usage>,
}

#[derive(Clone, Message)]
pub(crate) struct Usage {
    #[prost(message, required, tag = "1")]
    pub(crate) id: BucketId,
    #[prost(message, optional, tag = "2")]
    pub(crate) elapsed: Option<Duration>,
    #[prost(uint64, tag = "3")]
    pub(crate) allowed: u64,
    #[prost(uint64, tag = "4")]
    pub(crate) denied: u64,
}

/// A map, as a list, so that a test chooses its order.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct BucketId {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<MapEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct MapEntry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
pub(crate) struct QuotaResponse {
    #[prost(message, repeated, tag = "1")]
    pub(crate) actions: Vec<BucketAction>,
}

#[derive(Message)]
pub(crate) struct BucketAction {
    #[prost(message, required, tag = "1")]
    pub(crate) id: BucketId,
    #[prost(message, optional, tag = "2")]
    pub(crate) assignment: Option<Assignment>,
    #[prost(message, optional, tag = "3")]
    pub(crate) abandon: Option<()>,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct Assignment {
    #[prost(message, required, tag = "2")]
    pub(crate) lifetime: Duration,
    #[prost(message, required, tag = "3")]
    pub(crate) strategy: Strategy,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct Strategy {
    #[prost(int32, optional, tag = "1")]
    pub(crate) blanket: Option<i32>,
    #[prost(message, optional, tag = "3")]
    pub(crate) bucket: Option<TokenBucket>,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct TokenBucket {
    #[prost(uint32, tag = "1")]
    pub(crate) max_tokens: u32,
    #[prost(message, required, tag = "2")]
    pub(crate) tokens_per_fill: u32,
    #[prost(message, required, tag = "3")]
    pub(crate) fill_interval: Duration,
}

/// What a proxy allowed and denied of a bucket in five seconds.
pub(crate) fn usage(id: &[(&str, impl AsRef<[u8]>)], allowed: u64, denied: u64) -> Usage {
    let entries = id.iter().map(|(key, value)| MapEntry {
        key: (*key).into(),
        value: value.as_ref().into(),
    });
    let elapsed = Some(Duration {
        seconds: 5,
        nanos: 0,
    });
    Usage {
        id: BucketId {
            entries: entries.collect(),
        },
        elapsed,
        allowed,
        denied,
    }
}
