//! From the body of `POST /config` to an override that the store can count.

use serde::Deserialize;
use utoipa::ToSchema;

use super::listed::expiry;
use crate::admin::covered::{CoverEntry, Covered};
use crate::admin::guard::checked_reason;
use crate::http_api::subject::{ApiError, algorithm_schema};
use crate::model::{Algorithm, Align, MAX_WINDOW_MS, RateLimit, Window};
use crate::overrides::storage::Record;
use crate::overrides::{Amendment, Effect};
use crate::rules::Rule;
use crate::runtime::Worker;

const MAX_SECONDS: u64 = MAX_WINDOW_MS / 1000;
const MAX_SCALE: f64 = 1e6;
const MAX_NAME_BYTES: usize = 1024;

/// Some subjects, and one of `limit`, `scale` and `shadow`. Without `algorithm`, a limit has that
/// of the rule, or else the default one.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
#[schema(examples(json!({
    "client_id": "alice", "endpoint": "/search", "algorithm": "token_bucket", "limit": 5, "window_seconds": 60,
    "expires_in_seconds": 3600, "reason": "a trial"
})))]
pub(in crate::admin) struct OverrideRequest {
    /// With `endpoint`, stands for those two entries in the domain `default`.
    client_id: Option<String>,
    /// Goes with `client_id`.
    endpoint: Option<String>,
    /// With `entries`, names any subjects.
    domain: Option<String>,
    /// The descriptor, as Envoy would send it.
    entries: Option<Vec<CoverEntry>>,
    #[schema(schema_with = algorithm_schema)]
    algorithm: Option<String>,
    /// Hits per window, in place of all the rule's limits. 0 denies everything.
    limit: Option<u64>,
    /// Required with `limit`, unless there is a `limit_name`.
    #[schema(minimum = 1)]
    window_seconds: Option<u64>,
    /// What a token bucket holds; by default `limit`, or with `limit_name` what the rule says.
    #[schema(minimum = 1)]
    burst: Option<u64>,
    /// Makes `limit` change only the rule's limit of this name. What is not given stays as it is.
    limit_name: Option<String>,
    /// In place of `limit`: multiplies all the rule's limits and bursts.
    #[schema(minimum = 0, maximum = 1000000)]
    scale: Option<f64>,
    /// `true`, in place of `limit`: counts against the rule's limits, but denies nobody.
    shadow: Option<bool>,
    /// Without it or `expires_at`, the override lasts until it is removed.
    #[schema(minimum = 1)]
    expires_in_seconds: Option<u64>,
    /// In place of `expires_in_seconds`, in UTC.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// Free text of up to 1 KiB, for the list and the log.
    reason: Option<String>,
}

impl OverrideRequest {
    pub(super) fn take_covered(&mut self) -> Result<Covered, ApiError> {
        let client_id = self.client_id.take();
        let endpoint = self.endpoint.take();
        let covered =
            Covered::from_fields(self.domain.take(), self.entries.take(), client_id, endpoint)?;
        covered.check_size().map(|()| covered)
    }

    /// `rules` are those that the subjects reach.
    pub(super) fn record(
        self,
        covered: &Covered,
        rules: &[&Rule],
        worker: &Worker,
    ) -> Result<Record, ApiError> {
        let effect = self.effect(rules, worker)?;
        let hash = worker.engine().behaviour().keys.hashes_values();
        let record = Record::new(&covered.domain, &covered.entries, hash, effect);
        let expires_at = match (self.expires_in_seconds, self.expires_at) {
            (Some(_), Some(_)) => {
                return Err(ApiError::field(
                    "expires_at",
                    "does not go with `expires_in_seconds`",
                ));
            }
            (Some(seconds @ 1..=MAX_SECONDS), None) => Some(record.set_at + seconds * 1000),
            (Some(_), None) => return Err(not_a_duration("expires_in_seconds")),
            (None, text) => text.map(|text| expiry(&text, record.set_at)).transpose()?,
        };
        Ok(Record {
            expires_at,
            reason: checked_reason(self.reason)?,
            ..record
        })
    }

    fn effect(&self, rules: &[&Rule], worker: &Worker) -> Result<Effect, ApiError> {
        let (field, effect) = match (self.scale, self.shadow == Some(true)) {
            (Some(_), true) => return Err(ApiError::field("shadow", "does not go with `scale`")),
            (Some(factor @ 0.0..=MAX_SCALE), _) => ("scale", Effect::Scale(factor)),
            (Some(_), _) => {
                return Err(ApiError::field(
                    "scale",
                    format!("must be from 0 to {MAX_SCALE}"),
                ));
            }
            (None, true) => ("shadow", Effect::Shadow),
            (None, false) => ("limit", self.limit(rules, worker)?),
        };
        let of_a_limit = [
            ("limit", self.limit.is_some()),
            ("limit_name", self.limit_name.is_some()),
            ("window_seconds", self.window_seconds.is_some()),
            ("algorithm", self.algorithm.is_some()),
            ("burst", self.burst.is_some()),
        ];
        if let Some((stray, _)) = of_a_limit
            .into_iter()
            .find(|&(_, given)| given && field != "limit")
        {
            return Err(ApiError::field(
                stray,
                format!("does not go with `{field}`"),
            ));
        }
        for (rule, named) in rules
            .iter()
            .flat_map(|rule| rule.limits.iter().map(move |named| (rule, named)))
        {
            let held = effect
                .try_on(named, rule)
                .and_then(|limit| worker.check(&limit));
            held.map_err(|why| {
                ApiError::field(
                    field,
                    format!("cannot be applied to the rule at {}: {why}", rule.place),
                )
            })?;
        }
        Ok(effect)
    }

    fn limit(&self, rules: &[&Rule], worker: &Worker) -> Result<Effect, ApiError> {
        let hits = self
            .limit
            .ok_or_else(|| ApiError::field("limit", "is missing; give it, `scale` or `shadow`"))?;
        let window = |seconds| {
            Window::of_seconds(seconds, Align::Epoch)
                .ok_or_else(|| not_a_duration("window_seconds"))
        };
        let algorithm = self.algorithm()?;
        let window = self.window_seconds.map(window).transpose()?;
        if let Some(name) = self.limit_name.clone() {
            check_name(&name, rules)?;
            return Ok(Effect::Amend(Amendment {
                name,
                requests_per_unit: hits,
                algorithm,
                window,
                burst: self.burst,
            }));
        }
        let window = window.ok_or_else(|| ApiError::field("window_seconds", "is missing"))?;
        let algorithm = algorithm.or_else(|| {
            rules
                .first()?
                .limits
                .iter()
                .map(|named| named.limit.meter.algorithm)
                .find(|it| it.is_rate())
        });
        let by_default = || Some(worker.engine().rules()?.set().defaults().algorithm);
        let plain = RateLimit::new(
            algorithm.or_else(by_default).unwrap_or_default(),
            hits,
            window,
        );
        let limit = RateLimit {
            burst: self.burst,
            ..plain
        };
        for (field, limit) in [("limit", plain), ("burst", limit)] {
            let held = limit.check().and_then(|()| worker.check(&limit));
            held.map_err(|reason| ApiError::field(field, format!("cannot be applied: {reason}")))?;
        }
        Ok(Effect::Replace(limit))
    }

    fn algorithm(&self) -> Result<Option<Algorithm>, ApiError> {
        let Some(name) = &self.algorithm else {
            return Ok(None);
        };
        let known = Algorithm::ALL
            .into_iter()
            .find(|algorithm| algorithm.name().eq_ignore_ascii_case(name));
        let names = Algorithm::ALL.map(Algorithm::name).join(", ");
        known
            .map(Some)
            .ok_or_else(|| ApiError::field("algorithm", format!("must be one of {names}")))
    }
}

/// Subjects that reach no rule may have any name: their rule may be still to come.
fn check_name(name: &str, rules: &[&Rule]) -> Result<(), ApiError> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(ApiError::field(
            "limit_name",
            format!("must be from 1 to {MAX_NAME_BYTES} bytes"),
        ));
    }
    let Some(first) = rules.first() else {
        return Ok(());
    };
    if rules
        .iter()
        .flat_map(|rule| &rule.limits)
        .any(|named| named.name == name)
    {
        return Ok(());
    }
    let names = first.limits.iter().filter(|named| !named.name.is_empty());
    let names: Vec<_> = names
        .map(|named| format!("`{}`", String::from_utf8_lossy(&named.name)))
        .collect();
    let has = if names.is_empty() {
        "no limit with a `name`".into()
    } else {
        names.join(", ")
    };
    Err(ApiError::field(
        "limit_name",
        format!("names no limit; the rule at {} has {has}", first.place),
    ))
}

fn not_a_duration(field: &str) -> ApiError {
    ApiError::field(
        field,
        format!("must be from 1 to {MAX_SECONDS}, which is ten years"),
    )
}
