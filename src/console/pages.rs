//! The console's files, built into the binary. They hold no data, so anyone may fetch them.

use axum::Router;
use axum::response::Redirect;
use axum::routing::{MethodRouter, get};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// Only our own files run or load, no other page may frame ours, and no string can be parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HTML: &str = "text/html; charset=utf-8";

/// The path, type and text of each file in `web/`.
macro_rules! assets {
    ($($kind:literal: $($name:literal)+;)+) => {
        [$($((concat!("/console/", $name), $kind, include_str!(concat!("web/", $name))),)+)+]
    };
}

pub(crate) fn pages() -> Router {
    let assets = assets! {
        "image/svg+xml": "icon.svg";
        "text/css; charset=utf-8": "base.css" "console.css" "docs.css";
        "text/javascript; charset=utf-8":
            "api.js" "clients.js" "console.js" "counters.js" "docs.js" "dom.js" "draft.js" "entries.js" "findings.js"
            "format.js" "lists.js" "overrides.js" "overview.js" "playground.js" "presses.js" "rates.js" "scenarios.js"
            "schema.js" "subject.js" "subjects.js" "terms.js" "timeline.js" "token.js" "tree.js" "trial.js";
    };
    let pages = [
        ("/", HTML, include_str!("web/console.html")),
        ("/docs", HTML, include_str!("web/docs.html")),
    ];
    let files = pages.into_iter().chain(assets);
    // Relative, like every link of the pages, so that it holds behind a proxy that adds a prefix.
    let router = Router::new().route("/docs/", get(Redirect::permanent("../docs")));
    files.fold(router, |router, (path, kind, text)| {
        router.route(path, file(kind, text))
    })
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        // After an upgrade, old modules must not meet new ones.
        (CACHE_CONTROL, "no-cache"),
    ];
    get((headers, text))
}
