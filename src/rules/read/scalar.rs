//! Scalars as YAML 1.1 reads them, which is the dialect of the Go service and of Helm.
//!
//! An error says what the text must be.

use serde_json::Value as Json;

use crate::model::{Align, Window, Zone};
use crate::rules::wording::nearest;
use crate::rules::yaml::{Node, Style, Value};

fn truth(text: &str) -> Option<bool> {
    let among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    among(["true", "yes", "on", "y"])
        .then_some(true)
        .or(among(["false", "no", "off", "n"]).then_some(false))
}

pub(super) fn flag(text: &str) -> Result<bool, String> {
    truth(text.trim()).ok_or_else(|| "true or false".into())
}

pub(super) fn octal(text: &str) -> Option<u64> {
    u64::from_str_radix(
        &text
            .trim_start_matches('+')
            .strip_prefix('0')?
            .replace('_', ""),
        8,
    )
    .ok()
}

fn number(text: &str) -> Option<f64> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, radix)| u64::from_str_radix(digits.strip_prefix(prefix)?, radix).ok());
    prefixed
        .map(|whole| whole as f64)
        .or_else(|| digits.parse().ok())
        .filter(|number| number.is_finite())
}

pub(super) fn count(text: &str, most: u64) -> Result<u64, String> {
    let text = text.trim();
    // `5.000` is five to YAML, and five thousand to much of the world.
    let grouped = text
        .strip_suffix(".000")
        .is_some_and(|whole| (1..=3).contains(&whole.len()));
    match number(text) {
        Some(number)
            if !grouped && number.fract() == 0.0 && (0.0..=most as f64).contains(&number) =>
        {
            Ok(number as u64)
        }
        _ => Err(format!(
            "a whole number from 0 to {most}, without separators"
        )),
    }
}

/// A stretch of time.
pub(super) fn span(text: &str) -> Result<Window, String> {
    let length = humantime::parse_duration(text.trim())
        .ok()
        .filter(|length| length.subsec_nanos() == 0);
    let span = length.and_then(|length| Window::of_seconds(length.as_secs(), Align::Epoch));
    span.ok_or_else(|| {
        "a duration such as 90s, 10m or 1h, in whole seconds from 1s to 3650d".into()
    })
}

pub(super) fn zone(text: &str) -> Result<Zone, String> {
    let example = nearest(text, Zone::names())
        .or_else(|| Zone::of_city(text))
        .unwrap_or("Asia/Tokyo");
    Zone::named(text.trim())
        .ok_or_else(|| format!("the IANA name of a time zone, such as {example}"))
}

/// Free-form data, with unquoted scalars typed.
pub(super) fn json(node: &Node) -> Json {
    match &node.value {
        _ if node.is_null() => Json::Null,
        Value::Scalar(text, Style::Plain) => (truth(text).map(Json::from))
            .or_else(|| octal(text).map(Json::from))
            .or_else(|| text.parse::<i64>().ok().map(Json::from))
            .or_else(|| {
                number(text)
                    .filter(|_| !text.starts_with('_'))
                    .map(Json::from)
            })
            .unwrap_or_else(|| Json::from(&**text)),
        Value::Scalar(text, _) => Json::from(&**text),
        Value::List(items) => items.iter().map(json).collect(),
        Value::Map(_) => {
            let pairs = node.pairs().into_iter().flatten();
            pairs
                .map(|pair| (pair.key.text().unwrap_or_default(), json(pair.value)))
                .collect()
        }
    }
}
