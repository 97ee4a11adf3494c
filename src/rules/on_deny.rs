//! The rule field `on_deny`: the body and headers of Envoy's 429.
//!
//! Both are templates, in which `{retry_after}`, `{limit}` and `{name}` are filled in. Envoy passes
//! the result on unchecked. So a template is validated when the rules load, and each value is
//! escaped for its place: a header, JSON or HTML. No value comes from the request.

use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::de::IgnoredAny;

use super::Problems;
use super::spec::{Located, OnDenySpec};
use super::wording::{quoted, suggestion};

const PLACEHOLDERS: [&str; 3] = ["retry_after", "limit", "name"];

/// The characters that are percent-encoded in a header, as they would end an item or a link. Bytes
/// that are not ASCII always are.
const IN_HEADERS: &AsciiSet = &CONTROLS
    .add(b'"')
    .add(b'\\')
    .add(b'<')
    .add(b'>')
    .add(b',')
    .add(b';');

#[derive(Clone, Debug, Default)]
pub(crate) struct OnDeny {
    body: String,
    format: BodyFormat,
    /// Names are in lower case.
    headers: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum BodyFormat {
    #[default]
    Text,
    Json,
    /// HTML or XML.
    Markup,
}

/// The values of the placeholders.
#[derive(Clone, Copy)]
pub(crate) struct Placeholders<'a> {
    /// In seconds.
    pub retry_after: u64,
    pub limit: u64,
    pub name: &'a str,
}

impl OnDeny {
    pub(crate) fn body(&self, values: Placeholders) -> String {
        let name = match self.format {
            BodyFormat::Text => values.name.to_owned(),
            BodyFormat::Json => {
                let quoted = serde_json::Value::from(values.name).to_string();
                quoted[1..quoted.len() - 1].to_owned()
            }
            BodyFormat::Markup => {
                let entities = [
                    ('&', "&amp;"),
                    ('<', "&lt;"),
                    ('>', "&gt;"),
                    ('"', "&#34;"),
                    ('\'', "&#39;"),
                ];
                entities
                    .iter()
                    .fold(values.name.to_owned(), |name, (plain, entity)| {
                        name.replace(*plain, entity)
                    })
            }
        };
        fill(
            &self.body,
            Placeholders {
                name: &name,
                ..values
            },
        )
    }

    pub(crate) fn headers(&self, values: Placeholders) -> impl Iterator<Item = (String, String)> {
        let name = utf8_percent_encode(values.name, IN_HEADERS).to_string();
        self.headers.iter().map(move |(header, value)| {
            (
                header.clone(),
                fill(
                    value,
                    Placeholders {
                        name: &name,
                        ..values
                    },
                ),
            )
        })
    }

    /// What it sets, in a few words.
    pub(crate) fn summary(&self) -> String {
        let body = (!self.body.is_empty()).then(|| format!("the body {}", quoted(&self.body)));
        let headers = self
            .headers
            .iter()
            .map(|(name, _)| format!("the header {}", quoted(name)));
        let parts: Vec<String> = body.into_iter().chain(headers).collect();
        if parts.is_empty() {
            "nothing".into()
        } else {
            parts.join(", ")
        }
    }
}

impl BodyFormat {
    fn of(content_type: &str) -> Self {
        let essence = content_type
            .split(';')
            .next()
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase();
        match essence.rsplit(['/', '+']).next() {
            Some("json") => Self::Json,
            Some("html" | "xml") => Self::Markup,
            _ => Self::Text,
        }
    }
}

/// Each word in braces, and where its `{` is. Other braces, such as JSON's, are plain text.
fn placeholders(template: &str) -> impl Iterator<Item = (usize, &str)> {
    template.match_indices('{').filter_map(|(start, _)| {
        let rest = &template[start + 1..];
        let (word, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic() && c != '_' && c != '-')?);
        (!word.is_empty() && after.starts_with('}')).then_some((start, word))
    })
}

fn fill(template: &str, values: Placeholders) -> String {
    let mut text = String::with_capacity(template.len());
    let mut copied = 0;
    for (start, word) in placeholders(template) {
        text += &template[copied..start];
        match word {
            "retry_after" => text += itoa::Buffer::new().format(values.retry_after),
            "limit" => text += itoa::Buffer::new().format(values.limit),
            _ => text += values.name,
        }
        copied = start + word.len() + 2;
    }
    text + &template[copied..]
}

/// Refuses a word in braces that is no placeholder.
fn check_placeholders(template: &str) -> Result<(), String> {
    let Some((_, word)) = placeholders(template).find(|(_, word)| !PLACEHOLDERS.contains(word))
    else {
        return Ok(());
    };
    let typed = quoted(format!("{{{word}}}"));
    let hint = suggestion(word, PLACEHOLDERS);
    Err(format!(
        "{typed} cannot be filled in; only {{retry_after}}, {{limit}} and {{name}} can{hint}"
    ))
}

const MAX_BODY_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 32;
/// Of all names and values together.
const MAX_HEADER_BYTES: usize = 8 << 10;

/// Headers that only Envoy may set: a wrong length or encoding would corrupt the response.
const FRAMING_HEADERS: [&str; 10] = [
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

impl OnDeny {
    /// Validates the templates, and reports what is wrong with them to `problems`.
    pub(super) fn compile(spec: &OnDenySpec, problems: &mut Problems) -> Arc<Self> {
        let mut on_deny = OnDeny::default();
        for (name, value) in &spec.headers {
            if let Err(cause) = add_header(&mut on_deny, &name.value, value) {
                problems.error(name.place.clone(), cause);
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
            problems.error(place.clone(), cause);
        } else if content_type.is_none()
            && value.trim_start().starts_with('{')
            && parse_json(&on_deny).is_ok()
        {
            let message = "Envoy sends this JSON as text/plain; add `content-type: \
                application/json` to `headers`";
            problems.warn(place.clone(), message);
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
    } else if FRAMING_HEADERS.contains(&&*name) {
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
    serde_json::from_str(&on_deny.body(Placeholders {
        retry_after: 1,
        limit: 1,
        name: "some name",
    }))
}
