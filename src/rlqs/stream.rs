//! One proxy's stream, which reads its reports and answers them.
//!
//! For each reported bucket it records the requests in the store, corrects the proxy's claim in
//! the totals, and works out an assignment. A large report is taken in batches, between which the
//! worker serves its other calls. When the stream ends, its claims are withdrawn.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::Stream;
use futures_util::future::join_all;
use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};
use smallvec::SmallVec;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::claim::Claim;
use super::share::{Assignment, LimitState};
use super::wire::{self, BucketAction, MAX_REPORTED, RateLimitQuotaResponse, Reported};
use super::{BUCKETS_AT_ONCE, MAX_BUCKETS, MAX_STREAMS, QuotaService};
use crate::metrics::Metrics;
use crate::model::{Key, Millis, Source};
use crate::runtime::{BucketOutcome, BucketReport};

/// Envoy reports every 5 s even if it has no buckets.
const REPORT_TIMEOUT: Duration = Duration::from_secs(300);
/// Envoy copies all its buckets for each response, so a response covers many.
const BUCKETS_PER_RESPONSE: usize = 4096;
const BUCKETS_PER_BATCH: usize = BUCKETS_AT_ONCE / 2;
/// A bucket that has been left out of reports for this long is forgotten.
const FORGET_AFTER: Millis = 60_000;

pub(super) struct ProxyStream {
    service: Arc<QuotaService>,
    /// In a mutex only so that the stream can be shared while its buckets are answered.
    reports: Mutex<Streaming<Bytes>>,
    /// Empty until the first report.
    domain: Bytes,
    /// The buckets of the last report that are still to be answered.
    unanswered: std::vec::IntoIter<Bytes>,
    /// Keyed by a digest of the domain and the id, so that a long id takes no more memory.
    buckets: Mutex<HashMap<u128, Bucket>>,
    last_sweep: Millis,
}

struct Bucket {
    claim: Claim,
    counter: Option<Key>,
}

impl ProxyStream {
    /// `None` if the process has all the streams that it may.
    pub(super) fn open(service: Arc<QuotaService>, reports: Streaming<Bytes>) -> Option<Self> {
        let stream = Self {
            service,
            reports: Mutex::new(reports),
            domain: Bytes::new(),
            unanswered: Vec::new().into_iter(),
            buckets: Mutex::default(),
            last_sweep: 0,
        };
        stream.metrics().quota_streams.add(1);
        (stream.metrics().quota_streams.get() <= MAX_STREAMS).then_some(stream)
    }

    /// The next report is read only when the proxy has taken the answer to the last.
    pub(super) fn responses(
        self,
    ) -> impl Stream<Item = Result<RateLimitQuotaResponse, Status>> + use<> {
        futures_util::stream::try_unfold(self, async |mut stream| {
            let mut bucket_action = Vec::new();
            while bucket_action.is_empty() {
                if stream.unanswered.len() == 0 && !stream.read_report().await? {
                    return Ok(None);
                }
                bucket_action = stream.answer_some().await?;
            }
            Ok(Some((RateLimitQuotaResponse { bucket_action }, stream)))
        })
    }

    /// Returns false if the proxy has ended the stream.
    async fn read_report(&mut self) -> Result<bool, Status> {
        let report = tokio::select! {
            biased;
            report = timeout(REPORT_TIMEOUT, self.reports.get_mut().message()) => report,
            // Envoy keeps its assignments, and opens a new stream with its next report. If that
            // stream comes here too, its first report is still answered.
            () = self.service.draining.cancelled(), if !self.domain.is_empty() => {
                return Err(Status::unavailable("this replica is stopping"));
            }
        };
        let report =
            report.map_err(|_| Status::deadline_exceeded("no report came for five minutes"))?;
        let Some(report) = report? else {
            return Ok(false);
        };
        let (domain, usages) = wire::split(&report)?;
        if let Some(domain) = domain {
            self.domain = domain;
        }
        if self.domain.is_empty() {
            return Err(Status::invalid_argument(
                "a stream's first report must have a domain",
            ));
        }
        self.unanswered = usages.into_iter();
        let now = self.now();
        if now.abs_diff(self.last_sweep) >= FORGET_AFTER {
            let forgotten = self
                .buckets
                .lock()
                .extract_if(|_, bucket| bucket.claim.silence(now) >= FORGET_AFTER)
                .count();
            self.metrics().quota_buckets.subtract(forgotten as u64);
            self.last_sweep = now;
        }
        Ok(true)
    }

    async fn answer_some(&mut self) -> Result<Vec<BucketAction>, Status> {
        let mut actions = Vec::new();
        while self.unanswered.len() > 0 && actions.len() < BUCKETS_PER_RESPONSE {
            let batch = self
                .unanswered
                .by_ref()
                .take(BUCKETS_PER_BATCH)
                .map(Reported::read);
            let batch = batch.collect::<Result<Vec<_>, _>>()?;
            let _permits = self.service.permits.acquire_many(batch.len() as u32).await;
            let answers = join_all(batch.iter().map(|reported| self.answer(reported))).await;
            let answers = batch
                .iter()
                .zip(answers)
                .filter(|(reported, _)| reported.can_be_answered());
            actions.extend(answers.flat_map(|(_, actions)| actions));
            // On `memory://` nothing above ever waits.
            tokio::task::yield_now().await;
        }
        Ok(actions)
    }

    async fn answer(&self, reported: &Reported) -> Vec<BucketAction> {
        let worker = &self.service.worker;
        let now = self.now();
        let digest = self.digest(reported);
        let &Reported {
            allowed,
            denied,
            elapsed,
            ..
        } = reported;
        let mut bucket = self.take(digest).unwrap_or_else(|| Bucket {
            claim: Claim::new(now),
            counter: None,
        });
        let elapsed = bucket.claim.report(now, allowed + denied, elapsed);
        let report = BucketReport {
            domain: self.domain.clone(),
            entries: reported.entries.clone(),
            allowed,
            denied,
            elapsed,
        };
        // It fails before any rules are loaded. The proxy then keeps the assignment that it has.
        let Ok(outcome) = worker.record_bucket(report).await else {
            return Vec::new();
        };
        self.service
            .warnings
            .check(&outcome, reported, self.metrics());
        if bucket.claim.is_idle(now) {
            return reported.abandon();
        }
        if bucket.counter != outcome.counter {
            bucket.counter.clone_from(&outcome.counter);
            bucket.claim.forget_totals();
        }
        // A bucket that is not kept could not correct its entry later, so it enters no total.
        let can_keep = self.buckets.lock().len() < MAX_REPORTED
            && self.metrics().quota_buckets.get() < MAX_BUCKETS;
        let corrections = bucket.claim.corrections(now);
        let totals = match bucket
            .counter
            .as_ref()
            .filter(|_| can_keep && !outcome.limits.is_empty())
        {
            Some(counter) => worker.add_demand(counter, corrections).await,
            None => [None; 2],
        };
        let assignment = match limit_states(&outcome) {
            Some(limits) => bucket.claim.assign(&limits, totals, fastrand::f64()),
            None => Some(Assignment::Deny(0)),
        };
        if can_keep {
            self.keep(digest, bucket);
        } else {
            self.service.warnings.too_many_buckets(self.metrics());
            if allowed + denied == 0 {
                return reported.abandon();
            }
        }
        assignment.map_or(Vec::new(), |assignment| reported.assign(assignment))
    }

    fn take(&self, digest: u128) -> Option<Bucket> {
        self.buckets
            .lock()
            .remove(&digest)
            .inspect(|_| self.metrics().quota_buckets.subtract(1))
    }

    fn keep(&self, digest: u128, bucket: Bucket) {
        if self.buckets.lock().insert(digest, bucket).is_none() {
            self.metrics().quota_buckets.add(1);
        }
    }

    fn digest(&self, reported: &Reported) -> u128 {
        static KEYED: LazyLock<SipHasher13> =
            LazyLock::new(|| SipHasher13::new_with_keys(fastrand::u64(..), fastrand::u64(..)));
        let mut hasher = *KEYED;
        (&self.domain, &reported.entries).hash(&mut hasher);
        hasher.finish128().into()
    }

    fn now(&self) -> Millis {
        self.service.worker.engine().clock.now()
    }

    fn metrics(&self) -> &Metrics {
        self.service.worker.engine().metrics()
    }
}

/// `None` if the failure policy `deny` has answered.
fn limit_states(outcome: &BucketOutcome) -> Option<SmallVec<[LimitState; 1]>> {
    let limits = outcome
        .limits
        .iter()
        .map(|&(limit, ref reading)| match reading {
            Some(reading) if reading.source != Source::Policy => Some(LimitState {
                limit,
                used: Some(reading.verdict.used),
                reset: reading.verdict.reset,
            }),
            Some(reading) if !reading.verdict.admitted => None,
            _ => Some(LimitState {
                limit,
                used: None,
                reset: 0,
            }),
        });
    limits.collect()
}

impl Drop for ProxyStream {
    fn drop(&mut self) {
        self.metrics().quota_streams.subtract(1);
        let buckets = std::mem::take(self.buckets.get_mut());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(withdraw(self.service.clone(), buckets));
        }
    }
}

/// Takes the claims of a stream that has ended out of the totals.
async fn withdraw(service: Arc<QuotaService>, buckets: HashMap<u128, Bucket>) {
    let worker = &service.worker;
    let mut buckets = buckets.into_values();
    while buckets.len() > 0 {
        let batch: Vec<_> = buckets.by_ref().take(BUCKETS_PER_BATCH).collect();
        let _permits = service.permits.acquire_many(batch.len() as u32).await;
        let withdrawals = batch.iter().filter_map(|Bucket { claim, counter }| {
            Some(worker.add_demand(counter.as_ref()?, [claim.withdrawal()]))
        });
        join_all(withdrawals).await;
        let metrics = worker.engine().metrics();
        metrics.quota_buckets.subtract(batch.len() as u64);
        tokio::task::yield_now().await;
    }
}
