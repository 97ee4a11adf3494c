//! One proxy's stream: its claims, and the answer to each of its reports.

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
use super::share::{Assignment, Supply};
use super::wire::{self, BucketAction, MAX_REPORTED, RateLimitQuotaResponse, Reported};
use super::{BUCKETS_AT_ONCE, MAX_BUCKETS, MAX_STREAMS, QuotaService};
use crate::metrics::Metrics;
use crate::model::{Key, Millis, Source};
use crate::runtime::{BucketOutcome, BucketReport};

/// Envoy reports every 5 s even if it has no buckets.
const SILENCE: Duration = Duration::from_secs(300);
/// Envoy copies all its buckets for each response, so a response covers many.
const BUCKETS_A_RESPONSE: usize = 4096;
const BUCKETS_A_TURN: usize = BUCKETS_AT_ONCE / 2;
/// A bucket that has been left out of reports for this long is forgotten.
const FORGOTTEN: Millis = 60_000;

pub(super) struct ProxyStream {
    service: Arc<QuotaService>,
    /// In a mutex only so that the stream can be shared while its buckets are answered.
    reports: Mutex<Streaming<Bytes>>,
    /// Empty until the first report.
    domain: Bytes,
    /// The buckets of the last report that are still to be answered.
    unanswered: std::vec::IntoIter<Bytes>,
    /// By a digest of the domain and the id, so that a long id takes no more memory than a short one.
    buckets: Mutex<HashMap<u128, Bucket>>,
    swept: Millis,
}

struct Bucket {
    claim: Claim,
    counter: Option<Key>,
}

impl ProxyStream {
    /// `None` if the process has all the streams that it may.
    pub(super) fn open(service: Arc<QuotaService>, reports: Streaming<Bytes>) -> Option<Self> {
        let (domain, unanswered, buckets, swept) = Default::default();
        let stream = Self {
            service,
            reports: Mutex::new(reports),
            domain,
            unanswered,
            buckets,
            swept,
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

    /// False if the proxy has no more.
    async fn read_report(&mut self) -> Result<bool, Status> {
        let report = tokio::select! {
            biased;
            report = timeout(SILENCE, self.reports.get_mut().message()) => report,
            // Envoy keeps its assignments, and opens a new stream with its next report. If that comes here again,
            // it is still answered.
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
        self.domain = domain.unwrap_or(self.domain.clone());
        if self.domain.is_empty() {
            return Err(Status::invalid_argument(
                "a stream's first report must have a domain",
            ));
        }
        self.unanswered = usages.into_iter();
        let now = self.now();
        if now.abs_diff(self.swept) >= FORGOTTEN {
            let forgotten = self
                .buckets
                .lock()
                .extract_if(|_, bucket| bucket.claim.silence(now) >= FORGOTTEN)
                .count();
            self.metrics().quota_buckets.subtract(forgotten as u64);
            self.swept = now;
        }
        Ok(true)
    }

    async fn answer_some(&mut self) -> Result<Vec<BucketAction>, Status> {
        let mut actions = Vec::new();
        while self.unanswered.len() > 0 && actions.len() < BUCKETS_A_RESPONSE {
            let turn = self
                .unanswered
                .by_ref()
                .take(BUCKETS_A_TURN)
                .map(Reported::read);
            let turn = turn.collect::<Result<Vec<_>, _>>()?;
            let _turn = self.service.turns.acquire_many(turn.len() as u32).await;
            let answers = join_all(turn.iter().map(|reported| self.answer(reported))).await;
            let answers = turn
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
        let (worker, now, digest) = (&self.service.worker, self.now(), self.digest(reported));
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
        let (domain, entries) = (self.domain.clone(), reported.entries.clone());
        // Without rules, the proxy is best left with what it has.
        let Ok(outcome) = worker
            .record_bucket(BucketReport {
                domain,
                entries,
                allowed,
                denied,
                elapsed,
            })
            .await
        else {
            return Vec::new();
        };
        self.service
            .warnings
            .look_at(&outcome, reported, self.metrics());
        if bucket.claim.is_idle(now) {
            return reported.abandon();
        } else if std::mem::replace(&mut bucket.counter, outcome.counter.clone()) != outcome.counter
        {
            bucket.claim.move_on();
        }
        // A bucket that is not kept could not correct its entry in a tally later, so it enters nothing.
        let has_room = self.buckets.lock().len() < MAX_REPORTED
            && self.metrics().quota_buckets.get() < MAX_BUCKETS;
        let corrections = bucket.claim.corrections(now);
        let tallies = match bucket
            .counter
            .as_ref()
            .filter(|_| has_room && !outcome.limits.is_empty())
        {
            Some(counter) => worker.tally(counter, corrections).await,
            None => [None; 2],
        };
        let assignment = match supplies(&outcome) {
            Some(supplies) => bucket.claim.assign(&supplies, tallies, fastrand::f64()),
            None => Some(Assignment::Deny(0)),
        };
        if has_room {
            self.keep(digest, bucket);
        } else {
            self.service.warnings.no_room(self.metrics());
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
fn supplies(outcome: &BucketOutcome) -> Option<SmallVec<[Supply; 1]>> {
    let supplies = outcome
        .limits
        .iter()
        .map(|&(limit, ref reading)| match reading {
            Some(reading) if reading.source != Source::Policy => Some(Supply {
                limit,
                used: Some(reading.verdict.used),
                reset: reading.verdict.reset,
            }),
            Some(reading) if !reading.verdict.admitted => None,
            _ => Some(Supply {
                limit,
                used: None,
                reset: 0,
            }),
        });
    supplies.collect()
}

impl Drop for ProxyStream {
    fn drop(&mut self) {
        let (service, buckets) = (self.service.clone(), std::mem::take(self.buckets.get_mut()));
        self.metrics().quota_streams.subtract(1);
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        runtime.spawn(async move {
            let mut buckets = buckets.into_values();
            while buckets.len() > 0 {
                let turn: Vec<_> = buckets.by_ref().take(BUCKETS_A_TURN).collect();
                let _turn = service.turns.acquire_many(turn.len() as u32).await;
                let withdrawals = turn.iter().filter_map(|Bucket { claim, counter }| {
                    Some(
                        service
                            .worker
                            .tally(counter.as_ref()?, [claim.withdrawal()]),
                    )
                });
                join_all(withdrawals).await;
                service
                    .worker
                    .engine()
                    .metrics()
                    .quota_buckets
                    .subtract(turn.len() as u64);
                tokio::task::yield_now().await;
            }
        });
    }
}
