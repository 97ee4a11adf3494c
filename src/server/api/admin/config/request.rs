//! From the body of `POST /config` to an override that the store can count.

use crate::model::{Algorithm, Align, Entry, MAX_WINDOW_MS, RateLimit, Window};
use crate::rules::{Rule, RuleSet};
use crate::runtime::Worker;
use crate::server::api::subject::{Problem, Subject, algorithm_schema, body_with_subject};
use crate::server::overrides::Record;

/// Every replica keeps every override in memory.
const MAX_SUBJECT_BYTES: usize = 8192;
/// As deep as a rule can be.
const MAX_ENTRIES: usize = 24;
const MAX_SECONDS: u64 = MAX_WINDOW_MS / 1000;

body_with_subject! {
    /// A subject and its limit. Without `algorithm`, it has that of the subject's rule, or else `fixed_window`.
    #[schema(examples(json!({
        "client_id": "alice", "endpoint": "/search", "algorithm": "token_bucket", "limit": 5, "window_seconds": 60,
        "expires_in_seconds": 3600
    })))]
    pub(in crate::server::api::admin) struct OverrideRequest {
        #[schema(schema_with = algorithm_schema)]
        algorithm: Option<String>,
        /// Hits per window. 0 denies everything.
        #[schema(value_type = u64, required = true)]
        limit: Option<u64>,
        #[schema(value_type = u64, required = true, minimum = 1)]
        window_seconds: Option<u64>,
        /// What a token bucket holds; by default, `limit`.
        #[schema(minimum = 1)]
        burst: Option<u64>,
        /// Without it, the override lasts until it is removed.
        #[schema(minimum = 1)]
        expires_in_seconds: Option<u64>,
    }
}

impl OverrideRequest {
    /// Also says whether the subject reaches a rule.
    pub(super) fn record(mut self, worker: &Worker) -> Result<(Record, bool), Problem> {
        let subject = self.take_subject()?;
        let entries = subject.descriptor_entries();
        let bytes = subject.domain.len() + entries.iter().map(|each| each.key.len() + each.value.len()).sum::<usize>();
        if bytes > MAX_SUBJECT_BYTES || entries.len() > MAX_ENTRIES {
            let complaint = format!("of an override are at most {MAX_ENTRIES}, with {MAX_SUBJECT_BYTES} bytes in all");
            return Err(Problem::field("entries", complaint));
        }
        let rules = worker.engine().rules();
        let rule = rules.as_ref().and_then(|rules| find_rule(rules.set(), &subject.domain, &entries));
        let algorithm = self.algorithm()?.or_else(|| Some(rule?.limits.first()?.limit.meter.algorithm));
        let limit = self.limit(algorithm.unwrap_or_default(), worker)?;
        if self.expires_in_seconds.is_some_and(|seconds| !(1..=MAX_SECONDS).contains(&seconds)) {
            return Err(not_a_duration("expires_in_seconds"));
        }
        let hashed = worker.engine().behaviour().keys.hashes_values();
        let lifetime = self.expires_in_seconds.map(|seconds| seconds * 1000);
        Ok((Record::new(&subject.domain, &entries, hashed, limit, lifetime), rule.is_some()))
    }

    fn algorithm(&self) -> Result<Option<Algorithm>, Problem> {
        let Some(name) = &self.algorithm else { return Ok(None) };
        let known = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name().eq_ignore_ascii_case(name));
        let names = Algorithm::ALL.map(Algorithm::name).join(", ");
        known.map(Some).ok_or_else(|| Problem::field("algorithm", format!("must be one of {names}")))
    }

    fn limit(&self, algorithm: Algorithm, worker: &Worker) -> Result<RateLimit, Problem> {
        let hits = self.limit.ok_or_else(|| Problem::field("limit", "is missing"))?;
        let seconds = self.window_seconds.ok_or_else(|| Problem::field("window_seconds", "is missing"))?;
        let window = Window::of_seconds(seconds, Align::Epoch).ok_or_else(|| not_a_duration("window_seconds"))?;
        let plain = RateLimit::new(algorithm, hits, window);
        let limit = RateLimit { burst: self.burst, ..plain };
        for (field, limit) in [("limit", plain), ("burst", limit)] {
            let held = limit.check().and_then(|()| worker.check(&limit));
            held.map_err(|reason| Problem::field(field, format!("cannot be applied: {reason}")))?;
        }
        Ok(limit)
    }
}

fn not_a_duration(field: &str) -> Problem {
    Problem::field(field, format!("must be from 1 to {MAX_SECONDS}, which is ten years"))
}

fn find_rule<'a>(rules: &'a RuleSet, domain: &str, entries: &[Entry]) -> Option<&'a Rule> {
    rules.rules().get(rules.domain(domain.as_bytes())?.find(entries)?)
}
