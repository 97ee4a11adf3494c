//! `on_deny`: the body and headers of Envoy's 429.
//!
//! Envoy passes this text on unchecked. So a template is checked when it loads, and what is filled in is escaped for
//! its place and never comes from the request.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::wording::{quoted, suggestion};

const PLACEHOLDERS: [&str; 3] = ["retry_after", "limit", "name"];

/// What would end an item or a link in a header. Bytes that are not ASCII are always encoded.
const IN_HEADERS: &AsciiSet = &CONTROLS
    .add(b'"')
    .add(b'\\')
    .add(b'<')
    .add(b'>')
    .add(b',')
    .add(b';');

#[derive(Clone, Debug, Default)]
pub(crate) struct OnDeny {
    pub(super) body: String,
    pub(super) format: BodyFormat,
    /// Names are in lower case.
    pub(super) headers: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum BodyFormat {
    #[default]
    Text,
    Json,
    /// HTML or XML.
    Markup,
}

/// The values of the placeholders.
#[derive(Clone, Copy)]
pub(crate) struct Blanks<'a> {
    /// In seconds.
    pub retry_after: u64,
    pub limit: u64,
    pub name: &'a str,
}

impl OnDeny {
    pub(crate) fn body(&self, blanks: Blanks) -> String {
        let name = match self.format {
            BodyFormat::Text => blanks.name.to_owned(),
            BodyFormat::Json => {
                let quoted = serde_json::Value::from(blanks.name).to_string();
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
                    .fold(blanks.name.to_owned(), |name, (plain, entity)| {
                        name.replace(*plain, entity)
                    })
            }
        };
        fill(
            &self.body,
            Blanks {
                name: &name,
                ..blanks
            },
        )
    }

    pub(crate) fn headers(&self, blanks: Blanks) -> impl Iterator<Item = (String, String)> {
        let name = utf8_percent_encode(blanks.name, IN_HEADERS).to_string();
        self.headers.iter().map(move |(header, value)| {
            (
                header.clone(),
                fill(
                    value,
                    Blanks {
                        name: &name,
                        ..blanks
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
    pub(super) fn of(content_type: &str) -> Self {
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

fn fill(template: &str, blanks: Blanks) -> String {
    let (mut text, mut copied) = (String::with_capacity(template.len()), 0);
    for (start, word) in placeholders(template) {
        text += &template[copied..start];
        match word {
            "retry_after" => text += itoa::Buffer::new().format(blanks.retry_after),
            "limit" => text += itoa::Buffer::new().format(blanks.limit),
            _ => text += blanks.name,
        }
        copied = start + word.len() + 2;
    }
    text + &template[copied..]
}

/// Refuses a word in braces that is no placeholder.
pub(super) fn check_placeholders(template: &str) -> Result<(), String> {
    let Some((_, word)) = placeholders(template).find(|(_, word)| !PLACEHOLDERS.contains(word))
    else {
        return Ok(());
    };
    let (typed, hint) = (
        quoted(format!("{{{word}}}")),
        suggestion(word, PLACEHOLDERS),
    );
    Err(format!(
        "{typed} cannot be filled in; only {{retry_after}}, {{limit}} and {{name}} can{hint}"
    ))
}
