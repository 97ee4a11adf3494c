//! The checks on an `on_deny`. What passes them cannot break the 429 that Envoy makes of it.

use std::sync::Arc;

use serde::de::IgnoredAny;

use super::Compiler;
use crate::rules::on_deny::{Blanks, BodyFormat, OnDeny, check_placeholders};
use crate::rules::spec::{Located, OnDenySpec};
use crate::rules::wording::quoted;

const MAX_BODY_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 32;
/// Of all names and values together.
const MAX_HEADER_BYTES: usize = 8 << 10;

/// Envoy frames the response. A second opinion on its length or connection would corrupt it.
const FRAMING: [&str; 10] = [
    "connection",
    "content-encoding",
    "content-length",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

impl Compiler<'_> {
    pub(super) fn on_deny(&mut self, spec: &OnDenySpec) -> Arc<OnDeny> {
        let mut on_deny = OnDeny::default();
        for (name, value) in &spec.headers {
            if let Err(cause) = add_header(&mut on_deny, &name.value, value) {
                self.problems.error(name.place.clone(), cause);
            }
        }
        let Some(Located { place, value }) = &spec.body else {
            return Arc::new(on_deny);
        };
        on_deny.body.clone_from(value);
        let content_type = on_deny
            .headers
            .iter()
            .find(|(name, _)| name == "content-type");
        on_deny.format = content_type.map_or(BodyFormat::Text, |(_, value)| BodyFormat::of(value));
        if let Err(cause) = check_body(&on_deny) {
            self.problems.error(place.clone(), cause);
        } else if content_type.is_none()
            && value.trim_start().starts_with('{')
            && parse_json(&on_deny).is_ok()
        {
            let message = "Envoy sends this JSON as text/plain; add `content-type: application/json` to `headers`";
            self.problems.warn(place.clone(), message);
        }
        Arc::new(on_deny)
    }
}

fn add_header(on_deny: &mut OnDeny, typed: &str, value: &str) -> Result<(), String> {
    let name = typed.to_ascii_lowercase();
    let bytes: usize = on_deny
        .headers
        .iter()
        .map(|(name, value)| name.len() + value.len())
        .sum();
    if on_deny.headers.len() == MAX_HEADERS || bytes + name.len() + value.len() > MAX_HEADER_BYTES {
        return Err(format!(
            "`on_deny` may have at most {MAX_HEADERS} headers, of {} KiB in all",
            MAX_HEADER_BYTES >> 10
        ));
    } else if name.parse::<http::HeaderName>().is_err() || name.contains('"') {
        return Err(format!("{} is not a header's name", quoted(typed)));
    } else if FRAMING.contains(&&*name) {
        return Err(format!("the header `{name}` is for Envoy to set"));
    } else if on_deny.headers.iter().any(|(earlier, _)| *earlier == name) {
        return Err(format!(
            "the header `{name}` is set twice; join its values with a comma"
        ));
    }
    let value = value.trim_ascii();
    if let Some(bad) = value
        .chars()
        .find(|character| !matches!(character, ' '..='~' | '\t'))
    {
        return Err(format!(
            "the header `{name}` has {}, but must be one line of ASCII",
            quoted(bad.to_string())
        ));
    }
    check_placeholders(value)?;
    on_deny.headers.push((name, value.into()));
    Ok(())
}

fn check_body(on_deny: &OnDeny) -> Result<(), String> {
    if on_deny.body.len() > MAX_BODY_BYTES {
        return Err(format!(
            "`body` may hold at most {} KiB",
            MAX_BODY_BYTES >> 10
        ));
    }
    check_placeholders(&on_deny.body)?;
    match (on_deny.format, parse_json(on_deny)) {
        (BodyFormat::Json, Err(cause)) => Err(format!(
            "`body` is not the JSON that its content-type says: {cause}"
        )),
        _ => Ok(()),
    }
}

fn parse_json(on_deny: &OnDeny) -> serde_json::Result<IgnoredAny> {
    serde_json::from_str(&on_deny.body(Blanks {
        retry_after: 1,
        limit: 1,
        name: "some name",
    }))
}
