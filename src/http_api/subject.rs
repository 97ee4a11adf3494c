//! Whom an HTTP call is about: a domain with entries, or the shorthand for two entries of the domain `default`.

mod problem;
mod query;
mod usage;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub(crate) use problem::{ApiError, Body, read_body};
pub(crate) use query::{Query, SubjectQuery};
pub(crate) use usage::{SubjectUsage, algorithm_schema};

use crate::model::{Descriptor, Entry, Intent, Request};

const DEFAULT_DOMAIN: &str = "default";
const CLIENT_ID: &str = "client_id";
const ENDPOINT: &str = "endpoint";

/// One level of a descriptor.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `key` and `value`")]
#[schema(as = Entry)]
pub(crate) struct TextEntry {
    pub key: String,
    pub value: String,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct Subject {
    pub domain: String,
    pub entries: Vec<TextEntry>,
    /// Present if the subject can be written in the shorthand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    /// Present with `client_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
}

impl Subject {
    pub(crate) fn new(domain: String, entries: Vec<TextEntry>) -> Self {
        let (client_id, endpoint) = match &entries[..] {
            [first, second]
                if domain == DEFAULT_DOMAIN && first.key == CLIENT_ID && second.key == ENDPOINT =>
            {
                (Some(first.value.clone()), Some(second.value.clone()))
            }
            _ => (None, None),
        };
        Self {
            domain,
            entries,
            client_id,
            endpoint,
        }
    }

    /// From the fields of both forms, of which a caller must give exactly one.
    pub(crate) fn from_fields(
        domain: Option<String>,
        entries: Option<Vec<TextEntry>>,
        client_id: Option<String>,
        endpoint: Option<String>,
    ) -> Result<Self, ApiError> {
        const FORMS: &str = "a subject is `client_id` and `endpoint`, or `domain` and `entries`";
        let missing = |field: &str| ApiError::field(field, format!("is missing; {FORMS}"));
        let text = |field: &str, text: Option<String>| match text {
            Some(text) if text.is_empty() => Err(ApiError::field(field, "must not be empty")),
            text => text.ok_or_else(|| missing(field)),
        };
        if domain.is_none() && entries.is_none() {
            let entry = |key: &str, value| {
                text(key, value).map(|value| TextEntry {
                    key: key.into(),
                    value,
                })
            };
            return Ok(Self::new(
                DEFAULT_DOMAIN.into(),
                vec![entry(CLIENT_ID, client_id)?, entry(ENDPOINT, endpoint)?],
            ));
        }
        if let Some(field) = client_id.map(|_| CLIENT_ID).or(endpoint.map(|_| ENDPOINT)) {
            return Err(ApiError::field(
                field,
                format!("does not go with `domain` or `entries`; {FORMS}"),
            ));
        }
        let (domain, entries) = (
            text("domain", domain)?,
            entries.ok_or_else(|| missing("entries"))?,
        );
        if entries.is_empty() {
            return Err(ApiError::field("entries", "must not be empty"));
        }
        match entries.iter().position(|entry| entry.key.is_empty()) {
            Some(index) => Err(ApiError::field(
                format!("entries[{index}].key"),
                "must not be empty",
            )),
            None => Ok(Self::new(domain, entries)),
        }
    }

    pub(crate) fn descriptor_entries(&self) -> Vec<Entry> {
        self.entries
            .iter()
            .map(|entry| Entry::new(&entry.key, &entry.value))
            .collect()
    }

    pub(crate) fn request(&self, intent: Intent, cost: u64) -> Request {
        let descriptors = vec![Descriptor::new(self.descriptor_entries(), intent, cost)];
        Request {
            domain: Bytes::copy_from_slice(self.domain.as_bytes()),
            descriptors,
        }
    }
}

/// Declares a request body that starts with a subject. Serde's `flatten` would do that, but it can neither refuse
/// unknown fields nor say which field is wrong.
macro_rules! body_with_subject {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($fields:tt)* }) => {
        #[derive(serde::Deserialize, utoipa::ToSchema)]
        #[serde(deny_unknown_fields, expecting = "a JSON object")]
        $(#[$attribute])*
        $visibility struct $name {
            /// With `endpoint`, stands for those two entries in the domain `default`.
            client_id: Option<String>,
            /// Goes with `client_id`.
            endpoint: Option<String>,
            /// With `entries`, names any subject.
            domain: Option<String>,
            /// The descriptor, as Envoy would send it.
            entries: Option<Vec<$crate::http_api::subject::TextEntry>>,
            $($fields)*
        }

        impl $name {
            fn take_subject(&mut self) -> Result<Subject, ApiError> {
                Subject::from_fields(self.domain.take(), self.entries.take(), self.client_id.take(), self.endpoint.take())
            }
        }
    };
}
pub(crate) use body_with_subject;
