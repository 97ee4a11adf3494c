//! Helpers for messages that quote a user's text.
//!
//! Whatever the text holds, it comes out as printable characters on one line. A misspelt name gets
//! the nearest known one as a suggestion.

use std::fmt::Write;

/// Longer text is cut in messages.
const MAX_SHOWN_BYTES: usize = 200;
/// Comparing names takes quadratic time, so longer ones get no suggestion.
const MAX_COMPARED_BYTES: usize = 64;

/// The text with invisible characters and invalid UTF-8 written as escapes.
pub(crate) fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' | '\\' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            // Writing to a `String` cannot fail.
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Escaped, and cut if it is long.
pub(crate) fn shown(text: impl AsRef<[u8]>) -> String {
    let bytes = text.as_ref();
    if bytes.len() > MAX_SHOWN_BYTES {
        escape(&bytes[..MAX_SHOWN_BYTES]) + "..."
    } else {
        escape(bytes)
    }
}

/// Like [`shown`], in backticks.
pub(crate) fn quoted(text: impl AsRef<[u8]>) -> String {
    format!("`{}`", shown(text))
}

/// "a, b or c"
pub(super) fn alternatives<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names: Vec<String> = names
        .into_iter()
        .map(|name| name.as_ref().to_owned())
        .collect();
    let last = names.pop().unwrap_or_default();
    if names.is_empty() {
        last
    } else {
        format!("{} or {last}", names.join(", "))
    }
}

/// The name that `typed` most resembles, if it is within a typo of it or starts much the same.
pub(super) fn nearest<'a>(
    typed: &str,
    names: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let typed = (typed.len() <= MAX_COMPARED_BYTES).then(|| typed.to_lowercase())?;
    let similarity = |name: &str| {
        let name = name.to_lowercase();
        let is_typo = strsim::osa_distance(&typed, &name) <= (name.len() + 1) / 4;
        Some(strsim::jaro_winkler(&typed, &name))
            .filter(|&similarity| is_typo || similarity >= 0.85)
    };
    let near = names
        .into_iter()
        .filter(|name| name.len() <= MAX_COMPARED_BYTES)
        .filter_map(|name| Some((name, similarity(name)?)));
    near.max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(name, _)| name)
}

/// "; did you mean `name`?" if a name is near `typed`, otherwise nothing.
pub(crate) fn suggestion<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, names)
        .map(|name| format!("; did you mean {}?", quoted(name)))
        .unwrap_or_default()
}
