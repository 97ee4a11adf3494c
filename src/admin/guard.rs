//! Access control for the admin listener, and the caller's identity for the audit log.
//!
//! With a token, its bearer may do anything. Without one, anyone who can connect is trusted, and
//! that includes every page in a browser on that machine. Two checks keep such pages out. A request
//! must not come from another origin. And its `Host` must be an IP address or `localhost`, because
//! a page that points its own name at this listener (DNS rebinding) counts as the same origin.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, HOST, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::token::Token;
use crate::http_api::subject::ApiError;

/// What a route lets its caller do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// The Go service's routes, under `--debug-routes open`.
    Debug,
    Read,
    Change,
}

pub(super) struct Guard {
    pub token: Option<Token>,
    /// Whether only this machine can connect.
    pub local: bool,
}

/// The middleware in front of every guarded route.
pub(super) async fn check_access(
    State((guard, access)): State<(Arc<Guard>, Access)>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.check(access, request.method(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
        .headers_mut()
        .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Guard {
    fn check(&self, access: Access, method: &Method, headers: &HeaderMap) -> Result<(), ApiError> {
        match &self.token {
            // Callers on a network use a host name, so the origin check would refuse them.
            Some(_) if access == Access::Debug && !self.local => Ok(()),
            Some(token) if access == Access::Debug => {
                check_origin(method, headers).or_else(|_| check_token(token, headers))
            }
            Some(token) => check_token(token, headers),
            None if access == Access::Change && !self.local => Err(forbidden(
                "the admin listener is open to the network, so this needs a token; \
                 start weir with --admin-token-file",
            )),
            None => check_origin(method, headers),
        }
    }
}

fn check_token(token: &Token, headers: &HeaderMap) -> Result<(), ApiError> {
    let credentials = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, offered)) =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    else {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "send the admin token as `Authorization: Bearer TOKEN`",
        ));
    };
    match token.matches(offered.trim()) {
        Ok(true) => Ok(()),
        Ok(false) => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the admin token is wrong",
        )),
        Err(error) => {
            tracing::warn!(%error, "refused an admin request");
            Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the admin token file is unusable; the log says why",
            ))
        }
    }
}

fn check_origin(method: &Method, headers: &HeaderMap) -> Result<(), ApiError> {
    let text = |name: &str| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    // Browsers always send `Host`.
    let host = text(HOST.as_str());
    if !host.is_none_or(is_ip_or_localhost) {
        return Err(forbidden(
            "without an admin token, address this listener by IP address or as localhost; \
             to use another name, start weir with --admin-token-file",
        ));
    }
    let is_ours = |origin: &str| {
        origin
            .split_once("://")
            .is_some_and(|(_, authority)| Some(authority) == host)
    };
    // A link from elsewhere may be followed: the page that holds it cannot see the result.
    let followed_link = method == Method::GET && text("sec-fetch-dest") == Some("document");
    let same_site =
        followed_link || matches!(text("sec-fetch-site"), None | Some("same-origin" | "none"));
    if same_site && text(ORIGIN.as_str()).is_none_or(is_ours) {
        Ok(())
    } else {
        Err(forbidden(
            "pages of other origins may not use the admin listener",
        ))
    }
}

fn is_ip_or_localhost(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

fn forbidden(reason: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, reason)
}

/// Every replica keeps every override's reason in memory.
const MAX_REASON_BYTES: usize = 1024;

/// The peer's address. A header such as `X-Forwarded-For` is not read, since the caller could write
/// anything in it.
pub(super) struct Caller(pub String);

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>();
        Ok(Self(peer.map_or_else(
            || "unix socket".into(),
            |peer| peer.to_string(),
        )))
    }
}

/// The `reason` of a change, unless it is blank.
pub(super) fn checked_reason(reason: Option<String>) -> Result<Option<String>, ApiError> {
    match reason {
        Some(text) if text.len() > MAX_REASON_BYTES => Err(ApiError::field(
            "reason",
            format!("is at most {MAX_REASON_BYTES} bytes"),
        )),
        reason => Ok(reason.filter(|text| !text.trim().is_empty())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(
        token: Option<&str>,
        local: bool,
        access: Access,
        headers: &[(&'static str, &str)],
    ) -> u16 {
        let guard = Guard {
            token: token.map(|token| Token::Fixed(token.into())),
            local,
        };
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        guard.check(access, &Method::GET, &headers).map_or_else(
            |problem| problem.into_response().status().as_u16(),
            |()| 200,
        )
    }

    #[test]
    fn what_each_listener_allows_by_address_and_by_name() {
        let needs = [Access::Debug, Access::Read, Access::Change];
        for (token, local, by_address, by_name) in [
            (None, true, [200, 200, 200], [403, 403, 403]),
            (None, false, [200, 200, 403], [403, 403, 403]),
            (Some("t"), true, [200, 401, 401], [401, 401, 401]),
            (Some("t"), false, [200, 401, 401], [200, 401, 401]),
        ] {
            assert_eq!(
                needs.map(|access| status(token, local, access, &[("host", "[::1]:6070")])),
                by_address
            );
            assert_eq!(
                needs.map(|access| status(token, local, access, &[("host", "weir.test")])),
                by_name
            );
            let bearer = [("host", "weir.test"), ("authorization", "bearer t")];
            let with_token = if token.is_some() { [200; 3] } else { by_name };
            assert_eq!(
                needs.map(|access| status(token, local, access, &bearer)),
                with_token
            );
        }
    }

    #[test]
    fn names_that_only_look_local_are_refused() {
        for host in [
            "localhost.test",
            "127.0.0.1.test:6070",
            "localhost@page.test",
            "",
        ] {
            assert_eq!(
                status(None, true, Access::Read, &[("host", host)]),
                403,
                "{host}"
            );
        }
        for host in ["LocalHost", "localhost:16070", "127.0.0.1:6070"] {
            assert_eq!(
                status(None, true, Access::Read, &[("host", host)]),
                200,
                "{host}"
            );
        }
    }
}
