//! Error replies, and the reading of JSON bodies, which causes most of them.
//!
//! Every error is a JSON object with `error`, a sentence for a person, and with `field` if one
//! field or parameter is at fault.

use std::error::Error;
use std::fmt::Display;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http::header::WWW_AUTHENTICATE;
use http_body::Body as _;
use http_body_util::LengthLimitError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::listen::ReadError;
use crate::model::MAX_REQUEST_BYTES;
use crate::proto::size;
use crate::runtime::Refusal;

/// Why a call was not served.
#[derive(Debug, Serialize, ToSchema, thiserror::Error)]
#[error("{error}")]
#[schema(as = Problem)]
pub(crate) struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    /// The cause, for a person to read.
    error: String,
    /// The field or parameter at fault, if one is.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, error: impl Display) -> Self {
        Self {
            status,
            error: error.to_string(),
            field: None,
        }
    }

    pub(crate) fn bad_request(error: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }

    /// `complaint` continues a sentence that starts with the field's name.
    pub(crate) fn field(field: impl Into<String>, complaint: impl Display) -> Self {
        let field = field.into();
        Self {
            status: StatusCode::BAD_REQUEST,
            error: format!("`{field}` {complaint}"),
            field: Some(field),
        }
    }

    /// The same error, for a value that is at `place` in a larger body.
    pub(crate) fn within(self, place: &str) -> Self {
        let Some(field) = &self.field else {
            return Self::field(place, format!("is refused, because {}", self.error));
        };
        let complaint = self.error.strip_prefix(&format!("`{field}` "));
        Self::field(format!("{place}.{field}"), complaint.unwrap_or(&self.error))
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_invalid() {
            Self::bad_request(refusal)
        } else {
            Self::new(StatusCode::SERVICE_UNAVAILABLE, refusal)
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(self)).into_response()
    }
}

/// A JSON body, whatever its `Content-Type` says: `curl -d` calls everything a form.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = read_body(request.into_body()).await?;
        parse_body(&bytes).map(Self)
    }
}

/// Parses a JSON object. An error names the field at fault.
pub(crate) fn parse_body<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, ApiError> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // Serde would take an array's items for the fields, in order.
    if json.trim_ascii_start().starts_with(b"[") {
        return Err(ApiError::bad_request(
            "the body must be a JSON object, not an array",
        ));
    }
    size::check_subject(json).map_err(ApiError::bad_request)?;
    serde_json::from_slice(json).map_err(|error| explain::<T>(json, &error))
}

/// Reads a whole body, of at most [`MAX_REQUEST_BYTES`].
pub(crate) async fn read_body(body: axum::body::Body) -> Result<Bytes, ApiError> {
    read_body_up_to(body, MAX_REQUEST_BYTES).await
}

pub(crate) async fn read_body_up_to(
    body: axum::body::Body,
    max_bytes: usize,
) -> Result<Bytes, ApiError> {
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large(max_bytes));
    }
    let bytes = axum::body::to_bytes(body, max_bytes).await;
    bytes.map_err(|error| read_error(&error, max_bytes))
}

fn too_large(max_bytes: usize) -> ApiError {
    let message = format!("a body is at most {} MiB", max_bytes >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn read_error(error: &axum::Error, max_bytes: usize) -> ApiError {
    let mut cause: &dyn Error = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    match cause.downcast_ref() {
        Some(ReadError::Stalled) => ApiError::new(StatusCode::REQUEST_TIMEOUT, cause),
        Some(ReadError::MemoryLimit) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause),
        None if cause.is::<LengthLimitError>() => too_large(max_bytes),
        None => ApiError::bad_request(format!("the body could not be read: {error}")),
    }
}

/// Parses the body again to find the field at fault. Good requests do not pay for that tracking.
fn explain<'a, T: Deserialize<'a>>(json: &'a [u8], error: &serde_json::Error) -> ApiError {
    if !error.is_data() {
        return ApiError::bad_request(format!("the body is not JSON: {error}"));
    }
    let mut parser = serde_json::Deserializer::from_slice(json);
    match serde_path_to_error::deserialize::<_, T>(&mut parser) {
        Err(tracked) if tracked.path().iter().next().is_some() => {
            let complaint = format!("is not valid: {}", in_plain_words(error));
            ApiError::field(tracked.path().to_string(), complaint)
        }
        _ => ApiError::bad_request(format!("the body is not valid: {error}")),
    }
}

/// Serde's message without Rust's types, and without the position, since the field is named.
fn in_plain_words(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let text = text.strip_suffix(&position).unwrap_or(&text);
    match text.rsplit_once(", expected ") {
        Some((_, "u32" | "u64")) => {
            "it must be a whole number, neither negative nor too large".into()
        }
        Some((_, "f64")) => "it must be a number".into(),
        _ => text.into(),
    }
}
