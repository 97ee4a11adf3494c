//! Reads Envoy's usage reports, and writes its assignments.
//!
//! A report may hold 65,536 buckets. It stays in its bytes and is decoded one bucket at a time, so
//! that it takes little memory.

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use super::share::Assignment;
use crate::model::{Entry, Millis};
use crate::proto::quota::rate_limit_quota_response::bucket_action::{self, QuotaAssignmentAction};
use crate::proto::quota::rate_limit_quota_usage_reports::BucketQuotaUsage;
use crate::proto::quota::rate_limit_strategy::{BlanketRule, Strategy};
pub(super) use crate::proto::quota::{
    RateLimitQuotaResponse, rate_limit_quota_response::BucketAction,
};
use crate::proto::quota::{RateLimitStrategy, TokenBucket};
use crate::proto::rate_limit_descriptor;
use crate::proto::size::repeated;

pub(super) const MAX_REPORTED: usize = 65_536;
const MAX_ID_ENTRIES: usize = 64;
/// More requests in one report, or a longer time, are taken as this much.
const MAX_REQUESTS: u64 = 10_000_000;
const MAX_ELAPSED_SECONDS: i64 = 3600;
/// How long a proxy keeps an assignment if weir stops answering.
const LIFETIME_SECONDS: u64 = 3600;
/// A denial outlasts its wait by only this, so that a client is not shut out while weir is down.
const DENIAL_GRACE_SECONDS: u64 = 60;

/// Encodes responses, and hands reports over undecoded.
pub(super) struct QuotaCodec;

impl Codec for QuotaCodec {
    type Encode = RateLimitQuotaResponse;
    type Decode = Bytes;
    type Encoder = ProstEncoder<RateLimitQuotaResponse>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for QuotaCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// One bucket of a report.
pub(super) struct Reported {
    /// As it came, to be sent back.
    id: Bytes,
    /// Sorted by key, each key once.
    pub entries: Vec<Entry>,
    pub allowed: u64,
    pub denied: u64,
    pub elapsed: Millis,
}

/// A report's domain, which only a stream's first must have, and its buckets.
pub(super) fn split(report: &Bytes) -> Result<(Option<Bytes>, Vec<Bytes>), Status> {
    const DOMAIN: u32 = 1;
    const USAGES: u32 = 2;
    <()>::decode(&report[..]).map_err(invalid)?;
    let domain = repeated(report, DOMAIN)
        .last()
        .filter(|domain| !domain.is_empty());
    let usages: Vec<_> = repeated(report, USAGES)
        .take(MAX_REPORTED + 1)
        .map(|usage| report.slice_ref(usage))
        .collect();
    if usages.len() > MAX_REPORTED {
        return Err(invalid(format!(
            "a report may have at most {MAX_REPORTED} buckets"
        )));
    }
    Ok((domain.map(Bytes::copy_from_slice), usages))
}

fn invalid(cause: impl ToString) -> Status {
    Status::invalid_argument(cause.to_string())
}

impl Reported {
    pub(super) fn read(usage: Bytes) -> Result<Self, Status> {
        const ENTRIES: u32 = 1;
        let usage = BucketQuotaUsage::decode(usage).map_err(invalid)?;
        let id = usage.bucket_id;
        let mut entries = Vec::new();
        for entry in repeated(&id, ENTRIES) {
            if entries.len() == MAX_ID_ENTRIES {
                return Err(invalid(format!(
                    "a bucket's id may have at most {MAX_ID_ENTRIES} entries"
                )));
            }
            // A map's entry is laid out as a descriptor's.
            let entry =
                rate_limit_descriptor::Entry::decode(id.slice_ref(entry)).map_err(invalid)?;
            // In a map the last entry of a key wins, and `dedup_by` below keeps the first.
            entries.insert(
                0,
                Entry {
                    key: entry.key,
                    value: entry.value,
                },
            );
        }
        entries.sort_by(|one, other| one.key.cmp(&other.key));
        entries.dedup_by(|one, other| one.key == other.key);
        let seconds = usage
            .time_elapsed
            .map_or(0, |elapsed| elapsed.seconds.clamp(0, MAX_ELAPSED_SECONDS));
        Ok(Self {
            id,
            entries,
            allowed: usage.num_requests_allowed.min(MAX_REQUESTS),
            denied: usage.num_requests_denied.min(MAX_REQUESTS),
            elapsed: seconds.cast_unsigned() * 1000,
        })
    }

    /// Envoy sends ids that are not UTF-8, but closes the stream if it gets one back.
    pub(super) fn can_be_answered(&self) -> bool {
        self.entries.iter().all(|entry| {
            str::from_utf8(&entry.key)
                .and(str::from_utf8(&entry.value))
                .is_ok()
        })
    }

    pub(super) fn abandon(&self) -> Vec<BucketAction> {
        let action = bucket_action::BucketAction::AbandonAction(bucket_action::AbandonAction {});
        vec![BucketAction {
            bucket_id: self.id.clone(),
            bucket_action: Some(action),
        }]
    }

    pub(super) fn assign(&self, assignment: Assignment) -> Vec<BucketAction> {
        let action = |strategy, seconds: u64| BucketAction {
            bucket_id: self.id.clone(),
            bucket_action: Some(bucket_action::BucketAction::QuotaAssignmentAction(
                QuotaAssignmentAction {
                    assignment_time_to_live: Some(duration(seconds)),
                    rate_limit_strategy: Some(RateLimitStrategy {
                        strategy: Some(strategy),
                    }),
                },
            )),
        };
        let deny = |wait: Millis| {
            action(
                Strategy::BlanketRule(BlanketRule::DenyAll.into()),
                wait / 1000 + DENIAL_GRACE_SECONDS,
            )
        };
        let bucket =
            |tokens, per_second| action(token_bucket(tokens, per_second), LIFETIME_SECONDS);
        match assignment {
            Assignment::Allow => vec![action(
                Strategy::BlanketRule(BlanketRule::AllowAll.into()),
                LIFETIME_SECONDS,
            )],
            Assignment::Deny(wait) => vec![deny(wait)],
            Assignment::Pace { tokens, per_second } => vec![bucket(tokens, per_second)],
            // Envoy starts a bucket full only after a blanket rule. No request sees the denial,
            // because Envoy applies a whole response at once.
            Assignment::Grant { tokens, per_second } => vec![deny(0), bucket(tokens, per_second)],
        }
    }
}

/// Envoy ignores a change to the interval alone, so the interval is fixed and the tokens per fill
/// carry the rate.
fn token_bucket(tokens: f64, per_second: f64) -> Strategy {
    let fits = |&seconds: &u64| per_second * seconds as f64 <= u32::MAX.into();
    let seconds = [10_000_000, 1000].into_iter().find(fits).unwrap_or(1);
    let whole = |number: f64| (number.round() as u32).max(1);
    Strategy::TokenBucket(TokenBucket {
        max_tokens: whole(tokens),
        tokens_per_fill: Some(whole(per_second * seconds as f64)),
        fill_interval: Some(duration(seconds)),
    })
}

fn duration(seconds: u64) -> prost_types::Duration {
    prost_types::Duration {
        seconds: seconds.cast_signed(),
        nanos: 0,
    }
}
