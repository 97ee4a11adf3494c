//! Who may use the admin listener.
//!
//! With a token, its bearer may do anything. Without one, being able to connect is the credential, and a browser
//! lends that to every page that it shows. So a request must not come from another origin, and must name this
//! listener in a way that a page's own DNS cannot: a page that rebinds its name to our address is same-origin.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, HOST, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::token::Token;
use crate::http_api::subject::ApiError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// The Go service's routes, under `--debug-routes open`.
    Look,
    Read,
    Change,
}

pub(super) struct Guard {
    pub token: Option<Token>,
    /// Whether only this machine can connect.
    pub local: bool,
}

pub(super) async fn admit(
    State((guard, need)): State<(Arc<Guard>, Need)>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.check(need, request.method(), request.headers()) {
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
    fn check(&self, need: Need, method: &Method, headers: &HeaderMap) -> Result<(), ApiError> {
        match &self.token {
            // Callers on a network know the listener by its name.
            Some(_) if need == Need::Look && !self.local => Ok(()),
            Some(token) if need == Need::Look => {
                check_origin(method, headers).or_else(|_| check_token(token, headers))
            }
            Some(token) => check_token(token, headers),
            None if need == Need::Change && !self.local => Err(forbidden(
                "the admin listener is open to the network, so this needs a token; start weir with --admin-token-file",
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
    if !host.is_none_or(is_beyond_dns) {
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

fn is_beyond_dns(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

fn forbidden(reason: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(
        token: Option<&str>,
        local: bool,
        need: Need,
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
        guard.check(need, &Method::GET, &headers).map_or_else(
            |problem| problem.into_response().status().as_u16(),
            |()| 200,
        )
    }

    #[test]
    fn what_each_listener_allows_by_address_and_by_name() {
        let needs = [Need::Look, Need::Read, Need::Change];
        for (token, local, by_address, by_name) in [
            (None, true, [200, 200, 200], [403, 403, 403]),
            (None, false, [200, 200, 403], [403, 403, 403]),
            (Some("t"), true, [200, 401, 401], [401, 401, 401]),
            (Some("t"), false, [200, 401, 401], [200, 401, 401]),
        ] {
            assert_eq!(
                needs.map(|need| status(token, local, need, &[("host", "[::1]:6070")])),
                by_address
            );
            assert_eq!(
                needs.map(|need| status(token, local, need, &[("host", "weir.test")])),
                by_name
            );
            let bearer = [("host", "weir.test"), ("authorization", "bearer t")];
            let with_token = if token.is_some() { [200; 3] } else { by_name };
            assert_eq!(
                needs.map(|need| status(token, local, need, &bearer)),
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
                status(None, true, Need::Read, &[("host", host)]),
                403,
                "{host}"
            );
        }
        for host in ["LocalHost", "localhost:16070", "127.0.0.1:6070"] {
            assert_eq!(
                status(None, true, Need::Read, &[("host", host)]),
                200,
                "{host}"
            );
        }
    }
}
