//! The OpenAPI document at `/openapi.json`.
//!
//! utoipa builds it from the handlers' types and comments. This module adds what all admin routes
//! share, which is the token and the error replies, and the address of the HTTP port.

use std::net::IpAddr;

use axum::Json;
use serde_json::json;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder, Schema, Server, ServerVariable};

use super::overrides::json::date;
use super::{counters, export, import, overrides, periods, top, usage};
use crate::http_api::check;
use crate::net::Address;
use crate::store::Clock;

const TAG: &str = "Admin port";
const SCHEME: &str = "token";
const ACCESS: &str = "If weir has an admin token, send it to the admin port as the header \
    `Authorization: Bearer TOKEN`. With curl, that is `-H \"Authorization: Bearer $TOKEN\"`.";

/// What any admin route may answer.
const PROBLEMS: [(&str, &str); 4] = [
    ("400", "The request is not valid."),
    ("401", "The token is missing or wrong."),
    (
        "403",
        "This needs a token and none is set, or it needs the scope `write`.",
    ),
    ("503", "The store failed, or there are no rules yet."),
];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "weir",
        description = "A subject is `client_id` and `endpoint`, or a `domain` with `entries`. \
            Times are whole seconds.",
    ),
    paths(
        check::check,
        usage::stats,
        usage::usage,
        usage::reset,
        overrides::set,
        overrides::list,
        overrides::restore,
        overrides::remove,
        overrides::sets::replace,
        top::top,
        counters::counters,
        export::export,
        import::import,
        periods::periods,
    ),
    tags(
        (name = "HTTP port", description = "Served on `--http-addr`."),
        (name = "Admin port", description = "Served on `--admin-addr`."),
    ),
)]
struct Described;

/// `http` is where the HTTP port listens.
pub(super) fn document(scheme: &str, http: &Address) -> Json<utoipa::openapi::OpenApi> {
    let mut document = Described::openapi();
    let routes = document.paths.paths.values_mut();
    let operations = routes.flat_map(|route| {
        [
            &mut route.get,
            &mut route.post,
            &mut route.put,
            &mut route.delete,
        ]
    });
    for operation in operations.flatten() {
        if operation.operation_id.as_deref() == Some("check") {
            operation.servers = Some(vec![server(scheme, http)]);
            continue;
        }
        operation.tags = Some(vec![TAG.into()]);
        // The empty requirement says that a listener may have no token.
        operation.security = Some(vec![
            SecurityRequirement::new(SCHEME, [""; 0]),
            SecurityRequirement::default(),
        ]);
        for (status, description) in PROBLEMS {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new()
                .description(description)
                .content("application/json", content);
            operation
                .responses
                .responses
                .insert(status.into(), response.into());
        }
    }
    let bearer = SecurityScheme::Http(
        Http::builder()
            .scheme(HttpAuthScheme::Bearer)
            .description(Some(ACCESS))
            .build(),
    );
    document
        .components
        .get_or_insert_default()
        .add_security_scheme(SCHEME, bearer);
    add_restore_example(&mut document);
    Json(document)
}

/// The example for `PUT /config` names a time, so it is made afresh to last an hour from now.
fn add_restore_example(document: &mut utoipa::openapi::OpenApi) {
    let now = Clock::default().now();
    let example = json!({
        "id": "a42ce52ee932c68061ae2ad272d8a9d3", "domain": "shop",
        "entries": [{"key": "user", "value": "alice"}], "values_hashed": false, "scale": 2,
        "set_at": date(now), "expires_at": date(now + 3_600_000),
    });
    let schemas = &mut document.components.get_or_insert_default().schemas;
    if let Some(RefOr::T(Schema::AllOf(schema))) = schemas.get_mut("Override") {
        schema.examples = vec![example];
    }
}

/// For a listener on every address, the host is a variable that the document's reader fills in.
fn server(scheme: &str, address: &Address) -> Server {
    match address {
        Address::Tcp(tcp)
            if tcp
                .host
                .parse::<IpAddr>()
                .is_ok_and(|host| host.is_unspecified()) =>
        {
            let host = ServerVariable::builder().default_value("127.0.0.1");
            Server::builder()
                .url(format!("{scheme}://{{host}}:{}", tcp.port))
                .parameter("host", host)
                .build()
        }
        Address::Tcp(tcp) => Server::new(format!("{scheme}://{tcp}")),
        Address::Unix(path) => {
            let socket = [("x-unix-socket", path.to_string_lossy())]
                .into_iter()
                .collect();
            Server::builder()
                .url("http://localhost")
                .extensions(Some(socket))
                .build()
        }
    }
}
