//! An override as the API shows it, and takes it back.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admin::covered::{CoverEntry, Covered};
use crate::admin::guard::checked_reason;
use crate::http_api::subject::ApiError;
use crate::model::Millis;
use crate::overrides::storage::{Book, Record, Terms};

/// What an operator set for some subjects. It beats the rule files.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(expecting = "a JSON object")]
#[schema(as = Override, examples(json!({
    "id": "a42ce52ee932c68061ae2ad272d8a9d3", "domain": "shop", "entries": [{"key": "user", "value": "alice"}],
    "values_hashed": false, "scale": 2, "set_at": "2025-01-01T00:00:00Z", "expires_at": null
})))]
pub(crate) struct ListedOverride {
    /// A digest of the domain and the entries.
    id: String,
    domain: String,
    entries: Vec<CoverEntry>,
    /// Present if the subject can be written in the shorthand.
    #[serde(skip_serializing_if = "Option::is_none")]
    client_id: Option<String>,
    /// Present with `client_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    endpoint: Option<String>,
    /// Whether the values are digests, as under `--hash-values`.
    values_hashed: bool,
    #[serde(flatten)]
    terms: Terms,
    /// Present if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[schema(format = DateTime)]
    set_at: String,
    /// Null if it lasts until it is removed.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
}

impl From<&Record> for ListedOverride {
    fn from(record: &Record) -> Self {
        let covered = Covered {
            domain: record.domain.clone(),
            entries: record.entries.clone(),
        };
        let (client_id, endpoint) = covered
            .only_subject()
            .and_then(|one| one.client_id.zip(one.endpoint))
            .unzip();
        Self {
            id: record.id.to_string(),
            entries: CoverEntry::all_of(&covered.entries),
            domain: covered.domain,
            client_id,
            endpoint,
            values_hashed: record.hashed,
            terms: Terms::of(&record.effect),
            reason: record.reason.clone(),
            set_at: date(record.set_at),
            expires_at: record.expires_at.map(date),
        }
    }
}

impl ListedOverride {
    /// The override that this shows, set anew. With `hash`, values that it has in the clear become
    /// digests.
    pub(super) fn record(self, hash: bool) -> Result<Record, ApiError> {
        let covered = Covered::from_fields(Some(self.domain), Some(self.entries), None, None)?;
        covered.check_size()?;
        let invalid = || {
            ApiError::field(
                "limit",
                "and the fields beside it are not those of an override",
            )
        };
        let effect = self.terms.effect().ok_or_else(invalid)?;
        let record = Record::new(
            &covered.domain,
            &covered.entries,
            hash && !self.values_hashed,
            effect,
        );
        let record = Record {
            id: self
                .id
                .parse()
                .map_err(|complaint| ApiError::field("id", complaint))?,
            hashed: hash || self.values_hashed,
            reason: checked_reason(self.reason)?,
            expires_at: self
                .expires_at
                .map(|text| expiry(&text, record.set_at))
                .transpose()?,
            ..record
        };
        if record.is_sound() && (self.values_hashed || record.id == covered.id()) {
            Ok(record)
        } else {
            Err(ApiError::field(
                "id",
                "is not that of these entries; set a new override with POST",
            ))
        }
    }
}

fn date(time: Millis) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(time))
        .to_string()
}

/// Reads `expires_at`.
pub(super) fn expiry(text: &str, now: Millis) -> Result<Millis, ApiError> {
    let complain = |complaint: &str| ApiError::field("expires_at", complaint);
    let time = humantime::parse_rfc3339(text)
        .map_err(|_| complain("must be in UTC, such as `2030-01-31T12:00:00Z`"))?;
    let time = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as Millis;
    if time > now {
        Ok(time)
    } else {
        Err(complain("has passed"))
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Persistence {
    /// Whether overrides are in a store that other replicas read and that outlasts this process.
    persistent: bool,
    /// Why they are not.
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
}

impl Persistence {
    pub(super) fn of(book: &Book) -> Self {
        Self {
            persistent: book.impermanence().is_none(),
            note: book.impermanence(),
        }
    }
}
