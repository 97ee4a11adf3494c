//! The reply to a call that cannot be served, and the reading of JSON bodies, which is where most of those start.

use std::error::Error;
use std::fmt::Display;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::LengthLimitError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use crate::http_api::size;
use crate::listen::Unarrived;
use crate::model::MAX_REQUEST_BYTES;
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

    /// `complaint` continues a sentence that starts with the field's name.
    pub(crate) fn field(field: impl Into<String>, complaint: impl Display) -> Self {
        let field = field.into();
        Self {
            status: StatusCode::BAD_REQUEST,
            error: format!("`{field}` {complaint}"),
            field: Some(field),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self::new(
            if refusal.is_invalid() {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
            refusal,
        )
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// A JSON body, whatever its `Content-Type` says: `curl -d` calls everything a form.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = read_body(request.into_body()).await?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        // Serde would take an array's items for the fields, in order.
        if json.trim_ascii_start().starts_with(b"[") {
            return Err(ApiError::new(
                StatusCode::BAD_REQUEST,
                "the body must be a JSON object, not an array",
            ));
        }
        size::check_subject(json).map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        serde_json::from_slice(json)
            .map(Self)
            .map_err(|error| explain::<T>(json, &error))
    }
}

pub(crate) async fn read_body(body: axum::body::Body) -> Result<Bytes, ApiError> {
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a body is at most {} MiB", MAX_REQUEST_BYTES >> 20),
        )
    };
    if body.size_hint().lower() > MAX_REQUEST_BYTES as u64 {
        return Err(too_large());
    }
    axum::body::to_bytes(body, MAX_REQUEST_BYTES)
        .await
        .map_err(|error| {
            let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
            match cause.and_then(|cause| cause.downcast_ref()) {
                Some(why @ Unarrived::Stalled) => ApiError::new(StatusCode::REQUEST_TIMEOUT, why),
                Some(why @ Unarrived::NoRoom) => {
                    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why)
                }
                None if cause.is_some_and(|cause| cause.is::<LengthLimitError>()) => too_large(),
                None => ApiError::new(
                    StatusCode::BAD_REQUEST,
                    format!("the body could not be read: {error}"),
                ),
            }
        })
}

/// Reads the body again, tracking the path, which good requests should not pay for.
fn explain<T: DeserializeOwned>(json: &[u8], error: &serde_json::Error) -> ApiError {
    let tracked =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json));
    match tracked
        .err()
        .filter(|tracked| tracked.path().iter().next().is_some())
    {
        _ if !error.is_data() => ApiError::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not JSON: {error}"),
        ),
        Some(tracked) => ApiError::field(
            tracked.path().to_string(),
            format!("is not valid: {}", plainly(error)),
        ),
        None => ApiError::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not valid: {error}"),
        ),
    }
}

/// Serde names Rust's types, and a place in the body, which the field's name makes needless.
fn plainly(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text = text
        .strip_suffix(&format!(
            " at line {} column {}",
            error.line(),
            error.column()
        ))
        .unwrap_or(&text);
    match text.rsplit_once(", expected ") {
        Some((_, "u32" | "u64")) => {
            "it must be a whole number, neither negative nor too large".into()
        }
        Some((_, "f64")) => "it must be a number".into(),
        _ => text.into(),
    }
}
