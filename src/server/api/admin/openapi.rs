//! The OpenAPI document, made from the handlers' own types and comments.

use axum::Json;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

use super::{config, counters};
use crate::server::api::http::check;

const TAG: &str = "Admin port";
const SCHEME: &str = "token";

/// What any admin route may answer.
const PROBLEMS: [(&str, &str); 4] = [
    ("400", "The request is not valid."),
    ("401", "The token is missing or wrong."),
    ("403", "No token is set, and this needs one."),
    ("503", "The store failed, or there are no rules yet."),
];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "weir",
        description = "A subject is `client_id` and `endpoint`, or a `domain` with `entries`. Times are whole seconds.",
    ),
    paths(counters::stats, counters::usage, counters::reset, config::set, config::list, config::remove),
    tags(
        (name = "HTTP port", description = "Served on `--http-addr`."),
        (name = "Admin port", description = "Served on `--admin-addr`."),
    ),
)]
struct Described;

pub(super) async fn document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = Described::openapi();
    let routes = document.paths.paths.values_mut();
    for operation in routes.flat_map(|route| [&mut route.get, &mut route.post, &mut route.delete]).flatten() {
        operation.tags = Some(vec![TAG.into()]);
        // The empty requirement says that a listener may have no token.
        operation.security = Some(vec![SecurityRequirement::new(SCHEME, [""; 0]), SecurityRequirement::default()]);
        for (status, description) in PROBLEMS {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new().description(description).content("application/json", content);
            operation.responses.responses.insert(status.into(), response.into());
        }
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme(SCHEME, bearer);
    Json(document.merge_from(check::Described::openapi()))
}
