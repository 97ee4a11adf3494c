//! A query string, read strictly, so that a mistyped parameter cannot name another subject.
//!
//! A handler takes each parameter that it knows, and [`Query::finish`] refuses any that are left.

use axum::extract::FromRequestParts;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use utoipa::IntoParams;

use super::subject::{CLIENT_ID, ENDPOINT};
use super::{ApiError, Subject, TextEntry};

/// The parameters that a handler has yet to take.
pub(crate) struct Query(Vec<(String, String)>);

/// Documents how a query names a subject. Each route describes `value` itself, since some
/// also take `cidr` and `any`.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code)]
pub(crate) struct SubjectQuery {
    /// With `endpoint`, stands for those two entries in the domain `default`.
    client_id: Option<String>,
    /// Goes with `client_id`.
    endpoint: Option<String>,
    /// With `key` and `value`, names any subject.
    domain: Option<String>,
    /// The key of each entry, in order.
    #[param(required = false)]
    key: Vec<String>,
}

impl Query {
    pub(crate) fn take(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        let mut values = self.take_all(name);
        if values.len() > 1 {
            Err(ApiError::field(name, "is given more than once"))
        } else {
            Ok(values.pop())
        }
    }

    fn take_all(&mut self, name: &str) -> Vec<String> {
        self.take_each(&[name])
            .into_iter()
            .map(|(_, value)| value)
            .collect()
    }

    /// The parameters with any of these names, in the order given.
    pub(crate) fn take_each(&mut self, names: &[&str]) -> Vec<(String, String)> {
        self.0
            .extract_if(.., |(each, _)| names.contains(&each.as_str()))
            .collect()
    }

    /// The subject that it names. Anything else in it is refused.
    pub(crate) fn into_subject(mut self) -> Result<Subject, ApiError> {
        let client_id = self.take(CLIENT_ID)?;
        let endpoint = self.take(ENDPOINT)?;
        let domain = self.take("domain")?;
        let keys = self.take_all("key");
        let values = self.take_all("value");
        self.finish()?;
        if domain.is_some() && client_id.is_none() && keys.is_empty() {
            return Err(ApiError::field(
                "key",
                "is missing; give `key` and `value` for each entry",
            ));
        }
        if keys.len() != values.len() {
            return Err(ApiError::field(
                "value",
                "must be given once for each `key`",
            ));
        }
        let entries: Vec<_> = keys
            .into_iter()
            .zip(values)
            .map(|(key, value)| TextEntry { key, value })
            .collect();
        Subject::from_fields(
            domain,
            (!entries.is_empty()).then_some(entries),
            client_id,
            endpoint,
        )
    }

    /// Refuses whatever is left.
    pub(crate) fn finish(self) -> Result<(), ApiError> {
        match self.0.first() {
            Some((name, _)) => Err(ApiError::field(name, "is not a parameter of this route")),
            None => Ok(()),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        // axum replaces bytes that are not UTF-8, which would name another subject.
        let text = parts.uri.query().unwrap_or_default();
        if percent_decode_str(text).decode_utf8().is_err() {
            return Err(ApiError::bad_request("the query must be UTF-8"));
        }
        match axum::extract::Query::try_from_uri(&parts.uri) {
            Ok(pairs) => Ok(Self(pairs.0)),
            Err(error) => Err(ApiError::bad_request(error.body_text())),
        }
    }
}
